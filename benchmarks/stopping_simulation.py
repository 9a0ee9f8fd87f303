"""How often a sweep with `until=0.02` certifies a cell that loses too much, and the tokens that it takes.

    python -m benchmarks.stopping_simulation [--runs 200]

Writes results/benchmarks/stopping_simulation.json. It fails if any scenario has false certificates in over 5% of its
runs, or if a clear answer takes over a third of the full sweep's tokens.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from tests.analysis.rounds import outcomes
from tests.analysis.simulation import Scenario, chain

RECORD = Path(__file__).parents[1] / "results" / "benchmarks" / "stopping_simulation.json"
SEED, BAD = 0, 0.0201
KNEE = [0, 0, 0, 0.1, 0.2, 0.4]


def budgets(losses: list[float], problems: int = 5000, samples: int = 1, **options: Any) -> Scenario:
    """With these true losses, from the largest budget down. By default 4% of a cell's verdicts change by chance."""
    return Scenario(chain(losses), problems, samples, **options)


SCENARIOS = {
    "clear: a plateau": budgets([0] * 6),
    "clear: a plateau, then a cliff": budgets(KNEE),
    "clear: the same, with no chance changes": budgets(KNEE, churn=0),
    "clear: a dip, then a plateau": budgets([0, 0.08, 0, 0, 0.2, 0.3]),
    "clear: every cut loses 6 points or more": budgets([0.06, 0.1, 0.15, 0.2, 0.3, 0.4]),
    "a plateau, then a cliff, with 10% of chance changes": budgets(KNEE, churn=0.1),
    "a plateau that is just too lossy": budgets([BAD] * 6),
    "the same, with no chance changes": budgets([BAD] * 6, churn=0),
    "one budget that is just too lossy": budgets([BAD], churn=0),
    "a slope through the tolerance": budgets([0, 0.005, 0.01, 0.015, BAD, 0.025]),
    "a plateau, then a step just past the tolerance": budgets([0, 0, 0, BAD, BAD, BAD]),
    "dips that are just too lossy": budgets([0, BAD, 0, BAD, 0.1, BAD]),
    "a plateau that loses 1.5 points": budgets([0.015] * 6),
    "a plateau, then a cliff, on 1,000 problems": budgets(KNEE, 1000),
    "500 problems and up to 16 samples, noise between samples": budgets(KNEE, 500, 16, churn=0.1),
    "the same, noise between problems": budgets(KNEE, 500, 16, churn=0.1, clustered=True),
    "the same, noise between samples, just too lossy": budgets([BAD] * 3, 500, 16),
    "just too lossy, repeated with 300, 600, 1,200 and 2,400 problems": budgets([BAD], 2400, churn=0),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200, help="per scenario")
    parser.add_argument("--out", type=Path, default=RECORD)
    arguments, found = parser.parse_args(), {}
    for name, scenario in SCENARIOS.items():
        limits = (300, 600, 1200, 2400) if "repeated" in name else (None,)
        runs = arguments.runs * (5 if len(scenario.losses) == 1 else 1)  # the cheapest, and the nearest to 5%
        found[name] = {"runs": runs} | outcomes(scenario, runs, SEED, limits=limits)
        print(name, found[name], flush=True)
    met = all(
        each["wrong"] <= 0.05 and (each["tokens"] <= 1 / 3 or "clear" not in name) for name, each in found.items()
    )
    record = {"seed": SEED, "scenarios": found, "met": met}
    arguments.out.write_text(json.dumps(record, indent=2) + "\n")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
