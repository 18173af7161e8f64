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

    def optimizer(self, rule: str, model: nn.Module) -> Optimizer:
        name, options = self.optimizers[rule]
        return [getattr(torch.optim, name)(model.parameters(), **options)]

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        value = loss()
        print(f"loss={value.item()}")
        return value

    def backward(self, losses: list[Tensor]) -> None:
        losses.pop(0).backward()

    def update(self, optimizer: Optimizer, _model: nn.Module) -> None:
        for part in optimizer:
            part.step()
            part.zero_grad()

    def fast_layout(self, images: Tensor) -> Tensor:
        return images

    def dropout(self, rate: float) -> float:
        return rate

    def phase(self, _name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def finish(self, _rule: str, *everything: list[Any]) -> None:
        for held in everything:
            held.clear()


def recomputed(*_: object) -> NoReturn:
    raise RuntimeError("only the variant `lean` recomputes, and this script is `stock`")
