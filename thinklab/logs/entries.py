"""Reads a log into entries: for each row, what was asked, what came back, and the gold if it is there."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from thinklab.budgets.formats import KNOWN_PAIRS
from thinklab.budgets.quoted import used_at
from thinklab.datasets.conversations import is_conversation
from thinklab.datasets.golds import gold_text, is_structured
from thinklab.datasets.options import are_letters, several
from thinklab.datasets.tables import Layout, SourceRow, is_blank
from thinklab.datasets.values import as_text
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.kinds import OTHER_GOLDS
from thinklab.logs.asked import Asked, asked_of
from thinklab.logs.columns import Columns, find_columns, flatten, value_at
from thinklab.logs.files import read_logs
from thinklab.logs.formats import evalscope, lm_eval
from thinklab.logs.formats.base import Format
from thinklab.logs.formats.servers import outputs_of
from thinklab.logs.formats.table import format_of
from thinklab.logs.outputs import Output, finish_of, prompt_tokens_of

__all__ = ["Columns", "Entry", "read_entries"]


@dataclass(frozen=True)
class Entry:
    file: str
    place: str
    question: str | None
    asked: Asked
    answer: str | None
    id: str | None
    outputs: list[Output]
    max_tokens: int | None
    others: dict[str, Any]
    answer_column: str | None = None  # if the gold was found by its column's usual name

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"


def read_entries(source: Any, columns: Columns, encoding: str | None) -> tuple[str, list[Entry]]:
    """The name and the entries of a file, a list of files, a list of dicts or a DataFrame."""
    for role, column in columns._asdict().items():
        if column is not None and not isinstance(column, str):
            raise InputError(f"{role} must be the name of a column, not {column!r}", role)
    logs = evalscope.joined(read_logs(source, Layout(columns.question, columns.answer or columns.output), encoding))
    name = logs[0][0] + (f" and {len(logs) - 1} more" if logs[1:] else "")
    entries = [entry for file, rows in logs for entry in _entries(file, lm_eval.without_repeats(rows), columns)]
    return name, entries


@contextmanager
def _reading(file: str, place: str, layout: Format) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}, {place}: the row {error}.") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{file}, {place}: the row is not laid out as in {layout.name} ({error!r}).") from None


def _entries(file: str, source: list[SourceRow], given: Columns) -> Iterator[Entry]:
    places, originals = [place for place, _ in source], [row for _, row in source]
    layout, rows = format_of(originals), []
    for place, original in source:
        with _reading(file, place, layout):
            row = layout.read(original)
        rows.append(row._replace(fields=flatten(row.fields), outputs=None if given.output else row.outputs))
    settled = {*rows[0].roles, *(() if rows[0].outputs is None else ("output", "reasoning", "finish"))}
    flat = [(place, row.fields) for place, row in zip(places, rows, strict=True)]
    columns = find_columns(file, flat, originals, given, settled)

    entries = []
    for place, row, original in zip(places, rows, originals, strict=True):
        with _reading(file, place, layout):
            values = dict(row.roles) | {role: _first(names, original, row.fields) for role, names in columns.items()}
            outputs = outputs_of(values["output"]) if row.outputs is None else row.outputs
        entries.append((place, row, values, outputs))
    if given.reasoning is None and _is_reference([(values.get("reasoning"), own) for _, _, values, own in entries]):
        message = (
            f"{file}: the outputs hold their own thinking, so the column {columns.pop('reasoning')[0]!r} is not taken "
            "for it. If it is the model's thinking, name it with reasoning="
        )
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    used = {name for names in columns.values() for name in names} | ({OTHER_GOLDS} if given.answer else set())
    answer_column = None if given.answer else next(iter(columns.get("answer", [])), None)
    for place, row, values, outputs in entries:
        with _reading(file, place, layout):
            question, asked = _question(values)
            answer, id_ = _gold(values), _text(values, "id")
            outputs = _completed(outputs, values, columns, prompt_tokens_of(row.fields))
        others = {name: value for name, value in row.fields.items() if name not in used}
        yield Entry(file, place, question, asked, answer, id_, outputs, row.max_tokens, others, answer_column)


def _first(columns: list[str], *rows: dict[str, Any]) -> Any:
    return next((value for name in columns for row in rows if not is_blank(value := value_at(row, name))), None)


def _is_reference(rows: list[tuple[Any, list[Output]]]) -> bool:
    """Whether a column of reasoning is a reference solution: most outputs beside it have other thinking."""

    def differs(reasoning: str, output: Output) -> bool:
        marked = any(used_at(output.text, marker) for pair in KNOWN_PAIRS.items() for marker in pair)
        own = output.reasoning or (output.text if marked else None)
        return own is not None and reasoning.strip() not in own

    found = [differs(reasoning, outputs[0]) for reasoning, outputs in rows if isinstance(reasoning, str)]
    return 2 * sum(found) > len(found)


def _text(values: dict[str, Any], role: str) -> str | None:
    try:
        return None if is_blank(value := values.get(role)) or value == [] else as_text(value)
    except ValueError as error:
        raise ValueError(f"has {'a' if role == 'question' else 'an'} {role} that {error}") from None


def _gold(values: dict[str, Any]) -> str | None:
    """As in a dataset, a gold may be a JSON object, or list the letters of several options."""
    value = values.get("answer")
    if are_letters(value) and (letters := several(value)) != [value]:
        return ", ".join(letters)
    return gold_text(value) if is_structured(value) else _text(values, "answer")


def _question(values: dict[str, Any]) -> tuple[str | None, Asked]:
    if isinstance(question := values.get("question"), list | dict) or is_conversation(question):
        return None, asked_of(question)
    return _text(values, "question"), asked_of(values.get("prompt"))


def _completed(
    outputs: list[Output], values: dict[str, Any], columns: dict[str, list[str]], prompt_tokens: int | None
) -> list[Output]:
    """The outputs, with what the row says of them in other columns."""

    def for_each_output(role: str) -> list[Any]:
        value = values[role] if role in columns else None
        if isinstance(value, list) and len(value) != len(outputs):
            raise ValueError(f"lists {len(outputs)} outputs, but {len(value)} values in {columns[role][0]!r}")
        return value if isinstance(value, list) else [value] * len(outputs)

    return [
        Output(
            output.text,
            output.reasoning or (None if is_blank(reasoning) else outputs_of(reasoning)[0].text),
            output.finish or finish_of(finish),
            _text(values, "model") or output.model,
            output.prompt_tokens or prompt_tokens,
        )
        for output, reasoning, finish in zip(outputs, *map(for_each_output, ("reasoning", "finish")), strict=True)
    ]
