"""Confidence bounds for the mean of a bounded score, one score per problem.

A bound is a quantile of the Bayesian bootstrap of the scores plus one imagined problem with the worst score possible
(Gaffke's bound). The imagined problem stands for whatever the dataset was too small to show, so a bound keeps its
distance when every score is the same. On scores of 0 and 1 it is the Clopper-Pearson bound.

A grader may fail more often on some responses than on others, so ungraded rows cannot just be ignored. A score is
therefore a range. The lower end of an interval takes the bottom of each range, and the upper end takes the top.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

ALPHA = 0.05
_FEW = 30  # problems
_FAR_TAIL = 0.005  # the error rate down to which three moments are enough
_POWER_Z = 0.8416  # the normal quantile for 80% power
_SAMPLE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_PROBLEM_COUNTS = sorted({digits * 10**power for power in range(5) for digits in range(1, 101)})


@dataclass(frozen=True)
class Moments:
    """The number, mean and second to fourth central moments of the scores in each of several groups."""

    count: np.ndarray
    mean: np.ndarray
    second: np.ndarray
    third: np.ndarray
    fourth: np.ndarray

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
            group_mean(squared * squared, group, groups),
        )

    def lower(self, worst: float | np.ndarray, alpha: ArrayLike) -> np.ndarray:
        """The bound that the true mean falls below with probability `alpha`, for scores of at least `worst`."""
        scores = self.with_one_more(worst)
        return np.clip(scores.quantile(alpha) - scores._far_tail(alpha), worst, self.mean)

    def _far_tail(self, alpha: ArrayLike) -> np.ndarray:
        """How far the `quantile` falls short at the tiny error rates that many cells and looks leave to each test.

        Its two values miss a rare loss among gains. This is the Cornish-Fisher term for the fourth moment they lack.
        """
        from scipy.special import ndtri

        z, start = -ndtri(np.clip(alpha, 1e-300, _FAR_TAIL)), -ndtri(_FAR_TAIL)
        with np.errstate(divide="ignore", invalid="ignore"):
            lacking = np.maximum(self.fourth / self.second**2 - self.third**2 / self.second**3 - 1, 0)
            errors = lacking / (4 * self.count) * (z**3 - 3 * z - (start**3 - 3 * start))
            return np.where(self.second > 1e-18, errors * np.sqrt(self.second / self.count), 0.0)

    def with_one_more(self, worst: float | np.ndarray) -> Moments:
        count = self.count + 1.0
        shift = (self.mean - worst) / count
        mean = self.mean - shift
        second = (self.count * (self.second + shift**2) + (worst - mean) ** 2) / count
        third = (self.count * (self.third + 3 * self.second * shift + shift**3) + (worst - mean) ** 3) / count
        moved = self.fourth + 4 * self.third * shift + 6 * self.second * shift**2 + shift**4
        return Moments(count, mean, second, third, (self.count * moved + (worst - mean) ** 4) / count)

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

    def less_noisy(self, noise: np.ndarray, factor: float | np.ndarray) -> Moments:
        """With `factor` times the samples of each problem. `noise` is the part of `second` that samples cause.

        Where that is not known, it is taken to be all.
        """
        second = self.second - np.fmin(noise, self.second) * (1 - 1 / factor)
        shrunk = np.divide(second, self.second, out=np.ones(len(second)), where=self.second > 0)
        return Moments(self.count, self.mean, second, self.third * shrunk**2, self.fourth * shrunk**3)

    def take(self, groups: np.ndarray) -> Moments:
        return Moments(*(values[groups] for values in vars(self).values()))

    def negated(self) -> Moments:
        return replace(self, mean=-self.mean, third=-self.third)

    def upper(self, best: float | np.ndarray, alpha: ArrayLike) -> np.ndarray:
        return 0.0 - self.negated().lower(-best, alpha)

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


def sample_noise(values: np.ndarray, problem: np.ndarray, problems: int) -> np.ndarray:
    """The variance that the scatter of its samples gives each problem's mean. NaN where it has only one."""
    scatter = Moments.of(values, problem, problems)
    return scatter.second / np.where(scatter.count > 1, scatter.count - 1, np.nan)


@dataclass(frozen=True)
class ScoreRange:
    """Scores as measured (NaN if unknown), with the least and the most that they could turn out to be."""

    value: np.ndarray
    least: np.ndarray
    most: np.ndarray

    @classmethod
    def exact(cls, value: np.ndarray) -> ScoreRange:
        return cls(value, value, value)

    @property
    def is_exact(self) -> bool:
        """True in a fully graded run, which saves two thirds of the work."""
        return self.least is self.value and self.most is self.value

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> ScoreRange:
        """`function` must keep the order of scores, as selecting and averaging do."""
        if self.is_exact:
            return self.exact(function(self.value))
        return ScoreRange(function(self.value), function(self.least), function(self.most))

    def __getitem__(self, index: np.ndarray | tuple[slice, int]) -> ScoreRange:
        return self.map(lambda scores: scores[index])

    def __sub__(self, other: ScoreRange) -> ScoreRange:
        """The paired differences. Each is least where this score is at its least and the other at its most."""
        if self.is_exact and other.is_exact:
            return self.exact(self.value - other.value)
        return ScoreRange(self.value - other.value, self.least - other.most, self.most - other.least)


@dataclass(frozen=True)
class MeanScore:
    """Each group's mean of one score per problem: an accuracy (`worst` is 0) or a paired difference (`worst` is -1)."""

    measured: Moments
    least: Moments
    most: Moments
    is_random: np.ndarray  # for each group, whether its problems are a random sample. If not, it has no interval
    worst: float
    best: float = 1.0

    @classmethod
    def of(cls, scores: ScoreRange, group: np.ndarray, is_random: np.ndarray, worst: float) -> MeanScore:
        measured = Moments.of(scores.value, group, len(is_random))
        if scores.is_exact:
            return cls(measured, measured, measured, is_random, worst)
        least, most = (Moments.of(end, group, len(is_random)) for end in (scores.least, scores.most))
        # An interpolated score can leave the usual range, and the imagined problem must be at least as extreme.
        worst, best = np.nanmin(scores.least, initial=worst), np.nanmax(scores.most, initial=1.0)
        return cls(measured, least, most, is_random, worst, best)

    @property
    def mean(self) -> np.ndarray:
        return self.measured.mean

    @property
    def count(self) -> np.ndarray:
        """The number of problems behind each mean."""
        return self.measured.count

    @property
    def has_interval(self) -> np.ndarray:
        return self.is_random & (self.count > 0)

    def bounds(self, alpha: float = ALPHA / 2) -> np.ndarray:
        """The lower and the upper bounds, each one-sided at `alpha`. The default is the 95% interval."""
        ends = self.least.lower(self.worst, alpha), self.most.upper(self.best, alpha)
        return np.where(self.has_interval, ends, np.nan)

    def take(self, groups: np.ndarray) -> MeanScore:
        measured, least, most = (moments.take(groups) for moments in (self.measured, self.least, self.most))
        return replace(self, measured=measured, least=least, most=most, is_random=self.is_random[groups])


def macro_bounds(datasets: Sequence[MeanScore], alpha: float = ALPHA / 2, *, independent: bool = True) -> np.ndarray:
    """`MeanScore.bounds` for the plain mean over datasets, whose estimates list the same groups.

    Each dataset is bootstrapped with an imagined problem of its own, and a bound is a quantile of the mean of those
    bootstraps. Datasets that share problems are not `independent`: they split `alpha`, and their bounds are averaged.
    """
    worst, best = min(dataset.worst for dataset in datasets), max(dataset.best for dataset in datasets)
    if not independent:
        share = alpha / len(datasets)
        return np.mean([replace(dataset, worst=worst, best=best).bounds(share) for dataset in datasets], axis=0)
    low = _macro_lower([dataset.least for dataset in datasets], worst, alpha)
    high = 0.0 - _macro_lower([dataset.most.negated() for dataset in datasets], -best, alpha)
    return np.where(np.all([dataset.has_interval for dataset in datasets], axis=0), (low, high), np.nan)


def _macro_lower(datasets: Sequence[Moments], worst: float, alpha: float) -> np.ndarray:
    padded, size = [dataset.with_one_more(worst) for dataset in datasets], len(datasets)
    # The cumulants of independent bootstraps add. One sample with those same cumulants then stands in for them all.
    variance = np.sum([part.second / (part.count + 1) for part in padded], axis=0) / size**2
    skew = np.sum([part.third / (part.count + 1) / (part.count + 2) for part in padded], axis=0) / size**3
    count = size**2 / np.sum([1 / part.count for part in padded], axis=0)
    mean = np.mean([part.mean for part in padded], axis=0)
    pooled = Moments(count, mean, variance * (count + 1), skew * (count + 1) * (count + 2), count * np.nan)
    return np.clip(pooled.quantile(alpha), worst, np.mean([dataset.mean for dataset in datasets], axis=0))


def problems_needed(
    differences: Moments, true_mean: np.ndarray, passes: Callable[[Moments], bool], *, more_than: int
) -> int | None:
    """The round number of problems with which a test would pass in about 80% of runs. None if over a million.

    The new problems' differences are taken to scatter around `true_mean` as the measured `differences` do.
    """

    def passes_with(count: int) -> bool:
        return passes(_unlucky(replace(differences, count=np.full(len(true_mean), count)), true_mean))

    counts = [count for count in _PROBLEM_COUNTS if count > more_than]
    first = bisect.bisect_left(counts, True, key=passes_with)
    return counts[first] if first < len(counts) else None


def samples_needed(
    differences: Moments, noise: np.ndarray, true_mean: np.ndarray, passes: Callable[[Moments], bool], *, now: int
) -> int | None:
    """The same for samples of each of the present problems, which have `now`. None if even 32 would not do."""
    counts = (count for count in _SAMPLE_COUNTS if count > now)
    return next((n for n in counts if passes(_unlucky(differences.less_noisy(noise, n / now), true_mean))), None)


def _unlucky(differences: Moments, true_mean: np.ndarray) -> Moments:
    error = np.sqrt(differences.second / differences.count)
    return replace(differences, mean=np.maximum(true_mean - _POWER_Z * error, -1))
