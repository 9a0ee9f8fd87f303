"""Time grading against plain math-verify, and score both on the real test data where it is present.

Run from the repository root: python benchmarks/grading.py. It exits with an error if a target is missed.
"""

import gzip
import json
import os
import platform
import random
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import math_verify

from thinklab.datasets.loading import load_dataset
from thinklab.datasets.problems import Problem
from thinklab.grading.base import Response
from thinklab.grading.kinds import grade
from thinklab.grading.pool import GradingPool

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("THINKLAB_TEST_DATA", ROOT.parent / "shared" / "data"))
REPLIES, BASELINE_REPLIES, TARGET_SECONDS = 10_000, 1_000, 10
ENDINGS = (r"So the total is $\boxed{{{}}}$.", "The final answer is {}.", "#### {}", "She keeps **${}** after 3 days.")


def numeric_replies(start: int, count: int) -> list[tuple[str, str, bool]]:
    """Return distinct replies with some working, each with a gold and the right verdict. Half are wrong."""
    rng = random.Random(start)
    cases = []
    for total in range(start, start + count):
        steps = [rng.randrange(1000) for _ in range(6)]
        working = "".join(f"She adds {a} and {b}, which makes {a + b}.\n" for a, b in pairwise(steps))
        written = rng.choice([f"{total}", f"{total:,}", f"{total}.00"])
        right = rng.random() < 0.5
        cases.append((working + rng.choice(ENDINGS).format(written), str(total + (not right)), right))
    return cases


def plain(reply: str, gold: str) -> bool:
    return math_verify.verify(math_verify.parse(f"${gold}$"), math_verify.parse(reply))


def ours(reply: str, gold: str) -> bool:
    return grade(reply, gold).correct


def timed(grader: Callable[[str, str], bool], cases: list[tuple[str, str, bool]]) -> dict[str, float]:
    start = time.perf_counter()
    mistakes = sum(grader(reply, gold) != right for reply, gold, right in cases)
    return {"replies": len(cases), "seconds": round(time.perf_counter() - start, 3), "mistakes": mistakes}


def speed() -> dict[str, Any]:
    cases = numeric_replies(1_000, REPLIES)
    plain("1", "1")  # its start is not charged to it
    direct, baseline = timed(ours, cases), timed(plain, cases[:BASELINE_REPLIES])
    cases = numeric_replies(100_000, REPLIES)
    start = time.perf_counter()
    with GradingPool() as pool:
        futures = [pool.submit(Problem("p", "?", gold), Response(reply, False)) for reply, gold, _ in cases]
        submitted = time.perf_counter()
    pooled = {
        "replies": REPLIES,
        "seconds": round(time.perf_counter() - start, 3),
        "seconds_submitting": round(submitted - start, 3),
        "mistakes": sum(future.result().correct != case[2] for future, case in zip(futures, cases, strict=True)),
    }
    ratio = baseline["seconds"] / BASELINE_REPLIES / (direct["seconds"] / REPLIES)
    return {"grade": direct, "pool": pooled, "math_verify": baseline, "times_faster": round(ratio, 1)}


def rows(path: Path) -> list[dict[str, Any]]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in data.splitlines()]


def agreement() -> dict[str, Any]:
    problems = [load_dataset(path) for path in sorted((DATA / "benchmarks").iterdir())]
    pairs = [(one, other) for data in problems for one, other in pairwise(data) if one.answer != other.answer]
    traces = [row for path in sorted((DATA / "traces").iterdir()) for row in rows(path)]
    labelled = [row for row in traces if row["published_correct"] is not None]
    cases = rows(DATA / "grading.jsonl")
    further = rows(DATA / "grading_more.jsonl")
    maths, further_maths = ([case for case in each if case["kind"] == "math"] for each in (cases, further))

    def agrees(grader: Callable[[str, str], bool], row: dict[str, Any]) -> bool:
        _, closed, reply = row["output"].rpartition("</think>")
        return (bool(closed) and grader(reply, row["gold"])) == row["published_correct"]

    def passes(case: dict[str, Any]) -> bool:
        return grade(case["reply"], case["answer"], case["kind"], case["truncated"]).correct == case["correct"]

    verdicts = {
        "golds_matching_themselves": [
            grade(rf"\boxed{{{each.answer}}}", each.answer, each.kind).correct for data in problems for each in data
        ],
        "golds_matching_the_next": [grade(rf"\boxed{{{b.answer}}}", a.answer, a.kind).correct for a, b in pairs],
        "published_labels": [agrees(ours, row) for row in labelled],
        "published_labels_math_verify": [agrees(plain, row) for row in labelled],
        "known_mistakes": [passes(case) for case in cases],
        "known_maths_mistakes": [passes(case) for case in maths],
        "known_maths_mistakes_math_verify": [plain(c["reply"], c["answer"]) == c["correct"] for c in maths],
        "further_mistakes": [passes(case) for case in further],
        "further_wrong_answers_refused": [passes(case) for case in further if not case["correct"]],
        "further_maths_mistakes": [passes(case) for case in further_maths],
        "further_maths_mistakes_math_verify": [plain(c["reply"], c["answer"]) == c["correct"] for c in further_maths],
    }
    return {name: {"count": sum(each), "of": len(each)} for name, each in verdicts.items()}


def main() -> None:
    machine = {"cores": os.cpu_count(), "processor": platform.machine(), "python": platform.python_version()}
    timings = speed()
    result = {"machine": machine, "math_verify": version("math-verify"), "speed": timings}
    if DATA.is_dir():
        result["agreement"] = agreement()
    text = json.dumps(result, indent=2) + "\n"
    out = ROOT / "results" / "benchmarks" / "grading.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    print(text)
    if any(timings[way]["seconds"] >= TARGET_SECONDS or timings[way]["mistakes"] for way in ("grade", "pool")):
        sys.exit(f"Missed the target: {REPLIES:,} replies graded rightly in under {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
