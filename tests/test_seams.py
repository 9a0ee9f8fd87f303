"""A rule, a grader, a server and a model family are each added in one place, as docs/architecture.md says."""

import json

import pandas as pd
import pytest

import thinklab as tl
from tests.engine.scripted import saying
from thinklab.analysis import summarize
from thinklab.budgets import servers
from thinklab.budgets.mechanisms import MECHANISMS, Inject
from thinklab.budgets.rules import rule_spelled
from thinklab.engine.config import Family, parse_config
from thinklab.engine.models import FAMILIES
from thinklab.errors import InputError
from thinklab.grading.base import Grade, Grader, Kind, NotGraded
from thinklab.grading.kinds import KINDS
from thinklab.server import running
from thinklab.shipped import DEMO_MODEL

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
DATA = tl.Dataset([tl.Problem("p", "Hi", "42", metadata={"level": 3})], prompt="{question}")


@pytest.fixture
def sweep(tmp_path):
    return lambda model, data=DATA, **grid: tl.sweep(
        model, data, **{"thinking": [None]} | grid, out=tmp_path, progress=False
    )


def test_a_rule_and_its_server_are_a_row_each(sweep, monkeypatch):
    monkeypatch.setitem(MECHANISMS, "acme", Inject(counts_opener=False, around_marker=("\n", "")))
    acme = servers.Server("acme", "Acme", (servers.BudgetFields("acme", ("reasoning.max_tokens",)),))
    monkeypatch.setattr(servers, "_TABLE", [*servers._TABLE, acme])
    run = sweep(saying("<think>123456</think>42"), rules="acme", thinking=[2], max_tokens=20)
    assert [span.text for span in run.completion("p", thinking=2).spans][:3] == ["<think>", "12", "\n</think>"]
    assert run.recommend().request["reasoning"] == {"max_tokens": 2}
    own = sweep(
        saying("<think>123456</think>42"), rules=tl.Rule("acme", inject="!</think>"), thinking=[2], max_tokens=20
    )
    assert "The server itself must be set to inject '!</think>'." in own.recommend().notes


def test_a_server_with_its_own_name_for_a_known_rule(sweep, monkeypatch):
    pytest.importorskip("fastapi")
    acme = servers.Server("acme", "Acme", (servers.BudgetFields("sglang", ("reasoning_max_tokens",)),), no_top_k=0)
    monkeypatch.setitem(servers.SERVERS, "acme", acme)
    with running(saying("<think>" + "123456789" * 8 + "</think>42")) as url:
        model = tl.connect(url, tokenizer="demo", server="acme", chat_only=True)
        [row] = sweep(model, thinking=[5]).samples.itertuples()
        assert [(each.field, each.verdict) for each in tl.audit(model).findings] == [
            ("reasoning_max_tokens", "enforced")
        ]
    assert (row.rule, row.thinking_tokens, row.thinking_end) == ("sglang", 5, "budget")


def test_a_new_family_with_a_sliding_window_is_refused(monkeypatch):
    monkeypatch.setitem(FAMILIES, "mistral", Family("Mistral", {"sliding_window": 4096}, lambda values: {}))
    raw = json.loads((DEMO_MODEL / "config.json").read_text()) | {"model_type": "mistral", "layer_types": None}
    raw.pop("sliding_window", None)
    assert parse_config(raw | {"sliding_window": None}, "mine").family == "mistral"
    for window in ({}, {"sliding_window": 4}):
        with pytest.raises(InputError, match="sliding-window"):
            parse_config(raw | window, "mine")


def test_a_kind_of_problem_is_a_row(sweep, monkeypatch):
    backwards = Kind("{question} Backwards!", lambda response, gold: Grade(response.text[::-1] == gold, response.text))
    monkeypatch.setitem(KINDS, "backwards", backwards)
    data = tl.load_dataset([{"question": "Hi", "answer": answer, "kind": "backwards"} for answer in ("24", "42")])
    assert sweep(saying("<think>1</think>42"), data).samples.correct.tolist() == [True, False]


def test_a_grader_sees_the_problem_and_can_decline(sweep):
    class ByLevel(Grader):
        def grade(self, problem, response):
            if response.truncated:
                raise NotGraded("was cut", "no verdict on a cut response")
            return Grade(response.text == str(14 * problem.metadata["level"]), response.text)

    with pytest.warns(tl.ThinklabWarning, match="1 was cut"):
        run = sweep(saying("<think>1</think>42"), grader=ByLevel(), thinking=[4, None], rules="truncate", max_tokens=9)
    assert run.settings["grader"] == "ByLevel"
    assert run.samples.correct.tolist() == [False, True]


def test_a_table_knows_its_rules_whatever_they_are_called(sweep):
    rules = [tl.Rule("wait", label="first"), tl.Rule("vllm", label="off")]
    run = sweep(saying("<think>1</think>42"), rules=rules, thinking=[2, 8], max_tokens=20)
    summary = summarize(run.samples[run.samples["sample"] == 0])
    assert summary.loc[summary.baseline, "rule"].tolist() == ["off"]
    pd.testing.assert_frame_equal(summary, run.summary())


def test_only_a_default_label_spells_a_rule():
    for rule in (
        tl.Rule("off"),
        tl.Rule("wait", waits=3),
        tl.Rule("operator", inject="(a, b)\n"),
        tl.Rule("vllm", inject=[1]),
    ):
        assert rule_spelled(rule.label) == rule
    assert not any(
        map(rule_spelled, ["off(ish)", "wait(", "truncate(d) early", "wait(waits=0)", "wait(waits=exit())", "", "\0"])
    )


@pytest.mark.parametrize("pair", [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("◁think▷", "◁/think▷")])
def test_grading_leaves_out_the_thinking_under_the_markers_given(pair):
    assert tl.grade(rf"{pair[0]}\boxed{{1}}{pair[1]}So 2.", "2", think_end=pair[1]).correct
    assert tl.grade(rf"{pair[0]}\boxed{{2}}", "2", think_end=pair[1]).predicted is None
    assert tl.grade(rf"{pair[0]}\boxed{{2}}", "2").correct == (pair[0] != "<think>")
    assert tl.grade(r"\boxed{1} END So 2.", "2", think_end="END").correct


def test_a_models_own_markers_decide_in_a_sweep(sweep):
    model = saying(r"<r>1</r>\boxed{42}, and no <think> here.", think_start="<r>", think_end="</r>")
    run = sweep(model, rules="qwen", thinking=[50], max_tokens=80)
    assert run.samples.correct.all()
    assert run.recommend().request["two_calls"]["append_if_still_thinking"].endswith("\n</r>\n\n")
