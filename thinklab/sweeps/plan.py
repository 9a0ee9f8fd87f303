"""What a sweep is asked for: its grid of cells, and the settings that all cells share."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from thinklab.budgets.request import DEFAULT_MAX_TOKENS, Request, Sampling
from thinklab.budgets.rules import Rule
from thinklab.budgets.wording import Wording
from thinklab.datasets.conversations import Message
from thinklab.datasets.problems import Problem
from thinklab.datasets.prompting import prompt_messages
from thinklab.runs.cells import Grid, Variant


def default_thinking(max_tokens: int) -> list[int | None]:
    """0, doublings up to a quarter of the room, and unlimited."""
    return [0, *(size for size in (2**n for n in range(4, 20)) if max_tokens / 128 <= size <= max_tokens / 4), None]


def doublings(length: int, count: int) -> list[int]:
    """Up to `count` of the largest powers of two, from 4 on, that would cut an output of this length."""
    return [2**n for n in range(2, 31) if 2**n < length][-count:]


@dataclass(frozen=True)
class Plan:
    """All that decides a sweep's tokens, the model aside."""

    grid: Grid
    sampling: Sampling
    seed: int = 0
    max_tokens: int = DEFAULT_MAX_TOKENS
    system: str | None = None
    prompt: str | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    now: datetime | None = None
    context: int | None = None
    shots: Sequence[Message] = ()
    by_chat: bool = False  # a server applies the chat template, so a level goes into the request
    logprobs: bool = False
    answer_kind: str | None = None  # that the grader takes every problem for

    @property
    def longest_output(self) -> int:
        """Roughly, since injected tokens come on top."""
        stated = any(rule.mechanism.rewords and rule.thinks for rule in self.grid.rules)  # nothing holds such a budget
        cells = [cell for cell in self.grid.cells if any(r.label == cell.rule and r.thinks for r in self.grid.rules)]
        sizes = (sum(cell.size) for cell in cells)
        return self.max_tokens if stated else int(min(max(sizes, default=self.max_tokens), self.max_tokens))

    def messages(self, problem: Problem, variant: Variant | None = None) -> list[Message]:
        """The ordinary messages, or those of `variant`."""
        own = variant.rule.wording(variant.thinking) if variant else Wording()
        return prompt_messages(problem, own.system or self.system, own.prompt or self.prompt, self.shots)

    def request(self, rule: Rule, thinking: int | None = None, response: int | None = None) -> Request:
        """The direct request that gives a cell's tokens, with its `messages`. `rule` is that of its variant."""
        return self.unworded(rule, thinking, response).worded(by_chat=self.by_chat)

    def unworded(self, rule: Rule, thinking: int | None = None, response: int | None = None) -> Request:
        """The same as a user would give it, before its level or stated budget has gone into the prompt."""
        shared = self.max_tokens, self.sampling, (), self.template_arguments, self.now, self.context
        return Request(rule, thinking, response, *shared, logprobs=self.logprobs)

    def kind_of(self, problem: Problem) -> str:
        """The kind of answer that a probe asks for."""
        return self.answer_kind or problem.kind

    def sample_seed(self, problem_id: str, sample: int) -> int:
        """31 bits, which every server takes, and which no other problem or setting can change."""
        digest = hashlib.sha256(json.dumps([self.seed, problem_id, sample]).encode()).digest()
        return int.from_bytes(digest[:4], "big") >> 1
