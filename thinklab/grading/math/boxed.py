"""Which boxes of a reply make its answer: the last, or one for each part of a gold that has several."""

import re

from thinklab.grading.math.comparison import Answer, read_answer
from thinklab.grading.math.lists import coordinates_of
from thinklab.grading.math.prose import ALTERNATIVE
from thinklab.grading.notation import boxes

_MOST_BOXES = 20
_SPACE = r"(?:[\s$*}]|\\[()\[\] ,;]|\\q?quad|\\text\{)*+"
_ENUMERATION = re.compile(rf"{_SPACE}(?:,? ?and|[,;、和]){_SPACE}(?:and{_SPACE})?")
_NAME = re.compile(r"([a-zA-Z])(?:_\{?\d\}?)? ?= ?$")
_STARTS_OVER = re.compile(
    r"(?i)\b(?:wait|actually|correct(?:ly|ion)|mistake|wrong|instead|rather|extraneous|reject\w*|final answers?"
    r"|hmm+|oops|sorry|no(?=[,.])|incorrect|not right)\b"
    r"|不对|更正|舍去|最终答案"
)


def last_boxes(reply: str, gold: Answer) -> tuple[int, str] | None:
    """Return where the last box ends, and what it holds together with the boxes that belong to it."""
    found = list(boxes(reply))[-_MOST_BOXES:]
    if not found:
        return None
    contents = [content for _, _, content in found]
    if len(found) == 1:
        return found[0][1], contents[0]
    first = len(found) - 1
    while first and _listed(reply, found[first - 1], found[first]):
        first -= 1
    parts = len(coordinates_of(gold.latex) or gold.items)
    if parts == 1:
        return found[-1][1], " or ".join(dict.fromkeys(contents[first:]))

    def is_whole(chosen: list[str]) -> bool:
        answers = [read_answer(content) for content in chosen]
        point = coordinates_of(gold.latex) and "," in answers[-1].latex
        return bool(point) or sum(len(answer.items) for answer in answers) >= parts

    if not is_whole(contents[first:]):
        while first and not _STARTS_OVER.search(reply, found[first - 1][1], found[first][0]):
            if is_whole(contents[first:]) and contents[first - 1] in contents[first:]:
                break  # a summary repeats the boxes of the working
            first -= 1
    names = [_name_of(reply, box) for box in found[first:]]
    if "=" in gold.latex and all(names) and len(set(names)) > 1:  # x = 2, y = 5 is not x = 5, y = 2
        return found[-1][1], ", ".join(map("{} = {}".format, names, contents[first:]))
    return found[-1][1], ", ".join(contents[first:])


def _name_of(reply: str, box: tuple[int, int, str]) -> str | None:
    """The x of "x = [1]"."""
    found = _NAME.search(reply, max(box[0] - 10, 0), box[0])
    return found[1] if found and not reply[: found.start()][-1:].isalpha() else None


def _listed(reply: str, one: tuple[int, int, str], other: tuple[int, int, str]) -> bool:
    """Whether only "and", "or" or a comma parts two boxes, as in "x = [1] or x = [6]"."""
    gap = reply[one[1] : other[0]]
    if len(gap) > 40:
        return False
    if (named := _NAME.search(gap)) and named[1] == _name_of(reply, one):
        gap = gap[: named.start()]
    return bool(ALTERNATIVE.fullmatch(gap) or _ENUMERATION.fullmatch(gap))
