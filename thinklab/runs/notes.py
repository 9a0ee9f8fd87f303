"""Notes that end in commands to copy."""

from collections.abc import Iterable

_COMMAND = "\n    "


def with_commands(text: str, commands: Iterable[str]) -> str:
    """A note that ends in commands, each indented on a line of its own. Whatever shows it must not wrap those."""
    return _COMMAND.join([text, *commands])


def text_and_commands(note: str) -> tuple[str, list[str]]:
    text, *commands = note.split(_COMMAND)
    return text, commands
