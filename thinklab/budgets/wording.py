"""How a rule changes the prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

BUDGET, QUESTION = "{budget}", "{question}"


@dataclass(frozen=True)
class Wording:
    """What a cell's prompt has in place of the ordinary one. It is false where that is nothing."""

    prompt: str | None = None  # the last user turn, around QUESTION
    system: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    # For the chat template too, but a server that offers chat alone gets it in the request.
    level: Mapping[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())
