"""The tables of a report as LaTeX, to `\\input` into a paper."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate

from thinklab.analysis.summary import shortened, text_width
from thinklab.runs.notes import exact_json, text_and_commands, with_commands
from thinklab.views.exact import Exact
from thinklab.views.formats import tex
from thinklab.views.formats.content import Report
from thinklab.views.formats.study import StudyReport
from thinklab.views.formats.tex import escape as escape
from thinklab.views.markup import one_line
from thinklab.views.tables import STAR, Table

_LONGEST_FLOAT, _PAGE = 36, 52  # Rows. A longer table breaks across pages, unless it is wide and fits on one.
_LINE = 80  # Characters of a line of notes. Those that do not fit on the table's page follow it as text.
_LONGEST_CAPTION = 700  # Characters, which fit under the tallest figure.
_WIDEST = 74  # Characters of a row. A wider table gets smaller type.
# In a paper of two columns no table fits in one. A float spans both, and a longtable gets pages of one column.
_IF_TWO = r"\ifdim\columnwidth<\textwidth"
_SPAN = _IF_TWO + r"\def\table{\csname table*\endcsname}\def\endtable{\csname endtable*\endcsname}\fi"
_OWN_PAGES = rf"\let\thinklabresume\relax{_IF_TWO}\onecolumn\let\thinklabresume\twocolumn\fi"
_DEFINED = ("Token", "Thinking", "Baseline", "Certified")


def render(report: Report, folder: str) -> tuple[bytes, dict[str, bytes]]:
    """The text, and the figures by their path from it."""
    figures: dict[str, bytes] = {}
    blocks = _study(report, folder, figures) if isinstance(report, StudyReport) else _runs(report)
    body = "\n\n".join(blocks)
    packages = [
        "booktabs",
        *["longtable"] * (r"\begin{longtable}" in body),
        *["graphicx"] * isinstance(report, StudyReport),
    ]
    head = [rf"% Needs \usepackage{{{','.join(packages)}}}."]
    if text_width(body) > len(body):
        head.append(r"% For its Chinese, compile with XeLaTeX and \usepackage{xeCJK}.")
    return "\n".join([*head, *tex.definitions(body), body, ""]).encode(), figures


def _runs(report: Report) -> list[str]:
    """The first caption holds the verdicts. A run's first table has its finding, and the first of all the terms."""
    blocks: list[str] = []
    verdicts = report.verdicts
    findings = dict(zip(report.runs, report.opening, strict=True))
    for heading, table, notes, runs in report.sections(brief=True):
        named = f"Run {heading}" if heading and report.several else heading
        caption = [report.given_title, *(each.headline for each in verdicts), named]
        said, deployment = [line for each in verdicts for line in (each.facts, *each.lines)], []
        if len(runs) == 1 and (finding := findings.pop(runs[0], None)):
            caption += [finding.lead, ", ".join(runs[0].facts)]
            said += [*finding.caveats, finding.headline, *finding.lines]
            deployment = list(finding.notes)
            for name, request in finding.requests.items():
                deployment.append(with_commands(f"{one_line(name)}:", [exact_json(json.loads(request))]))
        else:
            said += [*notes, *(f"{run.name}: " * (len(runs) > 1) + caveat for run in runs for caveat in run.caveats)]
        key = [table.key if table else "", *([] if blocks else _terms(report))]
        blocks.append(_table(caption, table, [said, key, ["To deploy it:", *deployment] * bool(deployment)]))
        verdicts = []
    return blocks + [_conversation(*each) for each in report.conversations().items()]


def _study(report: StudyReport, folder: str, figures: dict[str, bytes]) -> list[str]:
    [(_, table, notes, _)], verdicts = report.sections(), report.verdicts
    caption = [report.given_title, *(each.headline for each in verdicts), *notes]
    said = [*(line for each in verdicts for line in each.lines), *verdicts[0].caveats]
    blocks = [_table(caption, table, [said, [table.key if table else "", *_terms(report)]], wide=True)]
    for chart in report.charts():
        name = f"{folder}/{chart.name}.pdf"
        figures[name], words = chart.image("pdf")
        blocks.append(_figure(name, words))
    return blocks


def _figure(path: str, caption: str) -> str:
    """A float cannot break across pages, so the end of a long caption follows it as text."""
    sentences = re.split(r"(?<=\.) ", caption)
    fit = max(sum(length <= _LONGEST_CAPTION for length in accumulate(map(len, sentences))), 1)
    kept, rest = sentences[:fit], sentences[fit:]
    image = rf"\includegraphics[width=\linewidth,height=0.7\textheight,keepaspectratio]{{{path}}}"
    said = _caption([*kept, "The notes to this figure have more" if rest else None])
    lines = [r"\begin{figure*}[tbp]", r"\centering", image, said, r"\end{figure*}"]
    return "\n".join([*lines, *([_notes_to("Figure"), _notes(rest)] if rest else [])])


def _notes_to(kind: str) -> str:
    return rf"\par\noindent{{\scriptsize\bfseries Notes to {kind}~\the{kind.lower()}}}\par\nopagebreak"


def _terms(report: Report) -> list[str]:
    return [
        f"{term}: {meaning}" for term, meaning in report.terms.items() if term in _DEFINED or term.startswith("Rule ")
    ]


def _sentences(texts: Iterable[str | None]) -> str:
    escaped = filter(None, map(escape, filter(None, texts)))
    return " ".join(text if text.endswith((".", "?", "!", ":", "。")) else f"{text}." for text in escaped)


def _caption(texts: Sequence[str | None]) -> str:
    """A list of tables is read before this file's definitions, so its entry must do without them."""
    caption = _sentences(texts)
    entry = "" if (plain := tex.self_contained(caption)) == caption else f"[{{{plain}}}]"
    return rf"\caption{entry}{{{caption}}}"


def _notes(notes: list[str]) -> str:
    """Running text, in which each text to copy stands apart."""
    parts = []
    for text, commands in map(text_and_commands, filter(None, notes)):
        parts += [_sentences([text]), *map(tex.verbatim, commands)]
    text = "\n".join(parts)
    return text and rf"{{\smallskip\scriptsize\raggedright\noindent {text}\par}}"


def _lines(notes: list[str]) -> float:
    """About how many they take."""
    return 1 + sum(len(note) / _LINE + 2 * len(text_and_commands(note)[1]) for note in notes)


def _table(caption: Sequence[str | None], table: Table | None, notes: list[list[str]], *, wide: bool = False) -> str:
    """`notes` are paragraphs. A `wide` table shrinks to the page's width, and may fill a page."""
    kind, rows_used = "table*" if wide else "table", len(table) + len(table.groups) if table else 0
    start = [rf"\begin{{{kind}}}[{'tbp' if wide else 'htbp'}]", rf"\centering{_caption(caption)}\smallskip"]
    room = _PAGE - rows_used - 1.3 * len(_sentences(caption)) / _LINE
    fit = sum(lines <= room for lines in accumulate(map(_lines, notes)))
    foot, rest = ("\n".join(filter(None, map(_notes, part))) for part in (notes[:fit], notes[fit:]))
    end = [rf"\parbox{{\linewidth}}{{{foot}}}", rf"\end{{{kind}}}"]
    if not wide:
        start, end = [rf"\begingroup{_SPAN}", *start], [*end, r"\endgroup"]
    if rest:
        end += [_notes_to("Table"), rest]
    if table is None:
        return "\n".join([*start, *end])
    size, gap = ("scriptsize", 2) if not wide and sum(table.widths) > _WIDEST else ("footnotesize", 3)
    small = rf"\{size}\setlength{{\tabcolsep}}{{{gap}pt}}"
    count = len(table.columns)
    columns = f"@{{}}{'r' * count}@{{}}"
    head = [r"\toprule", _row([escape(column.head) for column in table.columns]), r"\midrule"]
    body: list[str] = []
    for heading, rows in table.groups.items():
        if heading:
            body += [r"\addlinespace"] if body else []
            body.append(rf"\multicolumn{{{count}}}{{@{{}}l}}{{\emph{{{escape(shortened(heading, 70))}}}}} \\*")
        for texts, starred in rows:
            cells = [escape(text) for text in (f"{STAR} {texts[0]}" if starred else texts[0], *texts[1:])]
            body.append(_row([rf"\textbf{{{cell}}}" for cell in cells] if starred else cells))
    body.append(r"\bottomrule")
    if rows_used <= (_PAGE if wide else _LONGEST_FLOAT):
        tabular = "\n".join([rf"\begin{{tabular}}{{{columns}}}", *head, *body, r"\end{tabular}"])
        if wide:
            tabular = rf"\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{{tabular}}}"
        return "\n".join([*start, small, rf"{tabular}\par\smallskip", *end])
    start = [_OWN_PAGES, rf"\begingroup{small}", rf"\begin{{longtable}}{{{columns}}}", rf"{_caption(caption)} \\"]
    end = [r"\end{longtable}", *filter(None, map(_notes, notes)), r"\endgroup\thinklabresume"]
    return "\n".join([*start, *head, r"\endfirsthead", *head, r"\endhead", *body, *end])


def _conversation(heading: str, turns: list[Exact]) -> str:
    lines = [rf"\par\medskip{{\footnotesize\noindent\textbf{{{_sentences([heading])}}}\par"]
    for role, text in turns:
        lines += [rf"\smallskip\noindent\emph{{{escape(role)}:}}\par\nopagebreak", tex.verbatim(text)]
    return "\n".join([*lines, "}"])


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
