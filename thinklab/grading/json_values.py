"""Find the JSON value in a response, and compare values."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from thinklab.errors import InputError
from thinklab.grading.base import NO_ANSWER, Grade, Kind, Response

_FENCED = re.compile(r"^[ \t]*```[ \t]*(?:jsonc?|json5)?[ \t]*\n(.*?)\n?[ \t]*```", re.DOTALL | re.MULTILINE | re.I)
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"|[\[\]{}]')
_OPENING = re.compile(r'\{\s*(?:["\'}]|\w+\s*:|\Z)|\[\s*(?:[-\d"\[\]{]|true|false|null|\Z)')
_MOST_DIGITS = 100


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def canonical(text: str) -> str | None:
    """Return one spelling for all texts of the same JSON value, or None if the text is not JSON."""
    with suppress(ValueError, RecursionError, ArithmeticError):
        exact = {"parse_float": Decimal, "parse_int": Decimal, "parse_constant": _no_constant}
        return _spelled(json.loads(text, strict=False, **exact))  # type: ignore[arg-type]
    return None


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_spelled(key)}: {_spelled(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_spelled, value)) + "]"
    if isinstance(value, Decimal):
        if abs(value.adjusted()) > _MOST_DIGITS:
            return str(value)
        digits = f"{value:f}" if value else "0"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return json.dumps(value, ensure_ascii=False)


def stated_json(text: str) -> str | None:
    """Return the value that a text consists of, or else its last fenced one, unless that is broken."""
    for candidate in (text, *reversed(_FENCED.findall(text))):
        if (value := canonical(candidate)) or (candidate is not text and _OPENING.match(candidate.strip())):
            return value
    return None


def find_json(text: str, truncated: bool, opener: str = "") -> str | None:
    """Return the whole response's value, or else its last fenced one, or else its last object or array.

    Among those in prose, one that begins with `opener` is preferred, so that a citation "[1]" is not the answer.
    """
    if (stated := stated_json(text)) is not None and not (
        truncated and stated == canonical(text) and text[-1].isdigit()
    ):
        return stated
    spans = list(_outermost(text))
    spans = [span for span in spans if span.startswith(opener)] or spans
    return canonical(spans[-1]) if spans else None


def _outermost(text: str) -> Iterator[str]:
    """Objects and arrays, valid or not. What lies inside a broken or unfinished one is no value of its own."""
    at = 0
    while opening := _OPENING.search(text, at):
        depth, at = 0, len(text)
        for token in _TOKEN.finditer(text, opening.start()):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if not depth:
                at = token.end()
                break
        yield text[opening.start() : at]


def _grade(response: Response, answer: str) -> Grade:
    if (gold := stated_json(answer)) is None:
        raise InputError(f"The gold of a json problem is a JSON value, not {answer[:80]!r}.", field="answer")
    found = find_json(*response, opener=gold[0] if gold[0] in "[{" else "")
    return NO_ANSWER if found is None else Grade(found == gold, found)


def _read_gold(answer: str) -> str:
    if stated_json(answer) is None:
        raise ValueError(f"{answer[:60]!r} is not valid JSON. Put double quotes around texts, or give another kind")
    return answer


JSON = Kind("{question}\nAnswer with JSON alone.", _grade, _read_gold, verbatim=True, any_gold="{}")
