"""Recomputation that is right with batch norm."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


def recomputed(module: nn.Module, forward: Callable[..., Any], *inputs: Any) -> Any:
    """`checkpoint`, but with the module's running statistics updated only once."""
    calls = 0

    def once(*inputs: Any) -> Any:
        nonlocal calls
        calls += 1
        norms = [m for m in module.modules() if hasattr(m, "running_mean")] if calls > 1 else []
        momenta = [norm.momentum for norm in norms]
        try:
            for norm in norms:
                norm.momentum = 0.0  # type: ignore[assignment]
            return forward(*inputs)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum

    return checkpoint(once, *inputs, use_reentrant=False)
