"""What requests cost in money."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from thinklab.analysis.scores import Scores
from thinklab.errors import InputError


class Price(NamedTuple):
    """Of a million tokens. Without an input price, prompts are not counted."""

    output: float
    input: float | None = None
    currency: str = "USD"

    def of(self, generated: Any, prompt: Any) -> Any:
        """The cost of requests with these numbers of tokens."""
        return (generated * self.output + (prompt * self.input if self.input else 0.0)) / 1e6

    def of_rows(self, scores: Scores) -> np.ndarray:
        if self.input and (np.isnan(scores.prompt_tokens) & ~scores.failed).any():
            raise InputError(
                "An input price needs the column prompt_tokens, which some rows lack. Give the output price alone or, "
                "for a run in format 1, repeat the call that made it, which adds the column and generates nothing.",
                "price",
            )
        return self.of(scores.tokens, scores.prompt_tokens)

    @property
    def in_words(self) -> str:
        output = f"{self.output:g} {self.currency} per million"
        if self.input is None:
            return f"{output} generated tokens, with prompts not counted"
        return f"{self.input:g} {self.currency} per million input tokens and {output} output tokens"


GivenPrice = float | Mapping[str, float | str] | None


def checked_price(given: object) -> Price | None:
    """From a user's `price=`: one number for the output, or a dict of `output`, `input` and `currency`."""
    if given is None or isinstance(given, Price):
        return given
    parts: dict[Any, Any] = dict(given) if isinstance(given, Mapping) else {"output": given}
    currency = parts.pop("currency", Price(0).currency)
    are_amounts = all(is_number(amount) and 0 <= amount < math.inf for amount in parts.values())
    if not (are_amounts and parts.keys() - {"input"} == {"output"} and isinstance(currency, str) and currency.strip()):
        raise InputError(
            "price is the cost of a million generated tokens in US dollars, 0 or more, or a dict such as "
            f"{{'input': 0.5, 'output': 2, 'currency': 'EUR'}}, not {given!r}.",
            "price",
        )
    return Price(**{name: float(amount) for name, amount in parts.items()}, currency=currency)


def expense(scores: Scores, price: Price | None) -> np.ndarray:
    """What makes one row cheaper than another: its tokens or, where prompts are paid for too, its cost."""
    return 1e6 * price.of_rows(scores) if price and price.input else scores.tokens


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
