"""Keeps a model busy with trunks and forks, and hands back each sample as its last cell ends."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile

from thinklab.chat.continuation import Continuer, Session
from thinklab.chat.prompts import Chat
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Job, ModelSource, Progress, Runner
from thinklab.sweeps.tree import Tree

KEEP_SECONDS = 10.0  # a finished branch waits this long for the rest of its sample, and is then saved alone
_MOST_AT_ONCE = 64  # samples that stored branches alone complete, before the caller gets a turn


class Forks(ModelSource[Continuer]):
    """No request has a live limit here: the model only samples, and the host places each fork by the rule."""

    @contextmanager
    def runner(self, plan: Plan) -> Iterator[Runner]:
        with self.model.session() as session:
            yield _Runner(self.chat, plan, session)


class _Runner:
    def __init__(self, chat: Chat, plan: Plan, session: Session) -> None:
        self._chat, self._plan, self._session = chat, plan, session
        self._open: set[Tree] = set()
        self._finished: list[Tree] = []
        self._unsaved: dict[Tree, float] = {}  # since when, oldest first
        self._counted = 0

    def step(self, next_job: Callable[[], Job | None]) -> Progress | None:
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
