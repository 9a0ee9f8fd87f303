"""The 95% interval of a macro average: the plain mean of several datasets' mean scores.

Each dataset gets the bootstrap of `intervals.py`, with an imagined worst problem of its own, and an end of the interval
is a quantile of the mean of those bootstraps. With one dataset that is the dataset's own interval.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from thinklab.analysis.intervals import ALPHA, Moments


def average_interval(
    least: Sequence[Moments], most: Sequence[Moments], worst: float, *, independent: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """The two ends for each group, from each dataset's scores: `least` for the lower end and `most` for the upper.

    Datasets that share problems are not `independent`, and get the mean of bounds that all hold at once.
    """
    mirrored = [Moments(part.count, -part.mean, part.second, -part.third) for part in most]
    return average_lower(least, worst, ALPHA / 2, independent), 0.0 - average_lower(
        mirrored, -1.0, ALPHA / 2, independent
    )


def average_lower(parts: Sequence[Moments], worst: float, alpha: float, independent: bool) -> np.ndarray:
    if not independent:
        return np.mean([part.lower(worst, alpha / len(parts)) for part in parts], axis=0)
    padded = [part.with_one_more(worst) for part in parts]
    # The cumulants of independent bootstraps add. One sample with those same cumulants then stands in for them all.
    variance = np.sum([part.second / (part.count + 1) for part in padded], axis=0) / len(parts) ** 2
    skew = np.sum([part.third / (part.count + 1) / (part.count + 2) for part in padded], axis=0) / len(parts) ** 3
    count = len(parts) ** 2 / np.sum([1 / part.count for part in padded], axis=0)
    mean = np.mean([part.mean for part in padded], axis=0)
    pooled = Moments(count, mean, variance * (count + 1), skew * (count + 1) * (count + 2))
    return np.clip(pooled.quantile(alpha), worst, np.mean([part.mean for part in parts], axis=0))
