"""The oracle: what stopping each sample at the right moment would save, if one knew the gold."""

from __future__ import annotations

import numpy as np
import pandas as pd

from thinklab.analysis.cells import By, Rules, SampleGrid
from thinklab.analysis.intervals import group_mean


def oracle(samples: pd.DataFrame, *, by: By = None, rules: Rules = None) -> pd.DataFrame:
    """The accuracy and tokens of stopping each sample at the first thinking budget from which it stays right.

    A sample that is wrong at the largest budget is not stopped, so this is what can be saved without changing any
    verdict. It needs the gold, and cannot be deployed. There is a row for each response budget of each rule that
    enforces several thinking budgets. Only samples that are graded at all of them count.

    Args:
        samples: `run.samples`, or some of its rows.
        by: A column, or a list of columns, to split the problems by, such as "level".
        rules: `run.rules`. It is needed only for a table that no longer carries them, such as one read from CSV.

    Example:
        thinklab.analysis.oracle(run.samples)
    """
    grid = SampleGrid(samples, by, rules)
    line = [*grid.by, "rule", "response_budget"]
    held = [c.setting is None and grid.thinks(c.rule) and not grid.mechanisms[c.rule].rewords for c in grid.cells]
    right, firsts, found = grid.correct(), [], []
    for _, keys in grid.keys[held].groupby([grid.keys[name].astype(str) for name in line], dropna=False, sort=False):
        rows = np.flatnonzero(np.isin(grid.group, keys.index) & grid.scored)
        table = np.full((grid.trunk.max() + 1, len(keys)), -1)  # each sample's row at each budget
        table[grid.trunk[rows], keys.index.get_indexer(grid.group[rows])] = rows
        table = table[(table >= 0).all(axis=1)]
        if len(keys) < 2 or not len(table):
            continue
        stays_right = np.cumprod(right[table][:, ::-1], axis=1).sum(axis=1).astype(int)  # at this many budgets
        stops = table[np.arange(len(table)), len(keys) - np.maximum(stays_right, 1)]
        problems, names = pd.factorize(grid.problem[stops])
        means = (group_mean(values[stops], problems, len(names)).mean() for values in (right, grid.cost))
        firsts.append(keys.index[0])
        found.append((*means, len(names)))
    figures = pd.DataFrame(found, columns=[grid.metric.name, "total_tokens", "problems"], index=firsts)
    return grid.shown(pd.concat([grid.keys.loc[firsts, line], figures], axis=1).reset_index(drop=True))
