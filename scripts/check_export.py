"""Builds exported programs against the workspace's own Burn, and holds each to `run`."""

import argparse
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from exported import Miss, Workspace, call

MIB = 1 << 20


def scenarios(args: argparse.Namespace, tool: Path, folder: Path) -> Iterator[str]:
    entries = json.loads(call(tool, "list", "--json"))
    # Only scenario files have a `lean` to export, and only they have the variant `compiled`.
    listed = [
        e["name"] for e in entries if args.variant == "stock" or "compiled" in str(e["variants"])
    ]
    yield from listed if args.only is None else args.only
    seeds, left = itertools.count(args.first_seed), args.nets
    while left:
        path = folder / f"seed-{(seed := next(seeds))}.toml"
        elements = int(10 ** Random(seed).uniform(5.2, 6.2))
        path.write_text(call(tool, "random-net", str(seed), str(elements)))
        try:
            if json.loads(call(tool, "plan", path, "--json"))["peak_bytes"] < 500 * MIB:
                left -= 1
                yield str(path)
        except Miss:
            continue


def on_burn(workspace: Workspace, given: list[str], folder: Path) -> str:
    call(workspace.tool, "export", *given, "--output", folder / "project")
    return call(workspace.compile(folder / "project"))


def on_pytorch(tool: Path, given: list[str], folder: Path) -> str:
    call(tool, "export", *given, "--to", "pytorch", "--output", folder / "script.py")
    return call(sys.executable, "-I", folder / "script.py")


def compare(output: str, row: Any, share: float) -> str:
    found = dict(pair.split("=") for pair in output.splitlines()[-1].split())
    params, peak = int(found["params"]), int(found["peak_bytes"])
    if params != row["params"]:
        raise Miss(f"{params} parameters, and `run` has {row['params']}")
    text = f"{peak / MIB:.1f} MiB, and `run` has {row['peak_bytes'] / MIB:.1f}"
    if abs(peak - row["peak_bytes"]) > max(MIB, share * row["peak_bytes"]):
        raise Miss(text)
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", help="scenarios, in place of the built-in ones")
    parser.add_argument("--nets", type=int, default=30, help="random nets beside them")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--full", action="store_true", help="built-in scenarios at full size")
    parser.add_argument("--to", choices=["burn", "pytorch"], default="burn")
    parser.add_argument("--variant", choices=["stock", "lean"], default="stock")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args, workspace, misses, tried = parser.parse_args(), Workspace.built(), 0, 0
    tool = workspace.tool
    if args.to == "burn":
        # Whether two threads hold their workspaces at the same moment is up to the scheduler.
        os.environ["RAYON_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder, is_burn = Path(name), args.to == "burn"
        for scenario in scenarios(args, tool, folder):
            is_file = scenario.endswith(".toml")
            given = [scenario] + ([] if is_file else ["--steps=2"] if args.full else ["--quick"])
            given += [f"--variant={args.variant}", *(f"--set={one}" for one in args.set)]
            flags = ["--json", f"--results={folder}/results"]
            flags.append(f"--backend={'flex' if is_burn else 'pytorch'}")
            try:
                row = json.loads(call(tool, "run", *given, *flags))[-1]
                ran = (
                    on_burn(workspace, given, folder)
                    if is_burn
                    else on_pytorch(tool, given, folder)
                )
                outcome = compare(ran, row, 0.02 if is_burn else 0.05)
            except Miss as miss:
                outcome, misses = f"MISS: {miss}", misses + 1
            tried += 1
            print(f"{Path(scenario).stem}: {outcome}", flush=True)
    print(f"{tried - misses} of {tried} programs have the parameters and the peak of `run`")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
