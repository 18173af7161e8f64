"""Counts what a training step asks of a CUDA card, on the stand-in driver. It measures no time.

Launches are the row's own. The other counts come from the end of the driver's log, where a run that
is a step shorter shows how long a step is. They include the runner's check for a failed allocation.
"""

import argparse
import collections
import csv
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

STAND_IN = Path(__file__).resolve().parent.parent / "stand-in" / "run"
SCENARIOS = [
    "c3d-256",
    "c3d-512",
    "split-regressor",
    "pixelcnn3d",
    "nas-15",
    "unet2d",
    "resnet50",
    "mobilenet-v2",
    "vit-b-16",
    "gpt2",
    "bert-base",
    "llama-135m",
    "llama-135m-lora",
]
# The first step makes the optimizer's state, and the second is the first to update it early.
WARM_STEPS = 3
# A run trains once for its memory and once for its time.
PASSES = 2
OUR_PREFIX = "lean_"
# An RTX 3090 and an H100.
ARCHITECTURES = [86, 90]


@dataclass
class Run:
    log: list[list[str]]
    peak_mib: float
    last_launches: int


def run(tool: str, scenario: str, variant: str, steps: int, settings: dict[str, str]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        log, rows = Path(folder, "log"), Path(folder, "results")
        command = [str(STAND_IN), tool, "run", scenario, "--backend", "cuda", "--variant", variant]
        command += ["--steps", str(steps), "--results", str(rows)]
        environment = {"STAND_IN_MIB": "81920", **os.environ, "STAND_IN_LOG": str(log), **settings}
        ended = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False
        )
        if ended.returncode != 0:
            sys.exit(f"{scenario} {variant} failed:\n{ended.stdout}{ended.stderr}")
        with (rows / "runs.csv").open(encoding="utf-8") as table:
            row = next(csv.DictReader(table))
        if row["status"] != "ok":
            sys.exit(f"{scenario} {variant} ended with {row['status']}: {row['error']}")
        lines = log.read_text(encoding="utf-8").splitlines()
        with (rows / "phases.csv").open(encoding="utf-8") as table:
            last = [phase for phase in csv.DictReader(table) if phase["step"] == str(steps)]
        launches = sum(int(phase["launches"] or 0) for phase in last)
        return Run([line.split() for line in lines], int(row["peak_bytes"]) / 2**20, launches)


def source_name(kernel: str) -> str:
    """CubeCL adds a kernel's type arguments and a hash to its name."""
    return re.split(r"_[a-z]_|_(?:in|lhs)_|_[0-9a-f]{8}$", kernel)[0]


def kind(event: list[str]) -> tuple[str, ...]:
    return (event[0], *map(source_name, event[1:2]))


def print_step(tool: str, scenario: str, variant: str, by_kernel: bool) -> None:
    shorter, longer = (
        run(tool, scenario, variant, steps, {"STAND_IN_COMPILE": "0"})
        for steps in (WARM_STEPS, WARM_STEPS + 1)
    )
    before, places = (
        [at for at, event in enumerate(own.log) if event[0] == "launch"]
        for own in (shorter, longer)
    )
    last_step = longer.log[places[-((len(places) - len(before)) // PASSES)] :]
    step = collections.Counter(map(kind, last_step))
    distinct = len({event[2] for event in last_step if event[0] == "launch"})
    counts = [
        longer.last_launches,
        step["read",],
        step["upload",],
        distinct,
        round(longer.peak_mib),
    ]
    cells = " | ".join(f"{count:,}" for count in counts)
    print(f"| `{Path(scenario).stem}` | `{variant}` | {cells} |", flush=True)
    for event, count in step.most_common() if by_kernel else []:
        if event[0] == "launch":
            print(f"| | {event[1]} | {count:,} | | | | |")


def print_registers(tool: str, ptxas: str, scenarios: list[str]) -> bool:
    """Whether no kernel spills."""
    print("\n| kernel | card | forms compiled | most registers | most bytes spilled |")
    print("| --- | --- | --: | --: | --: |")
    found: dict[tuple[str, int], list[tuple[int, int]]] = collections.defaultdict(list)
    for architecture in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"STAND_IN_ARCH": str(architecture), "STAND_IN_KERNELS": folder}
            for scenario in scenarios:
                run(tool, scenario, "lean", 2, settings)
            for file in Path(folder).iterdir():
                ptx = file.read_text(encoding="utf-8")
                name = re.search(rf"\.entry ({OUR_PREFIX}\w+)", ptx)
                target = re.search(r"\.target (\w+)", ptx)
                if name and target:
                    usage = assemble(ptxas, file, target[1])
                    found[source_name(name[1]), architecture].append(usage)
    if not found:
        sys.exit("none of lean's kernels was compiled")
    for (kernel, architecture), forms in sorted(found.items()):
        registers, spilled = map(max, zip(*forms, strict=True))
        print(f"| `{kernel}` | sm_{architecture} | {len(forms)} | {registers} | {spilled} |")
    return not any(spilled for forms in found.values() for _, spilled in forms)


def assemble(ptxas: str, file: Path, target: str) -> tuple[int, int]:
    """A kernel's registers, and the bytes that it spills."""
    command = [ptxas, "--verbose", "--gpu-name", target, str(file), "-o", os.devnull]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    registers = re.findall(r"Used (\d+) registers", report)
    spilled = re.findall(r"(\d+) bytes spill stores", report)
    return max(map(int, registers)), max(map(int, spilled))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", help="a CUDA build of burn-repro")
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS, help="names or files")
    parser.add_argument("--ptxas", help="also assemble lean's kernels with this program")
    parser.add_argument("--by-kernel", action="store_true", help="list each kernel's launches")
    arguments = parser.parse_intermixed_args()

    print("Counts for one step on the stand-in driver. They are not times.\n")
    print("| scenario | variant | launches | blocking reads | uploads | kernels | peak, MiB |")
    print("| --- | --- | --: | --: | --: | --: | --: |")
    for scenario in arguments.scenarios:
        for variant in ("stock", "lean"):
            print_step(arguments.tool, scenario, variant, arguments.by_kernel)
    if arguments.ptxas and not print_registers(
        arguments.tool, arguments.ptxas, arguments.scenarios
    ):
        sys.exit("a kernel spills registers")


if __name__ == "__main__":
    main()
