"""Which cells lose no more than a tolerance, with one error rate for all the cells looked at.

Each cell is tested at its own share of the 5%, and a cell that passes hands its share on (a fallback procedure). Cells
that differ only in their thinking budget form a chain, from the largest budget down. Most of a chain's share starts at
its head and moves down a plateau. The rest is spread over all its cells, so that a dip hides nothing beyond it.

The settings of a built-in early exit form a chain too, from the latest exit down. Other settings, such as levels of
effort, are taken to have no order. Each has a chain of its own, and they split the rule's share evenly, as in Holm's
procedure.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from thinklab.analysis.cells import SampleGrid
from thinklab.analysis.intervals import ALPHA, Moments
from thinklab.analysis.price import Price, expense
from thinklab.analysis.ranking import leads_among

MAIN_SHARE = 2 / 3  # Of the error rate, for each rule's chain at its largest response budget.
HEAD_SHARE, TAIL_SHARE = 0.6, 0.1  # Of a chain's share, on top of an even split of the rest.
LEAST_SAVING = 0.01  # Of the baseline's tokens.
NEXT_TO_NOTHING = 0.05  # An accuracy.
DIP_Z = 2.0  # A cell that beats the one before it by this many standard errors lies beyond a dip.
POWER_Z = 0.8416  # The normal quantile for 80% power.
PROBLEM_COUNTS = sorted({digits * 10**power for power in range(5) for digits in range(1, 101)})


class Selection:
    """The tests of a grid's `candidates` (indices into `grid.cells`) against its baseline."""

    def __init__(
        self, grid: SampleGrid, candidates: Iterable[int], price: Price | None = None, alpha: float = ALPHA
    ) -> None:
        self.differences, self._cautious, self._alpha = grid.differences(), grid.differences(cautious=True), alpha
        tokens = grid.cost
        # Paired, so that in a partial run a cell that has met only short problems does not look cheap.
        at_baseline = grid.at_baseline(tokens)
        self.saved, self.baseline_tokens = grid.mean(at_baseline - tokens), grid.mean(at_baseline)
        self.cells = grid.cells
        spent = expense(grid, price)
        self.gain = grid.mean(grid.at_baseline(spent) - spent)
        self.cheaper = leads_among(grid, spent, range(len(grid.cells))) < 0  # at [i, j]: i is cheaper than j
        self._worthwhile = (self.saved >= LEAST_SAVING * self.baseline_tokens) & (self.gain >= 0)
        self.baseline_accuracy = grid.mean(np.where(grid.judged, grid.at_baseline(grid.correct()), np.nan))
        usable = [i for i in candidates if grid.cells[i] != grid.baseline and self.differences.count[i] > 0]
        chains: dict[tuple[str, float, str | int | None], list[int]] = {}
        ordered = set(filter(grid.has_ordered_settings, grid.mechanisms))
        for index in sorted(usable, key=lambda i: (grid.cells[i].size, grid.setting_rank(grid.cells[i])), reverse=True):
            cell = grid.cells[index]
            if cell.rule in ordered:
                chains.setdefault((cell.rule, cell.size[1], cell.thinking_budget), []).append(index)
                continue
            one_budget = len({other.thinking_budget for other in grid.cells if other.rule == cell.rule}) == 1
            chains.setdefault((cell.rule, math.inf if one_budget else cell.size[1], cell.setting), []).append(index)
        self.chains = list(chains.values())
        settings = Counter(key[:2] for key in chains)  # by rule and response budget
        main = {
            (rule, response): grid.thinks(rule) and response == max(size for other, size in settings if other == rule)
            for rule, response in settings
        }
        self._weights = np.zeros(len(self.cells))
        for key, chain in chains.items():
            lead = main[key[:2]]
            shares = np.full(len(chain), (1 - HEAD_SHARE - TAIL_SHARE) / len(chain))
            shares[0] += HEAD_SHARE
            shares[-1] += TAIL_SHARE  # Many models do well with no thinking at all.
            rivals = list(main.values()).count(lead) * settings[key[:2]]
            self._weights[chain] = shares * (MAIN_SHARE if lead else 1 - MAIN_SHARE) / rivals

    def certified(self, tolerance: float) -> set[int]:
        return self._walk(lambda alpha: -self._cautious.lower(-1, alpha) <= tolerance)

    def _trend(self, seen: Moments) -> np.ndarray:
        """The losses, pooled until they only grow between a chain's dips, so that one unlucky cell hides no plateau."""
        from scipy.optimize import isotonic_regression

        losses = -seen.mean
        for chain in self.chains:
            variance = (seen.second[chain] + 1 / seen.count[chain]) / seen.count[chain]
            recovers = np.diff(seen.mean[chain]) > DIP_Z * np.sqrt(variance[1:] + variance[:-1])
            for part in np.split(chain, np.flatnonzero(recovers) + 1):
                losses[part] = isotonic_regression(losses[part], weights=seen.count[part]).x
        return losses

    def estimated(self, tolerance: float) -> set[int]:
        """The cells that look within the tolerance, both as measured and by the trend of their chain.

        Those that do so only because the baseline was cut short count only if there is no other saving.
        """
        for seen in (self._cautious, self.differences):
            within = np.maximum(self._trend(seen), -seen.mean) <= tolerance + 1e-12
            found = {index for chain in self.chains for index in chain if within[index]}
            if self.cheapest(found, tolerance) is not None:
                break
        return found

    @property
    def savers(self) -> list[int]:
        return [index for chain in self.chains for index in chain if self._worthwhile[index]]

    def cheapest(self, indices: Iterable[int], tolerance: float) -> int | None:
        """The one that saves most, if any saves enough. Of equals, the plainest and then the one with most room.

        A cell that is never right is no advice. Nor is one that is within the tolerance only because the baseline
        has next to nothing to lose.
        """
        accuracy = self.baseline_accuracy + self.differences.mean
        telling = (accuracy > 1e-12) & (np.maximum(accuracy, self.baseline_accuracy) > min(tolerance, NEXT_TO_NOTHING))
        saving = [index for index in sorted(indices) if self._worthwhile[index] and telling[index]]

        def merit(index: int) -> tuple:
            cell = self.cells[index]
            return -self.cheaper[saving, index].sum(), round(self.gain[index], 9), cell.setting is None, cell.size

        return max(saving, key=merit, default=None)

    def least_tolerance(self, index: int | None) -> float | None:
        """The smallest tolerance, in steps of 0.001, that certifies this cell or, given None, any saving."""

        def passes(thousandths: int, tolerance: float = 0.0) -> bool:
            passed = self.certified(thousandths / 1000)
            return self.cheapest(passed if index is None else passed & {index}, tolerance) is not None

        found = bisect.bisect_left(range(1001), True, key=passes)
        return found / 1000 if found <= 1000 and passes(found, found / 1000) else None

    def problems_needed(self, index: int, tolerance: float, *, lossless: bool = False) -> int | None:
        """How many problems like these would certify the cell in about 80% of runs; None if over a million.

        The true losses are taken to be the trend or, if `lossless`, nothing.
        """
        seen = self._cautious
        mean = np.zeros(len(self.cells)) if lossless else -np.maximum(self._trend(seen), 0)  # A gain is not counted on.

        def passes(count: int) -> bool:
            unlucky = np.maximum(mean - POWER_Z * np.sqrt(seen.second / count), -1)
            future = Moments(np.full(len(mean), count), unlucky, seen.second, seen.third)
            return index in self._walk(lambda alpha: -future.lower(-1, alpha) <= tolerance)

        counts = [count for count in PROBLEM_COUNTS if count > seen.count[index]]
        found = bisect.bisect_left(counts, True, key=passes)
        return counts[found] if found < len(counts) else None

    def _walk(self, test: Callable[[np.ndarray], np.ndarray]) -> set[int]:
        """The cells that pass, where `test` says which do at the error rate given to each.

        The open cells' rates add up to 5% and only ever grow, which is what keeps the chance of any error at 5%.
        """
        passed: set[int] = set()
        while True:
            weights = np.zeros(len(self.cells))
            for chain in self.chains:
                handed = 0.0
                for index in chain:
                    handed += self._weights[index]
                    if index not in passed:
                        weights[index], handed = handed, 0.0
            if not weights.any():
                return passed
            new = np.flatnonzero((weights > 0) & test(self._alpha * weights / weights.sum()))
            if not len(new):
                return passed
            passed.update(new.tolist())
