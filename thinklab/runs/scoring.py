"""Grades the rows of records in the background. Only the reply is graded."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from thinklab.budgets.services import FAILED
from thinklab.datasets.problems import Problem
from thinklab.grading.base import NO_ANSWER, Grade, Response
from thinklab.grading.pool import GradingPool
from thinklab.runs.cells import Cell
from thinklab.runs.manifest import Manifest
from thinklab.runs.record import Record, graded_text
from thinklab.runs.references import OUTPUT_FIELDS, References, reference_of, stored_outputs
from thinklab.runs.settings import ModelSettings
from thinklab.runs.shards import Key
from thinklab.runs.store import Store

HOLD_SECONDS = 5.0  # a finished sample waits this long for its grades, and is then saved without them
_PAID_HOLD_SECONDS = 0.1


def submit_reply(
    pool: GradingPool, model: ModelSettings, problem: Problem, output: Any, reference: Response | None = None
) -> Future[Grade | None] | None:
    text = graded_text(model, output)
    return None if text is None else pool.submit(problem, Response(text, output.finish_reason != "stop"), reference)


def ungraded_outputs(folder: Path, manifest: Manifest) -> list[tuple[Record, list[tuple[Cell, Any]]]]:
    """The stored rows that have no verdict, by sample, each with an empty part to take their verdicts."""
    store = Store(folder, manifest, OUTPUT_FIELDS)
    outputs: dict[int, list[tuple[Cell, Any]]] = {}
    for row in stored_outputs(store, ~store.rows["graded"]):
        outputs.setdefault(row.record, []).append((store.cells[row.cell], row))
    keys, seeds = list(store.parts), store.samples["seed"].to_pylist()
    return [(Record(*keys[n], seeds[n]), found) for n, found in outputs.items() if keys[n][0] in manifest.problems]


@dataclass(eq=False)
class _Waiting:
    part: Record  # what is not yet handed back: at first the sample, and then the verdicts that came after it
    left: int = 0


class Scorer:
    """Hands back each record with its grades or, where those are slow, first the record and then its verdicts.

    With `references`, a sample is graded once its reference has come, and is handed back ungraded until then.
    """

    def __init__(
        self,
        pool: GradingPool,
        model: ModelSettings,
        problems: Mapping[str, Problem],
        references: References | None = None,
        *,
        paid: bool = False,
    ) -> None:
        self._hold_seconds = _PAID_HOLD_SECONDS if paid else HOLD_SECONDS
        self._pool, self._model, self._problems, self._references = pool, model, problems, references
        self._parked: dict[Key, list[tuple[Record, list[tuple[Cell, Any]]]]] = {}  # by the reference that they await
        self._held: dict[_Waiting, float] = {}  # since when, oldest first
        self._ready: list[_Waiting] = []
        self._ended: deque[tuple[_Waiting, Cell, Future[Grade | None]]] = deque()
        self._news = threading.Event()
        self._open = 0
        self._dropping = False
        self._failure: BaseException | None = None

    def __len__(self) -> int:
        """How many samples still await a grade."""
        return self._open

    def add(self, record: Record, *, grade: bool = True) -> None:
        ungraded = [(cell, row.outcome) for cell, row in record.rows.items() if row.correct is None]
        self.add_outputs(record, ungraded if grade else [])
        if self._references:
            self._references.note(record.key, {cell: row.outcome for cell, row in record.rows.items()})
            for parked in self._parked.pop(record.key, ()):
                self.add_outputs(*parked)

    def add_outputs(self, part: Record, outputs: list[tuple[Cell, Any]]) -> None:
        """The outputs may be those of stored rows. `part` then gets only their verdicts."""
        waiting, problem = _Waiting(part), self._problems[part.problem_id]
        reference = self._references.of(*part.key) if self._references else None
        if self._references and reference is None and outputs:
            later = Record(part.problem_id, part.sample, part.seed), outputs
            self._parked.setdefault((part.problem_id, reference_of(part.sample)), []).append(later)
            outputs = []
        for cell, output in outputs:
            if output.finish_reason == FAILED:
                continue
            if future := submit_reply(self._pool, self._model, problem, output, reference):
                waiting.left += 1
                future.add_done_callback(partial(self._note, waiting, cell))
            else:
                part.judge(cell, NO_ANSWER)
        self._held[waiting] = time.monotonic()
        self._open += waiting.left > 0
        if not waiting.left:
            self._ready.append(waiting)

    def wait(self, seconds: float) -> None:
        """Until a grade comes in."""
        if self._open:
            self._news.wait(seconds)

    def take(self, *, everything: bool = False) -> list[Record]:
        """The parts to save now."""
        self._news.clear()
        now = time.monotonic()
        while self._ended and not self._dropping:
            waiting, cell, future = self._ended.popleft()
            self._failure = self._failure or future.exception()
            if not future.exception() and (grade := future.result()):
                waiting.part.judge(cell, grade)
                self._held.setdefault(waiting, now)
            waiting.left -= 1
            if not waiting.left:
                self._open -= 1
                self._ready.append(waiting)
        for waiting, since in self._held.items():
            if since > now - self._hold_seconds and not everything:
                break
            self._ready.append(waiting)
        parts = []
        for waiting in self._ready:
            if self._held.pop(waiting, None) is not None:
                part = waiting.part
                parts += [part] if part.branches or part.rows or part.verdicts else []
                waiting.part = Record(part.problem_id, part.sample, part.seed)
        self._ready = []
        return parts

    def drop_new_grades(self) -> None:
        """Those that have come in since the last `take`, and all later ones."""
        self._dropping = True

    def raise_failure(self) -> None:
        """Raises the error of a grader that cannot work at all, as when a package is missing."""
        if self._failure:
            raise self._failure

    def _note(self, waiting: _Waiting, cell: Cell, future: Future[Grade | None]) -> None:
        if not future.cancelled():
            self._ended.append((waiting, cell, future))
            self._news.set()
