"""What requests cost in money."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from thinklab.analysis.cells import SampleGrid
from thinklab.errors import InputError

GivenPrice = float | Mapping[str, float] | None


class Price(NamedTuple):
    """Of a million tokens. Without an input price, prompts are not counted."""

    output: float
    input: float | None = None

    def of(self, generated: Any, prompt: Any) -> Any:
        """The cost of requests with these numbers of tokens."""
        return (generated * self.output + (prompt * self.input if self.input else 0.0)) / 1e6

    def of_rows(self, grid: SampleGrid) -> np.ndarray:
        if self.input and (lacking := int((np.isnan(grid.prompt_tokens) & ~grid.failed).sum())):
            raise InputError(
                f"An input price needs the column prompt_tokens, and {lacking:,} of {len(grid.samples):,} rows have no "
                "value there. A run in format 1 does not record it: repeat the call that made the run, which adds "
                "it and generates nothing. Imported traces have it only if their log counts the prompts. Or give the "
                f"output price alone ({self.output:g}).",
                "price",
            )
        return self.of(grid.cost, grid.prompt_tokens)

    @property
    def in_words(self) -> str:
        if self.input is None:
            return f"{self.output:g} per million generated tokens, with prompts not counted"
        return f"{self.input:g} per million input tokens and {self.output:g} per million output tokens"


def checked_price(given: object) -> Price | None:
    """From a user's `price=`: one number for the output, or a dict of `input` and `output`."""
    if given is None or isinstance(given, Price):
        return given
    parts: Mapping[Any, Any] = given if isinstance(given, Mapping) else {"output": given}
    amounts = all(is_number(amount) and 0 <= amount < math.inf for amount in parts.values())
    if not amounts or parts.keys() - {"input"} != {"output"}:
        raise InputError(
            "price is the cost of a million generated tokens, 0 or more, or two such prices as in "
            f"{{'input': 0.5, 'output': 2}}, not {given!r}.",
            "price",
        )
    return Price(**{name: float(amount) for name, amount in parts.items()})


def expense(grid: SampleGrid, price: Price | None) -> np.ndarray:
    """What makes one row cheaper than another: its tokens or, where prompts are paid for too, its cost."""
    return 1e6 * price.of_rows(grid) if price and price.input else grid.cost


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def money(amount: float) -> str:
    return f"{amount:,.2f}" if abs(amount) >= 1 else f"{amount:.3g}"
