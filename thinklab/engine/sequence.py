"""One request inside the engine."""

from thinklab.budgets.policy import Policy
from thinklab.budgets.request import Sampling
from thinklab.budgets.trace import Trace
from thinklab.engine.drafts import Drafter


class Sequence:
    """A request's tokens, its row of the limit operator, and its place in the KV cache.

    The limit operator holds every response budget, and the thinking budget of the `operator` rule. It knows one
    closing id and one injected sequence, so other rules and longer markers are held by the trace, on the host. Either
    way the tokens that were drawn after a forced one are dropped, which costs nothing but their time.
    """

    def __init__(
        self, prompt: list[int], policy: Policy, sampling: Sampling, seed: int, *, pause_at_close: bool = False
    ) -> None:
        self.trace = Trace(policy)
        self.sampling = sampling
        self.seed = seed
        self.prompt_length = len(prompt)
        self.tokens = list(prompt)
        self.urgent = False  # admitted first, and preempted last
        self.drafter = Drafter()
        self._pause_at_close = pause_at_close

        self.limit_status = 0
        self.think_limit = self.reply_limit = -1
        if policy.by_operator:
            # Only a row with a limit has its EOS replaced, so that takes one which is never reached.
            unlimited = policy.max_tokens if policy.on_eos else -1
            self.think_limit = unlimited if policy.keep is None else policy.keep
            self.reply_limit = -1 if policy.reply_limit is None else policy.reply_limit

        self.slot = -1
        self.pages: list[int] = []
        self.hashes: list[bytes] = []  # of the pages that are full and published
        self.cached = 0  # tokens whose keys and values are in the pages
        self.decoding = False

    @property
    def finished(self) -> bool:
        return self.trace.finish is not None or (self._pause_at_close and self.trace.close is not None)

    @property
    def remaining(self) -> int:
        trace = self.trace
        return (trace.policy.max_tokens if trace.policy.thinks else trace.horizon()) - len(trace.tokens)

    def accept(self, sampled: list[int], emitted: list[int], limit_status: int, reply_limit: int) -> None:
        """Takes a step's tokens and the operator's new state, and moves `cached` past what still stands."""
        trace, policy = self.trace, self.trace.policy
        start, fork = len(trace.tokens), None
        if trace.close or policy.by_operator:
            trace.follow(sampled, emitted)
            self.limit_status, self.reply_limit = limit_status, reply_limit
        else:
            fork = trace.think(sampled)
            if trace.close and policy.markers and trace.reply_limit is not None:
                self.limit_status, self.reply_limit = len(policy.markers.inject) + 1, trace.reply_limit
        same = min(start, fork.at if fork else start, len(trace.tokens))
        self.tokens[self.prompt_length + same :] = trace.tokens[same:]
        computed = min(start + len(sampled) - 1, fork.at if fork else len(trace.tokens) - 1)
        self.cached = self.prompt_length + computed
        self.decoding = self.cached == len(self.tokens) - 1
