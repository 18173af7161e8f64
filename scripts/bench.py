"""Times flex against PyTorch's faster build, and prints the tables of docs/performance.md.

PyTorch's speed depends on its BLAS, and no build is the faster for every net. So each build runs a
scenario briefly, and the faster one is then compared with flex within one invocation.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

THREADS = [
    "split-regressor",
    "giant-conv1d",
    "c3d-256",
    "c3d-512",
    "pixelcnn3d",
    "nas-15",
    "unet2d",
]
# Recurrent layers, where the time goes to the steps of the sequence and not to matmuls.
RECURRENT = ["runner/tests/nets/narrow-lstm.toml", "lstm-lm"]
ZOO = ["gpt2", "vit-b-16", "resnet50", "mobilenet-v2"]
# The steps of pixelcnn3d and the narrow LSTM take milliseconds, so two samples would be noise. The
# stock steps of the other two take up to a minute.
STEPS = {"pixelcnn3d": 30, "split-regressor": 2, "giant-conv1d": 2, RECURRENT[0]: 30}
DEFAULT_STEPS = 3
WITHOUT_RECOMPUTATION = ["--variant", "lean", "--set", "keep_percent=100"]

Row = dict[str, str]


@dataclass
class Comparison:
    """The rows of one invocation."""

    scenario: str
    rows: list[Row]

    def fastest(self, backend: str) -> Row:
        own = (row for row in self.rows if row["backend"] == backend)
        return min(own, key=step_ms)

    def line(self) -> str:
        lean = next(r for r in self.rows if (r["backend"], r["variant"]) == ("flex", "lean"))
        pytorch = self.fastest("pytorch")
        cells = [
            f"`{Path(self.scenario).stem}`",
            *(time_and_peak(row) for row in self.rows),
            pytorch["features"].removeprefix("blas="),
            f"**{step_ms(lean) / step_ms(pytorch):.2f}**",
        ]
        warnings = {row["warnings"] for row in self.rows if "busy" in row["warnings"]}
        return " ".join([f"| {' | '.join(cells)} |", *warnings])


def step_ms(row: Row) -> float:
    return float(row["step_ms"])


def time_and_peak(row: Row) -> str:
    ms, mib = step_ms(row), int(row["peak_bytes"]) / (1 << 20)
    time = f"{ms / 1000:.3g} s" if ms >= 1000 else f"{ms:.3g} ms"
    return f"{time}, {mib:,.{0 if mib >= 10 else 1}f} MiB"


def faster_build(args: argparse.Namespace, scenario: str) -> str:
    def trial_ms(python: str) -> float:
        command = [args.tool, "run", scenario, "--backend", "pytorch", "--variant", "lean"]
        command += ["--steps", str(STEPS.get(scenario, 2)), "--python", python, "--json"]
        with tempfile.TemporaryDirectory() as folder:
            printed = subprocess.check_output([*command, "--results", folder])
        return step_ms(json.loads(printed)[0])

    pythons: list[str] = args.pythons
    return min(pythons, key=trial_ms) if len(pythons) > 1 else pythons[0]


def compare(args: argparse.Namespace, scenario: str, python: str, flags: list[str]) -> Comparison:
    steps = str(args.steps or STEPS.get(scenario, DEFAULT_STEPS))
    command = [args.tool, "compare", scenario, *flags, *args.compare_flags]
    command += ["--backends", "flex,pytorch"]
    command += ["--relative-to", "pytorch", "--repeat", args.repeat, "--steps", steps]
    environment = os.environ | {"BURN_REPRO_PYTHON": python}
    subprocess.run(
        [*command, "--results", args.results], env=environment, stdout=sys.stderr, check=True
    )
    with (args.results / "runs.csv").open(newline="", encoding="utf-8") as file:
        stored = list(csv.DictReader(file))
    rows = [row for row in stored if row["invocation_id"] == stored[-1]["invocation_id"]]
    for row in rows:
        if row["status"] != "ok":
            sys.exit(f"{scenario} on {row['backend']}: {row['error']}")
    rows.sort(key=lambda row: (row["backend"], row["variant"] == "lean"))
    return Comparison(scenario, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", help="the burn-repro binary")
    python = os.environ.get("BURN_REPRO_PYTHON", "python3")
    parser.add_argument("--pythons", nargs="+", default=[python], help="one for each build")
    everything = THREADS + RECURRENT + ZOO
    parser.add_argument("--only", nargs="+", default=everything, help="names, threads or zoo")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--repeat", default="1")
    parser.add_argument("--results", type=Path, default=Path("results"))
    args, compare_flags = parser.parse_known_args()
    args.compare_flags = compare_flags

    groups = {"threads": THREADS, "zoo": ZOO}
    for scenario in (name for given in args.only for name in groups.get(given, [given])):
        python = faster_build(args, scenario)
        print(compare(args, scenario, python, []).line(), flush=True)
        if scenario in ZOO:
            line = compare(args, scenario, python, WITHOUT_RECOMPUTATION).line()
            print(line, "without recomputation", flush=True)


if __name__ == "__main__":
    main()
