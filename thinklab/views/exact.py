"""Text that a reader may copy into a request, and that must therefore come back unchanged."""

from __future__ import annotations

import json
from typing import Any, NamedTuple


class Exact(NamedTuple):
    """A text under its label. It holds only printable characters and line breaks."""

    label: str
    text: str

    @classmethod
    def of(cls, label: str, text: str) -> Exact:
        """As JSON if a reader could not see all of it, or could not tell where it ends."""
        if text and text == text.strip() and text.replace("\n", "").isprintable():
            return cls(label, text)
        return cls(f"{label} (as JSON)".lstrip(), exact_json(text))


def exact_json(value: Any, indent: int | None = None) -> str:
    """Readable in any script, with escapes only for what cannot be seen."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return "".join(
        each if each.isprintable() or each == "\n" else json.dumps(each)[1:-1].replace("\x7f", r"\u007f")
        for each in text
    )
