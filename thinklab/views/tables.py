"""A summary, a comparison or a study as a table of texts, which a report or a notebook then lays out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import pandas as pd

from thinklab.analysis.cells import budget_label, cells_of, common_titles, step_label
from thinklab.analysis.diagnostics import PARTIAL_CREDIT
from thinklab.analysis.price import Price
from thinklab.analysis.study import AVERAGE, StudyRuns
from thinklab.analysis.text import capitalised, figure, money
from thinklab.core.cell import Cell
from thinklab.grading.metrics import metric_among

STAR, DAGGER, NOTHING = "★", "†", "–"

# A row of a summary, with these entries added. Their names cannot be those of a dataset's columns.
_Record = dict[str, Any]
_CELL, _CATEGORY, _RECOMMENDED, _CERTIFIED, _COST = "#cell", "#category", "#recommended", "#certified", "#cost"

_RARE_OUTCOMES = [  # head, column, meaning, and whether to show it even if it never happened
    ("Response cut", "response_cut", "stopped by the response budget", False),
    ("No answer", "unanswered", "the response has none", True),
    ("Leaked", "leaked", "went on thinking in the response", True),
    ("Derailed", "derailed", "began a new turn or went on thinking after a forced close", False),
    ("Looped", "looped", "the thinking or the response ended in a loop", False),
    ("At limit", "hit_max_tokens", "ran into max_tokens", False),
]
_LEFT_OUT = [
    ("Ungraded", "ungraded", "rows that have no verdict yet"),
    ("Ungraded A", "ungraded_a", ""),
    ("Ungraded B", "ungraded_b", ""),
    ("Waiting", "waiting", "finished rows that are not in the figures yet"),
]


class Column(NamedTuple):
    head: str
    show: Callable[[_Record], str]
    meaning: str = ""
    detail: bool = False  # It is left out where room is short.


class TableRow(NamedTuple):
    texts: list[str]
    starred: bool = False


@dataclass(frozen=True)
class TextTable:
    columns: list[Column]
    groups: dict[str, list[TableRow]]  # by heading, which is empty if the rows need none
    star: str = ""  # what a starred row is

    def __len__(self) -> int:
        return sum(map(len, self.groups.values()))

    @property
    def meanings(self) -> list[tuple[str, str]]:
        """Of the star and of the columns."""
        meanings = [(STAR, self.star), *((column.head, column.meaning) for column in self.columns)]
        return [(name, meaning) for name, meaning in meanings if meaning]

    @property
    def key(self) -> str:
        return " ".join(f"{name}: {meaning}." for name, meaning in self.meanings)

    def brief(self) -> Self:
        """Without the columns of detail."""
        kept = [index for index, column in enumerate(self.columns) if not column.detail]
        groups = {
            heading: [TableRow([row.texts[index] for index in kept], row.starred) for row in rows]
            for heading, rows in self.groups.items()
        }
        return type(self)([self.columns[index] for index in kept], groups, self.star)


def run_table(
    summary: pd.DataFrame, marks: pd.DataFrame, titles: Mapping[str, str], price: Price | None = None
) -> TextTable:
    """`marks` has `recommended`, `certified` and, with a price, `cost`, for each row of the summary."""
    metric = metric_among(summary)
    is_mean = any(note.code == PARTIAL_CREDIT for note in summary.attrs["caveats"])
    columns = [
        *_cell_columns(summary, summary.attrs["off"]),
        _share(metric.title, metric.name, "the mean score" if is_mean else f"the share of {metric.right} answers"),
        _interval("ci", _percent, "the 95% confidence interval of the figure before it"),
        *_difference_columns(summary.attrs["baseline"]),
        _count("Tokens", "total_tokens", "the mean number generated for a request"),
    ]
    stopped = "outputs whose thinking was stopped by the budget"
    if summary["probe_tokens"].any():
        columns.append(_count("Probes", "probe_tokens", "those of the tokens that an early exit spent on probes"))
        stopped += " or an early exit"
    columns.append(_count("p95", "total_tokens_p95", "95% of requests take no more")._replace(detail=True))
    columns.append(_share("Cut", "cut", stopped))

    details = [
        _share(head, name, meaning) for head, name, meaning, always in _RARE_OUTCOMES if always or summary[name].any()
    ]
    if "k" in summary and (summary["k"] > 1).any() and not metric.needs_references:
        details += _vote_columns(summary)
    columns += [column._replace(detail=True) for column in details]
    if price:
        columns.append(_cost_column(price, marks["cost"]))
    return _grouped_by_rule(columns, _records(summary, marks), titles)


def comparison_table(
    comparison: pd.DataFrame, off_rules: Sequence[str], titles: Mapping[str, str], first: str, second: str
) -> TextTable:
    metric = metric_among([name.removesuffix("_a") for name in comparison])
    intervals = "the 95% confidence interval of B − A, first in percentage points and then in tokens"
    columns = [
        *_cell_columns(comparison, off_rules),
        _share(f"{metric.title} A", f"{metric.name}_a", f"that of run {first}"),
        _share(f"{metric.title} B", f"{metric.name}_b", f"that of run {second}"),
        Column("B − A", lambda row: _points(row["difference"]), "on the same problems, in percentage points"),
        _interval("difference", _points),
        _count("Tokens A", "total_tokens_a"),
        _count("Tokens B", "total_tokens_b"),
        _interval("total_tokens_difference", _signed, intervals),
    ]
    return _grouped_by_rule(columns, _records(comparison), titles)


def study_table(
    study: StudyRuns, summary: pd.DataFrame, marks: pd.DataFrame | None = None, price: Price | None = None
) -> TextTable:
    """A row for each model and cell: the accuracy on each dataset, and then the figures of the average.

    With `marks`, it shows each dataset's recommendation and the difference from the baseline.
    """

    def accuracy(row: _Record) -> str:
        sign = STAR if row[_CERTIFIED] else DAGGER if row[_RECOMMENDED] else ""
        return sign + figure(100 * row[study.metric.name], ".1f", NOTHING)

    def of_dataset(dataset: str, column: Column) -> Column:
        """A row of this table holds a record for each dataset."""
        return column._replace(show=lambda row: column.show(row[dataset]) if dataset in row else NOTHING)

    off_rules = summary.attrs["off"]
    titles = common_titles(scores for model in study.models for scores in study.scores_of(model).values())
    names = [_thinking_column(off_rules)]
    several_rules = len(set(summary["rule"]) - set(off_rules)) > 1
    if summary["response_budget"].notna().any():
        names.append(_response_column())

    figures = [of_dataset(dataset, Column(dataset, accuracy)) for dataset in study.datasets]
    last = AVERAGE if len(study.datasets) > 1 else study.datasets[0]
    if last in set(summary["dataset"]):
        totals = [Column("Average", accuracy, "each dataset counts equally")] if last == AVERAGE else []
        totals += [_interval("ci", _percent), _count("Tokens", "total_tokens", "the mean for a request")]
        if marks is not None and summary["difference"].notna().any():
            totals += _difference_columns("that of the same model")
        if price and marks is not None:
            totals.append(_cost_column(price, marks["cost"]))
        figures += [of_dataset(last, column) for column in totals]

    rows: dict[tuple[str, str], dict[Cell, dict[str, _Record]]] = {}
    for record in _records(summary, marks, by=summary.attrs["by"][2:]):  # which begins with model and dataset
        cells = rows.setdefault((record["model"], record[_CATEGORY]), {})
        cells.setdefault(record[_CELL], {})[record["dataset"]] = record
    groups: dict[str, list[TableRow]] = {}
    for (model, category), cells in rows.items():
        for cell in _in_order(list(cells)):
            heading = ", ".join(filter(None, [model, category, titles[cell.rule] if several_rules else ""]))
            texts = [column.show({_CELL: cell}) for column in names] + [column.show(cells[cell]) for column in figures]
            groups.setdefault(heading, []).append(TableRow(texts))
    return TextTable(names + figures, groups)


def _in_order(cells: list[Cell]) -> list[Cell]:
    """Cells from several runs, by rule and setting as they first appear, and then by size."""
    rules = list(dict.fromkeys(cell.rule for cell in cells))
    curves = list(dict.fromkeys((cell.rule, cell.setting) for cell in cells))
    return sorted(cells, key=lambda cell: (rules.index(cell.rule), curves.index((cell.rule, cell.setting)), cell.size))


def categories(frame: pd.DataFrame, by: Sequence[str], sign: str = " = ") -> list[str]:
    """Each row's category in words, such as "level = 3"."""
    columns = [[f"{name}{sign}{'missing' if pd.isna(v) is True else v}" for v in frame[name]] for name in by]
    return [", ".join(column[row] for column in columns) for row in range(len(frame))]


def _records(frame: pd.DataFrame, marks: pd.DataFrame | None = None, by: Sequence[str] | None = None) -> list[_Record]:
    added = {
        _CELL: cells_of(frame),
        _CATEGORY: categories(frame, frame.attrs.get("by", []) if by is None else by),
        _RECOMMENDED: False,
        _CERTIFIED: False,
    }
    if marks is not None:
        added[_RECOMMENDED] = marks["recommended"] & ~frame["baseline"]  # To keep the baseline is no recommendation.
        added[_CERTIFIED], added[_COST] = marks["certified"], marks.get("cost")
    return pd.DataFrame(frame).assign(**added).to_dict("records")


def _grouped_by_rule(columns: list[Column], records: list[_Record], titles: Mapping[str, str]) -> TextTable:
    several_rules = len({record[_CELL].rule for record in records}) > 1
    groups: dict[str, list[TableRow]] = {}
    for record in records:
        heading, rule = record[_CATEGORY], record[_CELL].rule
        if several_rules:
            heading = f"{heading}, {titles[rule]}" if heading else capitalised(titles[rule])
        groups.setdefault(heading, []).append(
            TableRow([column.show(record) for column in columns], record[_RECOMMENDED])
        )
    if not any(record[_RECOMMENDED] for record in records):
        return TextTable(columns, groups)
    return TextTable(
        columns, groups, "recommended" if any(record[_CERTIFIED] for record in records) else "best estimate"
    )


def _cell_columns(frame: pd.DataFrame, off_rules: Sequence[str]) -> list[Column]:
    meaning = "its budget in tokens"
    if any(cell.setting is not None for cell in cells_of(frame)):
        meaning += ", or the rule's own setting, or the setting and then a budget"
    columns = [_thinking_column(off_rules, meaning)]
    if frame["response_budget"].notna().any():
        columns.append(_response_column("its budget in tokens"))
    if frame["problems"].nunique() > 1:
        columns.append(_count("Problems", "problems"))
    return columns + [
        _count(head, name, meaning) for head, name, meaning in _LEFT_OUT if name in frame and frame[name].any()
    ]


def _thinking_column(off_rules: Sequence[str], meaning: str = "") -> Column:
    return Column("Thinking", lambda row: "off" if row[_CELL].rule in off_rules else step_label(row[_CELL]), meaning)


def _response_column(meaning: str = "") -> Column:
    return Column("Response", lambda row: budget_label(row[_CELL].response_budget), meaning)


def _difference_columns(baseline: str) -> list[Column]:
    meaning = f"from the baseline ({baseline}) on the same problems, in percentage points"
    interval = _interval("difference", _points)
    return [
        Column("Difference", lambda row: "baseline" if row["baseline"] else _points(row["difference"]), meaning),
        interval._replace(show=lambda row: "" if row["baseline"] else interval.show(row)),
    ]


def _vote_columns(summary: pd.DataFrame) -> list[Column]:
    columns, k = [], summary["k"].iloc[0]
    if summary["k"].nunique() > 1:
        columns, k = [_count("k", "k", "the samples that every problem has")], "k"
    columns.append(_share(f"pass@{k}", "pass_at_k", f"any of {k} samples is right"))
    if summary["majority_vote"].notna().any():
        columns.append(_share("Vote", "majority_vote", f"the majority of {k} samples is right"))
    return columns


def _cost_column(price: Price, costs: pd.Series) -> Column:
    meaning, largest = f"of 1,000 requests, at {price.in_words}", 1000 * costs.max()
    return Column(
        f"Cost ({price.currency})",
        lambda row: NOTHING if pd.isna(row[_COST]) else money(1000 * row[_COST], largest),
        meaning,
    )


def _share(head: str, name: str, meaning: str) -> Column:
    return Column(head, lambda row: NOTHING if pd.isna(row[name]) else f"{_percent(row[name])}%", meaning)


def _count(head: str, name: str, meaning: str = "") -> Column:
    return Column(head, lambda row: figure(row[name], ",.0f", NOTHING), meaning)


def _interval(name: str, show: Callable[[float], str], meaning: str = "") -> Column:
    def ends(row: _Record) -> str:
        low, high = row[f"{name}_low"], row[f"{name}_high"]
        return NOTHING if pd.isna(low) else f"[{show(low)}, {show(high)}]"

    return Column("95% CI", ends, meaning)


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _signed(tokens: float) -> str:
    return f"{tokens:+z,.0f}".replace("-", "−")


def _points(difference: float) -> str:
    return NOTHING if pd.isna(difference) else f"{100 * difference:+z.1f}".replace("-", "−")
