"""A sweep whose grader fails, is slow, or is not the one that it began with."""

import json
import os
import shutil
import threading
import warnings
from functools import partial
from pathlib import Path

import pytest

import thinklab as tl
from tests.engine.scripted import erratic, saying, scripted
from tests.released import runs
from tests.sweeps.helpers import assert_same_run, interrupted, problems, sweep, warns
from thinklab.cli import main
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading import identity, kinds
from thinklab.grading.base import Grade
from thinklab.runs import writer
from thinklab.sweeps import pipeline

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
FAULTS = {
    "raises": lambda: (_ for _ in ()).throw(ConnectionError("the judge is down")),
    "hangs": lambda: threading.Event().wait(5),
    "says nothing": lambda: None,
    "says a word": lambda: "no",
    "gives a score above 1": lambda: 1.5,
    "gives a hollow grade": lambda: Grade(None, "1"),
    "predicts a number": lambda: Grade(True, 1),
}


def has_one(reply, answer):
    return "1" in reply


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("sound"), grader=has_one)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_is_no_verdict_and_the_next_call_grades_just_those_rows(fault, sound, tmp_path, monkeypatch):
    calls = []

    def grader(reply, answer):
        calls.append(reply)
        return FAULTS[fault]() if os.environ["JUDGE"] == "down" and "2" in reply else "1" in reply

    model, options = scripted(erratic), {"grader": grader, "grader_timeout": 0.5, "grader_concurrency": 64}
    monkeypatch.setenv("JUDGE", "down")
    with warns("left_ungraded"):
        run = sweep(tmp_path, model, **options)
    ungraded = run.samples[~run.samples["graded"]]
    assert 0 < len(ungraded) == run.ungraded == run.summary()["ungraded"].sum() < len(run.samples)
    assert (run.complete, run.partial, run.recommend(tolerance=0.99).certified) == (False, False, False)
    assert run.samples[run.samples["graded"]].equals(sound.samples[run.samples["graded"]])
    with warns("ungraded_rows"):
        assert tl.load_run(tmp_path).samples.equals(run.samples)

    monkeypatch.setenv("JUDGE", "up")
    tokens, calls[:] = model.engine.counts.generated_tokens, []
    assert_same_run(sweep(tmp_path, model, **options), sound)
    assert model.engine.counts.generated_tokens == tokens
    assert set(calls) == set(run.graded_replies()[ungraded.index])


@pytest.mark.parametrize("suffix", ["html", "md", "tex", "csv"])
def test_a_grader_that_is_down_gives_no_figure_and_no_advice(suffix, tmp_path):
    run = sweep(
        tmp_path / "run",
        saying("<think>so</think>It is 1."),
        rules="operator",
        thinking=[None],
        grader=lambda *_: 1 / 0,
    )
    assert run.summary()[["accuracy", "ci_low", "ci_high", "unanswered"]].isna().all(axis=None)
    assert (run.recommend().headline, run.recommend().request) == ("No recommendation yet", None)
    assert "Ungraded rows: 24 of 24" in run.report(tmp_path / f"report.{suffix}").read_text()
    assert "24 ungraded" in repr(run)
    assert "0 of 0 samples right, and 12 ungraded" in run.explore("ungraded").status.value


@pytest.mark.parametrize("out", [False, True])
def test_regrading_leaves_failures_ungraded_too(out, sound, tmp_path):
    run = sound.regrade(lambda reply, answer: 1 // ("2" not in reply) == 1, out=tmp_path if out else None)
    assert (run.samples["graded"] == ~(run.graded_replies().str.contains("2") & ~run.samples["reopened"])).all()
    assert run.regrade(has_one).samples.equals(sound.samples)


def test_regrading_into_a_folder_is_repeated_to_grade_the_rest(sound, tmp_path, monkeypatch):
    def grader(reply, answer):
        return os.environ["JUDGE"] and "1" in reply

    monkeypatch.setenv("JUDGE", "")
    assert sound.regrade(grader, out=tmp_path).ungraded > 0
    monkeypatch.setenv("JUDGE", "up")
    assert_same_run(sound.regrade(grader, out=tmp_path), sound)
    with pytest.raises(InputError, match="already holds a run"):
        sound.regrade(has_one, out=tmp_path)


def test_empty_responses_alone_make_no_accuracy(tmp_path):
    run = sweep(tmp_path, grader=lambda *_: 1 / 0)
    summary = run.summary()
    assert run.samples["graded"].any()
    assert summary.loc[summary["ungraded"] > 0, "accuracy"].isna().all()


def test_a_released_run_keeps_its_verdicts_if_the_grader_is_down_and_nothing_is_added(bare, tmp_path, monkeypatch):
    before = tl.Run(folder := shutil.copytree(RELEASED / "local", tmp_path / "run"))
    monkeypatch.setitem(kinds.KINDS, "math", kinds.KINDS["math"]._replace(grade=lambda *_: 1 / 0))
    with warns("left_ungraded"):
        assert_same_run(runs.local(bare, folder), before, released=before)


@pytest.mark.parametrize("ending", ["interrupt", "kill"])
def test_rows_are_saved_before_a_slow_grader_gets_to_them(ending, sound, tmp_path, monkeypatch):
    def grader(reply, answer):
        return (os.environ["JUDGE"] == "up" or back.wait(30)) and "1" in reply

    back = threading.Event()
    model, folder = scripted(erratic), tmp_path / "run"
    finished = interrupted(tmp_path / "quick", scripted(erratic), 35).samples
    if ending == "kill":  # which loses the latest rows of the samples under way
        finished = finished.groupby(["problem_id", "sample"]).filter(lambda rows: len(rows) == 8)
        monkeypatch.setattr(pipeline, "HOLD_SECONDS", 0)
        monkeypatch.setattr(writer, "SAVE_SECONDS", 0)
        monkeypatch.setattr("thinklab.sweeps.pipeline.Pipeline._salvage", lambda *_: None)
    monkeypatch.setenv("JUDGE", "slow")
    kept = interrupted(folder, model, 35, grader=grader, grader_timeout=60)
    assert len(kept.samples) == len(finished) >= kept.ungraded > 0
    monkeypatch.setenv("JUDGE", "up")
    back.set()
    assert_same_run(sweep(folder, grader=grader), sound)


@pytest.mark.parametrize("concurrency", [1, 12])
def test_the_concurrency_is_the_users(concurrency, tmp_path):
    crowd, inside, most = threading.Event(), set(), []

    def grader(reply, answer):
        inside.add(reply)
        most.append(len(inside))
        if len(inside) == concurrency:
            crowd.set()
        crowd.wait(20)
        inside.discard(reply)
        return True

    assert sweep(tmp_path, grader=grader, grader_concurrency=concurrency, grader_timeout=60).complete
    assert max(most) == concurrency


def test_the_timeout_reaches_the_algebra_from_the_command_line(tmp_path, capsys):
    row = {"question": "?", "answer": "\\sqrt{3}", "output": "<think>So.</think>\\boxed{\\sqrt{2} + 9^{9^{9^{9}}}}"}
    warnings.simplefilter("always", ThinklabWarning)
    (tmp_path / "log.jsonl").write_text(json.dumps(row))
    flags = ["--tokenizer", "demo", "--thinking", "none", "--response", "none", "--grader-timeout", "0.7"]
    assert main(["import-traces", str(tmp_path / "log.jsonl"), *flags, "--out", str(tmp_path / "run")]) == 0
    assert tl.Run(tmp_path / "run").ungraded == 1
    assert "took over 0.7 s" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"grader_timeout": 0}, {"grader_timeout": "9"}, {"grader_concurrency": 0}])
def test_bad_limits_are_refused(options, tmp_path):
    with pytest.raises(InputError, match=next(iter(options))):
        sweep(tmp_path, **options)


def looking_for(text, reply, answer):
    return text in reply


def test_other_values_grade_the_whole_run_again_and_the_first_verdicts_are_kept(tmp_path):
    ones, twos = (partial(looking_for, text) for text in "12")
    first = sweep(tmp_path / "run", grader=ones, thinking=[4])
    with warns("new_grader", r"grader.args\[0\]"):
        mixed = sweep(tmp_path / "run", grader=twos)
    assert_same_run(mixed, sweep(tmp_path / "twos", grader=twos))
    assert not mixed.samples.equals(sweep(tmp_path / "ones", grader=ones).samples)
    assert_same_run(sweep(tmp_path / "run", grader=ones, thinking=[4]), first)
    assert_same_run(tl.load_run(tmp_path / "run"), tl.load_run(tmp_path / "ones"))


def test_a_kill_during_a_change_of_grader_leaves_no_old_verdict(tmp_path, monkeypatch):
    sweep(tmp_path, grader=partial(looking_for, "1"))
    monkeypatch.setattr("thinklab.sweeps.pipeline.Pipeline.grade_stored", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sweep(tmp_path, grader=partial(looking_for, "2"))
    run = tl.Run(tmp_path)
    assert run.ungraded == len(run.samples)
    assert {row.correct for row in run.record("p0").rows.values()} == {None}


def test_a_changed_built_in_grader_grades_the_stored_rows_again(tmp_path, monkeypatch):
    assert not sweep(tmp_path / "run", thinking=[4]).samples["correct"].all()
    monkeypatch.setattr(kinds, "built_in_values", lambda: {identity.BUILT_IN: "of a later release"})
    monkeypatch.setitem(kinds.KINDS, "math", kinds.KINDS["math"]._replace(grade=lambda *_: Grade(True, "new")))
    run = sweep(tmp_path / "run", data=problems(7))
    assert set(run.samples["predicted"].dropna()) == {"new"}


def test_a_released_run_is_graded_again_when_it_goes_on(bare, tmp_path, monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "math", kinds.KINDS["math"]._replace(grade=lambda *_: Grade(True, "new")))
    folder = shutil.copytree(RELEASED / "partial", tmp_path / "run")
    assert "new" not in set(tl.Run(folder).samples["predicted"])
    assert set(runs.local(bare, folder).samples["predicted"].dropna()) == {"new"}
