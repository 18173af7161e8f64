"""Says what a checkpoint calls the tensors, where that is not what the layers' names suggest."""

import re
from pathlib import Path
from typing import Any

from net import Layer, Net
from sources import Source

NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def _usual_name(layer: Layer, field: str) -> str:
    """As `graph/src/checkpoint.rs` has it."""
    if layer.op == "parameter":
        return layer.name
    if gate := re.fullmatch(r"\w+_gate\.(.)\w+_transform\.(\w+)", field):
        return f"{layer.name}.{gate[2]}_{gate[1]}h_l0"
    return f"{layer.name}.{ {'gamma': 'weight', 'beta': 'bias'}.get(field, field) }"


def _name_tensors(net: Net) -> dict[str, list[str]]:
    """Gives layers their `tensors`. It maps each name in the file to all that the tensor has."""
    used = {}
    for layer in net.layers:
        parent, others = layer.name.rpartition(".")[0] + ".", {}
        for field, (tensor, _) in layer.weights.items():
            names, usual = net.tensor_names.get(id(tensor), [""]), _usual_name(layer, field)
            name = usual if usual in names else names[0]
            used[name] = names
            if name != usual:
                is_near = name.startswith(parent) or parent == "." or not name
                others[field] = name.removeprefix(parent) if is_near else f"/{name}"
        layer.keys |= {"tensors": others} if others else {}
    return used


def _published(source: Source) -> set[str]:
    """The names in the model's safetensors files, of which only the headers are read."""
    from huggingface_hub import get_safetensors_metadata
    from safetensors import safe_open

    if not Path(source.hub_name).exists():
        try:
            return set(get_safetensors_metadata(source.hub_name).weight_map)
        except Exception:
            source.notes.append(
                "The names in its checkpoint could not be read, so they are assumed."
            )
            return set()
    files = Path(source.hub_name).glob("model*.safetensors")
    opened: list[Any] = [safe_open(file, "pt") for file in files]
    return {name for file in opened for name in file.keys()}  # noqa: SIM118


def _earlier_names(model: Any) -> dict[str, str]:
    """Transformers renames some modules when it loads them, and names them back when it saves."""
    from transformers.core_model_loading import revert_weight_conversion

    own = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    names = {id(tensor): name for name, tensor in own.items()}
    saved = revert_weight_conversion(model, dict(own))
    return {names[id(tensor)]: name for name, tensor in saved.items() if id(tensor) in names}


def _rule(own: str, stored: str) -> tuple[str, str]:
    """As general as it can be: for any number of a block, and for all of a module's tensors."""
    if NUMBER.findall(own) == NUMBER.findall(stored):
        own, stored = NUMBER.sub("*", own), NUMBER.sub("*", stored)
    (module, _, field), (other, _, other_field) = own.rpartition("."), stored.rpartition(".")
    is_module = field == other_field and field in ("weight", "bias")
    return (f"{module}.", f"{other}.") if is_module else (own, stored)


def describe(source: Source, net: Net) -> None:
    used, stored = _name_tensors(net), set(source.module.state_dict())
    found = set(used)
    if source.hub_name:
        published, earlier = _published(source), _earlier_names(source.module)
        stored |= published | set(earlier.values())
        prefix = f"{source.module.base_model_prefix}."
        for own, names in used.items():
            known = [earlier.get(name, name) for name in (own, *names)]
            forms = [
                form for name in known for form in (name, name.removeprefix(prefix), prefix + name)
            ]
            modules = {name.rpartition(".")[0] for name in published if name.endswith(".gamma")}
            is_published = (
                form for form in forms if form in published or form.rpartition(".")[0] in modules
            )
            name = next(is_published, known[0])
            net.renamed.update([_rule(own, name)] * (name != own))
            module, _, field = name.rpartition(".")
            found |= {name, f"{module}.{ {'weight': 'gamma', 'bias': 'beta'}.get(field) }"}
    unused = {NUMBER.sub("*", name) for name in stored - found}
    net.unused_tensors = sorted(name for name in unused if not name.endswith("num_batches_tracked"))
