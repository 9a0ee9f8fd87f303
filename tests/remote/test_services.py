"""Hosted chat services, which have no tokenizer and bill each request."""

import threading
import warnings

import openai
import pytest

import thinklab as tl
from tests.remote.hosted import (
    LEVELS,
    REPLY,
    THINKING,
    Anthropic,
    DashScope,
    Gemini,
    OpenAI,
    OpenRouter,
)
from tests.remote.paid import EFFORT, connect, lengths, requests_of
from tests.remote.paid import paid_sweep as paid_sweep
from tests.remote.standin import DROP
from tests.rules.helpers import warns
from thinklab.cli import main
from thinklab.errors import BackendError, InputError
from thinklab.remote.http import Pool

pytestmark = pytest.mark.filterwarnings("error::thinklab.errors.ThinklabWarning", "ignore:The seed was left out")


@pytest.mark.parametrize("service", [OpenRouter, DashScope, Gemini, Anthropic])
def test_a_sweep_has_the_billed_tokens_and_its_request_works_in_the_openai_client(service, sweep, tmp_path):
    with service() as server:
        model = connect(server)
        grid = {"rules": ["operator", "off"], "thinking": [1024, 1500, None]}
        planned = sweep(model, dry_run=True, **grid)
        assert not server.posts
        run = sweep(model, **grid)
        assert planned.paid_requests == len(server.billed) == len(run.samples) == 8
        assert "8 paid requests" in repr(planned)
        assert len(server.posts) - len(server.billed) == (service in (DashScope, Gemini))  # one refusal, for free
        assert run.samples.total_tokens.sum() == sum(thinking + reply for _, thinking, reply in server.billed)
        assert run.cost.generated_tokens == run.samples.total_tokens.sum()
        assert lengths(run) == sorted(counts[1:] for counts in server.billed)
        assert set(run.samples.prompt_tokens) == {server.usage(1, 1)["prompt_tokens"]}
        assert ("estimated" in run.settings["note"]) == (service is Anthropic)
        ends = run.samples.groupby(["rule", "thinking_budget"], dropna=False).thinking_end.first()
        assert ends.tolist() == ["off", "budget", "budget", "natural"]
        assert run.samples.correct.tolist() == (run.samples.rule != "off").tolist()

        best = tl.load_run(tmp_path / "run").recommend(tolerance=0.99)
        streams = {"stream": True} if "stream=True" in str(best) else {}
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        messages = [{"role": "user", "content": "Say 7."}]
        list(client.chat.completions.create(model="thinker", messages=messages, extra_body=best.request, **streams))
        expected = min(best.thinking_budget or THINKING, THINKING) * (best.rule != "off")
        assert server.billed[-1][1] == expected
        assert model.generate("Say 7.", **best.request)[0].thinking_tokens == expected
    assert best.inject is None


def test_until_pays_for_a_pilot_once_and_for_no_cell_that_is_ruled_out(sweep):
    grid = {"rules": ["operator", "off"], "thinking": [1100, None]}
    with OpenRouter() as server:
        model = connect(server)
        sweep(model, 10, **grid)
        paid = len(server.billed)
        planned = sweep(model, 200, dry_run=True, **grid)
        assert planned.expected_tokens == pytest.approx(19 * sum(sum(counts[1:]) for counts in server.billed), abs=1)
        run = sweep(model, 200, until=0.1, **grid)
    off, cut, baseline = run.summary()["problems"].sort_values()
    assert (run.recommend().certified, run.recommend().thinking_budget) == (True, 1100)
    assert off < cut == baseline < 200
    assert len(server.billed) == len(tl.load_run(run.path).samples) < paid + len(run.samples)


def test_the_recommended_budget_is_in_the_services_field_with_only_the_sampling_that_was_given(sweep):
    with OpenRouter() as server:
        run = sweep(connect(server), 60, top_k=20, presence_penalty=1.5, max_tokens=4000)
    asked = {"max_tokens": 4000, "top_k": 20, "presence_penalty": 1.5}
    assert run.recommend(tolerance=0.1).request == asked | {"reasoning": {"max_tokens": 1100}}
    assert {name for body in server.posts for name in body} == {"model", "messages", "seed", "reasoning", *asked}
    assert run.settings["sampling"] == {"top_k": 20, "presence_penalty": 1.5}
    with pytest.raises(InputError, match="holds only for the service"):
        run.recommend(server="vllm")


def test_levels_go_into_the_request_and_hidden_thinking_is_counted(sweep, tmp_path):
    with OpenAI() as server:
        run = sweep(tl.connect(server.url), 60, rules=EFFORT, thinking="auto")
    assert run.samples.groupby("setting").thinking_tokens.max().to_dict() == {n: LEVELS[n] for n in EFFORT.levels}
    assert len(server.posts) == len(server.billed) + 1
    request = tl.load_run(tmp_path / "run").recommend(tolerance=0.1).request
    assert request == {"max_completion_tokens": 32768, "reasoning_effort": "medium"}


def test_a_dotted_level_stands_beside_budgets_in_every_view(sweep, tmp_path):
    with OpenRouter() as server:
        rules = ["operator", tl.Effort(["low", "high"], "reasoning.effort"), tl.Prompted("{question} In {budget}.")]
        run = sweep(model := connect(server), rules=rules, prompt="{question}")
        assert model.generate("Say 7.", **requests_of(run)["effort", "low"])[0].thinking_tokens == LEVELS["low"]
    assert {"effort": "low"} in [body.get("reasoning") for body in server.posts]
    assert [body.get("reasoning") for body in server.posts if "In 64." in str(body)] == [None, None]
    out = run.completion("p0", thinking=64, rule="operator")
    assert (out.token_ids, out.thinking.count(" hm"), out.reply) == ([], 63, "So the answer is \\boxed{0}.")
    assert [span.kind for span in out.spans] == ["thinking", "reply"]
    run.report(tmp_path / "report.html")
    assert "reasoning.max_tokens" in (tmp_path / "report.html").read_text()
    for kind in ("tokens", "budget", "difference", "lengths", "spread", "outcomes", "problems"):
        assert run.plot(kind).has_data()
    assert "hm hm" in run.explore().trace.value


@pytest.mark.parametrize("service", [DashScope, Anthropic])
def test_where_thinking_is_off_by_default_every_rule_but_off_turns_it_on(service, sweep):
    rules = [tl.Prompted("{question} Be brief: {budget}."), "truncate", "off"]
    with service() as server:
        run = sweep(connect(server), 1, rules=rules, thinking=[4000, None], prompt="{question}")
        for request in requests_of(run).values():
            assert any(request.items() <= body.items() for body in server.posts)
    assert run.samples.groupby("rule").thinking_tokens.min().to_dict() == {
        "prompted": THINKING,
        "truncate": THINKING,
        "off": 0,
    }


def test_a_limit_that_leaves_out_the_thinking_stops_the_truncate_rule_alone(sweep):
    with DashScope() as server:
        with pytest.raises(BackendError, match="Leave out the truncate rule"):
            sweep(connect(server), rules="truncate", thinking=[64])
        assert len(server.billed) == 1
        with warns("past_limit"):
            run = sweep(connect(server), thinking=[None], max_tokens=64)
    assert set(run.samples.total_tokens) == {THINKING + REPLY}


def test_a_stopped_run_pays_for_no_row_twice_and_the_dry_run_knows(sweep):
    def fails(_, body):
        return len(server.billed) == 4 and body and (402, {"error": {"message": "no credit"}}, {})

    with OpenRouter(fault=fails) as server:
        with pytest.raises(BackendError, match="no credit"):
            sweep(connect(server, concurrency=1))
        before = server.billed
    warnings.filterwarnings("ignore", "the run's server has moved")
    with OpenRouter() as server:
        assert sweep(connect(server), dry_run=True).paid_requests == 2
        run = sweep(connect(server))
        assert len(server.posts) == 2
        assert lengths(run) == sorted(counts[1:] for counts in before + server.billed)
        assert all(run.completion(row.problem_id, 0, row.thinking_budget).thinking for row in run.samples.itertuples())
        more = {"rules": ["operator", "truncate"], "thinking": [0, 64], "samples": 2}
        planned, server.requests = sweep(connect(server), dry_run=True, **more), []
        rows = sweep(connect(server), **more).samples
    assert planned.paid_requests == len(server.posts) == 10
    assert set(rows[rows.rule == "truncate"].thinking_end) == {"unfinished"}


@pytest.mark.parametrize(
    "failure", [(500, {}, {}), (200, {"choices": []}, {}), (400, {"error": "filtered"}, {})], ids=str
)
def test_a_failure_waits_for_the_requests_that_are_being_paid_for(failure, sweep, monkeypatch):
    failed, finish = threading.Event(), Pool.poll

    def poll(pool):
        ended = finish(pool)
        if any(isinstance(answer, Exception) for _, answer in ended):
            failed.set()
        return ended

    def fault(_, body):
        if body and "Say 12." in str(body):
            return failure
        if body and "Say 13." in str(body):  # it is answered only after the client has seen the failure
            failed.wait(10)
        return None

    monkeypatch.setattr(Pool, "poll", poll)
    warnings.filterwarnings("ignore", "requests were sent again|the run's server has moved")
    with OpenRouter(fault=fault) as server:
        with pytest.raises(BackendError, match="began 'Say 12" if failure[0] == 400 else "tries"):
            sweep(connect(server), 3, thinking=[64])
        paid = len(server.billed)
    with OpenRouter() as server:
        assert sweep(connect(server), 3, thinking=[64]).complete
    assert (paid, len(server.posts)) == (2, 1)


def test_a_request_that_may_have_been_billed_is_sent_again_only_twice_and_that_is_told(sweep):
    with (
        OpenRouter(fault=lambda _, body: body and DROP) as server,
        pytest.warns(tl.ThinklabWarning, match=r"sent again \(2 in all\)"),
        pytest.raises(BackendError, match="3 tries"),
    ):
        sweep(connect(server))
    assert len(server.posts) == 3


def test_a_sweep_says_how_many_paid_requests_it_will_send(sweep, capsys):
    with OpenRouter() as server:
        sweep(connect(server), thinking=[64])
        sweep(connect(server), progress=True)
    assert "Paid requests to send: 4\n" in capsys.readouterr().err


def test_a_tokenizer_that_is_found_by_name_leads_to_no_request_in_silence():
    with OpenAI(models=["demo"], key="sk-0123456789") as server:
        with pytest.raises(tl.ThinklabWarning, match="server='hosted'"):
            tl.connect(server.url, api_key=server.key)
        assert not server.posts


def test_a_tokenizer_does_not_keep_a_strict_service_from_being_used():
    with OpenAI() as server:
        with warns("tokenizer_unchecked"):
            model = tl.connect(server.url, tokenizer="demo")
        assert not server.billed
        assert model.generate("Say 7.", reasoning_effort="low")[0].thinking_tokens == LEVELS["low"]


def test_a_refusal_that_only_mentions_a_field_changes_no_later_request(sweep):
    def fault(_, body):
        return body and "Say 7." in str(body) and (400, {"error": f"upstream refused {body}"}, {})

    with OpenRouter(fault=fault) as server:
        with pytest.raises(BackendError, match="refused"):
            (model := connect(server)).generate("Say 7.")
        model.generate("Say 8.", seed=5)
    assert server.posts[-1]["seed"] == 5
    assert not any("stream" in body for body in server.posts)


def test_a_service_can_judge(sweep):
    verdict = {"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}], "usage": {"completion_tokens": 1}}

    def fault(_, body):
        return body and "rubric" in str(body) and "temperature" not in body and (200, verdict, {})

    with OpenAI(fault=fault) as server:
        model = tl.connect(server.url)
        run = sweep(model, rules=EFFORT, thinking=None, grader=tl.Judge(model, "Is it polite?", temperature=None))
    assert run.samples.correct.all()


def test_the_references_of_agreement_are_paid_for_too(sweep):
    with OpenRouter() as server:
        options = {"thinking": [200], "grader": "agreement"}
        planned = sweep(connect(server), dry_run=True, **options)
        sweep(connect(server), **options)
    assert planned.paid_requests == len(server.posts) == 4


@pytest.mark.parametrize("given", [{"temperature": 1.0}, {"top_k": 20}, {"presence_penalty": 1.5}], ids=str)
def test_a_refused_setting_stops_the_run_and_the_folder_can_be_used_without_it(given, sweep):
    with OpenAI() as server:
        model, grid = tl.connect(server.url), {"rules": EFFORT, "thinking": None}
        with pytest.raises(BackendError, match=f"leave out {next(iter(given))}"):
            sweep(model, **grid, **given)
        assert not server.billed
        assert sweep(model, **grid).complete


def test_a_refused_level_is_named(sweep):
    with OpenAI() as server, pytest.raises(BackendError, match=r'asked for \{.*"reasoning_effort": "huge"\}'):
        sweep(tl.connect(server.url), rules=tl.Effort(["huge"]), thinking=None)


def test_a_refused_seed_is_told_of(sweep):
    with Gemini() as server, warns("no_seed"):
        assert "seed was left out" in sweep(connect(server)).settings["note"]


@pytest.mark.parametrize(
    ("service", "options", "why"),
    [
        (Anthropic, {}, "at least 1,024"),
        (Anthropic, {"thinking": [None], "max_tokens": 1000}, "below max_tokens"),
        (Anthropic, {"thinking": [2000], "presence_penalty": 1}, "ignores presence_penalty"),
        (Anthropic, {"rules": EFFORT, "thinking": None}, "ignores reasoning_effort"),
        (Anthropic, {"rules": "truncate", "thinking": [512]}, "at least 1,024"),
        (OpenRouter, {"rules": tl.Effort(["low"], "verbosity"), "thinking": None}, "ignores verbosity"),
        (OpenRouter, {"min_p": 0.1}, "ignores min_p"),
        (OpenRouter, {"response": [8]}, "no response budget"),
        (OpenRouter, {"logprobs": True}, "logprobs"),
        (Anthropic, {"thinking": [2000], "logprobs": True}, "ignores logprobs"),
        (OpenRouter, {"rules": tl.EarlyExit("agreement", [2])}, "needs the model's tokens"),
        (OpenRouter, {"rules": "wait"}, "needs the model's tokens"),
        (OpenRouter, {"rules": tl.Rule("operator", "So,")}, "needs the model's tokens"),
        (OpenAI, {}, "budget_field="),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(service, options, why, sweep):
    with (
        service(cards={"supported_parameters": ["reasoning"]} if service is OpenRouter else {}) as server,
        pytest.raises(InputError, match=why),
    ):
        sweep(connect(server), **options)
    assert not server.posts


@pytest.mark.parametrize(("service", "least"), [(Anthropic, 1024), (DashScope, 256)])
def test_the_default_budgets_are_ones_that_the_service_takes(service, least, sweep):
    with service() as server:
        run = sweep(connect(server), 1, thinking="auto")
    assert run.samples.thinking_budget.min() == least


@pytest.mark.parametrize(("kept", "verdict"), [(lambda budget: budget, "enforced"), (lambda _: None, "ignored")])
def test_the_audit(kept, verdict):
    with OpenRouter(kept=kept) as server:
        assert tl.audit(connect(server))[server.field].verdict == verdict
    assert len(server.billed) == 4


@pytest.mark.parametrize("field", [Gemini.field, None])
@pytest.mark.parametrize("models", [None, ["models/thinker", *(f"models/m{n}" for n in range(400))]], ids=bool)
@pytest.mark.parametrize(("base", "suffix"), [("/v1beta/openai/", ""), ("/openai", ""), ("/v4", "/chat/completions")])
def test_a_base_urls_own_path_is_kept(base, suffix, models, field):
    with Gemini(models=models) as server:
        server.base = base
        [out] = tl.connect(server.url + suffix, model="thinker", budget_field=field).generate("Say 7.")
    assert (out.thinking_tokens, out.response_tokens) == (THINKING, REPLY)


def test_among_hundreds_of_models_a_slip_gets_a_short_answer():
    with OpenRouter(models=[*(f"org/m{n}" for n in range(400)), "org/thinker"]) as server:
        with pytest.raises(InputError, match="401 models") as many:
            connect(server)
        with pytest.raises(InputError, match="did you mean 'org/thinker'"):
            connect(server, model="org/thinkr")
        server.requests.clear()
        assert connect(server, model="org/thinker:free", server="hosted").name
    assert len(str(many.value)) < 300
    assert not server.requests


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"budget_field": "a..b"}, "names a field"),
        ({"budget_field": 5}, "names a field"),
        ({"budget_field": "max_tokens"}, "truncate"),
        ({"budget_field": "reasoning.effort"}, "tl.Effort"),
        ({"server": "vllm"}, "for hosted services"),
        ({"chat_only": False}, "cannot apply"),
        ({"chat_template": "x"}, "cannot apply"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, why):
    with OpenRouter() as server, pytest.raises(InputError, match=why):
        connect(server, **options)


def test_another_budget_field_is_not_mixed_in(sweep):
    with OpenRouter() as server:
        sweep(connect(server))
        with pytest.raises(InputError, match=r"budget_field: 'reasoning\.max_tokens' there"):
            sweep(connect(server, budget_field="thinking_budget"))


def test_the_command_keeps_the_key_out_of_the_folder_and_the_errors(tmp_path, monkeypatch, capsys):
    key = "sk-0123456789abcdef"
    monkeypatch.setenv("THINKLAB_API_KEY", key)
    with OpenRouter(key=key, fault=lambda *_: len(server.billed) > 2 and (400, {"error": f"{key}?"}, {})) as server:
        words = f"sweep --model {server.url} --budget-field {server.field} --data demo --limit 3 --thinking 64,none"
        assert main([*words.split(), "--concurrency", "1", "--out", str(tmp_path)]) != 0
    said = "".join(capsys.readouterr())
    assert "***?" in said
    assert key not in said
    assert not any(key.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_an_answer_without_usage_is_neither_guessed_at_nor_bought_again():
    answer = {"choices": [{"message": {"content": "7"}, "finish_reason": "stop"}]}
    with (
        OpenRouter(fault=lambda _, body: body and (200, answer, {})) as server,
        pytest.raises(BackendError, match="no token counts"),
    ):
        connect(server).generate(["Say 7.", "Say 8."])
    assert len(server.posts) == 1
