"""A model's chat as it was for run format version 1, to tell which of those runs rest on a wrong reading.

A marker was looked for in the tokenizer and the template's source, and an empty block turned the thinking off.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from thinklab.budgets.formats import TAG_PAIRS, Format
from thinklab.budgets.markers import markers_of
from thinklab.budgets.notices import collected
from thinklab.budgets.request import Request
from thinklab.budgets.rules import Rule
from thinklab.chat.prompts import Chat, Prompt
from thinklab.chat.template import Messages
from thinklab.errors import InputError

_DATE = datetime(2000, 1, 1)
_PAIRS = {pair.start: pair.end for pair in TAG_PAIRS if pair.start}


def former_chat(chat: Chat) -> Chat:
    (start, end, injected, eos), source = chat.given, chat.template.source
    added = set(chat.vocabulary.added.values())
    known = {first: last for first, last in _PAIRS.items() if last in added or first in source or last in source}
    if start is None and end is None:
        start = min(known, key=lambda first: first not in source, default=None)
    elif start is None:
        start = next((first for first, last in known.items() if last == end), None)
    if end is None and start is not None:
        end = _PAIRS.get(start) or next(iter(known.values()), None)
    markers = markers_of(chat.vocabulary, Format(start, end), **injected) if end else None
    return replace(chat, markers=markers, eos=eos or chat.eos, guessed=False, doubt="")


def corrections(chat: Chat, messages: Messages, arguments: Mapping[str, Any], *, has_off: bool) -> list[str]:
    """Where `chat` differs from the former one, for a run with these messages and arguments."""
    former = former_chat(chat)
    old, new = former.describe(), chat.describe()

    def changes(kind: str) -> bool:
        request = Request(Rule(kind), template_arguments=arguments, now=_DATE)
        return _prompt(former, messages, request) != _prompt(chat, messages, request)

    if any(old[name] != new[name] for name in ("think_start", "think_end")):
        return [f"it took the thinking to have {_markers(old)}, where the model has {_markers(new)}"]
    found = {
        "it had other EOS tokens": old["eos_ids"] != new["eos_ids"],
        "it left the tags around the response in the reply": "response_wrapper" in new,
        "it did not see that the thinking is off by default": changes("operator"),
        "its off rule may not have turned the thinking off": has_off and changes("off"),
    }
    return [text for text, differs in found.items() if differs]


def _prompt(chat: Chat, messages: Messages, request: Request) -> Prompt | None:
    try:
        with collected():  # the sweep itself gives these warnings
            return replace(chat.prompt(messages, request), warnings=())
    except InputError:
        return None


def _markers(described: Mapping[str, Any]) -> str:
    named = [repr(described[name]) for name in ("think_start", "think_end") if described[name]]
    return " and ".join(named) or "no markers"
