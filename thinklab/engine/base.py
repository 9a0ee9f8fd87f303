"""What a model, its sessions and the server ask of an engine."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass

from thinklab.engine.sequence import Sequence
from thinklab.engine.step import LimitIds


@dataclass
class Counts:
    """What an engine has done since it was made."""

    steps: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0


class BaseEngine(ABC):
    """Not thread-safe: `Model.exclusive` lends it to one caller at a time."""

    name: str  # of the back end
    dtype: str
    device: str
    rows: int  # the most requests in a batch

    def __init__(self) -> None:
        self.counts = Counts()

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    @property
    @abstractmethod
    def preemptions(self) -> int:
        """How often a request has lost its cache for want of memory."""

    @abstractmethod
    def lent(self) -> AbstractContextManager[None]:
        """Makes the engine ready for a caller, and leaves it idle however that caller ends."""

    @abstractmethod
    def set_limit_ids(self, ids: LimitIds) -> None:
        """On an idle engine. The markers and the injected sequence may be learnt from the model's first outputs."""

    @abstractmethod
    def add(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def cancel(self, sequence: Sequence) -> None: ...

    def start(self) -> None:  # noqa: B027
        """May start the next step, so that a GPU works while the caller does. Until `step`, only `add` is allowed."""

    @abstractmethod
    def step(self) -> list[Sequence]:
        """Advances the batch, and returns the requests that gained tokens."""
