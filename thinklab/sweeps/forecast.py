"""The time that a sweep has left.

Counting finished samples misleads: a batch finishes nothing for a long time, then its short samples all at once, and
its last long ones run almost alone. So the rest of the sweep is played through many times, with lengths like those
seen.

A sample's length is counted in steps, in each of which every output under way gains a token. A server does not show its
steps, so there a second stands for one.
"""

import math
from array import array
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from thinklab.sweeps.lengths import Lengths
from thinklab.sweeps.pace import Pace, Work

_GUESSES = 100
_FEWEST_FINISHED = 3
_PLAYED_BATCHES = 3  # at the end of the queue. The samples before them count by their mean.
_DRIFT = 0.12  # of the machine's speed, in log units
_SHARES = (0.1, 0.5, 0.9)


class TimeLeft(NamedTuple):
    """In seconds. The truth should lie between `low` and `high` about four times in five."""

    low: float
    likely: float
    high: float

    def __str__(self) -> str:
        (low, low_unit), (high, unit) = _rounded(self.low), _rounded(self.high)
        if self.high < 1.4 * self.low or self.high <= 10 or (low, low_unit) == (high, unit):
            return "about {:g} {} left".format(*_rounded(self.likely))
        return f"{low:g}{'' if low_unit == unit else f' {low_unit}'} to {high:g} {unit} left"


class Forecast:
    """For `samples` samples, none of which should take more than `longest` steps. Times are seconds since the start."""

    def __init__(self, samples: int, longest: float = math.inf) -> None:
        self._waiting, self._longest = samples, longest
        self._open: dict[Hashable, tuple[float, int]] = {}  # the step at which each began, and its head start
        self._began, self._ended, self._heads = array("d"), array("d"), array("d")  # of the finished ones
        self._births = 0.0  # the sum of the steps at which the open ones were of age 0
        self._pace = Pace()
        self._by_seconds = False
        self._made: tuple[float, TimeLeft] | None = None

    def begin(self, key: Hashable, head_start: int = 0) -> None:
        """`head_start` is the number of steps that an interrupted call has already taken for this sample."""
        self._open[key] = self._pace.total.steps, head_start
        self._births += self._pace.total.steps - head_start
        self._waiting -= 1

    def advance(self, seconds: float, steps: float | None, tokens: int, finished: Iterable[Hashable]) -> None:
        """`steps` and `tokens` are those since the last call."""
        was, going, self._by_seconds = self._pace.total, len(self._open), steps is None
        steps = seconds - was.seconds if steps is None else steps
        context = steps * (going * (was.steps + steps / 2) - self._births)
        self._pace.note(
            Work(seconds, was.steps + steps, was.tokens + tokens, was.context + context, was.load + steps * going)
        )
        for key in finished:
            began, head_start = self._open.pop(key)
            self._births -= began - head_start
            self._began.append(began)
            self._ended.append(self._pace.total.steps)
            self._heads.append(head_start)

    @property
    def tokens_per_second(self) -> float:
        """Of late, or of all the time once the sweep is over."""
        span = self._pace.recent(0.25) if self._open or self._waiting else self._pace.total
        return span.tokens / max(span.seconds, 1e-3)

    def time_left(self) -> TimeLeft | None:
        """None while there is too little to go by. It is worked out afresh now and then, and counts down between."""
        now = self._pace.total.seconds
        if self._made is None or now - self._made[0] > max(1.0, min(now, self._made[1].low) / 30):
            self._made = (now, found) if (found := self._play()) else None
        return self._made and TimeLeft(*(max(each - now + self._made[0], 0.0) for each in self._made[1]))

    def _ages(self) -> tuple[np.ndarray, np.ndarray] | None:
        """When each sample was first and last seen, the finished ones first."""
        done, going = len(self._ended), np.reshape(list(self._open.values()), (-1, 2))
        began, heads = np.append(self._began, going[:, 0]), np.append(self._heads, going[:, 1])
        lasted = np.append(self._ended, np.full(len(going), self._pace.total.steps)) - began
        if not self._by_seconds:
            return heads, heads + lasted
        # The first samples also waited for the server to warm up. Later ones show how much of their time that was.
        first = began < self._ended[0]
        later = lasted[:done][~first[:done]]
        if len(later) < _FEWEST_FINISHED and self._waiting:
            return None
        warming = max(self._ended[0] - later.min(initial=math.inf), 0.0)
        return np.zeros(len(began)), np.maximum(lasted - first * np.maximum(warming - began, 0), 0)

    def _play(self) -> TimeLeft | None:
        done = len(self._ended)
        if done < _FEWEST_FINISHED or not (ages := self._ages()) or not (reached := ages[1])[:done].any():
            return None
        if not self._pace.recent(0.1).load:
            return None
        random = np.random.default_rng(0)  # the same luck each time, so that the figure moves only with the evidence
        lengths = Lengths(
            ages[0], reached, np.arange(len(reached)) < done, _GUESSES, random, in_tokens=not self._by_seconds
        )
        going = reached[done:]
        longest = math.inf if self._by_seconds else max(self._longest, reached[:done].max(), 1.02 * reached.max())
        ends = np.maximum(np.minimum(lengths.draw(going), longest) - going, 0)
        share = 0.5 if self._waiting else 0.1
        recent = self._pace.recent(share)
        batch = max(recent.load / recent.steps, 1)
        load, context = ends.sum(axis=1), (ends * (going + ends / 2)).sum(axis=1)
        # A young sample has forks beside its trunk, and an old one has only the trunk.
        tokens = load * (1 + max(recent.tokens / recent.load - 1, 0) * random.uniform(0, 0.8, _GUESSES))
        if self._waiting:
            played = min(self._waiting, _PLAYED_BATCHES * round(batch))
            new = np.minimum(lengths.draw(np.zeros(max(played, 200))), longest)
            mean = new.mean(axis=1)
            load += self._waiting * mean
            tokens += self._waiting * mean * self._pace.total.tokens / self._pace.total.load
            context += self._waiting * (new**2).mean(axis=1) / 2
            ends = _queued(ends, new[:, :played], round(batch)) + ((self._waiting - played) * mean / batch)[:, None]
        steps = ends.max(axis=1, initial=0)
        if self._by_seconds:  # a server may answer faster once it has less to do
            seconds = steps - random.uniform(0, 0.4, _GUESSES) * np.maximum(steps - load / batch, 0)
        else:
            seconds = (self._pace.costs(share, _GUESSES, random) * np.column_stack([steps, tokens, context])).sum(
                axis=1
            )
        return TimeLeft(*np.quantile(seconds * random.lognormal(0, _DRIFT, _GUESSES), _SHARES).tolist())


def _queued(ends: np.ndarray, lengths: np.ndarray, places: int) -> np.ndarray:
    """[guess, place]: when each place in the batch is free for good, as waiting samples take the first free ones."""
    ends = np.pad(ends, ((0, 0), (0, max(places - ends.shape[1], 0))))
    surplus, at_once = ends.shape[1] - places, max(places // 16, 1)
    for start in range(0, lengths.shape[1], at_once):
        ends.sort(axis=1)
        taken = lengths[:, start : start + at_once]
        ends[:, surplus : surplus + taken.shape[1]] += taken
    return ends


def _rounded(seconds: float) -> tuple[float, str]:
    """No more exactly than a forecast deserves."""
    if seconds < 57.5:
        return max(5 * round(seconds / 5), 5), "s"
    if (minutes := seconds / 60) < 92.5:
        return round(minutes) if minutes < 20 else 5 * round(minutes / 5), "min"
    hours = minutes / 60
    return (round(2 * hours) / 2 if hours < 10 else round(hours), "h") if hours < 72 else (round(hours / 24), "days")
