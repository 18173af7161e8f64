"""What a generated network builds on. It gets only the items that it uses."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from session import Session, recomputed  # noqa: F401
from torch import Tensor, nn


class Flat(nn.Module):
    def __init__(self, size: int, value: float | None = None) -> None:
        super().__init__()
        empty = torch.empty(size)
        self.weight = nn.Parameter(
            empty.uniform_(0.01, 0.03) if value is None else empty.fill_(value)
        )


class Adapted(nn.Module):
    """A frozen matrix, and a trained low-rank adapter beside it."""

    def __init__(
        self, base: nn.Linear, rank: int, scale: float = 1.0, is_merged: bool = False
    ) -> None:
        super().__init__()
        self.base, self.scale, self.is_merged = base.requires_grad_(False), scale, is_merged
        dtype = torch.promote_types(base.weight.dtype, torch.float32)
        self.down = nn.Linear(base.in_features, rank, bias=False, dtype=dtype)
        self.up = nn.Linear(rank, base.out_features, bias=False, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        down, up = (factor.weight.to(self.base.weight.dtype) for factor in (self.down, self.up))
        if self.is_merged:
            return F.linear(x, self.base.weight + up @ down * self.scale, self.base.bias)
        narrow = F.linear(x, down)
        y: Tensor = self.base(x) + F.linear(narrow if self.scale == 1 else narrow * self.scale, up)
        return y


class Noise(nn.Module):
    """Random values of a shape. With `is_fixed` they are all `fixed`, so that two runs agree.

    A mask is random only in training, as dropout is.
    """

    def __init__(
        self, draw: Callable[[Tensor], Tensor], fixed: float, is_mask: bool = False
    ) -> None:
        super().__init__()
        self.draw, self.fixed, self.is_fixed, self.is_mask = draw, fixed, False, is_mask
        # It follows the model to its device.
        self.anchor: Tensor
        self.register_buffer("anchor", torch.empty(0, dtype=torch.bool), persistent=False)

    def forward(self, shape: list[int]) -> Tensor:
        empty = torch.empty(shape, device=self.anchor.device)
        is_fixed = self.is_fixed or (self.is_mask and not self.training)
        return empty.fill_(self.fixed) if is_fixed else self.draw(empty)


class OnDevice(nn.Module):
    """Gives the device that the model is on."""

    def __init__(self) -> None:
        super().__init__()
        self.anchor: Tensor
        self.register_buffer("anchor", torch.empty(0, dtype=torch.bool), persistent=False)

    def forward(self) -> torch.device:
        return self.anchor.device


def rotary(x: Tensor, heads: int, theta: float | list[float]) -> Tensor:
    """A list has each pair's angle for one token."""
    a, b = x.unflatten(2, (heads, -1)).chunk(2, 3)
    exact, half = torch.promote_types(x.dtype, torch.float32), a.shape[3]
    if isinstance(theta, list):
        rates = torch.tensor(theta, dtype=exact, device=x.device)
    else:
        rates = theta ** (torch.arange(half, dtype=exact, device=x.device) / -half)
    angles = torch.arange(x.shape[1], dtype=exact, device=x.device)[:, None, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], 3).flatten(2)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int | None,
    mask: Tensor | None,
    bias: Tensor | None,
    is_causal: bool,
    scale: float | None,
    dropout: float,
    window: int | None = None,
) -> Tensor:
    if heads:
        width = q.shape[2] // heads
        shared = k.shape[2] // width
        q, k, v = (
            x.unflatten(2, (n, -1)).transpose(1, 2)
            for x, n in ((q, heads), (k, shared), (v, shared))
        )
    mask = None if mask is None else mask != 0
    window = window if window and window < k.shape[2] else None
    if is_causal and (mask is not None or bias is not None or window):
        past = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        past = past.triu(1 - window) if window else past
        mask, is_causal = past if mask is None else mask & past, False
    if bias is not None:
        bias = bias.to(q.dtype)
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
    is_grouped = k.shape[1] != q.shape[1]
    y = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
    )
    return y.transpose(1, 2).flatten(2) if heads else y


def unfused_attention(
    tensors: list[Tensor],
    heads: int | None,
    bias: Tensor | None,
    hidden: list[Tensor],
    scale: float | None,
    is_causal: bool,
    fill: float,
    is_quiet: bool,
    dropout: nn.Dropout,
) -> Tensor:
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) if heads else x for x in tensors)
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    scores = scores if bias is None else scores + bias.to(q.dtype)
    future = [torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1)]
    for mask in hidden + future * is_causal:
        scores = scores.masked_fill(mask.bool(), fill)
    weights = F.pad(scores, (1, 0)).softmax(3)[..., 1:] if is_quiet else scores.softmax(3)
    y: Tensor = dropout(weights) @ v
    return y.transpose(1, 2).flatten(2) if heads else y


def slice_assign(x: Tensor, part: Tensor, start: list[int]) -> Tensor:
    x = x.clone()
    x[tuple(slice(at, at + size) for at, size in zip(start, part.shape, strict=True))] = part
    return x


def without_autocast(layer: "Callable[..., object]", *inputs: Tensor) -> object:
    with torch.autocast(inputs[0].device.type, enabled=False):
        half_types = (torch.float16, torch.bfloat16)
        return layer(*(x.float() if x.dtype in half_types else x for x in inputs))


def recurrent(layer: nn.RNNBase, x: Tensor, *state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs, and an LSTM's last cell."""
    first = tuple(part[None].contiguous() for part in state)
    y, last = layer(x, first[0] if len(first) == 1 else first or None)
    return y, last[-1][0]


def head_cross_entropy(
    x: Tensor, head: Any, target: Tensor, show: Callable[[Tensor], None] | None = None
) -> Tensor:
    """A linear layer and its loss: in chunks, if PyTorch has that and there are many logits."""
    bias, rows = getattr(head, "bias", None), x.flatten(0, -2)
    if show:
        show(F.linear(x, head.weight, bias))
    if not hasattr(F, "linear_cross_entropy") or len(rows) * len(head.weight) < 1 << 22:
        return F.cross_entropy(F.linear(rows, head.weight, bias), target.flatten())
    options = nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(
        rows, head.weight, target.flatten(), linear_bias=bias, options=options
    )
