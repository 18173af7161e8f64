"""Walks an exported graph, and has a handler write each op as layers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import constants
import sympy
import torch
from constants import is_number, op_name
from net import CONSTANTS, Layer, Net, Size, Unsupported, Value, View
from regions import autocast_of
from sources import Source
from torch import Tensor, fx
from tracing import Traced

MAX_RANK = 6
# Takes the converter and the op's arguments. Several results come as functions, called on demand.
Handler = Callable[..., Value | Sequence[Callable[[], Value]] | tuple[Value, Value]]
HANDLERS: dict[str, Handler] = {}
# Starts the name of an op that reads or gives complex numbers.
COMPLEX = "complex "
# Each is offered every op before its handler. It gives `None` unless the op is one of its cases.
SPECIAL_CASES: list[Callable[["Converter", fx.Node], Any]] = []
# The names in HANDLERS of the functions that write a constant, and that make one from sizes.
CONSTANT, FACTORY = "a constant", "factory "
# A field's name in Burn, the argument that holds it, and its view in Burn's layout.
Field = tuple[str, fx.Node | None, View]


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    returns = getattr(getattr(node.target, "_schema", None), "returns", [])
    return any(one.alias_info and not one.alias_info.is_write for one in returns)


def _is_complex(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor) and node.meta["val"].is_complex()


def _as_called(node: fx.Node) -> str:
    """The name of the function in the model's code, of which this op may be only a part."""
    _, called = node.meta.get("torch_fn") or ("", "")
    name: str = called.rpartition(".")[2]
    return op_name(node) if not name or name == "default" or "OpOverload" in called else name


class Converter:
    def __init__(self, traced: Traced, source: Source) -> None:
        self.traced, self.source, self.net = traced, source, Net(traced.sizes)
        self.nodes = list(traced.program.graph.nodes)
        self.node = self.nodes[0]
        self.values: dict[fx.Node, Any] = {}
        self.parameters: dict[fx.Node, tuple[str, Tensor]] = {}
        self.owners: dict[int, Layer] = {}
        self.as_floats: dict[Value, Value] = {}
        # The constants as the file computes them, those that it lists, and the layers of both.
        self.exact: dict[fx.Node, Value] = {}
        self.listed: list[tuple[Tensor, Value]] = []
        self.constant_layers: dict[str, Layer] = {}
        self.is_in_constant = False
        self.masks: dict[fx.Node, Any] = {}
        self.unsupported: list[tuple[str, str]] = []
        self.constants = constants.evaluate(traced, self._placeholders())
        self.live = self._live()
        self.uses: dict[int, list[fx.Node]] = {}
        for node, (_, weight) in self.parameters.items():
            self.uses.setdefault(id(weight), []).extend(n for n in node.users if n in self.live)

    def _placeholders(self) -> dict[fx.Node, Any]:
        """Sorts them into inputs, parameters, and the buffers that it returns."""
        program, known, given = self.traced.program, {}, iter(self.source.inputs)
        stored = {**program.state_dict, **program.constants}
        module, names = self.source.module, self.net.tensor_names
        for name, own in (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(),
        ):
            names.setdefault(id(own), []).append(name)
        for node, spec in zip(self.nodes, program.graph_signature.input_specs, strict=False):
            name = (spec.target or "").removeprefix("inner.")
            if spec.kind.name == "PARAMETER":
                self.parameters[node] = name, self.source.module.get_parameter(name)
            elif spec.persistent and self._is_learned(node, name):
                self.parameters[node] = name, module.get_buffer(name)
            elif spec.kind.name != "USER_INPUT":
                value = stored[spec.target or ""]
                is_stand_in = (
                    isinstance(value, Tensor) and value.numel() > 1 and not any(value.stride())
                )
                if isinstance(value, Tensor):
                    known[node] = value.to("meta") if is_stand_in else value.detach().clone()
                    names[id(known[node])] = [name]
            else:
                at, is_int = len(self.net.inputs), next(given).is_int
                name = self.source.keywords[at] if self.source.keywords else f"input{at + 1}"
                layer = Layer(
                    "", name, {"shape": self.shape(node)} | ({"below": None} if is_int else {})
                )
                self.net.inputs.append(layer)
                self.values[node] = Value(layer, self.shape(node), not is_int)
        return known

    def _is_learned(self, node: fx.Node, name: str) -> bool:
        """Whether a buffer's values are a checkpoint's to give, as those of a frozen norm are."""
        if name not in self.source.is_learned:
            own = self.source.module.get_buffer(name)
            is_statistic = any(
                "_norm" in op_name(use) or constants.mutates(use) for use in node.users
            )
            self.source.is_learned[name] = not is_statistic and constants.may_be_learned(own)
        return self.source.is_learned[name]

    def _live(self) -> set[fx.Node]:
        live = {self.nodes[-1].args[0][-1]}
        for node in reversed(self.nodes):
            if node in live and node not in self.constants and not is_number(node):
                live.update(node.all_input_nodes)
        return live

    @property
    def path(self) -> str:
        """Of the module that the present op is in."""
        stack = self.node.meta.get("nn_module_stack") or {}
        paths = [path for path, _ in stack.values() if path.startswith("inner.")]
        return paths[-1].removeprefix("inner.") if paths else ""

    def shape(self, node: fx.Node) -> tuple[Size, ...]:
        """A lone number has one axis here."""
        sizes = tuple(self.traced.size(size) for size in node.meta["val"].shape)
        if len(sizes) > MAX_RANK:
            raise Unsupported(f"a tensor of {len(sizes)} axes")
        return sizes or (1,)

    @property
    def out(self) -> tuple[Size, ...]:
        return self.shape(self.node)

    def emit(self, op: str, x: Value | None, *others: Value, **keys: Any) -> Value:
        """The result has the shape of `x`, unless `like` or the op's `shape` gives another."""
        if not self.source.has_dropout:
            keys.pop("dropout", None)
            if op == "dropout" and x:
                return x
        shape = keys.pop("like", None) or keys.get("shape") or (x.shape if x else ())
        reads = {"from": [x] if x else [], "with": list(others)}
        reads |= {key: [keys.pop(key)] for key in list(keys) if isinstance(keys[key], Value)}
        keys = {key: value for key, value in keys.items() if value is not None}
        layer = Layer(op, self.path, keys, {key: named for key, named in reads.items() if named})
        if self.is_in_constant or op == "float" and x and x.is_exact:
            layer.path = CONSTANTS
            # Repeated modules fold into one block only if they share their equal constants.
            sources = [(key, id(one.layer)) for key, named in layer.reads.items() for one in named]
            layer = self.constant_layers.setdefault(repr((op, keys, sources)), layer)
        else:
            layer.autocast = autocast_of(self.node)
            self.net.layers.append(layer)
        return Value(layer, tuple(shape), op != "int")

    def limit_size(self, size: Size, most: int) -> None:
        """Has the file refuse more than this, if the size is one of its open axes."""
        if str(size) in self.net.sizes:
            limit = self.net.limits.setdefault(str(size), {})
            limit["max"] = min(most, limit.get("max", most))

    def limit_indices(self, indices: Value, count: Size) -> None:
        """Has an input that picks among `count` things drawn below that."""
        origin = indices
        while origin.layer.op in ("float", "reshape", "slice", "permute", "expand", "concat"):
            origin = origin.layer.reads["from"][0]
        if "below" in origin.layer.keys and origin.layer not in self.net.constants:
            below = sympy.Min(origin.layer.keys["below"] or count, count)
            origin.layer.keys["below"] = int(below) if below.is_Integer else below

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.layer.op == "reshape":
            x = x.layer.reads["from"][0]
        return x if x.shape == tuple(shape) else self.emit("reshape", x, shape=tuple(shape))

    def raw(self, node: fx.Node) -> Value:
        """An argument as a value of any kind."""
        if node in self.constants:
            exact: Value = HANDLERS[CONSTANT](self, node)  # type: ignore[assignment]
            return exact if self.is_in_constant else replace(exact, is_float=False, is_exact=True)
        if node not in self.values:
            self.values[node] = self._parameter(node)
        value: Value = self.values[node]
        return value

    def tensor(self, node: fx.Node) -> Value:
        """An argument as floats. Integers are exact in those, and flags are 0 and 1."""
        return self.floats(self.raw(node))

    def floats(self, value: Value) -> Value:
        if not value.is_float and value not in self.as_floats:
            self.as_floats[value] = self.emit("float", value)
        return self.as_floats.get(value, value)

    def number(self, argument: Any) -> Any:
        """`None` for a tensor, unless that is one fixed value."""
        if not isinstance(argument, fx.Node):
            return int(argument) if isinstance(argument, bool) else argument
        value = self.constants.get(argument)
        is_lone = value is not None and not value.is_meta and self.shape(argument) == (1,)
        return float(value.item()) if value is not None and is_lone else None

    def _parameter(self, node: fx.Node) -> Value:
        name, weight = self.parameters[node]
        if id(weight) not in self.owners:
            self.add_parameter(name, weight)
        return Value(self.owners[id(weight)], self.shape(node))

    def add_parameter(self, name: str, weight: Tensor) -> None:
        shape = tuple(weight.shape) or (1,)
        layer = self.emit("parameter", None, shape=shape, trainable=weight.requires_grad).layer
        if not isinstance(weight, torch.nn.Parameter) and len(weight.unique()) == 1:
            layer.keys["value"] = float(weight.unique())
        layer.path, layer.weights = name, {"weight": (weight, flat)}
        self.owners[id(weight)] = layer

    def owns(self, *arguments: fx.Node | None) -> bool:
        """Whether these are parameters that only ever go into this op, together."""

        def of(use: fx.Node) -> list[int]:
            nodes = [n for n in use.all_input_nodes if n in self.parameters]
            return [id(self.parameters[n][1]) for n in nodes]

        given = [node for node in arguments if node is not None]
        if not given or not all(node in self.parameters for node in given):
            return False
        weights = [self.parameters[node][1] for node in given]
        uses = [use for weight in weights for use in self.uses[id(weight)]]
        is_alike = all(use.target == self.node.target and of(use) == of(self.node) for use in uses)
        return is_alike and len({weight.requires_grad for weight in weights}) == 1

    def weighted(self, y: Value, *fields: Field) -> Value:
        """Gives the layer of `y` these parameters, or the earlier layer that has them."""
        own = {name: (self.parameters[node][1], view) for name, node, view in fields if node}
        first = next(iter(own.values()))[0]
        if (owner := self.owners.get(id(first))) is not None:
            y.layer.reads["weights"] = [Value(owner)]
        else:
            y.layer.weights, y.layer.keys["trainable"] = own, first.requires_grad
            self.owners.update({id(weight): y.layer for weight, _ in own.values()})
        return y

    def arguments(self, node: fx.Node) -> list[Any]:
        """All of them in the schema's order, with sizes in place of their nodes."""
        schema = node.target._schema.arguments  # type: ignore[union-attr]
        rest = [node.kwargs.get(one.name, one.default_value) for one in schema[len(node.args) :]]
        return list(
            fx.map_arg(
                [*node.args, *rest],
                lambda n: self.traced.size(n.meta["val"]) if is_number(n) else n,
            )
        )

    def _convert(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            results = self.values[node.all_input_nodes[0]]
            return results if isinstance(results, Value) else results[node.args[1]]()
        for case in SPECIAL_CASES:
            if (result := case(self, node)) is not None:
                return result
        name = COMPLEX * any(map(_is_complex, [node, *node.all_input_nodes])) + op_name(node)
        if name not in HANDLERS or not hasattr(node.target, "_schema"):
            raise Unsupported("of complex numbers" if name.startswith(COMPLEX) else "")
        return HANDLERS[name](self, *self.arguments(node))

    def changes_a_view(self) -> bool:
        """Whether an op in place reaches further than the graph's edges say."""
        for node in self.nodes:
            if node not in self.constants and constants.mutates(node):
                changed = node.all_input_nodes[0]
                if _is_view(changed) or any(_is_view(user) for user in changed.users):
                    return True
        return False

    def _computed(self) -> list[fx.Node]:
        calls = [node for node in self.nodes if node.op == "call_function" and node in self.live]
        return [node for node in calls if node not in self.constants and not is_number(node)]

    def without_handlers(self) -> list[str]:
        names = {op_name(node) for node in self._computed() if not _is_complex(node)}
        return sorted(names - HANDLERS.keys() - {"getitem", "view_as_real"})

    def run(self) -> Net:
        """The layers, some of them unused and none with a name."""
        for node in self._computed():
            self.node = node
            try:
                result = self._convert(node)
                is_one = isinstance(result, Value) and isinstance(node.meta["val"], Tensor)
                self.values[node] = replace(result, shape=self.out) if is_one else result
            except Unsupported as case:
                op = _as_called(
                    node.all_input_nodes[0] if node.target is operator.getitem else node
                )
                self.unsupported.append((f"{op} ({case})" if str(case) else op, self.path))
                self.values[node] = self._anything(node)
        if not self.unsupported:
            self._finish()
        return self.net

    def _anything(self, node: fx.Node) -> Value:
        """Lets the walk go on, to find every op that is not supported."""
        return Value(Layer("", ""), (1,) * len(getattr(node.meta.get("val"), "shape", [1])))

    def _finish(self) -> None:
        output = self.tensor(self.nodes[-1].args[0][-1])
        for name, weight in self.source.module.named_parameters():
            if id(weight) not in self.owners:
                self.add_parameter(name, weight)
                self.net.note("Some parameters never reach the output. They are at the end.")
        if not self.net.layers or output.layer is not self.net.layers[-1] or output.suffix:
            self.emit("identity", output).layer.path = ""
        for layer in self.net.inputs:
            if layer.keys.get("below", 0) is None:
                layer.keys["below"] = 2
        self.net.output_rank = len(output.shape)
        self.net.layers[:0] = self.constant_layers.values()
