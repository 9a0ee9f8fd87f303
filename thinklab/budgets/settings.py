"""A rule's settings, such as levels of effort, as the texts that tables hold."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

from thinklab.errors import InputError

_USUAL_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def setting_text(value: Any) -> str:
    """The same text for a value and for what pandas reads of it in a CSV file, where 2 may come back as 2.0."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value) if isinstance(value, bool) else str(value)


def checked_settings(name: str, given: Any, example: str) -> tuple[Any, ...]:
    """One setting or several, for the argument `name`, which is a plural."""
    noun, several = name.removesuffix("s"), isinstance(given, Iterable) and not isinstance(given, str | bytes | dict)
    given = sorted(given, key=str) if isinstance(given, set | frozenset) else given if several else [given]
    values = tuple(value.item() if hasattr(value, "item") else value for value in given)
    for value in values:
        if not (value.strip() if isinstance(value, str) else isinstance(value, Real) and math.isfinite(value)):
            hint = ". For the model's default, add the rule 'operator' with an unlimited budget" * (value is None)
            raise InputError(f"a {noun} is a text, a number or a boolean, not {value!r}{hint}", name)
    texts = list(map(setting_text, values))
    if not texts:
        raise InputError(f"give at least one {noun}, as in {example}", name)
    if repeated := [text for text in texts if texts.count(text) > 1]:
        raise InputError(f"the {noun} {repeated[0]!r} is repeated: give each once", name)
    return values


def joined_settings(earlier: Iterable[Any], later: Iterable[Any]) -> list[Any] | None:
    """The settings of two calls. None if two that differ have the same text, such as 1 and "1"."""
    old, new = ({setting_text(value): value for value in values} for values in (earlier, later))
    if any(old[text] != new[text] for text in old.keys() & new.keys()):
        return None
    return list((new if old.keys() <= new.keys() else old | new).values())


def ranked(settings: Iterable[str]) -> list[str]:
    """From the least effort to the most: by name or by number where all have one, and otherwise as they are listed."""
    settings = list(settings)
    with suppress(ValueError):
        return sorted(settings, key=lambda text: _USUAL_LEVELS.index(text.lower()))
    with suppress(ValueError):
        if min(map(float, settings)) >= 0:  # -1 often stands for no limit
            return sorted(settings, key=float)
    return settings
