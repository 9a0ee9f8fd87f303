"""Which curves a chart has: the cells that were asked for, split by run, `by` value, rule and response budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from thinklab.analysis.cells import By, Cell, budget_label
from thinklab.errors import InputError
from thinklab.grading.metrics import MIXED_METRICS
from thinklab.views.charts import theme
from thinklab.views.charts.subject import DEFAULT, OWN_CELL, NoFigures, Subject, listed, one_budget, step_name, whose

MOST_RESPONSES = 4  # that dashes can tell apart, where colour is taken


@dataclass(eq=False)
class Curve:
    """The cells of one run, `by` value and rule that differ in one budget, or in their setting."""

    subject: Subject
    rows: pd.DataFrame
    run: str  # Empty where the run goes without saying.
    part: str  # The `by` values.
    rule: str
    response: float | None  # None where the curve runs along the response budgets, or they need no telling apart.
    off: bool
    along: str
    look: dict[str, Any] = field(default_factory=dict)
    banded: bool = True

    def __post_init__(self) -> None:
        settings = {cell.setting for cell in self.rows[OWN_CELL]}
        along_budgets = len(settings) == 1 < self.rows["thinking"].nunique()
        self.has_settings = self.along == "thinking" and not self.off and None not in settings and not along_budgets
        # An early exit's settings make a curve at its largest thinking budget. Its other cells are lone dots.
        top = self.rows["thinking"] == self.rows["thinking"].max()
        self.capped = self.rows[~top] if self.has_settings else self.rows[:0]
        self.rows = self.rows.drop(self.capped.index)

    @property
    def family(self) -> tuple[str, str]:
        return self.run, self.part

    @property
    def is_level(self) -> bool:
        """Whether it is drawn as a level to compare with, and not as a curve."""
        return self.off and self.along == "thinking"


class Series:
    """In a study, the choices are made for all panels at once. `all` and `lines` are those of one panel."""

    def __init__(self, subjects: list[Subject], by: By, rule: str | Sequence[str] | None, response: Any) -> None:
        self.by, self.metric, in_study = by, subjects[0].metric, bool(subjects[0].peers)
        everyone = self.everyone = subjects[0].peers or subjects
        if any(subject.metric != self.metric for subject in everyone):
            raise InputError(MIXED_METRICS)
        known = dict.fromkeys(label for subject in everyone for label in subject.grid.mechanisms)
        rules = list(known) if rule is None else list(rule) if isinstance(rule, list | tuple) else [rule]
        if not rules or any(label not in known for label in rules):
            raise InputError(f"rule={rule!r} is not among the rules here: {listed(known)}.")
        tables = {subject: (table := subject.summary_by(by))[table["rule"].isin(rules)] for subject in everyone}
        self.shown = [f"rule {rules[0]}"] if len(rules) == 1 < len(known) else []
        cells = pd.concat([table[["response", OWN_CELL]] for table in tables.values()])
        if cells.empty:
            raise NoFigures

        runs = len({subject.name for subject in everyone})
        thinking = [[label for label in s.grid.thinking_rules if label in rules] for s in everyone]
        several_rules = len({label for own in thinking for label in own}) > 1
        crowd = sum(map(len, thinking)) > len(theme.palette())
        painted = any(len(subject.colours) == 1 for subject in everyone)
        self.colour_is_run = painted or (runs > 1 and not by and (in_study or crowd))
        dashes_taken = bool(by) or in_study or (self.colour_is_run and several_rules)
        overlaid = dashes_taken or runs > 1 or several_rules or painted
        too_many = overlaid and cells["response"].nunique() > (1 if dashes_taken else MOST_RESPONSES)
        self._one_response = response is not DEFAULT or (too_many and len(set(map(_step, cells[OWN_CELL]))) > 1)
        if self._one_response:
            asked = None if response is DEFAULT else one_budget(cells, "response", response)
            sizes = {s: asked or _largest_response(s, tables) for s, table in tables.items() if len(table)}
            tables = {s: table[table["response"] == sizes.get(s)] for s, table in tables.items()}
            self.shown.append(f"response {whose({s: budget_label(size) for s, size in sizes.items()})}")
        responses = {size for table in tables.values() for size in table["response"]}

        steps = {_step(c): c for table in tables.values() for c in table[OWN_CELL] if c.rule not in table.attrs["off"]}
        self.along = "response" if len(steps) <= 1 < len(responses) and not self._one_response else "thinking"
        if self.along == "response":
            self.shown += map(step_name, steps.values())
        self.everywhere = [curve for s, table in tables.items() for curve in self._split(s, table, runs > 1)]
        self.tables = {subject: tables[subject] for subject in subjects}
        self.all = [curve for curve in self.everywhere if curve.subject in self.tables]
        self.lines = [curve for curve in self.all if not curve.is_level]
        if not self.all:
            raise NoFigures

    def _split(self, subject: Subject, table: pd.DataFrame, several: bool) -> list[Curve]:
        by, run = table.attrs["by"], subject.name if several or subject.labelled else ""
        found: dict[tuple, list[int]] = {}
        for index, row in enumerate(table[[*by, "rule", "response"]].to_dict("records")):
            part = ", ".join(f"{name} {'missing' if pd.isna(row[name]) is True else row[name]}" for name in by)
            off = row["rule"] in table.attrs["off"]
            response = None if off or self.along == "response" or self._one_response else row["response"]
            found.setdefault((part, row["rule"], response, off), []).append(index)
        return [
            Curve(subject, table.iloc[indices], run, part, rule, response, off, self.along)
            for (part, rule, response, off), indices in found.items()
        ]


def _largest_response(subject: Subject, tables: dict[Subject, pd.DataFrame]) -> float:
    """In a study, one that the model has in every panel, so that its average is that of the curves shown."""
    own = [set(table["response"]) for each, table in tables.items() if each.name == subject.name and len(table)]
    return max(set.intersection(*own) or tables[subject]["response"])


def _step(cell: Cell) -> tuple[int | None, str | None]:
    return cell.thinking_budget, cell.setting
