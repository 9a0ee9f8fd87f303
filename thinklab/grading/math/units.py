"""Tell a value from the unit after it, and whether two units are surely different."""

import re

from thinklab.grading.notation import without_text_commands

Unit = frozenset[tuple[str, int]]  # each symbol with its power: m/s² is {("m", 1), ("s", -2)}

_WORDS = {
    spelling: names.split()[0]
    for names in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
        *("in inch inches", "ft foot feet", "yd yard", "mi mile", "mg milligram", "g gram", "kg kilogram"),
        *("lb pound", "oz ounce", "mL ml milliliter millilitre", "L l liter litre", "s sec second", "min minute"),
        *("h hr hour", "day", "week", "month", "year yr", "cent", "dollar", "° degree deg", "rad radian"),
        *("J joule", "N newton", "W watt", "V volt", "A amp ampere", "Ω ohm", "K kelvin", "Hz hertz", "Pa pascal"),
        *("mol mole", "Å angstrom", "C celsius", "F fahrenheit"),
    )
    for spelling in names.split()
    if spelling.islower() or spelling == "°"
}
_SYMBOL = re.compile(r"[nμmkMG]?(?:Hz|Pa|eV|mol|cal|Wh|[mgsLJNWVACFΩ])|[cd]m|pm|pF|atm|bar|[KTÅ]")
_FACTOR = re.compile(r"(°|[^\W\d_]+)(?:\^\{?(-?\d)\}?)?|/|\S")
_POWERS = {"square": 2, "sq": 2, "cubic": 3}
_COMMANDS = {r"\mu": "μ", r"\Omega": "Ω", r"\AA": "Å", r"\mathring{A}": "Å", r"\cdot": "·", r"\times": "·"}
_COMMAND = re.compile("|".join(map(re.escape, _COMMANDS)))
_UNIT_FRACTION = re.compile(
    r"(?<=[\d}]) ?\\frac\{ ?(\\text(?:[^{}]|\{[^{}]*\})*)\}\{ ?(\\text(?:[^{}]|\{[^{}]*\})*)\}$"
)
_SUFFIX = re.compile(
    r"(?:(?<=[\d})])|(?<=\\pi)) ?((?:[%°$€£¥]|[^\W\d_]|/(?= ?[^\W\d_])|\\(?:mu|Omega|AA|mathring\{A\}))"
    rf"(?:[^\W\d_]|[ ./'%°()*-]|{_COMMAND.pattern}|(?<!\d)\^(?:\{{-?[1-4]\}}|-?[1-4]))*+)$"
)
# Words after a number that change its value or hedge it, and so are no unit.
_NO_UNIT = re.compile(
    r"\b(?:or|and|not|plus|minus|squared|cubed|factorial|halves|half|thirds?|fourths?|fifths?|tenths?"
    r"|least|most|sqrt|sin|cos|tan|log|ln|exp|[ap]\.?m)\b|或|以上|以下"
)
_BRACKETED = re.compile(r"(.*(?:[\d}%°]|\\pi))( ?)(?:\\text\{ ?)?\(([^()]{1,60})\) ?\}?")


def read_unit(text: str) -> Unit | None:
    """Return a unit that is made of well-known ones, such as `J/(mol·K)` or `miles per hour`."""
    factors, sign, power = set(), 1, 1
    for found in _FACTOR.finditer(text):
        word = (found[1] or found[0]).lower()
        if word in ("/", "per"):
            sign = -1
        elif word in _POWERS:
            power = _POWERS[word]
        elif found[1]:
            symbol = found[1] if _SYMBOL.fullmatch(found[1]) else _WORDS.get(word) or _WORDS.get(word.removesuffix("s"))
            if symbol is None:
                return None
            factors.add((symbol, sign * power * int(found[2] or 1)))
            power = 1
        elif word not in "·*.-()":
            return None
    return frozenset(factors) or None


def conflict(one: Unit | None, other: Unit | None) -> bool:
    """Whether both are known and differ. Golds often shorten a unit, as "miles" for miles per hour or ° for °C."""
    return bool(one and other and not (one <= other or other <= one))


def split_unit(text: str) -> tuple[str, str]:
    r"""Split tidy LaTeX into a value and the unit after it. The x of `2x` is no unit; that of `2\text{x}` is."""
    if text.endswith((")", ")}", ") }")) and (bracketed := _in_brackets(text)):
        return bracketed
    marked_up = _UNIT_FRACTION.sub(r" \1/\2", text)
    spaced = " ".join(without_text_commands(marked_up, gap=" ").split())
    if not (found := _SUFFIX.search(spaced)) or _NO_UNIT.search(found[1].lower()):
        return text, ""
    unit = _spelled(found[1])
    if unit.count("(") != unit.count(")") or not _is_unit(unit, found[0].startswith(" "), marked_up):
        return text, ""
    return spaced[: found.start()].strip(), unit


def _spelled(unit: str) -> str:
    return re.sub(r"(?<=μ) +| +(?=\^)|(?<=\b[kM]) +(?=Ω)", "", _COMMAND.sub(lambda c: _COMMANDS[c[0]], unit)).strip()


def _is_unit(unit: str, apart: bool, latex: str) -> bool:
    """Letters may just as well be variables, so they need `\\text`, or a space and a name that we know."""
    if not (first := re.match(r"/? ?([a-zA-Zα-ωΑ-Ω]+)", unit)):
        return True
    word = first[1]
    if re.search(r"\\text\{[ /]*" + (word.lstrip("μ").rstrip("Ω") or r"\\(?:mu|Omega)"), latex) and unit != "μ":
        return True
    if word.lower() in ("sq", "st", "nd", "rd", "th") or (apart and len(word) > 2 and word.isascii()):
        return True
    product = re.match(r"[a-zA-Z] [a-zA-Z]\b(?!\^\{?-)", unit)  # the m g h of an energy
    return read_unit(word) is not None and (apart or len(word) > 1) and not product


def _in_brackets(text: str) -> tuple[str, str] | None:
    """`17 (pears)` has a unit. `2(x)`, `3 (mod n)` and `7 (or more)` have none."""
    if not (found := _BRACKETED.fullmatch(text)):
        return None
    unit = _spelled(without_text_commands(found[3]))
    short = found[2] and (read_unit(unit) or re.fullmatch(r"[A-Z]{2}|[a-z]m[23]", unit))
    named = not unit.isascii() or unit in "%$" or re.search(r"[a-zA-Z]{3}", unit) or short
    if not named or re.search(
        r"[\\+=<>,]|\d\b(?<![m^{-]\d)|\b(?:or|not|mod|least|most|base|sin|cos|tan|log|sqrt)\b|或", unit
    ):
        return None
    value, own = split_unit(text[: found.end(1)])
    if value.count("{") != value.count("}"):  # all of it stands in one \text
        value = without_text_commands(value + "}")
    return value, own or unit
