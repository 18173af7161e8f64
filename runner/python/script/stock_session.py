"""What a PyTorch reference asks of its session, for `stock` in an exported script."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from measure import Meter
from torch import Tensor, nn

Optimizer = list[torch.optim.Optimizer]


class Session:
    variant, is_lean, dtype, prefix = "stock", False, torch.float32, ""

    def __init__(self, meter: Meter, settings: dict[str, int], steps: int, optimizers: Any) -> None:
        self.settings, self.steps, self.optimizers = settings, steps, optimizers
        self.step, self.adopt = meter.step, meter.count

    def train_in(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        torch.set_default_dtype(dtype)

    def autocast(self, half: torch.dtype) -> AbstractContextManager[Any]:
        return torch.autocast(torch.get_default_device().type, half)

    def train(self, rule: str, build: Callable[[], Any], loss: Callable[..., Tensor]) -> None:
        model, batch = build()
        optimizer = self.optimizer(rule, self.adopt(model))
        for _ in range(self.steps):
            with self.step():
                self.backward([self.forward(lambda: loss(model, batch))])
                self.update(optimizer, model)

    def sizes(self, *keys: str) -> list[int]:
        return [self.settings[key] for key in keys]

    def normal(self, _name: str, *shape: int) -> Tensor:
        return torch.randn(shape)

    def labels(self, _name: str, classes: int, *shape: int) -> Tensor:
        return torch.randint(classes, shape)

    def uniform(self, _name: str, least: float, most: float, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(least, most)

    def optimizer(self, rule: str, model: nn.Module, may_step_early: bool = False) -> Optimizer:
        name, options = self.optimizers[rule]
        return [getattr(torch.optim, name)(model.parameters(), **options)]

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        value = loss()
        print(f"loss={value.item()}")
        return value

    step_forward = forward

    def output(self, _output: Tensor) -> None:
        pass

    def backward(self, losses: list[Tensor]) -> None:
        losses.pop(0).backward()

    def abandon(self, losses: list[Tensor]) -> None:
        losses.clear()

    def update(self, optimizer: Optimizer, _model: nn.Module) -> None:
        for part in optimizer:
            part.step()
            part.zero_grad()

    def fast_layout(self, images: Tensor) -> Tensor:
        return images

    def dropout(self, rate: float) -> float:
        return rate

    def phase(self, _name: str = "setup") -> AbstractContextManager[None]:
        return nullcontext()

    setup = phase

    def finish(self, _rule: "str | None", *everything: list[Any]) -> None:
        for held in everything:
            held.clear()


def recomputed(*_: object) -> NoReturn:
    raise RuntimeError("only the variant `lean` recomputes, and this script is `stock`")
