"""`EarlyExit`: the rule that stops each sample where its own answer has settled, and the signals that say so."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar

from thinklab.chat.markers import PromptState
from thinklab.core.checks import nonempty_text, whole_number
from thinklab.errors import InputError
from thinklab.rules.base import in_tokens, label_with_options, quoted, register
from thinklab.rules.injection import Injection, OperatorRule, text_or_ids
from thinklab.rules.policy import Policy, Probe, Probing
from thinklab.rules.settings import SettingsRule, checked_settings

Signal = Callable[[Sequence[Probe], Any], Any]
FUNCTION = "function"  # all that a run stores of a user's own signal
LOOP = "loop"
_DEFAULTS = {"every": 128, "probe_tokens": 16}


@register
class EarlyExit(SettingsRule, Injection):
    r"""Stops each sample's thinking where its answer has settled. Each setting is a cell, for each thinking budget.

    After each `every` thinking tokens, a probe closes the thinking on a fork and asks for the answer. At the first
    probe where the signal holds, the thinking is cut as the "operator" rule would cut it. The thinking budget still
    caps it. The probes' tokens count in every cost.

    Args:
        signal: "agreement" exits once the last k probes have the same answer, and "confidence" once an answer's
            confidence is at least p. "loop" exits where the thinking has begun to repeat itself, and takes no probes.
            A function `(probes, setting)` exits once it returns true. It gets each `Probe` so far.
        settings: The values of k, of p, or of the function's second argument, which is None without any.
        every: The thinking tokens between two probes.
        probe: The text that a probe appends. The default closes the thinking, and opens an answer of the problem's
            kind.
        probe_tokens: The most tokens that a probe decodes. It stops sooner once it holds a whole answer. With 0 the
            model is not asked, which costs nothing: the function reads the probes' `thinking`, `logprobs` and
            `entropies`.
        label: The rule's name in tables and charts. The default names the signal and the options.
        inject: The sequence to inject at the exit, as in `Rule`.
        answer_kind: The kind of answer that a probe asks for, such as "choice". In a sweep the default is the problem's
            kind. In a single request it is the kind whose usual instruction is in the prompt, or else "math".

    Example:
        rules = ["operator", tl.EarlyExit("confidence", settings=[0.9, 0.99], every=16)]
        tl.sweep(model, data, thinking=[32, None], rules=rules)
    """

    kind = "early_exit"
    summary = "an early exit, which stops the thinking once the answer has settled"
    setting_phrase = "thinking stopped early ({both})"
    options: ClassVar = {"inject": text_or_ids}
    counting = OperatorRule.counting
    always_acts, baseline_rank = True, 0

    signal: str | Signal
    probing: Probing
    _unusual: dict[str, Any]  # the options that are not at their defaults

    def __init__(
        self,
        signal: str | Signal,
        settings: Iterable[Any] | Any = None,
        every: int = 128,
        probe: str | None = None,
        probe_tokens: int = 16,
        label: str | None = None,
        *,
        inject: str | Sequence[int] | None = None,
        answer_kind: str | None = None,
    ) -> None:
        if not callable(signal) and signal not in ("agreement", "confidence", LOOP, FUNCTION):
            message = f"signal must be 'agreement', 'confidence', 'loop' or a function, not {signal!r}"
            raise InputError(message, "signal")
        reads_answers = signal in ("agreement", "confidence")
        values = None
        if settings is not None or reads_answers:
            values = tuple(_checked_setting(signal, value) for value in checked_settings("settings", settings))
        defaults = _DEFAULTS
        if signal == LOOP:
            if probe_tokens not in (0, _DEFAULTS["probe_tokens"]):
                raise InputError("the loop signal takes no probes, so leave out probe_tokens", "probe_tokens")
            probe_tokens, defaults = 0, _DEFAULTS | {"probe_tokens": 0}
        options: dict[str, Any] = {
            "every": whole_number("every", every, 1, 2**31 - 1),
            "probe": None if probe is None else nonempty_text("probe", probe),
            "probe_tokens": whole_number("probe_tokens", probe_tokens, 1 if reads_answers else 0, 2**16),
            "inject": None if inject is None else text_or_ids("inject", inject),
            "answer_kind": None if answer_kind is None else nonempty_text("answer_kind", answer_kind),
        }
        if not probe_tokens and (probe or answer_kind):
            raise InputError("this exit takes no probes, so leave out probe and answer_kind", "probe")
        unusual = {option: value for option, value in options.items() if value != defaults.get(option)}
        name = signal if isinstance(signal, str) else getattr(signal, "__name__", "").strip("<>") or FUNCTION
        label = label_with_options(f"{name} exit", unusual) if label is None else nonempty_text("label", label)
        probing = Probing(
            every=options["every"],
            text=probe,
            max_tokens=options["probe_tokens"],
            answer_kind=answer_kind,
            exits=partial(_exits, signal, values and values[0], label),
            needs_logprobs=signal == "confidence",
            needs_function=callable(signal) or signal == FUNCTION,
            function=signal if callable(signal) else None,
        )
        arguments = {"signal": signal, "settings": values, **options}
        words = {"noun": label.removesuffix(label_with_options("", unusual)), "_unusual": unusual}
        if not reads_answers:
            when = "begins to repeat itself" if signal == LOOP else "meets a condition of the user's"
            words["summary"] = f"an early exit, which stops the thinking once it {when}"
        self._set(label, arguments, probing=probing, ordered_settings=not probing.needs_function, **words)

    def policy(self, free: Policy, thinking: int | None, state: PromptState) -> Policy:
        policy = super().policy(free, thinking, state)
        return policy if self.takes_probes else replace(policy, watch=self.probing, by_operator=False)

    @property
    def _has_default_label(self) -> bool:
        return self.noun != self.label  # a stored rule has lost its function, whose name is in the label

    def option_phrases(self) -> list[str]:
        return [self.option_phrase(name, value) for name, value in self._unusual.items()]

    def option_phrase(self, name: str, value: Any) -> str:
        match name:
            case "every":
                return f"a check every {in_tokens(value)}"
            case "probe":
                return f"the probe {quoted(value)}"
            case "probe_tokens":
                return f"probes of {in_tokens(value)}" if value else "no probes"
        return super().option_phrase(name, value)

    def to_json(self) -> dict[str, Any]:
        """The rule as plain JSON. It cannot hold a function."""
        return super().to_json() | {"signal": self.signal if isinstance(self.signal, str) else FUNCTION}

    def check_request(self) -> None:
        if self.signal == FUNCTION:
            message = f"a run does not store the function of the rule {self.label!r}: give it again in a tl.EarlyExit"
            raise InputError(message, "rule")
        super().check_request()


def _exits(signal: Any, setting: Any, label: str, probes: Sequence[Probe]) -> bool:
    if signal == "agreement":
        answers = {probe.answer for probe in probes[-setting:]}
        return len(probes) >= setting and len(answers) == 1 and None not in answers
    if signal == "confidence":
        return probes[-1].answer is not None and probes[-1].confidence >= setting
    if signal == LOOP:
        return probes[-1].looping
    try:
        return bool(signal(list(probes), setting))
    except Exception as error:
        where = f"with the setting {setting!r}, at {probes[-1]}"
        raise InputError(f"the function of the rule {label!r} raised {error!r} {where}", "rule") from error


def _checked_setting(signal: str | Signal, value: Any) -> Any:
    if signal == LOOP:
        raise InputError("the loop signal has no settings: leave them out", "settings")
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if signal == "agreement":
        if not (is_number and (isinstance(value, Integral) or value.is_integer()) and value >= 1):
            raise InputError(f"a setting of agreement is a number of probes, such as 2, not {value!r}", "settings")
        return int(value)
    if signal == "confidence" and not (is_number and 0 <= value <= 1):
        raise InputError(f"a setting of confidence is a probability from 0 to 1, not {value!r}", "settings")
    return value
