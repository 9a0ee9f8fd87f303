"""What a chart is about: a run's estimates, and the cells that were asked for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.cells import By, Cell, budget_label, budget_size, step_label
from thinklab.analysis.recommendation import Recommendation
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import counted, in_percent, in_points, shortened, summarize_grid
from thinklab.budgets.settings import setting_text
from thinklab.errors import InputError

DEFAULT: Any = object()  # None would mean unlimited.
OWN_CELL = "_cell"  # The column that holds each row's `Cell`, under a name that no `by` column is likely to have.


class NoFigures(Exception):
    """None of the cells that a chart is to show has an accuracy yet."""


@dataclass
class Drawn:
    """What a chart hands back to be written around its axes."""

    entries: list[tuple[Any, str]] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)  # Which cells, where the run has others.
    findings: list[str] = field(default_factory=list)
    method: str = ""
    height: float = 1.0  # Of a new figure, as a share of the usual.

    def recommends(self, best: Recommendation, mark: Any, run_name: str | None = None) -> None:
        """A short entry in the legend for the mark, if the cell has one, and the figures on a line of their own."""
        whose = f"[{run_name}] " if run_name else ""
        if best.cell == best.baseline:
            if best.certifiable_tolerance is not None:  # Otherwise there was no cut to judge.
                self.findings.append(f"{whose}No cut to recommend at a tolerance of {in_points(best.tolerance)}.")
            return
        label = "recommended" if best.certified else "best estimate"
        if mark is not None and label not in [text for _, text in self.entries]:
            self.entries.append((mark, label))
        within = f", losing at most {in_points(best.tolerance)}" if best.certified else ""
        self.findings.append(f"{whose}{best.headline}. It saves {in_percent(best.share_saved)} of the tokens{within}.")


class Subject:
    def __init__(self, run: Any, name: str | None = None) -> None:
        self.source = run if isinstance(run, RunView) else RunView(run)  # a report's charts share one
        self.name = self.given_name = self.source.name if name is None else name
        self.grid, self.metric = self.source.grid(), self.source.metric

    @cached_property
    def summary(self) -> pd.DataFrame:
        return self.summary_by(None)

    def summary_by(self, by: By) -> pd.DataFrame:
        """Of the cells that have a score, called `accuracy` under any metric. The index holds their groups' numbers."""
        grid = self.source.grid(by) if by else self.grid
        table = summarize_grid(grid, votes=False)
        table[OWN_CELL] = pd.Series(grid.cells, dtype=object)
        return sized(table[table["problems"] > 0]).rename(columns={self.metric.name: "accuracy"})

    @property
    def heading(self) -> str:
        names = [self.source.settings.model.name, self.source.settings.dataset.name]
        if names[0] and names[0] == names[1]:
            return f"{names[0]} model on {names[1]} data"
        return " on ".join(str(name) for name in names if name)

    @property
    def extent(self) -> str:
        def span(counts: np.ndarray, noun: str) -> str:
            return ("" if counts.min() == counts.max() else f"{counts.min():,} to ") + counted(int(counts.max()), noun)

        grid = self.grid.scored_part[0]
        return f"{span(np.bincount(grid.unit_group), 'problem')} × {span(grid.unit_samples, 'sample')}"

    def one_rule(self, rule: str | None) -> tuple[pd.DataFrame, list[str]]:
        """The summary of one rule (by default the baseline's), and words for that choice."""
        assert self.grid.baseline is not None
        rule = self.grid.baseline.rule if rule is None else rule
        if not isinstance(rule, str) or rule not in self.grid.mechanisms:
            raise InputError(f"This chart shows one rule, not {rule!r}. The run has {listed(self.grid.mechanisms)}.")
        if (rows := self.summary[self.summary["rule"] == rule]).empty:
            raise NoFigures
        return rows, [f"rule {rule}"] if len(self.grid.mechanisms) > 1 else []

    def one_curve(self, rule: str | None, response: Any, *, capped: bool = False) -> tuple[pd.DataFrame, list[str]]:
        """The summary of one rule at one response budget (by default its largest), and words for that choice.

        An early exit's settings are at its largest thinking budget, unless the `capped` ones are wanted too.
        """
        rows, shown = self.one_rule(rule)
        size = one_budget(rows, "response", response)
        if rows["response"].nunique() > 1 or size < math.inf:
            shown.append(f"response {budget_label(size)}")
        if not capped and rows["thinking"].nunique() > 1 and len({cell.setting for cell in rows[OWN_CELL]}) > 1:
            rows = rows[rows["thinking"] == rows["thinking"].max()]
            shown.append(f"thinking {budget_label(rows['thinking'].max())}")
        return rows[rows["response"] == size], shown

    def one_cell(
        self, kind: str, rule: str | None, thinking: Any, setting: Any, response: Any
    ) -> tuple[Cell, np.ndarray, list[str]]:
        """One cell (by default the rule's largest), a mask of its scored rows, and words for that choice."""
        if isinstance(setting, list | tuple):
            raise InputError(f"The {kind!r} chart shows one cell, so give one setting, not {setting!r}.")
        rows, shown = self.one_curve(self.rule_with(rule, setting), response, capped=True)
        row = with_settings(rows[rows["thinking"] == one_budget(rows, "thinking", thinking)], setting).tail(1)
        [cell] = row[OWN_CELL]
        shown.append(step_name(cell) if self.grid.thinks(cell.rule) else "no thinking")
        return cell, (self.grid.group == row.index[0]) & self.grid.scored, shown

    def step_labels(self, rows: pd.DataFrame) -> list[str]:
        """Each row's thinking budget or setting, for an axis."""
        return [short_step(cell) if self.grid.thinks(cell.rule) else "no thinking" for cell in rows[OWN_CELL]]

    def step_axis(self, rows: pd.DataFrame) -> str:
        """What those labels are, for one rule's rows."""
        cell = rows[OWN_CELL].iloc[0]
        if cell.setting is not None:
            capped = ", thinking budget" * bool(rows["thinking_budget"].notna().any())
            return f"Setting{capped}" if self.grid.exits(cell.rule) else "Level"
        return f"{'Stated thinking' if self.grid.mechanisms[cell.rule].rewords else 'Thinking'} budget (tokens)"

    def rule_with(self, rule: str | None, setting: Any) -> str | None:
        """`rule`, or by default the first that has the setting asked for."""
        asked = [] if setting is DEFAULT else list(map(setting_text, _several(setting)))
        return rule or next((cell.rule for cell in self.grid.cells if cell.setting in asked), None)


def short_step(cell: Cell) -> str:
    return shortened(step_label(cell), 16)


def step_name(cell: Cell) -> str:
    """The same in words."""
    return f"{'thinking' if cell.setting is None else cell.rule} {short_step(cell)}"


def with_settings(rows: pd.DataFrame, asked: Any) -> pd.DataFrame:
    """The rows of one setting or of a list of them, checked; by default all rows."""
    if asked is DEFAULT:
        return rows
    settings, texts = [cell.setting for cell in rows[OWN_CELL]], list(map(setting_text, _several(asked)))
    if not texts or not set(texts) <= set(settings):
        known = listed(dict.fromkeys(filter(None, settings))) or "it has none"
        raise InputError(f"setting={asked!r} is not among the settings of the rule {rows['rule'].iloc[0]}: {known}.")
    return rows[[setting in texts for setting in settings]]


def _several(asked: Any) -> Sequence[Any]:
    return asked if isinstance(asked, list | tuple) else [asked]


def sized(table: pd.DataFrame) -> pd.DataFrame:
    """With the budgets again as `thinking` and `response`, in which unlimited is infinite and so sorts last."""
    return table.assign(
        **{part: table[f"{part}_budget"].to_numpy(dtype=float, na_value=math.inf) for part in ("thinking", "response")}
    )


def one_budget(rows: pd.DataFrame, part: str, asked: Any) -> float:
    """The budget asked for, checked against the rows; by default their largest."""
    sizes = sorted(set(rows[part]))
    if asked is DEFAULT:
        return sizes[-1]
    if not (asked is None or asked is pd.NA or isinstance(asked, Integral)) or budget_size(asked) not in sizes:
        choices = ", ".join("None" if size == math.inf else str(int(size)) for size in sizes)
        raise InputError(f"{part}={asked!r} is not among the {part} budgets here: {choices}.")
    return budget_size(asked)


def listed(names: Any) -> str:
    return ", ".join(map(repr, names))


def subjects_of(runs: Any) -> list[Subject]:
    """One run, a sequence of runs, or a mapping from the names that the legend should show."""
    if isinstance(runs, Mapping):
        subjects = [Subject(run, str(name)) for name, run in runs.items()]
    elif isinstance(runs, Sequence) and not isinstance(runs, str):
        subjects = [Subject(run) for run in runs]
    else:
        subjects = [Subject(runs)]
    if not subjects:
        raise InputError("There is no run to plot. Pass a run, or a list of runs.")
    return subjects


def tell_apart(subjects: list[Subject]) -> None:
    """Number the runs that share a name."""
    names = [subject.given_name for subject in subjects]
    for index, (subject, name) in enumerate(zip(subjects, names, strict=True)):
        subject.name = name if names.count(name) == 1 else f"{name} ({names[: index + 1].count(name)})"
