"""Keeps a model busy with trunks and forks, and hands back each sample as its last cell ends."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from thinklab.chat.continuation import Continuer, Session
from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Problem
from thinklab.runs.record import Record
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.tree import Tree

KEEP_SECONDS = 10.0  # a finished branch waits this long for the rest of its sample, and is then saved alone
_MOST_AT_ONCE = 64  # samples that stored branches alone complete, before the caller gets a turn


class Job(NamedTuple):
    """One sample of a problem, with whatever is already stored of it."""

    problem: Problem
    record: Record


class Progress(NamedTuple):
    """What happened since the last one. These come at least every few seconds, so that the caller can save."""

    records: list[Record]  # complete, but for the grades of their new rows
    generated_tokens: int = 0
    unopened: int = 0  # of the records, those whose output never opened a thinking block
    unfinished: Sequence[Record] = ()  # copies of samples that have finished branches, and have long awaited others


class Runner:
    """The trees under way in one session."""

    def __init__(self, chat: Chat, plan: Plan, session: Session) -> None:
        self._chat, self._plan, self._session = chat, plan, session
        self._open: set[Tree] = set()
        self._finished: list[Tree] = []
        self._unsaved: dict[Tree, float] = {}  # since when, oldest first
        self._counted = 0

    def step(self, next_job: Callable[[], Job | None]) -> Progress | None:
        """Takes the jobs that the model has room for, and works for a moment. None where there is nothing to do."""
        session = self._session
        while (session.has_room or not self._open) and len(self._finished) < _MOST_AT_ONCE and (job := next_job()):
            tree = Tree(self._chat, self._plan, *job)
            self._open.add(tree)
            self._advance(tree)
        if self._open:
            for (tree, branch), tokens in session.poll():
                tree.grow(branch, tokens)
                self._unsaved.setdefault(tree, time.monotonic())
                self._advance(tree)
        elif not self._finished:
            return None
        finished, self._finished = self._finished, []
        new_tokens, self._counted = session.generated_tokens - self._counted, session.generated_tokens
        overdue = list(takewhile(lambda tree: self._unsaved[tree] <= time.monotonic() - KEEP_SECONDS, self._unsaved))
        for tree in overdue:
            del self._unsaved[tree]
        unopened, unfinished = sum(tree.unopened for tree in finished), [tree.record.copy() for tree in overdue]
        return Progress([tree.fill() for tree in finished], new_tokens, unopened, unfinished)

    def _advance(self, tree: Tree) -> None:
        for branch, continuation in tree.needs():
            self._session.submit((tree, branch), continuation)
        if tree.finished:
            self._open.remove(tree)
            self._unsaved.pop(tree, None)
            self._finished.append(tree)


def generate(model: Continuer, plan: Plan, jobs: Iterable[Job]) -> Generator[Progress, None, None]:
    """Takes a job only when the model has room for it, so memory does not grow with their number."""
    waiting = iter(jobs)
    with model.session() as session:
        runner = Runner(model.chat, plan, session)
        while (progress := runner.step(lambda: next(waiting, None))) is not None:
            yield progress
