import numpy as np
import pytest
from scipy import stats

from tests.analysis.synthetic import as_run, cell_rows, table
from thinklab.analysis.comparison import compare
from thinklab.errors import InputError, ThinklabWarning
from thinklab.rules.base import Rule

pytestmark = pytest.mark.filterwarnings("error")


def test_the_difference_is_paired_by_problem():
    rng = np.random.default_rng(0)
    chance = rng.random((1000, 1))
    a, b = rng.random((1000, 4)) < 0.9 * chance, rng.random((1000, 2)) < chance
    shuffled = table(cell_rows(b), cell_rows(b, 16)).sample(frac=1, random_state=0)
    [row] = compare(as_run(table(cell_rows(a, 8), cell_rows(a))), as_run(shuffled)).itertuples()
    expected = stats.ttest_rel(b.mean(axis=1), a.mean(axis=1)).confidence_interval()
    assert (row.accuracy_a, row.accuracy_b, row.difference) == pytest.approx((a.mean(), b.mean(), b.mean() - a.mean()))
    assert (row.difference_low, row.difference_high) == pytest.approx(tuple(expected), abs=0.0015)


def test_only_common_problems_count_and_the_question_identifies_them():
    a = as_run(cell_rows([1, 0, 0]), questions={"p0": "x", "p1": "y", "p2": "z"})
    b = as_run(cell_rows([1, 0, 1]), questions={"p0": "other", "p1": "y", "p2": "x"})
    with pytest.warns(ThinklabWarning, match="2 common problems"):
        [row] = compare(a, b).itertuples()
    assert (row.problems, row.accuracy_a, row.difference) == (2, 0.5, 0)


def test_a_repeated_question_is_told_apart_by_its_id():
    run = as_run(cell_rows([1, 0]), questions={"p0": "x", "p1": "x"})
    assert compare(run, run)[["problems", "accuracy_a", "difference"]].iloc[0].tolist() == [2, 0.5, 0]


def test_settings_that_differ_are_named():
    a = as_run(cell_rows([1]), sampling={"temperature": 0.6}, versions={"numpy": "2"})
    b = as_run(cell_rows([1], rule="vllm"), sampling={"temperature": 1.0}, versions={"numpy": "3"})
    with pytest.warns(ThinklabWarning, match=r"sampling.temperature is 0.6 in a and 1.0 in b"):
        found = compare(a, b)
    assert found.attrs["settings"] == {"sampling.temperature": (0.6, 1.0), "rule": ("operator", "vllm")}


def test_notes_and_partial_runs_are_said():
    with pytest.warns(ThinklabWarning) as caught:
        found = compare(as_run(cell_rows([1]), note="Demo"), as_run(cell_rows([1]), complete=False))
    assert [str(warning.message) for warning in caught] == found.attrs["caveats"]
    assert [(note[:7], note.code) for note in found.attrs["caveats"]] == [
        ("Run a: ", "model_note"),
        ("Run b: ", "partial_run"),
    ]
    with pytest.warns(ThinklabWarning, match="^Both runs: Demo$"):
        compare(*[as_run(cell_rows([1]), note="Demo")] * 2)


def test_runs_that_cannot_be_paired():
    run = as_run(cell_rows([1]))
    for other, message in [
        (as_run(cell_rows([1]), questions={"p0": "another"}), "no problem in common"),
        (as_run(cell_rows([1], 8)), "no cell in common"),
        (as_run(cell_rows([1])[:0]), "no finished samples"),
        ("results/first", "load_run"),
    ]:
        with pytest.raises(InputError, match=message):
            compare(run, other)


def test_the_day_and_the_injected_text_are_named():
    def run(date, **settings):
        return as_run(cell_rows([1], 8), rules={"operator": Rule("operator")}, template_date=date, **settings)

    assert not compare(run("2026-01-01T09:00:00"), run("2026-01-01")).attrs["settings"]
    old, new = run("2026-01-01"), run("2026-01-02", injected={"operator": "\n</think>\n\n"})
    with pytest.warns(ThinklabWarning, match="settings differ"):
        assert compare(old, new).attrs["settings"] == {
            "inject.operator": ("</think>", "\n</think>\n\n"),
            "template_date": ("2026-01-01", "2026-01-02"),
        }


def test_what_only_a_later_release_records_is_no_difference():
    old = as_run(cell_rows([1]), opening={"opened": False})
    model = {"name": "Example-4B", "own_padding": ["\n", "\n\n"], "sequence_given": True}
    new = as_run(cell_rows([1]), model=model, opening={"opened": False, "xml_tool_calls": False})
    assert not compare(old, new).attrs["settings"]


def test_a_setting_that_is_only_a_hash_is_named_and_not_shown():
    runs = [as_run(cell_rows([1, 0]), model={"name": "m", "fingerprint": digit * 64}) for digit in "ab"]
    with pytest.warns(ThinklabWarning, match=r"differ: model.fingerprint has changed\.$"):
        assert compare(*runs).attrs["settings"] == {"model.fingerprint": ("a" * 64, "b" * 64)}
