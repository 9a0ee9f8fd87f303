"""The Markdown report, in GitHub's dialect, with its figures as PNG files."""

from __future__ import annotations

import re
from urllib.parse import quote

from thinklab.analysis.summary import printable
from thinklab.runs.notes import text_and_commands
from thinklab.views.exact import Exact
from thinklab.views.formats.content import Report, Setting
from thinklab.views.formats.findings import Finding
from thinklab.views.markup import one_line
from thinklab.views.tables import STAR, Table

# A character reference stops markup, but not MathJax or a bare link, which are looked for later. Code stops those too.
_ACTIVE = re.compile(
    r"(?P<code>[^\s|`<>\[\]]*(?:[$\\]|://|www\.|@[^\W\d])[^\s|`<>\[\]]*)"
    r"|[|`<>&*~#{}\[\]]|(?<![^\W_])_|_(?![^\W_])",
    re.IGNORECASE,
)
_FIGURES = re.compile(r"[-+−\d.,% \[\]]*")
_PLAIN = re.compile(r"[^\n|`]{1,80}")  # what a table's cell can hold exactly


def render(report: Report, folder: str) -> tuple[bytes, dict[str, bytes]]:
    """The text, and the figures by their path from it."""
    blocks = [f"# {escape(report.title)}", "## Finding"]
    blocks += [block for finding in (*report.verdicts, *report.opening) for block in _finding(finding)]
    blocks += [
        "### Terms",
        "\n".join(f"- **{escape(term)}:** {escape(meaning)}." for term, meaning in report.terms.items()),
    ]

    figures: dict[str, bytes] = {}
    for chart in report.charts():
        blocks += [] if figures else ["## Charts"]
        name = f"{folder}/{chart.name}.png"
        figures[name], caption = chart.image("png")
        blocks += [f"### {escape(chart.heading)}", f"![{chart.kind} chart]({quote(name, errors='surrogateescape')})"]
        blocks.append(_paragraph(caption))

    blocks.append("## Every cell")
    for heading, table, notes, _ in report.sections():
        blocks += [f"### {escape(heading)}"] if heading else []
        blocks += map(_paragraph, notes)
        if table:
            blocks += [_table(table), escape(table.key)]
    blocks += ["## Each run"] if report.details else []
    blocks += [block for finding in report.details for block in _finding(finding)]
    for heading, turns in report.conversations().items():
        blocks += [f"## {escape(heading)}", *map(_labelled, turns)]
    for heading, settings in report.settings().items():
        blocks += [f"## {heading}", *_settings(settings)]
    return ("\n\n".join(filter(None, blocks)) + "\n").encode(), figures


def _finding(finding: Finding) -> list[str]:
    blocks = [f"### {escape(finding.name)}"] if finding.name else []
    blocks += [_paragraph(finding.facts), _paragraph(finding.lead), f"**{escape(finding.headline)}**"]
    blocks += ["\n".join(_note("- ", "  ", line) for line in finding.lines)]
    blocks += [_note("> **Note:** ", "> ", caveat) for caveat in finding.caveats]
    if finding.notes:
        blocks += ["To deploy it:", "\n".join(_note("- ", "  ", line) for line in finding.notes)]
    return blocks + [_labelled(Exact(*request), "json") for request in finding.requests.items()]


def _settings(settings: list[Setting]) -> list[str]:
    """A table, and after it the values that are too long for one, or that it would change."""
    rows, blocks = [["Name", "Value"], ["---"] * 2], []
    for name, values in settings:
        if all(_PLAIN.fullmatch(text) and "  " not in text for _, text in values):
            rows.append(
                [escape(name), "; ".join(f"{escape(label)}: " * bool(label) + f"`{text}`" for label, text in values)]
            )
        else:
            rows.append([escape(name), "see below"])
            blocks += [_labelled(Exact(", ".join(filter(None, [name, label])), text)) for label, text in values]
    return [_grid(rows), *blocks]


def _labelled(exact: Exact, language: str = "text") -> str:
    """A code block whose fence is longer than any in the text, so that nothing can end it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", exact.text)), default=0))
    return f"{_paragraph(exact.label)}:\n\n{fence}{language}\n{exact.text}\n{fence}"


def _paragraph(text: str) -> str:
    """A name at the start of a line must not begin a list."""
    return re.sub(r"^(\d*)([-+.)])(?= |-)", lambda match: f"{match[1]}&#{ord(match[2])};", escape(text))


def escape(text: str) -> str:
    """Text on one line that no renderer takes for markup, a link or a formula."""
    return _ACTIVE.sub(lambda match: f"`{match[0]}`" if match["code"] else f"&#{ord(match[0])};", one_line(text))


def _note(start: str, indent: str, note: str) -> str:
    """A quote or a list item, with its commands as an indented code block, which no text can end."""
    text, commands = text_and_commands(note)
    block = [f"{indent}    {printable(command)}" for command in commands]
    return "\n".join([start + _paragraph(text), *([indent.rstrip(), *block] if block else [])])


def _table(table: Table) -> str:
    lines = [[escape(column.head) for column in table.columns], ["---:"] * len(table.columns)]
    for heading, rows in table.groups.items():
        lines += [[f"*{escape(heading)}*", *[""] * (len(table.columns) - 1)]] if heading else []
        for cells, starred in rows:
            texts = [cell if _FIGURES.fullmatch(cell) else escape(cell) for cell in cells]
            lines.append([f"**{text}**" for text in (f"{STAR} {texts[0]}", *texts[1:])] if starred else texts)
    return _grid(lines)


def _grid(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
