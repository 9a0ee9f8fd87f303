"""Continuous batching: which requests run in the next step, and in which pages."""

import heapq
from collections import OrderedDict, deque
from itertools import chain, takewhile
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from thinklab.engine.pages import PagePool, page_hashes
from thinklab.engine.penalties import Penalties
from thinklab.engine.sequence import Sequence
from thinklab.engine.states import StatePool
from thinklab.engine.step import PAGE, Capacity, StateUse, Step
from thinklab.ops.kernels import ceil_div
from thinklab.ops.limit import LimitRows

_MANY_ROWS = 32


class Scheduled(NamedTuple):
    """A request's part in a step: it reads `length` tokens, and may generate `most`."""

    sequence: Sequence
    length: int
    most: int


def place_in_line(sequence: Sequence, waiting: deque[Sequence]) -> int:
    """Forks go first, in the order in which they came, since a partial run counts a cell's earliest problems."""
    return _leading_forks(waiting) if sequence.urgent else len(waiting)


def _leading_forks(waiting: deque[Sequence]) -> int:
    return len(list(takewhile(attrgetter("urgent"), waiting)))


class Scheduler:
    def __init__(self, capacity: Capacity, context: int) -> None:
        self.capacity = capacity
        self.preemptions = 0
        self.reused_tokens = 0
        self._table = np.zeros((capacity.rows, ceil_div(context, PAGE)), np.int32)
        self.reset(capacity.pages)

    def reset(self, pages: int) -> None:
        """Drops all requests and forgets the cache, which from now on has `pages`."""
        self._table.fill(0)
        self.pool = PagePool(pages)
        self.states = StatePool(self.capacity.rows) if self.capacity.state_bytes else None
        self._state_uses: list[StateUse] | None = None
        self.waiting: deque[Sequence] = deque()
        self.running: OrderedDict[Sequence, None] = OrderedDict()  # urgent ones, then the others oldest first
        self._free_slots = list(range(self.capacity.rows))

    def add(self, sequence: Sequence) -> None:
        self.waiting.insert(place_in_line(sequence, self.waiting), sequence)
        if self.states and sequence.urgent:
            self._claim_prefix(sequence)  # so that the state which it forks from waits with it

    def remove(self, sequence: Sequence) -> None:
        if self.states:
            self.states.drop(sequence)
        if sequence in self.running:
            del self.running[sequence]
            self.pool.release(sequence.pages)
            heapq.heappush(self._free_slots, sequence.slot)
            sequence.pages, sequence.hashes, sequence.cached, sequence.decoding = [], [], 0, False
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Scheduled]:
        """The next step's rows, in the order of their slots. Decoding goes first, then prefill in chunks."""
        rows: list[Scheduled] = []
        # The device idles while the host looks at each row, so many rows get longer bursts, unless others want a turn.
        longer = self.capacity.burst > 1 and _MANY_ROWS <= len(self.running) < self.capacity.rows and not self.waiting
        self._burst = 2 * self.capacity.burst if longer else self.capacity.burst
        if self.states:
            self._make_way_for_forks()
        preemptions = self.preemptions
        room = self.capacity.tokens - sum(s.decoding for s in self.running)
        for sequence in list(self.running):
            if sequence in self.running and (sequence.decoding or room > 0) and (row := self._row(sequence, room)):
                rows.append(row)
                room -= 0 if sequence.decoding else row.length
        while self.waiting and self._free_slots and room > 0 and preemptions == self.preemptions:
            sequence = self.waiting[0]
            if not self._admit(sequence):
                break
            if row := self._row(sequence, room):
                rows.append(row)
                room -= row.length
        rows.sort(key=lambda row: row.sequence.slot)
        if self.states and self._is_burst(rows):
            self._state_uses = self.states.begin_burst({s: s.cached + most for s, _, most in rows}, self.waiting)
        elif self.states:
            ends = {sequence: sequence.cached + length for sequence, length, _ in rows}
            for sequence, end in ends.items():
                self._publish(sequence, end)  # a state is found by its last page's hash
            self._state_uses = self.states.advance(ends, self.waiting)
        return rows

    def build(self, rows: list[Scheduled]) -> Step:
        sequences = [row.sequence for row in rows]
        whole = [
            (
                *(count, s.cached, s.slot, len(s.pages), s.sampling.top_k, most),
                *(*s.limits, s.generated),
                *(s.decoding, s.cached + count < len(s.tokens)),
            )
            for s, count, most in rows
        ]
        lengths, starts, slots, pages, top_k, remaining, *limits, decoding, unready = np.array(whole, np.int32).T.copy()
        think, reply, status, generated = limits
        filters = [(s.sampling.temperature, s.sampling.top_p, s.sampling.min_p) for s in sequences]
        temperature, top_p, min_p = np.array(filters, np.float32).T
        tokens = chain.from_iterable(s.tokens[s.cached : s.cached + count] for s, count, _ in rows)
        burst = min(self._burst, int(remaining.max())) if decoding.all() else 1
        if burst > self.capacity.burst:  # rows that have ended still take time
            burst = min(burst, max(self.capacity.burst, int(np.quantile(remaining, 0.25))))
        return Step(
            tokens=np.fromiter(tokens, np.int64),
            lengths=lengths,
            starts=starts,
            prefill=decoding == 0,
            page_table=self._table[slots, : pages.max()],
            texts=[s.tokens for s in sequences],
            drafts=np.empty((len(rows), 0), np.int64),
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            penalties=Penalties.of([(s.seen, s.tokens) for s in sequences]),
            seeds=np.array([s.seed for s in sequences], np.uint64),
            limits=LimitRows(think, reply, generated.astype(np.int64), status, unready != 0),
            remaining=remaining,
            burst=burst,
            scored=np.array(scored) if any(scored := [s.scored for s in sequences]) else None,
            states=self._state_uses,
            pauses=np.array([s.pause_at_close for s in sequences]),
        )

    def settle(self, sequence: Sequence, state_at: int | None = None) -> None:
        """Brings the pages in line with the request's tokens after a step, and after a burst its state too."""
        taken_back = sequence.cached < len(sequence.hashes) * PAGE
        self._publish(sequence, sequence.cached)
        if self.states and state_at is not None and not self.states.end_burst(sequence, state_at):
            taken_back = True
        if sequence.finished:
            self.remove(sequence)
        elif taken_back:  # a published page must not be written again, so the request takes new ones
            self._requeue(sequence)

    def _is_burst(self, rows: list[Scheduled]) -> bool:
        return self.capacity.burst > 1 and all(row.sequence.decoding for row in rows)

    def _row(self, sequence: Sequence, room: int) -> Scheduled | None:
        """Finds pages for the request's next tokens, preempting newer requests and at last itself."""
        if sequence.decoding:
            count, least = 1, min(self._burst, sequence.remaining)
            most = min(max(least, self.capacity.burst * (1 + self.capacity.drafts)), sequence.remaining)
            if self.states and self.capacity.burst > 1 and (furthest := self.states.furthest(sequence)):
                most = min(most, furthest - sequence.cached)
        else:
            count, least, most = min(len(sequence.tokens) - sequence.cached, room), 1, 1
        last = sequence.cached + count - 1  # the position of the last token that it reads
        needed = ceil_div(last + least, PAGE)
        while needed - len(sequence.pages) > self.pool.available:
            newest = next(reversed(self.running))
            self._requeue(newest)
            self.preemptions += 1
            if newest is sequence:
                return None
        # Drafts get only pages that are plentiful, so that they preempt nobody.
        spare = len(sequence.pages) + self.pool.available // (2 * len(self.running))
        self._grow(sequence, max(needed, min(ceil_div(last + most, PAGE), spare)))
        if not sequence.decoding:
            # Each layer writes all of a step's keys before it reads any, so pages can be shared within the step.
            self._publish(sequence, sequence.cached + count)
        return Scheduled(sequence, count, min(most, len(sequence.pages) * PAGE - last))

    def _make_way_for_forks(self) -> None:
        """Trunks give their slots to waiting forks. If they ran on, more forks would wait than there are states."""
        forks = _leading_forks(self.waiting)
        trunks = [sequence for sequence in self.running if not sequence.urgent]
        while trunks and forks > len(self._free_slots):
            self._requeue(trunks.pop(), place=forks)

    def _claim_prefix(self, sequence: Sequence) -> tuple[list[int], list[bytes]]:
        """The cached pages that the request can start from, and their hashes. It takes hold of the state after them."""
        end = (len(sequence.tokens) - 1) // PAGE  # the last token is always computed, since its logits are needed
        pages, hashes = _shared_with_trunk(sequence, end)
        for page_hash in page_hashes(sequence.tokens, len(pages), end, hashes[-1] if hashes else b""):
            if (page := self.pool.find(page_hash)) is None:
                break
            pages.append(page)
            hashes.append(page_hash)
        count = self.states.hold_latest(sequence, hashes) if self.states else len(pages)
        return pages[:count], hashes[:count]

    def _admit(self, sequence: Sequence) -> bool:
        pages, hashes = self._claim_prefix(sequence)
        needed = ceil_div(len(sequence.tokens), PAGE)
        # A spare page for each running request keeps the newcomer from being preempted at once.
        if needed - len(pages) + self.pool.count_unused(pages) + len(self.running) > self.pool.available:
            return False
        self.running[self.waiting.popleft()] = None
        self.running.move_to_end(sequence, last=not sequence.urgent)
        self.pool.share(pages)
        sequence.slot = heapq.heappop(self._free_slots)
        sequence.pages, sequence.hashes, sequence.cached = pages, hashes, len(pages) * PAGE
        self._table[sequence.slot, : len(pages)] = pages
        self._grow(sequence, needed)
        self.reused_tokens += sequence.cached
        return True

    def _grow(self, sequence: Sequence, needed: int) -> None:
        for index in range(len(sequence.pages), needed):
            sequence.pages.append(self.pool.take())
            self._table[sequence.slot, index] = sequence.pages[index]

    def _publish(self, sequence: Sequence, tokens: int) -> None:
        hashes = sequence.hashes
        if tokens // PAGE > len(hashes):
            for page_hash in page_hashes(sequence.tokens, len(hashes), tokens // PAGE, hashes[-1] if hashes else b""):
                self.pool.publish(sequence.pages[len(hashes)], page_hash)
                hashes.append(page_hash)

    def _requeue(self, sequence: Sequence, place: int = 0) -> None:
        self.remove(sequence)
        self.waiting.insert(place, sequence)
        if self.states:
            self._claim_prefix(sequence)


def _shared_with_trunk(fork: Sequence, end: int) -> tuple[list[int], list[bytes]]:
    """The pages and hashes that a running trunk has for the fork's first tokens. It saves hashing them all again."""
    if (trunk := fork.trunk) is None:
        return [], []
    count = min(end, len(trunk.hashes))
    while count and any(fork.tokens[at] != trunk.tokens[at] for at in range((count - 1) * PAGE, count * PAGE)):
        count -= 1
    count *= fork.tokens[: count * PAGE] == trunk.tokens[: count * PAGE]
    return trunk.pages[:count], trunk.hashes[:count]
