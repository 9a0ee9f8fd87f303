"""A request: its fields checked, and its policy for one prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from thinklab.budgets.checks import known_fields, nonempty_text, optional_count, real_number, whole_number
from thinklab.budgets.dials import USUAL_FIELD, Effort
from thinklab.budgets.fields import nested
from thinklab.budgets.markers import Marker, Markers, PromptState, no_markers_error
from thinklab.budgets.notices import notify
from thinklab.budgets.policy import Policy
from thinklab.budgets.rules import Rule, as_rule
from thinklab.budgets.spellings import respell
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.budgets.wording import Wording
from thinklab.errors import InputError

DEFAULT_MAX_TOKENS = 32_768
FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "reasoning_max_tokens",
    "response_max_tokens",
    "enable_thinking",
    "chat_template_kwargs",
    "logits_processors_args",
    "rule",
    "stop",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "repetition_penalty",
    "logprobs",
)
_EXTRAS = ("min_p", "presence_penalty", "repetition_penalty")
_RANGES = {"top_p": (0, 1), "min_p": (0, 1), "presence_penalty": (-2, 2), "repetition_penalty": (0.01, 100)}


def already_closed(markers: Markers | None) -> str:
    """Why a thinking budget has no effect on a prompt."""
    if markers and (switch := markers.format.switch.on):
        return (
            "the thinking is off, as it is by default in this model's chat template, so a thinking budget has nothing "
            f"to limit. Turn it on with chat_template_kwargs={dict(switch)}"
        )
    return (
        "the prompt has closed its thinking block, so a thinking budget has nothing to limit. If the chat template "
        "does that by default, turn thinking on with enable_thinking in chat_template_kwargs"
    )


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. The other defaults change nothing.

    The penalties come first, then the temperature, top-k, top-p and min-p, as in transformers.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # taken from the logit of each token that the output holds
    repetition_penalty: float = 1.0  # shrinks the logit of each token that the prompt or the output holds

    @property
    def extras(self) -> dict[str, float]:
        """Those of `min_p` and the penalties that are on."""
        return {name: value for name in _EXTRAS if (value := getattr(self, name)) != getattr(Sampling, name)}

    def to_json(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p, **self.extras}

    def override(self, temperature: Any = None, top_k: Any = None, top_p: Any = None, **extras: Any) -> "Sampling":
        """These settings, with those that are given checked and put in their place."""
        given = {"temperature": temperature, "top_p": top_p, **extras}
        new: Any = {name: real_number(name, value) for name, value in given.items() if value is not None}
        if top_k is not None:
            new["top_k"] = max(whole_number("top_k", top_k, -1, 2**31 - 1), 0)
        merged = replace(self, **new)
        if merged.temperature < 0:
            raise InputError(f"temperature must be 0 or more, not {merged.temperature}", "temperature")
        for name, (least, most) in _RANGES.items():
            if not least <= (value := getattr(merged, name)) <= most:
                raise InputError(f"{name} must be from {least} to {most}, not {value}", name)
        for name, value in (("temperature", merged.temperature), ("top_p", merged.top_p)):
            if value and not 1e-20 <= value <= 1e20:  # the samplers work in float32
                raise InputError(f"{name}={value} is too extreme to sample with; temperature 0 is greedy", name)
        return merged if merged.top_p else replace(merged, temperature=0.0, top_p=1.0)  # FastDeploy's way to be greedy


def checked_seed(seed: Any) -> int:
    """Any 64-bit integer, signed or not, as the unsigned key of the sampler."""
    return whole_number("seed", seed, -(2**63), 2**64 - 1) % 2**64


@dataclass(frozen=True)
class Request:
    """What a request asks for, apart from its prompt and seed. A budget of None is unlimited."""

    rule: Rule = field(default_factory=lambda: Rule("operator"))
    thinking: int | None = None
    response: int | None = None
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    # A resumed sweep keeps those that it began with.
    now: datetime | None = None  # for a template that prints the date
    context: int | None = None  # if less than the model's
    message: str | None = None  # llama.cpp's field: all that it injects before its own ending
    # A level of effort under its field, whose name may have dots, as in {"reasoning.effort": "low"}.
    level: Mapping[str, Any] = field(default_factory=dict)
    logprobs: bool = False

    @property
    def wording(self) -> Wording:
        """How the request changes the prompt."""
        wording = self.rule.wording(self.thinking)
        return replace(wording, level={**self.level, **wording.level})

    def worded(self, *, by_chat: bool = False) -> "Request":
        """The request that goes with the reworded messages. A budget that the prompt states is not also held.

        Its `level` is among the template's arguments too, unless it goes `by_chat` to a server, as a field.
        """
        if not (wording := self.wording):
            return self
        arguments = {**self.template_arguments, **wording.arguments, **({} if by_chat else nested(wording.level))}
        thinking = None if self.rule.mechanism.rewords else self.thinking
        return replace(self, thinking=thinking, template_arguments=arguments, level=wording.level)


def resolve(
    request: Request,
    state: PromptState,
    max_tokens: int,
    *,
    vocabulary: Vocabulary,
    markers: Markers | None,
    eos: tuple[int, ...],
    prompt: Sequence[int] = (),
) -> Policy:
    """The policy of `request` for a prompt in `state`. `max_tokens` already fits the context."""
    rule, budget = request.rule, request.thinking
    stop = tuple(Marker(text, vocabulary, by_id=False) for text in request.stop)
    reply_limit = None if request.response is None else min(request.response, max_tokens + 1)
    plain = Policy(vocabulary, markers, eos, max_tokens, reply_limit, stop, prompt)
    if not rule.thinks or state.closed:
        if budget is not None or rule.always_acts:
            notify(already_closed(markers), stacklevel=5)
        return plain
    if markers is None:
        if budget is not None or rule.always_acts:
            raise no_markers_error("a thinking budget", "reasoning_max_tokens")
        return plain
    # A model with a text marker ends its "thinking" with EOS, so that has to close it.
    free = replace(plain, thinks=True, opened=state.opened, on_eos=() if markers.start else markers.end.ids)
    return rule.mechanism.hold(rule, free, budget, state)


def parse_request(fields: Mapping[str, Any], defaults: Sampling, default_rule: str = "operator") -> Request:
    """Checks request fields, in any server's spelling. One that is None counts as absent."""
    fields, level = _take_level(fields)
    fields, by_server, message = respell(fields, FIELDS)
    given = {name: value for name, value in known_fields("the request", fields, FIELDS).items() if value is not None}
    max_tokens = _max_tokens(given)
    rule, thinking = _thinking_mechanism(given, default_rule, max_tokens)
    arguments = _template_arguments(given)
    if arguments.get("enable_thinking") is False and rule.thinks and "rule" in given and not by_server:
        raise InputError(f"enable_thinking=False leaves rule={rule.label!r} nothing to do: drop one", "enable_thinking")
    if arguments.get("enable_thinking") and not rule.thinks:
        raise InputError("rule='off' and enable_thinking=True contradict each other: drop one", "enable_thinking")

    request = Request(
        rule=Rule("off") if arguments.get("enable_thinking") is False else rule,
        thinking=thinking,
        response=optional_count("response_max_tokens", given.get("response_max_tokens"), 1),
        max_tokens=max_tokens,
        sampling=defaults.override(**{name: given.get(name) for name in vars(defaults)}),
        stop=_stop_strings(given.get("stop", ())),
        template_arguments=arguments,
        message=message,
        level=level,
        logprobs=_flag("logprobs", given.get("logprobs", False)),
    )
    _check_dials(request)
    if not request.rule.thinks and thinking is not None:
        _warn("thinking is off, so the thinking budget has nothing to limit")
        return replace(request, thinking=None)
    if thinking is not None and max_tokens is not None and thinking > max_tokens and not rule.mechanism.rewords:
        name = "reasoning_max_tokens" if "reasoning_max_tokens" in given else "thinking_budget"
        _warn(f"{name}={thinking} is above max_tokens={max_tokens}, and is clipped to it")
    return request


def _take_level(fields: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """OpenAI's field for a level. Its "none" stays among the fields, since that turns the thinking off."""
    if (level := fields.get(USUAL_FIELD)) in (None, "none"):
        return fields, {}
    others = {name: value for name, value in fields.items() if name != USUAL_FIELD}
    return others, Effort(nonempty_text(USUAL_FIELD, level)).wording(None).level


def _check_dials(request: Request) -> None:
    rule = request.rule
    if rule.thinks and not rule.mechanism.budgeted and request.thinking is not None:
        raise InputError(
            f"rule={rule.label!r} cuts nothing, so it takes no thinking budget. For a level and a budget together, "
            "give the level in chat_template_kwargs",
            "reasoning_max_tokens",
        )
    wording, given = rule.wording(request.thinking), dict(request.template_arguments)
    for name, value in (*request.level.items(), *wording.level.items(), *wording.arguments.items()):
        if given.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, as {given[name]!r} and as {value!r}: give one", name)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}", name)
    return value


def _warn(message: str) -> None:
    notify(message, stacklevel=4)


def _max_tokens(given: dict[str, Any]) -> int | None:
    values = {whole_number(name, given[name], 1) for name in ("max_tokens", "max_completion_tokens") if name in given}
    if len(values) > 1:
        raise InputError("max_tokens and max_completion_tokens name one limit but differ: give one", "max_tokens")
    return values.pop() if values else None


def _thinking_mechanism(given: dict[str, Any], default_rule: str, max_tokens: int | None) -> tuple[Rule, int | None]:
    rule = as_rule(given.get("rule", default_rule))
    thinking = optional_count("reasoning_max_tokens", given.get("reasoning_max_tokens"), 0)
    name = "logits_processors_args"
    arguments = known_fields(name, given.get(name, {}), ("thinking_budget", "think_stop_sentence"))
    budget, sentence = arguments.get("thinking_budget"), arguments.get("think_stop_sentence")
    if budget is None:
        if sentence is not None:
            raise InputError(f"think_stop_sentence needs a thinking_budget beside it in {name}", "thinking_budget")
        return rule, thinking
    if thinking == max_tokens:  # it limits nothing, and only lifts FastDeploy's default budget
        thinking = None
    if thinking is not None or ("rule" in given and rule.kind != "processor"):
        other = "reasoning_max_tokens" if thinking is not None else f"rule={rule.label!r}"
        raise InputError(f"{other} and {name}.thinking_budget are two thinking mechanisms: give only one", name)
    options: dict[str, Any] = {**(rule.to_json() if "rule" in given else {}), "kind": "processor", "label": None}
    if sentence is not None and sentence != "":
        if options.get("stop_sentence", sentence) != sentence:
            raise InputError("the rule's stop sentence and think_stop_sentence differ: give one", "think_stop_sentence")
        options["stop_sentence"] = nonempty_text("think_stop_sentence", sentence)
    return Rule(**options), whole_number("thinking_budget", budget, 0)


def _template_arguments(given: dict[str, Any]) -> dict[str, Any]:
    arguments = given.get("chat_template_kwargs", {})
    if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
        raise InputError(f"chat_template_kwargs must map names to values, not {arguments!r}", "chat_template_kwargs")
    arguments = dict(arguments)
    values = [v for v in (given.get("enable_thinking"), arguments.pop("enable_thinking", None)) if v is not None]
    if not all(isinstance(value, bool) for value in values):
        raise InputError(f"enable_thinking must be true or false, not {values[0]!r}", "enable_thinking")
    if len(set(values)) > 1:
        raise InputError("enable_thinking differs from the one in chat_template_kwargs: give one", "enable_thinking")
    return arguments | ({"enable_thinking": values[0]} if values else {})


def _stop_strings(stop: Any) -> tuple[str, ...]:
    return tuple(nonempty_text("stop", text) for text in (stop if isinstance(stop, list | tuple) else [stop]))
