"""A dry run: what a sweep will probably take, and bounds on its tokens and memory."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from thinklab.core.problem import Problem
from thinklab.models.prompts import Chat, Prompt
from thinklab.remote.servers.registry import may_charge
from thinklab.rules.policy import Policy, Probing
from thinklab.rules.request import Request
from thinklab.rules.trace import NATURAL_CLOSE_GRACE
from thinklab.runs.index import References, ShardIndex
from thinklab.runs.record import TRUNK, Record, trunk_of
from thinklab.runs.settings import ModelSettings
from thinklab.runs.writer import UnfinishedSamples
from thinklab.sweeps.expected import LENGTH_FIELDS, expected
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.prepare import Sweep, Work
from thinklab.sweeps.progress import Expected, TimeLeft


@dataclass(frozen=True)
class Estimate:
    """The work that is left: its upper bounds, and what the stored rows lead one to expect, if there are any."""

    cells: int
    samples_left: int  # (problem, sample) pairs
    samples_done: int
    prompt_tokens: int
    max_generated_tokens: int
    max_per_cell_tokens: int  # of a run for each cell
    longest_sequence: int
    memory_bytes: int | None  # weights and KV cache; None for a server
    kv_cache_tokens: int | None
    requests: int | None = None  # exactly, where each cell is a chat request. Retries and a judge's come on top
    paid_requests: int | None = None  # the same, if they go to what may be a hosted service
    expected_tokens: int | None = None  # generated ones
    expected_tokens_range: tuple[int, int] | None = None  # which should hold about nine times in ten
    expected_seconds: float | None = None  # if an earlier call has generated on this machine
    expected_seconds_range: tuple[float, float] | None = None
    problems_seen: int = 0  # those that the expectation rests on
    until: float | None = None  # all figures are for a sweep that does not stop early

    def __repr__(self) -> str:
        lines = [
            f"{self.cells:,} cells, {self.samples_left:,} samples to generate ({self.samples_done:,} already stored)"
        ]
        if self.requests is not None:
            kind = "chat" if self.paid_requests is None else "paid"
            noun = "request" if self.requests == 1 else "requests"
            lines.append(f"{self.requests:,} {kind} {noun}, one for each new row")
        if self.requests is not None and not self.prompt_tokens:  # there is no tokenizer to count them
            lines.append(f"at most {self.max_generated_tokens:,} output tokens in all, the thinking included")
        else:
            lines.append(
                f"{self.prompt_tokens:,} prompt tokens, and at most {self.max_generated_tokens:,} generated ones "
                f"(a run per cell: at most {self.max_per_cell_tokens:,})"
            )
            lines.append(f"the longest sequence has at most {self.longest_sequence:,} tokens")
        if self.memory_bytes is not None:
            lines.append(
                f"the weights and a KV cache of {self.kv_cache_tokens:,} tokens take at most "
                f"{self.memory_bytes / 1e9:.2f} GB, whatever the number of problems"
            )
        if self.samples_left:
            lines.append(self._outlook())
        if self.samples_left and self.until:
            lines.append(f"that is for every problem and sample, and until={self.until:g} may stop far sooner")
        return "\n".join(lines)

    def _outlook(self) -> str:
        if not (self.expected_tokens_range and self.expected_tokens is not None):
            call = "this call without until" if self.until else "this call"
            return (
                f"the real cost may be far lower. To learn it, run a pilot: {call} on load_dataset(..., limit=30), or "
                "with --limit 30. Its rows count towards the sweep"
            )
        likely, low, high = (float(f"{tokens:.2g}") for tokens in (self.expected_tokens, *self.expected_tokens_range))
        text = f"expect about {likely:,.0f} generated tokens ({low:,.0f} to {high:,.0f})"
        if self.expected_seconds and (seconds := self.expected_seconds_range):
            text += f" and {TimeLeft(seconds[0], self.expected_seconds, seconds[1]).in_words}"
        return f"{text}, going by {self.problems_seen:,} stored problem{'s' if self.problems_seen > 1 else ''}"


@dataclass
class _Totals:
    prompt_tokens: int = 0
    forked_tokens: int = 0  # if the cells share their trunks
    per_cell_tokens: int = 0  # if they do not
    longest_sequence: int = 0
    requests: int = 0


def estimate(sweep: Sweep) -> Estimate:
    model, chat = sweep.call.model, sweep.source.chat
    until = sweep.schedule.rounds.until if sweep.schedule else None
    if sweep.schedule and not sweep.schedule.rounds.stopped:
        sweep = replace(sweep, schedule=None)
    index = ShardIndex(sweep.folder, sweep.manifest, LENGTH_FIELDS)
    works = [rows := sweep.missing_rows(index)]
    if sweep.pool.grader.metric.needs_references:
        works.append(sweep.missing_references(References(sweep.folder, sweep.manifest)))

    totals = _Totals()
    for work in works:
        if model.by_chat:
            _add_requests(totals, work, UnfinishedSamples(sweep.folder, index), by_usage=model.by_usage)
        if chat is not None and not model.by_usage:
            for problem in sweep.data:
                if samples := len(work.missing.get(problem.id, ())):
                    _add_problem(totals, chat, work.plan, problem, samples, has_trunks=sweep.logs is not None)
    bounds = Estimate(
        cells=len(sweep.plan.grid.cells),
        samples_left=rows.left,
        samples_done=rows.stored,
        prompt_tokens=totals.prompt_tokens,
        max_generated_tokens=totals.forked_tokens if sweep.source.shares_trunks else totals.per_cell_tokens,
        max_per_cell_tokens=totals.per_cell_tokens,
        longest_sequence=totals.longest_sequence,
        memory_bytes=model.memory_bytes,
        kv_cache_tokens=model.kv_cache_tokens,
        requests=totals.requests if model.by_chat else None,
        paid_requests=totals.requests if is_paid(model) else None,
        until=until,
    )
    parts = [part for work in works if (part := expected(sweep, work, index))]
    if len(parts) < len(works):
        return bounds
    tokens = np.minimum(sum(part.tokens for part in parts), bounds.max_generated_tokens)
    whole = Expected(tokens, max(part.problems for part in parts), parts[0].pace)
    (low, likely, high), seconds = map(round, tokens.tolist()), whole.time_left()
    return replace(
        bounds,
        expected_tokens=likely,
        expected_tokens_range=(low, high),
        expected_seconds=seconds.likely if seconds else None,
        expected_seconds_range=(seconds.low, seconds.high) if seconds else None,
        problems_seen=whole.problems,
    )


def is_paid(model: ModelSettings) -> bool:
    """Whether its requests go to what may be a hosted service."""
    return model.by_chat and may_charge(model.backend)


def _add_problem(totals: _Totals, chat: Chat, plan: Plan, problem: Problem, samples: int, *, has_trunks: bool) -> None:
    """With `has_trunks` the ordinary trunk comes from a log, and costs nothing."""
    prompts: dict[int, Prompt] = {}
    trunk_tokens: Counter[int] = Counter()
    probe_tokens: Counter[Probing] = Counter()  # rules that probe alike share their probes
    fork_tokens = per_cell_tokens = 0
    for variant in plan.grid.variants:
        requests = [plan.request(variant.rule, variant.thinking, response, problem) for response in plan.grid.response]
        trunk = trunk_of(variant.rule, variant.thinking)
        if trunk not in prompts:
            prompts[trunk] = chat.prompt(plan.messages(problem, variant), requests[0])
        policies = [chat.policy(prompts[trunk], request) for request in requests]
        policy = policies[-1]  # that of the largest response budget
        longest, probed = _longest_output(policy), 0
        if probing := variant.rule.probing:
            probed = longest // probing.every * probing.max_tokens
            probe_tokens[probing] = max(probe_tokens[probing], probed)
        trunk_tokens[trunk] = max(trunk_tokens[trunk], longest)
        if policy.keep is not None or policy.on_eos:  # it may force a close
            fork_tokens += _longest_reply(policy)
        if policy.keep is None and variant.rule.probing:  # it may exit early
            fork_tokens += _longest_reply(policy)
        fork_tokens += policy.waits * longest
        if policy.shared_tokens is not None:  # it thinks on by itself
            fork_tokens += max(longest - policy.shared_tokens, 0)
        per_cell_tokens += sum(_longest_output(each) + probed for each in policies)
        totals.longest_sequence = max(totals.longest_sequence, len(prompts[trunk].ids) + longest)
    if has_trunks:
        trunk_tokens[TRUNK] = 0
    totals.prompt_tokens += sum(len(prompt.ids) for prompt in prompts.values())
    totals.forked_tokens += samples * (trunk_tokens.total() + fork_tokens + probe_tokens.total())
    totals.per_cell_tokens += samples * per_cell_tokens


def _add_requests(totals: _Totals, work: Work, unfinished: UnfinishedSamples, *, by_usage: bool) -> None:
    """One for each cell that a sample lacks. Without a tokenizer (`by_usage`), the requests also bound the tokens."""
    plan, cells = work.plan, work.plan.grid.cells
    keys = ((problem_id, sample) for problem_id, samples in work.missing.items() for sample in samples)
    records = (work.narrowed(unfinished.resume(Record(*key, seed=0))) for key in keys)
    lacking = Counter(cell for record in records for cell in cells if record.lacks(cell))
    if not by_usage:
        totals.requests += lacking.total()
        return
    for variant in plan.grid.variants:
        for response in plan.grid.response:
            limit = _service_limit(plan.request(variant.rule, variant.thinking, response))
            count = lacking[variant.cell(response)]
            if limit and count:  # a cell with no room for a token is left empty
                totals.requests += count
                totals.per_cell_tokens += count * limit
                totals.longest_sequence = max(totals.longest_sequence, limit)


def _service_limit(request: Request) -> int:
    """The most tokens that a service may bill for a request. Its own thinking budget is not counted on."""
    limits = [request.max_tokens, request.context]
    if request.rule.truncates:
        limits.append(request.thinking)
    if not request.rule.thinks:
        limits.append(request.response)
    return min(limit for limit in limits if limit is not None)


def _longest_reply(policy: Policy) -> int:
    if policy.reply_limit is None:
        return policy.max_tokens
    return min(policy.max_tokens, policy.reply_limit + NATURAL_CLOSE_GRACE + 1)


def _longest_output(policy: Policy) -> int:
    if not policy.thinks:
        return _longest_reply(policy)
    # A rule that counts from an opening marker has no hold on a model that is slow to write one.
    if (thinking := policy.longest_thinking) is None or not policy.counts_opener:
        return policy.max_tokens
    return min(policy.max_tokens, thinking + max(len(policy.inject), len(policy.on_eos)) + _longest_reply(policy))
