"""Confidence bounds for the mean of a bounded score, one score per problem.

A bound is a quantile of the Bayesian bootstrap of the scores plus one imagined problem with the worst score possible
(Gaffke's bound). The imagined problem stands for whatever the dataset was too small to show, so a bound keeps its
distance when every score is the same. On scores of 0 and 1 it is the Clopper-Pearson bound.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

ALPHA = 0.05
_FEW = 30  # problems


@dataclass(frozen=True)
class Moments:
    """The number, mean and second and third central moments of the scores in each of several groups."""

    count: np.ndarray
    mean: np.ndarray
    second: np.ndarray
    third: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, group: np.ndarray, groups: int) -> Moments:
        """Missing scores are left out, and a group with none has a missing mean."""
        known = ~np.isnan(scores)
        scores, group = scores[known], group[known]
        mean = group_mean(scores, group, groups)
        deviation = scores - mean[group]
        squared = deviation * deviation
        return cls(
            np.bincount(group, minlength=groups),
            mean,
            group_mean(squared, group, groups),
            group_mean(squared * deviation, group, groups),
        )

    def lower(self, worst: float | np.ndarray, alpha: ArrayLike) -> np.ndarray:
        """The bound that the true mean falls below with probability `alpha`, for scores of at least `worst`."""
        return np.clip(self.with_one_more(worst).quantile(alpha), worst, self.mean)

    def with_one_more(self, worst: float | np.ndarray) -> Moments:
        count = self.count + 1.0
        shift = (self.mean - worst) / count
        mean = self.mean - shift
        second = (self.count * (self.second + shift**2) + (worst - mean) ** 2) / count
        third = (self.count * (self.third + 3 * self.second * shift + shift**3) + (worst - mean) ** 3) / count
        return Moments(count, mean, second, third)

    def quantile(self, alpha: ArrayLike) -> np.ndarray:
        """Of the Bayesian bootstrap of the mean."""
        from scipy.special import betaincinv

        count, mean, second, third = self.count, self.mean, self.second, self.third
        # Two values with these three moments stand in for the scores. Their bootstrap is a scaled beta distribution
        # with the same three moments as the real one, so nothing need be drawn.
        with np.errstate(divide="ignore", invalid="ignore"):
            lean = third / second
            span = np.sqrt(lean**2 + 4 * second)
            high = (1 - lean / span) / 2
            bound = mean + span * (betaincinv(count * high, count * (1 - high), alpha) - high)
        return np.where(second > 1e-18, bound, mean)

    def take(self, groups: np.ndarray) -> Moments:
        return Moments(self.count[groups], self.mean[groups], self.second[groups], self.third[groups])

    def upper(self, best: float | np.ndarray, alpha: ArrayLike) -> np.ndarray:
        return 0.0 - Moments(self.count, -self.mean, self.second, -self.third).lower(-best, alpha)

    def interval(self, worst: float = 0.0, best: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """The two-sided 95% interval."""
        return self.lower(worst, ALPHA / 2), self.upper(best, ALPHA / 2)


def open_interval(scores: np.ndarray, group: np.ndarray, groups: int, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Two bounds, each one-sided at `alpha`, for scores that have no worst value, such as lengths.

    The imagined problem lies as far from the mean as the farthest real one does, on whichever side is being bounded.
    Few problems show little of a long tail, so it lies farther out the fewer they are. One problem gives no bound.
    """
    seen, known = Moments.of(scores, group, groups), ~np.isnan(scores)
    reach = np.zeros(groups)
    np.maximum.at(reach, group[known], np.abs(scores - seen.mean[group])[known])
    reach = np.where(seen.count > 1, reach * (1 + _FEW / np.maximum(seen.count, 1)), np.nan)
    return seen.lower(seen.mean - reach, alpha), seen.upper(seen.mean + reach, alpha)


def group_mean(values: np.ndarray, group: np.ndarray, groups: int) -> np.ndarray:
    """The mean of each group's values, leaving out missing ones; missing where a group has none."""
    known = ~np.isnan(values)
    if not known.all():
        values, group = values[known], group[known]
    with np.errstate(invalid="ignore"):
        return np.bincount(group, values, groups) / np.bincount(group, minlength=groups)
