"""What a notebook shows of a run or a study: as in a report, the answer, the chart, the request and the table."""

from contextlib import suppress
from typing import Any

import numpy as np

from thinklab.analysis.cells import cells_of
from thinklab.analysis.decisions.advice import Advice
from thinklab.analysis.decisions.recommend import recommend, usual_tolerance
from thinklab.analysis.study import StudyRuns, summarize_study
from thinklab.analysis.summary import summary_table
from thinklab.analysis.verdicts import between_runs
from thinklab.errors import InputError
from thinklab.runs.reader import RunFolder
from thinklab.views.markup import Paragraph, render, visible
from thinklab.views.report import contents
from thinklab.views.report.document import Figure, Finding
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
    finding, figures = contents.run_finding(reported, ""), contents.figures(report)[:1]
    return _html(finding, figures, reported.advice, table=table, cells=len(summary))


def study_html(study: StudyRuns) -> str:
    summary = summarize_study(study, votes=False, warn=False)
    cells = list(zip(summary["model"], cells_of(summary), strict=True))
    shown = set(cells)
    if len(shown) > _MOST_CELLS * len(study.models):
        shown = {cells[row] for row in np.flatnonzero(summary["pareto"] | summary["baseline"])}
    table = study_table(study, summary[np.array([cell in shown for cell in cells], bool)])
    rivals = {model: study.scores_of(model) for model in study.models}
    if len(rivals) > 1:
        headline, lines, _ = between_runs(rivals, independent=not study.overlaps, noun="models")
        lines = lines[:1]
    else:
        [runs] = rivals.values()
        tolerance = usual_tolerance(scores.run for scores in runs.values())
        advice = {name: recommend(scores, tolerance) if scores.cells else None for name, scores in runs.items()}
        headline, lines, _ = contents.savings(advice, tolerance)
    evidence, caveats = (list(map(Paragraph.of, texts)) for texts in (lines, summary.attrs["caveats"]))
    finding = Finding(headline, "", f"{study.metric.title} in percent. {table.key}", evidence=evidence, caveats=caveats)
    figures = [contents.study_figure(study)] if summary["problems"].any() else []
    return _html(finding, figures, None, table=table, cells=len(set(cells)))


def _html(finding: Finding, figures: list[Figure], advice: Advice | None, **table: Any) -> str:
    drawn = []
    with suppress(InputError):  # With too many curves for a chart, the table stands alone.
        drawn = [(figure, *images(figure)) for figure in figures]
    return visible(render("display.html", finding=finding, figures=drawn, advice=advice, **table))
