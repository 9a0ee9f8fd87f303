"""Finds how a chat template turns the thinking on and off, by trying what might."""

import re
from typing import Any

from thinklab.budgets.formats import Format, Switch
from thinklab.chat.rendering import ASKED, OFF_VALUES, ON_VALUES, QUESTION, USUAL_SWITCHES, Renderings
from thinklab.chat.template import Messages

_OFF_WORDS = ("/no_think", "/nothink")
_WITH_SYSTEM = [{"role": "system", "content": "system-prompt"}, QUESTION]
OF_THINKING = re.compile(r"(?<![a-z])(?:think|thought|reason)", re.IGNORECASE)
_ON_HOW_TO_THINK = re.compile(
    r"step.by.step|(?:think\w*|thought|reason\w*) (?:process|steps|through|before|first|carefully|deeply)",
    re.IGNORECASE,
)


def find_switch(shown: Renderings, format_: Format) -> Switch:
    default = shown.prompt({})
    on: dict[str, Any] = {}
    off: dict[str, Any] = {}
    cue = ""
    for name, prompts in shown.by_argument.items():
        offs, ons = ([each for each in prompts if each[0] in values] for values in (OFF_VALUES, ON_VALUES))
        if shown.prompt({name: 512}) != shown.prompt({name: 1024}):  # a number, although False would pass for 0
            offs = [each for each in offs if each[0] is not False]
        if is_level := _is_level_of_none(shown, name):
            offs, ons = ([(value, shown.prompt({name: value}))] for value in ("none", "high"))
        closing = [value for value, text in offs if format_.ends_closed(text)]
        opening = [value for value, text in ons if not format_.ends_closed(text)]
        if closing and not format_.ends_closed(default):
            off[name] = closing[0]
        elif closing and opening:
            off[name], on = closing[0], on or {name: opening[0]}
        elif offs and ons and not format_.ends_closed(default):
            # A switch may change no more than the instructions.
            (off_value, without), (on_value, told) = offs[0], ons[0]
            adds_markers = format_.opener in told and format_.opener not in without
            if without != told and (name in USUAL_SWITCHES or adds_markers or is_level):
                off[name] = off_value
                if default == without and format_.opener and not on:
                    on, cue = {name: on_value}, _cue(told, without + shown.prompt({name: off_value}, _WITH_SYSTEM))
    word = None if off or format_.ends_closed(default) else _off_word(shown, format_)
    return Switch(on, off, word, cue)


def _is_level_of_none(shown: Renderings, name: str) -> bool:
    """Whether the template only prints this argument, as a level of reasoning that is "none" by default."""
    default, none, high = (shown.prompt(given) for given in ({}, {name: "none"}, {name: "high"}))
    prints_it = high != none and high.replace("high", "none") == none.replace("high", "none")
    return bool(OF_THINKING.search(name)) and prints_it and default == none


def _cue(told: str, without: str) -> str:
    """The longest line, sentence or control token that only the prompt with thinking has."""
    pieces = re.split(rf"\n|\. |{ASKED}|(?=<\|)|(?<=\|>)", told)
    return max((piece for piece in pieces if piece not in without), key=len, default="")


def _off_word(shown: Renderings, format_: Format) -> tuple[str, str] | None:
    words = ((role, word) for role in ("user", "system") for word in _OFF_WORDS)
    return next((word for word in words if format_.ends_closed(shown.prompt({}, with_word([QUESTION], word)))), None)


def with_word(messages: Messages, word: tuple[str, str]) -> Messages:
    """The messages with a word at the end of the last one of its role."""
    role, text = word
    at = max((at for at, message in enumerate(messages) if message["role"] == role), default=None)
    if at is None:
        return [{"role": role, "content": text}, *messages]
    return [*messages[:at], {**messages[at], "content": f"{messages[at]['content']} {text}"}, *messages[at + 1 :]]


def displaced_instructions(shown: Renderings, format_: Format, switch: Switch) -> str:
    """A line on thinking that the template writes by default, and drops for a system prompt."""
    with_system = shown.prompt(switch.on, _WITH_SYSTEM)
    lines = re.split(r"\n|<[|｜][^<>]*>|(?<=\. )", shown.prompt(switch.on).partition(ASKED)[0])
    lost = [line for line in lines if with_system and line not in with_system]
    if format_.end in with_system.partition(ASKED)[0]:
        return ""
    return max(
        [line for line in lost if format_.end in line] or filter(_ON_HOW_TO_THINK.search, lost), key=len, default=""
    )
