"""The last step of a sweep, an import or a regrading: records pass through the grader to the writer.

No ending, be it an error or a signal, loses a record between the two: Ctrl-C, SIGTERM and SIGHUP wait for a save.
"""

import gc
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from thinklab.chat.vocabulary import Vocabulary
from thinklab.core.cell import Cell
from thinklab.errors import CellFault, ThinklabError, brief_interrupts
from thinklab.grading.base import NO_ANSWER, Grade, Response
from thinklab.grading.pool import GradingPool
from thinklab.runs.early import EarlyParts
from thinklab.runs.index import RESPONSE_FIELDS, References, ShardIndex, reference_of
from thinklab.runs.manifest import Manifest
from thinklab.runs.record import Key, Record
from thinklab.runs.writer import Writer
from thinklab.sweeps.progress import Bar
from thinklab.sweeps.signals import Interrupts

HOLD_SECONDS = 5.0  # a finished sample waits this long for its grades, and is then saved without them
_PAID_HOLD_SECONDS = 0.1
_LAST_GRADES_SECONDS = 1.0  # that a call which is cut short waits for them
_BACKLOG = 4096  # samples. Past this, a slow grader holds generation back rather than fill the memory
_ALLOCATIONS_PER_COLLECTION = 20_000

Responses = Mapping[Cell, Response]


class Pipeline:
    """For a folder that is locked. With the `vocabulary` of a source of forks, a row need not wait for its sample.

    Attributes:
        writer: The folder's writer.
        references: The unlimited outputs so far, if the grader compares with those.
        watch: Is called with the parts that go to the writer.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, pool: GradingPool, vocabulary: Vocabulary | None = None
    ) -> None:
        self._folder, self._manifest, self._pool = folder, manifest, pool
        paid = manifest.settings.model.by_chat or "judge" in pool.grader.recorded()  # each answer may cost money
        self.writer = Writer(folder, manifest, paid=paid)
        self.references = References(folder, manifest) if pool.grader.metric.needs_references else None
        self._queue = GradingQueue(pool, manifest, self.references, _PAID_HOLD_SECONDS if paid else HOLD_SECONDS)
        self.watch: Callable[[list[Record]], None] = lambda _: None
        self._early = EarlyParts(vocabulary)
        self._grades_later = False
        self._interrupts = Interrupts()

    @contextmanager
    def running(self, salvage: Callable[[], list[Record]] = list) -> Iterator[None]:
        """However the block ends, all is saved. After a failure that includes the stretches that `salvage` gives."""
        with brief_interrupts(), _collecting_garbage_less_often(), self._interrupts as interrupts:
            try:
                yield
                self._drain(0)
                with interrupts.held():
                    self._finish()
            except BaseException as error:
                with interrupts.held():
                    try:
                        self._salvage(salvage())
                        self._finish()
                        saved = "What was done is saved"
                    except ThinklabError as failure:  # the first failure is the one to raise
                        saved = f"The last work could not be saved ({failure}). The rest is"
                    resume = "" if isinstance(error, CellFault) else "; the same call goes on from there"
                    error.add_note(f"{saved} in {self._folder}{resume}.")
                raise

    @contextmanager
    def generating(self, *, progress: bool) -> Iterator[None]:
        """Grades the stored rows and those that are added in the block: as they come, or after it if they must."""
        self._grades_later = self._pool.grader.after_generation
        if not self._grades_later:
            self.grade_stored(progress=progress)
        yield
        if self._grades_later:
            self.reopen()
            self.grade_stored(progress=progress)
            total = self._queue.waiting
            with Bar(total, "samples graded", shown=progress, transient=True) as bar:
                while self._queue.waiting:
                    self._drain(self._queue.waiting - 1)
                    bar.count(total - self._queue.waiting)

    def add(self, records: Sequence[Record], stretches: Sequence[Record] = ()) -> None:
        """Takes ungraded records. Call it often, also with nothing, since it saves what is due."""
        with self._interrupts.held():
            self._take_in(records, stretches)
        self._queue.raise_failure()
        self._drain(_BACKLOG)

    def reopen(self, *, graded: bool = False) -> None:
        """Saves all that was added, if need be once it is `graded`, so that the same samples can get more parts."""
        if graded:
            self._drain(0)
        with self._interrupts.held():
            self._write(self._queue.take(everything=True))
            self.writer.reopen()

    def grade_stored(self, *, progress: bool) -> None:
        """Sends the stored rows that have no verdict to the grader."""
        if self.writer.index.rows["graded"].all():
            return
        index = ShardIndex(self._folder, self._manifest, RESPONSE_FIELDS)
        by_sample: dict[Key, dict[Cell, Response]] = {}
        for key, cell, response in index.responses(~index.rows["graded"]):
            if key[0] in self._manifest.problems:
                by_sample.setdefault(key, {})[cell] = response
        keys, seeds = list(by_sample), index.samples["seed"].to_pylist()
        random.Random().shuffle(keys)  # so that responses on which the grader hangs cannot block the same ones again
        with Bar(len(keys), "stored samples sent to the grader", shown=progress, transient=True) as bar:
            for done, key in enumerate(keys, 1):
                with self._interrupts.held():
                    self._queue.add(Record(*key, seeds[index.numbers[key]]), by_sample[key])
                self.add([])
                bar.count(done)

    def _take_in(self, records: Sequence[Record], stretches: Sequence[Record]) -> None:
        early, stretches = self._early.split(stretches)
        for record in [*early, *map(self._early.last_part, records)]:
            responses = record.responses(self._manifest.settings.model.format)
            self._queue.add(record, {} if self._grades_later else responses)
            if self.references:
                self.references.add(record.key, responses)
                self._queue.release(record.key)
        if early:  # a sample's next stretch must name the shard that holds its part
            self._write(self._queue.take(everything=True))
            self.writer.save()
        self._write(self._queue.take(), stretches)

    def _write(self, parts: list[Record], stretches: Sequence[Record] = ()) -> None:
        self.writer.add(parts, stretches)
        self.watch(parts)

    def _drain(self, left: int) -> None:
        """Waits until no more than `left` samples await a grade."""
        while self._queue.waiting > left:
            self._queue.wait(0.25)
            with self._interrupts.held():
                self._write(self._queue.take())
            self._queue.raise_failure()

    def _salvage(self, stretches: list[Record]) -> None:
        if self._pool.grader.runs_programs:  # a signal reaches those too, and a killed test looks like a failed one
            self._queue.drop_new_grades()
            self._grades_later = True
        self._take_in([], stretches)
        parts, end = [], time.monotonic() + _LAST_GRADES_SECONDS
        while self._queue.waiting and time.monotonic() < end and not self._pool.grader.runs_programs:
            self._queue.wait(0.1)
            parts += self._queue.take()
        self._write([*parts, *self._queue.take(everything=True)])

    def _finish(self) -> None:
        self.writer.save()
        if self._manifest.grading:
            self._manifest.grading = self._manifest.grading.without(self._pool.changed_values())
        self.writer.finish()


@contextmanager
def _collecting_garbage_less_often() -> Iterator[None]:
    """At Python's default rate, the collector spends a third of a sweep's host time walking unsaved lists of tokens."""
    allocations, *older = gc.get_threshold()
    gc.set_threshold(allocations and max(allocations, _ALLOCATIONS_PER_COLLECTION), *older)  # 0 means that it is off
    try:
        yield
    finally:
        gc.set_threshold(allocations, *older)


@dataclass(eq=False)
class _QueuedSample:
    part: Record  # what is not yet handed back: at first the record, and then the verdicts that came after it
    ungraded: int = 0


class GradingQueue:
    """Hands back each record with its grades. Where those are slow, it hands back the record and later its verdicts.

    Attributes:
        waiting: How many samples await a grade.
    """

    def __init__(
        self, pool: GradingPool, manifest: Manifest, references: References | None, hold_seconds: float
    ) -> None:
        self._pool, self._problems, self._references = pool, manifest.problems, references
        self._hold_seconds = hold_seconds
        self.waiting = 0
        self._parked: dict[Key, list[tuple[Record, Responses]]] = {}  # by the reference that they await
        self._held: dict[_QueuedSample, float] = {}  # those with something to hand back, and since when. Oldest first
        self._graded: list[_QueuedSample] = []
        self._arrived: deque[tuple[_QueuedSample, Cell, Future[Grade | None]]] = deque()  # the pool's threads append
        self._has_arrivals = threading.Event()
        self._dropping = False
        self._failure: BaseException | None = None

    def add(self, part: Record, responses: Responses) -> None:
        """The responses may be those of stored rows, and `part` then gets only their verdicts.

        Responses whose reference has yet to come wait for its `release`, and the part is handed back without them.
        """
        reference = self._references.of(*part.key) if self._references else None
        if self._references and reference is None and responses:
            awaited = part.problem_id, reference_of(part.sample)
            self._parked.setdefault(awaited, []).append((part.empty_part(), responses))
            responses = {}
        sample = _QueuedSample(part)
        for cell, response in responses.items():
            if response.text or self._pool.grader.reads_empty:
                sample.ungraded += 1
                future = self._pool.submit(self._problems[part.problem_id], response, reference)
                future.add_done_callback(partial(self._on_grade, sample, cell))
            else:
                part.set_grade(cell, NO_ANSWER)
        self._held[sample] = time.monotonic()
        if sample.ungraded:
            self.waiting += 1
        else:
            self._graded.append(sample)

    def release(self, reference: Key) -> None:
        for part, responses in self._parked.pop(reference, ()):
            self.add(part, responses)

    def wait(self, seconds: float) -> None:
        """Until a grade comes in."""
        if self.waiting:
            self._has_arrivals.wait(seconds)

    def take(self, *, everything: bool = False) -> list[Record]:
        """The parts to save now: those that are graded, and those that have been held for long enough."""
        now = time.monotonic()
        self._collect_grades(now)
        due, self._graded = self._graded, []
        for sample, since in self._held.items():
            if now - since < self._hold_seconds and not everything:
                break
            due.append(sample)
        parts = []
        for sample in due:
            if self._held.pop(sample, None) is not None:
                parts.append(sample.part)
                sample.part = sample.part.empty_part()
        return [part for part in parts if part.branches or part.rows or part.verdicts]

    def drop_new_grades(self) -> None:
        """Those that have come in since the last `take`, and all later ones."""
        self._dropping = True

    def raise_failure(self) -> None:
        """Raises the error of a grader that cannot work at all, as when a package is missing."""
        if self._failure:
            raise self._failure

    def _collect_grades(self, now: float) -> None:
        self._has_arrivals.clear()
        while self._arrived and not self._dropping:
            sample, cell, future = self._arrived.popleft()
            if future.exception():
                self._failure = self._failure or future.exception()
            elif grade := future.result():
                sample.part.set_grade(cell, grade)
                self._held.setdefault(sample, now)
            sample.ungraded -= 1
            if not sample.ungraded:
                self.waiting -= 1
                self._graded.append(sample)

    def _on_grade(self, sample: _QueuedSample, cell: Cell, future: Future[Grade | None]) -> None:
        if not future.cancelled():
            self._arrived.append((sample, cell, future))
            self._has_arrivals.set()
