"""The ops of PyTorch's layers. Where a weight is computed or used elsewhere too, it is a tensor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import limits
import masks
import torch
from aten_math import by_transposed, product, reduced, scaled
from aten_shapes import swapped
from constants import is_filled_with, op_name, visible
from converter import Converter, flat, handles
from net import Size, Unsupported, Value
from torch.fx import Node

Results = list[Callable[[], Value]]
RESHAPES = ("reshape", "view", "_unsafe_view", "flatten")


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _only_first(handler: Callable[..., Any]) -> Callable[..., Results]:
    """For the form of an op that also returns what its backward pass needs."""

    def refuse() -> Value:
        raise Unsupported("its further results")

    def convert(c: Converter, *arguments: Any) -> Results:
        y = handler(c, *arguments)
        return [lambda: y, *[refuse] * 4]

    return convert


def _by_channel(c: Converter, op: str, y: Value, vector: Node | None, rank: int) -> Value:
    if vector is None:
        return y
    values = c.tensor(vector)
    return c.emit(op, y, c.reshape(values, (*values.shape, *[1] * (rank - 2))))


def _plus(c: Converter, y: Value, bias: Node | None) -> Value:
    return y if bias is None else c.emit("add", y, c.tensor(bias))


def _is_table(c: Converter, weight: Node) -> bool:
    """A parameter that embeddings read first, and that linear layers may read after them."""
    if weight not in c.parameters:
        return False
    own = c.parameters[weight][1]
    uses = sorted(c.uses[id(own)])
    if len(uses) == 1 and op_name(uses[0]) == "embedding_bag":
        return True
    if op_name(uses[0]) != "embedding" or {op_name(use) for use in uses} - {"embedding", "linear"}:
        return False
    tables: list[Any] = [use.args[0 if op_name(use) == "embedding" else 1] for use in uses]
    return all(node in c.parameters and c.parameters[node][1] is own for node in tables)


@handles("linear")
def _linear(c: Converter, x: Node, weight: Node, bias: Node | None) -> Value:
    y, shape = c.tensor(x), c.shape(weight)
    if len(y.shape) > 1 and len(shape) == 2 and c.owns(weight, bias):
        y = c.emit("linear", y, out=shape[0], bias=bias is not None)
        return c.weighted(y, ("weight", weight, torch.t), ("bias", bias, _whole))
    if _is_table(c, weight):
        table = Value(c.owners[id(c.parameters[weight][1])])
        return _plus(c, c.emit("linear", y, out=shape[0], tied=table), bias)
    if len(y.shape) == 1 and c.owns(weight, bias):
        y = c.emit("linear", c.reshape(y, (1, *y.shape)), out=shape[0], bias=bias is not None)
        y = c.weighted(y, ("weight", weight, torch.t), ("bias", bias, _whole))
        return c.emit("reshape", y, shape=c.out)
    return _plus(c, by_transposed(c, y, c.tensor(weight)), bias)


@handles("addmm", "baddbmm")
def _addmm(c: Converter, bias: Node, x: Node, weight: Node, beta: float, alpha: float) -> Value:
    if (
        beta == alpha == 1
        and c.shape(bias) == c.out[1:]
        and len(c.out) == 2
        and c.owns(weight, bias)
    ):
        y = c.emit("linear", c.tensor(x), out=c.out[1], bias=True, inputs_first=True)
        return c.weighted(y, ("weight", weight, _whole), ("bias", bias, _whole))
    y = scaled(c, product(c, c.tensor(x), c.tensor(weight)), alpha)
    return y if beta == 0 else c.emit("add", y, scaled(c, c.tensor(bias), beta))


@handles("embedding")
def _embedding(
    c: Converter, weight: Node, indices: Node, padding: int, by_frequency: bool, *_: Any
) -> Value:
    if padding >= 0:
        c.net.padding.add(padding)
        c.net.note(
            "The embedding of the padding token trains here, as in Burn, and not in PyTorch."
        )
    return _looked_up(c, weight, indices, by_frequency)


def _looked_up(c: Converter, weight: Node, indices: Node, by_frequency: bool) -> Value:
    if by_frequency:
        raise Unsupported("with scale_grad_by_freq")
    (count, out), tokens = c.shape(weight), c.raw(indices)
    c.limit_indices(tokens, count)
    if isinstance(count, int):
        limits.of_lookup(c, indices, count)
    if not _is_table(c, weight):
        return c.emit("take", c.tensor(weight), tokens, axis=0)
    tokens = c.emit("int", tokens, below=count) if tokens.is_float or tokens.is_exact else tokens
    y = c.weighted(c.emit("embedding", tokens, count=count, out=out), ("weight", weight, _whole))
    return y if indices.meta["val"].dim() else c.emit("reshape", y, shape=c.out)


@handles("embedding_bag")
def _embedding_bag(c: Converter, weight: Node, indices: Node, offsets: Node, *rest: Any) -> Results:
    by_frequency, mode, _sparse, factors, _has_end, *padding = rest
    starts, (count,) = c.constants.get(offsets), c.shape(indices)
    bags, width = (c.traced.size(size) for size in c.node.meta["val"][0].shape)
    end = torch.tensor([c.traced.concrete(indices.meta["val"].shape[0])])
    if starts is None or starts.is_meta or len(starts.diff(append=end).unique()) > 1:
        raise Unsupported("with bags of several lengths")
    if any(token is not None for token in padding):
        raise Unsupported("with a padding token")
    rows = _looked_up(c, weight, indices, by_frequency)
    rows = c.emit("reshape", rows, shape=(bags, count // bags, width))
    if factors is not None:
        rows = c.emit("mul", rows, c.reshape(c.tensor(factors), (bags, count // bags, 1)))
    return [lambda: reduced(("sum", "mean", "max")[mode], c, rows, [1], False)]


def _per_axis(values: Any, axes: int) -> Any:
    if isinstance(values, int):
        return [values] * axes
    return values if isinstance(values, str) else list(values) * (axes // len(values))


@handles("convolution")
def _convolution(c: Converter, x: Node, weight: Node, bias: Node | None, *options: Any) -> Value:
    stride, padding, dilation, is_transposed, extra, groups = options
    kernel = list(c.shape(weight)[2:])
    axes = len(kernel)
    if len(c.out) != axes + 2:
        raise Unsupported("without a batch axis")
    keys = {"out": c.out[1], "kernel": kernel, "stride": _per_axis(stride, axes)}
    keys |= {"padding": _per_axis(padding, axes), "dilation": _per_axis(dilation, axes)}
    keys |= {"groups": groups, "output_padding": _per_axis(extra, axes) if is_transposed else None}
    op = f"conv{'_transpose' * is_transposed}{axes}d"
    if c.owns(weight, bias):
        y = c.emit(op, c.tensor(x), **keys, bias=bias is not None)
        return c.weighted(y, ("weight", weight, _whole), ("bias", bias, _whole))
    return _by_channel(
        c, "add", c.emit(op, c.tensor(x), filter=c.tensor(weight), **keys), bias, axes + 2
    )


@handles("conv1d", "conv2d", "conv3d")
def _conv(c: Converter, *arguments: Any) -> Any:
    return _convolution(c, *arguments[:6], False, 0, arguments[6])


@handles("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transpose(c: Converter, *arguments: Any) -> Any:
    extra, groups, dilation = arguments[5:]
    return _convolution(c, *arguments[:5], dilation, True, extra, groups)


def _batch_norm(c: Converter, x: Node, weight: Node | None, bias: Node | None, *rest: Any) -> Value:
    mean, variance, trains, _momentum, eps = rest[:5]
    rank, channels = len(c.shape(x)), c.shape(x)[1]
    if not isinstance(channels, int):
        raise Unsupported("whose channels depend on the sizes")
    y = c.emit("batch_norm", c.tensor(x), eps=eps, frozen=not trains)
    ones, zeros = torch.ones(channels), torch.zeros(channels)
    is_owned = weight is not None and bias is not None and c.owns(weight, bias)
    if is_owned:
        c.weighted(y, ("gamma", weight, _whole), ("beta", bias, _whole))
    else:
        y.layer.keys["trainable"] = False
        y.layer.weights = {"gamma": (ones, _whole), "beta": (zeros, _whole)}
    if y.layer.weights:
        y.layer.weights["running_mean"] = c.constants.get(mean, zeros.clone()), _whole
        y.layer.weights["running_var"] = c.constants.get(variance, ones.clone()), _whole
    return (
        y if is_owned else _by_channel(c, "add", _by_channel(c, "mul", y, weight, rank), bias, rank)
    )


def _in_eval(c: Converter, *arguments: Any) -> Value:
    return _batch_norm(c, *arguments[:5], False, *arguments[5:])


def _perhaps_without_statistics(c: Converter, *arguments: Any) -> Value:
    missing = [None, None] if len(arguments) == 6 else []
    return _batch_norm(c, *arguments[:3], *missing, *arguments[3:])


handles("batch_norm")(_batch_norm)
handles("native_batch_norm", "_native_batch_norm_legit_functional")(_only_first(_batch_norm))
handles("_native_batch_norm_legit")(_only_first(_perhaps_without_statistics))
handles("_native_batch_norm_legit_no_training")(_only_first(_in_eval))


def _layer_norm(
    c: Converter,
    x: Node,
    shape: list[Size],
    weight: Node | None,
    bias: Node | None,
    eps: float,
    *_: Any,
) -> Value:
    y = c.tensor(x)
    is_whole = len(shape) == len(y.shape)
    y = c.reshape(y, (1, *y.shape)) if is_whole else y
    if weight is not None and c.owns(weight, bias):
        y = c.emit("layer_norm", y, axes=len(shape), eps=eps, bias=bias is not None)
        y = c.weighted(y, ("gamma", weight, flat), ("beta", bias, flat))
    else:
        y = c.emit("layer_norm", y, axes=len(shape), eps=eps, affine=False)
        y = _plus(c, y if weight is None else c.emit("mul", y, c.tensor(weight)), bias)
    return c.reshape(y, c.shape(x))


handles("layer_norm")(_layer_norm)
handles("native_layer_norm")(_only_first(_layer_norm))


@handles("rms_norm")
def _rms_norm(
    c: Converter, x: Node, shape: list[Size], weight: Node | None, eps: float | None
) -> Value:
    y, eps = c.tensor(x), torch.finfo(torch.float32).eps if eps is None else eps
    if len(shape) == 1 and eps > 0 and c.owns(weight):
        return c.weighted(c.emit("rms_norm", y, eps=eps), ("gamma", weight, _whole))
    squares = reduced("mean", c, c.emit("square", y), list(range(-len(shape), 0)), True)
    y = c.emit("div", y, c.emit("sqrt", c.emit("add", squares, value=eps)))
    return y if weight is None else c.emit("mul", y, c.tensor(weight))


def _grouped(
    c: Converter, op: str, x: Node, weight: Node | None, bias: Node | None, **keys: Any
) -> Value:
    rank = len(c.shape(x))
    if weight is not None and bias is not None and c.owns(weight, bias):
        y = c.emit(op, c.tensor(x), affine=True, **keys)
        return c.weighted(y, ("gamma", weight, _whole), ("beta", bias, _whole))
    y = c.emit(op, c.tensor(x), affine=False, **keys)
    return _by_channel(c, "add", _by_channel(c, "mul", y, weight, rank), bias, rank)


@handles("group_norm")
def _group_norm(
    c: Converter, x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float, *_: Any
) -> Value:
    return _grouped(c, "group_norm", x, weight, bias, groups=groups, eps=eps)


@handles("instance_norm")
def _instance_norm(
    c: Converter, x: Node, weight: Node | None, bias: Node | None, *rest: Any
) -> Value:
    mean, variance, uses_input, momentum, eps = rest[:5]
    if not uses_input:
        return _batch_norm(c, x, weight, bias, mean, variance, False, momentum, eps)
    return _grouped(c, "instance_norm", x, weight, bias, eps=eps)


def _dropout(c: Converter, x: Node, p: float, trains: bool) -> Value:
    return c.emit("dropout", c.tensor(x), p=p) if trains and p else c.raw(x)


handles("dropout")(_dropout)
handles("native_dropout")(_only_first(_dropout))


@handles("feature_dropout")
def _feature_dropout(c: Converter, x: Node, p: float, trains: bool) -> Value:
    if not trains or not p or not c.source.has_dropout:
        return c.raw(x)
    y, shape = c.tensor(x), (*c.out[:2], *[1] * (len(c.out) - 2))
    return c.emit("mul", y, scaled(c, c.emit("noise", None, shape=shape, p=1 - p), 1 / (1 - p)))


def _pool(
    kind: str, axes: int, c: Converter, x: Node, kernel: Any, stride: Any, padding: Any, *rest: Any
) -> Value:
    keys = {"kernel": _per_axis(kernel, axes), "stride": _per_axis(stride or kernel, axes)}
    keys |= {"padding": _per_axis(padding, axes), "ceil_mode": rest[kind == "max"]}
    if kind == "max" and set(_per_axis(rest[0], axes)) != {1} or kind == "avg" and any(rest[2:]):
        raise Unsupported("with dilation or a divisor")
    keys["count_include_pad"] = rest[1] if kind == "avg" else None
    y = c.tensor(x)
    if len(y.shape) == axes + 2:
        return c.emit(f"{kind}_pool{axes}d", y, **keys)
    pooled = c.emit(f"{kind}_pool{axes}d", c.reshape(y, (1, *y.shape)), **keys)
    return c.emit("sum", pooled, axes=[0], keep=False)


def _adaptive(kind: str, axes: int, c: Converter, x: Node, size: Any) -> Value:
    y, size = c.tensor(x), _per_axis(size, axes)
    pairs = list(zip(y.shape[-axes:], size, strict=True))
    if all(old == new for old, new in pairs):
        return y
    if set(size) == {1} and (kind == "max" or len(y.shape) != axes + 2):
        return reduced("max" if kind == "max" else "mean", c, y, list(range(-axes, 0)), True)
    if set(size) == {1}:
        return c.emit(
            "reshape", c.emit("global_avg_pool", y, like=y.shape[:2]), shape=(*y.shape[:2], *size)
        )
    if kind == "avg" and len(y.shape) == axes + 2:
        return c.emit("adaptive_avg_pool", y, size=size)
    if len(y.shape) != axes + 2 or any(not isinstance(old, int) or old % new for old, new in pairs):
        raise Unsupported("with uneven windows")
    return c.emit(f"max_pool{axes}d", y, kernel=[old // new for old, new in pairs])


def _upsample(mode: str, c: Converter, x: Node, size: Any, *rest: Any) -> Value:
    y, aligns = c.tensor(x), rest[0] if mode == "linear" else None
    factors = rest[-1] if size is None else None
    if factors and not all(float(factor).is_integer() for factor in factors):
        sizes = zip(y.shape[2:], factors, strict=True)
        if not all(
            isinstance(old, int) and float(old * factor).is_integer() for old, factor in sizes
        ):
            raise Unsupported("by a factor that gives no whole size")
    elif factors:
        return c.emit(
            "upsample", y, scale=[int(f) for f in factors], mode=mode, align_corners=aligns
        )
    return c.emit("upsample", y, size=list(c.out[2:]), mode=mode, align_corners=aligns)


for _axes, _linear_name in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    for _kind in ("max", "avg"):
        handles(f"{_kind}_pool{_axes}d")(partial(_pool, _kind, _axes))
    handles(f"max_pool{_axes}d_with_indices")(_only_first(partial(_pool, "max", _axes)))
    handles(f"adaptive_avg_pool{_axes}d", f"_adaptive_avg_pool{_axes}d")(
        partial(_adaptive, "avg", _axes)
    )
    handles(f"adaptive_max_pool{_axes}d")(_only_first(partial(_adaptive, "max", _axes)))
    handles(f"upsample_nearest{_axes}d")(partial(_upsample, "nearest"))
    handles(f"upsample_{_linear_name}{_axes}d")(partial(_upsample, "linear"))


def _before_repeating(c: Converter, heads: Node) -> Node:
    """Grouped keys or values as they were before each head was repeated for its queries."""
    steps, node = [], heads
    # A slice can only be a whole one here, since the shapes are checked below.
    while op_name(node) in (*RESHAPES, "expand", "unsqueeze", "slice", "clone", "contiguous"):
        if op_name(node) not in ("slice", "clone", "contiguous"):
            steps.append(node)
        node = node.all_input_nodes[0]
        if len(steps) == 3:
            break
    if op_name(node) == "repeat_interleave" and not steps and node.args[2:3] in ((1,), (-3,)):
        return node.all_input_nodes[0] if len(c.shape(node)) == 4 else heads
    if [op_name(step) for step in steps[1:]] != ["expand", "unsqueeze"] or len(c.shape(node)) != 4:
        return heads
    (batch, shared, *rest), group = c.shape(node), c.shape(steps[1])[2]
    expected = [(batch, shared * group, *rest), (batch, shared, group, *rest)]
    is_repeat = [c.shape(heads), c.shape(steps[1])] == expected
    return node if is_repeat and c.shape(steps[2]) == (batch, shared, 1, *rest) else heads


def _before_splitting(x: Value) -> Value | None:
    """The `[batch, tokens, width]` of which `x` is the heads, if it is a view of one."""
    if x.layer.op != "permute" or x.layer.keys["axes"] != [0, 2, 1, 3]:
        return None
    split = x.layer.reads["from"][0]
    whole = split.layer.reads["from"][0] if split.layer.op == "reshape" else split
    return whole if len(whole.shape) == 3 and whole.shape[:2] == split.shape[:2] else None


@handles("scaled_dot_product_attention")
def _attention(c: Converter, *arguments: Any) -> Value:
    mask, dropout, is_causal, scale = arguments[3:7]
    shared = [_before_repeating(c, node) for node in arguments[1:3]]
    if c.shape(shared[0])[:-1] != c.shape(shared[1])[:-1]:
        shared = list(arguments[1:3])
    parts = [c.tensor(node) for node in (arguments[0], *shared)]
    if len(c.out) > 4:
        raise Unsupported("with several batch axes")
    q, k, v = (c.reshape(x, (1,) * (4 - len(x.shape)) + x.shape) for x in parts)
    seen, window = visible(c.constants.get(mask)), None
    if seen is not None and q.shape[2] == k.shape[2]:
        # Every layer has the same mask, and computing it at another length takes a moment.
        if mask not in c.masks:
            c.masks[mask] = masks.causal(c, mask)
        if pattern := c.masks[mask]:
            mask, is_causal, window = None, True, pattern.window
    keys = {"causal": is_causal, "window": window, "scale": scale, "dropout": dropout}
    if mask is not None and not is_filled_with(seen, 1):
        is_added = mask.meta["val"].is_floating_point()
        keys |= {"bias": c.tensor(mask)} if is_added else {"mask": c.raw(mask)}
    if len(joined := [x for x in map(_before_splitting, (q, k, v)) if x]) == 3:
        (batch, heads, tokens, _), width = q.shape, v.shape[3]
        y = c.emit("attention", *joined, heads=heads, like=(batch, tokens, heads * width), **keys)
        return c.reshape(swapped(c, c.reshape(y, (batch, tokens, heads, width)), 1, 2), c.out)
    return c.reshape(
        replace(c.emit("attention", q, k, v, **keys), shape=(*q.shape[:3], v.shape[3])), c.out
    )
