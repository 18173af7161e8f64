"""Views with more axes than a file's tensors may have, as when a volume is cut into windows."""

import math
from dataclasses import dataclass
from typing import Any

from aten_shapes import permuted
from constants import op_name
from converter import MAX_RANK, SPECIAL_CASES, Converter
from net import Size, Unsupported, Value
from torch.fx import Node

KEEP_ORDER = ["view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"]
KEEP_ORDER += ["view_as", "reshape_as", "clone", "contiguous", "alias"]


@dataclass
class Wide:
    """A tensor of too many axes. `values` has its elements in their order, in any shape."""

    values: Value


def _shape(c: Converter, node: Node) -> list[Size]:
    return [c.traced.size(size) for size in getattr(node.meta.get("val"), "shape", [])]


def _rearranged(c: Converter, x: Value, shape: list[Size], axes: list[int]) -> Value:
    """`permute`, in as many steps of few axes as it takes."""
    order, wanted = ([axis for axis in some if shape[axis] != 1] for some in (sorted(axes), axes))
    while order != wanted:
        # Axes that stay neighbours move as one.
        groups = [[order[0]]]
        for axis in order[1:]:
            follows = wanted.index(axis) == wanted.index(groups[-1][-1]) + 1
            groups[-1:] = [[*groups[-1], axis]] if follows else [groups[-1], [axis]]
        moved = sorted(groups, key=lambda group: wanted.index(group[0]))
        if len(groups) > MAX_RANK:
            # The first group that is out of place goes to its place.
            start = next(at for at, group in enumerate(groups) if group != moved[at])
            at = groups.index(moved[start])
            parts = (groups[:start], groups[start:at], [groups[at]], groups[at + 1 :])
            before, passed, own, after = (sum(part, []) for part in parts)
            groups = [group for group in (before, passed, own, after) if group]
            moved = [group for group in (before, own, passed, after) if group]
        x = c.reshape(x, [math.prod(shape[axis] for axis in group) for group in groups])
        x, order = permuted(c, x, [groups.index(group) for group in moved]), sum(moved, [])
    return x


def _case(c: Converter, node: Node) -> Any:
    if all(len(_shape(c, one)) <= MAX_RANK for one in (node, *node.all_input_nodes)):
        return None
    name, first = op_name(node), node.all_input_nodes[0]
    if name not in (*KEEP_ORDER, "permute", "transpose") or first in c.constants:
        raise Unsupported(f"on a tensor of more than {MAX_RANK} axes")
    given = c.values.get(first)
    x, shape = given.values if isinstance(given, Wide) else c.tensor(first), _shape(c, first)
    if name not in KEEP_ORDER:
        axes, numbers = list(range(len(shape))), c.arguments(node)[1:]
        if name == "transpose":
            axes[numbers[0]], axes[numbers[1]] = axes[numbers[1]], axes[numbers[0]]
        else:
            axes = [axes[axis] for axis in numbers[0]]
        x = _rearranged(c, x, shape, axes)
    return Wide(x) if len(_shape(c, node)) > MAX_RANK else c.reshape(x, c.out)


SPECIAL_CASES.append(_case)
