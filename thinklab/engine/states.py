"""Which states the requests hold, for layers that keep a state of fixed size in place of pages.

Such a state cannot be wound back. So it is stored only where a page begins, is never changed, and is found by the hash
of the page before. A fork, a probe or a preempted request then goes on as it does from cached pages: it reads only the
tokens of its last page again. A rejected draft never reaches a stored state.
"""

from collections.abc import Callable, Reversible
from typing import NamedTuple

from thinklab.engine.pages import PagePool
from thinklab.engine.sequence import Sequence
from thinklab.engine.step import PAGE, StateUse, state_count
from thinklab.errors import BackendError

_USUAL_TOKENS = 2048  # of a request


class _Held(NamedTuple):
    state: int = -1
    at: int = 0  # the tokens that it has seen
    page_hash: bytes = b""


class StatePool:
    def __init__(self, rows: int) -> None:
        self.pool = PagePool(state_count(rows))
        self._held: dict[Sequence, _Held] = {}
        self._bursts: dict[Sequence, StateUse] = {}

    def hold_latest(self, sequence: Sequence, hashes: list[bytes]) -> int:
        """Gives the request the latest state along these pages, and returns how many of them that has seen."""
        self.drop(sequence)
        for count in range(len(hashes), 0, -1):
            if (state := self.pool.find(hashes[count - 1])) is not None:
                self.pool.share([state])
                self._held[sequence] = _Held(state, count * PAGE, hashes[count - 1])
                return count
        return 0

    def drop(self, sequence: Sequence, *, wanted: bool = True) -> None:
        """A state that is `wanted` stays until its room is needed."""
        if held := self._held.pop(sequence, None):
            if wanted:  # again, as a request with the same tokens may have published first, and withdrawn since
                self.pool.publish(held.state, held.page_hash)
            else:
                self.pool.withdraw(held.state)
            self.pool.release([held.state])

    def advance(self, ends: dict[Sequence, int], waiting: Reversible[Sequence]) -> list[StateUse]:
        """Plans a step in which each request reads its tokens up to an end. Those that fill a page get a new state."""
        uses = [self._plan(sequence, [end - end % PAGE], waiting) for sequence, end in ends.items()]
        # Only now, so that no row writes to a state that another reads in the same step.
        for sequence, use in zip(ends, uses, strict=True):
            if use.target_at > use.source_at:
                self._move(sequence, use.target, use.target_at)
        return uses

    def furthest(self, sequence: Sequence) -> int | None:
        """How many tokens a burst may read at most, since it can leave only one state behind for forks."""
        stops = self._stops(sequence)
        return stops[1] + PAGE - 1 if len(stops) > 1 else None

    def begin_burst(self, ends: dict[Sequence, int], waiting: Reversible[Sequence]) -> list[StateUse]:
        """Like `advance`, where a request may stop short of its end, and its tokens are not yet known."""
        for sequence, end in ends.items():
            last = end - end % PAGE
            left_behind = [stop for stop in self._stops(sequence)[:1] if stop < last]
            self._bursts[sequence] = self._plan(sequence, [*left_behind, last], waiting)
        return [self._bursts[sequence] for sequence in ends]

    def end_burst(self, sequence: Sequence, reached: int) -> bool:
        """Keeps the new states that have seen only tokens which still stand. Returns whether the last is among them."""
        use = self._bursts.pop(sequence)
        for state, at in ((use.target, min(reached, use.target_at)), (use.spare, reached)):
            if self._held.get(sequence, _Held()).at < at <= sequence.cached:
                self._move(sequence, state, at)
            elif state not in (-1, use.source):
                self.pool.release([state])
        return reached <= sequence.cached

    def _stops(self, sequence: Sequence) -> list[int]:
        """The pages ahead of its state at whose beginning a fork may start."""
        at = self._held.get(sequence, _Held()).at
        return sorted({point - point % PAGE for point in sequence.fork_points if point >= at + PAGE})

    def _plan(self, sequence: Sequence, positions: list[int], waiting: Reversible[Sequence]) -> StateUse:
        source, at, _ = self._held.get(sequence, _Held())
        needed, last_in_line = len(positions) if positions[0] > at else 0, reversed(waiting)
        while self.pool.available < needed:  # the running requests alone never use them all
            self.drop(next(last_in_line))
        target, *spare = [self.pool.take() for _ in range(needed)] or [source]
        return StateUse(sequence.slot, source, at, target, positions[0], *spare)

    def _move(self, sequence: Sequence, state: int, at: int) -> None:
        self.drop(sequence, wanted=_may_start(sequence, range(self._held.get(sequence, _Held()).at, at)))
        self._held[sequence] = _Held(state, at, page_hash := sequence.hashes[at // PAGE - 1])
        self.pool.publish(state, page_hash)


def rows_that_fit(wanted: int, chosen: int | None, memory: int, needed: Callable[[int], int], token_bytes: int) -> int:
    """The size of a batch, unless the user has `chosen` it. `needed` is the memory for so many rows' states."""
    room, row = max(memory - needed(0), 0), needed(1) - needed(0)
    most, cache = room // row, max(row, _USUAL_TOKENS * token_bytes)  # each row needs room in the KV cache too
    rows = chosen or max(min(wanted, room // (row + cache)), 1)
    if rows > most:
        raise BackendError(
            f"beside the weights there is memory for the states of {most:,} requests, not {rows:,}: "
            f"{'lower max_num_seqs, or ' if most else ''}free some memory"
        )
    return rows


def _may_start(sequence: Sequence, lengths: range) -> bool:
    """Whether a request may yet start from so many of this one's tokens."""
    if lengths.start < sequence.prompt_length:  # other samples, and the forks of a stored trunk, share its prompt
        return True
    markers = sequence.trace.policy.markers
    if markers and markers.end.ids[0] in sequence.tokens[lengths.start : lengths.stop]:  # a rule may replace the close
        return True
    return any(point in lengths for point in (sequence.resumes_at, *sequence.fork_points))
