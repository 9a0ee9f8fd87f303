"""What each kind of rule does: one class for each behaviour, and a table with a row for each kind.

A mechanism says which prompt a rule uses, where it leaves the model's own tokens and with what, and how a request
asks for that. Nothing outside this file tests a rule's name.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from thinklab.budgets.checks import token_ids
from thinklab.budgets.dialect import Server
from thinklab.budgets.fields import Json, nested
from thinklab.budgets.markers import PromptState
from thinklab.budgets.policy import Policy
from thinklab.errors import InputError

if TYPE_CHECKING:
    from thinklab.budgets.rules import Rule

# The early-stop sentence of Qwen's documented recipe; a line break goes before the marker and two follow it.
QWEN_SENTENCE = (
    "\n\nConsidering the limited time by the user, I have to give the solution based on the thinking directly now."
)
# The request of the rule that takes two calls.
TWO_CALLS_RULE, TWO_CALLS, FIRST_LIMIT, APPEND = "qwen", "two_calls", "first_max_tokens", "append_if_still_thinking"


class Budgets(NamedTuple):
    """What a request must ask for. None is unlimited."""

    thinking: int | None
    response: int | None
    max_tokens: int


class Mechanism(ABC):
    options: tuple[str, ...] = ()  # the keywords of `Rule` that apply
    thinks: ClassVar[bool] = True  # False: the prompt turns thinking off, so the rule has its own trunk and no budgets
    budgeted: ClassVar[bool] = True  # it has a cell for each thinking budget
    rewords: ClassVar[bool] = False  # it changes the prompt and leaves the thinking alone, so a budget is only stated
    cuts_output: ClassVar[bool] = False  # the thinking budget ends the whole output
    injects: ClassVar[bool] = False  # it closes the thinking at the budget, and the model goes on from there
    deployable: ClassVar[bool] = True  # some request can ask for it
    baseline_rank: ClassVar[int] = 2  # at equal budgets, the rule that least changes the output is a run's baseline
    default_waits: ClassVar[int] = 0
    limit_operator: bool = False  # the model's sequence is injected, also in place of an EOS in the thinking
    marker_last: bool = False  # the server appends the marker itself, so nothing can be injected after it

    @abstractmethod
    def hold(self, rule: Rule, free: Policy, budget: int | None, state: PromptState) -> Policy:
        """The policy `free`, which lets the model think as it likes, with the rule's hold on the thinking."""

    @abstractmethod
    def request_fields(self, rule: Rule, budgets: Budgets, marker: str, server: Server) -> Json | None:
        """The fields that ask `server` for a cell, or None where there are none."""

    def runs_on(self, rule: Rule, server: Server) -> bool:
        """Whether one chat request can leave the thinking budget to `server`."""
        return True

    def injected_text(self, rule: Rule, marker: str) -> str | None:
        """All that is injected at the budget, if the rule spells it out."""
        return None

    def injects_models_sequence(self, rule: Rule) -> bool:
        """Whether the rule injects the model's whole closing, or its `think_truncate_prompt`."""
        return self.limit_operator and not (rule.inject or rule.stop_sentence)

    def template_arguments(self, given: Mapping[str, Any]) -> Json:
        """Those of a run's arguments that a request passes on. Without thinking, its own fields set the switch."""
        return {name: value for name, value in given.items() if self.thinks or name != "enable_thinking"}

    def deployment_notes(self, rule: Rule) -> list[str]:
        """What else a user must know to deploy a thinking budget."""
        return []

    @property
    def as_injection(self) -> Inject | None:
        """This mechanism, if all that it does is to inject a sequence at the budget."""
        return None

    def counting(self, rule: Rule, server: Server) -> Inject | None:
        """How the rule counts and closes, if `server` lacks its field and another rule's could stand in."""
        return None if self.runs_on(rule, server) else self.as_injection


class Off(Mechanism):
    """No thinking at all."""

    thinks = budgeted = False

    def hold(self, rule: Rule, free: Policy, budget: int | None, state: PromptState) -> Policy:
        return free

    def request_fields(self, rule: Rule, budgets: Budgets, marker: str, server: Server) -> Json:
        cap = min(budgets.max_tokens, budgets.response or budgets.max_tokens)
        return {"max_tokens": cap, **deepcopy(server.off_fields)}


class Cut(Mechanism):
    """The output ends at the budget, as it does at max_tokens."""

    cuts_output = True
    baseline_rank = 1

    def hold(self, rule: Rule, free: Policy, budget: int | None, state: PromptState) -> Policy:
        return free if budget is None else replace(free, max_tokens=min(free.max_tokens, budget))

    def request_fields(self, rule: Rule, budgets: Budgets, marker: str, server: Server) -> Json | None:
        thinking, response, max_tokens = budgets
        return (
            None if response is not None or thinking == 0 else {"max_tokens": min(thinking or max_tokens, max_tokens)}
        )


class Asked(Mechanism):
    """The prompt states the budget, and the model thinks for as long as it likes."""

    rewords = True
    baseline_rank = 1

    def hold(self, rule: Rule, free: Policy, budget: int | None, state: PromptState) -> Policy:
        return free

    def request_fields(self, rule: Rule, budgets: Budgets, marker: str, server: Server) -> Json | None:
        wording, fields = rule.wording(budgets.thinking), uncut_fields(budgets, server)
        if fields is None or wording.texts:  # only the messages can carry these
            return None
        arguments = {"chat_template_kwargs": dict(wording.arguments)} if wording.arguments else {}
        return fields | nested(wording.level) | arguments


class Levelled(Asked):
    """The rule's settings take the place of thinking budgets."""

    budgeted = False
    baseline_rank = 0


@dataclass(frozen=True)
class Inject(Mechanism):
    """At the budget a sequence closes the thinking, and the model goes on with its response."""

    injects = True

    options: tuple[str, ...] = ("stop_sentence", "inject")
    counts_opener: bool = True  # False: counting starts after the opening marker
    counts_prompt: bool = False  # prompt tokens inside an open block count
    sentence: str = ""  # injected before the marker, unless the rule has its own
    sentence_inside: bool = False  # the sentence lies inside the budget
    around_marker: tuple[str, str] = ("", "")
    whole_characters: bool = False  # the cut waits for the end of a UTF-8 character
    sampled_close: bool = False  # the limit operator sees the forced marker as a natural close
    takes_closing: bool = False  # its server can be made to inject the model's closing, as far as `marker_last` allows
    # The server reads prompt and output as one text. It counts from the last opening marker that is not closed, even in
    # a system prompt, and leaves out the start of the sequence where the text already ends with that.
    scans: bool = False
    limit_operator: bool = False
    marker_last: bool = False

    def hold(self, rule: Rule, free: Policy, budget: int | None, state: PromptState) -> Policy:
        markers = free.markers
        assert markers is not None
        sentence, inject = self._injection(rule, free)
        keep = budget
        if keep is not None:
            keep -= len(sentence) if self.sentence_inside else 0
            keep -= state.inside if (self.counts_prompt or rule.count_prompt) and not self.scans else 0
            keep = min(max(keep, 0), free.max_tokens)
        return replace(
            free,
            keep=keep,
            counts_opener=self.counts_opener,
            scans=self.scans,
            whole_characters=self.whole_characters,
            close_wins_tie=self.limit_operator or inject == markers.end.ids,
            sampled_close=self.sampled_close,
            inject=inject,
            on_eos=inject if self.limit_operator and (free.on_eos or budget is not None) else free.on_eos,
            by_operator=self.limit_operator and inject == markers.inject and markers.end.id is not None,
        )

    def request_fields(self, rule: Rule, budgets: Budgets, marker: str, server: Server) -> Json | None:
        thinking, response, max_tokens = budgets
        fields = server.fields_for(rule.kind)
        if fields is None or (response is not None and not fields.response):
            return None
        if thinking is not None and fields.sentence and isinstance(rule.inject, tuple):  # a request carries no ids
            return None
        text = rule.inject if isinstance(rule.inject, str) else rule.stop_sentence or self.sentence
        return fields.spell(thinking, response, text.removesuffix(marker), max_tokens)

    def runs_on(self, rule: Rule, server: Server) -> bool:
        return server.fields_for(rule.kind) is not None

    @property
    def as_injection(self) -> Inject | None:
        return self

    def can_inject(self, sequence: str, marker: str) -> bool:
        """Whether the rule's server can be made to inject this text."""
        found = self.limit_operator or sequence.count(marker) == 1
        return "inject" in self.options and found and (sequence.endswith(marker) or not self.marker_last)

    def offset(self, rule: Rule, state: PromptState, opener: int) -> int:
        """The generated tokens that a budget keeps beyond its number. `opener` is the opening marker's length."""
        if state.opened:
            return -state.inside if self.counts_prompt or rule.count_prompt else 0
        return 0 if self.counts_opener else opener

    def injected_text(self, rule: Rule, marker: str) -> str | None:
        if rule.inject is not None:
            return rule.inject if isinstance(rule.inject, str) else None
        before, after = self.around_marker
        return (rule.stop_sentence or self.sentence) + before + "\n" * rule.line_break + marker + after

    def deployment_notes(self, rule: Rule) -> list[str]:
        note = "The server's processor must treat line_break and count_prompt as this rule does."
        return [note] if rule.line_break or rule.count_prompt else []

    def _injection(self, rule: Rule, free: Policy) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids of the stop sentence, and of all that is injected."""
        markers, encode = free.markers, free.vocabulary.encode_fragment
        assert markers is not None
        if rule.inject is not None:
            ids = self._own_sequence(rule, free, markers.end.text)
            return ids[: found[0]] if (found := markers.end.find(list(ids))) else ids, ids
        if self.takes_closing and rule.stop_sentence is None:
            return (), self._closing(markers.inject, free)
        before, after = self.around_marker
        text = (rule.stop_sentence or self.sentence) + before
        sentence = _plain_ids("think_stop_sentence", text, free) if text else ()
        line_break = encode("\n") if rule.line_break else ()
        return sentence, sentence + line_break + markers.end.ids + (encode(after) if after else ())

    def _closing(self, ids: tuple[int, ...], free: Policy) -> tuple[int, ...]:
        """As much of a sequence as the rule's server can inject."""
        assert free.markers is not None
        marker = free.markers.end
        if not self.marker_last:
            return ids
        before, found, after = free.vocabulary.decode(ids).partition(marker.text)
        if not found:
            return marker.ids
        if not after:
            return ids
        return free.markers.closed_with((before, ""), free.vocabulary).inject

    def _own_sequence(self, rule: Rule, free: Policy, marker: str) -> tuple[int, ...]:
        """The ids of `rule.inject`, if the rule's server could be set to inject them."""
        if isinstance(rule.inject, str):
            ids = free.vocabulary.encode_fragment(rule.inject)
        else:
            ids = tuple(token_ids("inject", rule.inject, len(free.vocabulary)))
        if set(ids) & set(free.eos):
            raise InputError("inject must not hold an EOS token", "inject")
        text = free.vocabulary.decode(ids)
        # The limit operator counts the thinking as closed after any sequence. Other servers look for the marker.
        if not self.limit_operator and text.count(marker) != 1:
            raise InputError(f"inject={text!r} must hold the closing marker {marker!r} once", "inject")
        if self.marker_last and not text.endswith(marker):
            raise InputError(
                f"the {rule.kind} rule's server injects nothing after the closing marker, so inject must end with it: "
                f"give {text[: text.index(marker)] + marker!r}, or use the operator rule",
                "inject",
            )
        return ids


class TwoCalls(Inject):
    """The client stops a first request at the budget, appends the sequence, and sends a second."""

    def request_fields(self, rule: Rule, budgets: Budgets, marker: str, server: Server) -> Json | None:
        thinking, response, max_tokens = budgets
        appended = self.injected_text(rule, marker)
        if response is not None or (thinking is not None and appended is None):
            return None
        recipe = {TWO_CALLS: {FIRST_LIMIT: thinking, APPEND: appended}}
        return {"max_tokens": max_tokens} | ({} if thinking is None else recipe)

    def counting(self, rule: Rule, server: Server) -> None:
        return None

    def deployment_notes(self, rule: Rule) -> list[str]:
        return [
            f"The {rule.kind} rule takes two calls, and only thinklab serve makes them for you. Elsewhere, leave out "
            f"{TWO_CALLS} and send {FIRST_LIMIT} as max_tokens. If the thinking is still open then, add {APPEND}. "
            "If the output has not ended, continue the prompt and the output on /v1/completions."
        ]


class Wait(Inject):
    """Also turns down a close that comes before the budget, so that the model thinks on."""

    deployable = False
    baseline_rank = 0
    default_waits = 2

    @property
    def as_injection(self) -> None:
        return None

    def hold(self, rule: Rule, free: Policy, budget: int | None, state: PromptState) -> Policy:
        held = super().hold(rule, free, budget, state)
        wait_ids = _plain_ids("wait_text", rule.wait_text or "Wait", free)
        return replace(held, waits=rule.wait_count, wait_ids=wait_ids, by_operator=False)


class Exiting(Inject):
    """The operator rule, whose budget probes may bring forward. See `chat/probing.py`."""

    baseline_rank = 0

    @property
    def as_injection(self) -> None:
        return None

    def request_fields(self, rule: Rule, budgets: Budgets, marker: str, server: Server) -> Json | None:
        assert rule.early_exit is not None
        if not rule.early_exit.is_built_in:
            return None
        limits = {"reasoning_max_tokens": budgets.thinking, "response_max_tokens": budgets.response}
        given = {name: limit for name, limit in limits.items() if limit is not None}
        return {"max_tokens": budgets.max_tokens, **given, "rule": rule.to_json()}

    def deployment_notes(self, rule: Rule) -> list[str]:
        return [
            "Only thinklab serve and model.generate take an early exit. Other servers have no such field: name yours "
            "with server= to choose among the cells that it can hold."
        ]


def uncut_fields(budgets: Budgets, server: Server) -> Json | None:
    """The fields that leave the thinking alone, or None if `server` has none for the response budget."""
    if budgets.response is None:
        return {"max_tokens": budgets.max_tokens}
    own = server.fields_for(server.default_rule)
    return own.spell(None, budgets.response, "", budgets.max_tokens) if own and own.response else None


def _plain_ids(name: str, text: str, policy: Policy) -> tuple[int, ...]:
    assert policy.markers is not None
    ids, marker = policy.vocabulary.encode_fragment(text), policy.markers.end.text
    if marker in text or set(ids) & set(policy.eos):
        raise InputError(f"{name} must hold neither the closing marker {marker!r} nor an EOS token", name)
    return ids


ASKED, LEVELLED = Asked(), Levelled()  # of `Prompted` and `Effort`, which a name alone cannot make
EXITING = Exiting(("inject",), takes_closing=True, limit_operator=True)
MECHANISMS: dict[str, Mechanism] = {
    "operator": Inject(takes_closing=True, limit_operator=True),
    "processor": Inject(
        ("stop_sentence", "inject", "line_break", "count_prompt"),
        counts_opener=False,
        sentence_inside=True,
        sampled_close=True,
        marker_last=True,
    ),
    "vllm": Inject(counts_opener=False, counts_prompt=True, takes_closing=True, scans=True, marker_last=True),
    "sglang": Inject(options=()),
    "llamacpp": Inject(
        counts_opener=False, counts_prompt=True, whole_characters=True, takes_closing=True, marker_last=True
    ),
    TWO_CALLS_RULE: TwoCalls(sentence=QWEN_SENTENCE, around_marker=("\n", "\n\n")),
    "truncate": Cut(),
    "wait": Wait(("stop_sentence", "inject", "waits", "wait_text"), takes_closing=True, limit_operator=True),
    "off": Off(),
}
