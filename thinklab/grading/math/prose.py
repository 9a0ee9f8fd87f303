"""Find the numbers and formulas in a sentence, and tell its result from the others."""

import re
from itertools import pairwise
from typing import NamedTuple

from thinklab.grading.math.quantities import read_plain_number
from thinklab.grading.math.units import split_unit
from thinklab.grading.notation import tidy, unwrap, without_text_commands

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,| )\d{3})+(?!\d)(?:\.\d+)?|\d+(?:[.,]\d+)*|\.\d+)"
_NUMBER = (
    rf"(?<![A-Za-z\d.^_{{])(?:(?<![)}}])[-±])?(?:\\?[$€£¥] ?-?)?"
    rf"(?:(?:\d+ ?)?\\[dt]?frac\{{\d+\}}\{{\d+\}}|\d+ \d+/\d+|{_DIGITS}(?:e[-+]?\d+|/\d+|(?::\d+)+)?)"
    r"(?: ?(?:\\times|[×xX*·]) ?10(?=\^))?(?:\^(?:\{-?\d+\}|\(-?\d+\)|-?\d+))?"
    r"(?: ?\\?%|[xyz]\b|!(?=\.(?!\.))| (?:thousand|[mb]illion|squared|cubed|factorial)\b| ?[万亿]"
    r"|(?<=:\d\d) ?(?i:[ap]\.?m)\b)?"
)
_MATHS = r"\$\$[^$]{1,600}\$\$|\\\[.{1,600}?\\\]|\\\(.{1,600}?\\\)|(?<!\\)\$(?:\\.|[^$\\\n]){1,600}\$(?!\d)"
_SPAN = re.compile(_MATHS, re.DOTALL)
_AMOUNT = re.compile(_NUMBER)
BOLD = re.compile(r"\*\*([^*\n]{1,300})\*\*|(?:\\[(]|\$)?\\(?:textbf|mathbf)\{([^{}]{1,300})\}")
_DENIED = re.compile(
    r"(?:\bnot|n't(?: be)?|(?:is|be) (?:less|more|greater) than|is between(?: \S+ and)?|不是) ?[*]{0,2}$"
)
_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
WORD = re.compile(
    r"(?<![a-z])(?!(?:sqrt|sin|cos|tan|cot|sec|csc|log|exp|and)(?![a-z]))"
    r"(?:[a-z]{3,}|(?:is|of|to|in|at|on|by|so|we|it)(?![a-z]))|[^\W\d_a-zα-ω]",
    re.IGNORECASE,
)
SENTENCE_END = re.compile(r"[.!](?=[*\"']{0,2}(?:\s|$))(?! [-+=*/\\])|[?。\n]")
ALTERNATIVE = re.compile(
    r"[\s,*$(]*(?:\\[)\]] ?)?(?:\\text\{)? ?(?:or|或者?)(?: maybe| possibly| perhaps)?[\s}*$\\(\[]*"
)
# "log" and "tan" are ordinary words too.
_FUNCTION = r"(?<![a-z])(?:(?:ln|log|sin|cos|tan)(?=\()|ln ?(?=\d))|(?<=is )(?:log|sin|cos|tan) ?(?=\d)"
_SYMBOL = rf"{_FUNCTION}|[π∞]|[√∛] ?|\\?sqrt|\\?pi(?![a-z])|\\[dt]?frac|(?<![A-Za-z])[a-z](?![A-Za-z']|\.e\.)"
_INSIDE = rf"{_SYMBOL}|[\d.+*/^ ×·-]"
_BRACKETS = rf"[({{](?:{_INSIDE}|[({{](?:{_INSIDE}){{1,40}}+[)}}]){{1,80}}+[)}}]"
_TERM = rf"(?:\d+(?:,\d{{3}})*(?:\.\d+)?(?: (?=[π√∛]|pi\b|sqrt|ln\b))?|{_SYMBOL}|{_BRACKETS})++"
_FORMULA = re.compile(rf"(?<![A-Za-z\d\\])[-±]?{_TERM}(?: ?[-+*/^×·±] ?-?{_TERM})*+(?: ?≈ ?-?[\d.]*\d)?|∅")
# With any of these, the digits of a formula in plain text are not its value.
_NOT_PLAIN = re.compile(
    rf"{_FUNCTION}|\de\b(?![-+]\d)|[π√∛∅]|sqrt|(?<![a-z])pi\b"
    r"|(?:[\d)]|[-+] ?)i\b(?!\.e)|\be\^|(?<![a-z])[xyz](?: ?[-+] ?\d|\^)"
)
_CIRCUMSTANCE = re.compile(
    r"(?:\b(?:for|over|in|after|with|per|at|on|each|every|during|within|from|out of|among|not|than|step|all|across"
    r"|including|using|of (?:the|his|her|their|those|these))"
    r"(?: (?:the|all|those|these|a|an|his|her|their))?(?: \w+ of)? [*]{0,2}|\([^()]*)$",
    re.IGNORECASE,
)
# "She has to pay 15" states no purpose.
_NOT_AUXILIARY = "".join(
    rf"(?<!\b{word} )" for word in ("has", "have", "had", "need", "needs", "needed", "going", "able", "want", "wants")
)
# Once a sentence has given a value, these open a purpose, a condition or a description, which holds no result.
_ASIDE = re.compile(
    rf"(?:{_NOT_AUXILIARY}\bto (?!be|get|give|obtain|total|equal)[a-z]+(?: [a-z']+){{0,3}}"
    r"|\b(?:by|after|before|for|from|of|while) [a-z]+ing(?: [a-z']+){0,2}"
    r"|\b(?:if|when|because|since|given|assuming|unless|(?:after|before) (?:s?he|they))\b"
    r"(?:(?!\bthen\b)[^,;:=])*"
    r"|\beach (?:[a-z]+ing|with|of)(?: [a-z']+)?|\b(?:hold|contain)ing|(?<=[a-z]s) (?:of|that [a-z]+)) [*]{0,2}$"
)
_COPULA = re.compile(r"\b(?:is|are|was|were|be|equals)(?: [a-z]+ly| about)? [*]{0,2}$")
# Words that deny or hedge a sentence's number, which stands as 0, or make it a bound or a part of something else.
_QUALIFIED = re.compile(
    r"(?i)\b(?:not?|never|cannot|n?or|if|unless|maybe|except|between|least|most|half|twice|dozens?|0.* and"
    r"|(?:all|any|every)\b.* 0|(?:than|over|under|above|below|up to|by|times|mod\w*) \W?0"
    r"|(?:multiple|factor|divisor|power|root|square|cube|third|quarter|reciprocal)s? of)\b|n't"
    r"|[?<>=+\\^]|[不没或]|至[少多]|以[上下]|[大小]于"
)


class Value(NamedTuple):
    start: int
    end: int
    text: str


def is_value(text: str) -> bool:
    """Whether a text is maths, perhaps with a unit of a word or two, rather than a sentence."""
    if read_plain_number(text):
        return True
    value, unit = split_unit(tidy(without_delimiters(text)))
    return bool(value) and len(unit.split()) <= 2 and not WORD.search(_COMMAND.sub("", value))


def without_delimiters(text: str) -> str:
    return _SPAN.sub(lambda span: unwrap(span[0]), text.replace("**", "") if text.count("**") > 1 else text)


def _maths_spans(text: str) -> list[re.Match[str]]:
    """Return the delimited maths. The words between two prices are none."""
    spans, at = [], 0
    while span := _SPAN.search(text, at):
        if span[0][0] == "$" and span[0][1].isdigit() and WORD.search(_COMMAND.sub("", span[0])):
            at = span.start() + 1
        else:
            spans.append(span)
            at = span.end()
    return spans


def mask_maths(text: str) -> str:
    """Blank the maths, whose stops and line breaks end no sentence."""
    for span in _maths_spans(text):
        text = text[: span.start()] + "\0" * len(span[0]) + text[span.end() :]
    return text


def values_in(text: str) -> list[Value]:
    """Return each number or formula. "5 or 7" is one value, and never the right one."""
    found = [Value(*span.span(), unwrap(span[0])) for span in _maths_spans(text)]
    found = [span for span in found if re.search(r"[\d\\]", span.text)]
    rest = mask_maths(text)
    for formula in _FORMULA.finditer(rest) if _NOT_PLAIN.search(rest) else ():
        if _NOT_PLAIN.search(rest, *formula.span()):
            found.append(Value(*formula.span(), formula[0]))
            rest = rest[: formula.start()] + "\0" * len(formula[0]) + rest[formula.end() :]
    found += [Value(*number.span(), number[0]) for number in _AMOUNT.finditer(rest)]
    values: list[Value] = []
    for value in sorted(found):
        if values and value.start - values[-1].end < 40 and ALTERNATIVE.fullmatch(text, values[-1].end, value.start):
            first = values.pop()
            value = Value(first.start, value.end, f"{first.text} or {value.text}")
        values.append(value)
    return [value for value in values if not _DENIED.search(text, max(value.start - 40, 0), value.start)]


def main_value(sentence: str, values: list[Value]) -> str:
    """Pick a sentence's result: what is bold, and not the 12 of "for 12 weeks" or "to hold 12"; else the last."""
    if len(values) == 1:
        return values[0].text
    bold = [found.span() for found in BOLD.finditer(sentence)]

    def weight(value: Value) -> tuple[bool, bool, bool, int]:
        aside = _ASIDE.search(sentence, max(values[0].end, value.start - 120), value.start)
        # "The time for 3 men to paint it is 4 hours" returns to its main clause; "when she is 30" does not.
        resumed = aside and _COPULA.search(aside[0]) and not re.match("if|when|because|since|assuming", aside[0])
        emphasised = any(start <= value.start < end for start, end in bold)
        plain = not _CIRCUMSTANCE.search(sentence, max(value.start - 60, 0), value.start)
        return emphasised, not aside or bool(resumed), plain, value.start

    return max(values, key=weight).text


def only_value(latex: str) -> str | None:
    """Return the 7 of "Ben has 7 apples": the one number of a sentence that neither denies, hedges nor alters it."""
    sentence = without_text_commands(latex, gap=" ")
    if not re.match(r"[^\W\d_]{2}|[AI] [a-z]{2}", sentence) or len(values := values_in(sentence)) != 1:
        return None
    [value] = values
    before, after = sentence[: value.start], sentence[value.end :]
    if not WORD.search(before) or _QUALIFIED.search(" ".join(f"{before}0{after}".split())):
        return None
    with_unit = value.text + after
    return with_unit if is_value(with_unit) else value.text


def sentences_of(text: str) -> list[str]:
    ends = [0, *(stop.end() for stop in SENTENCE_END.finditer(mask_maths(text))), len(text)]
    return [text[start:end] for start, end in pairwise(ends) if text[start:end].strip()]
