"""What the worker tells the runner: the same JSON lines that a Burn worker writes."""

import json
import os
import sys
import threading
from typing import NoReturn

_lock = threading.Lock()


def emit(event: str, **fields: object) -> None:
    with _lock:
        sys.stdout.write(json.dumps({"event": event, **fields}) + "\n")
        sys.stdout.flush()


def fail(status: str, error: str) -> NoReturn:
    try:
        emit("failed", status=status, error=error)
    finally:
        os._exit(1)
