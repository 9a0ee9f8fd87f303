"""Read a list of messages, in the shapes that chat APIs and training sets give it."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from thinklab.datasets.tables import key

Message = dict[str, Any]  # a `role` and a `content` of text, and perhaps the keys of a tool call

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "bot", "agent"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "parts", "text")
_KEPT_KEYS = ("name", "tool_calls", "tool_call_id")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_SAVED_IN_A_CELL = re.compile(r"\s*\[\s*\{")


class Conversation(NamedTuple):
    messages: list[Message]  # what the model is to answer
    reply: str | None  # the assistant's turn that came after them, if any

    @property
    def question(self) -> str:
        return str(self.messages[last_user_turn(self.messages)]["content"])


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of messages, or such a list saved as text."""
    if not (turns := _listed(value)):
        return False
    has_roles = all(isinstance(turn, Mapping) and _first(turn, _ROLE_KEYS) is not None for turn in turns)
    return has_roles and any(_first(turn, _CONTENT_KEYS) is not None for turn in turns)


def read_conversation(value: Any) -> Conversation:
    """Split a last assistant turn from the messages, or raise ValueError with the end of a sentence about them."""
    messages = read_messages(value)
    reply = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("has no user turn")
    if messages[-1]["role"] == "assistant":
        raise ValueError("ends with two assistant turns. Join them, or remove one")
    return Conversation(messages, reply)


def read_messages(value: Any) -> list[Message]:
    """Return messages with the usual roles and with text as their content, or raise ValueError as above."""
    if not is_conversation(value):
        raise ValueError(f"is no list of messages that each have a role and a content ({value!r:.60})")
    return [_message(turn, number) for number, turn in enumerate(_listed(value), 1)]


def last_user_turn(messages: list[Message]) -> int:
    at = len(messages) - 1
    while messages[at]["role"] != "user":
        at -= 1
    return at


def with_question(messages: list[Message], question: str) -> list[Message]:
    """Return the messages with another text in their last user turn."""
    at = last_user_turn(messages)
    return [*messages[:at], messages[at] | {"content": question}, *messages[at + 1 :]]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str) and _SAVED_IN_A_CELL.match(value):
        for parse in (json.loads, ast.literal_eval):  # pandas writes Python's spelling
            with suppress(ValueError, SyntaxError, RecursionError, TypeError):
                return list(parse(value))
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else []


def _first(turn: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((turn[name] for name in keys if turn.get(name) is not None), None)


def _message(turn: Mapping[str, Any], number: int) -> Message:
    given = _first(turn, _ROLE_KEYS)
    if (role := _ROLES.get(key(str(given)))) is None:
        raise ValueError(f"has the unknown role {given!r:.40} in message {number}. Use system, user, assistant or tool")
    kept = {name: turn[name] for name in _KEPT_KEYS if turn.get(name) is not None and len(str(turn[name]).strip("[]"))}
    if "tool_calls" in kept:
        kept["tool_calls"] = _listed(kept["tool_calls"])
    content = _first(turn, _CONTENT_KEYS)
    if content is None and role != "assistant":
        raise ValueError(f"has no content in message {number}")
    return {"role": role, "content": _text(content, number), **kept}


def _text(content: Any, number: int) -> str:
    if content is None or isinstance(content, str | int | float):
        return "" if content is None else str(content)
    texts = []
    for part in [content] if isinstance(content, Mapping) else _listed(content):
        if not isinstance(part, Mapping):
            texts.append(str(part))
        elif part.get("type") in _THINKING_PARTS or part.get("thought"):
            continue
        elif part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            what = part.get("type") or next(iter(part), "")
            raise ValueError(f"has a part that is not text ({what!r:.40}) in message {number}. Only text can be swept")
    return "\n".join(texts)
