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
MARK_EVENT = "burn_repro_mark"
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
    def __init__(self, device: torch.device, measures: str, is_traced: bool = False) -> None:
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
        self.is_traced = is_traced
        self.current_phase: str | None = None
        # The profiler tells the memory at a mark only when its phase is over.
        self.waiting_marks: list[dict[str, object]] = []
        self.marked_at = time.perf_counter()
        self.peak_at_marks = 0

    def mark(self, kind: str, **fields: object) -> None:
        """The border of a layer or a phase, with the memory and the time since the one before."""
        if not self.is_traced:
            return
        mark = {"mark": kind, **fields}
        if self.is_probed and not self.is_cuda and self.current_phase:
            self.waiting_marks.append(mark)
            with torch.autograd.profiler.record_function(MARK_EVENT):
                return
        self._synchronize()
        time_ms = (time.perf_counter() - self.marked_at) * 1e3 if self.is_timed else None
        peak = self.live
        if self.is_cuda:
            self.live = torch.cuda.memory_allocated(self.device)
            peak = torch.cuda.max_memory_allocated(self.device)
            self.peak_at_marks = max(self.peak_at_marks, peak)
            torch.cuda.reset_peak_memory_stats(self.device)
        self._emit_mark(mark, peak, time_ms)
        self.marked_at = time.perf_counter()

    def _emit_mark(self, mark: dict[str, object], peak: int, time_ms: "float | None") -> None:
        level = {"live": self.live, "peak": peak, "pooled": 0, "time_ms": time_ms}
        emit("mark", mark=mark, level=level)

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
                self.current_phase = phase
                self.mark("phase_start", step=self.step, phase=phase)
                started, cpu_before = time.perf_counter(), time.process_time()
                yield
                self._synchronize()
                time_ms = (time.perf_counter() - started) * 1e3
                reading["cpu_ms"] = (time.process_time() - cpu_before) * 1e3
                self.mark("phase_end")
                self.current_phase = None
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
        self.peak_at_marks = 0
        try:
            yield
        finally:
            reading["live_bytes"] = torch.cuda.memory_allocated(self.device)
            peak = torch.cuda.max_memory_allocated(self.device)
            reading["peak_bytes"] = max(peak, self.peak_at_marks)
            reading["reserved_bytes"] = torch.cuda.max_memory_reserved(self.device)

    @contextmanager
    def _profiled(self, reading: Reading) -> Iterator[None]:
        """The profiler sees only what is freed while it runs, so tensors must die in a phase."""
        profile: Any = torch.autograd.profiler.profile(profile_memory=True)
        try:
            with profile:
                yield
        finally:
            events = profile.kineto_results.events()
            events = [event for event in events if event.name() in ("[memory]", MARK_EVENT)]
            marks, self.waiting_marks = iter(self.waiting_marks), []
            peak = since_mark = self.live
            for event in sorted(events, key=lambda event: event.start_ns()):
                if event.name() == MARK_EVENT:
                    self._emit_mark(next(marks), since_mark, None)
                    since_mark = self.live
                else:
                    self.live += event.nbytes()
                    peak, since_mark = max(peak, self.live), max(since_mark, self.live)
            reading["live_bytes"], reading["peak_bytes"] = self.live, peak
