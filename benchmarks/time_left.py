"""How well the progress bar foretells the time left, in simulated sweeps with the lengths of real traces.

    THINKLAB_TEST_DATA=... python -m benchmarks.time_left

Writes results/benchmarks/time_left.json. An error is the factor by which a forecast is too long or too short.
"""

import json
from pathlib import Path

from tests.sweeps.simulated import judged, scenarios

RECORD = Path(__file__).parents[1] / "results" / "benchmarks" / "time_left.json"
SEEDS = range(100, 120)


def main() -> None:
    figures = {}
    for name, scenario in scenarios().items():
        figures[name] = {key: round(float(value), 2) for key, value in judged(scenario, SEEDS).items()}
        print(name, figures[name], flush=True)
    RECORD.write_text(json.dumps({"sweeps_each": len(SEEDS), "scenarios": figures}, indent=2) + "\n")


if __name__ == "__main__":
    main()
