import numpy as np
import pandas as pd
import pytest

import thinklab as tl
from tests.analysis.simulation import estimate
from tests.analysis.synthetic import as_run, cell_rows, codes, reasoner, table
from tests.views.stored import HOSTILE, store
from thinklab.analysis.intervals import macro_bounds
from thinklab.errors import InputError, ThinklabWarning


def run_of(samples, model="m", dataset="a", **more):
    questions = {key: f"{dataset} {key}?" for key in samples["problem_id"]}
    return as_run(samples, model={"name": model}, dataset={"name": dataset}, **{"questions": questions} | more)


def averages(*runs, **options):
    return tl.Study(runs).summary(**options).query("dataset == 'average'")


@pytest.mark.filterwarnings("error")
def test_the_summary_holds_each_runs_own_rows_and_an_average_in_which_datasets_count_equally(tmp_path):
    stored = store(tmp_path / "a", problems=6)
    other = run_of(reasoner((0, 8, 20, None), rules=("operator", "off"), problems=90, samples=2), "made-up", "big")
    summary = tl.Study([stored.path, other]).summary()
    own = stored.summary()
    assert list(summary) == ["model", "dataset", *own]
    pd.testing.assert_frame_equal(summary.query("dataset == 'sums'")[list(own)], own)
    rows = [run.samples.query("thinking_budget == 8") for run in (stored, other)]
    [average] = summary.query("dataset == 'average' and thinking_budget == 8").itertuples()
    assert average.accuracy == pytest.approx(np.mean([each["correct"].mean() for each in rows]))
    assert average.total_tokens == pytest.approx(np.mean([each["total_tokens"].mean() for each in rows]))
    evenly = np.sort(np.r_[np.repeat(rows[0]["total_tokens"], 15), rows[1]["total_tokens"]])
    assert average.total_tokens_p95 in evenly[341:343]
    assert (average.problems, average.rows) == (96, 192)
    assert average.ci_low < average.accuracy < average.ci_high
    assert average.difference_low < average.difference < average.difference_high


def test_the_interval_is_that_of_a_drawn_bootstrap():
    rng = np.random.default_rng(0)
    scores = [rng.binomial(4, share, size) / 4 for share, size in ((0.1, 15), (0.6, 60), (0.97, 200))]
    parts = [estimate(each[None]) for each in scores]
    drawn = [
        np.quantile(np.mean([rng.dirichlet(np.ones(len(s) + 1), 20000) @ np.r_[s, end] for s in scores], axis=0), q)
        for end, q in ((0, 0.025), (1, 0.975))
    ]
    assert np.ravel(macro_bounds(parts)) == pytest.approx(drawn, abs=0.002)
    assert np.ravel(macro_bounds(parts[:1])) == pytest.approx(np.ravel(parts[0].measured.interval()))


@pytest.mark.parametrize(
    ("sizes", "shares"),
    [((30, 500), (0.2, 0.9)), ((5, 5, 5), (0.5, 0.02, 0.98)), ((30, 1000), (0.97, 1)), ((400,) * 4, (0.5,) * 4)],
)
def test_the_interval_covers_the_true_average(sizes, shares):
    rng = np.random.default_rng(1)
    parts = [estimate(rng.random((2000, size)) < share) for size, share in zip(sizes, shares, strict=True)]
    low, high = macro_bounds(parts)
    assert (low > np.mean(shares)).mean() <= 0.03
    assert (high < np.mean(shares)).mean() <= 0.03


def test_datasets_that_share_their_problems_are_no_more_evidence():
    samples = cell_rows([1, 0] * 50)
    with pytest.warns(ThinklabWarning, match="a and b have 100 problems in common"):
        twice = averages(run_of(samples, questions={}), run_of(samples, dataset="b", questions={}))
    once, apart = averages(run_of(samples)), averages(run_of(samples), run_of(samples, dataset="b"))
    assert twice["ci_low"].item() < once["ci_low"].item() < apart["ci_low"].item()


def test_tables_of_samples_are_checked_for_shared_problems_too():
    samples = cell_rows([1, 0] * 5, question_hash=np.arange(10))
    with pytest.warns(ThinklabWarning, match="a and b have 10 problems in common"):
        tl.Study({("m", "a"): samples, ("m", "b"): samples}).summary()
    run = run_of(cell_rows([1, 0]))
    assert tl.Study({"m": run, ("n", "a"): run.samples}).summary().attrs["caveats"] == []


def test_datasets_with_no_cell_in_common_have_no_average_columns():
    shown = tl.Study([run_of(cell_rows([1], 8)), run_of(cell_rows([1], 16), dataset="b")])._repr_html_()
    assert "there is no average" in shown
    assert "95% CI" not in shown


def test_pairing_two_different_rules_is_said():
    with pytest.warns(ThinklabWarning, match="rule operator of m is paired with the rule vllm of n"):
        tl.Study([run_of(cell_rows([1], 8)), run_of(cell_rows([1], 8, rule="vllm"), "n")]).compare()


def test_there_is_no_average_over_fewer_datasets():
    first = run_of(table(cell_rows([1, 0], 8), cell_rows([1, 0], 16), cell_rows([1, 1])))
    second = run_of(table(cell_rows([0, 0], 8), cell_rows([1, 0], 32)), dataset="b")
    with pytest.warns(ThinklabWarning) as caught:
        found = averages(first, second, run_of(first.samples, "lone"))
    assert found[["model", "thinking_budget", "accuracy"]].to_numpy().tolist() == [["m", 8, 0.25]]
    assert found[["difference", "difference_low"]].isna().all(axis=None)
    assert [str(warning.message) for warning in caught] == found.attrs["caveats"]
    assert codes(found.attrs["caveats"]) == ["run_lacking", "average_leaves_out", "baselines_differ"]
    for said in ("no average for 3 rows", "lone has no average over all datasets, because it has no run on b"):
        assert said in " ".join(found.attrs["caveats"])


@pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
def test_what_one_run_lacks_the_average_lacks(tmp_path):
    whole, right = run_of(cell_rows([1, 0] * 10)), np.ones(20, bool)
    assert averages(whole, run_of(cell_rows(right), dataset="b", complete=False))["ci_low"].isna().all()
    graded = np.arange(20) < 10
    ungraded = averages(whole, run_of(cell_rows(graded, graded=graded), dataset="b"))
    assert ungraded["accuracy"].item() == 0.75
    assert ungraded["ci_low"].item() == averages(whole, run_of(cell_rows(graded), dataset="b"))["ci_low"].item()
    assert ungraded["ci_high"].item() == averages(whole, run_of(cell_rows(right), dataset="b"))["ci_high"].item()
    votes = run_of(cell_rows([[1, 0, 0]]), dataset="b")
    assert averages(whole, votes)["pass_at_k"].isna().all()
    assert averages(whole, votes, k=1)["pass_at_k"].item() == pytest.approx((1 / 2 + 1 / 3) / 2)
    empty = tl.Study({"m": [whole, store(tmp_path / "empty", finished=0)]})
    assert empty.summary()["dataset"].tolist() == ["a"]
    assert "no figures yet" in empty._repr_html_()


def test_settings_and_columns_are_matched_by_value_and_probes_are_counted():
    def exits(settings, dataset):
        columns = {"rule": "exit", "probe_tokens": 50, "dataset": ["x", "y"]}
        return run_of(table(*(cell_rows([s == "3", 0], setting=s, **columns) for s in settings)), dataset=dataset)

    found = averages(exits("23", "a"), exits("32", "b"), by="dataset")
    assert found[["by_dataset", "setting", "accuracy", "total_tokens"]].to_numpy().tolist() == [
        [part, setting, part + setting == "x3", 1150] for part in "xy" for setting in "23"
    ]


def test_models_are_paired_within_each_dataset_and_never_across():
    """Ids and budgets are the same in both datasets, and the second model has its problems in another order."""
    easy, hard = np.arange(40) < 30, np.arange(10) < 2
    first = [run_of(cell_rows(easy, 8)), run_of(cell_rows(hard, 8), dataset="b")]
    second = [run_of(cell_rows(easy, 8)[::-1], "n"), run_of(cell_rows(~hard, 8, total_tokens=208), "n", "b")]
    study = tl.Study(first + second)
    found = study.compare()
    assert found["dataset"].tolist() == ["a", "b", "average"]
    assert found["difference"].tolist() == pytest.approx([0, 0.6, 0.3])
    assert found["total_tokens_difference"].tolist() == [0, 100, 50]
    rng, average = np.random.default_rng(0), found.iloc[2]
    # With its imagined loss, one dataset has 40 ties and a loss, and the other 8 gains and 3 losses.
    drawn = (-rng.beta(1, 40, 10**6) + 2 * rng.beta(8, 3, 10**6) - 1) / 2
    assert average["difference_low"] == pytest.approx(np.quantile(drawn, 0.025), abs=0.002)
    assert study.compare("n").iloc[2]["difference_high"] == pytest.approx(-average["difference_low"])
    with pytest.warns(ThinklabWarning, match="no difference on b, and so no average one"):
        assert tl.Study(first + second[:1]).compare()["dataset"].tolist() == ["a"]
    with pytest.raises(InputError, match="No two models can be paired"):
        tl.Study([first[0], second[1]]).compare()


def test_a_dict_gives_the_names():
    a, b = run_of(cell_rows([1]), "/models/mine/"), run_of(cell_rows([1]), "org/model", "b")
    assert list(tl.Study([a, b]).runs) == [("mine", "a"), ("org/model", "b")]
    study = tl.Study({"one": a, "two": [a, b], "three": {"c": a}, ("four", "d"): a.samples})
    assert list(study.runs) == [("one", "a"), ("two", "a"), ("two", "b"), ("three", "c"), ("four", "d")]
    for runs, message in [
        ([a, a], "Two runs are of mine on a"),
        ([], "at least one run"),
        ({"one": []}, "no run under 'one'"),
        ([a.samples], "no name for its model"),
        ({("m", "average"): a}, "macro average"),
        ({("m", "d", "x"): a}, "a model and a dataset"),
        ([5], "Expected a run"),
    ]:
        with pytest.raises(InputError, match=message):
            tl.Study(runs)


def test_a_notebook_shows_the_table_with_names_as_text():
    study = tl.Study({HOSTILE: {"<i>a": run_of(cell_rows([1, 0])), "b": run_of(cell_rows([1, 1]), dataset="b")}})
    shown = study._repr_html_()
    assert "<td>50.0</td><td>100.0</td><td>75.0</td>" in shown
    assert "<script>" not in shown
    assert "<i>" not in shown


def test_a_study_with_too_many_curves_for_a_chart_still_displays():
    rows = pd.concat([cell_rows([1, 0], 8, rule=f"rule {number}") for number in range(41)])
    shown = tl.Study([run_of(rows)])._repr_html_()
    assert ("<table" in shown, "<img" in shown) == (True, False)
