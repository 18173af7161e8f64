"""Writes a net as a scenario file."""

import json
import re
from collections.abc import Callable
from typing import Any

import sympy
from folding import Block, Use, blocks_of, fold
from net import Layer, Net, Unsupported, Value

# What a key is when it is left out, for every op that has it.
DEFAULTS = {"dilation": 1, "groups": 1, "output_padding": 0, "bias": True, "trainable": True}
DEFAULTS |= {"frozen": False, "ceil_mode": False, "count_include_pad": True, "keep": False}
DEFAULTS |= {"causal": False, "dropout": 0, "align_corners": False, "step": 1, "start": 0}
PER_AXIS = ("kernel", "stride", "padding", "dilation", "output_padding", "scale", "size")
SIGNS = {"FloorDiv": "/", "CleanDiv": "/", "Mod": "%", "PythonMod": "%"}


def _expression(size: Any, is_operand: bool = False) -> str:
    kind = type(size).__name__
    if size.is_Symbol or size.is_Integer:
        return str(size)
    if kind in ("Min", "Max") and len(size.args) == 2:
        return f"{kind.lower()}({', '.join(map(_expression, size.args))})"
    if size.is_Add:
        text = " + ".join(map(_expression, size.as_ordered_terms())).replace("+ -", "- ")
    elif size.is_Mul or kind in SIGNS:
        text = SIGNS.get(kind, "*").join(_expression(part, True) for part in size.args)
    elif kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
        text = "*".join([_expression(size.args[0], True)] * int(size.args[1]))
    elif kind == "floor":
        above, below = size.args[0].together().as_numer_denom()
        text = f"{_expression(above, True)}/{_expression(below, True)}"
    else:
        raise Unsupported(f"the size {size}")
    return f"({text})" if is_operand else text


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{_key(key)} = {_toml(item)}" for key, item in value.items()) + " }"
        )
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, sympy.Basic):
        return _toml(int(value) if value.is_Integer else _expression(value))
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _compact(op: str, key: str, value: Any) -> Any:
    is_even = isinstance(value, list) and len(set(value)) == 1
    return value[0] if key in PER_AXIS and op != "pad" and is_even else value


def _is_default(op: str, key: str, value: Any) -> bool:
    usual = {"eps": 1e-5, "padding": 0} | ({"stride": 1} if op.startswith("conv") else {})
    usual |= {"axes": 1} if op == "layer_norm" else {}
    return op != "group_norm" and value == (DEFAULTS | usual).get(key, ())


def _entry(
    layer: Layer,
    previous: Layer,
    name_of: Callable[[Layer], str],
    parameters: dict[str, str],
    is_named: bool,
) -> dict[str, Any]:
    def reference(value: Value) -> str:
        return name_of(value.layer) + value.suffix

    entry: dict[str, Any] = {"op": layer.op}
    for key, values in layer.reads.items():
        if key != "from" or values[0].layer is not previous or values[0].suffix:
            entry[key] = reference(values[0]) if len(values) == 1 else list(map(reference, values))
    for key, value in layer.keys.items():
        value = [name_of(layer) + end for end in value] if key == "names" else value
        value = _compact(layer.op, key, value)
        if key in parameters or not _is_default(layer.op, key, value):
            entry[key] = parameters.get(key, value)
    return entry | ({"name": name_of(layer)} if is_named else {})


def _wanted_names(layers: list[Layer]) -> set[Layer]:
    """Those that another layer has to name, and those that are a whole module or have weights."""
    wanted = {layer for layer in layers if layer.weights or layer.name == layer.path}
    for previous, layer in zip([None, *layers], layers, strict=False):
        for key, values in layer.reads.items():
            wanted |= {
                value.layer for value in values if key != "from" or value.layer is not previous
            }
    return wanted


def _arguments(use: Use) -> dict[str, Any]:
    places = use.block.parameters.items() if use.block else ()
    return {
        name: _compact(use.layers[at].op, key, use.layers[at].keys[key])
        for (at, key), name in places
    }


def _listed(entries: list[dict[str, Any]]) -> list[str]:
    return ["layers = [", *(f"  {_toml(entry)}," for entry in entries), "]"]


def _block(block: Block, outer_name: Callable[[Layer], str]) -> list[str]:
    use, wanted = block.model, _wanted_names(block.model.layers)

    def name_of(layer: Layer) -> str:
        if layer in use.layers:
            return use.local_name(layer)
        return "input" if layer is use.entry.layer else outer_name(layer)

    entries = []
    for at, (previous, layer) in enumerate(
        zip([use.entry.layer, *use.layers], use.layers, strict=False)
    ):
        parameters = {key: name for (place, key), name in block.parameters.items() if place == at}
        entries.append(_entry(layer, previous, name_of, parameters, layer in wanted))
    defaults = [f"{name} = {_toml(value)}" for name, value in _arguments(use).items()]
    return ["", f"[blocks.{block.name}]", *defaults, *_listed(entries)]


def _merge(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    """Makes `earlier` one repeat more, if `later` is the next of its sequence."""
    next_one = re.fullmatch(r"(.+)\.(\d+)", later["name"])
    alike = [
        {k: v for k, v in e.items() if k not in ("name", "from", "first", "repeat")}
        for e in (earlier, later)
    ]
    if not next_one or "from" in later or alike[0] != alike[1]:
        return False
    base, index = next_one[1], int(next_one[2])
    if "repeat" not in earlier and earlier["name"] == f"{base}.{index - 1}":
        earlier |= {"name": base, "repeat": 1} | ({"first": index - 1} if index > 1 else {})
    if earlier["name"] != base or earlier.get("first", 0) + earlier.get("repeat", 0) != index:
        return False
    earlier["repeat"] += 1
    return True


def write(net: Net, top: dict[str, Any]) -> str:
    folded, wanted = fold(net), _wanted_names(net.layers)
    exits = {use.layers[-1]: use.name for use in folded if isinstance(use, Use)}

    def name_of(layer: Layer) -> str:
        return exits.get(layer, layer.name)

    entries: list[dict[str, Any]] = []
    previous = net.inputs[0]
    for item in folded:
        if isinstance(item, Layer):
            entries.append(_entry(item, previous, name_of, {}, item in wanted or bool(item.path)))
            previous = item
        elif item.block:
            entry: dict[str, Any] = {"op": item.block.name}
            if item.entry.layer is not previous or item.entry.suffix:
                entry["from"] = name_of(item.entry.layer) + item.entry.suffix
            defaults = _arguments(item.block.model)
            entry |= {
                name: value for name, value in _arguments(item).items() if value != defaults[name]
            }
            entry["name"], previous = item.name, item.layers[-1]
            if not entries or "name" not in entries[-1] or not _merge(entries[-1], entry):
                entries.append(entry)

    first = net.inputs[0].keys
    top = (
        top
        | {"input": first["shape"]}
        | ({"input_below": first["below"]} if "below" in first else {})
    )
    lines = [f"# {note}" for note in net.notes]
    lines += [f"{key} = {_toml(value)}" for key, value in top.items()] + _listed(entries)
    if net.sizes:
        lines += ["", "[sizes]", *(f"{name} = {size}" for name, size in net.sizes.items())]
    if net.limits:
        lines += ["", "[limits]", *(f"{name} = {_toml(ends)}" for name, ends in net.limits.items())]
    if "batch" in net.sizes:
        least = net.limits.get("batch", {}).get("min", 2)
        lines += ["", "[quick]", f"batch = {min(net.sizes['batch'], least)}"]
    if net.inputs[1:]:
        lines += ["", "[data]", *(f"{_toml(x.name)} = {_toml(x.keys)}" for x in net.inputs[1:])]
    if net.unused_tensors:
        lines += ["", "[checkpoint]", f"unused = {_toml(net.unused_tensors)}"]
    if net.renamed:
        rules = (f"{_toml(own)} = {_toml(stored)}" for own, stored in net.renamed.items())
        lines += ["", "[checkpoint.renamed]", *rules]
    for block in blocks_of(folded):
        lines += _block(block, name_of)
    return "\n".join(lines) + "\n"
