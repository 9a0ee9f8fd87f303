"""Hosted chat services. A service is known by the field that takes its budget, and not by its address."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from thinklab.budgets.dialect import PENALTIES, BudgetFields, Server
from thinklab.budgets.fields import Json, dotted, nested
from thinklab.budgets.servers import SERVERS
from thinklab.errors import BackendError, InputError

HOSTED = "hosted"
BUDGET_RULE = "operator"  # the default rule stands for a service's own budget
FAILED, FILTERED = "error", "content_filter"  # finish reasons: the service gave no output, or stopped it
# What a service can turn out to demand. A run records them, so that its recommended request meets them too.
NEW_LIMIT, STREAM, NO_SEED = "max_completion_tokens", "stream", "no seed"
ADAPTIVE, ON_REQUEST = "adaptive", "thinks on request"
CLAUDE_LEVEL, OPENROUTER_BUDGET = "output_config.effort", "reasoning.max_tokens"
# The fields that turn the thinking on and off, each with its value for off. Their names are demands too.
SWITCHES = {
    "thinking.type": "disabled",
    "enable_thinking": False,
    "chat_template_kwargs.enable_thinking": False,
    "chat_template_kwargs.thinking": False,
    "reasoning.enabled": False,
    "think": False,
}
ANTHROPIC_IGNORES = (*PENALTIES, "min_p", "reasoning_effort", "logprobs")

_ANY = Server(
    HOSTED,
    "the service",
    (),
    off_fields={"reasoning_effort": "none"},
    neutral={},
    no_top_k=0,
    routes=(),
    chat_fields={},
    concurrency=8,
)
_OWN_FIELDS = ("model", "messages", "max_tokens", NEW_LIMIT, STREAM, "seed", "temperature", "top_p", "top_k")


class CellFault(BackendError):
    """The outputs so far show that a cell would not be what its name says."""


def _service(budget: BudgetFields, **differences: Any) -> Server:
    return replace(_ANY, budgets=(budget,), **differences)


_KNOWN = [
    # OpenRouter
    _service(BudgetFields(BUDGET_RULE, (OPENROUTER_BUDGET,)), off_fields={"reasoning": {"effort": "none"}}),
    # DashScope
    _service(
        BudgetFields(BUDGET_RULE, ("thinking_budget",), always={"enable_thinking": True}),
        off_fields={"enable_thinking": False},
        off_by_default=True,
    ),
    # Anthropic
    _service(
        BudgetFields(
            BUDGET_RULE, ("thinking.budget_tokens",), always={"thinking.type": "enabled"}, least=1024, required=True
        ),
        off_fields={"thinking": {"type": "disabled"}},
        off_by_default=True,
        ignores=ANTHROPIC_IGNORES,
    ),
    # A service that runs one of the open servers.
    *(
        _service(
            BudgetFields(BUDGET_RULE, (name,)),
            off_fields=each.off_fields,
            names=each.names,
            with_extras=each.with_extras,
        )
        for each in SERVERS.values()
        for fields in each.budgets
        for name in fields.thinking
    ),
]


def hosted(budget_field: Any = None) -> Server:
    """The service that takes its thinking budget in this field, or that has none."""
    if budget_field is None:
        return _ANY
    if not isinstance(budget_field, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", budget_field):
        raise InputError(
            f"budget_field names a field of the request, such as 'reasoning.max_tokens', and {budget_field!r} does not",
            "budget_field",
        )
    if budget_field.partition(".")[0] in _OWN_FIELDS:
        raise InputError(
            f"{budget_field} is no thinking budget. To cut the whole output, use rules=['truncate']", "budget_field"
        )
    if is_level(budget_field):
        raise InputError(
            f"{budget_field} takes a level, and not a number of tokens: leave out budget_field, and sweep with "
            f"rules=[tl.Effort(['low', 'high'], field={budget_field!r})]",
            "budget_field",
        )
    known = (server for server in _KNOWN if budget_field in server.budgets[0].thinking)
    return next(known, _service(BudgetFields(BUDGET_RULE, (budget_field,))))


def is_level(field: str) -> bool:
    return re.search("effort|level", field.rpartition(".")[2], re.IGNORECASE) is not None


def is_budget(field: str) -> bool:
    return re.search("(think|reasoning).*(budget|max_tokens)", field, re.IGNORECASE) is not None


def demanding(server: Server, demands: Collection[str]) -> Server:
    """`server`, with the spellings that it turned out to want."""
    if NEW_LIMIT in demands:
        server = replace(server, limit_field=NEW_LIMIT)
    if ADAPTIVE in demands:
        server = replace(server, for_chat_route=_adaptive)
    if ON_REQUEST in demands:
        server = replace(server, for_chat_route=_with_reasoning)
    if off := {name: value for name, value in SWITCHES.items() if name in demands}:
        server = replace(server, off_fields=nested(off))
    return server


def _adaptive(fields: Json) -> Json:
    """From Opus 4.7 on, Claude takes no budget, and sets the length of its thinking itself. A real budget stays."""
    unlimited = fields.get("thinking") == {"type": "enabled", "budget_tokens": fields["max_tokens"] - 1}
    if unlimited or (CLAUDE_LEVEL in dotted(fields) and "thinking" not in fields):
        return fields | {"thinking": {"type": ADAPTIVE}}
    return fields


def _with_reasoning(fields: Json) -> Json:
    """For a model that OpenRouter lets think only when a request says so."""
    return fields if fields.keys() & {"reasoning", "reasoning_effort"} else fields | {"reasoning": {"enabled": True}}


def far_past(budget: int) -> float:
    """More thinking than this means that a budget was not kept. Several services take theirs as a target."""
    return 1.25 * budget + 8
