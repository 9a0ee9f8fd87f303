"""Time and peak memory of a demo sweep at 100 and at 1,000 problems, each in a process of its own.

python -m benchmarks.growth
"""

import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import thinklab as tl

RESULT = Path(__file__).parents[1] / "results" / "benchmarks" / "growth.json"


def measure(problems: int) -> dict[str, float]:
    # Both sizes must be able to fill the batch, or the small one would be slower per problem.
    model = tl.load_model("demo", backend="paddle", device="cpu", max_num_seqs=32, kv_cache_tokens=16_384)
    data, sweep = tl.load_dataset("demo", limit=problems), tl.sweep
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        run = sweep(model, data, thinking=[0, 32, 64, 128, None], response=[16, None], out=folder, progress=False)
        seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "problems": problems,
        "rows": len(run.samples),
        "seconds": round(seconds, 1),
        "peak_megabytes": round(peak / 1e6),
    }


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = pool.map(measure, [100, 1000], chunksize=1)
    ratios = {f"{name}_ratio": round(large[name] / small[name], 2) for name in ("seconds", "peak_megabytes")}
    text = json.dumps({"note": "Demo model on synthetic problems", "runs": [small, large], **ratios}, indent=2)
    print(text)
    RESULT.write_text(text + "\n")


if __name__ == "__main__":
    main()
