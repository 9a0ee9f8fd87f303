"""Reads a log into entries: for each row, what was asked, what came back, and the gold if it is there."""

import gzip
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from thinklab.datasets.files.decoding import decode
from thinklab.datasets.files.reading import read_file
from thinklab.datasets.tables import Layout, SourceRow, candidates, is_blank, key
from thinklab.datasets.values import as_text
from thinklab.errors import InputError
from thinklab.logs.outputs import (
    Asked,
    Output,
    asked_of,
    finish_of,
    harness_request,
    holds_choices,
    is_harness_row,
    outputs_of,
)

_LONE_RECORD_BYTES = 2**25
# Tiers of usual names, as in tasks.tables. In a log, "answer" beside "gold" is the model's, and "prompt" beside
# "question" is the question with its instructions.
_NAMES = {
    "output": (
        "output outputs modeloutput modeloutputs response responses modelresponse completion completions resps",
        "generation generations generatedtext trace choices content message reply",
        "prediction messages text",
    ),
    "reasoning": ("reasoningcontent reasoning", "thinking thinkingcontent thought thoughts"),
    "answer": (
        "gold goldanswer groundtruth correctanswer expectedanswer referenceanswer target gt",
        "answer expected reference answerkey finalanswer",
        "label solution",
    ),
    "question": ("question problem", "questiontext problemtext query 问题 题目"),
    "prompt": ("prompt input messages request instruction",),
    "id": ("problemid questionid docid customid", "id uniqueid uid qid taskid"),
    "finish": ("finishreason finishreasons", "stopreason"),
    "model": ("model modelname modelid",),
}
_HARNESS_ONLY = ("doc", "arguments", "filtered_resps", "filter", "metrics", "doc_hash", "prompt_hash", "target_hash")


class Columns(NamedTuple):
    """The columns that the caller named. A dot reaches into a nested object."""

    question: str | None = None
    answer: str | None = None
    id: str | None = None
    output: str | None = None
    reasoning: str | None = None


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

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"


def read_entries(source: Any, columns: Columns, encoding: str | None) -> tuple[str, list[Entry]]:
    """The name and the entries of a file, a list of files, a list of dicts or a DataFrame."""
    for role, column in columns._asdict().items():
        if column is not None and not isinstance(column, str):
            raise InputError(f"{role} must be the name of a column, not {column!r}", role)
    if hasattr(source, "columns") and hasattr(source, "notna"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    several = isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping)
    items = list(source) if several else [source]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        paths = [Path(item).expanduser() for item in items]
        names = [path.name for path in paths]
        if len(set(names)) < len(names):
            names = [f"{name} (file {number})" for number, name in enumerate(names, 1)]
        logs = [(name, _read_rows(path, columns, encoding)) for name, path in zip(names, paths, strict=True)]
    elif encoding is not None:
        raise InputError("encoding= is for files", "encoding")
    else:
        logs = [("traces", [(f"item {number}", item) for number, item in enumerate(items, 1)])]
    name = logs[0][0] + (f" and {len(logs) - 1} more" if logs[1:] else "")
    return name, [entry for file, rows in logs for entry in _entries(file, rows, columns)]


def _read_rows(path: Path, columns: Columns, encoding: str | None) -> list[SourceRow]:
    if path.is_dir():
        raise InputError(f"{path} is a folder: give the log file in it, or a list of files")
    # A reader of problems would take the choices of a log's only response for its rows.
    with suppress(OSError, EOFError, zlib.error, ValueError, RecursionError), path.open("rb") as file:
        data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(_LONE_RECORD_BYTES)
        lone = json.loads(decode(data, path.name, encoding))
        if any(holds_choices(_get(lone, f"{at}choices")) for at in ("", "response.", "response.body.")):
            return [("line 1", lone)]
    return read_file(path, Layout(columns.question, columns.answer or columns.output), encoding=encoding)


def _entries(file: str, rows: list[SourceRow], given: Columns) -> Iterator[Entry]:
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f"{file}, {place}: expected an object with named fields, not {row!r:.60}")
    if not rows:
        raise InputError(f"{file} holds no outputs")
    if is_harness_row(rows[0][1]):  # it repeats each row for every filter
        rows = [(place, row) for place, row in rows if row.get("filter") == rows[0][1].get("filter")]
    flat = [(place, _flatten(row)) for place, row in rows]
    columns = _find_columns(file, flat, given)
    for (place, row), (_, whole) in zip(flat, rows, strict=True):
        try:
            entry = _entry(file, place, row, columns)
            if is_harness_row(whole):
                prompt, limit = harness_request(whole)
                entry = replace(entry, asked=asked_of(prompt), max_tokens=limit)
                entry.others.update(dict.fromkeys(_HARNESS_ONLY))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}, {place}: the row {error}.") from None
        yield entry


def _flatten(row: Mapping[Any, Any]) -> dict[str, Any]:
    """The row, with the fields of the problem that it carries brought to the top."""
    flat = {str(name).strip(): value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}
    for nest in ("doc", "metadata"):
        if isinstance(flat.get(nest), dict):
            flat |= {name: value for name, value in flat[nest].items() if name not in flat}
    return flat


def _get(row: Any, column: str | None) -> Any:
    if column is None or not isinstance(row, dict):
        return None
    outer, dot, inner = column.partition(".")
    return row[column] if column in row else _get(row.get(outer), inner) if dot else None


def _find_columns(file: str, rows: list[SourceRow], given: Columns) -> dict[str, list[str]]:
    """Each role's columns: one, or its several spellings where files were joined."""
    filled = list(dict.fromkeys(name for _, row in rows for name, value in row.items() if not is_blank(value)))
    known = list(dict.fromkeys(name for _, row in rows for name in row))
    listed = ", ".join(repr(name[:40]) for name in known[:30])
    found: dict[str, list[str]] = {}
    for role, column in given._asdict().items():
        if column is not None:
            nested = any(_get(row, column) is not None for _, row in rows)
            found[role] = [column] if nested else candidates(role, known, column)
            if not found[role]:
                raise InputError(f"{file}: there is no column {column!r} among {listed}", role)
    if "output" not in found and is_harness_row(rows[0][1]):
        found |= {"output": ["resps"], "reasoning": [], "finish": [], "model": [], "prompt": []}
        found.setdefault("answer", ["target"])
    options = [] if any(holds_choices(row.get("choices")) for _, row in rows) else ["choices"]
    # "thinking": true and "reasoning": {"effort": "low"} are settings of the request.
    settings = [name for name in known if not any(_is_prose(row.get(name)) for _, row in rows)]
    for role in (role for role in _NAMES if role not in found):
        taken = [name for names in found.values() for name in names if name != "messages"] + options
        taken += settings if role == "reasoning" else []
        tiers = (
            [name for name in among if key(name) in tier.split() and name not in taken]
            for among in ((filled, known) if role == "output" else (filled,))
            for tier in _NAMES[role]
        )
        found[role] = next(filter(None, tiers), [])
        if role in Columns._fields and role != "id":
            _refuse_ambiguity(file, rows, role, found[role])
    if not found["output"]:
        raise InputError(f"{file}: no column of outputs was recognised among {listed}. Name it with output=", "output")
    return found


def _is_prose(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_prose, value))
    return isinstance(value, str) and not (value.isascii() and value.isalnum()) and not is_blank(value)


def _refuse_ambiguity(file: str, rows: list[SourceRow], role: str, names: list[str]) -> None:
    for place, row in rows if len(names) > 1 else ():
        if len({str(row[name]) for name in names if not is_blank(row.get(name))}) > 1:
            raise InputError(
                f"{file}, {place}: the {role} is ambiguous, since the columns {names[0]!r} and {names[1]!r} differ. "
                f"Choose one, as in {role}={names[0]!r}",
                role,
            )


def _entry(file: str, place: str, row: dict[str, Any], columns: dict[str, list[str]]) -> Entry:
    values = {
        role: next((value for name in names if not is_blank(value := _get(row, name))), None)
        for role, names in columns.items()
    }

    def text(role: str) -> str | None:
        try:
            return None if values[role] in (None, []) else as_text(values[role])
        except ValueError as error:
            raise ValueError(f"has a {role} that {error}") from None

    outputs = outputs_of(values["output"])

    def for_each_output(role: str) -> list[Any]:
        value = values[role]
        if isinstance(value, list) and len(value) != len(outputs):
            raise ValueError(f"lists {len(outputs)} outputs, but {len(value)} values in {columns[role][0]!r}")
        return value if isinstance(value, list) else [value] * len(outputs)

    outputs = [
        Output(
            output.text,
            output.reasoning or (None if is_blank(reasoning) else outputs_of(reasoning)[0].text),
            output.finish or finish_of(finish),
            text("model") or output.model,
        )
        for output, reasoning, finish in zip(outputs, *map(for_each_output, ("reasoning", "finish")), strict=True)
    ]
    asked = asked_of(values["prompt"])
    if isinstance(values["question"], list | dict):
        asked, values["question"] = asked_of(values["question"]), None
    used = {name for names in columns.values() for name in names}
    others = {name: value for name, value in row.items() if name not in used}
    return Entry(file, place, text("question"), asked, text("answer"), text("id"), outputs, None, others)
