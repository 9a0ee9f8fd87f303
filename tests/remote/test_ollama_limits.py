"""What the real Ollama of the other tests cannot show: a long context, and how later versions end a loop."""

import json

import pytest

import thinklab as tl
from tests.remote.standin import StandIn

LOOP = {"error": "prediction aborted, token repeat limit reached"}
THOUGHT = {"message": {"thinking": " so"}, "done": False}
UNFINISHED = {"message": {"content": "a"}, "finish_reason": None}
END = {"message": {"content": "7"}, "done": True, "done_reason": "stop", "eval_count": 2}


def stream(*events):
    return 200, "\n".join(map(json.dumps, events)).encode(), {"Content-Type": "application/x-ndjson"}


def ollama(answer):
    """Its model has a context of 131,072 tokens, and is loaded with 4,096."""

    def fault(path, body):
        if path == "/api/show":
            return 200, {"model_info": {"general.architecture": "x", "x.context_length": 2**17}}, {}
        if path == "/api/ps":
            return 200, {"models": [{"model": "org/model", "context_length": 4096}]}, {}
        return path == "/api/chat" and (answer if body["options"]["num_predict"] > 1 else stream(END))

    return StandIn("library", fault=fault)


def test_it_asks_for_the_context_that_is_needed_and_changes_it_only_to_grow():
    with ollama(stream(THOUGHT, END)) as server:
        model = tl.connect(server.url)
        for prompt, max_tokens in [("a", 100), ("a", None), ("a", 100), ("a" * 9000, None), ("a", 10**6)]:
            model.generate(prompt, max_tokens=max_tokens)
    asked = [body["options"]["num_ctx"] for body in server.bodies("/api/chat")[-5:]]
    assert asked == [4096, 32768 + 4096, 32768 + 4096, 32768 + 3 * 4096, 2**17]


@pytest.mark.parametrize(
    ("answer", "tokens"),
    [
        (stream(*[THOUGHT] * 101, LOOP), 101),
        (stream(*[THOUGHT] * 31), 31),
        ((200, {"message": {"thinking": " so" * 31}, "done": False}, {}), 31),
        ((500, LOOP, {}), 0),
    ],
    ids=["error", "no last event", "not done", "500"],
)
def test_a_loop_is_a_cut_output_and_is_not_asked_for_again(answer, tokens, sweep):
    with ollama(answer) as server:
        model = tl.connect(server.url)
        server.requests.clear()
        run = sweep(model, 1, thinking=[None])
    [row] = run.samples.itertuples()
    assert (run.complete, row.finish_reason, row.correct, row.total_tokens) == (True, "length", False, tokens)
    assert len(server.bodies("/api/chat")) == 1


@pytest.mark.parametrize(
    "answer",
    [
        (500, {"error": {"message": LOOP["error"]}}, {}),
        (
            200,
            {"system_fingerprint": "fp_ollama", "choices": [UNFINISHED]},
            {},
        ),
    ],
    ids=["500", "no reason"],
)
@pytest.mark.parametrize("options", [{}, {"tokenizer": "demo", "chat_only": True}], ids=len)
def test_so_is_one_behind_a_gateway(answer, options, sweep):
    with StandIn("library") as server:
        model = tl.connect(server.url, **options)
        server.fault = lambda path, body: body and answer
        assert sweep(model, 1, thinking=[None]).samples.finish_reason.tolist() == ["length"]


def test_another_error_in_a_stream_is_no_output():
    with ollama(stream(THOUGHT, {"error": "out of memory"})) as server, pytest.raises(tl.ThinklabError, match="memory"):
        tl.connect(server.url, retries=1).generate("a")


def test_the_recommendation_gives_the_context_that_its_route_cannot_ask_for(sweep):
    with ollama(stream(THOUGHT, END | {"prompt_eval_count": 20})) as server:
        run = sweep(tl.connect(server.url), 1, thinking=[None], max_tokens=9000)
    assert "OLLAMA_CONTEXT_LENGTH=9020" in str(run.recommend())
