"""Copies of trunks' caches at the places where forks start. A recurrent or sliding cache cannot be wound back."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet

from thinklab.engine.sequence import Sequence

_LIFETIME = 24  # steps. A fork is asked for a few tokens after its trunk has passed its place
_LONGEST_CATCH_UP = 96  # tokens, each of which takes a step; a prefill is quicker than more


@dataclass(eq=False)
class Snapshot:
    """The cache of some rows. It lives as long as a fork waits for it."""

    cache: Any
    size: int = 0


class Start(NamedTuple):
    """The cache of a request's first `length` tokens."""

    snapshot: Snapshot
    row: int
    length: int


class Snapshots:
    def __init__(self) -> None:
        self._alive: WeakSet[Snapshot] = WeakSet()
        self._recent: dict[int, deque[tuple[list[int], Start]]] = {}  # by seed, which a fork shares with its trunk
        self._taken: deque[tuple[int, int]] = deque()  # the step and the seed of each, oldest first

    @property
    def size(self) -> int:
        return sum(snapshot.size for snapshot in self._alive)

    def add(self, snapshot: Snapshot, sequences: list[Sequence], step: int) -> None:
        self._alive.add(snapshot)
        for row, sequence in enumerate(sequences):
            entry = sequence.tokens[: sequence.cached], Start(snapshot, row, sequence.cached)
            self._recent.setdefault(sequence.seed, deque()).append(entry)
            self._taken.append((step, sequence.seed))

    def expire(self, step: int) -> None:
        while self._taken and self._taken[0][0] + _LIFETIME < step:
            seed = self._taken.popleft()[1]
            self._recent[seed].popleft()
            if not self._recent[seed]:
                del self._recent[seed]

    def find(self, sequence: Sequence) -> Start | None:
        """The longest that the request begins with. Its last token is always left, since its logits are needed."""
        tokens = sequence.tokens
        found = (
            start
            for prefix, start in self._recent.get(sequence.seed, ())
            if 0 < len(tokens) - start.length <= _LONGEST_CATCH_UP and tokens[: start.length] == prefix
        )
        return max(found, key=lambda start: start.length, default=None)
