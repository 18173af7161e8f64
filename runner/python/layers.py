"""Names the layers of a model, as `burn_meter::layer` does, and watches them for `verify`."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from exchange import Exchange
from torch import Tensor, nn

from meter import Meter

# These are the figures of `harness/src/watch.rs`.
SKETCH_VALUES = 16_381
LARGEST = 1e6


def _tensors(value: object) -> list[Tensor]:
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def _sketch(tensor: Tensor) -> Tensor:
    values = tensor.detach().double().flatten().nan_to_num(LARGEST).clamp(-LARGEST, LARGEST).cpu()
    if len(values) <= SKETCH_VALUES:
        return values
    rows = nn.functional.pad(values, (0, -len(values) % SKETCH_VALUES)).view(-1, SKETCH_VALUES)
    hashes = (torch.arange(len(rows), device="cpu") * 2_654_435_761) >> 8
    return ((1 + (hashes % 251).double() / 502) * torch.where(hashes & 256 == 0, 1, -1)) @ rows


class Layers:
    def __init__(self, meter: Meter, exchange: "Exchange | None", watched: list[str]) -> None:
        self.meter, self.exchange = meter, exchange
        self.places = {name: place for place, name in enumerate(watched)}
        self.calls = itertools.count()
        # A generated reference names its layers itself. In any other, they are the modules.
        self.are_named = False
        self.open_modules: list[str] = []
        self.is_in_segment = False

    def run(self, name: str, forward: Callable[..., Any], *inputs: Any, weights: Any = None) -> Any:
        """Runs `forward` on `inputs` as the layer `name`."""
        if self.meter.current_phase == "backward":
            # A recomputed layer counts toward its segment.
            return forward(*self._watched(name, inputs))
        self.meter.mark("layer_start", name=name)
        if weights is not None:
            count = sum(own.numel() for own in weights.parameters() if own.requires_grad)
            self.meter.mark("layer_params", count=count)
        outputs = forward(*self._watched(name, inputs))
        for at, output in enumerate(_tensors(outputs)):
            if name in self.places and output.is_floating_point():
                self._report(f"output.watched.{self.places[name]}.{at}", output)
        self._end(outputs, marks_backward=not self.is_in_segment)
        return outputs

    def segment(self, name: str, forward: Callable[[], Any]) -> Any:
        """Runs layers that are recomputed. As on Burn, their backward pass is the segment's."""
        self.meter.mark("layer_start", name=name)
        self.is_in_segment = True
        outputs = forward()
        self.is_in_segment = False
        self._end(outputs, marks_backward=True)
        return outputs

    def name_modules(self, model: nn.Module) -> None:
        if self.meter.is_traced and not self.are_named:
            for path, module in list(model.named_modules())[1:]:
                module.register_forward_pre_hook(partial(self._enter_module, path))
                module.register_forward_hook(self._leave_module)

    def _enter_module(self, path: str, *_: object) -> None:
        if self.meter.current_phase != "backward":
            outer = f"{self.open_modules[-1]}." if self.open_modules else ""
            self.meter.mark("layer_start", name=path.removeprefix(outer))
            self.open_modules.append(path)

    def _leave_module(self, _module: nn.Module, _inputs: object, outputs: object) -> None:
        if self.meter.current_phase != "backward":
            self.open_modules.pop()
            self._end(outputs, marks_backward=True)

    def _end(self, outputs: object, marks_backward: bool) -> None:
        call, tensors = next(self.calls), _tensors(outputs)
        for node in (tensor.grad_fn for tensor in tensors if marks_backward):
            if node is None or not self.meter.is_traced:
                continue
            notes: Any = node.metadata
            # A layer that passes a tensor on has no backward pass of its own.
            if "is_marked" not in notes:
                notes["is_marked"] = True
                node.register_prehook(lambda _: self.meter.mark("backward", call=call))
        shapes, size = [list(own.shape) for own in tensors], sum(own.nbytes for own in tensors)
        self.meter.mark("layer_end", call=call, outputs=shapes, bytes=size)

    def _watched(self, name: str, inputs: tuple[Any, ...]) -> list[Any]:
        """Each tracked input as a view of its own, which gets this layer's gradient alone."""
        views = list(inputs)
        for at, tensor in enumerate(inputs):
            if name in self.places and isinstance(tensor, Tensor) and tensor.requires_grad:
                report = partial(self._report, f"gradient.watched.{self.places[name]}.{at}")
                if self.meter.current_phase != "backward":
                    report(torch.zeros_like(tensor))
                views[at] = tensor.view_as(tensor)
                views[at].register_hook(report)
        return views

    def _report(self, name: str, tensor: "Tensor | None") -> None:
        if self.exchange and tensor is not None:
            self.exchange.found(name, _sketch(tensor))
