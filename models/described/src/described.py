"""The PyTorch twin of a described net. The runner hands it the net with every size resolved."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from session import Optimizer, Session, recomputed
from torch import Tensor, nn

Node = dict[str, Any]
Batch = tuple[Tensor, Tensor]


def weights_of(node: Node, shape: list[int]) -> nn.Module:
    module: nn.Module
    if node["op"] == "conv":
        axes, extra = len(node["kernel"]), node["output_padding"]
        is_even = all(before == after for before, after in node["padding"])
        options = {key: node[key] for key in ("stride", "dilation", "groups", "bias")}
        options["padding"] = [before for before, _ in node["padding"]] if is_even else "same"
        if extra is not None:
            options["output_padding"] = extra
        kind = getattr(nn, f"Conv{axes}d" if extra is None else f"ConvTranspose{axes}d")
        module = kind(shape[1], node["out"], node["kernel"], **options)
    elif node["op"] == "linear":
        module = nn.Linear(shape[-1], node["out"], node["bias"])
    elif node["op"] == "batch_norm":
        module = getattr(nn, f"BatchNorm{max(1, len(shape) - 2)}d")(shape[1])
        module.train(not node["frozen"])
    elif node["op"] == "layer_norm":
        module = nn.LayerNorm(math.prod(shape[-node["axes"] :]))
    else:
        module = nn.Embedding(node["count"], node["out"])
    return module


class Network(nn.Module):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.net, self.last_uses = session.description["net"], session.description["last_uses"]
        self.rate = session.dropout
        self.segments = [range(len(self.net["nodes"]))]
        if session.is_lean and self.net["mode"] == "train":
            self.segments = [range(s["start"], s["end"]) for s in session.description["segments"]]
        self.layers = nn.ModuleList()
        for node in self.net["nodes"]:
            if node["weights"] == len(self.layers):
                self.layers.append(weights_of(node, self.net["shapes"][0][node["inputs"][0]]))

    def forward(self, x: Tensor, shapes: list[list[int]]) -> Tensor:
        values = {0: x}
        for nodes in self.segments[:-1]:
            values = recomputed(
                self, partial(self.run, nodes, shapes, list(values)), *values.values()
            )
        last = self.run(self.segments[-1], shapes, list(values), *values.values())
        return last[self.net["output"]]

    def run(
        self, nodes: range, shapes: list[list[int]], given: list[int], *tensors: Tensor
    ) -> dict[int, Tensor]:
        values = dict(zip(given, tensors, strict=True))
        for at in nodes:
            node = self.net["nodes"][at]
            values[at + 1] = self.call(node, [values[v] for v in node["inputs"]], shapes[at + 1])
            values = {v: x for v, x in values.items() if (self.last_uses[v] or 0) > at}
        return values

    def call(self, node: Node, inputs: list[Tensor], shape: list[int]) -> Tensor:
        op, x = node["op"], inputs[0]
        y: Tensor
        if op == "layer_norm":
            y = self.layers[node["weights"]](x.flatten(-node["axes"])).reshape(shape)
        elif node["weights"] is not None:
            y = self.layers[node["weights"]](x)
        elif op in ("max_pool", "avg_pool"):
            y = getattr(F, f"{op}{x.dim() - 2}d")(
                x, node["kernel"], node["stride"], node["padding"]
            )
        elif op == "global_avg_pool":
            y = x.mean(tuple(range(2, x.dim())))
        elif op == "upsample":
            mode = (
                ("linear", "bilinear", "trilinear")[x.dim() - 3] if node["is_linear"] else "nearest"
            )
            y = F.interpolate(x, shape[2:], mode=mode)
        elif op in ("relu", "sigmoid", "silu", "gelu"):
            y = getattr(F, op)(x)
        elif op == "dropout":
            y = F.dropout(x, self.rate(node["p"]), self.training)
        elif op == "permute":
            y = x.permute(node["axes"])
        elif op == "crop":
            y = x[
                tuple(
                    slice((n - m) // 2, (n + m) // 2) for n, m in zip(x.shape, shape, strict=True)
                )
            ]
        elif op == "add":
            y = sum(inputs[1:], x)
        elif op == "concat":
            y = torch.cat(inputs, node["axis"])
        else:
            y = x.reshape(shape)
        return y


class Loop:
    def __init__(self, session: Session) -> None:
        self.session, self.net = session, session.description["net"]
        self.trains = self.net["mode"] == "train"
        self.is_tracked = self.trains or (self.net["mode"] == "forward" and not session.is_lean)
        self.rule: str | None = self.net["optimizer"] if self.trains else None
        self.learners: list[tuple[Network, Optimizer]] = []
        self.batches: list[Batch] = []
        self.kept: list[Tensor] = []

    def shapes(self, step: int) -> list[list[int]]:
        shapes: list[list[int]] = self.net["shapes"][step % len(self.net["shapes"])]
        return shapes

    def prepare(self, step: int) -> None:
        """Makes whatever is missing."""
        session = self.session
        if not self.batches:
            self.batches.append(self.batch(self.shapes(step)))
        if not self.learners:
            model = session.adopt(Network(session))
            if self.net["mode"] == "eval":
                model.eval()
            is_whole_step = self.net["accumulate"] == 1
            optimizer = session.optimizer(self.rule, model, is_whole_step) if self.rule else []
            self.learners.append((model, optimizer))

    def batch(self, shapes: list[list[int]]) -> Batch:
        session, loss, y = self.session, self.net["loss"], shapes[self.net["output"]]
        if self.net["tokens"]:
            x = session.labels("tokens", self.net["tokens"], *shapes[0]).reshape(shapes[0])
        else:
            x = session.normal("x", *shapes[0])
            if all(len(shape) in (2, x.dim()) for shape in shapes):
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
            output = self.learners[0][0](x, self.shapes(step))
            name = {"mse": "mse_loss", "bce": "binary_cross_entropy_with_logits"}.get(kind, kind)
            loss: Tensor = output.mean() if kind == "mean" else getattr(F, name)(output, target)
        kept = {"outputs": [output], "losses": [loss]}.get(self.net["keep"], [])
        self.kept += [tensor.detach() if self.session.is_lean else tensor for tensor in kept]
        return loss

    def step(self, step: int) -> None:
        session, has_shapes = self.session, len(self.net["shapes"]) > 1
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
