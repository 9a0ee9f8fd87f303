"""Which cells lose no more than a tolerance, with one error rate for all the cells looked at.

Cells that differ only in their thinking budget form a chain, tested from the largest budget down until one fails. A
chain can err only at its first bad cell, so its length costs nothing. Several chains share the 5%, and one that passes
to its end hands its share to the rest (Holm's step-down, with weights).
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from thinklab.analysis.cells import SampleGrid
from thinklab.analysis.intervals import ALPHA, Moments

MAIN_SHARE = 2 / 3  # Of the error rate, for each rule's chain at its largest response budget.
POWER_Z = 0.8416  # The normal quantile for 80% power.
PROBLEM_COUNTS = sorted({digits * 10**power for power in range(5) for digits in range(1, 101)})


class Selection:
    """The tests of a grid's `candidates` (indices into `grid.cells`) against its baseline."""

    def __init__(self, grid: SampleGrid, candidates: Iterable[int]) -> None:
        self.differences = grid.differences()
        tokens = grid.numbers("total_tokens")
        # Paired, so that in a partial run a cell that has met only short problems does not look cheap.
        self.saved = grid.mean(grid.at_baseline(tokens) - tokens)
        self.cells = grid.cells
        usable = [i for i in candidates if grid.cells[i] != grid.baseline and self.differences.count[i] > 0]
        chains: dict[tuple[str, float], list[int]] = {}
        for index in sorted(usable, key=lambda i: grid.cells[i].size, reverse=True):
            cell = grid.cells[index]
            one_budget = len({other.thinking_budget for other in grid.cells if other.rule == cell.rule}) == 1
            chains.setdefault((cell.rule, math.inf if one_budget else cell.size[1]), []).append(index)
        self.chains = list(chains.values())
        main = [
            grid.thinks(rule) and response == max(size for other, size in chains if other == rule)
            for rule, response in chains
        ]
        self.weights = np.array([(MAIN_SHARE if lead else 1 - MAIN_SHARE) / main.count(lead) for lead in main])

    def certified(self, tolerance: float) -> set[int]:
        return self._walk(lambda alpha: -self.differences.lower(-1, alpha) <= tolerance)

    @cached_property
    def trend(self) -> np.ndarray:
        """The losses, pooled until they only grow down each chain, so that one unlucky cell hides no plateau."""
        from scipy.optimize import isotonic_regression

        losses = -self.differences.mean
        for chain in self.chains:
            losses[chain] = isotonic_regression(losses[chain], weights=self.differences.count[chain]).x
        return losses

    def estimated(self, tolerance: float) -> set[int]:
        """The cells that look within the tolerance, both as measured and by the trend of their chain."""
        within = np.maximum(self.trend, -self.differences.mean) <= tolerance + 1e-12
        return {index for chain in self.chains for index in chain if within[index]}

    def undecided(self, tolerance: float) -> int | None:
        """The cut that is nearest to being certified, unless the data show that it loses too much."""
        nearest = self.cheapest(self.certified(self.least_tolerance(None) or 0.0))
        return nearest if nearest is not None and -self.differences.upper(1, ALPHA)[nearest] <= tolerance else None

    def cheapest(self, indices: Iterable[int]) -> int | None:
        """The one that saves most, if any saves at all. Of equals, the one with most room."""
        saving = [index for index in sorted(indices) if self.saved[index] > 1e-9]
        return max(saving, key=lambda i: (round(self.saved[i], 9), self.cells[i].size), default=None)

    def least_tolerance(self, index: int | None) -> float | None:
        """The smallest tolerance, in steps of 0.001, that certifies this cell or, given None, any saving."""

        def passes(thousandths: int) -> bool:
            passed = self.certified(thousandths / 1000)
            return index in passed if index is not None else self.cheapest(passed) is not None

        found = bisect.bisect_left(range(1001), True, key=passes)
        return found / 1000 if found <= 1000 else None

    def problems_needed(self, index: int, tolerance: float, *, lossless: bool = False) -> int | None:
        """How many problems like these would certify the cell in about 80% of runs; None if over a million.

        The true losses are taken to be the trend or, if `lossless`, nothing.
        """
        seen = self.differences
        mean = np.zeros(len(self.cells)) if lossless else -np.maximum(self.trend, 0)  # A gain is not counted on.

        def passes(count: int) -> bool:
            unlucky = np.maximum(mean - POWER_Z * np.sqrt(seen.second / count), -1)
            future = Moments(np.full(len(mean), count), unlucky, seen.second, seen.third)
            return index in self._walk(lambda alpha: -future.lower(-1, alpha) <= tolerance)

        counts = [count for count in PROBLEM_COUNTS if count > seen.count[index]]
        found = bisect.bisect_left(counts, True, key=passes)
        return counts[found] if found < len(counts) else None

    def _walk(self, test: Callable[[np.ndarray], np.ndarray]) -> set[int]:
        """The cells reached, where `test` says which cells pass at the error rate given to each."""
        passed: set[int] = set()
        remaining = list(range(len(self.chains)))
        while remaining:
            alpha = np.full(len(self.cells), ALPHA)
            for number in remaining:
                alpha[self.chains[number]] = ALPHA * self.weights[number] / self.weights[remaining].sum()
            passes = test(alpha)
            for number in remaining:
                chain = self.chains[number]
                passed.update(chain[: np.cumprod(passes[chain]).sum()])
            unfinished = [number for number in remaining if self.chains[number][-1] not in passed]
            if unfinished == remaining:
                break
            remaining = unfinished
        return passed
