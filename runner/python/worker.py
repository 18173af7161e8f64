"""The PyTorch worker. It reads one order, trains, and ends as soon as its input closes."""

import contextlib
import importlib
import json
import os
import sys
import threading
import time
import traceback
from typing import Any

from events import emit, fail

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc")


def end_with_the_runner() -> None:
    if sys.platform == "win32":
        # There, a blocked read of standard input stalls every library that loads meanwhile.
        import _winapi
        import msvcrt

        pipe = msvcrt.get_osfhandle(sys.stdin.fileno())
        with contextlib.suppress(OSError):
            while True:
                _winapi.PeekNamedPipe(pipe)
                time.sleep(0.1)
    else:
        os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def execute(order: dict[str, Any], threads: int) -> None:
    # Imported here, so that a missing PyTorch is reported like any other failure.
    from session import Session

    from meter import DTYPES, Meter, open_device

    emit("loaded")
    device, work = open_device(order, threads), order["work"]
    for round_ in work["rounds"] if work else [{"pass": "time"}]:
        meter = Meter(device, round_["pass"])
        session = Session(work, meter, DTYPES[order["precision"]]) if work else None
        meter.announce(order["backend"], order["precision"])
        if session:
            importlib.import_module("reference").train(session)
            meter.conclude()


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
