"""The cells that logged outputs hold with no model: the truncate rule only ever takes tokens away."""

from collections.abc import Generator, Iterable
from typing import Any

from thinklab.logs.trunks import Logs
from thinklab.runs.record import NO_SEED, Row
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Job, Progress, Source


class Replay(Source):
    generates = False

    def __init__(self, logs: Logs) -> None:
        self._logs, self.chat = logs, logs.chat
        names = logs.source["models"] or ["logged model"]
        self.name = f"{len(names)} models" if names[1:] else names[0]

    def describe(self) -> dict[str, Any]:
        return {"name": self.name}

    def produce(self, plan: Plan, jobs: Iterable[Job]) -> Generator[Progress, None, None]:
        for problem, record in jobs:
            record.seed = NO_SEED
            trunk = self._logs.trunks[problem.id][record.sample]
            for cell in plan.grid.cells:
                if record.lacks(cell):
                    outcome = self._logs.cut(trunk, cell.thinking_budget, cell.response_budget).outcome()
                    record.rows[cell] = Row(0, outcome._replace(prompt_tokens=trunk.prompt_tokens))
            yield Progress([record])
