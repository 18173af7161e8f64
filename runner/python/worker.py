"""The PyTorch worker. It reads one order, trains, and ends as soon as its input closes."""

import importlib
import json
import os
import sys
import threading
import traceback
from typing import Any

from events import emit, fail

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc")


def end_with_the_runner() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def execute(order: dict[str, Any], threads: int) -> None:
    # Imported here, so that a missing PyTorch is reported like any other failure.
    from session import Session

    from meter import DTYPES, Meter, open_device

    device = open_device(order, threads)
    work = order["work"]
    meter = Meter(device, work["pass"] if work else "time", order["memory_limit"])
    session = Session(work, meter, DTYPES[order["precision"]]) if work else None
    meter.announce(order["backend"], order["precision"])
    if session:
        importlib.import_module("twin").train(session)


def main() -> None:
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=end_with_the_runner, daemon=True).start()
    try:
        execute(order, threads=int(sys.argv[1]))
    except Exception as error:
        summary = traceback.format_exception_only(type(error), error)[-1].strip().splitlines()[0]
        is_oom = isinstance(error, MemoryError) or any(s in summary for s in OUT_OF_MEMORY)
        fail("oom" if is_oom else "crashed", summary)
    emit("finished")
    os._exit(0)


if __name__ == "__main__":
    main()
