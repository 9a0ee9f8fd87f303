"""Rules: what a thinking budget means on each engine, as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from thinklab.budgets.checks import known_fields, nonempty_text, suggestion, token_ids, whole_number
from thinklab.errors import InputError

# The early-stop sentence of Qwen's documented recipe; a line break goes before the marker and two follow it.
QWEN_SENTENCE = (
    "\n\nConsidering the limited time by the user, I have to give the solution based on the thinking directly now."
)
_DEFAULT_WAITS = 2


@dataclass(frozen=True)
class Mechanism:
    """How an engine counts, and what it does at the budget."""

    action: Literal["inject", "cut", "off"] = "inject"
    counts_opener: bool = True  # False: counting starts after the opening marker
    counts_prompt: bool = False  # prompt tokens inside an open block count
    sentence: str = ""
    sentence_inside: bool = False  # the stop sentence lies inside the budget
    around_marker: tuple[str, str] = ("", "")
    whole_characters: bool = False  # the cut waits for the end of a UTF-8 character
    limit_operator: bool = False  # the model's sequence is injected, also in place of an EOS in the thinking
    sampled_close: bool = False  # the limit operator sees the forced marker as a natural close
    marker_last: bool = False  # the server appends the marker itself, so nothing can be injected after it
    options: tuple[str, ...] = ("stop_sentence", "inject")


MECHANISMS = {
    "operator": Mechanism(limit_operator=True),
    "processor": Mechanism(
        counts_opener=False,
        sentence_inside=True,
        sampled_close=True,
        marker_last=True,
        options=("stop_sentence", "inject", "line_break", "count_prompt"),
    ),
    "vllm": Mechanism(counts_opener=False, counts_prompt=True),
    "sglang": Mechanism(options=()),
    "llamacpp": Mechanism(counts_opener=False, counts_prompt=True, whole_characters=True, marker_last=True),
    "qwen": Mechanism(sentence=QWEN_SENTENCE, around_marker=("\n", "\n\n")),
    "truncate": Mechanism(action="cut", options=()),
    "wait": Mechanism(limit_operator=True, options=("stop_sentence", "inject", "waits", "wait_text")),
    "off": Mechanism(action="off", options=()),
}
_OPTIONS = ("stop_sentence", "inject", "waits", "wait_text", "line_break", "count_prompt")


@dataclass(frozen=True, init=False)
class Rule:
    """One engine's way to hold a thinking budget, with its options.

    `inject` is the whole sequence that is injected at the budget, closing marker included, as text or token ids. Rules
    that differ only in it share a sweep's trunks:

        tl.sweep(model, data, rules=["operator", tl.Rule("operator", inject="\\n</think>\\n\\n")])

    `stop_sentence` is the other way to say it: a text that is injected before the closing marker.

    `waits` and `wait_text` say how often, and with what, the `wait` rule turns down an early close. `line_break` and
    `count_prompt` make `processor` behave as its first FastDeploy version did. `label` names the rule in tables; by
    default it spells out the options.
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
        return MECHANISMS[self.kind]

    @property
    def wait_count(self) -> int:
        return (self.waits or _DEFAULT_WAITS) if self.kind == "wait" else 0

    def injecting(self, sequence: str | Sequence[int], label: str | None = None) -> "Rule":
        """This rule with `sequence` in place of all that it injects."""
        replaced: dict[str, Any] = {"inject": sequence, "stop_sentence": None, "line_break": False, "label": label}
        return Rule(**self.to_json() | replaced)

    def to_json(self) -> dict[str, Any]:
        """The arguments that make this rule again."""
        return {name: value for name in ("kind", *_OPTIONS, "label") if (value := getattr(self, name))}

    def request_fields(
        self, thinking: int | None, response: int | None, max_tokens: int, *, marker: str = "</think>"
    ) -> dict[str, Any] | None:
        """The request fields that deploy a cell on this rule's engine, or None where it cannot express the cell.

        `marker` is the model's closing marker. A request carries an injected sequence as text, never as ids.
        """
        fields: dict[str, Any] = {"max_tokens": max_tokens}
        if self.kind == "off":
            cap = min(max_tokens, response or max_tokens)
            return {"max_tokens": cap, "chat_template_kwargs": {"enable_thinking": False}}
        if self.kind == "wait" or (response is not None and self.kind not in ("operator", "processor")):
            return None
        if response is not None:
            fields["response_max_tokens"] = response
        if self.kind == "llamacpp":  # by default it applies min-p, and the temperature after top-p
            fields["samplers"] = ["top_k", "temperature", "top_p"]
        if thinking is None:
            return fields
        if isinstance(self.inject, tuple) and self.kind not in ("operator", "vllm"):
            return None
        text = self.inject if isinstance(self.inject, str) else ""
        sentence = self.stop_sentence or text.removesuffix(marker)
        match self.kind:
            case "operator":
                fields["reasoning_max_tokens"] = min(thinking, max_tokens)
            case "processor":
                extra = {"think_stop_sentence": sentence} if sentence else {}
                fields["logits_processors_args"] = {"thinking_budget": thinking, **extra}
            case "vllm":
                fields["thinking_token_budget"] = thinking
            case "sglang":
                fields["custom_params"] = {"thinking_budget": thinking}
            case "llamacpp":
                # Build 9222's chat route knows only the second name; later sources read the first.
                fields["reasoning_budget_tokens"] = fields["thinking_budget_tokens"] = thinking
                fields |= {"reasoning_budget_message": sentence} if sentence else {}
            case "qwen":
                appended = text or f"{sentence or QWEN_SENTENCE}\n{marker}\n\n"
                fields["two_calls"] = {"first_max_tokens": thinking, "append_if_still_thinking": appended}
            case "truncate":
                return {"max_tokens": min(thinking, max_tokens)} if thinking else None
        return fields


def _sequence(inject: Any) -> str | tuple[int, ...]:
    return nonempty_text("inject", inject) if isinstance(inject, str) else tuple(token_ids("inject", inject, 2**31))


def as_rule(rule: Any) -> Rule:
    """A rule from its name, from the mapping that `Rule.to_json` gives, or itself."""
    if isinstance(rule, dict):
        options = known_fields("rule", rule, ("kind", *_OPTIONS, "label"))
        return Rule(options.pop("kind", None), **options)
    return rule if isinstance(rule, Rule) else Rule(rule)
