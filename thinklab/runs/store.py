"""Reads a folder's shards, and puts each sample together from its parts.

Shards are only ever added. Each part names the shard of the part before it, so a lost shard takes with it the parts
that build on it, and nothing else.
"""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from thinklab.budgets.early_exit import Probe
from thinklab.budgets.services import FAILED
from thinklab.errors import ThinklabError
from thinklab.grading.probes import Question
from thinklab.runs import shards, upgrade
from thinklab.runs.cells import CELL, SETTING, Cell
from thinklab.runs.manifest import Manifest
from thinklab.runs.record import SCHEMA, Branch, Earlier, Record, stored_probes
from thinklab.runs.shards import Key

_OF_PART = ["problem_id", "sample", "seed", "generated_tokens", "logged", "follows", "graded_by", "verdicts", "probes"]
_LATER_OF_PART = ("follows", "graded_by", "verdicts", "probes")
_OF_CELL = [*CELL, SETTING]
_OF_BRANCH = ["parent", "at", "forced"]
_READ_AHEAD = 2**26  # tokens, which take 4 bytes each
# This is pandas 3's `str`, whose comparisons give plain booleans.
_STRINGS = dict.fromkeys((pa.string(), pa.large_string()), pd.StringDtype("pyarrow", na_value=np.nan))


class Place(NamedTuple):
    """Where a part lies."""

    shard: Path
    number: int  # the shard's
    row: int
    serial: int  # among all parts that were read
    has_branches: bool


class Store:
    """The folder as it was when this was made. `fields` are those of the rows to read, beside the cell and the verdict.

    A row to which a service gave no output is left out, so that a sweep asks for it again. `with_failed` keeps it,
    ungraded, until another takes its place.

    Attributes:
        parts: Each sample's parts, in order.
        samples: A table of those samples, in the same order.
        rows: A table of their rows. `record` is the place of a row's sample, and `cell` that of its cell in `cells`.
        faults: The shards that could not be read.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, fields: Sequence[str] = (), *, with_failed: bool = False
    ) -> None:
        self._manifest = manifest
        self._fields = list(dict.fromkeys([*_OF_CELL, *fields, "finish_reason", "predicted", "correct"]))
        self._metadata: dict[Path, pq.FileMetaData] = {}
        self._ahead: dict[tuple[Path, int], list[np.ndarray]] = {}  # by shard and row, the tokens of each branch
        self._tokens_ahead = 0
        self.parts: dict[Key, list[Place]] = {}
        self.faults: dict[Path, ThinklabError] = {}
        table = self._read_shards(shards.list_shards(folder / shards.SHARDS))
        chains = list(self.parts.values())
        serials = np.array([place.serial for chain in chains for place in chain], np.int64)
        owners = np.full(len(table), -1)
        owners[serials] = np.repeat(np.arange(len(chains)), list(map(len, chains)))
        self._branches, self._probes = table["branches"], table["probes"]
        first = pa.array([chain[0].serial for chain in chains], pa.int64())
        self.samples = table.select(["problem_id", "sample", "seed", "logged"]).take(first)
        self.generated = np.bincount(owners[serials], table["generated_tokens"].to_numpy()[serials], len(chains))
        self.rows = self._rows(table, owners)
        if (failed := self.rows["finish_reason"] == FAILED).any():
            replaced = self.rows.duplicated(["record", "cell"], keep="last")
            self.rows = self.rows[~(failed & replaced if with_failed else failed)].reset_index(drop=True)

    def record(self, key: Key) -> Record:
        """All of a sample."""
        parts = []
        for place in self.parts[key]:
            with shards.reading(place.shard), self._open(place.shard) as shard:
                parts.append(upgrade.read_record(shard, place.row, self._manifest))
        for part in parts[1:]:
            parts[0].absorb(part)
        return parts[0]

    def next_part(self, key: Key) -> Record:
        """An empty part that follows a sample's stored ones. No response and no token's bytes are read for it."""
        tokens: list[np.ndarray] = []
        for place in self.parts[key]:
            for index, new in enumerate(self._tokens(place) if place.has_branches else ()):
                if index == len(tokens):
                    tokens.append(new)
                elif len(new):
                    tokens[index] = np.concatenate([tokens[index], new])
        forks = self.forks(key)
        scored = self._manifest.settings.logprobs
        branches = [
            Branch(*fork, [], [], len(own), [] if scored else None) for fork, own in zip(forks, tokens, strict=True)
        ]
        number, (order, bounds) = self._numbers[key], self._rows_by_sample
        cells = frozenset(self.cells[code] for code in order[bounds[number] : bounds[number + 1]])
        seed, logged = (self.samples[name][number].as_py() for name in ("seed", "logged"))
        earlier = Earlier(tokens, cells, self.probes(key))
        return Record(*key, seed, branches, logged=json.loads(logged or "null"), earlier=earlier)

    def probes(self, key: Key) -> dict[tuple[Question, int], Probe]:
        return stored_probes([each for place in self.parts[key] for each in self._probes[place.serial].as_py() or ()])

    def forks(self, key: Key) -> list[tuple[int, int, int]]:
        """The parent, the place and the number of forced tokens of each of a sample's branches."""
        last = self.last_with_branches(key)
        return [tuple(branch.values()) for branch in self._branches[last.serial].as_py()] if last else []

    def last_with_branches(self, key: Key) -> Place | None:
        return next((place for place in reversed(self.parts.get(key, ())) if place.has_branches), None)

    @cached_property
    def _numbers(self) -> dict[Key, int]:
        return {key: number for number, key in enumerate(self.parts)}

    @cached_property
    def _rows_by_sample(self) -> tuple[np.ndarray, np.ndarray]:
        record = self.rows["record"].to_numpy()
        order = np.argsort(record, kind="stable")
        return self.rows["cell"].to_numpy()[order], np.searchsorted(record[order], np.arange(len(self.parts) + 1))

    def _open(self, path: Path) -> pq.ParquetFile:
        """The checksum has been checked, so only what is wanted is read."""
        return pq.ParquetFile(path, metadata=self._metadata[path])

    def _tokens(self, place: Place) -> list[np.ndarray]:
        """A part's tokens by branch. The rest of its row group is kept, since a sweep asks for each part once."""
        if (found := self._ahead.pop((place.shard, place.row), None)) is not None:
            self._tokens_ahead -= sum(map(len, found))
            return found
        group, offset = shards.group_of(self._metadata[place.shard], place.row)
        with shards.reading(place.shard), self._open(place.shard) as shard:
            parts = shard.read_row_group(group, ["branches.list.element.tokens"], use_threads=False)["branches"]
        parts = parts.combine_chunks()
        first, lists = parts.offsets.to_pylist(), parts.flatten().field("tokens")
        bounds, tokens = lists.offsets.to_pylist(), lists.values.to_numpy()

        def arrays(at: int) -> list[np.ndarray]:  # copies, as a view would keep the whole group alive
            return [tokens[bounds[n] : bounds[n + 1]].copy() for n in range(first[at], first[at + 1])]

        for at in range(len(parts)):
            other = place.shard, place.row - offset + at
            if at != offset and other not in self._ahead and self._tokens_ahead < _READ_AHEAD:
                self._ahead[other] = arrays(at)
                self._tokens_ahead += sum(map(len, self._ahead[other]))
        return arrays(offset)

    def _read_shards(self, paths: list[Path]) -> pa.Table:
        """Every part without its tokens. Fills `parts` with those that count."""
        tables, count = [self._uniform(SCHEMA.empty_table())], 0
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            reads = {path: pool.submit(self._read_shard, path) for path in paths}
        for path, read in reads.items():
            try:
                table = read.result()
            except (shards.DamagedShard, shards.UnreadableShard) as error:
                self.faults[path] = error
                continue
            number, branches = shards.shard_number(path), pc.list_value_length(table["branches"]).to_pylist()
            for row, (key, follows) in enumerate(zip(shards.keys_of(table), table["follows"].to_pylist(), strict=True)):
                chain = self.parts.get(key, [])
                kept = next((at for at, place in enumerate(chain, 1) if place.number == follows), 0)
                if kept or follows is None:
                    self.parts[key] = [*chain[:kept], Place(path, number, row, count + row, branches[row] > 0)]
            tables.append(table)
            count += len(table)
        return pa.concat_tables(tables)

    def _read_shard(self, path: Path) -> pa.Table:
        shard = shards.open_shard(path)
        nested = [
            *(f"cells.list.element.{n}" for n in self._fields),
            *(f"branches.list.element.{n}" for n in _OF_BRANCH),
        ]
        with shards.reading(path):
            self._metadata[path] = shard.metadata
            table = shard.read([*_OF_PART, *nested], use_threads=False)
            if "reply" not in self._fields or not (places := upgrade.places_to_upgrade(shard, table)):
                return self._uniform(table)
            records = table.to_pylist()
            for place in places:
                records[place] = upgrade.read_record(shard, place, self._manifest).to_arrow()
            return self._uniform(pa.Table.from_pylist(records, SCHEMA), table)

    def _uniform(self, table: pa.Table, stored: pa.Table | None = None) -> pa.Table:
        """`table` with the columns of today's format, and with the verdicts in its shard as `stored_correct`."""
        absent = {name: pa.nulls(len(table), SCHEMA.field(name).type) for name in _LATER_OF_PART}
        columns = {
            name: table[name] if name in table.column_names or name not in absent else absent[name] for name in _OF_PART
        }
        verdicts = (table if stored is None else stored)["cells"].combine_chunks().flatten().field("correct")
        cells = _narrowed(table, "cells", self._fields, stored_correct=verdicts)
        columns["verdicts"] = _narrowed(pa.table(columns), "verdicts", [*_OF_CELL, "predicted", "correct"])
        return pa.table(columns | {"cells": cells, "branches": _narrowed(table, "branches", _OF_BRANCH)})

    def _rows(self, table: pa.Table, owners: np.ndarray) -> pd.DataFrame:
        grader = pa.scalar(self._manifest.grader_id or "")
        stands = pc.equal(table["graded_by"].fill_null(""), grader).to_numpy()
        (rows, part), (verdicts, judged_in) = _flattened(table["cells"]), _flattened(table["verdicts"])
        codes, self.cells = _cell_codes(pd.concat([rows[_OF_CELL], verdicts[_OF_CELL]]))
        rows["record"], rows["cell"] = owners[part], codes[: len(rows)]
        rows["graded"] = rows["correct"].notna().to_numpy() & stands[part]
        rows["corrected"] = rows["graded"] & rows["correct"].ne(rows.pop("stored_correct")).fillna(False).astype(bool)
        rows = rows if (owners >= 0).all() else rows[rows["record"] >= 0].reset_index(drop=True)

        verdicts["slot"] = owners[judged_in] * len(self.cells) + codes[len(part) :]
        verdicts = verdicts[stands[judged_in] & (owners[judged_in] >= 0)].drop_duplicates("slot", keep="last")
        if len(verdicts):
            found = pd.Index(verdicts["slot"]).get_indexer(rows["record"] * len(self.cells) + rows["cell"])
            for name in ("predicted", "correct"):
                rows[name] = rows[name].where(found < 0, verdicts[name].array.take(found))
            rows["graded"] |= found >= 0
            rows["corrected"] &= found < 0
        rows["correct"] = rows["correct"].to_numpy(bool, na_value=False) & rows["graded"]
        rows["predicted"] = rows["predicted"].where(rows["graded"])
        return rows


def _narrowed(table: pa.Table, column: str, names: list[str], **more: pa.Array) -> pa.ListArray:
    """A column of lists of structs, with just these fields. Older shards lack some."""
    lists, kind = table[column].combine_chunks(), SCHEMA.field(column).type.value_type
    items = lists.flatten()
    lacking = {"own_reply", SETTING, "looped", "probe_tokens", "prompt_tokens"} - {field.name for field in items.type}
    fields = {n: pa.nulls(len(items), kind.field(n).type) if n in lacking else items.field(n) for n in names} | more
    return pa.ListArray.from_arrays(lists.offsets, pa.StructArray.from_arrays(list(fields.values()), list(fields)))


def _flattened(column: pa.ChunkedArray) -> tuple[pd.DataFrame, np.ndarray]:
    """The structs in a column of lists, and for each the row that it came from."""
    types = _STRINGS | {pa.bool_(): pd.BooleanDtype()}
    frame = pa.RecordBatch.from_struct_array(column.combine_chunks().flatten()).to_pandas(types_mapper=types.get)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return frame.astype(dict.fromkeys(CELL[1:], "Int64")), np.repeat(np.arange(len(lengths)), lengths)


def _cell_codes(table: pd.DataFrame) -> tuple[np.ndarray, list[Cell]]:
    codes = table.groupby(_OF_CELL, dropna=False, sort=False).ngroup().to_numpy()
    first = table.iloc[np.unique(codes, return_index=True)[1]].astype(object)
    return codes, [Cell(*values) for values in first.where(first.notna(), None).itertuples(index=False)]
