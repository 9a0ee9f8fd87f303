"""How a model's prompts open the thinking: what a deployment must know, and cannot read from a run's rows."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from thinklab.budgets.markers import PromptState
from thinklab.budgets.notices import collected
from thinklab.budgets.request import Request
from thinklab.budgets.rules import Rule
from thinklab.chat.prompts import Chat
from thinklab.chat.template import Messages
from thinklab.errors import InputError

_QUESTION = [{"role": "user", "content": "?"}]
_DATE = datetime(2000, 1, 1)
_NO_LIMIT = 2**31


@dataclass(frozen=True)
class Opening:
    opened: bool  # the template opens the thinking block
    inside: int  # its tokens after that marker
    marker_tokens: list[int]  # how many the opening marker has, and the closing one
    has_switch: bool  # an argument of the template turns the thinking off
    off_suffix: str  # what the off rule adds to the template's text
    sequence: str | None  # the model's injected sequence, if that is not just the closing marker
    off_arguments: Mapping[str, Any] = field(default_factory=dict)  # the template's own switch, if it is another
    off_word: str = ""  # what the off rule adds to a message, where that is the template's switch
    xml_tool_calls: bool = False  # the template writes tool calls as Qwen3.5's does, by which llama.cpp knows it

    @classmethod
    def of(cls, chat: Chat, system: str | None, arguments: Mapping[str, Any]) -> "Opening":
        messages: Messages = [{"role": "system", "content": system}] * (system is not None) + _QUESTION
        request, markers = Request(template_arguments=arguments, now=_DATE, context=_NO_LIMIT), chat.markers
        has_switch, suffix, own_switch, word = False, "", {}, ""
        with collected():  # the sweep itself gives these warnings
            on = chat.prompt(messages, request)
            with suppress(InputError):  # a template may refuse to turn the thinking off
                off = chat.prompt(messages, replace(request, rule=Rule("off")))
                worded, switch = chat.switched_off(messages, arguments)
                switched = chat.vocabulary.encode(chat.template.render(worded, switch, _DATE))
                suffix = chat.vocabulary.decode(off.ids[len(switched) :])
                word = chat.switch.word[1] if chat.switch.word and worded != messages else ""
                has_switch = not word and (switched != on.ids or not suffix)
                own_switch = {name: value for name, value in chat.switch.off.items() if switch.get(name) is value}
                own_switch.pop("enable_thinking", None)
        sizes = [
            len(marker.ids) if marker else 0 for marker in ((markers.start, markers.end) if markers else [None] * 2)
        ]
        own = chat.vocabulary.decode(markers.inject) if markers and markers.inject != markers.end.ids else None
        xml = chat.template.has_xml_tool_calls
        return cls(on.state.opened, on.state.inside, sizes, has_switch, suffix, own, own_switch, word, xml)

    @property
    def state(self) -> PromptState:
        return PromptState(self.opened, inside=self.inside)


def template_digest(chat: Chat, arguments: Mapping[str, Any]) -> str:
    probe = chat.template.render(_QUESTION, arguments, _DATE)
    return hashlib.sha256(json.dumps([chat.template.source, probe]).encode()).hexdigest()
