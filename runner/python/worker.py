"""The PyTorch worker. It trains what it is told to, and ends as soon as its input closes."""

import contextlib
import json
import os
import queue
import sys
import threading
import time
import traceback
import types
from typing import Any

from events import emit, fail

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc")


def read_orders(orders: "queue.Queue[dict[str, Any]]") -> None:
    pending = b""
    while received := wait_for_input():
        *lines, pending = (pending + received).split(b"\n")
        for line in lines:
            orders.put(json.loads(line))
    os._exit(1)


def wait_for_input() -> bytes:
    """Nothing, once the runner has closed the pipe."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            # There, a blocked read of standard input stalls every library that loads meanwhile.
            import _winapi
            import msvcrt

            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(sys.stdin.fileno()))[0]:
                time.sleep(0.02)
        return os.read(sys.stdin.fileno(), 1 << 20)
    return b""


def load(source: str) -> Any:
    reference = sys.modules["reference"] = types.ModuleType("reference")
    exec(compile(source, "reference.py", "exec"), reference.__dict__)
    return reference


def execute(order: dict[str, Any], threads: int) -> None:
    # Imported here, so that a missing PyTorch is reported like any other failure.
    from session import Session

    from meter import DTYPES, Meter, open_device

    emit("loaded")
    device, work = open_device(order, threads), order["work"]
    reference = load(work["reference"] if work else "")
    rounds: list[dict[str, Any]] = (
        work["rounds"] if work else [{"pass": "time", "is_traced": False}]
    )
    for round_ in rounds:
        meter = Meter(device, round_["pass"], round_["is_traced"])
        session = Session(work, meter, DTYPES[order["precision"]]) if work else None
        meter.announce(order["backend"], order["precision"])
        if session:
            reference.train(session)
            meter.conclude()


def main() -> None:
    orders: queue.Queue[dict[str, Any]] = queue.Queue()
    threading.Thread(target=read_orders, args=(orders,), daemon=True).start()
    try:
        while True:
            order = orders.get()
            execute(order, threads=int(sys.argv[1]))
            emit("finished")
            if not order["awaits_more"]:
                os._exit(0)
    except Exception as error:
        summary = traceback.format_exception_only(type(error), error)[-1].strip().splitlines()[0]
        is_oom = isinstance(error, MemoryError) or any(s in summary for s in OUT_OF_MEMORY)
        fail("oom" if is_oom else "crashed", summary)


if __name__ == "__main__":
    main()
