"""The responses of OpenAI's Responses API, whose output is a list of typed items."""

from typing import Any

from thinklab.logs.outputs import FAILED, HIDDEN, Output, finish_of, text_of

OWN_KEYS = ("output", "output_text", "reasoning", "text", "status", "incomplete_details", "object", "tools")


def holds_items(value: Any) -> bool:
    """Inspect's parts have the type "reasoning" too, but hold their text under that name."""
    return isinstance(value, list) and any(
        isinstance(item, dict)
        and item.get("type") in ("message", "reasoning")
        and not item.get("reasoning")
        and isinstance(item.get("content") or item.get("summary"), list)
        and "stop_reason" not in item
        for item in value
    )


def is_response(value: dict[str, Any]) -> bool:
    return value.get("object") == "response" or holds_items(value.get("output"))


def read(response: dict[str, Any]) -> Output:
    items = response.get("output") or []
    thoughts = [item for item in items if item["type"] == "reasoning"]
    messages = [item for item in items if item["type"] == "message"]
    thinking = "".join(text_of(item.get("content"), "reasoning_text") for item in thoughts)
    text = "".join(text_of(item.get("content")) for item in messages)
    status = response.get("status") or (items[-1].get("status") if items else None)
    if status in ("failed", "in_progress", "queued") or (items and items[-1]["type"] not in ("reasoning", "message")):
        return Output(text, finish=FAILED)  # it did not end, or it ended by calling a tool
    if thoughts and not thinking:
        return Output(text, finish=HIDDEN)
    if status == "incomplete":
        status = (response.get("incomplete_details") or {}).get("reason") or "length"
    return Output(text, thinking or None, finish_of(status))
