"""A rule that is only one registered class works everywhere. This one puts the cut off to the end of a line."""

import inspect
import json
import pickle
from dataclasses import replace
from functools import partial
from typing import ClassVar

import pytest

import thinklab as tl
from tests.engine.scripted import saying
from tests.server.helpers import client_of
from thinklab.core.cell import Cell
from thinklab.core.checks import whole_number
from thinklab.errors import InputError
from thinklab.rules.base import RULES, as_rule, rule_spelled, rule_titles
from thinklab.rules.injection import Injection
from thinklab.server import running
from thinklab.views.charts import save_chart
from thinklab.views.report import write_report

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
DATA = tl.Dataset([tl.Problem(name, "Hi", "42") for name in "abc"], prompt="{question}")


class LineEnd(Injection):
    kind = "line_end"
    summary, budget_phrase = "the thinking may finish its line", "thinking limited to about {tokens}"
    options: ClassVar = {"grace": partial(whole_number, least=1)}
    grace = 8

    def policy(self, free, thinking, state):
        return replace(super().policy(free, thinking, state), postpone=self._to_line_end)

    def _to_line_end(self, policy, tokens, cut):
        latest = cut + self.grace
        while cut < latest and cut <= len(tokens) and "\n" not in policy.vocabulary.decode(tokens[cut - 1 : cut]):
            cut += 1
        return cut


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RULES, LineEnd.kind, LineEnd)
        yield


@pytest.fixture(scope="module")
def model():
    return saying(lambda turn: "42"[len(turn.partition("</think>")[2]) :] if "</think>" in turn else _thinking(turn))


def _thinking(turn):
    return "<think>123\n123456789\n123456789</think>"[len(turn) :]


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder, rules = tmp_path_factory.mktemp("run"), ["operator", {"kind": "line_end", "grace": 3}]
    tl.sweep(model, DATA, rules=rules, thinking=[3, 7, None], max_tokens=60, out=folder, progress=False)
    return tl.load_run(folder)


def test_it_is_a_value_like_any_rule():
    rule = tl.Rule("line_end", grace=3)
    assert rule.label == "line_end(grace=3)"
    assert as_rule(json.loads(json.dumps(rule.to_json()))) == pickle.loads(pickle.dumps(rule)) == rule
    assert rule_spelled(rule.label) == eval(f"tl.{rule!r}") == rule != tl.Rule("line_end", label=rule.label)
    with pytest.raises(InputError) as refusal:
        tl.Rule("line_end", grace=True)
    assert refusal.value.field == "grace"


def test_the_documented_options_are_in_the_signature_and_read_as_they_were_given():
    names = ["waits", "wait_text", "line_break", "count_prompt"]
    assert set(names) < inspect.signature(tl.Rule).parameters.keys()
    for kind in ("operator", "wait", "processor"):
        assert [getattr(tl.Rule(kind), name) for name in names] == [None, None, False, False]
    assert tl.Rule("wait", waits=3).waits == 3


def test_its_cells_are_forks_that_equal_direct_requests(run, model):
    rule = run.rules["line_end(grace=3)"]
    for budget, thinking in {3: "123", 7: "123\n12345"}.items():
        [direct] = model.generate("Hi", rule=rule, reasoning_max_tokens=budget, max_tokens=60)
        assert (direct.thinking, direct.reply) == (thinking, "42")
        assert run.completion("a", thinking=budget, rule=rule) == direct
    assert sum(branch.parent < 0 for branch in run.record("a").branches) == 1


def test_its_recommended_request_gives_the_cell_also_when_served(run, model):
    request = run.recommend(0.9, rule="line_end(grace=3)").request
    assert (request["rule"], request["reasoning_max_tokens"]) == ({"kind": "line_end", "grace": 3}, 3)
    assert model.generate("Hi", **request)[0].thinking == "123"
    with running(model) as url, client_of(url) as client:
        messages = [{"role": "user", "content": "Hi"}]
        answer = client.chat.completions.create(model=model.name, messages=messages, extra_body=request)
    assert answer.choices[0].message.reasoning_content.strip() == "123"


def test_tables_charts_and_reports_name_it(run, tmp_path):
    assert "line_end(grace=3), thinking 7" in set(run.summary().cell)
    assert save_chart(run, tmp_path / "chart.svg")
    write_report(run, tmp_path / "report.html")
    assert "the thinking may finish its line" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("rule", "budgets", "names"),
    [
        (
            tl.Rule("vllm"),
            (1024, 1),
            ("vllm, thinking 1024, response 1", "1,024", "thinking 1,024, response 1, vLLM's cut",
             "thinking limited to 1,024 tokens and the response limited to 1 token (vLLM's cut)"),
        ),
        (
            tl.Rule("vllm"),
            (None, None),
            ("vllm, thinking unlimited", "unlimited", "thinking unlimited, response unlimited, vLLM's cut",
             "unlimited thinking"),
        ),
        (
            tl.Rule("off"),
            (None, None),
            ("off", "no thinking", "no thinking, response unlimited", "thinking turned off"),
        ),
        (tl.Effort("low"), (None, None), ("effort low", "low", "effort low, response unlimited", "effort set to low")),
        (
            tl.Prompted(template_argument="n"),
            (64, None),
            ("prompted, thinking 64", "64", "stated budget 64, response unlimited, budget in the prompt",
             "a prompt that states a thinking budget of 64 tokens (budget in the prompt)"),
        ),
    ],
)  # fmt: skip
def test_the_names_of_a_cell(rule, budgets, names):
    cell = Cell(rule.label, *budgets, rule.settings[0])
    assert rule.describe(cell, name_rule=True, name_response=True) == names


def settled(probes, setting):
    return True


TITLES = {
    "hard cut": tl.Rule("operator"),
    "hard cut with the bare marker": tl.Rule("operator", inject="</think>"),
    "hard cut with 1 line break before and 2 line breaks after the marker": tl.Rule(
        "operator", inject="\n</think>\n\n"
    ),
    "vLLM's cut with “Time is up.” before the marker": tl.Rule("vllm", "\nTime is up."),
    "budget forcing with 1 wait and “Hmm”": tl.Rule("wait", waits=1, wait_text="Hmm"),
    "agreement exit with a check every 16 tokens": tl.EarlyExit("agreement", 2, every=16),
    "settled exit with probes of 4 tokens": tl.EarlyExit(settled, 1, probe_tokens=4),
    "mine": tl.Rule("operator", inject="</think>", label="mine"),
    "my exit": tl.EarlyExit("agreement", 2, every=16, label="my exit"),
}


@pytest.mark.parametrize("title", TITLES)
def test_a_rule_has_a_name_in_words_also_once_it_is_stored(title):
    assert TITLES[title].title == as_rule(TITLES[title].to_json()).title == title


def test_rules_whose_words_are_the_same_keep_their_labels():
    rules = [tl.Rule("operator", " Stop."), tl.Rule("operator", "Stop."), tl.Rule("off")]
    assert list(rule_titles(rules).values()) == [rules[0].label, rules[1].label, "no thinking"]
