"""Charts of one rule, with a column for each of its thinking budgets or settings."""

from __future__ import annotations

from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.colors import Colormap, LinearSegmentedColormap
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import FuncFormatter, MaxNLocator

from thinklab.analysis.cells import budget_label
from thinklab.analysis.decisions.recommend import recommend
from thinklab.analysis.per_problem import problem_table
from thinklab.analysis.price import GivenPrice
from thinklab.analysis.text import shortened
from thinklab.views.charts.axis import column_axis, percent, percent_axis, stacked_labels
from thinklab.views.charts.chart import DEFAULT, Chart
from thinklab.views.charts.samples import lengths_of
from thinklab.views.charts.style import (
    VERMILION,
    background,
    faded,
    font_size,
    line_width,
    marker_size,
    note_size,
    palette,
    rc,
    readable_on,
)
from thinklab.views.charts.text import width_of, wrapped


def heatmap(
    chart: Chart,
    *,
    rule: str | None = None,
    tolerance: float | None,
    server: str | None = None,
    price: GivenPrice = None,
) -> None:
    """Accuracy over the thinking and response budgets."""
    ax, rows, title = chart.ax, chart.one_rule(rule), chart.scores.metric.title
    rows = rows.assign(column=rows.groupby(["setting", "thinking"], sort=False).ngroup())
    table = rows.pivot(index="response", columns="column", values="accuracy")
    values, size = table.to_numpy(), font_size("xtick.labelsize")
    chart.height = min(chart.height, max(13, 5 + 5 * len(table)) * size)  # A few rows need not be tall.
    colours = _draw_map(chart, values, f"{title} (%)", origin="lower")
    _label_rows(chart, [budget_label(budget) for budget in table.index], start=0)
    _label_columns(chart, rows.drop_duplicates("column"))

    width, height = chart.width / values.shape[1] / size, chart.height / values.shape[0] / size  # in font sizes
    if width >= 1.6 and height >= 1.2:
        decimals = 1 if width >= 3.4 else 0
        size = size if width >= 2.2 and height >= 1.5 else 0.78 * size
        for y, x in np.argwhere(~np.isnan(values)):
            text, colour = f"{100 * values[y, x]:.{decimals}f}", readable_on(colours(values[y, x]))
            ax.text(x, y, text, ha="center", va="center", size=size, color=colour, in_layout=False)
    chart.ylabel = "Response budget (tokens)"
    chart.description = f"{title} at each thinking and response budget"

    if tolerance is None:
        return
    best, box = recommend(chart.scores, tolerance, price=price, server=server), None
    row = rows.loc[[cell == best.cell for cell in rows["cell"]]]
    if len(row) and best.cell != best.baseline:
        corner = row["column"].iloc[0] - 0.5, table.index.get_loc(row["response"].iloc[0]) - 0.5
        box = Rectangle(corner, 1, 1, fill=False, edgecolor=VERMILION, linewidth=line_width(1.2))
        box.set(linestyle="-" if best.certified else (0, (2, 1)), gid="recommended", zorder=5, clip_on=False)
        box.set_path_effects([withStroke(linewidth=line_width(2.1), foreground="white")])
        ax.add_patch(box)
    chart.add_recommendation(best, box)


def problems(chart: Chart, *, rule: str | None = None, response: Any = DEFAULT) -> None:
    """The share of each problem's samples that are right at each budget, with the easiest problem first."""
    ax, scores, rows = chart.ax, chart.scores, chart.one_curve(rule, response)
    shares = scores.per_unit(np.where(scores.shared, scores.score, np.nan))
    units = np.isin(scores.unit_group, rows.index) & ~np.isnan(shares)
    present, line = np.unique(scores.unit_problem[units], return_inverse=True)
    values = np.full((len(present), len(rows)), np.nan)
    values[line, rows.index.get_indexer(scores.unit_group[units])] = shares[units]
    budgets_to_last_wrong = np.logical_or.accumulate((values <= 0.5)[:, ::-1], axis=1).sum(axis=1)
    order = np.lexsort((-np.nanmean(values, axis=1), budgets_to_last_wrong))
    ids, right = scores.problem_ids.take(present[order]), scores.metric.right

    has_room_for_ids = 6.5 * len(ids) <= chart.height and chart.width > 250
    has_partial_credit = scores.diagnostics.has_partial_credit
    label = "Mean score (%)" if has_partial_credit else f"Samples {right} (%)"
    _draw_map(chart, values[order], label, extent=(-0.5, len(rows) - 0.5, len(ids) + 0.5, 0.5))
    if has_room_for_ids:
        _label_rows(chart, [shortened(str(problem), 24) for problem in ids], start=1)
        ax.tick_params(axis="y", length=0)
    else:
        ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        ax.yaxis.set_major_formatter("{x:,.0f}")
    _label_columns(chart, rows)
    chart.ylabel = "Problems, easiest first"
    share = f"The share of each problem's samples that are {right}"
    chart.description = f"{'The mean score of each problem' if has_partial_credit else share}, by the thinking it needs"

    table = problem_table(scores.subset(np.isin(scores.group, rows.index) & scores.scored & scores.shared))
    turned = np.flatnonzero(ids.isin(table["problem_id"][table["turned_wrong"]])) + 1
    if len(turned):
        look: dict[str, Any] = {"color": VERMILION, "markeredgewidth": 0, "clip_on": False}
        look["markersize"] = marker_size(0.82 if len(turned) < 40 else 0.5)
        beside = np.full(len(turned), 1.012)
        [marks] = ax.plot(beside, turned, "<", transform=ax.get_yaxis_transform(), scaley=False, **look)
        chart.legend.append((marks, f"{scores.metric.turned} with more thinking ({len(turned):,} of {len(ids):,})"))


def spread(chart: Chart, *, part: str = "total", rule: str | None = None, response: Any = DEFAULT) -> None:
    """Box plots of the lengths."""
    ax, scores, rows = chart.ax, chart.scores, chart.one_curve(rule, response)
    lengths, boxes = lengths_of(scores, part), []
    for group in rows.index:
        in_cell = (scores.group == group) & scores.counted & scores.shared
        quantiles = np.nanpercentile(lengths[in_cell], [5, 25, 50, 75, 95])
        boxes.append(dict(zip(["whislo", "q1", "med", "q3", "whishi"], quantiles, strict=True)))
    colour, mean_colour = chart.colours(palette(2))
    line = {"color": colour, "linewidth": line_width(0.53)}
    ax.bxp(
        boxes,
        range(len(rows)),
        widths=0.6 if len(rows) > 3 else 0.35,
        showfliers=False,
        manage_ticks=False,
        patch_artist=True,
        boxprops={"facecolor": (colour, 0.2), "edgecolor": colour, "linewidth": line_width(0.53)},
        medianprops=line | {"linewidth": line_width(1.06), "solid_capstyle": "butt"},
        whiskerprops=line,
        capprops=line,
    )
    means = rows[f"{part}_tokens"].to_numpy()
    [marks] = ax.plot(means, "D", color=mean_colour, markersize=marker_size(0.64), zorder=4, label="mean")
    top = max(ax.dataLim.y1, 1)
    ax.set(xlim=(-0.6, len(rows) - 0.4), ylim=(-0.02 * top, 1.05 * top))
    ax.yaxis.set_major_formatter("{x:,.10g}")
    _label_columns(chart, rows)
    chart.legend.append((marks, "mean"))
    chart.ylabel = f"{part.capitalize()} length (tokens)"
    chart.description = f"{part.capitalize()} lengths at each budget"
    chart.method.append("Boxes show the quartiles, and whiskers the 5th and 95th percentiles.")


def outcomes(chart: Chart, *, rule: str | None = None, response: Any = DEFAULT) -> None:
    """How the samples ended, stacked to 100%."""
    ax, scores, rows = chart.ax, chart.scores, chart.one_curve(rule, response)
    right, answered = scores.column("correct") == 1, scores.samples["predicted"].notna().to_numpy()
    metric, (right_colour, wrong_colour) = scores.metric, palette(2)
    endings = [  # A graded sample counts under the first that fits. Neighbours differ in grey too.
        (metric.right, right & ~scores.cut, right_colour),
        (f"{metric.right} after a cut", right, faded(right_colour, 0.55)),
        (f"{metric.wrong} after a cut", answered & scores.cut, faded(wrong_colour, 0.32)),
        (metric.wrong, answered, wrong_colour),
        ("no answer", ~scores.hit_max_tokens, "#BBBBBB"),
        ("ran into max_tokens", scores.hit_max_tokens, "#3A3A3A"),
        ("ungraded", ~scores.graded, "#CC79A7"),
    ]
    if scores.diagnostics.has_partial_credit:
        endings.insert(2, (f"partly {metric.right}", scores.score > 0, "#F0E442"))
    ending = np.where(scores.graded, np.argmax([fits for _, fits, _ in endings], axis=0), len(endings) - 1)
    colours = chart.colours([colour for _, _, colour in endings])
    bar_width, below = 0.82 if len(rows) > 3 else 0.55, np.zeros(len(rows))
    has_room_for_numbers = bar_width * chart.width / len(rows) >= 2.3 * note_size()
    least_numbered = max(0.05, 1.3 * note_size() / chart.height)
    for number, ((name, _, _), colour) in enumerate(zip(endings, colours, strict=True)):
        shares = scores.mean(np.where(scores.shared, ending == number, np.nan))[rows.index]
        if not shares.any():
            continue
        look: dict[str, Any] = {"color": colour, "edgecolor": background(), "linewidth": 0.5}
        bars = ax.bar(range(len(rows)), shares, bar_width, below, label=name, **look)
        if has_room_for_numbers:
            labels = [f"{100 * share:.0f}" if share >= least_numbered else "" for share in shares]
            ink = readable_on(colour)
            ax.bar_label(bars, labels, label_type="center", size=note_size(), color=ink, in_layout=False)
        below = below + shares
        chart.legend.append((Patch(color=colour), name))
    ax.set(xlim=(-0.6, len(rows) - 0.4), ylim=(0, 1))
    ax.grid(False)
    percent_axis(ax)
    _label_columns(chart, rows)
    chart.ylabel = "Samples (%)"
    chart.description = "How the samples ended at each budget"


def _label_columns(chart: Chart, rows: pd.DataFrame) -> None:
    column_axis(chart, list(rows["tick"]))
    rule = chart.scores.rule(rows["rule"].iloc[0])
    if not rows["setting"].iloc[0]:
        chart.xlabel = "Stated thinking budget (tokens)" if rule.prompt_only else "Thinking budget (tokens)"
    elif not rule.budgeted:
        chart.xlabel = "Level"
    else:
        chart.xlabel = "Setting, thinking budget" if np.isfinite(rows["thinking"]).any() else "Setting"


def _label_rows(chart: Chart, labels: list[str], start: int) -> None:
    stacked_labels(chart.ax, "y", labels, chart.height, start)
    size = font_size("ytick.labelsize")
    beyond_usual = max(width_of(label, size) for label in labels) - width_of("100", size)
    chart.width = max(chart.width - beyond_usual, size)


def _draw_map(chart: Chart, shares: np.ndarray, label: str, **placement: Any) -> Colormap:
    """With its colour bar. One colour that was asked for stands for 100%, and several make the whole scale."""
    ax, given = chart.ax, list(chart.runs[0].colours)
    if given:
        colours: Colormap = LinearSegmentedColormap.from_list("", given if len(given) > 1 else ["#FAFAFA", *given])
    else:
        colours = mpl.colormaps[rc("image.cmap")]
    colours = colours.with_extremes(bad="#BBBBBB")
    image = ax.imshow(shares, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest", **placement)
    bar = ax.figure.colorbar(image, ax=ax, fraction=0.04, pad=0.03, aspect=28, format=FuncFormatter(percent))
    for column in range(1, shares.shape[1]):
        ax.axvline(column - 0.5, color=background(), linewidth=0.6)
    size = font_size("axes.labelsize")
    bar.set_label(wrapped(label, chart.height + 2 * size, size))
    bar.ax.tick_params(labelsize=font_size("ytick.labelsize"))
    bar.ax.spines[:].set_visible(False)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    chart.width = max(0.93 * chart.width - 4 * size, size)
    if np.isnan(shares).any():
        chart.method.append("Grey cells have no samples.")
    return colours
