"""Answers `import`: a line of JSON for each line that it reads, the first of which is the order."""

import json
import logging
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

PACKAGES = {"torch", "torchvision", "transformers"}
MOST_LINES = 3


def _answers(order: dict[str, Any]) -> Iterator[dict[str, Any]]:
    # Imported here, so that a missing PyTorch is reported like any other failure.
    from checking import Original
    from conversion import convert
    from sources import HubOptions, Input, load

    # The user's files may have the names of these.
    for name, module in list(sys.modules.items()):
        if (
            os.path.dirname(getattr(module, "__file__", None) or "") == sys.path[0]
            and name != __name__
        ):
            del sys.modules[name]
    sys.path[:1] = [
        os.path.dirname(os.path.abspath(order["source"].rpartition(":")[0])),
        os.getcwd(),
    ]

    inputs = [
        Input([tuple(axis) for axis in one["axes"]], one["is_int"]) for one in order["inputs"]
    ]
    yield {"progress": "Building the model"}
    source = load(order["source"], inputs, has_weights=False, options=HubOptions(order["batch"]))
    source.has_dropout, is_learned = order["has_dropout"], source.is_learned
    yield {"progress": "Exporting the model"}
    net, top, text = convert(source, order)
    yield {"text": text, "notes": net.notes}

    original = None
    for line in sys.stdin:
        if original is None:
            # The file above is what gets checked. This model only has to be run.
            yield {"progress": "Building the model with weights, for the check"}
            options = HubOptions(order["batch"], order["is_pretrained"])
            source = load(order["source"], inputs, has_weights=True, options=options)
            source.has_dropout, source.is_learned = order["has_dropout"], is_learned
            net = convert(source, order)[0]
            original = Original(source, net, top["loss"], top.get("class_axis", 1))
        request = json.loads(line)
        if "prepare" in request:
            original.prepare(request["prepare"])
        else:
            original.run(request["given"], request["found"], request["in_f64"])
        yield {}


def _message(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (name := (error.name or "").split(".")[0]):
        advice = (
            f"install it with `{sys.executable} -m pip install {name}`"
            if name in PACKAGES
            else "install it"
        )
        return f"Python has no `{name}`; {advice}, or name another interpreter with --python"
    if type(error).__name__ in ("Refusal", "Unsupported"):
        return str(error)
    text = "".join(traceback.format_exception_only(error)).strip()
    summary = "\n".join(text.split("\n\n")[0].splitlines()[:MOST_LINES])[:600]
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if f.name in ("forward", "__init__")
    ]
    own = [
        f
        for f in frames
        if f"{os.sep}torch{os.sep}" not in f.filename and "sources.py" not in f.filename
    ]
    place = f" ({os.path.basename(own[-1].filename)}:{own[-1].lineno})" if own else ""
    if "DataDependent" in type(error).__name__ or "DataDependent" in summary:
        return (
            f"the model{place} chooses its path or a size by a tensor's values, which a file cannot"
        )
    return f"PyTorch could not run or export the model{place}: {summary}"


def _end_with_the_runner(runner: int) -> None:
    """A runner that is killed outright cannot stop this process, which then gets a new parent."""
    while os.getppid() == runner:
        time.sleep(0.2)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_runner, args=(os.getppid(),), daemon=True).start()
    # Whatever the model prints must not get between the answers.
    answers = os.fdopen(os.dup(1), "w")
    if os.environ.get("BURN_REPRO_DEBUG"):
        os.dup2(2, 1)
    else:
        # When export fails, it prints its whole graph.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
    try:
        for answer in _answers(json.loads(sys.stdin.readline())):
            print(json.dumps(answer), file=answers, flush=True)
    except Exception as error:
        if os.environ.get("BURN_REPRO_DEBUG"):
            traceback.print_exc()
        print(json.dumps({"error": _message(error)}), file=answers, flush=True)


if __name__ == "__main__":
    main()
