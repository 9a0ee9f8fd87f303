"""What a rule does to an output: how it counts, how it probes, and its `Policy` in tokens for one prompt."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from thinklab.chat.markers import Marker, Markers, PromptState
from thinklab.chat.vocabulary import Vocabulary
from thinklab.core.call_formats import CallFormat
from thinklab.core.completion import to_text
from thinklab.core.fields import Json
from thinklab.core.loops import ends_in_loop
from thinklab.core.sampling import Score
from thinklab.core.thinking_format import NO_THINKING, Cleaner, Format, Turns


@dataclass(frozen=True)
class Counting:
    """How a rule counts the thinking and closes it. The same budget cuts at a different token on each server."""

    counts_opener: bool = True  # False: counting starts after the opening marker
    counts_prompt: bool = False  # the prompt's tokens inside an open block count
    # The server reads prompt and output as one text. It counts from the last opening marker that is not closed, even in
    # a system prompt, and leaves out the start of the sequence where the text already ends with that.
    scans: bool = False
    sentence_inside: bool = False  # the text before the closing marker lies inside the budget
    whole_characters: bool = False  # the cut waits for the end of a UTF-8 character
    # As in FastDeploy's limit operator: any sequence closes the thinking, and it also replaces an EOS in the thinking.
    limit_operator: bool = False
    marker_last: bool = False  # the server appends the marker itself, so nothing can be injected after it
    marker_only: bool = False  # the server cannot be given a sequence

    def allows(self, sequence: str, marker: str) -> bool:
        """Whether the server can be set to inject this text."""
        if self.marker_only or (self.marker_last and not sequence.endswith(marker)):
            return False
        return self.limit_operator or sequence.count(marker) == 1

    def offset(self, state: PromptState, opener_tokens: int) -> int:
        """How many more generated tokens a budget keeps than its number says, after a prompt in `state`."""
        if state.opened:
            return -state.inside if self.counts_prompt else 0
        return 0 if self.counts_opener else opener_tokens


@dataclass(frozen=True)
class LogitBias:
    """What is added to some tokens' logits, once an output has `start` tokens."""

    values: tuple[tuple[int, float], ...]  # each token once, with its bias
    start: int = 0
    ramp: int = 0  # the tokens over which the biases grow from 0 to their values
    thinking_only: bool = True  # it ends with the closing marker

    @cached_property
    def key(self) -> int:
        """Outputs that are drawn under the same key share a branch. Runs store it, so it must not change."""
        digest = hashlib.sha256(json.dumps([self.values, self.start, self.ramp]).encode()).digest()
        return int.from_bytes(digest[:7], "big") + 1

    def favours(self, output: list[int], first: int, end: int) -> bool:
        """Whether it made any token of `output[first:end]` likelier."""
        drawn = output[max(first, self.start + bool(self.ramp)) : end]
        return any(value > 0 and token in drawn for token, value in self.values)

    def kept(self, markers: Markers | None, output: list[int], new: list[int], start: int = 0) -> int | None:
        """How many of the `new` tokens stand, if they end the bias. The output so far is `output[start:]`."""
        if markers is None or not self.thinking_only:
            return None
        before = output[max(len(output) - markers.end.reach, start) :]  # the marker may have begun there
        span = markers.end.find(before + new, len(before))
        return None if span is None else span[1] - len(before)


def ramp_share(elapsed: Any, ramp: Any) -> Any:
    """How much of a bias applies, `elapsed` tokens after it began."""
    return np.where(elapsed < ramp, np.float32(elapsed) / np.float32(np.maximum(ramp, 1)), np.float32(1))


@dataclass(frozen=True)
class Policy:
    """All that a `Trace` needs to hold an output to its budgets."""

    vocabulary: Vocabulary
    markers: Markers | None
    eos: tuple[int, ...]
    max_tokens: int
    reply_limit: int | None = None
    stop: tuple[Marker, ...] = ()
    prompt: Sequence[int] = ()
    thinks: bool = False  # the output may think, as far as the rule and the prompt go
    opened: bool = False  # the prompt ends inside the thinking block
    scored: bool = False  # the trace keeps each token's log-probability and entropy
    turns: Turns = field(default_factory=Turns)
    tools: Sequence[Json] = ()
    call_format: CallFormat | None = None  # the model's own, if it has tools. A call in another is malformed

    # Where the thinking is cut. `Rule.policy` sets these and the rest.
    keep: int | None = None  # how many counted tokens come before the cut
    counts_opener: bool = True  # these two are as in `Counting`
    scans: bool = False
    # Moves the cut later, given the tokens so far. It returns a place past their end while it cannot tell yet.
    postpone: Callable[["Policy", list[int], int], int] | None = None
    grace: int = 0  # the most tokens by which it does, if that is more than a few
    watch: "Probing | None" = None  # an early exit that needs no probes, which the trace therefore makes itself
    close_wins_tie: bool = True  # the model's own close stands if it comes right at the cut

    # What is injected.
    inject: tuple[int, ...] = ()  # at the cut
    on_eos: tuple[int, ...] = ()  # in place of an EOS in the thinking. With none, that EOS ends the output
    waits: int = 0  # how many early closes are replaced with `wait_ids`
    wait_ids: tuple[int, ...] = ()
    hint: tuple[int, ...] = ()  # inside the thinking, after `hint_at` tokens. It does not count towards `keep`
    hint_at: int = 0
    sampled_close: bool = False  # the limit operator takes the injected marker for a natural close
    by_operator: bool = False  # the limit operator alone can hold the thinking. It knows `keep`, `inject` and `on_eos`

    bias: LogitBias | None = None  # whoever draws the tokens applies it

    @property
    def format(self) -> Format:
        return self.markers.format if self.markers else NO_THINKING

    @property
    def longest_thinking(self) -> int | None:
        """The most counted tokens before the cut, with a grace and a hint."""
        return None if self.keep is None else self.keep + self.grace + len(self.hint)

    @property
    def shared_tokens(self) -> int | None:
        """How many of the trunk's tokens an output keeps, if it leaves the trunk to think on by itself."""
        if self.bias:
            return self.bias.start
        return self.hint_at if self.hint else None

    def cut_at(self, position: int) -> "Policy":
        """This policy of the operator rule, with `position` as its thinking budget."""
        return replace(self, keep=position, on_eos=self.inject)


class Thinking(NamedTuple):
    """An output that may still grow, for its probes to read."""

    policy: Policy
    tokens: list[int]
    scores: list[Score] | None


@dataclass(frozen=True)
class Probe:
    """What the model answered when it was asked in the middle of its thinking.

    With `probe_tokens=0` it is not asked, so there is no answer and the confidence is NaN.

    Attributes:
        position: The thinking tokens before the probe.
        answer: The answer as a grader reads it, or None if the probe held no whole one.
        confidence: The geometric mean of the probabilities of its tokens. NaN if the server gives none.
        tokens: How many tokens it decoded.
        text: Their text.
        thinking: The thinking up to the probe.
        token_ids: Its tokens, a generated opening marker among them.
        logprobs: The log-probability of each of those, or None without `logprobs=True`.
        entropies: The entropy of the distribution that each came from, or None without `logprobs=True`.
        looping: Whether the thinking is repeating itself there.
    """

    position: int
    answer: str | None
    confidence: float
    tokens: int
    text: str
    _source: Thinking | None = field(default=None, repr=False, compare=False)

    @property
    def thinking(self) -> str:
        """The thinking up to the probe."""
        if self._source is None:
            return ""
        policy = self._source.policy
        data = b"".join(policy.vocabulary.pieces(self.token_ids))  # only on demand, since few signals read it
        return Cleaner(policy.format).text(to_text(data[policy.format.opener_size(data) :]), last=True).lstrip()

    @property
    def token_ids(self) -> list[int]:
        """The tokens up to the probe."""
        return self._source.tokens[: self.position] if self._source else []

    @property
    def logprobs(self) -> list[float] | None:
        """The log-probability of each token up to the probe."""
        return self._scores(0)

    @property
    def entropies(self) -> list[float] | None:
        """The entropy at each token up to the probe."""
        return self._scores(1)

    @property
    def looping(self) -> bool:
        """Whether the thinking is repeating itself at the probe."""
        return self._source is not None and ends_in_loop(self.token_ids, self._source.policy.vocabulary.pieces)

    def _scores(self, column: int) -> list[float] | None:
        scores = self._source.scores if self._source else None
        return None if scores is None else [score[column] for score in scores[: self.position]]


@dataclass(frozen=True)
class Probing:
    """How a rule probes, and when it exits. Rules whose values are equal share their probes."""

    every: int  # thinking tokens between two probes
    text: str | None  # what a probe appends. None closes the thinking and opens an answer
    max_tokens: int  # of a probe. With 0 the signal only reads the thinking
    answer_kind: str | None  # None is the problem's own
    exits: Callable[[Sequence[Probe]], bool] = field(compare=False)  # whether the thinking ends at the last of these
    needs_logprobs: bool = field(compare=False)
    needs_function: bool = field(compare=False)  # the signal is the user's code, which no run or request can hold
    function: Callable[..., Any] | None = field(compare=False)  # that code, unless the rule was read from a run
