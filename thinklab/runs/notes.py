"""Notes that end in commands to copy."""

import re
from collections.abc import Iterable

_COMMAND = "\n    "


def with_commands(text: str, commands: Iterable[str]) -> str:
    """A note that ends in commands, each indented on a line of its own. Whatever shows it must not wrap those."""
    return _COMMAND.join([text, *commands])


def text_and_commands(note: str) -> tuple[str, list[str]]:
    text, *commands = note.split(_COMMAND)
    return text, commands


def without_remedy(note: str) -> str:
    """For a caption. A caveat that ends in commands says what is wrong in its first two sentences."""
    text, commands = text_and_commands(note)
    return " ".join(re.split(r"(?<=\.) (?=[A-Z])", text)[:2]) if commands else text
