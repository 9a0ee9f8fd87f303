"""The table of a run: a row per cell."""

from __future__ import annotations

import re
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.cells import TEXT, TOKENS, By, Rules, SampleGrid, budget_label, cells_of, step_label
from thinklab.analysis.ranking import categories, is_ragged, paired_front
from thinklab.analysis.source import RunView
from thinklab.analysis.votes import NO_VOTES_IN_AGREEMENT, Ballots, checked_k, pass_at_k
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.metrics import ACCURACY, metric_among
from thinklab.runs.cells import SETTING
from thinklab.runs.notes import text_and_commands

WIDTH = 100
RAGGED = "ragged_rows"  # in `attrs`: the number of rows of a summary whose cells have different problems


def summarize(
    samples: pd.DataFrame, *, by: By = None, k: int | None = None, rules: Rules = None, warn: bool = True
) -> pd.DataFrame:
    """`run.summary()` for any table of samples.

    Args:
        samples: `run.samples`, or some of its rows.
        by: A column, or a list of columns, to split each cell by, such as "level".
        k: How many samples pass@k and the majority vote use. The default is all that every problem has.
        rules: `run.rules`. It is needed only for a table that no longer carries them, such as one read from CSV.
        warn: Give the caveats as warnings. They are always in `attrs["caveats"]`.

    Example:
        thinklab.analysis.summarize(run.samples.query("sample == 0"))
    """
    grid = SampleGrid(samples, by, rules)
    return summarize_source(RunView(samples), grid, k, warn=warn)


def summarize_source(source: RunView, grid: SampleGrid, k: int | None = None, *, warn: bool = True) -> pd.DataFrame:
    """The summary with all the caveats of its source."""
    table = summarize_grid(grid, k)
    for caveat in [*source.warnings, *table.attrs["caveats"]] if warn else ():
        warnings.warn(caveat, ThinklabWarning, stacklevel=3)
    table.attrs["caveats"] = source.caveats(grid)
    return table


def summarize_grid(grid: SampleGrid, k: int | None = None, *, votes: bool = True) -> pd.DataFrame:
    """The votes take half of the time, so a chart goes without them."""
    columns: dict[str, Any] = {}
    accuracy = grid.moments(grid.per_unit(grid.correct()))
    columns[grid.metric.name] = accuracy.mean
    columns["ci_low"], columns["ci_high"] = grid.interval(grid.correct, 0, accuracy)

    baseline = np.array([cell == grid.baseline for cell in grid.cells], bool)
    difference = grid.differences()
    columns["difference"] = difference.mean
    ends = grid.interval(lambda guess: grid.correct(guess) - grid.at_baseline(grid.correct(1 - guess)), -1, difference)
    ends = np.where(grid.unshuffled[baseline].any(), np.nan, ends)
    columns["difference_low"], columns["difference_high"] = np.where(grid.as_baseline & ~np.isnan(ends), 0.0, ends)

    tokens = pd.DataFrame({name: grid.numbers(name) for name in TOKENS} | {"total_tokens": grid.cost})
    columns |= {name: grid.mean(tokens[name].to_numpy()) for name in TOKENS}
    tails = tokens[grid.counted].groupby(grid.group[grid.counted]).quantile(0.95).reindex(grid.keys.index)
    columns |= {f"{name}_p95": tails[name].to_numpy() for name in TOKENS}
    columns["probe_tokens"] = grid.mean(grid.probe_tokens)

    unknown = np.full(len(grid.samples), np.nan)
    columns["cut"] = grid.mean(grid.cut)
    columns["response_cut"] = grid.mean(grid.equals("finish_reason", "response_budget"))
    columns["unanswered"] = grid.mean(np.where(grid.judged, grid.samples["predicted"].isna(), np.nan))
    for name in ("leaked", "derailed", "looped"):
        columns[name] = grid.mean(grid.numbers(name) if name in grid.samples else unknown)
    columns["hit_max_tokens"] = grid.mean(grid.hit_max_tokens)
    columns |= _votes(grid, k) if votes else {}

    columns["problems"] = accuracy.count
    columns["rows"] = grid.count(grid.scored)
    columns["ungraded"], columns["waiting"] = grid.count(~grid.graded), grid.count(~grid.counted)
    columns["baseline"] = baseline
    category = categories(grid.keys[grid.by])
    if ragged := is_ragged(grid):
        columns["pareto"] = paired_front([(grid, grid.keys.index.to_numpy())], category)
    else:
        columns["pareto"] = _on_front(columns["total_tokens"], accuracy.mean, category)

    # A dataset may have a column called "k" or "accuracy" of its own.
    names = {name: f"by_{name}" if name in columns or name == ACCURACY.name else name for name in grid.by}
    table = pd.concat([grid.keys.rename(columns=names), pd.DataFrame(columns)], axis=1)
    if SETTING not in table:  # last, where it is in no one's way
        table[SETTING] = pd.array([None] * len(table), TEXT)
    table.attrs = {
        "by": list(names.values()),
        "baseline": grid.describe(grid.baseline) if grid.baseline else None,
        "off": [label for label in grid.mechanisms if not grid.thinks(label)],
        "caveats": grid.caveats(),
    }
    if ragged:
        table.attrs[RAGGED] = len(table)
    return grid.labelled(table, grid.keys.index)


def _votes(grid: SampleGrid, k: int | None) -> dict[str, np.ndarray]:
    if k is not None and grid.metric.needs_references:
        raise InputError(NO_VOTES_IN_AGREEMENT, "k")
    part, groups = grid.scored_part
    sizes = pd.Series(part.unit_samples).groupby(part.unit_group).min().to_numpy()
    sizes = sizes if k is None else np.full(len(sizes), checked_k(k, grid))
    columns = {
        "k": np.zeros(len(grid.keys), int),
        **{n: np.full(len(grid.keys), np.nan) for n in ("pass_at_k", "majority_vote")},
    }
    columns["k"][groups] = sizes
    if grid.metric.needs_references:  # the references would be among the voters
        return columns
    voters = sizes[part.unit_group]
    columns["pass_at_k"][groups] = part.moments(pass_at_k(part, voters)).mean
    columns["majority_vote"][groups] = part.moments(Ballots(part, voters).majority(voters)).mean
    return columns


def pareto_front(summary: pd.DataFrame) -> pd.DataFrame:
    """The rows of a summary that no other row beats in accuracy without costing more, cheapest first.

    Two cells are compared on the problems that they share.

    Args:
        summary: A summary, or some of its rows that have the same problems.

    Example:
        thinklab.analysis.pareto_front(run.summary())
    """
    if not isinstance(summary, pd.DataFrame) or not {metric_among(summary).name, "total_tokens"} <= set(summary):
        raise InputError("pareto_front takes a summary, such as run.summary().")
    tokens, accuracy = (summary[name].to_numpy(dtype=float) for name in ("total_tokens", metric_among(summary).name))
    category = categories(summary[summary.attrs.get("by", [])])
    problems = np.where(np.isnan(accuracy), np.nan, summary.get("problems", 0))
    if summary.attrs.get(RAGGED) == len(summary):
        front = summary["pareto"].to_numpy(bool)
    elif (pd.Series(problems).groupby(category).nunique() > 1).any():
        raise InputError(
            "These rows rest on different problems, so only their samples can rank them. Pass the whole summary of "
            "those samples, from thinklab.analysis.summarize."
        )
    else:
        front = _on_front(tokens, accuracy, category)
    return summary[front].sort_values("total_tokens", kind="stable")


def _on_front(tokens: np.ndarray, accuracy: np.ndarray, part: np.ndarray) -> np.ndarray:
    # Rounded, so that equal means summed in another order still tie.
    points = pd.DataFrame({"part": part, "tokens": tokens.round(9), "accuracy": accuracy.round(12)})
    points = points.sort_values(["part", "tokens", "accuracy"], ascending=[True, True, False])
    best_before = (
        points["accuracy"].fillna(-1.0).groupby(points["part"]).cummax().groupby(points["part"]).shift(fill_value=-1.0)
    )
    ahead = points["accuracy"] > best_before
    twins = [points[name] for name in points]
    return ahead.groupby(twins, dropna=False).transform("any").sort_index().to_numpy(dtype=bool)


def format_summary(summary: pd.DataFrame, *, caveats: Iterable[str] = ()) -> str:
    """A summary as text for a terminal of 100 columns, with its caveats under it.

    Args:
        summary: A summary, or some of its rows.
        caveats: More notes to show.

    Example:
        print(thinklab.analysis.format_summary(run.summary()))
    """
    notes = list(dict.fromkeys([*caveats, *summary.attrs.get("caveats", [])]))
    if summary.empty:
        return wrap(["No samples yet.", *notes])
    off = summary.attrs.get("off", ["off"])
    metric = metric_among(summary)
    layout: dict[str, Callable[[Any], str]] = {
        "rule": lambda row: row["rule"],
        "thinking": lambda row: "-" if row["rule"] in off else shortened(row["step"], 16),
        "response": lambda row: budget_label(row["response_budget"]),
        f"{metric.short}%": lambda row: figure(100 * row[metric.name], ".1f"),
        "95% CI": lambda row: (
            "-" if pd.isna(row["ci_low"]) else f"{100 * row['ci_low']:.1f}-{100 * row['ci_high']:.1f}"
        ),
        "vs baseline (95% CI)": _difference,
        "ungraded": lambda row: f"{row['ungraded']:,}",
        "tokens": lambda row: figure(row["total_tokens"], ",.0f"),
        "probes": lambda row: figure(row["probe_tokens"], ",.0f"),
        "cut%": lambda row: figure(100 * row["cut"], ".0f"),
        "derail%": lambda row: figure(100 * row["derailed"], ".0f"),
        "loop%": lambda row: figure(100 * row["looped"], ".0f"),
        "noans%": lambda row: figure(100 * row["unanswered"], ".0f"),
        "p95": lambda row: figure(row["total_tokens_p95"], ",.0f"),
        "leak%": lambda row: figure(100 * row["leaked"], ".0f"),
    }
    rows = summary.to_dict("records")
    steps = list(map(step_label, cells_of(summary)))
    ragged = summary["problems"].nunique() > 1
    if summary["response_budget"].isna().all():
        del layout["response"]
    rare = {"derailed": "derail%", "looped": "loop%", "ungraded": "ungraded", "probe_tokens": "probes"}
    for name, head in rare.items():
        if name not in summary or not summary[name].any():
            del layout[head]
    if summary["rule"].nunique() == 1:
        del layout["rule"]
    shown = [row | {"step": step} for row, step in zip(rows, steps, strict=True)]
    columns = [[head, *(show(row) for row in shown)] for head, show in layout.items()]
    if ragged:
        columns.insert(list(layout).index("95% CI") - 1, ["n", *(str(row["problems"]) for row in rows)])
    if "rule" in layout:
        # Rules that differ in their injected sequence have long labels, which would all be shortened alike.
        long = [label for label in dict.fromkeys(columns[0]) if text_width(label) > 20]
        names = {label: f"{shortened(label.partition('(')[0], 16)} #{n}" for n, label in enumerate(long, 1)}
        notes = [*(f"{name} is {label}" for label, name in names.items()), *notes]
        columns[0] = [printable(names.get(text, text)) for text in columns[0]]
        columns[0] = [text + " " * (max(map(text_width, columns[0])) - text_width(text)) for text in columns[0]]
    widths = [max(map(text_width, column)) for column in columns]
    gap = 2 if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else 1
    while sum(widths) + gap * (len(widths) - 1) > WIDTH:  # The last columns matter least.
        del columns[-1], widths[-1]
    head, *body = (
        (" " * gap).join(" " * (width - text_width(text)) + text for text, width in zip(line, widths, strict=True))
        for line in zip(*columns, strict=True)
    )
    lines, last = [head], ""
    for row, line in zip(rows, body, strict=True):
        part = ", ".join(f"{name} = {row[name]}" for name in summary.attrs.get("by", []))
        if part != last:
            lines += ["", shortened(part, WIDTH)]
        lines.append(line)
        last = part
    count = "n is the number of problems." if ragged else f"{counted(rows[0]['problems'], 'problem')}."
    baseline = f" Baseline: {summary.attrs['baseline']}." if summary.attrs.get("baseline") else ""
    rule = "" if "rule" in layout else f" Rule: {rows[0]['rule']}."
    baseline += " Tokens include the probes'." * ("probes" in layout)
    return "\n".join([*lines, "", wrap([count + rule + baseline, *notes])])


def figure(value: float, spec: str, missing: str = "-") -> str:
    return missing if pd.isna(value) else format(value, spec)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) < 0.1 else f"{share:.0%}"


def in_points(share: float) -> str:
    number = f"{100 * share:.4g}"
    return f"{number} point{'' if number == '1' else 's'}"


def in_percentage_points(share: float) -> str:
    return in_points(share).replace("point", "percentage point")


def printable(text: str) -> str:
    """Text on one line, without the control characters that a terminal would obey or that reverse it."""
    return re.sub("[\\x00-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069]", " ", text)


def wrap(paragraphs: Iterable[str]) -> str:
    """Paragraphs for a terminal."""
    lines = []
    for text, commands in map(text_and_commands, paragraphs):
        lines += textwrap.wrap(printable(text), WIDTH if text_width(text) == len(text) else WIDTH // 2)
        lines += [f"    {printable(command)}" for command in commands]
    return "\n".join(lines)


def _difference(row: Any) -> str:
    if row["baseline"]:
        return "baseline"
    if pd.isna(row["difference"]):
        return "-"
    mean, low, high = (100 * row[name] for name in ("difference", "difference_low", "difference_high"))
    return f"{mean:+z.1f}" + ("" if pd.isna(low) else f" ({low:+z.1f}, {high:+z.1f})")


def text_width(text: str) -> int:
    """In terminal columns: a Chinese character takes two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def shortened(text: str, width: int) -> str:
    text = printable(text)
    if text_width(text) <= width:
        return text
    # The middle goes, since labels that share a kind differ at the end.
    keep = width // 2
    while text_width(short := f"{text[:keep]}~{text[-keep:]}") > width:
        keep -= 1
    return short
