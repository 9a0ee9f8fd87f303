"""Read numbers, fractions and plain arithmetic exactly, so that most grades need no computer algebra."""

import re
from dataclasses import dataclass
from fractions import Fraction

from thinklab.grading.math.spelling import NUMBER_WORDS
from thinklab.grading.math.units import Unit, conflict, read_unit, split_unit
from thinklab.grading.notation import without_text_commands

_MAX_BITS = 100_000
_MAX_DEPTH = 40
_GROUPED = re.compile(
    r"(?<![\d.,])(?<!\d )(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+|(?:'\d{3})+|(?:,\d\d)+,\d{3}))(?![\d,])"
)
_PLAIN = re.compile(r"(?:\\?\$)?(-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+))(?:\.(\d+))?", re.ASCII)
_GROUPED_BY_DOTS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3}){2,}")
_DECIMAL = re.compile(r"[-+]?(\d*)\.(\d+)")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")
_MIXED = re.compile(r"(?<![\d.^/_])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))")
_TOKEN = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\\[a-zA-Z]+|\S")
_CURRENCY = re.compile(r"^(-?) ?(?:(?:US|R)?[$€£¥₹]|\\(?:pounds|euro)|USD|EUR|Rs\.?) ?")
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"万": 10**4, "萬": 10**4, "亿": 10**8}


class TooLargeError(ArithmeticError):
    """The arithmetic is well formed, but its value has too many digits to compute."""


@dataclass(frozen=True)
class Quantity:
    """An exact number. `places` counts its decimals if it was written with some; `unit` is set for well-known units."""

    value: Fraction
    places: int = 0
    percent: bool = False
    unit: Unit | None = None

    def matches(self, other: "Quantity") -> bool:
        """Whether the two are one answer. 50% matches both 50 and 0.5, since golds are written both ways."""
        if conflict(self.unit, other.unit):
            return False
        if self.percent != other.percent:
            share, plain = (self, other) if self.percent else (other, self)
            if Quantity(share.value / 100, share.places + 2).matches(plain):
                return True
        return self.value == other.value or self._rounds(other.value) or other._rounds(self.value)

    def _rounds(self, exact: Fraction) -> bool:
        """Whether this is `exact` to at least six places and five digits: 0.333333 is 1/3, but 0.33 is not."""
        if self.places < 6 or abs(self.value) * 10**self.places < 10**4:
            return False
        return abs(self.value - exact) < max(Fraction(1, 10**self.places), abs(exact) / 10**14)


def read_plain_number(text: str) -> Quantity | None:
    """Return the value of a number such as $1,250.50. Most answers are one, and this is the short way to read them."""
    if not (found := _PLAIN.fullmatch(text)):
        return None
    decimals = found[2] or ""
    return Quantity(Fraction(int(found[1].replace(",", "") + decimals), 10 ** len(decimals)), len(decimals))


def read_quantity(text: str) -> Quantity | None:
    """Return the value of tidy LaTeX that is a number or plain arithmetic, with or without a unit."""
    text, unit = split_unit(_CURRENCY.sub(r"\1", text))
    text = _CURRENCY.sub(r"\1", without_text_commands(text))
    text = NUMBER_WORDS.get(text.lower(), text)
    text = text.replace(".", "") if _GROUPED_BY_DOTS.fullmatch(text) else text
    if not text.startswith("("):  # (1,250) is a point
        text = _GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    decimal = _DECIMAL.fullmatch(text)
    text = _REPEATING.sub(lambda m: f"({m[1] or 0}.{m[2]}+{m[3]}/{'9' * len(m[3])}{'0' * len(m[2])})", text)
    text = _MIXED.sub(lambda m: f"({m[1]}+{m[2] or m[4]}/{m[3] or m[5]})", text)
    try:
        value = _Arithmetic(text).value()
    except (ValueError, ZeroDivisionError):
        return None
    scale = next((factor for word, factor in _SCALES.items() if unit.lower().startswith(word)), 1)
    percent = unit.lower().startswith(("%", "percent", "per cent"))
    places = len(decimal[2]) if decimal and scale == 1 else 0
    return Quantity(value * scale, places, percent, read_unit(unit))


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1:
        raise ValueError("a root")
    if (max(abs(base.numerator), base.denominator).bit_length() - 1) * abs(exponent) > _MAX_BITS:
        raise TooLargeError
    return base**exponent.numerator


def _bounded(value: Fraction) -> Fraction:
    if max(abs(value.numerator), value.denominator).bit_length() > 2 * _MAX_BITS:
        raise TooLargeError
    return value


class _Arithmetic:
    """Recursive descent over + - * / ^, brackets and fractions. Anything else raises ValueError."""

    def __init__(self, text: str) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(text))]
        self._depth = 0

    def value(self) -> Fraction:
        return self._sum(until="")

    def _take(self, *tokens: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in tokens else None

    def _sum(self, until: str) -> Fraction:
        total = self._product()
        while sign := self._take("+", "-"):
            total = _bounded(total + self._product() if sign == "+" else total - self._product())
        if self._take(until) is None:
            raise ValueError("not arithmetic")
        return total

    def _product(self) -> Fraction:
        total = self._factor()
        while True:
            if self._take("*", r"\cdot", r"\times") or self._tokens[-1] == "(":
                total = _bounded(total * self._factor())
            elif self._take("/", r"\div"):
                total = _bounded(total / self._factor())
            else:
                return total

    def _factor(self) -> Fraction:
        sign = self._take("-", "+")
        value = self._atom()
        if self._take("^"):
            value = _power(value, Fraction(-1) * self._atom() if self._take("-") else self._atom())
        return -value if sign == "-" else value

    def _atom(self) -> Fraction:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        if bracket := self._take("(", "{"):
            value = self._sum(until=")" if bracket == "(" else "}")
        elif self._take(r"\frac"):
            value = _bounded(self._atom() / self._atom())
        else:
            digits, _, exponent = self._tokens.pop().lower().partition("e")
            value = Fraction(digits) * _power(Fraction(10), Fraction(exponent or 0))
        self._depth -= 1
        return value
