"""The tables of a report as LaTeX, to `\\input` into a paper."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

from thinklab.analysis.summary import shortened, text_width
from thinklab.runs.notes import text_and_commands
from thinklab.views.exact import Exact
from thinklab.views.formats import tex
from thinklab.views.formats.content import Report
from thinklab.views.formats.study import StudyReport
from thinklab.views.formats.tex import escape as escape
from thinklab.views.tables import STAR, Table

_LONGEST_FLOAT, _PAGE = 36, 52  # Rows. A longer table breaks across pages, unless it is wide and fits on one.
_FOOT = 90  # Characters of notes for each row that a table leaves of its page. Further notes follow the table as text.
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
        said, deployment = [line for each in verdicts for line in each.lines], []
        if len(runs) == 1 and (finding := findings.pop(runs[0], None)):
            caption += [finding.lead, ", ".join(runs[0].facts)]
            said += [*finding.caveats, finding.headline, *finding.lines]
            deployment = list(finding.notes)
        else:
            said += [*notes, *(f"{run.name}: " * (len(runs) > 1) + caveat for run in runs for caveat in run.caveats)]
        said += [*_key(table), *([] if blocks else _terms(report)), *deployment]
        blocks.append(_table(caption, table, said))
        verdicts = []
    return blocks + [_conversation(*each) for each in report.conversations().items()]


def _study(report: StudyReport, folder: str, figures: dict[str, bytes]) -> list[str]:
    [(_, table, notes, _)], verdicts = report.sections(), report.verdicts
    caption = [report.given_title, *(each.headline for each in verdicts), *notes]
    said = [*(line for each in verdicts for line in each.lines), *verdicts[0].caveats, *_key(table), *_terms(report)]
    blocks = [_table(caption, table, said, wide=True)]
    for chart in report.charts():
        name = f"{folder}/{chart.name}.pdf"
        figures[name], words = chart.image("pdf")
        image = rf"\includegraphics[width=\linewidth,height=0.75\textheight,keepaspectratio]{{{name}}}"
        blocks.append("\n".join([r"\begin{figure*}[tbp]", r"\centering", image, _caption([words]), r"\end{figure*}"]))
    return blocks


def _key(table: Table | None) -> list[str]:
    return [f"{STAR} {table.star}" if table.star else "", table.key] if table else []


def _terms(report: Report) -> list[str]:
    return [f"{term}: {meaning}" for term, meaning in report.terms.items() if term in _DEFINED]


def _sentences(texts: Iterable[str | None]) -> str:
    return " ".join(escape(text if text.endswith((".", "?", "!", ":", "。")) else f"{text}.") for text in texts if text)


def _caption(texts: Sequence[str | None]) -> str:
    """A list of tables is read before this file's definitions, so its entry must do without them."""
    caption = _sentences(texts)
    entry = "" if (plain := tex.self_contained(caption)) == caption else f"[{{{plain}}}]"
    return rf"\caption{entry}{{{caption}}}"


def _notes(notes: list[str]) -> str:
    """Running text, in which each text to copy stands apart."""
    parts = []
    for text, commands in map(text_and_commands, filter(None, notes)):
        parts += [_sentences([text]), *(rf"\par{box}" for command in commands for box in tex.verbatim(command))]
    text = "\n".join(parts)
    return text and rf"{{\scriptsize\raggedright\noindent {text}\par}}"


def _table(caption: Sequence[str | None], table: Table | None, notes: list[str], *, wide: bool = False) -> str:
    """A `wide` one spans both columns of a page, and shrinks if even that is too narrow."""
    small, kind = r"\footnotesize\setlength{\tabcolsep}{3pt}", "table*" if wide else "table"
    start = [rf"\begin{{{kind}}}[{'tbp' if wide else 'htbp'}]", rf"\centering{_caption(caption)}\smallskip"]
    rows_used = len(table) + len(table.groups) if table else 0
    fit = sum(length <= _FOOT * (_PAGE - rows_used) for length in accumulate(map(len, notes)))
    end = [rf"\parbox{{\linewidth}}{{{_notes(notes[:fit])}}}", rf"\end{{{kind}}}", _notes(notes[fit:])]
    if table is None:
        return "\n".join([*start, *end])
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
    start = [rf"\begingroup{small}", rf"\begin{{longtable}}{{{columns}}}", rf"{_caption(caption)} \\"]
    end = [r"\end{longtable}", rf"{_notes(notes)}\endgroup"]
    return "\n".join([*start, *head, r"\endfirsthead", *head, r"\endhead", *body, *end])


def _conversation(heading: str, turns: list[Exact]) -> str:
    lines = [rf"\par\medskip{{\footnotesize\noindent\textbf{{{_sentences([heading])}}}\par"]
    for role, text in turns:
        lines += [rf"\smallskip\noindent\emph{{{escape(role)}:}}\par\nopagebreak", *tex.verbatim(text)]
    return "\n".join([*lines, "}"])


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
