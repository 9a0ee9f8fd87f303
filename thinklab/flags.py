"""Command-line flags from a function: one for each keyword, typed by the signature and explained by the docstring."""

import argparse
import inspect
import json
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args, get_type_hints

from thinklab.errors import InputError


def budgets(text: str) -> list[int | None]:
    try:
        return [None if part.strip().lower() in ("none", "unlimited") else int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers or none, as in 0,16,none") from None


def token_ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:  # argparse would quote the text, which may hold a credential
        raise argparse.ArgumentTypeError(f"this is not JSON: {error}") from None


def rules(text: str) -> list[Any]:
    """Names, or JSON, in which an early exit's function is given as a grader's is."""
    if not text.lstrip().startswith(("[", "{")):
        return [name.strip() for name in text.split(",")]
    given = json_value(text)
    for rule in given if isinstance(given, list) else [given]:
        if isinstance(rule, dict) and isinstance(rule.get("signal"), str):
            rule["signal"] = grader(rule["signal"])
    return given


def price(text: str) -> float | dict[str, float]:
    """One price, or two as `input=0.5,output=2` or in JSON."""
    if text.lstrip().startswith("{"):
        return json_value(text)
    if "=" not in text:
        return float(text)
    return {name.strip(): float(amount) for name, amount in (part.split("=") for part in text.split(","))}


def marker(text: str) -> str:
    """A shell makes a line break hard to type, so `\\n` stands for one."""
    return text.replace("\\n", "\n")


def column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def columns(text: str) -> list[str | int]:
    return [column(part.strip()) for part in text.split(",") if part.strip()]


def shots(text: str) -> Any:
    return json_value(text) if text.isdecimal() or text.lstrip().startswith("[") else text


def grader(text: str) -> Any:
    """A name such as math, or what `module:name` or `file.py:name` defines. The current folder is searched first."""
    module, _, name = text.rpartition(":")
    if not module:
        return text
    path = Path(module)
    sys.path.insert(0, str(path.parent.resolve() if path.suffix == ".py" else Path.cwd()))
    try:
        return pkgutil.resolve_name(f"{path.stem if path.suffix == '.py' else module}:{name}")
    except Exception as error:  # the user's module may raise anything
        raise argparse.ArgumentTypeError(f"cannot load {text}: {type(error).__name__}: {error}") from None


# How a value is read, and how the help shows it: by the keyword's name, or else by the types that it takes.
_READERS: dict[Any, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(("thinking", "response"), (budgets, "0,16,none")),
    **dict.fromkeys(("think_start", "think_end", "think_truncate_prompt"), (marker, "'TEXT\\n'")),
    "think_truncate_prompt_ids": (token_ids, "198,703"),
    "context": (columns, "COLUMN,COLUMN"),
    **dict.fromkeys(("by", "columns"), (lambda text: [part.strip() for part in text.split(",")], "COLUMN,COLUMN")),
    "shots": (shots, "N|FILE|JSON"),
    "price": (price, "X|input=X,output=Y"),
    "grader": (grader, "NAME|MODULE:FUNCTION"),
    "rules": (rules, "operator,off|JSON"),
    **dict.fromkeys(("chat_template_kwargs", "extra_body"), (json_value, "JSON")),
    frozenset([bool]): (json_value, "true|false"),
    frozenset([int]): (int, "N"),
    frozenset([float]): (float, "X"),
    frozenset([str, int]): (column, "COLUMN"),
}


def described_arguments(function: Any) -> dict[str, str]:
    """The entries of a docstring's `Args:` section."""
    section = (inspect.getdoc(function) or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
    return {name: " ".join(text.split()) for name, text in re.findall(r"^    (\w+): (.+(?:\n {8}.+)*)", section, re.M)}


class Flags:
    """Adds a function's keywords that have defaults to `parser`. One that is not given keeps that default."""

    def __init__(
        self, parser: argparse.ArgumentParser, title: str, function: Any, *without: str, **renamed: str
    ) -> None:
        group, hints, helps = parser.add_argument_group(title), get_type_hints(function), described_arguments(function)
        parameters = inspect.signature(function).parameters
        names = [name for name, each in parameters.items() if each.default is not each.empty and name not in without]
        self.keywords = {renamed.get(name, name): name for name in names}
        for destination, name in self.keywords.items():
            types = frozenset(get_args(hints[name]) or [hints[name]]) - {type(None)}
            read, shown = _READERS.get(name) or _READERS.get(types) or (str, name.split("_")[-1].upper())
            how: Any = (
                {"action": argparse.BooleanOptionalAction} if hints[name] is bool else {"type": read, "metavar": shown}
            )
            group.add_argument(flag(destination), help=helps.get(name, "").replace("%", "%%"), **how)

    def given(self, arguments: argparse.Namespace) -> dict[str, Any]:
        values = vars(arguments)
        return {name: values[place] for place, name in self.keywords.items() if values[place] is not None}

    def refuse(self, arguments: argparse.Namespace, why: str, *allowed: str) -> None:
        for place, name in self.keywords.items():
            if vars(arguments)[place] is not None and name not in allowed:
                raise InputError(f"{flag(place)} {why}")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
