"""Where the thinking first mentions the answer that the reply goes on to give. This matches text, not intent."""

import re
from fractions import Fraction

from thinklab.grading.math.comparison import read_answer

_DIGITS = r"\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3}){1,30}(?!\d)(?:\.\d{1,99})?|\d{1,99}(?:\.\d{1,99})?|\.\d{1,99}"
# A whole number or fraction: not a piece of a longer one, of a name, of an index or of a power.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)}\]])[-−]\\?\$?)?"
    r"(?:\\[dt]?frac\{(?P<over>-?\d{1,99})\}\{(?P<under>\d{1,99})\}"
    rf"|(?<![A-Za-z\d^_])(?<!\d\.)(?<![\^_]\{{)(?P<digits>{_DIGITS})(?:/(?P<divisor>\d{{1,99}})(?!\.\d))?(?!\d))"
)
_STATED = r"(?:(?i:answer|correct (?:option|choice))\W{0,4}(?:(?:is|would be|should be|must be)\W{0,6})?"
_STATED += r"(?i:(?:option|choice)\W{1,3})?|答案[是为:：]\W{0,3}|\\boxed\{(?:\\text\{)?\(?)"
_PARTS = re.compile(r"\\[a-zA-Z]+|[^\W\d_]+|[\d.]+|[^\s{}]")
_GAP = r"(?:[\s{}$]|\\left|\\right|\\[,;!]){0,12}"
_SPELLINGS = {r"\frac": r"\\[dt]?frac", r"\sqrt": r"\\?sqrt|√", r"\pi": r"\\?pi|π", r"\infty": r"\\infty|∞"}
_SPELLINGS |= {"-": "[-−]", "°": r"°|\^\{?\\circ|degrees"}
_FRACTION = re.compile(r"\\frac\{((?:[^{}+-]|\{[^{}]*\})+)\}\{((?:[^{}+-]|\{[^{}]*\})+)\}")


def first_mention(thinking: str, answer: str, kind: str) -> int | None:
    """The number of characters up to the end of the first mention of `answer`, as a grader reported it."""
    if kind == "choice":  # a letter alone is a word, and options are listed long before one is chosen
        patterns = [_STATED + r"\W{0,5}".join(re.findall("[A-Z]", answer)) + r"(?![A-Za-z])"]
    elif kind == "math" and (quantity := read_answer(answer).quantity):
        return next((found.end() for found in _NUMBER.finditer(thinking) if _value(found) == quantity.value), None)
    else:
        spellings = {answer, _FRACTION.sub(r"\1/\2", answer)} if kind == "math" else {answer}
        patterns = [_pattern(parts) for spelling in spellings if (parts := _PARTS.findall(spelling))]
    return min((found.end() for pattern in patterns if (found := re.search(pattern, thinking))), default=None)


def _value(found: re.Match[str]) -> Fraction | None:
    above = Fraction(found["over"] or re.sub(r"[^\d.]", "", found["digits"]))
    below = int(found["under"] or found["divisor"] or 1)
    if below == 0 or (below > 1 and above % below == 0):  # 12/4 is a division that is yet to be done
        return None
    return (-above if found["minus"] else above) / below


def _pattern(parts: list[str]) -> str:
    """The parts in order, whatever the spacing, braces and case of words."""
    spelled = [_SPELLINGS.get(part) or re.escape(part) for part in parts]
    gap = _GAP.replace("{}$", "{}$()") if r"\sqrt" in parts else _GAP  # sqrt(2)
    body = gap.join(f"(?{'i' if len(part) > 1 else ''}:{text})" for part, text in zip(parts, spelled, strict=True))
    return rf"(?<![A-Za-z\d]){body}(?![A-Za-z\d])"
