"""What a log says of a prompt: a text, a list of messages, or a whole request."""

from contextlib import suppress
from typing import Any, NamedTuple

from thinklab.datasets.conversations import Message, is_conversation, last_user_turn, read_messages
from thinklab.datasets.tables import is_blank
from thinklab.logs.outputs import parsed, text_of


class Asked(NamedTuple):
    """The last user turn, and the turns around it. `lossy` says that the model saw more than these."""

    user: str | None = None
    before: tuple[Message, ...] = ()
    after: tuple[Message, ...] = ()  # calls of tools, and their results
    lossy: bool = False

    @property
    def system(self) -> str | None:
        return next((turn["content"] for turn in self.before if turn["role"] == "system"), None)

    @property
    def history(self) -> list[Message]:
        return [turn for turn in (*self.before, *self.after) if turn["role"] != "system"]

    def around(self, question: str) -> list[Message]:
        return [*self.before, {"role": "user", "content": question}, *self.after]

    def with_system(self, system: Any) -> "Asked":
        if self.system is not None or not isinstance(system, str) or is_blank(system):
            return self
        return self._replace(before=({"role": "system", "content": system}, *self.before))


def asked_of(value: Any) -> Asked:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        [value] = value  # lm-eval logs an API's messages as JSON text in a list
    found = parsed(value)
    if isinstance(found, dict) and (found is value or found.keys() & {"messages", "model"}):
        inner = next((found[name] for name in ("messages", "prompt", "input", "body") if found.get(name)), None)
        return asked_of(inner).with_system(found.get("system") or found.get("instructions"))
    if isinstance(found, list) and any(role_of(each) == "user" for each in found):
        return _of_turns(found)
    return Asked(value if isinstance(value, str) and not is_blank(value) else None)


def role_of(turn: Any) -> str | None:
    """The usual name of a message's role, or None if this is no message."""
    if isinstance(turn, dict) and is_conversation([turn]):
        with suppress(ValueError):
            return str(read_messages([turn | {"content": ""}])[0]["role"])
    return None


def content_of(turn: dict[str, Any]) -> Any:
    return turn["content"] if turn.get("content") is not None else turn.get("value") or turn.get("text")


def _of_turns(turns: list[Any]) -> Asked:
    """Pictures and turns of unknown kinds are passed over: the output can be measured without them."""
    known = [turn for turn in turns if role_of(turn)]
    parts = [part for turn in known if role_of(turn) == "user" for part in _parts(content_of(turn))]
    lossy = len(known) < len(turns) or any(not text_of([part]) for part in parts)
    messages = read_messages([turn | {"content": text_of(content_of(turn))} for turn in known])
    while messages[-1]["role"] == "assistant":  # the output itself
        messages.pop()
    at = last_user_turn(messages)
    return Asked(messages[at]["content"] or None, tuple(messages[:at]), tuple(messages[at + 1 :]), lossy)


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else []
