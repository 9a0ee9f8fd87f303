"""The APIs in which servers take a chat request. The rest of thinklab writes and reads OpenAI's."""

from collections.abc import Callable
from typing import Any

from thinklab.budgets.fields import Json
from thinklab.remote.client import Call
from thinklab.remote.routes import CHAT

Reader = Callable[[Any], Any]

# Ollama would otherwise drop a prompt's start, or the context's oldest tokens, and say nothing.
OLLAMA_FIXED = {"stream": False, "truncate": False, "shift": False}
_OLLAMA_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "num_ctx"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
)


def _openai(body: Json, read: Reader) -> Call:
    return Call(CHAT, body, read)


def _ollama(body: Json, read: Reader) -> Call:
    """Ollama's own route, since its OpenAI route drops top_k, min_p, repeat_penalty and the context."""
    body = dict(body)
    options = {name: body.pop(name) for name in _OLLAMA_OPTIONS if name in body}
    options["num_predict"] = body.pop("max_tokens")
    if level := body.pop("reasoning_effort", None) or body.pop("reasoning", {}).get("effort"):
        body["think"] = level != "none" and level
    return Call("/api/chat", {**body, **OLLAMA_FIXED, "options": options}, lambda answer: read(_as_openai(answer)))


def _as_openai(answer: Json) -> Json:
    message = {"content": answer["message"]["content"], "reasoning": answer["message"].get("thinking")}
    usage = {"prompt_tokens": answer.get("prompt_eval_count"), "completion_tokens": answer.get("eval_count", 0)}
    choice = {"message": message, "finish_reason": answer.get("done_reason")}
    return answer | {"choices": [choice | {"logprobs": {"content": answer.get("logprobs")}}], "usage": usage}


CHAT_APIS = {"openai": _openai, "ollama": _ollama}
