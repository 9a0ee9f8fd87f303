"""Axes of budgets and tokens, whose labels never collide."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.path import Path
from matplotlib.ticker import FixedLocator, FuncFormatter, Locator, LogLocator, MaxNLocator, NullFormatter, NullLocator

from thinklab.analysis.cells import budget_label
from thinklab.views.charts import theme
from thinklab.views.charts.style import keep_as_text, points_wide, room, size_in_points

_SMALLEST_FONT = 3.0


class Spaced(Locator):
    """As many of the labelled positions as have room when drawn: the last and the first, then from the start."""

    def __init__(self, labels: dict[float, str], fewer: dict[float, str]) -> None:
        self.labels = self.shown = labels
        self.fewer = fewer  # The ones to choose from, if not all have room.

    def label(self, position: float, _index: int | None = None) -> str:
        return self.shown.get(position, "")

    def __call__(self) -> list[float]:
        self.shown = self._fitting(self.labels)
        if len(self.shown) < len(self.labels):
            self.shown = self._fitting(self.fewer)
            brief = self._fitting({x: "∞" if text == "unlimited" else text for x, text in self.fewer.items()})
            scarce = len(self.shown) < len(brief) and len(self.labels) <= 12
            self.shown = brief if scarce or len(brief) == len(self.labels) else self.shown
        return sorted(self.shown)

    def _fitting(self, labels: dict[float, str]) -> dict[float, str]:
        axis = self.axis
        assert isinstance(axis, Axis)
        across = isinstance(axis, XAxis)
        positions = sorted(labels)
        scaled = axis.get_transform().transform(np.array([*axis.get_view_interval(), *positions], float))
        points = (scaled[2:] - scaled[0]) / (scaled[1] - scaled[0]) * size_in_points(axis.axes)[0 if across else 1]
        size = float(axis.majorTicks[0].label1.get_fontsize())
        room = [(_wide(labels[x], size) if across else size + 1) / 2 for x in positions]
        # One width for all but the last, so that evenly spaced budgets are thinned evenly.
        if len(points) > 2 and np.ptp(np.diff(points)) < 1e-6:
            room[:-1] = [max(room[:-1])] * (len(room) - 1)
        kept: list[int] = []
        for index in [len(positions) - 1, *range(len(positions) - 1)]:
            if all(abs(points[index] - points[other]) >= room[index] + room[other] for other in kept):
                kept.append(index)
        return {positions[index]: labels[positions[index]] for index in kept}


class Round(Locator):
    """Round numbers of tokens on a linear x axis, as many as have room when drawn."""

    def __call__(self) -> list[float]:
        axis = self.axis
        assert isinstance(axis, Axis)
        low, high = sorted(axis.get_view_interval())
        size, width = float(axis.majorTicks[0].label1.get_fontsize()), size_in_points(axis.axes)[0]
        bins = int(np.clip(width / _wide(f"{high:,.0f}", size), 1, 9))
        locator = MaxNLocator(bins, steps=[1, 2, 5, 10] if bins > 4 else [1, 2, 4, 5, 10], integer=True, min_n_ticks=1)
        ticks = [tick for tick in locator.tick_values(low, high) if low <= tick <= high]
        if ticks == [0] and high >= 1:  # which alone gives no scale
            ticks.append(high - high % 10 ** math.floor(math.log10(high)))
        return ticks


def _wide(label: str, size: float) -> float:
    """With the gap to the next label."""
    return points_wide(label, size) + 0.8 * size


def label_positions(axis: Axis, labels: dict[float, str], fewer: dict[float, str] | None = None) -> None:
    locator = Spaced(labels, fewer or labels)
    axis.set_major_locator(locator)
    axis.set_major_formatter(FuncFormatter(locator.label))
    axis.set_minor_locator(FixedLocator(list(labels)))
    axis.set_minor_formatter(NullFormatter())
    axis.set_tick_params(which="minor", color=theme.muted(), length=0.6 * theme.rc("xtick.major.size"), width=0.5)


def categories(axis: Axis, labels: Sequence[str]) -> None:
    """Labels at 0, 1, 2..."""
    label_positions(axis, {float(index): label for index, label in enumerate(labels)})
    for tick in axis.get_major_ticks(len(labels)):  # A level is the user's text, and may fall to any of the ticks.
        tick.label1.set_text(" ".join(labels))
        keep_as_text(tick.label1)


def every_category(ax: Axes, name: str, labels: Sequence[str]) -> float:
    """Label all of 0, 1, 2... on the axis "x" or "y": level where that fits, else upright, and smaller if need be.

    Call it once the axes have their size. Returns the inches of height that upright labels take.
    """
    across, size = name == "x", theme.font_size(f"{name}tick.labelsize")
    pitch = room(ax)[0 if across else 1] / len(labels)

    def level(texts: Sequence[str]) -> bool:
        halves = np.array([_wide(text, size) for text in texts]) / 2
        return bool(np.all(halves[1:] + halves[:-1] <= pitch + 0.3 * size))

    brief = ["∞" if label == "unlimited" else label for label in labels]
    shown = brief if across and not level(labels) and level(brief) else labels
    upright = across and not level(shown)
    if upright or not across:
        size = max(min(size, pitch / 1.05), _SMALLEST_FONT)
    axis = ax.xaxis if across else ax.yaxis
    axis.set_ticks(range(len(labels)), shown)
    axis.set_tick_params(labelsize=size, labelrotation=90 * upright)
    keep_as_text(axis)
    return upright * max(points_wide(label, size) for label in labels) / 72


def budget_axis(
    ax: Axes, budgets: Iterable[float], scale: str | None, measured: Iterable[float] = ()
) -> dict[float, float]:
    """Make x an axis of these budgets (inf is unlimited), and return where each one lies.

    Finite budgets lie at their values. On the log axis 0 lies a step before the smallest, and on either axis unlimited
    lies a step after the largest, each beyond a break in the axis line. `measured` lengths get room, and no label.
    """
    budgets = set(budgets)
    sizes = sorted({*budgets, *measured})
    positive = [size for size in sizes if 0 < size < math.inf] or [1.0]
    least, most = positive[0], positive[-1]
    if scale == "linear":
        beyond = most + max(most - min(sizes[0], least), 1) / 6 if len(sizes) > 2 else 2 * most
        breaks = [(most + beyond) / 2] if math.inf in sizes[1:] else []
    else:
        doublings = max(math.log2(most / least) / 4.5, 1 if len(positive) == 1 else 0.25)
        beyond = most * 2**doublings
        ax.set_xscale("symlog", base=2, linthresh=least, linscale=doublings / 2)
        breaks = [least / 2] if 0 in sizes and len(sizes) > 1 else []
        breaks += [math.sqrt(most * beyond)] if math.inf in sizes and most in sizes else []
    places = {size: beyond if size == math.inf else size for size in sizes}
    forward = ax.xaxis.get_transform()
    low, high = forward.transform(np.array([places[sizes[0]], places[sizes[-1]]], float))
    margin = 0.05 * (high - low) or max(high, 1.0)
    ax.set_xlim(*forward.inverted().transform(np.array([low - margin, high + margin])))
    label_positions(ax.xaxis, {place: budget_label(size) for size, place in places.items() if size in budgets})
    for x in breaks:
        for colour, width in ((theme.muted(), 4.0), (ax.get_facecolor(), 2.4)):  # A wide stroke, hollowed: two slashes.
            ax.scatter(
                [x],
                [0],
                s=theme.marker(7.4 if width > 3 else 8.7) ** 2,
                marker=Path([(-0.4, -1), (0.4, 1)]),
                color=colour,
                linewidths=theme.marker(width),
                transform=ax.get_xaxis_transform(),
                capstyle="butt",
                clip_on=False,
                zorder=5,
            )
    return places


def spans_widely(tokens: np.ndarray) -> bool:
    positive = tokens[tokens > 0]
    return len(positive) > 0 and bool(positive.max() > 20 * positive.min())


def token_axis(ax: Axes, tokens: np.ndarray, scale: str | None) -> None:
    """Make x an axis of token counts: logarithmic, unless told, where they span more than a factor of 20."""
    positive = tokens[tokens > 0]
    least, most = (positive.min(), positive.max()) if len(positive) else (1.0, 1.0)
    if scale == "log" or (scale is None and spans_widely(tokens)):
        if len(positive) < len(tokens):
            ax.set_xscale("symlog", linthresh=least, linscale=0.3)
        else:
            ax.set_xscale("log")
        steps = (1, 2, 5) if most > 5 * least else range(1, 10)
        ticks = LogLocator(subs=(1,) if most > 3000 * least else steps, numticks=99).tick_values(least, most * 1.2)
        shown = [0.0] if len(positive) < len(tokens) else []
        shown += [tick for tick in ticks if least / 1.2 <= tick <= most * 1.2]
        labels = {float(tick): f"{tick:,.10g}" for tick in shown or [round(least)]}
        decades = {tick: text for tick, text in labels.items() if text[0] in "01"}
        label_positions(ax.xaxis, labels, decades if len(decades) > 1 else None)
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        if room(ax)[0] < 12 * theme.font_size("xtick.labelsize"):  # There may be room for just one label beside 0.
            ax.update_datalim([(0, 0)], updatey=False)
        ax.xaxis.set_major_locator(Round())
        ax.xaxis.set_major_formatter("{x:,.10g}")
