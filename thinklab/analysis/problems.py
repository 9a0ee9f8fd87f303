"""Problem by problem: how much thinking each needed, and where more of it did harm."""

from __future__ import annotations

import numpy as np
import pandas as pd

from thinklab.analysis.cells import Rules, SampleGrid


def problem_table(samples: pd.DataFrame, *, per_sample: bool = False, rules: Rules = None) -> pd.DataFrame:
    """`run.per_problem()` for any table of samples: a row for each rule, response budget and problem.

    A problem is right at a budget if more than half of its samples are. Where `stays_right` is true, it is right at
    every budget from `stays_right_from` up (missing means unlimited). Where `turned_wrong` is true, it is wrong at
    `turned_wrong_at` though right at a smaller budget. `accuracy` is at the largest budget. The "off" rule has no
    budgets, and so no rows.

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
    table = last[["rule", "response_budget", "problem_id", *grid.by, "accuracy"]].set_axis(line[last.index])
    table["stays_right"] = table["accuracy"] > 0.5
    wrong_later = (steps["accuracy"] <= 0.5)[::-1].groupby(line[::-1]).cummax()[::-1]

    def first_budget(where: pd.Series) -> pd.Series:
        first = line[where].drop_duplicates()
        return steps["thinking_budget"][first.index].set_axis(first).reindex(table.index)

    table["stays_right_from"] = first_budget(~wrong_later)
    table["turned_wrong"] = steps["turned_wrong"].groupby(line).any()
    table["turned_wrong_at"] = first_budget(steps["turned_wrong"])
    return table.sort_index().reset_index(drop=True)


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


def _steps(grid: SampleGrid) -> tuple[pd.DataFrame, pd.Series]:
    """A row per unit, in the order of the thinking budgets, and a code for the line of budgets that it lies on."""
    steps = grid.keys.iloc[grid.unit_group].reset_index(drop=True)
    steps["problem_id"] = grid.problem_ids.take(grid.unit_problem)
    steps["accuracy"] = grid.per_unit(grid.numbers("correct"))
    curve = grid.keys.groupby(["rule", "response_budget", *grid.by], dropna=False, sort=False).ngroup().to_numpy()
    line = pd.Series(curve[grid.unit_group] * len(grid.problem_ids) + grid.unit_problem)
    thinks = np.array([grid.thinks(cell.rule) for cell in grid.cells], bool)[grid.unit_group]
    steps, line = steps[thinks].copy(), line[thinks]
    right = steps["accuracy"] > 0.5
    steps["turned_wrong"] = right.groupby(line).cummax() & ~right
    return steps, line
