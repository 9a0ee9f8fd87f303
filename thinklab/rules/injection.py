"""The rules that close the thinking at the budget by injecting a sequence, each as one server or recipe does."""

import codecs
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar, Self

from thinklab.chat.markers import Markers, PromptState
from thinklab.core.cell_request import CellRequest, Method
from thinklab.core.checks import nonempty_text, real_number, token_ids, whole_number
from thinklab.core.fields import Json
from thinklab.errors import InputError
from thinklab.rules.base import Check, Rule, in_tokens, label_with_options, quoted, register
from thinklab.rules.policy import Counting, Policy
from thinklab.rules.settings import SettingsRule, checked_settings

Ids = tuple[int, ...]
QWEN_SENTENCE = (
    "\n\nConsidering the limited time by the user, I have to give the solution based on the thinking directly now."
)
CUTS_AT_LAST = "At the budget the thinking is closed, if the model has not done so"
_CLOSES = "at the budget the thinking is closed, and the model goes on to its response"


def text_or_ids(name: str, sequence: Any) -> str | Ids:
    return nonempty_text(name, sequence) if isinstance(sequence, str) else tuple(token_ids(name, sequence, 2**31))


def share_of_budget(name: str, value: Any) -> float:
    if not 0 <= (share := real_number(name, value)) <= 1:
        raise InputError(f"{name} is a share of the thinking budget, from 0 to 1, not {value!r}", name)
    return share


def tokens_in_share(share: float, budget: int) -> int:
    return math.floor(Fraction(str(share)) * budget)  # in floating point, 0.7 * 90 is less than 63


def _waits(name: str, value: Any) -> int | tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return whole_number(name, value, 1)
    return tuple(whole_number(name, count, 0) for count in checked_settings(name, value))


def _flag(_name: str, value: Any) -> bool:
    return bool(value)


class Injection(Rule):
    """At the budget a sequence closes the thinking, and the model goes on to its response.

    The sequence is the user's `inject`, or else a sentence and the marker, or else the model's own closing.
    """

    summary = _CLOSES
    options: ClassVar[Mapping[str, Check]] = {"stop_sentence": nonempty_text, "inject": text_or_ids}
    baseline_rank = 2
    counting: Counting = Counting()
    takes_closing: ClassVar[bool] = True  # without a sentence it injects the model's closing, and not the bare marker
    default_sentence: ClassVar[str] = ""
    around_marker: ClassVar[tuple[str, str]] = ("", "")  # white space that always goes with the marker

    def _set(self, label: str | None, arguments: Json, **derived: Any) -> None:
        if arguments.get("inject") and (others := arguments.keys() & {"stop_sentence", "line_break"}):
            raise InputError(f"inject is the whole sequence: write the {min(others)} into it, or give only one", "rule")
        if arguments.get("count_prompt"):
            derived["counting"] = replace(self.counting, counts_prompt=True)
        super()._set(label, arguments, **derived)

    def option_phrase(self, name: str, value: Any) -> str:
        match name:
            case "inject":
                return _sequence_in_words(value)
            case "stop_sentence":
                return f"{quoted(value)} before the marker"
            case "line_break":
                return "a line break"
            case "count_prompt":
                return "the prompt counted"
        return super().option_phrase(name, value)

    def injected_text(self, marker: str) -> str | None:
        if self.inject is not None:
            return self.inject if isinstance(self.inject, str) else None
        line_break = "\n" if self.line_break else ""
        return self._sentence + line_break + marker + self.around_marker[1]

    def policy(self, free: Policy, thinking: int | None, state: PromptState) -> Policy:
        markers, counting = free.markers, self.counting
        assert markers is not None
        sentence_tokens, inject = self._sequence(free, markers)
        keep = thinking
        if keep is not None:
            if counting.sentence_inside:
                keep -= sentence_tokens
            if counting.counts_prompt and not counting.scans:  # the trace does the scanning
                keep -= state.inside
            keep = min(max(keep, 0), free.max_tokens)
        replaces_eos = counting.limit_operator and (thinking is not None or bool(free.on_eos))
        return replace(
            free,
            keep=keep,
            counts_opener=counting.counts_opener,
            scans=counting.scans,
            postpone=_to_end_of_character if counting.whole_characters else None,
            close_wins_tie=counting.limit_operator or inject == markers.end.ids,
            inject=inject,
            on_eos=inject if replaces_eos else free.on_eos,
            by_operator=counting.limit_operator and inject == markers.inject and markers.end.id is not None,
        )

    @property
    def _sentence(self) -> str:
        return (self.stop_sentence or self.default_sentence) + self.around_marker[0]

    def _sequence(self, free: Policy, markers: Markers) -> tuple[int, Ids]:
        """How many of the injected tokens are a sentence before the marker, and all of the tokens."""
        if self.inject is not None:
            ids = self._given_sequence(free, markers.end.text)
            marker_span = markers.end.find(list(ids))
            return marker_span[0] if marker_span else len(ids), ids
        if self.takes_closing and self.stop_sentence is None:
            return 0, self._models_closing(free, markers)
        encode, after = free.vocabulary.encode_fragment, self.around_marker[1]
        sentence = thinking_ids("think_stop_sentence", self._sentence, free) if self._sentence else ()
        line_break = encode("\n") if self.line_break else ()
        return len(sentence), sentence + line_break + markers.end.ids + (encode(after) if after else ())

    def _models_closing(self, free: Policy, markers: Markers) -> Ids:
        """As much of the model's own sequence as the rule's server can inject."""
        if not self.counting.marker_last:
            return markers.inject
        before, marker, after = free.vocabulary.decode(markers.inject).partition(markers.end.text)
        if not marker:
            return markers.end.ids
        return markers.closed_with((before, ""), free.vocabulary).inject if after else markers.inject

    def _given_sequence(self, free: Policy, marker: str) -> Ids:
        """The ids of `inject`, if the rule's server could be set to inject them."""
        if isinstance(self.inject, str):
            ids = free.vocabulary.encode_fragment(self.inject)
        else:
            ids = tuple(token_ids("inject", self.inject, len(free.vocabulary)))
        if set(ids) & set(free.eos):
            raise InputError("inject must not hold an EOS token", "inject")
        text = free.vocabulary.decode(ids)
        if not self.counting.allows(text, marker):
            where = ", at its end" if self.counting.marker_last else ""
            message = f"for the {self.kind} rule, inject={text!r} must hold the closing marker {marker!r} once{where}"
            raise InputError(message, "inject")
        return ids


@register
class OperatorRule(Injection):
    """FastDeploy's limit operator. With `grace` the cut waits for the end of a line, as in NVIDIA's budget control."""

    kind, method, noun = "operator", Method.BUDGET_FIELD, "hard cut"
    summary = f"{_CLOSES}, as in FastDeploy"
    options: ClassVar = {**Injection.options, "grace": partial(whole_number, least=0)}
    counting = Counting(limit_operator=True)

    def _set(self, label: str | None, arguments: Json, **derived: Any) -> None:
        if "grace" in arguments:  # FastDeploy has no field for it
            summary = f"the cut waits up to {in_tokens(arguments['grace'])} past the budget for the end of a line"
            derived |= {"method": Method.NAMED_RULE, "baseline_rank": 1, "summary": summary}
        super()._set(label, arguments, **derived)

    def option_phrase(self, name: str, value: Any) -> str:
        return f"a grace of {in_tokens(value)}" if name == "grace" else super().option_phrase(name, value)

    def policy(self, free: Policy, thinking: int | None, state: PromptState) -> Policy:
        policy = super().policy(free, thinking, state)
        if thinking is None or self.grace is None:
            return policy
        return replace(policy, postpone=_to_end_of_line, grace=self.grace, by_operator=False)


@register
class ProcessorRule(Injection):
    """FastDeploy's logits processor."""

    kind, method, noun = "processor", Method.BUDGET_FIELD, "logits processor's cut"
    summary = f"{_CLOSES}, as in FastDeploy"
    options: ClassVar = {**Injection.options, "line_break": _flag, "count_prompt": _flag}
    counting = Counting(counts_opener=False, sentence_inside=True, marker_last=True)
    takes_closing = False

    def policy(self, free: Policy, thinking: int | None, state: PromptState) -> Policy:
        return replace(super().policy(free, thinking, state), sampled_close=True)


@register
class VllmRule(Injection):
    kind, method, noun = "vllm", Method.BUDGET_FIELD, "vLLM's cut"
    summary = f"{_CLOSES}, as in vLLM"
    counting = Counting(counts_opener=False, counts_prompt=True, scans=True, marker_last=True)


@register
class SglangRule(Injection):
    kind, method, noun = "sglang", Method.BUDGET_FIELD, "SGLang's cut"
    summary = f"{_CLOSES}, as in SGLang"
    options: ClassVar = {}
    counting = Counting(marker_only=True)
    takes_closing = False


@register
class LlamaCppRule(Injection):
    kind, method, noun = "llamacpp", Method.BUDGET_FIELD, "llama.cpp's cut"
    summary = f"{_CLOSES}, as in llama.cpp"
    counting = Counting(counts_opener=False, counts_prompt=True, whole_characters=True, marker_last=True)

    def as_served(self, marker: str, *, xml_tool_calls: bool, message: str | None) -> Self:
        # Under a template like Qwen3.5's, llama.cpp puts a line break between a request's message and the marker.
        ending = "\n</think>" if xml_tool_calls and marker == "</think>" else marker
        if message is None and ending != marker:
            message = self.stop_sentence
        return self if message is None else self.injecting(message + ending)


@register
class QwenRule(Injection):
    """Qwen's documented recipe: a first call stops at the budget, and a second goes on after an early-stop sentence."""

    kind, method, noun = "qwen", Method.TWO_CALLS, "Qwen's early stop"
    takes_closing = False
    default_sentence, around_marker = QWEN_SENTENCE, ("\n", "\n\n")

    def cell_request(self, *args: Any, **kwargs: Any) -> CellRequest:
        request = super().cell_request(*args, **kwargs)
        return replace(request, stop_sentence=None, inject=self.inject or self.injected_text(request.marker))


@register
class WaitRule(SettingsRule, Injection):
    """The budget forcing of s1: it also turns down a close that comes before the budget, so the model thinks on."""

    kind, method, noun = "wait", Method.BUDGET_FIELD, "budget forcing"
    summary = f"{_CLOSES}. If the model stops thinking sooner, it is told to think on"
    options: ClassVar = {**Injection.options, "waits": _waits, "wait_text": nonempty_text}
    counting = OperatorRule.counting
    always_acts, baseline_rank, ordered_settings = True, 0, True
    settings_argument, setting_noun = "waits", "number of waits"
    setting_phrase = "the number of waits set to {setting} ({rule})"

    def _default_label(self, options: Json) -> str:
        if not isinstance(options.get("waits"), tuple):
            return super()._default_label(options)
        # Without the numbers, so that a later call can add more to the curve.
        return label_with_options("waits", {name: value for name, value in options.items() if name != "waits"})

    def setting_tick(self, setting: str) -> str:
        return "1 wait" if setting == "1" else f"{setting} waits"

    def option_phrase(self, name: str, value: Any) -> str:
        if name == "waits":
            return "" if isinstance(value, tuple) else self.setting_tick(str(value))
        return quoted(value) if name == "wait_text" else super().option_phrase(name, value)

    def policy(self, free: Policy, thinking: int | None, state: PromptState) -> Policy:
        policy = super().policy(free, thinking, state)
        wait_ids = thinking_ids("wait_text", self.wait_text or "Wait", free)
        waits = self.waits[0] if isinstance(self.waits, tuple) else self.waits or 2
        return replace(policy, waits=waits, wait_ids=wait_ids, by_operator=False)


def _sequence_in_words(sequence: str | Ids) -> str:
    if not isinstance(sequence, str):
        return f"the token ids {', '.join(map(str, sequence))}"
    parts = re.fullmatch(r"(\n*)(?:<[^<>]+>|\[[^][]+\])(\n*)", sequence)
    if parts is None:
        return quoted(sequence)
    sides = zip(map(len, parts.groups()), ("before", "after"), strict=True)
    breaks = [f"{count} line break{'s' if count > 1 else ''} {side}" for count, side in sides if count]
    return f"{' and '.join(breaks)} the marker" if breaks else "the bare marker"


def thinking_ids(name: str, text: str, policy: Policy) -> Ids:
    """The ids of the option `name`, a text that is injected into the thinking and must not end it."""
    assert policy.markers is not None
    ids, marker = policy.vocabulary.encode_fragment(text), policy.markers.end.text
    if marker in text or set(ids) & set(policy.eos):
        raise InputError(f"{name} must hold neither the closing marker {marker!r} nor an EOS token", name)
    return ids


def _to_end_of_line(policy: Policy, tokens: list[int], cut: int) -> int:
    first, latest = max(cut - 1, 0), cut + policy.grace
    pieces = policy.vocabulary.pieces(tokens[first:latest])
    return next((end for end, piece in enumerate(pieces, first + 1) if b"\n" in piece), latest)


def _to_end_of_character(policy: Policy, tokens: list[int], cut: int) -> int:
    while cut <= len(tokens):
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(b"".join(policy.vocabulary.pieces(tokens[max(cut - 3, 0) : cut])))
        pending_bytes, _ = decoder.getstate()
        if not pending_bytes:
            break
        cut += 1
    return cut
