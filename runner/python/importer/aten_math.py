"""Arithmetic, reductions and random numbers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
from aten_shapes import swapped
from converter import Converter, handles
from net import Unsupported, Value
from torch.fx import Node

SAME_NAMES = (
    "relu sigmoid silu tanh relu6 mish selu log_sigmoid exp log sqrt rsqrt reciprocal square abs "
    "neg sin cos erf floor"
)
FUNCTIONS = {name: name for name in SAME_NAMES.split()}
FUNCTIONS |= {"hardsigmoid": "hard_sigmoid", "hardswish": "hard_swish"}
MIRRORED = {"less": "greater", "greater": "less"}


def _function(op: str, c: Converter, x: Node) -> Value:
    return c.emit(op, c.tensor(x))


for _name, _op in FUNCTIONS.items():
    handles(_name)(partial(_function, _op))
handles("gelu")(lambda c, x, kind: _function("gelu_tanh" if kind == "tanh" else "gelu", c, x))
handles("leaky_relu")(lambda c, x, slope: c.emit("leaky_relu", c.tensor(x), slope=slope))
handles("log1p")(lambda c, x: c.emit("log", c.emit("add", c.tensor(x), value=1)))
handles("expm1")(lambda c, x: c.emit("sub", c.emit("exp", c.tensor(x)), value=1))


def scaled(c: Converter, x: Value, factor: Any) -> Value:
    return x if factor == 1 else c.emit("mul", x, value=factor)


@handles("elu")
def _elu(c: Converter, x: Node, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        raise Unsupported("with an input scale")
    return scaled(c, c.emit("elu", c.tensor(x), alpha=alpha), scale)


@handles("softplus")
def _softplus(c: Converter, x: Node, beta: float, _threshold: float) -> Value:
    return scaled(c, c.emit("softplus", scaled(c, c.tensor(x), beta)), 1 / beta)


@handles("hardtanh", "clamp", "clip")
def _clamp(c: Converter, x: Node, least: Any = None, most: Any = None) -> Value:
    y = c.tensor(x)
    if (least, most) == (0, 6):
        return c.emit("relu6", y)
    if not isinstance(least, Node) and not isinstance(most, Node):
        return c.emit("clamp", y, min=least, max=most)
    for op, bound in (("maximum", least), ("minimum", most)):
        y = y if bound is None else combined(c, op, y, bound)
    return y


handles("clamp_min")(lambda c, x, least: _clamp(c, x, least, None))
handles("clamp_max")(lambda c, x, most: _clamp(c, x, None, most))


@handles("prelu", "_prelu_kernel")
def _prelu(c: Converter, x: Node, slopes: Node) -> Value:
    y, a = c.tensor(x), c.tensor(slopes)
    a = c.reshape(a, (*a.shape, *[1] * (len(y.shape) - 2))) if len(a.shape) == 1 else a
    return c.emit("add", c.emit("relu", y), c.emit("mul", c.emit("clamp", y, max=0), a))


@handles("pow")
def _pow(c: Converter, x: Any, exponent: Any) -> Value:
    if c.number(exponent) is not None:
        return c.emit("pow", c.tensor(x), exponent=c.number(exponent))
    base = c.number(x)
    if base is None:
        c.net.note("A tensor to the power of a tensor is taken to be positive.")
        return c.emit("exp", c.emit("mul", c.emit("log", c.tensor(x)), c.tensor(exponent)))
    if base <= 0:
        raise Unsupported("of a number that is not positive")
    return c.emit("exp", scaled(c, c.tensor(exponent), math.log(base)))


def combined(c: Converter, op: str, x: Value, other: Any) -> Value:
    number = c.number(other)
    if isinstance(number, sympy.Basic) and not number.is_integer:
        c.net.note("A factor that depends on the sizes is fixed at the sizes that were imported.")
        number = float(
            number.xreplace({name: c.net.sizes[str(name)] for name in number.free_symbols})
        )
    return c.emit(op, x, c.tensor(other)) if number is None else c.emit(op, x, value=number)


def _binary(op: str, c: Converter, a: Any, b: Any) -> Value:
    if c.number(a) is None or not isinstance(b, Node) or op == "div" and isinstance(a, Node):
        return combined(c, op, c.tensor(a), b)
    if op == "sub":
        return combined(c, "add", c.emit("neg", c.tensor(b)), a)
    if op == "div":
        return combined(c, "mul", c.emit("reciprocal", c.tensor(b)), a)
    return combined(c, MIRRORED.get(op, op), c.tensor(b), a)


def _negated(op: str, c: Converter, a: Any, b: Any) -> Value:
    return c.emit("equal", _binary(op, c, a, b), value=0)


def _sum(op: str, c: Converter, a: Any, b: Any, alpha: Any = 1) -> Value:
    if alpha == 1:
        return _binary(op, c, a, b)
    if not isinstance(b, Node):
        return _binary(op, c, a, b * alpha)
    return c.emit(op, c.tensor(a), scaled(c, c.tensor(b), alpha))


def _logical(op: str, c: Converter, a: Node, b: Any) -> Value:
    if any(isinstance(x, Node) and str(x.meta["val"].dtype) != "torch.bool" for x in (a, b)):
        raise Unsupported("of numbers")
    return _binary(op, c, a, b)


for _names, _handler in {
    "add": partial(_sum, "add"),
    "sub": partial(_sum, "sub"),
    "rsub": lambda c, a, b, alpha=1: combined(c, "add", scaled(c, c.tensor(a), -alpha), b),
    "mul": partial(_binary, "mul"),
    "maximum": partial(_binary, "maximum"),
    "minimum": partial(_binary, "minimum"),
    "eq": partial(_binary, "equal"),
    "lt": partial(_binary, "less"),
    "gt": partial(_binary, "greater"),
    "ne": partial(_negated, "equal"),
    "ge": partial(_negated, "less"),
    "le": partial(_negated, "greater"),
    "and logical_and bitwise_and": partial(_logical, "mul"),
    "or logical_or bitwise_or": partial(_logical, "maximum"),
    "logical_not bitwise_not": lambda c, x: _logical("equal", c, x, 0),
}.items():
    handles(*_names.split())(_handler)  # type: ignore[arg-type]


@handles("div", "true_divide")
def _div(c: Converter, a: Any, b: Any, rounding: str | None = None) -> Value:
    if rounding == "trunc":
        raise Unsupported("rounded toward zero")
    y = _binary("div", c, a, b)
    return c.emit("floor", y) if rounding else y


handles("floor_divide")(partial(_div, rounding="floor"))


@handles("masked_fill")
def _masked_fill(c: Converter, x: Node, mask: Node, value: Any) -> Value:
    y, number = c.tensor(x), c.number(value)
    others = [c.tensor(value)] if number is None else []
    return c.emit("masked_fill", y, *others, mask=c.raw(mask), value=number)


@handles("where")
def _where(c: Converter, mask: Node, chosen: Any = None, other: Any = None) -> Value:
    if other is None:
        raise Unsupported("whose size depends on the data")
    if c.number(other) is None:
        y: Value = _masked_fill(c, other, mask, chosen)  # type: ignore[assignment]
        return y
    flags = c.tensor(mask)
    x = c.tensor(chosen) if c.number(chosen) is None else scaled(c, flags, c.number(chosen))
    return c.emit("masked_fill", x, mask=c.emit("equal", flags, value=0), value=c.number(other))


def product(c: Converter, a: Value, b: Value) -> Value:
    """A vector counts as a matrix of one row or column, as in PyTorch."""
    if len(a.shape) > 1 and len(b.shape) > 1:
        return c.emit("matmul", a, b, like=c.out)
    a = c.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
    b = c.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    return c.emit("reshape", c.emit("matmul", a, b, like=("unknown",)), shape=c.out)


handles("matmul", "mm", "bmm", "mv", "dot")(lambda c, a, b: product(c, c.tensor(a), c.tensor(b)))


def by_transposed(c: Converter, x: Value, matrix: Value) -> Value:
    return product(c, x, swapped(c, matrix, -2, -1) if len(matrix.shape) > 1 else matrix)


def _along(op: str, c: Converter, x: Node, axis: int, *_: Any) -> Value:
    return c.emit(op, c.tensor(x), axis=axis)


handles("softmax", "_softmax", "_safe_softmax")(partial(_along, "softmax"))
handles("log_softmax", "_log_softmax")(partial(_along, "log_softmax"))
handles("cumsum")(partial(_along, "cumsum"))


def _axes(x: Value, axes: Any) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes if isinstance(axes, list | tuple) else []
    return sorted(axis % len(x.shape) for axis in listed) or list(range(len(x.shape)))


def reduced(op: str, c: Converter, x: Value, axes: Any, keep: Any) -> Value:
    return c.emit(op, x, axes=_axes(x, axes), keep=keep is True, like=("unknown",) * len(x.shape))


def _reduce(op: str, c: Converter, x: Node, axes: Any = None, keep: Any = False, *_: Any) -> Value:
    return reduced(op, c, c.tensor(x), axes, keep)


def _no_indices() -> Value:
    raise Unsupported("its indices")


def _extreme(op: str, c: Converter, x: Node, *rest: Any) -> Value | list[Callable[[], Value]]:
    if rest and isinstance(rest[0], Node):
        return _binary(f"{op}imum", c, x, rest[0])
    y = _reduce(op, c, x, *rest)
    return [lambda: y, _no_indices] if rest else y


for _name, _op in {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}.items():
    handles(_name)(partial(_reduce, _op))
handles("max")(partial(_extreme, "max"))
handles("min")(partial(_extreme, "min"))


def _variance(c: Converter, x: Node, *rest: Any) -> Value:
    axes, correction, keep = rest if len(rest) == 3 else (None, rest[0], False)
    y = c.tensor(x)
    count = math.prod(y.shape[axis] for axis in _axes(y, axes))
    centred = c.emit("sub", y, reduced("mean", c, y, axes, True))
    squares = reduced("sum", c, c.emit("square", centred), axes, keep)
    return c.emit("div", squares, value=count - (1 if correction is None else int(correction)))


def _root(c: Converter, x: Value, order: Any = 2) -> Value:
    """A root's slope at 0 is infinite, but PyTorch gives a norm of 0 a gradient of 0."""
    is_zero = c.emit("equal", x, value=0)
    positive = c.emit("masked_fill", x, mask=is_zero, value=1)
    root = c.emit("sqrt", positive) if order == 2 else c.emit("pow", positive, exponent=1 / order)
    return c.emit("masked_fill", root, mask=is_zero, value=0)


handles("var")(_variance)
handles("std")(lambda c, *arguments: _root(c, _variance(c, *arguments)))


@handles("linalg_vector_norm", "norm")
def _norm(
    c: Converter, x: Node, order: Any = 2, axes: Any = None, keep: Any = False, *_: Any
) -> Value:
    if order == math.inf:
        return reduced("max", c, c.emit("abs", c.tensor(x)), axes, keep)
    if order not in (None, 1, 2):
        if isinstance(order, str) or order < 1:
            raise Unsupported(f"of order {order}")
        powers = c.emit("pow", c.emit("abs", c.tensor(x)), exponent=order)
        return _root(c, reduced("sum", c, powers, axes, keep), order)
    y = reduced("sum", c, c.emit("abs" if order == 1 else "square", c.tensor(x)), axes, keep)
    return y if order == 1 else _root(c, y)


@handles("_weight_norm")
def _weight_norm(c: Converter, direction: Node, length: Node, axis: int) -> Value:
    v = c.tensor(direction)
    others = [other for other in range(len(v.shape)) if other != axis]
    norm = c.emit("sqrt", reduced("sum", c, c.emit("square", v), others, True))
    return c.emit("mul", v, c.emit("div", c.tensor(length), norm))


def _noise(kind: str, c: Converter, *_: Any) -> Value:
    return c.emit("noise", None, shape=c.out, kind=kind)


handles("randn", "randn_like")(partial(_noise, "normal"))
handles("rand", "rand_like")(partial(_noise, "uniform"))


def _spread(kind: str, c: Converter, offset: Any, factor: Any) -> Value:
    y = scaled(c, _noise(kind, c), factor)
    return combined(c, "add", y, offset) if offset else y


handles("uniform")(lambda c, _, least, most, *__: _spread("uniform", c, least, most - least))


@handles("normal")
def _normal(c: Converter, *arguments: Any) -> Value:
    is_in_place = c.node.target._schema.is_mutable
    mean, deviation = arguments[is_in_place : 2 + is_in_place]
    return combined(c, "add", combined(c, "mul", _noise("normal", c), deviation), mean)


@handles("randint", "randint_like")
def _randint(c: Converter, *arguments: Any) -> Value:
    schema = c.node.target._schema.arguments
    given = {one.name: value for one, value in zip(schema, arguments, strict=True)}
    least, beyond = given.get("low", 0), given["high"]
    y = c.emit("floor", _spread("uniform", c, least, beyond - least))
    return c.emit("minimum", y, value=beyond - 1)


@handles("bernoulli")
def _bernoulli(c: Converter, _like: Node, p: Any = None, *_: Any) -> Value:
    if not isinstance(p, int | float):
        raise Unsupported("with a chance for each value")
    if not c.source.has_dropout:
        return c.emit("full", None, shape=c.out, value=p)
    return c.emit("noise", None, shape=c.out, p=p)
