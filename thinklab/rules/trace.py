"""One output as it grows under a policy. The generator, the sweep and the logits processor all keep one."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from thinklab.chat.markers import first_index
from thinklab.core.call_formats import cut_at_foreign_call
from thinklab.core.completion import Completion, Outcome, Reply, split_reply
from thinklab.core.loops import has_loop
from thinklab.core.sampling import Score
from thinklab.rules.policy import LogitBias, Policy, Probe, Thinking

NATURAL_CLOSE_GRACE = 2  # reply tokens that the limit operator adds after a natural close
_LOOK_EVERY = 16  # the tokens between two of `early_forks`, at the least


class Close(NamedTuple):
    """How the thinking ended. Tokens before `at` are thinking, and the reply starts at `end`."""

    kind: str  # as in `Completion.thinking_end`
    at: int
    end: int


class Fork(NamedTuple):
    """The place where a rule leaves the model's own tokens, and what it puts there."""

    at: int
    forced: tuple[int, ...]


class Trace:
    """Applies a policy to sampled tokens. They may arrive in stretches of any length, and the result is the same."""

    def __init__(self, policy: Policy, probe_tokens: int = 0) -> None:
        self.policy = policy
        self.probe_tokens = probe_tokens  # decoded by an early exit's probes, and no part of the output
        self.tokens: list[int] = []
        # One for each token. Those of forced tokens, and any past the end, mean nothing.
        self.scores: list[Score] | None = [] if policy.scored else None
        self.close: Close | None = None if policy.thinks else Close("off", 0, 0)
        self.finish: str | None = None if policy.max_tokens else "length"
        self.forks: list[Fork] = []
        self.opener: tuple[int, int] | None = None  # the token range of a generated opening marker
        self._counted_from = self._last_opener() if policy.scans and policy.keep is not None else None
        self._looks: list[Probe] = []  # what `policy.watch` has seen
        self.facts: dict[str, str] = {}  # see `Output.facts`
        self.served_reply: Reply | None = None  # as a server read its calls, where we would read others

    @property
    def reply_limit(self) -> int | None:
        """The reply tokens allowed, once the thinking is closed."""
        policy, kind = self.policy, self.close.kind if self.close else None
        if policy.reply_limit is None:
            return None
        as_natural = kind == "natural" or (kind == "budget" and policy.sampled_close)
        return policy.reply_limit + (NATURAL_CLOSE_GRACE if as_natural else 0)

    @property
    def unopened(self) -> bool:
        """Whether the model answered without opening the thinking block that was expected."""
        markers, close = self.policy.markers, self.close
        if not self.policy.thinks or self.policy.opened or self.opener or markers is None or markers.start is None:
            return False
        if close and close.kind == "natural":
            return False
        return (close.at if close and close.kind != "off" else len(self.tokens)) > len(markers.start.ids)

    @property
    def bias(self) -> LogitBias | None:
        """The rule's bias, if the next token is drawn under it."""
        bias = self.policy.bias
        return bias if bias and not self.close and len(self.tokens) >= bias.start else None

    @property
    def thinking(self) -> Thinking:
        return Thinking(self.policy, self.tokens, self.scores)

    def early_forks(self) -> range:
        """Lengths before the horizon by which the rule may have forked, since it cuts where the tokens tell it to."""
        policy, length = self.policy, len(self.tokens)
        if not self.close and policy.watch:
            step = policy.watch.every * math.ceil(_LOOK_EVERY / policy.watch.every)
            return range(length - length % step + step + 1, self.horizon(), step)
        if not self.close and policy.grace and policy.keep is not None:
            first = policy.keep + 1 if length <= policy.keep else length + _LOOK_EVERY
            return range(first, self.horizon(), _LOOK_EVERY)
        return range(0)

    def horizon(self) -> int:
        """The length to generate up to: at that point the rule may change a token or end the output."""
        policy = self.policy
        if self.close:
            limit = self.reply_limit
            end = None if limit is None else self.close.end + limit + (self.close.kind != "off")
        elif len(self.tokens) < (policy.shared_tokens or 0):
            end = policy.shared_tokens
        else:
            end = self._cut(self.tokens)
            if end is None and policy.keep is not None:
                # The count starts at an opening marker that is yet to come. Doubling keeps the requests few.
                end = 2 * len(self.tokens) + policy.keep + 1
            end = None if end is None else end + policy.close_wins_tie
        return policy.max_tokens if end is None else min(max(end, len(self.tokens) + 1), policy.max_tokens)

    def think(self, sampled: list[int]) -> Fork | None:
        """Takes sampled tokens as far as the thinking goes. Returns the fork, if the rule changed a token."""
        policy, tokens, start = self.policy, self.tokens, len(self.tokens)
        tokens += sampled[: policy.max_tokens - start]
        close, fork = self._next_event(tokens, start)
        if fork:
            tokens[fork.at :] = fork.forced[: policy.max_tokens - fork.at]
            self.forks.append(fork)
        elif close:
            del tokens[close.end :]
        self._set_close(close, forced=fork is not None)
        return fork

    def reply(self, sampled: list[int]) -> None:
        """Takes sampled tokens of the reply, counted as the limit operator counts them."""
        assert self.close is not None
        policy, tokens, start = self.policy, self.tokens, len(self.tokens)
        tokens += sampled[: self.horizon() - start]
        limit = self.reply_limit
        if (eos := first_index(tokens, policy.eos, start)) is not None:
            del tokens[eos + 1 :]
            self.finish = "stop"
        if self.close.kind != "off" and limit is not None and len(tokens) > self.close.end + limit:
            tokens[-1] = policy.eos[0]
            self.finish = self.finish or "response_budget"
        self._end_reply(start)

    def take(self, sampled: list[int]) -> Fork | None:
        """Takes sampled tokens of the thinking and the reply. It stops at a fork: the rest was drawn without it."""
        start = len(self.tokens)
        if not self.close and not self.finish and (fork := self.think(sampled)):
            return fork
        if self.close and not self.finish:
            self.reply(sampled[len(self.tokens) - start :])
        return None

    def outcomes(self, reply_limits: Iterable[int | None]) -> Iterator[Outcome]:
        """The outcome of this finished trace under each response budget. None of them is above its own."""
        whole = self.outcome()
        reply_size = len(self.tokens) - self.close.end if self.close else 0
        for limit in reply_limits:
            if limit is None or limit == self.policy.reply_limit or reply_size < max(limit, 1):
                yield whole
                continue
            cut = copy.copy(self)
            cut.policy = replace(self.policy, reply_limit=limit)
            cut._retake_reply()
            yield cut.outcome(thinking_may_loop=bool(whole.looped))

    def outcome(self, *, thinking_may_loop: bool = True) -> Outcome:
        policy, tokens, close = self.policy, self.tokens, self.close
        if close is None or close.end > len(tokens):
            at = min(close.at, len(tokens)) if close else len(tokens)
            close = Close("unfinished", at, len(tokens))
        ends_in_eos = bool(tokens) and tokens[-1] in policy.eos
        forced = [(fork.at, min(fork.at + len(fork.forced), len(tokens))) for fork in self.forks]
        reply, drawn = Reply(), tokens[: len(tokens) - ends_in_eos]
        if close.kind != "unfinished" and not (ends_in_eos and close.end == len(tokens)):
            pieces = policy.vocabulary.pieces(drawn[close.at :])
            stop = [marker.text for marker in policy.stop]
            reply = split_reply(pieces, close.end - close.at, policy.format, stop, policy.turns)
            if policy.call_format and (own := cut_at_foreign_call(reply.own_reply or reply.text, policy.call_format)):
                reply = reply._replace(own_reply=own)
        reply = self.served_reply or reply
        # A marker that the model began and the rule finished counts up to the cut, so that a budget of N keeps N.
        chosen = max(close.at, forced[-1][0]) if forced and close.kind != "off" else close.at
        return Outcome(
            thinking_tokens=chosen - sum(min(end, chosen) - at for at, end in forced if at < chosen),
            response_tokens=max(len(tokens) - close.end - ends_in_eos, 0),
            total_tokens=len(tokens),
            thinking_end=close.kind,
            finish_reason=self.finish or "length",
            reply=reply.text,
            leaked=reply.leaked,
            reopened=reply.reopened,
            own_reply=reply.own_reply,
            looped=has_loop(drawn, close.at if thinking_may_loop else 0, close.end, policy.vocabulary.pieces),
            probe_tokens=self.probe_tokens,
            pushed=close.kind == "natural" and bool(policy.bias and policy.bias.favours(tokens, close.at, close.end)),
            close_at=close.at,
            reply_at=close.end,
            injected=tuple(forced),
            eos_id=tokens[-1] if ends_in_eos else None,
        )

    def pieces(self) -> list[bytes]:
        """The bytes of each token."""
        return self.policy.vocabulary.pieces(self.tokens)

    def completion(self) -> Completion:
        policy = self.policy
        return Completion.build(self.outcome(), self.tokens, self.pieces(), policy.format, self.scores, policy.tools)

    def _next_event(self, tokens: list[int], start: int) -> tuple[Close | None, Fork | None]:
        """The first thing that happens to the thinking from `start` on: a close, a fork, both or neither."""
        policy, markers = self.policy, self.policy.markers
        assert markers is not None
        floor = self.forks[-1].at + len(self.forks[-1].forced) if self.forks else 0
        if markers.start and not self.opener:
            self.opener = markers.start.find(tokens, start)
        if policy.scans and policy.keep is not None:
            self._restart_count(tokens, start)
        natural = markers.end.find(tokens, start, floor)
        eos = first_index(tokens, policy.eos, start)
        if policy.watch:
            self._watch(min(len(tokens) if eos is None else eos, natural[1] - 1 if natural else len(tokens)))
            policy = self.policy
        cut, hint = self._cut(tokens), self._hint_place(tokens)
        if cut is not None and (cut + policy.close_wins_tie > len(tokens) or cut >= policy.max_tokens):
            cut = None

        if natural is None and eos is None and cut is None and hint is None:
            return None, None

        # Each event stands at the token that decides it. The second number breaks ties.
        events = [] if hint is None else [(hint, -1, "hint")]
        if natural:
            events.append((natural[1] - 1, 0 if policy.close_wins_tie else 2, "natural"))
        if cut is not None:
            events.append((cut, 1, "budget"))
        if eos is not None:
            events.append((eos, 0 if policy.close_wins_tie and policy.on_eos else 2, "eos"))
        at, _, kind = min(events)
        if self.opener and self.opener[1] > at:
            self.opener = None  # it lay in tokens that are now dropped

        if kind == "hint":
            return None, Fork(at, policy.hint)
        may_wait = len(self.forks) < policy.waits and (policy.keep is None or at < policy.keep)
        if natural and kind == "natural":
            return (None, self._wait(natural[0])) if may_wait else (Close(kind, *natural), None)
        if kind == "eos" and may_wait and markers.start is None:  # with a text marker, EOS is the model's close
            return None, self._wait(at)
        if kind == "eos" and not policy.on_eos:
            return Close(kind, at, at + 1), None
        begun, forced = markers.end.complete(tokens[floor:at], policy.on_eos if kind == "eos" else policy.inject)
        if policy.scans and not begun:
            forced = _without_overlap(forced, [*policy.prompt[-len(forced) :], *tokens[:at]])
        return Close(kind, at - begun, at + len(forced)), Fork(at, forced)

    def _watch(self, open_until: int) -> None:
        """Shows an exit's signal each new stretch of the thinking, until it moves the cut there."""
        policy, watch = self.policy, self.policy.watch
        assert watch is not None
        end = min(open_until + 1, policy.max_tokens if policy.keep is None else policy.keep)
        for position in range((len(self._looks) + 1) * watch.every, end, watch.every):
            self._looks.append(Probe(position, None, math.nan, 0, "", self.thinking))
            if watch.exits(self._looks):
                self.policy = policy.cut_at(position)
                return

    def _hint_place(self, tokens: list[int]) -> int | None:
        """Where the hint goes, once it is due. It waits for the model to open its thinking, and splits no marker."""
        policy = self.policy
        assert policy.markers is not None
        if not policy.hint or self.forks or not (policy.opened or self.opener):
            return None
        at = policy.hint_at if policy.opened or not self.opener else max(policy.hint_at, self.opener[1])
        marker, places = policy.markers.end, range(at, min(len(tokens) + 1, policy.max_tokens))
        return next((place for place in places if not marker.complete(tokens[:place], marker.ids)[0]), None)

    def _wait(self, at: int) -> Fork:
        """Turns down the close that begins at `at`."""
        policy, markers = self.policy, self.policy.markers
        assert markers is not None
        forced = policy.wait_ids
        if markers.start and markers.format.header_end and not (policy.opened or self.opener):
            forced = markers.start.ids + forced  # it went straight to the final channel, and text needs a header
            self.opener = at, at + len(markers.start.ids)
        return Fork(at, forced if policy.keep is None else forced[: policy.keep - at])

    def _cut(self, tokens: list[int]) -> int | None:
        """Where the budget runs out, as far as `tokens` tell."""
        policy, cut = self.policy, self.policy.keep
        if cut is None:
            return None
        if self.forks:  # a hint is the first of them
            cut += len(policy.hint)
        if policy.scans:
            return None if self._counted_from is None else max(self._counted_from + cut, 0)
        if not policy.counts_opener:
            if not policy.opened:
                if self.opener is None:
                    return None
                cut += self.opener[1]
            elif self.opener and self.opener[1] <= cut:
                cut += self.opener[1] - self.opener[0]
        return policy.postpone(policy, tokens, cut) if policy.postpone else cut

    def _last_opener(self) -> int | None:
        """Where the prompt's last opening marker ends, counted back from the output, unless a closing one follows."""
        markers, prompt = self.policy.markers, list(self.policy.prompt)
        assert markers is not None
        after = markers.start.last_end(prompt) if markers.start else 0
        if after and not markers.end.find(prompt, after, after):
            return after - len(prompt)
        return 0 if self.policy.opened else None

    def _restart_count(self, tokens: list[int], start: int) -> None:
        """vLLM starts to count afresh at each opening marker that comes before the cut."""
        assert self.policy.markers is not None
        opener = self.policy.markers.start
        while opener and (span := opener.find(tokens, start)):
            if (cut := self._cut(tokens)) is not None and span[1] > cut:
                return
            start = self._counted_from = span[1]

    def _set_close(self, close: Close | None, *, forced: bool) -> None:
        self.close = close
        if close and close.kind == "eos" and not forced:
            self.finish = "stop"
        elif len(self.tokens) >= self.policy.max_tokens:
            self.finish = "length"
        # An output that ends without ever having opened a block is an ordinary reply. Where counting starts with
        # the first token, one that runs into max_tokens might still have closed, and stays unfinished.
        ended = self.finish == "stop" or (self.finish and close is None and not self.policy.counts_opener)
        if ended and not self.policy.opened and self.opener is None:
            self.close = Close("off", 0, 0)
            self._retake_reply()

    def _retake_reply(self) -> None:
        """Reads the tokens after the close again, since the close or the response budget has changed."""
        assert self.close is not None
        self.tokens, sampled, self.finish = self.tokens[: self.close.end], self.tokens[self.close.end :], None
        self.reply(sampled)
        self.forks = [fork for fork in self.forks if fork.at < len(self.tokens)]

    def _end_reply(self, start: int) -> None:
        """Applies stop strings, which see the reply alone, and the two plain length limits."""
        assert self.close is not None
        policy, tokens, floor = self.policy, self.tokens, self.close.end
        if stops := [span[1] for marker in policy.stop if (span := marker.find(tokens, max(start, floor), floor))]:
            del tokens[min(stops) :]
            self.finish = "stop"
        if not self.finish and self.close.kind == "off" and len(tokens) == policy.reply_limit:
            self.finish = "response_budget"
        if not self.finish and len(tokens) >= policy.max_tokens:
            self.finish = "length"


def _without_overlap(sequence: tuple[int, ...], before: list[int]) -> tuple[int, ...]:
    """`sequence` without the longest start of it that `before` ends with."""
    sizes = range(len(sequence) - 1, 0, -1)
    return next((sequence[size:] for size in sizes if tuple(before[-size:]) == sequence[:size]), sequence)
