"""Writes a run folder: one writer at a time, and never in a way that a kill could leave half done."""

import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from filelock import FileLock, Timeout

from thinklab.errors import InputError, ThinklabError, ThinklabWarning
from thinklab.runs import shards, upgrade
from thinklab.runs.cells import Cell
from thinklab.runs.manifest import MANIFEST, Manifest
from thinklab.runs.record import Record
from thinklab.runs.shards import Key

SAVE_SECONDS = 10.0
_SAVE_RECORDS = 512
_LOCK = ".thinklab-lock"
_LITTER = (".DS_Store", ".ipynb_checkpoints", "Thumbs.db")  # left by merely looking at a folder
_CELL_COLUMNS = [f"cells.list.element.{name}" for name in ("rule", "thinking_budget", "response_budget")]


class Stored(NamedTuple):
    shard: Path
    place: int
    cells: frozenset[Cell]


def stored_manifest(folder: Path) -> Manifest | None:
    """The manifest of the run in `folder`; None where a new run may start there."""
    if (folder / MANIFEST).exists():
        return Manifest.read(folder)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file: out must name a folder", "out")
    found = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    if others := [name for name in found if name not in (_LOCK, MANIFEST + shards.TEMPORARY, *_LITTER)]:
        raise InputError(
            f"{folder} is not a thinklab run, and holds other things ({others[0]!r}): give a new or empty folder", "out"
        )
    return None


def index_shards(folder: Path) -> tuple[dict[Key, Stored], list[Path]]:
    """Where each sample is stored and which cells it has, and the shards that are damaged."""
    index: dict[Key, Stored] = {}
    damaged = []
    cell_sets: dict[frozenset[Cell], frozenset[Cell]] = {}  # nearly all samples have the same cells
    for path in shards.list_shards(folder):
        try:
            table = shards.open_shard(path).read(["problem_id", "sample", *_CELL_COLUMNS])
        except shards.DamagedShard:
            damaged.append(path)
            continue
        for place, (key, cells) in enumerate(zip(shards.keys_of(table), table["cells"].to_pylist(), strict=True)):
            found = frozenset(Cell(*cell.values()) for cell in cells)
            index[key] = Stored(path, place, cell_sets.setdefault(found, found))
    return index, damaged


@contextmanager
def lock_folder(folder: Path) -> Iterator[Manifest | None]:
    """Holds the folder's lock, which the system drops when its holder dies, and gives the stored manifest."""
    stored_manifest(folder)  # before anything is put into a folder that is not ours
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise ThinklabError(f"another sweep is writing to {folder}: wait for it, or give another folder") from None
    except OSError as error:
        raise ThinklabError(f"cannot write to {folder}: {error.strerror or error}") from None
    with lock:
        yield stored_manifest(folder)


class Writer:
    """Adds records to a locked folder. A sample that gains cells is written anew, and its older copy dropped."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        manifest.write(folder)
        (folder / "shards").mkdir(exist_ok=True)
        for leftover in (folder / "shards").glob(f"*{shards.TEMPORARY}"):
            leftover.unlink()
        self._number = max(map(shards.shard_number, shards.list_shards(folder)), default=0)
        self.index, damaged = index_shards(folder)
        for path in damaged:
            message = f"the shard {path} is damaged: it is set aside, and its rows are generated again"
            warnings.warn(message, ThinklabWarning, stacklevel=2)
            path.replace(path.with_suffix(".damaged"))
        self._open = lru_cache(maxsize=8)(shards.open_shard)
        self._unsaved: dict[Key, Record] = {}
        self._saved_at = time.monotonic()

    def stored(self, key: Key) -> Record | None:
        where = self.index.get(key)
        return None if where is None else upgrade.read_record(self._open(where.shard), where.place, self._manifest)

    def add(self, records: Iterable[Record]) -> None:
        """Saves when enough time has passed or enough has gathered; so call it often, also with nothing."""
        self._unsaved |= {(record.problem_id, record.sample): record for record in records}
        if len(self._unsaved) >= _SAVE_RECORDS or time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if records := list(self._unsaved.values()):
            path = self._write(shards.to_table(records))
            cells = frozenset[Cell]()
            for place, record in enumerate(records):
                cells = cells if cells == record.rows.keys() else frozenset(record.rows)
                self.index[record.problem_id, record.sample] = Stored(path, place, cells)
            self._unsaved, self._saved_at = {}, time.monotonic()

    def finish(self) -> None:
        """Saves, and drops the older copies, so that each trunk is stored once."""
        self.save()
        current = Counter(where.shard for where in self.index.values())
        for path in shards.list_shards(self._folder):
            if current[path]:
                shard = shards.open_shard(path)
                if current[path] == shard.metadata.num_rows:
                    continue
                table = shard.read()
                self._write(table.filter([self.index[key].shard == path for key in shards.keys_of(table)]))
            path.unlink()

    def _write(self, table: pa.Table) -> Path:
        self._number += 1
        return shards.write_shard(self._folder, self._number, table)
