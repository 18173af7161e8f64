"""The sizes beyond which the original model cannot run."""

from dataclasses import replace

import constants
import sympy
from converter import Converter
from torch import fx


def of_export(c: Converter) -> None:
    """Keeps the ranges that export has found. It assumes every open axis to be 2 or more."""
    for symbol, allowed in c.traced.program.range_constraints.items():
        name = c.traced.names.get(symbol)
        if isinstance(name, sympy.Symbol) and isinstance(allowed.lower, sympy.Integer):
            if allowed.lower > 2:
                c.net.limits.setdefault(str(name), {})["min"] = int(allowed.lower)
            if isinstance(allowed.upper, sympy.Integer):
                c.limit_size(name, int(allowed.upper))


def of_lookup(c: Converter, indices: fx.Node, count: int) -> None:
    """Positions that grow with a size must stay within their table, which export cannot see."""

    def highest(name: str, size: int) -> int | None:
        resized = replace(c.traced, sizes=c.traced.sizes | {name: size})
        try:
            values = constants.again(resized, c.constants, indices)
        except (IndexError, RuntimeError):
            return None
        return None if values is None or values.is_meta else int(values.max())

    if indices not in c.constants or c.constants[indices].is_meta:
        return
    now = int(c.constants[indices].max())
    open_axes = (size for size in c.shape(indices) if isinstance(size, sympy.Symbol))
    for axis in open_axes:
        name, size = str(axis), c.traced.sizes[str(axis)]
        growth = (highest(name, size + 1) or 0) - now
        if growth > 0:
            most = size + (count - 1 - now) // growth
            beyond = highest(name, most + 1)
            # Relative positions grow at first, and then fall into their last bucket.
            if beyond is None or beyond >= count:
                c.limit_size(axis, most)
