"""Writes a tensor that depends on no input and no weight as layers that compute it at any size."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import constants
import sympy
import torch
from aten_math import combined, scaled
from constants import MOST_LISTED, is_number, op_name
from converter import CONSTANT, FACTORY, HANDLERS, Converter, handles
from net import CONSTANTS, Layer, Size, Unsupported, Value
from torch import Tensor
from torch.fx import Node

# So few numbers are easier to read than the ops that make them.
FEW = 16


class Drawn(Exception):
    """A constant that the file cannot compute."""


@contextmanager
def _computing(c: Converter, node: Node) -> Iterator[None]:
    outer = c.node, c.is_in_constant
    c.node, c.is_in_constant = node, True
    try:
        yield
    finally:
        c.node, c.is_in_constant = outer


def counting(c: Converter, count: Size) -> Value:
    with _computing(c, c.node):
        return c.emit("arange", None, count=count, like=(count,))


def _follows_the_sizes(c: Converter, node: Node) -> bool:
    def sizes(one: Node) -> list[Any]:
        return [one.meta["val"]] if is_number(one) else list(getattr(one.meta["val"], "shape", []))

    steps = constants.ancestors(c.constants, node)
    read = {*steps, *(one for step in steps for one in step.all_input_nodes if is_number(one))}
    return any(isinstance(c.traced.size(size), sympy.Basic) for one in read for size in sizes(one))


def _listed(c: Converter, true: Tensor, most: int) -> Value | None:
    """`None` if it takes more than `most` numbers."""
    shape, flat = tuple(true.shape) or (1,), true.reshape(-1).double()
    for other, value in c.listed:
        if value.shape == shape and torch.equal(other, flat):
            return value
    values, counts = constants.runs(true)
    if len(flat) > 2 and torch.equal(flat, torch.arange(len(flat)).double()):
        value = c.reshape(counting(c, len(flat)), shape)
    elif len(values) > most or values.isnan().any():
        return None
    else:
        has_runs = 1 < len(values) < len(flat) / 2 or len(flat) > most and len(values) > 1
        numbers = (values if has_runs or len(values) == 1 else flat).tolist()
        # Nine digits tell every f32 from its neighbours.
        short = [int(n) if abs(n) < 1e9 and n == int(n) else float(f"{n:.9g}") for n in numbers]
        repeats = counts.tolist() if has_runs else None
        value = c.emit("constant", None, shape=shape, values=short, counts=repeats)
    c.listed.append((flat, value))
    return value


def _was_changed_in_place(node: Node) -> bool:
    """Whether an op in place reaches it through a view, where the graph has no edge for that."""

    def is_changed(one: Node) -> bool:
        views = (use for use in one.users if use.all_input_nodes[0] is one and _is_alias(use))
        return any(constants.mutates(use) and not use.users or is_changed(use) for use in views)

    return is_changed(node)


def _is_alias(node: Node) -> bool:
    returns = getattr(getattr(node.target, "_schema", None), "returns", [])
    return any(one.alias_info for one in returns)


def _by_its_op(c: Converter, node: Node) -> Value:
    if node.target is operator.getitem:
        parent, at = node.all_input_nodes[0], node.args[1]
        with _computing(c, parent):
            parts: Any = _handled(c, parent)
        part: Value = parts[at]()
        return part
    if node.op != "call_function" or _was_changed_in_place(node):
        raise Unsupported
    result = _handled(c, node)
    if not isinstance(result, Value):
        raise Unsupported
    return result


def _handled(c: Converter, node: Node) -> Any:
    handler = HANDLERS.get(FACTORY + op_name(node)) or HANDLERS.get(op_name(node))
    if handler is None or getattr(node.meta["val"], "dtype", torch.float32).is_complex:
        raise Unsupported
    return handler(c, *c.arguments(node))


def _computed(c: Converter, node: Node) -> Value:
    true = c.constants[node]
    is_fixed = not true.is_meta and not _follows_the_sizes(c, node)
    if is_fixed and (value := _listed(c, true, FEW)):
        return value
    try:
        return _by_its_op(c, node)
    except (Unsupported, Drawn):
        if is_fixed and (value := _listed(c, true, MOST_LISTED)):
            return value
        raise Drawn from None


def _drawn(c: Converter, true: Tensor, shape: tuple[Size, ...]) -> Value:
    layer = Layer("", CONSTANTS, {"shape": shape} | constants.description(true))
    c.net.inputs.append(layer)
    c.net.constants[layer] = true
    return Value(layer, shape)


def of_values(c: Converter, true: Tensor, shape: tuple[Size, ...]) -> Value:
    """For a constant whose ops cannot be followed."""
    with _computing(c, c.node):
        is_fixed = not true.is_meta and all(isinstance(size, int) for size in shape)
        listed = _listed(c, true, MOST_LISTED) if is_fixed else None
    return (
        c.floats(replace(listed, is_float=False, is_exact=True))
        if listed
        else _drawn(c, true, shape)
    )


@handles(CONSTANT)
def _constant(c: Converter, node: Node) -> Value:
    if node not in c.exact:
        try:
            with _computing(c, node):
                c.exact[node] = replace(_computed(c, node), shape=c.shape(node))
        except Drawn:
            if c.is_in_constant:
                raise
            c.exact[node] = _drawn(c, c.constants[node], c.shape(node))
    if c.is_in_constant and c.exact[node].layer in c.net.constants:
        raise Drawn
    return c.exact[node]


def _filled(c: Converter, value: Any) -> Value:
    if isinstance(value, sympy.Basic):
        return combined(c, "add", _filled(c, 0), value)
    return c.emit("constant", None, shape=c.out, values=[value + 0])


for _names, _value in (("zeros empty", 0), ("ones", 1)):
    for _name in _names.split():
        _forms = (FACTORY + form for form in (_name, f"{_name}_like", f"new_{_name}"))
        handles(*_forms)(lambda c, *_, value=_value: _filled(c, value))
handles(f"{FACTORY}full", f"{FACTORY}full_like")(lambda c, _, value, *__: _filled(c, value))
handles(f"{FACTORY}new_full")(lambda c, _, __, value, *___: _filled(c, value))
handles(f"{FACTORY}scalar_tensor")(lambda c, value, *_: _filled(c, value))


@handles(f"{FACTORY}arange")
def _arange(c: Converter, *arguments: Any) -> Value:
    schema = c.node.target._schema.arguments
    given = {one.name: value for one, value in zip(schema, arguments, strict=True)}
    y = scaled(c, counting(c, c.out[0]), given.get("step", 1))
    return combined(c, "add", y, given["start"]) if given.get("start") else y


def _diagonals(c: Converter) -> Value:
    """Each place's column less its row."""
    rows, columns = c.out[-2:]
    down = c.reshape(counting(c, rows), (rows, 1))
    return c.emit("sub", counting(c, columns), down, like=(rows, columns))


def _triangle(beyond: str, c: Converter, x: Node, diagonal: Size) -> Value:
    with _computing(c, c.node):
        mask = c.emit(beyond, _diagonals(c), value=diagonal)
    return c.emit("masked_fill", c.tensor(x), mask=mask, value=0)


handles("tril")(lambda c, x, diagonal: _triangle("greater", c, x, diagonal))
handles("triu")(lambda c, x, diagonal: _triangle("less", c, x, diagonal))
handles(f"{FACTORY}eye")(lambda c, *_: c.emit("equal", _diagonals(c), value=0))


@handles(f"{FACTORY}outer")
def _outer(c: Converter, column: Node, row: Node) -> Value:
    return c.emit("mul", c.reshape(c.tensor(column), (c.out[0], 1)), c.tensor(row))


@handles(f"{FACTORY}matmul", f"{FACTORY}bmm", f"{FACTORY}mm")
def _product(c: Converter, a: Node, b: Node) -> Any:
    """A GPU's matmul rounds its inputs, which positions cannot afford."""
    if c.shape(a)[-1] == 1 and min(len(c.shape(a)), len(c.shape(b))) > 1:
        return c.emit("mul", c.tensor(a), c.tensor(b))
    return HANDLERS["matmul"](c, a, b)


@handles(f"{FACTORY}remainder")
def _remainder(c: Converter, x: Node, by: Any) -> Value:
    whole = c.emit("floor", combined(c, "div", c.tensor(x), by))
    return c.emit("sub", c.tensor(x), combined(c, "mul", whole, by))


@handles("one_hot")
def _one_hot(c: Converter, labels: Node, classes: int) -> Value:
    if not isinstance(classes, int) or classes < 1:
        raise Unsupported("without a fixed num_classes")
    c.limit_indices(c.raw(labels), classes)
    column = c.reshape(c.tensor(labels), (*c.out[:-1], 1))
    numbers = replace(counting(c, classes), is_float=c.is_in_constant, is_exact=True)
    return c.emit("equal", column, c.floats(numbers), like=c.out)
