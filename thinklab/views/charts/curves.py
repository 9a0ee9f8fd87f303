"""Accuracy as curves, against tokens used or against the budget, for any number of runs and rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox

from thinklab.analysis.cells import By, Cell, SampleGrid, budget_label
from thinklab.analysis.oracle import oracle_of
from thinklab.analysis.recommendation import check_tolerance, recommend_from
from thinklab.analysis.summary import in_points, pareto_front, shortened
from thinklab.budgets.settings import ranked
from thinklab.errors import InputError
from thinklab.grading.metrics import MIXED_METRICS
from thinklab.views.charts import style
from thinklab.views.charts.axis import budget_axis, categories, token_axis
from thinklab.views.charts.subject import (
    DEFAULT,
    OWN_CELL,
    Drawn,
    NoFigures,
    Subject,
    listed,
    one_budget,
    short_step,
    step_name,
)

DASHES: list[Any] = ["-", (0, (4, 1.6)), (0, (1, 1.4)), (0, (5, 1.4, 1, 1.4))]
OFF_LINE: dict[str, Any] = {"linewidth": 1.0, "linestyle": (0, (9, 3))}
OFF_POINT: dict[str, Any] = {"marker": "D", "markersize": 4.5, "markerfacecolor": "white"}
ORACLE: dict[str, Any] = {"marker": "X", "markersize": 8, "markerfacecolor": "white", "linestyle": "none"}
ACCURACY = ("accuracy", "ci_low", "ci_high")
DIFFERENCE = ("difference", "difference_low", "difference_high")
MOST_BANDS, MOST_SERIES = 6, 40
Place = Callable[[pd.DataFrame], np.ndarray]  # Rows of a summary to x values.


@dataclass
class Curve:
    """The cells of one run, `by` value and rule that differ in one budget, or in their setting."""

    subject: Subject
    rows: pd.DataFrame
    family: tuple[str, ...]  # Names of the run and the `by` values, where there are several.
    rule: str
    response: float | None  # None where the curve runs along the response budgets.
    off: bool
    colour: Any = None  # once it is drawn

    def __post_init__(self) -> None:
        settings = {cell.setting for cell in self.rows[OWN_CELL]}
        along_budgets = len(settings) == 1 < self.rows["thinking"].nunique()
        self.has_settings = self.response is not None and None not in settings and not along_budgets
        # An early exit's settings make a curve at its largest thinking budget. Its other cells are lone dots.
        top = self.rows["thinking"] == self.rows["thinking"].max()
        self.capped = self.rows[~top] if self.has_settings else self.rows[:0]
        self.rows = self.rows.drop(self.capped.index)


class Curves:
    """The curves that were asked for, and how to draw them against any x."""

    def __init__(
        self, subjects: list[Subject], by: By, rule: str | Sequence[str] | None, response: Any, server: str | None
    ) -> None:
        self.subjects, self.by, self.server = subjects, by, server
        self.metric = subjects[0].metric
        if any(subject.metric != self.metric for subject in subjects):
            raise InputError(MIXED_METRICS)
        tables = [s.summary_by(by) if by else s.summary for s in subjects]
        known = dict.fromkeys(label for subject in subjects for label in subject.grid.mechanisms)
        rules = list(known) if rule is None else list(rule) if isinstance(rule, list | tuple) else [rule]
        if not rules or any(label not in known for label in rules):
            raise InputError(f"rule={rule!r} is not among the rules here: {listed(known)}.")
        tables = [table[table["rule"].isin(rules)] for table in tables]
        self.shown = [f"rule {rules[0]}"] if len(rules) == 1 < len(known) else []
        cells = pd.concat([table[["response", OWN_CELL]] for table in tables])
        if cells.empty:
            raise NoFigures
        thinking_rules = {label for s in subjects for label in s.grid.thinking_rules}
        overlaid = bool(by) or len(subjects) > 1 or len(thinking_rules.intersection(rules)) > 1
        # Where colour is taken, only as many response budgets as there are dashes can be told apart.
        too_many = overlaid and cells["response"].nunique() > (1 if by else len(DASHES))
        if response is not DEFAULT or (too_many and len(set(map(_step, cells[OWN_CELL]))) > 1):
            size = one_budget(cells, "response", response)
            tables = [table[table["response"] == size] for table in tables]
            self.shown.append(f"response {budget_label(size)}")
        self.tables = tables
        self.starred: list[Cell] = []
        steps = {_step(cell): cell for t in tables for cell in t[OWN_CELL] if cell.rule not in t.attrs["off"]}
        responses = {size for table in tables for size in table["response"]}
        self.along = "response" if len(steps) <= 1 < len(responses) else "thinking"
        if self.along == "response":
            self.shown += map(step_name, steps.values())
        self.all = [curve for pair in zip(subjects, tables, strict=True) for curve in self._split(*pair)]
        self.lines = [curve for curve in self.all if not curve.off or self.along == "response"]

    def _split(self, subject: Subject, table: pd.DataFrame) -> list[Curve]:
        by = table.attrs["by"]
        found: dict[tuple, list[int]] = {}
        for index, row in enumerate(table[[*by, "rule", "response"]].to_dict("records")):
            family = [subject.name] if len(self.subjects) > 1 else []
            family += [f"{name} {'missing' if pd.isna(row[name]) is True else row[name]}" for name in by]
            off = row["rule"] in table.attrs["off"]
            response = None if off or self.along == "response" else row["response"]
            found.setdefault((tuple(family), row["rule"], response, off), []).append(index)
        return [Curve(subject, table.iloc[indices], *key) for key, indices in found.items()]

    def draw(self, ax: Axes, place: Place, columns: tuple[str, str, str], off_has_x: bool) -> Drawn:
        several_rules = len({curve.rule for curve in self.lines}) > 1
        names = [", ".join([*curve.family, *([curve.rule] if several_rules else [])]) for curve in self.lines]
        series = list(dict.fromkeys(names))
        responses = sorted({curve.response or math.inf for curve in self.lines}, reverse=True)
        if len(series) > MOST_SERIES:
            raise InputError(
                f"That makes {len(series):,} curves, and a chart has room for {MOST_SERIES}. Choose a by= column with "
                'fewer values, or use kind="problems".'
            )
        # Colour tells the response budgets apart where it has nothing else to tell; otherwise dashes do.
        by_response = len(series) == 1 and len(responses) > 1
        palette = style.colours(len(responses if by_response else series), ordered=by_response)
        drawn = Drawn(shown=self.shown, method="Bands are 95% intervals over problems.")
        handles: dict[str, Any] = {}
        family_colours: dict[tuple[str, ...], Any] = {}
        for curve, name in zip(self.lines, names, strict=True):
            rank = responses.index(curve.response or math.inf)
            index = rank if by_response else series.index(name)
            look = {"color": palette[index], "marker": style.MARKERS[index % len(style.MARKERS)]}
            look |= style.line_look(crowded=len(curve.rows) > 12 or len(self.lines) > 8)
            label = f"response {budget_label(responses[rank])}" if by_response else name
            handles.setdefault(label, Line2D([], [], **look))
            family_colours.setdefault(curve.family, look["color"])
            if rank and not by_response:
                look |= {"linestyle": DASHES[rank], "linewidth": 1.1, "markersize": 3.2}
            banded = len(self.lines) <= MOST_BANDS or (rank == 0 and (by_response or len(series) <= MOST_BANDS))
            if curve.has_settings:  # They have no order but that of their places.
                curve.rows = curve.rows.iloc[np.argsort(place(curve.rows), kind="stable")]
            curve.colour = look["color"]
            _line(ax, place(curve.rows), curve.rows, columns, banded, len(self.lines), label=label, **look)
            if len(curve.capped):
                dots = place(curve.capped), curve.capped[columns[0]].to_numpy()
                ax.plot(*dots, linestyle="none", marker=".", markersize=4, color=curve.colour, alpha=0.6, zorder=2.8)
        if len(self.lines) > MOST_BANDS:
            drawn.method = "Bands are 95% intervals over problems, at the largest response budget."
        if len(series) > MOST_BANDS:
            drawn.method = "With this many curves the intervals are left out; the summary has them."
        if all(curve.rows[columns[1]].isna().all() for curve in self.all):
            drawn.method = ""
        if any(len(curve.capped) for curve in self.lines):
            drawn.method += " Lone dots are early exits under a smaller thinking budget."
        drawn.entries = [(handle, label) for label, handle in handles.items() if label]
        if not by_response and len(responses) > 1:
            for rank, size in enumerate(responses):
                handle = Line2D([], [], color=style.MUTED, linestyle=DASHES[rank], linewidth=1.1 if rank else 1.7)
                drawn.entries.append((handle, f"response {budget_label(size)}"))
        levels = [curve for curve in self.all if curve.off and self.along == "thinking"]
        for curve in levels:
            colour = family_colours.get(curve.family, style.MUTED) if curve.family else style.MUTED
            _no_thinking(ax, curve, place if off_has_x else None, columns, colour, len(series) <= MOST_BANDS)
        if levels:
            handle = Line2D([], [], color=style.MUTED, **OFF_LINE, **(OFF_POINT if off_has_x else {}))
            drawn.entries.append((handle, "no thinking"))
        return drawn

    def mark_recommended(self, ax: Axes, place: Place, column: str, tolerance: float | None, drawn: Drawn) -> None:
        """A star on each run's recommendation. That is for the whole run, so it has no place among `by` curves."""
        if tolerance is not None:
            check_tolerance(tolerance)
        if tolerance is None or self.by:
            return
        for subject, table in zip(self.subjects, self.tables, strict=True):
            best = recommend_from(subject.source, subject.grid, tolerance, server=self.server)
            row = table.loc[[cell == best.cell for cell in table[OWN_CELL]]]
            name = subject.name if len(self.subjects) > 1 else None
            if best.cell == best.baseline or row.empty:
                drawn.recommends(best, None, name)
                continue
            self.starred.append(best.cell)
            [star] = ax.plot(
                place(row),
                row[column].to_numpy(),
                linestyle="none",
                marker="*",
                markersize=13,
                markerfacecolor="#F0E442" if best.certified else "white",
                color=style.INK,
                markeredgecolor=style.INK,
                markeredgewidth=0.9,
                zorder=6,
                gid="recommended",
            )
            drawn.recommends(best, star, name)


def tokens(
    ax: Axes,
    subjects: list[Subject],
    *,
    by: By = None,
    rule: str | Sequence[str] | None = None,
    response: Any = DEFAULT,
    tolerance: float | None = 0.02,
    server: str | None = None,
    pareto: bool = False,
    oracle: bool = False,
    xscale: str | None = None,
) -> Drawn:
    """Accuracy against the mean tokens used."""

    def place(rows: pd.DataFrame) -> np.ndarray:
        return rows["total_tokens"].to_numpy()

    curves = Curves(subjects, by, rule, response, server)
    bounds = _oracles(curves) if oracle else []
    shown = [rows for curve in curves.all for rows in (curve.rows, curve.capped)] + [row for _, row in bounds]
    token_axis(ax, np.concatenate(list(map(place, shown))), xscale)
    drawn = curves.draw(ax, place, ACCURACY, off_has_x=True)
    if pareto:
        if by:
            raise InputError("pareto=True draws one front over all the problems. Leave out by=, or pareto=.")
        front = pareto_front(pd.concat([table[["total_tokens", "accuracy"]] for table in curves.tables]))
        look: dict[str, Any] = {"color": style.INK, "linewidth": 0.8, "drawstyle": "steps-post", "zorder": 2.5}
        [line] = ax.plot(place(front), front["accuracy"].to_numpy(), label="Pareto front", **look)
        drawn.entries.append((line, "Pareto front"))
    for curve, row in bounds:
        ax.plot(place(row), row[curves.metric.name].to_numpy(), color=curve.colour, gid="oracle", zorder=5, **ORACLE)
    if bounds:
        needs = "reference" if curves.metric.needs_references else "gold"
        colour = bounds[0][0].colour if len(bounds) == 1 else style.MUTED
        drawn.entries.append((Line2D([], [], color=colour, **ORACLE), f"oracle (a bound that needs the {needs})"))
        drawn.method += f" The oracle stops each sample at the first budget from which it stays {curves.metric.right}."
    curves.mark_recommended(ax, place, "accuracy", tolerance, drawn)
    parts = "thinking + response" + " + probes" * any(table["probe_tokens"].any() for table in curves.tables)
    style.frame(ax, f"Tokens used (mean, {parts})", f"{curves.metric.title} (%)", shares=True)
    style.fit_shares(ax)
    one_series = len({(curve.family, curve.rule) for curve in curves.lines}) == 1
    if any(curve.has_settings for curve in curves.lines):
        _label_settings(ax, curves, place, "accuracy")
    elif one_series and _label_points(ax, curves):
        drawn.method += f" Points are labelled with their {curves.along} budget."
    return drawn


def _oracles(curves: Curves) -> list[tuple[Curve, pd.DataFrame]]:
    """The oracle of each series of thinking budgets, at its largest response budget."""
    found = []
    for curve in {(each.family, each.rule): each for each in curves.lines if curves.along == "thinking"}.values():
        grid = curve.subject.source.grid(curves.by) if curves.by else curve.subject.grid
        row = oracle_of(
            SampleGrid(grid.samples[np.isin(grid.group, curve.rows.index)], None, curve.subject.source.rules)
        )
        found += [(curve, row)] * len(row)
    if not found:
        raise InputError("oracle=True needs a rule that cuts the thinking at two budgets or more, such as 'operator'.")
    return found


def budget(
    ax: Axes,
    subjects: list[Subject],
    *,
    by: By = None,
    rule: str | Sequence[str] | None = None,
    response: Any = DEFAULT,
    tolerance: float | None = 0.02,
    server: str | None = None,
    xscale: str | None = None,
) -> Drawn:
    """Accuracy against the budget."""
    curves = Curves(subjects, by, rule, response, server)
    return _against_budget(ax, curves, ACCURACY, f"{curves.metric.title} (%)", tolerance, xscale)


def difference(
    ax: Axes,
    subjects: list[Subject],
    *,
    by: By = None,
    rule: str | Sequence[str] | None = None,
    response: Any = DEFAULT,
    tolerance: float | None = 0.02,
    server: str | None = None,
    xscale: str | None = None,
) -> Drawn:
    """The paired difference from the baseline against the budget."""
    curves = Curves(subjects, by, rule, response, server)
    drawn = _against_budget(
        ax, curves, DIFFERENCE, f"{curves.metric.title} against the baseline (points)", tolerance, xscale
    )
    ax.axhline(0, color=style.INK, linewidth=0.8, zorder=1.5)
    if tolerance is not None:
        line = ax.axhline(-tolerance, color=style.INK, linewidth=0.8, linestyle=DASHES[2], zorder=1.5)
        drawn.entries.insert(0, (line, f"tolerance ({in_points(tolerance)})"))
    baselines = dict.fromkeys(subject.summary.attrs["baseline"] for subject in subjects)
    drawn.method = f"Paired with the baseline ({'; '.join(baselines)}). {drawn.method}"
    return drawn


def _against_budget(
    ax: Axes, curves: Curves, columns: tuple[str, str, str], ylabel: str, tolerance: float | None, xscale: str | None
) -> Drawn:
    """Settings have no budget. Beside budgets they stand at the thinking that they used, and alone in a row."""
    along, levelled = curves.along, [curve for curve in curves.lines if curve.has_settings]
    alone = len(levelled) == len(curves.lines) > 0
    with_settings = {curve.rule for curve in levelled}
    noun = "Setting" if any(curve.subject.grid.exits(curve.rule) for curve in levelled) else "Level"
    off_rules = {curve.rule for curve in curves.all if curve.off and along == "thinking"}

    def marks(rows: pd.DataFrame) -> list[Any]:
        """Each row's budget, or what stands for it."""
        used = rows["thinking_tokens"] + rows["probe_tokens"]
        return [
            size if cell.rule not in with_settings or not cell.setting else cell.setting if alone else length
            for cell, size, length in zip(rows[OWN_CELL], rows[along], used.where(used >= 1, 0.0), strict=True)
        ]

    of_levels = [mark for curve in levelled for rows in (curve.rows, curve.capped) for mark in marks(rows)]
    places: dict[Any, float]
    if alone:
        places = {setting: at for at, setting in enumerate(ranked(dict.fromkeys(of_levels)))}
        ax.set_xlim(-0.3, len(places) - 0.7)
        categories(ax.xaxis, [shortened(setting, 16) for setting in places])
    else:
        sizes = [size for curve in curves.lines if not curve.has_settings for size in curve.rows[along]]
        places = budget_axis(ax, sizes or [0.0], xscale, of_levels)

    def place(rows: pd.DataFrame) -> np.ndarray:
        # No thinking is a level line, not a budget. Its mark goes at the left end.
        left = min(places.values())
        return np.array([left if r in off_rules else places[s] for r, s in zip(rows["rule"], marks(rows), strict=True)])

    drawn = curves.draw(ax, place, columns, off_has_x=not curves.lines)
    if not curves.lines:
        ax.set_xticks([0], ["no thinking"])
    curves.mark_recommended(ax, place, columns[0], tolerance, drawn)
    style.frame(ax, noun if alone else f"{along.capitalize()} budget (tokens)", ylabel, shares=True)
    if columns is ACCURACY:
        style.fit_shares(ax)
    if levelled and not alone:
        _label_settings(ax, curves, place, columns[0])
        probes = ", with their probes'" * (noun == "Setting")
        drawn.method += f" {noun}s have no budget, and stand at their mean thinking tokens{probes}."
    reworded = (c for c in curves.lines if c.subject.grid.mechanisms[c.rule].rewords and not c.has_settings)
    if along == "thinking" and (stated := dict.fromkeys(curve.rule for curve in reworded)):
        drawn.method += f" Under {', '.join(stated)}, the prompt states the budget and nothing enforces it."
    return drawn


def _step(cell: Cell) -> tuple[int | None, str | None]:
    return cell.thinking_budget, cell.setting


def _line(
    ax: Axes, x: np.ndarray, rows: pd.DataFrame, columns: Sequence[str], banded: bool, among: int, **look: Any
) -> None:
    y, low, high = (rows[name].to_numpy() for name in columns)
    ax.plot(x, y, zorder=3, **look)
    if np.ptp(x) == 0:  # A band would have no width.
        ax.vlines(x, low, high, color=look["color"], linewidth=1.1, zorder=2)
    elif banded:
        ax.fill_between(x, low, high, color=look["color"], alpha=0.17 if among == 1 else 0.11, linewidth=0, zorder=1)


def _no_thinking(
    ax: Axes, curve: Curve, place: Place | None, columns: Sequence[str], colour: Any, interval: bool
) -> None:
    """A level line at the largest response budget and, given `place`, a point for each."""
    y, low, high = (curve.rows[name].to_numpy() for name in columns)
    ax.axhline(y[-1], color=colour, zorder=2, label=", ".join([*curve.family, "no thinking"]), **OFF_LINE)
    if place is not None:
        ax.plot(place(curve.rows), y, color=colour, linestyle="none", zorder=4, **OFF_POINT)
        if interval:
            ax.vlines(place(curve.rows), low, high, color=colour, linewidth=1, zorder=2)
    elif not curve.family and not np.isnan(low[-1]):
        ax.axhspan(low[-1], high[-1], color=colour, alpha=0.08, linewidth=0, zorder=0.8)


def _label_settings(ax: Axes, curves: Curves, place: Place, column: str) -> None:
    """Write each setting beside its point on a series' top curve, on the first side where it touches nothing."""
    ax.get_xlim(), ax.get_ylim()  # Settles the automatic limits.
    size = np.array(style.size_in_points(ax))

    def spots(curve: Curve) -> np.ndarray:
        return (ax.transScale + ax.transLimits).transform(np.c_[place(curve.rows), curve.rows[column]]) * size

    taken = [Bbox.from_bounds(x - 3, y - 3, 6, 6) for curve in curves.lines for x, y in spots(curve)]
    tops = {(curve.family, curve.rule): curve for curve in curves.lines if curve.has_settings}
    for curve in list(tops.values())[:MOST_BANDS]:
        points = zip(place(curve.rows), curve.rows[column], strict=True)
        for cell, point, (x, y) in zip(curve.rows[OWN_CELL], points, spots(curve), strict=True):
            half = style.points_wide(text := short_step(cell), style.NOTE) / 2 + 1
            middle = np.clip(x, half, size[0] - half) - x
            offsets = [(middle, 11), (middle, -11), (half + 7, 0), (-half - 7, 0), (middle, 21), (middle, -21)]
            boxes = [Bbox.from_bounds(x + right - half, y + up - 4.5, 2 * half, 9) for right, up in offsets]
            faults = [box.count_overlaps(taken) + 9 * (min(*box.min, *(size - box.max)) < -4) for box in boxes]
            taken.append(boxes[best := int(np.argmin(faults))])
            ax.annotate(
                text,
                point,
                xytext=offsets[best],
                textcoords="offset points",
                ha="center",
                va="center_baseline",
                fontsize=style.NOTE,
                color=curve.colour,
                fontweight="bold",
                path_effects=[withStroke(linewidth=2, foreground=ax.get_facecolor())],
                zorder=7,
            ).set_in_layout(False)


def _label_points(ax: Axes, curves: Curves) -> bool:
    """Write each budget of the top curve beside its band, skipping those that would touch anything."""
    rows, along, starred = curves.lines[-1].rows, curves.along, curves.starred
    rows = rows.fillna(dict.fromkeys(("ci_low", "ci_high"), rows["accuracy"]))
    sides = [("ci_low", -1), ("ci_high", 1)][len(curves.lines) > 1 :]  # Other curves lie below.
    ax.get_xlim()  # Settles the automatic limits.
    width, height = style.size_in_points(ax)

    def spots(column: str) -> np.ndarray:
        return (ax.transScale + ax.transLimits).transform(rows[["total_tokens", column]].to_numpy()) * (width, height)

    edges = {column: spots(column) for column in ("ci_low", "ci_high")}
    across = edges["ci_low"][:, 0]
    first = [len(rows) - 1, *(index for index, cell in enumerate(rows[OWN_CELL]) if cell in starred)]
    taken: list[Bbox] = []
    for index in dict.fromkeys([*first, *range(len(rows))]):
        text = budget_label(rows[along].iloc[index])
        wide = style.points_wide(text, style.NOTE)
        # Budgets that cut next to nothing lie on one spot, where a second label would point at the same dot.
        if index not in first and any(abs(across[index] - across[other]) < 4 for other in first):
            continue
        for column, side in sides:
            x, y = edges[column][index]
            left = np.clip(x - wide / 2, 2, width - wide)
            beneath = np.interp(np.linspace(left, left + wide, 5), *edges[column][np.argsort(across)].T)
            middle = side * max(side * beneath.min(), side * beneath.max(), side * y) + side * 9
            box = Bbox.from_bounds(left - 2, middle - 5, wide + 4, 10)
            if not 4 <= middle <= height - 3 or box.count_overlaps(taken):
                continue
            taken.append(box)
            point = rows["total_tokens"].iloc[index], rows["accuracy"].iloc[index]
            end = (ax.transScale + ax.transLimits).inverted().transform((x / width, (middle - side * 5) / height))[1]
            ax.vlines(point[0], end, point[1], color=style.MUTED, alpha=0.45, linewidth=0.6)
            ax.annotate(
                text,
                (point[0], end),
                xytext=(left + wide / 2 - x, side * 5),
                textcoords="offset points",
                ha="center",
                va="center_baseline",
                fontsize=style.NOTE,
                color=style.MUTED,
                bbox={"facecolor": ax.get_facecolor(), "edgecolor": "none", "pad": 0.8},  # Over any level line.
            ).set_in_layout(False)
            break
    return bool(taken)
