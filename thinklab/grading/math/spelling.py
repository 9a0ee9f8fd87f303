"""Bring the ways of writing a maths answer to one: signs and roots in words, brackets, labels and sets."""

import re

from thinklab.grading.notation import fold_characters, tidy, unwrap, without_text_commands

EMPTY_SET = r"\emptyset"
NUMBER_WORDS = {
    word: str(value)
    for value, word in enumerate(
        re.findall(r"\w+", "zero one two three four five six seven eight nine ten eleven twelve")
    )
}
_IN_WORDS = re.compile("neg|minus|root|times 10|below zero|[负負根]|零下")
# What opens emphasis or maths, or ends \text, may stand between a word and its number.
_MARKUP = r"(?P<markup> ?(?:\} ?)?(?:\*\*)?(?:\$|\\\( ?)?(?:\\boxed\{)?)"
_NUMBER = (
    rf"(?:(?=[\d√π]|\.\d|\\(?:[dt]?frac|sqrt|pi|\$))"
    rf"|(?P<word>{'|'.join(NUMBER_WORDS)})\b(?![ -](?:hal|\w+(?:th|rd))))"
)
_SIGN = re.compile(
    rf"(?P<between>\d )?(?:(?P<both>plus or minus|正[负負])"
    rf"|(?<![\w-])(?:neg(?:ative(?: of)?|\.)?|minus)|[负負]的?|零下){_MARKUP}{_NUMBER}",
    re.IGNORECASE,
)
_ROOT = re.compile(
    r"(?i)(?:(?<=\d) times )?(?:\b(?:the )?(?:square|(cube)) root of |(?<=\d) root |根[号號] ?)(?=[\d(])"
)
_BELOW_ZERO = re.compile(r"(?<![\d.,-])(\d+(?:\.\d+)?(?: degrees?(?: \w+)?| ?°[CF]?)?) below zero")
_TIMES_TEN = re.compile(r"(?<=\d) times (?=10 ?\^)")
_CONSTANT = re.compile(r"\\text\{ ?([ie]|\\pi) ?\}")
_TIMES = re.compile(r"(?<=\d) ?(?:[xX]|\\text\{ ?[xX] ?\}) ?(?=10 ?\^)")
_WRAPPED = re.compile(r"\[\[([^\[\]]+)\]\]|【([^【】]+)】|<<?([^<>,]+)>>?|\[((?:[^\[\],;]|(?<=\d),(?=\d{3}\b))+)\]")
_LABEL = re.compile(
    r"(?:\\text\{ ?(?:\([A-J]\)|[A-J][.):]) ?(?:\}|(?P<open>))|\([A-J]\)|\(\\text\{[A-J]\}\)|[A-J][.):] "
    r"|\\text\{[A-J]\}[.):]? (?=-?\d|\\frac|\\sqrt))[ :]*"
)
_LABEL_BEHIND = re.compile(r"(.*[\d}])(?: ?\\text\{ ?\([A-E]\) ?\}| \([A-E]\))")
_EMPTY = re.compile(
    r"(?i)(?:[a-z](?: ?\\c[au]p ?[a-z])* ?(?:=|\\in) ?)?(?:\\(?:emptyset|varnothing|empty)|[ø⌀]|\\?\{ ?\\?\}"
    r"|(?:the |an )?(?:empty|null) set|no (?:real )?solutions?|空集|[无無]解)"
)
_BY_CONDITION = re.compile(
    r"(?:[A-Z] ?= ?)?\\?\{ ?(?P<name>[a-z])(?: ?\\in ?(?:\\mathbb ?\{R\}|\\text\{R\}|R))? ?"
    r"(?:\\middle ?)?(?:\||\\mid|\\vert|:)(?P<condition>.+?)\.? ?\\?\}"
)


def in_symbols(text: str) -> str:
    """Write "negative 8" as -8 and "the square root of 7" as √7, so that neither is taken for its digits."""
    if not _IN_WORDS.search(text.lower()):
        return text
    text = _ROOT.sub(lambda found: "∛" if found[1] else "√", _TIMES_TEN.sub(" × ", text))
    return _SIGN.sub(_signed, _BELOW_ZERO.sub(r"-\1", text))


def _signed(found: re.Match[str]) -> str:
    sign = "±" if found["both"] else "- " if found["between"] else "-"
    return (
        (found["between"] or "") + found["markup"].lstrip() + sign + NUMBER_WORDS.get((found["word"] or "").lower(), "")
    )


def spell(text: str) -> str:
    """Return an answer or a gold as tidy LaTeX."""
    latex = tidy(in_symbols(fold_characters(text)))
    if (wrapped := _WRAPPED.fullmatch(latex)) and not _needs_brackets(wrapped[4] or ""):
        latex = tidy(next(filter(None, wrapped.groups())))
    latex = _TIMES.sub(r" \\times ", _CONSTANT.sub(r" \1", latex)).strip()
    return EMPTY_SET if _EMPTY.fullmatch(without_text_commands(latex)) else latex


def _needs_brackets(inside: str) -> bool:
    """`[x]` is a floor and `[1,250]` may be an interval, whereas `[63]` is 63."""
    return bool(re.search(r"(?<![\w\\])[a-z](?![a-z])|^\d,", inside))


def after_label(latex: str) -> str | None:
    r"""Return the 12 of `\textbf{(C)} 12`, where an option's letter stands beside its value."""
    if not (label := _LABEL.match(latex)):
        behind = _LABEL_BEHIND.fullmatch(latex)
        return behind[1] if behind else None
    value = r"\text{" * (label["open"] is not None) + latex[label.end() :]
    if re.match(r"[+*/^=,]|\W*(?:or|and)\b", rest := without_text_commands(value)) or re.search(r"\([A-J]\)", rest):
        return None
    return unwrap(value) if rest else None


def set_by_condition(latex: str) -> str | None:
    r"""Return `\{t : t < 1 or t > 2\}` as the algebra reads it: `\where x < 1 \lor x > 2`."""
    if not (found := _BY_CONDITION.fullmatch(latex)):
        return None
    condition = re.sub(r", ?[a-z] ?\\in ?(?:\\mathbb ?\{R\}|R)", "", without_text_commands(found["condition"], " "))
    condition = re.sub(r",? ?(?:\bor\b|或者?|\\vee\b)", r" \\lor ", condition)
    condition = re.sub(r",? ?(?:\band\b|且|\\wedge\b)|,", r" \\land ", condition)
    if set(re.findall(r"[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", condition))) - {"e"} != {found["name"]}:
        return None
    return r"\where " + re.sub(rf"(?<![a-zA-Z\\]){found['name']}(?![a-zA-Z])", "x", condition)
