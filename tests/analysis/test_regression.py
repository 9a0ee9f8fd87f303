from functools import partial

import numpy as np
import pytest
from scipy import stats

import thinklab as tl
from tests.analysis import truths
from tests.analysis.synthetic import as_run, cell_rows, table
from thinklab.analysis import summarize
from thinklab.errors import InputError, ThinklabWarning

pytestmark = pytest.mark.filterwarnings("error")


def run_of(wrong=0, problems=400, factor=1.0, **columns):
    thinking = factor * np.linspace(500, 1500, problems)
    return as_run(truths.timed(np.arange(problems) >= wrong, thinking).assign(**columns))


@pytest.mark.parametrize(
    ("new", "verdict", "code"),
    [
        (run_of(), "pass", 0),
        (run_of(factor=1.05), "pass", 0),
        (run_of(wrong=30), "regression", 3),
        (run_of(factor=1.2), "regression", 3),
        (run_of(probe_tokens=200), "regression", 3),
        (run_of(wrong=9), "inconclusive", 4),
        (run_of(problems=30, thinking_tokens=400), "inconclusive", 4),
        (run_of(partial_run="counted"), "inconclusive", 4),
        (run_of(graded=np.arange(400) >= 40), "inconclusive", 4),
    ],
)
def test_the_three_verdicts(new, verdict, code):
    found = tl.check(run_of(), new, max_loss=0.02, max_thinking_increase=0.1)
    assert (found.verdict, found.exit_code, bool(found)) == (verdict, code, not code)


def test_the_bounds_are_exact_on_one_sample_and_too_little_data_says_how_much_would_do():
    found = tl.check(run_of(problems=30), run_of(problems=30))
    assert found.table["at_most"].item() == pytest.approx(1 - 0.05 ** (1 / 30))
    assert found.problems_needed == 150
    assert tl.check(run_of(problems=150), run_of(problems=150))


def test_the_bounds_of_an_increase_do_not_depend_on_the_limit():
    rng, right = np.random.default_rng(0), np.ones(4000)
    a, b = rng.uniform(500, 1500, 4000), rng.uniform(1900, 2100, 4000)
    base, new = truths.timed(right, a), truths.timed(right, b)
    ratio = b.mean() / a.mean()
    error = np.std(b - ratio * a) / a.mean() / np.sqrt(4000)  # by the delta method
    expected = ratio - 1 + error * np.array([0, stats.norm.ppf(0.025), stats.norm.ppf(0.95)])
    for limit in (0.1, 3):
        row = tl.check(base, new, max_thinking_increase=limit).table.iloc[1]
        assert row[["change", "at_least", "at_most"]].tolist() == pytest.approx(expected, abs=0.001)


def test_every_regression_is_named_and_the_undecided_are_counted():
    base = table(*(cell_rows(np.ones(200), budget, question_hash=np.arange(200)) for budget in range(11)))
    wrong = np.repeat([100] * 5 + [0, 0, 0, 0, 0, 3], 200) > np.tile(np.arange(200), 11)
    found = tl.check(base, base.assign(correct=~wrong))
    starts = [line.partition(":")[0] for line in found.findings]
    assert starts[:5] == [f"Beyond the limit (thinking {n})" for n in range(5)]
    assert found.findings[5:] == ["This list leaves out 1 more test."]


def test_thinking_that_moved_into_the_response_shows_in_the_total():
    new = run_of(total_tokens=2000)
    assert tl.check(run_of(), new, max_thinking_increase=0.1)
    assert tl.check(run_of(), new, max_total_increase=0.1).verdict == "regression"


def test_every_common_cell_is_checked_unless_some_are_chosen():
    right = np.ones(200)
    base = as_run(table(cell_rows(right), cell_rows(right, 0), cell_rows(right, 8), cell_rows(right, rule="off")))
    new = as_run(table(cell_rows(right), cell_rows(0 * right, 0), cell_rows(right, rule="off")))
    found = tl.check(base, new, max_thinking_increase=0)
    assert found.table.query("verdict != 'pass'")["cell"].tolist() == ["operator, thinking 0"]
    assert "Not checked: 1 cell" in str(found)
    assert tl.check(base, new, thinking=[None]).table["cell"].tolist() == ["operator, thinking unlimited"]
    assert tl.check(base, new, rule="off")
    for options in (
        {"thinking": [None, 8]},
        {"thinking": {0, 8}},
        {"rule": "vllm"},
        {"max_loss": 2},
        {"max_thinking_increase": -1},
    ):
        with pytest.raises(InputError, match=r"They share|max_"):
            tl.check(base, new, **options)


def test_false_passes_and_false_alarms_are_rare():
    assert truths.checks(20, seed=0, problems=500, loss=0.0201, factor=0.8)["pass"] <= 0.05
    assert truths.checks(20, seed=0, problems=200, loss=0.02, factor=1.1, cells=2)["regression"] <= 0.05


def test_compare_pairs_the_tokens_by_problem():
    rng = np.random.default_rng(0)
    a = rng.uniform(100, 5000, 1000)
    b = a + rng.normal(40, 30, 1000)
    row = tl.compare(truths.timed(a > 0, a), truths.timed(b > 0, b).assign(probe_tokens=7)).iloc[0]
    expected = np.array(stats.ttest_rel(b, a).confidence_interval())
    for name, probes in (("thinking_tokens", 0), ("total_tokens", 7)):
        assert row[f"{name}_difference"] == pytest.approx((b - a).mean() + probes)
        assert row[[f"{name}_difference_low", f"{name}_difference_high"]].tolist() == pytest.approx(
            expected + probes, abs=0.2
        )
    assert truths.token_differences(100, seed=0, problems=30, factor=2)["covered"] >= 0.95


def test_compare_lists_the_settings_that_matter_before_the_hashes():
    a, b = (
        as_run(cell_rows([1]), model={"fingerprint": digit * 64, "dtype": digit}, sampling={"temperature": int(digit)})
        for digit in "01"
    )
    with pytest.warns(ThinklabWarning, match=r"differ: model.dtype .*; model.fingerprint has changed.$"):
        assert list(tl.compare(a, b).attrs["settings"]) == ["model.dtype", "sampling.temperature", "model.fingerprint"]


def test_a_new_run_that_lacks_a_cell_or_problems_does_not_pass():
    right = np.ones(400)
    base = as_run(table(cell_rows(right), cell_rows(right, 8)))
    fewer_cells, fewer_problems = cell_rows(right), table(cell_rows(right), cell_rows(right[:200], 8))
    for new, said in ((fewer_cells, "1 cell"), (fewer_problems, "lacks 200 problems")):
        found = tl.check(base, as_run(new))
        assert (found.verdict, found.exit_code) == ("inconclusive", 4)
        assert said in found.findings[0]
        assert tl.check(base, as_run(new), thinking=[None])
        assert tl.check(as_run(new), base)


def imported(folder, answer, gold="1", samples=1, order=1, **options):
    rows = [
        {"question": f"Q{n}?", "answer": gold, "output": rf"<think>So</think>\boxed{{{answer(n)}}}"}
        for n in range(12)[::order]
    ]
    return tl.import_traces(
        rows * samples, tokenizer="demo", thinking=[None], response=[None], out=folder, progress=False, **options
    )


def test_other_golds_or_another_grader_do_not_pass(tmp_path):
    base = imported(tmp_path / "base", lambda n: 1)
    assert tl.check(base, base.regrade("math"), max_loss=0.3)
    for new, code in (
        (imported(tmp_path / "right", lambda n: 2, gold="2"), "golds_differ"),
        (imported(tmp_path / "wrong", lambda n: 1, gold="2"), "golds_differ"),
        (base.regrade(lambda reply, answer: True), "graders_differ"),
    ):
        found = tl.check(base, new, max_loss=0.3)
        assert (found.verdict, found.findings[0].code) == ("inconclusive", code)


def test_tables_that_grade_one_answer_differently_do_not_pass():
    base = cell_rows(np.arange(400) > 0, question_hash=np.arange(400))
    assert tl.check(base, base)
    found = tl.check(base, base.assign(correct=True))
    assert found.verdict == "inconclusive"
    assert found.findings[0].code == "verdicts_differ"


def test_agreement_is_with_the_references_of_the_base_run(tmp_path):
    base = imported(tmp_path / "base", lambda n: n, samples=2, grader="agreement")
    same = imported(tmp_path / "same", lambda n: f"{n}.0", samples=4, order=-1, grader="agreement")
    changed = imported(tmp_path / "changed", lambda n: n + 100, samples=4, grader="agreement")
    assert set(changed.summary()["agreement"]) == {1}
    assert tl.check(base, same, max_loss=0.3)
    assert tl.check(base, changed, max_loss=0.3).verdict == "regression"
    study = tl.Study({("old", "sums"): base, ("new", "sums"): changed})
    for compared in (partial(tl.compare, base, changed), study.compare):
        with pytest.warns(ThinklabWarning) as warned:
            found = compared()
        assert any("compared with the references of" in str(each.message) for each in warned)
        assert found[["agreement_a", "agreement_b"]].iloc[0].tolist() == [1, 0]
    assert changed.samples["correct"].all()

    judge = tl.Agreement(lambda reply, answer: reply == answer)
    with pytest.raises(InputError, match="grader="):
        tl.check(base.regrade(judge), changed.regrade(judge))
    assert tl.check(base.regrade(judge), changed.regrade(judge), grader=judge).verdict == "regression"
    with pytest.raises(InputError, match="Pass the runs"):
        tl.check(base.samples, changed.samples)


def test_a_request_that_got_no_output_has_no_length_and_may_be_wrong():
    failed = np.arange(400) < 40
    rows = run_of().samples.assign(graded=~failed, finish_reason=np.where(failed, "error", "stop"))
    new = as_run(rows.assign(**{name: rows[name] * ~failed for name in ("thinking_tokens", "total_tokens")}))
    found = tl.check(run_of(), new, max_total_increase=0.1)
    assert found.table["verdict"].tolist() == ["inconclusive", "pass"]
    assert found.table["new"][1] == found.table["base"][1] == pytest.approx(rows["total_tokens"][40:].mean())
    assert summarize(new.samples, warn=False)["total_tokens"].item() == pytest.approx(found.table["new"][1])
