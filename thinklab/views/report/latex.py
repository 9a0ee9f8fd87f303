"""A report's tables as LaTeX floats, to `\\input` into a paper. They compile with pdfLaTeX, XeLaTeX or LuaLaTeX."""

import hashlib
import json
import os
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from thinklab.analysis.text import shortened, text_width
from thinklab.notes import exact_json
from thinklab.views.markup import Paragraph, one_line, sentences
from thinklab.views.report.document import Document, Figure, Finding, Requests, Section, TableBlock, Terms
from thinklab.views.tables import NOTHING, STAR, TextTable

# A float cannot break across pages, so a table comes in parts, and notes that would overrun a page follow the float.
_PAGE_LINES = 44
_CAPTION_LENGTH, _NOTE_LENGTH = 60, 125  # characters that take the height of one such line
_TABLE_LINES, _FIGURE_LINES = 32, 34
_FEWEST_CONTINUED = 4  # rows. Fewer join the float before, which shrinks to fit
# Those counts are for 10-point type on a usual page. On any other, a float that is too tall shrinks to fit.
_FITTED = r"\ifdim\dimexpr\ht2+\dp2>0.98\textheight\resizebox*{!}{0.98\textheight}{\copy2}\else\box2\fi"
_MOST_FLOATS = 16  # between page breaks, since LaTeX loses floats once about 50 wait for a page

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
    character: rf"\ifdefined\Umathcode {character}\else{{\fontencoding{{T1}}\selectfont {character}}}\fi{{}}"
    for character in "ąęįųǫĄĘĮŲǪðÐþÞđĐŋŊ«»‹›„‚˛"
}
_ACTIVE = re.compile(f"[{re.escape(''.join(_SPECIAL))}]|-(?=-)")  # Two hyphens would make a dash.
_VERBATIM = {" ": r"\space{}", "'": r"\textquotesingle{}", "-": "-{}", ",": ",{}"}
_VERBATIM |= {character: rf"{{\char{ord(character)}}}" for character in "\\{}_^~"}
_FOREIGN = re.compile("[^\x00-\x7fÀ-ÿ–—‘’“”]")  # what pdfLaTeX may not know


def write(document: Document, path: Path) -> dict[Path, bytes]:
    """The first table has the answer, and each of the others the caveats. The rest follows as notes to the first."""
    files: dict[Path, bytes] = {}
    first, *others = document.blocks(TableBlock)
    answers = [block for block in document.sections[0].blocks if isinstance(block, Finding)]
    notes = [note for finding in answers for note in _notes_of(finding, in_caption=finding is answers[0])]
    told = document._replace(sections=list(takewhile(_comes_before_the_tables, document.sections[1:])))
    rest = [note for block in told.blocks(Requests) for note in _deployment_notes(block)]
    rest += [note for finding in told.blocks(Finding) for note in _notes_of(finding, in_caption=False)]
    rest += [Paragraph(f"{term}: {text}") for block in document.blocks(Terms) for term, text in block.meanings.items()]
    caption = [document.title, answers[0].headline, answers[0].lead, answers[0].facts]
    floats = _table_floats(first, caption, notes, rest)
    for block in others:
        floats += _table_floats(block, [], list(map(Paragraph, document.caveats)))
    for figure in document.blocks(Figure):
        if figure.panels:
            name = f"{_figure_folder(path.stem)}/{figure.name}.pdf"
            files[path.parent / name], text = figure.image("pdf")
            image = rf"\includegraphics[width=\linewidth,height=0.7\textheight,keepaspectratio]{{{name}}}"
            floats.append(_float("figure", [image, _caption([figure.heading])], _FIGURE_LINES, [Paragraph(text)]))

    batches = (floats[start : start + _MOST_FLOATS] for start in range(0, len(floats), _MOST_FLOATS))
    body = "\n\n\\clearpage\n".join(map("\n\n".join, batches))
    head = [r"% Needs \usepackage{booktabs,graphicx}."]
    if text_width(body) > len(body):
        head.append(r"% For its Chinese, compile with XeLaTeX and \usepackage{xeCJK}.")
    for character in sorted(set(_FOREIGN.findall(body))):  # pdfLaTeX then prints one that it lacks as its number.
        name = rf"\csname u8:\detokenize{{{character}}}\endcsname"
        head.append(rf"\expandafter\providecommand{name}{{{_number(character)}}}")
    return files | {path: "\n".join([*head, body, ""]).encode()}


def _figure_folder(stem: str) -> str:
    """A name that LaTeX can read. Where the report's own is not, a hash keeps it apart from others."""
    readable = re.sub(r"[^A-Za-z0-9_-]", "-", stem)
    if readable != stem:
        readable = f"{readable.strip('-') or 'study'}-{hashlib.sha256(os.fsencode(stem)).hexdigest()[:8]}"
    return f"{readable}_figures"


def _notes_of(finding: Finding, *, in_caption: bool) -> list[Paragraph]:
    opening = [] if in_caption else [finding.name and f"Run {finding.name}:", finding.headline, finding.lead]
    return [Paragraph(sentences(opening)), *finding.evidence, *finding.caveats]


def _deployment_notes(block: Requests) -> list[Paragraph]:
    notes = [Paragraph(block.name and f"To deploy {block.name}:"), *block.notes]
    for _, requests, own_notes in block.servers[: 1 if block.name else None]:  # Many runs would fill pages.
        notes += [*(Paragraph(f"{label}:", (exact_json(json.loads(text)),)) for label, text in requests), *own_notes]
    return notes


def _comes_before_the_tables(section: Section) -> bool:
    return not isinstance(section.blocks[0], TableBlock)


def _table_floats(
    block: TableBlock, caption: list[str], notes: list[Paragraph], rest: Sequence[Paragraph] = ()
) -> list[str]:
    """One for each part of the table. The first has the caption, and the last the notes."""
    caption = [*caption, block.heading, block.text]
    if not block.table:
        return [_float("table", [_caption(caption)], 0, notes, rest)]
    table, floats = block.table.brief(), []
    parts, caption_lines = _table_parts(table), len(sentences(caption)) / _CAPTION_LENGTH
    for rows in parts:
        top = _caption(caption) if rows is parts[0] else r"\tablename~\thetable, continued\par"
        below, after = ([Paragraph(table.key), *notes], rest) if rows is parts[-1] else ([], ())
        height = len(rows) + (caption_lines if rows is parts[0] else 1)
        floats.append(_float("table", [top, _tabular(table, rows)], height, below, after))
    return floats


def _float(kind: str, content: list[str], height: float, notes: list[Paragraph], rest: Sequence[Paragraph] = ()) -> str:
    """It spans a paper's two columns. `height` is about that of the content, in lines. The `rest` follows the float."""
    inside: list[str] = []
    after: list[str] = []
    for number, (text, commands) in enumerate([*notes, *rest]):
        height += (len(text) + sum(map(len, commands))) / _NOTE_LENGTH + 1.5 * len(commands)
        place = inside if height <= _PAGE_LINES and number < len(notes) else after
        place.extend(filter(None, [escape(sentences([text])), *map(_verbatim, commands)]))
    lines = [rf"\begin{{{kind}*}}[!htbp]", r"\centering\setbox2=\vbox{\centering", *content]
    lines += [rf"\smallskip\parbox{{\linewidth}}{{{_small(inside)}}}}}", _FITTED, rf"\end{{{kind}*}}"]
    if after:
        heading = rf"\par\noindent{{\scriptsize\bfseries Notes to {kind.capitalize()}~\the{kind}}}\par\nopagebreak"
        lines += [heading, _small(after)]
    return "\n".join(lines)


def _small(lines: list[str]) -> str:
    return r"{\smallskip\scriptsize\raggedright\noindent " + "\n".join(lines) + r"\par}"


def _table_parts(table: TextTable) -> list[list[str]]:
    """The lines of each float. A group that goes on in the next float repeats its heading there."""
    parts: list[list[str]] = [[]]
    left = len(table)
    for heading, rows in table.groups.items():
        title = rf"\multicolumn{{{len(table.columns)}}}{{@{{}}l}}{{\emph{{{escape(shortened(heading, 70))}}}}} \\"
        for number, row in enumerate(rows):
            if len(parts[-1]) >= _TABLE_LINES and left >= _FEWEST_CONTINUED:
                parts.append([])
            left -= 1
            if heading and not parts[-1]:
                parts[-1].append(title)
            elif heading and number == 0:
                parts[-1] += [r"\addlinespace", title]
            if row.starred:
                texts = [rf"\textbf{{{escape(text)}}}" for text in (f"{STAR} {row.texts[0]}", *row.texts[1:])]
            else:
                texts = [escape(text) for text in row.texts]
            parts[-1].append(_row(texts))
    return parts


def _tabular(table: TextTable, rows: list[str]) -> str:
    """One that is too wide shrinks to the page's width."""
    start = rf"\begin{{tabular}}{{@{{}}{'r' * len(table.columns)}@{{}}}}"
    head = _row([escape(column.head) for column in table.columns])
    tabular = "\n".join([start, r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])
    width = r"\ifdim\width>\linewidth\linewidth\else\width\fi"
    return rf"\smallskip\footnotesize\setlength{{\tabcolsep}}{{3pt}}\resizebox{{{width}}}{{!}}{{{tabular}}}\par"


def _row(texts: list[str]) -> str:
    return " & ".join(texts) + r" \\"


def _caption(texts: Sequence[str]) -> str:
    caption = escape(sentences(texts))
    entry = _FOREIGN.sub(lambda match: _number(match[0]), caption)  # A list of tables is read before this file.
    return rf"\caption{{{caption}}}" if entry == caption else rf"\caption[{{{entry}}}]{{{caption}}}"


def escape(text: str) -> str:
    """Running text, on one line."""
    return _escaped(unicodedata.normalize("NFC", one_line(text)))


def _escaped(text: str) -> str:
    return _ACTIVE.sub(lambda match: _SPECIAL.get(match[0], "-{}"), text)


def _verbatim(text: str) -> str:
    """A paragraph in typewriter type that keeps every space, and may break inside a long word."""
    typed = ""
    for word in re.findall(r"\S{1,24} ?|\s", text):
        typed += "".join(_VERBATIM.get(character) or _escaped(character) for character in word) + r"\allowbreak "
    source = textwrap.fill(typed, 120, break_long_words=False, break_on_hyphens=False)  # TeX's lines have a limit.
    return rf"\par{{\ttfamily\frenchspacing\raggedright {source}\par}}"


def _number(character: str) -> str:
    return rf"{{[}}U+{ord(character):04X}{{]}}\hspace{{0pt plus 2em}}"
