"""Cells, and the grid of them that a sweep is asked for."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from thinklab.budgets.checks import optional_count, whole_number
from thinklab.budgets.rules import Rule, as_rule
from thinklab.errors import InputError

CELL = ["rule", "thinking_budget", "response_budget"]  # a cell's columns in any table
SETTING = "setting"  # and one more, which is missing where the rule has no settings
_LARGEST_BUDGET = 2**31 - 1


class Cell(NamedTuple):
    """A rule's label, its two budgets and its setting. A budget of None is unlimited."""

    rule: str
    thinking_budget: int | None
    response_budget: int | None
    setting: str | None = None

    @property
    def size(self) -> tuple[float, float]:
        """The budgets as a sort key."""
        return unlimited_last(self.thinking_budget), unlimited_last(self.response_budget)


class Variant(NamedTuple):
    """The cells that differ only in their response budget, and so are prefixes of one output."""

    rule: Rule  # with just this setting
    thinking: int | None
    setting: str | None

    def cell(self, response: int | None) -> Cell:
        return Cell(self.rule.label, self.thinking, response, self.setting)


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
        if not grid.budgeted and grid.thinking != (None,):
            lacks = "takes no thinking budget" if rules[0].thinks else "has no thinking to budget"
            raise InputError(f"the {rules[0].kind} rule {lacks}: add another rule, or give thinking=[None]", "rules")
        return grid

    @property
    def budgeted(self) -> bool:
        """Whether any rule takes the thinking budgets."""
        return any(rule.mechanism.budgeted for rule in self.rules)

    def thinking_budgets(self, rule: Rule) -> tuple[int | None, ...]:
        return self.thinking if rule.mechanism.budgeted else (None,)

    @cached_property
    def variants(self) -> list[Variant]:
        return [Variant(r.at(s), t, s) for r in self.rules for s in r.settings for t in self.thinking_budgets(r)]

    @property
    def cells(self) -> list[Cell]:
        return [variant.cell(response) for variant in self.variants for response in self.response]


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
            hint = ", or give each its own label=" * (name == "rules")
            raise InputError(f"{value!r} is repeated in {name}: give each once{hint}", name)
