"""Text that a reader may copy into a request, and that must therefore come back unchanged."""

from __future__ import annotations

from typing import NamedTuple

from thinklab.runs.notes import exact_json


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
