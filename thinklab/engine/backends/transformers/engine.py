"""Continuous batching over transformers' own caches.

Every step feeds each row one token. A newcomer joins with the cache of nearly all its tokens, from a snapshot of its
trunk or from a prefill, and is fed the rest in the next steps.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from thinklab import ops
from thinklab.engine.backends.transformers import memory, sampler
from thinklab.engine.backends.transformers.caches import Rows
from thinklab.engine.backends.transformers.network import Network
from thinklab.engine.backends.transformers.snapshots import Snapshot, Snapshots, Start
from thinklab.engine.base import BaseEngine
from thinklab.engine.options import EngineOptions
from thinklab.engine.penalties import Penalties
from thinklab.engine.scheduler import place_in_line
from thinklab.engine.sequence import Sequence
from thinklab.engine.step import LimitIds
from thinklab.errors import BackendError
from thinklab.notes import Note, warn

# The rows of a step, the tokens of a prefill, and the padding of one of its rows.
_CPU_BATCH, _GPU_BATCH = (64, 1024, 8), (1024, 16_384, 512)
_SMALLEST_PREFILL = 32
_MOST_SPREAD = 16  # between the lengths of the requests that share a prefill without padding
_COHORT_SPREAD = 64  # the same, where they cannot join a batch later


@dataclass
class _Batch:
    rows: list[Sequence | None] = field(default_factory=list)  # None for one that has left
    cache: Any = None
    width: int = 0


class TransformersEngine(BaseEngine):
    name = "transformers"

    def __init__(self, network: Network, limit_ids: LimitIds, options: EngineOptions) -> None:
        super().__init__()
        self.network = network
        self.dtype = str(network.model.dtype).removeprefix("torch.")
        self.device = memory.device_name(network.device)
        rows, tokens, self._most_padding = _CPU_BATCH if self.device == "CPU" else _GPU_BATCH
        self.rows = (options.max_num_seqs or rows) if network.selects else 1
        self.reused_tokens = self._preemptions = 0
        self._most_prefill = options.max_batched_tokens or tokens
        self._limit_ids, self._options = limit_ids, options
        self._waiting: deque[Sequence] = deque()
        self._drop_caches()
        self._fit_memory()

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def preemptions(self) -> int:
        return self._preemptions

    @contextmanager
    def lent(self) -> Iterator[None]:
        self._fit_memory()
        try:
            with self.network.evaluating():
                yield
        finally:
            self._waiting.clear()
            self._drop_caches()

    def set_limit_ids(self, ids: LimitIds) -> None:
        self._limit_ids = ids

    def add(self, sequence: Sequence) -> None:
        if sequence.finished:
            return
        self._waiting.insert(place_in_line(sequence, self._waiting), sequence)
        start = self._snapshots.find(sequence)
        if start and self._is_long(start.length) == self._is_long(len(sequence.tokens)):
            self._starts[sequence] = start

    def cancel(self, sequence: Sequence) -> None:
        if batch := self._running.pop(sequence, None):
            batch.rows[batch.rows.index(sequence)] = None
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
            self._starts.pop(sequence, None)

    @torch.no_grad()
    def step(self) -> list[Sequence]:
        while self.busy:
            with memory.Shortage() as shortage:
                self._regroup(self._admit())
                drawn = self._decode()
            if not shortage.happened:
                return self._accept(*drawn)
            self._halve()
        return []

    def _fit_memory(self) -> None:
        self.budget = memory.cache_budget(self.network.device, self._options)
        self._limit, self._prefill_tokens = self.rows, self._most_prefill
        self._tight_width = 0  # of the batch when memory last ran out

    def _drop_caches(self) -> None:
        self._running: dict[Sequence, _Batch] = {}
        self._batches: dict[bool, _Batch] = {}  # by `_is_long`
        self._snapshots = Snapshots()
        self._starts: dict[Sequence, Start] = {}

    def _is_long(self, length: int) -> bool:
        """Rows on the two sides of LongRoPE's switch share no batch, and one that crosses it is prefilled again."""
        return self.network.switch is not None and length > self.network.switch

    def _room(self, width: int) -> int:
        """How many rows fit. All are as wide as the longest."""
        by_tokens = (self._options.kv_cache_tokens or self._limit * width) // width
        return max(min(self._limit, by_tokens, self.budget // self.network.size.at(width)), 1)

    def _width(self) -> int:
        return max((len(sequence.tokens) for sequence in self._running), default=1)

    def _requeue(self, sequence: Sequence) -> None:
        self.cancel(sequence)
        self._waiting.appendleft(sequence)

    def _admit(self) -> list[Sequence]:
        """The newcomers. Where the batch has outgrown its memory, its shortest rows go back to wait instead."""
        running, waiting, width = self._running, self._waiting, self._width()
        if running and 2 * width < self._tight_width:
            self._limit, self._tight_width = min(2 * self._limit, self.rows), self._tight_width // 2
        if len(running) > self._room(width):
            for sequence in sorted(running, key=lambda each: -len(each.tokens))[self._room(_grown(width)) :]:
                self._requeue(sequence)
                self._preemptions += 1
        if not waiting or (running and not self.network.joins):
            return []
        admitted = self._newcomers(width) if self.network.joins else self._cohort()
        for sequence in admitted:
            waiting.remove(sequence)
        running.update(dict.fromkeys(admitted, _Batch()))
        return admitted

    def _newcomers(self, width: int) -> list[Sequence]:
        admitted: list[Sequence] = []
        running, trunks = len(self._running), sum(map(_will_fork, self._running))
        for sequence in self._waiting:
            width = max(width, len(sequence.tokens))
            room = self._room(_grown(width))
            if running + len(admitted) >= room:
                break
            if sequence not in self._starts:
                # A prefill holds up the whole batch, so it waits until several can share it. And trunks leave half of
                # the places to their forks, whose snapshots would otherwise pile up.
                most_trunks = max(room // 2, 1)
                free = min(room - running, 2 * (most_trunks - trunks)) if _will_fork(sequence) else room - running
                if free <= 0 or (not admitted and free < running // 8):
                    break
            trunks += _will_fork(sequence)
            admitted.append(sequence)
        return admitted

    def _cohort(self) -> list[Sequence]:
        """For a cache that cannot be joined: the first in line and those about as long, to start as one batch."""
        first = len(self._waiting[0].tokens)
        alike = [
            sequence
            for sequence in self._waiting
            if abs(len(sequence.tokens) - first) <= _COHORT_SPREAD
            and self._is_long(len(sequence.tokens)) == self._is_long(first)
        ]
        return alike[: self._room(_grown(first + _COHORT_SPREAD))]

    def _regroup(self, admitted: list[Sequence]) -> None:
        """Makes each batch's cache hold its newcomers, and no row that has left."""
        self.reused_tokens += sum(self._starts[each].length for each in admitted if each in self._starts)
        for long in (False, True):
            batch = self._batches.pop(long, _Batch())
            joining = [each for each in admitted if self._is_long(len(each.tokens)) == long]
            if joining or None in batch.rows:
                self._prefill([each for each in joining if each not in self._starts])
                batch = self._joined(batch, joining)
            if batch.rows:
                self._batches[long] = batch

    def _joined(self, batch: _Batch, joining: list[Sequence]) -> _Batch:
        staying = {row: sequence for row, sequence in enumerate(batch.rows) if sequence}
        rows = list(staying.values())
        parts = [Rows(batch.cache, list(staying), spent=True)] if staying else []
        by_snapshot: dict[Snapshot, dict[Sequence, int]] = {}
        for sequence in joining:
            snapshot, row, sequence.cached = self._starts.pop(sequence)
            by_snapshot.setdefault(snapshot, {})[sequence] = row
        for snapshot, places in by_snapshot.items():
            rows += places
            parts.append(Rows(snapshot.cache, list(places.values())))
        if not rows:
            return _Batch()
        width = max(sequence.cached for sequence in rows)
        batch = _Batch(list(rows), self.network.batch(parts, width), width)
        self._running.update(dict.fromkeys(rows, batch))
        return batch

    def _prefill(self, sequences: list[Sequence]) -> None:
        """Gives each a start. Those of about the same length share a pass: padded, or as far as the shortest goes."""
        network, left = self.network, sorted(sequences, key=lambda each: len(each.tokens))
        spread = min(len(left) // 4, _MOST_SPREAD) if network.joins else 2 * _COHORT_SPREAD
        while left:
            shortest = len(left[0].tokens) - 1
            pads = network.pads and shortest > 0
            prefixes: dict[tuple[int, ...], int] = {}  # the samples of one problem have the same
            group: dict[Sequence, tuple[int, int]] = {}
            for sequence in left:
                prefix = tuple(sequence.tokens[: -1 if pads else shortest])
                row = prefixes.get(prefix, len(prefixes))
                full = network.joins and row > 0 and (row + 1) * len(prefix) > self._prefill_tokens
                if full or len(sequence.tokens) - 1 > shortest + (self._most_padding if pads else spread):
                    break
                group[sequence] = prefixes.setdefault(prefix, row), len(prefix)
            snapshot = Snapshot(self._cache_of(list(prefixes)) if network.caches else None)
            self._starts |= {sequence: Start(snapshot, *place) for sequence, place in group.items()}
            del left[: len(group)]

    def _cache_of(self, prefixes: list[tuple[int, ...]]) -> Any:
        """Those that differ in length must fit one piece: recurrent layers mask the padding only in the first."""
        cache, length = None, max(map(len, prefixes))
        texts = np.array([prefix[:1] * (length - len(prefix)) + prefix for prefix in prefixes])
        shifts = np.array([len(prefix) - length for prefix in prefixes])
        if self._is_long(length + 1):  # a spare row at later positions gives even the first pieces the long angles
            texts, shifts = np.vstack([texts, texts[:1]]), np.append(shifts, length)
        piece = max(self._prefill_tokens // len(texts) if self.network.chunks else length, 1)
        for done in range(0, length, piece):
            cache = self.network.forward(texts[:, done : done + piece], cache, done + shifts, done)[1]
        return cache

    def _decode(self) -> tuple[list[Sequence], list[int]]:
        """Feeds each row its next token. Returns those that had no more to be fed, and a new token for each."""
        ready: list[Sequence] = []
        logits = []
        for batch in self._batches.values():
            rows = list(filter(None, batch.rows))
            if batch.cache is None:
                found, batch.cache = self.network.forward([each.tokens[: each.cached + 1] for each in rows])
            else:
                tokens, lengths = [[each.tokens[each.cached]] for each in rows], [each.cached for each in rows]
                found, batch.cache = self.network.forward(tokens, batch.cache, lengths, batch.width)
            batch.width += 1
            for sequence in rows:
                sequence.cached += 1
            places = [row for row, each in enumerate(rows) if each.cached == len(each.tokens)]
            ready += [rows[row] for row in places]
            logits.append(found if len(places) == len(rows) else found[places])
        if not ready:
            return [], []
        scores = torch.cat(logits).float()
        scores = scores if scores.is_cuda else scores.cpu()  # other devices lack float64
        scored = [row for row, each in enumerate(ready) if each.scored]
        logprobs = scores[scored].log_softmax(dim=1) if scored else None
        if penalties := Penalties.of([(each.seen, each.tokens) for each in ready]):
            sampler.penalize(scores, penalties)
        settings, seeds = [each.sampling for each in ready], [each.seed for each in ready]
        sampled = sampler.sample(scores, settings, seeds, [each.cached for each in ready])
        if logprobs is not None:
            for row, score in zip(scored, sampler.score(logprobs, [sampled[row] for row in scored]), strict=True):
                ready[row].score([score])
        return ready, sampled

    def _accept(self, ready: list[Sequence], sampled: list[int]) -> list[Sequence]:
        if -1 in sampled:
            raise BackendError("the model's logits are NaN or infinite: its weights are damaged or overflow")
        self.counts.steps += 1
        self.counts.generated_tokens += len(ready)
        for sequence, token, emitted in zip(ready, sampled, self._limited(ready, sampled), strict=True):
            fed = sequence.cached
            sequence.accept([token], [emitted])
            if sequence.cached < fed or self._is_long(fed) != self._is_long(len(sequence.tokens)):
                self._requeue(sequence)  # its cache holds a token that a rule took back, or is past LongRoPE's switch
        if self.network.joins:
            self._snapshots.expire(self.counts.steps)
            for batch in self._batches.values():
                self._take_snapshot(batch)
        for sequence in ready:
            if sequence.finished:
                self.cancel(sequence)
        return ready

    def _limited(self, ready: list[Sequence], sampled: list[int]) -> list[int]:
        if not any(sequence.limits.live for sequence in ready):
            return sampled
        ids, tokens = self._limit_ids, np.array(sampled, np.int64)
        think, reply, status = np.array([sequence.limits for sequence in ready], np.int32).T.copy()
        rows = think, reply, np.array([each.generated for each in ready], np.int64), status, np.zeros(len(ready), bool)
        eos, inject = np.array(ids.eos, np.int64), np.array(ids.inject, np.int64)
        ops.limit_thinking_content_length(tokens, *rows, eos, inject, ids.think_end)
        return tokens.tolist()

    def _take_snapshot(self, batch: _Batch) -> None:
        """Of the trunks that stand at a fork's place, or have ended. A fork that finds none is prefilled instead."""
        due = {
            row: each
            for row, each in enumerate(batch.rows)
            if each and each.fork_points and (each.finished or each.cached in each.fork_points)
        }
        if not due:
            return
        width = max(each.cached for each in due.values())
        size = len(due) * self.network.size.at(width)
        if self._snapshots.size + size <= self.budget // 2:
            with memory.Shortage():
                snapshot = Snapshot(self.network.batch([Rows(batch.cache, list(due))], width), size)
                self._snapshots.add(snapshot, list(due.values()), self.counts.steps)

    def _halve(self) -> None:
        """A pass that failed has left the cache half written, so all rows start again from their tokens."""
        rows, width = list(self._running), self._width()
        self._waiting.extendleft(reversed(rows))
        self._drop_caches()
        memory.release()
        smaller = self.network.chunks and min(self._prefill_tokens, width) > _SMALLEST_PREFILL
        if len(rows) == 1 and not smaller:
            raise BackendError(
                f"{'this machine' if self.device == 'CPU' else 'the GPU'} ran out of memory on a single request of "
                f"{width:,} tokens: lower max_tokens, free some memory, or use a smaller or a quantised model"
            ) from None
        self._preemptions += len(rows)
        self._limit, self._tight_width = max(len(rows) // 2, 1), width
        tokens = min(self._prefill_tokens, len(rows) * width)
        self._prefill_tokens = min(self._prefill_tokens, max(tokens // 2, _SMALLEST_PREFILL))
        message = f"memory ran out, so the batch is halved to {self._limit:,}. No output is lost"
        warn(Note("batch_halved", message))


def _grown(width: int) -> int:
    """Rows are admitted for a width that they have yet to reach, so that they are not sent back at once."""
    return width + width // 4 + 16


def _will_fork(sequence: Sequence) -> bool:
    """Whether a fork may start before the request has ended."""
    end = len(sequence.tokens) + sequence.remaining - 1
    return any(len(sequence.tokens) <= point < end for point in sequence.fork_points)
