"""Any text as LaTeX that pdfLaTeX, XeLaTeX and LuaLaTeX all compile, with no package."""

from __future__ import annotations

import re
import textwrap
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


def escape(text: str) -> str:
    """On one line."""
    return _escaped(unicodedata.normalize("NFC", one_line(text)))


def verbatim(text: str) -> str:
    """Paragraphs in typewriter type that keep every space and line break."""
    paragraphs = []
    for line in text.split("\n"):
        typed = "".join(map(_typed, re.findall(r"\S{1,24} ?| ", line)))
        # TeX cannot read a source line of any length.
        paragraphs.append(textwrap.fill(rf"\strut {typed}\par", 120, break_long_words=False, break_on_hyphens=False))
    return "\n".join([r"\par{\ttfamily\frenchspacing\raggedright", *paragraphs, "}"])


def definitions(body: str) -> list[str]:
    """The lines that must stand before this text. pdfLaTeX prints a character that it lacks as its number."""
    lines = []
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
    word, end = (word[:-1], " ") if word[1:].endswith(" ") else (word, r"\allowbreak ")
    return "".join(rf"{{\char{ord(c)}}}" if c in "\\{}_^~" else _VERBATIM.get(c) or _escaped(c) for c in word) + end
