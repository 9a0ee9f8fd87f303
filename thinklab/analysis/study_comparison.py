"""A study's models, paired within each dataset, and the macro average of their differences."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.average import average_interval
from thinklab.analysis.cells import TEXT
from thinklab.analysis.comparison import Pairs
from thinklab.analysis.intervals import ALPHA
from thinklab.analysis.study import AVERAGE, StudyRuns, common_rows, mean_of
from thinklab.analysis.summary import counted
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.pool import GraderChoice
from thinklab.runs.table import CellTable


def compare_models(study: StudyRuns, against: str | None = None, grader: GraderChoice = None) -> pd.DataFrame:
    if len(study.models) < 2:
        raise InputError(f"The study has only the model {study.models[0]}, so there is none to compare it with.")
    first = study.models[0] if against is None else against
    if first not in study.models:
        raise InputError(f"against={against!r} is not among the models: {', '.join(map(repr, study.models))}.")
    tables, gaps = [], []
    settings: dict[tuple[str, str], Any] = {}
    for model in (model for model in study.models if model != first):
        paired: dict[str, Pairs] = {}
        for dataset in study.datasets:
            try:
                if lacking := [each for each in (first, model) if (each, dataset) not in study.runs]:
                    raise InputError(f"There is no run of {lacking[0]}.")
                paired[dataset] = Pairs(study.runs[first, dataset], study.runs[model, dataset], grader=grader)
            except InputError as error:
                gaps.append(f"{model} and {first} have no difference on {dataset}, and so no average one. {error}")
        own = {dataset: pairs.table() for dataset, pairs in paired.items()}
        settings |= {(model, dataset): pairs.settings for dataset, pairs in paired.items()}
        # The table has one column of rules, so it cannot show this.
        for rules in dict.fromkeys(pairs.settings["rule"] for pairs in paired.values() if "rule" in pairs.settings):
            gaps.append(f"The rule {rules[0]} of {first} is paired with the rule {rules[1]} of {model}, by budget.")
        if len(paired) == len(study.datasets):
            own[AVERAGE], others = _average(list(paired.values()), list(own.values()), not study.overlaps)
            left_out = f"the average leaves out {counted(others, 'cell')} that cannot be paired on every dataset."
            gaps += [f"{model} and {first}: {left_out}"] * bool(others)
        for dataset, table in own.items():
            names = pd.DataFrame({"model_a": first, "model_b": model, "dataset": dataset}, table.index, dtype=TEXT)
            tables.append(pd.concat([names, table], axis=1))
    if not tables:
        raise InputError(f"No two models can be paired. {' '.join(gaps)}")
    if study.metric.needs_references:
        gaps.append(f"Every model's answers are compared with the references of {first}.")
    gaps += [*study.overlaps, *study.unequal_problems()]
    for caveat in [*study.warnings(), *gaps]:
        warnings.warn(caveat, ThinklabWarning, stacklevel=3)
    table = pd.concat([each for each in tables if len(each)], ignore_index=True)
    table.attrs = {"settings": settings, "caveats": [*study.caveats(), *gaps]}
    grids = [source.grid() for source in study.sources.values()]
    return CellTable.of(table, [label for grid in grids for label in grid.mechanisms if not grid.thinks(label)])


def _average(paired: list[Pairs], tables: list[pd.DataFrame], independent: bool) -> tuple[pd.DataFrame, int]:
    """Also the number of cells that it leaves out."""
    places, others = common_rows(tables)
    rows = [table.iloc[at] for table, at in zip(tables, places, strict=True)]
    table = mean_of(rows, [], ("problems", "ungraded_a", "ungraded_b"))
    own = [(pairs, np.flatnonzero(pairs.shared)[at]) for pairs, at in zip(paired, places, strict=True)]
    least = [pairs.moments("most", "least").take(cells) for pairs, cells in own]
    most = [pairs.moments("least", "most").take(cells) for pairs, cells in own]
    ends = average_interval(least, most, -1, independent=independent)
    table["difference_low"], table["difference_high"] = np.where(table["difference_low"].isna(), np.nan, ends)
    for name in ("thinking_tokens", "total_tokens"):
        # Lengths have no worst value to pool, so each dataset is bounded alone, with its share of the error.
        bounds = [pairs.token_bounds(name, ALPHA / 2 / len(own))[:, cells] for pairs, cells in own]
        table[f"{name}_difference_low"], table[f"{name}_difference_high"] = np.mean(bounds, axis=0)
    return table, others
