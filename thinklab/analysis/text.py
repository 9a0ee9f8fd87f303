"""Numbers in words, text that is safe to print in a terminal, and summaries and comparisons as such text."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from thinklab.analysis.cells import budget_label, cells_of, step_label
from thinklab.grading.metrics import metric_among
from thinklab.notes import Note
from thinklab.runs.table import LABEL

WIDTH = 100  # of a terminal, in columns
_CONTROL = re.compile("[\\x00-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069]")
# By heading: a column of the summary, its scale and its format. Each is shown unless it is all zeros.
_FIGURES = {
    "tokens": ("total_tokens", 1, ",.0f"),
    "p95": ("total_tokens_p95", 1, ",.0f"),
    "probes": ("probe_tokens", 1, ",.0f"),
    "ungraded": ("ungraded", 1, ","),
    "cut%": ("cut", 100, ".0f"),
    "derail%": ("derailed", 100, ".0f"),
    "loop%": ("looped", 100, ".0f"),
    "noans%": ("unanswered", 100, ".0f"),
    "leak%": ("leaked", 100, ".0f"),
}


def figure(value: float, spec: str, missing: str = "-") -> str:
    return missing if pd.isna(value) else format(value, spec)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) < 0.1 else f"{share:.0%}"


def in_points(share: float) -> str:
    number = f"{100 * share:.4g}"
    return f"{number} point{'' if number == '1' else 's'}"


def capitalised(text: str) -> str:
    """Names such as vLLM and llama.cpp keep their spelling."""
    return text[0].upper() + text[1:] if re.match(r"[a-z]+(?: |$)", text) else text


def in_series(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def money(amount: float, largest: float) -> str:
    """Amounts that stand together share the decimals that give the largest three digits, and at least two."""
    decimals = 2 - math.floor(math.log10(largest)) if largest > 0 else 2
    return f"{amount:,.{max(decimals, 2)}f}"


def prefixed(prefix: str, note: Note) -> Note:
    """The same note with a heading, as in "Run a: ..."."""
    return Note(note.code, f"{prefix}: {note.text}", note.remedy, note.commands)


def prose_and_commands(line: str) -> tuple[str, tuple[str, ...]]:
    """The part of a sentence or a note that may be wrapped, and the commands that may not."""
    if isinstance(line, Note):
        return f"{line.text} {line.remedy}".rstrip(), line.commands
    return line, ()


def printable(text: str) -> str:
    """Text on one line, without the control characters that a terminal would obey or that reverse it."""
    return _CONTROL.sub(" ", text)


def text_width(text: str) -> int:
    """In terminal columns: a Chinese character takes two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def shortened(text: str, width: int) -> str:
    """Drops the middle of a long text, since labels of similar rules differ at the end."""
    text = printable(text)
    if text_width(text) <= width:
        return text
    keep = width // 2
    while text_width(short := f"{text[:keep]}~{text[-keep:]}") > width:
        keep -= 1
    return short


def wrap(paragraphs: Iterable[str]) -> str:
    """Paragraphs for a terminal."""
    lines = []
    for prose, commands in map(prose_and_commands, paragraphs):
        has_wide_characters = text_width(prose) > len(prose)
        lines += textwrap.wrap(printable(prose), WIDTH // 2 if has_wide_characters else WIDTH)
        lines += [f"    {printable(command)}" for command in commands]
    return "\n".join(lines)


def format_summary(summary: pd.DataFrame, *, caveats: Iterable[str] = (), titles: Mapping[str, str] = {}) -> str:
    """A summary as text for a terminal, with its caveats under it.

    Args:
        summary: A summary, or some of its rows.
        caveats: More notes to show.
        titles: By label, the names to show for the rules.

    Example:
        print(thinklab.analysis.format_summary(run.summary()))
    """
    notes = list(dict.fromkeys([*caveats, *summary.attrs.get("caveats", [])]))
    if summary.empty:
        return wrap(["No samples yet.", *notes])

    head, *body = pd.DataFrame(_summary_columns(summary)).to_string(index=False).splitlines()
    lines, last_heading = [head], ""
    for row, line in zip(summary.to_dict("records"), body, strict=True):
        category = [f"{name} = {row[name]}" for name in summary.attrs.get("by", [])]
        heading = ", ".join([*category, titles.get(row["rule"], f"rule = {row['rule']}")])
        if heading != last_heading:
            lines.append(wrap([heading]))
        lines.append(line)
        last_heading = heading
    return "\n".join([*lines, "", wrap(["n is the number of problems. Tokens include any probes.", *notes])])


def _summary_columns(summary: pd.DataFrame) -> dict[str, list[str]]:
    cells, off = cells_of(summary), summary.attrs.get("off", ["off"])
    rows, metric = summary.to_dict("records"), metric_among(summary)
    columns = {"thinking": ["-" if cell.rule in off else printable(step_label(cell)) for cell in cells]}
    if summary["response_budget"].notna().any():
        columns["response"] = [budget_label(cell.response_budget) for cell in cells]
    columns["n"] = [f"{count:,}" for count in summary["problems"]]
    columns[f"{metric.short}%"] = [figure(100 * value, ".1f") for value in summary[metric.name]]
    columns["95% CI"] = [_interval(row) for row in rows]
    columns["vs baseline (95% CI)"] = [_difference(row) for row in rows]
    for heading, (name, scale, spec) in _FIGURES.items():
        if name in summary and summary[name].any():
            columns[heading] = [figure(scale * value, spec) for value in summary[name]]
    return columns


def _interval(row: Any) -> str:
    return "-" if pd.isna(row["ci_low"]) else f"{100 * row['ci_low']:.1f}-{100 * row['ci_high']:.1f}"


def _difference(row: Any) -> str:
    if row["baseline"]:
        return "baseline"
    if pd.isna(row["difference"]):
        return "-"
    mean, low, high = (100 * row[name] for name in ("difference", "difference_low", "difference_high"))
    return f"{mean:+z.1f}" if pd.isna(low) else f"{mean:+z.1f} ({low:+z.1f}, {high:+z.1f})"


def format_comparison(table: pd.DataFrame, titles: Mapping[str, str] = {}) -> str:
    """The result of `compare`, as a block for each cell."""
    metric = metric_among([name.removesuffix("_a") for name in table]).name
    measures = [
        (f"{metric}, %", metric, "difference", 100, ",.1f"),
        ("thinking tokens", "thinking_tokens", "thinking_tokens_difference", 1, ",.0f"),
        ("total tokens", "total_tokens", "total_tokens_difference", 1, ",.0f"),
    ]
    lines = [f"{'':18}{'a':>9}{'b':>9}{'b - a':>9}  95% interval"]
    for row in table.to_dict("records"):
        cell = row[LABEL].replace(row["rule"], titles.get(row["rule"], row["rule"]), 1)
        lines += ["", f"{printable(cell)} ({counted(row['problems'], 'problem')})"]
        for title, name, difference, scale, spec in measures:
            a, b = (figure(scale * row[f"{name}_{run}"], spec) for run in "ab")
            mean, low, high = (figure(scale * row[difference + end], f"+z{spec}") for end in ("", "_low", "_high"))
            interval = "" if pd.isna(row[f"{difference}_low"]) else f"  {low} to {high}"
            lines.append(f"  {title:16}{a:>9}{b:>9}{mean:>9}{interval}")
    return "\n".join(lines)
