"""`ShardIndex`: reads a folder's shards without their tokens, and puts each sample together from its parts.

Shards are only ever added. Each part names the shard of the part before it, so a lost shard takes with it the parts
that build on it, and nothing else.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from thinklab.core.cell import CELL, SETTING, Cell
from thinklab.core.responses import FAILED
from thinklab.errors import ThinklabError
from thinklab.grading.base import Response
from thinklab.rules.base import Rule
from thinklab.runs import migrations, shards
from thinklab.runs.manifest import Manifest
from thinklab.runs.record import TRUNK, Branch, EarlierParts, Key, Probes, Record, response_to_grade
from thinklab.runs.shards import GRADE_FIELDS, SCHEMA, DamagedShard, UnreadableShard
from thinklab.runs.table import TEXT

RESPONSE_FIELDS = ["reply", "own_reply", "leaked", "reopened"]  # what `responses` needs

_CELL_FIELDS = [*CELL, SETTING]
_PANDAS_TYPES = {pa.string(): TEXT, pa.large_string(): TEXT, pa.bool_(): pd.BooleanDtype()}
_CACHED_BYTES = 2**28  # of row groups


class PartLocation(NamedTuple):
    shard: Path
    number: int  # the shard's
    row: int
    serial: int  # among all parts that were read
    has_branches: bool


class ShardIndex:
    """The shards as they were when this was made. `fields` are those of the rows to read, beside cell and verdict.

    A row to which a service gave no output is left out, so that a sweep asks for it again. `with_failed` keeps it,
    ungraded, until another takes its place.

    Attributes:
        parts: Where each sample's parts lie, in order.
        keys: Those samples. A sample's place in this list is its number.
        samples: A table with a row for each of them.
        generated: The tokens that were generated for each.
        cells: Every cell that occurs.
        rows: A table of the samples' rows. `record` is the sample's number, and `cell` a place in `cells`.
        faults: The shards that could not be read.
        notes: What a migration has changed in the rows.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, fields: Sequence[str] = (), *, with_failed: bool = False
    ) -> None:
        self._manifest = manifest
        self._paths, self._schema = _selection({*_CELL_FIELDS, *fields, "finish_reason", *GRADE_FIELDS})
        self._metadata: dict[Path, pq.FileMetaData] = {}
        self._groups: dict[tuple[Path, int, str], pa.ListArray] = {}
        self._cached_bytes = 0
        self.parts: dict[Key, list[PartLocation]] = {}
        self.faults: dict[Path, ThinklabError] = {}

        table = self._read_shards(shards.list_shards(folder / shards.SHARDS))
        chains = list(self.parts.values())
        serials = np.array([part.serial for chain in chains for part in chain], np.int64)
        sample_of = np.full(len(table), -1)  # for each part; -1 if it does not count
        sample_of[serials] = np.repeat(np.arange(len(chains)), [len(chain) for chain in chains])

        self.keys = list(self.parts)
        first_parts = pa.array([chain[0].serial for chain in chains], pa.int64())
        self.samples = table.select(["problem_id", "sample", "seed", "logged"]).take(first_parts)
        self.generated = np.bincount(sample_of[serials], table["generated_tokens"].to_numpy()[serials], len(chains))
        self.rows, self.cells = _rows(table, sample_of, manifest.grader_id)
        self.notes = migrations.notes_on(table, serials)
        self._branches, self._probes = table["branches"], table["probes"]

        failed = self.rows["finish_reason"] == FAILED
        if failed.any():
            replaced = self.rows.duplicated(["record", "cell"], keep="last")
            self.rows = self.rows[~(failed & replaced if with_failed else failed)].reset_index(drop=True)

    def record(self, key: Key) -> Record:
        """All of a sample."""
        parts = []
        for location in self.parts[key]:
            with shards.reading_shard(location.shard), self._open(location.shard) as shard:
                parts.append(migrations.read_part(shard, location.row, self._manifest))
        for part in parts[1:]:
            parts[0].absorb(part)
        return migrations.upgrade_record(parts[0])

    def next_part(self, key: Key) -> Record:
        """An empty part that follows a sample's stored ones. No response and no token's bytes are read for it."""
        number, tokens = self.numbers[key], [values.to_numpy() for values in self._branch_field(key, "tokens")]
        scored = self._manifest.settings.logprobs
        branches = [
            Branch(**fork, tokens=[], pieces=[], start=len(stored), scores=[] if scored else None)
            for fork, stored in zip(self._forks(key), tokens, strict=True)
        ]
        scores = zip(branches, self._branch_field(key, "scores") if scored else (), strict=False)
        trunk_scores = next((each.flatten().to_numpy().reshape(-1, 2) for b, each in scores if b.parent == TRUNK), ())
        return Record(
            *key,
            self.samples["seed"][number].as_py(),
            branches,
            logged=json.loads(self.samples["logged"][number].as_py() or "null"),
            earlier=EarlierParts(tokens, self.cells_of(key), self.probes(key), trunk_scores),
        )

    def cells_of(self, key: Key) -> frozenset[Cell]:
        if (number := self.numbers.get(key)) is None:
            return frozenset()
        codes, bounds = self._cells_by_sample
        return frozenset(self.cells[code] for code in codes[bounds[number] : bounds[number + 1]])

    def responses(self, wanted: pd.Series) -> Iterator[tuple[Key, Cell, Response]]:
        """What a grader reads of some `rows`, in an index with `RESPONSE_FIELDS`."""
        rows, format_ = self.rows[wanted], self._manifest.settings.model.format
        rows = rows.assign(reply=rows["own_reply"].fillna(rows["reply"]))
        for row in rows[["record", "cell", "reply", "finish_reason", "reopened"]].itertuples():
            response = response_to_grade(format_, row.reply, row.finish_reason, row.reopened)
            yield self.keys[row.record], self.cells[row.cell], response

    def probes(self, key: Key) -> Probes:
        stored = (self._probes[part.serial].as_py() or () for part in self.parts[key])
        return shards.decode_probes(probe for probes in stored for probe in probes)

    def forks(self, key: Key) -> list[tuple[int, int, int]]:
        """The `parent`, `at` and `forced` of each of a sample's branches."""
        return [(fork["parent"], fork["at"], fork["forced"]) for fork in self._forks(key)]

    def _forks(self, key: Key) -> list[dict[str, Any]]:
        last = self.last_with_branches(key)
        return [] if last is None else self._branches[last.serial].as_py()

    def last_with_branches(self, key: Key) -> PartLocation | None:
        return next((part for part in reversed(self.parts.get(key, ())) if part.has_branches), None)

    def paths(self, number: int, field: str) -> list[pa.Array]:
        """For each branch of a sample, the "tokens" or the "pieces" from the prompt's end to the branch's."""
        key = self.keys[number]
        paths: list[pa.Array] = []
        for (parent, at, _), values in zip(self.forks(key), self._branch_field(key, field), strict=True):
            paths.append(pa.concat_arrays([paths[parent][:at], values]) if parent >= 0 else values)
        return paths

    def clear_cache(self) -> None:
        self._groups, self._cached_bytes = {}, 0

    @cached_property
    def numbers(self) -> dict[Key, int]:
        return {key: number for number, key in enumerate(self.keys)}

    @cached_property
    def _cells_by_sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows' cells, sorted by sample, and where each sample's begin."""
        samples = self.rows["record"].to_numpy()
        order = np.argsort(samples, kind="stable")
        return self.rows["cell"].to_numpy()[order], np.searchsorted(samples[order], np.arange(len(self.keys) + 1))

    def _branch_field(self, key: Key, field: str) -> list[pa.Array]:
        """The "tokens" or the "pieces" of each of a sample's branches, over all its parts."""
        stretches: dict[int, list[pa.Array]] = {}
        for part in self.parts[key]:
            if part.has_branches:
                group, offset = shards.group_of(self._metadata[part.shard], part.row)
                for index, values in enumerate(self._group(part.shard, group, field)[offset].values.field(field)):
                    stretches.setdefault(index, []).append(values.values)
        return [pa.concat_arrays(arrays) for arrays in stretches.values()]

    def _group(self, path: Path, group: int, field: str) -> pa.ListArray:
        """One field of a row group's branches. It is kept, since the group's other samples are usually read next."""
        if (path, group, field) not in self._groups:
            while self._cached_bytes > _CACHED_BYTES:
                self._cached_bytes -= self._groups.pop(next(iter(self._groups))).get_total_buffer_size()
            with shards.reading_shard(path), self._open(path) as shard:
                table = shard.read_row_group(group, [f"branches.list.element.{field}"], use_threads=False)
            branches = self._groups[path, group, field] = table["branches"].combine_chunks()
            self._cached_bytes += branches.get_total_buffer_size()
        return self._groups[path, group, field]

    def _open(self, path: Path) -> pq.ParquetFile:
        """The checksum has been checked, so only what is wanted is read."""
        return pq.ParquetFile(path, metadata=self._metadata[path])

    def _read_shards(self, paths: list[Path]) -> pa.Table:
        """Every part. Fills `parts` and `faults`."""
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            reads = {path: pool.submit(self._read_shard, path) for path in paths}
        tables, count = [self._schema.empty_table()], 0
        for path, read in reads.items():
            try:
                table = read.result()
            except (DamagedShard, UnreadableShard) as error:
                self.faults[path] = error
                continue
            self._link_parts(path, table, count)
            tables.append(table)
            count += len(table)
        return pa.concat_tables(tables, promote_options="default")  # a migration may add a column

    def _read_shard(self, path: Path) -> pa.Table:
        shard = shards.open_shard(path)
        with shards.reading_shard(path):
            self._metadata[path] = shard.metadata
            return migrations.read_columns(shard, self._paths, self._schema, self._manifest)

    def _link_parts(self, path: Path, table: pa.Table, first_serial: int) -> None:
        """Appends each part to the one that it follows. A part that follows none starts its sample anew."""
        number = shards.shard_number(path)
        columns = table["problem_id"], table["sample"], table["follows"], pc.list_value_length(table["branches"])
        values = zip(*(column.to_pylist() for column in columns), strict=True)
        for row, (problem_id, sample, follows, branches) in enumerate(values):
            chain = self.parts.get((problem_id, sample), [])
            kept = next((count for count, part in enumerate(chain, 1) if part.number == follows), 0)
            if kept or follows is None:
                location = PartLocation(path, number, row, first_serial + row, branches > 0)
                self.parts[problem_id, sample] = [*chain[:kept], location]


def _selection(cell_fields: set[str]) -> tuple[list[str], pa.Schema]:
    """The Parquet columns to read for these fields of the cells, and the schema of what is read."""
    chosen = {"cells": cell_fields, "branches": {"parent", "at", "forced", "bias"}}
    paths, columns = [], []
    for column in SCHEMA:
        if column.name in chosen:
            fields = [field for field in column.type.value_type if field.name in chosen[column.name]]
            paths += [f"{column.name}.list.element.{field.name}" for field in fields]
            columns.append(column.with_type(pa.list_(pa.struct(fields))))
        else:
            paths.append(column.name)
            columns.append(column)
    return paths, pa.schema(columns)


def _rows(parts: pa.Table, sample_of: np.ndarray, grader_id: str | None) -> tuple[pd.DataFrame, list[Cell]]:
    """The rows of the parts that count, each with the latest verdict of this grader."""
    by_grader = pc.equal(parts["graded_by"].fill_null(""), grader_id or "").to_numpy()
    rows, part_of_row = _flattened(parts["cells"])
    verdicts, part_of_verdict = _flattened(parts["verdicts"])
    codes, cells = _cell_codes(pd.concat([rows[_CELL_FIELDS], verdicts[_CELL_FIELDS]]))

    verdicts["record"], verdicts["cell"] = sample_of[part_of_verdict], codes[len(rows) :]
    verdicts = verdicts[by_grader[part_of_verdict] & (verdicts["record"] >= 0)]
    rows["record"], rows["cell"] = sample_of[part_of_row], codes[: len(rows)]
    rows["graded"] = rows["correct"].notna().to_numpy() & by_grader[part_of_row]
    if (sample_of < 0).any():
        rows = rows[rows["record"] >= 0].reset_index(drop=True)

    if len(verdicts):
        verdicts = verdicts.drop_duplicates(["record", "cell"], keep="last")
        slots = pd.Index(verdicts["record"] * len(cells) + verdicts["cell"])
        later = slots.get_indexer(rows["record"] * len(cells) + rows["cell"])
        for name in GRADE_FIELDS:
            rows[name] = rows[name].where(later < 0, verdicts[name].array.take(later))
        rows["graded"] |= later >= 0
    rows["correct"] = rows["correct"].to_numpy(bool, na_value=False) & rows["graded"]
    rows["score"] = np.where(rows["graded"], rows.pop("partial_credit"), 0.0) + rows["correct"].to_numpy()
    rows["predicted"] = rows["predicted"].where(rows["graded"])
    return rows, cells


def _flattened(column: pa.ChunkedArray) -> tuple[pd.DataFrame, np.ndarray]:
    """The structs in a column of lists, and for each the row that it came from."""
    structs = pa.RecordBatch.from_struct_array(column.combine_chunks().flatten())
    frame = structs.to_pandas(types_mapper=_PANDAS_TYPES.get)
    for budget in CELL[1:]:  # much faster than from the floats in the frame
        frame[budget] = structs[budget].to_pandas(types_mapper=lambda _: pd.Int64Dtype())
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return frame, np.repeat(np.arange(len(lengths)), lengths)


def _cell_codes(table: pd.DataFrame) -> tuple[np.ndarray, list[Cell]]:
    codes = table.groupby(_CELL_FIELDS, dropna=False, sort=False).ngroup().to_numpy()
    first = table.iloc[pd.Series(codes).drop_duplicates().sort_values().index]  # np.unique would sort all the rows
    return codes, list(map(Cell, *(first[name].to_numpy(object, na_value=None) for name in _CELL_FIELDS)))


def reference_of(sample: Any) -> Any:
    """The sample before, or the second for the first. More samples change no pairing. It takes arrays too."""
    return abs(sample - 1)


def gives_references(rule: Rule) -> bool:
    """Whether the rule's unlimited cell is the model's own output for the ordinary prompt."""
    return rule.budgeted and not rule.always_acts


class References:
    """What agreement is measured against: the response of each sample that has an unlimited output."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._unfit_labels = {label for label, rule in manifest.rules.items() if not gives_references(rule)}
        self.responses: dict[Key, Response] = {}
        index = ShardIndex(folder, manifest, RESPONSE_FIELDS)
        unlimited = [code for code, cell in enumerate(index.cells) if self._is_unlimited(cell)]
        for key, _, response in index.responses(index.rows["cell"].isin(unlimited)):
            self.responses.setdefault(key, response)

    def add(self, key: Key, responses: Mapping[Cell, Response]) -> None:
        for cell, response in responses.items():
            if self._is_unlimited(cell):
                self.responses.setdefault(key, response)

    def of(self, problem_id: str, sample: int) -> Response | None:
        """The response that this sample is compared with."""
        return self.responses.get((problem_id, reference_of(sample)))

    def _is_unlimited(self, cell: Cell) -> bool:
        return cell == Cell(cell.rule, None, None) and cell.rule not in self._unfit_labels
