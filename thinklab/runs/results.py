"""A stored run, opened for reading. This executes nothing from the folder and needs no model."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from thinklab.budgets.checks import optional_count
from thinklab.budgets.completion import FORCED, Completion, to_text
from thinklab.budgets.loops import SHORTEST, has_loop
from thinklab.budgets.rules import Rule, joined_rules
from thinklab.budgets.settings import setting_text
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.metrics import METRICS, REFERENCE
from thinklab.runs import partial
from thinklab.runs.cells import CELL, SETTING, Cell, unlimited_last
from thinklab.runs.cost import cost_of
from thinklab.runs.derailment import CLOSES_TO_READ, own_closes
from thinklab.runs.manifest import Manifest, Order
from thinklab.runs.problems import PROBLEMS, describe_problems, question_hash
from thinklab.runs.record import FIRST_ANSWER, NO_SEED, Record, trunk_of
from thinklab.runs.references import References, reference_of
from thinklab.runs.settings import Settings
from thinklab.runs.store import Store
from thinklab.runs.table import LABEL, PROMPT_TOKENS, TEXT, CellTable, cell_label, own_name

_SAMPLE = ["problem_id", "sample", "seed"]
_OUTPUT = ["thinking_tokens", "response_tokens", "total_tokens", "thinking_end", "finish_reason", "reply"]
_FLAGS = ["leaked", "reopened", "looped"]
_PLACES = ["branch", "close_at", "reply_at", "eos_id"]
_STORED = [*CELL, *_SAMPLE, *_OUTPUT, "predicted", "correct", "leaked", "reopened", "derailed", "graded"]
_STORED += ["looped", "probe_tokens"]
OUTCOMES = _STORED[len(CELL) + len(_SAMPLE) :]  # what is known only once an output is there
_PROBE_COLUMNS = ["problem_id", "sample", "position", "answer", "confidence", "tokens", "text", "opening", "limit"]
COLUMNS = [*_STORED, "question_hash", SETTING]
EDITED = (
    f"{PROBLEMS} was edited after the run was made, so the verdicts may rest on other questions or answers than those "
    "shown. Restore the file, or grade against the edited answers with run.regrade()."
)


class Results:
    """The rows of a run folder: all of them, or those of the one `order` that a call asked for."""

    def __init__(self, path: str | os.PathLike[str], order: Order | None = None) -> None:
        self.path = Path(path).expanduser().absolute()
        manifest = self._manifest = Manifest.read(self.path)
        self.name = self.path.resolve().name
        self.orders = [order] if order else manifest.orders
        asked = {problem_id for order in self.orders for problem_id in order.problem_ids}
        self.problems = {
            key: manifest.problems[key] for key in (order.problem_ids if order else manifest.problems) if key in asked
        }
        self.sample_counts = {key: count for key, count in manifest.sample_counts.items() if key in asked}
        self.rules = joined_rules(rule for order in self.orders for rule in order.grid.rules)
        self.settings: dict[str, Any] = manifest.settings.json | {
            "dataset": describe_problems(manifest.settings.dataset.name, self.problems.values()),
            "samples": max((order.grid.samples for order in self.orders), default=0),
        }
        self.edited, self.prompt_lengths = manifest.edited, manifest.prompt_tokens
        self._last_record: Record | None = None

        fields = [*_OUTPUT, *_FLAGS, *_PLACES, "own_reply", "probe_tokens", PROMPT_TOKENS]
        store = self._store = Store(self.path, manifest, fields, with_failed=True)
        faults = [f"{error}. Its rows are left out, so the run is partial." for error in store.faults.values()]
        for message in [*faults, *[f"{self.path}: {EDITED}"] * self.edited]:
            warnings.warn(message, ThinklabWarning, stacklevel=3)
        wanted, standing = partial.progress_of(store, self.orders, self.sample_counts)
        self.partial = standing is not None
        self.cost = cost_of(store, wanted)
        frame, store.rows = _with_samples(store), store.rows[["record", "cell"]]  # replies are large: keep one copy
        if standing is not None:
            frame[partial.COLUMN] = pd.array(partial.STANDINGS, frame["rule"].dtype).take(standing)
        frame = frame if wanted.all() else frame[wanted]
        self.corrected = int(frame["corrected"].sum())  # rows whose stored verdict came from a made-up turn
        self.samples, self._own_replies = self._tidy(frame, store.samples["logged"])
        self.own_closes = self._read_closes() if frame["derailed"].any() else Counter[str]()
        if injected := self._read_sequences() | dict(manifest.settings.injected):
            self.settings["injected"] = injected
        self.samples.attrs["rules"] = {label: rule.to_json() for label, rule in self.rules.items()}

    @property
    def ungraded(self) -> int:
        """How many rows have no verdict, because the grader failed or has yet to run."""
        return int((~self.samples["graded"]).sum())

    @property
    def complete(self) -> bool:
        """Whether every row that was asked for is generated and graded."""
        return not self.partial and not self.ungraded

    @property
    def recorded(self) -> Settings:
        """`settings`, with types."""
        return Settings.of(self.settings)

    @cached_property
    def references(self) -> References:
        """The unlimited samples in the folder, among them any that were generated only to measure agreement."""
        return References.stored(self.path, self._manifest)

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
        setting: Any = None,
    ) -> Completion:
        """The whole output of one sample in one cell.

        Args:
            problem_id: The problem's id.
            sample: The sample's number, from 0.
            thinking: The thinking budget. None is unlimited.
            response: The response budget. None is unlimited.
            rule: The rule or its label. The default is "operator", or else the run's first. With a `setting`, it is
                the first that has it.
            setting: The rule's setting, such as a level of `Effort`.

        Example:
            print(run.completion(data[0].id, thinking=32).thinking)
        """
        setting = None if pd.isna(setting) is True else setting_text(setting)
        if rule is None:
            fitting = [label for label, known in self.rules.items() if known.thinks and setting in known.settings]
            rule = "operator" if "operator" in fitting else next(iter(fitting or self.rules), "operator")
        known = rule if isinstance(rule, Rule) else self.rules.get(rule)
        if known and setting is None and len(known.settings) == 1:
            [setting] = known.settings
        budgets = optional_count("thinking", thinking, 0), optional_count("response", response, 1)
        cell = Cell(rule.label if isinstance(rule, Rule) else rule, *budgets, setting)
        record = self.record(problem_id, sample)
        if not record.rows:
            raise InputError(f"the run is partial, and sample {sample} of problem {problem_id!r} is not finished")
        if cell not in record.rows:
            rules, thinking, response, settings = (
                list(dict.fromkeys(getattr(each, name) for each in record.rows)) for name in (*CELL, SETTING)
            )
            raise InputError(
                f"the run has no {cell} for this sample: its rules are {rules}, its thinking budgets "
                f"{sorted(thinking, key=unlimited_last)} and its response budgets "
                f"{sorted(response, key=unlimited_last)}"
                + f". Give one of its settings as setting=: {list(filter(None, settings))}"
                * any(settings)
            )
        return record.completion(cell, self._manifest.settings.model.format)

    def probes(self, problem_id: str | None = None, sample: int | None = None) -> pd.DataFrame:
        """The probes of the run's early exits: a row for each, along each sample's thinking.

        Its columns are `problem_id`, `sample`, `position`, `answer`, `confidence`, `tokens` and `text`, as in a probe
        that a signal gets, and `opening` and `limit`: the text that it appended, and its `probe_tokens`. A run
        with `direct=True` stores only their cost, so its table is empty.

        Args:
            problem_id: Only this problem's.
            sample: Only this sample's.

        Example:
            run.probes(data[0].id)
        """
        if problem_id is not None:
            self.record(problem_id, sample or 0)  # it names what the run lacks
        numbers = range(self.settings["samples"]) if sample is None else [sample]
        keys = product(self.problems if problem_id is None else [str(problem_id)], numbers)
        rows = [
            {"problem_id": key[0], "sample": key[1], **vars(probe), **question._asdict()}
            for key in keys
            if key in self._store.parts
            for (question, _), probe in sorted(self._store.probes(key).items(), key=itemgetter(0))
        ]
        return pd.DataFrame(rows, columns=_PROBE_COLUMNS)

    def record(self, problem_id: str, sample: int = 0) -> Record:
        """All that is stored of one sample: its trunk, its forks and its rows."""
        key = (str(problem_id), sample)
        if key[0] not in self.problems:
            raise InputError(f"the run has no problem {problem_id!r}; its ids look like {list(self.problems)[:3]}")
        if key not in self._store.parts:
            state = ", which is partial," * self.partial
            raise InputError(f"the run{state} has no sample {sample!r} of problem {problem_id!r}")
        if self._last_record is None or self._last_record.key != key:
            self._last_record = self._store.record(key)
        return self._last_record

    def _tidy(self, frame: pd.DataFrame, logged: pa.ChunkedArray) -> tuple[pd.DataFrame, pd.Series]:
        """The samples with the problems' metadata, and the own replies of those that have one.

        They are sorted, so that the order in which they finished does not show.
        """
        problem, rule = _places_in(self.problems, frame["problem_id"]), _places_in(self.rules, frame["rule"])
        thinking, response = (frame[name].to_numpy(float, na_value=np.inf) for name in CELL[1:])
        places = {(label, s): at for label, known in self.rules.items() for at, s in enumerate(known.settings)}
        setting = np.array([places.get((cell.rule, cell.setting), 0) for cell in self._store.cells], int)[frame["cell"]]
        order = np.lexsort((frame["sample"].to_numpy(), problem, response, thinking, setting, rule))
        samples = frame[[name for name in (*_STORED, partial.COLUMN) if name in frame]].take(order)
        samples = samples.reset_index(drop=True)
        hashes = np.array([question_hash(each.asked) for each in self.problems.values()], np.int64)
        samples.insert(len(_STORED), "question_hash", hashes[problem[order]])
        metadata = pd.DataFrame([problem.metadata for problem in self.problems.values()])
        # A dataset's own column of that name keeps it, unless a rule needs it.
        if SETTING not in metadata or any(setting for _, setting in places):
            samples.insert(len(_STORED) + 1, SETTING, frame[SETTING].array.take(order))
        if logged.null_count < len(logged):
            samples["seed"] = samples["seed"].astype("Int64").mask(samples["seed"] == NO_SEED)
            own = pd.DataFrame([json.loads(text) for text in logged.to_pylist()]).astype({FIRST_ANSWER: "Int64"})
            _add_columns(samples, own, frame["record"].to_numpy()[order], "logged")
        _add_columns(samples, metadata, problem[order], "problem")
        samples[own_name(PROMPT_TOKENS, samples)] = pd.array(self._prompt_tokens(frame, problem)[order], "Int64")
        rules, cells = self._manifest.rules, self._store.cells
        labels = [cell_label(c, budgeted=c.rule not in rules or rules[c.rule].mechanism.budgeted) for c in cells]
        samples[own_name(LABEL, samples)] = pd.array(labels, TEXT).take(frame["cell"].to_numpy()[order])
        samples = with_reference_column(samples, self.recorded)
        table = CellTable.of(samples, [label for label, known in self.rules.items() if not known.thinks])
        return table, frame["own_reply"].take(order).reset_index(drop=True).dropna()

    def _prompt_tokens(self, frame: pd.DataFrame, problem: np.ndarray) -> np.ndarray:
        """Each row's, as a service counted them, or else as the sweep did for its trunk. NaN where neither did."""
        counts = frame[PROMPT_TOKENS].to_numpy(float, na_value=np.nan, copy=True)
        by_trunk = {
            trunk: np.array([lengths.get(key, np.nan) for key in self.problems])
            for trunk, lengths in self.prompt_lengths.items()
        }
        for code, rows in frame.groupby("cell").indices.items() if by_trunk else ():
            cell = self._store.cells[code]
            trunk = trunk_of(self.rules[cell.rule].at(cell.setting), cell.thinking_budget)
            if trunk in by_trunk:
                counts[rows] = by_trunk[trunk][problem[rows]]
        return counts

    def _read_sequences(self) -> dict[str, str]:
        """The text of the model's `think_truncate_prompt` by rule, from a fork, where `run.json` has only its ids."""
        model, recorded = self.recorded.model, self.recorded.injected
        ids = model.injected_ids
        labels = [
            label
            for label, rule in self.rules.items()
            if rule.mechanism.injects_models_sequence(rule) and label not in recorded
        ]
        if len(ids) < 2 or not labels:
            return {}
        for record in self._first_records(
            self.samples["rule"].isin(labels) & (self.samples["thinking_end"] == "budget")
        ):
            for fork in record.branches:
                if fork.tokens[: fork.forced] == ids:
                    text = to_text(b"".join(fork.pieces[: fork.forced]))
                    return {} if text == model.think_end else dict.fromkeys(labels, text)
        return {}

    def _read_closes(self) -> Counter[str]:
        return own_closes(self._first_records(self.samples["thinking_end"] == "natural"), self.recorded.model.think_end)

    def _first_records(self, rows: pd.Series) -> Iterable[Record]:
        keys = self.samples.loc[rows, ["problem_id", "sample"]].drop_duplicates().head(CLOSES_TO_READ)
        return (self.record(*key) for key in keys.itertuples(index=False))


def with_reference_column(samples: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """The column by which even a bare table of samples shows that its verdicts are of agreement."""
    samples.attrs["grader"] = settings.grader  # votes go by its equality
    if METRICS[settings.metric].needs_references:
        return samples.assign(**{REFERENCE: reference_of(samples["sample"])})
    return samples.drop(columns=REFERENCE) if REFERENCE in samples else samples


def _places_in(names: Iterable[str], column: pd.Series) -> np.ndarray:
    codes, found = column.factorize()
    return pd.Index(list(names), dtype=column.dtype).get_indexer(found)[codes]


def _add_columns(samples: pd.DataFrame, table: pd.DataFrame, rows: np.ndarray, prefix: str) -> None:
    for name in table.columns:
        taken = name in samples or name in (partial.COLUMN, REFERENCE)
        samples[f"{prefix}_{name}" if taken else name] = table[name].array.take(rows)


def _looped(store: Store) -> np.ndarray:
    """Older shards lack the column, so it is worked out from their tokens."""
    rows, keys = store.rows, list(store.parts)
    looped = rows["looped"].to_numpy(bool, na_value=False)
    unknown = rows[rows["looped"].isna() & (rows["total_tokens"] >= SHORTEST)]
    ends = (unknown["total_tokens"] - unknown["eos_id"].notna()).to_numpy()
    places = unknown[["branch", "close_at", "reply_at"]].to_numpy()
    for number, positions in unknown.groupby("record").indices.items():
        record = store.next_part(keys[number])
        paths: list[np.ndarray] = []
        for branch, own in zip(record.branches, record.earlier.tokens, strict=True):
            paths.append(np.concatenate([paths[branch.parent][: branch.at], own]) if branch.parent >= 0 else own)
        looped[unknown.index[positions]] = [
            has_loop(paths[branch][:end], close_at, reply_at)
            for (branch, close_at, reply_at), end in zip(places[positions].tolist(), ends[positions], strict=True)
        ]
    return looped


def _with_samples(store: Store) -> pd.DataFrame:
    """The store's rows with their samples' columns, and with `derailed`."""
    frame = store.rows.assign(looped=_looped(store)).drop(columns=_PLACES[1:]).astype(dict.fromkeys(_FLAGS, bool))
    samples = store.samples.select(_SAMPLE).to_pandas().astype({"problem_id": frame["rule"].dtype})
    for name in _SAMPLE:
        frame[name] = samples[name].array.take(frame["record"].to_numpy())
    frame["probe_tokens"] = frame["probe_tokens"].fillna(0).astype(np.int64)
    strayed = frame["leaked"] | frame["reopened"] | frame["own_reply"].notna()
    frame["derailed"] = frame["thinking_end"].isin(FORCED) & strayed
    return frame
