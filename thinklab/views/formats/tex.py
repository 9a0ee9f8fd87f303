"""Any text as LaTeX that pdfLaTeX, XeLaTeX and LuaLaTeX all compile, with no package."""

from __future__ import annotations

import re
import unicodedata

from thinklab.views.markup import one_line
from thinklab.views.tables import NOTHING, STAR

_MATHS = dict(
    pair.split(":", 1)
    for pair in re.split(
        r"\s+",
        r"""α:\alpha β:\beta γ:\gamma δ:\delta ε:\varepsilon ϵ:\epsilon ζ:\zeta η:\eta θ:\theta ϑ:\vartheta ι:\iota
        κ:\kappa λ:\lambda μ:\mu µ:\mu ν:\nu ξ:\xi ο:o π:\pi ρ:\rho ς:\varsigma σ:\sigma τ:\tau υ:\upsilon φ:\varphi
        ϕ:\phi χ:\chi ψ:\psi ω:\omega Γ:\Gamma Δ:\Delta ∆:\Delta Θ:\Theta Λ:\Lambda Ξ:\Xi Π:\Pi Σ:\Sigma Υ:\Upsilon
        Φ:\Phi Ψ:\Psi Ω:\Omega ≤:\leq ⩽:\leq ≥:\geq ⩾:\geq ≠:\neq ≈:\approx ≃:\simeq ≅:\cong ∼:\sim ≡:\equiv ∝:\propto
        ≪:\ll ≫:\gg −:- ±:\pm ∓:\mp ×:\times ÷:\div ·:\cdot ⋅:\cdot ∘:\circ ∗:\ast ⊕:\oplus ⊗:\otimes
        ∇:\nabla √:\surd ∑:\sum ∏:\prod ∫:\int ∈:\in ∉:\notin ⊂:\subset ⊆:\subseteq ⊃:\supset ⊇:\supseteq ∪:\cup ∩:\cap
        ∅:\emptyset ∀:\forall ∃:\exists ¬:\neg ∧:\wedge ∨:\vee ⊥:\perp ⊤:\top ∥:\parallel ‖:\| ⟨:\langle ⟩:\rangle
        ⌊:\lfloor ⌋:\rfloor ⌈:\lceil ⌉:\rceil →:\rightarrow ←:\leftarrow ↔:\leftrightarrow ↑:\uparrow ↓:\downarrow
        ⇒:\Rightarrow ⇐:\Leftarrow ⇔:\Leftrightarrow ↦:\mapsto ℓ:\ell ′:{}' ″:{}'' °:{}^\circ †:\dagger ‡:\ddagger
        ✓:\surd ✗:\times ℝ:\mathbf{R} ℕ:\mathbf{N} ℤ:\mathbf{Z} ℚ:\mathbf{Q} ℂ:\mathbf{C} ∞:\infty ∂:\partial""",
    )
)
_MATHS |= {greek: rf"\mathrm{{{latin}}}" for greek, latin in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)}
for _mark, _signs in (("^", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ"), ("_", "₀₁₂₃₄₅₆₇₈₉₊₋ₙ")):
    _MATHS |= {sign: f"{{}}{_mark}{plain}" for sign, plain in zip(_signs, "0123456789+-n", strict=True)}
_SPECIAL = {
    **{character: f"${command}$" for character, command in _MATHS.items()},
    **{character: f"\\{character}" for character in "{}$&#_%"},
    **{character: f"{{{character}}}" for character in "[]*"},  # Else read as an argument of the command before.
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    NOTHING: "--",
    STAR: r"$\star$",
    "…": r"\dots{}",
}
# LaTeX knows these, but its default font encoding lacks them.
_SPECIAL |= {
    each: rf"\ifdefined\Umathcode {each}\else{{\fontencoding{{T1}}\selectfont {each}}}\fi{{}}"
    for each in "ąęįųǫĄĘĮŲǪðÐþÞđĐŋŊ«»‹›„‚˛"
}
_ACTIVE = re.compile(f"[{re.escape(''.join(_SPECIAL))}]|-(?=-)")  # Two hyphens would make a dash.
_VERBATIM = {" ": "\\ ", "'": r"\textquotesingle{}", "-": "-{}", ",": ",{}"}
_FOREIGN = re.compile("[^\x00-\x7fÀ-ÿ–—‘’“”]")  # what pdfLaTeX may not know
_MOST_AT_ONCE = 2500  # characters in a box, which cannot break across pages

# A PDF viewer copies the text between these as the first one gives it, whatever the line breaks on the page.
_MARK = (
    r"\providecommand{\thinklabmark}[1]{\ifdefined\pdfextension\pdfextension literal page{#1}"
    r"\else\ifnum0\ifdefined\pdfoutput\the\pdfoutput\fi>0 \pdfliteral page{#1}\else\special{pdf:code #1}\fi\fi}"
)


def escape(text: str) -> str:
    """On one line."""
    return _escaped(unicodedata.normalize("NFC", one_line(text)))


def verbatim(text: str) -> list[str]:
    """Boxes that keep every space and line break, and that a reader can copy from the PDF."""
    boxes, rest = [], text
    while rest:
        part = "".join(rest[:_MOST_AT_ONCE].splitlines(keepends=True)[:30])
        rest = rest[len(part) :]
        lines = ("".join(map(_typed, re.findall(r"\S{1,24} ?| ", line))) for line in part.split("\n"))
        shown = "\\par\n".join(rf"\strut {line}" for line in lines)
        start = rf"\thinklabmark{{/Span<</ActualText<FEFF{part.encode('utf-16-be').hex()}>>>BDC}}"
        boxes.append(
            rf"\noindent\parbox{{\linewidth}}{{\ttfamily\frenchspacing\raggedright\leavevmode{start}{shown}\thinklabmark{{EMC}}}}\par"
        )
    return boxes


def definitions(body: str) -> list[str]:
    """The lines that must stand before this text. pdfLaTeX prints a character that it lacks as its number."""
    lines = [_MARK] * (r"\thinklabmark" in body)
    for character in sorted(set(_FOREIGN.findall(body))):
        name = rf"\csname u8:\detokenize{{{character}}}\endcsname"
        lines.append(rf"\expandafter\providecommand{name}{{{_number(character)}}}")
    return lines


def self_contained(escaped: str) -> str:
    """For a place that the definitions do not reach."""
    return _FOREIGN.sub(lambda match: _number(match[0]), escaped)


def _number(character: str) -> str:
    return rf"{{[}}U+{ord(character):04X}{{]}}\hspace{{0pt plus 2em}}"


def _escaped(text: str) -> str:
    return _ACTIVE.sub(lambda match: _SPECIAL.get(match[0], "-{}"), text)


def _typed(word: str) -> str:
    """After which the line may break."""
    word, end = (word[:-1], " ") if word[1:].endswith(" ") else (word, r"\allowbreak{}")
    return "".join(rf"{{\char{ord(c)}}}" if c in "\\{}_^~" else _VERBATIM.get(c) or _escaped(c) for c in word) + end
