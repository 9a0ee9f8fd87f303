"""Trunks and their forks: which tokens the cells of one sample still need, and what each cell holds."""

from dataclasses import dataclass

from thinklab.budgets.scores import UNSCORED, Score, write_scores
from thinklab.budgets.trace import Fork, Trace
from thinklab.chat.continuation import Continuation
from thinklab.chat.probing import Attempt
from thinklab.chat.prompts import Chat, Prompt
from thinklab.datasets.problems import Problem
from thinklab.runs.cells import Cell, unlimited_last
from thinklab.runs.record import TRUNK, Branch, Record, Row, trunk_of
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.probes import Probes

_SLACK = 8  # tokens past a budget, by when a rule that skips the opening marker or awaits a whole character has forked


@dataclass
class _Walker:
    """Follows the tree for one rule and thinking budget, as far as the largest response budget of its cells."""

    cells: list[Cell]
    prompt: Prompt
    trace: Trace
    branch: int

    @property
    def finished(self) -> bool:
        """One without cells only leads the probes along the thinking."""
        return bool(self.trace.finish or (self.trace.close and not self.cells))


@dataclass
class _Asked:
    """A branch that the model is continuing."""

    start: int  # its length when it was asked for
    looks: list[int]  # numbers of new tokens at which a walker can fork off it, the next one last
    scores: list[Score] | None  # of the new tokens, which the session writes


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
        self._probes: Probes | None = None
        prompts: dict[int, Prompt] = {}
        for variant in plan.grid.variants:
            rule, thinking, _ = variant
            if cells := list(filter(record.lacks, map(variant.cell, plan.grid.response))):
                request = plan.request(rule, thinking, max((c.response_budget for c in cells), key=unlimited_last))
                if (root := trunk_of(rule, thinking)) not in prompts:
                    prompts[root] = chat.prompt(plan.messages(problem, variant), request)
                policy = chat.policy(prompts[root], request)
                if not (rule.early_exit and policy.thinks):
                    self._start(cells, prompts[root], Trace(policy), root)
                    continue
                if self._probes is None:
                    self._probes = Probes(chat, prompts[root], policy, record, plan.kind_of(problem))
                    self._start([], prompts[root], self._probes.scout, root)
                self._probes.add(cells, rule.early_exit, request, policy)

    @property
    def finished(self) -> bool:
        probed = self._probes is None or self._probes.finished
        return probed and not self._asked and all(walker.finished for walker in self._walkers)

    @property
    def unopened(self) -> bool:
        return any(walker.trace.unopened for walker in self._walkers if walker.cells)

    def needs(self) -> list[tuple[int | Attempt, Continuation]]:
        """Walks as far as the known tokens go. Returns what to ask for, by branch or probe; nothing is asked twice."""
        probes = self._probe()
        stuck: dict[int, list[_Walker]] = {}
        for walker in self._walkers:
            if not self._walk(walker) and walker.branch not in self._asked:
                stuck.setdefault(walker.branch, []).append(walker)
        needed = [(branch, self._continuation(branch, walkers)) for branch, walkers in stuck.items()]
        for branch, continuation in needed:
            thinking = (walker.trace for walker in stuck[branch] if not walker.trace.close)
            looks = {trace.horizon() + _SLACK - len(continuation.prefix) for trace in thinking}
            looks |= {at + 1 - len(continuation.prefix) for at in self._probed(stuck[branch])}
            length = self.record.branches[branch].length
            self._asked[branch] = _Asked(length, sorted(looks, reverse=True), continuation.scores)
        return [*probes, *needed]

    def extend(self, index: int | Attempt, tokens: list[int]) -> None:
        """Takes all that the model has made so far for what `needs` asked of a branch."""
        if isinstance(index, int) and (asked := self._asked.get(index)):
            branch = self.record.branches[index]
            new = slice(branch.length - asked.start, len(tokens))
            if branch.scores is not None and asked.scores is not None:
                write_scores(branch.scores, len(branch.tokens), asked.scores[new])
            self.record.generated_tokens += len(tokens[new])
            branch.tokens.extend(tokens[new])

    def look(self, index: int | Attempt, tokens: list[int]) -> bool:
        """Takes an unfinished answer if it has passed a budget, so that the fork runs beside its trunk."""
        looks = self._asked[index].looks if isinstance(index, int) else []
        if not looks or len(tokens) < looks[-1]:
            return False
        looks[:] = [count for count in looks if count > len(tokens)]
        self.extend(index, tokens)
        return True

    def grow(self, index: int | Attempt, tokens: list[int]) -> None:
        """Takes the whole answer to what `needs` asked."""
        if isinstance(index, int):
            self.extend(index, tokens)
            del self._asked[index]
        elif self._probes:
            self._probes.take(index, tokens)

    def fill(self) -> Record:
        """The record with its new rows, not yet graded."""
        for walker in self._walkers:
            for cell in walker.cells:
                self.record.rows[cell] = Row(
                    walker.branch, walker.trace.with_response_budget(cell.response_budget).outcome()
                )
        return self.record.spelled(self._chat.vocabulary)

    def _start(self, cells: list[Cell], prompt: Prompt, trace: Trace, root: int) -> None:
        self._walkers.append(_Walker(cells, prompt, trace, self._branch(root, Fork(0, ()))))

    def _probe(self) -> list[tuple[Attempt, Continuation]]:
        """Starts a walker for each early exit that has become known. Returns the probes to ask for."""
        if self._probes is None:
            return []
        self._walk(next(walker for walker in self._walkers if not walker.cells))
        for cells, trace in self._probes.decided():
            self._start(cells, self._probes.prompt, trace, TRUNK)
        return self._probes.needs(self.record.seed)

    def _probed(self, walkers: list[_Walker]) -> list[int]:
        """Where probes will fork off the branch that these walkers wait on."""
        return self._probes.positions if self._probes and not all(walker.cells for walker in walkers) else []

    def _walk(self, walker: _Walker) -> bool:
        trace = walker.trace
        while not walker.finished:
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
        return walker.finished

    def _branch(self, parent: int, fork: Fork) -> int:
        key = (parent, *fork)
        if key not in self._index:
            self._index[key] = len(self.record.branches)
            scores = [UNSCORED] * len(fork.forced) if self._plan.logprobs else None
            self.record.branches.append(Branch(parent, fork.at, len(fork.forced), list(fork.forced), [], 0, scores))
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
            fork_points=tuple({*(t.horizon() - 1 for t in traces if t.close is None), *self._probed(walkers)}),
            scores=[] if self._plan.logprobs else None,
        )
