"""A finished output: its counts, and its text split into thinking and reply."""

import codecs
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from thinklab.core.call_formats import read_calls
from thinklab.core.fields import Json
from thinklab.core.sampling import UNSCORED, Score
from thinklab.core.thinking_format import REACH, Cleaner, Format, Turns

FORCED = ("budget", "eos")  # the values of `thinking_end` where a response can only follow a forced close
NO_ID = -1  # in place of each token of an output that a service gave only as text

_SPAN_STYLES = {
    "thinking": "opacity:.75",
    "injected": "background:#f0e44288;outline:1px solid #e69f00",
    "marker": "opacity:.55;font-style:italic",
    "reply": "font-weight:600",
}


class Span(NamedTuple):
    """A stretch of an output: `thinking`, `injected` (forced by the rule), `marker` (the model's own) or `reply`."""

    kind: str
    text: str


class Outcome(NamedTuple):
    """What is known of a finished output without its thinking text. Places are token indices."""

    thinking_tokens: int
    response_tokens: int
    total_tokens: int
    thinking_end: str
    finish_reason: str
    reply: str
    leaked: bool
    reopened: bool
    close_at: int
    reply_at: int
    injected: tuple[tuple[int, int], ...]
    eos_id: int | None
    own_reply: str | None = None  # see `Reply`
    looped: bool | None = None  # None only in an old shard, until it is migrated
    probe_tokens: int = 0
    prompt_tokens: int | None = None  # only where a service or a log gave them
    pushed: bool = False  # the model wrote its closing marker under a bias in favour of that

    @property
    def graded_reply(self) -> str:
        return self.reply if self.own_reply is None else self.own_reply

    @property
    def derailed(self) -> bool:
        strayed = self.leaked or self.reopened or self.own_reply is not None
        return strayed and (self.thinking_end in FORCED or self.pushed)

    def drawn(self, scores: list[Score]) -> list[Score]:
        """A score for each of the output's tokens, of which the forced ones have none."""
        drawn = (scores + [UNSCORED] * self.total_tokens)[: self.total_tokens]
        for start, end in self.injected:
            drawn[start:end] = [UNSCORED] * (end - start)
        if self.finish_reason == "response_budget" and self.eos_id is not None:
            drawn[-1] = UNSCORED
        return drawn


class Reply(NamedTuple):
    """What follows the last closing marker of an output."""

    text: str = ""
    leaked: bool = False
    reopened: bool = False
    # What is graded, if not all of it: without the turns of others, or up to a call that no server would read.
    own_reply: str | None = None


@dataclass(frozen=True)
class Completion:
    """One output of a model. `model.generate` and `run.completion` return these.

    Attributes:
        token_ids: All tokens after the prompt, with the injected ones and the final EOS. Empty if a service gave none.
        thinking: The text of the thinking.
        reply: The text of the response, with any calls of tools as the model wrote them.
        tool_calls: The whole calls in the response, in the shape of OpenAI's chat: each has an `id`, a `type` and a
            `function` with its `name` and its `arguments` as JSON text.
        thinking_tokens: The tokens that the model itself chose before the thinking closed.
        response_tokens: The tokens after the close, without EOS.
        total_tokens: All tokens, as a server would bill them.
        thinking_end: "natural", "budget", "eos", "unfinished" or "off".
        finish_reason: "stop", "response_budget" or "length". From a service also "content_filter", or "error" for
            a sweep's row to which it gave no output.
        leaked: The model went on thinking in its response, and closed its thinking again.
        reopened: The model opened a second thinking block, and never closed it.
        derailed: After a close that was forced, or favoured by a bias, the model leaked, reopened its thinking or began
            a new chat turn.
        looped: The model was repeating itself when its thinking or its response ended.
        probe_tokens: The tokens that an early exit's probes decoded. They are no part of `total_tokens`.
        spans: The output in stretches of thinking, injected text, markers and response.
        logprobs: With `logprobs=True`, each token's log-probability before any penalty, temperature or filter. It is
            NaN for a token that a rule or a budget forced.
        entropies: The entropy of the distribution that each token came from, in nats. NaN where a server gives none.
    """

    token_ids: list[int] = field(repr=False)
    thinking: str
    reply: str
    thinking_tokens: int
    response_tokens: int
    total_tokens: int
    thinking_end: str
    finish_reason: str
    leaked: bool
    reopened: bool
    spans: tuple[Span, ...] = field(repr=False)
    derailed: bool = False
    looped: bool = False
    probe_tokens: int = 0
    tool_calls: list[Json] = field(default_factory=list, repr=False)
    # They depend on rounding, so they are left out when two completions are compared.
    logprobs: list[float] | None = field(default=None, repr=False, compare=False)
    entropies: list[float] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.token_ids[:1] == [NO_ID]:
            self.token_ids.clear()

    @classmethod
    def build(
        cls,
        outcome: Outcome,
        tokens: list[int],
        pieces: list[bytes],
        format_: Format,
        scores: list[Score] | None = None,
        tools: Sequence[Json] = (),
    ) -> "Completion":
        """The completion of `tokens`, whose bytes are `pieces`. `tools` give the arguments of its calls their types."""
        response = "" if outcome.reopened else outcome.graded_reply
        calls = read_calls(response, tools, truncated=outcome.finish_reason != "stop").calls
        pieces = pieces[: outcome.total_tokens - (outcome.eos_id is not None)]
        data = b"".join(pieces)
        offsets = [0, *accumulate(map(len, pieces)), len(data)]  # of each token in the bytes
        fields = {name: value for name, value in outcome._asdict().items() if name in cls.__dataclass_fields__}
        if scores is not None:
            drawn = outcome.drawn(scores)
            fields |= {"logprobs": [score[0] for score in drawn], "entropies": [score[1] for score in drawn]}
        return cls(
            token_ids=list(tokens),
            thinking=thinking_text(data, offsets[outcome.close_at], offsets[outcome.reply_at], format_),
            spans=_spans(outcome, data, offsets, format_),
            derailed=outcome.derailed,
            tool_calls=[{"id": f"call_{number}", **call.to_json()} for number, call in enumerate(calls)],
            **fields,
        )

    def _repr_html_(self) -> str:
        body = "".join(
            f'<span title="{span.kind}" style="{_SPAN_STYLES[span.kind]}">{html.escape(span.text)}</span>'
            for span in self.spans
        )
        facts = [
            f"{self.thinking_tokens:,} thinking tokens ({self.thinking_end})",
            f"{self.response_tokens:,} response tokens ({self.finish_reason})",
        ]
        if self.probe_tokens:
            facts.append(f"{self.probe_tokens:,} probe tokens")
        facts += [name for name in ("derailed", "leaked", "reopened", "looped") if getattr(self, name)]
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><small>{html.escape(" · ".join(facts))}</small>'
            f'<pre style="white-space:pre-wrap;max-height:30em;overflow:auto">{body}</pre></div>'
        )


def to_text(data: bytes) -> str:
    """Decodes `data`, leaving out a last character that a cut left incomplete."""
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data)


def thinking_text(data: bytes, close_at: int, reply_at: int, format_: Format) -> str:
    """The thinking in an output's bytes. The close lies between the two offsets."""
    end, _ = _marker_range(data, close_at, reply_at, format_)
    return Cleaner(format_).text(to_text(data[format_.opener_size(data[:end]) : end]), last=True).strip()


def split_reply(pieces: list[bytes], close_tokens: int, format_: Format, stop: Sequence[str], turns: Turns) -> Reply:
    """The reply in `pieces`, the bytes of an output from its close on. The close has `close_tokens` of them."""
    data, closed = b"".join(pieces), sum(map(len, pieces[:close_tokens]))
    _, start = _marker_range(data, 0, closed, format_)
    response = to_text(data[start:])
    response = response[: min((response.index(text) for text in stop if text in response), default=None)]
    reply = Reply(*format_.after_thinking(response))
    injected = len(to_text(data[start:closed]))  # what follows the marker in a rule's sequence is not the model's doing
    if (own_text := turns.own_text(response[injected:])) is None:
        return reply
    own_reply, _, reopened = format_.after_thinking(response[:injected] + own_text)
    return reply._replace(own_reply="" if reopened else own_reply)


def _spans(outcome: Outcome, data: bytes, offsets: list[int], format_: Format) -> tuple[Span, ...]:
    thinking_end, reply_start = _marker_range(data, offsets[outcome.close_at], offsets[outcome.reply_at], format_)
    markup = [*format_.thinking_markup(data[:thinking_end]), (thinking_end, reply_start)]
    if not outcome.leaked:  # a leak is shown whole
        markup += [(reply_start + at, reply_start + end) for at, end in format_.response_markup(data[reply_start:])]
    injected = [(offsets[start], offsets[end]) for start, end in outcome.injected]

    spans: list[Span] = []
    for start, end in pairwise(sorted({len(data), *(edge for pair in injected + markup for edge in pair)})):
        if any(first <= start < last for first, last in injected):
            kind = "injected"
        elif any(first <= start < last for first, last in markup):
            kind = "marker"
        else:
            kind = "reply" if start >= reply_start else "thinking"
        earlier = spans.pop().text if spans and spans[-1].kind == kind else ""
        spans.append(Span(kind, earlier + to_text(data[start:end])))
    return tuple(spans)


def _marker_range(data: bytes, close_at: int, reply_at: int, format_: Format) -> tuple[int, int]:
    """The bytes of the closing marker, which may share its tokens with other text or be absent from an injection."""
    closing = re.compile(format_.closing.pattern.encode())
    match = closing.search(data, close_at, reply_at)
    if match is None and format_.header_end:  # the injection may begin a header, which the model finishes
        match = closing.search(data, close_at, reply_at + REACH)
        match = match if match and match.start() < reply_at else None
    if match is None:
        return reply_at, reply_at
    return match.start(), match.start() + format_.call_start(match[0].decode("latin-1"))


def padding_around(pieces: Sequence[bytes], reply_at: int, marker: str) -> tuple[str, str]:
    """The white space before and after the closing marker, whose last token is the one before `reply_at`."""
    before, has_marker, rest = to_text(b"".join(pieces[:reply_at])).rpartition(marker)
    # A space before the first word belongs to that word's token, so only whole blank tokens are taken.
    blank = list(takewhile(bytes.isspace, pieces[reply_at:]))
    after = rest + to_text(b"".join(blank)) if has_marker and not rest.strip() else ""
    return before[len(before.rstrip()) :], after
