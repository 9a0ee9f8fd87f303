"""Two runs, paired on the problems that they share."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.cells import SampleGrid
from thinklab.analysis.intervals import Moments, group_mean
from thinklab.analysis.source import RunView
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.metrics import MIXED_METRICS

# These describe a run without shaping its samples.
INCIDENTAL = (
    "note",
    "hardware",
    "versions",
    "dataset.hash",
    "dataset.problems",
    "longest_prompt",
    "template_date",
    "model.workers",
    "model.kv_cache_tokens",
    "model.memory_bytes",
)


def compare(a: Any, b: Any) -> pd.DataFrame:
    """Compares two runs on the problems that they share, with a row for each cell that both have.

    `difference` is b's accuracy minus a's. Two runs of one rule each are paired by budget, whatever the rules. Settings
    that differ and the runs' caveats are warnings, and are in `attrs["settings"]` and `attrs["caveats"]`.

    Args:
        a: A run, or its table of samples.
        b: The other.

    Example:
        tl.compare(run, run.regrade(lambda reply, answer: answer in reply))
    """
    first, second = RunView(a), RunView(b)
    grid_a, grid_b = first.grid(), second.grid()
    if not grid_a.cells or not grid_b.cells:
        raise InputError("One of the runs has no finished samples yet. Run its sweep again to continue it.")
    if grid_a.metric != grid_b.metric:
        raise InputError(MIXED_METRICS)
    questions = _questions(first, grid_a), _questions(second, grid_b)
    counterpart = _match_problems(first, second, grid_a, grid_b, *questions)
    if (counterpart < 0).all():
        raise InputError("The runs have no problem in common, so they cannot be paired. Sweep both on the same data.")
    settings = _differing(*recorded) if all(recorded := (first.settings.json, second.settings.json)) else {}
    renamed = _match_rules(grid_a, grid_b)
    for label_b, label_a in renamed.items():
        settings["rule"] = (label_a, label_b)
    groups = {cell: index for index, cell in enumerate(grid_a.cells)}
    group_in_a = np.array([groups.get(c._replace(rule=renamed.get(c.rule, c.rule)), -1) for c in grid_b.cells])

    pairs = _units(grid_a, grid_a.unit_group, grid_a.unit_problem).merge(
        _units(grid_b, group_in_a[grid_b.unit_group], counterpart[grid_b.unit_problem]),
        on=["group", "problem"],
        suffixes=("_a", "_b"),
    )
    if pairs.empty:
        raise InputError(
            "The runs have no cell in common on their common problems. Add the same budgets to both (thinking=[None], "
            "say), or draw one over the other in a chart."
        )
    shared = np.bincount(pairs["group"], minlength=len(grid_a.cells)) > 0
    pairs = pairs.dropna(subset=["total_tokens_a", "total_tokens_b"])  # those that wait outside a partial run
    group, count = pairs["group"].to_numpy(), len(grid_a.cells)
    pairs.loc[pairs["accuracy_a"].isna() | pairs["accuracy_b"].isna(), ["accuracy_a", "accuracy_b"]] = np.nan
    means = {name: group_mean(pairs[name].to_numpy(), group, count) for name in pairs.columns[2:]}
    difference = Moments.of((pairs["accuracy_b"] - pairs["accuracy_a"]).to_numpy(), group, count)
    least, most = (
        Moments.of((pairs[f"{b}_b"] - pairs[f"{a}_a"]).to_numpy(), group, count).interval(-1, 1)
        for a, b in (("most", "least"), ("least", "most"))
    )
    unsure = (means["unshuffled_a"] + means["unshuffled_b"] > 0) | (difference.count == 0)
    low, high = np.where(unsure, np.nan, (least[0], most[1]))
    table = grid_a.keys.assign(
        problems=difference.count,
        **{f"{grid_a.metric.name}_{run}": means[f"accuracy_{run}"] for run in "ab"},
        difference=difference.mean,
        difference_low=low,
        difference_high=high,
        total_tokens_a=means["total_tokens_a"],
        total_tokens_b=means["total_tokens_b"],
        **{name: np.bincount(group, pairs[name], count).astype(int) for name in ("ungraded_a", "ungraded_b")},
    )
    table = table[shared].reset_index(drop=True)

    caveats = [f"Run a: {caveat}" for caveat in first.caveats(grid_a)]
    caveats += [f"Run b: {caveat}" for caveat in second.caveats(grid_b)]
    if not all(questions):
        caveats.append("A table lacks the column question_hash, so problems are paired by their ids alone.")
    common, sizes = pairs["problem"].nunique(), (len(grid_a.problem_ids), len(grid_b.problem_ids))
    if common < max(sizes):
        caveats.append(f"Paired on {common:,} common problems, of {sizes[0]:,} in a and {sizes[1]:,} in b.")
    table.attrs = {"runs": (first.name, second.name), "settings": settings, "caveats": caveats}
    if settings:
        listed = "; ".join(f"{name} is {_brief(x)} in a and {_brief(y)} in b" for name, (x, y) in settings.items())
        warnings.warn(f"The runs' settings differ: {listed}.", ThinklabWarning, stacklevel=2)
    if caveats:
        warnings.warn("\n".join(caveats), ThinklabWarning, stacklevel=2)
    return table


def _units(grid: SampleGrid, group: np.ndarray, problem: np.ndarray) -> pd.DataFrame:
    """`least` and `most` are the accuracy if all ungraded rows are wrong, and if they are all right."""
    scores = {"accuracy": grid.correct(), "least": grid.correct(0), "most": grid.correct(1)}
    means = {name: grid.per_unit(each) for name, each in (scores | {"total_tokens": grid.cost}).items()}
    flags = {"ungraded": grid.unit_ungraded, "unshuffled": grid.unshuffled[grid.unit_group].astype(float)}
    return pd.DataFrame({"group": group, "problem": problem, **means, **flags})


def _match_problems(
    a: RunView, b: RunView, grid_a: SampleGrid, grid_b: SampleGrid, first: list[Any] | None, second: list[Any] | None
) -> np.ndarray:
    """For each problem of b, its index in a, or -1. Ids are often row numbers, so the question decides."""
    if first is None or second is None:
        if grid_a.problem_ids.has_duplicates or grid_b.problem_ids.has_duplicates:
            raise InputError("One table has problems that share an id, and the other lacks the column question_hash.")
        return grid_a.problem_ids.get_indexer(grid_b.problem_ids)
    every = [list(map(source.question_hash, source.problems)) for source in (a, b)]
    repeated = {question for own in (first, second, *every) for question, count in Counter(own).items() if count > 1}

    def identities(questions: list[Any], grid: SampleGrid) -> list[tuple[Any, str | None]]:
        return [(q, name if q in repeated else None) for q, name in zip(questions, grid.problem_ids, strict=True)]

    indices = {identity: index for index, identity in enumerate(identities(first, grid_a))}
    return np.array([indices.get(identity, -1) for identity in identities(second, grid_b)])


def _questions(source: RunView, grid: SampleGrid) -> list[Any] | None:
    """The hash of each problem's question, if that is known."""
    if source.problems:
        return list(map(source.question_hash, grid.problem_ids))
    return (
        None if grid.question_hashes is None or np.isnan(grid.question_hashes).any() else grid.question_hashes.tolist()
    )


def _match_rules(a: SampleGrid, b: SampleGrid) -> dict[str, str]:
    """b's label to a's, where each has one rule with levels, or one with thinking budgets, and they differ."""
    renamed = {}
    for budgeted in (False, True):
        mine, theirs = ([r for r in grid.thinking_rules if grid.mechanisms[r].budgeted == budgeted] for grid in (a, b))
        if len(mine) == len(theirs) == 1 and mine != theirs:
            renamed[theirs[0]] = mine[0]
    return renamed


def _differing(a: dict[str, Any], b: dict[str, Any], prefix: str = "") -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {}
    for key in dict.fromkeys([*a, *b]):
        name, x, y = f"{prefix}{key}", a.get(key), b.get(key)
        if name in INCIDENTAL or x == y:
            continue
        found |= _differing(x, y, f"{name}.") if isinstance(x, dict) and isinstance(y, dict) else {name: (x, y)}
    return found


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
