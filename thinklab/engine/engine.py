"""The engine of our own decoder: schedule, run, and take in the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from thinklab.engine.base import BaseEngine
from thinklab.engine.scheduler import Scheduled, Scheduler
from thinklab.engine.sequence import Sequence
from thinklab.engine.step import Backend, LimitIds, StepResult
from thinklab.errors import BackendError


class Engine(BaseEngine):
    def __init__(self, backend: Backend, context: int) -> None:
        super().__init__()
        self.backend = backend
        self.name, self.dtype, self.device = backend.name, backend.dtype, backend.device
        self.rows = backend.capacity.rows
        self.scheduler = Scheduler(backend.capacity, context)
        self._started: tuple[list[Scheduled], Callable[[], StepResult]] | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def preemptions(self) -> int:
        return self.scheduler.preemptions

    @contextmanager
    def lent(self) -> Iterator[None]:
        try:
            self.fit_memory()
            yield
        except BaseException:
            self.reset()
            raise
        if self.busy or self.backend.holds_much_memory():
            self.reset()

    def set_limit_ids(self, ids: LimitIds) -> None:
        self.backend.limit_ids = ids._replace(decode_role=self.backend.limit_ids.decode_role)

    def add(self, sequence: Sequence) -> None:
        if not sequence.finished:
            self.scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def reset(self) -> None:
        """Drops all requests and the cache, whose pages a broken step may have published but never written."""
        self._started = None
        self.backend.recover(self.scheduler.pool.size)
        self.scheduler.reset(self.scheduler.pool.size)

    def fit_memory(self) -> None:
        """Sizes an idle engine's cache to the memory that is free now: another model may have come or gone."""
        pages = self.backend.pages_that_fit()
        if not self.busy and not 0.99 * self.scheduler.pool.size <= pages <= 1.1 * self.scheduler.pool.size:
            self.backend.recover(pages)
            self.scheduler.reset(pages)

    def start(self) -> None:
        if self._started is None and (rows := self.scheduler.schedule()):
            self._started = rows, self.backend.start(self.scheduler.build(rows))

    def step(self) -> list[Sequence]:
        self.start()
        if self._started is None:
            return []
        (rows, wait), self._started = self._started, None
        result = wait()
        self.counts.steps += 1
        self.counts.drafted_tokens += result.drafted
        self.counts.accepted_drafts += result.accepted
        advanced = []
        for place, (row, count) in enumerate(zip(rows, result.counts.tolist(), strict=True)):
            sequence = row.sequence
            if count == 0:
                sequence.cached += row.length
                continue
            sampled, emitted = result.sampled[place, :count].tolist(), result.emitted[place, :count].tolist()
            if -1 in sampled:
                raise BackendError("the model's logits are NaN or infinite: its weights are damaged or overflow")
            if result.scores is not None and sequence.scored:
                # As tuples, which the garbage collector need not walk through again and again.
                sequence.score(list(zip(*result.scores[place, :count].T.tolist(), strict=True)))
            sequence.accept(sampled, emitted)
            self.scheduler.settle(sequence, None if result.states_at is None else int(result.states_at[place]))
            advanced.append(sequence)
            self.counts.generated_tokens += count
        return advanced
