"""What a chart is about: a run's estimates, and the cells that were asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.colors import is_color_like, to_hex

from thinklab.analysis.cells import By, Cell, budget_label, budget_size, cells_of, step_label
from thinklab.analysis.comparison import question_hashes
from thinklab.analysis.price import GivenPrice
from thinklab.analysis.recommendation import Recommendation, recommend_from
from thinklab.analysis.source import RunView
from thinklab.analysis.study import StudyRuns, macro_average
from thinklab.analysis.summary import counted, in_percent, in_points, shortened, summarize_grid
from thinklab.budgets.settings import setting_text
from thinklab.errors import InputError

DEFAULT: Any = object()  # None would mean unlimited.
OWN_CELL = "_cell"  # The column that holds each row's `Cell`, under a name that no `by` column is likely to have.


class NoFigures(Exception):
    """None of the cells that a chart is to show has an accuracy yet."""


class Marking(NamedTuple):
    """Which recommendation a chart marks: none, without a tolerance."""

    tolerance: float | None
    server: str | None
    price: GivenPrice


@dataclass
class Drawn:
    """What a chart hands back to be written around its axes."""

    entries: list[tuple[Any, str]] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)  # Which cells, where the run has others.
    findings: list[str] = field(default_factory=list)
    method: str = ""
    height: float = 1.0  # Of a new figure, as a share of the usual.
    depth: float = 0.0  # The inches that upright labels add to that.
    what: str = ""  # The start of a caption.
    finish: Callable[[], Any] = tuple  # Writes the labels that need the axes' final size.

    def recommends(self, best: Recommendation, mark: Any, run_name: str | None = None) -> None:
        """A short entry in the legend for the mark, if the cell has one, and the figures on a line of their own."""
        whose = f"[{run_name}] " if run_name else ""
        if best.cell == best.baseline:
            if best.certifiable_tolerance is not None:  # Otherwise there was no cut to judge.
                self.findings.append(f"{whose}No cut to recommend at a tolerance of {in_points(best.tolerance)}.")
            return
        label = mark_label(best)
        if mark is not None and label not in [text for _, text in self.entries]:
            self.entries.append((mark, label))
        headline = f"{best.headline}, at a tolerance of {in_points(best.tolerance)}"
        saving = f"{in_percent(best.share_saved)} of the tokens"
        if best.cost is not None and best.baseline_cost:
            saving = f"{in_percent(1 - best.cost / best.baseline_cost)} of the cost"
        self.findings.append(f"{whose}{headline}. It saves {saving}.")


def mark_label(best: Recommendation) -> str:
    return f"{'recommended' if best.certified else 'best estimate'} ({100 * best.tolerance:.4g}-point tolerance)"


class Subject:
    def __init__(self, run: Any, name: str | None = None) -> None:
        self.source = run if isinstance(run, RunView) else RunView(run)  # a report's charts share one
        self.name = self.given_name = self.source.name if name is None else name
        self.grid, self.metric = self.source.grid(), self.source.metric
        self.labelled = False  # The legend names it even if it is alone.
        self.colours: tuple[str, ...] = ()  # Those asked for.
        self.panel = ""  # In a study: its panel, and the subjects of all panels.
        self.peers: list[Subject] = []
        self._summaries: dict[str, pd.DataFrame] = {}

    @property
    def started(self) -> bool:
        return bool(self.grid.scored.any())

    @property
    def questions(self) -> set[Any]:
        grid = self.grid.part(self.source.shared)[0]
        return set(question_hashes(self.source, grid) or grid.problem_ids)

    @property
    def full_name(self) -> str:
        return f"{self.name} on {self.panel}" if self.panel else self.name

    @cached_property
    def summary(self) -> pd.DataFrame:
        return self.summary_by(None)

    def summary_by(self, by: By) -> pd.DataFrame:
        """Of the cells that have a score, called `accuracy` under any metric. The index holds their groups' numbers."""
        if (key := repr(by)) not in self._summaries:
            table = self._summarize(by)
            cells = pd.Series(cells_of(table), table.index, object)
            table = sized(table.assign(**{OWN_CELL: cells})[table["problems"] > 0])
            self._summaries[key] = table.rename(columns={self.metric.name: "accuracy"})
        return self._summaries[key]

    def _summarize(self, by: By) -> pd.DataFrame:
        """Points on different problems would rank the cells by how easy those are."""
        grid, groups = self.source.grid(by or None).part(self.source.shared)
        return summarize_grid(grid, votes=False).set_axis(groups)

    def recommendation(self, marking: Marking) -> Recommendation | None:
        if marking.tolerance is None:
            return None
        return recommend_from(self.source, self.grid, marking.tolerance, price=marking.price, server=marking.server)

    def coloured(self, usual: Sequence[Any], meaning: str) -> list[Any]:
        """The colours asked for, and the usual ones for the rest."""
        if len(self.colours) > len(usual):
            raise InputError(f"color= has {len(self.colours)} colours, and this chart takes {meaning}.", "color")
        return [*self.colours, *usual[len(self.colours) :]]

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

        grid = self.grid.part(self.grid.scored & self.source.shared)[0]
        noun = "problem" if self.source.shared.all() else "shared problem"
        return f"{span(np.bincount(grid.unit_group), noun)} × {span(grid.unit_samples, 'sample')}"

    def one_rule(self, rule: str | None) -> tuple[pd.DataFrame, list[str]]:
        """The summary of one rule (by default the baseline's), and words for that choice."""
        assert self.grid.baseline is not None
        rule = self.grid.baseline.rule if rule is None else rule
        if not isinstance(rule, str) or rule not in self.grid.mechanisms:
            raise InputError(f"This chart takes one of the run's rules, {listed(self.grid.mechanisms)}, not {rule!r}.")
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
        return cell, (self.grid.group == row.index[0]) & self.grid.scored & self.source.shared, shown

    def step_labels(self, rows: pd.DataFrame) -> list[str]:
        """Each row's thinking budget or setting, for an axis."""
        return [short_step(cell) if self.grid.thinks(cell.rule) else "no thinking" for cell in rows[OWN_CELL]]

    def step_axis(self, rows: pd.DataFrame) -> str:
        """What those labels are, for one rule's rows."""
        cell = rows[OWN_CELL].iloc[0]
        if cell.setting is not None:
            capped = ", thinking budget" * bool(rows["thinking_budget"].notna().any())
            return f"Setting{capped}" if self.grid.exits(cell.rule) else "Level"
        whose = "Stated thinking" if self.grid.mechanisms[cell.rule].rewords else "Thinking"
        return f"{whose} budget (tokens)|Budget (tokens)|Budget"

    def rule_with(self, rule: str | None, setting: Any) -> str | None:
        """`rule`, or by default the first that has the setting asked for."""
        asked = [] if setting is DEFAULT else list(map(setting_text, _several(setting)))
        return rule or next((cell.rule for cell in self.grid.cells if cell.setting in asked), None)


class Average(Subject):
    """One model's macro average. It has a summary, and no samples of its own."""

    def __init__(self, study: StudyRuns, model: str) -> None:
        super().__init__(study.sources[model, study.datasets[0]], model)
        self._study, self.notes = study, list[str]()

    def _summarize(self, by: By) -> pd.DataFrame:
        table, self.notes = macro_average(self._study, self.name, by or None)
        return table

    def recommendation(self, marking: Marking) -> None:
        return None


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


def whose(texts: Mapping[Subject, str]) -> str:
    """Each text once and, if they differ, the runs that it holds for: by model alone where that is enough."""
    by_model = len({(subject.name, text) for subject, text in texts.items()}) == len({each.name for each in texts})
    owners: dict[str, dict[str, None]] = {}
    for subject, text in texts.items():
        owners.setdefault(text, {})[subject.name if by_model else subject.full_name] = None
    return "; ".join(text + f" for {', '.join(names)}" * (len(owners) > 1) for text, names in owners.items())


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


def relabel(subjects: list[Subject], label: Any) -> None:
    if label is None:
        return
    if len(labels := _several(label)) != len(subjects):
        raise InputError(f"label= takes a text for each run, so {len(subjects)}, not {label!r}.", "label")
    for subject, text in zip(subjects, labels, strict=True):
        subject.given_name, subject.labelled = str(text), True


def paint(subjects: list[Subject], color: Any) -> None:
    """`color` is a colour, a list with one for each run or for each curve of a lone run, or a dict by name."""
    if color is None:
        return
    names = list(dict.fromkeys(subject.name for subject in subjects))
    several = isinstance(color, Sequence | np.ndarray) and not isinstance(color, str) and not is_color_like(color)
    given = list(color.values()) if isinstance(color, Mapping) else list(color) if several else [color]
    if not given or not all(map(is_color_like, given)):
        raise InputError(f"color is a Matplotlib colour, a list of them or a dict by name, not {color!r}.", "color")
    colours = [to_hex(each, keep_alpha=True) for each in given]
    if isinstance(color, Mapping):
        if unknown := [name for name in color if name not in names]:
            raise InputError(f"color= has {listed(unknown)}, but the names here are {listed(names)}.", "color")
        own: dict[str, tuple[str, ...]] = {name: (colour,) for name, colour in zip(color, colours, strict=True)}
    elif len(names) == 1:
        own = {names[0]: tuple(colours)}
    elif len(colours) < len(names):
        raise InputError(f"color= needs a colour for each of {listed(names)}, and has {len(colours)}.", "color")
    else:
        own = {name: (colour,) for name, colour in zip(names, colours, strict=False)}
    for subject in subjects:
        subject.colours = own.get(subject.name, ())


def tell_apart(subjects: list[Subject]) -> None:
    """Number the runs that share a name."""
    names = [subject.given_name for subject in subjects]
    for index, (subject, name) in enumerate(zip(subjects, names, strict=True)):
        subject.name = name if names.count(name) == 1 else f"{name} ({names[: index + 1].count(name)})"
