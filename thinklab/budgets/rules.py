"""`Rule`: a way to hold a thinking budget, with its options."""

import ast
import inspect
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from thinklab.budgets.checks import known_fields, nonempty_text, suggestion, token_ids, whole_number
from thinklab.budgets.mechanisms import MECHANISMS, Budgets, Mechanism
from thinklab.budgets.servers import server_for
from thinklab.budgets.wording import Wording
from thinklab.errors import InputError

if TYPE_CHECKING:
    from thinklab.budgets.early_exit import EarlyExit

_OPTIONS = ("stop_sentence", "inject", "waits", "wait_text", "line_break", "count_prompt")


@dataclass(frozen=True, init=False)
class Rule:
    """A way to hold a thinking budget. Servers differ in which tokens they count and in how they end the thinking.

    Args:
        kind: "operator", "processor", "vllm", "sglang", "llamacpp", "qwen", "truncate", "wait" or "off".
        stop_sentence: A text to inject directly before the closing marker, in place of the model's own closing.
        inject: The whole sequence to inject at the budget, closing marker included, as text or token ids. The default
            is as much of the model's own closing as the rule's server can inject.
        waits: How many early closes the "wait" rule turns down. The default is 2.
        wait_text: What the "wait" rule writes in place of an early close. The default is "Wait".
        line_break: Makes "processor" force a line break before the marker, as FastDeploy's first version did.
        count_prompt: Makes "processor" count the prompt's tokens inside an open block, as that version did.
        label: The rule's name in tables and charts. The default spells out the kind and its options.

    Example:
        bare = tl.Rule("operator", inject="</think>", label="bare marker")
        tl.sweep(model, data, thinking=[32], rules=["operator", bare])
    """

    kind: str
    stop_sentence: str | None
    inject: str | tuple[int, ...] | None
    waits: int | None
    wait_text: str | None
    line_break: bool
    count_prompt: bool
    label: str

    def __init__(
        self,
        kind: str,
        stop_sentence: str | None = None,
        *,
        inject: str | Sequence[int] | None = None,
        waits: int | None = None,
        wait_text: str | None = None,
        line_break: bool = False,
        count_prompt: bool = False,
        label: str | None = None,
    ) -> None:
        if not isinstance(kind, str) or kind not in MECHANISMS:
            hint = "for a run's label, give run.rules[label]" if "(" in str(kind) else suggestion(kind, MECHANISMS)
            if dial := _dials().get(str(kind)):
                example = {"kind": kind, next(iter(inspect.signature(dial).parameters)): "..."}
                hint = f"it needs options, so give tl.{dial.__name__}(...), or JSON such as {json.dumps(example)}"
            raise InputError(f"unknown rule {kind!r}: {hint}", "rule")
        options = {
            "stop_sentence": None if stop_sentence is None else nonempty_text("stop_sentence", stop_sentence),
            "inject": None if inject is None else _sequence(inject),
            "waits": None if waits is None else whole_number("waits", waits, 1),
            "wait_text": None if wait_text is None else nonempty_text("wait_text", wait_text),
            "line_break": bool(line_break),
            "count_prompt": bool(count_prompt),
        }
        given = {name: value for name, value in options.items() if value}
        if unused := [name for name in given if name not in MECHANISMS[kind].options]:
            raise InputError(f"the {kind} rule has no option {unused[0]}", "rule")
        if "inject" in given and (other := given.keys() & {"stop_sentence", "line_break"}):
            raise InputError(f"inject is the whole sequence: write the {min(other)} into it, or give only one", "rule")
        if label is None:
            label = f"{kind}({', '.join(f'{name}={value!r}' for name, value in given.items())})" if given else kind
        vars(self).update(options, kind=kind, label=nonempty_text("label", label))

    def __repr__(self) -> str:
        fields = self.to_json()
        return f"Rule({fields.pop('kind')!r}, {', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    @property
    def mechanism(self) -> Mechanism:
        """What this kind of rule does."""
        return MECHANISMS[self.kind]

    @property
    def thinks(self) -> bool:
        """False for a rule that turns thinking off, and so has no thinking budgets."""
        return self.mechanism.thinks

    @property
    def wait_count(self) -> int:
        """How many early closes the rule turns down."""
        return self.waits or self.mechanism.default_waits

    @property
    def early_exit(self) -> "EarlyExit | None":
        # The rule itself, if it has probes to run.
        return None

    @property
    def always_acts(self) -> bool:
        # Whether it changes the thinking even without a thinking budget.
        return bool(self.wait_count or self.early_exit)

    @property
    def settings(self) -> tuple[str | None, ...]:
        """The rule's values in the `setting` column. Most rules have only None."""
        return (None,)

    def at(self, setting: str | None) -> "Rule":
        # The rule with just one of its settings, as one request has it.
        return self

    def joined(self, later: "Rule") -> "Rule | None":
        # The rule with a later call's settings too. None if they differ otherwise, and so cannot share a label.
        return self if later == self else None

    def wording(self, thinking: int | None) -> Wording:
        # How the rule changes the prompt at this thinking budget.
        return Wording()

    def injecting(self, sequence: str | Sequence[int], label: str | None = None) -> "Rule":
        r"""This rule with another injected sequence.

        Args:
            sequence: All that is injected at the budget, as text or token ids.
            label: The new rule's name.

        Example:
            tl.Rule("vllm").injecting(" Time is up.\n</think>")
        """
        replaced: dict[str, Any] = {"inject": sequence, "stop_sentence": None, "line_break": False, "label": label}
        if "inject" not in self.mechanism.options:
            raise InputError(f"the {self.kind} rule has no option inject", "rule")
        return Rule(**self.to_json() | replaced)

    def to_json(self) -> dict[str, Any]:
        """The arguments that make this rule again.

        Example:
            tl.Rule(**tl.Rule("wait", waits=1).to_json())
        """
        return {name: value for name in ("kind", *_OPTIONS, "label") if (value := getattr(self, name))}

    def request_fields(
        self, thinking: int | None, response: int | None, max_tokens: int, *, marker: str = "</think>"
    ) -> dict[str, Any] | None:
        """The request fields that ask this rule's server for a cell, or None if it has no fields for that.

        Args:
            thinking: The thinking budget. None is unlimited.
            response: The response budget. None is unlimited.
            max_tokens: The limit on the whole output.
            marker: The model's closing marker. `run.recommend()` gives a request with the run's own marker.

        Example:
            tl.Rule("vllm").request_fields(512, None, 4096)
        """
        return self.mechanism.request_fields(
            self, Budgets(thinking, response, max_tokens), marker, server_for(self.kind)
        )


class OwnRule(Rule):
    """A rule with a class and arguments of its own, and none of `Rule`'s options unless it sets them."""

    def _set(self, kind: str, label: str | None, **options: Any) -> None:
        label = nonempty_text("label", kind if label is None else label)
        vars(self).update(vars(Rule("operator")), **options, kind=kind, label=label)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in self.to_json().items() if name != "kind")
        return f"{type(self).__name__}({', '.join(given)})"


def _sequence(inject: Any) -> str | tuple[int, ...]:
    return nonempty_text("inject", inject) if isinstance(inject, str) else tuple(token_ids("inject", inject, 2**31))


def _dials() -> dict[str, type[Rule]]:
    from thinklab.budgets.dials import DIALS  # they are subclasses of `Rule`
    from thinklab.budgets.early_exit import EarlyExit

    return DIALS | {"early_exit": EarlyExit}


def as_rule(rule: Any) -> Rule:
    """A rule from its name, from the mapping that `Rule.to_json` gives, or itself."""
    if isinstance(rule, dict) and (dial := _dials().get(str(rule.get("kind")))):
        parameters = inspect.signature(dial).parameters
        options = known_fields("rule", {name: rule[name] for name in rule if name != "kind"}, parameters)
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty:
                options.setdefault(name, None)  # so that the rule itself says what is missing
        return dial(**options)
    if isinstance(rule, dict):
        options = known_fields("rule", rule, ("kind", *_OPTIONS, "label"))
        return Rule(options.pop("kind", None), **options)
    return rule if isinstance(rule, Rule) else Rule(rule)


def joined_rules(rules: Iterable[Rule]) -> dict[str, Rule]:
    """By label, each with the settings of all that have that label."""
    found: dict[str, Rule] = {}
    for rule in rules:
        found[rule.label] = found.get(rule.label, rule).joined(rule) or rule
    return found


def rule_spelled(label: str) -> Rule | None:
    """The rule whose default label is exactly `label`, for a table that has lost its rules in a CSV file."""
    kind, _, options = label.partition("(")
    with suppress(SyntaxError, ValueError, TypeError, AttributeError):
        call: Any = ast.parse(f"Rule({options or ')'}", mode="eval").body
        rule = Rule(kind, **{option.arg: ast.literal_eval(option.value) for option in call.keywords})
        return rule if rule.label == label else None
    return None
