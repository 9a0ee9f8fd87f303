"""The Markdown report, in GitHub's dialect, with its figures as PNG files."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from thinklab.analysis.text import printable
from thinklab.views.markup import Paragraph, one_line
from thinklab.views.report.document import Document, Figure, Finding, Requests, SettingList, TableBlock, Terms, Verbatim
from thinklab.views.tables import STAR, TextTable

# A character reference stops markup, but not MathJax or a bare link, which are looked for later. Code stops those too.
_ACTIVE = re.compile(
    r"(?P<code>[^\s|`<>\[\]]*(?:[$\\]|://|www\.|@[^\W\d])[^\s|`<>\[\]]*)"
    r"|[|`<>&*~#{}\[\]]|(?<![^\W_])_|_(?![^\W_])",
    re.IGNORECASE,
)
_NUMBERS = re.compile(r"[-+−\d.,% \[\]]*")
_FITS_A_CELL = re.compile(r"(?!.*  )[^\n|`]{1,80}")  # what a table's cell can hold exactly


def write(document: Document, path: Path) -> dict[Path, bytes]:
    files: dict[Path, bytes] = {}
    parts = [f"# {escape(document.title)}"]
    for section in document.sections:
        parts.append(f"## {escape(section.heading)}")
        for block in section.blocks:
            match block:
                case Finding():
                    parts += _finding(block)
                case Requests():
                    parts += _requests(block)
                case Figure():
                    name = f"{path.stem}_figures/{block.name}.png"
                    files[path.parent / name], caption = block.image("png")
                    link = f"![{block.kind} chart]({quote(name, errors='surrogateescape')})"
                    parts += [_heading(block.heading), link, _text(caption)]
                case TableBlock():
                    parts += [_heading(block.heading), _text(block.text)]
                    if block.table:
                        parts += [_table(block.table), escape(block.table.key)]
                case Terms():
                    terms = (f"- **{escape(term)}:** {escape(meaning)}." for term, meaning in block.meanings.items())
                    parts.append("\n".join(terms))
                case SettingList():
                    parts += _settings(block)
    return files | {path: ("\n\n".join(filter(None, parts)) + "\n").encode()}


def escape(text: str) -> str:
    """Text on one line that no renderer takes for markup, a link or a formula."""
    return _ACTIVE.sub(lambda match: f"`{match[0]}`" if match["code"] else f"&#{ord(match[0])};", one_line(text))


def _text(text: str) -> str:
    """For the start of a line, where a name such as "1. a" or "- a" must not begin a list."""
    return re.sub(r"^(\d*)([-+.)])(?= |-)", lambda match: f"{match[1]}&#{ord(match[2])};", escape(text))


def _heading(text: str) -> str:
    return f"### {escape(text)}" if text else ""


def _finding(finding: Finding) -> list[str]:
    parts = [_heading(finding.name), f"**{escape(finding.headline)}**", _text(finding.lead), _list(finding.evidence)]
    parts += [_item("> **Note:** ", "> ", caveat) for caveat in finding.caveats]
    return [*parts, _text(finding.facts)]


def _requests(block: Requests) -> list[str]:
    parts = [_heading(block.name), _list(block.notes)]
    for _, requests, notes in block.servers:
        parts += [*(_fenced(request, "json") for request in requests), _list(notes)]
    return parts


def _list(paragraphs: Sequence[Paragraph]) -> str:
    return "\n".join(_item("- ", "  ", paragraph) for paragraph in paragraphs)


def _item(start: str, indent: str, paragraph: Paragraph) -> str:
    """A quote or a list item, with its commands as an indented code block, which no text can end."""
    lines = [start + _text(paragraph.text)]
    if paragraph.commands:
        lines += [indent.rstrip(), *(f"{indent}    {printable(command)}" for command in paragraph.commands)]
    return "\n".join(lines)


def _fenced(verbatim: Verbatim, language: str = "text") -> str:
    """A code block whose fence is longer than any in the text, so that nothing can end it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", verbatim.text)), default=0))
    return f"{_text(verbatim.label)}:\n\n{fence}{language}\n{verbatim.text}\n{fence}"


def _settings(settings: SettingList) -> list[str]:
    """A table, and after it the values that are too long for one, or that it would change."""
    rows, long_values = [["Name", "Value"], ["---", "---"]], []
    for name, values in settings.values.items():
        if all(_FITS_A_CELL.fullmatch(text) for _, text in values):
            cell = "; ".join(f"{escape(label)}: `{text}`" if label else f"`{text}`" for label, text in values)
        else:
            cell = "see below"
            long_values += [Verbatim(f"{name}, {label}" if label else name, text) for label, text in values]
        rows.append([escape(name), cell])
    return [_heading(settings.heading), _grid(rows), *map(_fenced, long_values)]


def _table(table: TextTable) -> str:
    lines = [[escape(column.head) for column in table.columns], ["---:"] * len(table.columns)]
    for heading, rows in table.groups.items():
        if heading:
            lines.append([f"*{escape(heading)}*", *[""] * (len(table.columns) - 1)])
        for row in rows:
            texts = [text if _NUMBERS.fullmatch(text) else escape(text) for text in row.texts]
            if row.starred:
                texts = [f"**{text}**" for text in (f"{STAR} {texts[0]}", *texts[1:])]
            lines.append(texts)
    return _grid(lines)


def _grid(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
