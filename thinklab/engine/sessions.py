"""Work on a borrowed engine: whole requests, or the continuations of a sweep."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from thinklab.core.model import RequestOutput
from thinklab.engine.base import BaseEngine
from thinklab.engine.probing import sequence_of
from thinklab.engine.sequence import Sequence
from thinklab.models.base import Continuation, ModelInput
from thinklab.models.prompts import Chat
from thinklab.rules.policy import Policy


class _OnEngine:
    def __init__(self, engine: BaseEngine, chat: Chat) -> None:
        self._engine = engine
        self._chat = chat
        self._keys: dict[Sequence, Hashable] = {}

    @property
    def has_room(self) -> bool:
        return len(self._keys) < self._engine.rows


class LocalRequests(_OnEngine):
    """Requests with live limits."""

    def __init__(self, engine: BaseEngine, chat: Chat) -> None:
        super().__init__(engine, chat)
        self._empty: list[Sequence] = []  # a plain cut at budget 0 has ended before its first step

    def submit(self, key: Hashable, ask: ModelInput) -> None:
        _, prompt, request, seed = ask
        sequence = sequence_of(self._chat, prompt, request, self._chat.policy(prompt, request), seed)
        self._keys[sequence] = key
        (self._empty.append if sequence.finished else self._engine.add)(sequence)

    def poll(self) -> list[RequestOutput]:
        advanced, self._empty = self._empty or self._engine.step(), []
        ended = [(self._keys.pop(s), s.trace) for s in advanced if s.finished]
        return [RequestOutput(key, trace, len(trace.tokens) + trace.probe_tokens) for key, trace in ended]


class LocalSession(_OnEngine):
    """Continuations as plain requests. The engine itself finds a fork's prefix in its cache."""

    shows_tokens = True

    def __init__(self, engine: BaseEngine, chat: Chat) -> None:
        super().__init__(engine, chat)
        self._preemptions_before = engine.preemptions
        self._trunks: WeakValueDictionary[tuple[int, int], Sequence] = WeakValueDictionary()
        self._enough: dict[Sequence, Callable[[list[int]], bool]] = {}
        self._generated_before = engine.counts.generated_tokens

    @property
    def generated_tokens(self) -> int:
        return self._engine.counts.generated_tokens - self._generated_before

    def submit(self, key: Hashable, continuation: Continuation) -> None:
        chat, pauses = self._chat, continuation.pause_at_close
        prefix, sampling, seed, bias = continuation.prefix, continuation.sampling, continuation.seed, continuation.bias
        policy = Policy(chat.vocabulary, chat.markers, chat.eos, continuation.max_tokens, thinks=pauses, opened=True)
        if bias:
            policy = replace(policy, bias=replace(bias, start=bias.start - len(prefix)))
        tokens = continuation.prompt + prefix
        sequence = Sequence(tokens, policy, sampling, seed, pause_at_close=pauses, prefix_tokens=len(prefix))
        self._keys[sequence] = key
        sequence.trace.scores = continuation.scores
        sequence.urgent = bool(prefix)  # forks run while their trunk is still cached
        sequence.fork_points = {len(continuation.prompt) + length for length in continuation.fork_points}
        sequence.trunk = self._trunks.get(sample := (id(continuation.prompt), seed))
        if sequence.fork_points:
            self._trunks[sample] = sequence
        if continuation.enough:
            self._enough[sequence] = continuation.enough
        self._engine.add(sequence)

    def poll(self) -> list[tuple[Any, list[int]]]:
        ended = [
            s for s in self._engine.step() if s.finished or (s in self._enough and self._enough[s](s.trace.tokens))
        ]
        for sequence in ended:
            if self._enough.pop(sequence, None) and not sequence.finished:
                self._engine.cancel(sequence)
        # The next step runs while the caller plans forks and grades. But where pages are scarce, those of a trunk that
        # has just ended would go to a waiting request before its forks could claim them.
        if not ended or self._engine.preemptions == self._preemptions_before:
            self._engine.start()
        return [(self._keys.pop(s), s.trace.tokens) for s in ended]

    def under_way(self) -> list[tuple[Any, list[int]]]:
        return [(key, sequence.trace.tokens) for sequence, key in self._keys.items()]
