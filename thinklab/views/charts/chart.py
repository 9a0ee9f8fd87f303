"""What a kind of chart works with: `PlottedRun`, a run's cells as a table, and `Chart`, the axes and their words."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from thinklab.analysis.cells import By, budget_label, budget_size, cells_of, common_titles
from thinklab.analysis.decisions.advice import Recommendation
from thinklab.analysis.scores import Scores
from thinklab.analysis.summary import RAGGED, summary_table
from thinklab.analysis.text import in_percent, in_points, shortened
from thinklab.core.cell import Cell
from thinklab.errors import InputError
from thinklab.rules.settings import setting_text
from thinklab.views.charts.text import LegendEntry, PointLabel
from thinklab.views.markup import names_by_text
from thinklab.views.tables import categories

DEFAULT: Any = object()  # for a budget that was not given, since None means unlimited
_FIGURES = [
    *("ci_low", "ci_high", "difference", "difference_low", "difference_high"),
    *("thinking_tokens", "response_tokens", "probe_tokens", "total_tokens"),
]


class NothingToShow(Exception):
    """None of the chosen cells has figures."""


@dataclass(eq=False)
class PlottedRun:
    """A run, or in a study a model's average. An average borrows the `scores` of one of its runs, for the rules."""

    name: str
    scores: Scores
    cells: pd.DataFrame  # see `tidy`; its index holds the groups of `scores`
    is_ragged: bool  # Its cells rest on different problems.
    panel: str = ""  # in a study
    extent: str = ""  # such as "200 problems × 4 samples"
    is_average: bool = False
    labelled: bool = False  # The legend names it even when it is alone.
    colours: tuple[str, ...] = ()  # those that were asked for

    @classmethod
    def of(cls, run: Any, by: By, name: str | None = None, panel: str = "") -> PlottedRun:
        scores = Scores.of(run).split(None)
        split = scores.split(by or None)
        # Points on different problems would rank the cells by how easy those problems are.
        shown = split.comparable
        summary = summary_table(shown, votes=False).set_axis(shown.groups_in_whole)
        extent = scores.comparable.extent if scores.scored.any() else ""
        if extent and not scores.shared.all():
            extent += ", shared by all cells"
        name = scores.name if name is None else name
        return cls(name, split, tidy(summary, split), RAGGED in summary.attrs, panel, extent)

    @property
    def full_name(self) -> str:
        return f"{self.name} on {self.panel}" if self.panel else self.name


def tidy(summary: pd.DataFrame, scores: Scores) -> pd.DataFrame:
    """The rows of a summary that have figures, with all that a chart needs to know of each. They keep their index.

    `accuracy` holds the score under any metric. `thinking` and `response` are the budgets, where unlimited is infinite
    and so sorts last. `part` names the row's `by` values, and `tick` its place along its rule's curve.
    """
    cells = cells_of(summary)
    rules = [scores.rule(cell.rule) for cell in cells]
    table = pd.DataFrame(
        {
            "cell": pd.Series(cells, summary.index, object),
            "rule": [cell.rule for cell in cells],
            "setting": [cell.setting or "" for cell in cells],
            "thinking": summary["thinking_budget"].to_numpy(float, na_value=math.inf),
            "response": summary["response_budget"].to_numpy(float, na_value=math.inf),
            "thinks": np.array([rule.thinks for rule in rules], bool),
            "tick": [shortened(rule.describe(cell).tick, 16) for rule, cell in zip(rules, cells, strict=True)],
            "part": categories(summary, scores.by, " "),
            "accuracy": summary[scores.metric.name].to_numpy(float),
            **{name: summary[name].to_numpy(float) for name in _FIGURES},
        }
    )
    return table[summary["problems"].to_numpy() > 0]


@dataclass
class Chart:
    """A kind of chart draws on `ax` and fills in the fields from `description` on. Its caller writes them out."""

    ax: Axes
    runs: list[PlottedRun]  # in a study, those of all panels
    width: float  # about the size of the axes, in points
    height: float
    panel: str = ""
    states_advice: bool = True  # Otherwise it only marks the recommendation.

    description: str = "No figures yet"  # the start of the caption
    xlabel: str = ""
    ylabel: str = ""
    legend: list[LegendEntry] = field(default_factory=list)
    point_labels: list[PointLabel] = field(default_factory=list)
    selection: list[str] = field(default_factory=list)  # which cells are shown, where the run has others
    findings: list[str] = field(default_factory=list)
    method: list[str] = field(default_factory=list)

    @property
    def scores(self) -> Scores:
        """Of the first run, which for most kinds is the only one."""
        return self.runs[0].scores

    @property
    def titles(self) -> dict[str, str]:
        """By label, the rules in words."""
        return common_titles(run.scores for run in self.runs)

    def colours(self, usual: list[Any]) -> list[Any]:
        """The usual colours, of which the first give way to those that were asked for."""
        given = self.runs[0].colours[: len(usual)]
        return [*given, *usual[len(given) :]]

    def one_rule(self, rule: str | None) -> pd.DataFrame:
        """The cells of one rule, by default the baseline's."""
        scores, cells = self.scores, self.runs[0].cells
        assert scores.baseline is not None
        rule = scores.baseline.rule if rule is None else rule
        if not isinstance(rule, str) or rule not in scores.labels:
            raise InputError(f"This chart takes one of the run's rules, {listed(scores.labels)}, not {rule!r}.", "rule")
        rows = cells[cells["rule"] == rule]
        if rows.empty:
            raise NothingToShow
        if len(scores.labels) > 1:
            self.selection.append(scores.titles[rule])
        return rows

    def one_curve(self, rule: str | None, response: Any, *, all_budgets: bool = False) -> pd.DataFrame:
        """The cells of one rule at one response budget, by default its largest.

        A rule that has both settings and thinking budgets is taken at its largest budget, unless `all_budgets`.
        """
        rows = self.one_rule(rule)
        size = one_budget(rows, "response", response)
        if rows["response"].nunique() > 1 or size < math.inf:
            self.selection.append(f"response {budget_label(size)}")
        if not all_budgets and rows["thinking"].nunique() > 1 and rows["setting"].nunique() > 1:
            rows = rows[rows["thinking"] == rows["thinking"].max()]
            self.selection.append(f"thinking {budget_label(rows['thinking'].max())}")
        return rows[rows["response"] == size]

    def one_cell(self, rule: str | None, thinking: Any, setting: Any, response: Any) -> tuple[Cell, np.ndarray]:
        """One cell, by default its rule's largest, and a mask of the samples that its figures rest on."""
        if isinstance(setting, list | tuple):
            raise InputError(f"This chart shows one cell, so give one setting, not {setting!r}.", "setting")
        rows = self.one_curve(rule or self.rule_with(setting), response, all_budgets=True)
        rows = with_settings(rows[rows["thinking"] == one_budget(rows, "thinking", thinking)], setting)
        scores, cell = self.scores, rows["cell"].iloc[-1]
        if cell.setting and scores.titles[cell.rule] in self.selection:  # The cell's name begins with it.
            self.selection.remove(scores.titles[cell.rule])
        self.selection.append(scores.rule(cell.rule).describe(cell).short)
        return cell, (scores.group == rows.index[-1]) & scores.scored & scores.shared

    def rule_with(self, setting: Any) -> str | None:
        """The first rule that has this setting, or one of these."""
        wanted = [] if setting is DEFAULT else list(map(setting_text, as_list(setting)))
        return next((cell.rule for cell in self.scores.cells if cell.setting in wanted), None)

    def add_recommendation(self, best: Recommendation, mark: Any, run_name: str = "") -> None:
        """States a recommendation, and lists its mark in the legend. The mark is None if the cell is not drawn."""
        if mark is not None:
            name = "recommended" if best.certified else "best estimate"
            self.legend.append((mark, f"{name} ({100 * best.tolerance:.4g}-point tolerance)"))
        if not self.states_advice:
            return
        prefix = f"[{run_name}] " if run_name else ""
        tolerance = f"at a tolerance of {in_points(best.tolerance)}"
        if best.cell == best.baseline:
            if best.certifiable_tolerance is not None:  # Otherwise there was no cut to judge.
                self.findings.append(f"{prefix}No cut to recommend {tolerance}.")
            return
        if best.cost is not None and best.baseline_cost:
            saving = f"{in_percent(1 - best.cost / best.baseline_cost)} of the cost"
        else:
            saving = f"{in_percent(best.share_saved)} of the tokens"
        self.findings.append(f"{prefix}{best.headline}, {tolerance}. It saves {saving}.")


def one_budget(rows: pd.DataFrame, part: str, wanted: Any) -> float:
    """The "thinking" or "response" budget that was asked for, if the rows have it. By default their largest."""
    sizes = sorted(set(rows[part]))
    if wanted is DEFAULT:
        return sizes[-1]
    is_budget = wanted is None or wanted is pd.NA or isinstance(wanted, Integral)
    if not is_budget or budget_size(wanted) not in sizes:
        choices = ", ".join("None" if size == math.inf else str(int(size)) for size in sizes)
        raise InputError(f"{part}={wanted!r} is not among the {part} budgets here: {choices}.", part)
    return budget_size(wanted)


def with_settings(rows: pd.DataFrame, wanted: Any) -> pd.DataFrame:
    """Those of a rule's rows that have one setting, or any of a list. By default all."""
    if wanted is DEFAULT:
        return rows
    texts = set(map(setting_text, as_list(wanted)))
    known = list(dict.fromkeys(filter(None, rows["setting"])))
    if not texts or not texts <= set(known):
        rule, choices = rows["rule"].iloc[0], listed(known) or "it has none"
        raise InputError(f"setting={wanted!r} is not among the settings of the rule {rule}: {choices}.", "setting")
    return rows[rows["setting"].isin(texts)]


def attributed(texts: Mapping[PlottedRun, str]) -> str:
    """Each text once, with whose it is if they differ: "64 for one; 128 for two"."""
    by_name = {run.name: text for run, text in texts.items()}
    if all(by_name[run.name] == text for run, text in texts.items()):  # A model's panels agree, so its name is enough.
        owners = names_by_text(by_name.items())
    else:
        owners = names_by_text((run.full_name, text) for run, text in texts.items())
    if len(owners) == 1:
        return next(iter(owners))
    return "; ".join(f"{text} for {', '.join(names)}" for text, names in owners.items())


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def listed(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names))
