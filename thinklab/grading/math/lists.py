"""Answers that are several values: lists, sets and points."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

CONJUNCTION = re.compile(r",? ?(?:\\text\{,? ?(?:or|and|或者?|和) ?\}|\b(?:or|and)\b|或者?|和) ?")
_MOST_ITEMS = 100
_PUNCTUATION = re.compile(r"[(\[{]|[)\]}]|[,;、]")
_INEQUALITY = re.compile(r"[<>]|\\(?:[lg]eq?|neq?)(?:slant)?(?![a-z])")
_SET = re.compile(r"(?:[a-zA-Z] ?(?:=|\\in) ?)?\\\{(.+)\\\}")
_Item = TypeVar("_Item")


def items_of(latex: str) -> list[str]:
    r"""Return the values of a list such as `2, 2 and 5`, `\{1, 2\}` or `1 \pm \sqrt{2}`. Anything else is one value."""
    if _INEQUALITY.search(latex) and ";" not in latex:
        return [latex]
    text = re.sub(r"\\text\{ ?([,;]) ?\}", r"\1 ", CONJUNCTION.sub(", ", latex)).replace("$", "")
    if (braced := _SET.fullmatch(text)) and not re.search(r"\||:|\\mid", text):
        text = braced[1] if _split(braced[1]) else text
    items = [signed for item in _split(text) for signed in _both_signs(item)]
    if not 1 < len(items) <= _MOST_ITEMS or not all(items):
        return [latex]
    return [re.sub(r"^x_\{?\d\}? ?=", "x =", item) for item in items]  # which root is called x_1 does not matter


def coordinates_of(latex: str) -> list[str]:
    """Return the values of a point such as `(1, 2)`, or none."""
    inside = _split(latex[1:-1]) if latex.startswith("(") and latex.endswith(")") else []
    return inside if len(inside) > 1 else []


def _split(text: str) -> list[str]:
    """Split at the separators outside all brackets. Text whose brackets do not balance gives nothing."""
    spaced = re.search(r", |[;、]", text)  # then the comma of 1,000 separates nothing
    items, start, depth = [], 0, 0
    for mark in _PUNCTUATION.finditer(text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth < 0:
            return []
        if depth == 0 and mark[0] in ",;、" and not (spaced and re.match(r",\d{3}\b", text[mark.start() :])):
            items.append(text[start : mark.start()].strip())
            start = mark.end()
    return [] if depth else [*items, text[start:].strip()]


def _both_signs(item: str) -> list[str]:
    if item.count(r"\pm") != 1:
        return [item]
    return [re.sub(r"\\pm ?", sign, item) for sign in "+-"]


def pair_off(ones: Sequence[_Item], others: Sequence[_Item], same: Callable[[_Item, _Item], bool]) -> bool:
    """Whether each value has a partner of its own, so that `2, 2, 5` is not `2, 5, 5`."""
    if len(ones) != len(others):
        return False
    left = list(others)
    for one in ones:
        partner = one if one in left else next((other for other in left if same(one, other)), None)
        if partner is None:
            return False
        left.remove(partner)
    return True
