"""`EarlyExit`: the rule that stops each sample where its own answer has settled, and the signals that say so."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from thinklab.budgets.checks import nonempty_text, whole_number
from thinklab.budgets.mechanisms import EXITING, Mechanism
from thinklab.budgets.rules import OwnRule, Rule
from thinklab.budgets.settings import checked_settings, joined_settings, ranked, setting_text
from thinklab.errors import InputError

FUNCTION = "function"  # all that a run stores of a user's own signal
_DEFAULTS = {"every": 128, "probe": None, "probe_tokens": 16, "inject": None, "answer_kind": None}


@dataclass(frozen=True)
class Probe:
    """What the model answered when it was asked in the middle of its thinking.

    Attributes:
        position: The thinking tokens before the probe.
        answer: The answer as a grader reads it, or None if the probe held no whole one.
        confidence: The geometric mean of the probabilities of its tokens. NaN if the server gives none.
        tokens: How many tokens it decoded.
        text: Their text.
        thinking: The thinking up to the probe.
    """

    position: int
    answer: str | None
    confidence: float
    tokens: int
    text: str
    _spell: Callable[[int], str] | None = field(default=None, repr=False, compare=False)

    @property
    def thinking(self) -> str:
        """The thinking up to the probe."""
        return self._spell(self.position) if self._spell else ""  # only on demand, since few signals read it


Signal = Callable[[Sequence[Probe], Any], Any]


def _agree(probes: Sequence[Probe], count: int) -> bool:
    answers = {probe.answer for probe in probes[-count:]}
    return len(probes) >= count and len(answers) == 1 and None not in answers


def _is_confident(probes: Sequence[Probe], least: float) -> bool:
    return probes[-1].answer is not None and probes[-1].confidence >= least


_SIGNALS: dict[str, Signal] = {"agreement": _agree, "confidence": _is_confident}


@dataclass(frozen=True, init=False, repr=False)
class EarlyExit(OwnRule):
    r"""Stops each sample's thinking where its answer has settled. Each setting is a cell, for each thinking budget.

    After each `every` thinking tokens, a probe closes the thinking on a fork and asks for the answer. At the first
    probe where the signal holds, the thinking is cut as the "operator" rule would cut it. The thinking budget still
    caps it. The probes' tokens count in every cost.

    Args:
        signal: "agreement" exits once the last k probes have the same answer, and "confidence" once an answer's
            confidence is at least p. A function `(probes, setting)` exits once it returns true. Each probe so far has
            a `position`, an `answer`, a `confidence` and the `thinking` up to it.
        settings: The values of k, of p, or of the function's second argument.
        every: The thinking tokens between two probes.
        probe: The text that a probe appends. The default closes the thinking, and opens an answer of the problem's
            kind.
        probe_tokens: The most tokens that a probe decodes. It stops sooner once it holds a whole answer.
        label: The rule's name in tables and charts. The default names the signal and the options.
        inject: The sequence to inject at the exit, as in `Rule`.
        answer_kind: The kind of answer that a probe asks for, such as "choice". In a sweep the default is the problem's
            kind. In a single request it is the kind whose usual instruction is in the prompt, or else "math".

    Example:
        rules = ["operator", tl.EarlyExit("confidence", settings=[0.9, 0.99], every=16)]
        tl.sweep(model, data, thinking=[32, None], rules=rules)
    """

    signal: str | Signal
    values: tuple[Any, ...]  # the settings as they were given
    every: int
    probe: str | None
    probe_tokens: int
    answer_kind: str | None

    def __init__(
        self,
        signal: str | Signal,
        settings: Iterable[Any] | Any,
        every: int = 128,
        probe: str | None = None,
        probe_tokens: int = 16,
        label: str | None = None,
        *,
        inject: str | Sequence[int] | None = None,
        answer_kind: str | None = None,
    ) -> None:
        if not callable(signal) and signal not in (*_SIGNALS, FUNCTION):
            raise InputError(f"signal must be 'agreement', 'confidence' or a function, not {signal!r}", "signal")
        values = checked_settings("settings", settings, "tl.EarlyExit('agreement', settings=[2, 3])")
        options = {
            "every": whole_number("every", every, 1, 2**31 - 1),
            "probe": None if probe is None else nonempty_text("probe", probe),
            "probe_tokens": whole_number("probe_tokens", probe_tokens, 1, 2**16),
            "inject": Rule("operator", inject=inject).inject,
            "answer_kind": None if answer_kind is None else nonempty_text("answer_kind", answer_kind),
        }
        if label is None:
            name = signal if isinstance(signal, str) else getattr(signal, "__name__", "").strip("<>") or FUNCTION
            given = ", ".join(f"{option}={value!r}" for option, value in options.items() if value != _DEFAULTS[option])
            label = f"{name} exit" + f"({given})" * bool(given)
        values = tuple(_checked(signal, value) for value in values)
        self._set("early_exit", label, signal=signal, values=values, **options)

    @property
    def mechanism(self) -> Mechanism:
        """What this kind of rule does."""
        return EXITING

    @property
    def settings(self) -> tuple[str | None, ...]:
        """The settings as texts, from the earliest exit to the latest."""
        return tuple(ranked(map(setting_text, self.values)))

    @property
    def early_exit(self) -> "EarlyExit":
        # The rule itself, for code that must run its probes.
        return self

    @property
    def is_built_in(self) -> bool:
        # A request can name it.
        return isinstance(self.signal, str) and self.signal in _SIGNALS

    @property
    def needs_logprobs(self) -> bool:
        # A function may do without them.
        return self.signal == "confidence"

    def check_request(self) -> None:
        # Refuses a rule that cannot decide one output.
        if self.signal == FUNCTION:
            message = f"a run does not store the function of the rule {self.label!r}: give it again in a tl.EarlyExit"
            raise InputError(message, "rule")
        if len(self.values) > 1:
            raise InputError(f"one request has one setting: give settings={self.values[0]!r}, or use tl.sweep", "rule")

    def exits(self, probes: Sequence[Probe]) -> bool:
        # Whether the thinking ends at the last of these probes.
        [setting] = self.values
        if isinstance(self.signal, str):
            return bool(_SIGNALS[self.signal](probes, setting))
        try:
            return bool(self.signal(list(probes), setting))
        except Exception as error:
            where = f"with the setting {setting!r}, at {probes[-1]}"
            raise InputError(f"the function of the rule {self.label!r} raised {error!r} {where}", "rule") from error

    def changed(self, **arguments: Any) -> "EarlyExit":
        # The rule with other arguments.
        kept: dict[str, Any] = self.to_json() | {"signal": self.signal} | arguments
        return EarlyExit(**{name: value for name, value in kept.items() if name != "kind"})

    def at(self, setting: str | None) -> "EarlyExit":
        return self.changed(settings=[value for value in self.values if setting_text(value) == setting])

    def joined(self, later: Rule) -> Rule | None:
        alike = {"settings": None}
        if not isinstance(later, EarlyExit) or self.to_json() | alike != later.to_json() | alike:
            return None
        values = joined_settings(self.values, later.values)
        return None if values is None else later.changed(settings=values)

    def injecting(self, sequence: str | Sequence[int], label: str | None = None) -> "EarlyExit":
        r"""This rule with another sequence to inject at the exit.

        Args:
            sequence: All that is injected, as text or token ids.
            label: The new rule's name.

        Example:
            tl.EarlyExit("agreement", 2).injecting(" That settles it.\n</think>\n\n")
        """
        return self.changed(inject=sequence, label=label)

    def to_json(self) -> dict[str, Any]:
        """The rule as plain JSON, which `rules=`, `--rules` and a request's `rule` take too. It holds no function.

        Example:
            tl.EarlyExit("agreement", settings=[2, 3]).to_json()
        """
        signal = self.signal if isinstance(self.signal, str) else FUNCTION
        options = {name: value for name in _DEFAULTS if (value := getattr(self, name)) is not None}
        return {"kind": self.kind, "signal": signal, "settings": list(self.values), **options, "label": self.label}


def _checked(signal: str | Signal, value: Any) -> Any:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if signal == "agreement":
        if not (is_number and (isinstance(value, Integral) or value.is_integer()) and value >= 1):
            raise InputError(f"a setting of agreement is a number of probes, such as 2, not {value!r}", "settings")
        return int(value)
    if signal == "confidence" and not (is_number and 0 <= value <= 1):
        raise InputError(f"a setting of confidence is a probability from 0 to 1, not {value!r}", "settings")
    return value
