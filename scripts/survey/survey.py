"""Holds the tool's claims against measurements, on seeded random nets. It prints every miss."""

import argparse
import contextlib
import itertools
import json
import math
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path
from random import Random
from typing import Any

from cards import SHARES, cards
from gpu_costs import gpu_costs
from trial import MIB, Results, Trial


def is_in_range(row: Any) -> bool:
    return bool(row["status"] == "ok" and 10 * MIB <= row["peak_bytes"] <= 200 * MIB)


def apart(measured: int, said: int | None, share: float, least: int = 0) -> str:
    if said is not None and abs(measured - said) <= max(least, share * measured):
        return ""
    return f"measured {measured / MIB:.1f} MiB, said {(said or 0) / MIB:.1f}"


def predictions(trial: Trial) -> Results:
    trial.write_large()
    has_dropout = "dropout" in trial.text()
    flags = "" if has_dropout or trial.backend != "flex" else "--steps 6"
    if not trial.may_be_in_range(flags) or not is_in_range((rows := trial.ask("run", flags))[0]):
        return
    if flags and all(row["loss"] is not None for row in rows):
        stock, lean = (float(row["loss"]) for row in rows)
        tolerance = 1e-3 if rows[0]["dtype"] == "f32" else 3e-2
        agree = math.isclose(stock, lean, rel_tol=tolerance, abs_tol=tolerance)
        yield "the losses agree after six steps", "" if agree else f"{stock} and {lean}"
    share = 0.03 if trial.backend == "flex" else 0.05
    for row in rows:
        claim = f"{row['variant']} within {share:.0%} or 1 MiB"
        yield claim, row["error"] or apart(row["peak_bytes"], row["predicted_bytes"], share, MIB)
        if trial.backend != "flex":
            said = trial.ask("plan", f"--variant {row['variant']}")["peak_bytes"]
            yield f"{claim}, asking the backend", apart(row["peak_bytes"], said, share, MIB)
    excess = rows[1]["peak_bytes"] - rows[0]["peak_bytes"]
    yield "lean at most 1 MiB above stock", f"by {excess / MIB:.1f} MiB" if excess > MIB else ""


def budgets(trial: Trial) -> Results:
    """The tightest budget that each proposal is made for."""
    trial.write_large()
    planned = trial.ask("plan")
    if not planned or not is_in_range(planned | {"status": "ok"}):
        return
    loose = int(planned["peak_bytes"] * Random(trial.seed).uniform(0.5, 1.2))
    limit = trial.ask("plan", f"--budget {loose}")["budget"]["needs_bytes"]
    budget = trial.ask("plan", f"--budget {limit}")["budget"]
    proposals = [("the command", budget["flags"])] + [
        (f"{variant}'s largest batch", f"--variant {variant} --set batch={batch}")
        for variant, batch in budget["largest_batch"].items()
        if batch
    ]
    for what, flags in proposals:
        row = trial.ask("run", f"{flags} --memory-limit {limit}")[0]
        yield f"{what} runs under the limit", row["error"] and f"{flags}: {row['error']}"


def cures(trial: Trial) -> Results:
    trial.write_large()
    if not trial.may_be_in_range() or not is_in_range(found := trial.ask("explain")):
        return
    for cure in found["cures"]:
        saved = found["peak_bytes"] - trial.ask("run", cure["flags"])[0]["peak_bytes"]
        yield "a cure saves what it says within 5%", apart(saved, cure["saving_bytes"], 0.05)


def verifications(trial: Trial) -> Results:
    trial.write(int(10 ** Random(trial.seed).uniform(2.5, 4)))
    done = trial.call(["verify", "net.toml", "--json", "--backends", trial.backend])
    # Exit 2 is a net that the generator got wrong.
    if done.returncode != 2:
        failed = [check for check in json.loads(done.stdout or "[]") if not check["passed"]]
        yield "verify passes", f"{done.stderr.strip()} {failed}" if done.returncode else ""


def against_stock(trial: Trial, least_ms: float) -> Generator[tuple[str, str], None, float]:
    """Gives `lean`'s time, or 0 if `stock` is too quick to tell. Each is its least step's."""
    if not trial.may_be_in_range():
        return 0
    stock, lean = (row["step_ms_min"] for row in trial.ask("run", "--steps 3"))
    if not stock or not lean or stock < least_ms:
        return 0
    trial.ratios.setdefault("stock", []).append(lean / stock)
    miss = "" if lean <= 1.1 * stock else f"{lean:.0f} ms against {stock:.0f}"
    yield "lean at most 10% slower than stock", miss
    return float(lean)


def speeds(trial: Trial) -> Results:
    trial.write(int(10 ** Random(trial.seed).uniform(6, 6.7)))
    if not (lean := (yield from against_stock(trial, least_ms=50))):
        return
    words = ["run", "net.toml", "--backend", "pytorch", "--json", "--steps", "3"]
    references = json.loads(trial.call([*words, "--timeout", "1m"]).stdout or "[]")
    if times := [row["step_ms_min"] for row in references if row["step_ms_min"]]:
        other = "PyTorch's faster variant"
        kind = f"{other} in {'f32' if references[0]['dtype'] == 'f32' else 'half precision'}"
        for name in (other, kind):
            trial.ratios.setdefault(name, []).append(lean / min(times))
        print(f"seed {trial.seed}: {lean / min(times):.2f} of {kind}", flush=True)


def convolutions(trial: Trial) -> Results:
    elements = int(10 ** Random(trial.seed).uniform(5, 6.3))
    trial.write(elements, "--convolution")
    yield from against_stock(trial, least_ms=2)


SURVEYS: dict[str, Callable[[Trial], Results]] = {
    "plan": predictions,
    "budget": budgets,
    "cards": cards,
    "cures": cures,
    "gpu": gpu_costs,
    "verify": verifications,
    "speed": speeds,
    "convs": convolutions,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", type=Path, help="the burn-repro binary")
    parser.add_argument("survey", choices=SURVEYS)
    parser.add_argument("--nets", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--backend", default="flex")
    parser.add_argument("--keep", type=Path, help="a folder for the nets that miss")
    parser.add_argument("--scenarios", nargs="+", default=[], help="for `cards`: in place of nets")
    parser.add_argument("--cards", nargs="+", type=int, default=[4, 12, 24], help="sizes in GiB")
    args = parser.parse_args()

    held, tried, nets = Counter[str](), Counter[str](), 0
    ratios: dict[str, list[float]] = {}
    # Ctrl-C ends it early, with the counts so far.
    with contextlib.suppress(KeyboardInterrupt):
        for seed in itertools.count(args.first_seed):
            with tempfile.TemporaryDirectory() as folder:
                trial = Trial(str(args.tool.resolve()), args.backend, Path(folder), seed, ratios)
                trial.cards_gib = args.cards
                if args.scenarios:
                    trial.scenario = args.scenarios[seed - args.first_seed]
                results = list(SURVEYS[args.survey](trial))
                for claim, miss in results:
                    tried[claim] += 1
                    held[claim] += not miss
                    if miss:
                        name = trial.scenario if args.scenarios else f"seed {seed}"
                        print(f"{name} misses `{claim}`: {miss}", flush=True)
                    if miss and args.keep and not args.scenarios:
                        args.keep.mkdir(parents=True, exist_ok=True)
                        (args.keep / f"{seed}.toml").write_text(trial.text())
            nets += bool(results)
            if nets >= args.nets or seed + 1 - args.first_seed == len(args.scenarios):
                break
    print(f"{nets} nets from seeds {args.first_seed} to {seed}")
    for claim, count in tried.items():
        print(f"{held[claim]} of {count}: {claim}")
    for other, found in ratios.items():
        mean, most = statistics.geometric_mean(found), max(found)
        print(f"lean takes {mean:.2f} of {other} over {len(found)} nets, and at most {most:.2f}")
    return int(any(held[claim] < SHARES.get(claim, 0.99) * count for claim, count in tried.items()))


if __name__ == "__main__":
    sys.exit(main())
