"""What a sweep asks of any source of samples: given a plan and jobs, the finished records."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import product
from typing import Any, Generic, NamedTuple, TypeVar

from thinklab.chat.model import LanguageModel
from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Problem
from thinklab.runs.growth import Stretches
from thinklab.runs.record import Record
from thinklab.runs.shards import Key
from thinklab.sweeps.plan import Plan

AnyModel = TypeVar("AnyModel", bound=LanguageModel)
KEEP_SECONDS = 15.0  # between the stretches in which a sample under way is handed over


class Job(NamedTuple):
    """One sample of a problem, with whatever is already stored of it."""

    problem: Problem
    record: Record  # where the sample has stored parts, the next one


class Progress(NamedTuple):
    """What happened since the last one. These come at least every few seconds, so that the caller can save."""

    records: list[Record]  # complete, but for the grades of their new rows
    generated_tokens: int = 0
    unopened: int = 0  # of the records, those whose output never opened a thinking block
    stretches: Sequence[Record] = ()  # what samples under way have gained; see `runs.growth`
    facts: Mapping[str, str] = {}  # see `Trace.facts`
    steps: float | None = None  # the tokens that each output under way has gained, where that can be seen


class Source(ABC):
    name: str
    chat: Chat
    default_rule = "operator"
    least_budget = 0
    shares_trunks = True  # False where every cell is generated from its first token
    generates = True  # False where the outputs are given, so that no prompt is sent

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What the run records of the model."""

    @abstractmethod
    def produce(self, plan: Plan, jobs: Iterable[Job]) -> Generator[Progress, None, None]:
        """Takes a job only when it has room for it, so that memory does not grow with their number."""

    def check(self, plan: Plan) -> None:  # noqa: B027
        """Refuses a plan that this source cannot carry out."""

    def salvage(self) -> list[Record]:
        """After `produce` was cut short: a stretch with all that each sample under way had."""
        return []


class Runner(ABC):
    """The samples under way on one model."""

    def __init__(self) -> None:
        self._stretches: dict[Key, Stretches] = {}
        self._kept_at = time.monotonic()

    @abstractmethod
    def work(self, next_job: Callable[[], Job | None]) -> Progress | None:
        """Takes the jobs that the model has room for, and works for a moment. None where there is nothing to do."""

    @abstractmethod
    def under_way(self) -> Iterable[Record]:
        """Each sample that is not handed back yet, with all that it has so far."""

    def step(self, next_job: Callable[[], Job | None]) -> Progress | None:
        progress = self.work(next_job)
        if progress is None or time.monotonic() - self._kept_at < KEEP_SECONDS:
            return progress
        self._kept_at = time.monotonic()
        return progress._replace(stretches=self.stretches())

    def stretches(self, *, anew: bool = False) -> list[Record]:
        """`anew` does not count on the earlier ones, of which an interrupt may have lost the last."""
        before, self._stretches, found = {} if anew else self._stretches, {}, []
        for record in self.under_way():
            cutter = self._stretches[record.key] = before.get(record.key) or Stretches()
            found.append(cutter.next(record))
        return list(filter(None, found))


class ModelSource(Source, Generic[AnyModel]):
    """A source that generates on a model of this process. A Ray worker steps the same runner."""

    def __init__(self, model: AnyModel) -> None:
        self.model = model
        self._runner: Runner | None = None
        self.name, self.chat, self.default_rule = model.name, model.chat, model.default_rule
        self.least_budget = model.least_budget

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
        for variant, response in product(plan.grid.variants, plan.grid.response):
            self.model.check_request(plan.unworded(variant.rule, variant.thinking, response).worded(by_chat=True))

    def produce(self, plan: Plan, jobs: Iterable[Job]) -> Generator[Progress, None, None]:
        waiting = iter(jobs)
        with self.runner(plan) as self._runner:
            while (progress := self._runner.step(lambda: next(waiting, None))) is not None:
                yield progress
        self._runner = None

    def salvage(self) -> list[Record]:
        return self._runner.stretches(anew=True) if self._runner else []
