"""Command-line flags from a function: one for each keyword, typed by the signature and explained by the docstring."""

import argparse
import ast
import json
import pkgutil
import sys
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import docstring_parser.google

from thinklab.errors import InputError


def budgets(text: str) -> list[int | None]:
    try:
        return [None if part.strip().lower() in ("none", "unlimited") else int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers or none, as in 0,16,none") from None


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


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
        return names(text)
    given = json_value(text)
    listed = given if isinstance(given, list) else [given]
    for rule in listed:
        if isinstance(rule, dict) and isinstance(rule.get("signal"), str):
            rule["signal"] = grader(rule["signal"])
    return given


def price(text: str) -> float | dict[str, float | str]:
    """One price, or `input=0.5,output=2,currency=EUR`, or that in JSON."""
    if text.lstrip().startswith("{"):
        return json_value(text)
    if "=" not in text:
        return float(text)
    parts = (map(str.strip, part.split("=")) for part in text.split(","))
    return {name: value if name == "currency" else float(value) for name, value in parts}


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


# How a value is read, and how the help shows it: by the keyword's name, or else by its annotation without `| None`.
_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(("thinking", "response"), (budgets, "0,16,none")),
    **dict.fromkeys(("think_start", "think_end", "think_truncate_prompt"), (marker, "'TEXT\\n'")),
    "think_truncate_prompt_ids": (token_ids, "198,703"),
    **dict.fromkeys(("context", "options"), (columns, "COLUMN,COLUMN")),
    **dict.fromkeys(("by", "columns"), (names, "COLUMN,COLUMN")),
    "shots": (shots, "N|FILE|JSON"),
    "price": (price, "X|input=X,output=Y"),
    "grader": (grader, "NAME|MODULE:FUNCTION"),
    "rules": (rules, "operator,off|JSON"),
    **dict.fromkeys(("chat_template_kwargs", "extra_body", "task_args"), (json_value, "JSON")),
    "bool": (json_value, "true|false"),
    "int": (int, "N"),
    "float": (float, "X"),
    "Column": (column, "COLUMN"),
}
# The files of the functions that have flags. They are parsed, since importing them would take seconds.
_FILES = {
    "sweep": "api.py",
    "import_traces": "api.py",
    "load_dataset": "data/load.py",
    "load_model": "engine/loading.py",
    "connect": "remote/connect.py",
    "compare": "analysis/comparison.py",
    "check": "analysis/decisions/check.py",
    "write_report": "views/report/__init__.py",
    "serve": "server/lifecycle.py",
}


class Keyword(NamedTuple):
    name: str
    annotation: str
    help: str


def keywords_of(function: str) -> list[Keyword]:
    """A public function's arguments that have defaults."""
    module = ast.parse((Path(__file__).parents[1] / _FILES[function]).read_bytes())
    [definition] = (node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == function)
    docstring = docstring_parser.google.parse(ast.get_docstring(definition))
    helps = {entry.arg_name: entry.description for entry in docstring.params}
    signature = definition.args
    optional = signature.args[len(signature.args) - len(signature.defaults) :]
    optional += [arg for arg, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if default]
    return [Keyword(arg.arg, ast.unparse(arg.annotation or arg), helps[arg.arg] or "") for arg in optional]


class Flags:
    """Adds a flag for each keyword of a function to `parser`. One that is not given keeps the function's default."""

    def __init__(
        self,
        parser: argparse.ArgumentParser,
        title: str,
        function: str,
        without: Container[str] = (),
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        group = parser.add_argument_group(title)
        self.keywords: dict[str, str] = {}  # by the flag's name in the parsed arguments
        for name, annotation, text in keywords_of(function):
            if name in without:
                continue
            destination = (renamed or {}).get(name, name)
            self.keywords[destination] = name
            text = text.replace("%", "%%")
            if annotation == "bool":
                group.add_argument(flag(destination), help=text, action=argparse.BooleanOptionalAction)
                continue
            as_text = str, name.split("_")[-1].upper()
            read, metavar = _READERS.get(name) or _READERS.get(annotation.removesuffix(" | None"), as_text)
            group.add_argument(flag(destination), help=text, type=read, metavar=metavar)

    def given(self, arguments: argparse.Namespace) -> dict[str, Any]:
        """The keywords whose flags were given, with their values."""
        values = {name: getattr(arguments, destination) for destination, name in self.keywords.items()}
        return {name: value for name, value in values.items() if value is not None}

    def refuse(self, arguments: argparse.Namespace, why: str, but: Container[str] = ()) -> None:
        """Raises if any of these flags was given."""
        for destination, name in self.keywords.items():
            if getattr(arguments, destination) is not None and name not in but:
                raise InputError(f"{flag(destination)} {why}")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
