"""Samples that are still being generated. They are saved a stretch at a time, apart from the finished ones.

A stretch is a part that holds only the tokens since the last stretch, without their bytes. A finished sample is
written to a shard in one piece and its stretches are deleted, so each token is written twice at most in one call.
"""

from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from thinklab.budgets.completion import NO_ID
from thinklab.runs import shards
from thinklab.runs.cells import Cell
from thinklab.runs.record import Branch, Record
from thinklab.runs.shards import Key
from thinklab.runs.store import Store


@dataclass
class Stretches:
    """Cuts one growing record into stretches."""

    _ends: list[int] = field(default_factory=list)
    _cells: frozenset[Cell] = frozenset()
    _probes: int = 0

    def next(self, record: Record) -> Record | None:
        """What is new, if anything."""
        branches = []
        for index, branch in enumerate(record.branches):
            start = self._ends[index] if index < len(self._ends) else branch.start
            new = branch.tokens[start - branch.start :]
            pieces = branch.pieces if new[:1] == [NO_ID] else []  # no vocabulary can spell those again
            scores = None if branch.scores is None else branch.scores[start - branch.start :]
            branches.append(branch._replace(tokens=new, pieces=pieces, start=start, scores=scores))
        rows = {cell: row for cell, row in record.rows.items() if cell not in self._cells}
        generated = record.generated_tokens
        probes = dict(islice(record.probes.items(), self._probes, None))
        if not generated or not (rows or probes or any(branch.tokens for branch in branches)):
            return None
        self._ends, self._cells = [branch.length for branch in branches], frozenset(record.rows)
        self._probes = len(record.probes)
        return Record(*record.key, record.seed, branches, rows, generated, record.logged, probes=probes)


def take_up(record: Record, stretch: Record) -> None:
    """Adds a stretch to the record that it was cut from, unless one before it was lost."""
    held = [(branch.start, branch.length) for branch in record.branches] + [(0, 0)] * len(stretch.branches)
    if all(first <= branch.start <= end for branch, (first, end) in zip(stretch.branches, held, strict=False)):
        # A stretch lists all branches, and one that starts a branch anew may come from another attempt.
        del record.branches[len(stretch.branches) :]
        for index, branch in enumerate(stretch.branches[: len(record.branches)]):
            record.branches[index] = record.branches[index]._replace(
                parent=branch.parent, at=branch.at, forced=branch.forced
            )
        copies = [Branch._make(map(copy, branch)) for branch in stretch.branches]
        record.absorb(replace(stretch, branches=copies))
        record.generated_tokens = stretch.generated_tokens


class Growing:
    """A folder's stretches. Each names its sample's last shard with branches, and counts until there is another."""

    def __init__(self, folder: Path, store: Store) -> None:
        self._directory, self._store = folder / shards.GROWING, store
        self._files: dict[Path, set[Key]] = {}  # the samples that still need each
        self._stored: dict[Key, list[Record]] = {}
        self._unsaved: list[Record] = []
        for path in shards.list_shards(self._directory):
            self._files[path] = set()
            try:
                stretches = shards.open_shard(path).read().to_pylist()
            except shards.DamagedShard:  # its tokens are simply generated again
                continue
            for stored in stretches:
                stretch = Record.from_arrow(stored)
                if stored["follows"] == self._follows(stretch.key):
                    self._stored.setdefault(stretch.key, []).append(stretch)
                    self._files[path].add(stretch.key)
        self._number = max(map(shards.shard_number, self._files), default=0)

    def resume(self, record: Record) -> Record:
        for stretch in self._stored.pop(record.key, ()):
            take_up(record, stretch)
        return record

    def add(self, stretches: list[Record]) -> None:
        self._unsaved += stretches

    def save(self, finished: set[Key]) -> None:
        """Writes the new stretches, and deletes those of the samples that are now `finished` and in a shard."""
        if stretches := [stretch for stretch in self._unsaved if stretch.key not in finished]:
            self._directory.mkdir(exist_ok=True)
            self._number += 1
            stored = [stretch.to_arrow() | {"follows": self._follows(stretch.key)} for stretch in stretches]
            self._files[shards.write_shard(self._directory, self._number, stored)] = {each.key for each in stretches}
        self._unsaved = []
        for path, keys in list(self._files.items()):
            keys -= finished
            if not keys:
                path.unlink(missing_ok=True)
                del self._files[path]

    def _follows(self, key: Key) -> int | None:
        place = self._store.last_with_branches(key)
        return place.number if place else None
