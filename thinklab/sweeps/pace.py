"""What a sweep's work costs in time.

A step has a fixed cost, a cost for each token that it makes, and one for each earlier token that those attend to. Their
shares decide how much faster the last, nearly empty batches run, and they differ widely between machines.
"""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_CANDIDATES = 2000
_MARKS = (0.05, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0)  # shares of the steps. A slow start lies before the first.
_LONG = 1000  # tokens of context. Attending to far fewer costs little beside the rest of a step.
_NOISE = 0.3  # of a stretch's time, in log units


class Work(NamedTuple):
    seconds: float = 0.0
    steps: float = 0.0
    tokens: float = 0.0
    context: float = 0.0  # for each step, the ages of the samples under way
    load: float = 0.0  # for each step, their number

    def since(self, earlier: "Work") -> "Work":
        return Work(*(now - then for now, then in zip(self, earlier, strict=True)))


class Pace:
    def __init__(self) -> None:
        self._history = [Work(), Work()]  # the last is the present, and the others thin out with age

    @property
    def total(self) -> Work:
        return self._history[-1]

    def note(self, total: Work) -> None:
        if self.total.seconds > 1.002 * self._history[-2].seconds:
            self._history.append(total)
        self._history[-1] = total

    def recent(self, share: float) -> Work:
        """The last share of the steps, which leaves out a slow start however long that took."""
        return self.total.since(self._at(1 - share))

    def costs(self, share: float, guesses: int, random: np.random.Generator) -> np.ndarray:
        """[guess, 3]: seconds for a step, a token and a unit of context. Each guess fits the last `share` exactly."""
        recent = self.recent(share)
        shares = random.dirichlet([1, 1, 0.5], _CANDIDATES) * [1, 1, min(recent.context / recent.load / _LONG, 1)]
        costs = shares / shares.sum(axis=1, keepdims=True) * recent.seconds / np.maximum(recent[1:4], 1e-9)
        spans = np.array([b.since(a) for a, b in pairwise(map(self._at, _MARKS)) if b.steps > a.steps]).reshape(-1, 5)
        misses = np.log((costs @ spans[:, 1:4].T + 1e-9) / (spans[:, 0] + 1e-9)) / _NOISE
        weights = np.prod((1 + misses**2 / 4) ** -2.5, axis=1)  # Student's t, since other programs disturb a stretch
        return costs[random.choice(_CANDIDATES, guesses, p=weights / weights.sum())]

    def _at(self, share: float) -> Work:
        place = bisect_left(self._history, share * self.total.steps, key=lambda work: work.steps)
        return self._history[max(place - (share < 1 and self._history[place].steps == self.total.steps), 0)]
