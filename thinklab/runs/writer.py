"""Writes a run folder: one writer at a time, and never in a way that a kill could leave half done."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from thinklab.core.problem import Problem
from thinklab.errors import InputError, ThinklabError
from thinklab.notes import Note, warn
from thinklab.runs import migrations, shards
from thinklab.runs.index import ShardIndex
from thinklab.runs.manifest import MANIFEST, Manifest
from thinklab.runs.record import Key, Record, add_stretch

SAVE_SECONDS = 10.0
_PAID_SAVE_SECONDS = 0.5
_SAVE_PARTS = 512
_LOCK = ".thinklab-lock"
_LITTER = (".DS_Store", ".ipynb_checkpoints", "Thumbs.db")  # left by merely looking at a folder


def stored_manifest(folder: Path, supplied: Sequence[Problem] | None = None) -> Manifest | None:
    """The manifest of the run in `folder`, or None where a new run may start. Refuses a folder of other things."""
    if os.path.lexists(folder / MANIFEST):
        return Manifest.read(folder, supplied)
    if os.path.isfile(folder):
        raise InputError(f"{folder} is a file: out must name a folder", "out")
    with _writing(folder):
        names = sorted(os.listdir(folder)) if os.path.lexists(folder) else []
    if others := [name for name in names if name not in (_LOCK, MANIFEST + shards.TEMPORARY, *_LITTER)]:
        raise InputError(
            f"{folder} is not a thinklab run, and holds other things ({others[0]!r}): give a new or empty folder", "out"
        )
    return None


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Holds the lock of a folder that `stored_manifest` has accepted. The system drops it if this process dies."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / _LOCK).acquire(blocking=False)
        except Timeout:
            raise ThinklabError(f"another sweep is writing to {folder}: wait for it, or give another folder") from None
    with lock:
        yield


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = Path(error.filename or folder)
        raise ThinklabError(f"cannot write to {path}: {shards.explain_os_error(path, error)}") from None


class Writer:
    """Adds parts to a locked folder. What is stored is never written again. `paid` parts are saved almost at once.

    Attributes:
        index: The shards as they were at the start, or at the last `reopen`.
        unfinished: The samples under way.
    """

    def __init__(self, folder: Path, manifest: Manifest, *, paid: bool = False) -> None:
        self._folder, self._manifest, self._paid = folder, manifest, paid
        self.index = ShardIndex(folder, manifest)
        for fault in self.index.faults.values():
            if isinstance(fault, shards.UnreadableShard):
                raise ThinklabError(f"{fault}. Mend that, or remove it to have its rows generated again")
        self.unfinished = UnfinishedSamples(folder, self.index)
        self._number = max(map(shards.shard_number, shards.list_shards(folder / shards.SHARDS)), default=0)
        self._last_shard = {key: parts[-1].number for key, parts in self.index.parts.items()}
        self._unsaved: dict[Key, Record] = {}
        with _writing(folder):
            manifest.write(folder)
            (folder / shards.SHARDS).mkdir(exist_ok=True)
            for leftover in folder.glob(f"*/*{shards.TEMPORARY}"):
                leftover.unlink()
            for path in self.index.faults:
                text = f"the shard {path} is damaged: it is set aside, and its rows are generated again"
                warn(Note("shard_set_aside", text))
                path.replace(path.with_suffix(".damaged"))
        self._saved_at = time.monotonic()

    def add(self, parts: Iterable[Record], stretches: Iterable[Record] = ()) -> None:
        """Saves when enough time has passed or enough has gathered. So call it often, also with nothing."""
        self.unfinished.add(list(stretches))
        for part in parts:
            if part.key in self._unsaved:  # a shard holds one part of a sample
                self._unsaved[part.key].absorb(part)
            else:
                self._unsaved[part.key] = part
        seconds = _PAID_SAVE_SECONDS if self._paid else SAVE_SECONDS
        if len(self._unsaved) >= _SAVE_PARTS or time.monotonic() - self._saved_at >= seconds:
            self.save()

    def save(self) -> None:
        parts, grader_id = self._unsaved, self._manifest.grader_id
        if parts:
            rows = [shards.encode_part(part, self._last_shard.get(key), grader_id) for key, part in parts.items()]
            shards.write_shard(self._folder / shards.SHARDS, self._number + 1, rows)
            self._number += 1
            self._last_shard |= dict.fromkeys(parts, self._number)
            self._unsaved, self._saved_at = {}, time.monotonic()
        with _writing(self._folder):
            self.unfinished.save({key for key, part in parts.items() if part.branches}, self._number)

    def reopen(self) -> None:
        """Saves, and brings `index` up to date."""
        self.save()
        self.index = ShardIndex(self._folder, self._manifest)
        self.unfinished = UnfinishedSamples(self._folder, self.index)

    def finish(self) -> None:
        self.save()
        self._manifest.write_json(self._folder)
        with suppress(OSError):  # it still holds samples that another call began
            (self._folder / shards.GROWING).rmdir()


class UnfinishedSamples:
    """The stretches in `growing/`. Each names its sample's last shard with branches, and counts until there is another.

    When a part takes a sample's tokens into a shard, its stretches are deleted, so no token is written thrice.
    """

    def __init__(self, folder: Path, index: ShardIndex) -> None:
        self._directory, self._index = folder / shards.GROWING, index
        self._needed_by: dict[Path, set[Key]] = {}  # for each file, the samples that still need it
        self._stored: dict[Key, list[Record]] = {}
        self._unsaved: list[Record] = []
        self._last_shard: dict[Key, int] = {}  # with branches, where that is newer than the index
        for path in shards.list_shards(self._directory):
            self._needed_by[path] = set()
            try:
                with shards.reading_shard(path):
                    rows = migrations.with_current_columns(shards.open_shard(path).read()).to_pylist()
            except shards.DamagedShard:  # its tokens are simply generated again
                continue
            for row in rows:
                stretch = shards.decode_part(row)
                if row["follows"] == self._follows(stretch.key):
                    self._stored.setdefault(stretch.key, []).append(stretch)
                    self._needed_by[path].add(stretch.key)
        self._number = max(map(shards.shard_number, self._needed_by), default=0)

    def resume(self, new: Record) -> Record:
        """Where a sample stands: its next part, or `new` if it has none yet, with what was saved as it grew."""
        record = self._index.next_part(new.key) if new.key in self._index.parts else new
        for stretch in self._stored.pop(record.key, ()):
            add_stretch(record, stretch)
        return record

    def add(self, stretches: list[Record]) -> None:
        self._unsaved += stretches

    def save(self, finished: set[Key], shard: int) -> None:
        """Writes the new stretches, and deletes those of the samples whose `finished` part is now in `shard`."""
        self._last_shard |= dict.fromkeys(finished, shard)
        stretches = [stretch for stretch in self._unsaved if stretch.key not in finished]
        if stretches:
            self._directory.mkdir(exist_ok=True)
            self._number += 1
            rows = [shards.encode_part(stretch, self._follows(stretch.key)) for stretch in stretches]
            path = shards.write_shard(self._directory, self._number, rows)
            self._needed_by[path] = {stretch.key for stretch in stretches}
        self._unsaved = []
        for path, keys in list(self._needed_by.items()):
            keys -= finished
            if not keys:
                path.unlink(missing_ok=True)
                del self._needed_by[path]

    def _follows(self, key: Key) -> int | None:
        part = self._index.last_with_branches(key)
        return self._last_shard.get(key, part.number if part else None)
