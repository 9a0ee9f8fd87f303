"""What a run that was stopped early rests its figures on."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import thinklab as tl
from tests.engine.scripted import erratic, scripted
from tests.released import runs
from tests.sweeps.helpers import interrupt, interrupted, problems, sweep
from tests.sweeps.instant import instant, numbered
from thinklab.analysis import summarize
from thinklab.views.report import contents

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"


def narrow():
    return scripted(erratic, engine={"max_num_seqs": 12})


def counted(run):
    return run.samples[run.samples["partial_run"] != "waiting"]


def test_the_figures_are_those_of_the_problems_that_were_begun_first(tmp_path):
    model, data, begun = narrow(), problems(40), []
    add = model.engine.add
    model.engine.add = lambda sequence: (begun.append(model.chat.vocabulary.decode(sequence.tokens)), add(sequence))
    run = interrupted(tmp_path / "run", model, 215, data=data)
    order = list(dict.fromkeys("p" + text.split("Question ")[1].split("<")[0].split()[0] for text in begun))
    assert order != [problem.id for problem in data][: len(order)]
    whole, first = sweep(tmp_path / "whole", data=data.with_problems(p for p in data if p.id in order)).samples, {}
    for cell, rows in run.samples.groupby("cell"):
        finished = rows.groupby("problem_id").size() == 2
        first[cell] = order[: [finished.get(name, False) for name in order].index(False)]
    assert 0 < min(map(len, first.values())) < max(map(len, first.values())) < run.samples["problem_id"].nunique()
    alone = whole[[name in first[cell] for cell, name in zip(whole["cell"], whole["problem_id"], strict=True)]]
    pd.testing.assert_frame_equal(*(each.drop(columns="waiting") for each in (run.summary(), summarize(alone))))
    assert run.summary()["waiting"].sum() == len(run.samples) - len(alone) > 0
    assert not run.recommend(tolerance=0.99).certified
    assert "partial_run" not in sweep(tmp_path / "run", data=data).samples


def test_nothing_is_advised_against_a_budget_that_stands_in_for_the_baseline(tmp_path):
    model = instant(lambda _: (300, 2), stride=4, rows=200)
    model.fails_at = 14
    with pytest.raises(KeyboardInterrupt):
        tl.sweep(model, numbered(40), thinking=[0, 20, None], out=tmp_path, progress=False)
    run = tl.Run(tmp_path)
    assert run.summary()["problems"].tolist() == [40, 40]
    assert run.recommend().pending
    assert run.recommend(by="problem_id").pending
    assert "baseline_awaited" in [note.code for note in run.recommend().caveats]


@pytest.mark.parametrize("less", [{"thinking": [4]}, {"samples": 1}, {"data": problems(20)[:12]}], ids=str)
def test_what_was_complete_still_counts_while_it_is_extended(less, tmp_path):
    before = sweep(tmp_path, **{"data": problems(20)} | less)
    run = interrupted(tmp_path, narrow(), 25, data=problems(20))
    assert run.partial
    assert len(counted(run).merge(before.samples)) == len(before.samples)
    assert len(sweep(tmp_path, data=problems(20)).orders) == len(tl.load_run(tmp_path).orders) == 1


def test_an_earlier_calls_problems_do_not_stand_for_a_larger_set(tmp_path):
    data, model = problems(80), narrow()
    sweep(tmp_path, data=data[:12])
    early = interrupted(tmp_path, model, 25, data=data).summary()
    assert (early["problems"] >= 12).all()
    assert early["ci_low"].isna().all()
    late = interrupted(tmp_path, model, 300, data=data)
    by_cell = counted(late).groupby("cell")["problem_id"].agg(set)
    assert sorted(map(len, by_cell)) == sorted(late.summary()["problems"])
    for names in by_cell:
        first = set(late.orders[-1].submission[: len(names)])
        assert names == first != first | {problem.id for problem in data[:12]}
    assert late.summary()["ci_low"].notna().all()


def test_a_released_partial_run_has_no_intervals_until_it_goes_on(bare, tmp_path):
    run = tl.load_run(shutil.copytree(RELEASED / "partial", tmp_path / "run"))
    summary = run.summary()
    assert (summary["problems"] == 1).all()
    assert summary[["ci_low", "ci_high", "difference_low", "difference_high"]].isna().all(axis=None)
    assert "no random sample" in summary.attrs["caveats"][1]
    with pytest.raises(KeyboardInterrupt):
        runs.local(interrupt(bare, 0), run.path)
    assert tl.load_run(run.path).summary()["accuracy"].equals(summary["accuracy"])
    assert runs.local(bare, run.path).summary()["ci_low"].notna().all()


def test_a_released_partial_run_counts_nothing_past_its_first_gap(tmp_path):
    folder = shutil.copytree(RELEASED / "partial", tmp_path / "run")
    lines = (folder / "problems.jsonl").read_text().splitlines(keepends=True)
    (folder / "problems.jsonl").write_text("".join(reversed(lines)))  # the finished problem is now the last
    run = tl.load_run(folder)
    assert len(run.samples) == run.summary()["waiting"].sum() > 0
    assert run.summary()["accuracy"].isna().all()
    assert run.recommend().headline == "No recommendation yet"


@pytest.fixture(scope="module", params=[35, 55])
def stopped(request, tmp_path_factory):
    return interrupted(tmp_path_factory.mktemp("stopped"), scripted(erratic), request.param, data=problems(30))


@pytest.mark.parametrize("suffix", ["html", "md", "tex", "csv", "pdf"])
def test_a_partial_run_is_reported(suffix, stopped, tmp_path, monkeypatch):
    if suffix != "html":  # which draws all the charts, and they take most of the time
        monkeypatch.setattr(contents, "figures", lambda report, every=contents.figures: every(report)[:1])
    assert stopped.summary()["waiting"].any()
    data = stopped.report(tmp_path / f"report.{suffix}").read_bytes()
    assert data.startswith(b"%PDF") if suffix == "pdf" else b"wait outside the figures" in data
