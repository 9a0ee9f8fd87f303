import copy
import dataclasses
import json
import logging

import httpx
import openai
import pytest

from tests.server.helpers import chat, client_of
from thinklab.server import running
from thinklab.server.app import MAX_BODY_BYTES

JSON = {"content-type": "application/json"}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, COMPLETIONS: {"prompt": "Hi"}}
KEY = "sk-test-0123456789"


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert 0 < len(error["message"]) < 1000
    return error


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=120) as http:
        yield http


def post(http, path, **fields):
    return http.post(path, content=json.dumps(GOOD[path] | {"max_tokens": 2} | fields), headers=JSON)


BAD = {
    "max_tokens": [0, "9", 1.5, True],
    "reasoning_max_tokens": [-1, "x" * 100_000],
    "response_max_tokens": [0],
    "reasoning_max_token": [5],
    "thinking_token_budget": [-2, "5"],
    "samplers": [["min_p"]],
    "two_calls": [5],
    "bad_words": [["x"]],
    "temperature": [-1, float("nan"), float("inf"), 10**400, 1e-40, "hot"],
    "top_p": [-0.1, 2, 1e-60],
    "top_k": [2**40],
    "n": [0, 10**6],
    "seed": ["a", 2**70],
    "stream": ["yes"],
    "stream_options": [{"include_usage": True}, 3],
    "stop": [5, [""], ["a"] * 100, "a" * 1000, "\ud800"],
    "stop_token_ids": [[10**6], "a", [[1]]],
    "rule": ["nonesuch", 5],
    "return_token_ids": [1],
    "model": [5],
    "user": [5],
    "logprobs": [2, -1, "yes", 0.5],
    "top_logprobs": [1],
    "presence_penalty": [2.5],
    "tools": [[{"type": "function"}]],
    "response_format": [{"type": "json_object"}],
    "reasoning_effort": ["low"],
    "echo": [True],
    "chat_template_kwargs": [{"nonesuch": 1}, "a"],
}


@pytest.mark.parametrize("path", GOOD)
@pytest.mark.parametrize("name", BAD)
def test_a_bad_field_is_named(http, path, name):
    for value in BAD[name]:
        error = error_of(post(http, path, **{name: value}), 400)
        assert (error["param"], error["type"]) == (name, "invalid_request_error")


def test_bad_prompts(http):
    for prompt in (None, "", [], [[]], [1, "a"], [-1], [704], [1.0], [True], {}, [1] * 1024, "\ud800", ["a"] * 300):
        assert error_of(post(http, COMPLETIONS, prompt=prompt), 400)["param"] == "prompt"
    turns = [
        "Hi",
        {"role": "user"},
        {"role": "wizard", "content": "Hi"},
        {"role": ["user"], "content": "Hi"},
        {"role": "user", "content": "\ud800"},
        {"role": "user", "content": "1 " * 2000},
        {"role": "user", "content": "Hi", "contnet": "Hi"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"role": "assistant", "tool_calls": [{"id": "1"}]},
    ]
    for messages in (None, "Hi", [], [1, 2], *([turn] for turn in turns)):
        assert error_of(post(http, CHAT, messages=messages), 400)["param"] == "messages"
    assert error_of(http.post("/tokenize", json={"prompt": [1]}), 400)["param"] == "prompt"
    assert "not supported" in error_of(post(http, CHAT, messages=turns[-1:]), 400)["message"]
    assert "x-y" in error_of(post(http, CHAT, messages=[{"role": "user", "x-y": 1}]), 400)["message"]


def test_an_earlier_answer_may_come_back_with_empty_fields(http):
    empty = {"audio": {}, "function_call": {}, "refusal": False, "tool_calls": "", "annotations": []}
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi", **empty}]
    assert post(http, CHAT, messages=[*turns, turns[0]]).status_code == 200


def test_no_value_of_any_field_is_a_server_error(http):
    values = [[], {}, [None], {"kind": []}, {"kind": "wait", "waits": 10**30}, "", "\ud800", -1, 10**30, 1e20, 1e-20]
    names = [*BAD, "logits_processors_args", "enable_thinking", "max_completion_tokens", "\ud800"]
    for name in set(names) - {"max_tokens"}:
        for value in values:
            assert post(http, CHAT, **{name: value}).status_code in (200, 400, 404), (name, value)


def test_errors_say_what_to_do(client, messages):
    cases = [
        ({"strem": True}, "did you mean 'stream'"),
        ({"reasoning_max_token": 1}, "did you mean 'reasoning_max_tokens'"),
        ({"logits_processors_args": {"thinking_budgte": 1}}, "did you mean 'thinking_budget'"),
        ({"reasoning_max_tokens": 4, "logits_processors_args": {"thinking_budget": 4}}, "give only one"),
        ({"reasoning_effort": "low"}, "reasoning_max_tokens"),
    ]
    for fields, advice in cases:
        with pytest.raises(openai.BadRequestError) as caught:
            chat(client, messages, stream=True, **fields)
        assert advice in caught.value.body["message"]


def test_a_model_without_markers_refuses_a_thinking_budget(demo, messages):
    model = copy.copy(demo)
    model.chat = dataclasses.replace(demo.chat, markers=None)
    with running(model) as url, client_of(url) as client:
        with pytest.raises(openai.BadRequestError, match="--think-end") as caught:
            chat(client, messages, reasoning_max_tokens=4)
        assert caught.value.param == "reasoning_max_tokens"
        assert chat(client, messages, max_tokens=3).choices[0].thinklab["thinking_end"] == "off"


def test_unknown_models_and_routes(client, http, messages):
    for ask in (lambda: chat(client, messages, model="gpt"), lambda: client.models.retrieve("a/b")):
        with pytest.raises(openai.NotFoundError, match="this server has 'demo'") as caught:
            ask()
        assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    assert CHAT in error_of(http.get("/docs"), 404)["message"]
    error_of(http.get(CHAT), 405)
    assert http.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"a": "\xff"}', b"[" * 100_000, b"1" * 5000], ids=len)
def test_a_body_that_is_no_json_object(http, body):
    assert "JSON" in error_of(http.post(CHAT, content=body, headers=JSON), 400)["message"]


def test_an_oversized_body_is_refused_also_when_chunked(http):
    fits = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode().ljust(MAX_BODY_BYTES)
    for content in (fits + b" ", iter([fits, b" "])):
        error_of(http.post(COMPLETIONS, content=content, headers=JSON), 413)
    assert http.post(COMPLETIONS, content=iter([fits]), headers=JSON).status_code == 200


def test_a_web_page_cannot_drive_it(http):
    for host in ("example.com", "127.0.0.1.example.com:8180", "localhost.example.com", "localhost:1@example.com"):
        error_of(http.get("/v1/models", headers={"host": host}), 403)
    for host in ("localhost:8180", "LOCALHOST", "127.0.0.1", "[::1]:8180"):
        assert http.get("/v1/models", headers={"host": host}).status_code == 200
    for headers in ({}, {"content-type": "text/plain"}, {"content-type": "text/plain; application/json"}):
        error_of(http.post(CHAT, content=json.dumps(GOOD[CHAT]), headers=headers), 415)
    preflight = http.options(CHAT, headers={"origin": "http://example.com", "access-control-request-method": "POST"})
    assert preflight.status_code == 405
    assert "access-control-allow-origin" not in preflight.headers


def test_a_key_is_demanded_and_never_logged(demo, messages, caplog):
    caplog.set_level(logging.INFO, "thinklab.server")
    caplog.set_level(logging.INFO, "uvicorn")
    with running(demo, api_key=KEY) as url, httpx.Client(base_url=url) as http:
        for header in (
            b"",
            b"Bearer",
            KEY.encode(),
            f"Basic {KEY}".encode(),
            f"Bearer {KEY}0".encode(),
            b"Bearer \xff",
        ):
            for path in ("/v1/models", "/tokenize", f"/nowhere?key={KEY}"):
                assert KEY not in str(error_of(http.get(path, headers={b"authorization": header}), 401))
        with client_of(url, "wrong") as client, pytest.raises(openai.AuthenticationError):
            chat(client, messages, max_tokens=1)
        with client_of(url, KEY) as client:
            assert chat(client, messages, max_tokens=1).usage.completion_tokens == 1
        assert http.get("/health", headers={"host": "gpu-box:8180"}).status_code == 200
    assert "refused with 401" in caplog.text
    assert KEY not in caplog.text
