"""A request of its own for each cell. It checks the forks, and is all that a server with chat alone can do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from thinklab.budgets.trace import Trace
from thinklab.chat.model import BY_CHAT, Ask, LanguageModel, Requests
from thinklab.chat.prompts import Chat
from thinklab.runs.cells import Cell
from thinklab.runs.record import Branch, Record, Row, trunk_of
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Job, ModelSource, Progress, Runner


class Direct(ModelSource[LanguageModel]):
    shares_trunks = False

    @classmethod
    def recorded(cls, description: dict[str, Any]) -> dict[str, Any]:
        """So that a folder of forks is never taken for these rows, which would leave nothing to check."""
        by_chat = description.get("requests") == BY_CHAT
        return description if by_chat else description | {"requests": "direct, one for each cell"}

    @contextmanager
    def runner(self, plan: Plan) -> Iterator[Runner]:
        with self.model.requests() as requests:
            yield _Runner(self.chat, plan, requests)


@dataclass(eq=False)
class _Sample:
    record: Record
    trunks: dict[Cell, int]  # of the cells that it lacks
    traces: dict[Cell, Trace]

    def fill(self) -> Record:
        """Each output is a trunk of its own. They are stored in the grid's order, however they arrived."""
        for cell, trunk in self.trunks.items():
            trace, record = self.traces[cell], self.record
            record.rows[cell] = Row(len(record.branches), trace.outcome())
            record.branches.append(Branch(trunk, 0, 0, trace.tokens, trace.policy.vocabulary.pieces(trace.tokens)))
        return self.record


class _Runner:
    def __init__(self, chat: Chat, plan: Plan, requests: Requests) -> None:
        self._chat, self._plan, self._requests = chat, plan, requests
        self._open = 0

    def step(self, next_job: Callable[[], Job | None]) -> Progress | None:
        while (self._requests.has_room or not self._open) and (job := next_job()):
            self._submit(job)
        if not self._open:
            return None
        answers, finished = self._requests.poll(), []
        for (sample, cell), trace, generated in answers:
            sample.traces[cell] = trace
            sample.record.generated_tokens += generated
            if len(sample.traces) == len(sample.trunks):
                finished.append(sample)
        self._open -= len(finished)
        unopened = sum(any(trace.unopened for trace in sample.traces.values()) for sample in finished)
        return Progress([sample.fill() for sample in finished], sum(a.generated_tokens for a in answers), unopened)

    def _submit(self, job: Job) -> None:
        plan, sample, messages = self._plan, _Sample(job.record, {}, {}), self._plan.messages(job.problem)
        self._open += 1
        for rule in plan.grid.rules:
            prompt = self._chat.prompt(messages, plan.request(rule))
            for cell in plan.grid.cells:
                if cell.rule == rule.label and cell not in job.record.rows:
                    sample.trunks[cell] = trunk_of(rule)
                    request = plan.request(rule, cell.thinking_budget, cell.response_budget)
                    self._requests.submit((sample, cell), Ask(messages, prompt, request, job.record.seed))
