"""A scenario file's net, before it has names and blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

# A whole number, or a SymPy expression of the file's sizes.
Size = Any
View = Callable[[Tensor], Tensor]
# The module of the layers that depend on no input and no weight. They come first.
CONSTANTS = "constants"


class Unsupported(Exception):
    """What a scenario file cannot say. The text names the case, where the op alone does not."""


@dataclass(eq=False)
class Layer:
    """Also the net's input and each entry of its data, whose `op` is empty."""

    op: str
    path: str
    keys: dict[str, Any] = field(default_factory=dict)
    # By key: `from`, `with`, `mask` and the others whose values are names.
    reads: dict[str, list["Value"]] = field(default_factory=dict)
    # Burn's name for each of its own tensors: the original, and its view in Burn's layout.
    weights: dict[str, tuple[Tensor, View]] = field(default_factory=dict)
    name: str = ""
    # The half precision of the autocast block that it is in.
    autocast: str | None = None

    def sources(self) -> list["Value"]:
        return [value for values in self.reads.values() for value in values]


@dataclass(frozen=True)
class Value:
    layer: Layer
    shape: tuple[Size, ...] = ()
    is_float: bool = True
    # Tells a further result of the layer from its first.
    suffix: str = ""
    # A constant that is still in f32, whatever the net's type.
    is_exact: bool = False


@dataclass
class Net:
    sizes: dict[str, int]
    # The first is the file's `input`, and the others are its [data].
    inputs: list[Layer] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    # The true values of the constants that the file cannot compute, and draws at random.
    constants: dict[Layer, Tensor] = field(default_factory=dict)
    # Tokens whose embeddings PyTorch does not train.
    padding: set[int] = field(default_factory=set)
    # For a size, its `min` and its `max`.
    limits: dict[str, dict[str, int]] = field(default_factory=dict)
    # The original's names for each of its tensors, by that tensor's `id`.
    tensor_names: dict[int, list[str]] = field(default_factory=dict)
    # The file's [checkpoint].
    unused_tensors: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    output_rank: int = 0
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def drop_unused(self) -> None:
        needed = {self.layers[-1]}
        for layer in reversed(self.layers):
            if layer in needed or layer.weights:
                needed |= {layer, *(value.layer for value in layer.sources())}
        self.layers = [layer for layer in self.layers if layer in needed]
        self.constants = {layer: true for layer, true in self.constants.items() if layer in needed}
        self.inputs = [x for x in self.inputs if x in needed or x.path != CONSTANTS]

    def freeze_detached(self) -> None:
        """Weights that reach the output only through `detach` get no gradient, and do not train."""

        def reached(stops_at: str | None) -> set[Layer]:
            found = {self.layers[-1]}
            for layer in reversed(self.layers):
                if layer in found and layer.op != stops_at:
                    found |= {value.layer for value in layer.sources()}
            return found

        for layer in reached(None) - reached("detach"):
            if "trainable" in layer.keys:
                layer.keys["trainable"] = False

    def give_names(self) -> None:
        """A module's only layer has its name. Any other adds its op to that."""
        counts: dict[str, int] = {}
        for layer in self.layers:
            parts = layer.path.split(".")
            for prefix in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
                counts[prefix] = counts.get(prefix, 0) + 1
        taken = {"input"}
        self.inputs[0].name = "input"
        for layer in self.inputs[1:] + self.layers:
            is_alone = not layer.op or (layer.path and counts[layer.path] == 1)
            base = layer.path if is_alone else f"{layer.path}.{layer.op}".lstrip(".")
            names = (base if n == 1 else f"{base}_{n}" for n in range(1, len(taken) + 2))
            layer.name = next(name for name in names if name not in taken)
            taken.add(layer.name)
