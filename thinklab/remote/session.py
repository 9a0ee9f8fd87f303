"""Continuations as token-id completions. The server's prefix cache shares a trunk among its forks."""

import hashlib
import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from thinklab.budgets.dialect import Server
from thinklab.budgets.markers import Marker, first_index
from thinklab.budgets.scores import UNSCORED, Score
from thinklab.chat.continuation import Continuation
from thinklab.chat.prompts import Chat
from thinklab.errors import BackendError
from thinklab.remote.client import Call, Garbled, Pool
from thinklab.remote.closes import CloseWatch
from thinklab.remote.logprob_trial import LogprobTrial
from thinklab.remote.logprobs import GapWatch, by_id, in_order
from thinklab.remote.penalties import Correction, Penalties
from thinklab.remote.repeats import SeedWatch, is_random
from thinklab.remote.routes import Generated, Route
from thinklab.remote.stretches import Stretch

_PROMPT_END = 32  # tokens that show whether a prompt ends in a closed block


def fork_seed(seed: int, prefix: Sequence[int]) -> int:
    """With its trunk's seed, a request that restarts the random stream would repeat the trunk's first draws."""
    return int.from_bytes(hashlib.sha256(json.dumps([seed, prefix]).encode()).digest()[:4], "big") >> 1


def checked_ids(tokens: Any, chat: Chat) -> list[int]:
    if not isinstance(tokens, list) or not set(map(type, tokens)) <= {int} or min(tokens, default=0) < 0:
        raise Garbled("it holds no token ids")
    # Embeddings are padded past the vocabulary, by an amount that a bare tokenizer does not tell.
    if tokens and max(tokens) >= max(chat.vocabulary_size, len(chat.vocabulary)) + 1024:
        raise BackendError(f"the server generated the id {max(tokens)}, which the tokenizer lacks: they do not match")
    return tokens


def scores_of(generated: Generated, route: Route, chat: Chat) -> list[Score] | None:
    """One for each of the answer's ids, and perhaps for the stop after them. None if they do not go with the ids."""
    tokens, entries = checked_ids(generated.tokens, chat), generated.entries
    if route.skips_entries:
        return by_id(entries, tokens, chat.vocabulary)
    return in_order(entries, len(tokens), stopped=generated.stopped)


@dataclass
class RemoteSession:
    pool: Pool
    model: str
    dialect: Server
    route: Route
    chat: Chat
    seeds: SeedWatch
    penalties: Penalties
    logprobs: LogprobTrial
    generated_tokens: int = 0
    closes: CloseWatch = field(default_factory=CloseWatch)
    gaps: GapWatch = field(default_factory=GapWatch)
    stretch: Stretch = field(default_factory=Stretch)
    shows_tokens: bool = False

    @property
    def has_room(self) -> bool:
        return self.pool.has_room

    def submit(self, key: Hashable, continuation: Continuation) -> None:
        """A long continuation gets a short answer, after which its caller asks again."""
        markers, seed, prefix = self.chat.markers, continuation.seed, continuation.prefix
        correction = self.penalties.correction(continuation)
        splits = bool(prefix) or self.penalties.splits_freely(continuation.sampling)
        limits = continuation.max_tokens, splits and self.stretch.tokens, correction.max_tokens
        continuation = replace(continuation, max_tokens=min(filter(None, limits)))
        scored = continuation.scores is not None and not self.logprobs.offer.lack  # a probe can do without
        pauses = continuation.pause_at_close and self.dialect.pauses and splits
        pauses = pauses and not (scored and self.route.skips_entries)
        pause = markers.end if pauses and markers and markers.end.id is not None else None
        if prefix and not self.dialect.keeps_seed:
            seed = fork_seed(seed, prefix)
        sampling = self.dialect.sampling(continuation.sampling, seed) | correction.fields
        max_tokens = continuation.max_tokens + self.route.spare
        body = self.route.body(continuation.prompt + prefix, max_tokens, sampling, pause)
        read = partial(self._read, max_tokens, pause, correction, scored)
        body = {
            "model": self.model,
            **self.dialect.lifted_completion(body),
            **(self.route.logprob_fields if scored else {}),
        }
        self.pool.submit((key, continuation, correction), Call(self.route.path, body, read, timed=True))

    def under_way(self) -> list[tuple[Any, list[int]]]:
        """A server shows no tokens before a request ends."""
        return []

    def poll(self) -> list[tuple[Any, list[int]]]:
        ended = []
        for (key, continuation, correction), (output, seconds) in self.pool.poll():
            if output is None:
                self.dialect = replace(self.dialect, pauses=False)
                self.submit(key, continuation)
                continue
            tokens, scores = output
            if scores is not None:
                continuation.scores[:] = scores
                self.gaps.see(tokens, scores, self.chat.vocabulary)
            self.generated_tokens += len(tokens)
            ended.append((key, tokens))
            if correction.max_tokens:  # the answer was cut where the bias changed, so its length tells nothing
                continue
            self.stretch.see(len(tokens), seconds)
            self._watch_close(continuation, tokens)
            if not continuation.prefix and is_random(continuation.sampling):
                request = hash((tuple(continuation.prompt), continuation.max_tokens))
                self.seeds.see(request, continuation.seed, tokens, whole=tokens[-1] in self.chat.eos)
        return ended

    def _watch_close(self, asked: Continuation, tokens: list[int]) -> None:
        markers, vocabulary = self.chat.markers, self.chat.vocabulary
        if not markers or markers.end.find(asked.prefix):
            return
        if markers.prompt_state(asked.prompt[-_PROMPT_END:], vocabulary).closed:
            return
        if close := markers.end.find(tokens):
            self.closes.see(asked.prompt, close[0], asked.max_tokens, closed=True)
        elif tokens[-1] not in self.chat.eos:
            self.closes.see(asked.prompt, len(tokens), asked.max_tokens, closed=False)

    def _read(
        self, max_tokens: int, pause: Marker | None, correction: Correction, scored: bool, answer: Any
    ) -> tuple[list[int], list[Score] | None] | None:
        """The new tokens, ending in the one that stopped them. None where a pause leaves open which one that was."""
        generated, chat = self.route.read(answer), self.chat
        tokens = checked_ids(generated.tokens, chat)
        if (eos := first_index(tokens, chat.eos)) is not None:
            tokens = tokens[: eos + 1]
        elif generated.stopped and type(generated.stop_id) is int:
            tokens = tokens if tokens[-1:] == [generated.stop_id] else [*tokens, generated.stop_id]
        elif generated.stopped and not (tokens and self._may_stop(tokens[-1], pause)):
            if pause:
                return None
            tokens = [*tokens, chat.eos[0]]
        if not tokens:
            raise Garbled("it holds no token, although the context has room")
        tokens = correction.kept(tokens[:max_tokens])
        if not scored:
            return tokens, None
        if (scores := scores_of(generated, self.route, chat)) is None:
            raise Garbled(
                f"it has {len(generated.entries):,} log-probabilities for {len(generated.tokens or ()):,} tokens"
            )
        return tokens, [*scores, UNSCORED][: len(tokens)]

    def _may_stop(self, token: int, pause: Marker | None) -> bool:
        """A server can know more end tokens than the model's files. The output then goes on, as it would locally."""
        if self.chat.markers and token == self.chat.markers.end.id:
            return pause is not None
        return token in self.chat.vocabulary.added
