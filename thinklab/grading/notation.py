"""Bring the many ways of writing one answer to one spelling. Everything here takes time linear in the text."""

import re
import unicodedata
from collections.abc import Iterator

BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"-?\d+(?:\.\d+)?(?=[$\s]|\\[)\]])")
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_MINUS = re.compile(r"(?<!正)负 ?(?=\d)")
_FOREIGN_DIGIT = re.compile(r"(?![0-9])\d")
_PUNCTUATION = str.maketrans({"−": "-", "–": "-", "⁄": "/", "’": "'", "“": '"', "”": '"', "\u200b": "", "\ufeff": ""})
_SYMBOLS = str.maketrans(
    {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup ", "∈": r"\in ", "≈": r"\approx ", "∅": r"\emptyset "}
)
_DELIMITERS = (("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"), ("**", "**"), ("*", "*"), ("__", "__"))
_QUOTES = (("`", "`"), ('"', '"'), ("'", "'"), ("「", "」"))
_STYLE = re.compile(r"\\(?:mathbf|boldsymbol|bm|mathit|underline|boxed|fbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_TEXT = re.compile(r"\\text\{((?:[^{}]|\{[^{}]*\})*)\}")
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle)(?![a-zA-Z])", ""),
        (r"(?<!\\)\\!\s*", ""),
        (r"(?<!\\)\\(?:[,;: ]|q?quad)|~", " "),
        (r"\{([,:])\}", r"\1"),
        (r"\{\\rm\b ?", r"\\text{"),
        (r"\\textmu\b", r"\\mu"),
        (r"\\mathring\{\\(?:text|mathrm)\{A\}\}", r"\\AA"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|mbox|(?:math)?rm)\s*\{", r"\\text{"),
        (r"\\frac\s*(\d)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\})\s*(\d)", r"\1{\2}"),
        (r"√\s*(\d+(?:\.\d+)?|[a-z])", r"\\sqrt{\1}"),
        (r"(?:√|(?<![\\a-z])sqrt)\s*\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"∛\s*(\d+(?:\.\d+)?|\([^()]*\))", r"\\sqrt[3]{\1}"),
        (r"(?<![\\a-z{])ln(?= ?[\d(])", r"\\ln"),
        (r"√(?=\{)", r"\\sqrt"),
        (r"\\sqrt\s*(\d)", r"\\sqrt{\1}"),
        (r"(?<![\\a-zA-Z])pi(?![a-zA-Z])", r"\\pi "),
        (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\(?:text)?degree", "°"),
        (r"\\([%$])", r"\1"),
        (r"(?<=\d) ?(?:\\Omega|Ω)$", " ohm"),
        (r"(?i)^(\\text\{)?(?:the )?(?:final )?answer(?: is:?|:) ?", r"\1"),
        (r"^\\text\{ ?\}", ""),
        (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
        (r"\s+", " "),
    )
]


def fold_characters(text: str) -> str:
    """Make full-width forms and the digits of other scripts ASCII, without turning 2² into 22 or 1½ into 11/2."""
    if text.isascii():
        return text
    text = _MINUS.sub("-", text)
    text = _SUPERSCRIPTS.sub(lambda found: "^{" + found[0] + "}", text)
    text = _SUBSCRIPTS.sub(lambda found: "_{" + found[0] + "}", text)
    text = unicodedata.normalize("NFKC", _VULGAR_FRACTION.sub(r" \g<0>", text)).translate(_PUNCTUATION)
    return _FOREIGN_DIGIT.sub(lambda found: str(int(found[0])), text)


def with_boxes(text: str) -> str:
    r"""Write the box tokens of the GLM models as `\boxed{}`. One that a cut left open stays open."""
    return text.replace("<|begin_of_box|>", r"\boxed{").replace("<|end_of_box|>", "}")


def boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start, end and content of each whole box that holds something, in order."""
    opening = {found.end(): found.start() for found in BOX.finditer(text)}
    if not opening:
        return
    closing, stack = {}, []
    for brace in _BRACE.finditer(text, min(opening)):
        if brace[0] == "{":
            stack.append(brace.start())
        elif brace[0] == "}" and stack:
            closing[stack.pop()] = brace.start()
    end = 0
    for brace_at, start in opening.items():
        if start < end:
            continue
        if brace_at in closing:
            end = closing[brace_at] + 1
            if (content := text[brace_at + 1 : end - 1].strip()).strip(".?… "):
                yield start, end, content
        elif number := _UNBRACED.match(text, brace_at):
            yield start, number.end(), number[0]


def unwrap(text: str) -> str:
    """Drop what surrounds an answer: maths delimiters, emphasis, quotes and a full stop."""
    for _ in range(4):
        text = text.strip().rstrip("。").removesuffix(".").strip()
        for left, right in _DELIMITERS + _QUOTES:
            inside = text[len(left) : -len(right)] if text.startswith(left) and text.endswith(right) else ""
            if inside and right not in inside.replace(r"\$", ""):
                text = inside
                break
        else:
            break
    return text.strip()


def tidy(text: str) -> str:
    """Return LaTeX without its spacing and styling, and with one name for each command."""
    text = unwrap(text).translate(_SYMBOLS)
    text = _STYLE.sub(r"\1", _STYLE.sub(r"\1", text))
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return unwrap(text)


def without_text_commands(text: str, gap: str = "") -> str:
    r"""Replace each \text{...} of tidy LaTeX by its words, with `gap` before them."""
    return _TEXT.sub(gap + r"\1", text).strip()
