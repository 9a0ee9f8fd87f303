"""A request with an early exit. It turns into its own probe for a few steps, so an engine sees only one request."""

from thinklab.core.sampling import Score
from thinklab.engine.limits import Limits
from thinklab.engine.penalties import Seen
from thinklab.engine.sequence import Sequence
from thinklab.models.probing import GREEDY, ExitTracker
from thinklab.models.prompts import Chat, Prompt
from thinklab.rules.policy import Policy
from thinklab.rules.request import Request


def sequence_of(
    chat: Chat, prompt: Prompt, request: Request, policy: Policy, seed: int, prefix_tokens: int = 0
) -> Sequence:
    """A whole request, ready for an engine."""
    if request.rule.takes_probes:
        return ProbingSequence(chat, prompt, request, policy, seed, prefix_tokens)
    return Sequence(prompt.ids, policy, request.sampling, seed, prefix_tokens=prefix_tokens)


class ProbingSequence(Sequence):
    def __init__(
        self, chat: Chat, prompt: Prompt, request: Request, policy: Policy, seed: int, prefix_tokens: int
    ) -> None:
        super().__init__(prompt.ids, policy, request.sampling, seed, prefix_tokens=prefix_tokens)
        self._own = self.sampling, self.seen
        self._exiting = ExitTracker.of(chat, prompt, request, self.trace)
        self._probe_start = 0  # while it probes: where the decoded tokens begin
        self._probe_scores: list[Score] = []
        self._look_ahead()

    @property
    def scored(self) -> bool:
        return bool(self._probe_start) or super().scored

    def score(self, scores: list[Score]) -> None:
        if self._probe_start:
            self._probe_scores += scores
        else:
            super().score(scores)

    def accept(self, sampled: list[int], emitted: list[int]) -> None:
        if self._probe_start:
            self._probe(sampled)
        else:
            super().accept(sampled, emitted)
            self._look_ahead()

    def _look_ahead(self) -> None:
        if not (exiting := self._exiting) or (stop := exiting.stop) is None:
            return
        if not exiting.due:
            self.remaining = min(self.remaining, stop - self.generated)
            return
        self.resumes_at = self.prompt_length + stop - 1
        self.tokens[self.prompt_length :] = exiting.prober.prefix(stop)
        self.sampling, self.seen, self.limits = GREEDY, Seen(GREEDY, 0), Limits()
        self._probe_start, self._probe_scores = len(self.tokens), []
        self.remaining, self.decoding = exiting.prober.question.limit, self.cached == len(self.tokens) - 1

    def _probe(self, sampled: list[int]) -> None:
        assert self._exiting is not None
        position, checked = len(self.trace.tokens), len(self.tokens) - self._probe_start
        self.tokens += sampled
        self.remaining -= len(sampled)
        if probe := self._exiting.prober.read(position, self.tokens[self._probe_start :], self._probe_scores, checked):
            self._exiting.take(probe)
            del self.tokens[self.prompt_length + position :]
            (self.sampling, self.seen), self._probe_start = self._own, 0
            self._note_progress(position)
            self._look_ahead()
        self.cached, self.decoding = len(self.tokens) - 1, True
