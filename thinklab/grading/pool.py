"""Grades responses in the background, so that generation never waits for a grade."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from thinklab.errors import InputError, ThinklabError, ThinklabWarning
from thinklab.grading.base import Grade, Grader, NotGraded, Response, Undecided
from thinklab.grading.function import FunctionGrader, GraderFunction
from thinklab.grading.kinds import KINDS, ByKind

if TYPE_CHECKING:
    from thinklab.datasets.problems import Problem

GraderChoice = str | GraderFunction | Grader | None
CACHE_SIZE = 2048  # responses repeat among the cells of one sample, which arrive together


def as_grader(choice: GraderChoice) -> Grader:
    if isinstance(choice, Grader):
        return choice
    if callable(choice):
        return FunctionGrader(choice)
    if choice not in (None, *KINDS):
        message = f"Unknown grader {choice!r}: give one of {', '.join(KINDS)}, or a function (reply, answer) -> bool."
        raise InputError(message, field="grader")
    return ByKind(choice)


class GradingPool:
    """A response that cannot be graded counts as wrong, and leaving the `with` block warns how many did.

    A future raises only where no grade is possible at all, as when math-verify is missing.
    """

    def __init__(self, grader: GraderChoice = None) -> None:
        self._grader = as_grader(grader)
        self.name = self._grader.name or type(self._grader).__name__
        self._quick = ThreadPoolExecutor(1, "thinklab-grading")
        self._slow = ThreadPoolExecutor(self._grader.concurrency, "thinklab-grading")
        self._future = lru_cache(CACHE_SIZE)(self._start)
        self._pending: set[Future[Grade]] = set()
        self._failures: list[tuple[str, str]] = []  # cause and detail
        self._warned = self._closed = False

    def __enter__(self) -> GradingPool:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._closed = True
        try:
            if error is None:
                wait(self._pending.copy())
        finally:
            for future in self._pending.copy():
                if future.cancel():
                    future.set_running_or_notify_cancel()  # wakes whoever waits on it
            for threads in (self._quick, self._slow):
                threads.shutdown(wait=False, cancel_futures=True)
            self._grader.close()
            self._future.cache_clear()
        if total := len(self._failures):
            counts = Counter(cause for cause, _ in self._failures)
            warnings.warn(
                f"{total:,} distinct {'response was' if total == 1 else 'responses were'} counted wrong because "
                f"grading failed ({'; '.join(f'{count:,} {cause}' for cause, count in counts.items())}). "
                f"The first: {self._failures[0][1]}. run.regrade(...) grades again without a model.",
                ThinklabWarning,
                stacklevel=2,
            )

    def submit(self, problem: Problem, response: Response) -> Future[Grade]:
        """Returns the future grade at once. A response that was lately submitted is not graded again."""
        if self._closed:
            raise ThinklabError("This grading pool is closed: submit responses inside its `with` block.")
        if self._failures and not self._warned:
            self._warned = True  # a broken grader should not come to light only after hours of generation
            message = f"The grader failed: {self._failures[0][1]}. Such responses count as wrong; the work goes on."
            warnings.warn(message, ThinklabWarning, stacklevel=2)
        return self._future(problem, response)

    def _start(self, problem: Problem, response: Response) -> Future[Grade]:
        future: Future[Grade] = Future()
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        self._quick.submit(self._fulfil, future, partial(self._grader.grade, problem, response))
        return future

    def _fulfil(self, future: Future[Grade], work: Callable[[], Grade | Undecided]) -> None:
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                outcome = work()
            except NotGraded as failure:
                if not future.cancelled():
                    self._failures.append((failure.cause, str(failure)))
                outcome = Grade(False, failure.predicted)
            except Exception as error:
                future.set_exception(error)
                return
            if isinstance(outcome, Grade):
                future.set_result(outcome)
            else:
                self._slow.submit(self._fulfil, future, outcome.settle)
