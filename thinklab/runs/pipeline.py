"""Passes records through the grader to the writer, so that no ending loses one between the two."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from thinklab.budgets.services import CellFault
from thinklab.errors import ThinklabError
from thinklab.grading.pool import GradingPool
from thinklab.runs.bar import Bar
from thinklab.runs.interrupts import Interrupts
from thinklab.runs.manifest import Manifest
from thinklab.runs.record import Record
from thinklab.runs.references import References
from thinklab.runs.scoring import Scorer, ungraded_outputs
from thinklab.runs.writer import Writer

_GRADING_BACKLOG = 4096  # samples; past this a slow grader holds generation back rather than filling the memory
_LAST_GRADES_SECONDS = 1.0  # that a call which is cut short waits for them


class Pipeline:
    """For a folder that is locked."""

    def __init__(self, folder: Path, manifest: Manifest, pool: GradingPool) -> None:
        self._folder, self._manifest, self._pool = folder, manifest, pool
        paid = manifest.settings.model.by_chat or "judge" in pool.grader.recorded()  # each answer may cost money
        self.writer = Writer(folder, manifest, paid=paid)
        self.references = References.stored(folder, manifest) if pool.grader.metric.needs_references else None
        self._scorer = Scorer(pool, manifest.settings.model, manifest.problems, self.references, paid=paid)
        self._put_off = False
        self._interrupts = Interrupts()

    @contextmanager
    def running(self, salvage: Callable[[], list[Record]] = list) -> Iterator[None]:
        """However the block ends, all is saved. After a failure that includes the stretches that `salvage` gives."""
        with self._interrupts as interrupts:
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

    def add(self, records: Sequence[Record], stretches: Sequence[Record] = ()) -> None:
        """Call it often, also with nothing."""
        with self._interrupts.held():
            for record in records:
                self._scorer.add(record, grade=not self._put_off)
            self.writer.add(self._scorer.take(), stretches)
        self._scorer.raise_failure()
        self._drain(_GRADING_BACKLOG)

    @contextmanager
    def generating(self, *, progress: bool) -> Iterator[None]:
        """Grades the stored rows, and those that are added in the block: as they come, or else after it."""
        self._put_off = self._pool.grader.after_generation
        if not self._put_off:
            self.grade_stored(progress=progress)
        yield
        if self._put_off:
            self.reopen()
            self.grade_stored(progress=progress)
            with Bar(total := len(self._scorer), "samples graded", shown=progress, passing=True) as bar:
                while self._scorer:
                    self._drain(len(self._scorer) - 1)
                    bar.count(total - len(self._scorer))

    def reopen(self) -> None:
        """Saves all that was added, so that the same samples can be given more parts."""
        with self._interrupts.held():
            self.writer.add(self._scorer.take(everything=True))
            self.writer.reopen()

    def grade_stored(self, *, progress: bool) -> None:
        if self.writer.store.rows["graded"].all():
            return
        samples = ungraded_outputs(self._folder, self._manifest)
        random.Random().shuffle(samples)  # so that responses on which the grader hangs cannot block the same ones again
        with Bar(len(samples), "stored samples sent to the grader", shown=progress, passing=True) as bar:
            for done, (part, outputs) in enumerate(samples, 1):
                with self._interrupts.held():
                    self._scorer.add_outputs(part, outputs)
                self.add([])
                bar.count(done)

    def _drain(self, left: int) -> None:
        """Waits until no more than `left` samples await a grade."""
        while len(self._scorer) > left:
            self._scorer.wait(0.25)
            with self._interrupts.held():
                self.writer.add(self._scorer.take())
            self._scorer.raise_failure()

    def _salvage(self, stretches: list[Record]) -> None:
        parts, end = [], time.monotonic() + _LAST_GRADES_SECONDS
        if self._pool.grader.runs_programs:  # a signal reaches those too, and a killed test looks like a failed one
            self._scorer.drop_new_grades()
        else:
            while self._scorer and time.monotonic() < end:
                self._scorer.wait(0.1)
                parts += self._scorer.take()
        self.writer.add([*parts, *self._scorer.take(everything=True)], stretches)

    def _finish(self) -> None:
        self.writer.save()
        grading = self._manifest.grading
        self._manifest.grading = grading and grading.without(self._pool.changed_values())
        self.writer.finish()
