"""How each kind of server spells a request, and where its answer holds the token ids."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from thinklab.budgets.markers import Marker
from thinklab.budgets.request import Sampling
from thinklab.remote.client import Garbled

Json = dict[str, Any]
CHAT = "/v1/chat/completions"

_NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}
_NEUTRAL = {**_NO_PENALTIES, "min_p": 0.0, "repetition_penalty": 1.0}
# By default llama.cpp applies the temperature after top-p. A sampler that is not listed is off.
_LLAMACPP_NEUTRAL = {
    **_NO_PENALTIES,
    "samplers": ["top_k", "temperature", "top_p"],
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
}
# llama-server parses even a raw completion, and fails on text that starts inside a UTF-8 character, as a fork's may.
_PARSE_NOTHING = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class Generated(NamedTuple):
    """An answer to a request of token ids."""

    tokens: list[int] | None  # None where the server gives text alone
    stopped: bool  # by a token or a stop text, and not by a length
    stop_id: Any = None


class Route(NamedTuple):
    """A way to continue token ids."""

    path: str
    body: Callable[[list[int], int, Json, Marker | None], Json]  # of ids, max_tokens, sampling and where to pause
    read: Callable[[Any], Generated]


def finished_by_stop(reason: Any) -> bool:
    """An output that the server gave up on must never pass for one that ended."""
    if reason in ("stop", "eos", "word", "tool_calls"):
        return True
    if reason in ("length", "limit"):
        return False
    raise Garbled(f"the output ended with the reason {reason!r}")


def _without_prompt(tokens: list[int] | None, count: int | None) -> list[int] | None:
    """Some versions of SGLang put the prompt's last ids in front."""
    return tokens[-count:] if tokens and count else tokens


def _completions_body(ids: list[int], max_tokens: int, sampling: Json, pause: Marker | None) -> Json:
    stop = {"stop_token_ids": [pause.id]} if pause else {}
    return {"prompt": ids, "max_tokens": max_tokens, "return_token_ids": True, **sampling, **stop}


def _completions_answer(answer: Any) -> Generated:
    choice = answer["choices"][0]
    tokens = choice.get("token_ids", choice.get("completion_token_ids"))
    stop_id = choice.get("stop_reason", choice.get("matched_stop"))
    return Generated(tokens, finished_by_stop(choice["finish_reason"]), stop_id)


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
    return Generated(tokens, finished_by_stop(finish["type"]), finish.get("matched"))


def _llamacpp_body(ids: list[int], max_tokens: int, sampling: Json, pause: Marker | None) -> Json:
    fixed = {"return_tokens": True, "cache_prompt": True, "ignore_eos": False, "reasoning_budget_tokens": -1}
    return {"prompt": ids, "n_predict": max_tokens, "stop": [pause.text] if pause else [], **fixed, **sampling}


def _llamacpp_answer(answer: Any) -> Generated:
    return Generated(answer.get("tokens") or None, finished_by_stop(answer["stop_type"]))


_COMPLETIONS = Route("/v1/completions", _completions_body, _completions_answer)
_LLAMACPP = Route("/completion", _llamacpp_body, _llamacpp_answer)
_LLAMACPP_UNPARSED = _LLAMACPP._replace(
    body=lambda *request: _llamacpp_body(*request) | {"chat_parser": _PARSE_NOTHING}
)


@dataclass(frozen=True)
class Dialect:
    name: str
    title: str
    rules: tuple[str, ...]  # those that its own budget fields follow
    routes: tuple[Route, ...] = (_COMPLETIONS,)  # the first that works is used
    neutral: Mapping[str, Any] = field(default_factory=lambda: _NEUTRAL)  # turns off what thinklab does not sample with
    no_top_k: int | None = -1  # the value that filters nothing; None where the server has no such field
    greedy_top_p: float = 1.0
    chat_fields: Mapping[str, Any] = field(default_factory=lambda: {"return_token_ids": True})  # for exact counts
    pauses: bool = True  # it can stop at the closing marker
    reserve: int = 0  # tokens at the end of the context that it keeps for itself
    keeps_seed: bool = False  # a draw depends on the seed and its position alone
    caveat: str = ""  # on top_k

    def sampling(self, sampling: Sampling, seed: int) -> Json:
        """Every parameter, since each server has defaults of its own."""
        greedy = sampling.temperature == 0
        fields = {"temperature": sampling.temperature, "top_p": self.greedy_top_p if greedy else sampling.top_p}
        if self.no_top_k is not None:
            fields["top_k"] = 1 if greedy else sampling.top_k or self.no_top_k
        return {**fields, **self.neutral, "seed": seed if self.keeps_seed else seed % 2**31}


_ALL_RULES = ("operator", "processor", "vllm", "sglang", "llamacpp")
DIALECTS = {
    dialect.name: dialect
    for dialect in (
        Dialect("thinklab", "thinklab serve", ("operator", "processor"), no_top_k=0, keeps_seed=True),
        Dialect(
            "fastdeploy",
            "FastDeploy",
            ("operator", "processor"),
            no_top_k=0,
            greedy_top_p=0.0,  # some versions read temperature 0 as 1, and the default sampler has no top-k
            pauses=False,
            reserve=2,
            caveat="FastDeploy applies top_k only when it runs with FD_SAMPLING_CLASS=rejection",
        ),
        Dialect("vllm", "vLLM", ("vllm",), neutral=_NEUTRAL | {"skip_special_tokens": False}),
        Dialect(
            "sglang",
            "SGLang",
            ("sglang",),
            (_COMPLETIONS._replace(read=_sglang_completions_answer), Route("/generate", _sglang_body, _sglang_answer)),
            neutral=_NEUTRAL | {"skip_special_tokens": False},
            chat_fields={"return_token_ids": True, "separate_reasoning": False},
            reserve=8,
        ),
        Dialect(
            "llamacpp",
            "llama.cpp",
            ("llamacpp",),
            (_LLAMACPP_UNPARSED, _LLAMACPP),
            neutral=_LLAMACPP_NEUTRAL,
            no_top_k=0,
            chat_fields={"logprobs": True, "top_logprobs": 1},  # the one place where its chat gives ids
        ),
        Dialect("openai", "an OpenAI-compatible server", _ALL_RULES, pauses=False),
    )
}
# For a server that refuses every field which OpenAI's API lacks.
STRICT_OPENAI = Dialect(
    "openai",
    DIALECTS["openai"].title,
    _ALL_RULES,
    routes=(),
    neutral=_NO_PENALTIES,
    no_top_k=None,
    chat_fields={},
    caveat="this server takes no top_k, so none is applied",
)
