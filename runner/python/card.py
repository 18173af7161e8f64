"""What PyTorch and the driver say about a CUDA card."""

import ctypes
import os
import sys

import torch

NOT_AVAILABLE = 2**64 - 1
MOST_PROCESSES = 256


class _Process(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("used_bytes", ctypes.c_ulonglong),
        ("instances", ctypes.c_uint * 2),
    )


class Nvml:
    """The driver's own figures; each is unknown where NVML does not answer."""

    def __init__(self, uuid: str) -> None:
        self.handle = ctypes.c_void_p()
        self.library: ctypes.CDLL | None = None
        try:
            name = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
            self.library = ctypes.CDLL(name)
        except OSError:
            return
        self._call("nvmlInit_v2")
        # By UUID, because NVML may number the cards differently from CUDA.
        self._call("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}".encode(), ctypes.byref(self.handle))

    def _call(self, name: str, *arguments: object) -> bool:
        function = getattr(self.library, name, None)
        return function is not None and function(*arguments) == 0

    def driver(self) -> str:
        text = ctypes.create_string_buffer(96)
        is_known = self._call("nvmlSystemGetDriverVersion", text, len(text))
        return f"NVIDIA {text.value.decode()}" if is_known else ""

    def process_bytes(self) -> "int | None":
        """What `nvidia-smi` shows for this process. Unknown where process ids are hidden."""
        count, found = ctypes.c_uint(MOST_PROCESSES), (_Process * MOST_PROCESSES)()
        query = "nvmlDeviceGetComputeRunningProcesses_v3"
        if not self.handle or not self._call(query, self.handle, ctypes.byref(count), found):
            return None
        own = (p.used_bytes for p in found[: count.value] if p.pid == os.getpid())
        return next((used for used in own if used != NOT_AVAILABLE), None)


def limit_memory(device: torch.device, limit: int) -> None:
    """The allocator then refuses pages past the limit, as on a card of that size."""
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)


def settings(device: torch.device) -> str:
    """Frees cuBLAS's workspaces to learn their size, so it is for the end of a run."""
    before = torch.cuda.memory_allocated(device)
    torch._C._cuda_clearCublasWorkspaces()
    found = {
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "cudnn.allow_tf32": torch.backends.cudnn.allow_tf32,
        "matmul.allow_tf32": torch.backends.cuda.matmul.allow_tf32,
        "cublas.workspace_bytes": before - torch.cuda.memory_allocated(device),
    }
    return " ".join(f"{key}={str(value).lower()}" for key, value in found.items())
