"""The recorded SmolLM3 study: its README quotes the figures that it holds, and its notebook has its rules."""

import json
import re

import pandas as pd
import pytest

from thinklab.shipped import STUDY_SAMPLES

STUDY = STUDY_SAMPLES.parent
README = STUDY / "README.md"


@pytest.fixture(scope="module")
def samples():
    return pd.read_parquet(STUDY_SAMPLES)


def test_the_table_is_whole_and_holds_no_text_of_the_benchmark(samples):
    assert samples.groupby(["rule", "thinking_budget", "response_budget"], dropna=False).size().tolist() == [100] * 19
    texts = samples.select_dtypes(exclude=["number", "bool"])
    assert set(texts) == {"rule", "setting", "cell", "problem_id", "thinking_end", "finish_reason", "predicted"}
    assert samples.setting.isna().all()
    assert samples.cell.nunique() == 19
    assert set(samples.predicted.dropna()) == {"right", "wrong"}


def test_the_page_quotes_the_table(samples):
    page = README.read_text(encoding="utf-8").lower()
    for rule, rows in samples.dropna(subset="thinking_budget").groupby("rule"):
        figures = (
            f"{cell.correct.mean():.0%} | {cell.total_tokens.mean():,.0f} | {cell.derailed.sum()}"
            for _, cell in rows.groupby("thinking_budget")
        )
        assert f"| {rule.lower()} | {' | '.join(figures)} |" in page


def test_the_notebook_sweeps_the_rules_that_were_run():
    notebook = json.loads((STUDY.parents[1] / "notebooks" / "04-real-model.ipynb").read_text(encoding="utf-8"))
    script = (STUDY / "study.py").read_text(encoding="utf-8").replace("HINT", "hint")
    rules = re.findall(r"^    (tl\.\w+\(.*label=.*\)),", script, re.MULTILINE)
    assert len(rules) == 6
    assert all(rule in "".join(notebook["cells"][3]["source"]) for rule in rules)
