"""The grid of cells that a sweep is asked for."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from thinklab.core.cell import Cell, unlimited_last
from thinklab.core.checks import distinct, optional_count, whole_number
from thinklab.errors import InputError
from thinklab.rules.base import Rule, as_rule

_LARGEST_BUDGET = 2**31 - 1


class Variant(NamedTuple):
    """The cells that differ only in their response budget, and so are prefixes of one output."""

    rule: Rule  # with just this setting
    thinking: int | None
    setting: str | None

    def cell(self, response: int | None) -> Cell:
        return Cell(self.rule.label, self.thinking, response, self.setting)


@dataclass(frozen=True)
class Grid:
    """Every rule at every setting, thinking budget and response budget, with `samples` outputs for each problem."""

    rules: tuple[Rule, ...]
    thinking: tuple[int | None, ...]
    response: tuple[int | None, ...]
    samples: int

    @classmethod
    def checked(cls, rules: Any, thinking: Any, response: Any, samples: Any) -> "Grid":
        rules = tuple(map(as_rule, _listed(rules)))
        distinct("rules", [rule.label for rule in rules], "give each once, or give each its own label=")
        grid = cls(
            rules,
            _budgets("thinking", thinking, 0),
            _budgets("response", response, 1),
            whole_number("samples", samples, 1),
        )
        if not grid.budgeted and grid.thinking != (None,):
            message = f"the {rules[0].kind} rule takes no thinking budget: add another rule, or give thinking=[None]"
            raise InputError(message, "rules")
        return grid

    @property
    def budgeted(self) -> bool:
        """Whether any rule takes the thinking budgets."""
        return any(rule.budgeted for rule in self.rules)

    def thinking_budgets(self, rule: Rule) -> tuple[int | None, ...]:
        return self.thinking if rule.budgeted else (None,)

    @cached_property
    def variants(self) -> list[Variant]:
        return [
            Variant(rule.with_setting(setting), thinking, setting)
            for rule in self.rules
            for setting in rule.settings
            for thinking in self.thinking_budgets(rule)
        ]

    @property
    def cells(self) -> list[Cell]:
        return [variant.cell(response) for variant in self.variants for response in self.response]


def _budgets(name: str, values: Any, least: int) -> tuple[int | None, ...]:
    budgets = [optional_count(f"a {name} budget", value, least, _LARGEST_BUDGET) for value in _listed(values)]
    distinct(name, budgets)
    return tuple(sorted(budgets, key=unlimited_last))


def _listed(values: Any) -> list[Any]:
    """Lets one value stand for a list of one."""
    return [values] if isinstance(values, str | dict) or not isinstance(values, Iterable) else list(values)
