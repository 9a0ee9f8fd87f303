"""The probes along one output's thinking: where they stand, what they ask the model, and what they found."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from thinklab.core.completion import to_text
from thinklab.core.kinds import TOOLS
from thinklab.core.sampling import Sampling, Score
from thinklab.errors import InputError
from thinklab.grading.probes import Question, kind_asked_for
from thinklab.models.base import Continuation
from thinklab.models.prompts import Chat, Prompt
from thinklab.rules.base import Rule
from thinklab.rules.policy import Policy, Probe
from thinklab.rules.request import Request
from thinklab.rules.trace import Trace

GREEDY = Sampling()  # without penalties, which would count against a number that the thinking has found


class Prober:
    """Puts one question to the thinking in `trace`, as it grows."""

    def __init__(self, chat: Chat, prompt: Prompt, request: Request, trace: Trace, question: Question) -> None:
        assert chat.markers is not None
        self.question = question
        self._chat, self._markers, self._trace = chat, chat.markers, trace
        self._opening = chat.vocabulary.encode_fragment(question.opening)
        if set(self._opening) & set(chat.eos):
            raise InputError("probe must not hold an EOS token", "probe")
        self._room = (request.context or chat.context) - len(prompt.ids) - len(self._opening) - question.limit

    def positions(self, rule: Rule, policy: Policy) -> range:
        """Where the rule probes, if the thinking lasts. At the budget itself there is nothing left to decide."""
        assert rule.probing is not None
        end = min(policy.max_tokens, self._room + 1, policy.max_tokens if policy.keep is None else policy.keep)
        return range(rule.probing.every, end, rule.probing.every)

    def prefix(self, position: int) -> list[int]:
        """The output that a probe continues."""
        thinking = self._trace.tokens[:position]
        return [*thinking, *self._markers.end.complete(thinking, self._opening)[1]]

    def read(self, position: int, tokens: list[int], scores: list[Score] | None, checked: int = 0) -> Probe | None:
        """The probe, or None if it needs more tokens. The first `checked` of them are known not to be enough."""
        pieces, question = self._chat.vocabulary.pieces(tokens), self.question
        for count in range(checked + 1, len(tokens) + 1):
            ended, full = tokens[count - 1] in self._chat.eos, count == question.limit
            if count > 1 and not (ended or full) and pieces[count - 1].lstrip(b" ").isalnum():
                continue  # a word or a number may go on, and reading takes time
            text = to_text(b"".join(pieces[: count - ended]))
            answer = question.answer(self._markers.format, text, ended=ended, full=full)
            if answer is not None or ended or full:
                known = [score[0] for score in (scores or [])[:count] if not math.isnan(score[0])]  # servers skip some
                confidence = math.exp(sum(known) / len(known)) if known else math.nan
                return Probe(position, answer, confidence, count, text)
        return None

    def with_thinking(self, probe: Probe) -> Probe:
        """The probe as a signal gets it."""
        return replace(probe, _source=self._trace.thinking)


@dataclass(eq=False)
class ProbeAttempt:
    """A probe as continuations. A server may give its tokens in several answers."""

    prober: Prober
    position: int
    asked: bool = False
    _tokens: list[int] = field(default_factory=list)
    _scores: list[Score] = field(default_factory=list)
    _new_scores: list[Score] = field(default_factory=list)  # the session writes these

    def continuation(self, prompt: Prompt, seed: int) -> Continuation:
        prober, before = self.prober, self._tokens
        self.asked, self._new_scores = True, []
        return Continuation(
            prompt=prompt.ids,
            prefix=prober.prefix(self.position) + before,
            max_tokens=prober.question.limit - len(before),
            sampling=GREEDY,
            seed=seed,
            pause_at_close=False,
            scores=self._new_scores,
            enough=lambda new: bool(prober.read(self.position, before + new, None)),
        )

    def take(self, tokens: list[int]) -> Probe | None:
        """Takes the answer to `continuation`. None if that has to be asked again."""
        self._scores += self._new_scores[: len(tokens)]
        self._tokens, self.asked = self._tokens + tokens, False
        return self.prober.read(self.position, self._tokens, self._scores)


class ExitTracker:
    """The early exit of a single request. Its thinking waits at `stop` until the probe there has been taken."""

    def __init__(self, chat: Chat, prompt: Prompt, request: Request, trace: Trace) -> None:
        rule = request.rule
        assert rule.probing is not None
        assert chat.markers is not None
        kind = rule.probing.answer_kind or (
            TOOLS if request.tools else kind_asked_for(chat.vocabulary.decode(prompt.ids))
        )
        self.prober = Prober(chat, prompt, request, trace, Question.of(rule.probing, chat.markers.own_format, kind))
        self._exits, self._trace = rule.probing.exits, trace
        self._positions = self.prober.positions(rule, trace.policy)
        self._probes: list[Probe] = []

    @classmethod
    def of(cls, chat: Chat, prompt: Prompt, request: Request, trace: Trace) -> Self | None:
        """None unless the request's rule probes, and the prompt leaves the thinking on."""
        request.rule.check_request()
        return cls(chat, prompt, request, trace) if request.rule.takes_probes and trace.policy.thinks else None

    @property
    def stop(self) -> int | None:
        """The position of the next probe, if there may be one."""
        return self._positions[0] if self._positions and not self._trace.close and not self._trace.finish else None

    @property
    def due(self) -> bool:
        return self.stop == len(self._trace.tokens)

    def take(self, probe: Probe) -> None:
        self._probes.append(self.prober.with_thinking(probe))
        self._trace.probe_tokens += probe.tokens
        self._positions = self._positions[1:]
        if self._exits(self._probes):
            self._trace.policy, self._positions = self._trace.policy.cut_at(probe.position), range(0)
