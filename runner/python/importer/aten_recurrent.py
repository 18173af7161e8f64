"""PyTorch's LSTM and GRU, as one layer for each of their layers and directions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from aten_shapes import joined, sliced, swapped
from constants import is_filled_with
from converter import Converter, handles
from exchange import gate_parts
from net import Unsupported, Value
from torch.fx import Node

FIELDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _recurrent(
    kind: str, c: Converter, x: Node, first: Any, weights: list[Node], *options: Any
) -> list[Callable[[], Value]]:
    if not isinstance(options[0], bool):
        raise Unsupported("of a packed sequence")
    has_bias, layers, dropout, trains, is_bidirectional, is_batch_first = options
    directions, each = 1 + is_bidirectional, 4 if has_bias else 2
    if len(weights) != layers * directions * each or not c.owns(*weights):
        raise Unsupported("with a projection, or with weights that are used elsewhere")
    first = first if isinstance(first, list) else [first]
    first = [] if all(is_filled_with(c.constants.get(node), 0) for node in first) else first
    wants_cell = any(user.args[1] == 2 and user in c.live for user in c.node.users)
    y = c.tensor(x) if is_batch_first else swapped(c, c.tensor(x), 0, 1)
    (batch, tokens, _), out = y.shape, c.shape(weights[1])[1]
    outputs: list[Value] = []

    for layer in range(layers):
        y = c.emit("dropout", y, p=dropout) if layer and trains and dropout else y
        halves = []
        for at in range(layer * directions, (layer + 1) * directions):
            state = [c.reshape(sliced(c, c.tensor(n), 0, at, at + 1), (batch, out)) for n in first]
            given = c.emit("flip", y, axis=1) if at % directions else y
            half = c.emit(
                kind.lower(), given, *state, out=out, bias=has_bias, like=(batch, tokens, out)
            )
            own = zip(FIELDS, weights[at * each : (at + 1) * each], strict=False)
            c.weighted(
                half,
                *(
                    (name, node, view)
                    for field, node in own
                    for name, view in gate_parts(kind, field)
                ),
            )
            if wants_cell:
                half.layer.keys["names"] = (".outputs", ".cell")
            outputs.append(half)
            halves.append(c.emit("flip", half, axis=1) if at % directions else half)
        y = joined(c, halves, 2)

    def stacked(state_of: Callable[[Value], Value]) -> Value:
        return joined(c, [c.reshape(state_of(half), (1, batch, out)) for half in outputs], 0)

    return [
        lambda: y if is_batch_first else swapped(c, y, 0, 1),
        lambda: stacked(lambda half: sliced(c, half, 1, tokens - 1, tokens)),
        lambda: stacked(lambda half: replace(half, shape=(batch, out), suffix=".cell")),
    ]


handles("lstm")(partial(_recurrent, "LSTM"))
handles("gru")(partial(_recurrent, "GRU"))
