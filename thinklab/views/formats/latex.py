"""The tables of a report as LaTeX, to `\\input` into a paper."""

from __future__ import annotations

import re

from thinklab.analysis.summary import shortened, text_width
from thinklab.views.conversations import Turn
from thinklab.views.formats.content import Report
from thinklab.views.markup import one_line
from thinklab.views.tables import NOTHING, STAR, Table

_LONGEST_FLOAT = 36  # Rows. A longer table breaks across pages.
_SPECIAL = {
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
    "−": "$-$",
    NOTHING: "--",
    STAR: r"$\star$",
    "…": r"\dots{}",
    "·": r"$\cdot$",
}
_ACTIVE = re.compile(f"[{re.escape(''.join(_SPECIAL))}]|-(?=-)")  # Two hyphens would make a dash.


def render(report: Report) -> bytes:
    blocks = []
    for index, (heading, table, notes) in enumerate(report.sections(brief=True)):
        if index < len(report.runs):
            overview = report.runs[index]
            caption = [report.given_title, heading, ", ".join(overview.facts)]
            notes = [*overview.caveats, overview.headline, *overview.findings]
        else:
            caption = [report.given_title, heading]
            pair = report.runs[0], report.runs[index - len(report.runs) + 1]
            notes = [*notes, *(f"{overview.name}: {caveat}" for overview in pair for caveat in overview.caveats)]
        if table:
            notes += [f"{STAR} {table.star}" if table.star else "", table.key]
        blocks.append(_table(_sentences(caption), table, _sentences(notes)))
    blocks += [_conversation(*each) for each in report.conversations().items()]
    body = "\n\n".join(blocks)
    needs = r"% Needs \usepackage{booktabs" + (",longtable}." if r"\begin{longtable}" in body else "}.")
    if text_width(body) > len(body):
        needs += "\n" + r"% For its Chinese, compile with XeLaTeX and \usepackage{xeCJK}."
    return f"{needs}\n{body}\n".encode()


def escape(text: str) -> str:
    return _ACTIVE.sub(lambda match: _SPECIAL.get(match[0], "-{}"), one_line(text))


def _sentences(texts: list[str] | list[str | None]) -> str:
    return " ".join(escape(text if text.endswith((".", "?", "!", "。")) else f"{text}.") for text in texts if text)


def _table(caption: str, table: Table | None, notes: str) -> str:
    small = r"\footnotesize\setlength{\tabcolsep}{3pt}"
    footer = rf"\parbox{{\linewidth}}{{\scriptsize\raggedright {notes}}}"
    start = [r"\begin{table}[htbp]", rf"\centering\caption{{{caption}}}\smallskip"]
    if table is None:
        return "\n".join([*start, footer, r"\end{table}"])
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
    if len(table) + len(table.groups) <= _LONGEST_FLOAT:
        tabular = [small, rf"\begin{{tabular}}{{{columns}}}", *head, *body, r"\end{tabular}\par\smallskip"]
        return "\n".join([*start, *tabular, footer, r"\end{table}"])
    start = [rf"\begingroup{small}", rf"\begin{{longtable}}{{{columns}}}", rf"\caption{{{caption}}} \\"]
    end = [r"\end{longtable}", rf"\noindent{footer}\par\endgroup"]
    return "\n".join([*start, *head, r"\endfirsthead", *head, r"\endhead", *body, *end])


def _conversation(caption: str, turns: list[Turn]) -> str:
    start = [r"\begin{table}[htbp]", rf"\centering\caption{{{_sentences([caption])}}}\smallskip", r"\footnotesize"]
    rows = [_row([escape(turn.role), escape(turn.text)]) for turn in turns]
    tabular = [r"\begin{tabular}{@{}lp{0.78\linewidth}@{}}", r"\toprule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*start, *tabular, r"\end{table}"])


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
