"""The search for a mix: a cell for each category, with one guarantee for all problems together.

There are far too many mixes to test them all. So a third of the problems (the learning problems) puts them in an order,
from the baseline to the cheapest, and the other two thirds test them in that order until one fails. The order is fixed
before those are seen, so the whole walk has the error rate of one test, however many categories and cells there are.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pandas as pd

from thinklab.analysis.cells import first_rows_of
from thinklab.analysis.decisions.advice import Recommendation
from thinklab.analysis.decisions.selection import LEAST_SAVING, Candidates, Selection, nothing_to_lose
from thinklab.analysis.diagnostics import FEW_PROBLEMS
from thinklab.analysis.intervals import Moments, group_mean
from thinklab.analysis.price import Price, expense

_SHARE = 0.5  # of the error rate, for the mixes. The rest tests one cell for all categories, on all the problems
_LEARNING_ONE_IN = 3
_PRIOR_PROBLEMS = 2  # a category's means are shrunk towards the overall ones, as if it had this many average problems
_CAUTION = 0.5  # standard errors added to each loss, so that well-measured moves come first


@dataclass(frozen=True)
class _Trial:
    """How a mix did against the baseline, whose outputs count as right where they were cut short."""

    mix: np.ndarray
    saving: float
    loss: float
    held_out: Moments  # the losses of the problems that had no part in the order

    def worst_loss(self, alpha: float) -> float:
        return float(self.held_out.upper(1, alpha)[0]) if self.held_out.count[0] else 1.0

    def looks_safe(self, tolerance: float) -> bool:
        return bool(self.held_out.count[0] and max(self.loss, self.held_out.mean[0]) <= tolerance + 1e-12)


class MixSearch:
    """Works on matrices with a row for each sample and a column for each cell.

    `category` has a code for each trunk, and `single` is the recommendation of one cell for all.
    """

    def __init__(
        self, candidates: Candidates, category: np.ndarray, single: Recommendation, price: Price | None
    ) -> None:
        scores = self._scores = candidates.scores
        self._single, self._baseline = single, candidates.baseline
        self._selection = Selection(candidates, price, 1 - _SHARE)
        score = self._by_trunk(np.where(scores.in_baseline, scores.hopeful_score, scores.score))
        spent = self._by_trunk(expense(scores, price))

        # Only the samples that every cell has can be used, so a cell that was swept on few problems is left out.
        known = ~np.isnan(score) & ~np.isnan(score[:, [self._baseline]])
        counts = known.sum(axis=0)
        others = [group for group in candidates.groups if group != self._baseline]
        self._groups = [group for group in others if 2 * counts[group] >= max(counts[others].max(), 1)]
        self._trunks = np.flatnonzero(known[:, [self._baseline, *self._groups]].all(axis=1))
        self._loss = (score[:, [self._baseline]] - score)[self._trunks]
        self._saving = (spent[:, [self._baseline]] - spent)[self._trunks]
        self.categories, self._category = int(category.max()) + 1, category[self._trunks]

        first_rows = first_rows_of(scores.trunk)[self._trunks]
        self._problem, problems = pd.factorize(scores.problem[first_rows])
        self.problems = len(problems)
        self._weight = 1 / np.bincount(self._problem)[self._problem]  # so that each problem counts once
        self._baseline_expense = float(spent[self._trunks, self._baseline] @ self._weight) / max(self.problems, 1)
        # By a hash of the id, so that a problem stays on its side as the run grows.
        ids = np.asarray(scores.problem_ids.astype(str), object)[problems]
        self._is_learning = pd.util.hash_array(ids) % _LEARNING_ONE_IN == 0

    def order(self, families: Sequence[Sequence[int]]) -> tuple[list[np.ndarray], int]:
        """Ever cheaper mixes, by the learning problems alone, and the one family of cells that they all come from."""
        if not self._is_learning.any():
            return [], 0
        risk, saving = self._expected_effects()
        orders = [list(self._steps(risk, saving, family)) for family in families]

        def promise(family: int) -> tuple[float, float]:
            """The largest saving that looks safe, and the best saving per risk."""
            every = np.arange(self.categories)
            totals = [(risk[every, mix].sum(), saving[every, mix].sum()) for mix in orders[family]]
            safe = max((saved for lost, saved in totals if lost <= self._single.tolerance), default=0.0)
            return safe, max((saved / lost for lost, saved in totals), default=0.0)

        family = max(range(len(orders)), key=promise)
        return orders[family], family

    def choose(self, order: list[np.ndarray]) -> tuple[np.ndarray, bool]:
        """The cheapest certified mix or cell (with True), or else the cheapest that looks safe (with False)."""
        scores, selection, tolerance = self._scores, self._selection, self._single.tolerance
        too_early = scores.awaits_baseline or (scores.unfinished and self.problems < FEW_PROBLEMS)
        if too_early or nothing_to_lose(self._single.baseline_accuracy, tolerance):
            order = []
        if not scores.unfinished:
            alpha = _SHARE * scores.alpha
            passed = takewhile(lambda trial: trial.worst_loss(alpha) <= tolerance, map(self._trial, order))
            certified_cell = selection.cheapest(selection.certified(tolerance), tolerance)
            if best := self._cheapest(passed, certified_cell):
                return best.mix, True
            if certified_cell is not None:
                return self.everywhere(certified_cell), True
        plausible = takewhile(lambda trial: trial.looks_safe(tolerance), map(self._trial, order))
        single_cell = scores.cells.index(self._single.cell)
        best = self._cheapest(plausible, single_cell)
        return best.mix if best else self.everywhere(single_cell), False

    def everywhere(self, group: int) -> np.ndarray:
        """The mix that gives every category this cell."""
        return np.full(self.categories, group)

    def figures(self, mix: np.ndarray, price: Price | None) -> pd.DataFrame:
        """A row for each category: its size, and its means under the mix and at the baseline, on the same samples."""
        width = max(self.problems, 1)
        category_of_problem = np.unique(self._category * width + self._problem) // width
        columns = {
            "problems": np.bincount(category_of_problem, minlength=self.categories),
            "share": np.bincount(self._category, self._weight, self.categories) / width,
        }
        measures = {"accuracy": self._scores.score, "tokens": self._scores.tokens}
        if price:
            measures["cost"] = price.of_rows(self._scores)
        for name, values in measures.items():
            table = self._by_trunk(values)[self._trunks]
            chosen = table[np.arange(len(table)), mix[self._category]]
            weight = np.where(np.isnan(chosen), np.nan, self._weight)
            mean_weight = group_mean(weight, self._category, self.categories)
            for column, side in ((name, chosen), (f"baseline_{name}", table[:, self._baseline])):
                columns[column] = group_mean(side * weight, self._category, self.categories) / mean_weight
        return pd.DataFrame(columns)

    def _by_trunk(self, values: np.ndarray) -> np.ndarray:
        scores = self._scores
        table = np.full((scores.trunk.max() + 1, len(scores.cells)), np.nan)
        table[scores.trunk[scores.scored], scores.group[scores.scored]] = values[scores.scored]
        return table

    def _trial(self, mix: np.ndarray) -> _Trial:
        chosen = np.arange(len(self._trunks)), mix[self._category]
        loss, saving = (group_mean(table[chosen], self._problem, self.problems) for table in (self._loss, self._saving))
        held_out = loss[~self._is_learning]
        return _Trial(mix, saving.mean(), loss.mean(), Moments.of(held_out, np.zeros(len(held_out), int), 1))

    def _cheapest(self, trials: Iterable[_Trial], rival: int | None) -> _Trial | None:
        """Among those that are ever right, and clearly cheaper than the `rival` cell for all (or the baseline)."""
        to_beat = (0.0 if rival is None else self._selection.saving[rival]) + LEAST_SAVING * self._baseline_expense
        accuracy = self._single.baseline_accuracy
        choices = [trial for trial in trials if trial.saving >= to_beat and accuracy - trial.loss > 1e-12]
        return max(choices, key=lambda trial: trial.saving, default=None)

    def _expected_effects(self) -> tuple[np.ndarray, np.ndarray]:
        """By category and cell, what choosing it is likely to add to the loss of a mix, and to its saving."""
        from scipy.optimize import isotonic_regression

        learning = self._is_learning[self._problem]
        weight, category = self._weight[learning], self._category[learning]
        count = np.bincount(category, weight, self.categories)[:, None] + _PRIOR_PROBLEMS

        def shrunk_means(table: np.ndarray) -> np.ndarray:
            sums = np.zeros((self.categories, table.shape[1]))
            np.add.at(sums, category, np.nan_to_num(table[learning]) * weight[:, None])
            return (sums + _PRIOR_PROBLEMS * sums.sum(axis=0) / weight.sum()) / count

        loss, saving = shrunk_means(self._loss), shrunk_means(self._saving)
        error = np.sqrt((shrunk_means(self._loss**2) - loss**2 + 1 / count) / count)
        # Smooth the losses, so that a smaller budget does not look safer than a larger one by chance.
        for whole_chain in self._selection.chains:
            chain = [group for group in whole_chain if group in self._groups]
            if len(chain) > 1:
                for losses in loss:
                    losses[chain] = (losses[chain] + isotonic_regression(losses[chain]).x) / 2
        share = count / count.sum()
        return share * (np.maximum(loss, 0) + _CAUTION * error), share * saving

    def _steps(self, risk: np.ndarray, saving: np.ndarray, family: Sequence[int]) -> Iterator[np.ndarray]:
        """From the baseline, each step moves one category to a cheaper cell, at the least risk per saving."""
        groups = [group for group in family if group in self._groups]
        mix = self.everywhere(self._baseline)
        moves = (_moves(category, risk[category], saving[category], groups) for category in range(self.categories))
        for _, category, group in heapq.merge(*moves):
            mix[category] = group
            yield mix.copy()


def _moves(category: int, risk: np.ndarray, saving: np.ndarray, groups: list[int]) -> Iterator[tuple[float, int, int]]:
    """A category's Pareto front of cells, the safest first. Each comes with the extra risk per extra saving."""
    from scipy.optimize import isotonic_regression

    front: list[int] = []
    for group in sorted(groups, key=lambda group: (risk[group], -saving[group])):
        if saving[group] > (saving[front[-1]] if front else 0):
            front.append(group)
    if not front:
        return
    extra_risk, extra_saving = np.diff(risk[front], prepend=0), np.diff(saving[front], prepend=0)
    # A poor move may lead to a good one. Pooling the two gives both their average rate.
    rates = isotonic_regression(extra_risk / extra_saving, weights=extra_saving).x
    for rate, group in zip(rates, front, strict=True):
        yield float(rate), category, group
