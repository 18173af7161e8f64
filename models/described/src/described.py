"""The PyTorch loop of a described net. The runner hands it the network as generated source."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from session import Optimizer, Session, recomputed
from torch import Tensor, nn

Batch = tuple[list[Tensor], Tensor]
# Fewer logits than this are not worth chunks.
CHUNKED_FROM = 1 << 22
HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}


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
            self.batches.append(self.batch(self.shapes[step % len(self.shapes)]))
        if not self.learners:
            model = session.adopt(self.generated["Network"](session.dropout, recomputed))
            if self.net["mode"] == "eval":
                model.eval()
            if session.variant == "compiled":
                model.compile()
            is_whole_step = self.net["accumulate"] == 1
            optimizer = session.optimizer(self.rule, model, is_whole_step) if self.rule else []
            self.learners.append((model, optimizer))

    def drawn(self, at: int, shape: list[int]) -> Tensor:
        session, draw = self.session, self.net["inputs"][at]
        name = f"data{at}" if at else "x" if draw["kind"] == "normal" else "tokens"
        if draw["kind"] in ("below", "flags"):
            integers = session.labels(name, draw.get("bounds", 2), *shape).reshape(shape)
            return integers.bool() if draw["kind"] == "flags" else integers
        x = session.normal(name, *shape)
        # What is shared of a constant are the draws that it replaces.
        if draw["kind"] == "uniform" and (not session.exchange or len(set(draw["bounds"])) == 1):
            x.uniform_(*draw["bounds"])
        return session.fast_layout(x) if at == 0 and session.description["has_one_layout"] else x

    def batch(self, shapes: list[list[int]]) -> Batch:
        session, loss, y = self.session, self.net["loss"], shapes[-1]
        x = [self.drawn(at, shape) for at, shape in enumerate(shapes[:-1])]
        if loss == "mse":
            return x, session.normal("target", *y)
        if loss == "cross_entropy":
            axis = self.net["class_axis"]
            others = y[:axis] + y[axis + 1 :]
            return x, session.labels("target", y[axis], *others).reshape(others)
        if loss == "bce":
            return x, session.labels("target", 2, *y).reshape(y).to(session.dtype)
        return x, torch.empty(0)

    def of_output(self, output: Tensor, target: Tensor) -> Tensor:
        kind = self.net["loss"]
        self.session.output(output)
        if kind == "cross_entropy" and self.net["class_axis"] > 1:
            output, target = output.flatten(0, -2), target.flatten()
        name = {"mse": "mse_loss", "bce": "binary_cross_entropy_with_logits"}.get(kind, kind)
        loss: Tensor = output.mean() if kind == "mean" else getattr(F, name)(output, target)
        return loss

    def of_head(self, x: Tensor, head: Any, target: Tensor) -> Tensor:
        bias, rows = getattr(head, "bias", None), x.flatten(0, -2)
        if not hasattr(F, "linear_cross_entropy") or len(rows) * len(head.weight) < CHUNKED_FROM:
            return self.of_output(F.linear(x, head.weight, bias), target)
        if self.session.exchange:
            self.session.output(F.linear(x, head.weight, bias))
        options = nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(
            rows, head.weight, target.flatten(), linear_bias=bias, options=options
        )

    def loss(self, step: int) -> Tensor:
        x, target = self.batches[0]
        half = None if self.session.exchange else HALVES.get(self.net["autocast"])
        mixed = torch.autocast(self.session.device.type, half, enabled=half is not None)
        with nullcontext() if self.is_tracked else torch.no_grad(), mixed:
            if self.net["tracks_input"] and self.is_tracked and x[0].is_floating_point():
                x = [x[0].detach().requires_grad_(), *x[1:]]
            output = self.learners[0][0](step % len(self.shapes), *x)
            loss = (
                self.of_head(output[0], output[1], target)
                if isinstance(output, tuple)
                else self.of_output(output, target)
            )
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
