"""`RunFolder`: a stored run, opened for reading. This executes nothing from the folder and needs no model."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import Any

import pandas as pd

from thinklab.core.cell import Cell, unlimited_last
from thinklab.core.checks import optional_count
from thinklab.core.completion import Completion
from thinklab.errors import InputError
from thinklab.notes import Note, warn
from thinklab.rules.base import Rule, joined_rules
from thinklab.rules.settings import setting_text
from thinklab.runs import migrations
from thinklab.runs.diagnostics import CLOSES_TO_READ, natural_closes
from thinklab.runs.index import References, ShardIndex
from thinklab.runs.manifest import PROBLEMS, Manifest, Order, describe_problems
from thinklab.runs.partial import progress_of
from thinklab.runs.record import Record
from thinklab.runs.samples import PLACES, SAMPLE_FIELDS, cost_of, samples_table, traces_table
from thinklab.runs.settings import RunSettings

EDITED = Note(
    "problems_edited",
    f"{PROBLEMS} was edited after the run was made, so the verdicts may rest on other questions or answers than those "
    "shown.",
    "Restore the file, or grade against the edited answers with run.regrade().",
)
_PROBE_COLUMNS = ["problem_id", "sample", "position", "answer", "confidence", "tokens", "text", "opening", "limit"]


class RunFolder:
    """The rows of a run folder: all of them, or those of the one `order` that a call asked for.

    `Run` adds the figures, charts and reports, and documents the public attributes. The others are:

    Attributes:
        manifest: All that the folder records, also of other orders.
        orders: What was asked for.
        sample_counts: How many samples a log has of each problem.
        notes: What must be said of the folder itself, wherever its figures are shown.
        own_closes: How the model closes its thinking by itself. It is read only if some row derailed.
    """

    def __init__(self, path: str | os.PathLike[str], order: Order | None = None) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = manifest = Manifest.read(self.path)
        self.name = self.path.resolve().name
        self.orders = [order] if order else manifest.orders
        self.rules = joined_rules(rule for each in self.orders for rule in each.grid.rules)
        asked = {problem_id for each in self.orders for problem_id in each.problem_ids}
        problem_ids = order.problem_ids if order else manifest.problems
        self.problems = {key: manifest.problems[key] for key in problem_ids if key in asked}
        self.sample_counts = {key: count for key, count in manifest.sample_counts.items() if key in asked}

        self._index = index = ShardIndex(self.path, manifest, SAMPLE_FIELDS, with_failed=True)
        self._last_record: Record | None = None
        for error in index.faults.values():
            warn(Note("shard_left_out", f"{error}. Its rows are left out, so the run is partial."))
        progress = progress_of(index, self.orders, self.sample_counts)
        self.partial = progress.partial
        self.until = progress.rounds[-1].until if progress.rounds else None
        self.cost = cost_of(index, progress.wanted)
        self.samples, self._own_replies = samples_table(index, progress, manifest, self.problems, self.rules)

        self.notes = list(index.notes)
        if progress.rounds and not self.partial:
            self.notes.append(stop_note(next(each for each in self.orders if each.rounds is progress.rounds[-1])))
        if manifest.edited:
            warn(Note(EDITED.code, f"{self.path}: {EDITED.text}", EDITED.remedy))
            self.notes.append(EDITED)
        index.rows = index.rows[["record", "cell", *PLACES]]  # replies are large, and `samples` has a copy

        self.own_closes = Counter[str]()
        if self.samples["derailed"].any():
            records = self._first_records(self.samples["thinking_end"] == "natural")
            self.own_closes = natural_closes(records, manifest.settings.model.think_end)
        settings = migrations.settings_to_read(manifest.settings, self.rules.values(), self._cut_under)
        self.settings: dict[str, Any] = settings.json | {
            "dataset": describe_problems(settings.dataset.name, self.problems.values()),
            "samples": max((each.grid.samples for each in self.orders), default=0),
        }

    @property
    def ungraded(self) -> int:
        """How many rows have no verdict, because the grader failed or has yet to run."""
        return int((~self.samples["graded"]).sum())

    @property
    def complete(self) -> bool:
        """Whether every row that was asked for is generated and graded."""
        return not self.partial and not self.ungraded

    @property
    def edited(self) -> bool:
        """Whether the verdicts may rest on other problems than those shown."""
        return any(note.code == EDITED.code for note in self.notes)

    @property
    def recorded(self) -> RunSettings:
        """`settings`, with types."""
        return RunSettings.of(self.settings)

    @cached_property
    def references(self) -> References:
        """The unlimited samples in the folder, among them any that were generated only to measure agreement."""
        return References(self.path, self.manifest)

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
        cell = self._cell(thinking, response, rule, setting)
        record = self.record(problem_id, sample)
        if cell not in record.rows and self.partial and any(cell in each.grid.cells for each in self.orders):
            raise InputError(f"the run is partial, and sample {sample} of problem {problem_id!r} is not finished")
        if cell not in record.rows:
            raise InputError(f"the run has no {cell} for this sample: {_list_cells(list(record.rows))}")
        return record.completion(cell, self.manifest.settings.model.format, self.manifest.problems[problem_id].tools)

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
            self.record(problem_id, sample or 0)  # its error names what the run lacks
        problem_ids = self.problems if problem_id is None else [str(problem_id)]
        samples = range(self.settings["samples"]) if sample is None else [sample]
        rows = [
            {"problem_id": key[0], "sample": key[1], **vars(probe), **question._asdict()}
            for key in product(problem_ids, samples)
            if key in self._index.parts
            for (question, _), probe in sorted(self._index.probes(key).items(), key=itemgetter(0))
        ]
        return pd.DataFrame(rows, columns=_PROBE_COLUMNS)

    def traces(self, rows: pd.DataFrame | None = None) -> pd.DataFrame:
        """`samples` with each row's `question`, `answer` and `thinking`, ready for Parquet or `datasets`.

        Args:
            rows: Some rows of `run.samples`. The default is all.

        Example:
            run.traces(run.samples.query("correct")).to_parquet("right.parquet")
        """
        rows = self.samples if rows is None else rows
        return traces_table(rows, self._index, self.problems, self.rules, self.manifest.settings.model.format)

    def record(self, problem_id: str, sample: int = 0) -> Record:
        """All that is stored of one sample: its trunk, its forks and its rows."""
        key = (str(problem_id), sample)
        if key[0] not in self.problems:
            raise InputError(f"the run has no problem {problem_id!r}; its ids look like {list(self.problems)[:3]}")
        if key not in self._index.parts:
            subject = "the run, which is partial," if self.partial else "the run"
            raise InputError(f"{subject} has no sample {sample!r} of problem {problem_id!r}")
        if self._last_record is None or self._last_record.key != key:
            self._last_record = self._index.record(key)
        return self._last_record

    def _cell(self, thinking: Any, response: Any, rule: str | Rule | None, setting: Any) -> Cell:
        """The cell that the arguments of `completion` name."""
        setting = None if pd.isna(setting) is True else setting_text(setting)
        if rule is None:
            labels = [label for label, each in self.rules.items() if each.thinks and setting in each.settings]
            rule = "operator" if "operator" in labels else next(iter(labels or self.rules), "operator")
        label, known = (rule.label, rule) if isinstance(rule, Rule) else (rule, self.rules.get(rule))
        if known and setting is None and len(known.settings) == 1:
            [setting] = known.settings
        return Cell(label, optional_count("thinking", thinking, 0), optional_count("response", response, 1), setting)

    def _cut_under(self, labels: list[str]) -> Iterator[Record]:
        return self._first_records(self.samples["rule"].isin(labels) & (self.samples["thinking_end"] == "budget"))

    def _first_records(self, rows: pd.Series) -> Iterator[Record]:
        keys = self.samples.loc[rows, ["problem_id", "sample"]].drop_duplicates().head(CLOSES_TO_READ)
        return (self.record(*key) for key in keys.itertuples(index=False))


def stop_note(order: Order) -> Note:
    """On a sweep with `until` that has stopped."""
    assert order.rounds is not None
    taken, total = len(order.problem_ids), order.rounds.problems
    text = f"The sweep stopped after {taken:,} of {total:,} problems, since more were unlikely to change the answer"
    if taken == total:
        text = "The sweep went in rounds, and took all the problems"
    text += f" (until={order.rounds.until:g})."
    if order.grid.samples > 1:
        text += f" It drew {order.grid.samples} samples of each."
    if order.rounds.settled:
        text += " Cells that were settled sooner rest on fewer."
    return Note("stopped_early", f"{text} Certificates allow for the stopping, and other intervals do not.")


def _list_cells(cells: list[Cell]) -> str:
    rules = list(dict.fromkeys(cell.rule for cell in cells))
    thinking = sorted({cell.thinking_budget for cell in cells}, key=unlimited_last)
    response = sorted({cell.response_budget for cell in cells}, key=unlimited_last)
    listed = f"its rules are {rules}, its thinking budgets {thinking} and its response budgets {response}"
    if settings := list(dict.fromkeys(cell.setting for cell in cells if cell.setting)):
        listed += f". Give one of its settings as setting=: {settings}"
    return listed
