"""Times flex against PyTorch's faster build, and prints the tables of docs/performance.md.

Each build gets a `compare` of its own, and a scenario's figures all come from the one in which
PyTorch was faster. So no ratio mixes two invocations, and a slow BLAS cannot flatter `lean`.
"""

import argparse
import csv
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

THREADS = ["split-regressor", "giant-conv1d", "c3d-512", "pixelcnn3d", "nas-15", "unet2d"]
ZOO = ["gpt2", "vit-b-16", "resnet50", "mobilenet-v2"]
# Its step takes milliseconds, so two samples would be noise.
STEPS = {"pixelcnn3d": 30}
WITHOUT_RECOMPUTATION = ["--variant", "lean", "--set", "keep_percent=100"]

Row = dict[str, str]


@dataclass
class Comparison:
    """The rows of one invocation."""

    scenario: str
    python: str
    rows: list[Row]

    def fastest(self, backend: str) -> Row:
        own = (row for row in self.rows if row["backend"] == backend)
        return min(own, key=step_ms)

    def line(self) -> str:
        lean = next(r for r in self.rows if (r["backend"], r["variant"]) == ("flex", "lean"))
        pytorch = self.fastest("pytorch")
        cells = [
            f"`{self.scenario}`",
            *(time_and_peak(row) for row in self.rows),
            pytorch["features"].removeprefix("blas="),
            f"**{step_ms(lean) / step_ms(pytorch):.2f}**",
        ]
        return f"| {' | '.join(cells)} |"


def step_ms(row: Row) -> float:
    return float(row["step_ms"])


def time_and_peak(row: Row) -> str:
    ms, mib = step_ms(row), int(row["peak_bytes"]) / (1 << 20)
    time = f"{ms / 1000:.3g} s" if ms >= 1000 else f"{ms:.3g} ms"
    return f"{time}, {mib:,.{0 if mib >= 10 else 1}f} MiB"


def compare(args: argparse.Namespace, scenario: str, python: str, flags: list[str]) -> Comparison:
    steps = str(STEPS.get(scenario, args.steps))
    command = [args.tool, "compare", scenario, *flags, "--backends", "flex,pytorch"]
    command += ["--relative-to", "pytorch", "--repeat", "1", "--steps", steps]
    environment = os.environ | {"BURN_REPRO_PYTHON": python}
    subprocess.run(
        [*command, "--results", args.results], env=environment, stdout=sys.stderr, check=True
    )
    with (args.results / "runs.csv").open(newline="", encoding="utf-8") as file:
        stored = list(csv.DictReader(file))
    rows = [row for row in stored if row["invocation_id"] == stored[-1]["invocation_id"]]
    for row in rows:
        if row["status"] != "ok" or "busy" in row["warnings"]:
            sys.exit(f"{scenario} on {row['backend']}: {row['error'] or row['warnings']}")
    rows.sort(key=lambda row: (row["backend"], row["variant"] == "lean"))
    return Comparison(scenario, python, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", help="the burn-repro binary")
    python = os.environ.get("BURN_REPRO_PYTHON", "python3")
    parser.add_argument("pythons", nargs="*", default=[python], help="one for each build")
    parser.add_argument("--only", nargs="+", default=THREADS + ZOO, help="names, threads or zoo")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("results"))
    args = parser.parse_args()

    chosen = []
    groups = {"threads": THREADS, "zoo": ZOO}
    for scenario in (name for given in args.only for name in groups.get(given, [given])):
        tried = [compare(args, scenario, python, []) for python in args.pythons]
        chosen.append(min(tried, key=lambda each: step_ms(each.fastest("pytorch"))))
        print(chosen[-1].line(), flush=True)
    print("\nWithout recomputation:\n")
    for each in chosen:
        if each.scenario in ZOO:
            print(compare(args, each.scenario, each.python, WITHOUT_RECOMPUTATION).line())


if __name__ == "__main__":
    main()
