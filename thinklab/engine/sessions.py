"""Work on a borrowed engine: whole requests, or the continuations of a sweep."""

from collections.abc import Hashable
from typing import Any

from thinklab.budgets.policy import Policy
from thinklab.chat.continuation import Continuation
from thinklab.chat.model import Answered, Ask
from thinklab.chat.prompts import Chat
from thinklab.engine.engine import Engine
from thinklab.engine.sequence import Sequence


class _OnEngine:
    def __init__(self, engine: Engine, chat: Chat) -> None:
        self._engine = engine
        self._chat = chat
        self._keys: dict[Sequence, Hashable] = {}

    @property
    def has_room(self) -> bool:
        return len(self._keys) < self._engine.scheduler.capacity.rows


class LocalRequests(_OnEngine):
    """Requests with live limits."""

    def __init__(self, engine: Engine, chat: Chat) -> None:
        super().__init__(engine, chat)
        self._empty: list[Sequence] = []  # a plain cut at budget 0 has ended before its first step

    def submit(self, key: Hashable, ask: Ask) -> None:
        sequence = Sequence(ask.prompt.ids, self._chat.policy(ask.prompt, ask.request), ask.request.sampling, ask.seed)
        self._keys[sequence] = key
        (self._empty.append if sequence.finished else self._engine.add)(sequence)

    def poll(self) -> list[Answered]:
        advanced, self._empty = self._empty or self._engine.step(), []
        return [Answered(self._keys.pop(s), s.trace, len(s.trace.tokens)) for s in advanced if s.finished]


class LocalSession(_OnEngine):
    """Continuations as plain requests. A fork's prefix is found in the KV cache, so it needs no call of its own."""

    def __init__(self, engine: Engine, chat: Chat) -> None:
        super().__init__(engine, chat)
        self._preemptions_before = engine.scheduler.preemptions
        self._generated_before = engine.counts.generated_tokens

    @property
    def generated_tokens(self) -> int:
        return self._engine.counts.generated_tokens - self._generated_before

    def submit(self, key: Hashable, continuation: Continuation) -> None:
        chat, pauses = self._chat, continuation.pause_at_close
        policy = Policy(chat.vocabulary, chat.markers, chat.eos, continuation.max_tokens, thinks=pauses, opened=True)
        prefix, sampling, seed = continuation.prefix, continuation.sampling, continuation.seed
        tokens = continuation.prompt + prefix
        sequence = Sequence(tokens, policy, sampling, seed, pause_at_close=pauses, prefix_tokens=len(prefix))
        self._keys[sequence] = key
        sequence.urgent = bool(prefix)  # forks run while their trunk is still cached
        self._engine.add(sequence)

    def poll(self) -> list[tuple[Any, list[int]]]:
        ended = [s for s in self._engine.step() if s.finished]
        # The next step runs while the caller plans forks and grades. But where pages are scarce, those of a trunk that
        # has just ended would go to a waiting request before its forks could claim them.
        if not ended or self._engine.scheduler.preemptions == self._preemptions_before:
            self._engine.start()
        return [(self._keys.pop(s), s.trace.tokens) for s in ended]

    def under_way(self) -> list[tuple[Any, list[int]]]:
        return [(key, sequence.trace.tokens) for sequence, key in self._keys.items()]
