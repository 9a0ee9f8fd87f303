"""How near a dry run comes to a sweep's tokens and time after a pilot of 30 problems, and what the live chart costs.

    THINKLAB_TEST_DATA=... python -m benchmarks.expected_cost

Writes results/benchmarks/expected_cost.json. Times are the processor's, so that other jobs on the machine do not count.
"""

import json
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import thinklab as tl
from tests.shared_data import shared
from tests.sweeps import simulated
from tests.sweeps.instant import instant, numbered
from thinklab.sweeps.progress import Expected, Forecast
from thinklab.views.live import LiveChart

RECORD = Path(__file__).parents[1] / "results" / "benchmarks" / "expected_cost.json"
PILOT, PROBLEMS = 30, 300
REAL = {"thinking": [0, 512, 2048, None], "progress": False}
DEMO = {"thinking": [0, 16, 32, 64, 128, None], "progress": False}


def judged(ratios: list[Any]) -> dict[str, float]:
    """From each pilot's low, likely and high figure, over the truth."""
    low, likely, high = np.transpose(ratios)
    figures = {
        "pilots": len(likely),
        "within_30_percent": np.mean(abs(likely - 1) <= 0.3),
        "median_error": np.median(abs(likely - 1)),
        "least": likely.min(),
        "most": likely.max(),
        "range_holds": np.mean((low <= 1) & (high >= 1)),
    }
    return {name: round(float(value), 2) for name, value in figures.items()}


def piloted(model: tl.Model, data: tl.Dataset, pilot: tl.Dataset, grid: dict[str, Any]) -> tuple[Any, int]:
    """The dry run for all of `data`, and the pilot's tokens."""
    with tempfile.TemporaryDirectory() as folder:
        tokens = tl.sweep(model, pilot, out=folder, **grid).cost.generated_tokens
        return tl.sweep(model, data, out=folder, dry_run=True, **grid), tokens


def triple(planned: Any, unit: str) -> np.ndarray:
    return np.insert(getattr(planned, f"expected_{unit}_range"), 1, getattr(planned, f"expected_{unit}"))


def real_tokens(lengths: np.ndarray) -> Iterator[np.ndarray]:
    rng, model, data = np.random.default_rng(0), instant(lambda problem: lengths[problem]), numbered(len(lengths))
    with tempfile.TemporaryDirectory() as folder:
        whole = tl.sweep(model, data, out=folder, **REAL).cost.generated_tokens
    for _ in range(100):
        pilot = data.with_problems(data[index] for index in rng.permutation(len(data))[:PILOT].tolist())
        planned, spent = piloted(model, data, pilot, REAL)
        yield triple(planned, "tokens") / (whole - spent)


def simulated_seconds(lengths: np.ndarray, machine: simulated.Machine) -> Iterator[np.ndarray]:
    """The pilot's pace, for the tokens that a sweep of 500 problems really takes."""

    def played(count: int) -> tuple[Any, float]:
        with mock.patch.object(Forecast, "begin", autospec=True, side_effect=Forecast.begin) as begin:
            _, seconds = simulated._sweep(rng.choice(lengths, count), machine, (0, 512, 2048), 16384, 0, None, [])
        return begin.call_args.args[0].pace("", machine.rows), seconds

    rng = np.random.default_rng(0)
    for _ in range(20):
        (pace, _), (whole, seconds) = played(PILOT), played(500)
        yield np.array(Expected(np.full(3, whole.tokens), PILOT, pace).time_left()) / seconds


def demo() -> dict[str, Any]:
    """The whole sweep is drawn as in a notebook, but for sending the HTML."""
    model, data, drawing = tl.load_model("demo"), tl.load_dataset("demo", limit=PROBLEMS), []

    def timed(method: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> None:
            start = time.thread_time()
            method(*arguments, **options)
            drawing.append(time.thread_time() - start)

        return call

    methods = {name: timed(getattr(LiveChart, name)) for name in ("__init__", "draw", "__exit__")}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("thinklab.api.in_notebook", return_value=True),
        mock.patch("thinklab.views.live._kernel_id", return_value="0"),
        mock.patch("IPython.display.display") as display,
        mock.patch.multiple(LiveChart, **methods),
    ):
        start = time.process_time()
        whole = tl.sweep(model, data, out=folder, **DEMO | {"progress": True}).cost.generated_tokens
        seconds = time.process_time() - start
    pilots = [piloted(model, data, data[first : first + PILOT], DEMO) for first in range(0, PROBLEMS, PILOT)]
    return {
        "demo, tokens": judged([triple(planned, "tokens") / (whole - spent) for planned, spent in pilots]),
        "demo, seconds": judged([triple(each, "seconds") / (seconds * (1 - spent / whole)) for each, spent in pilots]),
        "live chart": {
            "backend": model.backend,
            "sweep_seconds": round(seconds, 1),
            "drawings": display.call_count,
            "share": round(sum(drawing) / seconds, 4),
        },
    }


def main() -> None:
    warnings.simplefilter("ignore")
    lengths = np.array(json.loads(shared("math500_lengths.json").read_text()))
    figures = {"real lengths, tokens": judged(list(real_tokens(lengths)))}
    for name in ("CPU", "GPU", "SERVER"):
        ratios = list(simulated_seconds(lengths, getattr(simulated, name)))
        figures[f"real lengths, seconds on a simulated {name.replace('SERVER', 'server')}"] = judged(ratios)
    with mock.patch("thinklab.sweeps.progress.time", SimpleNamespace(monotonic=time.process_time)):
        figures |= demo()
    print(text := json.dumps(figures, indent=2))
    RECORD.write_text(text + "\n")


if __name__ == "__main__":
    main()
