"""Budgets and settings written beside their points, wherever they touch nothing."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox

from thinklab.analysis.cells import Cell, budget_label
from thinklab.views.charts import style, theme
from thinklab.views.charts.lines import Place
from thinklab.views.charts.looks import MOST_BANDS
from thinklab.views.charts.series import Curve, Series
from thinklab.views.charts.subject import OWN_CELL, short_step

_CRAMPED = 260  # points of width


def label_settings(ax: Axes, series: Series, place: Place, column: str) -> str:
    """Write each setting beside its point on a series' top curve, on the first side where it touches nothing.

    On small axes, a label with no such side is left out. Returns a note if any is.
    """
    ax.get_xlim(), ax.get_ylim()  # Settles the automatic limits.
    size, em = np.array(style.size_in_points(ax)), theme.note_size()

    def spots(curve: Curve) -> np.ndarray:
        return (ax.transScale + ax.transLimits).transform(np.c_[place(curve.rows), curve.rows[column]]) * size

    taken = [Bbox.from_bounds(x - 3, y - 3, 6, 6) for curve in series.lines for x, y in spots(curve)]
    tops = {(curve.family, curve.rule): curve for curve in series.lines if curve.has_settings}
    left_out = len(tops) > MOST_BANDS
    for curve in list(tops.values())[:MOST_BANDS]:
        points = zip(place(curve.rows), curve.rows[column], strict=True)
        for cell, point, (x, y) in zip(curve.rows[OWN_CELL], points, spots(curve), strict=True):
            half = style.points_wide(text := short_step(cell), em) / 2 + 1
            middle = np.clip(x, half, size[0] - half) - x
            near, far, beside = 1.4 * em, 2.7 * em, half + 0.9 * em
            offsets = [(middle, near), (middle, -near), (beside, 0), (-beside, 0), (middle, far), (middle, -far)]
            boxes = [Bbox.from_bounds(x + right - half, y + up - 0.6 * em, 2 * half, 1.2 * em) for right, up in offsets]
            faults = [box.count_overlaps(taken) + 9 * (min(*box.min, *(size - box.max)) < -2) for box in boxes]
            if min(faults) and size[0] < _CRAMPED:
                left_out = True
                continue
            taken.append(boxes[best := int(np.argmin(faults))])
            ax.annotate(
                text,
                point,
                xytext=offsets[best],
                textcoords="offset points",
                ha="center",
                va="center_baseline",
                fontsize=theme.note_size(),
                color=curve.look["color"],
                fontweight="bold",
                path_effects=[withStroke(linewidth=2, foreground=ax.get_facecolor())],
                zorder=7,
            ).set_in_layout(False)
    return " Not every setting has room for its label." * left_out


def label_points(ax: Axes, series: Series, starred: list[Cell]) -> bool:
    """Write each budget of the top curve beside its band, skipping those that would touch anything."""
    rows, along = series.lines[-1].rows, series.along
    rows = rows.fillna(dict.fromkeys(("ci_low", "ci_high"), rows["accuracy"]))
    sides = [("ci_low", -1), ("ci_high", 1)][len(series.lines) > 1 :]  # Other curves lie below.
    ax.get_xlim()  # Settles the automatic limits.
    (width, height), em = style.size_in_points(ax), theme.note_size()

    def spots(column: str) -> np.ndarray:
        return (ax.transScale + ax.transLimits).transform(rows[["total_tokens", column]].to_numpy()) * (width, height)

    edges = {column: spots(column) for column in ("ci_low", "ci_high")}
    across = edges["ci_low"][:, 0]
    first = [len(rows) - 1, *(index for index, cell in enumerate(rows[OWN_CELL]) if cell in starred)]
    taken: list[Bbox] = []
    for index in dict.fromkeys([*first, *range(len(rows))]):
        text = budget_label(rows[along].iloc[index])
        wide = style.points_wide(text, theme.note_size())
        # Budgets that cut next to nothing lie on one spot, where a second label would point at the same dot.
        if index not in first and any(abs(across[index] - across[other]) < 4 for other in first):
            continue
        for column, side in sides:
            x, y = edges[column][index]
            left = np.clip(x - wide / 2, 2, width - wide)
            beneath = np.interp(np.linspace(left, left + wide, 5), *edges[column][np.argsort(across)].T)
            middle = side * max(side * beneath.min(), side * beneath.max(), side * y) + side * 1.2 * em
            box = Bbox.from_bounds(left - 2, middle - em / 1.5, wide + 4, em / 0.75)
            if not 4 <= middle <= height - 3 or box.count_overlaps(taken):
                continue
            taken.append(box)
            point = rows["total_tokens"].iloc[index], rows["accuracy"].iloc[index]
            end = (
                (ax.transScale + ax.transLimits)
                .inverted()
                .transform((x / width, (middle - side * em / 1.5) / height))[1]
            )
            ax.vlines(point[0], end, point[1], color=theme.muted(), alpha=0.45, linewidth=0.6)
            ax.annotate(
                text,
                (point[0], end),
                xytext=(left + wide / 2 - x, side * em / 1.5),
                textcoords="offset points",
                ha="center",
                va="center_baseline",
                fontsize=theme.note_size(),
                color=theme.muted(),
                bbox={"facecolor": ax.get_facecolor(), "edgecolor": "none", "pad": 0.8},  # Over any level line.
            ).set_in_layout(False)
            break
    return bool(taken)
