"""A study at a glance: a row for each model and cell, and a column for each dataset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from thinklab.analysis.cells import Cell, budget_label, cells_of, step_label
from thinklab.analysis.study import AVERAGE, StudyRuns, summarize_study
from thinklab.analysis.summary import counted, figure
from thinklab.views import markup
from thinklab.views.tables import NOTHING, Column, Row, Table

_NOTEBOOK_ROWS = 48


def study_table(
    study: StudyRuns,
    summary: pd.DataFrame,
    most: int | None = None,
    more: Sequence[Column] = (),
    like: pd.DataFrame | None = None,
) -> Table:
    """Accuracies side by side, then the average with its interval and tokens. Each model gets `most` rows at most.

    `more` are further columns of the average. The table has the columns that one of `like` would have.
    """
    like = summary if like is None else like
    metric, off = study.metric, summary.attrs["off"]
    last = AVERAGE if len(study.datasets) > 1 else study.datasets[0]

    def shown(dataset: str, show: Callable[[dict[str, Any]], str]) -> Callable[[dict[str, Any]], str]:
        return lambda row: show(row["figures"][dataset]) if dataset in row["figures"] else NOTHING

    def score(row: dict[str, Any]) -> str:
        return row.get("#mark", "") + figure(100 * row[metric.name], ".1f", NOTHING)

    def interval(row: dict[str, Any]) -> str:
        return NOTHING if pd.isna(row["ci_low"]) else f"[{100 * row['ci_low']:.1f}, {100 * row['ci_high']:.1f}]"

    columns = [Column("Rule", lambda row: row["cell"].rule)] * (len(set(like["rule"]) - set(off)) > 1)
    columns.append(Column("Thinking", lambda row: "off" if row["cell"].rule in off else step_label(row["cell"])))
    if like["response_budget"].notna().any():
        columns.append(Column("Response", lambda row: budget_label(row["cell"].response_budget)))
    columns += [Column(dataset, shown(dataset, score)) for dataset in study.datasets]
    of_last = [
        *[Column("Average", score, "each dataset counts equally")] * (last == AVERAGE),
        Column("95% CI", interval, quiet=True),
        Column("Tokens", lambda row: figure(row["total_tokens"], ",.0f", NOTHING), "the mean for a request"),
        *more,
    ]
    if last in set(like["dataset"]):
        columns += [column._replace(show=shown(last, column.show)) for column in of_last]

    figures: dict[str, dict[Cell, dict[str, Any]]] = {}
    for cell, record in zip(cells_of(summary), summary.to_dict("records"), strict=True):
        figures.setdefault(record["model"], {}).setdefault(cell, {})[record["dataset"]] = record
    groups = {}
    for model, cells in figures.items():
        # A cell that the first dataset lacks still stands among those of its rule.
        series = list(dict.fromkeys((cell.rule, cell.setting) for cell in cells))
        rules = list(dict.fromkeys(rule for rule, _ in series))
        order = sorted(cells, key=lambda c: (rules.index(c.rule), series.index((c.rule, c.setting)), c.size))
        if most and len(order) > most:
            order = [cell for cell in order if any(row["pareto"] or row["baseline"] for row in cells[cell].values())]
            order = order[:: -max(-(-len(order) // most), 1)][::-1]
        groups[model] = [Row([each.show({"cell": c, "figures": cells[c]}) for each in columns]) for c in order]
    return Table(columns, groups)


def study_html(study: StudyRuns) -> str:
    summary = summarize_study(study, votes=False, warn=False)
    table = study_table(study, summary, max(_NOTEBOOK_ROWS // len(study.models), 4))
    sizes = f"{counted(len(study.models), 'model')} × {counted(len(study.datasets), 'dataset')}"
    whole = len(set(zip(summary["model"], cells_of(summary), strict=True)))
    values = {"sizes": sizes, "metric": study.metric, "caveats": summary.attrs["caveats"], "whole": whole}
    return str(markup.render("study_display.html", table=table, **values))
