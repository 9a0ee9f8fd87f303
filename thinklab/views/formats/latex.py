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

_LONGEST_FLOAT, _PAGE = 36, 52  # Rows. A longer table comes in parts, unless it is wide and fits on a page.
_LINE = 80  # Characters of a line of notes. Those that do not fit on the table's page follow it as text.
_LONGEST_CAPTION = 700  # Characters, which fit under the tallest figure.
_WIDEST = 74  # Characters of a row. A wider table gets smaller type.
_MOST_FLOATS = 16  # Between page breaks. LaTeX loses floats once about 50 wait for a page.
_DEFINED = ("Token", "Thinking", "Baseline", "Certified")


def render(report: Report, folder: str) -> tuple[bytes, dict[str, bytes]]:
    """The text, and the figures by their path from it."""
    figures: dict[str, bytes] = {}
    blocks = _study(report, folder, figures) if isinstance(report, StudyReport) else _runs(report)
    batches = (blocks[at : at + _MOST_FLOATS] for at in range(0, len(blocks), _MOST_FLOATS))
    body = "\n\n\\clearpage\n".join(map("\n\n".join, batches))
    packages = "booktabs,graphicx" if isinstance(report, StudyReport) else "booktabs"
    head = [rf"% Needs \usepackage{{{packages}}}."]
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
        blocks += _floats(caption, table, [said, key, ["To deploy it:", *deployment] * bool(deployment)])
        verdicts = []
    return blocks + [_conversation(*each) for each in report.conversations().items()]


def _study(report: StudyReport, folder: str, figures: dict[str, bytes]) -> list[str]:
    [(_, table, notes, _)], verdicts = report.sections(), report.verdicts
    caption = [report.given_title, *(each.headline for each in verdicts), *notes]
    said = [*(line for each in verdicts for line in each.lines), *verdicts[0].caveats]
    blocks = _floats(caption, table, [said, [table.key if table else "", *_terms(report)]], wide=True)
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


def _floats(
    caption: Sequence[str | None], table: Table | None, notes: list[list[str]], *, wide: bool = False
) -> list[str]:
    """One for each part of the table. Each spans a paper's two columns. `notes` are paragraphs."""
    parts = _parts(table, wide=wide) if table else [[]]
    room = _PAGE - len(parts[-1]) - 1.3 * len(_sentences(caption)) / _LINE
    fit = sum(lines <= room for lines in accumulate(map(_lines, notes)))
    foot, rest = ("\n".join(filter(None, map(_notes, own))) for own in (notes[:fit], notes[fit:]))
    floats = []
    for rows in parts:
        lines = [r"\begin{table*}[htbp]", r"\centering"]
        lines.append(_caption(caption) if rows is parts[0] else r"\tablename~\thetable, continued\par")
        if table:
            lines.append(rf"\smallskip{_tabular(table, rows, wide=wide)}\par")
        if rows is parts[-1]:
            lines.append(rf"\smallskip\parbox{{\linewidth}}{{{foot}}}")
        floats.append("\n".join([*lines, r"\end{table*}"]))
    if rest:
        floats[-1] += f"\n{_notes_to('Table')}\n{rest}"
    return floats


def _parts(table: Table, *, wide: bool) -> list[list[str]]:
    """The rows of each float. A group that goes on in the next one repeats its heading there."""
    most = _PAGE if wide and len(table) + len(table.groups) <= _PAGE else _LONGEST_FLOAT
    parts: list[list[str]] = [[]]
    for heading, rows in table.groups.items():
        title = rf"\multicolumn{{{len(table.columns)}}}{{@{{}}l}}{{\emph{{{escape(shortened(heading, 70))}}}}} \\"
        for index, (texts, starred) in enumerate(rows):
            if len(parts[-1]) >= most:
                parts.append([])
            if heading and not parts[-1]:
                parts[-1].append(title)
            elif heading and index == 0:
                parts[-1].append(rf"\addlinespace{title}")
            cells = [escape(text) for text in (f"{STAR} {texts[0]}" if starred else texts[0], *texts[1:])]
            parts[-1].append(_row([rf"\textbf{{{cell}}}" for cell in cells] if starred else cells))
    return parts


def _tabular(table: Table, rows: list[str], *, wide: bool) -> str:
    """A `wide` one shrinks to the page's width."""
    start = rf"\begin{{tabular}}{{@{{}}{'r' * len(table.columns)}@{{}}}}"
    head = _row([escape(column.head) for column in table.columns])
    tabular = "\n".join([start, r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])
    if wide:
        tabular = rf"\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{{tabular}}}"
    size, gap = ("scriptsize", 2) if not wide and sum(table.widths) > _WIDEST else ("footnotesize", 3)
    return rf"\{size}\setlength{{\tabcolsep}}{{{gap}pt}}{tabular}"


def _conversation(heading: str, turns: list[Exact]) -> str:
    lines = [rf"\par\medskip{{\footnotesize\noindent\textbf{{{_sentences([heading])}}}\par"]
    for role, text in turns:
        lines += [rf"\smallskip\noindent\emph{{{escape(role)}:}}\par\nopagebreak", tex.verbatim(text)]
    return "\n".join([*lines, "}"])


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
