"""Computes the tensors that depend on no input and no weight: masks, positions and tables."""

import math
import operator
from typing import Any

import torch
from net import Unsupported
from torch import Tensor, fx
from tracing import Traced

MOST_ELEMENTS = 1 << 27
# The most numbers that a file lists for one constant. Equal neighbours count as one.
MOST_LISTED = 4096
# By op, the argument of which only the shape and the type matter.
LIKE = dict.fromkeys(("zeros_like", "ones_like", "full_like", "empty_like"), 0)
LIKE |= dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_empty"), 0)
LIKE |= dict.fromkeys(("type_as", "expand_as", "view_as"), 1)


def op_name(node: fx.Node) -> str:
    """Without its overload, and without the underscore of an op in place."""
    name: str = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


def is_number(node: fx.Node) -> bool:
    kinds = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    return isinstance(node.meta.get("val"), kinds)


def mutates(node: fx.Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def runs(value: Tensor) -> tuple[Tensor, Tensor]:
    """Its values in row-major order, and how often each comes in a row."""
    values, counts = value.reshape(-1).double().unique_consecutive(return_counts=True)
    return values, counts


def may_be_learned(buffer: Tensor) -> bool:
    """A buffer of one value waits to be filled, and one that is too long to list can be loaded."""
    if not buffer.is_floating_point() or buffer.numel() < 2:
        return False
    return buffer.numel() > 1 << 24 or not 1 < len(runs(buffer)[0]) <= MOST_LISTED


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def evaluate(
    traced: Traced,
    known: dict[fx.Node, Any],
    nodes: list[fx.Node] | None = None,
) -> dict[fx.Node, Any]:
    """Adds to the buffers in `known`. A tensor too large to compute is on the meta device."""

    def argument(node: fx.Node) -> Any:
        if is_number(node):
            return traced.concrete(node.meta["val"])
        return known[node] if node in known else like(node, "cpu")

    def like(node: fx.Node, device: str) -> Tensor:
        shape = [traced.concrete(size) for size in node.meta["val"].shape]
        return torch.zeros((), dtype=node.meta["val"].dtype, device=device).expand(shape)

    for node in traced.program.graph.nodes if nodes is None else nodes:
        if node.op != "call_function" or is_number(node) or node.meta.get("val") is None:
            continue
        at = LIKE.get(op_name(node))
        needed = [n for n in node.all_input_nodes if at is None or n is not node.args[at]]
        is_op = isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem
        if not is_op or _is_random(node) or not all(n in known or is_number(n) for n in needed):
            continue
        try:
            args, kwargs = fx.map_arg((node.args, node.kwargs), argument)
            is_tensor = isinstance(node.meta["val"], Tensor)
            is_unknown = any(getattr(known.get(n), "is_meta", False) for n in needed)
            if is_tensor and (is_unknown or math.prod(like(node, "meta").shape) > MOST_ELEMENTS):
                known[node] = like(node, "meta")
            else:
                function: Any = node.target
                known[node] = function(*args, **kwargs)
        except Unsupported:
            continue
    return known


def ancestors(known: dict[fx.Node, Any], node: fx.Node) -> list[fx.Node]:
    """The constant `node` and the constants that it is computed from, in the order of the graph."""
    found, waiting = {node}, [node]
    while waiting:
        new = {n for n in waiting.pop().all_input_nodes if n in known} - found
        found |= new
        waiting += new
    return sorted(found)


def again(
    traced: Traced,
    known: dict[fx.Node, Any],
    node: fx.Node,
) -> Tensor | None:
    """A constant at the sizes of `traced`."""
    steps = ancestors(known, node)
    buffers = {step: known[step] for step in steps if step.op == "placeholder"}
    value: Tensor | None = evaluate(traced, buffers, steps).get(node)
    return value


def is_filled_with(value: Tensor | None, number: float) -> bool:
    return value is not None and not value.is_meta and bool((value == number).all())


def visible(mask: Tensor | None) -> Tensor | None:
    """What an attention mask lets through, if that is all that it says."""
    if mask is None or mask.is_meta:
        return None
    if not mask.is_floating_point():
        return mask
    return mask == 0 if bool(((mask == 0) | (mask < -1e8)).all()) else None


def description(value: Tensor) -> dict[str, Any]:
    """The keys of a [data] entry whose random values are of this one's kind."""
    least, most = (0, 1) if value.is_meta else (value.min().item(), value.max().item())
    if value.dtype == torch.bool:
        return {"flags": True}
    if not value.is_floating_point() and least == 0:
        return {"below": int(most) + 1}
    return {"range": [float(f"{min(max(end, -1e9), 1e9):.6g}") for end in (least, most)]}
