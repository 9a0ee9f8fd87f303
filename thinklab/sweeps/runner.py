"""Keeps a model busy with trunks and forks, and hands back each sample as its last cell ends."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

from thinklab.engine.continuation import Continuer
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.record import Record
from thinklab.sweeps.tree import Tree
from thinklab.tasks.problems import Problem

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


def generate(model: Continuer, plan: Plan, jobs: Iterable[Job]) -> Generator[Progress, None, None]:
    """Takes a job only when the model has room for it, so memory does not grow with their number."""
    jobs = iter(jobs)
    open_trees: set[Tree] = set()
    finished: list[Tree] = []
    with model.session() as session:

        def advance(tree: Tree) -> None:
            for branch, continuation in tree.needs():
                session.submit((tree, branch), continuation)
            if tree.finished:
                open_trees.remove(tree)
                finished.append(tree)

        counted, exhausted = 0, False
        while open_trees or not exhausted:
            while not exhausted and (session.hungry or not open_trees) and len(finished) < _MOST_AT_ONCE:
                if job := next(jobs, None):
                    tree = Tree(model.chat, plan, *job)
                    open_trees.add(tree)
                    advance(tree)
                else:
                    exhausted = True
            if open_trees:
                for (tree, branch), tokens in session.poll():
                    tree.grow(branch, tokens)
                    advance(tree)
            new_tokens, counted = session.generated_tokens - counted, session.generated_tokens
            yield Progress([tree.fill() for tree in finished], new_tokens, sum(tree.unopened for tree in finished))
            finished.clear()
