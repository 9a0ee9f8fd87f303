"""Notes that end in commands to copy."""

import json
import re
from collections.abc import Iterable
from typing import Any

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


def exact_json(value: Any, indent: int | None = None) -> str:
    """Readable in any script, with escapes only for what cannot be seen."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return "".join(
        each if each.isprintable() or each == "\n" else json.dumps(each)[1:-1].replace("\x7f", r"\u007f")
        for each in text
    )
