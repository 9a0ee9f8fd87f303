"""Grades the rows of records in the background. Only the reply is graded."""

from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

from thinklab.datasets.problems import Problem
from thinklab.grading.base import Grade, Response
from thinklab.grading.pool import GradingPool
from thinklab.runs.record import Record, Row
from thinklab.runs.settings import ModelSettings


def graded_text(model: ModelSettings, output: Any) -> str | None:
    """What a grader reads of an output (an outcome, or a row like one), or None where it can hold no answer."""
    if output.reopened or not output.graded_reply.strip():
        return None
    # A text marker such as "The final answer is" belongs to the sentence that the reply finishes.
    marker = "" if model.think_start else model.think_end or ""
    return marker + output.graded_reply


def submit_reply(pool: GradingPool, model: ModelSettings, problem: Problem, output: Any) -> Future[Grade] | None:
    text = graded_text(model, output)
    return None if text is None else pool.submit(problem, Response(text, output.finish_reason != "stop"))


class Scorer:
    """Holds records until their grades are in."""

    def __init__(self, pool: GradingPool, model: ModelSettings, problems: Mapping[str, Problem]) -> None:
        self._pool, self._model, self._problems = pool, model, problems
        self._pending: list[tuple[Record, list[tuple[Row, Future[Grade]]]]] = []

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, record: Record) -> None:
        grades = []
        for row in record.rows.values():
            if row.correct is None:
                row.correct = False
                if future := submit_reply(self._pool, self._model, self._problems[record.problem_id], row.outcome):
                    grades.append((row, future))
        self._pending.append((record, grades))

    def take(self, seconds: float = 0) -> list[Record]:
        """The records that are graded, waiting up to `seconds` for the rest."""
        if seconds:
            wait([future for _, grades in self._pending for _, future in grades], seconds)
        ready, waiting = [], []
        for record, grades in self._pending:
            while grades and grades[-1][1].done() and not grades[-1][1].exception():
                row, future = grades[-1]
                row.correct, row.predicted = future.result().correct, future.result().predicted
                grades.pop()
            if grades:
                waiting.append((record, grades))
            else:
                ready.append(record)
        self._pending = waiting
        return ready

    def raise_failure(self) -> None:
        """Raises the error of a grade that could not be made at all: that must not pass for a wrong answer."""
        for _, grades in self._pending:
            if grades and grades[-1][1].done():
                grades[-1][1].result()
