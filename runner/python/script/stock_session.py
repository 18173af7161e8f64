"""What a twin asks of its session, for `stock` in an exported script."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from measure import Meter
from torch import Tensor, nn

Optimizer = torch.optim.Optimizer


class Session:
    variant, is_lean, dtype, prefix = "stock", False, torch.float32, ""

    def __init__(self, meter: Meter, settings: dict[str, int], steps: int) -> None:
        self.settings, self.steps, self.step, self.adopt = settings, steps, meter.step, meter.count

    def train(self, rule: str, build: Callable[[], Any], loss: Callable[..., Tensor]) -> None:
        model, batch = build()
        optimizer = self.optimizer(rule, self.adopt(model))
        for _ in range(self.steps):
            with self.step():
                self.backward([loss(model, batch)])
                self.update(optimizer, model)

    def sizes(self, *keys: str) -> list[int]:
        return [self.settings[key] for key in keys]

    def normal(self, _name: str, *shape: int) -> Tensor:
        return torch.randn(shape)

    def labels(self, _name: str, classes: int, *shape: int) -> Tensor:
        return torch.randint(classes, shape)

    def optimizer(self, rule: str, model: nn.Module) -> Optimizer:
        if rule in ("sgd", "momentum"):
            return torch.optim.SGD(model.parameters(), 1e-3, 0.9 if rule == "momentum" else 0.0)
        if rule not in ("adam", "adamw"):
            raise ValueError(f"unknown optimizer `{rule}`; use sgd, momentum, adam or adamw")
        return (torch.optim.AdamW if rule == "adamw" else torch.optim.Adam)(model.parameters())

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()

    def backward(self, losses: list[Tensor]) -> None:
        print(f"loss={losses[0].item()}")
        losses.pop(0).backward()

    def update(self, optimizer: Optimizer, _model: nn.Module) -> None:
        optimizer.step()
        optimizer.zero_grad()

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
