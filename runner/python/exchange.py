"""The worker's end of `verify`. Names and layouts are Burn's."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

NORM_NAMES = {"weight": "gamma", "bias": "beta"}


View = Callable[[Tensor], Tensor]
GATES = {
    "LSTM": ("input_gate", "forget_gate", "cell_gate", "output_gate"),
    "GRU": ("reset_gate", "update_gate", "new_gate"),
}


def gate_parts(kind: str, field: str) -> Iterator[tuple[str, View]]:
    """Burn's name and view for each gate's share of a field such as `weight_ih_l0`."""
    gates, (what, source) = GATES[kind], field.split("_")[:2]
    transform = "input_transform" if source == "ih" else "hidden_transform"
    for at, gate in enumerate(gates):
        yield f"{gate}.{transform}.{what}", partial(_gate, at, len(gates))


def _gate(at: int, count: int, tensor: Tensor) -> Tensor:
    return tensor.chunk(count)[at].t()


def _parts(module: nn.Module, field: str) -> Iterator[tuple[str, View]]:
    kind = type(module).__name__
    if kind in GATES:
        yield from gate_parts(kind, field)
    elif isinstance(module, nn.Linear):
        yield field, torch.t
    else:
        yield NORM_NAMES.get(field, field) if "Norm" in kind else field, torch.detach


def _tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor, View]]:
    """Each of Burn's tensors: its name, where it is here, and its view in Burn's layout."""
    for path, module in model.named_modules():
        for field, tensor in (
            *module.named_parameters("", False),
            *module.named_buffers("", False),
        ):
            if tensor.is_floating_point():
                for name, view in _parts(module, field):
                    yield f"{path}.{name}", module, field, tensor, view


class Exchange:
    def __init__(self, given: str, found: str) -> None:
        self.given_folder, self.found_folder = Path(given), Path(found)
        self.variances: dict[nn.Module, Tensor] = {}

    def given(self, name: str) -> Tensor:
        shape = torch.Size(map(int, (self.given_folder / f"{name}.shape").read_text().split()))
        path = str(self.given_folder / f"{name}.f32")
        return torch.from_file(path, size=shape.numel(), dtype=torch.float32).reshape(shape)

    def found(self, name: str, tensor: Tensor) -> None:
        (self.found_folder / f"{name}.shape").write_text(" ".join(map(str, tensor.shape)))
        path = str(self.found_folder / f"{name}.f32")
        stored = torch.from_file(path, shared=True, size=tensor.numel(), dtype=torch.float32)
        stored.reshape(tensor.shape).copy_(tensor.detach())

    def share_weights(self, prefix: str, model: nn.Module) -> None:
        for name, module, field, tensor, view in _tensors(model):
            target, shared = (
                view(tensor.detach()),
                self.given(f"weight.{prefix}{name}"),
            )
            if target.shape != shared.shape:
                raise ValueError(f"{name} is {list(target.shape)}, in Burn {list(shared.shape)}")
            target.copy_(shared)
            if field == "running_var":
                self.variances[module] = tensor.clone()
                module.register_forward_pre_hook(self._track_biased_variance)

    def _track_biased_variance(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Burn's running variance is the biased one, and PyTorch's is not."""
        if norm.training and torch._C._current_graph_task_id() == -1:
            batch = inputs[0].detach().transpose(0, 1).flatten(1).var(1, correction=0)
            self.variances[norm].lerp_(batch, 0.1)

    def report_gradients(self, prefix: str, model: nn.Module) -> None:
        for name, module, field, tensor, view in _tensors(model):
            if tensor.grad is not None:
                self.found(f"gradient.{prefix}{name}", view(tensor.grad))
            elif field.startswith("running_"):
                own = self.variances[module] if field == "running_var" else tensor
                self.found(f"statistic.{prefix}{name}", own)
