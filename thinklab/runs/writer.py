"""Writes a run folder: one writer at a time, and never in a way that a kill could leave half done."""

import os
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from thinklab.datasets.problems import Problem
from thinklab.errors import InputError, ThinklabError, ThinklabWarning
from thinklab.runs import shards
from thinklab.runs.growth import Growing
from thinklab.runs.interrupts import ending_as_signalled
from thinklab.runs.manifest import MANIFEST, Manifest
from thinklab.runs.record import Record
from thinklab.runs.shards import Key
from thinklab.runs.store import Store

SAVE_SECONDS = 10.0
_PAID_SAVE_SECONDS = 0.5
_SAVE_RECORDS = 512
_LOCK = ".thinklab-lock"
_LITTER = (".DS_Store", ".ipynb_checkpoints", "Thumbs.db")  # left by merely looking at a folder


def stored_manifest(folder: Path, supplied: Sequence[Problem] | None = None) -> Manifest | None:
    """The manifest of the run in `folder`; None where a new run may start there."""
    if os.path.lexists(folder / MANIFEST):
        return Manifest.read(folder, supplied)
    if os.path.isfile(folder):
        raise InputError(f"{folder} is a file: out must name a folder", "out")
    with _writing(folder):
        found = sorted(os.listdir(folder)) if os.path.lexists(folder) else []
    if others := [name for name in found if name not in (_LOCK, MANIFEST + shards.TEMPORARY, *_LITTER)]:
        raise InputError(
            f"{folder} is not a thinklab run, and holds other things ({others[0]!r}): give a new or empty folder", "out"
        )
    return None


@contextmanager
def lock_folder(folder: Path, supplied: Sequence[Problem] | None = None) -> Iterator[Manifest | None]:
    """Holds the folder's lock, which the system drops when its holder dies, and gives the stored manifest.

    A signal that a sweep has put off ends the process when this block ends, since nothing is written after it.
    """
    stored_manifest(folder, supplied)  # before anything is put into a folder that is not ours
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / _LOCK).acquire(blocking=False)
        except Timeout:
            raise ThinklabError(f"another sweep is writing to {folder}: wait for it, or give another folder") from None
    with ending_as_signalled(), lock:
        yield stored_manifest(folder, supplied)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = Path(error.filename or folder)
        raise ThinklabError(f"cannot write to {path}: {shards.why_not(path, error)}") from None


class Writer:
    """Adds parts to a locked folder. What is stored is never written again."""

    def __init__(self, folder: Path, manifest: Manifest, *, paid: bool = False) -> None:
        self._folder, self._manifest, self._paid = folder, manifest, paid
        self.store = Store(folder, manifest)
        for fault in self.store.faults.values():
            if isinstance(fault, shards.UnreadableShard):
                raise ThinklabError(f"{fault}. Mend that, or remove it to have its rows generated again")
        self._growing = Growing(folder, self.store)
        self._number = max(map(shards.shard_number, shards.list_shards(folder / shards.SHARDS)), default=0)
        with _writing(folder):
            manifest.write(folder)
            (folder / shards.SHARDS).mkdir(exist_ok=True)
            for leftover in folder.glob(f"*/*{shards.TEMPORARY}"):
                leftover.unlink()
            for path in self.store.faults:
                message = f"the shard {path} is damaged: it is set aside, and its rows are generated again"
                warnings.warn(message, ThinklabWarning, stacklevel=2)
                path.replace(path.with_suffix(".damaged"))
        self._last = {key: chain[-1].number for key, chain in self.store.parts.items()}
        self._unsaved: dict[Key, Record] = {}
        self._saved_at = time.monotonic()

    def resume(self, new: Record) -> Record:
        """Where a sample stands: the start of its next part, or else `new`, with what was saved as it grew."""
        return self._growing.resume(self.store.next_part(new.key) if new.key in self.store.parts else new)

    def add(self, parts: Iterable[Record], stretches: Iterable[Record] = ()) -> None:
        """Saves when enough time has passed or enough has gathered; so call it often, also with nothing."""
        self._growing.add(list(stretches))
        for part in parts:
            if (first := self._unsaved.setdefault(part.key, part)) is not part:  # a shard has one part of a sample
                first.absorb(part)
        seconds = _PAID_SAVE_SECONDS if self._paid else SAVE_SECONDS
        if len(self._unsaved) >= _SAVE_RECORDS or time.monotonic() - self._saved_at >= seconds:
            self.save()

    def save(self) -> None:
        unsaved, stamp = self._unsaved, {"graded_by": self._manifest.grader_id}
        if unsaved:
            parts = [part.to_arrow() | stamp | {"follows": self._last.get(key)} for key, part in unsaved.items()]
            shards.write_shard(self._folder / shards.SHARDS, self._number + 1, parts)
            self._number += 1
            self._last |= dict.fromkeys(unsaved, self._number)
            self._unsaved = {}
        with _writing(self._folder):
            self._growing.save({key for key, part in unsaved.items() if part.branches})
        if unsaved:
            self._saved_at = time.monotonic()

    def reopen(self) -> None:
        """Brings `store` up to date."""
        self.save()
        self.store = Store(self._folder, self._manifest)
        self._growing = Growing(self._folder, self.store)

    def finish(self) -> None:
        self.save()
        self._manifest.write_json(self._folder)
        with suppress(OSError):  # samples of another call are still under way
            (self._folder / shards.GROWING).rmdir()
