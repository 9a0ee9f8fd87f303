"""What a run records of its server: the address, and the fields that the user adds to each request."""

import pytest

import thinklab as tl
from tests.remote.hosted import OpenRouter
from tests.remote.standin import StandIn
from thinklab.cli import main
from thinklab.errors import BackendError, InputError

KINDS = {
    "token ids": {"tokenizer": "demo"},
    "chat": {"tokenizer": "demo", "chat_only": True},
    "hosted": {"server": "hosted"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_connection_is_described_by_its_address_and_fields_without_any_credential(kind):
    with StandIn("any") as server:
        url = server.url.replace("http://", "HTTP://ann:password@") + "/v1/"
        assert "extra_body" not in tl.connect(url, **KINDS[kind]).describe()
        described = tl.connect(url, extra_body={"user": "ann", "api_key": "other"}, **KINDS[kind]).describe()
        assert (described["address"], described["extra_body"]) == (server.url, {"user": "ann", "api_key": "***"})


@pytest.mark.parametrize("kind", KINDS)
def test_the_fields_go_with_each_generating_request_and_into_the_recommended_one(kind, sweep, tmp_path):
    secrets = ["sk-0123456789abcdefgh", "hunter2-hunter2", "https://ann:pw@example.org/hook"]
    extra = {"priority": 3, "metadata": {"note": secrets[0], "sources": [{"password": secrets[1]}], "to": secrets[2]}}
    with StandIn("any") as server:
        model = tl.connect(server.url, extra_body=extra, **KINDS[kind])
        run = sweep(model, rules="truncate", thinking=[None])
        request = run.recommend().request
        assert request["priority"] == 3
        assert model.generate("Say 7.", **request)[0].finish_reason == "stop"
        for path, body in server.requests:
            assert (body is not None and extra.items() <= body.items()) == path.endswith("completions")
        with pytest.raises(InputError, match="extra_body"):
            sweep(tl.connect(server.url, extra_body={"priority": 4}, **KINDS[kind]), rules="truncate", thinking=[None])
        server.fault = lambda _, body: body and (400, {"error": str(body["metadata"])}, {})
        with pytest.raises(BackendError, match="password") as refused:
            model.generate("Say 7.")
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(secret in f"{stored!r} {request} {refused.value}" for secret in secrets)


def test_a_credential_is_hidden_as_a_number_or_inside_a_text_and_the_rest_is_recommended_as_it_is(sweep):
    plain = {"metadata": {"app.name": "x", "level": "easy", "best_effort": True}}
    extra = plain | {"provider": {"password": 73914628, "note": "billed to opensesame"}}
    with OpenRouter() as server:
        model = tl.connect(server.url, budget_field=server.field, api_key="opensesame", extra_body=extra)
        request = sweep(model, 1, thinking=[200, None]).recommend().request
    assert request.items() >= (plain | {"provider": {"password": "***", "note": "***"}}).items()


def test_the_command_takes_them(tmp_path):
    with OpenRouter() as server:
        words = f"sweep --model {server.url} --budget-field {server.field} --data demo --limit 1 --thinking 64"
        assert main([*words.split(), "--extra-body", '{"provider": {"sort": "price"}}', "--out", str(tmp_path)]) == 0
    assert [body["provider"] for body in server.posts] == [{"sort": "price"}]


@pytest.mark.parametrize(
    ("extra", "grid", "why"),
    [
        ([("a", 1)], {}, "must be a dict"),
        ({"a": float("nan")}, {}, "plain JSON"),
        ({"provider.sort": "price"}, {}, "nested"),
        ({"max_completion_tokens": 5}, {}, "max_tokens="),
        ({"seed": 5}, {}, "seed="),
        ({"n": 2}, {}, "samples="),
        ({"temperature": 0.5}, {"temperature": 1}, "temperature"),
        ({"reasoning": {"max_tokens": 64}}, {}, "thinking="),
        ({"thinking_budget": 64}, {}, "thinking="),
        ({"reasoning": {"effort": "low"}}, {}, "tl.Effort"),
        ({"reasoning": {"enabled": False}}, {}, "turns off"),
        ({"reasoning": None}, {}, "reasoning"),
        ({"reasoning_effort": "low"}, {"rules": tl.Effort(["high"], "reasoning.effort"), "thinking": None}, "levels"),
        ({"reasoning": {"effort": "low"}}, {"rules": "off", "thinking": None}, "reasoning.effort"),
    ],
)
def test_what_would_overrule_a_paid_sweep_is_refused_before_any_request(extra, grid, why, sweep):
    with OpenRouter() as server, pytest.raises(InputError, match=why):
        sweep(tl.connect(server.url, budget_field=server.field, extra_body=extra), **{"thinking": [64, None]} | grid)
    assert not server.posts


@pytest.mark.parametrize(
    ("extra", "why"),
    [
        ({"top_k": 5}, "give it to the sweep"),
        ({"sampling_params": {"max_new_tokens": 5}}, "max_tokens="),
        ({"thinking_token_budget": 5}, "thinking="),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs="),
        ({"reasoning_effort": "low"}, "rules="),
        ({"frequency_penalty": 1}, "the request itself has 0"),
        ({"response_format": {"type": "json_object"}}, "chat_only=True"),
    ],
)
def test_so_is_what_would_change_the_prompt_the_sampling_or_the_forks_on_a_server(extra, why):
    with StandIn("any") as server, pytest.raises(InputError, match=why):
        tl.connect(server.url, tokenizer="demo", extra_body=extra)


@pytest.mark.parametrize("kind", ["chat", "hosted"])
@pytest.mark.filterwarnings("ignore:.*left ungraded", "ignore:A content filter")
def test_by_chat_a_failed_output_is_ungraded_and_a_filtered_one_is_named(kind, sweep):
    def fault(_, body):
        reason = {"Say 11.": "stop", "Say 12.": "content_filter"}.get(body and body["messages"][-1]["content"][:7])
        return reason and (200, {"choices": [{"message": None, "finish_reason": reason}]}, {})

    with StandIn("any") as server:
        model = tl.connect(server.url, retries=0, **KINDS[kind])
        server.fault = fault
        rows = sweep(model, 3, rules="truncate", thinking=[None], prompt="{question}").samples
    assert rows.finish_reason.tolist() == ["error", "content_filter", "stop"]
    assert rows.graded.tolist() == [False, True, True]


@pytest.mark.filterwarnings("ignore:.*left ungraded")
def test_so_is_an_output_that_llama_cpp_cannot_parse(sweep):
    failure = 500, {"error": {"message": "Failed to parse input at pos 70: \ufffd"}}, {}
    with StandIn("any", fault=lambda _, body: "Say 11." in str(body) and failure) as server:
        rows = sweep(tl.connect(server.url, retries=1, **KINDS["chat"]), 2, thinking=[None]).samples
    assert rows.finish_reason.tolist() == ["error", "stop"]
