"""`Rule`, the base class of all rules, and the registry that finds one by its name."""

import ast
import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import FrozenInstanceError
from functools import update_wrapper
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from thinklab.chat.markers import PromptState
from thinklab.core.cell import Cell
from thinklab.core.cell_request import CellRequest, Method
from thinklab.core.checks import known_fields, nonempty_text, suggestion
from thinklab.core.fields import Json
from thinklab.errors import InputError
from thinklab.remote.servers.registry import request_fields
from thinklab.rules.policy import Counting, Policy, Probing

Check = Callable[[str, Any], Any]  # takes an option's name and value, and returns the value to keep


class CellName(NamedTuple):
    """A cell's name in four lengths."""

    label: str  # for the `cell` column, the same in every run: "operator, thinking 1024, response 64"
    tick: str  # what tells it from the other cells of its curve: "1,024", "low" or "no thinking"
    short: str  # "thinking 1,024, response 64"
    sentence: str  # to follow "with": "thinking limited to 1,024 tokens and the response limited to 64 tokens"


class Rule:
    """A way to hold a thinking budget. Servers differ in which tokens they count and in how they end the thinking.

    Args:
        kind: "operator", "processor", "vllm", "sglang", "llamacpp", "qwen", "truncate", "wait" or "off".
        stop_sentence: A text to inject directly before the closing marker, in place of the model's own closing.
        inject: The whole sequence to inject at the budget, closing marker included, as text or token ids. The default
            is as much of the model's own closing as the rule's server can inject.
        grace: Lets "operator" finish its line: the cut comes after the first token, from the budget's last on, that
            holds a line break, and this many tokens past the budget at the latest.
        waits: How many early closes the "wait" rule turns down. The default is 2. A list, which may hold 0, gives a
            cell for each number, and one curve.
        wait_text: What the "wait" rule writes in place of an early close. The default is "Wait".
        line_break: Makes "processor" force a line break before the marker, as FastDeploy's first version did.
        count_prompt: Makes "processor" count the prompt's tokens inside an open block, as that version did.
        label: The rule's name in tables and charts. By default the `rule` column spells out the kind and its options,
            and charts and reports say them in words.
        options: The options of a kind that you have added yourself.

    Example:
        bare = tl.Rule("operator", inject="</think>", label="bare marker")
        tl.sweep(model, data, thinking=[32], rules=["operator", bare])
    """

    # What a subclass declares.
    kind: ClassVar[str]
    options: ClassVar[Mapping[str, Check]] = {}  # the keywords that `Rule(kind, ...)` takes
    method: Method = Method.NAMED_RULE  # how a request asks for it. By default only thinklab's server can
    budgeted: ClassVar[bool] = True  # it has a cell for each thinking budget
    always_acts: bool = False  # it changes the thinking even without a budget
    baseline_rank: int = 0  # among cells with equal budgets, the highest rank is the run's baseline
    biases_logits: ClassVar[bool] = False  # its policy may have a `bias`, which not every server can apply
    counting: Counting | None = None  # how it counts and closes the thinking, if it does. See `Injection`
    probing: Probing | None = None  # how it asks for the answer during the thinking, if it does. See `EarlyExit`
    settings: tuple[str | None, ...] = (None,)  # its values in the `setting` column. See `SettingsRule`
    ordered_settings: bool = False  # a later setting is sure never to think less

    # Its words in reports.
    noun: str = ""  # its name without its options, as in "hard cut". The default is its kind
    summary: str  # what it does, as a clause
    budget_noun: ClassVar[str] = "thinking"  # as in "thinking 1,024"
    budget_phrase: ClassVar[str] = "thinking limited to {tokens}"
    setting_phrase: ClassVar[str] = "{rule} set to {setting}"

    # Its arguments. Two rules of a kind are equal if `_arguments`, those that were given, are.
    _arguments: Json
    label: str
    stop_sentence: str | None = None
    inject: str | tuple[int, ...] | None = None
    grace: int | None = None
    waits: int | tuple[int, ...] | None = None
    wait_text: str | None = None
    line_break: bool = False
    count_prompt: bool = False

    def __init__(
        self,
        kind: str,
        stop_sentence: str | None = None,
        *,
        inject: str | Sequence[int] | None = None,
        grace: int | None = None,
        waits: int | Sequence[int] | None = None,
        wait_text: str | None = None,
        line_break: bool = False,
        count_prompt: bool = False,
        label: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"stop_sentence": stop_sentence, "inject": inject, "waits": waits, "wait_text": wait_text}
        options |= {"grace": grace, "line_break": line_break or None, "count_prompt": count_prompt or None}
        given = {name: value for name, value in options.items() if value is not None}
        if unknown := [name for name in given if name not in self.options]:
            takes = ", ".join([*self.options, "label"])
            raise InputError(f"the {kind} rule has no option {unknown[0]}: it takes {takes}", "rule")
        checked = {name: check(name, given[name]) for name, check in self.options.items() if name in given}
        self._set(self._default_label(checked) if label is None else label, checked)

    def _default_label(self, options: Json) -> str:
        return label_with_options(self.kind, options)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`Rule("vllm")` is an instance of the class that is registered as "vllm"."""
        if cls is not Rule:
            return object.__new__(cls)
        kind = args[0] if args else kwargs.get("kind")
        if not isinstance(kind, str) or kind not in RULES or not _is_named(RULES[kind]):
            example = '{"kind": "early_exit", "signal": "loop"}'
            name = RULES[kind].__name__ if isinstance(kind, str) and kind in RULES else "Hint"
            others = f"Give any other as an object, such as tl.{name}(...) or run.rules[label], or as JSON: {example}"
            raise InputError(f"unknown rule {kind!r}: {suggestion(kind, rule_names())} ({others})", "rule")
        return object.__new__(RULES[kind])

    def _set(self, label: str | None, arguments: Json, **derived: Any) -> None:
        """For constructors: makes attributes of the checked arguments, and of the values that follow from them."""
        arguments = arguments | {"label": nonempty_text("label", self.kind if label is None else label)}
        vars(self).update(arguments | derived, _arguments=_without_none(arguments))

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"a rule cannot be changed, so make another with this {name}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and (other.kind, other._arguments) == (self.kind, self._arguments)

    def __hash__(self) -> int:
        return hash((self.kind, self.label))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.to_json().items() if name != "kind")
        return f"Rule({self.kind!r}, {arguments})" if _is_named(type(self)) else f"{type(self).__name__}({arguments})"

    def to_json(self) -> dict[str, Any]:
        """The rule as plain JSON, which `rules=`, `--rules` and a request's `rule` take too.

        Example:
            tl.Rule(**tl.Rule("wait", waits=1).to_json())
        """
        return {"kind": self.kind, **self._arguments}

    def changed(self, **arguments: Any) -> Self:
        """The rule with some other arguments. None gives one its default, also the label."""
        kind: Json = {"kind": self.kind} if _is_named(type(self)) else {}
        return type(self)(**kind | _without_none(self._arguments | arguments))

    def injecting(self, sequence: str | Sequence[int], label: str | None = None) -> Self:
        r"""This rule with another injected sequence.

        Args:
            sequence: All that is injected at the budget, as text or token ids.
            label: The new rule's name.

        Example:
            tl.Rule("vllm").injecting(" Time is up.\n</think>")
        """
        if "inject" not in self.options:
            raise InputError(f"the {self.kind} rule has no option inject", "rule")
        return self.changed(inject=sequence, label=label, stop_sentence=None, line_break=None)

    @property
    def thinks(self) -> bool:
        """False if the prompt turns the thinking off."""
        return self.method is not Method.OFF

    @property
    def prompt_only(self) -> bool:
        """Whether the rule only asks the model to think less, so that nothing enforces its budget."""
        return self.method is Method.PROMPT

    @property
    def truncates(self) -> bool:
        """Whether the thinking budget ends the whole output."""
        return self.method is Method.MAX_TOKENS

    @property
    def injects(self) -> bool:
        """Whether the rule closes the thinking at the budget, after which the model goes on to its response."""
        return self.counting is not None

    @property
    def takes_probes(self) -> bool:
        """Whether it asks the model for its answer during the thinking, and does not just read that."""
        return bool(self.probing and self.probing.max_tokens)

    # Its cells.

    def with_setting(self, setting: str | None) -> Self:
        """The rule with just one of its settings, as one request has it."""
        return self

    def joined(self, later: "Rule") -> "Rule | None":
        """The rule with a later call's settings too. None if they differ otherwise, and so cannot share a label."""
        return self if later == self else None

    def for_answer_kind(self, kind: str) -> Self:
        """The rule for problems of one kind, so that its probes need not guess that from the prompt."""
        guesses = self.probing and self.takes_probes and not self.probing.answer_kind
        return self.changed(answer_kind=kind) if guesses else self

    def check_request(self) -> None:
        """Raises if the rule cannot decide one output, as when it has several settings."""

    @property
    def title(self) -> str:
        """Its name for charts and reports: the label that it was given, or else its kind and options in words."""
        return self._title(None)

    def _title(self, setting: str | None) -> str:
        if not self._has_default_label:
            return " ".join(filter(None, (self.label, setting)))
        options = " and ".join(self.option_phrases())
        return " ".join(filter(None, (self.noun or self.kind, setting, options and f"with {options}")))

    @property
    def _has_default_label(self) -> bool:
        return self.label == self.changed(label=None).label

    def option_phrases(self) -> list[str]:
        """The options that it was given, each to follow "with"."""
        given = {name: value for name, value in self._arguments.items() if name in self.options}
        return [phrase for name, value in given.items() if (phrase := self.option_phrase(name, value))]

    def option_phrase(self, name: str, value: Any) -> str:
        return f"{name.replace('_', ' ')} {quoted(value) if isinstance(value, str) else value}"

    def setting_tick(self, setting: str) -> str:
        """A setting where it stands among thinking budgets, as beside a chart's point."""
        return setting

    def describe(self, cell: Cell, *, name_rule: bool = False, name_response: bool = False) -> CellName:
        """One of its cells in words. A run with several rules, or with response budgets, must name those too."""
        rule, thinking, response, setting = cell
        label, tick, short, sentence = [rule], [], [], []
        if not self.thinks:
            tick, short, sentence = ["no thinking"], ["no thinking"], ["thinking turned off"]
        if setting is not None:
            label, tick, short = [f"{rule} {setting}"], [self.setting_tick(setting)], [self._title(setting)]
            sentence = [self.setting_phrase.format(rule=self.title, setting=setting, both=short[0])]

        if thinking is not None:
            label.append(f"thinking {thinking}")
            tick.append(f"{thinking:,}")
            short.append(f"{self.budget_noun} {thinking:,}")
            sentence.append(self.budget_phrase.format(tokens=in_tokens(thinking)))
        elif self.budgeted and setting is None:
            label.append("thinking unlimited")
            tick, short, sentence = ["unlimited"], ["thinking unlimited"], ["unlimited thinking"]

        if response is not None:
            label.append(f"response {response}")
            sentence.append(f"the response limited to {in_tokens(response)}")
        if name_response:
            short.append("response unlimited" if response is None else f"response {response:,}")

        if name_rule and setting is None and self.thinks:  # otherwise the rule is clear already
            short.append(self.title)
            if thinking is not None or self.always_acts:
                sentence[-1] += f" ({self.title})"
        return CellName(", ".join(label), ", ".join(tick), ", ".join(short), " and ".join(sentence))

    # Its prompt. `thinking` is the cell's budget.

    def texts(self, thinking: int | None) -> dict[str, str]:
        """A "prompt" (the last user turn, around {question}) and a "system" message, in place of the ordinary ones."""
        return {}

    def template_arguments(self, thinking: int | None) -> Json:
        """What the rule gives the chat template."""
        return {}

    @property
    def level(self) -> Json:
        """A level of effort under its field. It goes to the chat template, or else into a chat request."""
        return {}

    def trunk_key(self, thinking: int | None) -> str | None:
        """Cells with the same key share a trunk, and None is the ordinary one. Runs store a hash of this text."""
        texts = self.texts(thinking)
        changes = [texts.get("prompt"), texts.get("system"), self.template_arguments(thinking), self.level]
        return json.dumps(changes) if any(changes) else None

    # How it changes the generated tokens.

    def policy(self, free: Policy, thinking: int | None, state: PromptState) -> Policy:
        """Adds the rule's limits to `free`, the policy with no thinking budget. `state` is how the prompt ends."""
        return free

    def as_served(self, marker: str, *, xml_tool_calls: bool, message: str | None) -> Self:
        """The rule with whatever its server adds to the injected text under this chat template."""
        return self

    def injected_text(self, marker: str) -> str | None:
        """All that is injected at the budget, if the rule spells it out."""
        return None

    @property
    def injects_models_sequence(self) -> bool:
        """Whether it injects the model's whole closing, or its `think_truncate_prompt`."""
        return self.counting is not None and self.counting.limit_operator and not (self.inject or self.stop_sentence)

    # Its request.

    def cell_request(
        self,
        thinking: int | None,
        response: int | None,
        max_tokens: int,
        marker: str,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> CellRequest:
        """What one cell of a run with these template arguments asks of a server, which spells it in its own fields."""
        arguments = {**(template_arguments or {}), **self.template_arguments(thinking)}
        if not self.thinks:  # the server's own fields set the switch
            arguments.pop("enable_thinking", None)
        return CellRequest(
            rule=self.to_json(),
            method=self.method,
            max_tokens=max_tokens,
            thinking=thinking,
            response=response,
            stop_sentence=self.stop_sentence,
            inject=self.inject,
            marker=marker,
            template_arguments=arguments,
            level=self.level,
        )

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
        if self.texts(thinking) or (self.probing and self.probing.needs_function):  # no field can carry these
            return None
        return request_fields(self.cell_request(thinking, response, max_tokens, marker))


update_wrapper(Rule.__new__, Rule.__init__, assigned=())  # so that help() and notebooks show its real arguments

RULES: dict[str, type[Rule]] = {}
RuleClass = TypeVar("RuleClass", bound=type[Rule])


def register(rule_class: RuleClass) -> RuleClass:
    """Makes a rule known by its kind to sweeps, requests, the command line and stored runs."""
    RULES[rule_class.kind] = rule_class
    return rule_class


def rule_names() -> list[str]:
    """The kinds of rule that a name alone makes."""
    return [kind for kind, rule_class in RULES.items() if _is_named(rule_class)]


def as_rule(rule: Any) -> Rule:
    """A rule from its name, from the mapping that `Rule.to_json` gives, or itself."""
    if not isinstance(rule, dict):
        return rule if isinstance(rule, Rule) else Rule(rule)
    kind: Any = rule.get("kind")
    arguments = {name: value for name, value in rule.items() if name != "kind"}
    rule_class = RULES.get(str(kind))
    if rule_class is None or _is_named(rule_class):
        options = dict.fromkeys(name for named in RULES.values() for name in named.options)
        return Rule(kind, **known_fields("rule", arguments, [*options, "label"]))
    parameters = inspect.signature(rule_class).parameters
    # A required argument that is missing goes in as None, so that the rule itself says what it needs.
    required: Json = {name: None for name, parameter in parameters.items() if parameter.default is parameter.empty}
    return rule_class(**required | known_fields("rule", arguments, parameters))


def joined_rules(rules: Iterable[Rule]) -> dict[str, Rule]:
    """The rules by label, each with the settings of all that have that label."""
    by_label: dict[str, Rule] = {}
    for rule in rules:
        by_label[rule.label] = by_label.get(rule.label, rule).joined(rule) or rule
    return by_label


def rule_titles(rules: Iterable[Rule]) -> dict[str, str]:
    """By label, the `title` of each rule. Those whose titles are the same keep their labels."""
    titles = {rule.label: rule.title for rule in rules}
    counts = Counter(titles.values())
    return {label: title if counts[title] == 1 else label for label, title in titles.items()}


def quoted(text: str) -> str:
    """A text within a name: on one line, and without the end of a long one. Mere white space is spelled out."""
    line = " ".join(text.split()) or repr(text)[1:-1]
    return f"“{line if len(line) <= 32 else line[:30].rstrip() + '…'}”"


def label_with_options(name: str, options: Mapping[str, Any]) -> str:
    """A default label, such as "wait(waits=3)". Runs store these, so the spelling must not change."""
    spelled = ", ".join(f"{option}={value!r}" for option, value in options.items())
    return f"{name}({spelled})" if options else name


def rule_spelled(label: str) -> Rule | None:
    """The rule whose default label is exactly `label`, for a table that has lost its rules in a CSV file."""
    kind, _, options = label.partition("(")
    with suppress(SyntaxError, ValueError, TypeError, AttributeError):
        call: Any = ast.parse(f"Rule({options or ')'}", mode="eval").body
        rule = Rule(kind, **{option.arg: ast.literal_eval(option.value) for option in call.keywords})
        return rule if rule.label == label else None
    return None


def _is_named(rule_class: type[Rule]) -> bool:
    """Whether `Rule(kind)` makes it. The other rules have a constructor of their own, such as `tl.Effort`."""
    return rule_class.__init__ is Rule.__init__


def _without_none(arguments: Json) -> Json:
    return {name: value for name, value in arguments.items() if value is not None}


def in_tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count:,} tokens"
