"""Finds the modules that repeat, and makes each kind a block whose parameters are what differs."""

import itertools
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from net import Layer, Net, Value

LEAST_LAYERS = 3
RESERVED = ("op", "name", "from", "repeat", "first", "when", "layers", "same", "valid", "nearest")


@dataclass
class Block:
    name: str
    # The first use, whose layers stand for those of all.
    model: "Use"
    # The parameter for a key of the layer at a place.
    parameters: dict[tuple[int, str], str] = field(default_factory=dict)


@dataclass(eq=False)
class Use:
    """One module's consecutive layers."""

    name: str
    layers: list[Layer]
    entry: Value
    block: Block | None = None

    def arguments(self) -> dict[str, Any]:
        named = self.block.parameters.items() if self.block else ()
        return {name: self.layers[at].keys[key] for (at, key), name in named}

    def local_name(self, layer: Layer) -> str:
        return layer.name.removeprefix(f"{self.name}.")

    def structure(self) -> Hashable:
        places = {layer: at for at, layer in enumerate(self.layers)}

        def source(value: Value) -> Hashable:
            is_entry = (value.layer, value.suffix) == (self.entry.layer, self.entry.suffix)
            return "input" if is_entry else (places.get(value.layer, value.layer), value.suffix)

        return tuple(
            (self.local_name(layer), layer.op, tuple(layer.keys))
            + tuple((key, *map(source, values)) for key, values in layer.reads.items())
            for layer in self.layers
        )


def _numbered_prefix(path: str, level: int) -> str | None:
    """The path up to the part that is the `level`-th to end in a number."""
    ends = [found.end() for found in re.finditer(r"\d+(?=\.|$)", path)]
    return path[: ends[level]] if level < len(ends) else None


def _use(
    name: str, layers: list[Layer], readers: dict[Layer, list[tuple[Layer, str]]]
) -> Use | None:
    """A block has one result, and its own names must not hide what it reads from outside."""
    layers = layers[1:] if layers[0].op == "concat" else layers
    inside = set(layers)
    outer = [value for layer in layers for value in layer.sources() if value.layer not in inside]
    if len(layers) < LEAST_LAYERS or not outer or "names" in layers[-1].keys:
        return None
    for layer in layers:
        keys = {key for reader, key in readers.get(layer, []) if reader not in inside}
        if keys and (layer is not layers[-1] or keys & {"weights", "tied"}):
            return None
    entry = next((value for value in outer if value.layer.op and value.shape), outer[0])
    use = Use(name, layers, entry)
    own = {"input", *map(use.local_name, layers)}
    is_hidden = any(value.layer.name in own for value in outer if value.layer is not entry.layer)
    return None if is_hidden or len(own) <= len(layers) or not entry.shape else use


def _block(uses: list[Use], taken: set[str], sizes: set[str]) -> Block:
    def unique(base: str, among: set[str]) -> str:
        names = (base if n == 1 else f"{base}_{n}" for n in itertools.count(1))
        return next(name for name in names if name not in among)

    words = re.findall(r"[A-Za-z]+", uses[0].name) or ["module"]
    block = Block(
        unique(f"{words[-1].lower().removesuffix('s')}_block".replace("block_", ""), taken), uses[0]
    )
    by_values: dict[str, str] = {}
    for at, layer in enumerate(uses[0].layers):
        for key in layer.keys:
            values = [repr(use.layers[at].keys[key]) for use in uses]
            if len(set(values)) > 1:
                name = unique(key, {*by_values.values(), *RESERVED, *sizes})
                block.parameters[at, key] = by_values.setdefault(repr(values), name)
    return block


def _fold(net: Net, levels: tuple[int, ...]) -> list[Layer | Use]:
    readers: dict[Layer, list[tuple[Layer, str]]] = {}
    for layer in net.layers:
        for key, values in layer.reads.items():
            for value in values:
                readers.setdefault(value.layer, []).append((layer, key))
    use_of: dict[Layer, Use] = {}
    blocks: set[str] = set()
    names = {layer.name for layer in net.inputs + net.layers}
    for level in levels:
        alike: dict[Hashable, list[Use]] = {}
        for name, run in itertools.groupby(net.layers, lambda x: _numbered_prefix(x.path, level)):  # noqa: B023
            layers = list(run)
            is_free = name not in names and not any(layer in use_of for layer in layers)
            if name and is_free and (use := _use(name, layers, readers)):
                names.add(name)
                alike.setdefault(use.structure(), []).append(use)
        for uses in (uses for uses in alike.values() if len(uses) > 1):
            block = _block(uses, blocks, set(net.sizes))
            blocks.add(block.name)
            for use in uses:
                use.block = block
                use_of.update(dict.fromkeys(use.layers, use))
    return list(dict.fromkeys(use_of.get(layer, layer) for layer in net.layers))


def blocks_of(entries: list[Layer | Use]) -> list[Block]:
    return list({e.block.name: e.block for e in entries if isinstance(e, Use) and e.block}.values())


def fold(net: Net) -> list[Layer | Use]:
    """Modules nest, so it tries their levels in several orders, and takes the shortest file."""

    def lines(entries: list[Layer | Use]) -> int:
        return len(entries) + sum(len(block.model.layers) for block in blocks_of(entries))

    return min((_fold(net, order) for order in ((0, 1, 2), (1, 0, 2), (2, 1, 0))), key=lines)
