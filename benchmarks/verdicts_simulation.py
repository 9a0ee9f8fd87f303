"""How often a report's verdict names a winner, between runs and rules with a known truth.

    python -m benchmarks.verdicts_simulation [--runs 200]

Writes results/benchmarks/verdicts_simulation.json. Where the truth is a tie, every winner is a false alarm.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

from tests.analysis.synthetic import cell_rows, table
from thinklab.analysis.source import RunView
from thinklab.analysis.verdicts import between_rules, between_runs

RECORD = Path(__file__).parents[1] / "results" / "benchmarks" / "verdicts_simulation.json"
PROBLEMS = 200
BUDGETS, OTHER_BUDGETS = (64, 128, 256, 512, 1024, 2048), (90, 400, 1500)


def curve(random: np.random.Generator, rule: str, budgets: tuple[int, ...], gain: float = 0.0) -> pd.DataFrame:
    """Each doubling of the mean tokens is worth 10 points. Lengths are skewed, and no luck is shared between rules."""
    luck, lengths = random.random(PROBLEMS), random.lognormal(-0.32, 0.8, PROBLEMS)
    rights = [luck < 0.25 + gain + 0.1 * np.log2(budget / 64) for budget in budgets]
    return table(*(cell_rows(r, b, rule=rule, total_tokens=b * lengths) for r, b in zip(rights, budgets, strict=True)))


def names_a_winner(random: np.random.Generator, kind: str, gain: float) -> bool:
    first = curve(random, "operator", BUDGETS)
    if kind == "two runs":
        second = curve(random, "operator", BUDGETS, gain)
        return between_runs({"a": {"": RunView(first)}, "b": {"": RunView(second)}}).decided
    verdict = between_rules({"": RunView(table(first, curve(random, "vllm", OTHER_BUDGETS, gain)))})
    return bool(verdict and verdict.decided)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    runs, random = parser.parse_args().runs, np.random.default_rng(0)
    shares = {
        f"{kind}, {100 * gain:.0f} points apart": np.mean([names_a_winner(random, kind, gain) for _ in range(runs)])
        for kind in ("two runs", "two rules")
        for gain in (0.0, 0.15)
    }
    print(shares)
    RECORD.write_text(json.dumps({"runs": runs, "problems": PROBLEMS, "names_a_winner": shares}, indent=2) + "\n")


if __name__ == "__main__":
    main()
