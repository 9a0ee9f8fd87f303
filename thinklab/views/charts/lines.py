"""Draws curves against any x, with their intervals, the level of no thinking, and the recommendation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from thinklab.analysis.cells import Cell
from thinklab.views.charts import theme
from thinklab.views.charts.looks import Looks, joined
from thinklab.views.charts.series import Curve, Series
from thinklab.views.charts.subject import OWN_CELL, Average, Drawn, Marking, mark_label

Place = Callable[[pd.DataFrame], np.ndarray]  # Rows of a summary to x values.


def draw_curves(ax: Axes, series: Series, place: Place, columns: tuple[str, str, str], off_has_x: bool) -> Drawn:
    looks = Looks(series)
    drawn = Drawn(list(looks.entries), list(series.shown), method="Bands are 95% intervals over problems.")
    for curve in series.lines:
        if curve.has_settings:  # They have no order but that of their places.
            curve.rows = curve.rows.iloc[np.argsort(place(curve.rows), kind="stable")]
        _line(ax, place(curve.rows), curve, columns, alone=len(series.lines) == 1)
        if len(curve.capped):
            dots = place(curve.capped), curve.capped[columns[0]].to_numpy()
            ax.plot(*dots, ".", markersize=theme.marker(4), color=curve.look["color"], alpha=0.6, zorder=2.8)
    if looks.many:
        drawn.method = "Bands are 95% intervals over problems, at the largest response budget."
    if not looks.banded:
        drawn.method = "With this many curves the intervals are left out; the summary has them."
    if all(curve.rows[columns[1]].isna().all() for curve in series.all):
        drawn.method = ""
    if any(len(curve.capped) for curve in series.lines):
        drawn.method += " Lone dots are early exits under a smaller thinking budget."
    if absent := [s.full_name for s, table in series.tables.items() if table.empty and not isinstance(s, Average)]:
        drawn.findings.append(f"{', '.join(absent)}: none of these cells has figures.")

    levels = [curve for curve in series.all if curve.is_level]
    for curve in levels:
        _no_thinking(ax, curve, place if off_has_x else None, columns, looks)
    if levels:
        line = {"linestyle": "none"} if looks.levels_as_points else _off_line()
        point = _off_point("o" if looks.levels_as_points else "D") if off_has_x or looks.levels_as_points else {}
        drawn.entries.append((Line2D([], [], color=theme.muted(), **line | point), "no thinking"))
    return drawn


def mark_recommended(ax: Axes, series: Series, place: Place, column: str, marking: Marking, drawn: Drawn) -> list[Cell]:
    """A star on each run's recommendation. That is for the whole run, so it has no place among `by` curves."""
    if series.by:
        return []
    starred = []
    for subject, table in series.tables.items():
        if (best := subject.recommendation(marking)) is None:
            continue
        row = table.loc[[cell == best.cell for cell in table[OWN_CELL]]]
        name = subject.full_name if len(series.tables) > 1 or subject.peers else None
        if best.cell == best.baseline or row.empty:
            drawn.recommends(best, None, name)
            continue
        starred.append(best.cell)
        look: dict[str, Any] = {
            "linestyle": "none",
            "marker": "*",
            "markersize": theme.marker(13),
            "markerfacecolor": "#F0E442" if best.certified else theme.ground(),
            "markeredgewidth": theme.thick(0.9),
        }
        # Among several runs, the rim tells whose star it is.
        own = (curve.look["color"] for curve in series.all if curve.subject is subject and curve.rule == best.rule)
        rim = next(own) if len(series.tables) > 1 else theme.ink()
        ax.plot(
            place(row), row[column].to_numpy(), color=rim, zorder=6, gid="recommended", label=mark_label(best), **look
        )
        drawn.recommends(best, Line2D([], [], color=theme.ink(), **look), name)
    return starred


def _off_line() -> dict[str, Any]:
    return {"linewidth": theme.thick(1.0), "linestyle": (0, (9, 3))}


def _off_point(marker: str) -> dict[str, Any]:
    rim = {"markerfacecolor": theme.ground(), "markeredgewidth": theme.thick(1.0)}
    return {"marker": marker, "markersize": theme.marker(4.5), **rim}


def _line(ax: Axes, x: np.ndarray, curve: Curve, columns: Sequence[str], alone: bool) -> None:
    y, low, high = (curve.rows[name].to_numpy() for name in columns)
    ax.plot(x, y, zorder=3, **curve.look)
    if np.ptp(x) == 0:  # A band would have no width.
        ax.vlines(x, low, high, color=curve.look["color"], linewidth=theme.thick(1.1), zorder=2)
    elif curve.banded:
        ax.fill_between(x, low, high, color=curve.look["color"], alpha=0.17 if alone else 0.11, linewidth=0, zorder=1)


def _no_thinking(ax: Axes, curve: Curve, place: Place | None, columns: Sequence[str], looks: Looks) -> None:
    """A level line at the largest response budget and, given `place`, a point for each.

    Where dashes have a meaning and the levels are many, there is no line, and a point with no place is at the edge.
    """
    y, low, high = (curve.rows[name].to_numpy() for name in columns)
    colour, point = curve.look["color"], _off_point(curve.look["marker"])
    label = joined(*curve.family, "no thinking")
    if looks.levels_as_points:
        point["label"] = label
    else:
        ax.axhline(y[-1], color=colour, zorder=2, label=label, **_off_line())
    if place is not None:
        ax.plot(place(curve.rows), y, color=colour, linestyle="none", zorder=4, **point)
        if looks.banded:
            ax.vlines(place(curve.rows), low, high, color=colour, linewidth=theme.thick(1), zorder=2)
    elif looks.levels_as_points:
        ax.plot([0], y[-1:], color=colour, transform=ax.get_yaxis_transform(), clip_on=False, zorder=4, **point)
        ax.update_datalim([(0, y[-1])], updatex=False)
    elif not any(curve.family) and not np.isnan(low[-1]):
        ax.axhspan(low[-1], high[-1], color=colour, alpha=0.08, linewidth=0, zorder=0.8)
