"""One request inside the engine."""

from thinklab.core.sampling import Sampling, Score, write_scores
from thinklab.engine.limits import Limits, check_emitted, limits_of
from thinklab.engine.penalties import Seen
from thinklab.rules.policy import Policy
from thinklab.rules.trace import Trace


class Sequence:
    """A request's tokens, its row of the limit operator, and its place in the KV cache."""

    def __init__(
        self,
        prompt: list[int],
        policy: Policy,
        sampling: Sampling,
        seed: int,
        *,
        pause_at_close: bool = False,
        prefix_tokens: int = 0,
    ) -> None:
        """The prompt's last `prefix_tokens` are the output so far of a fork, and are penalised as output."""
        self.trace = Trace(policy)
        self.sampling = sampling
        self.seed = seed
        self.prompt_length = len(prompt)
        self.tokens = list(prompt)
        self.urgent = False  # admitted first, and preempted last
        self.fork_points: set[int] = set()  # numbers of its tokens at which other requests may soon start
        self.resumes_at = -1  # the number of its tokens that it will come back to, after a probe
        self.trunk: Sequence | None = None  # a request that probably began with the same tokens
        self._output_start = len(prompt) - prefix_tokens
        self.seen = Seen(sampling, self._output_start, policy.bias, len(prompt))
        self.pause_at_close = pause_at_close
        self._note_progress(0)

        self.slot = -1
        self.pages: list[int] = []
        self.hashes: list[bytes] = []  # of the pages that are full and published
        self.cached = 0  # tokens whose keys and values are in the pages
        self.decoding = False

    @property
    def finished(self) -> bool:
        return self.trace.finish is not None or (self.pause_at_close and self.trace.close is not None)

    @property
    def scored(self) -> bool:
        return self.trace.scores is not None

    def score(self, scores: list[Score]) -> None:
        """Takes the scores of the tokens that `accept` gets next."""
        if self.trace.scores is not None:
            write_scores(self.trace.scores, self.generated, scores)

    def accept(self, sampled: list[int], emitted: list[int]) -> None:
        """Takes a step's tokens, before and after the limit operator, and moves `cached` past what still stands."""
        trace, start, held = self.trace, self.generated, self.limits.live
        # A bias lasts through a whole step, so that no back end has to know the marker. What follows that is dropped.
        bias = self.seen.bias
        if bias and (kept := bias.kept(trace.policy.markers, self.tokens, sampled, self._output_start)):
            sampled, self.seen.bias = sampled[:kept], None
        fork = (trace.think if self.pause_at_close else trace.take)(sampled[len(trace.tokens) - start :])
        if bias and bias.thinking_only and fork and trace.close:
            self.seen.bias = None
        if held:
            if fork:  # the operator made the same fork, so what was drawn after it stands
                trace.take(sampled[len(trace.tokens) - start :])
            check_emitted(trace, start, emitted)
        end = min(len(trace.tokens), start + len(emitted)) if held else len(trace.tokens)
        changed = fork.at if fork and not held else end - 1  # the first token whose keys were not computed
        same = min(start, changed)
        self.tokens[self.prompt_length + same :] = trace.tokens[same:end]
        if same < start:
            self.seen.take_back(self.prompt_length + same)
        self.cached = self.prompt_length + min(start + len(sampled) - 1, changed)
        self.decoding = self.cached == len(self.tokens) - 1
        self._note_progress(end)

    def _note_progress(self, generated: int) -> None:
        """Works out once what the scheduler reads several times in each step."""
        trace = self.trace
        self.generated: int = generated  # the trace is ahead of this while the limit operator is still injecting
        self.remaining: int = (trace.policy.max_tokens if trace.policy.thinks else trace.horizon()) - generated
        self.limits: Limits = limits_of(trace, generated)
