"""Graders that give a score from 0 to 1, from the grader to the reports."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import thinklab as tl
from tests.analysis.partial_credit import LOSSES, SHAPES, coverage, decisions, scored
from tests.analysis.synthetic import cell_rows, codes, table
from tests.sweeps.helpers import problems, sweep, warns
from thinklab.analysis import oracle, problem_table, sample_more, summarize
from thinklab.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")


def by_length(reply, answer):
    return len(reply) % 5 / 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("partial") / "run", grader=by_length)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("count", [3, 20, 150])
def test_intervals_keep_their_coverage(shape, count):
    assert min(coverage(SHAPES[shape], count, trials=1000, seed=1).values()) >= 0.95


def test_budgets_that_lose_nothing_are_certified_and_those_that_lose_a_little_of_each_score_are_not():
    scenario = SHAPES["uniform"], LOSSES["a little of each"], 600, 2, 0  # no score is ever 1
    assert decisions(*scenario, loss=0)["certified"] == 1
    lossy = decisions(*scenario)
    assert (lossy["certified"], lossy["mix_certified"], lossy["check_passed"]) == (0, 0, 0)


def test_a_function_gives_scores_which_are_stored_and_averaged(run, tmp_path):
    samples = tl.load_run(run.path).samples
    expected = [
        0 if reopened else by_length(reply, "")
        for reply, reopened in zip(run.graded_replies(), samples["reopened"], strict=True)
    ]
    assert samples["score"].tolist() == expected
    assert set(expected) == {0, 0.25, 0.5, 0.75, 1}
    assert samples["correct"].equals(samples["score"] == 1)
    summary = run.summary()
    assert summary["accuracy"].tolist() == pytest.approx(
        samples.groupby("cell")["score"].mean()[summary["cell"]].tolist()
    )
    assert "partial_credit" in codes(summary.attrs["caveats"])

    plain = sweep(tmp_path / "plain")
    assert (plain.samples["score"] == plain.samples["correct"]).all()
    assert "partial_credit" not in codes(plain.summary().attrs["caveats"])
    again = (
        plain.regrade(by_length),
        plain.regrade(by_length, out=tmp_path / "copy"),
        sweep(plain.path, grader=by_length),
    )
    assert all(each.samples["score"].tolist() == expected for each in again)
    assert (run.regrade().samples["score"] == plain.samples["score"]).all()


@pytest.mark.parametrize(
    ("returned", "score"),
    [(np.float32(0.5), 0.5), (sum([0.1] * 10), 1), (tl.Grade(False, "x", 0.3), 0.3), (np.True_, 1), (0, 0)],
)
def test_what_counts_as_a_score(run, returned, score):
    samples = run.regrade(lambda reply, answer: returned).samples
    assert samples["graded"].all()
    assert (samples["score"].max(), samples["correct"].any()) == (score, score == 1)


@pytest.mark.parametrize("returned", [1.5, -0.1, float("nan"), "0.5", tl.Grade(False, "x", 2)])
def test_anything_else_is_no_verdict(run, returned):
    with warns("left_ungraded", "from 0 to 1"):
        assert run.regrade(lambda reply, answer: returned).ungraded


def test_the_best_of_several_golds_counts(tmp_path):
    data = [tl.Problem("p", "Say something", "0.2", "open", data={"other_golds": ["0.7", "0.4"]})]
    assert sweep(tmp_path, data=data, grader=lambda reply, answer: float(answer)).samples["score"].max() == 0.7


def test_only_a_full_score_is_right():
    samples = table(scored([[1, 1], [0.9, 0.9], [0.2, 0.4]], 8), scored([[0.9, 0.9], [1, 1], [0.8, 0.8]]))
    found = problem_table(samples)
    assert found["accuracy"].tolist() == [0.9, 1, 0.8]
    assert found["stays_right"].tolist() == [False, True, False]
    assert found["turned_wrong"].tolist() == [True, False, False]
    assert oracle(samples)["accuracy"].tolist() == pytest.approx([0.9])
    votes = sample_more(samples).query("thinking_budget == 8")
    assert votes["pass_at_k"].tolist() == pytest.approx([1 / 3, 1 / 3])
    assert votes["majority_vote"].tolist() == pytest.approx([2.2 / 3, np.nan], nan_ok=True)


def test_a_check_does_not_pass_on_outputs_that_were_all_cut_short():
    cut, whole = (scored(np.full(400, 0.8), finish_reason=reason) for reason in ("length", "stop"))
    assert (tl.check(cut, cut).verdict, tl.check(whole, whole).verdict) == ("inconclusive", "pass")


def test_a_datasets_own_score_is_not_the_graders(tmp_path):
    data = [tl.Problem(p.id, p.question, p.answer, metadata={"score": 0.5}) for p in problems(2)]
    samples = sweep(tmp_path, data=data).samples
    assert set(samples["problem_score"]) == {0.5}
    assert (samples["score"] == samples["correct"]).all()
    with pytest.raises(InputError, match="by='problem_score'"):
        summarize(samples, by="score")

    for other in ([3, 4], [3.5, 0.5], ["a", "b"], [0.0, 0.0]):  # as in an old table, or one whose verdicts were edited
        assert summarize(cell_rows([True, False], score=other))["accuracy"].tolist() == [0.5]
    with pytest.raises(InputError, match="score and correct disagree"):
        summarize(cell_rows([True, False], score=[0.3, 0.6]))


def test_charts_reports_and_exports_show_it(run, tmp_path):
    assert "partly right" in [bars.get_label() for bars in run.plot("outcomes").containers]
    assert "mean score" in run.plot("problems").caption
    plt.close("all")
    exported = pd.read_csv(run.report(tmp_path / "rows.csv", table="samples"))
    assert summarize(exported)["accuracy"].tolist() == pytest.approx(run.summary()["accuracy"].tolist())
    page = run.report(tmp_path / "report.html").read_text()
    assert "Partial credit" in page
    assert "of mean score (" in page
    assert "share of right answers" not in page
