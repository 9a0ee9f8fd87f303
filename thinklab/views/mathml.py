"""A formula as MathML, which a browser typesets with no script. Only what is on the lists here gets through."""

from __future__ import annotations

import functools
import html
import re
from itertools import accumulate
from xml.etree.ElementTree import Element, ParseError, fromstring

from markupsafe import Markup, escape
from math_core import LatexError, LatexToMathML

from thinklab.views.formulas import Formula
from thinklab.views.markup import visible

_LONGEST = 2_000  # characters of LaTeX
_DEEPEST, _MOST_COMMANDS = 24, 200  # The converter recurses, and a full stack would end the process.
_MOST_OPEN = 12  # Each bracket that is left open doubles the converter's time.
_WIDE = 16  # symbols in a row that cannot be broken, which a phone may have no room for

_TAGS = {
    *("mi", "mn", "mo", "mtext", "mspace", "mrow", "mpadded", "mfrac", "msqrt", "mroot", "menclose"),
    *("msub", "msup", "msubsup", "munder", "mover", "munderover", "mmultiscripts", "mprescripts"),
    *("mtable", "mtr", "mtd", "b", "i"),
}
_LENGTH = r"0|[0-3](\.[0-9]+)?em"
_ATTRIBUTES = {
    **dict.fromkeys(("width", "lspace", "rspace", "minsize", "maxsize", "linethickness"), _LENGTH),
    **dict.fromkeys(("stretchy", "symmetric", "largeop", "movablelimits", "displaystyle"), "true|false"),
    **dict.fromkeys(("accent", "accentunder"), "true|false"),
    "form": "prefix|infix|postfix",
    "mathvariant": "normal",
    "scriptlevel": "[012]",
}
# No style is kept. These few, of a table's cells and of enclosures, become classes of trace.css.
_CLASSES = {
    "mtd": ("style", {"text-align: left": "tl", "text-align: right": "tr", "border-right": "br", "border-top": "bt"}),
    "menclose": ("notation", {"box": "boxed", "strike": "struck"}),
}
_BREAK_AFTER = set("=+−<>≤≥≈≠≡⇒⟹⟺→×,")
# A macro can multiply a formula's size, and these others would hide what they hold.
_REFUSED = re.compile(r"\\(?:[egx]?def|let|[a-z]*command|Declare[a-zA-Z]*|label|tag)(?![a-zA-Z])")
_NESTING = re.compile(r"(\{|\\left\b|\\begin\b)|\}|\\right\b|\\end\b|(\\[^a-zA-Z])")
_OPENER = re.compile(
    r"(?<!\\left)(?:[(\[⌈⌊⌜⌞⎰❲⟅-⟯⦃-⧼]|\\(?:\{|l(?![deno]|am|im)|ulcorner|pm?od|(?i:bigg?l|bra|ket|set(?!m))))"
)
_PLAIN_PAIR = re.compile(r"(?<!\\left)\([^\\{}()&]*[^\W_]\s*\)")  # in others, a command may take the closing bracket
_MACROS = {  # common in benchmarks, and unknown to the converter
    "overarc": r"\overset{\frown}{#1}",
    "mbox": r"\text{#1}",
    "emph": r"\textit{#1}",
    "framebox": r"\fbox{#1}",
    "dotsb": r"\cdots",
    "dotsm": r"\cdots",
    "dotsc": r"\ldots",
}
_CONVERTER = LatexToMathML(macros=_MACROS, allow_unreliable_rendering=True, fancy_error=False)


class _NotAllowed(Exception):
    pass


@functools.lru_cache(maxsize=8192)
def typeset(formula: Formula) -> Markup | None:
    """One `math` element for each part between which a line may break. None if the formula must stay as its source."""
    latex = formula.latex
    if _is_too_large(latex) or visible(latex) != latex or _REFUSED.search(latex):
        return None
    latex = re.sub(r"\\.|%", lambda found: r"\%" if found[0] == "%" else found[0], latex)  # never meant as a comment
    latex = re.sub(r"(\\(?:begin|end)\{(?:align|equation|gather|multline))\}", r"\1*}", latex)  # invent no numbers
    latex = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "{,}", latex)  # or 88,000 would look like two numbers
    latex = latex.replace("√", r"\text{√}")
    try:
        converted = _CONVERTER.convert_with_local_state(latex, displaystyle=formula.display)
        # XML knows only five of HTML's entities.
        root = fromstring(re.sub(r"&\w+;", lambda entity: html.escape(html.unescape(entity[0])), converted))
        parts = [_part(elements, formula.display) for elements in _broken(root)]
    except (LatexError, ParseError, _NotAllowed):
        return None
    return Markup("<wbr>".join(parts)) if "".join(root.itertext()).strip() else None


def _is_too_large(latex: str) -> bool:
    if len(latex) > _LONGEST or latex.count("\\") > _MOST_COMMANDS:
        return True
    if len(_OPENER.findall(latex)) - len(_PLAIN_PAIR.findall(latex)) > _MOST_OPEN:
        return True
    steps = (1 if opener else 0 if escaped else -1 for opener, escaped in _NESTING.findall(latex))
    return max(accumulate(steps, initial=0)) > _DEEPEST


def _broken(root: Element) -> list[list[Element]]:
    """Browsers break no line inside a formula."""
    parts: list[list[Element]] = [[]]
    for element in root:
        parts[-1].append(element)
        if element.tag == "mo" and element.text in _BREAK_AFTER and element.get("rspace") != "0":
            parts.append([])
    return [part for part in parts if part]


def _part(elements: list[Element], display: bool) -> str:
    attributes = ' displaystyle="true"' * display
    part = f"<math{attributes}>{''.join(_allowed(element, 0) for element in elements)}</math>"
    symbols = sum(len(text) for element in elements for text in element.itertext())
    wide = symbols > _WIDE or part.count("<mspace") + part.count("<mtd") > 3
    return f'<span class="wide">{part}</span>' if wide else part


def _allowed(element: Element, depth: int) -> str:
    """Written anew, so that nothing of the converter's output reaches the page unread."""
    if element.tag not in _TAGS or depth > _DEEPEST:
        raise _NotAllowed
    kept = {
        name: value
        for name, value in element.attrib.items()
        if name in _ATTRIBUTES and re.fullmatch(_ATTRIBUTES[name], value)
    }
    source, known = _CLASSES.get(element.tag, ("", {}))
    if classes := [name for words, name in known.items() if words in element.get(source, "")]:
        kept["class"] = " ".join(classes)
    tag = "mrow" if element.tag == "menclose" else element.tag  # Chromium would draw no enclosure, and Firefox a second
    attributes = "".join(f' {name}="{value}"' for name, value in kept.items())
    inside = _text(element.text) + "".join(_allowed(child, depth + 1) + _text(child.tail) for child in element)
    return f"<{tag}{attributes}>{inside}</{tag}>"


def _text(text: str | None) -> str:
    return str(escape(visible(text or "")))
