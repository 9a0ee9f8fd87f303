"""The responses of Ollama's `/api/chat` and `/api/generate`."""

from typing import Any

from thinklab.logs.outputs import FAILED, Output, finish_of

OWN_KEYS = ("message", "response", "thinking", "context", "done", "done_reason", "logprobs")


def is_response(value: dict[str, Any]) -> bool:
    said = isinstance(value.get("message"), dict) or isinstance(value.get("response"), str)
    return isinstance(value.get("done"), bool) and said and bool(value.keys() & {"done_reason", "created_at", "model"})


def read(*chunks: dict[str, Any]) -> Output:
    """A whole response, or the chunks of a streamed one."""
    parts = [chunk.get("message") or chunk for chunk in chunks]
    text = "".join(part.get("content") or part.get("response") or "" for part in parts)
    thinking = "".join(part.get("thinking") or "" for part in parts)
    whole = chunks[-1]["done"] and not any(part.get("tool_calls") for part in parts)
    return Output(text, thinking or None, finish_of(chunks[-1].get("done_reason")) if whole else FAILED)
