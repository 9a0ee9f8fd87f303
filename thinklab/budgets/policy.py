"""A request's rule and budgets, worked out in tokens for one prompt."""

import warnings
from dataclasses import dataclass, field, replace

from thinklab.budgets.checks import token_ids
from thinklab.budgets.markers import Marker, Markers, PromptState, no_markers_error
from thinklab.budgets.request import Request
from thinklab.budgets.rules import Rule
from thinklab.budgets.turns import Turns
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.errors import InputError, ThinklabWarning

ALREADY_CLOSED = (
    "the prompt has closed its thinking block, so a thinking budget has nothing to limit. If the chat template does "
    "that by default, turn thinking on with enable_thinking in chat_template_kwargs"
)


@dataclass(frozen=True)
class Policy:
    """All that a `Trace` needs to hold an output to its budgets."""

    vocabulary: Vocabulary
    markers: Markers | None
    eos: tuple[int, ...]
    max_tokens: int
    reply_limit: int | None = None
    stop: tuple[Marker, ...] = ()
    thinks: bool = False
    opened: bool = False  # the prompt ends inside the block
    keep: int | None = None  # counted thinking tokens before the injection
    counts_opener: bool = True
    whole_characters: bool = False
    close_wins_tie: bool = True  # a close of the model's own, right at the budget, stands
    sampled_close: bool = False
    inject: tuple[int, ...] = ()
    on_eos: tuple[int, ...] = ()  # injected in place of an EOS in the thinking; with none, the EOS ends the output
    waits: int = 0
    wait_ids: tuple[int, ...] = ()
    by_operator: bool = False  # the limit operator can hold the thinking budget with no help from the host
    turns: Turns = field(default_factory=Turns)


def resolve(
    request: Request,
    state: PromptState,
    max_tokens: int,
    *,
    vocabulary: Vocabulary,
    markers: Markers | None,
    eos: tuple[int, ...],
) -> Policy:
    """The policy of `request` for a prompt in `state`. `max_tokens` already fits the context."""
    rule, budget, mechanism = request.rule, request.thinking, request.rule.mechanism
    stop = tuple(Marker(text, vocabulary, by_id=False) for text in request.stop)
    reply_limit = None if request.response is None else min(request.response, max_tokens + 1)
    plain = Policy(vocabulary, markers, eos, max_tokens, reply_limit, stop)
    if mechanism.action == "off" or state.closed:
        if budget is not None:
            warnings.warn(ALREADY_CLOSED, ThinklabWarning, stacklevel=5)
        return plain
    if markers is None:
        if budget is not None or rule.wait_count:
            raise no_markers_error("a thinking budget", "reasoning_max_tokens")
        return plain

    text_marker = markers.start is None  # such a model ends its "thinking" with EOS, so that has to close it
    policy = replace(plain, thinks=True, opened=state.opened, on_eos=markers.end.ids if text_marker else ())
    if mechanism.action == "cut":
        return policy if budget is None else replace(policy, max_tokens=min(max_tokens, budget))

    sentence, inject = _injection(rule, markers, vocabulary, eos)
    keep = budget
    if keep is not None:
        keep -= len(sentence) if mechanism.sentence_inside else 0
        keep -= state.inside if mechanism.counts_prompt or rule.count_prompt else 0
        keep = min(max(keep, 0), max_tokens)
    return replace(
        policy,
        keep=keep,
        counts_opener=mechanism.counts_opener,
        whole_characters=mechanism.whole_characters,
        close_wins_tie=mechanism.limit_operator or inject == markers.end.ids,
        sampled_close=mechanism.sampled_close,
        inject=inject,
        on_eos=inject if mechanism.limit_operator and (text_marker or budget is not None) else policy.on_eos,
        waits=rule.wait_count,
        wait_ids=_own_text("wait_text", rule.wait_text or "Wait", markers, vocabulary, eos) if rule.wait_count else (),
        by_operator=rule.kind == "operator" and inject == markers.inject and markers.end.id is not None,
    )


def as_started(rule: Rule, markers: Markers | None) -> Rule:
    """`rule` on a server that holds the budget itself, and was started with the model's `think_truncate_prompt`."""
    if rule.kind == "vllm" and markers and markers.inject != markers.end.ids:
        return rule.injecting(markers.inject, rule.label)
    return rule


def _injection(
    rule: Rule, markers: Markers, vocabulary: Vocabulary, eos: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids of the stop sentence, and of all that is injected."""
    mechanism = rule.mechanism
    if rule.inject is not None:
        ids = _own_sequence(rule, markers, vocabulary, eos)
        return ids[: found[0]] if (found := markers.end.find(list(ids))) else ids, ids
    if mechanism.limit_operator and rule.stop_sentence is None:
        return (), markers.inject
    before, after = mechanism.around_marker
    text = (rule.stop_sentence or mechanism.sentence) + before
    sentence = _own_text("think_stop_sentence", text, markers, vocabulary, eos) if text else ()
    line_break = vocabulary.encode_fragment("\n") if rule.line_break else ()
    return sentence, sentence + line_break + markers.end.ids + (vocabulary.encode_fragment(after) if after else ())


def _own_sequence(rule: Rule, markers: Markers, vocabulary: Vocabulary, eos: tuple[int, ...]) -> tuple[int, ...]:
    """The ids of `rule.inject`, if the rule's server could be set to inject them."""
    if isinstance(rule.inject, str):
        ids = vocabulary.encode_fragment(rule.inject)
    else:
        ids = tuple(token_ids("inject", rule.inject, len(vocabulary)))
    if set(ids) & set(eos):
        raise InputError("inject must not hold an EOS token", "inject")
    text, marker = vocabulary.decode(ids), markers.end.text
    # The limit operator counts the thinking as closed after any sequence. Other servers look for the marker.
    if not rule.mechanism.limit_operator and text.count(marker) != 1:
        raise InputError(f"inject={text!r} must hold the closing marker {marker!r} once", "inject")
    if rule.mechanism.marker_last and not text.endswith(marker):
        raise InputError(
            f"the {rule.kind} rule's server injects nothing after the closing marker, so inject must end with it: "
            f"give {text[: text.index(marker)] + marker!r}, or use the operator or vllm rule",
            "inject",
        )
    return ids


def _own_text(name: str, text: str, markers: Markers, vocabulary: Vocabulary, eos: tuple[int, ...]) -> tuple[int, ...]:
    ids = vocabulary.encode_fragment(text)
    if markers.end.text in text or set(ids) & set(eos):
        raise InputError(f"{name} must hold neither the closing marker {markers.end.text!r} nor an EOS token", name)
    return ids
