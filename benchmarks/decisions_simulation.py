"""The error rates of a mix, of `efficiency`, `best`, `check` and of the token intervals of `compare`.

    python -m benchmarks.decisions_simulation [--runs 200]

Writes results/benchmarks/decisions_simulation.json, and fails if any is wrong more often than chance allows.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import scipy

from tests.analysis.truths import checks, curves, mixes, token_differences, winners

RECORD = Path(__file__).parents[1] / "results" / "benchmarks" / "decisions_simulation.json"
SEED, BAD = 0, 0.0201
FREE, STEEP, MIDDLING = [0.0] * 4, [0.05, 0.1, 0.2, 0.3], [0.0, 0.0, 0.1, 0.2]

# Each scenario, with the rates that must not pass 5%. Of an interval's, it is the rest that must not.
SCENARIOS: dict[str, tuple[Any, list[str]]] = {
    "mix: 20 categories, every cut just too lossy": (partial(mixes, losses=[[BAD] * 4] * 20, problems=1000), ["wrong"]),
    "mix: either of 2 categories is just too lossy to cut": (
        partial(mixes, losses=[[2 * BAD] * 3] * 2, problems=1000, samples=1, churn=0),
        ["wrong"],
    ),
    "mix: 10 categories whose losses add up slowly": (
        partial(mixes, losses=[[0.02, 0.03, 0.04, 0.05]] * 10, problems=2000),
        ["wrong"],
    ),
    "mix: easy, middling and hard, 1,500 problems": (
        partial(mixes, losses=[FREE, MIDDLING, STEEP], problems=1500),
        ["wrong"],
    ),
    "mix: 3 categories alike, 1,500 problems": (partial(mixes, losses=[MIDDLING] * 3, problems=1500), ["wrong"]),
    "efficiency: 30 problems": (partial(curves, problems=30), ["area", "tokens_needed"]),
    "efficiency: 500 problems, 2 samples": (partial(curves, problems=500, samples=2), ["area", "tokens_needed"]),
    "tokens: 10 problems, half as long": (partial(token_differences, problems=10, factor=0.5), ["covered"]),
    "tokens: 30 problems, a long tail": (partial(token_differences, problems=30, factor=3, spread=1), ["covered"]),
    "tokens: 500 problems": (partial(token_differences, problems=500, factor=1.2), ["covered"]),
    "check: the loss is just beyond its limit": (partial(checks, problems=1000, loss=BAD, factor=0.8), ["pass"]),
    "check: the thinking is just beyond": (partial(checks, problems=500, loss=0, factor=1.101, churn=0), ["pass"]),
    "check: 4 cells, all at both limits": (
        partial(checks, problems=500, loss=0.02, factor=1.1, cells=4),
        ["regression"],
    ),
    "check: no change, 1,000 problems": (partial(checks, problems=1000, loss=0, factor=1), ["regression"]),
    "check: 8 points lost, 300 problems": (partial(checks, problems=300, loss=0.08, factor=1), ["pass"]),
    "best: 6 equal cells, just over the mean": (
        partial(winners, problems=100, mean_tokens=1099),
        ["covered", "said_to_hold"],
    ),
    "best: 6 equal cells, just over the percentile": (
        partial(winners, problems=500, p95_tokens=2940),
        ["covered", "said_to_hold"],
    ),
}
INTERVALS = ("area", "tokens_needed", "covered")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200, help="per scenario")
    parser.add_argument("--out", type=Path, default=RECORD)
    arguments = parser.parse_args()
    runs, found, errors = arguments.runs, {}, []
    for name, (simulate, bounded) in SCENARIOS.items():
        found[name] = rates = simulate(runs, SEED)
        errors += [1 - rates[each] if each in INTERVALS else rates[each] for each in bounded]
        print(name, rates, flush=True)
    most = int(scipy.stats.binom.ppf(0.99, runs, 0.05))
    met = round(max(errors) * runs) <= most
    record = {"seed": SEED, "runs": runs, "scenarios": found, "most_errors_by_chance": most, "met": met}
    arguments.out.write_text(json.dumps(record, indent=2) + "\n")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
