"""A run's samples with their texts, as a table to export."""

import json
from typing import Any

import pandas as pd
from pandas.api.types import infer_dtype

from thinklab.errors import InputError
from thinklab.runs.cells import CELL, SETTING, Cell
from thinklab.runs.results import Results
from thinklab.runs.table import TEXT, CellTable

_KEY = ["problem_id", "sample"]


def traces(run: Results, rows: pd.DataFrame | None = None) -> pd.DataFrame:
    rows = run.samples if rows is None else rows
    has_settings = any(any(rule.settings) for rule in run.rules.values())
    needed = [*_KEY, *CELL, *[SETTING] * has_settings]
    if not isinstance(rows, pd.DataFrame) or not set(needed) <= set(rows):
        raise InputError(f"rows must be some rows of run.samples, with the columns {', '.join(needed)}.", "rows")
    table = rows.reset_index(drop=True)
    keys = table[needed].astype(object)
    thinking = _thinking(run, list(keys.where(keys.notna(), None).itertuples(index=False, name=None)))

    codes, names = table["problem_id"].factorize()
    problems = [run.problems[name] for name in names]
    own: dict[str, list[Any]] = {name: [getattr(each, name) for each in problems] for name in ("question", "answer")}
    if any(problem.is_conversation for problem in run.problems.values()):
        own["messages"] = [json.dumps(each.messages, ensure_ascii=False) for each in problems]
    texts = {name: _texts(values).take(codes) for name, values in own.items()} | {"thinking": _texts(thinking)}

    # Arrow wants one type for a column, which a dataset's own need not have.
    mixed = [name for name in table if table[name].dtype == object and infer_dtype(table[name]) != "boolean"]
    table = table.assign(**{name: _texts(table[name].where(table[name].notna(), None).tolist()) for name in mixed})
    table = table.rename(columns={name: f"problem_{name}" for name in texts})
    place = list(table).index("reply") if "reply" in table else len(table.columns)
    for name, column in reversed(texts.items()):
        table.insert(place, name, column)
    return CellTable.of(table, [label for label, rule in run.rules.items() if not rule.thinks])


def _thinking(run: Results, keys: list[tuple[Any, ...]]) -> list[str]:
    """A sample at a time, so that each is read once. Cells that were not cut share one text."""
    by_sample: dict[tuple[str, int], list[int]] = {}
    for place, key in enumerate(keys):
        by_sample.setdefault(key[:2], []).append(place)
    found, format_ = [""] * len(keys), run.recorded.model.format
    for sample, places in by_sample.items():
        record = run.record(*sample)
        texts: dict[tuple[int, int, int], str] = {}
        for place in places:
            if (row := record.rows.get(cell := Cell(*keys[place][2:]))) is None:
                raise InputError(f"The run has no {cell} for sample {sample[1]} of problem {sample[0]!r}.", "rows")
            if (span := (row.branch, row.outcome.close_at, row.outcome.reply_at)) not in texts:
                texts[span] = record.completion(cell, format_).thinking
            found[place] = texts[span]
    return found


def _texts(values: list[Any]) -> Any:
    """JSON can carry half of a surrogate pair, which Arrow refuses."""
    return pd.array([None if value is None else str(value).encode(errors="replace").decode() for value in values], TEXT)
