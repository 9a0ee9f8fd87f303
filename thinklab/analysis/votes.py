"""Sampling more instead of thinking longer: pass@k and majority vote."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from numbers import Integral

import numpy as np
import pandas as pd

from thinklab.analysis.cells import MAX_TOKENS_SHARE, By, Rules, SampleGrid
from thinklab.analysis.equality import answer_codes
from thinklab.analysis.source import RunView
from thinklab.errors import InputError

MAX_SUBSETS = 70  # Every subset of up to 8 samples.
NO_VOTES_IN_AGREEMENT = "Agreement has no votes or pass@k, since the references would be among the samples that vote."
NO_EQUALITY = "There is no majority vote, since this grader cannot tell which answers are equal."


def pass_at_k(grid: SampleGrid, k: np.ndarray) -> np.ndarray:
    """For each unit, the chance that `k[unit]` of its samples, drawn without replacement, hold a right one."""
    from scipy.special import gammaln

    count = grid.unit_samples
    wrong = count - np.bincount(grid.unit, grid.numbers("correct") == 1, len(count))
    with np.errstate(invalid="ignore"):
        all_wrong = (gammaln(wrong + 1) - gammaln(count + 1)) + (gammaln(count - k + 1) - gammaln(wrong - k + 1))
    return np.where(k > count, np.nan, np.where(k > wrong, 1.0, 1 - np.exp(all_wrong)))


class Ballots:
    """The answers of each unit's samples. Equal ones vote together, and a sample with no answer abstains."""

    def __init__(self, grid: SampleGrid, fewest: np.ndarray | int) -> None:
        """`fewest` is the smallest k that will be asked of each unit."""
        self.grid = grid
        codes = answer_codes(grid, fewest) if grid.unit_samples.max(initial=0) > 1 else None
        self.known = codes is not None
        predicted = np.zeros(len(grid.unit), int) if codes is None else codes
        width = predicted.max(initial=0) + 2
        self.answer, answers = pd.factorize(grid.unit * width + predicted + 1, sort=True)
        self.answer_unit, text = np.divmod(answers, width)
        self.counts = text > 0
        self.right = np.bincount(self.answer, grid.numbers("correct") == 1) / np.bincount(self.answer)
        self.starts = np.flatnonzero(np.diff(self.answer_unit, prepend=-1))
        self.position = pd.Series(grid.unit).groupby(grid.unit).cumcount().to_numpy()

    def majority(self, k: np.ndarray) -> np.ndarray:
        """For each unit, the chance that the commonest answer among `k[unit]` of its samples is right."""
        count = self.grid.unit_samples
        scores = np.full(len(count), np.nan)
        base = count.max(initial=0) + 1
        shape = np.where((k <= count) & (self.known | (k == 1)), count * base + k, 0)
        for code in np.unique(shape[shape > 0]):
            units = shape == code
            rows = units[self.grid.unit]
            answer, position = self.answer[rows], self.position[rows]
            subsets = _subsets(*divmod(int(code), int(base)))
            scores[units] = sum(self._elect(answer[subset[position]])[units] for subset in subsets) / len(subsets)
        return scores

    def _elect(self, answers: np.ndarray) -> np.ndarray:
        votes = np.bincount(answers, minlength=len(self.counts)) * self.counts
        leads = (votes > 0) & (votes == np.maximum.reduceat(votes, self.starts)[self.answer_unit])
        # A tie counts as a fair draw among the leaders.
        return np.add.reduceat(leads * self.right, self.starts) / np.add.reduceat(leads, self.starts).clip(1)


def _subsets(count: int, k: int) -> np.ndarray:
    """Masks of k among `count` samples: all of them, or a seeded choice that uses every sample equally often."""
    if math.comb(count, k) <= MAX_SUBSETS:
        chosen = np.array(list(itertools.combinations(range(count), k)))
    else:
        rng = np.random.default_rng(0)
        starts = np.arange(0, count, math.gcd(count, k))
        windows = (starts[:, None] + np.arange(k)) % count
        chosen = np.vstack([rng.permutation(count)[windows] for _ in range(max(MAX_SUBSETS // len(starts), 1))])
    masks = np.zeros((len(chosen), count), bool)
    np.put_along_axis(masks, chosen, True, axis=1)
    return masks


def checked_k(k: object, grid: SampleGrid) -> int:
    most = int(grid.unit_samples.max(initial=0))
    if isinstance(k, bool) or not isinstance(k, Integral) or int(k) < 1:
        raise InputError(f"k is a number of samples, 1 or more, not {k!r}.")
    if most and int(k) > most:
        raise InputError(f"k={k} needs {k} samples of a problem, and the run has {most}. Sweep with samples={k}.")
    return int(k)


def sample_more(
    samples: pd.DataFrame, k: int | Iterable[int] | None = None, *, by: By = None, rules: Rules = None
) -> pd.DataFrame:
    """`run.sample_more()` for any table of samples: a row for each cell and k.

    `total_tokens` is the cost of all k samples. `think_longer` is the accuracy of one sample of that cost, read off the
    curve over the thinking budgets or the levels, and missing beyond it. Problems with fewer than k samples are left
    out of that row.

    Args:
        samples: `run.samples`, or some of its rows.
        k: The numbers of samples to try. The default is 1, 2, 4 and so on, up to all.
        by: A column, or a list of columns, to split each cell by, such as "level".
        rules: `run.rules`. It is needed only for a table that no longer carries them, such as one read from CSV.

    Example:
        thinklab.analysis.sample_more(run.samples, k=2)
    """
    return sample_more_of(RunView(samples), SampleGrid(samples, by, rules), k)


def sample_more_of(source: RunView, whole: SampleGrid, k: int | Iterable[int] | None = None) -> pd.DataFrame:
    grid, groups = whole.scored_part
    ungraded = whole.count(~whole.graded)[groups]
    most = int(grid.unit_samples.max(initial=1))
    if k is None:
        k = [*(2**power for power in range(most.bit_length())), most]
    sizes = sorted({checked_k(size, whole) for size in (k if isinstance(k, Iterable) else [k])})
    if not sizes:
        raise InputError("k is empty. Give at least one number of samples, or leave it out.")
    ballots = None if whole.metric.needs_references else Ballots(grid, sizes[0])
    unit_tokens, unit_accuracy = grid.per_unit(grid.cost), grid.per_unit(grid.correct())
    tables = []
    for size in sizes:
        each, enough = np.full(len(unit_tokens), size), grid.unit_samples >= size
        table = grid.keys.assign(k=size)
        spent = grid.moments(np.where(enough, unit_tokens * size, np.nan))
        table["problems"], table["total_tokens"] = spent.count, spent.mean
        if ballots:
            majority, passes = ballots.majority(each), pass_at_k(grid, each)
        else:
            majority = passes = np.where(each == 1, unit_accuracy, np.nan)
        for name, scores in (("majority_vote", majority), ("pass_at_k", passes)):
            moments = grid.moments(scores)
            table[name] = moments.mean
            unsure = whole.unshuffled[groups] | (ungraded > 0)
            table[f"{name}_low"], table[f"{name}_high"] = np.where(unsure, np.nan, moments.interval())
        longer = _think_longer(grid, enough, spent.mean)
        tables.append(table.assign(think_longer=longer, ungraded=ungraded)[spent.count > 0])
    table = pd.concat(tables).sort_index(kind="stable")
    table = grid.labelled(table, table.index).reset_index(drop=True)
    table.attrs["caveats"] = [*source.unfinished]
    if most > 1 and not (ballots and ballots.known):
        table.attrs["caveats"].append(NO_EQUALITY if ballots else NO_VOTES_IN_AGREEMENT)
    return table


def _think_longer(grid: SampleGrid, enough: np.ndarray, spent: np.ndarray) -> np.ndarray:
    """For each group, its curve's accuracy at the tokens `spent`, on its own problems that have `enough` samples.

    Past an unlimited cell that max_tokens did not cut, more tokens buy nothing. Past any other, nothing is known.
    """
    unit_values = grid.per_unit(grid.cost), grid.per_unit(grid.correct()), enough
    whole = grid.mean(grid.cut_short) <= MAX_TOKENS_SHARE
    unlimited = whole & [grid.thinks(c.rule) and c.thinking_budget is c.setting is None for c in grid.cells]
    longer = np.full(len(spent), np.nan)
    for curve in grid.keys.astype(str).groupby([*grid.by, "rule", "response_budget"], dropna=False).indices.values():
        tokens, accuracy, usable = (grid.by_problem(values, curve) for values in unit_values)
        for group, problems in zip(curve, usable.T == 1, strict=True):
            if problems.any():
                x, y = tokens[problems].mean(axis=0).round(9), accuracy[problems].mean(axis=0)
                known = np.argsort(x, kind="stable")[: np.isfinite(x).sum()]  # the cells that have all those problems
                beyond = next(iter(y[unlimited[curve]]), np.nan)
                longer[group] = np.interp(spent[group].round(9), x[known], y[known], left=np.nan, right=beyond)
    return longer
