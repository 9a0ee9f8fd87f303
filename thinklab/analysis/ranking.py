"""Ranks cells two at a time, on the problems that both have. Other problems may be easier or shorter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from thinklab.analysis.cells import Groups, SampleGrid


def leads(table: np.ndarray) -> np.ndarray:
    """From a [problem, cell] table: at [i, j], the mean of cell i minus cell j. Missing if they share no problem."""
    known = (~np.isnan(table)).astype(float)
    sums = np.nan_to_num(table).T @ known
    with np.errstate(invalid="ignore"):
        return (sums - sums.T) / (known.T @ known)


def leads_among(grid: SampleGrid, values: np.ndarray, groups: Groups) -> np.ndarray:
    """`leads` for a value per row. Rounded, so that equal means summed in another order still tie."""
    return leads(grid.by_problem(grid.per_unit(values), groups)).round(9)


def is_ragged(grid: SampleGrid) -> bool:
    """Whether some cells of one category are scored on different problems."""
    category = categories(grid.keys[grid.by])[grid.unit_group]
    scored = np.bincount(grid.unit[grid.scored], minlength=len(category)) > 0
    units = pd.DataFrame({"category": category, "cell": grid.unit_group, "problem": grid.unit_problem})[scored]
    sizes = units.groupby("category").nunique()
    return bool((sizes["cell"] * sizes["problem"]).sum() != len(units))


def categories(by: pd.DataFrame) -> np.ndarray:
    """A code for each row's values."""
    if not by.shape[1]:
        return np.zeros(len(by), int)
    return by.astype(str).groupby(list(by), dropna=False).ngroup().to_numpy()


def paired_front(datasets: Sequence[tuple[SampleGrid, np.ndarray]], category: np.ndarray) -> np.ndarray:
    """Marks the cells that no other of their category beats, on average over the datasets.

    Each dataset comes with the groups that those cells are in its grid.
    """
    units = [(grid, grid.per_unit(grid.correct()), grid.per_unit(grid.cost), groups) for grid, groups in datasets]
    front = np.zeros(len(category), bool)
    for rows in pd.Series(category).groupby(category).indices.values():
        found = [[leads(grid.by_problem(each, groups[rows])) for each in own] for grid, *own, groups in units]
        gain, cost = np.mean(found, axis=0).round(9)
        beats = (gain >= 0) & (cost <= 0) & (gain > cost)
        front[rows] = ~beats.any(axis=0) & ~np.isnan(gain.diagonal())
    return front
