"""The one thing a sweep asks of a model, local or remote: continue these token ids."""

from abc import abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from thinklab.budgets.request import Sampling
from thinklab.budgets.scores import Score
from thinklab.chat.model import LanguageModel


@dataclass(frozen=True)
class Continuation:
    """Plain sampling after `prompt` and `prefix`, until an EOS or for `max_tokens`. A trunk starts with no prefix."""

    prompt: list[int]
    prefix: list[int]
    max_tokens: int
    sampling: Sampling
    seed: int
    pause_at_close: bool  # a hint: what follows a closing marker may not be needed
    fork_points: tuple[int, ...] = ()  # a hint: forks may keep this many tokens of the output, or a few more
    scores: list[Score] | None = None  # if given, the session writes each new token's score into it
    enough: Callable[[list[int]], bool] | None = None  # a hint: it may end once this holds of its new tokens


class Session(Protocol):
    """Continuations under way."""

    shows_tokens: bool  # as they are made, and not only when a continuation ends

    @property
    def has_room(self) -> bool:
        """Whether more work would raise the throughput."""

    @property
    def generated_tokens(self) -> int: ...

    def submit(self, key: Hashable, continuation: Continuation) -> None: ...

    def poll(self) -> list[tuple[Any, list[int]]]:
        """Works or waits for a moment. Returns the key and the new tokens (one or more, EOS too) of all that ended."""

    def under_way(self) -> list[tuple[Any, list[int]]]:
        """The key and the tokens so far of those that have not ended. It also works after a failure."""


class Continuer(LanguageModel):
    """A model that can continue token ids, so that a sweep can fork it."""

    @abstractmethod
    def session(self) -> AbstractContextManager[Session]: ...
