"""Keeps the rows of two different functions from standing under one early exit's label."""

from collections.abc import Iterable

from thinklab.budgets.rules import Rule
from thinklab.errors import InputError
from thinklab.grading.identity import BUILT_IN, Identity, values_of
from thinklab.runs.settings import Settings


def with_signals(settings: Settings, rules: Iterable[Rule]) -> Settings:
    """With what each function reads. Refuses one that differs from the function that its label had before."""
    signals = dict(settings.signals)
    for label, now in _identities(rules).items():
        if changed := Identity.of(signals.setdefault(label, now._asdict())).differences(now):
            what = "its code" if "grader" in changed else changed[0]
            raise InputError(
                f"the run's rows may be of another function under the label {label!r} ({what} is not known to be the "
                "same). Give this one a new label=. It reuses the stored trunks and probes",
                "rules",
            )
    return settings.updated(signals=signals) if signals else settings


def without_own_state(settings: Settings, rules: Iterable[Rule]) -> Settings:
    """What a function changed while it ran, such as a counter, does not make it another function."""
    signals = dict(settings.signals)
    for label, now in _identities(rules).items():
        stored = Identity.of(signals[label])
        signals[label] = stored.without(stored.differences(now))._asdict()
    return settings.updated(signals=signals) if signals else settings


def _identities(rules: Iterable[Rule]) -> dict[str, Identity]:
    functions = {rule.label: rule.early_exit.signal for rule in rules if rule.early_exit}
    return {
        label: Identity.new(label, {name: digest for name, digest in values_of(function).items() if name != BUILT_IN})
        for label, function in functions.items()
        if callable(function)
    }
