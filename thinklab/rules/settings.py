"""Rules with a cell for each of several settings, such as levels of effort, and those settings as texts."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import Any, ClassVar, Self

from thinklab.core.checks import distinct
from thinklab.core.fields import Json
from thinklab.errors import InputError
from thinklab.rules.base import Rule

_USUAL_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class SettingsRule(Rule):
    """A rule with a cell for each of its settings. A single request has just one of them.

    Its constructor makes them a tuple. Where that argument is anything else, it is a rule without settings.
    """

    settings_argument: ClassVar[str] = "settings"  # the constructor's name for them
    setting_noun: ClassVar[str] = "setting"

    def _set(self, label: str | None, arguments: Json, **derived: Any) -> None:
        given = arguments.get(self.settings_argument)
        settings = tuple(ranked(map(setting_text, given))) if isinstance(given, tuple) else (None,)
        super()._set(label, arguments, settings=settings, **derived)

    @property
    def _values(self) -> dict[str, Any]:
        """The settings as they were given, by their texts."""
        return {setting_text(value): value for value in self._arguments[self.settings_argument]}

    def to_json(self) -> dict[str, Any]:
        if not any(self.settings):
            return super().to_json()
        return super().to_json() | {self.settings_argument: list(self._values.values())}

    def with_setting(self, setting: str | None) -> Self:
        return self.changed(**{self.settings_argument: [self._values[str(setting)]]}) if any(self.settings) else self

    def joined(self, later: Rule) -> Rule | None:
        if not (any(self.settings) and any(later.settings)):
            return super().joined(later)
        ignored = {self.settings_argument: None}
        if not isinstance(later, SettingsRule) or self.to_json() | ignored != later.to_json() | ignored:
            return None
        old, new = self._values, later._values
        if any(old[text] != new[text] for text in old.keys() & new.keys()):  # such as 1 and "1"
            return None
        values = new if old.keys() <= new.keys() else old | new  # a later call that lists them all decides their order
        return later.changed(**{self.settings_argument: values.values()})

    def check_request(self) -> None:
        if len(self.settings) > 1:
            message = f"one request has one {self.setting_noun}: give {self.label!r} just one, or use tl.sweep"
            raise InputError(message, "rule")


def setting_text(value: Any) -> str:
    """The same text for a value and for what pandas reads of it in a CSV file, where 2 may come back as 2.0."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value) if isinstance(value, bool) else str(value)


def checked_settings(name: str, given: Any) -> tuple[Any, ...]:
    """One setting or several, for the argument `name`."""
    if isinstance(given, set | frozenset):
        given = sorted(given, key=str)
    elif isinstance(given, str | bytes | dict) or not isinstance(given, Iterable):
        given = [given]
    values = tuple(value.item() if hasattr(value, "item") else value for value in given)
    for value in values:
        if not (value.strip() if isinstance(value, str) else isinstance(value, Real) and math.isfinite(value)):
            raise InputError(f"{name} must be texts, numbers or booleans, not {value!r}", name)
    distinct(name, list(map(setting_text, values)))
    return values


def ranked(settings: Iterable[str]) -> list[str]:
    """From the least effort to the most: by name or by number where all have one, and otherwise as they are listed."""
    settings = list(settings)
    with suppress(ValueError):
        return sorted(settings, key=lambda text: _USUAL_LEVELS.index(text.lower()))
    with suppress(ValueError):
        if min(map(float, settings)) >= 0:  # -1 often stands for no limit
            return sorted(settings, key=float)
    return settings
