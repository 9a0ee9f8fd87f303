"""Problem by problem: how much thinking each needed, and where more of it did harm."""

from __future__ import annotations

import numpy as np
import pandas as pd

from thinklab.analysis.cells import Rules, SampleGrid
from thinklab.analysis.intervals import group_mean


def problem_table(samples: pd.DataFrame, *, per_sample: bool = False, rules: Rules = None) -> pd.DataFrame:
    """`run.per_problem()` for any table of samples: a row for each rule, response budget and problem.

    A problem is right at a budget if more than half of its samples are. Where `stays_right` is true, it is right at
    every budget from `stays_right_from` up (missing means unlimited). Where `turned_wrong` is true, it is wrong at
    `turned_wrong_at` though right at a smaller budget. `accuracy` is at the largest budget. The "off" rule has no
    budgets, and so no rows. Each setting of a rule has rows of its own. Ungraded rows are left out, and counted in
    `ungraded`.

    Args:
        samples: `run.samples`, or some of its rows.
        per_sample: Give a row for each sample, in place of each problem.
        rules: `run.rules`. It is needed only for a table that no longer carries them, such as one read from CSV.

    Example:
        thinklab.analysis.problem_table(run.samples)
    """
    grid = SampleGrid(samples, "sample" if per_sample else None, rules)
    steps, line = _steps(grid)
    last = steps.groupby(line).tail(1)
    names = ["problem_id", *["question_hash"] * ("question_hash" in steps)]
    table = last[[*_line_columns(grid), *names, *grid.by, "accuracy"]].set_axis(line[last.index])
    ungraded = steps["ungraded"].groupby(line).sum()
    steps, line = steps[known := steps["accuracy"].notna()], line[known]
    table["stays_right"] = table["accuracy"] > 0.5
    wrong_later = (steps["accuracy"] <= 0.5)[::-1].groupby(line[::-1]).cummax()[::-1]

    def first_budget(where: pd.Series) -> pd.Series:
        first = line[where].drop_duplicates()
        return steps["thinking_budget"][first.index].set_axis(first).reindex(table.index)

    table["stays_right_from"] = first_budget(~wrong_later).where(table["stays_right"])
    table["turned_wrong"] = steps["turned_wrong"].groupby(line).any().reindex(table.index, fill_value=False)
    table["turned_wrong_at"] = first_budget(steps["turned_wrong"])
    table["ungraded"] = ungraded
    return grid.shown(table.sort_index().reset_index(drop=True).rename(columns={"accuracy": grid.metric.name}))


def turned_wrong(samples: pd.DataFrame, *, rules: Rules = None) -> pd.Series:
    """Marks the rows that are wrong although the same sample was right at a smaller thinking budget.

    Args:
        samples: `run.samples`, or some of its rows.
        rules: `run.rules`. It is needed only for a table that no longer carries them, such as one read from CSV.

    Example:
        run.samples[thinklab.analysis.turned_wrong(run.samples)]
    """
    grid = SampleGrid(samples, "sample", rules)
    units = _steps(grid)[0]["turned_wrong"].reindex(range(len(grid.unit_group)), fill_value=False)
    return pd.Series(units.to_numpy(dtype=bool)[grid.unit], samples.index, name="turned_wrong")


def _line_columns(grid: SampleGrid) -> list[str]:
    return [name for name in grid.keys if name not in (*grid.by, "thinking_budget")]


def _steps(grid: SampleGrid) -> tuple[pd.DataFrame, pd.Series]:
    """A row per unit, in the order of the thinking budgets, and a code for the line of budgets that it lies on."""
    steps = grid.keys.iloc[grid.unit_group].reset_index(drop=True)
    steps["problem_id"] = grid.problem_ids.take(grid.unit_problem)
    if grid.question_hashes is not None and grid.problem_ids.has_duplicates:
        steps["question_hash"] = pd.array(grid.question_hashes[grid.unit_problem], "Int64")
    steps["accuracy"] = group_mean(grid.correct(), grid.unit, len(steps))
    steps["ungraded"] = grid.unit_ungraded
    curve = grid.keys.groupby([*_line_columns(grid), *grid.by], dropna=False, sort=False).ngroup().to_numpy()
    line = pd.Series(curve[grid.unit_group] * len(grid.problem_ids) + grid.unit_problem)
    thinks = np.array([grid.thinks(cell.rule) for cell in grid.cells], bool)[grid.unit_group]
    steps, line = steps[thinks].copy(), line[thinks]
    right = steps["accuracy"] > 0.5
    steps["turned_wrong"] = right.groupby(line).cummax() & (steps["accuracy"] <= 0.5)
    return steps, line
