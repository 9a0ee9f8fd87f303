"""What lies behind the means: lengths and outcomes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from thinklab.errors import InputError
from thinklab.views.charts import style, theme
from thinklab.views.charts.axis import categories, token_axis
from thinklab.views.charts.subject import DEFAULT, Drawn, Subject

PARTS = {"thinking": "Thinking length", "response": "Response length", "total": "Total length"}


def lengths(
    ax: Axes,
    subject: Subject,
    *,
    part: str = "thinking",
    rule: str | None = None,
    thinking: Any = DEFAULT,
    setting: Any = DEFAULT,
    response: Any = DEFAULT,
    xscale: str | None = None,
) -> Drawn:
    """A histogram of one cell's lengths (by default the largest cell's), right and wrong stacked."""
    own, inside, shown = subject.one_cell("lengths", rule, thinking, setting, response)
    counts, right = _lengths(subject, part)[inside], subject.grid.numbers("correct")[inside] == 1
    token_axis(ax, counts, xscale)
    edges = _edges(ax, counts)
    drawn = Drawn(shown=shown, what=f"{PARTS[part]}s of {subject.metric.right} and {subject.metric.wrong} samples")
    below = np.zeros(len(edges) - 1)
    colours = subject.coloured(theme.pair(), "two")
    for name, chosen, colour in (
        (subject.metric.right, right, colours[0]),
        (subject.metric.wrong, ~right, colours[1]),
    ):
        share = np.histogram(counts[chosen], edges)[0] / len(counts)
        look: dict[str, Any] = {"color": colour, "edgecolor": theme.ground(), "linewidth": 0.5}
        ax.bar(edges[:-1], share, np.diff(edges), below, align="edge", label=name, **look)
        below = below + share
        if chosen.any():
            drawn.entries.append((Patch(color=colour), f"{name} (median {np.median(counts[chosen]):,.0f})"))
    if part != "total":
        budgets = subject.one_rule(own.rule)[0][part].unique()
        budgets = budgets[(budgets > edges[0]) & (budgets < edges[-1])]
        start = 0 if len(budgets) <= 8 else 0.96  # Many are a rug along the top.
        lines = [
            ax.axvline(size, start, color=theme.muted(), linewidth=0.7, linestyle=":", zorder=0.8) for size in budgets
        ]
        drawn.entries += [(line, f"{part} budgets") for line in lines[:1]]
    ax.set_ylim(0, 1.08 * below.max())
    ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    style.frame(ax, f"{PARTS[part]} (tokens)|Tokens", "Samples (%)", shares=True)
    return drawn


def spread(
    ax: Axes, subject: Subject, *, part: str = "total", rule: str | None = None, response: Any = DEFAULT
) -> Drawn:
    """Box plots of the lengths at each thinking budget or level."""
    rows, shown = subject.one_curve(rule, response)
    counts = _lengths(subject, part)
    boxes = []
    for index in rows.index:
        own = (subject.grid.group == index) & subject.grid.counted & subject.source.shared
        quantiles = np.nanpercentile(counts[own], [5, 25, 50, 75, 95])
        boxes.append(dict(zip(["whislo", "q1", "med", "q3", "whishi"], quantiles, strict=True)))
    colour, of_means = subject.coloured(theme.pair(), "two: of the boxes, and of the means")
    line = {"color": colour, "linewidth": theme.thick(0.9)}
    ax.bxp(
        boxes,
        range(len(rows)),
        widths=0.6 if len(rows) > 3 else 0.35,
        showfliers=False,
        manage_ticks=False,
        patch_artist=True,
        boxprops={"facecolor": (colour, 0.2), "edgecolor": colour, "linewidth": theme.thick(0.9)},
        medianprops=line | {"linewidth": theme.thick(1.8), "solid_capstyle": "butt"},
        whiskerprops=line,
        capprops=line,
    )
    means = rows[f"{part}_tokens"].to_numpy()
    [marks] = ax.plot(
        range(len(rows)), means, "D", color=of_means, markersize=theme.marker(3.5), zorder=4, label="mean"
    )
    ax.set_xlim(-0.6, len(rows) - 0.4)
    ax.set_ylim(-0.02 * max(ax.dataLim.y1, 1), 1.05 * max(ax.dataLim.y1, 1))
    ax.yaxis.set_major_formatter("{x:,.10g}")
    categories(ax.xaxis, subject.step_labels(rows))
    style.frame(ax, subject.step_axis(rows), f"{PARTS[part]} (tokens)|Tokens")
    method = "Boxes show the quartiles, and whiskers the 5th and 95th percentiles."
    return Drawn([(marks, "mean")], shown, method=method, what=f"{PARTS[part]}s at each budget")


def outcomes(ax: Axes, subject: Subject, *, rule: str | None = None, response: Any = DEFAULT) -> Drawn:
    """How the samples ended at each thinking budget or level, stacked to 100%."""
    rows, shown = subject.one_curve(rule, response)
    grid, metric = subject.grid, subject.metric
    right, answered = grid.numbers("correct") == 1, grid.samples["predicted"].notna().to_numpy()
    kinds = [  # A sample counts under the first that fits.
        (metric.right, right & ~grid.cut, theme.pair()[0]),
        (f"{metric.right} after a cut", right, theme.faded(theme.pair()[0], 0.5)),
        (f"{metric.wrong} after a cut", answered & grid.cut, theme.faded(theme.pair()[1], 0.45)),
        (metric.wrong, answered, theme.pair()[1]),
        ("no answer", ~grid.hit_max_tokens, "#C4C4C4"),
        ("ran into max_tokens", grid.hit_max_tokens, "#4D4D4D"),
        ("ungraded", ~grid.graded, "#CC79A7"),
    ]
    outcome = np.where(grid.graded, np.argmax([fits for _, fits, _ in kinds], axis=0), len(kinds) - 1)
    colours = subject.coloured([colour for _, _, colour in kinds], f"one for each of {len(kinds)} outcomes")
    width, height = np.array(style.room(ax)) / theme.note_size()
    drawn = Drawn(shown=shown, what="How the samples ended at each budget")
    below = np.zeros(len(rows))
    for number, ((name, _, _), colour) in enumerate(zip(kinds, colours, strict=True)):
        share = grid.mean(outcome == number)[rows.index]
        if not share.any():
            continue
        look: dict[str, Any] = {"color": colour, "edgecolor": theme.ground(), "linewidth": 0.5}
        bars = ax.bar(range(len(rows)), share, 0.82 if len(rows) > 3 else 0.55, below, label=name, **look)
        if width / len(rows) >= 2.9:
            ink = theme.INK if theme.is_light(colour) else "white"
            labels = [f"{100 * value:.0f}" if value >= max(0.05, 1.3 / height) else "" for value in share]
            ax.bar_label(bars, labels, label_type="center", fontsize=theme.note_size(), color=ink)
        below = below + share
        drawn.entries.append((Patch(color=colour), name))
    ax.set(xlim=(-0.6, len(rows) - 0.4), ylim=(0, 1))
    categories(ax.xaxis, subject.step_labels(rows))
    style.frame(ax, subject.step_axis(rows), "Samples (%)", grid=False, shares=True)
    return drawn


def _lengths(subject: Subject, part: str) -> np.ndarray:
    if part not in PARTS:
        raise InputError(f"part={part!r} is not a part of the output. Use 'thinking', 'response' or 'total'.")
    return subject.grid.cost if part == "total" else subject.grid.numbers(f"{part}_tokens")


def _edges(ax: Axes, counts: np.ndarray) -> np.ndarray:
    """Bins of about equal width on the axis, with edges between whole numbers."""
    bins = int(np.clip(1.3 * math.sqrt(len(counts)), 8, 40))
    low, high = counts.min(), counts.max() + 1
    if ax.get_xscale() == "linear":
        step = math.ceil((high - low) / bins)
        return np.arange(low, high + step, step) - 0.5
    scale = ax.xaxis.get_transform()
    start, stop = scale.transform(np.array([low, high]))
    edges = scale.inverted().transform(np.linspace(start, stop, bins + 1))
    return np.unique(edges.round()) - 0.5
