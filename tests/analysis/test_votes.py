import itertools
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import thinklab as tl
from tests.analysis.synthetic import cell_rows, table
from thinklab.analysis.summary import summarize
from thinklab.analysis.votes import sample_more
from thinklab.errors import InputError
from thinklab.grading.base import TIMED_OUT, NotGraded
from thinklab.grading.math import algebra

pytestmark = pytest.mark.filterwarnings("error")


def answered(answers, **cell):
    answers = np.array(answers, object)
    return cell_rows(answers == "right", predicted=answers, **cell)


def vote(answers):
    counts = Counter(answer for answer in answers if answer is not None)
    leaders = [answer for answer, count in counts.items() if count == max(counts.values())]
    return leaders.count("right") / max(len(leaders), 1)


def over_subsets(score, problems, k):
    return np.mean([np.mean([score(s) for s in itertools.combinations(row, k)]) for row in problems if len(row) >= k])


def test_both_agree_with_listing_every_subset_of_ragged_problems():
    answers = np.random.default_rng(0).choice(["right", "a", "b", None], (40, 6))
    samples = answered(answers).sample(frac=0.8, random_state=0)
    problems = [list(rows.to_numpy(object, na_value=None)) for _, rows in samples.groupby("problem_id")["predicted"]]
    for row in sample_more(samples, range(1, 7)).itertuples():
        assert row.majority_vote == pytest.approx(over_subsets(vote, problems, row.k))
        assert row.pass_at_k == pytest.approx(over_subsets(lambda subset: "right" in subset, problems, row.k))
        assert row.problems == sum(len(problem) >= row.k for problem in problems)


def test_the_shortest_of_k_agrees_with_racing_every_subset():
    rng = np.random.default_rng(0)
    samples = cell_rows(rng.random((40, 6)) < 0.6, total_tokens=rng.integers(5, 10, (40, 6)))
    samples = samples.sample(frac=0.8, random_state=0)
    problems = [list(zip(rows.total_tokens, rows.correct, strict=True)) for _, rows in samples.groupby("problem_id")]

    def winners_score(subset):
        return np.mean([right for length, right in subset if length == min(subset)[0]])

    for row in sample_more(samples, range(1, 7)).itertuples():
        assert row.shortest_of_k == pytest.approx(over_subsets(winners_score, problems, row.k))
        assert row.shortest_of_k_tokens == pytest.approx(row.k * over_subsets(lambda s: min(s)[0], problems, row.k))
        assert row.shortest_of_k_low < row.shortest_of_k < row.shortest_of_k_high


def test_many_samples_use_some_subsets_and_come_close():
    answers = np.random.default_rng(1).choice(["right", "right", "a", "b", None], (60, 12))
    found = sample_more(answered(answers), 3)["majority_vote"].item()
    assert found == pytest.approx(over_subsets(vote, answers, 3), abs=0.01)


def test_the_summary_votes_with_all_the_samples():
    row = summarize(answered([["right", "a", "a"], ["right", None, None], ["right", "a", None], [None] * 3])).iloc[0]
    assert (row["k"], row["pass_at_k"], row["majority_vote"]) == (3, 0.75, (0 + 1 + 0.5 + 0) / 4)


def test_more_samples_stand_beside_a_longer_one_of_equal_cost():
    short, long = cell_rows([[1, 0, 0, 0]] * 5, 0), cell_rows([[1, 1, 1, 0]] * 5, 200)
    found = sample_more(table(short, long)).query("thinking_budget == 0")
    assert found["total_tokens"].tolist() == [100, 200, 400]
    assert found["think_longer"].tolist() == pytest.approx([0.25, 0.5, np.nan], nan_ok=True)


@pytest.mark.parametrize(("finish", "beyond"), [("stop", 0.75), ("length", np.nan)])
def test_only_a_whole_unlimited_cell_says_what_more_tokens_give(finish, beyond):
    short, off = cell_rows([[1, 0, 0, 0]] * 5, 0), cell_rows([[1, 0, 0, 0]] * 5, rule="off")
    unlimited = cell_rows([[1, 1, 1, 0]] * 5, total_tokens=300, finish_reason=finish)
    found = sample_more(table(short, unlimited, off), 4).set_index("cell")["think_longer"]
    assert found.tolist() == pytest.approx([beyond, beyond, np.nan], nan_ok=True)


def logged(folder, answers, gold, **options):
    rows = [{"question": "Which?", "answer": gold, "output": f"<think>So</think>{each}"} for each in answers]
    return tl.import_traces(
        rows, tokenizer="demo", thinking=[None], response=[None], out=folder, progress=False, **options
    )


@pytest.mark.parametrize(("gold", "vote"), [("1/2", 1), ("3", 0)])
def test_equal_values_vote_together_whether_right_or_wrong(tmp_path, gold, vote):
    answers = [rf"\boxed{{{each}}}" for each in (r"\frac{1}{2}", r"\dfrac{1}{2}", "0.5", "3", "3")]
    run = logged(tmp_path, answers, gold)
    for found in (run.summary(), summarize(run.samples), run.sample_more(5), sample_more(run.samples, 5)):
        assert set(found["majority_vote"]) == {vote}


def vote_among(wrong):
    """Of two right samples and these wrong ones: 1/2 if two of those are equal, and else 1."""
    samples = cell_rows([[1, 1, *[0] * len(wrong)]], predicted=["7", "7", *wrong])
    return summarize(samples)["majority_vote"].item()


def test_wrong_formulas_vote_together_where_the_grader_equates_them():
    pairs = [
        (r"\sqrt{8}", r"2\sqrt{2}"),
        (r"\frac{1}{\sqrt{3}}", r"\frac{\sqrt{3}}{3}"),
        ("(a+5)(b+2)", "ab+2a+5b+10"),
        ("-5i+6", "6-5i"),
        ("(1+i)^2", "2i"),
        (r"(3, \frac{\pi}{2})", r"(3, 0.5\pi)"),
        (r"(-\infty, 2) \cup (3, \infty)", r"(3, \infty) \cup (-\infty, 2)"),
        ("y = 2x + 3", "y = 3 + 2x"),
    ]
    samples = cell_rows([[1, 1, 0, 0]] * len(pairs), predicted=[["7", "7", *pair] for pair in pairs])
    assert summarize(samples, by="problem_id")["majority_vote"].tolist() == [0.5] * len(pairs)


def test_formulas_of_other_values_need_no_algebra(monkeypatch):
    monkeypatch.setattr(algebra, "equivalent", lambda *pair: pytest.fail(f"asked about {pair}"))
    assert vote_among([r"3\sqrt{2}", r"2\sqrt{3}", r"\frac{\pi}{6}", "x^2 + 1", "6 - 5i"]) == 1
    assert vote_among(["(1, 2)", "(1, 3]", r"(2, \infty)", r"\begin{pmatrix} 1/5 \\ 4 \end{pmatrix}"]) == 1


@pytest.mark.parametrize(("cause", "answer", "vote"), [(TIMED_OUT, r"\sin 9", 1), ("died", r"\sin 8", np.nan)])
def test_one_slow_pair_does_not_cost_the_vote(monkeypatch, cause, answer, vote):
    monkeypatch.setattr(algebra, "equivalent", Mock(side_effect=NotGraded(cause, "")))
    assert vote_among([answer, r"\cos 9"]) == pytest.approx(vote, nan_ok=True)


def test_another_kind_has_its_own_equality(tmp_path):
    run = logged(tmp_path, [f"Answer: {each}" for each in ("1/2", "0.5", "3")], "3", kind="exact")
    assert run.summary()["majority_vote"].iloc[0] == pytest.approx(1 / 3)


def test_a_runs_table_votes_by_its_grader_also_where_right_answers_differ(tmp_path):
    run = logged(tmp_path, [rf"\boxed{{{each}}}" for each in ("50", "0.5", "3")], "50%")
    assert summarize(run.samples.query("sample >= 0"))["majority_vote"].tolist() == [1]
    assert summarize(run.regrade(lambda reply, answer: "3" in reply).samples)["majority_vote"].isna().all()


def test_a_grader_of_code_gives_no_vote(tmp_path):
    programs = ["return a + b", "return b + a", "return sum([a, b])", "return a", "return a"]
    run = logged(tmp_path, programs, "sum", kind="open", grader=lambda reply, answer: "b" in reply)
    run.samples.to_csv(tmp_path / "samples.csv")
    for found in (run.summary(), summarize(run.samples), summarize(pd.read_csv(tmp_path / "samples.csv"))):
        assert found[["pass_at_k", "majority_vote"]].iloc[0].tolist() == pytest.approx([1, np.nan], nan_ok=True)
    more = run.sample_more([1, 5])
    assert more["majority_vote"].tolist() == pytest.approx([0.6, np.nan], nan_ok=True)
    assert more.attrs["caveats"][-1].code == "no_equality"


@pytest.mark.parametrize("k", [0, 3, 1.5, True, [], "2"])
def test_a_bad_k_is_refused(k):
    with pytest.raises(InputError) as caught:
        sample_more(cell_rows([[1, 0]]), k)
    assert caught.value.field == "k"
