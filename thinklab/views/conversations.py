"""A problem as the turns that the model was given, for any view to lay out."""

from __future__ import annotations

import json
from typing import NamedTuple

from thinklab.datasets.conversations import Message
from thinklab.datasets.problems import Problem
from thinklab.datasets.prompting import prompt_messages
from thinklab.runs.settings import Settings

LEFT_OUT = "…"  # in place of a role


class Turn(NamedTuple):
    role: str
    text: str


def sent_messages(problem: Problem, settings: Settings) -> list[Message]:
    return prompt_messages(problem, settings.system, settings.prompt, settings.shots)


def has_turns(problem: Problem, settings: Settings) -> bool:
    """Whether the question alone would not show what the model saw. A shared system prompt is among the settings."""
    return problem.is_conversation or bool(settings.shots)


def shown_turns(problem: Problem, settings: Settings, most: int = 40, *, always: bool = False) -> list[Turn]:
    """Empty for a plain question, unless `always`. A long conversation keeps its first turn and its last ones."""
    if not always and not has_turns(problem, settings):
        return []
    turns = [Turn(turn["role"], _text(turn)) for turn in sent_messages(problem, settings)]
    if len(turns) <= most:
        return turns
    return [turns[0], Turn(LEFT_OUT, f"{len(turns) - most + 1:,} turns are left out"), *turns[1 - most :]]


def _text(message: Message) -> str:
    calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))
