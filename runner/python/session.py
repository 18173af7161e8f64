"""The measured training loop, and its parts for PyTorch references that loop in their own way."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from events import emit
from exchange import Exchange
from layers import Layers
from recomputing import recomputed as recomputed
from torch import Tensor, nn

from meter import Meter

M = TypeVar("M", bound=nn.Module)
B = TypeVar("B")
Optimizer = list[torch.optim.Optimizer]

# For smaller weights, an optimizer each costs more time than their gradients cost memory.
STEP_IN_BACKWARD_FROM = 1 << 20
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Session:
    def __init__(self, work: dict[str, Any], meter: Meter, dtype: torch.dtype) -> None:
        job, exchange = work["job"], work["exchange"]
        self.meter, self.device = meter, meter.device
        self.variant: str = job["variant"]
        self.settings: dict[str, int] = job["settings"]
        self.steps: int = job["steps"]
        self.is_lean = self.variant in ("lean", "compiled")
        self.exchange = Exchange(exchange["given"], exchange["found"]) if exchange else None
        self.layers = Layers(meter, self.exchange, exchange["watched"] if exchange else [])
        self.dtype = dtype
        self.optimizers: dict[str, tuple[str, dict[str, float]]] = work["optimizers"]
        self.prefix = ""
        self.layout: torch.memory_format | None = None
        torch.manual_seed(job["seed"])
        torch.set_default_dtype(self.dtype)
        # Burn's CUDA matmuls and convolutions round to TF32. A check of values needs all digits.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = not exchange
        torch.backends.cudnn.benchmark = self.is_lean and not exchange

    def sizes(self, *keys: str) -> list[int]:
        return [self.settings[key] for key in keys]

    def train(
        self, rule: str, build: Callable[[], tuple[M, B]], loss: Callable[[M, B], Tensor]
    ) -> None:
        """The usual loop: one model, one batch, and three phases per step."""
        with self.phase("setup"):
            with self.device:
                built = [build()]
            optimizer = self.optimizer(rule, self.adopt(built[0][0]))
        for _ in range(self.steps):
            with self.step():
                self.backward([self.forward(lambda: loss(*built[0]))])
                self.update(optimizer, built[0][0])
        self.finish(rule, built, optimizer)

    def phase(self, phase: str) -> AbstractContextManager[None]:
        return self.meter.phase(phase)

    @contextmanager
    def setup(self) -> Iterator[None]:
        """Builds what a step needs. For the first step that counts as step 0, as on Burn."""
        step = self.meter.step
        self.prefix, self.meter.step = (f"step{step}.", step) if step > 1 else ("", 0)
        with self.phase("setup"):
            yield
        self.meter.step = step

    def train_in(self, _dtype: torch.dtype) -> None:
        """The order has set the type already, and `verify` has its own."""

    def autocast(self, half: torch.dtype) -> AbstractContextManager[Any]:
        """Its rounding would hide a wrong gradient from `verify`."""
        return torch.autocast(self.device.type, half, enabled=not self.exchange)

    @contextmanager
    def step(self) -> Iterator[None]:
        self.meter.step += 1
        yield
        self.meter.mark("step_end")
        emit("step_ended", step=self.meter.step)

    def adopt(self, model: M) -> M:
        emit("params", count=sum(weight.numel() for weight in _trained(model)))
        model.to(self.device)
        trained = [[path, w.numel()] for path, w in model.named_parameters() if w.requires_grad]
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        self.meter.mark("weights", tensors=trained, bytes=size)
        self.layers.name_modules(model)
        if self.exchange:
            self.exchange.share_weights(self.prefix, model)
            _fix_what_is_random(model)
        if self.layout is not None:
            for weight in model.parameters():
                if CHANNELS_LAST.get(weight.dim()) == self.layout:
                    weight.data = weight.data.contiguous(memory_format=self.layout)
        return model

    def normal(self, name: str, *shape: int) -> Tensor:
        if self.exchange:
            return self.exchange.given(f"input.{self.prefix}{name}").to(self.device, self.dtype)
        return self._input(torch.randn(shape, device=self.device))

    def uniform(self, name: str, least: float, most: float, *shape: int) -> Tensor:
        values = self.normal(name, *shape)
        # For a constant, Burn shares the draws that it then replaces.
        return values if self.exchange and least < most else values.uniform_(least, most)

    def labels(self, name: str, classes: int, *shape: int) -> Tensor:
        if self.exchange:
            shared = self.exchange.given(f"labels.{self.prefix}{name}")
            return shared.to(self.device, torch.int64).reshape(shape)
        return self._input(torch.randint(classes, shape, device=self.device))

    def _input(self, tensor: Tensor) -> Tensor:
        self.meter.mark("inputs", bytes=tensor.nbytes)
        return tensor

    def fast_layout(self, images: Tensor) -> Tensor:
        """Makes lean channels-last, and with it the models that are adopted afterwards."""
        self.layout = CHANNELS_LAST.get(images.dim()) if self.is_lean else None
        return images if self.layout is None else images.contiguous(memory_format=self.layout)

    def output(self, output: Tensor) -> None:
        if self.exchange:
            self.exchange.found(f"output.{self.prefix}value", output)

    def dropout(self, rate: float) -> float:
        return 0.0 if self.exchange else rate

    def _torch_optimizer(self, rule: str, weights: list[Tensor]) -> torch.optim.Optimizer:
        if rule not in self.optimizers:
            raise ValueError(f"unknown optimizer `{rule}`; use one of {', '.join(self.optimizers)}")
        name, options = self.optimizers[rule]
        kind: Callable[..., torch.optim.Optimizer] = getattr(torch.optim, name)
        return kind(weights, **options, fused=True if self.is_lean else None)

    def optimizer(self, rule: str, model: nn.Module, may_step_early: bool = True) -> Optimizer:
        """What is left to step after backward: lean steps its large weights during it."""
        late: list[Tensor] = []
        for weight in _trained(model):
            is_early = self.is_lean and may_step_early and not self.exchange
            if is_early and weight.numel() >= STEP_IN_BACKWARD_FROM:
                step = _stepper([self._torch_optimizer(rule, [weight])])
                weight.register_post_accumulate_grad_hook(step)
            else:
                late.append(weight)
        return [self._torch_optimizer(rule, late)] if late else []

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        with self.phase("forward"):
            value = loss()
        emit("loss", value=repr(value.item()))
        if self.exchange:
            self.exchange.found(f"loss.{self.prefix}value", value.reshape(1))
        return value

    def step_forward(self, loss: Callable[[], Tensor]) -> Tensor:
        """`forward`, in a loop whose results `verify` knows by their step."""
        self.prefix = f"step{self.meter.step}."
        return self.forward(loss)

    def infer(self, forward: Callable[[], None]) -> None:
        """A forward pass with no loss."""
        self.prefix = f"step{self.meter.step}."
        with self.phase("forward"):
            forward()

    def abandon(self, losses: list[Tensor]) -> None:
        """Drops a loss that gets no backward pass."""
        with self.phase("forward"):
            losses.clear()

    def backward(self, losses: list[Tensor]) -> None:
        """Takes the first loss out of the list, so that it is freed within the phase."""
        with self.phase("backward"):
            losses.pop(0).backward()

    def update(self, optimizer: Optimizer, model: nn.Module) -> None:
        """While verifying, this reports the gradients instead: optimizers are checked apart."""
        if self.exchange:
            self.exchange.report_gradients(self.prefix, model)
            return
        with self.phase("optimizer"):
            _stepper(optimizer)(None)

    def finish(self, rule: "str | None", *everything: list[Any]) -> None:
        with self.phase("teardown"):
            for held in everything:
                held.clear()
            gc.collect()
        if self.exchange and rule:
            start = self.exchange.given("optimizer.weight").to(self.device, self.dtype)
            weight = nn.Parameter(start.clone())
            optimizer = self._torch_optimizer(rule, [weight])
            for step in (1, 2, 3):
                weight.grad = self.exchange.given(f"optimizer.gradient{step}").to(weight)
                optimizer.step()
            self.exchange.found("update.optimizer", weight - start)


def _fix_what_is_random(model: nn.Module) -> None:
    """Backends draw different numbers, so `verify` runs without dropout and noise."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif hasattr(module, "is_fixed"):
            module.is_fixed = True  # type: ignore[assignment]


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _stepper(optimizer: Optimizer) -> Callable[[object], None]:
    def step(_: object) -> None:
        for part in optimizer:
            part.step()
            part.zero_grad()

    return step
