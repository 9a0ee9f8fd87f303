"""Reads a request that is spelled for any server in the table, so that every recommendation can be tried here."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from thinklab.budgets.checks import known_fields, nonempty_text, whole_number
from thinklab.budgets.dialect import BudgetFields
from thinklab.budgets.fields import Json
from thinklab.budgets.mechanisms import APPEND, FIRST_LIMIT, TWO_CALLS, TWO_CALLS_RULE
from thinklab.budgets.rules import Rule
from thinklab.budgets.servers import SERVERS, UNKNOWN_SERVER
from thinklab.errors import InputError

# The sampling options that thinklab lacks, with the values that turn them off.
NEUTRAL = {name: value for server in SERVERS.values() for name, value in server.neutral.items()}
# The values that make a server apply min_p and the penalties as thinklab does anyway.
_WITH_EXTRAS = {name: value for server in SERVERS.values() for name, value in server.with_extras.items()}
_OUR_NAMES = {theirs: ours for server in SERVERS.values() for ours, theirs in server.names.items()}
_OFF = {
    name: value
    for server in SERVERS.values()
    for name, value in server.off_fields.items()
    if not isinstance(value, Mapping)
}


class Respelled(NamedTuple):
    fields: Json  # in thinklab's own names
    by_server: bool = False  # the budget came in another server's field
    message: str | None = None  # llama.cpp's, which may be empty


def respell(request: Mapping[str, Any], own: Collection[str]) -> Respelled:
    """`own` are thinklab's names, which stay. So do unknown ones, for the caller to refuse."""
    fields = dict(request)
    for theirs, ours in _OUR_NAMES.items():
        if (value := fields.pop(theirs, None)) is not None:
            if fields.get(ours) not in (None, value):
                raise InputError(f"{theirs} and {ours} name one penalty but differ: give one", theirs)
            fields[ours] = value
    for name in fields.keys() & (NEUTRAL | _WITH_EXTRAS).keys() - own:
        if (value := fields.pop(name)) not in (None, NEUTRAL.get(name), _WITH_EXTRAS.get(name)):
            harmless = (_WITH_EXTRAS | NEUTRAL)[name]
            raise InputError(f"{name}={value!r} is not supported: leave it out, or give {harmless!r}", name)
    for name in fields.keys() & _OFF.keys():
        if (value := fields.pop(name)) is None:
            continue
        if value != _OFF[name]:
            raise InputError(
                f"{name}={value!r} is not supported: give the budget in tokens, as reasoning_max_tokens", name
            )
        if fields.get("enable_thinking") not in (None, False):
            raise InputError(f"{name}={value!r} turns thinking off, and enable_thinking does not: drop one", name)
        fields["enable_thinking"] = False

    others = [each for each in UNKNOWN_SERVER.budgets if each.thinking[0].partition(".")[0] not in own]
    found = [budget for budget in (*(_take(fields, each) for each in others), _take_two_calls(fields)) if budget]
    if not found:
        return Respelled(fields)
    name, rule, thinking, message = found[0]
    if fields.get("reasoning_max_tokens") == fields.get("max_tokens"):  # it only lifts FastDeploy's default budget
        fields.pop("reasoning_max_tokens", None)
    mechanisms = ("reasoning_max_tokens", "rule", "logits_processors_args")
    rivals = [*(other for other in mechanisms if fields.get(other) not in (None, {})), *(b.name for b in found[1:])]
    if rivals:
        raise InputError(f"{name} and {rivals[0]} are two thinking mechanisms: give only one", name.partition(".")[0])
    return Respelled(fields | {"rule": rule, "reasoning_max_tokens": thinking}, True, message)


class _Budget(NamedTuple):
    name: str
    rule: Rule
    thinking: int
    message: str | None = None


def _take(fields: Json, spelling: BudgetFields) -> _Budget | None:
    given = {name: value for name in spelling.thinking if (value := _pop(fields, name)) is not None}
    # -1 is these servers' word for no budget.
    budgets = {name: budget for name, value in given.items() if (budget := whole_number(name, value, -1)) >= 0}
    if len(set(given.values())) > 1:
        raise InputError(f"{' and '.join(given)} name one budget but differ: give one", next(iter(given)))
    message = _pop(fields, spelling.sentence) if spelling.sentence else None
    sentence = None if message in (None, "") else nonempty_text(str(spelling.sentence), message)
    if sentence and not budgets:
        raise InputError(f"{spelling.sentence} needs a budget beside it, in {spelling.thinking[0]}", spelling.sentence)
    rule = Rule(spelling.rule, sentence)
    return next((_Budget(name, rule, budget, message) for name, budget in budgets.items()), None)


def _take_two_calls(fields: Json) -> _Budget | None:
    if (recipe := fields.pop(TWO_CALLS, None)) is None:
        return None
    recipe = known_fields(TWO_CALLS, recipe, (FIRST_LIMIT, APPEND))
    rule = Rule(TWO_CALLS_RULE, inject=nonempty_text(APPEND, recipe.get(APPEND)))
    return _Budget(TWO_CALLS, rule, whole_number(FIRST_LIMIT, recipe.get(FIRST_LIMIT), 0))


def _pop(fields: Json, name: str) -> Any:
    """The value of a field, which may lie alone in a nested object."""
    outer, _, inner = name.partition(".")
    value = fields.pop(outer, None)
    return known_fields(outer, value, [inner]).get(inner) if inner and value is not None else value
