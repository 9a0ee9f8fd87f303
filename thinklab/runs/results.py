"""A stored run, opened for reading. This executes nothing from the folder and needs no model."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from thinklab.budgets.checks import optional_count
from thinklab.budgets.completion import FORCED, Completion, to_text
from thinklab.budgets.rules import Rule
from thinklab.errors import InputError, ThinklabWarning
from thinklab.runs import shards, upgrade
from thinklab.runs.cells import CELL, Cell, unlimited_last
from thinklab.runs.derailment import CLOSES_TO_READ, own_closes
from thinklab.runs.manifest import Manifest, Order, describe_problems
from thinklab.runs.record import FIRST_ANSWER, NO_SEED, SCHEMA, Record
from thinklab.runs.settings import Settings

_SAMPLE = ["problem_id", "sample", "seed"]
_OUTPUT = ["thinking_tokens", "response_tokens", "total_tokens", "thinking_end", "finish_reason", "reply"]
_GRADE = ["predicted", "correct", "leaked", "reopened"]
COLUMNS = [*CELL, *_SAMPLE, *_OUTPUT, *_GRADE, "derailed"]
_OF_CELL = [*CELL, *_OUTPUT, *_GRADE, "own_reply"]
_OF_RECORD = [*_SAMPLE, "generated_tokens", "logged"]
_ROW = pa.struct([SCHEMA.field("cells").type.value_type.field(name) for name in _OF_CELL])
_READ = pa.schema([*map(SCHEMA.field, _OF_RECORD), ("cells", pa.list_(_ROW))])


class Cost(NamedTuple):
    generated_tokens: int  # what was generated
    per_cell_tokens: int  # what a run for each cell would have generated


class Results:
    """The rows of a run folder: all of them, or those of the one `order` that a call asked for."""

    def __init__(self, path: str | os.PathLike[str], order: Order | None = None) -> None:
        self.path = Path(path).expanduser().absolute()
        self.name = self.path.resolve().name
        manifest = self._manifest = Manifest.read(self.path)
        self.orders = [order] if order else manifest.orders
        asked = {problem_id for order in self.orders for problem_id in order.problem_ids}
        self.problems = {
            key: manifest.problems[key] for key in (order.problem_ids if order else manifest.problems) if key in asked
        }
        self.sample_counts = {key: count for key, count in manifest.sample_counts.items() if key in asked}
        self.rules = {rule.label: rule for order in self.orders for rule in order.grid.rules}
        self.settings: dict[str, Any] = manifest.settings.json | {
            "dataset": describe_problems(manifest.settings.dataset.name, self.problems.values()),
            "samples": max((order.grid.samples for order in self.orders), default=0),
        }
        self._shard = lru_cache(maxsize=2)(shards.open_shard)
        self._last_record: Record | None = None

        table = self._read_shards()
        frame, table = _flatten(table), table.drop_columns("cells")  # replies are large, so no spare copy is kept
        wanted = np.zeros(len(frame), bool)
        self.complete = bool(self.orders)
        for grid, problem_ids in self.orders:
            rows = _rows_of(frame, Order(grid, problem_ids))
            samples = sum(min(self.sample_counts.get(key, grid.samples), grid.samples) for key in problem_ids)
            self.complete &= int(rows.sum()) == len(grid.cells) * samples
            wanted |= rows
        frame = frame if wanted.all() else frame[wanted]
        generated = table["generated_tokens"].to_numpy()[frame["record"].unique()].sum()
        self.cost = Cost(int(generated), int(frame["total_tokens"].sum()))
        self.corrected = int(frame["corrected"].sum())  # rows whose stored verdict came from a made-up turn
        self.samples, self._own_replies = self._tidy(frame, table["logged"])
        self.own_closes = self._read_closes(frame) if frame["derailed"].any() else Counter[str]()
        if injected := self._read_sequences(frame) | dict(manifest.settings.injected):
            self.settings["injected"] = injected
        self.samples.attrs["rules"] = {label: rule.to_json() for label, rule in self.rules.items()}

    @property
    def recorded(self) -> Settings:
        """`settings`, with types."""
        return Settings.of(self.settings)

    def graded_replies(self) -> pd.Series:
        """For each row of `samples`, its reply without the turns that the model made up for others."""
        return self._own_replies.reindex(self.samples.index).fillna(self.samples["reply"])

    def completion(
        self,
        problem_id: str,
        sample: int = 0,
        thinking: Any = None,
        response: Any = None,
        rule: str | Rule | None = None,
    ) -> Completion:
        """The whole output of one sample in one cell.

        Args:
            problem_id: The problem's id.
            sample: The sample's number, from 0.
            thinking: The thinking budget. None is unlimited.
            response: The response budget. None is unlimited.
            rule: The rule or its label. The default is "operator", or else the run's first.

        Example:
            print(run.completion(data[0].id, thinking=32).thinking)
        """
        if rule is None:
            thinkers = [label for label, known in self.rules.items() if known.thinks]
            rule = "operator" if "operator" in self.rules else next(iter(thinkers or self.rules), "operator")
        budgets = optional_count("thinking", thinking, 0), optional_count("response", response, 1)
        cell = Cell(rule.label if isinstance(rule, Rule) else rule, *budgets)
        record = self.record(problem_id, sample)
        if not record.rows:
            raise InputError(f"the run is partial, and sample {sample} of problem {problem_id!r} is not finished")
        if cell not in record.rows:
            rules, thinking, response = (list(dict.fromkeys(values)) for values in zip(*record.rows, strict=True))
            raise InputError(
                f"the run has no {cell} for this sample: its rules are {rules}, its thinking budgets "
                f"{sorted(thinking, key=unlimited_last)} and its response budgets "
                f"{sorted(response, key=unlimited_last)}"
            )
        return record.completion(cell, self._manifest.settings.model.markers)

    def record(self, problem_id: str, sample: int = 0) -> Record:
        """All that is stored of one sample: its trunk, its forks and its rows."""
        key = (str(problem_id), sample)
        if key[0] not in self.problems:
            raise InputError(f"the run has no problem {problem_id!r}; its ids look like {list(self.problems)[:3]}")
        if key not in self._places:
            state = "" if self.complete else ", which is partial,"
            raise InputError(f"the run{state} has no sample {sample!r} of problem {problem_id!r}")
        record = self._last_record
        if record is None or (record.problem_id, record.sample) != key:
            if not self._places[key][0].exists():  # a later sweep has extended the folder
                self._read_shards()
            path, place = self._places[key]
            record = self._last_record = upgrade.read_record(self._shard(path), place, self._manifest)
        return record

    def _read_shards(self) -> pa.Table:
        """The latest copy of each sample, without its tokens."""
        self._places: dict[shards.Key, tuple[Path, int]] = {}
        tables, latest, count = [], {}, 0
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            reads = {path: pool.submit(_read_rows, path, self._manifest) for path in shards.list_shards(self.path)}
        for path, read in reads.items():
            try:
                table = read.result()
            except FileNotFoundError:  # a running sweep has just replaced it
                return self._read_shards()
            except shards.DamagedShard as error:
                message = f"{error}. Its rows are left out; the same sweep generates them again."
                warnings.warn(message, ThinklabWarning, stacklevel=4)
                continue
            for place, key in enumerate(shards.keys_of(table)):
                self._places[key], latest[key] = (path, place), count + place
            tables.append(table)
            count += len(table)
        if not tables:
            return _with_verdicts(_READ.empty_table(), _READ.empty_table())
        table = pa.concat_tables(tables)
        return table if len(latest) == count else table.take(sorted(latest.values()))

    def _tidy(self, frame: pd.DataFrame, logged: pa.ChunkedArray) -> tuple[pd.DataFrame, pd.Series]:
        """The samples with the problems' metadata, and the own replies of those that have one.

        They are sorted, so that the order in which they finished does not show.
        """
        problem, rule = _places_in(self.problems, frame["problem_id"]), _places_in(self.rules, frame["rule"])
        thinking, response = (frame[name].to_numpy(float, na_value=np.inf) for name in CELL[1:])
        order = np.lexsort((frame["sample"].to_numpy(), problem, response, thinking, rule))
        samples = frame[COLUMNS].take(order).reset_index(drop=True)
        if logged.null_count < len(logged):
            samples["seed"] = samples["seed"].astype("Int64").mask(samples["seed"] == NO_SEED)
            own = pd.DataFrame([json.loads(text) for text in logged.to_pylist()]).astype({FIRST_ANSWER: "Int64"})
            _add_columns(samples, own, frame["record"].to_numpy()[order], "logged")
        metadata = pd.DataFrame([problem.metadata for problem in self.problems.values()])
        _add_columns(samples, metadata, problem[order], "problem")
        return samples, frame["own_reply"].take(order).reset_index(drop=True).dropna()

    def _read_sequences(self, frame: pd.DataFrame) -> dict[str, str]:
        """The text of the model's `think_truncate_prompt` by rule, from a fork, where `run.json` has only its ids."""
        model, recorded = self.recorded.model, self.recorded.injected
        ids = model.injected_ids
        labels = [
            label
            for label, rule in self.rules.items()
            if rule.mechanism.limit_operator and not (rule.inject or rule.stop_sentence or label in recorded)
        ]
        if len(ids) < 2 or not labels:
            return {}
        cut = frame[frame["rule"].isin(labels) & (frame["thinking_end"] == "budget")]
        for key in cut[["problem_id", "sample"]].drop_duplicates().head(CLOSES_TO_READ).itertuples(index=False):
            for fork in self.record(*key).branches:
                if fork.tokens[: fork.forced] == ids:
                    text = to_text(b"".join(fork.pieces[: fork.forced]))
                    return {} if text == model.think_end else dict.fromkeys(labels, text)
        return {}

    def _read_closes(self, frame: pd.DataFrame) -> Counter[str]:
        closed = frame.loc[frame["thinking_end"] == "natural", ["problem_id", "sample"]].drop_duplicates()
        keys = closed.head(CLOSES_TO_READ).itertuples(index=False)
        return own_closes((self.record(*key) for key in keys), self.recorded.model.think_end)


def _read_rows(path: Path, manifest: Manifest) -> pa.Table:
    shard = shards.open_shard(path)
    table = shard.read([*_OF_RECORD, *(f"cells.list.element.{name}" for name in _OF_CELL)], use_threads=False)
    if not (places := upgrade.places_to_upgrade(shard, table)):
        return _with_verdicts(table, table)
    records = table.to_pylist()
    for place in places:
        records[place] = upgrade.read_record(shard, place, manifest).to_arrow()
    return _with_verdicts(pa.Table.from_pylist(records, _READ), table)


def _with_verdicts(table: pa.Table, stored: pa.Table) -> pa.Table:
    """`table` with every field that is read, and with the verdicts that its shard holds as `stored_correct`."""
    cells = table["cells"].combine_chunks()
    rows = cells.flatten()
    fields = {
        field.name: rows.field(field.name) if field in list(rows.type) else pa.nulls(len(rows), field.type)
        for field in _ROW
    }
    fields["stored_correct"] = stored["cells"].combine_chunks().flatten().field("correct")
    rows = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return table.select(_OF_RECORD).append_column("cells", pa.ListArray.from_arrays(cells.offsets, rows))


def _places_in(names: Iterable[str], column: pd.Series) -> np.ndarray:
    codes, found = column.factorize()
    return pd.Index(list(names), dtype=column.dtype).get_indexer(found)[codes]


def _add_columns(samples: pd.DataFrame, table: pd.DataFrame, rows: np.ndarray, prefix: str) -> None:
    for name in table.columns:
        samples[f"{prefix}_{name}" if name in samples else name] = table[name].array.take(rows)


def _flatten(table: pa.Table) -> pd.DataFrame:
    cells = table["cells"].combine_chunks()
    record, rows = pc.list_parent_indices(cells), cells.flatten()
    columns = {name: table[name].take(record) for name in _SAMPLE} | {name: rows.field(name) for name in _OF_CELL}
    strayed = pc.or_(pc.or_(columns["leaked"], columns["reopened"]), columns["own_reply"].is_valid())
    columns["derailed"] = pc.and_(pc.is_in(columns["thinking_end"], pa.array(FORCED)), strayed)
    columns["corrected"] = pc.not_equal(rows.field("stored_correct"), columns["correct"])
    # This is pandas 3's `str`, whose comparisons give plain booleans.
    strings = dict.fromkeys((pa.string(), pa.large_string()), pd.StringDtype("pyarrow", na_value=np.nan))
    frame = pa.table({**columns, "record": record}).to_pandas(types_mapper=strings.get)
    return frame.astype(dict.fromkeys(CELL[1:], "Int64"))


def _rows_of(frame: pd.DataFrame, order: Order) -> np.ndarray:
    def among(name: str, budgets: tuple[int | None, ...]) -> np.ndarray:
        return np.isin(frame[name].to_numpy(float, na_value=np.inf), list(map(unlimited_last, budgets)))

    grid = order.grid
    in_cell = np.zeros(len(frame), bool)
    for rule in grid.rules:
        in_cell |= (frame["rule"] == rule.label).to_numpy(bool) & among("thinking_budget", grid.thinking_budgets(rule))
    in_order = frame["problem_id"].isin(order.problem_ids) & (frame["sample"] < grid.samples)
    return in_cell & among("response_budget", grid.response) & in_order.to_numpy(bool)
