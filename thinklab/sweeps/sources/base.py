"""What a sweep asks of any source of samples: given a plan and jobs, the finished records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from thinklab.chat.model import LanguageModel
from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Problem
from thinklab.runs.record import Record
from thinklab.sweeps.plan import Plan

AnyModel = TypeVar("AnyModel", bound=LanguageModel)


class Job(NamedTuple):
    """One sample of a problem, with whatever is already stored of it."""

    problem: Problem
    record: Record


class Progress(NamedTuple):
    """What happened since the last one. These come at least every few seconds, so that the caller can save."""

    records: list[Record]  # complete, but for the grades of their new rows
    generated_tokens: int = 0
    unopened: int = 0  # of the records, those whose output never opened a thinking block
    unfinished: Sequence[Record] = ()  # copies of samples that have finished branches, and have long awaited others


class Source(ABC):
    name: str
    chat: Chat
    default_rule = "operator"
    shares_trunks = True  # False where every cell is generated from its first token

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What the run records of the model."""

    @abstractmethod
    def produce(self, plan: Plan, jobs: Iterable[Job]) -> Generator[Progress, None, None]:
        """Takes a job only when it has room for it, so that memory does not grow with their number."""

    def check(self, plan: Plan) -> None:  # noqa: B027
        """Refuses a plan that this source cannot carry out."""


class Runner(Protocol):
    """The samples under way on one model."""

    def step(self, next_job: Callable[[], Job | None]) -> Progress | None:
        """Takes the jobs that the model has room for, and works for a moment. None where there is nothing to do."""


class ModelSource(Source, Generic[AnyModel]):
    """A source that generates on a model of this process. A Ray worker steps the same runner."""

    def __init__(self, model: AnyModel) -> None:
        self.model = model
        self.name, self.chat, self.default_rule = model.name, model.chat, model.default_rule

    @abstractmethod
    def runner(self, plan: Plan) -> AbstractContextManager[Runner]: ...

    @classmethod
    def recorded(cls, description: dict[str, Any]) -> dict[str, Any]:
        """A model's description, with how this source uses the model."""
        return description

    def describe(self) -> dict[str, Any]:
        return self.recorded(self.model.describe())

    def check(self, plan: Plan) -> None:
        for rule in plan.grid.rules:
            self.model.check_rule(rule)

    def produce(self, plan: Plan, jobs: Iterable[Job]) -> Generator[Progress, None, None]:
        waiting = iter(jobs)
        with self.runner(plan) as runner:
            while (progress := runner.step(lambda: next(waiting, None))) is not None:
                yield progress
