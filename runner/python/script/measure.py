"""The part of an exported script that measures."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


class Meter:
    def __init__(self) -> None:
        self.params = 0
        self.times: list[float] = []

    def count(self, model: M) -> M:
        self.params = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        return model

    @contextmanager
    def step(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter() - started)


def size(text: str) -> float:
    found = re.fullmatch(r"([\d.]+) *([KMGT]?)(I?)B?", text.upper())
    if not found:
        raise ValueError(text)
    return float(found[1]) * float((1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def peak_on_the_cpu(train: Callable[[Meter], None]) -> int:
    """From a run of its own, since the profiler slows it."""
    profile: Any = torch.autograd.profiler.profile(profile_memory=True)
    with profile:
        train(Meter())
    changes = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    live = peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        live += change.nbytes()
        peak = max(peak, live)
    return peak


def main(train: Callable[[Meter], None]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--fail-above", type=size, default=float("inf"), metavar="SIZE")
    args, meter = parser.parse_args(), Meter()
    torch.set_default_device(args.device)
    train(meter)
    peak = peak_on_the_cpu(train) if args.device == "cpu" else torch.cuda.max_memory_allocated()
    step_ms = 1e3 * statistics.median(meter.times[1:] or meter.times)
    print(f"params={meter.params} peak_bytes={peak} step_ms={step_ms:.3f}")
    raise SystemExit(int(peak > args.fail_above))
