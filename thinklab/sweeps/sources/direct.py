"""One request for each cell, for a server that offers chat alone."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from thinklab.budgets.request import Request
from thinklab.budgets.trace import Trace
from thinklab.chat.prompts import Prompt
from thinklab.runs.record import OFF_TRUNK, TRUNK, Branch, Record, Row
from thinklab.sweeps.plan import Cell, Plan
from thinklab.sweeps.sources.forks import Job, Progress

if TYPE_CHECKING:
    from thinklab.remote.chat_route import ChatRoute
    from thinklab.remote.client import Pool


@dataclass
class _Sample:
    record: Record
    requests: dict[Cell, tuple[Prompt, Request]]
    traces: dict[Cell, Trace]

    def fill(self) -> Record:
        """Each output is a trunk of its own. They are stored in the grid's order, however they arrived."""
        for cell, (_, request) in self.requests.items():
            trace, record = self.traces[cell], self.record
            record.rows[cell] = Row(len(record.branches), trace.outcome())
            root = OFF_TRUNK if request.rule.kind == "off" else TRUNK
            record.branches.append(Branch(root, 0, 0, trace.tokens, trace.policy.vocabulary.pieces(trace.tokens)))
        return self.record


def check(model: Any, plan: Plan) -> None:
    """Refuses the rules that the server has no field for."""
    for rule in plan.grid.rules:
        model.route.check(rule)


def generate(model: Any, plan: Plan, jobs: Iterable[Job]) -> Generator[Progress, None, None]:
    """As `runner.generate`, for a chat-only connection."""
    # Opening a run imports this module, and should not have to load an HTTP client.
    from thinklab.remote.client import Pool
    from thinklab.remote.observed import Observer

    jobs, observer = iter(jobs), Observer(model.route)
    with Pool(model.client) as pool:
        while True:
            while (pool.has_room or not pool.pending) and (job := next(jobs, None)):
                _submit(pool, model.route, plan, job)
            if not pool.pending:
                break
            finished, tokens = [], 0
            for (sample, cell), answer in pool.poll():
                prompt, request = sample.requests[cell]
                trace = sample.traces[cell] = observer.trace(prompt, request, sample.record.seed, answer)
                generated = answer.usage.get("completion_tokens") or len(trace.tokens)
                sample.record.generated_tokens += generated
                tokens += generated
                if len(sample.traces) == len(sample.requests):
                    finished.append(sample)
            unopened = sum(any(trace.unopened for trace in sample.traces.values()) for sample in finished)
            yield Progress([sample.fill() for sample in finished], tokens, unopened)
    observer.seeds.conclude()


def _submit(pool: "Pool", route: "ChatRoute", plan: Plan, job: Job) -> None:
    sample, messages = _Sample(job.record, {}, {}), plan.messages(job.problem)
    for rule in plan.grid.rules:
        prompt = route.chat.prompt(messages, plan.request(rule))
        for cell in plan.grid.cells:
            if cell.rule == rule.label and cell not in job.record.rows:
                request = plan.request(rule, cell.thinking, cell.response)
                sample.requests[cell] = prompt, request
                pool.submit((sample, cell), route.budgeted(messages, prompt, request, job.record.seed))
