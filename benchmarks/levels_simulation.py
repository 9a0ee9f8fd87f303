"""The error rate and power of the recommendation where levels or early exits are among the cells.

    python -m benchmarks.levels_simulation [--runs 1000]

Writes results/benchmarks/levels_simulation.json, and fails if too many recommendations are wrong.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import scipy

from benchmarks.statistics_simulation import BAD, PLATEAU, SEED
from tests.analysis.simulation import Scenario, chain, exits, levels

RECORD = Path(__file__).parents[1] / "results" / "benchmarks" / "levels_simulation.json"
HIGHEST = ("effort", None, None, "99")
APART = 0.16  # the share of samples that change, where a cell has a trunk of its own

ERRORS = {
    "the highest level, and 1 just too lossy": Scenario(levels([BAD]), churn=APART, baseline=HIGHEST),
    "the highest level, and 6 just too lossy": Scenario(levels([BAD] * 6), churn=APART, baseline=HIGHEST),
    "levels that lose nothing between lossy ones": Scenario(levels([BAD, 0, BAD, 0, BAD]), 2000, 2, APART),
    "3 levels x 2 response budgets, all just too lossy": Scenario(levels([BAD] * 3) | levels([BAD] * 3, 64)),
    "levels, stated budgets and cuts, all just too lossy": Scenario(
        levels([BAD] * 3) | chain([BAD] * 5, rule="prompted") | chain([BAD] * 5)
    ),
    "two exits and cuts, all just too lossy": Scenario(
        exits([BAD] * 5) | exits([BAD] * 5, "confidence") | chain([BAD] * 6)
    ),
    "an exit at 3 thinking budgets, all just too lossy": Scenario(
        exits([BAD] * 4) | exits([BAD] * 4, thinking=800) | exits([BAD] * 4, thinking=400)
    ),
    "exits that lose nothing between lossy ones, no noise": Scenario(
        exits([0, BAD, 0, BAD, BAD]) | chain([0, BAD]), 1000, 1, 0
    ),
}
POWER = {
    "medium loses nothing, 500 problems": Scenario(levels([0, 0.1]), churn=APART, baseline=HIGHEST),
    "medium loses nothing, 1,500 problems": Scenario(levels([0, 0.1]), 1500, churn=APART, baseline=HIGHEST),
    "only low loses nothing, 1,500 problems": Scenario(levels([0.1, 0]), 1500, churn=APART, baseline=HIGHEST),
    "a plateau of cuts alone": Scenario(chain(PLATEAU)),
    "the same beside 3 lossy levels": Scenario(chain(PLATEAU) | levels([0.1] * 3)),
    "a plateau of exits beside lossy cuts": Scenario(exits(PLATEAU) | chain([0.1] * 6)),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000, help="per scenario")
    parser.add_argument("--out", type=Path, default=RECORD)
    arguments = parser.parse_args()
    runs = arguments.runs
    record: dict[str, Any] = {"seed": SEED, "runs": runs}
    for part, scenarios in (("errors", ERRORS), ("power", POWER)):
        record[part] = {name: scenario.outcomes(runs, SEED) for name, scenario in scenarios.items()}
    record["most_errors_by_chance"] = most = int(scipy.stats.binom.ppf(0.99, runs, 0.05))
    record["met"] = all(each["wrong"] * runs <= most for part in ("errors", "power") for each in record[part].values())
    arguments.out.write_text(text := json.dumps(record, indent=2) + "\n")
    print(text)
    return 0 if record["met"] else 1


if __name__ == "__main__":
    sys.exit(main())
