"""Which of a dataset's or a log's columns a view shows. They may hold personal data, so by default few or none."""

from __future__ import annotations

import pandas as pd

from thinklab.analysis.cells import By
from thinklab.errors import InputError
from thinklab.grading.metrics import REFERENCE
from thinklab.runs import partial
from thinklab.runs.cells import SETTING
from thinklab.runs.record import FIRST_ANSWER
from thinklab.runs.results import COLUMNS, Results
from thinklab.runs.table import LABEL, PROMPT_TOKENS

MOST_BY_VALUES, _MOST_CHARTED = 10, 2
_CATEGORIES = ("level", "difficulty", "category", "subject", "topic")


def data_columns(run: Results) -> list[str]:
    """The columns of the samples that come from the dataset or the log."""
    own = {*COLUMNS, REFERENCE, FIRST_ANSWER, partial.COLUMN, PROMPT_TOKENS, f"run_{PROMPT_TOKENS}", f"run_{LABEL}"}
    if f"run_{LABEL}" not in run.samples:
        own.add(LABEL)
    if not any(any(rule.settings) for rule in run.rules.values()) and run.samples[SETTING].notna().any():
        own.remove(SETTING)
    return [name for name in run.samples if name not in own]


def checked_columns(given: By, runs: list[Results]) -> list[str]:
    """From a user's `columns=`. Each must be in some run."""
    names = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    known = list(dict.fromkeys(name for run in runs for name in data_columns(run)))
    if unknown := [name for name in names if name not in known]:
        choices = f"Try {', '.join(map(str, known))}" if known else "There are none"
        raise InputError(f"{unknown[0]!r} is not a column of the dataset or the log. {choices}.", "columns")
    return [str(name) for name in names]


def charted_columns(run: Results) -> list[str]:
    """The usual columns of categories, where they split the problems into a few groups of some size."""
    metadata = pd.DataFrame([problem.metadata for problem in run.problems.values()])
    most = min(MOST_BY_VALUES, len(metadata) // 5)
    usual = [name for name in metadata if str(name).lower() in _CATEGORIES]
    return [name for name in usual if 2 <= metadata[name].nunique(dropna=False) <= most][:_MOST_CHARTED]
