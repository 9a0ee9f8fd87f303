"""The summary or the samples as CSV or Parquet, with the runs one below another."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from thinklab.views.columns import data_columns
from thinklab.views.conversations import has_turns, sent_messages
from thinklab.views.formats.content import Report
from thinklab.views.formats.study import StudyReport
from thinklab.views.overview import Overview

_BATCH = 20_000  # Rows at a time, since each gains a copy of its question.
_FORMULA = r"^(?:[\t\r\n]|[\s\pZ\pC]*[-=+@＝＋－＠])"
_NUMBER = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"


def write_csv(report: Report, table: str, file: IO[bytes]) -> None:
    schema, batches = _batches(report, table)
    names = _inert(pa.array(schema.names)).to_pylist()
    file.write(codecs.BOM_UTF8)  # Without it Excel takes the file for the local code page.
    pyarrow.csv.write_csv(schema.empty_table().rename_columns(names), file)
    for batch in batches:
        columns = [_inert(column) if column.type == pa.string() else column for column in batch.columns]
        pyarrow.csv.write_csv(pa.table(columns, names=names), file, pyarrow.csv.WriteOptions(include_header=False))


def write_parquet(report: Report, table: str, file: IO[bytes]) -> None:
    schema, batches = _batches(report, table)
    runs = {
        each.name: {"settings": each.run.settings, "injected": each.source.injected, "caveats": each.caveats}
        for each in report.runs
    }
    about: dict[str, Any] = {"title": report.title, "tolerance": float(report.tolerance), "runs": runs}
    about["price"] = report.price and report.price._asdict()
    about["verdicts"] = [" ".join([f"{each.headline}.", *each.lines]) for each in report.verdicts]
    # pandas' own metadata brings the budgets back as nullable integers.
    empty = schema.empty_table().to_pandas().astype(dict.fromkeys(["thinking_budget", "response_budget"], "Int64"))
    metadata = pa.Schema.from_pandas(empty, preserve_index=False).metadata | {"thinklab": json.dumps(about)}
    with pq.ParquetWriter(file, schema.with_metadata(metadata), compression="zstd") as writer:
        for batch in batches:
            writer.write_table(batch)


def _inert(texts: Any) -> Any:
    """With an apostrophe before whatever a spreadsheet would calculate. A plain number stays a number."""
    formula = pc.and_not(pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(formula, pc.binary_join_element_wise("'", texts, ""), texts)


def _batches(report: Report, table: str) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """The columns of all the runs, where one whose type differs between runs is text."""
    tables = _tables(report, table)
    types: dict[str, set[pa.DataType]] = {}
    for field in (field for own in tables for field in own.schema):
        types.setdefault(field.name, set()).add(field.type)
    schema = pa.schema([(name, _common(found)) for name, found in types.items()])

    def batches() -> Iterator[pa.Table]:
        for own in tables:
            for start in range(0, len(own), _BATCH):
                part = own.slice(start, _BATCH)
                columns = [part[name] if name in own.schema.names else pa.nulls(len(part)) for name in schema.names]
                yield pa.table(columns, names=schema.names).cast(schema, safe=False)

    return schema, batches()


def _common(types: set[pa.DataType]) -> pa.DataType:
    types = types - {pa.null()}
    if types in ({pa.bool_()}, {pa.int64()}):
        return types.pop()
    return pa.float64() if types and types <= {pa.int64(), pa.float64()} else pa.string()


def _tables(report: Report, table: str) -> list[pa.Table]:
    if not isinstance(report, StudyReport):
        return [_summary(overview) if table == "summary" else _samples(overview, {}) for overview in report.runs]
    if table == "samples":
        return [
            _samples(own, {"model": model, "dataset": dataset}) for (model, dataset), own in report.overviews.items()
        ]
    marks = {name: pa.array(column, from_pandas=True) for name, column in report.marks.items()}
    return [_labelled({}, report.summary, marks, report.caveats)]


def _summary(overview: Overview) -> pa.Table:
    marks = {name: pa.array(column, from_pandas=True) for name, column in overview.marks(split=True).items()}
    return _labelled({"run": overview.name}, overview.split_summary, marks, overview.caveats)


def _samples(overview: Overview, names: dict[str, str]) -> pa.Table:
    grid = overview.grid
    problems = [overview.run.problems[name] for name in grid.problem_ids]
    texts = {name: _texts([getattr(problem, name) for problem in problems]) for name in ("question", "answer")}
    settings = overview.source.settings
    if any(has_turns(problem, settings) for problem in problems):
        texts["messages"] = _texts([json.dumps(sent_messages(each, settings), ensure_ascii=False) for each in problems])
    columns = {name: pa.DictionaryArray.from_arrays(grid.problem, values) for name, values in texts.items()}
    costs = {"cost": pa.array(overview.price.of_rows(grid))} if overview.price else {}
    hidden = [name for name in data_columns(overview.run) if name not in overview.shown_columns]
    samples = overview.run.samples.drop(columns=hidden)
    return _labelled({"run": overview.name} | names, samples, costs | columns, overview.caveats)


def _labelled(names: dict[str, str], frame: pd.DataFrame, extra: dict[str, pa.Array], caveats: list[str]) -> pa.Table:
    """The frame, after a column for each of `names` and before the `extra` ones."""

    def repeated(text: str | None) -> pa.Array:
        return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), len(frame)), _texts([text]))

    extra = extra | {"note": repeated(" | ".join(caveats) or None)}
    columns = {column: repeated(name) for column, name in names.items()}
    for name in frame.columns:
        own = str(name).encode(errors="replace").decode()
        while own in columns or own in extra:  # The dataset has a column of that name.
            own = f"problem_{own}"
        columns[own] = _column(frame[name])
    return pa.table(columns | extra)


def _column(values: pd.Series) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, UnicodeError, OverflowError):  # Metadata of mixed types.
        return _texts(values.astype(object).where(values.notna(), None).tolist())


def _texts(values: list[Any]) -> pa.Array:
    return pa.array([None if value is None else str(value).encode(errors="replace") for value in values], pa.string())
