"""The PDF report: the finding, the charts, the tables and the settings."""

from __future__ import annotations

from thinklab.views.formats.content import Report
from thinklab.views.tables import STAR


def render(report: Report) -> bytes:
    from thinklab.views.charts.style import MUTED, WARNING
    from thinklab.views.formats.sheets import Sheets

    sheets = Sheets()
    sheets.paragraph(report.title, 19, fontweight="bold")
    for overview in report.runs:
        if report.several:
            sheets.heading(overview.name)
        sheets.paragraph(" · ".join(overview.facts), 8.5, color=MUTED)
        for caveat in overview.caveats:
            sheets.paragraph(f"Note: {caveat}", 9, color=WARNING)
        sheets.heading(overview.headline, 10.5 if report.several else 13)
        for line in overview.findings:
            sheets.paragraph(line, 9.5)
        if overview.request:
            sheets.paragraph(" ".join(map(str.strip, overview.request.split("\n"))), 8, fontfamily="DejaVu Sans Mono")
    for chart in report.charts():
        sheets.chart(chart)
    for heading, table, notes in report.sections():
        sheets.heading(heading or "Every cell")
        for note in notes:
            sheets.paragraph(note, 8.5)
        if table:
            sheets.table(table)
            sheets.paragraph(f"{STAR} {table.star}. {table.key}" if table.star else table.key, 7.5, color=MUTED)
    for heading, turns in report.conversations().items():
        sheets.heading(heading)
        for turn in turns:
            sheets.pair(*turn)
    for heading, settings in report.settings().items():
        sheets.heading(heading)
        for setting in settings:
            sheets.pair(setting.name, "\n".join(report.attributed(setting)))
    caveats = dict.fromkeys(caveat for overview in report.runs for caveat in overview.caveats)
    return sheets.finish(report.title, " | ".join(caveats))
