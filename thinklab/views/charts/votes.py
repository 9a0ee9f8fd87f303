"""Thinking longer against sampling more, at equal tokens."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from thinklab.analysis.cells import cells_of
from thinklab.analysis.votes import sample_more_of
from thinklab.errors import InputError
from thinklab.views.charts import style, theme
from thinklab.views.charts.axis import token_axis
from thinklab.views.charts.subject import DEFAULT, OWN_CELL, Drawn, Subject, one_budget, with_settings

METRICS = {"majority_vote": "majority vote", "pass_at_k": "pass@k"}
MOST_BRANCHES = 5


def votes(
    ax: Axes,
    subject: Subject,
    *,
    metric: str = "majority_vote",
    rule: str | None = None,
    thinking: Any = DEFAULT,
    setting: Any = DEFAULT,
    response: Any = DEFAULT,
    xscale: str | None = None,
) -> Drawn:
    """One sample at each thinking budget or level, and from some of those a branch of 2, 4... samples."""
    if metric not in METRICS:
        raise InputError(f"metric={metric!r} is not known. Use 'majority_vote' or 'pass_at_k'.")
    rows, shown = subject.one_curve(subject.rule_with(rule, setting), response, capped=thinking is not DEFAULT)
    grid = subject.grid
    if rows[OWN_CELL].iloc[0].setting is not None:
        rows = rows.sort_values("total_tokens", kind="stable")
    if thinking is DEFAULT and setting is DEFAULT:
        # Spread over the tokens used, since the budgets of a plateau all cost the same.
        cost = np.log1p(rows["total_tokens"].to_numpy())
        targets = np.linspace(cost.min(), cost.max(), MOST_BRANCHES)
        branches = rows.iloc[np.unique(len(rows) - 1 - np.abs(cost[::-1, None] - targets).argmin(axis=0))]
    elif thinking is DEFAULT:
        branches = rows
    else:
        asked = thinking if isinstance(thinking, list | tuple) else [thinking]
        branches = rows[rows["thinking"].isin([one_budget(rows, "thinking", size) for size in asked])]
    branches = with_settings(branches, setting)
    every = sample_more_of(subject.source, grid.part(np.isin(grid.group, branches.index) & subject.source.shared)[0])
    table = every[every[metric].notna()]
    x = rows["total_tokens"].to_numpy()
    token_axis(ax, np.concatenate([x, table["total_tokens"].to_numpy()]), xscale)
    label = "one sample, thinking longer"
    usual = [theme.ink(), *theme.colours(len(branches))]
    ink, *colours = subject.coloured(usual, "one for the curve, and then one for each branch")
    look = style.line_look(crowded=len(rows) > 12)
    [line] = ax.plot(x, rows["accuracy"].to_numpy(), "o-", color=ink, label=label, zorder=4, **look)
    ax.fill_between(x, rows["ci_low"], rows["ci_high"], color=ink, alpha=0.08, linewidth=0)
    method = "The band is a 95% interval over problems." if rows["ci_low"].notna().any() else ""
    drawn = Drawn([(line, label)], shown, method=method, what="Thinking longer against sampling more")
    if not grid.thinks(rows["rule"].iloc[0]):
        drawn.entries = [(line, "one sample, no thinking")]
    sizes = sorted(set(table["k"]) - {1})
    if len(table) < len(every):
        drawn.method += f" {every.attrs['caveats'][-1]}"
    elif not sizes:
        drawn.method += " Sweep with samples=4 or more to see what more samples would give."
    else:
        drawn.method += f" Branches show {METRICS[metric]} at k = {', '.join(map(str, sizes))}."
        names = subject.step_labels(branches)
        for index, (cell, name) in enumerate(zip(branches[OWN_CELL], names, strict=True)):
            branch = table[[each == cell for each in cells_of(table)]]
            look |= {"color": colours[index], "marker": style.MARKERS[1 + index % 8]}
            look |= {"linewidth": theme.thick(1.3), "linestyle": (0, (3, 1.3))}
            look |= {"markersize": theme.marker(5), "markeredgewidth": 0}
            label = name if name == "no thinking" else f"k samples at {name}"
            points = branch["total_tokens"].to_numpy(), branch[metric].to_numpy()
            ax.plot(*points, markevery=slice(1, None), label=label, zorder=3, **look)
            drawn.entries.append((Line2D([], [], **look), label))
    ylabel = f"{subject.metric.title} (%)" if metric == "majority_vote" else "pass@k (%)"
    style.frame(
        ax, "Tokens used (mean, all k samples together)|Mean tokens of k samples|Mean tokens", ylabel, shares=True
    )
    style.fit_shares(ax)
    return drawn
