"""`Bias`: the rule that makes some tokens more or less likely while the model thinks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar

from thinklab.chat.markers import PromptState
from thinklab.core.checks import boolean, nonempty_text, real_number, whole_number
from thinklab.errors import InputError
from thinklab.rules.base import label_with_options, quoted, register
from thinklab.rules.injection import (
    CUTS_AT_LAST,
    Injection,
    OperatorRule,
    share_of_budget,
    text_or_ids,
    tokens_in_share,
)
from thinklab.rules.policy import LogitBias, Policy

Key = str | int
_BAN = "-inf"  # JSON has no infinity
_LARGEST = 1e6


@register
class Bias(Injection):
    """Adds to the logits of some tokens while the model thinks, before any penalty and the temperature.

    If the model has not closed by the budget, the thinking is cut as the "operator" rule would cut it. The response is
    not biased. Nor is the unlimited cell, unless `start` is 0 and there is no ramp.

    Args:
        biases: What to add for each token. `-math.inf` bans it. A key is a token id, or a text, which stands for the
            single tokens that spell it with or without a leading space.
        start: The share of the thinking budget after which the biases apply, from 0 to 1.
        ramp: Makes them grow evenly from 0 at `start` to their full values at the budget.
        label: The rule's name in tables and charts.
        inject: The sequence to inject at the budget, as in `Rule`.

    Example:
        rules = ["operator", tl.Bias({"</think>": 12}, start=0.7, ramp=True)]
        tl.sweep(model, data, thinking=[32, None], rules=rules)
    """

    kind = "bias"
    options: ClassVar = {"inject": text_or_ids}
    counting, biases_logits = OperatorRule.counting, True

    biases: dict[Key, float]
    start: float
    ramp: bool

    def __init__(
        self,
        biases: Mapping[Any, float] | Iterable[tuple[Key, float]],
        start: float = 0,
        ramp: bool = False,
        *,
        label: str | None = None,
        inject: str | Sequence[int] | None = None,
    ) -> None:
        biases, start, ramp = _checked(biases), share_of_budget("start", start), boolean("ramp", ramp)
        if ramp and -math.inf in biases.values():
            raise InputError("a ban cannot grow evenly: give the ramp a finite bias, such as -20", "ramp")
        arguments: dict[str, Any] = {"biases": biases, "start": start, "ramp": ramp}
        arguments["inject"] = None if inject is None else text_or_ids("inject", inject)
        if label is None:
            label = label_with_options(self.kind, {name: value for name, value in arguments.items() if value})
        always = not (start or ramp)
        noun = _in_words(biases, start, ramp)
        summary = f"while the model thinks, its logits get a {noun}. {CUTS_AT_LAST}"
        self._set(label, arguments, noun=noun, summary=summary, always_acts=always, baseline_rank=0 if always else 1)

    def to_json(self) -> dict[str, Any]:
        """The rule as plain JSON. With a token id among the keys, the biases are a list of pairs."""
        spelled = {key: _BAN if value == -math.inf else value for key, value in self.biases.items()}
        has_ids = any(isinstance(key, int) for key in spelled)
        return super().to_json() | {"biases": list(map(list, spelled.items())) if has_ids else spelled}

    def policy(self, free: Policy, thinking: int | None, state: PromptState) -> Policy:
        policy, values = super().policy(free, thinking, state), self._by_token(free)
        if thinking is None and not self.always_acts:
            return policy
        start = tokens_in_share(self.start, thinking or 0)
        bias = LogitBias(values, start, ramp=(thinking or 0) - start if self.ramp else 0)
        return replace(policy, bias=bias, by_operator=False)

    def _by_token(self, policy: Policy) -> tuple[tuple[int, float], ...]:
        vocabulary = policy.vocabulary
        values: dict[int, float] = {}
        for key, value in self.biases.items():
            if isinstance(key, int):
                tokens = [whole_number("a token id in biases", key, 0, len(vocabulary) - 1)]
            else:
                bare = key.removeprefix(" ") or key
                tokens = vocabulary.spelling(bare) + vocabulary.spelling(f" {bare}")
            if not tokens:
                parts = {token: vocabulary.decode([token]) for token in vocabulary.encode_fragment(str(key))[:8]}
                fault = f"no single token of this model spells {key!r}, which it splits as {parts}"
                raise InputError(f"{fault}. Bias another text, or a token by its id", "biases")
            for token in tokens:
                if values.setdefault(token, value) != value:
                    raise InputError(f"{key!r} and an earlier key give the token {token} two biases", "biases")
        if sum(value == -math.inf for value in values.values()) == len(vocabulary):
            raise InputError("the biases ban every token", "biases")
        return tuple(sorted(values.items()))


def _checked(biases: Any) -> dict[Key, float]:
    try:
        pairs = [(key, value) for key, value in (biases.items() if isinstance(biases, Mapping) else biases)]
    except (TypeError, ValueError):
        message = f"biases must map texts or token ids to numbers, as in {{'Wait': -5}}, not {biases!r}"
        raise InputError(message, "biases") from None
    checked: dict[Key, float] = {}
    for given, value in pairs:
        key = nonempty_text("biases", given) if isinstance(given, str) else whole_number("a key of biases", given, 0)
        is_ban = isinstance(value, str | Real) and value in (_BAN, -math.inf)
        if not is_ban and abs(real_number(f"the bias of {key!r}, unless it is -inf,", value)) > _LARGEST:
            raise InputError(f"the bias of {key!r} must be at most {_LARGEST:,.0f} either way, or -inf", "biases")
        if checked.setdefault(key, float(value)) != float(value):
            raise InputError(f"{key!r} has two biases: give one", "biases")
    if not checked:
        raise InputError("biases must have at least one token", "biases")
    return checked


def _in_words(biases: dict[Key, float], start: float, ramp: bool) -> str:
    names = [quoted(key) if isinstance(key, str) else f"token {key}" for key in biases]
    tokens = " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1:,} more"
    values = set(biases.values())
    if values == {-math.inf}:
        words = f"ban on {tokens}"
    else:
        size = f" {'to' if ramp else 'of'} {min(values):+g}" if len(values) == 1 else ""
        words = f"{'ramp' if ramp else 'bias'}{size} on {tokens}"
    return f"{words} from {100 * start:.4g}% of the budget" if start else words
