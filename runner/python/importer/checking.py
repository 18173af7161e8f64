"""The original model's side of `import --check`. Names and layouts are those of `verify`."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
import torch
import torch.nn.functional as F
from exchange import Exchange
from net import Layer, Net, Unsupported, View
from sources import Called, Source
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from tracing import without_layer_drop


class _NotRandom(TorchDispatchMode):
    """As the file is while it is verified: no dropout, and noise of 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        # The file is checked in one type throughout, whatever the model casts to.
        if kwargs.get("dtype") in (torch.float32, torch.float16, torch.bfloat16):
            kwargs = {**kwargs, "dtype": self.dtype}
        result = func(*args, **kwargs)
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(result[1])
        if name in ("bernoulli", "bernoulli_"):
            return result.fill_(args[1] if len(args) > 1 else kwargs.get("p", 0.5))
        if name in ("randint", "randint_like"):
            given = dict(zip((one.name for one in func._schema.arguments), args, strict=False))
            return result.fill_(given["high"] - 1)
        if name in ("uniform", "uniform_"):
            return result.fill_(args[2] if len(args) > 2 else 1)
        if name in ("normal", "normal_"):
            mean, deviation = (*args[name == "normal_" :], None, None)[:2]
            deviation = 1 if deviation is None else deviation
            return result.fill_(0).add_(0 if mean is None else mean).add_(deviation)
        return result.fill_(1) if name in ("rand", "randn", "rand_like", "randn_like") else result


def _without_autocast() -> Any:
    """`verify` turns mixed precision off in the file too: its rounding would hide a mistake."""
    return mock.patch.multiple(torch.autocast, __enter__=lambda _: None, __exit__=lambda *_: None)


class Original:
    def __init__(self, source: Source, net: Net, loss: str, class_axis: int) -> None:
        self.source, self.net, self.loss, self.class_axis = source, net, loss, class_axis

    def _weights(self) -> Iterator[tuple[str, Tensor, View]]:
        for at, layer in enumerate(layer for layer in self.net.layers if layer.weights):
            for field, (tensor, view) in layer.weights.items():
                yield f"layers.{at}.{field}", tensor, view

    def _sizes(self) -> dict[sympy.Symbol, int]:
        sizes = self.net.sizes.items()
        return {sympy.Symbol(name, positive=True, integer=True): size for name, size in sizes}

    def _input_name(self, layer: Layer) -> str:
        at, is_int = self.net.inputs.index(layer), bool({"below", "flags"} & layer.keys.keys())
        name = f"data{at}" if at else "tokens" if is_int else "x"
        return f"{'labels' if is_int else 'input'}.{name}"

    def prepare(self, folder: str) -> None:
        """Writes what both sides start from."""
        given = Exchange(folder, folder)
        for name, tensor, view in self._weights():
            values = view(tensor.detach()).float()
            # A head of zeros would leave every gradient zero, and a scale of 1 hide a mistake.
            if isinstance(tensor, torch.nn.Parameter) and values.min() == values.max():
                values = values + 0.1 * torch.randn_like(values)
            given.found(f"weight.{name}", values)
        for layer, stated in zip(self.net.inputs, self.source.inputs, strict=False):
            values = torch.randn(stated.shape)
            if stated.is_int:
                below = int(sympy.sympify(layer.keys["below"]).subs(self._sizes()))
                tokens = [n for n in range(below) if n not in self.net.padding or below <= 2]
                values = torch.tensor(tokens)[torch.randint(len(tokens), stated.shape)]
                # If it is a mask, no row may be empty.
                values[..., 0] = tokens[-1] if below == 2 else values[..., 0]
            given.found(self._input_name(layer), values)
        for layer, values in self.net.constants.items():
            if values.is_meta:
                raise Unsupported(f"`{layer.name}` is too large to check; use a smaller --input")
            given.found(self._input_name(layer), values)

    def _loss(self, exchange: Exchange, output: Tensor) -> Tensor:
        if self.loss == "mse":
            return F.mse_loss(output, exchange.given("input.target").to(output))
        if self.loss == "mean":
            return output.mean()
        labels = exchange.given("labels.target")
        if self.loss == "cross_entropy":
            return F.cross_entropy(
                output.movedim(self.class_axis, -1).flatten(0, -2), labels.long()
            )
        is_chance = self.net.layers[-1].op == "sigmoid"
        loss = F.binary_cross_entropy if is_chance else F.binary_cross_entropy_with_logits
        return loss(output.flatten(), labels.to(output))

    def run(self, given: str, found: str, in_f64: bool) -> None:
        exchange, dtype = Exchange(given, found), torch.float64 if in_f64 else torch.float32
        model = Called(self.source).to(dtype)
        torch.set_default_dtype(dtype)
        model.zero_grad()
        for name, tensor, view in self._weights():
            view(tensor.detach()).copy_(exchange.given(f"weight.{name}"))
        inputs = []
        for layer, stated in zip(self.net.inputs, self.source.inputs, strict=False):
            inputs.append(
                exchange.given(self._input_name(layer)).to(torch.int64 if stated.is_int else dtype)
            )
        with _NotRandom(dtype), without_layer_drop(), _without_autocast():
            output = model(*inputs)
        loss = self._loss(exchange, output)
        if loss.requires_grad:
            loss.backward()
        is_logit = self.loss == "bce" and self.net.layers[-1].op == "sigmoid"
        exchange.found("output.step1.value", output.logit() if is_logit else output)
        exchange.found("loss.step1.value", loss.reshape(1))
        for name, tensor, view in self._weights():
            if tensor.grad is not None:
                exchange.found(f"gradient.step1.{name}", view(tensor.grad))
