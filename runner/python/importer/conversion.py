"""From a model to a file's text, by the plainest way that works."""

from typing import Any

import aten_complex  # noqa: F401
import aten_fixed  # noqa: F401
import aten_modules  # noqa: F401
import aten_recurrent  # noqa: F401
import aten_scatter  # noqa: F401
import limits
import many_axes  # noqa: F401
import recognising
import saving
import tracing
from converter import HANDLERS, Converter
from net import Net, Unsupported
from sources import Refusal, Source
from writing import write

MOST_MODULES_SHOWN = 4
MOST_OPS_SHOWN = 8
# The layers that autocast runs in half precision.
IN_HALF = ("linear", "matmul", "attention", "conv")


def _listed(unsupported: list[tuple[str, str]]) -> str:
    by_op: dict[str, dict[str, None]] = {}
    for op, path in unsupported:
        by_op.setdefault(op, {})[path or "the model itself"] = None
    lines = ["these ops cannot be imported:"]
    for op, paths in list(by_op.items())[:MOST_OPS_SHOWN]:
        more = len(paths) - MOST_MODULES_SHOWN
        shown = ", ".join(list(paths)[:MOST_MODULES_SHOWN]) + f" and {more} more" * (more > 0)
        lines.append(f"  {op}, in {shown}")
    if len(by_op) > MOST_OPS_SHOWN:
        lines.append(f"  and {len(by_op) - MOST_OPS_SHOWN} more")
    return "\n".join(lines)


def _net(source: Source, traced: tracing.Traced) -> Net:
    """Spelling ops out is slow and loses the layers' shape, so it comes second."""
    converter = Converter(traced, source)
    limits.of_export(converter)
    if not converter.changes_a_view():
        net = converter.run()
        if not converter.unsupported:
            return net
    missing = converter.without_handlers()
    converter = Converter(tracing.decomposed(traced, source, set(HANDLERS)), source)
    limits.of_export(converter)
    net = converter.run()
    if converter.unsupported:
        raise Refusal(_listed(converter.unsupported))
    if missing:
        net.note(f"Spelt out in simpler ops, whose memory may differ: {', '.join(missing)}.")
    return net


def _training(source: Source, net: Net, order: dict[str, Any]) -> dict[str, Any]:
    has_classes = source.is_classifier and net.output_rank > 1
    usual = "mean" if source.returns_loss else "cross_entropy" if has_classes else "mse"
    top = {"title": order["title"], "loss": order["loss"] or usual}
    if top["loss"] == "cross_entropy" and net.output_rank == 3:
        last = next(
            (layer for layer in reversed(net.layers) if layer.op in ("linear", "matmul", "conv1d")),
            None,
        )
        if last is None or last.op != "conv1d":
            top["class_axis"] = -1
    return top | {"optimizer": order["optimizer"] or "adamw"} | _precision(source, net)


def _precision(source: Source, net: Net) -> dict[str, str]:
    """The top-level keys. Under autocast, it also marks the layers that are outside its blocks."""
    if (dtype := source.dtype()) != "f32":
        return {"dtype": dtype}
    half_types = {layer.autocast for layer in net.layers if layer.autocast}
    if not half_types:
        return {}
    for layer in net.layers:
        if layer.autocast is None and layer.op.startswith(IN_HALF):
            layer.keys["autocast"] = False
    # Both half precisions take the same memory, so one stands for a mix.
    return {"autocast": min(half_types)}


def convert(source: Source, order: dict[str, Any]) -> tuple[Net, dict[str, Any], str]:
    """The net, its top-level keys and its file. An axis that cannot stay open is fixed."""
    stated = tracing.stated_sizes(source)
    attempts = dict.fromkeys(map(frozenset, (stated, stated.keys() & {"batch"}, ())))
    for open_names in attempts:
        try:
            net = _net(source, tracing.trace(source, set(open_names)))
        except (Refusal, ImportError):
            raise
        except Exception:
            if open_names:
                continue
            raise
        recognising.in_layers(net)
        net.freeze_detached()
        net.give_names()
        saving.describe(source, net)
        for name in stated.keys() - net.sizes.keys():
            net.note(f"The model does not leave `{name}` open, so it is fixed at {stated[name]}.")
        if net.constants:
            net.note(
                "The file cannot compute some fixed tensors. They are [data], with random values."
            )
        top = _training(source, net, order)
        for note in source.notes:
            net.note(note)
        try:
            return net, top, write(net, top)
        except Unsupported as case:
            if not open_names:
                raise Refusal(f"{case} cannot be imported") from case
    raise AssertionError("the last attempt returns or raises")
