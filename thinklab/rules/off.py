"""The "off" rule: no thinking at all. `Chat.prompt` finds the way to turn it off in each chat template."""

from thinklab.core.cell_request import Method
from thinklab.rules.base import Rule, register


@register
class OffRule(Rule):
    kind, method, noun = "off", Method.OFF, "no thinking"
    summary = "the prompt turns the thinking off"
    budgeted = False
