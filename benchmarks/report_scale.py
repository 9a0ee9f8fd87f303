"""Time, memory and report size for a stored run of one million rows.

    python -m benchmarks.report_scale

Each job runs in a fresh process that first opens the run, so its time and peak memory include the imports and
`load_run`. Writes results/benchmarks/report_scale.json, and fails if the summary takes 10 s, any job 2 GB, or a
report 10 MB.
"""

import json
import multiprocessing
import os
import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import thinklab as tl

RECORD = Path(__file__).parents[1] / "results" / "benchmarks" / "report_scale.json"
SHAPE = {
    "problems": 6250,
    "samples": 4,
    "rules": ["operator"],
    "thinking": (0, 32, 64, 128, 256, 512, 768, None),
    "response": (16, 32, 64, 128, None),
    "length": 500,  # A trunk has 500 to 1,000 tokens.
    "reply_words": 56,  # About 400 characters.
}
JOBS: dict[str, Callable[[Any, Path], Any]] = {
    "summary": lambda run, folder: run.summary(),
    "explorer": lambda run, folder: run.explore(),
    "HTML report": lambda run, folder: run.report(folder / "report.html"),
    "PDF report": lambda run, folder: run.report(folder / "report.pdf"),
    "samples as Parquet": lambda run, folder: run.report(folder / "samples.parquet", table="samples"),
}


def write(folder: Path) -> None:
    from tests.views.stored import store

    store(folder / "run", **SHAPE)


def measure(folder: Path, job: str) -> dict[str, float]:
    start = time.perf_counter()
    run = tl.load_run(folder / "run")
    opened = time.perf_counter()
    made = JOBS[job](run, folder)
    end = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures = {"rows": len(run.samples), "open_s": opened - start, "total_s": end - start, "peak_gb": peak / 1e9}
    if isinstance(made, Path):
        figures["file_mb"] = made.stat().st_size / 1e6
    return {name: round(value, 2) for name, value in figures.items()}


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write, Path(folder))
        results = {job: in_fresh_process(measure, Path(folder), job) for job in JOBS}
    met = (
        results["summary"]["total_s"] < 10
        and all(figures["peak_gb"] < 2 for figures in results.values())
        and all(results[job]["file_mb"] < 10 for job in ("HTML report", "PDF report"))
    )
    machine = {"processor": platform.machine(), "cores": os.cpu_count(), "load": round(os.getloadavg()[0], 1)}
    text = json.dumps({"machine": machine, "run": SHAPE, "results": results, "met": met}, indent=2)
    RECORD.write_text(text + "\n")
    print(text)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
