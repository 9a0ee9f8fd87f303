"""The APIs in which servers take a chat request. The rest of thinklab writes and reads OpenAI's."""

import re
from collections.abc import Callable
from typing import Any

from thinklab.budgets.fields import Json
from thinklab.remote.client import OLLAMA_LOOP, Call, Failed, Garbled
from thinklab.remote.routes import CHAT, LOOPED

Reader = Callable[[Any], Any]

# Ollama would otherwise drop a prompt's start, or the context's oldest tokens, and say nothing. Only a stream shows an
# output that it gives up on.
OLLAMA_FIXED = {"stream": True, "truncate": False, "shift": False}
OLLAMA_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "num_ctx"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
)
_FILTERED = re.compile("content_filter|refusal|sensitive|safety|recitation|prohibited|blocklist", re.IGNORECASE)


def check_empty(message: Json, tokens: int | None, *, stopped: bool) -> None:
    """An empty text is the model's own. So is none at all, if hidden thinking ran into the limit."""
    if not tokens:
        raise Failed("it holds no token")
    if stopped and message.get("content") is None and not message.get("tool_calls"):
        raise Failed("it holds no message")


def is_filtered(choice: Json) -> bool:
    """OpenRouter may say "stop", with the provider's own reason beside it."""
    return any(_FILTERED.match(str(choice.get(name))) for name in ("finish_reason", "native_finish_reason"))


def ollama_answer(answer: Json | list[Json]) -> Json:
    """A stream as the answer that it adds up to. Ollama ends a loop with an error, or without a last event."""
    events = answer if isinstance(answer, list) else [answer]
    if error := events[-1].get("error"):
        if OLLAMA_LOOP not in error:
            raise Garbled(f"its stream broke off with {error}")
        events = [*events[:-1], {"done": False}]
    messages = [event.get("message") or {} for event in events]
    whole = events[-1] | {
        "message": {name: "".join(each.get(name, "") for each in messages) for name in ("content", "thinking")},
        "response": "".join(event.get("response", "") for event in events),
        "logprobs": [entry for event in events for entry in event.get("logprobs") or ()],
    }
    if whole.get("done") is False:  # it then counts nothing, but each event is a token
        whole |= {"done_reason": LOOPED, "eval_count": len(events) - bool(error) if len(events) > 1 else 0}
    return whole


def _openai(body: Json, read: Reader) -> Call:
    return Call(CHAT, body, read, looped={"choices": [{"message": {}, "finish_reason": LOOPED}]})


def _ollama(body: Json, read: Reader) -> Call:
    """Ollama's own route, since its OpenAI route drops top_k, min_p, repeat_penalty and the context."""
    body = dict(body)
    options = {name: body.pop(name) for name in OLLAMA_OPTIONS if name in body}
    options["num_predict"] = body.pop("max_tokens")
    if level := body.pop("reasoning_effort", None) or body.pop("reasoning", {}).get("effort"):
        body["think"] = level != "none" and level
    body |= {**OLLAMA_FIXED, "options": options}
    return Call("/api/chat", body, lambda answer: read(_as_openai(ollama_answer(answer))), looped={"done": False})


def _as_openai(answer: Json) -> Json:
    message = {"content": answer["message"]["content"], "reasoning": answer["message"]["thinking"]}
    usage = {"prompt_tokens": answer.get("prompt_eval_count"), "completion_tokens": answer.get("eval_count", 0)}
    choice = {"message": message, "finish_reason": answer.get("done_reason")}
    return answer | {"choices": [choice | {"logprobs": {"content": answer["logprobs"]}}], "usage": usage}


CHAT_APIS = {"openai": _openai, "ollama": _ollama}
