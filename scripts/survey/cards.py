"""Runs what `plan --budget` says fits a card, on a stand-in card of that size.

Start it as `just survey-cards`.
"""

import math
import re
from typing import Any

from trial import Results, Trial

RUNS = "the largest batch runs"
COMMAND_RUNS = "the printed command runs"
IS_TIGHT = "a batch a quarter larger does not run"
# How often each claim must hold.
SHARES = {RUNS: 1.0, COMMAND_RUNS: 1.0, IS_TIGHT: 0.9}


def cards(trial: Trial) -> Results:
    trial.write_large()
    # Fusing a recurrent layer's thousands of ops takes the stand-in minutes. The zoo has one.
    if trial.scenario == "net.toml" and re.search('"lstm"|"gru"', trial.text()):
        return
    for gib in trial.cards_gib:
        trial.environment = {"STAND_IN_MIB": str(gib << 10)}
        planned = trial.ask("plan", f"--budget {gib}GiB")
        if planned and not any("will crash" in text for text in planned["warnings"]):
            yield from _on_card(trial, planned["budget"], f"{gib} GiB")


def _on_card(trial: Trial, budget: Any, card: str) -> Results:
    def error(flags: str) -> str:
        row = trial.ask("run", flags)[-1]
        return row["error"] and f"on {card}, {flags}: {row['error'][:200]}"

    by_default = budget["largest_batch"]
    for variant, batch in by_default.items():
        if batch:
            yield RUNS, error(f"--variant {variant} --set batch={batch}")
            larger = f"--variant {variant} --set batch={math.ceil(1.25 * batch)}"
            yield IS_TIGHT, "" if error(larger) else f"on {card}, {larger} runs"
    if budget["largest"]["lean"] != by_default["lean"]:
        yield RUNS, error(budget["largest_flags"]["lean"])
    if budget["fits"]:
        yield COMMAND_RUNS, error(budget["flags"])
