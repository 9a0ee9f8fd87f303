"""Each curve of accuracy against tokens in two figures: its area, and the tokens that it needs to get near the top."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from thinklab.analysis.cells import By, category_codes
from thinklab.analysis.intervals import ALPHA
from thinklab.analysis.price import is_number
from thinklab.analysis.scores import Scores
from thinklab.errors import InputError
from thinklab.notes import warn
from thinklab.rules.base import Rule
from thinklab.runs.table import TEXT, CellTable

_DRAWS = 2000
_PROBLEMS_AT_ONCE = 2**22 // _DRAWS  # keeps the bootstrap's weights within 32 MB
_COLUMNS = [
    *("tokens_from", "tokens_to", "area", "area_low", "area_high"),
    *("target", "tokens_needed", "tokens_needed_low", "tokens_needed_high", "reached_by"),
    *("cells", "problems"),
]

TokenRange = float | Sequence[float] | None


def efficiency(run: Any, tokens: TokenRange = None, *, share: float = 0.95, by: By = None) -> pd.DataFrame:
    """`run.efficiency()` for a run or a table of samples.

    Args:
        run: A run, or its table of samples.
        tokens: As in `run.efficiency`.
        share: As in `run.efficiency`.
        by: As in `run.efficiency`.

    Example:
        thinklab.analysis.efficiency(run.samples, (0, 100))
    """
    if not (is_number(share) and 0 < share <= 1):
        raise InputError(f"share is a part of the baseline's accuracy, above 0 and up to 1, not {share!r}.", "share")
    scores = Scores.of(run, by)
    if not (scores.in_baseline & scores.scored).any():
        raise InputError("This run's baseline has no figures yet. Run the same sweep again to continue it.")
    span = _checked_range(tokens, scores)
    curves = list(_curves(scores))
    rows = [_figures(scores, groups, baseline, span, share) for groups, baseline in curves]
    figures = pd.DataFrame(rows, columns=_COLUMNS).astype({"reached_by": TEXT})

    exits = [label for label in scores.labels if _curve_for_each_budget(scores.rule(label))]
    keys = scores.keys.iloc[[groups[0] for groups, _ in curves]].reset_index(drop=True)
    keys = keys[[*scores.by, "rule", "thinking_budget", "response_budget"]]
    if exits:
        keys["thinking_budget"] = keys["thinking_budget"].where(keys["rule"].isin(exits))
    else:
        keys = keys.drop(columns="thinking_budget")
    table = pd.concat([keys.rename(columns={name: f"by_{name}" for name in figures}), figures], axis=1)
    table.attrs = {"metric": scores.metric.name, "share": float(share), "caveats": scores.caveats}
    for note in scores.warnings:
        warn(note)
    joins_budgets = [label for label in scores.labels if scores.rule(label).budgeted and label not in exits]
    return CellTable.of(table, scores.off_labels, joins_budgets)


def _curve_for_each_budget(rule: Rule) -> bool:
    """Settings, such as an early exit's, make a curve for each thinking budget. Any other curve joins the budgets."""
    return rule.budgeted and any(rule.settings)


def _checked_range(tokens: Any, scores: Scores) -> tuple[float, float]:
    """By default, from 0 to the baseline's mean tokens."""
    if tokens is None:
        rows = scores.in_baseline & scores.counted
        return 0.0, max(float(pd.Series(scores.tokens[rows]).groupby(scores.problem[rows]).mean().mean()), 1.0)
    ends = list(tokens) if isinstance(tokens, list | tuple | np.ndarray) else [0, tokens]
    if len(ends) != 2 or not all(map(is_number, ends)) or not 0 <= ends[0] < ends[1] < math.inf:
        raise InputError(f"tokens is a range of mean tokens, such as (0, 4096), not {tokens!r}.", "tokens")
    return float(ends[0]), float(ends[1])


def _curves(scores: Scores) -> Iterator[tuple[list[int], int | None]]:
    """The groups of each curve that has figures, and the baseline's group in the same category."""
    category = category_codes(scores.keys[scores.by])
    curves: dict[tuple[Any, ...], list[int]] = {}
    baselines = {}
    for group in np.flatnonzero(scores.accuracy.count).tolist():
        cell = scores.cells[group]
        thinking = cell.thinking_budget if _curve_for_each_budget(scores.rule(cell.rule)) else None
        curves.setdefault((category[group], cell.rule, thinking, cell.response_budget), []).append(group)
        if cell == scores.baseline:
            baselines[category[group]] = group
    for groups in curves.values():
        yield groups, baselines.get(category[groups[0]])


class _Curves(NamedTuple):
    """Bootstrap draws of one curve: a row for each draw, and a column for each cell, cheapest first."""

    tokens: np.ndarray
    accuracy: np.ndarray

    @classmethod
    def of(cls, tokens: np.ndarray, accuracy: np.ndarray) -> _Curves:
        order = np.lexsort((accuracy, tokens))
        return cls(np.take_along_axis(tokens, order, 1), np.take_along_axis(accuracy, order, 1))

    def area(self, start: float, end: float) -> np.ndarray:
        """The mean height between two lengths. The curve starts at the origin, and is flat beyond its last cell."""
        x = np.column_stack([np.zeros(len(self.tokens)), self.tokens, np.maximum(self.tokens[:, -1], end)])
        y = np.column_stack([np.zeros(len(x)), self.accuracy, self.accuracy[:, -1]])
        inside, width = x.clip(start, end), np.diff(x)
        middle = (inside[:, 1:] + inside[:, :-1]) / 2
        along = np.divide(middle - x[:, :-1], width, out=np.zeros_like(width), where=width > 0)
        return (np.diff(inside) * (y[:, :-1] + along * np.diff(y))).sum(axis=1) / (end - start)

    def reaches(self, target: np.ndarray, *, for_good: bool = False) -> np.ndarray:
        """Where it first reaches the target or, `for_good`, from where it stays there. Infinite if it never does."""
        above = self.accuracy >= target[:, None] - 1e-12
        if for_good:
            above = np.logical_and.accumulate(above[:, ::-1], axis=1)[:, ::-1]
        draws, after = np.arange(len(above)), above.argmax(axis=1)
        before = np.maximum(after - 1, 0)
        x0, x1 = self.tokens[draws, before], self.tokens[draws, after]
        y0, y1 = self.accuracy[draws, before], self.accuracy[draws, after]
        along = np.divide(target - y0, y1 - y0, out=np.ones(len(draws)), where=y1 > y0)
        return np.where(above.any(axis=1), x0 + along.clip(0, 1) * (x1 - x0), np.inf)


def _figures(
    scores: Scores, curve: list[int], baseline: int | None, span: tuple[float, float], share: float
) -> dict[str, Any]:
    """One row of the table. In the matrices here, the last column is the baseline, and the others are the curve."""
    groups = [*curve, curve[0] if baseline is None else baseline]
    tokens, accuracy, least, most = _common_problems(scores, groups)
    row: dict[str, Any] = {"tokens_from": span[0], "tokens_to": span[1], "cells": len(curve), "problems": 0}
    if np.isnan(accuracy).all(axis=0).any():  # the cells share no graded problem
        return row
    mean_tokens, mean_accuracy = np.nanmean(tokens, axis=0), np.nanmean(accuracy, axis=0)
    measured = _Curves.of(mean_tokens[None, :-1], mean_accuracy[None, :-1])
    row["area"] = measured.area(*span)[0]
    row["problems"] = int((~np.isnan(accuracy[:, :-1])).any(axis=1).sum())
    has_target = baseline is not None and mean_accuracy[-1] > 0
    if has_target:
        row["target"] = share * mean_accuracy[-1]
        row["tokens_needed"] = measured.reaches(np.array([row["target"]]))[0]
        if len(reaching := np.flatnonzero(mean_accuracy[:-1] >= row["target"] - 1e-12)):
            row["reached_by"] = scores.label(scores.cells[curve[reaching[mean_tokens[reaching].argmin()]]])
    if not scores.is_random[groups].all():
        return row

    # As in every interval, one imagined problem is as bad as can be (long and wrong), or as good (short and right).
    imagined, (spent, low, high) = _bootstrap(tokens, least, most)
    longest, shortest = spent + imagined * np.nanmax(tokens, axis=0), spent + imagined * np.nanmin(tokens, axis=0)
    high += imagined
    worst, best = _Curves.of(longest[:, :-1], low[:, :-1]), _Curves.of(shortest[:, :-1], high[:, :-1])
    row["area_low"] = min(np.quantile(worst.area(*span), ALPHA / 2), row["area"])
    row["area_high"] = max(np.quantile(best.area(*span), 1 - ALPHA / 2), row["area"])
    if has_target:
        # The target is furthest off if the baseline does well and the other cells badly, and nearest the other way.
        is_baseline = scores.same_as_baseline[groups]
        behind, ahead = np.where(is_baseline, high, low), np.where(is_baseline, low, high)
        # Among many cells near the target, one is above it by chance. So the upper end is where all later ones are.
        late = _Curves.of(longest[:, :-1], behind[:, :-1]).reaches(share * behind[:, -1], for_good=True)
        early = _Curves.of(shortest[:, :-1], ahead[:, :-1]).reaches(share * ahead[:, -1])
        row["tokens_needed_low"] = min(np.quantile(early, ALPHA / 2, method="lower"), row["tokens_needed"])
        row["tokens_needed_high"] = max(np.quantile(late, 1 - ALPHA / 2, method="higher"), row["tokens_needed"])
    return row


def _common_problems(scores: Scores, groups: list[int]) -> list[np.ndarray]:
    """The tokens and the score range, as [problem, group] matrices of the problems that all these groups have."""
    unit_scores = scores.unit_scores
    values = scores.unit_tokens, unit_scores.value, unit_scores.least, unit_scores.most
    tables = [scores.by_problem(unit_values, groups) for unit_values in values]
    common = np.flatnonzero(~np.isnan(tables[0]).any(axis=1))
    # Sorted by id, so that the seeded draws do not depend on the order of the rows.
    problems = scores.by_problem(scores.unit_problem, groups)[common, 0].astype(int)
    order = np.argsort(np.asarray(scores.problem_ids[problems].astype(str), str), kind="stable")
    return [table[common[order]] for table in tables]


def _bootstrap(*tables: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """For each draw and group, the imagined problem's weight, and the weighted sum of each table's real problems."""
    rng = np.random.default_rng(0)
    values = np.hstack([~np.isnan(tables[0]), *map(np.nan_to_num, tables)])
    imagined, sums = rng.standard_exponential((_DRAWS, 1)), np.zeros((_DRAWS, values.shape[1]))
    for first in range(0, len(values), _PROBLEMS_AT_ONCE):
        chunk = values[first : first + _PROBLEMS_AT_ONCE]
        sums += rng.standard_exponential((_DRAWS, len(chunk))) @ chunk
    real, *totals = np.split(sums, len(tables) + 1, axis=1)
    return imagined / (real + imagined), [total / (real + imagined) for total in totals]
