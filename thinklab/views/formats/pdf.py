"""The PDF report: the finding, the charts, the tables and the settings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from thinklab.runs.notes import text_and_commands, without_remedy
from thinklab.views.exact import Exact
from thinklab.views.formats.content import Report
from thinklab.views.formats.findings import Finding

if TYPE_CHECKING:
    from thinklab.views.formats.sheets import Sheets


def render(report: Report) -> bytes:
    from thinklab.views.charts.style import MUTED
    from thinklab.views.formats.sheets import Sheets

    sheets = Sheets()
    sheets.paragraph(report.title, 19, fontweight="bold")
    for number, finding in enumerate((*report.verdicts, *report.opening)):
        _finding(sheets, finding, 10.5 if number else 12)
    sheets.heading("Terms", 10.5)
    for term, meaning in report.terms.items():
        sheets.paragraph(f"{term}: {meaning}.", 7.5, color=MUTED)
    for chart in report.charts():
        (sheets.panels if chart.panels else sheets.chart)(chart)
    for heading, table, notes, _ in report.sections():
        sheets.heading(f"Every cell: {heading}" if heading else "Every cell")
        for note in notes:
            sheets.paragraph(note, 8.5)
        if table:
            sheets.table(table)
            sheets.paragraph(table.key, 7.5, color=MUTED)
    for finding in report.details:
        _finding(sheets, finding, 9.5)
    for heading, turns in report.conversations().items():
        sheets.heading(heading)
        for turn in turns:
            sheets.exact(turn)
    for heading, settings in report.settings().items():
        sheets.heading(heading)
        for setting in settings:
            sheets.setting(*setting)
    return sheets.finish(report.title, " | ".join(map(without_remedy, report.caveats)))


def _finding(sheets: Sheets, finding: Finding, size: float) -> None:
    from thinklab.views.charts.style import MUTED, WARNING

    def note(whole: str, size: float, **look: str) -> None:
        text, commands = text_and_commands(whole)
        sheets.paragraph(text, size, **look)
        for command in commands:
            sheets.exact(Exact("", command))

    if finding.name:
        sheets.heading(finding.name)
    sheets.space(6)
    if finding.facts:
        sheets.paragraph(finding.facts, 8.5, color=MUTED)
    if finding.lead:
        sheets.paragraph(finding.lead, size)
    sheets.heading(finding.headline, 9.5 if finding.lead else size + 1)
    for line in finding.lines:
        note(line, 9.5)
    for caveat in finding.caveats:
        note(f"Note: {caveat}", 9, color=WARNING)
    if finding.notes or finding.requests:
        sheets.heading("To deploy it", 9.5)
    for line in finding.notes:
        note(line, 8.5)
    for request in finding.requests.items():
        sheets.exact(Exact(*request))
