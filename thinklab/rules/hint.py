"""`Hint`: the rule that tells the model in mid-thought that its budget is running out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from thinklab.chat.markers import PromptState
from thinklab.core.checks import nonempty_text
from thinklab.core.fields import Json
from thinklab.rules.base import label_with_options, quoted, register
from thinklab.rules.injection import (
    CUTS_AT_LAST,
    Injection,
    OperatorRule,
    share_of_budget,
    text_or_ids,
    thinking_ids,
    tokens_in_share,
)
from thinklab.rules.policy import Policy


@register
class Hint(Injection):
    r"""Injects a text inside the thinking, some way before the budget, and lets the model think on.

    If the model has not closed by the budget, the thinking is cut as the "operator" rule would cut it. The budget
    counts only the model's own tokens, and the unlimited cell gets no hint.

    Args:
        text: The hint. It is injected as it is, often in mid-sentence, so give it the white space that it needs.
        at: The share of the thinking budget after which it comes, from 0 to 1.
        label: The rule's name in tables and charts.
        inject: The sequence to inject at the budget, as in `Rule`.

    Example:
        hint = tl.Hint("\nTime is nearly up.\n", at=0.8)
        tl.sweep(model, data, thinking=[32, None], rules=["operator", hint])
    """

    kind = "hint"
    options: ClassVar = {"inject": text_or_ids}
    counting = OperatorRule.counting
    baseline_rank = 1

    text: str
    at: float

    def __init__(
        self, text: str, at: float = 0.8, *, label: str | None = None, inject: str | Sequence[int] | None = None
    ) -> None:
        given: Json = {"text": nonempty_text("text", text), "at": share_of_budget("at", at)}
        given |= {} if inject is None else {"inject": text_or_ids("inject", inject)}
        when = f"at {100 * given['at']:.4g}% of the budget"
        summary = f"{when}, “{' '.join(text.split())}” is written into the thinking. {CUTS_AT_LAST}"
        label = label_with_options(self.kind, given) if label is None else label
        self._set(label, given, noun=f"hint {quoted(text)} {when}", summary=summary)

    def policy(self, free: Policy, thinking: int | None, state: PromptState) -> Policy:
        policy, hint = super().policy(free, thinking, state), thinking_ids("text", self.text, free)
        if thinking is None:
            return policy
        return replace(policy, hint=hint, hint_at=tokens_in_share(self.at, thinking), by_operator=False)
