"""Ops that a file has no layer for, in PyTorch's simpler ones. They are traced, and never run."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
# Each costs a few layers, and a wide choice is a sort.
MOST_CHOICES = 8


def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _round(x: Tensor) -> Tensor:
    """A half goes to the even number."""
    x = x.detach()
    low = x.floor()
    is_odd = low != 2 * (low / 2).floor()
    return low + ((x - low > 0.5) | ((x - low == 0.5) & is_odd)).to(x.dtype)


def _remainder(x: Tensor, by: Any) -> Tensor:
    return x - torch.div(x, by, rounding_mode="floor").mul(by)


def _count_before_largest(x: Tensor, axis: int | None = None, keep: bool = False) -> Tensor:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    x = x.detach()
    return ((x == x.amax(axis, True)).cumsum(axis) == 0).sum(axis, keep)


def _positions(x: Tensor, axis: int) -> Tensor:
    return torch.arange(x.shape[axis]).reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


def _top(x: Tensor, k: int, axis: int = -1, largest: bool = True, *_: Any) -> Any:
    if k > MOST_CHOICES:
        return NotImplemented
    left, chosen = x.detach() if largest else -x.detach(), []
    for _choice in range(k):
        chosen.append(_count_before_largest(left, axis, True))
        left = left.masked_fill(_positions(x, axis) == chosen[-1], -math.inf)
    indices = torch.cat(chosen, axis)
    return x.gather(axis, indices), indices


def _scatter(x: Tensor, axis: int, indices: Tensor, values: Any) -> Any:
    others = [at for at in range(x.dim()) if at != axis % x.dim()]
    if indices.shape[axis] > MOST_CHOICES or any(indices.shape[n] != x.shape[n] for n in others):
        return NotImplemented
    for at in range(indices.shape[axis]):
        value = values.narrow(axis, at, 1) if isinstance(values, Tensor) else values
        x = torch.where(_positions(x, axis) == indices.narrow(axis, at, 1), value, x)
    return x


def _windows(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    axis %= x.dim()
    count = (x.shape[axis] - size) // step + 1
    if size == step:
        values = x.narrow(axis, 0, count * size)
    else:
        starts = torch.arange(count)[:, None] * step
        values = x.index_select(axis, (starts + torch.arange(size)).flatten())
    return torch.unflatten(values, axis, (count, size)).movedim(axis + 1, -1)


def _running_product(x: Tensor, axis: int, **_: Any) -> Any:
    """Each round doubles the reach. Unlike a sum of logarithms, it holds for any sign."""
    size = x.shape[axis]
    if not isinstance(size, int):
        return NotImplemented
    for reach in (1 << power for power in range((size - 1).bit_length())):
        products = x.narrow(axis, reach, size - reach) * x.narrow(axis, 0, size - reach)
        x = torch.cat([x.narrow(axis, 0, reach), products], axis)
    return x


def _diagonal(x: Tensor, offset: int = 0, rows: int = 0, columns: int = 1) -> Tensor:
    x = x.movedim((rows, columns), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return x.flatten(-2)[..., :: x.shape[-1] + 1][..., : min(x.shape[-2:])]


def _distances(a: Tensor, b: Tensor, order: float, *_: Any) -> Any:
    if order != 2:
        return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], order, -1)
    squares = a.square().sum(-1, True) + b.square().sum(-1, True).mT - 2 * a @ b.mT
    return squares.clamp(min=1e-30).sqrt()


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    half = torch.unflatten(b @ weight.flatten(0, 1).mT, -1, weight.shape[:2])
    y = (half * a[..., None, :]).sum(-1)
    return y if bias is None else y + bias


def _variance_and_mean(
    x: Tensor, axes: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return x.var(axes, correction=correction, keepdim=keepdim), x.mean(axes, keepdim)


SPELLINGS: dict[Any, Callable[..., Any]] = {
    aten.sign.default: _sign,
    aten.round.default: _round,
    aten.ceil.default: lambda x: -(-x).floor(),
    aten.trunc.default: lambda x: _sign(x) * x.abs().floor(),
    aten.remainder.Scalar: _remainder,
    aten.remainder.Tensor: _remainder,
    aten.log2.default: lambda x: x.log() / math.log(2),
    aten.log10.default: lambda x: x.log() / math.log(10),
    aten.exp2.default: lambda x: (x * math.log(2)).exp(),
    aten.sinh.default: lambda x: (x.exp() - (-x).exp()) / 2,
    aten.cosh.default: lambda x: (x.exp() + (-x).exp()) / 2,
    aten.tan.default: lambda x: x.sin() / x.cos(),
    aten.isnan.default: lambda x: x != x,
    aten.isinf.default: lambda x: x.abs() == math.inf,
    aten.any.dim: lambda x, axis, keep=False: (x != 0).sum(axis, keep) > 0,
    aten.any.dims: lambda x, axes=None, keep=False: (x != 0).sum(axes, keep) > 0,
    aten.argmax.default: _count_before_largest,
    aten.argmin.default: lambda x, *rest: _count_before_largest(-x, *rest),
    aten.topk.default: _top,
    aten.scatter.src: _scatter,
    aten.scatter.value: _scatter,
    aten.unfold.default: _windows,
    aten.cumprod.default: _running_product,
    aten.diagonal.default: _diagonal,
    aten._cdist_forward.default: _distances,
    aten.bilinear.default: _bilinear,
    aten.var_mean.correction: _variance_and_mean,
}
