"""Levels of effort and stated budgets in the charts."""

import io

import pytest

import thinklab as tl
from tests.charts.helpers import KINDS, drawn
from tests.views.swept import LEVELS, with_levels, with_levels_and_budgets
from thinklab.errors import InputError
from thinklab.views.charts import save_chart

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return with_levels_and_budgets(tmp_path_factory.mktemp("mixed"))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return with_levels(tmp_path_factory.mktemp("alone"), tl.Effort(LEVELS))


@pytest.mark.parametrize(("kind", "column"), [("tokens", "total_tokens"), ("budget", "thinking_tokens")])
def test_levels_form_one_curve_at_their_measured_tokens_beside_the_cuts(mixed, kind, column):
    ax = drawn(mixed, kind, response=None)
    rows = mixed.summary().query("rule == 'effort' and response_budget.isna()").sort_values(column)
    lines = {line.get_label(): line for line in ax.lines}
    assert {"hard cut", "asked"} <= lines.keys()
    assert lines["effort"].get_xydata().tolist() == rows[[column, "accuracy"]].to_numpy().tolist()
    labels = {text.get_text(): text.xy[0] for text in ax.texts if text.get_text() in LEVELS}
    assert labels == dict(zip(rows["setting"], rows[column], strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_every_chart_of_levels_alone_names_them_as_text(alone, kind):
    ax = drawn(alone, kind)
    ax.figure.savefig(io.BytesIO(), format="png", dpi=40)  # which fails on a level that is read as mathematics
    if kind not in ("tokens", "lengths", "votes"):
        assert [label.get_text() for label in ax.get_xticklabels()] == LEVELS


def test_a_chart_takes_a_setting(mixed):
    ax = drawn(mixed, "votes", setting=["terse", "deep"])
    assert {line.get_label() for line in ax.lines} >= {"k samples at terse", "k samples at deep"}
    with pytest.raises(InputError, match="not among the settings of the rule effort: 'terse'"):
        save_chart(mixed, io.BytesIO(), "lengths", rule="effort", setting="low")
