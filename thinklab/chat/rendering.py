"""Renders a chat template on made-up messages, to see what it does. Its source and its comments prove nothing."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from thinklab.chat.template import ChatTemplate, Messages

ASKED, THOUGHT, ANSWERED = "first-question", "first-thought", "first-answer"
QUESTION = {"role": "user", "content": ASKED}
OFF_VALUES = (False, 0, "disabled", "off", "none", "no_think", "chat", "false")
ON_VALUES = (True, "enabled", "on", "thinking", "high", "true")
USUAL_SWITCHES = ("enable_thinking", "thinking")

_DATE = datetime(2000, 1, 1)
_NO_SWITCHES = {"messages", "tools", "documents", "add_generation_prompt", "raise_exception", "strftime_now"}
_FIELDS = dict.fromkeys(("reasoning_content", "reasoning", "thinking", "thought", "thoughts"), THOUGHT)
_UNREAD = "unread-key"  # it shows where a template prints a part that it does not know, as Python or as JSON
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}


class Renderings:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._thinking = {name: True for name in USUAL_SWITCHES if name in template.variables}

    def prompt(self, arguments: Mapping[str, Any], messages: Messages | None = None, *, opens: bool = True) -> str:
        """Empty where the template refuses."""
        try:
            return self._template.render(messages or [QUESTION], arguments, _DATE, generation_prompt=opens)
        except Exception:  # a template is a program, and may fail in any way on values that it does not expect
            return ""

    @cached_property
    def by_argument(self) -> dict[str, list[tuple[Any, str]]]:
        """For each of the template's arguments, the prompt under each value that might be a switch's."""
        names = self._template.variables - _NO_SWITCHES - self._template.special_tokens.keys()
        return {
            name: [(value, text) for value in OFF_VALUES + ON_VALUES if (text := self.prompt({name: value}))]
            for name in sorted(names, key=lambda name: (name not in USUAL_SWITCHES, name))
        }

    @cached_property
    def prompts(self) -> list[str]:
        """All the different prompts of one question, the default first."""
        others = (text for prompts in self.by_argument.values() for _, text in prompts)
        return list(dict.fromkeys([self.prompt({}), *others]))

    @cached_property
    def thinking_turn(self) -> str:
        """What follows the question in a prompt, with the usual switches on."""
        return self.prompt(self._thinking).rpartition(ASKED)[2]

    def earlier_turn(self, content: str = ANSWERED) -> str:
        """What stands between two questions, where the assistant has answered the first."""
        messages = [QUESTION, {"role": "assistant", "content": content}, {"role": "user", "content": "second-question"}]
        return self.prompt(self._thinking, messages).rpartition(ASKED)[2].partition("second-question")[0]

    def turns_with_thinking(self) -> Iterator[str]:
        """An assistant's turn with its reasoning, given in each of the ways that templates take it."""
        thought, said = {"thinking": THOUGHT, "text": THOUGHT, _UNREAD: ""}, {"text": ANSWERED}
        parts = [{"type": "thinking", **thought}, {"type": "text", **said}]
        blocks = {"blocks": [{"type": "thoughts", **thought}, {"type": "response", **said}]}
        answer = {"content": ANSWERED, **_FIELDS}
        for message in (answer, {"content": parts}, {"content": blocks}, {**answer, "tool_calls": [_CALL]}):
            text = self.prompt(self._thinking, [QUESTION, {"role": "assistant", **message}], opens=False)
            if THOUGHT in text and _UNREAD not in text:
                yield text.rpartition(ASKED)[2]
