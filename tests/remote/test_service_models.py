"""The switches and levels of particular services and models."""

import pytest

import thinklab as tl
from tests.remote.hosted import (
    LEVELS,
    THINKING,
    AdaptiveClaude,
    DeepSeek,
    Gemini,
    OpenAI,
    OpenRouter,
)
from tests.remote.paid import CLAUDE_EFFORT, EFFORT, connect, requests_of
from tests.remote.paid import paid_sweep as paid_sweep
from thinklab.errors import BackendError, InputError
from thinklab.remote.endpoint import Endpoint

pytestmark = pytest.mark.filterwarnings("error::thinklab.errors.ThinklabWarning", "ignore:The seed was left out")


@pytest.mark.parametrize(
    ("service", "options", "effort"),
    [
        (AdaptiveClaude, {"model": "claude-opus-4-7", "server": "hosted", "budget_field": None}, CLAUDE_EFFORT),
        (AdaptiveClaude, {"model": "thinker"}, CLAUDE_EFFORT),
        (AdaptiveClaude, {"model": "thinker", "extra_body": {"thinking": {"type": "adaptive"}}}, CLAUDE_EFFORT),
        (DeepSeek, {"model": "deepseek-v4-pro", "server": "hosted"}, tl.Effort(["low", "high"])),
        (DeepSeek, {"extra_body": {"thinking": {"type": "enabled"}}}, tl.Effort(["low", "high"])),
    ],
)
def test_levels_and_off_work_on_claude_and_deepseek_and_so_do_their_requests(service, options, effort, sweep):
    expected = {("effort", "low"): LEVELS["low"], ("effort", "high"): THINKING, ("off", None): 0}
    with service(key="sk-0123456789") as server:
        model = connect(server, api_key=server.key, **options)
        run = sweep(model, 1, rules=[effort, "off"], thinking=None)
        sent = [body for body, *_ in server.billed]
        assert sorted(run.samples.thinking_tokens) == sorted(expected.values())
        for cell, request in requests_of(run).items():
            assert request in [{n: body[n] for n in body.keys() - {"model", "messages", "seed"}} for body in sent]
            assert model.generate("Say 7.", **request)[0].thinking_tokens == expected[cell]


def test_a_claude_that_takes_no_budget_says_what_it_takes_before_anything_is_paid(sweep):
    with AdaptiveClaude(key="sk-0123456789") as server:
        with pytest.raises(BackendError, match=r"server='hosted' and model="):
            connect(server, api_key=server.key)
        with pytest.raises(BackendError, match=r"takes no budget.*Effort.*output_config\.effort"):
            sweep(connect(server, api_key=server.key, model="thinker"), thinking="auto")
    assert not server.billed


def test_anthropic_is_not_sent_the_level_that_it_ignores(sweep, monkeypatch):
    monkeypatch.setattr(Endpoint, "remote_host", "api.anthropic.com")
    with AdaptiveClaude() as server, pytest.raises(InputError, match=r"field='output_config\.effort'"):
        sweep(tl.connect(server.url, server="hosted", model="claude-opus-4-7"), rules=EFFORT, thinking=None)


def test_deepseeks_weights_on_another_service_do_not_get_deepseeks_switch(sweep):
    with OpenAI(models=["deepseek-ai/DeepSeek-V3.2"]) as server:
        sweep(tl.connect(server.url, server="hosted"), 1, rules="off", thinking=None)
    assert server.posts[-1]["reasoning_effort"] == "none"


def test_gemini_3_has_no_off(sweep):
    with Gemini(models=["models/gemini-3-flash"]) as server, pytest.raises(InputError, match="cannot be turned off"):
        sweep(connect(server), rules=[EFFORT, "off"], thinking=None)
    assert not server.posts


@pytest.mark.parametrize(
    ("options", "grid", "why"),
    [
        ({}, {}, r"takes no thinking budget.*Effort\(\['low', 'high'\]\)"),
        ({"server": "hosted", "model": "thinker:nitro"}, {}, "takes no thinking budget"),
        ({}, {"rules": tl.Effort(["low", "medium"], "reasoning.effort"), "thinking": None}, "no level 'medium'"),
        ({"server": "hosted", "model": "thinker", "budget_field": None}, {"rules": EFFORT, "thinking": None}, "medium"),
        ({}, {"rules": "off", "thinking": None}, "cannot be turned off"),
        ({}, {"rules": tl.Effort(["none", "low"]), "thinking": None}, "cannot be turned off"),
    ],
)
def test_what_the_list_says_that_a_model_cannot_honour_is_refused(options, grid, why, sweep):
    with OpenRouter(cards={"reasoning": {"mandatory": True, "supported_efforts": ["high", "low"]}}) as server:
        for dry_run in (True, False):
            with pytest.raises(InputError, match=why):
                sweep(connect(server, **options), dry_run=dry_run, **grid)
    assert not server.posts


def test_a_model_that_lists_no_levels_has_none_and_a_tokenizer_of_its_name_leads_to_no_probe(sweep):
    with (
        OpenRouter(models=["demo"], cards={"reasoning": {"mandatory": False}}) as server,
        pytest.raises(InputError, match=r"no level 'low'.*truncate"),
    ):
        sweep(tl.connect(server.url), rules=EFFORT, thinking=None)
    assert not server.posts


def test_a_listed_model_that_thinks_only_on_request_has_an_unlimited_cell_that_thinks(sweep):
    card = {"mandatory": False, "default_enabled": False, "supports_max_tokens": True, "supported_efforts": None}
    with OpenRouter(cards={"reasoning": card}, thinks_by_default=False) as server:
        rules = ["operator", "off", tl.Effort(["medium"], "reasoning.effort")]
        run = sweep(model := connect(server), 1, rules=rules, thinking=[64, None])
        assert sorted(run.samples.thinking_tokens) == [0, 64, LEVELS["medium"], THINKING]
        assert (unlimited := requests_of(run)["operator", None])["reasoning"] == {"enabled": True}
        assert model.generate("Say 7.", **unlimited)[0].thinking_tokens == THINKING


def test_an_ignored_level_is_noticed(sweep):
    with OpenRouter() as server, pytest.raises(BackendError, match="different levels gave identical"):
        sweep(connect(server), rules=EFFORT, thinking=None)


def test_off_is_really_off_or_stops_the_run(sweep):
    with Gemini(kept=lambda budget: max(budget, 128)) as server, pytest.raises(BackendError, match="does not turn off"):
        sweep(connect(server), rules="off", thinking=None)
    assert len(server.billed) == 1
