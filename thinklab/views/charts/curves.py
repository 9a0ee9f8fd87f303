"""Accuracy as curves, against tokens used or against the budget, for any number of runs and rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from thinklab.analysis.cells import By
from thinklab.analysis.oracle import oracle
from thinklab.analysis.price import GivenPrice
from thinklab.analysis.ranking import paired_front
from thinklab.analysis.summary import RAGGED, in_points, pareto_front, shortened
from thinklab.budgets.settings import ranked
from thinklab.errors import InputError
from thinklab.views.charts import style, theme
from thinklab.views.charts.axis import budget_axis, categories, spans_widely, token_axis
from thinklab.views.charts.labels import label_points, label_settings
from thinklab.views.charts.lines import draw_curves, mark_recommended
from thinklab.views.charts.looks import DASHES
from thinklab.views.charts.series import Curve, Series
from thinklab.views.charts.subject import DEFAULT, OWN_CELL, Average, Drawn, Marking, Subject, whose

ACCURACY = ("accuracy", "ci_low", "ci_high")
DIFFERENCE = ("difference", "difference_low", "difference_high")
_NARROWEST_LABELLED = 120  # Points of width, below which a label at each point would hide the curve.


def tokens(
    ax: Axes,
    subjects: list[Subject],
    *,
    by: By = None,
    rule: str | Sequence[str] | None = None,
    response: Any = DEFAULT,
    tolerance: float | None = 0.02,
    server: str | None = None,
    price: GivenPrice = None,
    pareto: bool = False,
    oracle: bool = False,
    xscale: str | None = None,
) -> Drawn:
    """Accuracy against the mean tokens used."""

    def place(rows: pd.DataFrame) -> np.ndarray:
        return rows["total_tokens"].to_numpy()

    series = Series(subjects, by, rule, response)
    bounds = _oracles(series) if oracle and not isinstance(subjects[0], Average) else []
    shown = [rows for curve in series.all for rows in (curve.rows, curve.capped)] + [row for _, row in bounds]
    if xscale is None and subjects[0].peers:  # Panels on different scales would show unlike shapes.
        panels = {subject.panel for subject in subjects[0].peers}
        spans = ([x for c in series.everywhere if c.subject.panel == own for x in place(c.rows)] for own in panels)
        xscale = "log" if any(spans_widely(np.array(span)) for span in spans) else "linear"
    token_axis(ax, np.concatenate(list(map(place, shown))), xscale)
    drawn = draw_curves(ax, series, place, ACCURACY, off_has_x=True)
    if pareto:
        if by:
            raise InputError("pareto=True draws one front over all the problems. Leave out by=, or pareto=.")
        front = _front(series)
        look: dict[str, Any] = {
            "color": theme.ink(),
            "linewidth": theme.thick(0.8),
            "drawstyle": "steps-post",
            "zorder": 2.5,
        }
        [line] = ax.plot(place(front), front["accuracy"].to_numpy(), label="Pareto front", **look)
        drawn.entries.append((line, "Pareto front"))
    hollow = {"markerfacecolor": theme.ground(), "markeredgewidth": theme.thick(1), "markersize": theme.marker(8)}
    cross: dict[str, Any] = {"marker": "X", "linestyle": "none", **hollow}
    for curve, row in bounds:
        ax.plot(
            place(row), row[series.metric.name].to_numpy(), color=curve.look["color"], gid="oracle", zorder=5, **cross
        )
    if bounds:
        needs = "reference" if series.metric.needs_references else "gold"
        colour = bounds[0][0].look["color"] if len(bounds) == 1 else theme.muted()
        drawn.entries.append((Line2D([], [], color=colour, **cross), f"oracle (needs the {needs})"))
        drawn.method += f" The oracle stops each sample at the first budget from which it stays {series.metric.right}."
    starred = mark_recommended(ax, series, place, "accuracy", Marking(tolerance, server, price), drawn)
    parts = "thinking + response" + " + probes" * any(table["probe_tokens"].any() for table in series.tables.values())
    xlabel = f"Tokens used (mean, {parts})|Tokens used (mean)|Mean tokens"
    style.frame(ax, xlabel, f"{series.metric.title} (%)", shares=True)
    style.fit_shares(ax)
    drawn.what = f"{series.metric.title} against the mean tokens used ({parts})"

    def label() -> None:
        one_series = len({(curve.family, curve.rule) for curve in series.lines}) == 1
        if any(curve.has_settings for curve in series.lines):
            drawn.method += label_settings(ax, series, place, "accuracy")
        elif one_series and style.room(ax)[0] >= _NARROWEST_LABELLED and label_points(ax, series, starred):
            drawn.method += f" Points are labelled with their {series.along} budget."

    drawn.finish = label
    return drawn


def _front(series: Series) -> pd.DataFrame:
    shown = pd.concat([table[["total_tokens", "accuracy"]] for table in series.tables.values()])
    subject, *others = series.tables
    ragged = any(RAGGED in each.summary.attrs for each in series.tables)
    if not ragged and all(other.questions == subject.questions for other in others):
        return pareto_front(shown)
    if others or isinstance(subject, Average):
        raise InputError("These cells rest on different problems, so they have no common front. Leave out pareto=.")
    front = paired_front([(subject.grid, shown.index.to_numpy())], np.zeros(len(shown), int))
    return shown[front].sort_values("total_tokens", kind="stable")


def _oracles(series: Series) -> list[tuple[Curve, pd.DataFrame]]:
    """The oracle of each series of thinking budgets, at its largest response budget."""
    found = []
    for curve in {(each.family, each.rule): each for each in series.lines if series.along == "thinking"}.values():
        grid = curve.subject.source.grid(series.by) if series.by else curve.subject.grid
        rows = np.isin(grid.group, curve.rows.index) & curve.subject.source.shared
        row = oracle(grid.samples[rows], rules=curve.subject.source.rules)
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
    price: GivenPrice = None,
    xscale: str | None = None,
) -> Drawn:
    """Accuracy against the budget."""
    series = Series(subjects, by, rule, response)
    drawn = _against_budget(
        ax, series, ACCURACY, f"{series.metric.title} (%)", Marking(tolerance, server, price), xscale
    )
    drawn.what = f"{series.metric.title} {drawn.what}"
    return drawn


def difference(
    ax: Axes,
    subjects: list[Subject],
    *,
    by: By = None,
    rule: str | Sequence[str] | None = None,
    response: Any = DEFAULT,
    tolerance: float | None = 0.02,
    server: str | None = None,
    price: GivenPrice = None,
    xscale: str | None = None,
) -> Drawn:
    """The paired difference from the baseline against the budget."""
    series = Series(subjects, by, rule, response)
    ylabel = f"{series.metric.title} against the baseline (points)|Difference (points)|Points"
    drawn = _against_budget(ax, series, DIFFERENCE, ylabel, Marking(tolerance, server, price), xscale)
    drawn.what = f"The difference in {series.metric.name} from the baseline {drawn.what}"
    ax.axhline(0, color=theme.ink(), linewidth=theme.thick(0.8), zorder=1.5)
    if tolerance is not None:
        line = ax.axhline(-tolerance, color=theme.ink(), linewidth=theme.thick(0.8), linestyle=DASHES[2], zorder=1.5)
        drawn.entries.append((line, f"tolerance ({in_points(tolerance)})"))
    compared = [s for s in series.everyone if not isinstance(s, Average)]
    baselines = whose({subject: subject.summary.attrs["baseline"] for subject in compared})
    drawn.method = f"Paired with the baseline ({baselines}). {drawn.method}"
    return drawn


def _against_budget(
    ax: Axes,
    series: Series,
    columns: tuple[str, str, str],
    ylabel: str,
    marking: Marking,
    xscale: str | None,
) -> Drawn:
    """Settings have no budget. Beside budgets they stand at the thinking that they used, and alone in a row."""
    along, levelled = series.along, [curve for curve in series.lines if curve.has_settings]
    alone = len(levelled) == len(series.lines) > 0
    with_settings = {curve.rule for curve in levelled}
    noun = "Setting" if any(curve.subject.grid.exits(curve.rule) for curve in levelled) else "Level"
    off_rules = {curve.rule for curve in series.all if curve.off and along == "thinking"}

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
        sizes = [size for curve in series.lines if not curve.has_settings for size in curve.rows[along]]
        places = budget_axis(ax, sizes or [0.0], xscale, of_levels)

    def place(rows: pd.DataFrame) -> np.ndarray:
        # No thinking is a level line, not a budget. Its mark goes at the left end.
        left = min(places.values())
        return np.array([left if r in off_rules else places[s] for r, s in zip(rows["rule"], marks(rows), strict=True)])

    drawn = draw_curves(ax, series, place, columns, off_has_x=not series.lines)
    if not series.lines:
        ax.set_xticks([0], ["no thinking"])
    mark_recommended(ax, series, place, columns[0], marking, drawn)
    xlabel = f"{along.capitalize()} budget"
    style.frame(ax, noun if alone else f"{xlabel} (tokens)|{xlabel}|Budget", ylabel, shares=True)
    drawn.what = f"at each {(noun if alone else xlabel).lower()}"
    if columns is ACCURACY:
        style.fit_shares(ax)
    if levelled and not alone:

        def label() -> None:
            drawn.method += label_settings(ax, series, place, columns[0])

        drawn.finish = label
        probes = ", with their probes'" * (noun == "Setting")
        drawn.method += f" {noun}s have no budget, and stand at their mean thinking tokens{probes}."
    reworded = (c for c in series.lines if c.subject.grid.mechanisms[c.rule].rewords and not c.has_settings)
    if along == "thinking" and (stated := dict.fromkeys(curve.rule for curve in reworded)):
        drawn.method += f" Under {', '.join(stated)}, the prompt states the budget and nothing enforces it."
    return drawn
