"""The Markdown report, in GitHub's dialect, with its figures as PNG files."""

from __future__ import annotations

import re
from urllib.parse import quote

from thinklab.analysis.summary import printable
from thinklab.runs.notes import text_and_commands
from thinklab.views.formats.content import Report
from thinklab.views.markup import one_line, visible
from thinklab.views.tables import STAR, Table

# A character reference stops markup, but not MathJax or a bare link, which are looked for later. Code stops those too.
_ACTIVE = re.compile(
    r"(?P<code>[^\s|`<>\[\]]*(?:[$\\]|://|www\.|@[^\W\d])[^\s|`<>\[\]]*)"
    r"|[|`<>&*~#{}\[\]]|(?<![^\W_])_|_(?![^\W_])",
    re.IGNORECASE,
)


def render(report: Report, folder: str) -> tuple[bytes, dict[str, bytes]]:
    """The text, and the figures by their path from it."""
    blocks = [f"# {escape(report.title)}", "## Finding"]
    for overview in report.runs:
        blocks += [f"### {escape(overview.name)}"] if report.several else []
        blocks += [f"**{escape(overview.headline)}**", escape(" · ".join(overview.facts))]
        blocks += [_note("> **Note:** ", "> ", caveat) for caveat in overview.caveats]
        blocks.append("\n".join(_note("- ", "  ", line) for line in overview.findings))
        # No line of JSON starts with a backtick, so none can end the block.
        blocks += [f"```json\n{visible(overview.request)}\n```"] if overview.request else []

    figures: dict[str, bytes] = {}
    for chart in report.charts():
        blocks += [] if figures else ["## Charts"]
        name = f"{folder}/{chart.name}.png"
        figures[name] = chart.image("png")
        blocks += [f"### {escape(chart.heading)}", f"![{chart.kind} chart]({quote(name, errors='surrogateescape')})"]

    blocks.append("## Every cell")
    for heading, table, notes in report.sections():
        blocks += [f"### {escape(heading)}"] if heading else []
        blocks += map(escape, notes)
        if table:
            blocks += [_table(table), escape(f"{STAR} {table.star}. {table.key}" if table.star else table.key)]
    for heading, turns in report.conversations().items():
        rows = [[turn.role, escape(turn.text)] for turn in turns]
        blocks += [f"## {escape(heading)}", _grid([["Role", "Text"], ["---"] * 2, *rows])]
    for heading, settings in report.settings().items():
        rows = [[escape(setting.name), "; ".join(map(escape, report.attributed(setting)))] for setting in settings]
        blocks += [f"## {heading}", _grid([["Name", "Value"], ["---"] * 2, *rows])]
    return ("\n\n".join(blocks) + "\n").encode(), figures


def escape(text: str) -> str:
    """Text on one line that no renderer takes for markup, a link or a formula."""
    return _ACTIVE.sub(lambda match: f"`{match[0]}`" if match["code"] else f"&#{ord(match[0])};", one_line(text))


def _note(start: str, indent: str, note: str) -> str:
    """A quote or a list item, with its commands as an indented code block, which no text can end."""
    text, commands = text_and_commands(note)
    block = [f"{indent}    {printable(command)}" for command in commands]
    return "\n".join([start + escape(text), *([indent.rstrip(), *block] if block else [])])


def _table(table: Table) -> str:
    lines = [[column.head for column in table.columns], ["---:"] * len(table.columns)]
    for heading, rows in table.groups.items():
        lines += [[f"*{escape(heading)}*", *[""] * (len(table.columns) - 1)]] if heading else []
        for (step, *figures), starred in rows:
            texts = [escape(step), *figures]  # a level is the user's text
            lines.append([f"**{text}**" for text in (f"{STAR} {texts[0]}", *texts[1:])] if starred else texts)
    return _grid(lines)


def _grid(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
