"""Single values of a source: keeping answers as they were written, and typing metadata."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from thinklab.datasets.problems import Scalar
from thinklab.datasets.tables import is_blank

MAX_METADATA_CHARACTERS = 200
_NUMBER = re.compile(r"0|-?[1-9]\d{0,14}|-?(?:0|[1-9]\d{0,14})\.\d{1,15}")


class Written(float):
    """A number that remembers its spelling, so that the answer 1.10 does not become 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(frozen=True)
class Spoiled:
    """A spreadsheet cell that no longer holds what was typed. It will do as metadata, but not as an answer."""

    text: str
    cause: str


def as_text(value: Any) -> str:
    """Return a question, answer or id as text, or raise ValueError with the end of a sentence about it."""
    if isinstance(value, str) and value.isascii() and value.strip():
        return value
    if isinstance(value, list) and len(value) == 1:
        [value] = value
        if isinstance(value, dict) and value.get("role") == "user":
            value = value.get("content")
    if is_blank(value) or value == []:
        raise ValueError("is missing. Fill it in, or remove the row")
    if isinstance(value, Spoiled):
        raise ValueError(value.cause)
    if isinstance(value, Written):
        return value.text
    if isinstance(value, float):  # pandas makes 18.0 of 18
        return str(int(value)) if value.is_integer() and abs(value) < 1e16 else repr(value)
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"is a {type(value).__name__} ({value!r:.60}), where one text or number is expected")
    text = str(value)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError("holds half of a Unicode surrogate pair. Repair or remove that character")
    return text


def as_metadata(column: list[Any]) -> list[Scalar] | None:
    """Return a column as JSON scalars, or None if it is empty, nested or long text such as worked solutions."""
    values = [_scalar(value) for value in column]
    present = [value for value in values if value is not None]
    texts = [value for value in present if isinstance(value, str)]
    if not present or any(isinstance(value, list | dict | bytes) for value in present):
        return None
    if any(len(text) > MAX_METADATA_CHARACTERS for text in texts):
        return None
    # One type a column, so that a level is the same number in a CSV file as in JSON.
    if all(_NUMBER.fullmatch(text) for text in texts):
        return [(float(v) if "." in v else int(v)) if isinstance(v, str) else v for v in values]
    return [value if value is None else str(value) for value in values]


def as_data(value: Any) -> Any:
    """Return a value of any size as JSON. Dates and the like become text, and bytes, such as an image's, None."""
    if value is None or type(value) in (str, int, bool):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): as_data(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(each) for each in value]
    return None if isinstance(value, bytes) else _scalar(value)


def _scalar(value: Any) -> Any:
    if is_blank(value):
        return None
    if isinstance(value, Spoiled | str):
        return value.strip() if isinstance(value, str) else value.text
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value if isinstance(value, int | list | dict | bytes) else str(value)
