"""What a sweep is asked for: its grid of cells, and the settings that all cells share."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from thinklab.budgets.checks import optional_count, whole_number
from thinklab.budgets.request import DEFAULT_MAX_TOKENS, Request, Sampling
from thinklab.budgets.rules import Rule, as_rule
from thinklab.datasets.problems import Problem, render_prompt
from thinklab.errors import InputError

_LARGEST_BUDGET = 2**31 - 1


class Cell(NamedTuple):
    """A rule's label and two budgets; None is unlimited."""

    rule: str
    thinking: int | None
    response: int | None


@dataclass(frozen=True)
class Grid:
    rules: tuple[Rule, ...]
    thinking: tuple[int | None, ...]
    response: tuple[int | None, ...]
    samples: int

    @classmethod
    def checked(cls, rules: Any, thinking: Any, response: Any, samples: Any) -> "Grid":
        rules = tuple(map(as_rule, [rules] if isinstance(rules, str | Rule | dict) else _listed("rules", rules)))
        _refuse_repeats("rules", [rule.label for rule in rules])
        grid = cls(
            rules,
            _budgets("thinking", thinking, 0),
            _budgets("response", response, 1),
            whole_number("samples", samples, 1),
        )
        if all(rule.kind == "off" for rule in rules) and grid.thinking != (None,):
            raise InputError(
                "the off rule has no thinking to budget: add another rule, or give thinking=[None]", "rules"
            )
        return grid

    def thinking_budgets(self, rule: Rule) -> tuple[int | None, ...]:
        return (None,) if rule.kind == "off" else self.thinking

    @property
    def cells(self) -> list[Cell]:
        return [Cell(r.label, t, n) for r in self.rules for t in self.thinking_budgets(r) for n in self.response]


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

    def messages(self, problem: Problem) -> list[dict[str, str]]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": render_prompt(problem, self.prompt)}]

    def request(self, rule: Rule, thinking: int | None = None, response: int | None = None) -> Request:
        """The direct request that gives a cell's tokens."""
        shared = self.max_tokens, self.sampling, (), self.template_arguments, self.now, self.context
        return Request(rule, thinking, response, *shared)

    def sample_seed(self, problem_id: str, sample: int) -> int:
        """31 bits, which every server takes, and which no other problem or setting can change."""
        digest = hashlib.sha256(json.dumps([self.seed, problem_id, sample]).encode()).digest()
        return int.from_bytes(digest[:4], "big") >> 1


def unlimited_last(budget: int | None) -> float:
    """A sort key for budgets."""
    return float("inf") if budget is None else budget


def _budgets(name: str, values: Any, least: int) -> tuple[int | None, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    budgets = [optional_count(f"a {name} budget", value, least) for value in _listed(name, values)]
    for budget in budgets:
        whole_number(f"a {name} budget (None is unlimited)", budget or 0, 0, _LARGEST_BUDGET)
    _refuse_repeats(name, budgets)
    return tuple(sorted(budgets, key=unlimited_last))


def _listed(name: str, values: Any) -> list[Any]:
    listed = list(values) if isinstance(values, Iterable) else []
    if not listed:
        raise InputError(f"{name} must list at least one value, not {values!r}", name)
    return listed


def _refuse_repeats(name: str, values: list[Any]) -> None:
    for place, value in enumerate(values):
        if value in values[:place]:
            raise InputError(f"{value!r} is repeated in {name}: give each once", name)
