"""One sample's early exits: the probes that its trunk still needs, and where each setting exits.

All probes are taken, also past an exit, and stored. So another setting or signal needs only its responses.
"""

import math
from dataclasses import dataclass, field, replace

from thinklab.budgets.early_exit import EarlyExit, Probe
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import Request
from thinklab.budgets.trace import Trace
from thinklab.chat.continuation import Continuation
from thinklab.chat.probing import Attempt, Prober
from thinklab.chat.prompts import Chat, Prompt
from thinklab.grading.probes import Question
from thinklab.runs.cells import Cell
from thinklab.runs.record import Record


@dataclass
class _Undecided:
    """The cells of one setting and thinking budget, until it is known where they exit."""

    cells: list[Cell]
    rule: EarlyExit
    policy: Policy
    prober: Prober
    positions: range
    probes: list[Probe] = field(default_factory=list)


class Probes:
    """`scout` follows the trunk's thinking as far as the last probe. The tree walks it."""

    def __init__(self, chat: Chat, prompt: Prompt, policy: Policy, record: Record, kind: str) -> None:
        self.prompt = prompt
        self.scout = Trace(replace(policy, opened=True, keep=None, on_eos=(), reply_limit=1, scored=False))
        self._chat, self._record, self._kind = chat, record, kind
        self._probers: dict[Question, Prober] = {}
        self._undecided: list[_Undecided] = []
        self._wanted: list[tuple[int, Question]] = []  # not yet begun, the next one last
        self._attempts: dict[Attempt, None] = {}

    def add(self, cells: list[Cell], rule: EarlyExit, request: Request, policy: Policy) -> None:
        question = Question.of(rule, policy.probe_format, self._kind)
        if question not in self._probers:
            self._probers[question] = Prober(self._chat, self.prompt, request, self.scout, question)
        if rule.needs_logprobs:  # a server may have given none when the stored probes were taken
            earlier = self._record.earlier
            usable = {key: probe for key, probe in earlier.probes.items() if not math.isnan(probe.confidence)}
            self._record.earlier = earlier._replace(probes=usable)
        positions = self._probers[question].positions(rule, policy)
        self._undecided.append(_Undecided(cells, rule, policy, self._probers[question], positions))
        self._wanted = sorted({*self._wanted, *((at, question) for at in positions)}, reverse=True)
        last = self._wanted[0][0] if self._wanted else 0
        self.scout.policy = replace(self.scout.policy, max_tokens=last + 1)

    @property
    def finished(self) -> bool:
        return not self._undecided and not self._attempts and (not self._wanted or self._passed)

    @property
    def positions(self) -> list[int]:
        """Where the trunk has yet to be probed."""
        return [at for at, _ in self._wanted]

    def needs(self, seed: int) -> list[tuple[Attempt, Continuation]]:
        """What to ask for, now that the scout has walked on. Nothing is asked for twice."""
        while self._wanted and self._wanted[-1][0] <= self._thinking:
            at, question = self._wanted.pop()
            if not self._record.probe(question, at):
                self._attempts[Attempt(self._probers[question], at)] = None
        return [(each, each.continuation(self.prompt, seed)) for each in self._attempts if not each.asked]

    def take(self, attempt: Attempt, tokens: list[int]) -> None:
        self._record.generated_tokens += len(tokens)
        if probe := attempt.take(tokens):
            self._record.probes[attempt.prober.question, attempt.position] = probe
            del self._attempts[attempt]

    def decided(self) -> list[tuple[list[Cell], Trace]]:
        """The cells whose exit has become known, each with the trace of the operator rule at that budget."""
        found = [(each, self._decide(each)) for each in self._undecided]
        self._undecided = [each for each, policy in found if policy is None]
        return [(each.cells, Trace(policy, sum(p.tokens for p in each.probes))) for each, policy in found if policy]

    @property
    def _thinking(self) -> int:
        """How many of the trunk's tokens are known to leave the thinking open."""
        return len(self.scout.tokens) - bool(self.scout.close)

    @property
    def _passed(self) -> bool:
        """Whether the scout has seen all of the thinking that matters."""
        return bool(self.scout.close or self.scout.finish)

    def _decide(self, cells: _Undecided) -> Policy | None:
        for at in cells.positions[len(cells.probes) :]:
            if at > self._thinking:
                return cells.policy if self._passed else None
            if not (probe := self._record.probe(cells.prober.question, at)):
                return None
            cells.probes.append(cells.prober.with_thinking(probe))
            if cells.rule.exits(cells.probes):
                return cells.policy.cut_at(at)
        return cells.policy
