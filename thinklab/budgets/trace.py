"""One output as it grows under a policy. The generator, the sweep and the logits processor all keep one."""

import codecs
import copy
from dataclasses import replace
from typing import NamedTuple

from thinklab.budgets.completion import Completion, Outcome, Reply, split_reply
from thinklab.budgets.loops import has_loop
from thinklab.budgets.markers import first_index
from thinklab.budgets.policy import Policy
from thinklab.budgets.scores import Score

NATURAL_CLOSE_GRACE = 2  # reply tokens that the limit operator adds after a natural close


class Close(NamedTuple):
    """How the thinking ended. Tokens before `at` are thinking, and the reply starts at `end`."""

    kind: str
    at: int
    end: int


class Fork(NamedTuple):
    """The place where a rule leaves the model's own tokens, and what it puts there."""

    at: int
    forced: tuple[int, ...]


class Trace:
    """The authority on an output's tokens and state. They may arrive in stretches of any length, to the same result."""

    def __init__(self, policy: Policy, probe_tokens: int = 0) -> None:
        self.policy = policy
        self.probe_tokens = probe_tokens  # that an early exit has decoded beside the output
        self.tokens: list[int] = []
        # By place. Those of forced tokens, and those past the end, mean nothing.
        self.scores: list[Score] | None = [] if policy.scored else None
        self.close: Close | None = None if policy.thinks else Close("off", 0, 0)
        self.finish: str | None = None if policy.max_tokens else "length"
        self.forks: list[Fork] = []
        self.opener: tuple[int, int] | None = None  # the token range of a generated opening marker
        self._counted_from = self._last_opener() if policy.scans and policy.keep is not None else None
        self.facts: dict[str, str] = {}  # what a service has shown of itself by now, each with any note for the run

    @property
    def reply_limit(self) -> int | None:
        """The reply tokens allowed, once the thinking is closed."""
        policy, kind = self.policy, self.close.kind if self.close else None
        if policy.reply_limit is None:
            return None
        sampled = kind == "natural" or (kind == "budget" and policy.sampled_close)
        return policy.reply_limit + NATURAL_CLOSE_GRACE * sampled

    @property
    def unopened(self) -> bool:
        """Whether the model went to work without a thinking block, although one was expected."""
        markers, close = self.policy.markers, self.close
        if not self.policy.thinks or self.policy.opened or self.opener or markers is None or markers.start is None:
            return False
        if close and close.kind == "natural":
            return False
        return (close.at if close and close.kind != "off" else len(self.tokens)) > len(markers.start.ids)

    def horizon(self) -> int:
        """A length past which no sampled token can matter before the trace changes phase."""
        policy = self.policy
        if self.close:
            limit = self.reply_limit
            end = None if limit is None else self.close.end + limit + (self.close.kind != "off")
        else:
            end = self._cut(self.tokens)
            if end is None and policy.keep is not None:
                # Counting starts with an opening marker that is yet to come. Doubling bounds the number of asks.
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
        self._note(close, forced=fork is not None)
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

    def with_response_budget(self, reply_limit: int | None) -> "Trace":
        """This finished trace as a smaller response budget would have left it."""
        if reply_limit == self.policy.reply_limit:
            return self
        other = copy.copy(self)
        other.policy = replace(self.policy, reply_limit=reply_limit)
        if self.close and len(self.tokens) > self.close.end:
            other._retake_reply()
        return other

    def outcome(self) -> Outcome:
        policy, tokens, close = self.policy, self.tokens, self.close
        if close is None or close.end > len(tokens):
            at = min(close.at, len(tokens)) if close else len(tokens)
            close = Close("unfinished", at, len(tokens))
        ends_in_eos = bool(tokens) and tokens[-1] in policy.eos
        forced = [(fork.at, min(fork.at + len(fork.forced), len(tokens))) for fork in self.forks]
        reply = Reply()
        if close.kind != "unfinished" and not (ends_in_eos and close.end == len(tokens)):
            pieces = policy.vocabulary.pieces(tokens[close.at : len(tokens) - ends_in_eos])
            stop = [marker.text for marker in policy.stop]
            reply = split_reply(pieces, close.end - close.at, policy.format, stop, policy.turns)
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
            looped=has_loop(tokens[: len(tokens) - ends_in_eos], close.at, close.end),
            probe_tokens=self.probe_tokens,
            close_at=close.at,
            reply_at=close.end,
            injected=tuple(forced),
            eos_id=tokens[-1] if ends_in_eos else None,
        )

    def completion(self) -> Completion:
        pieces = self.policy.vocabulary.pieces(self.tokens)
        return Completion.build(self.outcome(), self.tokens, pieces, self.policy.format, self.scores)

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
        cut = self._cut(tokens)
        if cut is not None and (cut + policy.close_wins_tie > len(tokens) or cut >= policy.max_tokens):
            cut = None

        if natural is None and eos is None and cut is None:
            return None, None

        # Each event stands at the token that decides it; the second number settles ties.
        events = [
            (natural[1] - 1, 0 if policy.close_wins_tie else 2, "natural") if natural else None,
            (cut, 1, "budget") if cut is not None else None,
            (eos, 0 if policy.close_wins_tie and policy.on_eos else 2, "eos") if eos is not None else None,
        ]
        at, _, kind = min(event for event in events if event)
        if self.opener and self.opener[1] > at:
            self.opener = None  # it lay in tokens that are now dropped
        closing = natural if kind == "natural" else (at, at + 1) if kind == "eos" and markers.start is None else None
        if closing and len(self.forks) < policy.waits and (policy.keep is None or at < policy.keep):
            room = None if policy.keep is None else policy.keep - closing[0]
            forced = policy.wait_ids
            if markers.start and markers.format.header_end and not (policy.opened or self.opener):
                forced = markers.start.ids + forced  # it went straight to the final channel, and text needs a header
                self.opener = closing[0], closing[0] + len(markers.start.ids)
            return None, Fork(closing[0], forced[:room])
        if natural and kind == "natural":
            return Close(kind, *natural), None
        if kind == "eos" and not policy.on_eos:
            return Close(kind, at, at + 1), None
        inject = policy.on_eos if kind == "eos" else policy.inject
        begun, forced = markers.end.complete(tokens[floor:at], inject)
        if policy.scans and not begun:
            forced = _rest(forced, [*policy.prompt[-len(forced) :], *tokens[:at]])
        return Close(kind, at - begun, at + len(forced)), Fork(at, forced)

    def _cut(self, tokens: list[int]) -> int | None:
        """Where the budget runs out, as far as `tokens` tell."""
        policy, cut = self.policy, self.policy.keep
        if cut is None:
            return None
        if policy.scans:
            return None if self._counted_from is None else max(self._counted_from + cut, 0)
        if not policy.counts_opener:
            if not policy.opened:
                if self.opener is None:
                    return None
                cut += self.opener[1]
            elif self.opener and self.opener[1] <= cut:
                cut += self.opener[1] - self.opener[0]
        while policy.whole_characters and cut <= len(tokens) and self._inside_character(tokens[max(cut - 3, 0) : cut]):
            cut += 1
        return cut

    def _last_opener(self) -> int | None:
        """Where the prompt's last opening marker ends, counted back from the output, unless a closing one follows."""
        markers, prompt = self.policy.markers, list(self.policy.prompt)
        assert markers is not None
        after = 0
        while markers.start and (found := markers.start.find(prompt, after)):
            after = found[1]
        if after and not markers.end.find(prompt, after, after):
            return after - len(prompt)
        return 0 if self.policy.opened else None

    def _restart_count(self, tokens: list[int], start: int) -> None:
        """At each opening marker that comes before the cut."""
        assert self.policy.markers is not None
        opener = self.policy.markers.start
        while opener and (found := opener.find(tokens, start)):
            if (cut := self._cut(tokens)) is not None and found[1] > cut:
                return
            start = self._counted_from = found[1]

    def _inside_character(self, last_tokens: list[int]) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(b"".join(self.policy.vocabulary.pieces(last_tokens)))
        return bool(decoder.getstate()[0])

    def _note(self, close: Close | None, *, forced: bool) -> None:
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
        assert self.close is not None
        self.tokens, sampled, self.finish = self.tokens[: self.close.end], self.tokens[self.close.end :], None
        self.reply(sampled)
        self.forks = [fork for fork in self.forks if fork.at < len(self.tokens)]

    def _end_reply(self, start: int) -> None:
        """Applies stop strings, which see the reply alone, and the two plain length limits."""
        assert self.close is not None
        policy, tokens, floor = self.policy, self.tokens, self.close.end
        if stops := [found[1] for marker in policy.stop if (found := marker.find(tokens, max(start, floor), floor))]:
            del tokens[min(stops) :]
            self.finish = "stop"
        if not self.finish and self.close.kind == "off" and len(tokens) == policy.reply_limit:
            self.finish = "response_budget"
        if not self.finish and len(tokens) >= policy.max_tokens:
            self.finish = "length"


def _rest(sequence: tuple[int, ...], before: list[int]) -> tuple[int, ...]:
    """`sequence` without the longest start of it that `before` ends with."""
    sizes = range(len(sequence) - 1, 0, -1)
    return next((sequence[size:] for size in sizes if tuple(before[-size:]) == sequence[:size]), sequence)
