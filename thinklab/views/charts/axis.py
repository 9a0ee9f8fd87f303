"""The scales and ticks of a chart's axes: budgets, tokens, columns and percentages."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from thinklab.analysis.cells import budget_label
from thinklab.views.charts.chart import Chart
from thinklab.views.charts.style import font_size
from thinklab.views.charts.text import width_of

_SMALLEST_FONT = 5.0
MARGIN = 0.05  # beyond the first and the last point, as a share of their distance


def percent(share: float, _position: float | None = None) -> str:
    return f"{round(100 * share, 6):zg}".replace("-", "−")


def percent_axis(ax: Axes) -> None:
    """Shows the shares on the y axis as percentages."""
    ax.yaxis.set_major_formatter(FuncFormatter(percent))
    ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))


def accuracy_axis(ax: Axes) -> None:
    """The same, limited to what is drawn, with some room for labels."""
    percent_axis(ax)
    low, high = ax.dataLim.intervaly
    span = max(high - low, 0.05)
    ax.set_ylim(max(low - 0.09 * span, -0.06), min(high + 0.08 * span, 1.06))


def budget_axis(
    chart: Chart, budgets: Iterable[float], scale: str | None, lengths: Iterable[float], margin: float = MARGIN
) -> dict[float, float]:
    """Makes x an axis of these budgets, and returns the place of each. Measured `lengths` get a place and no tick.

    Unlimited (inf) lies a step after the largest, and on the log scale 0 lies a step before the smallest.
    """
    ax, budgets = chart.ax, sorted(set(budgets))
    sizes = sorted({*budgets, *lengths})
    positive = [size for size in sizes if 0 < size < math.inf] or [1.0]
    least, most = positive[0], positive[-1]
    if scale == "linear":
        unlimited = most + max(most - min(sizes[0], least), 1) / 6 if len(sizes) > 2 else 2 * most
    else:
        step = max(math.log2(most / least) / 4.5, 1 if len(positive) == 1 else 0.25)  # in doublings
        unlimited = most * 2**step
        ax.set_xscale("symlog", base=2, linthresh=least, linscale=step / 2)
    places = {size: unlimited if size == math.inf else size for size in sizes}
    _set_limits(ax, places[sizes[0]], places[sizes[-1]], margin)
    _set_fitting_ticks(chart, {places[size]: _tick(budget_label(size)) for size in [budgets[-1], *budgets]})
    return places


def spans_widely(tokens: np.ndarray) -> bool:
    positive = tokens[tokens > 0]
    return len(positive) > 0 and bool(positive.max() > 20 * positive.min())


def token_axis(chart: Chart, tokens: np.ndarray, scale: str | None) -> None:
    """Makes x an axis of token counts. By default it is logarithmic if they span widely."""
    ax, positive = chart.ax, tokens[tokens > 0]
    least, most = (positive.min(), positive.max()) if len(positive) else (1.0, 1.0)
    if scale == "linear" or (scale is None and not spans_widely(tokens)):
        bins = int(np.clip(chart.width / _room_for(f"{most:,.0f}"), 1, 7))
        if bins < 4:  # A narrow range might then hold just one round number.
            ax.update_datalim([(0, 0)], updatey=False)
        steps = [1, 2, 5, 10] if bins > 4 else [1, 2, 4, 5, 8, 10]
        ax.xaxis.set_major_locator(MaxNLocator(bins, steps=steps, integer=True, min_n_ticks=2 if most > 1 else 1))
        ax.xaxis.set_major_formatter("{x:,.10g}")
        return

    ticks = []
    if len(positive) < len(tokens):
        ax.set_xscale("symlog", linthresh=least, linscale=0.3)
        ticks.append(0.0)
    else:
        ax.set_xscale("log")
    _set_limits(ax, tokens.min(), most)
    low, high = ax.get_xlim()
    multiples = (1, 3) if most > 30 * least else (1, 5, 2)  # Powers of ten take precedence.
    for multiple in multiples:
        candidates = LogLocator(subs=[multiple], numticks=99).tick_values(least, high)
        ticks += [float(tick) for tick in candidates if max(low, least / 1.2) <= tick <= high]
    if len(ticks) < 2:
        ticks += [round(least), round(most)]
    _set_fitting_ticks(chart, {tick: f"{tick:,.10g}" for tick in ticks})


def column_axis(chart: Chart, labels: Sequence[str]) -> None:
    """Labels 0, 1, 2... on the x axis: level if that fits, and otherwise upright."""
    ticks = list(map(_tick, labels))
    if max(map(_room_for, ticks)) <= chart.width / len(labels) + 0.3 * font_size("xtick.labelsize"):
        chart.ax.set_xticks(range(len(ticks)), ticks)
    else:
        stacked_labels(chart.ax, "x", labels, chart.width)  # An upright ∞ would be read as 8.
        chart.ax.tick_params(axis="x", labelrotation=90)


def stacked_labels(ax: Axes, name: str, labels: Sequence[str], length: float, start: int = 0) -> None:
    """Labels that lie across the axis "x" or "y". They shrink to fit its length, and are then thinned out."""
    pitch = length / len(labels) / 1.1
    stride = math.ceil(_SMALLEST_FONT / pitch)
    kept = range((len(labels) - 1) % stride, len(labels), stride)
    axis = ax.xaxis if name == "x" else ax.yaxis
    axis.set_ticks([start + index for index in kept], [labels[index] for index in kept])
    axis.set_tick_params(labelsize=min(font_size(f"{name}tick.labelsize"), stride * pitch))


def _tick(label: str) -> str:
    return "∞" if label == budget_label(None) else label


def _set_limits(ax: Axes, first: float, last: float, share: float = MARGIN) -> None:
    scale = ax.xaxis.get_transform()
    low, high = scale.transform(np.array([first, last], float))
    margin = share * (high - low) or (0.3 if ax.get_xscale() == "log" else max(high, 1.0))
    ax.set_xlim(*scale.inverted().transform(np.array([low - margin, high + margin])))


def _room_for(label: str) -> float:
    """A tick label's width, with the gap to the next."""
    size = font_size("xtick.labelsize")
    return width_of(label, size) + 0.7 * size


def _set_fitting_ticks(chart: Chart, labels: dict[float, str]) -> None:
    """Puts on the x axis the labels that have room, where earlier ones take precedence."""
    ax = chart.ax
    low, high, *scaled = ax.xaxis.get_transform().transform(np.array([*ax.get_xlim(), *labels], float))
    spans: dict[float, tuple[float, float]] = {}
    for place, value in zip(labels, scaled, strict=True):
        middle, half = (value - low) / (high - low) * chart.width, _room_for(labels[place]) / 2
        if all(middle + half <= left or right <= middle - half for left, right in spans.values()):
            spans[place] = middle - half, middle + half
    ax.set_xticks(sorted(spans), [labels[place] for place in sorted(spans)])
    ax.set_xticks([], minor=True)
