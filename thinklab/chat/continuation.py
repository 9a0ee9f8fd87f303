"""The one thing a sweep asks of a model, local or remote: continue these token ids."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from thinklab.budgets.request import Sampling
from thinklab.chat.prompts import Chat


@dataclass(frozen=True)
class Continuation:
    """Plain sampling after `prompt` and `prefix`, until an EOS or for `max_tokens`. A trunk starts with no prefix."""

    prompt: list[int]
    prefix: list[int]
    max_tokens: int
    sampling: Sampling
    seed: int
    pause_at_close: bool  # a hint: what follows a closing marker may not be needed


class Session(Protocol):
    """Continuations under way."""

    @property
    def has_room(self) -> bool:
        """Whether more work would raise the throughput."""

    @property
    def generated_tokens(self) -> int: ...

    def submit(self, key: Hashable, continuation: Continuation) -> None: ...

    def poll(self) -> list[tuple[Any, list[int]]]:
        """Works or waits for a moment. Returns the key and the new tokens (one or more, EOS too) of all that ended."""


@runtime_checkable
class Continuer(Protocol):
    """A model as a sweep sees it."""

    name: str
    chat: Chat

    def describe(self) -> dict[str, Any]:
        """Plain JSON for the run's record. Results are mixed only if `fingerprint` and `dtype` agree."""

    def session(self) -> AbstractContextManager[Session]: ...
