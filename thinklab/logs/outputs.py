"""Finds prompts and outputs in the shapes that servers and harnesses log them in."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from thinklab.datasets.tables import is_blank

_ENDED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "word", "completed")
_CUT = ("length", "max_tokens", "max_new_tokens", "max_output_tokens", "model_length", "limit")
_FAILED = ("error", "abort", "aborted", "cancelled", "timeout", "content_filter", "tool_calls", "function_call")


class Output(NamedTuple):
    text: str  # all of the output, or the reply alone where `reasoning` is apart
    reasoning: str | None = None
    finish: str | None = None  # "stop", "length", "failed", or None where the log does not say
    model: str | None = None


class Asked(NamedTuple):
    """The last user turn and the system message. `more` says that there were other turns, as few-shot prompts have."""

    user: str | None = None
    system: str | None = None
    more: bool = False


def finish_of(value: Any) -> str | None:
    """A server's finish reason in our words. Like the others here, it raises ValueError with a sentence's end."""
    value = value.get("type") if isinstance(value, dict) else value  # SGLang's own API
    if is_blank(value):
        return None
    for finish, words in (("stop", _ENDED), ("length", _CUT), ("failed", _FAILED)):
        if str(value).strip().lower() in words:
            return finish
    raise ValueError(f"has the unknown finish reason {value!r:.40}. Write stop or length, or leave it empty")


def holds_choices(value: Any) -> bool:
    """Whether these are a response's choices, and not a problem's options."""
    return isinstance(value, list) and any(
        isinstance(each, dict) and ("message" in each or "finish_reason" in each) for each in value
    )


def outputs_of(value: Any) -> list[Output]:
    """The outputs in a text, a message, a conversation, a whole response, or a list of any of them."""
    if value is None or value == [] or (isinstance(value, float) and value != value):
        return [Output("")]
    if isinstance(value, str | int | float):
        return [Output(str(value))]
    if isinstance(value, list):
        if any(isinstance(each, dict) and each.get("role") == "user" for each in value):
            last = value[-1]
            return outputs_of(last if isinstance(last, dict) and last.get("role") == "assistant" else None)
        if all(isinstance(each, dict) and "type" in each for each in value):
            return outputs_of({"content": value})
        return [output for each in value for output in outputs_of(each)]
    if not isinstance(value, dict):
        raise ValueError(f"has an output that is no text: {value!r:.60}")
    if value.get("error") or value.get("object") == "error" or value.get("status_code") not in (None, 200):
        return [Output("", finish="failed")]
    if inner := next((name for name in ("body", "choices", "message", "outputs") if name in value), None):
        found = outputs_of(value[inner])
    elif value.keys() & {"content", "text", "reasoning_content", "reasoning"}:
        content = value.get("content") or value.get("text")
        reasoning = value.get("reasoning_content") or value.get("reasoning") or _text(content, "thinking")
        found = [Output(_text(content), _text(reasoning) or None)]
    else:
        raise ValueError(f"has an output with none of choices, message, content and text among {list(value)[:8]}")
    finish, model = finish_of(value.get("finish_reason")), value.get("model")
    return [each._replace(finish=each.finish or finish, model=each.model or model) for each in found]


def asked_of(value: Any) -> Asked:
    """What a text, a list of messages or a request asks."""
    if isinstance(value, dict):
        return asked_of(value.get("messages") or value.get("prompt") or value.get("body"))
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        [value] = value
    if isinstance(value, str) and value.startswith('[{"'):  # lm-eval logs an API's messages as JSON text
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, str):
        return Asked(None if is_blank(value) else value)
    messages = [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
    users, systems = (
        [_text(each.get("content")) for each in messages if each.get("role") in roles]
        for roles in (("user",), ("system", "developer"))
    )
    return Asked(users[-1] if users else None, systems[0] if systems else None, len(users) > 1)


def is_harness_row(row: dict[str, Any]) -> bool:
    return "resps" in row and isinstance(row.get("doc"), dict)


def harness_request(row: dict[str, Any]) -> tuple[Any, int | None]:
    """The prompt and the token limit in a row of lm-eval's sample log, in its older or its current layout."""
    arguments: Any = row.get("arguments") or [[]]
    first = next(iter(arguments.values() if isinstance(arguments, dict) else arguments))
    given = list(first.values() if isinstance(first, dict) else first)
    prompt, options, *_ = [*given, None, None]
    if isinstance(options, str):
        raise ValueError("holds likelihoods, not generated text. Run a task whose output_type is generate_until")
    limit = options.get("max_gen_toks") if isinstance(options, dict) else None
    return prompt, limit if isinstance(limit, int) else None


def _text(content: Any, kind: str = "text") -> str:
    """A message's content, which is a text or a list of typed parts."""
    if isinstance(content, list):
        parts = (each for each in content if isinstance(each, dict) and each.get("type") == kind)
        return "".join(_text(each.get(kind)) for each in parts)
    if isinstance(content, dict):
        raise ValueError(f"has a mapping where text is expected: {content!r:.60}")
    return "" if content is None or kind != "text" else str(content)
