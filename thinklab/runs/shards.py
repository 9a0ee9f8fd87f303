"""The Parquet shards of a run folder. A shard's name holds its number and a checksum of its bytes."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from thinklab.errors import ThinklabError
from thinklab.runs.record import SCHEMA, Record

TEMPORARY = ".thinklab-tmp"
Key = tuple[str, int]  # problem id, sample

_NAME = re.compile(r"(\d+)-([0-9a-f]{16})\.parquet")
_GROUP = 16  # records in a row group: the least that showing one completion has to read


class DamagedShard(ThinklabError):
    """A shard whose bytes are not those that were written."""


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
        temporary.unlink(missing_ok=True)
        raise ThinklabError(
            f"could not write {path}: {error.strerror or error}. What was saved before is intact; "
            "fix that, and repeat the call to continue."
        ) from error


def list_shards(folder: Path) -> list[Path]:
    """Oldest first. Where two hold one sample, the later one counts."""
    paths = (path for path in (folder / "shards").glob("*.parquet") if not path.name.startswith("."))
    return sorted(paths, key=lambda path: (shard_number(path), path.name))


def shard_number(path: Path) -> int:
    return int(match[1]) if (match := _NAME.fullmatch(path.name)) else 0


def write_shard(folder: Path, number: int, table: pa.Table) -> Path:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", row_group_size=_GROUP, write_statistics=False)
    data = sink.getvalue().to_pybytes()
    path = folder / "shards" / f"{number:06d}-{xxhash.xxh3_64_hexdigest(data)}.parquet"
    write_atomically(path, data)
    return path


def to_table(records: Iterable[Record]) -> pa.Table:
    return pa.Table.from_pylist([record.to_arrow() for record in records], SCHEMA)


def open_shard(path: Path) -> pq.ParquetFile:
    data = path.read_bytes()
    match = _NAME.fullmatch(path.name)
    if not match or match[2] != xxhash.xxh3_64_hexdigest(data):
        raise DamagedShard(f"the shard {path} is damaged: its bytes do not match the checksum in its name")
    return pq.ParquetFile(pa.BufferReader(data))


def keys_of(table: pa.Table) -> list[Key]:
    return list(zip(table["problem_id"].to_pylist(), table["sample"].to_pylist(), strict=True))


def read_record(shard: pq.ParquetFile, place: int) -> Record:
    group, offset = divmod(place, shard.metadata.row_group(0).num_rows)
    return Record.from_arrow(shard.read_row_group(group).slice(offset, 1).to_pylist()[0])
