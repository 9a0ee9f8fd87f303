"""Accuracy as curves, against the tokens used or against the budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from thinklab.analysis.cells import By, budget_label
from thinklab.analysis.decisions.recommend import recommend
from thinklab.analysis.per_problem import oracle as oracle_table
from thinklab.analysis.price import GivenPrice
from thinklab.analysis.summary import paired_front, pareto_front
from thinklab.analysis.text import in_points, shortened
from thinklab.errors import InputError
from thinklab.rules.settings import ranked
from thinklab.views.charts.axis import (
    MARGIN,
    accuracy_axis,
    budget_axis,
    column_axis,
    percent_axis,
    spans_widely,
    token_axis,
)
from thinklab.views.charts.chart import DEFAULT, Chart, attributed
from thinklab.views.charts.magnifier import magnify_crowd
from thinklab.views.charts.series import FEW_RULES, MAX_BANDS, Curve, Series
from thinklab.views.charts.style import (
    DASHES,
    background,
    foreground,
    line_width,
    marker_size,
    muted,
)
from thinklab.views.charts.text import PointLabel

Place = Callable[[pd.DataFrame], np.ndarray]  # from cells to their x values

_INTERVALS = {"accuracy": ("ci_low", "ci_high"), "difference": ("difference_low", "difference_high")}
_NARROWEST_LABELLED = 120  # points; on narrower axes, a label at each budget would hide the curve


def tokens(
    chart: Chart,
    *,
    by: By = None,
    rule: str | Sequence[str] | None = None,
    response: Any = DEFAULT,
    tolerance: float | None,
    server: str | None = None,
    price: GivenPrice = None,
    pareto: bool = False,
    oracle: bool = False,
    xscale: str | None = None,
) -> None:
    """Accuracy against the mean tokens used."""
    if pareto and by:
        raise InputError("pareto=True draws one front over all the problems. Leave out by=, or pareto=.", "pareto")
    series, title = Series(chart, rule, response), chart.scores.metric.title
    oracles = _oracles(series) if oracle and not any(run.is_average for run in series.cells) else []
    if xscale is None and chart.panel:  # Panels on different scales would show unlike shapes.
        panels: dict[str, list[float]] = {}
        for curve in series.all_curves:
            panels.setdefault(curve.run.panel, []).extend(_tokens_used(curve.rows))
        xscale = "log" if any(spans_widely(np.array(used)) for used in panels.values()) else "linear"
    shown = [*series.cells.values(), *(row for _, row in oracles)]
    token_axis(chart, np.concatenate([_tokens_used(rows) for rows in shown]), xscale)

    _draw_series(chart, series, _tokens_used, "accuracy")
    if pareto:
        _draw_front(chart, series)
    if oracles:
        _draw_oracles(chart, oracles)
    starred = _mark_recommended(chart, series, _tokens_used, "accuracy", tolerance, server, price)
    has_room = chart.width >= _NARROWEST_LABELLED and (not chart.panel or len(series.top_curves) == 1 or series.leading)
    if series.main and has_room and not any(curve.has_settings for curve in series.curves):
        _label_budgets(chart, series, series.main, starred)
    accuracy_axis(chart.ax)
    if series.leading:
        magnify_crowd(chart)

    probed = any(rows["probe_tokens"].any() for rows in series.cells.values())
    parts = "thinking + response + probes" if probed else "thinking + response"
    chart.xlabel = "Tokens used (mean, with probes)" if probed else "Tokens used (mean)"
    chart.ylabel = f"{title} (%)"
    chart.description = f"{title} against the mean tokens used ({parts})"


def against_budget(
    column: str,
    chart: Chart,
    *,
    by: By = None,
    rule: str | Sequence[str] | None = None,
    response: Any = DEFAULT,
    tolerance: float | None,
    server: str | None = None,
    price: GivenPrice = None,
    xscale: str | None = None,
) -> None:
    """The `column` "accuracy", or "difference" for the paired difference from the baseline, against the budget."""
    series, metric = Series(chart, rule, response), chart.scores.metric
    subject = metric.title if column == "accuracy" else f"The difference in {metric.name} from the baseline"
    place = _draw_against_budget(chart, series, column, xscale, subject)
    _mark_recommended(chart, series, place, column, tolerance, server, price)
    if column == "accuracy":
        accuracy_axis(chart.ax)
        chart.ylabel = f"{metric.title} (%)"
        return

    runs = [run for run in chart.runs if not run.is_average]
    baselines = {run: run.scores.describe(run.scores.baseline) for run in runs if run.scores.baseline}
    chart.method.insert(0, f"Paired with the baseline ({attributed(baselines)}).")
    look: dict[str, Any] = {"color": foreground(), "linewidth": line_width(0.47), "zorder": 1.5}
    chart.ax.axhline(0, **look)
    if tolerance is not None:
        line = chart.ax.axhline(-tolerance, linestyle=DASHES[2], **look)
        chart.legend.append((line, f"tolerance ({in_points(tolerance)})"))
    percent_axis(chart.ax)
    chart.ylabel = "Difference (points)"


def _tokens_used(rows: pd.DataFrame) -> np.ndarray:
    return rows["total_tokens"].to_numpy()


def _draw_against_budget(chart: Chart, series: Series, column: str, xscale: str | None, subject: str) -> Place:
    """Settings have no budget. Beside budgets they stand at the thinking that they used, and alone in a row."""
    of_settings = [curve for curve in series.curves if curve.has_settings]
    of_budgets = [curve for curve in series.curves if not curve.has_settings]
    their_rules = [curve.run.scores.rule(curve.rule) for curve in of_settings]
    probed = any(rule.takes_probes for rule in their_rules)
    noun = "Setting" if any(rule.budgeted for rule in their_rules) else "Level"
    rules_with_settings = {curve.rule for curve in of_settings}
    budgeted = list(dict.fromkeys(curve.rule for curve in of_budgets))
    side_by_side = budgeted if series.leading and len(budgeted) > FEW_RULES else []

    def steps(rows: pd.DataFrame) -> list[Any]:
        """Each cell's budget, or what stands for it."""
        if not of_budgets and of_settings:
            return list(rows["setting"])
        used = rows["thinking_tokens"] + rows["probe_tokens"]
        unbudgeted = rows["rule"].isin(rules_with_settings) & (rows["setting"] != "")
        return list(used.where(used >= 1, 0.0).where(unbudgeted, rows[series.along]))

    def place(rows: pd.DataFrame) -> np.ndarray:
        if series.along == "thinking" and not rows["thinks"].any():  # which has no budget, and is marked at the edge
            return np.full(len(rows), chart.ax.get_xlim()[0])
        x = np.array([places[step] for step in steps(rows)])
        if not side_by_side or rows.empty or rows["rule"].iloc[0] not in side_by_side:
            return x
        shift = (side_by_side.index(rows["rule"].iloc[0]) - (len(side_by_side) - 1) / 2) / len(side_by_side)
        scale = chart.ax.xaxis.get_transform()
        width = np.ptp(scale.transform(np.array(chart.ax.get_xlim())))
        gap = np.diff(scale.transform(np.unique([places[size] for size in budgets]))).min(initial=width)
        return scale.inverted().transform(scale.transform(x) + shift * min(0.14 * width, 0.7 * gap))

    settings = [step for curve in of_settings for rows in (curve.rows, curve.capped) for step in steps(rows)]
    places: dict[Any, float]
    if of_settings and not of_budgets:
        places = {setting: index for index, setting in enumerate(ranked(dict.fromkeys(settings)))}
        chart.ax.set_xlim(-0.3, len(places) - 0.7)
        column_axis(chart, [shortened(setting, 16) for setting in places])
        chart.xlabel = name = noun
    else:
        budgets = [size for curve in of_budgets for size in curve.rows[series.along]]
        places = budget_axis(chart, budgets or [0.0], xscale, settings, margin=0.1 if side_by_side else MARGIN)
        name = f"{series.along.capitalize()} budget"
        chart.xlabel = f"{name} (tokens)"
    if not series.curves:
        chart.ax.set_xticks([])
    chart.description = f"{subject} at each {name.lower()}"

    _draw_series(chart, series, place, column, label_settings=bool(of_budgets))
    if side_by_side:
        chart.method.append("At each budget the rules stand side by side.")
    if of_settings and of_budgets:
        length = "mean thinking and probe tokens" if probed else "mean thinking tokens"
        chart.method.append(f"{noun}s have no budget, and stand at their {length}.")
    stated = dict.fromkeys(
        chart.titles[curve.rule] for curve in of_budgets if curve.run.scores.rule(curve.rule).prompt_only
    )
    if stated and series.along == "thinking":
        chart.method.append(f"Under {', '.join(stated)}, the prompt states the budget and nothing enforces it.")
    return place


def _draw_series(chart: Chart, series: Series, place: Place, column: str, *, label_settings: bool = True) -> None:
    """The curves with their intervals, and the level of no thinking."""
    ax, (low, high) = chart.ax, _INTERVALS[column]
    banded = next((curves for curves in (series.curves, series.top_curves) if len(curves) <= MAX_BANDS), [])
    if series.leading:
        banded = [series.leading]
    for curve in series.curves:
        rows, colour = curve.rows, curve.look["color"]
        if curve.has_settings:  # They have no order but that of their places.
            rows = rows.iloc[np.argsort(place(rows), kind="stable")]
        x = place(rows)
        ax.plot(x, rows[column].to_numpy(), zorder=3, **curve.look)
        if np.ptp(x) == 0:  # A band would have no width.
            ax.vlines(x, rows[low], rows[high], color=colour, linewidth=line_width(0.65), zorder=2)
        elif curve in banded:
            alpha = 0.17 if len(series.curves) == 1 else 0.1
            ax.fill_between(x, rows[low], rows[high], color=colour, alpha=alpha, linewidth=0, zorder=1)
        if len(curve.capped):
            dots = place(curve.capped), curve.capped[column].to_numpy()
            ax.plot(*dots, ".", markersize=marker_size(0.73), color=colour, alpha=0.6, zorder=2.8)
    if series.references:
        _draw_references(chart, series, place, column)
    if label_settings:
        _label_settings(chart, series, place, column)

    if series.curves and not banded:
        chart.method.append("With this many curves the intervals are left out; the summary has them.")
    elif series.leading:
        text = f"The band is a 95% interval over problems for {series.leading.name()}; the summary has the others"
        chart.method += [text] if series.leading.rows[low].notna().any() else []
    elif any(rows[low].notna().any() for rows in series.cells.values()):
        where = "" if banded == series.curves else ", at the largest response budget"
        chart.method.append(f"Bands are 95% intervals over problems{where}.")
    if any(len(curve.capped) for curve in series.curves):
        chart.method.append("Lone dots are the same settings under a smaller thinking budget.")
    if absent := [run.full_name for run, rows in series.cells.items() if rows.empty and not run.is_average]:
        chart.findings.append(f"{', '.join(absent)}: none of these cells has figures.")


def _draw_references(chart: Chart, series: Series, place: Place, column: str) -> None:
    """No thinking: a hollow point for each response budget, and if they are few, a level line at the largest."""
    ax, width = chart.ax, line_width(0.5)
    line: dict[str, Any] = {"linewidth": width, "linestyle": (0, (9, 3))}
    point: dict[str, Any] = {"markerfacecolor": background(), "markeredgewidth": width, "markersize": marker_size(0.82)}
    for curve in series.references:
        x, colour = place(curve.rows), curve.look["color"]
        y, low, high = (curve.rows[name].to_numpy() for name in (column, *_INTERVALS[column]))
        label = ", ".join(filter(None, [curve.name(), "no thinking"]))
        ax.plot(x, y, color=colour, marker=curve.look["marker"], linestyle="none", zorder=4, clip_on=False, **point)
        if len(series.references) <= MAX_BANDS:
            ax.axhline(y[-1], color=colour, zorder=2, label=label, **line)
            ax.vlines(x, low, high, color=colour, linewidth=line_width(0.9), zorder=3, clip_on=False)
    marker = series.references[0].look["marker"]
    chart.legend.append((Line2D([], [], color=muted(), marker=marker, **line | point), "no thinking"))


def _label_settings(chart: Chart, series: Series, place: Place, column: str) -> None:
    for curve in [curve for curve in series.top_curves if curve.has_settings][:MAX_BANDS]:
        for text, x, y in zip(curve.rows["tick"], place(curve.rows), curve.rows[column], strict=True):
            chart.point_labels.append(PointLabel(text, (x, y), curve.look["color"]))


def _label_budgets(chart: Chart, series: Series, curve: Curve, starred: list[int]) -> None:
    """The largest and the recommended come first, in case not all have room."""
    rows, whose, colour = curve.rows, "", muted()
    if len(series.top_curves) > 1:  # Another curve's nearest point may be of another budget.
        whose, colour = f" of {curve.name()}", curve.look["color"]
    order = dict.fromkeys([*rows.index.intersection(starred), rows.index[-1], *rows.index])
    for size, x, y in rows.loc[list(order), [series.along, "total_tokens", "accuracy"]].to_numpy():
        chart.point_labels.append(PointLabel(budget_label(size), (x, y), colour))
    chart.method.append(f"Points{whose} are labelled with their {series.along} budget.")


def _mark_recommended(
    chart: Chart,
    series: Series,
    place: Place,
    column: str,
    tolerance: float | None,
    server: str | None,
    price: GivenPrice,
) -> list[int]:
    """Puts a star on each run's recommendation, and returns the index of each starred cell."""
    starred: list[int] = []
    for run, rows in series.cells.items():
        if tolerance is None or run.is_average or run.scores.by:
            continue
        best = recommend(run.scores, tolerance, price=price, server=server)
        row = rows.loc[[cell == best.cell for cell in rows["cell"]]]
        name = run.full_name if len(series.cells) > 1 or chart.panel else ""
        if best.cell == best.baseline or row.empty:
            chart.add_recommendation(best, None, name)
            continue
        star: dict[str, Any] = {
            "linestyle": "none",
            "marker": "*",
            "markersize": marker_size(2.36),
            "markerfacecolor": "#F0E442" if best.certified else background(),
            "markeredgewidth": line_width(0.53),
        }
        if series.rules:  # It lies around the markers that share its point.
            star |= {"markersize": marker_size(3.4), "markerfacecolor": "#F0E442" if best.certified else "none"}
        rim = foreground()
        if len(series.cells) > 1:  # The rim tells whose star it is.
            rim = next(c.look["color"] for c in series.all_curves if c.run is run and c.rule == best.rule)
        chart.ax.plot(
            place(row), row[column].to_numpy(), color=rim, zorder=2.9 if series.rules else 6, gid="recommended", **star
        )
        star["markersize"] = marker_size(2.36)
        chart.add_recommendation(best, Line2D([], [], color=foreground(), **star), name)
        starred += list(row.index)
    return starred


def _draw_front(chart: Chart, series: Series) -> None:
    shown = pd.concat([rows[["total_tokens", "accuracy"]] for rows in series.cells.values()])
    first, *others = series.cells
    comparable = [run.scores.comparable for run in series.cells]
    problem_sets = {frozenset(scores.questions or scores.problem_ids) for scores in comparable}
    if len(problem_sets) == 1 and not any(run.is_ragged for run in series.cells):
        front = pareto_front(shown)
    elif others or first.is_average:
        message = "These cells rest on different problems, so they have no common front. Leave out pareto=."
        raise InputError(message, "pareto")
    else:
        on_front = paired_front([(first.scores, shown.index.to_numpy())], np.zeros(len(shown), int))
        front = shown[on_front].sort_values("total_tokens", kind="stable")
    look: dict[str, Any] = {"color": foreground(), "linewidth": line_width(0.47), "drawstyle": "steps-post"}
    [line] = chart.ax.plot(_tokens_used(front), front["accuracy"].to_numpy(), zorder=2.5, label="Pareto front", **look)
    chart.legend.append((line, "Pareto front"))


def _oracles(series: Series) -> list[tuple[Curve, pd.DataFrame]]:
    """Each curve of thinking budgets with its oracle, as a table of one row."""
    oracles = []
    for curve in series.top_curves:
        scores = curve.run.scores
        row = oracle_table(scores.subset(np.isin(scores.group, curve.rows.index) & scores.shared))
        if len(row):
            oracles.append((curve, row))
    if not oracles:
        message = "oracle=True needs a rule that cuts the thinking at two budgets or more, such as 'operator'."
        raise InputError(message, "oracle")
    return oracles


def _draw_oracles(chart: Chart, oracles: list[tuple[Curve, pd.DataFrame]]) -> None:
    metric = chart.scores.metric
    cross: dict[str, Any] = {"marker": "X", "linestyle": "none", "markerfacecolor": background()}
    cross |= {"markersize": marker_size(1.45), "markeredgewidth": line_width(0.6)}
    for curve, row in oracles:
        point = _tokens_used(row), row[metric.name].to_numpy()
        chart.ax.plot(*point, color=curve.look["color"], gid="oracle", zorder=5, **cross)
    colour = oracles[0][0].look["color"] if len(oracles) == 1 else muted()
    needs = "reference" if metric.needs_references else "gold"
    chart.legend.append((Line2D([], [], color=colour, **cross), f"oracle (needs the {needs})"))
    chart.method.append(f"The oracle stops each sample at the first budget from which it stays {metric.right}.")
