"""Finds the layers that a model spells out in simpler ops: rotary positions and RMS norm."""

from collections import Counter
from dataclasses import replace
from typing import Any

import constants
import torch
from aten_shapes import swapped
from constants import op_name
from converter import SPECIAL_CASES, Converter, flat
from net import Layer, Net, Value
from torch import Tensor
from torch.fx import Node


def _factors(c: Converter, node: Any) -> tuple[Node, Node] | None:
    """Those of a product with a constant, which comes second."""
    if not isinstance(node, Node) or op_name(node) != "mul" or len(node.all_input_nodes) != 2:
        return None
    x, table = sorted(node.all_input_nodes, key=lambda one: one in c.constants)
    return (x, table) if table in c.constants and x not in c.constants else None


def _swaps_halves(c: Converter, node: Node, x: Node) -> bool:
    """Whether it is `cat([-second half, first half])` of `x`."""
    if op_name(node) != "cat" or len(node.all_input_nodes) != 2 or c.shape(node) != c.shape(x):
        return False
    negated, first = (c.values[part] for part in node.all_input_nodes)
    if negated.layer.op != "neg":
        return False
    rank, half = len(c.shape(x)), c.shape(x)[-1] // 2

    def is_half(part: Value, start: int) -> bool:
        keys = part.layer.keys
        is_slice = part.layer.op == "slice" and part.layer.reads["from"] == [c.tensor(x)]
        is_last = is_slice and keys["axis"] % rank == rank - 1 and keys.get("step", 1) == 1
        return is_last and keys["start"] == start and part.shape[-1] == half

    return is_half(first, 0) and is_half(negated.layer.reads["from"][0], half)


def _table(c: Converter, node: Node) -> Tensor | None:
    table: Tensor | None = c.constants[node]
    if c.constants[node].is_meta:
        sizes = {name: min(size, 64) for name, size in c.traced.sizes.items()}
        table = constants.again(replace(c.traced, sizes=sizes), c.constants, node)
    return None if table is None or table.is_meta else table[(None,) * (4 - table.dim())]


def _rates(c: Converter, cos: Node, sin: Node, axis: int) -> Tensor | None:
    """Each pair's angle for one token, if the tables follow from that along `axis`."""
    tables = [table for table in (_table(c, cos), _table(c, sin)) if table is not None]
    if len(tables) < 2 or any(
        table.shape[axis] < 2 or table.shape[3 - axis] > 1 for table in tables
    ):
        return None
    is_rough = tables[0].dtype.itemsize < 4
    cosines, sines = (table.squeeze(3 - axis).double() for table in tables)
    half = cosines.shape[2] // 2
    stored = [c.constants[one] for one in constants.ancestors(c.constants, cos) if not one.args]
    # The model's own numbers have more digits than an angle that is read back.
    guesses: list[Tensor] = [own.double() for own in stored if own.shape == (half,)]
    for rates in (*guesses, sines[0, 1, :half].atan2(cosines[0, 1, :half])):
        angles = torch.arange(cosines.shape[1])[:, None] * rates.repeat(2)
        errors = (cosines - angles.cos()).abs().maximum((sines - angles.sin()).abs())
        if bool((errors <= (1e-2 if is_rough else 1e-6) + 3e-7 * angles.abs()).all()):
            return rates
    return None


def _keys(rates: Tensor) -> dict[str, Any]:
    half = len(rates)
    theta = float(f"{float(rates[-1]) ** (-half / max(half - 1, 1)):.5g}") if rates[-1] > 0 else 1
    if torch.allclose(rates, theta ** (torch.arange(half).double() / -half), 1e-6, 0):
        return {"theta": float(theta)}
    return {"rates": [float(f"{rate:.9g}") for rate in rates.tolist()]}


def _rotary(c: Converter, node: Node) -> Value | None:
    if op_name(node) != "add" or node.kwargs or getattr(node.meta["val"], "ndim", 0) != 4:
        return None
    terms = [term for term in (_factors(c, one) for one in node.args) if term]
    if len(terms) != 2:
        return None
    (x, cos), (turned, sin) = sorted(terms, key=lambda term: op_name(term[0]) == "cat")
    if c.shape(x) != c.out or not _swaps_halves(c, turned, x):
        return None
    for axis in (1, 2):
        if (rates := _rates(c, cos, sin, axis)) is not None:
            y = swapped(c, c.tensor(x), 1, axis)
            batch, tokens, heads, width = y.shape
            joined = c.reshape(y, (batch, tokens, heads * width))
            joined = c.emit("rotary", joined, heads=heads, **_keys(rates))
            return swapped(c, c.reshape(joined, y.shape), 1, axis)
    return None


SPECIAL_CASES.append(_rotary)


def _before(value: Value | None, op: str, **keys: Any) -> Value | None:
    """What the layer of `value` reads, if that is this op with these keys."""
    if value is None or value.layer.op != op:
        return None
    is_alike = all(value.layer.keys.get(key) == wanted for key, wanted in keys.items())
    return value.layer.reads["from"][0] if is_alike else None


def _normalised(layer: Layer) -> tuple[Value, float] | None:
    """The tensor and the epsilon, if the layer divides that by its root mean square."""
    if layer.op not in ("mul", "div") or len(layer.sources()) != 2:
        return None
    first, second = layer.sources()
    for x, factor in [(first, second), *[(second, first)] * (layer.op == "mul")]:
        shifted = _before(factor, "rsqrt" if layer.op == "mul" else "sqrt")
        squares = _before(_before(shifted, "add"), "mean", axes=[len(x.shape) - 1], keep=True)
        base = _before(squares, "pow", exponent=2) or _before(squares, "square")
        if base and shifted and base.layer is x.layer and shifted.layer.keys.get("value", 0) > 0:
            return x, shifted.layer.keys["value"]
    return None


def _rms_norm(layer: Layer, readers: Counter[Layer]) -> None:
    if layer.op != "mul" or len(layer.sources()) != 2:
        return
    y, scale = sorted(layer.sources(), key=lambda value: value.layer.op == "parameter")
    found, own = _normalised(y.layer), scale.layer
    if found and own.op == "parameter" and readers[own] == 1 and scale.shape == found[0].shape[-1:]:
        layer.op, layer.reads = "rms_norm", {"from": [found[0]]}
        layer.keys = {"eps": found[1], "trainable": own.keys["trainable"]}
        layer.weights, own.weights = {"gamma": (own.weights["weight"][0], flat)}, {}


def _merged_linear(layer: Layer, readers: Counter[Layer]) -> None:
    """A linear layer between reshapes that only merge its leading axes and split them again."""
    y = layer.reads["from"][0] if layer.op == "reshape" else None
    rows = _before(y, "linear")
    x = _before(rows, "reshape")
    if y and rows and x and readers[y.layer] == 1 and "tied" not in y.layer.reads:
        is_merged = len(rows.shape) == 2 and x.shape[-1] == rows.shape[-1]
        if (
            is_merged
            and "weights" not in y.layer.reads
            and x.shape[:-1] == layer.keys["shape"][:-1]
        ):
            linear = y.layer
            layer.op, layer.path, layer.reads = "linear", linear.path, {"from": [x]}
            layer.keys, layer.autocast = linear.keys | {"matmul": "merged"}, linear.autocast
            layer.weights, linear.weights = linear.weights, {}


def in_layers(net: Net) -> None:
    """Rewrites the last layer of each pattern. The others are then unused."""
    net.drop_unused()
    readers = Counter(value.layer for layer in net.layers for value in layer.sources())
    for layer in net.layers:
        _rms_norm(layer, readers)
        _merged_linear(layer, readers)
    net.drop_unused()
