"""The Parquet shards of a run folder. A shard's name holds its number and a checksum of its bytes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from thinklab.errors import ThinklabError
from thinklab.runs.record import SCHEMA

SHARDS, GROWING = "shards", "growing"  # the directories of finished parts, and of samples under way
TEMPORARY = ".thinklab-tmp"
Key = tuple[str, int]  # problem id, sample

_NAME = re.compile(r"(\d+)-([0-9a-f]{16})\.parquet")
_GROUP = 16  # records in a row group: the least that showing one completion has to read


class DamagedShard(ThinklabError):
    """A shard whose bytes are not those that were written."""


class UnreadableShard(ThinklabError):
    """A shard that may well be whole, but cannot be got at."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a shard into an error that names it."""
    try:
        yield
    except (OSError, pa.ArrowException, KeyError) as error:
        if isinstance(error, OSError) and error.errno:
            raise UnreadableShard(f"cannot read {path}: {why_not(path, error)}") from None
        raise DamagedShard(f"the shard {path} is damaged, or is not thinklab's: {error}") from None


def why_not(path: Path, error: OSError) -> str:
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


def list_shards(directory: Path) -> list[Path]:
    """Oldest first."""
    with reading(directory):
        names = os.listdir(directory) if os.path.lexists(directory) else []
    paths = (directory / name for name in names if name.endswith(".parquet") and not name.startswith("."))
    return sorted(paths, key=lambda path: (shard_number(path), path.name))


def shard_number(path: Path) -> int:
    return int(match[1]) if (match := _NAME.fullmatch(path.name)) else 0


def write_shard(directory: Path, number: int, records: list[dict[str, Any]]) -> Path:
    sink, table = pa.BufferOutputStream(), pa.Table.from_pylist(records, SCHEMA)
    pq.write_table(table, sink, compression="zstd", row_group_size=_GROUP, write_statistics=False)
    data = sink.getvalue().to_pybytes()
    path = directory / f"{number:06d}-{xxhash.xxh3_64_hexdigest(data)}.parquet"
    write_atomically(path, data)
    return path


def open_shard(path: Path) -> pq.ParquetFile:
    with reading(path):
        data = path.read_bytes()
        match = _NAME.fullmatch(path.name)
        if not match or match[2] != xxhash.xxh3_64_hexdigest(data):
            raise DamagedShard(f"the shard {path} is damaged: its bytes do not match the checksum in its name")
        return pq.ParquetFile(pa.BufferReader(data))


def keys_of(table: pa.Table) -> list[Key]:
    return list(zip(table["problem_id"].to_pylist(), table["sample"].to_pylist(), strict=True))


def group_of(metadata: pq.FileMetaData, place: int) -> tuple[int, int]:
    """A record's row group, and its place in that."""
    return divmod(place, metadata.row_group(0).num_rows)
