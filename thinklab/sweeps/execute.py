"""Carries out a prepared sweep: generates what the folder lacks, grades it and saves it."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from thinklab.core.cell import Cell
from thinklab.core.diagnostic import Diagnostic
from thinklab.core.thinking_format import format_opening
from thinklab.engine.model import Model
from thinklab.errors import CellFault, InputError, ThinklabError
from thinklab.models.base import UNOPENED
from thinklab.notes import Note
from thinklab.runs.diagnostics import RuleFaults
from thinklab.runs.index import ShardIndex
from thinklab.runs.manifest import manifest_bytes
from thinklab.runs.reader import RunFolder
from thinklab.runs.record import Record
from thinklab.runs.settings import digest
from thinklab.runs.writer import Writer, lock_folder
from thinklab.sweeps import resume
from thinklab.sweeps.estimate import estimate, is_paid
from thinklab.sweeps.expected import LENGTH_FIELDS, expected
from thinklab.sweeps.pipeline import Pipeline
from thinklab.sweeps.prepare import Sweep, Work
from thinklab.sweeps.progress import Forecast, SweepProgress
from thinklab.sweeps.rounds import Schedule
from thinklab.sweeps.signals import ending_as_signalled
from thinklab.sweeps.sources.base import Job, SourceUpdate

_UNOPENED_TO_TELL = 10  # outputs without a thinking block, from which on that is said at once

Look = Callable[[RunFolder, Schedule], Collection[Cell]]  # after a round: the cells that are to go on


class LiveView(Protocol):
    """Shows a sweep in place of the bar."""

    def draw(self, share: float, text: str) -> None: ...

    def add(self, parts: list[Record]) -> None: ...


def execute(sweep: Sweep, look: Look, *, progress: bool, view: LiveView | None = None) -> None:
    """However it ends, all that was generated is saved."""
    folder, manifest = sweep.folder, sweep.manifest
    if progress and is_paid(manifest.settings.model) and (requests := estimate(sweep).paid_requests):
        print(f"Paid requests to send: {'at most ' if sweep.schedule else ''}{requests:,}", file=sys.stderr)
    with ending_as_signalled(), lock_folder(folder):
        if manifest_bytes(folder) != sweep.manifest_bytes:
            raise ThinklabError(f"another sweep wrote to {folder} while this one was starting: repeat the call")
        execution, all_graded = _Execution(sweep, progress, view), False
        try:
            with _remembering_stops(sweep), execution.pipeline.running(sweep.source.salvage):
                execution.run(look)
            all_graded = not sweep.pool.failed
        finally:
            if sweep.has_old_verdicts and not all_graded and not execution.has_new_rows:
                manifest.grading = None
                manifest.write_json(folder)


def stop_files(folder: Path) -> list[Path]:
    """Each holds the reason why a call was stopped, and is refused since."""
    return sorted(folder.glob("stopped-*.txt"))


class _Execution:
    def __init__(self, sweep: Sweep, progress: bool, view: LiveView | None) -> None:
        self._sweep, self._progress, self._draw = sweep, progress, view.draw if view else None
        # Without a thinking format no fork ends early, and no row may be stored before `_refuse_unread_thinking`.
        chat = sweep.source.chat if sweep.source.shares_trunks and sweep.call.model.think_end else None
        self.pipeline = Pipeline(sweep.folder, sweep.manifest, sweep.pool, chat.vocabulary if chat else None)
        if view:
            self.pipeline.watch = view.add
        self._diagnostics = [_UnopenedThinking(), RuleFaults(sweep.manifest, self.pipeline.writer.index)]
        self.has_new_rows = False

    def run(self, look: Look) -> None:
        sweep, manifest, schedule = self._sweep, self._sweep.manifest, self._sweep.schedule
        try:
            self._fill_order()
            while schedule:
                self.pipeline.reopen(graded=True)
                schedule.advance(look(RunFolder(sweep.folder, schedule.as_stopped), schedule))
                manifest.add(schedule.order)
                manifest.write_json(sweep.folder)
                if schedule.rounds.stopped:
                    break
                self._fill_order()
            else:
                manifest.drop_covered(sweep.order)
            for diagnostic in self._diagnostics:
                diagnostic.finish()
        finally:
            manifest.settings = resume.without_function_state(manifest.settings, sweep.plan.grid.rules)

    def _fill_order(self) -> None:
        """References come first, so that a run that is stopped has verdicts on what it has finished."""
        sweep, pipeline = self._sweep, self.pipeline
        work = sweep.missing_rows(pipeline.writer.index)
        if work.left:
            self.has_new_rows, sweep.manifest.settings = True, resume.with_backend(sweep.manifest.settings, sweep.call)
            sweep.manifest.write_json(sweep.folder)
        with pipeline.generating(progress=self._progress):
            if pipeline.references and (references := sweep.missing_references(pipeline.references)).left:
                self._generate(references)
                pipeline.reopen()
            if work.left:
                self._generate(work)

    def _generate(self, work: Work) -> None:
        sweep, manifest, writer = self._sweep, self._sweep.manifest, self.pipeline.writer
        outlook = None
        if self._progress and writer.index.keys:
            outlook = expected(sweep, work, ShardIndex(sweep.folder, manifest, LENGTH_FIELDS))
        forecast, unit = Forecast(work.left, work.plan.longest_output, outlook), _unit(sweep.schedule)
        progress = SweepProgress(len(work.missing), unit, work.stored, forecast, shown=self._progress, draw=self._draw)
        try:
            with (
                progress,
                closing(sweep.source.produce(work.plan, progress.watching(_jobs(sweep, work, writer)))) as updates,
            ):
                for update in updates:
                    self._take(update)
                    progress.advance(update)
        finally:
            _keep_pace(sweep, forecast)

    def _take(self, update: SourceUpdate) -> None:
        manifest = self._sweep.manifest
        if manifest.settings.model.think_end is None:
            _refuse_unread_thinking(update.records)
        settings = manifest.settings.observing(update.facts)
        if settings is not manifest.settings:
            manifest.settings = settings
            manifest.write_json(self._sweep.folder)
        self.pipeline.add(update.records, update.stretches)
        for diagnostic in self._diagnostics:
            for record in update.records:
                diagnostic.observe(record)


def _unit(schedule: Schedule | None) -> str:
    if schedule is None:
        return "problems"
    cells, samples = len(schedule.whole.grid.cells), schedule.order.grid.samples
    state = f"{cells - len(schedule.rounds.settled)} of {cells} cells" + (f", {samples} samples" if samples > 1 else "")
    return f"problems (round {schedule.number} of at most {len(schedule.sizes)}, {state})"


def _keep_pace(sweep: Sweep, forecast: Forecast) -> None:
    """The largest piece of work on a machine says the most about its speed."""
    model, old = getattr(sweep.source, "model", None), sweep.manifest.pace
    new = forecast.pace(sweep.machine, model.engine.rows if isinstance(model, Model) else None)
    if new and not (old and old.machine == new.machine and old.tokens > new.tokens):
        sweep.manifest.pace = new


def _jobs(sweep: Sweep, work: Work, writer: Writer) -> Iterator[Job]:
    problems = {problem.id: problem for problem in sweep.data}
    for problem_id in sweep.order.submission:
        for sample in work.missing[problem_id]:
            record = Record(problem_id, sample, work.plan.sample_seed(problem_id, sample))
            if sweep.logs and record.key not in writer.index.parts:
                record = sweep.logs.record(problems[problem_id], sample, record.seed)
            yield Job(problems[problem_id], work.narrowed(writer.unfinished.resume(record)))


@contextmanager
def _remembering_stops(sweep: Sweep) -> Iterator[None]:
    """Where a server's outputs stop a call, repeating the call must buy no more of them."""
    manifest = sweep.manifest
    call = digest([manifest.settings.identity, sorted(map(repr, sweep.plan.grid.cells))])
    path = sweep.folder / f"stopped-{call[:8]}.txt"
    if path.exists():
        reason = path.read_text(encoding="utf-8")
        raise CellFault(f"this call was stopped before: {reason}. To go on all the same, delete {path}")
    try:
        yield
    except CellFault as fault:
        path.write_text(str(fault), encoding="utf-8")
        # The rows so far stay in the run, so the reason goes beside their figures.
        manifest.settings = manifest.settings.observing({path.stem: f"A sweep was stopped: {fault}"})
        manifest.write_json(sweep.folder)
        raise


def _refuse_unread_thinking(records: list[Record]) -> None:
    """A model may think only under some prompts, so that nothing showed its markers when it was loaded."""
    for record in records:
        for row in record.rows.values():
            if format_ := format_opening(row.outcome.reply):
                raise InputError(
                    f"outputs begin with {format_.start!r}, but no thinking format was found for this model, so their "
                    f"thinking would be counted and graded as the response. Give think_start={format_.start!r} and "
                    f"think_end={format_.end!r} where you load the model, and another out=",
                    "think_start",
                )


class _UnopenedThinking(Diagnostic[Record]):
    """Outputs that never open a thinking block."""

    def __init__(self) -> None:
        super().__init__()
        self._samples = self._unopened = 0

    def add(self, sample: Record) -> None:
        self._samples += 1
        self._unopened += sample.unopened

    def notes(self, *, final: bool) -> dict[str, Note]:
        if self._unopened < (1 if final else _UNOPENED_TO_TELL):
            return {}
        return {"model": Note("unopened", UNOPENED.format(share=f"{self._unopened:,} of {self._samples:,}"))}
