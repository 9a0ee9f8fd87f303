"""A summary or a comparison as a table of texts, which every format then lays out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from thinklab.analysis.cells import budget_label, cells_of, step_label
from thinklab.analysis.price import Price, money
from thinklab.analysis.summary import figure
from thinklab.grading.metrics import metric_among

STAR, NOTHING = "★", "–"
_Record = dict[str, Any]


class Column(NamedTuple):
    head: str
    show: Callable[[_Record], str]
    meaning: str = ""
    detail: bool = False  # Left out where room is short.
    quiet: bool = False  # It qualifies the column before it.


class Row(NamedTuple):
    texts: list[str]
    starred: bool = False


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    groups: dict[str, list[Row]]  # By rule. The key is empty where the rule goes without saying.
    star: str = ""  # What a starred row is.

    def __len__(self) -> int:
        return sum(map(len, self.groups.values()))

    @property
    def widths(self) -> list[int]:
        """Of each column, in characters."""
        texts = [
            [column.head for column in self.columns],
            *(row.texts for rows in self.groups.values() for row in rows),
        ]
        return [max(map(len, column)) for column in zip(*texts, strict=True)]

    @property
    def key(self) -> str:
        """What the star and the columns mean."""
        meanings = [f"{column.head}: {column.meaning}." for column in self.columns if column.meaning]
        return " ".join([f"{STAR} {self.star}."] * bool(self.star) + meanings)


def summary_table(
    summary: pd.DataFrame, marks: pd.DataFrame, price: Price | None = None, *, brief: bool = False
) -> Table:
    """`marks` are those of `Overview.marks`, for the same rows."""
    metric, probed = metric_among(summary), bool(summary["probe_tokens"].any())
    columns = [
        *_cell_columns(summary, summary.attrs["off"]),
        _share(metric.title, metric.name, f"the share of {metric.right} answers"),
        _interval("ci", _percent)._replace(meaning="the 95% confidence interval of the figure before it"),
        *difference_columns(summary.attrs["baseline"]),
        _count("Tokens", "total_tokens", "the mean number generated for a request"),
        *[_count("Probes", "probe_tokens", "those of the tokens that an early exit spent on probes")] * probed,
        _count("p95", "total_tokens_p95", "95% of requests take no more")._replace(detail=True, quiet=True),
        _share("Cut", "cut", "outputs whose thinking was stopped by the budget" + " or an early exit" * probed),
    ]
    shares = [
        ("Response cut", "response_cut", "stopped by the response budget"),
        ("No answer", "unanswered", "the response has none"),
        ("Leaked", "leaked", "went on thinking in the response"),
        ("Derailed", "derailed", "began a new turn or went on thinking after a forced close"),
        ("Looped", "looped", "the thinking or the response ended in a loop"),
        ("At limit", "hit_max_tokens", "ran into max_tokens"),
    ]
    details = [_share(*share) for share in shares if share[1] in ("unanswered", "leaked") or summary[share[1]].any()]
    if "k" in summary and (summary["k"] > 1).any() and not metric.needs_references:
        k = summary["k"].iloc[0] if summary["k"].nunique() == 1 else "k"
        details += [_count("k", "k", "the samples that every problem has")] if k == "k" else []
        details += [_share(f"pass@{k}", "pass_at_k", f"any of {k} samples is right")]
        if summary["majority_vote"].notna().any():
            details.append(_share("Vote", "majority_vote", f"the majority of {k} samples is right"))
    columns += [column._replace(detail=True) for column in details]
    if price:
        summary = summary.assign(**{"#cost": marks["cost"]})
        columns.append(cost_column(price))
    starred = (marks["recommended"] & ~summary["baseline"]).to_numpy(bool)
    star = "" if not starred.any() else "recommended" if marks["certified"].any() else "best estimate"
    return _table(summary, [column for column in columns if not (brief and column.detail)], starred, star)


def difference_columns(baseline: str) -> list[Column]:
    def paired(show: Callable[[_Record], str], at_baseline: str) -> Callable[[_Record], str]:
        return lambda row: at_baseline if row["baseline"] else show(row)

    meaning = f"from the baseline ({baseline}) on the same problems, in percentage points"
    return [
        Column("Difference", paired(lambda row: _points(row["difference"]), "baseline"), meaning),
        Column("95% CI", paired(_interval("difference", _points).show, ""), quiet=True),
    ]


def cost_column(price: Price) -> Column:
    """It reads "#cost", a name that no dataset's column has."""
    meaning = f"of 1,000 requests, at {price.in_words}"
    return Column("Cost", lambda row: NOTHING if pd.isna(row["#cost"]) else money(1000 * row["#cost"]), meaning)


def parts_of(frame: pd.DataFrame, skip: int = 0) -> dict[str, pd.DataFrame]:
    """The rows of each category, by its name. The first `skip` of the columns that split the frame do not count."""
    names = np.array(_categories(frame, skip), object)
    return {name: frame[names == name] for name in dict.fromkeys(names)}


def _categories(frame: pd.DataFrame, skip: int = 0) -> list[str]:
    by = frame.attrs.get("by", [])[skip:]
    columns = [[f"{name} = {'missing' if pd.isna(each) is True else each}" for each in frame[name]] for name in by]
    return [", ".join(column[row] for column in columns) for row in range(len(frame))]


def comparison_table(comparison: pd.DataFrame, off: Iterable[str], first: str, second: str) -> Table:
    metric = metric_among([name.removesuffix("_a") for name in comparison])
    columns = [
        *_cell_columns(comparison, off),
        _share(f"{metric.title} A", f"{metric.name}_a", f"that of run {first}"),
        _share(f"{metric.title} B", f"{metric.name}_b", f"that of run {second}"),
        Column("B − A", lambda row: _points(row["difference"]), "on the same problems, in percentage points"),
        _interval("difference", _points),
        _count("Tokens A", "total_tokens_a"),
        _count("Tokens B", "total_tokens_b"),
        _interval("total_tokens_difference", _signed)._replace(
            meaning="the 95% confidence interval of B − A, first in percentage points and then in tokens"
        ),
    ]
    return _table(comparison, columns, np.zeros(len(comparison), bool), "")


def _table(frame: pd.DataFrame, columns: list[Column], starred: np.ndarray, star: str) -> Table:
    groups: dict[str, list[Row]] = {}
    named = frame["rule"].nunique() > 1
    rows = zip(cells_of(frame), frame.to_dict("records"), _categories(frame), starred.tolist(), strict=True)
    for cell, record, category, has_star in rows:
        row = Row([column.show(record | {"step": step_label(cell)}) for column in columns], has_star)
        rule = f"{', rule' if category else 'Rule'}: {cell.rule}" if named else ""
        groups.setdefault(category + rule, []).append(row)
    return Table(columns, groups, star)


def _cell_columns(frame: pd.DataFrame, off: Iterable[str]) -> list[Column]:
    off = set(off)
    dialled = any(cell.setting is not None for cell in cells_of(frame))
    meaning = "its budget in tokens" + ", or the rule's own setting, or the setting and then a budget" * dialled
    columns = [Column("Thinking", lambda row: "off" if row["rule"] in off else row["step"], meaning)]
    if frame["response_budget"].notna().any():
        columns.append(Column("Response", lambda row: budget_label(row["response_budget"]), "its budget in tokens"))
    if frame["problems"].nunique() > 1:
        columns.append(_count("Problems", "problems"))
    lacking = [
        ("Ungraded", "ungraded", "rows that have no verdict yet"),
        ("Ungraded A", "ungraded_a", ""),
        ("Ungraded B", "ungraded_b", ""),
        ("Waiting", "waiting", "finished rows that are not in the figures yet"),
    ]
    columns += [_count(*each) for each in lacking if each[1] in frame and frame[each[1]].any()]
    return columns


def _share(head: str, name: str, meaning: str) -> Column:
    return Column(head, lambda row: NOTHING if pd.isna(row[name]) else f"{_percent(row[name])}%", meaning)


def _count(head: str, name: str, meaning: str = "") -> Column:
    return Column(head, lambda row: figure(row[name], ",.0f", NOTHING), meaning)


def _interval(name: str, show: Callable[[float], str]) -> Column:
    def ends(row: _Record) -> str:
        low, high = row[f"{name}_low"], row[f"{name}_high"]
        return NOTHING if pd.isna(low) else f"[{show(low)}, {show(high)}]"

    return Column("95% CI", ends, quiet=True)


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _signed(tokens: float) -> str:
    return f"{tokens:+z,.0f}".replace("-", "−")


def _points(difference: float) -> str:
    return NOTHING if pd.isna(difference) else f"{100 * difference:+z.1f}".replace("-", "−")
