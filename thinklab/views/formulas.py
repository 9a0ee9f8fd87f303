"""Where a text holds LaTeX formulas, as opposed to prose, amounts of money and code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_ENVIRONMENTS = r"(?:align|aligned|equation|gather|multline|cases|array|[pbv]?matrix)\*?"
_BRACED = r"[^{}\n]"
for _ in range(5):
    _BRACED = rf"[^{{}}\n]|\{{(?:{_BRACED})*+\}}"
# No formula holds its own opener, so that unclosed ones take linear time. Nor does it hold a blank line.
_CANDIDATE = re.compile(
    rf"""(?=[\\$`\[])(?:
      (?P<code> ```.*?(?:```|\Z) | \[asy\].*?(?:\[/asy\]|\Z) | `[^`\n]++` )
    | \\\( (?P<inline> (?:[^\\\n]|\\[^()]|\n(?!\n))++ ) \\\)
    | \\\[ (?P<display> (?:[^\\\n]|\\[^\[\]]|\n(?!\n))++ ) \\\]
    | \$\$ (?P<dollars> (?:[^\\$\n]|\\.|\n(?!\n))++ ) \$\$
    | \$ (?P<dollar> (?:[^\\$\n]|\\.)++ ) \$
    | (?P<environment> \\begin\{{(?P<name>{_ENVIRONMENTS})\}} (?:(?!\\(?:begin|end)\{{(?P=name)\}}).)*+ \\end\{{(?P=name)\}} )
    | (?P<boxed> \\boxed\{{ (?:{_BRACED})*+ \}} )
    | \\[\\$]
    )""",  # noqa: E501
    re.VERBOSE | re.DOTALL,
)
_LATEX = re.compile(r"\\[a-zA-Z]|[\^_][{\w(\\]")
_WORD = re.compile(
    r"(?<!\S)(?!(?:sin|cos|tan|log|exp|mod|gcd|lcm|min|max|abc|abcd|xyz)\b)"
    r"(?:[A-Z]?[a-z]{3,}|(?i:or|to|is|of|in|at|if|so|on|it|we))[.,:;?]?(?!\S)"
    r"|[^\W\x00-\u03ff\u2070-\u214f]"  # a letter of a script that formulas do not use
)
_TEXT = re.compile(r"\\(?:text[a-z]*|mathrm|mbox|operatorname)\s*\{[^{}]*\}")
_AFTER_AMOUNT = re.compile(r"(?:[A-Za-z0-9]|[0-9] )\Z")  # as in US$5, 5$ and 5 $
_BEFORE_AMOUNT = re.compile(r"\.?[0-9]|[{(][A-Za-z_]|(?!(?:th|st|nd|rd|s)\b)[A-Za-z_]")  # or a shell's variable


class Formula(NamedTuple):
    latex: str  # without its delimiters
    display: bool


class Stretch(NamedTuple):
    start: int
    end: int
    holds: Formula | Literal["code"]


def find_stretches(text: str) -> Iterator[Stretch]:
    """The formulas and the code, in order."""
    at = 0
    while found := _CANDIDATE.search(text, at):
        kind, at = found.lastgroup, found.end()
        if kind == "code":
            yield Stretch(*found.span(), "code")
        elif kind in ("dollar", "dollars") and not _is_formula(found, kind):
            at = found.start(kind)  # the closing sign may open a formula
        elif kind and found[kind].strip():
            yield Stretch(*found.span(), Formula(found[kind], kind in ("display", "dollars", "environment")))


def bare_formula(answer: str) -> Formula | None:
    """A gold or a predicted answer is LaTeX without delimiters."""
    return Formula(answer, False) if re.search(r"\\[a-zA-Z]|\^", answer) and not _has_words(answer) else None


def _has_words(body: str) -> bool:
    return bool(_WORD.search(_TEXT.sub("", body)))


def _is_formula(found: re.Match[str], kind: str) -> bool:
    """Whether two dollar signs belong together. If in doubt they do not, since the text then stays as it was."""
    body, text = found[kind], found.string
    product = re.fullmatch("[A-Za-z]+", body)  # such as $pqr$
    # Words are typeset only among commands, and never after an amount.
    if _has_words(body) and not product and (kind == "dollars" or not _LATEX.search(body) or re.match(r"[\d\s]", body)):
        return False
    if kind == "dollars":
        return True
    spaced = body[0].isspace()
    before = _AFTER_AMOUNT.search(text[max(found.start() - 2, 0) : found.start()])
    after = text[found.end() : found.end() + 4]
    if _BEFORE_AMOUNT.match(after) or (before and (spaced or " " not in before[0])):
        return False
    if spaced != body[-1].isspace():
        return bool(_LATEX.search(body)) and not body.lstrip()[0].isdigit()
    return not (re.match(r"\s*[0-9]", body) and re.search(r"(?<!\^)[-+*/=×÷(–]\s*\Z", body))
