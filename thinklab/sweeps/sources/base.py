"""What a sweep asks of any source of samples: given a plan and jobs, the finished records."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import product
from typing import Any, Generic, NamedTuple, TypeVar

from thinklab.core.problem import Problem
from thinklab.core.sampling import Sampling
from thinklab.models.base import LanguageModel
from thinklab.models.prompts import Chat
from thinklab.rules.grid import Grid
from thinklab.rules.request import Request
from thinklab.runs.record import Key, Record, StretchCutter
from thinklab.sweeps.plan import Plan

AnyModel = TypeVar("AnyModel", bound=LanguageModel)
KEEP_SECONDS = 15.0  # between the stretches in which a sample under way is handed over


class Job(NamedTuple):
    """One sample of a problem, with whatever is already stored of it."""

    problem: Problem
    record: Record  # where the sample has stored parts, the next one


class SourceUpdate(NamedTuple):
    """What happened since the last one. These come at least every few seconds, so that the caller can save."""

    records: list[Record]  # finished, but for the grades of their new rows
    generated_tokens: int = 0
    stretches: Sequence[Record] = ()  # what samples under way have gained
    facts: Mapping[str, str] = {}  # what a service showed of itself: a sentence for each code
    steps: float | None = None  # the tokens that each output under way has gained, where that can be seen


class Source(ABC):
    name: str
    chat: Chat | None  # None for a service whose tokenizer and template are not known
    default_rule = "operator"
    least_budget = 0
    shares_trunks = True  # False where every cell is generated from its first token

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What the run records of the model, in a new dict."""

    @abstractmethod
    def produce(self, plan: Plan, jobs: Iterable[Job]) -> Generator[SourceUpdate, None, None]:
        """Takes a job only when it has room for it, so that memory does not grow with their number."""

    @property
    def sampling(self) -> Sampling:
        """The model's own defaults."""
        return self.chat.sampling if self.chat else Sampling()

    @property
    def context(self) -> int | None:
        """The most tokens that a prompt and its output may have, if that is known."""
        return self.chat.context if self.chat else self.describe().get("context")

    def check(self, grid: Grid, shared: Request) -> None:  # noqa: B027
        """Refuses a cell that this source cannot produce. `shared` is what all their requests have in common."""

    def check_fields(self, request: Request) -> None:
        """Refuses the tools or other fields of a problem's own, if this source would not honour them."""
        if self.chat:
            self.chat.check_fields(request)

    def salvage(self) -> list[Record]:
        """After `produce` was cut short: a stretch with all that each sample under way had."""
        return []


class Runner(ABC):
    """The samples under way on one model."""

    def __init__(self) -> None:
        self._cutters: dict[Key, StretchCutter] = {}
        self._kept_at = self._began = time.monotonic()

    @abstractmethod
    def work(self, next_job: Callable[[], Job | None]) -> SourceUpdate | None:
        """Takes the jobs that the model has room for, and works for a moment. None where there is nothing to do."""

    @abstractmethod
    def under_way(self) -> Iterable[Record]:
        """Each sample that is not handed back yet, with all that it has so far."""

    def step(self, next_job: Callable[[], Job | None]) -> SourceUpdate | None:
        """`work`, with the stretches if they are due."""
        update = self.work(next_job)
        if update is None or not self.stretches_due(update):
            return update
        self._kept_at = time.monotonic()
        return update._replace(stretches=self.stretches())

    def stretches_due(self, update: SourceUpdate) -> bool:
        """Sooner while the sweep is young, since stretches also carry the rows that the live chart is waiting for."""
        return time.monotonic() - self._kept_at >= min(KEEP_SECONDS, 4 + (self._kept_at - self._began) / 4)

    def stretches(self, *, anew: bool = False) -> list[Record]:
        """`anew` does not count on the earlier stretches, of which an interrupt may have lost the last."""
        earlier = {} if anew else self._cutters
        self._cutters, stretches = {}, []
        for record in self.under_way():
            cutter = self._cutters[record.key] = earlier.get(record.key) or StretchCutter()
            if stretch := cutter.cut(record):
                stretches.append(stretch)
        return stretches


class ModelSource(Source, Generic[AnyModel]):
    """A source that generates on a model of this process. A Ray worker steps the same runner."""

    def __init__(self, model: AnyModel) -> None:
        self.model, self.name, self.chat = model, model.name, model.chat
        self.default_rule, self.least_budget = model.default_rule, model.least_budget
        self._runner: Runner | None = None

    @abstractmethod
    def runner(self, plan: Plan) -> AbstractContextManager[Runner]: ...

    @classmethod
    def recorded(cls, description: dict[str, Any]) -> dict[str, Any]:
        """A model's description, with how this source uses the model."""
        return dict(description)

    def describe(self) -> dict[str, Any]:
        return self.recorded(self.model.describe())

    @property
    def sampling(self) -> Sampling:
        return self.model.sampling

    def check(self, grid: Grid, shared: Request) -> None:
        for rule in grid.rules:
            self.model.check_rule(rule)
        for variant, response in product(grid.variants, grid.response):
            request = replace(shared, rule=variant.rule, thinking=variant.thinking, response=response)
            self.model.check_request(request.worded(by_chat=True))

    def check_fields(self, request: Request) -> None:
        self.model.check_fields(request)

    def produce(self, plan: Plan, jobs: Iterable[Job]) -> Generator[SourceUpdate, None, None]:
        waiting = iter(jobs)
        with self.runner(plan) as self._runner:
            while (update := self._runner.step(lambda: next(waiting, None))) is not None:
                yield update
        self._runner = None

    def salvage(self) -> list[Record]:
        return self._runner.stretches(anew=True) if self._runner else []
