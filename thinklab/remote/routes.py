"""The routes on which servers continue token ids: each one's request, and where its answer holds the ids."""

import json
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from thinklab.budgets.fields import Json
from thinklab.budgets.markers import Marker, Markers
from thinklab.remote.client import Failed, Garbled
from thinklab.remote.logprobs import Entry, entries_of, score_of

CHAT = "/v1/chat/completions"
LOOPED = "repetition"  # vLLM's reason for an output that it cut in a loop

# llama-server parses even a raw completion, and fails on text that starts inside a UTF-8 character, as a fork's may.
_PARSE_NOTHING = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class Generated(NamedTuple):
    """An answer to a request of token ids."""

    tokens: list[int] | None  # None where the server gives text alone
    stopped: bool  # by a token or a stop text, and not by a length
    stop_id: Any = None
    entries: Sequence[Entry] = ()  # its log-probabilities


class Route(NamedTuple):
    """A way to continue token ids."""

    path: str
    body: Callable[[list[int], int, Json, Marker | None], Json]  # of ids, max_tokens, sampling and where to pause
    read: Callable[[Any], Generated]
    budget: Callable[[int, Markers, str], Json] | None = None  # where the route has a thinking budget of its own
    spare: int = 0  # tokens to ask for and keep beyond those that are wanted
    conclude: Callable[[], None] = lambda: None  # warns of what was not exact in a session
    logprob_fields: Json = {"logprobs": 1}  # noqa: RUF012 (some servers read 0 as none)
    skips_entries: bool = False  # those of a stop text and of a part of a character; the others have their id


def finished_by_stop(reason: Any) -> bool:
    """An output that the server gave up on must never pass for one that ended."""
    if reason in ("stop", "eos", "word", "tool_calls"):
        return True
    if reason in ("length", "limit", LOOPED):
        return False
    raise Garbled(f"the output ended with the reason {reason!r}")


def first_choice(answer: Json) -> Json:
    """Raises for an answer that has the form of a success, but says that there is no output."""
    choice = {} if answer.get("error") else answer["choices"][0]
    if error := answer.get("error") or choice.get("error"):
        raise Failed(f"it holds the error {error}")
    if "error" in (choice["finish_reason"], choice.get("native_finish_reason")):
        raise Failed("the output ended with the reason 'error'")
    if choice["finish_reason"] is None and answer.get("system_fingerprint") == "fp_ollama":
        return choice | {"finish_reason": LOOPED}
    return choice


def _without_prompt(tokens: list[int] | None, count: int | None) -> list[int] | None:
    """Some versions of SGLang put the prompt's last ids in front."""
    return tokens[-count:] if tokens and count else tokens


def _completions_body(ids: list[int], max_tokens: int, sampling: Json, pause: Marker | None) -> Json:
    stop = {"stop_token_ids": [pause.id]} if pause else {}
    return {"prompt": ids, "max_tokens": max_tokens, "return_token_ids": True, **sampling, **stop}


def _completions_answer(answer: Any) -> Generated:
    choice = first_choice(answer)
    tokens = choice.get("token_ids", choice.get("completion_token_ids"))
    if tokens == [] and (answer.get("usage") or {}).get("completion_tokens") == 0:  # not even an EOS
        raise Failed("it holds no token")
    stop_id = choice.get("stop_reason", choice.get("matched_stop"))
    # FastDeploy has given up on a request that it had set aside. Its tokens stand, and the rest is asked for again.
    reason = "length" if choice["finish_reason"] == "recover_stop" and tokens else choice["finish_reason"]
    found = choice.get("logprobs") or {}
    scores = zip_longest(found.get("token_logprobs") or (), found.get("entropies") or ())
    return Generated(tokens, finished_by_stop(reason), stop_id, [Entry(score_of(*each)) for each in scores])


def _sglang_completions_answer(answer: Any) -> Generated:
    generated, count = _completions_answer(answer), (answer.get("usage") or {}).get("completion_tokens")
    return generated._replace(tokens=_without_prompt(generated.tokens, count))


def _sglang_body(ids: list[int], max_tokens: int, sampling: Json, pause: Marker | None) -> Json:
    parameters = {"sampling_seed" if name == "seed" else name: value for name, value in sampling.items()}
    stop = {"stop_token_ids": [pause.id]} if pause else {}
    return {"input_ids": ids, "sampling_params": {"max_new_tokens": max_tokens, **parameters, **stop}}


def _sglang_answer(answer: Any) -> Generated:
    facts = answer["meta_info"]
    tokens, finish = _without_prompt(answer.get("output_ids"), facts["completion_tokens"]), facts["finish_reason"]
    entries = [Entry(score_of(logprob)) for logprob, *_ in facts.get("output_token_logprobs") or ()]
    return Generated(tokens, finished_by_stop(finish["type"]), finish.get("matched"), entries)


def _llamacpp_body(ids: list[int], max_tokens: int, sampling: Json, pause: Marker | None) -> Json:
    fixed = {"return_tokens": True, "cache_prompt": True, "ignore_eos": False, "reasoning_budget_tokens": -1}
    return {"prompt": ids, "n_predict": max_tokens, "stop": [pause.text] if pause else [], **fixed, **sampling}


def _llamacpp_answer(answer: Any) -> Generated:
    entries = entries_of(answer.get("completion_probabilities"))
    return Generated(answer.get("tokens") or None, finished_by_stop(answer["stop_type"]), entries=entries)


def _llamacpp_budget(budget: int, markers: Markers, opened: str) -> Json:
    """Without a chat template, llama.cpp has to be told the markers, and the part of the prompt in an open block."""
    return {
        "reasoning_budget_tokens": budget,
        "reasoning_budget_start_tag": markers.start.text if markers.start else "",
        "reasoning_budget_end_tag": markers.end.text,
        "reasoning_budget_end_tags": [markers.end.text],
        "reasoning_budget_message": "",
        "generation_prompt": opened,
    }


_LLAMACPP = Route(
    "/completion",
    _llamacpp_body,
    _llamacpp_answer,
    _llamacpp_budget,
    logprob_fields={"n_probs": 1, "post_sampling_probs": False},
    skips_entries=True,
)
_COMPLETIONS = Route("/v1/completions", _completions_body, _completions_answer)
ROUTES = {
    "completions": _COMPLETIONS,
    "thinklab completions": _COMPLETIONS._replace(logprob_fields={"logprobs": 0}),
    "sglang completions": _COMPLETIONS._replace(read=_sglang_completions_answer),
    "sglang": Route("/generate", _sglang_body, _sglang_answer, logprob_fields={"return_logprob": True}),
    "llamacpp": _LLAMACPP,
    "llamacpp unparsed": _LLAMACPP._replace(body=lambda *ask: _llamacpp_body(*ask) | {"chat_parser": _PARSE_NOTHING}),
}
