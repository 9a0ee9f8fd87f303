"""What a notebook shows of a run or a study: as in a report, the answer, the chart, the request and the table."""

from typing import Any

import numpy as np

from thinklab.analysis.cells import cells_of
from thinklab.analysis.study import StudyRuns, summarize_study
from thinklab.analysis.summary import summary_table
from thinklab.runs.reader import RunFolder
from thinklab.views.markup import render, visible
from thinklab.views.report import contents
from thinklab.views.report.html import images
from thinklab.views.report.inputs import Report, ReportOptions
from thinklab.views.tables import run_table, study_table

_MOST_CELLS = 24  # of one model. Beyond that, only the Pareto front and the baseline are shown.


def run_html(run: RunFolder) -> str:
    report = Report(run, ReportOptions())
    [reported] = report.runs
    summary, marks = summary_table(reported.scores, votes=False), reported.marks(reported.scores)
    kept = summary["pareto"] | summary["baseline"] | marks["recommended"] | (len(summary) <= _MOST_CELLS)
    table = run_table(summary[kept], marks[kept], reported.scores.titles).brief()
    finding = contents.run_finding(reported, "")
    return _html(report, advice=reported.advice, finding=finding, facts=finding.facts, table=table, cells=len(summary))


def study_html(study: StudyRuns) -> str:
    summary = summarize_study(study, votes=False, warn=False)
    cells = list(zip(summary["model"], cells_of(summary), strict=True))
    shown = set(cells)
    if len(shown) > _MOST_CELLS * len(study.models):
        shown = {cells[row] for row in np.flatnonzero(summary["pareto"] | summary["baseline"])}
    table = study_table(study, summary[np.array([cell in shown for cell in cells], bool)])
    report = Report(study, ReportOptions())
    [finding], _ = contents.findings(report)
    facts = f"{study.metric.title} in percent. {table.key}"
    return _html(report, advice=None, finding=finding, facts=facts, table=table, cells=len(set(cells)))


def _html(report: Report, **values: Any) -> str:
    return visible(render("display.html", figures=contents.figures(report)[:1], images=images, **values))
