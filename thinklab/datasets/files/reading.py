"""Read a file's rows. Its content tells the format, since extensions mislead."""

import gzip
import io
import json
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

from thinklab.datasets.conversations import is_conversation
from thinklab.datasets.files.decoding import decode
from thinklab.datasets.files.delimited import read_delimited
from thinklab.datasets.files.spreadsheets import read_workbook
from thinklab.datasets.tables import Layout, SourceRow, candidates, check_row_count, rows_of_grid
from thinklab.datasets.values import Written
from thinklab.errors import InputError, ThinklabWarning

MAX_BYTES = 512 * 2**20

_JSON_START = re.compile(r'\s*(?:(?://|#).*\n\s*)*(?:\{\s*["\'}]|\[\s*(?:[{\]]|\[\s*["{]))')
_FENCE = re.compile(r"\s*```(?:[ct]sv|jsonl?|te?xt)?\n")
_BETWEEN_VALUES = re.compile(r"(?:[\s,\x1e]+|(?://|#).*)*")
_CUT_CHARACTER = re.compile(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")
_DECODER = json.JSONDecoder(parse_float=Written, strict=False)


def read_file(path: Path, layout: Layout, *, sheet: str | None = None, encoding: str | None = None) -> list[SourceRow]:
    """Return the rows of a CSV, TSV, JSON, JSONL, Parquet or xlsx file, gzipped or not."""
    name, data = path.name, _read_bytes(path)
    is_workbook, is_parquet = data.startswith(b"PK\x03\x04"), data.startswith(b"PAR1")
    if sheet is not None and not is_workbook:
        raise InputError(f"sheet= is for xlsx workbooks, and {name} is not one.", field="sheet")
    if encoding is not None and (is_workbook or is_parquet):
        raise InputError(f"encoding= is for text files, and {name} is not one.", field="encoding")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is an old .xls workbook, or has a password. Save it as plain xlsx or as CSV.")
    if is_workbook:
        _check_archive(data, name)
        return read_workbook(data, name, layout, sheet)
    if data.removeprefix(b"\xef\xbb\xbf").startswith(b'{"'):  # a last line may be cut within a character
        data = data[:-3] + _CUT_CHARACTER.sub(b"", data[-3:])
    text = "" if is_parquet else decode(data, name, encoding)
    if re.search(r"[\x01-\x08]", text[:8]):
        raise InputError(f"{name} is not a text, Parquet or xlsx file.")
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the data. Fetch the file with: git lfs pull")
    if re.match(r"\s*<(?:!doctype|html|\?xml)", text, re.IGNORECASE):
        raise InputError(f"{name} is a web page or XML, not a table. Download the raw file, or save it as CSV.")
    if fence := _FENCE.match(text):  # pasted from a chat; its first line stays, blank, so that line numbers hold
        text = "\n" * fence[0].count("\n") + text[fence.end() :].rstrip().removesuffix("```")
    if not is_parquet and not _JSON_START.match(text):
        return read_delimited(text, name, layout)
    if is_parquet:
        rows = _read_parquet(data, name)
    else:
        values = _json_values(text, name)
        items = _json_items(values[0][1], name, layout) if len(values) == 1 else None
        items = items if items is not None else [each for value in values for each in _spread(*value)]
        items = [(place, {"messages": item} if is_conversation(item) else item) for place, item in items]
        if items and all(isinstance(item, list) for _, item in items):
            return rows_of_grid([item for item in items if any(item[1])], name, layout)
        rows = [(place, item) for place, item in items if item != {}]
    if layout.header is not None:
        raise InputError(f"header= is for tables, and the rows of {name} name their own columns.", field="header")
    return rows


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{name} holds more than {MAX_BYTES // 2**20} MiB, which is the limit. Load a part of it.")


def _read_bytes(path: Path) -> bytes:
    try:
        _check_size(path.stat().st_size, path.name)
        with path.open("rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if packed else file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    _check_size(len(data), path.name)
    return data


def _check_archive(data: bytes, name: str) -> None:
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    except zipfile.BadZipFile as error:
        raise InputError(f"{name} is a damaged workbook or archive ({error}). Save or download it again.") from error
    if not any(member.filename.startswith("xl/") for member in members):
        raise InputError(
            f"{name} is an archive or document, but no xlsx workbook. Unpack it, or save it as xlsx or CSV."
        )
    _check_size(sum(member.file_size for member in members), name)


def _read_parquet(data: bytes, name: str) -> list[SourceRow]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_row_count(file.metadata.num_rows, name)
        _check_size(sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)), name)
        table = file.read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is a damaged Parquet file ({error}). Write or download it again.") from error
    table = table.drop_columns([column for column in table.column_names if column.startswith("__index_level_")])
    return [(f"row {number}", row) for number, row in enumerate(table.to_pylist(), 1)]


def _json_values(text: str, name: str) -> list[tuple[str, Any]]:
    """Return each top-level value with its line: one for JSON, many for JSONL, even if they are indented."""
    check_row_count(text.count("\n{"), name)
    values: list[tuple[str, Any]] = []
    at, line, counted = 0, 1, 0
    while (at := _BETWEEN_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if values and _is_cut(text[at:].rstrip("\n "), error.pos - at, error.msg):
                message = f"{name}, line {line}: left out the last line, which is cut short."
                warnings.warn(message, ThinklabWarning, stacklevel=2)
                break
            # A JSONL row that stops short shows only on the next line.
            where = line if values or text.startswith("{", error.pos - error.colno + 1) else error.lineno
            raise InputError(
                f"{name}, line {where}: this is not valid JSON ({error.msg}). Repair or remove it."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"{name}, line {line}: the JSON is nested too deeply, or a number is too long.") from None
        values.append((f"line {line}", value))
    return values


def _is_cut(rest: str, fault_at: int, fault: str) -> bool:
    """Whether the rest of a file is the start of one JSONL row, as a job that was killed leaves it."""
    runs_out = fault.startswith("Unterminated") or re.fullmatch(r"[\w.+\\-]*", rest[fault_at:])
    return "\n" not in rest and rest.startswith(("{", "[")) and bool(runs_out)


def _spread(place: str, value: Any) -> list[tuple[str, Any]]:
    if (
        isinstance(value, list)
        and value
        and all(isinstance(item, dict) for item in value)
        and not is_conversation(value)
    ):
        return [(f"{place}, item {number}", item) for number, item in enumerate(value, 1)]
    return [(place, value)]


def _json_items(value: Any, name: str, layout: Layout) -> list[tuple[str, Any]] | None:
    """Return the rows within a whole JSON document, or None if it is itself one row."""
    if isinstance(value, dict):
        question = next(iter(candidates("question", value, layout.question)), None)
        lists = [key for key, each in value.items() if isinstance(each, list) and each and isinstance(each[0], dict)]
        if question and is_conversation(value[question]):
            return None
        has_rows = any(
            candidates("question", value[key][0], layout.question) and not is_conversation(value[key]) for key in lists
        )
        if question and (candidates("answer", value, layout.answer) or not (layout.needs_answers or has_rows)):
            if not isinstance(value[question], list | dict) or question in lists:
                return None
            return list(rows_of_columns(value, name))
        if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):  # pandas' "split"
            return [("item 0", value["columns"]), *(_json_items(value["data"], name, layout) or [])]
        if len(lists) > 1:
            lists = [key for key in lists if candidates("question", value[key][0], layout.question)] or lists
        if len(lists) > 1:
            raise InputError(
                f"{name} holds several lists of rows: {', '.join(lists)}. Load the JSON and pass one of them."
            )
        if not lists and value and all(isinstance(each, dict) for each in value.values()):  # rows by id
            return [
                (f"entry {key!r}", row if candidates("id", row) else {"id": key} | row) for key, row in value.items()
            ]
        if not lists:
            return None
        value = value[lists[0]]
    check_row_count(len(value), name)
    return [(f"item {number}", item) for number, item in enumerate(value, 1)]


def rows_of_columns(columns: dict[str, Any], name: str) -> list[SourceRow]:
    """Return the rows of a mapping from names to whole columns."""
    whole = {key: each for key, each in columns.items() if isinstance(each, list | tuple | dict)}
    keyed = {key: each if isinstance(each, dict) else dict(enumerate(each)) for key, each in whole.items()}
    if len({len(each) for each in keyed.values()}) != 1:
        sizes = ", ".join(f"{key} has {len(each)}" for key, each in keyed.items()) or "there are none"
        raise InputError(f"{name}: the columns must be lists of one length, but {sizes}.")
    indexes = next(iter(keyed.values()))
    return [(f"row {n}", {key: each.get(at) for key, each in keyed.items()}) for n, at in enumerate(indexes, 1)]
