"""A request of its own for each cell. It checks the forks, and is all that a server with chat alone can do."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from thinklab.budgets.completion import Outcome
from thinklab.budgets.services import FAILED
from thinklab.budgets.trace import Trace
from thinklab.chat.model import BY_CHAT, Ask, LanguageModel, Requests
from thinklab.chat.prompts import Chat, Prompt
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
        with self.model.cell_requests() as requests:
            yield _Runner(self.chat, plan, requests)


@dataclass(eq=False)
class _Sample:
    record: Record
    trunks: dict[Cell, int]  # of the cells that it lacks
    outputs: dict[Cell, tuple[Outcome, Branch]]
    unopened: bool = False

    def add(self, cell: Cell, trace: Trace) -> None:
        """Each output is a trunk of its own."""
        outcome = trace.outcome()
        scores = None if trace.scores is None else outcome.drawn(trace.scores)
        pieces = trace.policy.vocabulary.pieces(trace.tokens)
        self.outputs[cell] = outcome, Branch(self.trunks[cell], 0, 0, trace.tokens, pieces, scores=scores)
        self.unopened |= trace.unopened

    def so_far(self, *, with_failed: bool = True) -> Record:
        record = replace(self.record, branches=list(self.record.branches), rows=dict(self.record.rows))
        for cell, (outcome, branch) in self.outputs.items():
            if outcome.finish_reason == FAILED and not with_failed:
                continue
            record.rows[cell] = Row(len(record.branches), outcome)
            record.branches.append(branch)
        return record


class _Runner(Runner):
    def __init__(self, chat: Chat, plan: Plan, requests: Requests) -> None:
        super().__init__()
        self._chat, self._plan, self._requests = chat, plan, requests
        self._open: dict[_Sample, None] = {}
        self._finished: list[_Sample] = []

    def work(self, next_job: Callable[[], Job | None]) -> Progress | None:
        while (self._requests.has_room or not self._open) and (job := next_job()):
            self._submit(job)
        if not self._open and not self._finished:
            return None
        answers = self._requests.poll() if self._open else []
        for (sample, cell), trace, generated in answers:
            sample.add(cell, trace)
            sample.record.generated_tokens += generated
            self._note(sample)
        finished, self._finished = self._finished, []
        unopened = sum(sample.unopened for sample in finished)
        records = [sample.so_far().spelled(self._chat.vocabulary) for sample in finished]
        facts = {name: note for answer in answers for name, note in answer.trace.facts.items()}
        return Progress(records, sum(answer.generated_tokens for answer in answers), unopened, facts=facts)

    def step(self, next_job: Callable[[], Job | None]) -> Progress | None:
        """A chat request may be paid for, so its answer is handed over without waiting for the sample's other cells."""
        progress = super().step(next_job)
        if progress and self._plan.by_chat and progress.generated_tokens and not progress.stretches:
            return progress._replace(stretches=self.stretches())
        return progress

    def under_way(self) -> Iterable[Record]:
        """Only finished cells are kept: a request with a live limit cannot be taken up halfway."""
        return [sample.so_far(with_failed=False) for sample in (*self._open, *self._finished)]

    def _note(self, sample: _Sample) -> None:
        if len(sample.outputs) == len(sample.trunks):
            del self._open[sample]
            self._finished.append(sample)

    def _submit(self, job: Job) -> None:
        plan, sample = self._plan, _Sample(job.record, {}, {})
        self._open[sample] = None
        prompts: dict[int, Prompt] = {}
        for variant in plan.grid.variants:
            messages, trunk = plan.messages(job.problem, variant), trunk_of(variant.rule, variant.thinking)
            rule = variant.rule
            if rule.early_exit and not rule.early_exit.answer_kind:
                rule = rule.early_exit.changed(answer_kind=plan.kind_of(job.problem))
            for cell in filter(job.record.lacks, map(variant.cell, plan.grid.response)):
                request = plan.request(rule, cell.thinking_budget, cell.response_budget)
                if trunk not in prompts:
                    prompts[trunk] = self._chat.prompt(messages, request)
                sample.trunks[cell] = trunk
                self._requests.submit((sample, cell), Ask(messages, prompts[trunk], request, job.record.seed))
        self._note(sample)
