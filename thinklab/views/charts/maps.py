"""Accuracy as colour: over both budgets, and over problems and thinking budgets."""

from __future__ import annotations

from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from thinklab.analysis.cells import budget_label
from thinklab.analysis.price import GivenPrice
from thinklab.analysis.problems import problem_table
from thinklab.analysis.summary import shortened
from thinklab.views.charts import style, theme
from thinklab.views.charts.axis import every_category
from thinklab.views.charts.subject import DEFAULT, OWN_CELL, Drawn, Marking, Subject


def heatmap(
    ax: Axes,
    subject: Subject,
    *,
    rule: str | None = None,
    tolerance: float | None = 0.02,
    server: str | None = None,
    price: GivenPrice = None,
) -> Drawn:
    """Accuracy over thinking and response budgets."""
    rows, shown = subject.one_rule(rule)
    keys = [(cell.setting, cell.thinking_budget) for cell in rows[OWN_CELL]]
    steps = list(dict.fromkeys(keys))
    rows = rows.assign(step=list(map(steps.index, keys)))
    table = rows.pivot(index="response", columns="step", values="accuracy")
    values = table.to_numpy()
    colours = _paint(ax, subject, values, f"{subject.metric.title} (%)", origin="lower")
    style.frame(ax, subject.step_axis(rows), "Response budget (tokens)|Response budget", grid=False)
    every_category(ax, "y", [budget_label(size) for size in table.index])
    _rule_off(ax, values.shape)

    def label() -> None:
        drawn.depth = every_category(ax, "x", subject.step_labels(rows.drop_duplicates("step")))
        em = theme.font_size("xtick.labelsize")
        width, height = np.array(style.room(ax)) / values.shape[::-1] / em
        for (y, x), value in np.ndenumerate(values) if width >= 1.6 and height >= 1.2 else ():
            text = "" if np.isnan(value) else f"{100 * value:.{1 if width >= 3.4 else 0}f}"
            size = em if width >= 2.2 and height >= 1.5 else 0.78 * em
            ink = theme.INK if theme.is_light(colours(value)) else "white"
            ax.text(x, y, text, ha="center", va="center", fontsize=size, color=ink).set_in_layout(False)

    drawn = Drawn(shown=shown, method="Grey cells have no samples." if np.isnan(values).any() else "", finish=label)
    drawn.height = min(0.45 + 0.14 * len(table), 1.0)
    drawn.what = f"{subject.metric.title} at each thinking and response budget"
    best = subject.recommendation(Marking(tolerance, server, price))
    if best and best.cell != best.baseline and best.rule == rows["rule"].iloc[0]:
        corner = (steps.index((best.setting, best.thinking_budget)) - 0.5, table.index.get_loc(best.cell.size[1]) - 0.5)
        box = Rectangle(
            corner, 1, 1, fill=False, edgecolor=theme.VERMILION, linewidth=theme.thick(2), zorder=5, clip_on=False
        )
        box.set(linestyle="-" if best.certified else (0, (2, 1)), gid="recommended")
        box.set_path_effects([withStroke(linewidth=theme.thick(3.6), foreground="white")])
        drawn.recommends(best, ax.add_patch(box))
    elif best:
        drawn.recommends(best, None)
    return drawn


def problems(ax: Axes, subject: Subject, *, rule: str | None = None, response: Any = DEFAULT) -> Drawn:
    """The share of each problem's samples that are right at each thinking budget, easiest problem first."""
    rows, shown = subject.one_curve(rule, response)
    grid = subject.grid
    scores = grid.per_unit(grid.correct())
    units = np.isin(grid.unit_group, rows.index) & ~np.isnan(scores)
    present, line = np.unique(grid.unit_problem[units], return_inverse=True)
    values = np.full((len(present), len(rows)), np.nan)
    values[line, rows.index.get_indexer(grid.unit_group[units])] = scores[units]
    # Budgets up to the last one at which the problem is wrong.
    unsettled = np.logical_or.accumulate((values <= 0.5)[:, ::-1], axis=1).sum(axis=1)
    order = np.lexsort((-np.nanmean(values, axis=1), unsettled))
    names = grid.problem_ids.take(present[order])
    extent = (-0.5, len(rows) - 0.5, len(order) + 0.5, 0.5)
    _paint(ax, subject, values[order], f"Samples {subject.metric.right} (%)", extent=extent)
    style.frame(ax, subject.step_axis(rows), "Problems, by the thinking they need|Problems", grid=False)
    width, height = style.room(ax)
    if len(names) * 6.5 <= height and width > 250:
        ax.set_yticks(range(1, len(names) + 1), [shortened(str(name), 24) for name in names])
        ax.tick_params(axis="y", length=0, labelsize=min(theme.font_size("ytick.labelsize"), height / len(names) / 1.1))
    else:
        ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        ax.yaxis.set_major_formatter("{x:,.0f}")
    _rule_off(ax, (1, len(rows)))

    def label() -> None:
        drawn.depth = every_category(ax, "x", subject.step_labels(rows))

    drawn = Drawn(shown=shown, method="Grey cells have no samples." if np.isnan(values).any() else "", finish=label)
    drawn.what = f"The share of each problem's samples that are {subject.metric.right}, by the thinking it needs"
    drawn_rows = np.isin(grid.group, rows.index) & grid.scored & subject.source.shared
    table = problem_table(grid.samples[drawn_rows], rules=subject.source.rules)
    turned = np.flatnonzero(names.isin(table["problem_id"][table["turned_wrong"]])) + 1
    if len(turned):
        [marks] = ax.plot(
            np.full(len(turned), 1.012),
            turned,
            transform=ax.get_yaxis_transform(),
            linestyle="none",
            marker="<",
            markersize=theme.marker(4.5 if len(turned) < 40 else 2.5),
            markeredgewidth=0,
            color=theme.VERMILION,
            clip_on=False,
            scaley=False,
        )
        drawn.entries.append((marks, f"{subject.metric.turned} with more thinking ({len(turned):,} of {len(names):,})"))
    return drawn


def _paint(ax: Axes, subject: Subject, values: np.ndarray, label: str, **placement: Any) -> Colormap:
    """One colour asked for stands for 100%, and several make the whole scale."""
    asked = ["#FAFAFA"] * (len(subject.colours) == 1) + list(subject.colours)
    colours = LinearSegmentedColormap.from_list("", asked) if asked else mpl.colormaps[theme.rc("image.cmap")]
    colours = colours.with_extremes(bad="#BBBBBB")
    image = ax.imshow(values, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest", **placement)
    style.colour_bar(ax, image, label)
    ax.set_xticks([0], [""])  # Room for the labels, which wait for the axes' size.
    return colours


def _rule_off(ax: Axes, shape: tuple[int, ...]) -> None:
    """Blank lines between the cells, in place of a frame."""
    ax.spines[:].set_visible(False)
    width = 1.2 if max(shape) <= 16 else 0.4
    for y in range(1, shape[0]):
        ax.axhline(y - 0.5, color=theme.ground(), linewidth=width)
    for x in range(1, shape[1]):
        ax.axvline(x - 0.5, color=theme.ground(), linewidth=width)
