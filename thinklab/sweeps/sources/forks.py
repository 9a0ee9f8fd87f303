"""Keeps a model busy with trunks and forks, and hands back each sample as its last cell ends.

A sample's branches form a tree, which a cursor follows for each rule and thinking budget. Where its rule forces tokens
or begins a bias, it moves to a fork, which cursors with the same tokens or bias share. Where it runs out of tokens, the
model is asked to continue that branch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from thinklab.core.cell import Cell, unlimited_last
from thinklab.core.problem import Problem
from thinklab.core.sampling import UNSCORED, Score, write_scores
from thinklab.grading.probes import Question
from thinklab.models.base import Continuation, Continuer, Session
from thinklab.models.probing import ProbeAttempt, Prober
from thinklab.models.prompts import Chat, Prompt
from thinklab.rules.policy import Policy, Probe
from thinklab.rules.request import Request
from thinklab.rules.trace import Fork, Trace
from thinklab.runs.record import TRUNK, Branch, Record, Row, trunk_of
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Job, ModelSource, Runner, SourceUpdate

_MOST_AT_ONCE = 64  # samples that stored branches alone complete, before the caller gets a turn
Target = int | ProbeAttempt  # what a continuation is for: a branch, by its place in the record, or a probe

_SLACK = 8  # tokens past a budget, by when a rule that skips the opening marker or awaits a whole character has forked


class Forks(ModelSource[Continuer]):
    """No request has a live limit here: the model only samples, and the host places each fork by the rule."""

    @contextmanager
    def runner(self, plan: Plan) -> Iterator[Runner]:
        with self.model.session() as session:
            yield _ForkRunner(self.model.chat, plan, session)


class _ForkRunner(Runner):
    def __init__(self, chat: Chat, plan: Plan, session: Session) -> None:
        super().__init__()
        self._chat, self._plan, self._session = chat, plan, session
        self._open: set[ForkTree] = set()
        self._finished: list[ForkTree] = []
        self._reported_tokens = 0

    def work(self, next_job: Callable[[], Job | None]) -> SourceUpdate | None:
        session = self._session
        while (session.has_room or not self._open) and len(self._finished) < _MOST_AT_ONCE and (job := next_job()):
            tree = ForkTree(self._chat, self._plan, job.problem, job.record)
            self._open.add(tree)
            self._advance(tree)
        if not self._open and not self._finished:
            return None
        outputs = self._poll() if self._open else 0
        tokens, self._reported_tokens = session.generated_tokens - self._reported_tokens, session.generated_tokens
        records = [tree.finished_record() for tree in self._finished]
        self._finished = []
        return SourceUpdate(records, tokens, steps=tokens / max(outputs, 1) if session.shows_tokens else None)

    def under_way(self) -> Iterable[Record]:
        for (tree, target), tokens in self._session.under_way():
            tree.take_partial(target, tokens)
        return [tree.with_rows() for tree in (*self._open, *self._finished)]

    def _poll(self) -> int:
        """Lets the model work for a moment, and returns the number of outputs that it worked on."""
        ended = self._session.poll()
        for (tree, target), tokens in ended:  # first, so that a failure further on loses none of them
            tree.take_final(target, tokens)
        going = self._session.under_way()
        changed = [tree for (tree, _), _ in ended]
        changed += [tree for (tree, target), tokens in going if tree.take_if_past_fork(target, tokens)]
        for tree in dict.fromkeys(changed):
            self._advance(tree)
        return len(ended) + len(going)

    def _advance(self, tree: ForkTree) -> None:
        for target, continuation in tree.needs():
            self._session.submit((tree, target), continuation)
        if tree.finished:
            self._open.remove(tree)
            self._finished.append(tree)


@dataclass
class _Cursor:
    """Goes as far as the largest response budget of its cells. One without cells only leads the probes."""

    cells: list[Cell]
    prompt: Prompt
    trace: Trace
    branch: int
    ended: bool = False  # as of its last whole advance, since an interrupt may land inside one

    @property
    def finished(self) -> bool:
        return bool(self.trace.finish or (self.trace.close and not self.cells))


@dataclass
class _GrowingBranch:
    """A branch that the model is continuing."""

    start: int  # its length when it was asked for
    fork_points: list[int]  # numbers of new tokens at which a cursor can fork off it, the next one last
    scores: list[Score] | None  # of the new tokens, which the session writes


class ForkTree:
    """Fills `record` with the cells that it lacks. Branches that it already holds are used, and grown where needed."""

    def __init__(self, chat: Chat, plan: Plan, problem: Problem, record: Record) -> None:
        self.record = record
        self._chat, self._plan = chat, plan
        self._branch_of = {  # by parent, place, forced tokens and bias
            (each.parent, each.at, tuple(record.tokens(index, each.at, each.at + each.forced)), each.bias): index
            for index, each in enumerate(record.branches)
        }
        self._growing: dict[int, _GrowingBranch] = {}
        self._cursors: list[_Cursor] = []
        self._probes: TrunkProbes | None = None

        prompts: dict[int, Prompt] = {}
        for variant in plan.grid.variants:
            cells = list(filter(record.lacks, map(variant.cell, plan.grid.response)))
            if not cells:
                continue
            response = max((cell.response_budget for cell in cells), key=unlimited_last)
            request = plan.request(variant.rule, variant.thinking, response, problem)
            trunk = trunk_of(variant.rule, variant.thinking)
            if trunk not in prompts:
                prompts[trunk] = chat.prompt(plan.messages(problem, variant), request)
            policy = chat.policy(prompts[trunk], request)
            if variant.rule.takes_probes and policy.thinks:
                if self._probes is None:
                    self._probes = TrunkProbes(chat, prompts[trunk], policy, record, plan.kind_of(problem))
                    self._start([], prompts[trunk], self._probes.scout, trunk)
                self._probes.add(cells, request, policy)
            else:
                self._start(cells, prompts[trunk], Trace(policy), trunk)

    @property
    def finished(self) -> bool:
        probed = self._probes is None or self._probes.finished
        return probed and not self._growing and all(cursor.finished for cursor in self._cursors)

    def needs(self) -> list[tuple[Target, Continuation]]:
        """Advances as far as the known tokens go, and returns what to ask for. Nothing is asked for twice."""
        needed: list[tuple[Target, Continuation]] = [*self._advance_probes()]
        waiting: dict[int, list[_Cursor]] = {}
        for cursor in self._cursors:
            self._advance(cursor)
            cursor.ended = cursor.finished
            if not cursor.finished and cursor.branch not in self._growing:
                waiting.setdefault(cursor.branch, []).append(cursor)
        return needed + [(branch, self._continue(branch, cursors)) for branch, cursors in waiting.items()]

    def take_partial(self, target: Target, tokens: list[int]) -> None:
        """Takes all that the model has made so far for a continuation."""
        if isinstance(target, int) and (growing := self._growing.get(target)):
            branch = self.record.branches[target]
            new = slice(branch.length - growing.start, len(tokens))
            if branch.scores is not None and growing.scores is not None:
                write_scores(branch.scores, len(branch.tokens), growing.scores[new])
            self.record.generated_tokens += len(tokens[new])
            branch.tokens.extend(tokens[new])

    def take_if_past_fork(self, target: Target, tokens: list[int]) -> bool:
        """Takes an unfinished continuation if it has passed a budget, so that the fork runs beside its trunk."""
        points = self._growing[target].fork_points if isinstance(target, int) else []
        if not points or len(tokens) < points[-1]:
            return False
        while points and points[-1] <= len(tokens):
            points.pop()
        self.take_partial(target, tokens)
        return True

    def take_final(self, target: Target, tokens: list[int]) -> None:
        """Takes a continuation that has ended."""
        if isinstance(target, int):
            self.take_partial(target, tokens)
            del self._growing[target]
        elif self._probes:
            self._probes.take(target, tokens)

    def with_rows(self) -> Record:
        """The record, with a row for each cell that has ended. An early exit's waits for all of the trunk's probes."""
        probed = self._probes is None or self._probes.finished
        for cursor in self._cursors:
            cells = list(filter(self.record.lacks, cursor.cells))
            if cells and cursor.ended and (probed or not cursor.trace.probe_tokens):
                outcomes = cursor.trace.outcomes(cell.response_budget for cell in cells)
                self.record.rows |= {cell: Row(cursor.branch, each) for cell, each in zip(cells, outcomes, strict=True)}
        return self.record

    def finished_record(self) -> Record:
        """The record with its new rows, not yet graded."""
        self.record.unopened = any(cursor.trace.unopened for cursor in self._cursors if cursor.cells)
        return self.with_rows().for_storing(self._chat.vocabulary)

    def _start(self, cells: list[Cell], prompt: Prompt, trace: Trace, trunk: int) -> None:
        self._cursors.append(_Cursor(cells, prompt, trace, self._branch(trunk, Fork(0, ()))))

    def _advance_probes(self) -> list[tuple[ProbeAttempt, Continuation]]:
        """Starts a cursor for each early exit that has become known, and returns the probes to ask for."""
        if self._probes is None:
            return []
        self._advance(next(cursor for cursor in self._cursors if not cursor.cells))
        for cells, trace in self._probes.decided():
            self._start(cells, self._probes.prompt, trace, TRUNK)
        return self._probes.needs(self.record.seed)

    def _advance(self, cursor: _Cursor) -> None:
        trace = cursor.trace
        while not cursor.finished:
            if (bias := trace.bias) and self.record.branches[cursor.branch].bias != bias.key:
                cursor.branch = self._branch(cursor.branch, Fork(bias.start, ()), bias.key)
            known = self.record.tokens(cursor.branch, len(trace.tokens), trace.horizon())
            if trace.scores is not None and not trace.close and (trace.policy.watch or not cursor.cells):
                self._read_scores(trace.scores, cursor.branch, len(trace.tokens), len(trace.tokens) + len(known))
            if trace.close:
                trace.reply(known)
            elif fork := trace.think(known):
                cursor.branch = self._branch(cursor.branch, fork)
                continue
            if not known:
                if self.record.logged is not None and self.record.branches[cursor.branch].parent == TRUNK:
                    trace.finish = trace.finish or "length"  # a logged trunk never grows
                return

    def _read_scores(self, scores: list[Score], trunk: int, start: int, end: int) -> None:
        """Copies some of the trunk's scores, for an exit's function to read."""
        branch = self.record.branches[trunk]
        stored = np.asarray(self.record.earlier.trunk_scores)[start : min(end, branch.start)].tolist()
        scores[start:] = stored + (branch.scores or [])[max(start - branch.start, 0) : max(end - branch.start, 0)]

    def _branch(self, parent: int, fork: Fork, bias: int = 0) -> int:
        """The branch that forks so, which is added if it is new."""
        key = (parent, *fork, bias)
        if key not in self._branch_of:
            self._branch_of[key] = len(self.record.branches)
            scores = [UNSCORED] * len(fork.forced) if self._plan.shared.logprobs else None
            branch = Branch(parent, fork.at, len(fork.forced), list(fork.forced), [], scores=scores, bias=bias)
            self.record.branches.append(branch)
        return self._branch_of[key]

    def _continue(self, branch: int, cursors: list[_Cursor]) -> Continuation:
        """The continuation that serves all the cursors that wait on a branch."""
        traces = [cursor.trace for cursor in cursors]
        cuts = {trace.horizon() for trace in traces if trace.close is None}
        early = {length for trace in traces for length in trace.early_forks()}
        leads_probes = not all(cursor.cells for cursor in cursors)
        probed = self._probes.positions if self._probes and leads_probes else []
        wants_whole_reply = any(each.reply_limit is None and len(each.forks) >= each.policy.waits for each in traces)
        path = self.record.tokens(branch, 0, self._plan.max_tokens)
        continuation = Continuation(
            prompt=cursors[0].prompt.ids,
            prefix=path,
            max_tokens=max(trace.horizon() for trace in traces) - len(path),
            sampling=self._plan.shared.sampling,
            seed=self.record.seed,
            pause_at_close=bool(cuts) and not wants_whole_reply,
            fork_points=tuple({*(cut - 1 for cut in cuts | early), *probed}),
            scores=[] if self._plan.shared.logprobs else None,
            enough=(lambda _: all(each.finished or each.branch != branch for each in cursors)) if early else None,
            bias=traces[0].bias,
        )
        passed_at = {cut + _SLACK for cut in cuts} | {position + 1 for position in probed} | early
        fork_points = sorted((length - len(path) for length in passed_at), reverse=True)
        self._growing[branch] = _GrowingBranch(self.record.branches[branch].length, fork_points, continuation.scores)
        return continuation


@dataclass
class _PendingExit:
    """The cells of one setting and thinking budget, until it is known where they exit."""

    cells: list[Cell]
    exits: Callable[[Sequence[Probe]], bool]
    policy: Policy
    prober: Prober
    positions: range
    probes: list[Probe] = field(default_factory=list)  # those that the rule has seen


class TrunkProbes:
    """One sample's early exits: the probes that its trunk still needs, and where each setting exits.

    All probes are taken, also past an exit, and stored. So another setting or signal later needs only its responses.
    `scout` follows the trunk's thinking as far as the last probe. The fork tree advances it.
    """

    def __init__(self, chat: Chat, prompt: Prompt, policy: Policy, record: Record, kind: str) -> None:
        self.prompt = prompt
        self.scout = Trace(replace(policy, opened=True, keep=None, on_eos=(), reply_limit=1))
        self._chat, self._record, self._kind = chat, record, kind
        self._probers: dict[Question, Prober] = {}
        self._pending: list[_PendingExit] = []
        self._wanted: list[tuple[int, Question]] = []  # the probes that are not yet begun, the next one last
        self._attempts: dict[ProbeAttempt, None] = {}

    def add(self, cells: list[Cell], request: Request, policy: Policy) -> None:
        rule = request.rule
        assert rule.probing is not None
        assert self._chat.markers is not None
        question = Question.of(rule.probing, self._chat.markers.own_format, self._kind)
        if question not in self._probers:
            self._probers[question] = Prober(self._chat, self.prompt, request, self.scout, question)
        if rule.probing.needs_logprobs:  # a server may have given none when the stored probes were taken
            earlier = self._record.earlier
            usable = {key: probe for key, probe in earlier.probes.items() if not math.isnan(probe.confidence)}
            self._record.earlier = earlier._replace(probes=usable)
        positions = self._probers[question].positions(rule, policy)
        self._pending.append(_PendingExit(cells, rule.probing.exits, policy, self._probers[question], positions))
        self._wanted = sorted({*self._wanted, *((position, question) for position in positions)}, reverse=True)
        self.scout.policy = replace(self.scout.policy, max_tokens=max(self.positions, default=0) + 1)

    @property
    def finished(self) -> bool:
        return not self._pending and not self._attempts and (not self._wanted or self._scouted)

    @property
    def positions(self) -> list[int]:
        """Where the trunk has yet to be probed."""
        return [position for position, _ in self._wanted]

    def needs(self, seed: int) -> list[tuple[ProbeAttempt, Continuation]]:
        """What to ask for, now that the scout has moved on. Nothing is asked for twice."""
        while self._wanted and self._wanted[-1][0] <= self._known_thinking:
            position, question = self._wanted.pop()
            if not self._record.probe(question, position):
                self._attempts[ProbeAttempt(self._probers[question], position)] = None
        return [(attempt, attempt.continuation(self.prompt, seed)) for attempt in self._attempts if not attempt.asked]

    def take(self, attempt: ProbeAttempt, tokens: list[int]) -> None:
        self._record.generated_tokens += len(tokens)
        if probe := attempt.take(tokens):
            self._record.probes[attempt.prober.question, attempt.position] = probe
            del self._attempts[attempt]

    def decided(self) -> list[tuple[list[Cell], Trace]]:
        """The cells whose exit has become known, each with a trace that cuts the thinking there."""
        decided, undecided = [], []
        for pending in self._pending:
            if policy := self._decide(pending):
                decided.append((pending.cells, Trace(policy, sum(probe.tokens for probe in pending.probes))))
            else:
                undecided.append(pending)
        self._pending = undecided
        return decided

    @property
    def _known_thinking(self) -> int:
        """How many of the trunk's tokens are known to leave the thinking open."""
        return len(self.scout.tokens) - 1 if self.scout.close else len(self.scout.tokens)

    @property
    def _scouted(self) -> bool:
        """Whether the scout has seen all of the thinking that matters."""
        return bool(self.scout.close or self.scout.finish)

    def _decide(self, pending: _PendingExit) -> Policy | None:
        """The policy with its exit, or as it is if there is none. None while a probe or more thinking is awaited."""
        for position in pending.positions[len(pending.probes) :]:
            if position > self._known_thinking:
                return pending.policy if self._scouted else None
            probe = self._record.probe(pending.prober.question, position)
            if probe is None:
                return None
            pending.probes.append(pending.prober.with_thinking(probe))
            if pending.exits(pending.probes):
                return pending.policy.cut_at(position)
        return pending.policy
