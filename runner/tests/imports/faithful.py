"""Modules whose meaning is easy to lose on import."""

import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from net import Function
from torch import nn
from torch.utils.checkpoint import checkpoint


def frozen_body():
    def forward(m, x):
        with torch.no_grad():
            x = m.body(x).relu()
        return m.head(x)

    return Function(forward, body=nn.Linear(8, 8), head=nn.Linear(8, 3))


def shared_matrix():
    first, second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
    first.weight = second.weight = nn.Parameter(torch.randn(8, 8))
    return nn.Sequential(first, nn.Tanh(), second)


def half_precision():
    return nn.Linear(8, 4).bfloat16()


def mixed_precision():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = m.body(x)
        return m.head(x.float())

    return Function(forward, body=nn.Linear(8, 8), head=nn.Linear(8, 3))


def checkpointed():
    return Function(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=nn.Linear(8, 8))


def four_classes():
    return Function(lambda m, x, labels: m.body(x) * F.one_hot(labels, 4), body=nn.Linear(8, 4))


def few_positions():
    def forward(m, x):
        return x + m.places(torch.arange(x.shape[1]))

    return Function(forward, places=nn.Embedding(40, 8))


def largest_over_edges():
    def forward(m, x, target):
        return torch.zeros_like(x).index_reduce(0, target, m.mix(x), "amax")

    return Function(forward, mix=nn.Linear(8, 8))


def own_loss():
    def forward(m, x, target):
        y = m.head(x)
        return (y - target).abs().mean(), y

    return Function(forward, head=nn.Linear(8, 3))


class RootMeanSquare(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale


def spelt_out_llama():
    def forward(m, x):
        q = m.query(m.norm(x)).unflatten(2, (2, 8)).transpose(1, 2)
        rates = torch.tensor([1, 0.5, 0.1, 0.07])
        angles = torch.outer(torch.arange(x.shape[1]), rates).repeat(1, 2)
        return q * angles.cos() + torch.cat([-q[..., 4:], q[..., :4]], -1) * angles.sin()

    return Function(forward, norm=RootMeanSquare(), query=nn.Linear(16, 16))


def gradient_penalty():
    def forward(m, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(m.body(x).tanh().sum(), x, create_graph=True)[0]

    return Function(forward, body=nn.Linear(8, 8))


def never_returns():
    Path("pid").write_text(str(os.getpid()))
    time.sleep(1000)


def norms_of_padding():
    def forward(m, x):
        y = m.project(F.pad(x, (0, 0, 0, 2)))
        return F.normalize(y, dim=2) + y.norm(p=3, dim=2, keepdim=True) + y.std(2, keepdim=True)

    return Function(forward, project=nn.Linear(8, 8, bias=False))
