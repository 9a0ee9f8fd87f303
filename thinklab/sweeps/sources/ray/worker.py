"""One worker: a model in a process of its own, which generates in short turns and writes nothing."""

import os
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from thinklab.chat.prompts import Chat
from thinklab.engine.loading import load_model
from thinklab.engine.model import Model
from thinklab.runs.record import Record
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Job, ModelSource, Progress

_TURN_SECONDS = 0.5


class Loaded(NamedTuple):
    """What the driver needs to know of a worker's model."""

    record: dict[str, Any]
    identity: dict[str, Any]
    context: int
    rows: int  # of a batch
    warnings: list[tuple[str, type[Warning]]]
    guessed: bool = False  # these two are its chat's, after a look at its output
    doubt: str = ""


def identity_of(record: dict[str, Any], chat: Chat) -> dict[str, Any]:
    """What must be the same in all processes for their rows to belong together."""
    described = {name: value for name, value in chat.describe().items() if name != "context"}
    return {"weights": record["fingerprint"], "dtype": record["dtype"], "template": chat.template.source, **described}


class Worker:
    def load(self, recipe: dict[str, Any], threads: int) -> Loaded:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        with warnings.catch_warnings(record=True) as caught:
            self._model = model = load_model(**recipe)
        self._rows = model.engine.rows
        self._waiting: deque[Job] = deque()
        self._held = ExitStack()  # the session lasts as long as the process
        said = [(str(each.message), each.category) for each in caught]
        return Loaded(
            model.describe(),
            identity_of(model.describe(), model.chat),
            model.chat.context,
            self._rows,
            said,
            model.chat.guessed,
            model.chat.doubt,
        )

    def begin(self, source: Callable[[Model], ModelSource[Any]], plan: Plan) -> None:
        """The plan has the run's context, so that a worker with more memory cuts an output where the others do."""
        self._runner = self._held.enter_context(source(self._model).runner(plan))

    def turn(self, jobs: list[Job]) -> Progress:
        """Takes more jobs and works on. The turn ends early once enough has finished to need replacing."""
        waiting = self._waiting
        waiting += jobs
        records: list[Record] = []
        stretches: list[Record] = []
        tokens, unopened, end = 0, 0, time.monotonic() + _TURN_SECONDS
        while time.monotonic() < end and len(records) <= self._rows // 4:
            if (step := self._runner.step(lambda: waiting.popleft() if waiting else None)) is None:
                break
            records += step.records
            stretches += step.stretches
            tokens, unopened = tokens + step.generated_tokens, unopened + step.unopened
        return Progress(records, tokens, unopened, stretches)
