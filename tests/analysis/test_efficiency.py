import numpy as np
import pytest

from tests.analysis import truths
from tests.analysis.synthetic import cell_rows, reasoner, table
from thinklab.analysis import efficiency, summarize
from thinklab.errors import InputError, ThinklabWarning

pytestmark = pytest.mark.filterwarnings("error")


def scoring(percent, *cell, **columns):
    return cell_rows(np.arange(100) < percent, *cell, **columns)


CURVE = table(scoring(20, 0), scoring(60, 400), scoring(80))  # at 100, 500 and 1,100 tokens


@pytest.mark.parametrize(
    ("tokens", "area"),
    [(None, (10 + 160 + 420) / 1100), ((100, 500), 0.4), ((300, 800), (100 + 195) / 500), (2100, (590 + 800) / 2100)],
)
def test_the_area_is_the_mean_accuracy_over_its_range(tokens, area):
    row = efficiency(CURVE, tokens).iloc[0]
    assert row["area"] == pytest.approx(area)
    assert row["area_low"] < area < row["area_high"]


def test_the_tokens_needed_are_read_off_the_curve():
    row = efficiency(CURVE).iloc[0]
    assert (row["target"], row["tokens_needed"], row["tokens_to"]) == pytest.approx((0.76, 980, 1100))
    assert row["reached_by"] == "operator, thinking unlimited"
    assert 500 < row["tokens_needed_low"] < 980 < row["tokens_needed_high"] <= 1100
    assert efficiency(CURVE, share=0.5)["tokens_needed"].item() == pytest.approx(300)
    assert efficiency(CURVE, share=0.1)["tokens_needed"].item() == pytest.approx(100)


def test_each_rule_has_a_curve_and_probes_count():
    exits = [scoring(80, None, None, "exit", setting=setting, total_tokens=300, probe_tokens=50) for setting in "23"]
    found = efficiency(table(CURVE, scoring(30, None, None, "off"), *exits)).set_index("rule")
    assert found["tokens_needed"].to_dict() == pytest.approx({"operator": 980, "off": np.inf, "exit": 350})
    assert repr(found[["thinking_budget"]]).split()[2:] == ["operator", "all", "off", "off", "exit", "unlimited"]


def test_the_baseline_under_another_rules_label_is_not_uncertain_against_itself():
    other = scoring(80, None, None, "other", total_tokens=1101)
    samples = table(CURVE, CURVE.assign(rule="vllm"), scoring(80, None, None, "wait"), other, scoring(80, 1000))
    summary = summarize(samples)
    exact = summary.query("difference_low == 0 and difference_high == 0")
    assert exact["cell"].tolist() == ["operator, thinking unlimited", "vllm, thinking unlimited"]
    ends = efficiency(samples[: 2 * len(CURVE)])["tokens_needed_high"]
    assert ends[0] == ends[1] < np.inf


def test_by_splits_the_problems_and_the_order_of_rows_does_not_matter():
    samples = reasoner(problems=60, samples=2)
    split = efficiency(samples.sample(frac=1, random_state=0), 800, by="level").set_index("level")
    alone = efficiency(samples[samples["level"] == 3], 800).iloc[0]
    figures = ["area", "area_low", "target", "tokens_needed", "tokens_needed_high"]
    assert split.loc[3, figures].tolist() == pytest.approx(alone[figures].tolist())


def test_unfinished_runs_and_a_baseline_that_is_never_right():
    with pytest.warns(ThinklabWarning, match="Partial run"):
        assert efficiency(CURVE.assign(partial_run="counted without interval"))["area_low"].isna().all()
    with pytest.warns(ThinklabWarning, match="Ungraded"):
        unsure = efficiency(CURVE.assign(graded=CURVE.index % 2 == 0))
    assert unsure["area_low"].item() < efficiency(CURVE)["area_low"].item() - 0.1
    assert efficiency(CURVE.assign(correct=False))["tokens_needed"].isna().all()


@pytest.mark.parametrize("options", [{"tokens": (5, 5)}, {"tokens": "all"}, {"tokens": (1, 2, 3)}, {"share": 95}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        efficiency(CURVE, **options)


def test_the_intervals_hold_the_truth():
    assert min(truths.curves(20, seed=0, problems=60).values()) >= 0.95
