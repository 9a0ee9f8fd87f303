"""The "truncate" rule: the output ends at the budget, as it does at max_tokens."""

from dataclasses import replace

from thinklab.chat.markers import PromptState
from thinklab.core.cell_request import Method
from thinklab.rules.base import Rule, register
from thinklab.rules.policy import Policy


@register
class TruncateRule(Rule):
    kind, method, noun = "truncate", Method.MAX_TOKENS, "truncation"
    summary = "the whole output ends at the budget, even if it has no answer yet"
    budget_phrase = "the whole output cut off after {tokens}"
    baseline_rank = 1

    def policy(self, free: Policy, thinking: int | None, state: PromptState) -> Policy:
        return free if thinking is None else replace(free, max_tokens=min(free.max_tokens, thinking))
