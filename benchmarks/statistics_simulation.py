"""Coverage of the intervals, and the error rate and power of the recommendation, on runs with a known truth.

    python -m benchmarks.statistics_simulation [--runs 1000]

Writes results/benchmarks/statistics_simulation.json, and fails if a target is missed.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from tests.analysis import stopped
from tests.analysis.simulation import Scenario, baseline_rows, chain, chances, changed
from thinklab.analysis import recommend
from thinklab.analysis.intervals import Moments

RECORD = Path(__file__).parents[1] / "results" / "benchmarks" / "statistics_simulation.json"
SEED = 0
BAD = 0.0201  # Just past the tolerance, where a test errs most often.
PLATEAU = [0, 0, 0, 0.05, 0.15, 0.3]
RULES = ("operator", "vllm", "sglang")


def surface(rows: dict[int | None, list[float]]) -> dict:
    """Chains at several response budgets. Each begins with its unlimited thinking budget, the baseline aside."""
    cells = {cell: loss for response, losses in rows.items() for cell, loss in chain(losses, response).items()}
    return cells | {("operator", None, response): losses[0] for response, losses in rows.items() if response}


def by_rule(losses: list[float]) -> dict:
    return {cell: loss for rule in RULES for cell, loss in chain(losses, rule=rule).items()}


ERRORS = {
    "30 budgets, all just too lossy": Scenario(chain([BAD] * 29)),
    "a plateau, then just too lossy": Scenario(chain([0, 0, 0, BAD, BAD, BAD])),
    "6 x 3 budgets, all just too lossy": Scenario(surface(dict.fromkeys((None, 64, 32), [BAD] * 5))),
    "3 rules, all just too lossy": Scenario(by_rule([BAD] * 5)),
    "rare losses, 170 problems, 1 sample": Scenario(chain([BAD] * 5), 170, 1, churn=0),
    "whole problems lost, 500 problems": Scenario(chain([BAD] * 5), churn=0, clustered=True),
    "30 problems": Scenario(chain([BAD] * 5), 30),
    "a dip, then 28 budgets just too lossy": Scenario(chain([0.3, *[BAD] * 28])),
    "dips between cells just too lossy": Scenario(chain([BAD, 0.3] * 3 + [BAD])),
}
POWER = {
    "a plateau, 1% of samples change": Scenario(chain(PLATEAU), churn=0.01),
    "a plateau, 4% of samples change": Scenario(chain(PLATEAU)),
    "a plateau, 8% of samples change": Scenario(chain(PLATEAU), churn=0.08),
    "30 budgets, 4% change": Scenario(chain([0] * 15 + list(np.linspace(0.03, 0.4, 14)))),
    "7 x 3 budgets, 4% change": Scenario(surface({None: PLATEAU, 64: [0.05] * 6, 32: [0.3] * 6})),
    "3 rules, 4% change": Scenario(by_rule(PLATEAU)),
    "a dip, then a cell 10 points better": Scenario(chain([0.15, 0.3, -0.1, 0.3, 0.3, 0.3])),
    "the same on 250 problems, 1 sample": Scenario(chain([0.15, 0.3, -0.1, 0.3, 0.3, 0.3]), 250, 1),
    "only the smallest budget loses nothing": Scenario(chain([0.05, 0.15, 0.3, 0.5, 0.5, 0])),
}
NOISY = {
    "a plateau, 16% of samples change": Scenario(chain(PLATEAU), churn=0.16),
    "a plateau, 4% change, by whole problems": Scenario(chain(PLATEAU), clustered=True),
}
STOPPED = {  # problems, requests at a time, and the share of the problems that has finished
    "250 problems at once, 23% finished": (250, 256, 0.23),
    "250 problems at once, 90% finished": (250, 256, 0.9),
    "1,000 problems, 256 at a time, 50% finished": (1000, 256, 0.5),
    "500 problems, 32 at a time, 20% finished": (500, 32, 0.2),
}


def covered(scores: np.ndarray, truth: float, worst: float) -> dict[str, float]:
    """For scores shaped [run, problem]: how often the interval holds the truth, and its width against a t interval."""
    runs, problems = scores.shape
    low, high = Moments.of(scores.ravel(), np.repeat(np.arange(runs), problems), runs).interval(worst, 1)
    half = scipy.stats.t.ppf(0.975, problems - 1) * scores.std(axis=1, ddof=1) / np.sqrt(problems)
    return {
        "coverage": float(np.mean((low <= truth) & (truth <= high))),
        "t_coverage": float(np.mean(np.abs(scores.mean(axis=1) - truth) <= half)),
        "width_to_t": float(np.mean(high - low) / np.mean(2 * half)),
    }


def coverage(problems: int, runs: int, rng: np.random.Generator) -> dict[str, Any]:
    accuracy, difference = [], []
    for mean, correlation, samples in itertools.product((0.02, 0.1, 0.3, 0.5, 0.9, 0.99), (0.1, 0.5, 1), (1, 4, 16)):
        scores = rng.binomial(samples, chances(rng, (runs, problems), mean, correlation)) / samples
        accuracy.append(covered(scores, mean, 0))
    for loss, churn, clustered, samples in itertools.product((0, 0.02, 0.3), (0.01, 0.2), (False, True), (1, 4)):
        baseline = baseline_rows(rng, (runs, problems, samples))
        scores = changed(rng, baseline, loss, churn, clustered).mean(axis=2) - baseline.mean(axis=2)
        difference.append(covered(scores, -loss, -1))
    return {
        name: {
            "scenarios": len(cases),
            "lowest": min(case["coverage"] for case in cases),
            "median": round(float(np.median([case["coverage"] for case in cases])), 4),
            "lowest_of_t_interval": min(case["t_coverage"] for case in cases),
            "median_width_to_t_interval": round(float(np.median([case["width_to_t"] for case in cases])), 3),
        }
        for name, cases in (("accuracy", accuracy), ("difference", difference))
    }


def advice(runs: int, rng: np.random.Generator) -> dict[str, float]:
    """Take the advice of a 30-problem run on a plateau: how often does a run of the size that it names certify?"""
    losses = chain([0, 0.3])
    pilot = Scenario(losses, 30)
    sizes = [size for _ in range(runs) if (size := recommend(pilot.draw(rng)).problems_needed)]
    certified = [recommend(Scenario(losses, size).draw(rng)).certified for size in sizes]
    return {"pilots": len(sizes), "median_problems": float(np.median(sizes)), "certified": float(np.mean(certified))}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000, help="per scenario; the intervals get four times as many")
    parser.add_argument("--out", type=Path, default=RECORD)
    arguments = parser.parse_args()
    runs, rng = arguments.runs, np.random.default_rng(SEED)
    record: dict[str, Any] = {"seed": SEED, "runs": runs, "interval_runs": 4 * runs}
    record["versions"] = {"numpy": np.__version__, "scipy": scipy.__version__}
    record["coverage"] = {f"{problems} problems": coverage(problems, 4 * runs, rng) for problems in (30, 500)}
    for part, scenarios in (("errors", ERRORS), ("power", POWER), ("noisy", NOISY)):
        record[part] = {name: scenario.outcomes(runs, SEED) for name, scenario in scenarios.items()}
    record["problems_needed"] = advice(runs // 4, np.random.default_rng(SEED))
    record["stopped"] = {name: stopped.outcomes(runs, *sweep, SEED) for name, sweep in STOPPED.items()}
    every = [*record["errors"].values(), *record["power"].values(), *record["noisy"].values()]
    # A true rate of 4.9% would measure above 5% in nearly half of all seeds, so the check allows for chance.
    record["most_errors_by_chance"] = most_errors = int(scipy.stats.binom.ppf(0.99, runs, 0.05))
    record["met"] = {
        "coverage of 93%": all(
            part["lowest"] >= 0.93 for size in record["coverage"].values() for part in size.values()
        ),
        "wrong in at most 5%": all(outcome["wrong"] * runs <= most_errors for outcome in every),
        "stopped runs miss in at most 5%": all(
            max(each["accuracy_missed"], each["difference_missed"]) * runs <= most_errors and not each["certified"]
            for each in record["stopped"].values()
        ),
        "a saving in 80%": all(outcome["saving"] >= 0.8 for outcome in record["power"].values()),
    }
    text = json.dumps(record, indent=2)
    arguments.out.write_text(text + "\n")
    print(text)
    return 0 if all(record["met"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
