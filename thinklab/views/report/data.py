"""The summary or the samples as CSV or Parquet, with the runs one below another."""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from thinklab.analysis.summary import summary_table
from thinklab.views.columns import data_columns
from thinklab.views.explorer.trace import has_turns, sent_messages
from thinklab.views.report.contents import verdicts
from thinklab.views.report.inputs import Report, ReportedRun

_BATCH = 20_000  # rows at a time, since each gains a copy of its question
_FORMULA = r"^(?:[\t\r\n]|[\s\pZ\pC]*[-=+@＝＋－＠])"
_NUMBER = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"


def write_csv(report: Report, table: str, file: IO[bytes]) -> None:
    tables = _tables(report, table)
    schema = _common_schema(tables)
    names = _inert(pa.array(schema.names)).to_pylist()
    file.write(codecs.BOM_UTF8)  # Without it Excel takes the file for the local code page.
    pyarrow.csv.write_csv(schema.empty_table().rename_columns(names), file)
    for batch in _batches(tables, schema):
        columns = [_inert(column) if column.type == pa.string() else column for column in batch.columns]
        pyarrow.csv.write_csv(pa.table(columns, names=names), file, pyarrow.csv.WriteOptions(include_header=False))


def write_parquet(report: Report, table: str, file: IO[bytes]) -> None:
    tables = _tables(report, table)
    schema = _common_schema(tables)
    # pandas' own metadata brings the budgets back as nullable integers.
    empty = schema.empty_table().to_pandas().astype(dict.fromkeys(["thinking_budget", "response_budget"], "Int64"))
    metadata = pa.Schema.from_pandas(empty, preserve_index=False).metadata | {"thinklab": json.dumps(_about(report))}
    with pq.ParquetWriter(file, schema.with_metadata(metadata), compression="zstd") as writer:
        for batch in _batches(tables, schema):
            writer.write_table(batch)


def _about(report: Report) -> dict[str, Any]:
    return {
        "title": report.title,
        "tolerance": float(report.tolerance),
        "runs": {
            run.name: {"settings": run.run.settings, "injected": run.scores.injected, "caveats": run.scores.caveats}
            for run in report.runs
        },
        "price": report.options.price and report.options.price._asdict(),
        "verdicts": [
            " ".join([f"{verdict.headline}.", *(paragraph.text for paragraph in verdict.evidence)])
            for verdict in verdicts(report)
        ],
    }


def _inert(texts: Any) -> Any:
    """With an apostrophe before whatever a spreadsheet would calculate. A plain number stays a number."""
    is_formula = pc.and_not(pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)


def _common_schema(tables: list[pa.Table]) -> pa.Schema:
    """The columns of all the tables. One whose type differs between them becomes text, unless all are numbers."""
    types: dict[str, set[pa.DataType]] = {}
    for table in tables:
        for field in table.schema:
            types.setdefault(field.name, set()).add(field.type)
    return pa.schema([(name, _common_type(column_types - {pa.null()})) for name, column_types in types.items()])


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    if types in ({pa.bool_()}, {pa.int64()}):
        return types.pop()
    return pa.float64() if types and types <= {pa.int64(), pa.float64()} else pa.string()


def _batches(tables: list[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
    for table in tables:
        for start in range(0, len(table), _BATCH):
            part = table.slice(start, _BATCH)
            columns = [part[name] if name in table.schema.names else pa.nulls(len(part)) for name in schema.names]
            yield pa.table(columns, names=schema.names).cast(schema, safe=False)


def _tables(report: Report, table: str) -> list[pa.Table]:
    if not report.study:
        return [_summary(run) if table == "summary" else _samples(run, {}) for run in report.runs]
    if table == "samples":
        return [_samples(run, {"model": model, "dataset": dataset}) for (model, dataset), run in report.by_key.items()]
    return [_labelled({}, report.summary, _arrays(report.marks), report.summary.attrs["caveats"])]


def _summary(run: ReportedRun) -> pa.Table:
    return _labelled({"run": run.name}, summary_table(run.split), _arrays(run.marks(run.split)), run.scores.caveats)


def _samples(run: ReportedRun, names: dict[str, str]) -> pa.Table:
    scores, price = run.scores, run.options.price
    problems = [scores.problems[problem_id] for problem_id in scores.problem_ids]
    texts = {"question": [problem.question for problem in problems], "answer": [problem.answer for problem in problems]}
    if any(has_turns(problem, scores.settings) for problem in problems):
        messages = (sent_messages(problem, scores.settings) for problem in problems)
        texts["messages"] = [json.dumps(turns, ensure_ascii=False) for turns in messages]

    added = {"cost": pa.array(price.of_rows(scores))} if price else {}
    added |= {name: pa.DictionaryArray.from_arrays(scores.problem, _texts(values)) for name, values in texts.items()}
    hidden = set(data_columns(run.run)) - set(run.shown_columns)
    return _labelled({"run": run.name} | names, run.run.samples.drop(columns=list(hidden)), added, scores.caveats)


def _labelled(
    names: dict[str, str], frame: pd.DataFrame, added: dict[str, pa.Array], caveats: Sequence[str]
) -> pa.Table:
    """A column for each of `names`, the frame's columns, the `added` ones, and the caveats as `note`."""

    def repeated(text: str | None) -> pa.Array:
        return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), len(frame)), _texts([text]))

    columns = {column: repeated(name) for column, name in names.items()}
    added = added | {"note": repeated(" | ".join(caveats) or None)}
    for name, array in _arrays(frame).items():
        while name in columns or name in added:  # The dataset has a column of that name.
            name = f"problem_{name}"
        columns[name] = array
    return pa.table(columns | added)


def _arrays(frame: pd.DataFrame) -> dict[str, pa.Array]:
    arrays = {}
    for name, values in frame.items():
        try:
            array = pa.array(values, from_pandas=True)
        except (pa.ArrowException, UnicodeError, OverflowError):  # A dataset's column may mix types.
            array = _texts(values.astype(object).where(values.notna(), None).tolist())
        arrays[str(name).encode(errors="replace").decode()] = array
    return arrays


def _texts(values: Sequence[Any]) -> pa.Array:
    return pa.array([None if value is None else str(value).encode(errors="replace") for value in values], pa.string())
