"""Early exits and confidence in the charts."""

import numpy as np
import pytest

import thinklab as tl
from tests.charts.helpers import KINDS, assert_apart_and_on_the_page, drawn
from tests.views.swept import EVERY, spent, with_exits
from thinklab.analysis import oracle
from thinklab.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")


@pytest.fixture(scope="module")
def run(demo, demo_data, tmp_path_factory):
    return with_exits(demo, demo_data, tmp_path_factory.mktemp("exits"))


def test_the_main_chart_joins_settings_counts_probes_and_adds_the_oracle(run):
    ax = drawn(run, oracle=True)
    [curve] = [line for line in ax.lines if line.get_label() == "sure"]
    expected = sorted(spent(run, rule="sure", setting=each, thinking_budget=None) for each in ("0.3", "0.99"))
    np.testing.assert_allclose(curve.get_xdata(), expected)
    [bound] = [line for line in ax.lines if line.get_gid() == "oracle"]
    np.testing.assert_allclose(bound.get_xydata(), oracle(run.samples)[["total_tokens", "accuracy"]])
    assert "oracle (needs the gold)" in [text.get_text() for text in ax.get_legend().get_texts()]
    assert "probes" in ax.get_xlabel()
    with pytest.raises(InputError, match="two budgets or more"):
        run.plot(oracle=True, rule="sure")


@pytest.mark.parametrize("kind", KINDS)
def test_every_chart_takes_an_exit(run, kind):
    ax = drawn(run, kind, rule="sure")
    assert ax.has_data()
    assert "Shown: sure" in ax.caption
    settings = {"heatmap": ["0.3, 64", "0.3, 96", "0.3", "0.99, 64", "0.99, 96", "0.99"]}.get(kind, ["0.3", "0.99"])
    if kind not in ("tokens", "lengths", "votes"):
        assert [label.get_text() for label in ax.get_xticklabels()] == settings


def test_every_setting_is_labelled_and_no_label_covers_another(run):
    ax = run.plot(style="paper")
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.texts] == ["0.3", "0.99", "1", "3"]
    assert_apart_and_on_the_page(ax.figure, ax.texts)


@pytest.mark.parametrize(("measure", "name"), [("logprob", "logprobs"), ("entropy", "entropies")])
def test_the_confidence_chart_shows_right_and_wrong_samples(run, measure, name):
    rows = run.samples.query("rule == 'operator' and thinking_budget == 64")
    lines = {line.get_label(): line for line in drawn(run, "confidence", measure=measure, thinking=64).lines}
    assert set(lines) == {"right", "wrong"}
    for label, own in (("right", rows[rows.correct]), ("wrong", rows[~rows.correct])):
        firsts = [getattr(run.completion(problem, thinking=64), name)[:2] for problem in own.problem_id]
        assert lines[label].get_xydata()[0] == pytest.approx([1.5, np.mean(firsts)], abs=1e-6)


def test_the_confidence_chart_shows_probes_and_names_what_is_lacking(run, demo, demo_data, tmp_path):
    right = run.samples.query("rule == 'operator' and thinking_budget.isna() and correct").problem_id
    first = np.mean([run.probes(problem).confidence[0] for problem in right])
    assert drawn(run, "confidence", measure="probes").lines[0].get_xydata()[0] == pytest.approx([EVERY, first])
    plain = tl.sweep(demo, demo_data[:1], thinking=[8], out=tmp_path, progress=False)
    for subject, options, said in [
        (plain, {}, "logprobs=True"),
        (plain, {"measure": "probes"}, "tl.EarlyExit"),
        (run.samples, {}, "needs the run"),
        (run, {"measure": "x"}, "measure is one of"),
    ]:
        with pytest.raises(InputError, match=said):
            tl.plot(subject, "confidence", **options)
