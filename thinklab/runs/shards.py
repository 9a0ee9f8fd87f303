"""The Parquet shards of a run folder: a row for each part of a sample. A shard's name holds its checksum."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from thinklab.core.cell import CELL, SETTING, Cell
from thinklab.core.completion import Outcome
from thinklab.errors import ThinklabError
from thinklab.grading.base import Grade
from thinklab.grading.probes import Question
from thinklab.rules.policy import Probe
from thinklab.runs.record import Branch, Probes, Record, Row

SHARDS, GROWING = "shards", "growing"  # the directories of finished parts, and of unfinished samples
TEMPORARY = ".thinklab-tmp"

_NAME = re.compile(r"(\d+)-([0-9a-f]{16})\.parquet")
_PARTS_PER_GROUP = 16  # a row group is the least that showing one completion has to read

_BRANCH = pa.struct(
    [
        ("parent", pa.int32()),
        ("at", pa.int32()),
        ("forced", pa.int32()),
        ("tokens", pa.list_(pa.int32())),
        ("pieces", pa.list_(pa.binary())),
        ("start", pa.int32()),
        ("scores", pa.list_(pa.list_(pa.float32()))),
        ("bias", pa.int64()),
    ]
)
_ROW = pa.struct(
    [
        ("rule", pa.string()),
        ("thinking_budget", pa.int64()),
        ("response_budget", pa.int64()),
        ("thinking_tokens", pa.int64()),
        ("response_tokens", pa.int64()),
        ("total_tokens", pa.int64()),
        ("thinking_end", pa.string()),
        ("finish_reason", pa.string()),
        ("reply", pa.large_string()),
        ("predicted", pa.string()),
        ("correct", pa.bool_()),
        ("leaked", pa.bool_()),
        ("reopened", pa.bool_()),
        ("branch", pa.int32()),
        ("close_at", pa.int32()),
        ("reply_at", pa.int32()),
        ("injected", pa.list_(pa.list_(pa.int32()))),
        ("eos_id", pa.int32()),
        ("own_reply", pa.large_string()),
        (SETTING, pa.string()),
        ("looped", pa.bool_()),
        ("probe_tokens", pa.int64()),
        ("prompt_tokens", pa.int64()),
        ("partial_credit", pa.float64()),
        ("pushed", pa.bool_()),
    ]
)
_PROBE = pa.struct(
    [
        ("opening", pa.string()),
        ("limit", pa.int32()),
        ("kind", pa.string()),
        ("position", pa.int32()),
        ("answer", pa.string()),
        ("confidence", pa.float64()),
        ("tokens", pa.int32()),
        ("text", pa.string()),
    ]
)
GRADE_FIELDS = ("predicted", "correct", "partial_credit")
_VERDICT = pa.struct([_ROW.field(name) for name in (*CELL, SETTING, *GRADE_FIELDS)])
SCHEMA = pa.schema(
    [
        ("problem_id", pa.string()),
        ("sample", pa.int64()),
        ("seed", pa.int64()),
        ("generated_tokens", pa.int64()),
        ("branches", pa.list_(_BRANCH)),
        ("cells", pa.list_(_ROW)),
        ("logged", pa.string()),
        ("verdicts", pa.list_(_VERDICT)),
        ("follows", pa.int64()),
        ("graded_by", pa.string()),
        ("probes", pa.list_(_PROBE)),
    ]
)


class DamagedShard(ThinklabError):
    """A shard whose bytes are not those that were written."""


class UnreadableShard(ThinklabError):
    """A shard that may well be whole, but cannot be reached."""


def encode_part(part: Record, follows: int | None = None, grader_id: str | None = None) -> dict[str, Any]:
    """A part as a row of a shard. `follows` is the number of the shard that holds the sample's previous part."""
    return {
        "problem_id": part.problem_id,
        "sample": part.sample,
        "seed": part.seed,
        "generated_tokens": part.generated_tokens,
        "branches": [branch._asdict() for branch in part.branches],
        "cells": [cell._asdict() | vars(row) | row.outcome._asdict() for cell, row in part.rows.items()],
        "logged": None if part.logged is None else json.dumps(part.logged),
        "verdicts": [cell._asdict() | vars(grade) for cell, grade in part.verdicts.items()],
        "follows": follows,
        "graded_by": grader_id,
        "probes": [question._asdict() | vars(probe) for (question, _), probe in part.probes.items()],
    }


def decode_part(stored: dict[str, Any], grader_id: str | None = None) -> Record:
    """A row of a shard as a part, without the verdicts of any other grader than `grader_id`."""
    part = Record(
        stored["problem_id"],
        stored["sample"],
        stored["seed"],
        branches=[Branch(**branch) for branch in stored["branches"]],
        generated_tokens=stored["generated_tokens"],
        logged=json.loads(stored["logged"] or "null"),
        probes=decode_probes(stored["probes"] or ()),
    )
    for row in stored["cells"]:
        row["injected"] = tuple(map(tuple, row["injected"]))
        part.rows[_cell_of(row)] = Row(row["branch"], Outcome(**{name: row[name] for name in Outcome._fields}))
    if stored["graded_by"] == grader_id:
        for verdict in stored["cells"] + (stored["verdicts"] or []):
            if verdict["correct"] is not None:
                part.set_grade(_cell_of(verdict), Grade(**{name: verdict[name] for name in GRADE_FIELDS}))
    return part


def decode_probes(stored: Iterable[dict[str, Any]]) -> Probes:
    probes = {}
    for values in stored:
        question = Question(*(values.pop(name) for name in Question._fields))
        probes[question, values["position"]] = Probe(**values)
    return probes


def _cell_of(stored: dict[str, Any]) -> Cell:
    return Cell(stored["rule"], stored["thinking_budget"], stored["response_budget"], stored[SETTING])


def write_shard(directory: Path, number: int, parts: list[dict[str, Any]]) -> Path:
    sink, table = pa.BufferOutputStream(), pa.Table.from_pylist(parts, SCHEMA)
    pq.write_table(table, sink, compression="zstd", row_group_size=_PARTS_PER_GROUP, write_statistics=False)
    data = sink.getvalue().to_pybytes()
    path = directory / f"{number:06d}-{xxhash.xxh3_64_hexdigest(data)}.parquet"
    write_atomically(path, data)
    return path


def open_shard(path: Path) -> pq.ParquetFile:
    """Reads the whole file, and checks its checksum."""
    with reading_shard(path):
        data = path.read_bytes()
        match = _NAME.fullmatch(path.name)
        if not match or match[2] != xxhash.xxh3_64_hexdigest(data):
            raise DamagedShard(f"the shard {path} is damaged: its bytes do not match the checksum in its name")
        return pq.ParquetFile(pa.BufferReader(data))


def list_shards(directory: Path) -> list[Path]:
    """Oldest first."""
    with reading_shard(directory):
        names = os.listdir(directory) if os.path.lexists(directory) else []
    paths = (directory / name for name in names if name.endswith(".parquet") and not name.startswith("."))
    return sorted(paths, key=lambda path: (shard_number(path), path.name))


def shard_number(path: Path) -> int:
    match = _NAME.fullmatch(path.name)
    return int(match[1]) if match else 0


def group_of(metadata: pq.FileMetaData, row: int) -> tuple[int, int]:
    """The row group of a shard's row, and its place in that group."""
    return divmod(row, metadata.row_group(0).num_rows)


@contextmanager
def reading_shard(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a shard into an error that names it."""
    try:
        yield
    except (OSError, pa.ArrowException, KeyError) as error:
        if isinstance(error, OSError) and error.errno:
            raise UnreadableShard(f"cannot read {path}: {explain_os_error(path, error)}") from None
        raise DamagedShard(f"the shard {path} is damaged, or is not thinklab's: {error}") from None


def explain_os_error(path: Path, error: OSError) -> str:
    if os.path.islink(path) and not os.path.exists(path):
        return f"it is a link to {os.readlink(path)}, which leads nowhere"
    return os.strerror(error.errno) if error.errno else str(error)


def write_atomically(path: Path, data: bytes) -> None:
    """After a kill or a full disk, `path` is either as it was or whole."""
    temporary = path.with_name(path.name + TEMPORARY)
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise ThinklabError(
            f"could not write {path}: {error.strerror or error}. What was saved before is intact; "
            "fix that, and repeat the call to continue."
        ) from error
