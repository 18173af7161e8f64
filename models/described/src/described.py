"""The PyTorch loop of a described net. The runner hands it the network as generated source."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from session import Optimizer, Session, recomputed
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]


class Loop:
    def __init__(self, session: Session) -> None:
        self.session, self.net = session, session.description["net"]
        self.trains = self.net["mode"] == "train"
        self.is_tracked = self.trains or (self.net["mode"] == "forward" and not session.is_lean)
        self.rule: str | None = self.net["optimizer"] if self.trains else None
        self.learners: list[tuple[nn.Module, Optimizer]] = []
        self.batches: list[Batch] = []
        self.kept: list[Tensor] = []
        self.shapes: list[list[list[int]]] = session.description["shapes"]
        self.generated: dict[str, Any] = {}
        exec(compile(session.description["source"], "network", "exec"), self.generated)

    def prepare(self, step: int) -> None:
        """Makes whatever is missing."""
        session = self.session
        if not self.batches:
            self.batches.append(self.batch(*self.shapes[step % len(self.shapes)]))
        if not self.learners:
            model = session.adopt(self.generated["Network"](session.dropout, recomputed))
            if self.net["mode"] == "eval":
                model.eval()
            is_whole_step = self.net["accumulate"] == 1
            optimizer = session.optimizer(self.rule, model, is_whole_step) if self.rule else []
            self.learners.append((model, optimizer))

    def batch(self, shape: list[int], y: list[int]) -> Batch:
        session, loss = self.session, self.net["loss"]
        if self.net["tokens"]:
            x = session.labels("tokens", self.net["tokens"], *shape).reshape(shape)
        else:
            x = session.normal("x", *shape)
            if session.description["has_one_layout"]:
                x = session.fast_layout(x)
        if loss == "mse":
            return x, session.normal("target", *y)
        if loss == "cross_entropy":
            return x, session.labels("target", y[1], y[0], *y[2:]).reshape(y[0], *y[2:])
        if loss == "bce":
            return x, session.labels("target", 2, *y).reshape(y).to(session.dtype)
        return x, torch.empty(0)

    def loss(self, step: int) -> Tensor:
        (x, target), kind = self.batches[0], self.net["loss"]
        with nullcontext() if self.is_tracked else torch.no_grad():
            if self.net["tracks_input"] and self.is_tracked:
                x = x.detach().requires_grad_()
            output = self.learners[0][0](step % len(self.shapes), x)
            name = {"mse": "mse_loss", "bce": "binary_cross_entropy_with_logits"}.get(kind, kind)
            loss: Tensor = output.mean() if kind == "mean" else getattr(F, name)(output, target)
        kept = {"outputs": [output], "losses": [loss]}.get(self.net["keep"], [])
        self.kept += [tensor.detach() if self.session.is_lean else tensor for tensor in kept]
        return loss

    def step(self, step: int) -> None:
        session, has_shapes = self.session, len(self.shapes) > 1
        renews_batch = has_shapes or not self.trains
        cleans_up = self.net["cleanup"] or (session.is_lean and has_shapes)
        if step and (self.net["rebuild"] or renews_batch or cleans_up):
            with session.phase("setup"):
                if self.net["rebuild"]:
                    self.learners.clear()
                if renews_batch:
                    self.batches.clear()
                if cleans_up:
                    torch.cuda.empty_cache()
                self.prepare(step)
        for _ in range(self.net["accumulate"]):
            losses = [session.forward(lambda: self.loss(step))]
            if self.trains:
                session.backward(losses)
            else:
                with session.phase("forward"):
                    losses.clear()
        if self.trains:
            model, optimizer = self.learners[0]
            session.update(optimizer, model)


def train(session: Session) -> None:
    loop = Loop(session)
    with session.phase("setup"):
        loop.prepare(0)
    for step in range(session.steps):
        session.prefix = f"step{step + 1}."
        with session.step():
            loop.step(step)
    session.finish(loop.rule, loop.learners, loop.batches, loop.kept)
