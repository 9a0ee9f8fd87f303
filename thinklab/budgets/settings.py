"""A rule's settings, such as levels of effort, as the texts that tables hold."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

_USUAL_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def setting_text(value: Any) -> str:
    """The same text for a value and for what pandas reads of it in a CSV file, where 2 may come back as 2.0."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value) if isinstance(value, bool) else str(value)


def ranked(settings: Iterable[str]) -> list[str]:
    """From the least effort to the most: by name or by number where all have one, and otherwise as they are listed."""
    settings = list(settings)
    for rank in (lambda text: _USUAL_LEVELS.index(text.lower()), float):
        with suppress(ValueError):
            return sorted(settings, key=rank)
    return settings
