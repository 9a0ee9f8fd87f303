"""The built-in graders on real outputs, and on reported mistakes."""

import gzip
import json
import re

from tests.shared_data import shared
from thinklab.grading.kinds import grade


def lines(relative):
    path = shared(relative)
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in data.splitlines()]


def test_reported_mistakes():
    for case in lines("grading.jsonl"):
        assert grade(case["reply"], case["answer"], case["kind"], case["truncated"]).correct is case["correct"], case


def test_published_labels():
    rows = lines("traces/math500_r1_qwq.jsonl.gz") + lines("traces/aime25_r1distill_qwq.jsonl.gz")
    verdicts = ["</think>" in row["output"] and grade(row["output"], row["gold"]).correct for row in rows]
    assert len(rows) == 201
    assert sum(verdict == row["published_correct"] for verdict, row in zip(verdicts, rows, strict=True)) >= 198


def test_real_replies_that_end_in_hashes():
    rows = lines("traces/gsm8k_qwen3_0.6b.jsonl.gz")
    ends = [(row, re.search(r"(?s)</think>.*#### \$?([\d,.]+)\$?$", row["output"])) for row in rows]
    assert sum(end is not None for _, end in ends) > 60
    for row, end in ends:
        if end:
            expected = float(end[1].replace(",", "")) == float(row["gold"].replace(",", ""))
            assert grade(row["output"], row["gold"]).correct is expected
