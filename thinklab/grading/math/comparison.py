"""Decide whether two maths answers are one. Computer algebra is asked only where nothing simpler will do."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

from thinklab.grading.math.clock import same_time
from thinklab.grading.math.lists import CONJUNCTION, coordinates_of, items_of, pair_off
from thinklab.grading.math.quantities import Quantity, TooLargeError, read_plain_number, read_quantity
from thinklab.grading.math.spelling import EMPTY_SET, after_label, set_by_condition, spell
from thinklab.grading.math.units import split_unit
from thinklab.grading.notation import boxes, without_text_commands
from thinklab.grading.statements import MAX_ANSWER_CHARACTERS

Algebra = Callable[[str, str], bool]  # whether a predicted expression and a gold one are equal

_ASSIGNED = re.compile(r"(?:\\?[a-zA-Z]+(?:_\{?\w+\}?)?|\\text\{[^{}]*\}) ?= ?([^=]+)")
_BASE = re.compile(r"\(?([0-9A-F]+)\)?_(?:\{(\d+)\}|(\d+))")
_LETTER = re.compile(r"\(([A-Z])\)(?:[ \d\\].*)?|([A-Z])(?:[.)] .*)?")
_WORDS = re.compile(r"(?=.*[^\W\d_]{2})[^\W\d_]+(?:[ '-][^\W\d_]+)*")
_DECIMAL_COMMA = re.compile(r"(-?(?:\d+|\d{1,3}(?:[. ]\d{3})+)),(\d+(?: ?[^\d,.]*))")
_FUNCTIONS = (
    r"\\(?:frac|sqrt|pi|[dt]?binom|choose|log|ln|exp|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|[lr](?:floor|ceil|vert)"
    r"|gcd|lcm|min|max|[bp]?mod|cdot|times|div|over)(?![a-zA-Z])"
)
_CONSTANT = re.compile(rf"(?:{_FUNCTIONS}|(?<![a-zA-Z])[ei](?![a-zA-Z])|[-+*/^_!|(){{}}\[\]\d.,°: ])+")
_BEYOND_ARITHMETIC = re.compile(r"\\(?!frac|cdot|times|div)[a-z]|[\d)]!|\^ ?[{(]|[ei]\^|\|.+\||\\\{")

_GARBLED = re.compile(r"^[*/^_!.,]|[-+*/^_(,]$|[-+*/^_(.,] ?[*/^_!),]|(?<!_)\d \d|\.\d*\.|\.(?!\d)|!\.?\d|\(\)|\{\}")


@dataclass(frozen=True)
class Answer:
    """An answer in the forms that comparisons need."""

    latex: str
    plain: str  # without \text{}
    quantity: Quantity | None
    too_large: bool

    @property
    def is_words(self) -> bool:
        """Whether this is a name or a phrase. `ab` is a product, which `ba` equals."""
        marked = self.latex.startswith(r"\text{") or len(self.plain) > 2 or self.plain.lower() == "no"
        return self.quantity is None and marked and bool(_WORDS.fullmatch(self.plain))

    @property
    def letter(self) -> str | None:
        found = _LETTER.fullmatch(self.plain)
        return found[1] or found[2] if found else None

    @property
    def items(self) -> list[str]:
        """The values of a list, or else the answer alone."""
        return [self.latex] if self.quantity or self.too_large or self.is_words else items_of(self.latex)

    @property
    def label(self) -> str:
        """The spelling to report, under which equal numbers vote together."""
        number = self.quantity
        if number is None or max(abs(number.value.numerator), number.value.denominator) > 10**60:
            return self.plain if self.is_words else self.latex
        text = str(number.value)
        if number.places and number.value.denominator > 1:
            digits = str(int(abs(number.value) * 10**number.places)).zfill(number.places + 1)
            text = f"{'-' * (number.value < 0)}{digits[: -number.places]}.{digits[-number.places :]}".rstrip("0")
        return text + "%" * number.percent


def gold_of(text: str) -> str:
    """Return the gold in a worked solution: what follows `####`, or else its last box."""
    if "####" in text:
        return text.rpartition("####")[2].strip()
    found = list(boxes(text))
    return found[-1][2] if found else text.strip()


@lru_cache(maxsize=4096)
def read_answer(text: str) -> Answer:
    """Parse an answer or a gold."""
    if len(text) > MAX_ANSWER_CHARACTERS:
        return Answer(text, text, None, too_large=True)
    if number := read_plain_number(text):
        return Answer(text, text, number, too_large=False)
    latex = spell(text)
    assigned = _ASSIGNED.fullmatch(latex)
    try:
        quantity, too_large = read_quantity(assigned[1] if assigned else latex), False
    except TooLargeError:
        quantity, too_large = None, True
    return Answer(latex, without_text_commands(latex), quantity, too_large)


def _compact(text: str) -> str:
    text = re.sub(r"([_^])\{(\w)\}", r"\1\2", text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def compare(predicted: Answer, gold: Answer, algebra: Algebra) -> bool:
    """Whether the predicted answer is the gold."""
    if predicted.quantity and gold.quantity and "=" not in predicted.latex:
        return predicted.quantity.matches(gold.quantity)
    if _compact(predicted.plain) == _compact(gold.plain):
        return True
    if max(len(predicted.latex), len(gold.latex)) > MAX_ANSWER_CHARACTERS:
        return False
    if gold.letter and not predicted.letter and (value := after_label(gold.latex)):
        return compare(predicted, read_answer(value), algebra)
    if gold.letter and (predicted.letter or gold.plain.startswith("(")):
        return gold.letter == (predicted.letter or predicted.plain.strip("()").upper())
    if EMPTY_SET in (predicted.latex, gold.latex):
        return False
    if gold.is_words and (gold.latex.startswith(r"\text{") or len(gold.plain) > 3 or _WORDS.fullmatch(predicted.plain)):
        return _phrase(predicted.plain) == _phrase(gold.plain)
    if base := _BASE.fullmatch(gold.plain):
        digits = _BASE.fullmatch(predicted.plain)
        return _in_base(digits) == _in_base(base) if digits else predicted.plain == base[1]
    if (verdict := same_time(predicted.plain, gold.plain)) is not None:
        return verdict
    if gold.quantity is not None:
        return _compare_to_number(predicted, gold, gold.quantity, algebra)
    if predicted.quantity is not None and (decimal := _with_decimal_comma(gold.latex)):
        return decimal.matches(predicted.quantity)
    if predicted.is_words and len(predicted.plain) > 3 and predicted.plain.lower() != "infinity":
        return False
    if (verdict := _compare_lists(predicted, gold, algebra)) is not None:
        return verdict
    if r"\approx" in predicted.latex and r"\approx" not in gold.latex:
        return compare(read_answer(predicted.latex.partition(r"\approx")[0]), gold, algebra)
    return algebra(_expression(predicted), _expression(gold))


def _compare_lists(predicted: Answer, gold: Answer, algebra: Algebra) -> bool | None:
    """Compare value by value, since math-verify takes a list for a set. Return None unless both are lists."""
    ours, theirs = predicted.items, gold.items
    if len(ours) == len(theirs) == 1:
        return None
    # The order matters in a point, and among the answers to several blanks, which semicolons separate.
    ordered = ";" in gold.latex or 1 in (len(ours), len(theirs))
    ours, theirs = (each if each[1:] else coordinates_of(each[0]) or each for each in (ours, theirs))
    ones, others = ([read_answer(item) for item in each] for each in (ours, theirs))
    if 1 in (len(ones), len(others)):
        repeats = any(len({answer.label for answer in each}) < len(each) for each in (ones, others))
        return False if repeats and len(others) > 1 else None
    same = partial(compare, algebra=algebra)
    return len(ones) == len(others) and all(map(same, ones, others)) if ordered else pair_off(ones, others, same)


def _with_decimal_comma(text: str) -> Quantity | None:
    """Read 2,5 as 2.5, which is right wherever the other side is a single number and not a list."""
    found = _DECIMAL_COMMA.fullmatch(text)
    return read_answer(f"{re.sub('[. ]', '', found[1])}.{found[2]}").quantity if found else None


def _phrase(text: str) -> str:
    return text.casefold().removeprefix("the ").removeprefix("an ").removeprefix("a ").replace("-", " ")


def _in_base(found: re.Match[str]) -> tuple[str, str]:
    return found[1].lstrip("0"), found[2] or found[3]


def _expression(answer: Answer) -> str:
    """Return what math-verify should parse: no unit, and commas between alternatives."""
    if answer.quantity is not None and "=" not in answer.latex:
        return answer.label.replace("%", r"\%")
    if condition := set_by_condition(answer.latex):
        return condition
    value, unit = split_unit(CONJUNCTION.sub(", ", answer.latex))
    if len(unit) == 1 and unit.isalpha() and r"\text" not in answer.latex:  # the m of "n + 2 m"
        value = answer.latex
    value = without_text_commands(value + "%" * (unit == "%")) if unit else value
    if re.search(r"[<>]|\\[lg]e", value) and re.search(r"\bor\b", answer.latex):
        value = value.replace(", ", r" \lor ")
    if re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", answer.latex):
        value = re.sub(r"([\d.]+) ?°", r"(\1\\pi/180)", answer.latex)
    return value.replace("$", "").replace("%", r"\%").replace("°", r"^\circ").replace("infinity", r"\infty")


def _compare_to_number(predicted: Answer, gold: Answer, number: Quantity, algebra: Algebra) -> bool:
    if predicted.quantity is not None:
        names = {each.latex.partition("=")[0].strip() for each in (predicted, gold) if "=" in each.latex}
        return len(names) < 2 and predicted.quantity.matches(number)  # x = 5 is not y = 5
    if predicted.too_large:
        return False
    text = predicted.latex
    if len(alternatives := CONJUNCTION.split(text)) > 1 or text.count("=") > 1 <= text.count(", "):
        # "1/2 or 0.5" says one thing twice; "5 or 7" and "x = 5, y = 7" do not.
        parts = [read_answer(part).quantity for part in alternatives]
        return all(part is not None and part.matches(number) for part in parts)
    if "=" in gold.latex and "=" in text and not text.startswith(gold.latex.partition("=")[0].strip()):
        return False
    sides = [side for side in re.split(r"(?<![<>!])=", text)[-1].split(r"\approx") if side.strip()]
    if sides and sides != [text]:  # working that ends in its result, or a value and its approximation
        answers = sorted(map(read_answer, sides[:3]), key=lambda side: side.quantity is None)
        return any(compare(side, gold, algebra) for side in answers)
    if decimal := _with_decimal_comma(text):
        return decimal.matches(number)
    if base := _BASE.fullmatch(text):
        return base[1] == gold.plain
    if text.startswith(r"\{") and text.endswith(r"\}"):
        only = read_answer(text[2:-2]).quantity
        return only is not None and only.matches(number)
    value = _expression(predicted)
    balanced = all(value.count(left) == value.count(right) for left, right in ("()", "{}", "[]"))
    if balanced and _CONSTANT.fullmatch(value) and _BEYOND_ARITHMETIC.search(value) and not _GARBLED.search(value):
        return algebra(value, _expression(gold))
    return False  # words, variables or garble: no number
