"""Ops that add values at indices, as graph nets do."""

from typing import Any

import torch
from aten_math import scaled
from aten_shapes import sliced
from converter import Converter, handles
from net import Unsupported, Value
from torch.fx import Node


def _added(op: str, c: Converter, x: Value, axis: int, indices: Node, values: Value) -> Value:
    c.limit_indices(c.raw(indices), c.out[axis])
    return c.emit(op, x, values, c.raw(indices), axis=axis % len(c.out))


@handles("index_add")
def _index_add(c: Converter, x: Node, axis: int, indices: Node, values: Node, alpha: Any) -> Value:
    return _added("index_add", c, c.tensor(x), axis, indices, scaled(c, c.tensor(values), alpha))


@handles("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    c: Converter, x: Node, indices: list[Node | None], values: Node, *rest: Any
) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    (axis, index), adds = given[0], rest[0]
    if (
        not adds
        or len(given) > 1
        or index.meta["val"].dim() != 1
        or index.meta["val"].dtype == torch.bool
    ):
        raise Unsupported("but for adding at one vector of indices")
    y, shape = c.tensor(values), (*c.out[:axis], *c.shape(index), *c.out[axis + 1 :])
    y = y if y.shape == shape else c.emit("expand", y, shape=shape)
    return _added("index_add", c, c.tensor(x), axis, index, y)


def _as_far_as(c: Converter, values: Node, indices: Node) -> Value:
    """PyTorch reads only as many values as there are indices."""
    y = c.tensor(values)
    for axis, size in enumerate(c.shape(indices)):
        y = sliced(c, y, axis, 0, size)
    return y


@handles("scatter_add")
def _scatter_add(c: Converter, x: Node, axis: int, indices: Node, values: Node) -> Value:
    return _added("scatter_add", c, c.tensor(x), axis, indices, _as_far_as(c, values, indices))


def _ones_like(c: Converter, x: Value) -> Value:
    return c.emit("full", None, shape=x.shape, value=1)


def _reduced(
    op: str, c: Converter, x: Node, axis: int, indices: Node, values: Value, *how: Any
) -> Value:
    kind, includes_own = how
    if kind not in ("sum", "mean"):
        raise Unsupported(f"by {kind}")
    start = c.tensor(x)
    if kind == "sum" and includes_own:
        return _added(op, c, start, axis, indices, values)
    first = c.emit("full", None, shape=c.out, value=int(includes_own))
    counts = _added(op, c, first, axis, indices, _ones_like(c, values))
    # A place that gets no value keeps its own in either case.
    start = start if includes_own else c.emit("masked_fill", start, mask=counts, value=0)
    y = _added(op, c, start, axis, indices, values)
    return y if kind == "sum" else c.emit("div", y, c.emit("maximum", counts, value=1))


@handles("scatter_reduce")
def _scatter_reduce(
    c: Converter, x: Node, axis: int, indices: Node, values: Node, *how: Any
) -> Value:
    return _reduced("scatter_add", c, x, axis, indices, _as_far_as(c, values, indices), *how)


@handles("index_reduce")
def _index_reduce(
    c: Converter, x: Node, axis: int, indices: Node, values: Node, *how: Any
) -> Value:
    return _reduced("index_add", c, x, axis, indices, c.tensor(values), *how)
