"""Bounds a sweep's tokens and memory without generating."""

import html
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from thinklab.budgets.markers import PromptState
from thinklab.budgets.policy import Policy
from thinklab.budgets.rules import Rule
from thinklab.budgets.servers import UNKNOWN_SERVER
from thinklab.budgets.services import HOSTED
from thinklab.budgets.trace import NATURAL_CLOSE_GRACE
from thinklab.chat.prompts import Prompt
from thinklab.datasets.problems import Problem
from thinklab.runs.record import TRUNK, Record, trunk_of
from thinklab.runs.settings import ModelSettings
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Source


@dataclass(frozen=True)
class Estimate:
    """Upper bounds for the work that is left. A model that closes its thinking early needs far less."""

    cells: int
    samples_left: int  # (problem, sample) pairs
    samples_done: int
    prompt_tokens: int
    max_generated_tokens: int
    max_per_cell_tokens: int  # of a run for each cell
    longest_sequence: int
    memory_bytes: int | None  # weights and KV cache; None for a server
    kv_cache_tokens: int | None
    requests: int | None = None  # exactly, where each cell is a chat request. Retries and a judge's come on top.
    paid_requests: int | None = None  # the same, if they go to what may be a hosted service

    def plus(self, references: "Estimate") -> "Estimate":
        """With the tokens of the samples that are generated only to measure agreement."""
        added: tuple[str, ...] = ("prompt_tokens", "max_generated_tokens", "max_per_cell_tokens")
        added += tuple(name for name in ("requests", "paid_requests") if getattr(self, name) is not None)
        longest = max(self.longest_sequence, references.longest_sequence)
        return replace(self, longest_sequence=longest, **{n: getattr(self, n) + getattr(references, n) for n in added})

    def __repr__(self) -> str:
        lines = [
            f"{self.cells:,} cells, {self.samples_left:,} samples to generate ({self.samples_done:,} already stored)",
            f"{self.prompt_tokens:,} prompt tokens, and at most {self.max_generated_tokens:,} generated ones "
            f"(a run per cell: at most {self.max_per_cell_tokens:,})",
            f"the longest sequence has at most {self.longest_sequence:,} tokens",
        ]
        if self.requests is not None:
            kind = "chat" if self.paid_requests is None else "paid"
            if not self.prompt_tokens:  # there is no tokenizer to count them
                lines[1:] = [f"at most {self.max_generated_tokens:,} output tokens in all, the thinking included"]
            lines.insert(1, f"{self.requests:,} {kind} request{'s' * (self.requests != 1)}, one for each new row")
        if self.memory_bytes is not None:
            lines.append(
                f"the weights and a KV cache of {self.kv_cache_tokens:,} tokens take at most "
                f"{self.memory_bytes / 1e9:.2f} GB, whatever the number of problems"
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<ul>{''.join(f'<li>{html.escape(line)}</li>' for line in repr(self).splitlines())}</ul>"


def estimate(
    model: Source, plan: Plan, left: Iterable[tuple[Problem, int]], done: int, logged: bool = False
) -> Estimate:
    """`left` holds each problem with its number of unfinished samples, whose trunks cost nothing if `logged`."""
    samples = prompt_tokens = generated = per_cell = longest = 0
    for problem, count in left:
        trunks: dict[int, int] = {}
        probes: dict[tuple[object, ...], int] = {}
        prompts: dict[int, Prompt] = {}
        for variant in plan.grid.variants:
            requests = [plan.request(variant.rule, variant.thinking, response) for response in plan.grid.response]
            if (root := trunk_of(variant.rule, variant.thinking)) not in prompts:
                prompts[root] = model.chat.prompt(plan.messages(problem, variant), requests[0])
            policies = [model.chat.policy(prompts[root], request) for request in requests]
            policy = policies[-1]  # the largest response budget
            whole = _longest_output(policy)
            trunks[root] = max(trunks.get(root, 0), whole)
            forks = (policy.keep is not None or bool(policy.on_eos)) * _longest_reply(policy) + policy.waits * whole
            probing = _most_probe_tokens(variant.rule, whole)
            forks += (policy.keep is None and bool(probing)) * _longest_reply(policy)
            generated += count * forks
            per_cell += count * len(policies) * probing
            if exits := variant.rule.early_exit:
                shared = exits.every, exits.probe, exits.probe_tokens, exits.answer_kind
                probes[shared] = max(probes.get(shared, 0), probing)
            per_cell += count * sum(map(_longest_output, policies))
            longest = max(longest, len(prompts[root].ids) + whole)
        samples += count
        generated += count * sum(probes.values())
        generated += count * sum(size for root, size in trunks.items() if root != TRUNK or not logged)
        prompt_tokens += sum(len(prompt.ids) for prompt in prompts.values())
    generated, record = generated if model.shares_trunks else per_cell, model.describe()
    memory = record.get("memory_bytes"), record.get("kv_cache_tokens")
    return Estimate(len(plan.grid.cells), samples, done, prompt_tokens, generated, per_cell, longest, *memory)


def with_requests(
    found: Estimate, source: Source, plan: Plan, left: Iterable[Record], model: ModelSettings
) -> Estimate:
    """For a server that is used by chat. `left` are the unfinished samples, with the cells that they have."""
    lacking = Counter(cell for record in left for cell in plan.grid.cells if record.lacks(cell))
    if model.by_usage:
        limits = {
            variant.cell(response): source.chat.policy(Prompt([], PromptState()), request).max_tokens
            for variant in plan.grid.variants
            for response in plan.grid.response
            for request in [plan.request(variant.rule, variant.thinking, response)]
        }
        lacking = Counter({cell: count for cell, count in lacking.items() if limits[cell]})  # the rest is left empty
        tokens = sum(count * limits[cell] for cell, count in lacking.items())
        found = replace(found, max_generated_tokens=tokens, max_per_cell_tokens=tokens)
    return replace(found, requests=lacking.total(), paid_requests=lacking.total() if is_paid(model) else None)


def is_paid(model: ModelSettings) -> bool:
    """Whether its requests go to what may be a hosted service."""
    return model.by_chat and model.backend in (HOSTED, UNKNOWN_SERVER.name)


def _most_probe_tokens(rule: Rule, length: int) -> int:
    return length // rule.early_exit.every * rule.early_exit.probe_tokens if rule.early_exit else 0


def _longest_reply(policy: Policy) -> int:
    if policy.reply_limit is None:
        return policy.max_tokens
    return min(policy.max_tokens, policy.reply_limit + NATURAL_CLOSE_GRACE + 1)


def _longest_output(policy: Policy) -> int:
    if not policy.thinks:
        return _longest_reply(policy)
    # A rule that counts from an opening marker has no hold on a model that is slow to write one.
    if policy.keep is None or not policy.counts_opener:
        return policy.max_tokens
    return min(policy.max_tokens, policy.keep + max(len(policy.inject), len(policy.on_eos)) + _longest_reply(policy))
