"""OpenAI's chat and text completions, a batch's results, and the shapes that follow them: a choice or a message."""

from typing import Any

from thinklab.logs.asked import content_of
from thinklab.logs.outputs import HIDDEN, Output, finish_of, text_of

INNER = ("body", "choices", "message", "outputs")  # where a wrapper holds its outputs
MESSAGE_KEYS = {"content", "text", "value", "reasoning_content", "reasoning"}


def holds_choices(value: Any) -> bool:
    """Whether these are a response's choices, and not a problem's options."""
    return isinstance(value, list) and any(
        isinstance(each, dict) and each.keys() & {"message", "finish_reason", "stop_reason"} for each in value
    )


def read_message(message: dict[str, Any]) -> Output:
    content = content_of(message) or message.get("text")
    own = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    if any(part.get("type") == "reasoning" and part.get("redacted") for part in parts):
        return Output(text_of(content), finish=HIDDEN)
    return Output(text_of(content), text_of(own) or text_of(content, "thinking", "reasoning") or None)


def read_finish(value: dict[str, Any]) -> str | None:
    """Inspect, evalscope and Anthropic say `stop_reason`. In vLLM's choices, that is the token or text at the end."""
    if "finish_reason" in value and (value["finish_reason"] or not isinstance(value.get("stop_reason"), str)):
        return finish_of(value["finish_reason"])
    reason = value.get("stop_reason")
    return None if reason == "unknown" else finish_of(reason)  # Inspect's word for a server that did not say
