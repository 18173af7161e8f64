"""`lean` beside `stock` on a GPU backend, and beside itself on the CPU."""

import csv
from dataclasses import replace

from trial import MIB, Results, Trial

STEPS = 3


def last_steps_launches(trial: Trial, run_id: str) -> int:
    with (trial.folder / "results" / "phases.csv").open(encoding="utf-8") as table:
        own = [row for row in csv.DictReader(table) if row["run_id"] == run_id]
    return sum(int(row["launches"] or 0) for row in own if row["step"] == str(STEPS))


def gpu_costs(trial: Trial) -> Results:
    trial.write_large()
    if not trial.may_be_in_range():
        return
    stock, lean = trial.ask("run", f"--steps {STEPS} --results results")
    if stock["status"] != "ok":
        return
    yield "lean runs", lean["error"]
    if lean["status"] != "ok":
        return
    peak = lean["peak_bytes"]

    def above(limit: float) -> str:
        return f"{peak / MIB:.1f} MiB against {limit / MIB:.1f}" if peak > limit else ""

    yield "lean's peak is not above stock's", above(stock["peak_bytes"])
    on_flex = replace(trial, backend="flex").ask("plan", "--variant lean")["peak_bytes"]
    yield "it is at most 1.2 times flex's plus 8 MiB", above(1.2 * on_flex + 8 * MIB)
    said = lean["predicted_bytes"] or 0
    is_near = abs(peak - said) <= max(MIB, 0.05 * peak)
    miss = f"measured {peak / MIB:.1f} MiB, said {said / MIB:.1f}"
    yield "it is predicted within 5% or 1 MiB", "" if is_near else miss
    many, few = (last_steps_launches(trial, row["run_id"]) for row in (stock, lean))
    yield "lean launches no more than stock", f"{few} against {many}" if few > many else ""
