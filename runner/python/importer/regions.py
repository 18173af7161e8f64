"""Opens up `no_grad` and `autocast` blocks, which export wraps in graphs of their own."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

# A key of a node's `meta["custom"]`, which is all that survives when its op is spelt out.
AUTOCAST = "burn_repro_autocast"
HALF_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def autocast_of(node: fx.Node) -> str | None:
    """The half precision of the autocast block that the op is in."""
    half: str | None = node.meta.get("custom", {}).get(AUTOCAST)
    return half


def _detached(graph: fx.Graph, result: Any, like: fx.Node) -> Any:
    value = result.meta.get("val") if isinstance(result, fx.Node) else None
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return result
    detached = graph.call_function(torch.ops.aten.detach.default, (result,))
    detached.meta = like.meta | result.meta
    return detached


def _inline(module: fx.GraphModule, node: fx.Node) -> None:
    at = next(at for at, argument in enumerate(node.args) if isinstance(argument, fx.Node))
    options: Any = node.args[:at]
    inner: Any = node.args[at]
    block: fx.GraphModule = getattr(module, inner.target)
    _inline_all(block)
    is_autocast = node.target is torch.ops.higher_order.wrap_with_autocast
    if is_autocast:
        _device, dtype, is_enabled = options[:3]
        for part in block.graph.nodes:
            half = HALF_TYPES.get(dtype) if is_enabled else None
            part.meta["custom"] = {AUTOCAST: half} | part.meta.get("custom", {})

    graph, arguments = module.graph, block.graph.find_nodes(op="placeholder")
    given: dict[fx.Node, Any] = dict(zip(arguments, node.args[at + 1 :], strict=True))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(block.graph, given)
        for user in list(node.users):
            result = results[user.args[1]] if user.target is operator.getitem else results
            if not is_autocast and not options[0]:
                result = _detached(graph, result, user)
            user.replace_all_uses_with(result)
            graph.erase_node(user)
    graph.erase_node(node)
    graph.erase_node(inner)
    delattr(module, inner.target)


def _inline_all(module: fx.GraphModule) -> None:
    wrappers = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
    for node in list(module.graph.nodes):
        if getattr(node.target, "__name__", "") in wrappers:
            _inline(module, node)
    module.recompile()


def inline(program: torch.export.ExportedProgram) -> None:
    """What leaves a `no_grad` block is detached, and each op of an autocast block is marked."""
    module: Any = program.graph_module
    rename: Any = program.graph_signature.get_replace_hook()
    with module._set_replace_hook(rename):
        _inline_all(module)
