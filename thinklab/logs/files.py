"""Reads the rows of a log, from files or from memory."""

import gzip
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinklab.datasets.conversations import is_conversation
from thinklab.datasets.files.decoding import decode
from thinklab.datasets.files.reading import read_file
from thinklab.datasets.tables import Layout, SourceRow
from thinklab.datasets.values import Written
from thinklab.errors import InputError
from thinklab.logs.formats import inspect_ai
from thinklab.logs.formats.servers import is_response
from thinklab.logs.formats.table import NAMED_COLUMNS, format_of

_LONE_RECORD_BYTES = 2**25


def read_logs(source: Any, layout: Layout, encoding: str | None) -> list[tuple[str, list[SourceRow]]]:
    """The name and the rows of each log in a file, a list of files, a list of dicts or a DataFrame."""
    if hasattr(source, "columns") and hasattr(source, "notna"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    several = isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping)
    items = list(source) if several else [source]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        paths = [Path(item).expanduser() for item in items]
        names = [path.name for path in paths]
        if len(set(names)) < len(names):
            names = [f"{name} (file {number})" for number, name in enumerate(names, 1)]
        logs = [(name, _read_rows(path, layout, encoding)) for name, path in zip(names, paths, strict=True)]
    elif encoding is not None:
        raise InputError("encoding= is for files", "encoding")
    else:
        logs = [("traces", [(f"item {number}", _plain(item)) for number, item in enumerate(items, 1)])]
    return [(name, _checked(name, rows)) for name, rows in logs]


def _plain(value: Any) -> Any:
    """pandas gives the lists within a Parquet file as arrays, at any depth."""
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_plain, value)) if isinstance(value, list) else value


def _checked(name: str, rows: list[SourceRow]) -> list[SourceRow]:
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f"{name}, {place}: expected an object with named fields, not {row!r:.60}")
    if not rows:
        raise InputError(f"{name} holds no outputs")
    return [(place, {str(column).strip(): value for column, value in row.items()}) for place, row in rows]


def _read_rows(path: Path, layout: Layout, encoding: str | None) -> list[SourceRow]:
    if path.is_dir():
        raise InputError(f"{path} is a folder: give the log file in it, or a list of files")
    if (samples := inspect_ai.read_archive(path)) is not None:
        if encoding is not None:
            raise InputError(f"encoding= is for text files, and {path.name} is not one", "encoding")
        return samples
    # A reader of problems would take the choices or the messages of a log's only row for its rows.
    with suppress(OSError, EOFError, zlib.error, ValueError, RecursionError), path.open("rb") as file:
        data = (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(_LONE_RECORD_BYTES)
        if b"{" in data[:64] and b"\n{" not in data.strip() and not data.startswith(b"PK"):
            lone = json.loads(decode(data, path.name, encoding), parse_float=Written)
            if isinstance(lone, dict) and _is_row(lone):
                return [("line 1", lone)]
    return read_file(path, layout, encoding=encoding)


def _is_row(value: dict[str, Any]) -> bool:
    own_format = format_of([value]) is not NAMED_COLUMNS
    return own_format or any(is_response(each) or is_conversation(each) for each in (value, *value.values()))
