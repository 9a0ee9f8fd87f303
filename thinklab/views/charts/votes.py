"""The chart of thinking longer against sampling more."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from thinklab.analysis.cells import cells_of
from thinklab.analysis.votes import sample_more
from thinklab.errors import InputError
from thinklab.views.charts.axis import (
    accuracy_axis,
    token_axis,
)
from thinklab.views.charts.chart import DEFAULT, Chart, as_list, listed, one_budget, with_settings
from thinklab.views.charts.style import (
    DASHES,
    MARKERS,
    background,
    foreground,
    line_width,
    marker_size,
    markers,
    muted,
    palette,
)

_VOTE_METRICS = {"majority_vote": "majority vote", "pass_at_k": "pass@k", "shortest_of_k": "the shortest of k"}
_MAX_BRANCHES = 5


def votes(
    chart: Chart,
    *,
    metric: str = "majority_vote",
    rule: str | None = None,
    thinking: Any = DEFAULT,
    setting: Any = DEFAULT,
    response: Any = DEFAULT,
    xscale: str | None = None,
) -> None:
    """A curve of one sample at each budget or setting, and from some of its points a branch of 2, 4... samples."""
    if metric not in _VOTE_METRICS:
        raise InputError(f"metric is one of {listed(_VOTE_METRICS)}, not {metric!r}.", "metric")
    ax, scores = chart.ax, chart.scores
    rows = chart.one_curve(rule or chart.rule_with(setting), response, all_budgets=thinking is not DEFAULT)
    if rows["setting"].iloc[0]:
        rows = rows.sort_values("total_tokens", kind="stable")
    branches = _branching_cells(rows, thinking, setting)
    table = sample_more(scores.subset(np.isin(scores.group, branches.index) & scores.shared))
    wanted = [metric, "shortest_of_k"] if metric == "majority_vote" else [metric]
    costs = {name: "shortest_of_k_tokens" if name == "shortest_of_k" else "total_tokens" for name in wanted}
    costs = {name: cost for name, cost in costs.items() if table[name].notna().all()}  # A grader may allow no vote.
    x = rows["total_tokens"].to_numpy()
    token_axis(chart, np.concatenate([x, *(table[cost] for cost in costs.values())]), xscale)

    ink, *colours = chart.colours([foreground(), *palette(len(branches))])
    label = "one sample, thinking longer" if rows["thinks"].iloc[0] else "one sample, no thinking"
    [line] = ax.plot(x, rows["accuracy"].to_numpy(), "o-", color=ink, label=label, zorder=4, **markers(len(rows) > 12))
    ax.fill_between(x, rows["ci_low"], rows["ci_high"], color=ink, alpha=0.08, linewidth=0)
    chart.legend.append((line, label))
    if rows["ci_low"].notna().any():
        chart.method.append("The band is a 95% interval over problems.")

    sizes = sorted(set(table["k"]) - {1})
    if metric not in costs:
        chart.method.append(table.attrs["caveats"][-1])  # which says why there is no vote
    elif not sizes:
        chart.method.append("Sweep with samples=4 or more to see what more samples would give.")
    if costs and sizes:
        shown = " and ".join(_VOTE_METRICS[name] for name in costs)
        chart.method.append(f"Branches show {shown} at k = {', '.join(map(str, sizes))}.")
        _draw_branches(chart, table, branches, costs, colours)
    accuracy_axis(ax)
    chart.xlabel = "Tokens used (mean, all k samples)"
    chart.ylabel = "pass@k (%)" if metric == "pass_at_k" else f"{scores.metric.title} (%)"
    chart.description = "Thinking longer against sampling more"


def _draw_branches(
    chart: Chart, table: pd.DataFrame, starts: pd.DataFrame, costs: dict[str, str], colours: list[Any]
) -> None:
    """`costs` has the columns to draw, each with that of its tokens. The second is dotted, with hollow markers."""
    line = {"linewidth": line_width(0.76), "markersize": marker_size(0.9), "markeredgewidth": line_width(0.5)}
    looks: list[dict[str, Any]] = [line | {"linestyle": DASHES[1]}]
    looks.append(looks[0] | {"linestyle": DASHES[2], "markerfacecolor": background()})
    for index, start in enumerate(starts.itertuples()):
        branch = table[[cell == start.cell for cell in cells_of(table)]]
        own: dict[str, Any] = {"color": colours[index], "marker": MARKERS[1 + index % (len(MARKERS) - 1)]}
        label = f"k samples at {start.tick}" if start.thinks else "no thinking"
        for (name, cost), look in zip(costs.items(), looks, strict=False):
            points = branch[cost].to_numpy(), branch[name].to_numpy()
            chart.ax.plot(*points, markevery=slice(1, None), label=label, gid=name, zorder=3, **own, **look)
        chart.legend.append((Line2D([], [], **own, **looks[0]), label))
    if len(costs) > 1:
        for name, look in zip(costs, looks, strict=True):
            chart.legend.append((Line2D([], [], color=muted(), marker="o", **look), _VOTE_METRICS[name]))


def _branching_cells(rows: pd.DataFrame, thinking: Any, setting: Any) -> pd.DataFrame:
    """Those asked for. By default a few, spread over the tokens used, since a plateau's budgets all cost the same."""
    if thinking is DEFAULT and setting is DEFAULT:
        cost = np.log1p(rows["total_tokens"].to_numpy())
        targets = np.linspace(cost.min(), cost.max(), _MAX_BRANCHES)
        last_nearest = len(rows) - 1 - np.abs(cost[::-1, None] - targets).argmin(axis=0)
        return rows.iloc[np.unique(last_nearest)]
    if thinking is not DEFAULT:
        rows = rows[rows["thinking"].isin([one_budget(rows, "thinking", size) for size in as_list(thinking)])]
    return with_settings(rows, setting)
