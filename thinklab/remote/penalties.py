"""Makes a server penalise a continuation as if it had generated the prefix itself.

A fork sends its prefix inside the prompt. Most servers then leave it out of the presence penalty, and llama.cpp counts
the whole prompt. A `logit_bias` makes up the difference, but only until the model draws a token that changes it. The
answer is kept as far as that token, and the rest is asked for again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from thinklab.budgets.dialect import PRESENCE, REPETITION, Server
from thinklab.budgets.fields import Json
from thinklab.budgets.request import Sampling
from thinklab.chat.continuation import Continuation
from thinklab.errors import BackendError, InputError

_FEWEST = 8  # tokens to ask for at once


class Correction(NamedTuple):
    """Fields that go over the server's sampling fields, and how far they hold."""

    fields: Json
    ends: Callable[[int], bool] = lambda token: False  # nothing after such a token was drawn with the right bias
    max_tokens: int | None = None  # more would probably be thrown away

    def kept(self, tokens: list[int]) -> list[int]:
        return tokens[: next((at + 1 for at, token in enumerate(tokens) if self.ends(token)), None)]


@dataclass
class Penalties:
    server: Server
    try_bias: Callable[[], bool]  # asks the server whether it applies a logit_bias

    def correction(self, continuation: Continuation) -> Correction:
        sampling, prefix, server = continuation.sampling, continuation.prefix, self.server
        if prefix:
            self.check_forks(sampling)
        penalty, output = sampling.presence_penalty, set(prefix)
        if penalty and server.prefix_field:
            return Correction({server.prefix_field: len(prefix)})
        if not self._corrects(sampling):
            return Correction({})
        if PRESENCE in server.counts_prompt:
            spared = set(continuation.prompt) - output
            return _biased({}, dict.fromkeys(spared, penalty), spared.__contains__, prefix, set(continuation.prompt))
        if not prefix:
            return Correction({})
        if server.most_biases and len(output) > server.most_biases:
            raise BackendError(
                f"{PRESENCE} goes to {server.title} as a logit_bias after a cut, and that takes at most "
                f"{server.most_biases:,} tokens, but an output has {len(output):,} different ones. Use smaller "
                "budgets, or connect with chat_only=True (--chat-only), which makes each cell one direct request"
            )
        # With the server's own penalty on, a token of the prefix would get it twice once it is drawn again.
        return _biased({PRESENCE: 0.0}, dict.fromkeys(output, -penalty), lambda t: t not in output, prefix, output)

    def splits_freely(self, sampling: Sampling) -> bool:
        """Whether it costs nothing to ask for an output in stretches, rather than whole."""
        return self.server.prefix_field is not None or not self._lost_with_prefix(sampling)

    def check_forks(self, sampling: Sampling) -> None:
        """Refuses a penalty that a request with a prefix would not apply as one without does."""
        server, lost = self.server, self._lost_with_prefix(sampling)
        if not lost or server.prefix_field or self._corrects(sampling):
            return
        if REPETITION in sampling.extras:
            why = f"no logit_bias can make up for that if {REPETITION} is on"
        else:
            why = "it applies no logit_bias that could make up for that"
        raise InputError(
            f"{server.title} counts only a request's own output for {lost[0]}, so after a cut it would forget the "
            f"thinking, and {why}. Connect with chat_only=True (--chat-only), which makes each cell one direct "
            "request. direct=True is not enough here, since it too sends the thinking back after a cut",
            lost[0],
        )

    def differences(self, sampling: Sampling) -> list[str]:
        """How the outputs will still be sampled otherwise than on a local model."""
        found = self.server.differences(sampling)
        return [text for name, text in found.items() if name != PRESENCE or not self._corrects(sampling)]

    def _lost_with_prefix(self, sampling: Sampling) -> list[str]:
        names = (name for name in (REPETITION, PRESENCE) if name in sampling.extras)
        return [name for name in names if name not in self.server.counts_prompt]

    def _corrects(self, sampling: Sampling) -> bool:
        """Servers add a bias before the repetition penalty, which would then scale it."""
        return PRESENCE in sampling.extras and REPETITION not in sampling.extras and self._takes_bias

    @cached_property
    def _takes_bias(self) -> bool:
        return self.try_bias()


def _biased(
    fields: Json, bias: dict[int, float], ends: Callable[[int], bool], prefix: list[int], telling: set[int]
) -> Correction:
    """Asks for about twice as many tokens as lately lay between the first uses of two `telling` ones."""
    firsts = sorted({token: at for at, token in reversed(list(enumerate(prefix))) if token in telling}.values())
    span = len(prefix) - (firsts[-2] if len(firsts) > 1 else 0)
    return Correction(fields | {"logit_bias": {str(t): value for t, value in bias.items()}}, ends, max(span, _FEWEST))
