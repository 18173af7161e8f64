"""Ops that move values and compute none."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from converter import Converter, handles
from net import Size, Unsupported, Value
from torch.fx import Node

END = 1 << 31


def with_axis(shape: Sequence[Size], axis: int, size: Size) -> tuple[Size, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def sliced(c: Converter, x: Value, axis: int, start: Size, end: Size) -> Value:
    axis %= len(x.shape)
    if (start, end) == (0, x.shape[axis]):
        return x
    return c.emit(
        "slice", x, axis=axis, start=start, end=end, like=with_axis(x.shape, axis, end - start)
    )


def joined(c: Converter, parts: list[Value], axis: int) -> Value:
    axis %= len(parts[0].shape)
    shape = with_axis(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return c.emit("concat", *parts, axis=axis, like=shape) if len(parts) > 1 else parts[0]


def permuted(c: Converter, x: Value, axes: Sequence[int]) -> Value:
    axes = [axis % len(x.shape) for axis in axes]
    if x.layer.op == "permute":
        x, axes = x.layer.reads["from"][0], [x.layer.keys["axes"][axis] for axis in axes]
    if axes == sorted(axes):
        return x
    return c.emit("permute", x, axes=axes, like=[x.shape[axis] for axis in axes])


def swapped(c: Converter, x: Value, a: int, b: int) -> Value:
    axes = list(range(len(x.shape)))
    axes[a], axes[b] = axes[b], axes[a]
    return permuted(c, x, axes)


@handles("clone", "contiguous", "alias", "lift_fresh_copy", "resolve_conj", "positive")
def _same(c: Converter, x: Node, *_: Any) -> Value:
    return c.raw(x)


@handles("to", "_to_copy", "type_as")
def _cast(c: Converter, x: Node, *_: Any) -> Value:
    old, new = x.meta["val"].dtype, c.node.meta["val"].dtype
    if new in (torch.float16, torch.bfloat16) and new != old:
        c.net.note("Its casts to half precision are left out; `dtype` and `autocast` set the type.")
    if new == torch.bool and old != torch.bool:
        return c.emit("equal", c.emit("equal", c.tensor(x), value=0), value=0)
    if old.is_floating_point and not new.is_floating_point:
        y = c.emit("detach", c.tensor(x))
        sign = c.emit("sub", c.emit("greater", y, value=0), c.emit("less", y, value=0))
        return c.emit("mul", c.emit("floor", c.emit("abs", y)), sign)
    return c.raw(x)


@handles("detach")
def _detach(c: Converter, x: Node) -> Value:
    return c.emit("detach", c.tensor(x))


@handles(
    "view",
    "_unsafe_view",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "view_as",
    "reshape_as",
)
def _reshape(c: Converter, x: Node, *_: Any) -> Value:
    if x.meta["val"].dtype != c.node.meta["val"].dtype:
        raise Unsupported("as another type")
    return c.raw(x) if c.shape(x) == c.out else c.reshape(c.tensor(x), c.out)


@handles("permute")
def _permute(c: Converter, x: Node, axes: list[int]) -> Value:
    return permuted(c, c.tensor(x), axes)


@handles("transpose", "swapaxes")
def _transpose(c: Converter, x: Node, a: int, b: int) -> Value:
    return swapped(c, c.tensor(x), a, b)


@handles("t", "mT")
def _matrix_transpose(c: Converter, x: Node) -> Value:
    return swapped(c, c.tensor(x), -2, -1) if len(c.out) > 1 else c.raw(x)


@handles("expand", "expand_as", "broadcast_to")
def _expand(c: Converter, x: Node, *_: Any) -> Value:
    return c.raw(x) if c.shape(x) == c.out else c.emit("expand", c.tensor(x), shape=c.out)


@handles("copy")
def _copy(c: Converter, _old: Node, new: Node, *_: Any) -> Value:
    y: Value = _expand(c, new)  # type: ignore[assignment]
    return y


@handles("repeat")
def _repeat(c: Converter, x: Node, counts: list[Size]) -> Value:
    y = c.reshape(c.tensor(x), (1,) * (len(counts) - len(c.shape(x))) + c.shape(x))
    for axis, count in enumerate(counts):
        if count != 1:
            size, before, after = y.shape[axis], y.shape[:axis], y.shape[axis + 1 :]
            if size != 1:
                y = c.reshape(y, (*before, 1, size, *after))
            y = c.emit("expand", y, shape=with_axis(y.shape, axis, count))
            y = c.reshape(y, (*before, count * size, *after))
    return y


@handles("slice")
def _slice(c: Converter, x: Node, axis: int, start: Size, end: Size, step: Size) -> Value:
    if c.shape(x) == c.out:
        return c.raw(x)
    end = None if isinstance(end, int) and end >= END else end
    return c.emit("slice", c.tensor(x), axis=axis, start=start or 0, end=end, step=step)


@handles("narrow")
def _narrow(c: Converter, x: Node, axis: int, start: Size, length: Size) -> Value:
    start = start + c.shape(x)[axis] if isinstance(start, int) and start < 0 else start
    return sliced(c, c.tensor(x), axis, start, start + length)


def _selected(c: Converter, x: Node, axis: int, index: Size) -> Value:
    index = index + c.shape(x)[axis] if isinstance(index, int) and index < 0 else index
    return c.reshape(sliced(c, c.tensor(x), axis, index, index + 1), c.out)


handles("select")(_selected)


@handles("unbind")
def _unbind(c: Converter, x: Node, axis: int) -> list[Callable[[], Value]]:
    return [partial(_selected, c, x, axis, at) for at in range(len(c.node.meta["val"]))]


@handles("split", "split_with_sizes", "chunk", "unsafe_chunk", "unsafe_split")
def _split(c: Converter, x: Node, _sizes: Any, axis: int) -> list[Callable[[], Value]]:
    parts: list[Callable[[], Value]] = []
    start = 0
    for part in c.node.meta["val"]:
        end = start + c.traced.size(part.shape[axis])
        parts.append(partial(sliced, c, c.tensor(x), axis, start, end))
        start = end
    return parts


@handles("cat", "concat", "concatenate")
def _cat(c: Converter, parts: list[Node], axis: int) -> Value:
    return joined(c, [c.tensor(part) for part in parts if 0 not in c.shape(part)], axis)


@handles("stack")
def _stack(c: Converter, parts: list[Node], axis: int) -> Value:
    shape = with_axis(c.out, axis % len(c.out), 1)
    return joined(c, [c.reshape(c.tensor(part), shape) for part in parts], axis)


def _replaced(c: Converter, whole: Value, part: Value, axis: int, start: Size) -> Value:
    size, end = whole.shape[axis], start + part.shape[axis]
    before = [sliced(c, whole, axis, 0, start)] if start != 0 else []
    after = [sliced(c, whole, axis, end, size)] if end != size else []
    return joined(c, [*before, part, *after], axis)


@handles("slice_scatter")
def _slice_scatter(
    c: Converter, x: Node, part: Node, axis: int, start: Size, _end: Size, step: int
) -> Value:
    start = start + c.out[axis] if isinstance(start, int) and start < 0 else start or 0
    if step == 1:
        return _replaced(c, c.tensor(x), c.tensor(part), axis, start)
    # Each value is followed by the gap to the next, which the mask leaves as it was.
    axis, shape = axis % len(c.out), c.shape(part)
    y = c.reshape(c.tensor(part), (*shape[: axis + 1], 1, *shape[axis + 1 :]))

    def spread(values: Value) -> Value:
        gaps = c.emit("pad", values, padding=[0, 0] * (len(shape) - axis - 1) + [0, step - 1])
        dense = c.emit("reshape", gaps, shape=with_axis(shape, axis, shape[axis] * step))
        padded = c.emit(
            "pad", dense, padding=[0, 0] * (len(shape) - axis - 1) + [start, c.out[axis]]
        )
        return c.emit("slice", padded, axis=axis, start=0, end=c.out[axis], like=c.out)

    mask = spread(c.emit("equal", y, y))
    return c.emit("masked_fill", c.tensor(x), spread(y), mask=mask)


@handles("select_scatter")
def _select_scatter(c: Converter, x: Node, part: Node, axis: int, index: Size) -> Value:
    axis %= len(c.out)
    index = index + c.out[axis] if isinstance(index, int) and index < 0 else index
    return _replaced(
        c, c.tensor(x), c.reshape(c.tensor(part), with_axis(c.out, axis, 1)), axis, index
    )


@handles("roll")
def _roll(c: Converter, x: Node, shifts: list[int], axes: list[int]) -> Value:
    if not axes:
        raise Unsupported("with no axis")
    y = c.tensor(x)
    for shift, axis in zip(shifts, axes, strict=True):
        size = y.shape[axis]
        cut = -shift % size if isinstance(size, int) else size - shift if shift > 0 else -shift
        if cut != 0:
            y = joined(c, [sliced(c, y, axis, cut, size), sliced(c, y, axis, 0, cut)], axis)
    return y


@handles("flip")
def _flip(c: Converter, x: Node, axes: list[int]) -> Value:
    y = c.tensor(x)
    for axis in axes:
        y = c.emit("flip", y, axis=axis)
    return y


@handles("pad")
def _pad(
    c: Converter, x: Node, padding: list[Size], mode: str = "constant", value: Any = 0
) -> Value:
    y = c.tensor(x)
    for pair, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        axis = len(y.shape) - 1 - pair
        size = y.shape[axis]
        if mode == "circular":
            head = [sliced(c, y, axis, size - before, size)] if before else []
            y = joined(c, [*head, y, *([sliced(c, y, axis, 0, after)] if after else [])], axis)
        else:
            cuts = [-n if isinstance(n, int) and n < 0 else 0 for n in (before, after)]
            y = sliced(c, y, axis, cuts[0], size - cuts[1])
    padding = [max(n, 0) if isinstance(n, int) else n for n in padding]
    if mode == "circular" or all(n == 0 for n in padding):
        return y
    return c.emit("pad", y, padding=padding, mode=mode, value=value or 0)


handles("constant_pad_nd")(lambda c, x, padding, value: _pad(c, x, padding, "constant", value))
for _kind, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    handles(*(f"{_kind}_pad{axes}d" for axes in (1, 2, 3)))(partial(_pad, mode=_mode))


@handles("pixel_shuffle")
def _pixel_shuffle(c: Converter, x: Node, scale: int) -> Value:
    return c.emit("pixel_shuffle", c.tensor(x), scale=scale)


@handles("index_select")
def _index_select(c: Converter, x: Node, axis: int, indices: Node) -> Value:
    c.limit_indices(c.raw(indices), c.shape(x)[axis])
    return c.emit("take", c.tensor(x), c.raw(indices), axis=axis)


@handles("gather")
def _gather(c: Converter, x: Node, axis: int, indices: Node, *_: Any) -> Value:
    y = c.tensor(x)
    for other in set(range(len(c.out))) - {axis % len(c.out)}:
        y = sliced(c, y, other, 0, c.out[other])
    c.limit_indices(c.raw(indices), c.shape(x)[axis])
    return c.emit("gather", y, c.raw(indices), axis=axis)


@handles("index", "_unsafe_index")
def _index(c: Converter, x: Node, indices: list[Node | None]) -> Value:
    """Indices of neighbouring axes become one, into those axes flattened."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    first, last, shape = given[0][0], given[-1][0], c.shape(x)
    if last - first >= len(given) or any(n.meta["val"].dtype == torch.bool for _, n in given):
        raise Unsupported("by a mask, or on axes that are apart")
    known = [c.constants.get(index) for _, index in given]
    if any(index is not None and not index.is_meta and index.min() < 0 for index in known):
        raise Unsupported("from the end")
    combined, size = c.raw(given[0][1]), shape[first]
    for axis, index in given:
        c.limit_indices(c.raw(index), shape[axis])
    for axis, index in given[1:]:
        combined = c.tensor(given[0][1]) if axis == first + 1 else combined
        combined = c.emit("add", c.emit("mul", combined, value=shape[axis]), c.tensor(index))
        size *= shape[axis]
    y = c.reshape(c.tensor(x), (*shape[:first], size, *shape[last + 1 :]))
    y = c.emit("take", y, combined, axis=first, like=c.out)
    is_lone = all(index.meta["val"].dim() == 0 for _, index in given)
    return c.emit("reshape", y, shape=c.out) if is_lone else y
