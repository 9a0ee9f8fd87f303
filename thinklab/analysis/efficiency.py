"""Each curve of accuracy against tokens in two figures: its area, and the tokens that it needs to get near the top."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from thinklab.analysis.cells import TEXT, By, SampleGrid
from thinklab.analysis.intervals import ALPHA
from thinklab.analysis.price import is_number
from thinklab.analysis.source import RunView
from thinklab.errors import InputError, ThinklabWarning

DRAWS = 2000
_WEIGHTS_AT_ONCE = 2**22
_FIGURES = ["tokens_from", "tokens_to", "area", "area_low", "area_high", "target"]
_FIGURES += ["tokens_needed", "tokens_needed_low", "tokens_needed_high"]

TokenRange = float | Sequence[float] | None


class _Curves(NamedTuple):
    """Draws of one curve: a row for each draw, and a column for each cell, cheapest first."""

    tokens: np.ndarray
    accuracy: np.ndarray

    @classmethod
    def of(cls, tokens: np.ndarray, accuracy: np.ndarray) -> _Curves:
        order = np.lexsort((accuracy, tokens))
        return cls(np.take_along_axis(tokens, order, 1), np.take_along_axis(accuracy, order, 1))

    def area(self, start: float, end: float) -> np.ndarray:
        """The mean height. No tokens give no right answer, and the curve is flat beyond its last cell."""
        x = np.column_stack([np.zeros(len(self.tokens)), self.tokens, np.maximum(self.tokens[:, -1], end)])
        y = np.column_stack([np.zeros(len(x)), self.accuracy, self.accuracy[:, -1]])
        inside, width = x.clip(start, end), np.diff(x)
        middle = (inside[:, 1:] + inside[:, :-1]) / 2
        along = np.divide(middle - x[:, :-1], width, out=np.zeros_like(width), where=width > 0)
        return (np.diff(inside) * (y[:, :-1] + along * np.diff(y))).sum(axis=1) / (end - start)

    def reaches(self, target: np.ndarray, *, for_good: bool = False) -> np.ndarray:
        """Where it first reaches the target or, `for_good`, where it stays there. Infinite if it never does."""
        above = self.accuracy >= target[:, None] - 1e-12
        above = np.logical_and.accumulate(above[:, ::-1], axis=1)[:, ::-1] if for_good else above
        draws, at = np.arange(len(above)), above.argmax(axis=1)
        (x0, x1), (y0, y1) = ((each[draws, np.maximum(at - 1, 0)], each[draws, at]) for each in self)
        along = np.divide(target - y0, y1 - y0, out=np.ones(len(at)), where=y1 > y0)
        return np.where(above.any(axis=1), x0 + along.clip(0, 1) * (x1 - x0), np.inf)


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
    source = RunView(run)
    grid = source.grid(by)
    if grid.baseline is None or not (grid.in_baseline & grid.scored).any():
        raise InputError("This run's baseline has no figures yet. Run the same sweep again to continue it.")
    start, end = _checked_range(tokens, grid)
    units = _Units(grid)
    firsts, rows = [], []
    for curve, baseline in _curves(grid):
        firsts.append(curve[0])
        rows.append(_figures(grid, units, curve, baseline, start, end, share))
    keys = grid.keys.iloc[firsts].reset_index(drop=True)
    keys = keys[[*grid.by, "rule", *["thinking_budget"] * any(map(grid.exits, grid.mechanisms)), "response_budget"]]
    if "thinking_budget" in keys:  # only an early exit's curve has one of its own
        keys["thinking_budget"] = keys["thinking_budget"].where([grid.exits(rule) for rule in keys["rule"]])
    figures = pd.DataFrame(rows, columns=[*_FIGURES, "reached_by", "cells", "problems"]).astype({"reached_by": TEXT})
    table = pd.concat([keys.rename(columns={name: f"by_{name}" for name in figures}), figures], axis=1)
    table.attrs = {"metric": grid.metric.name, "share": float(share), "caveats": source.caveats(grid)}
    for caveat in [*source.warnings, *grid.caveats()]:
        warnings.warn(caveat, ThinklabWarning, stacklevel=3)
    budgeted = [label for label, mechanism in grid.mechanisms.items() if mechanism.budgeted]
    return grid.shown(table, [label for label in budgeted if not grid.exits(label)])


def _checked_range(tokens: Any, grid: SampleGrid) -> tuple[float, float]:
    if tokens is None:
        rows = grid.in_baseline & grid.counted
        return 0.0, max(float(pd.Series(grid.cost[rows]).groupby(grid.problem[rows]).mean().mean()), 1.0)
    ends = list(tokens) if isinstance(tokens, list | tuple | np.ndarray) else [0, tokens]
    if len(ends) != 2 or not all(map(is_number, ends)) or not 0 <= ends[0] < ends[1] < math.inf:
        raise InputError(f"tokens is a range of mean tokens, such as (0, 4096), not {tokens!r}.", "tokens")
    return float(ends[0]), float(ends[1])


def _curves(grid: SampleGrid) -> Iterator[tuple[list[int], int | None]]:
    """The groups of each curve that has figures, and the baseline's group among the same problems."""
    parts = grid.keys[grid.by].astype(str).fillna("").to_numpy().tolist()
    curves: dict[tuple[Any, ...], list[int]] = {}
    baselines = {}
    for group in np.flatnonzero(grid.count(grid.scored)).tolist():
        cell, part = grid.cells[group], tuple(parts[group])
        cap = cell.thinking_budget if grid.exits(cell.rule) else None
        curves.setdefault((part, cell.rule, cap, cell.response_budget), []).append(group)
        if cell == grid.baseline:
            baselines[part] = group
    return ((groups, baselines.get(key[0])) for key, groups in curves.items())


class _Units:
    """The means of each problem in each group."""

    def __init__(self, grid: SampleGrid) -> None:
        self._grid = grid
        rows = grid.cost, grid.correct(), grid.correct(0), grid.correct(1)
        self._means = np.column_stack([grid.per_unit(values) for values in rows])
        self._starts = np.searchsorted(grid.unit_group, np.arange(len(grid.keys) + 1))
        # So that the draws do not depend on the order of the rows.
        self._rank = np.argsort(np.argsort(np.asarray(grid.problem_ids.astype(str), str), kind="stable"))

    def of(self, groups: list[int]) -> np.ndarray:
        """Tokens, accuracy, and its least and most given the ungraded rows. Each is by shared problem and group."""
        units = np.concatenate([np.arange(self._starts[group], self._starts[group + 1]) for group in groups])
        column = np.repeat(np.arange(len(groups)), np.diff(self._starts)[groups])
        problems, row = np.unique(self._rank[self._grid.unit_problem[units]], return_inverse=True)
        tables = np.full((4, len(problems), len(groups)), np.nan)
        tables[:, row, column] = self._means[units].T
        return tables[:, ~np.isnan(tables[0]).any(axis=1)]


def _figures(
    grid: SampleGrid, units: _Units, curve: list[int], baseline: int | None, start: float, end: float, share: float
) -> dict[str, Any]:
    groups = [*curve, curve[0] if baseline is None else baseline]
    tokens, accuracy, least, most = units.of(groups)
    if np.isnan(accuracy).all(axis=0).any():  # the cells share no graded problem
        return {"tokens_from": start, "tokens_to": end, "cells": len(curve), "problems": 0}
    means, scores = np.nanmean(tokens, axis=0), np.nanmean(accuracy, axis=0)
    seen = _Curves.of(means[None, :-1], scores[None, :-1])
    target = share * scores[-1] if baseline is not None and scores[-1] > 0 else np.nan
    enough = np.flatnonzero(scores[:-1] >= target - 1e-12)
    found = {
        "tokens_from": start,
        "tokens_to": end,
        "area": seen.area(start, end)[0],
        "target": target,
        "tokens_needed": np.nan if np.isnan(target) else seen.reaches(np.array([target]))[0],
        "reached_by": grid.label(grid.cells[curve[enough[means[enough].argmin()]]]) if len(enough) else None,
        "cells": len(curve),
        "problems": int((~np.isnan(accuracy[:, :-1])).any(axis=1).sum()),
    }
    if grid.unshuffled[groups].any():
        return found

    # As in every interval, one imagined problem is as bad, or as good, as can be.
    extra, (spent, low, high) = _bootstrap(tokens, least, most)
    longest, shortest = spent + extra * np.nanmax(tokens, axis=0), spent + extra * np.nanmin(tokens, axis=0)
    worst, best = _Curves.of(longest[:, :-1], low[:, :-1]), _Curves.of(shortest[:, :-1], (high + extra)[:, :-1])
    found["area_low"] = min(np.quantile(worst.area(start, end), ALPHA / 2), found["area"])
    found["area_high"] = max(np.quantile(best.area(start, end), 1 - ALPHA / 2), found["area"])
    if not np.isnan(target):
        # The baseline gets that problem right where the curve gets it wrong, unless it is itself on the curve.
        own = grid.as_baseline[groups]
        behind, ahead = np.where(own, high + extra, low), np.where(own, low, high + extra)
        # Among many cells near the target, luck lifts one above it. So the upper end waits until all stay there.
        late = _Curves.of(longest[:, :-1], behind[:, :-1]).reaches(share * behind[:, -1], for_good=True)
        early = _Curves.of(shortest[:, :-1], ahead[:, :-1]).reaches(share * ahead[:, -1])
        found["tokens_needed_low"] = min(np.quantile(early, ALPHA / 2, method="lower"), found["tokens_needed"])
        found["tokens_needed_high"] = max(np.quantile(late, 1 - ALPHA / 2, method="higher"), found["tokens_needed"])
    return found


def _bootstrap(*tables: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """For each draw and group, the imagined problem's weight, and the weighted sum of each table's real problems."""
    rng = np.random.default_rng(0)
    values = np.hstack([~np.isnan(tables[0]), *map(np.nan_to_num, tables)])
    imagined, sums = rng.standard_exponential((DRAWS, 1)), np.zeros((DRAWS, values.shape[1]))
    for first in range(0, len(values), step := _WEIGHTS_AT_ONCE // DRAWS):
        some = values[first : first + step]
        sums += rng.standard_exponential((DRAWS, len(some))) @ some
    present, *totals = np.split(sums, len(tables) + 1, axis=1)
    return imagined / (present + imagined), [total / (present + imagined) for total in totals]
