"""Grade replies in the background, so that generation never waits for a grade."""

from __future__ import annotations

import contextlib
import hashlib
import queue
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass
from functools import partial

from thinklab.datasets.problems import KINDS
from thinklab.errors import InputError, ThinklabError, ThinklabWarning
from thinklab.grading.function import GraderFunction, UserGrader
from thinklab.grading.kinds import Grade, Undecided, grade_quickly
from thinklab.grading.math import algebra

Grader = str | GraderFunction | None

CACHE_SIZE = 20_000
USER_SECONDS = 10.0


@dataclass(frozen=True)
class _Job:
    key: bytes
    reply: str
    answer: str
    kind: str
    truncated: bool

    @classmethod
    def of(cls, reply: str, answer: str, kind: str, truncated: bool) -> _Job:
        key = hashlib.blake2b(ascii((reply, answer, kind, truncated)).encode(), digest_size=16).digest()
        return cls(key, reply, answer, kind, truncated)


class GradingPool:
    """Grades by each problem's kind (`grader=None`), by one named kind, or by a function `(reply, answer)`.

    A function has `timeout` seconds a call. A grade that fails or runs out of time counts as wrong, and leaving the
    context warns how many did. A future raises only where no grade is possible, as when math-verify is missing.
    """

    def __init__(self, grader: Grader = None, *, timeout: float = USER_SECONDS) -> None:
        if not (grader is None or callable(grader) or grader in KINDS):
            raise InputError(
                f"Unknown grader {grader!r}: give one of {', '.join(KINDS)}, or a function (reply, answer) -> bool.",
                field="grader",
            )
        self._kind = grader if isinstance(grader, str) else None
        self._user = UserGrader(grader, timeout) if callable(grader) else None
        self.name = self._user.name if self._user else self._kind or "auto"
        self._lock = threading.Lock()
        self._pending: dict[bytes, Future[Grade]] = {}
        self._graded: OrderedDict[bytes, Grade] = OrderedDict()
        self._failures: Counter[str] = Counter()
        self._first_failure: str | None = None
        self._warned = self._closed = False
        # Two lanes, so that a slow comparison holds up no plain number.
        self._quick, self._slow = _Lane(1), _Lane(algebra.PROCESSES)

    def __enter__(self) -> GradingPool:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._closed = True
        try:
            if error is None:
                wait([future for future in self._unfinished() if not future.cancelled()])
        finally:
            for future in self._unfinished():
                if future.cancel():
                    future.set_running_or_notify_cancel()  # wakes whoever waits on it
            self._quick.close()
            self._slow.close()
            if self._user:
                self._user.close()
            algebra.stop_idle()
        if self._failures:
            counts = "; ".join(f"{count:,} {cause}" for cause, count in self._failures.items())
            total = self._failures.total()
            warnings.warn(
                f"{total:,} distinct {'reply was' if total == 1 else 'replies were'} counted wrong because grading "
                f"failed ({counts}). The first: {self._first_failure}. run.regrade(...) grades again without a model.",
                ThinklabWarning,
                stacklevel=2,
            )

    def submit(self, reply: str, answer: str, kind: str = "math", truncated: bool = False) -> Future[Grade]:
        """Return the future grade at once. Identical inputs are graded once."""
        if self._closed:
            raise ThinklabError("This grading pool is closed: submit replies inside its `with` block.")
        if self._user and self._first_failure and not self._warned:
            self._warned = True  # a broken grader should not come to light only after hours of generation
            message = f"The grader failed: {self._first_failure}. Such replies count as wrong; the work goes on."
            warnings.warn(message, ThinklabWarning, stacklevel=2)
        jobs = [_Job.of(reply, answer, self._kind or kind, bool(truncated))]
        if self._user and not self._user.takes_truncated:  # then one call serves the reply both cut and whole
            jobs.append(_Job.of(reply, answer, self._kind or kind, not truncated))
        job = jobs[0]
        with self._lock:
            if job.key in self._pending and not self._pending[job.key].cancelled():
                return self._pending[job.key]
            future: Future[Grade] = Future()
            if job.key in self._graded:
                self._graded.move_to_end(job.key)
                future.set_result(self._graded[job.key])
                return future
            self._pending[job.key] = future
            for twin in jobs[1:]:
                self._pending.setdefault(twin.key, Future())
        if self._user:
            self._user.submit(reply, answer, job.truncated, partial(self._finish_for_user, jobs))
        else:
            self._quick.put(partial(self._attempt, job, partial(self._grade, job)))
        return future

    def _unfinished(self) -> list[Future[Grade]]:
        with self._lock:
            return list(self._pending.values())

    def _attempt(self, job: _Job, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            self._finish(job, error)

    def _grade(self, job: _Job) -> None:
        outcome = grade_quickly(job.reply, job.answer, job.kind, job.truncated)
        if isinstance(outcome, Grade):
            self._finish(job, outcome)
        else:
            self._slow.put(partial(self._attempt, job, partial(self._settle, job, outcome)))

    def _settle(self, job: _Job, undecided: Undecided) -> None:
        if (settled := undecided.settle()) is None:
            self._note("timed out", f"comparing {undecided.predicted[:80]!r} took over {algebra.SECONDS:g} s")
        self._finish(job, settled or Grade(False, undecided.predicted))

    def _finish_for_user(self, jobs: list[_Job], result: bool | Grade, failure: tuple[str, str] | None) -> None:
        if failure:
            self._note(*failure)
        for job in jobs:
            self._attempt(job, partial(self._complete, job, result))

    def _complete(self, job: _Job, result: bool | Grade) -> None:
        """Add to a bare verdict what was answered, which majority votes need."""
        if isinstance(result, bool):
            predicted = None
            with contextlib.suppress(InputError):  # a gold that only the user's function understands
                predicted = grade_quickly(job.reply, job.answer, job.kind, job.truncated).predicted
            if predicted is None and result:
                predicted = job.reply.strip()[-200:]
            result = Grade(result, predicted)
        self._finish(job, result)

    def _note(self, cause: str, detail: str) -> None:
        with self._lock:
            self._failures[cause] += 1
            self._first_failure = self._first_failure or detail

    def _finish(self, job: _Job, outcome: Grade | Exception) -> None:
        with self._lock:
            future = self._pending.get(job.key)
            if isinstance(outcome, Grade):
                self._graded[job.key] = outcome
                if len(self._graded) > CACHE_SIZE:
                    self._graded.popitem(last=False)
        with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
            if future and isinstance(outcome, Grade):
                future.set_result(outcome)
            elif future and isinstance(outcome, Exception):
                future.set_exception(outcome)
        with self._lock:
            if self._pending.get(job.key) is future:
                self._pending.pop(job.key, None)


class _Lane:
    """Threads that start with the first task. Unlike an executor's, they never hold up the interpreter's exit."""

    def __init__(self, threads: int) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = threads
        self._first = threading.Lock()
        self._closed = False

    def put(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        if self._first.acquire(blocking=False):
            for _ in range(self._threads):
                threading.Thread(target=self._work, name="thinklab-grading", daemon=True).start()

    def _work(self) -> None:
        while (task := self._tasks.get()) and not self._closed:
            task()

    def close(self) -> None:
        self._closed = True
        for _ in range(self._threads):
            self._tasks.put(None)
