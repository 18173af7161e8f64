"""Measures phases: CUDA by its allocator's statistics, the CPU by the profiler's memory events."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import card
import torch
from events import emit, fail

Reading = dict[str, float | None]
DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def blas() -> str:
    """The library that multiplies matrices on the CPU, which decides much of a step's time."""
    found = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
    return found[1] if found else "unknown"


def instruction_set() -> str:
    return str(torch.backends.cpu.get_cpu_capability()).lower()


def open_device(order: dict[str, Any], threads: int) -> torch.device:
    if order["work"] and order["work"]["job"]["variant"] == "lean":
        # A softmax over a large vocabulary is full of them. Threads take this over when they start.
        torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    if order["backend"] == "pytorch":
        return torch.device("cpu")
    index, count = order["device"] or 0, torch.cuda.device_count()
    if count == 0:
        fail(
            "crashed",
            f"PyTorch {torch.__version__} sees no CUDA device; it needs an NVIDIA driver, "
            "and --python must name an interpreter with a CUDA build of it",
        )
    if index >= count:
        fail("crashed", f"there is no --device {index}; the last is --device {count - 1}")
    torch.cuda.set_device(index)
    device = torch.device("cuda", index)
    if order["memory_limit"] is not None:
        card.limit_memory(device, order["memory_limit"])
    return device


def resident() -> tuple["int | None", "int | None"]:
    """This process's resident bytes, now and at their highest."""
    status = Path("/proc/self/status")
    if status.exists():
        fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
        return int(fields["VmRSS"].split()[0]) * 1024, int(fields["VmHWM"].split()[0]) * 1024
    if sys.platform == "darwin":
        import resource

        return None, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None, None


class Meter:
    def __init__(self, device: torch.device, measures: str) -> None:
        self.device, self.is_probed, self.is_timed = (
            device,
            measures != "time",
            measures != "memory",
        )
        self.is_cuda = device.type == "cuda"
        self.nvml = None
        if self.is_cuda:
            self.nvml = card.Nvml(str(torch.cuda.get_device_properties(device).uuid))
            torch.cuda.empty_cache()
        self.step = 0
        self.live = 0

    def announce(self, backend: str, dtype: str) -> None:
        # The first optimizer imports much of PyTorch, which belongs to no step.
        torch.optim.SGD([torch.zeros(1, device=self.device)])
        if self.is_probed and not self.is_cuda:
            with self._profiled({}):
                pass
        emit(
            "started",
            backend=backend,
            device=torch.cuda.get_device_name(self.device) if self.is_cuda else "",
            driver=self.nvml.driver() if self.nvml else "",
            dtype=dtype,
            framework_version=f"pytorch {torch.__version__}",
            features="" if self.is_cuda else f"blas={blas()}",
            runtime_config="" if self.is_cuda else f"simd={instruction_set()}",
            memory_source="cuda-allocator" if self.is_cuda else "profiler",
            threads=torch.get_num_threads(),
        )
        now, most = resident()
        emit("idle", process_bytes=now or most or 0)

    def conclude(self) -> None:
        if self.is_cuda:
            emit("setting", text=f"cuda={torch.version.cuda} {card.settings(self.device)}")
        for name in ("MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"):
            if name in os.environ:
                emit("setting", text=f"{name}={os.environ[name]}")

    @contextmanager
    def phase(self, phase: str) -> Iterator[None]:
        self._synchronize()
        emit("phase_started", step=self.step, phase=phase)
        reading: Reading = {}
        probe = self._allocator if self.is_cuda else self._profiled
        try:
            with probe(reading) if self.is_probed else nullcontext():
                started, cpu_before = time.perf_counter(), time.process_time()
                yield
                self._synchronize()
                time_ms = (time.perf_counter() - started) * 1e3
                reading["cpu_ms"] = (time.process_time() - cpu_before) * 1e3
        except Exception:
            emit("phase_cut", reading=reading)
            raise
        charged = (self.nvml.process_bytes(),) * 2 if self.nvml else resident()
        reading["process_bytes"], reading["process_peak_bytes"] = charged
        emit("phase_ended", time_ms=time_ms if self.is_timed else None, reading=reading)

    def _synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    @contextmanager
    def _allocator(self, reading: Reading) -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats(self.device)
        try:
            yield
        finally:
            reading["live_bytes"] = torch.cuda.memory_allocated(self.device)
            reading["peak_bytes"] = torch.cuda.max_memory_allocated(self.device)
            reading["reserved_bytes"] = torch.cuda.max_memory_reserved(self.device)

    @contextmanager
    def _profiled(self, reading: Reading) -> Iterator[None]:
        """The profiler sees only what is freed while it runs, so tensors must die in a phase."""
        profile: Any = torch.autograd.profiler.profile(profile_memory=True)
        try:
            with profile:
                yield
        finally:
            changes = (e for e in profile.kineto_results.events() if e.name() == "[memory]")
            peak = self.live
            for change in sorted(changes, key=lambda event: event.start_ns()):
                self.live += change.nbytes()
                peak = max(peak, self.live)
            reading["live_bytes"], reading["peak_bytes"] = self.live, peak
