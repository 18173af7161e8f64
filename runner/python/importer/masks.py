"""Recognises causal and sliding-window attention masks, also beyond the imported length."""

from dataclasses import dataclass, replace

import constants
import torch
from converter import Converter
from torch import Tensor, fx

# Smaller numbers in the code of a mask are axes and offsets.
LEAST_WINDOW = 3


@dataclass
class Causal:
    # How many of the latest keys a query sees, if not all.
    window: int | None = None


def _pattern(seen: Tensor | None) -> Causal | None:
    if seen is None or seen.dim() < 2 or not 1 < seen.shape[-1] == seen.shape[-2]:
        return None
    length, window = seen.shape[-1], int(seen[..., -1, :].sum(-1).max())
    expected = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    if window == 0 or not torch.equal(seen, expected.expand_as(seen)):
        return None
    return Causal(window if window < length else None)


def _numbers_in(nodes: list[fx.Node]) -> list[int]:
    """Any of them could be a window that the imported length does not reach."""
    comparisons = ("add", "sub", "rsub", "lt", "le", "gt", "ge", "floordiv", "floor_divide", "div")
    arguments = (a for node in nodes if constants.op_name(node) in comparisons for a in node.args)
    return sorted({abs(a) for a in arguments if type(a) is int and abs(a) >= LEAST_WINDOW})


def _at_length(c: Converter, mask: fx.Node, axis: str, length: int) -> Causal | None:
    resized = replace(c.traced, sizes=c.traced.sizes | {axis: length})
    try:
        return _pattern(constants.visible(constants.again(resized, c.constants, mask)))
    except (IndexError, RuntimeError):
        return None


def causal(c: Converter, mask: fx.Node) -> Causal | None:
    """What the mask is at every length, if it is causal and nothing else."""
    found = _pattern(constants.visible(c.constants.get(mask)))
    axis = str(c.shape(mask)[-1])
    if found != Causal() or axis not in c.traced.sizes:
        return found
    length = c.traced.sizes[axis]
    for number in _numbers_in(constants.ancestors(c.constants, mask)):
        later = _at_length(c, mask, axis, number + 2) if number + 2 > length else found
        if later is None:
            # The mask may change there in a way that the file cannot say.
            c.limit_size(axis, max(number, length))
            break
        if later.window:
            return later
    return found
