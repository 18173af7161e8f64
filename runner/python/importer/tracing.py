"""Exports a model with its named axes left open, and names the symbols that stand for them."""

from dataclasses import dataclass
from typing import Any
from unittest import mock

import regions
import sympy
import torch
from net import Size, Unsupported
from sources import Called, Refusal, Source
from spellings import SPELLINGS


@dataclass
class Traced:
    program: torch.export.ExportedProgram
    # The values of the axes that stayed open.
    sizes: dict[str, int]
    names: dict[sympy.Symbol, sympy.Symbol]

    def size(self, value: Any) -> Size:
        """A number that may depend on the open axes, in terms of their names."""
        if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value
        expression = value.node.expr
        if not expression.free_symbols <= self.names.keys():
            raise Unsupported("a size that depends on the data")
        named = expression.xreplace(self.names)
        return int(named) if named.is_Integer else named

    def concrete(self, value: Any) -> Any:
        size = self.size(value)
        if not isinstance(size, sympy.Basic):
            return size
        number = size.xreplace(
            {name: sympy.Integer(self.sizes[str(name)]) for name in size.free_symbols}
        )
        return (
            int(number)
            if number.is_Integer
            else float(number)
            if number.is_Number
            else bool(number)
        )


def _no_layer_drop(*shape: Any, real: Any = torch.rand, **options: Any) -> Any:
    """A branch on a random number cannot be exported, and the most memory is with every layer."""
    return 1.0 if shape in (([],), ((),)) else real(*shape, **options)


def _no_second_derivative(*_: Any, **__: Any) -> None:
    raise Refusal(
        "the model calls torch.autograd.grad in its forward pass. Training through that needs "
        "second derivatives, which Burn does not have"
    )


def without_layer_drop() -> Any:
    return mock.patch("torch.rand", _no_layer_drop)


def stated_sizes(source: Source) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, size in (axis for given in source.inputs for axis in given.axes):
        if name and sizes.setdefault(name, size) != size:
            raise Refusal(f"the inputs give `{name}` as both {sizes[name]} and {size}")
    return sizes


def trace(source: Source, open_names: set[str]) -> Traced:
    """An axis that the model turns out to fix is left out of the result's sizes."""
    examples, dynamic = [], []
    for given in source.inputs:
        # Export takes an axis of 1 to be fixed.
        shape = [max(size, 2) if name in open_names else size for name, size in given.axes]
        examples.append(
            torch.empty(shape, dtype=torch.int64 if given.is_int else source.input_dtype)
        )
        auto = torch.export.Dim.AUTO
        dynamic.append({at: auto for at, (name, _) in enumerate(given.axes) if name in open_names})
    with without_layer_drop(), mock.patch("torch.autograd.grad", _no_second_derivative):
        program = torch.export.export(
            Called(source), tuple(examples), dynamic_shapes={"inputs": tuple(dynamic)}
        )
    regions.inline(program)
    return _named(program, source, open_names)


def _named(program: torch.export.ExportedProgram, source: Source, open_names: set[str]) -> Traced:
    nodes = {node.name: node for node in program.graph.nodes}
    names: dict[sympy.Symbol, sympy.Symbol] = {}
    fixed = set()
    for given, node_name in zip(source.inputs, program.graph_signature.user_inputs, strict=True):
        for (name, _), size in zip(
            given.axes, nodes[str(node_name)].meta["val"].shape, strict=True
        ):
            if name is None or name not in open_names:
                continue
            symbol = size.node.expr if isinstance(size, torch.SymInt) else None
            if isinstance(symbol, sympy.Symbol):
                names.setdefault(symbol, sympy.Symbol(name, positive=True, integer=True))
            else:
                fixed.add(name)
    stated = stated_sizes(source)
    if any(stated[name] == 1 for name in fixed):
        return trace(source, open_names - fixed)
    names = {
        old: sympy.Integer(stated[str(new)]) if str(new) in fixed else new
        for old, new in names.items()
    }
    kept = {str(name) for name in names.values()}
    return Traced(program, {name: size for name, size in stated.items() if name in kept}, names)


def decomposed(traced: Traced, source: Source, kept: set[str]) -> Traced:
    """With no op in place, and each that is not among `kept` spelt out in simpler ones."""
    table = torch.export.default_decompositions()
    for op in [op for op in table if op.overloadpacket.__name__ in kept]:
        table.pop(op)
    for op, spelling in SPELLINGS.items():
        table[op] = spelling
    return _named(traced.program.run_decompositions(table), source, set(traced.sizes))
