"""Keeps a model busy with trunks and forks, and hands back each sample as its last cell ends."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from thinklab.chat.continuation import Continuer, Session
from thinklab.chat.prompts import Chat
from thinklab.runs.record import Record
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Job, ModelSource, Progress, Runner
from thinklab.sweeps.tree import Tree

_MOST_AT_ONCE = 64  # samples that stored branches alone complete, before the caller gets a turn


class Forks(ModelSource[Continuer]):
    """No request has a live limit here: the model only samples, and the host places each fork by the rule."""

    @contextmanager
    def runner(self, plan: Plan) -> Iterator[Runner]:
        with self.model.session() as session:
            yield _Runner(self.chat, plan, session)


class _Runner(Runner):
    def __init__(self, chat: Chat, plan: Plan, session: Session) -> None:
        super().__init__()
        self._chat, self._plan, self._session = chat, plan, session
        self._open: set[Tree] = set()
        self._finished: list[Tree] = []
        self._counted = 0

    def work(self, next_job: Callable[[], Job | None]) -> Progress | None:
        session = self._session
        while (session.has_room or not self._open) and len(self._finished) < _MOST_AT_ONCE and (job := next_job()):
            tree = Tree(self._chat, self._plan, *job)
            self._open.add(tree)
            self._advance(tree)
        outputs = 0
        if self._open:
            ended = session.poll()
            for (tree, branch), tokens in ended:  # first, so that a failure further on loses none of them
                tree.grow(branch, tokens)
            going = session.under_way()
            outputs = len(ended) + len(going)
            passed = [tree for (tree, branch), tokens in going if tree.look(branch, tokens)]
            for tree in dict.fromkeys([*(tree for (tree, _), _ in ended), *passed]):
                self._advance(tree)
        elif not self._finished:
            return None
        new_tokens, self._counted = session.generated_tokens - self._counted, session.generated_tokens
        finished = self._finished
        progress = Progress([tree.fill() for tree in finished], new_tokens, sum(tree.unopened for tree in finished))
        self._finished = []
        return progress._replace(steps=new_tokens / max(outputs, 1)) if session.shows_tokens else progress

    def under_way(self) -> Iterable[Record]:
        for (tree, branch), tokens in self._session.under_way():
            tree.extend(branch, tokens)
        return [tree.record for tree in (*self._open, *self._finished)]

    def _advance(self, tree: Tree) -> None:
        for branch, continuation in tree.needs():
            self._session.submit((tree, branch), continuation)
        if tree.finished:
            self._open.remove(tree)
            self._finished.append(tree)
