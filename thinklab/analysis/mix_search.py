"""The search for a cell for each category, with one guarantee for all problems together.

There are far too many mixes to test them all. So a third of the problems puts them in an order, from the baseline to
the cheapest, and the other two thirds test them in that order until one fails. The order is fixed before those are
seen, so the whole walk has the error rate of a single test, however many categories and cells there are.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from thinklab.analysis.cells import SampleGrid
from thinklab.analysis.intervals import Moments, group_mean

LEARNING_ONE_IN = 3
BORROWED = 2  # A category's losses are drawn towards those of all, as if by this many more problems.
CAUTION = 0.5  # Standard errors that are added to a loss, so that what is well known goes first.


@dataclass(frozen=True)
class Outcome:
    """Of a mix, against the baseline, whose rows count as right where they were cut short."""

    mix: np.ndarray  # for each category, the index of its cell
    gain: float
    loss: float
    tested: Moments  # the losses of the problems that had no part in the order

    def bound(self, alpha: float) -> float:
        return float(self.tested.upper(1, alpha)[0]) if self.tested.count[0] else 1.0


class MixSearch:
    """Works on tables with a row for each sample and a column for each cell. `category` has a code for each sample."""

    def __init__(self, grid: SampleGrid, category: np.ndarray, expense: np.ndarray, candidates: Sequence[int]) -> None:
        assert grid.baseline is not None
        self._grid, self.baseline = grid, grid.cells.index(grid.baseline)
        right = self.by_sample(np.where(grid.cut_short & grid.in_baseline, 1.0, grid.correct()))
        spent = self.by_sample(expense)
        known = ~np.isnan(right) & ~np.isnan(right[:, [self.baseline]])
        # A cell that was swept on a few problems only would leave few for all the others.
        counts = known.sum(axis=0)
        others = [index for index in candidates if index != self.baseline]
        self.cells = [index for index in others if 2 * counts[index] >= max(counts[others].max(), 1)]
        self.samples = np.flatnonzero(known[:, [self.baseline, *self.cells]].all(axis=1))
        self.categories, self.category = int(category.max()) + 1, category[self.samples]
        self._loss, self._gain = ((each[:, [self.baseline]] - each)[self.samples] for each in (right, spent))

        first_row = np.unique(grid.trunk, return_index=True)[1][self.samples]
        self.problem, problems = pd.factorize(grid.problem[first_row])
        self.problems = len(problems)
        self.weight = 1 / np.bincount(self.problem)[self.problem]
        self.baseline_expense = float(spent[self.samples, self.baseline] @ self.weight) / max(self.problems, 1)
        # By the id alone, so that a problem stays on its side as the run grows.
        names = np.asarray(grid.problem_ids.astype(str), object)[problems]
        self._learns = pd.util.hash_array(names) % LEARNING_ONE_IN == 0

    def by_sample(self, values: np.ndarray) -> np.ndarray:
        grid = self._grid
        table = np.full((grid.trunk.max() + 1, len(grid.cells)), np.nan)
        table[grid.trunk[grid.scored], grid.group[grid.scored]] = values[grid.scored]
        return table

    def outcome(self, mix: np.ndarray) -> Outcome:
        chosen = np.arange(len(self.samples)), mix[self.category]
        loss, gain = (group_mean(table[chosen], self.problem, self.problems) for table in (self._loss, self._gain))
        tested = loss[~self._learns]
        return Outcome(mix, gain.mean(), loss.mean(), Moments.of(tested, np.zeros(len(tested), int), 1))

    def order(
        self, families: Sequence[Sequence[int]], chains: Sequence[Sequence[int]], tolerance: float
    ) -> tuple[list[np.ndarray], int]:
        """Ever cheaper mixes, by the learning problems alone, and the family of cells that they all come from."""
        if not self._learns.any():
            return [], 0
        risk, gain = self._learnt(chains)
        orders = [list(self._steps(risk, gain, [i for i in family if i in self.cells])) for family in families]

        def promise(order: list[np.ndarray]) -> tuple[float, float]:
            totals = [(risk[range(len(mix)), mix].sum(), gain[range(len(mix)), mix].sum()) for mix in order]
            safe = max((saved for lost, saved in totals if lost <= tolerance), default=0.0)
            return safe, max((saved / lost for lost, saved in totals), default=0.0)

        family = max(range(len(orders)), key=lambda number: promise(orders[number]))
        return orders[family], family

    def _learnt(self, chains: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        """What each cell in each category is likely to add to the loss of a mix, and to its gain."""
        from scipy.optimize import isotonic_regression

        learning = self._learns[self.problem]
        weight, category = self.weight[learning], self.category[learning]
        count = np.bincount(category, weight, self.categories)[:, None] + BORROWED

        def means(table: np.ndarray) -> np.ndarray:
            sums = np.zeros((self.categories, table.shape[1]))
            np.add.at(sums, category, np.nan_to_num(table[learning]) * weight[:, None])
            return (sums + BORROWED * sums.sum(axis=0) / weight.sum()) / count

        loss, gain = means(self._loss), means(self._gain)
        error = np.sqrt((means(self._loss**2) - loss**2 + 1 / count) / count)
        for chain in ([index for index in whole if index in self.cells] for whole in chains):
            for own in loss if len(chain) > 1 else ():  # a lucky cell should not come before its unlucky betters
                own[chain] = (own[chain] + isotonic_regression(own[chain]).x) / 2
        share = count / count.sum()
        return share * (np.maximum(loss, 0) + CAUTION * error), share * gain

    def _steps(self, risk: np.ndarray, gain: np.ndarray, cells: list[int]) -> Iterator[np.ndarray]:
        """Each moves one category to a cheaper cell, where that risks least for what it gains."""
        mix = np.full(self.categories, self.baseline)
        moves = (_moves(category, risk[category], gain[category], cells) for category in range(self.categories))
        for _, category, cell in heapq.merge(*moves):
            mix[category] = cell
            yield mix.copy()


def _moves(category: int, risk: np.ndarray, gain: np.ndarray, cells: list[int]) -> Iterator[tuple[float, int, int]]:
    """A category's cells that no other beats, dearest first, each with the risk per gain of going on that way."""
    from scipy.optimize import isotonic_regression

    front: list[int] = []
    for cell in sorted(cells, key=lambda cell: (risk[cell], -gain[cell])):
        if gain[cell] > (gain[front[-1]] if front else 0):
            front.append(cell)
    if front:
        risks, gains = (np.diff(values[front], prepend=0) for values in (risk, gain))
        rates = isotonic_regression(risks / gains, weights=gains).x  # a poor step may lead to a good one
        yield from ((float(rate), category, cell) for rate, cell in zip(rates, front, strict=True))
