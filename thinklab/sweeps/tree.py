"""Trunks and their forks: which tokens the cells of one sample still need, and what each cell holds."""

from dataclasses import dataclass

from thinklab.budgets.trace import Fork, Trace
from thinklab.chat.continuation import Continuation
from thinklab.chat.prompts import Chat, Prompt
from thinklab.datasets.problems import Problem
from thinklab.runs.cells import Cell, unlimited_last
from thinklab.runs.record import TRUNK, Branch, Record, Row, trunk_of
from thinklab.sweeps.plan import Plan

_SLACK = 8  # tokens past a budget, by when a rule that skips the opening marker or awaits a whole character has forked


@dataclass
class _Walker:
    """Follows the tree for one rule and thinking budget, as far as the largest response budget of its cells."""

    cells: list[Cell]
    prompt: Prompt
    trace: Trace
    branch: int


@dataclass
class _Asked:
    """A branch that the model is continuing."""

    start: int  # its length when it was asked for
    looks: list[int]  # numbers of new tokens at which a walker can fork off it, the next one last


class Tree:
    """Fills `record` with the cells it lacks. Branches that it already holds are used, and grown where needed."""

    def __init__(self, chat: Chat, plan: Plan, problem: Problem, record: Record) -> None:
        self.record = record
        self._chat, self._plan = chat, plan
        self._index = {
            (b.parent, b.at, tuple(record.tokens(i, b.at, b.at + b.forced))): i for i, b in enumerate(record.branches)
        }
        self._asked: dict[int, _Asked] = {}
        self._walkers: list[_Walker] = []
        prompts: dict[int, Prompt] = {}
        for variant in plan.grid.variants:
            rule, thinking, _ = variant
            if cells := list(filter(record.lacks, map(variant.cell, plan.grid.response))):
                request = plan.request(rule, thinking, max((c.response_budget for c in cells), key=unlimited_last))
                if (root := trunk_of(rule, thinking)) not in prompts:
                    prompts[root] = chat.prompt(plan.messages(problem, variant), request)
                trace = Trace(chat.policy(prompts[root], request))
                self._walkers.append(_Walker(cells, prompts[root], trace, self._branch(root, Fork(0, ()))))

    @property
    def finished(self) -> bool:
        return not self._asked and all(walker.trace.finish for walker in self._walkers)

    @property
    def unopened(self) -> bool:
        return any(walker.trace.unopened for walker in self._walkers)

    def needs(self) -> list[tuple[int, Continuation]]:
        """Walks as far as the known tokens go. Returns what to ask for, by branch; nothing is asked for twice."""
        stuck: dict[int, list[_Walker]] = {}
        for walker in self._walkers:
            if not self._walk(walker) and walker.branch not in self._asked:
                stuck.setdefault(walker.branch, []).append(walker)
        needed = [(branch, self._continuation(branch, walkers)) for branch, walkers in stuck.items()]
        for branch, continuation in needed:
            thinking = (walker.trace for walker in stuck[branch] if not walker.trace.close)
            looks = {trace.horizon() + _SLACK - len(continuation.prefix) for trace in thinking}
            self._asked[branch] = _Asked(self.record.branches[branch].length, sorted(looks, reverse=True))
        return needed

    def unseen(self, index: int, tokens: list[int]) -> list[int]:
        """Of all that the model has made so far for what `needs` asked of a branch, the part that the record lacks."""
        asked = self._asked.get(index)
        return tokens[self.record.branches[index].length - asked.start :] if asked else []

    def look(self, index: int, tokens: list[int]) -> bool:
        """Takes an unfinished answer if it has passed a budget, so that the fork runs beside its trunk."""
        looks = self._asked[index].looks
        if not looks or len(tokens) < looks[-1]:
            return False
        looks[:] = [count for count in looks if count > len(tokens)]
        self._extend(index, tokens)
        return True

    def grow(self, index: int, tokens: list[int]) -> None:
        """Takes the whole answer to what `needs` asked of a branch."""
        self._extend(index, tokens)
        del self._asked[index]

    def fill(self) -> Record:
        """The record with its new rows, not yet graded."""
        for walker in self._walkers:
            for cell in walker.cells:
                self.record.rows[cell] = Row(
                    walker.branch, walker.trace.with_response_budget(cell.response_budget).outcome()
                )
        return self.record.spelled(self._chat.vocabulary)

    def _extend(self, index: int, tokens: list[int]) -> None:
        new = self.unseen(index, tokens)
        self.record.branches[index].tokens.extend(new)
        self.record.generated_tokens += len(new)

    def _walk(self, walker: _Walker) -> bool:
        trace = walker.trace
        while not trace.finish:
            known = self.record.tokens(walker.branch, len(trace.tokens), trace.horizon())
            if trace.close:
                trace.reply(known)
            elif fork := trace.think(known):
                walker.branch = self._branch(walker.branch, fork)
                continue
            if not known:
                if self.record.logged is not None and self.record.branches[walker.branch].parent == TRUNK:
                    trace.finish = trace.finish or "length"  # as cut as the log
                break
        return trace.finish is not None

    def _branch(self, parent: int, fork: Fork) -> int:
        key = (parent, *fork)
        if key not in self._index:
            self._index[key] = len(self.record.branches)
            self.record.branches.append(Branch(parent, fork.at, len(fork.forced), list(fork.forced), []))
        return self._index[key]

    def _continuation(self, branch: int, walkers: list[_Walker]) -> Continuation:
        traces = [walker.trace for walker in walkers]
        path = self.record.tokens(branch, 0, self._plan.max_tokens)
        wants_whole_reply = any(t.reply_limit is None and len(t.forks) >= t.policy.waits for t in traces)
        return Continuation(
            prompt=walkers[0].prompt.ids,
            prefix=path,
            max_tokens=max(trace.horizon() for trace in traces) - len(path),
            sampling=self._plan.sampling,
            seed=self.record.seed,
            pause_at_close=not wants_whole_reply and any(trace.close is None for trace in traces),
        )
