"""Two runs, or two rules, scored against each other problem by problem.

What is compared never depends on which answers were right. The best of many cells would look better than it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from thinklab.analysis.average import average_lower
from thinklab.analysis.cells import Cell, SampleGrid
from thinklab.analysis.comparison import match_problems, match_rules, question_hashes
from thinklab.analysis.intervals import Moments, open_interval
from thinklab.analysis.source import RunView

_REACH = 0.1  # how far outside a rule's range of tokens a cell may lie and still be compared, in log units
_NUDGE = 0.02


class Scores(NamedTuple):
    """For each problem. `least` and `most` are the accuracy if all ungraded rows are wrong, and if all are right.

    `most` also counts as right the baseline's rows that were cut short.
    """

    accuracy: np.ndarray
    least: np.ndarray
    most: np.ndarray
    tokens: np.ndarray

    @classmethod
    def of(cls, grid: SampleGrid) -> Scores:
        """[problem, cell], missing where a partial run has no figure."""
        tables = np.full((4, len(grid.problem_ids), len(grid.cells)), np.nan)
        most = np.where(grid.cut_short & grid.as_baseline[grid.group], 1.0, grid.correct(1))
        rows = grid.correct(), grid.correct(0), most, grid.cost
        tables[:, grid.unit_problem, grid.unit_group] = [grid.per_unit(each) for each in rows]
        return cls(*tables)

    def at(self, index: object) -> Scores:
        return Scores(*(each[index] for each in self))  # type: ignore[call-overload]


class Paired(NamedTuple):
    """Two sides' scores on the same problems of one dataset."""

    a: Scores
    b: Scores
    random: bool  # whether the problems are a random sample, without which there is no interval

    @classmethod
    def of(cls, a: Scores, b: Scores, random: bool) -> Paired | None:
        both = ~np.isnan(a.tokens + b.tokens)
        return None if np.isnan(a.accuracy + b.accuracy).all() else cls(a.at(both), b.at(both), random)


@dataclass(frozen=True)
class Duel:
    """How b does against a, as the mean over datasets that count equally."""

    parts: tuple[Paired, ...]
    independent: bool = True  # the datasets share no problems

    def reversed(self) -> Duel:
        return replace(self, parts=tuple(Paired(part.b, part.a, part.random) for part in self.parts))

    @property
    def problems(self) -> int:
        return sum(int((~np.isnan(a.accuracy + b.accuracy)).sum()) for a, b, _ in self.parts)

    @property
    def accuracies(self) -> np.ndarray:
        pairs = (np.array([a.accuracy, b.accuracy]) for a, b, _ in self.parts)
        return np.mean([pair[:, ~np.isnan(pair).any(axis=0)].mean(axis=1) for pair in pairs], axis=0)

    @property
    def difference(self) -> float:
        return float(np.diff(self.accuracies)[0].round(12))

    @property
    def tokens(self) -> np.ndarray:
        return np.mean([(a.tokens.mean(), b.tokens.mean()) for a, b, _ in self.parts], axis=0)

    def interval(self, alpha: float) -> tuple[float, float]:
        """Of the difference in accuracy. It misses with a chance of `alpha`."""
        if not all(part.random for part in self.parts):
            return np.nan, np.nan
        return self._lower(alpha / 2), 0.0 - self.reversed()._lower(alpha / 2)

    def token_interval(self, alpha: float) -> tuple[float, float]:
        """Of b's tokens minus a's."""
        if not all(part.random for part in self.parts):
            return np.nan, np.nan
        gains = [b.tokens - a.tokens for a, b, _ in self.parts]
        ends = [open_interval(each, np.zeros(len(each), int), 1, alpha / 2 / len(gains)) for each in gains]
        low, high = np.mean(ends, axis=0).ravel()
        return float(low), float(high)

    def _lower(self, alpha: float) -> float:
        gains = [b.least - a.most for a, b, _ in self.parts]
        moments = [Moments.of(each, np.zeros(len(each), int), 1) for each in gains]
        worst = min(-1.0, *(each.min() for each in gains))
        return max(float(average_lower(moments, worst, alpha, self.independent)[0]), -1.0)


def pair_runs(first: RunView, second: RunView) -> dict[tuple[Cell, Cell], Paired]:
    """By each run's cell. The main one is first: the most thinking that both have, or else their baselines."""
    a, b = first.grid(), second.grid()
    if a.baseline is None or b.baseline is None or a.metric != b.metric:
        return {}
    in_a = match_problems(first, second, a, b, question_hashes(first, a), question_hashes(second, b))
    ours, theirs = Scores.of(a).at(in_a[in_a >= 0]), Scores.of(b).at(in_a >= 0)
    renamed = match_rules(a, b)
    twins = [(cell._replace(rule=renamed.get(cell.rule, cell.rule)), cell) for cell in b.cells]
    shared = [pair for pair in twins if pair[0] in a.cells]
    shared.sort(key=lambda pair: (pair[0] == a.baseline, a.thinks(pair[0].rule), pair[0].size, a.setting_rank(pair[0])))
    whole = a.baseline.size == b.baseline.size and all(a.baseline != cell for cell, _ in shared)
    if whole or not any(a.thinks(cell.rule) for cell, _ in shared):
        shared.append((a.baseline, b.baseline))
    found = {}
    for own, other in reversed(shared):
        i, j = a.cells.index(own), b.cells.index(other)
        if paired := Paired.of(ours.at(np.s_[:, i]), theirs.at(np.s_[:, j]), not (a.unshuffled[i] or b.unshuffled[j])):
            found[own, other] = paired
    return found


class RulePair(NamedTuple):
    paired: Paired
    span: tuple[float, float] | None  # the tokens over which they are compared; None if their ranges do not meet
    cells: tuple[Cell, Cell]  # in that case, the nearest two


def pair_rules(grid: SampleGrid, scores: Scores, first: str, second: str) -> RulePair | None:
    """At equal tokens, since the same budget, or the same setting, means something else under each rule.

    One rule's cells are set against the other's curve at the same mean tokens, and all those differences are averaged.
    """
    a, b = _curves(grid, scores, first, second)
    whole = ~np.isnan(scores.tokens[:, a + b]).any(axis=1)
    if not (a and b and whole.any()):
        return None
    scores, random = scores.at(whole), not grid.unshuffled[a + b].any()
    places = np.log1p(scores.tokens.mean(axis=0))
    nearest = min(((i, j) for i in a for j in b), key=lambda pair: abs(places[pair[0]] - places[pair[1]]))
    cells = grid.cells[nearest[0]], grid.cells[nearest[1]]
    # Where neither rule acts, both have the same outputs, which would only water the difference down.
    idle = {i for i in a + b if grid.cells[i].setting is None and grid.cells[i].thinking_budget is None}
    idle = {i for i in a + b if any(np.array_equal(scores.tokens[:, i], scores.tokens[:, j]) for j in idle - {i})}
    ways = [(_within(places, set(own) - idle, other), other) for own, other in ((a, b), (b, a))]
    if not any(anchors for anchors, _ in ways):
        ways = [(_within(places, own, other), other) for own, other in ((a, b), (b, a))]
    if not (ways := [way for way in ways if way[0]]):
        paired = Paired.of(scores.at(np.s_[:, nearest[0]]), scores.at(np.s_[:, nearest[1]]), random)
        return paired and RulePair(paired, None, cells)
    # A straight line passes under a curve, so the rule that is read between its cells is the one with the nearer cells.
    anchors, curve = min(ways, key=lambda way: np.abs(places[way[0], None] - places[way[1]]).min(axis=1).mean())
    sides = _at_equal_tokens(scores, anchors, curve)
    paired = Paired.of(*(sides if curve is b else sides[::-1]), random)
    return paired and RulePair(paired, (np.expm1(places[anchors].min()), np.expm1(places[anchors].max())), cells)


def _curves(grid: SampleGrid, scores: Scores, *rules: str) -> list[list[int]]:
    """Each rule's cells with figures, at the largest response budget that both have."""
    known = ~np.isnan(scores.accuracy).all(axis=0)
    own = [[i for i, cell in enumerate(grid.cells) if cell.rule == rule and known[i]] for rule in rules]
    for cells in own:  # a rule's settings make its curve, and a budget on top of them would be another rule's work
        if any(grid.cells[i].setting is not None for i in cells):
            most = max(grid.cells[i].size[0] for i in cells)
            cells[:] = [i for i in cells if grid.cells[i].size[0] == most]
    rooms = [{grid.cells[i].size[1] for i in cells} for cells in own]
    both = set.intersection(*rooms)
    return [[i for i in cells if grid.cells[i].size[1] == max(both or r)] for cells, r in zip(own, rooms, strict=True)]


def _within(places: np.ndarray, cells: Sequence[int] | set[int], curve: list[int]) -> list[int]:
    return [i for i in sorted(cells) if places[curve].min() - _REACH <= places[i] <= places[curve].max() + _REACH]


def _at_equal_tokens(scores: Scores, anchors: list[int], curve: list[int]) -> tuple[Scores, Scores]:
    """The mean of the anchors, and the mean of the curve at their tokens."""
    means = scores.tokens.mean(axis=0)

    def weights(tokens: np.ndarray) -> np.ndarray:
        places, tied = np.unique(np.log1p(tokens[curve]), return_inverse=True)
        shares = np.array([np.interp(np.log1p(tokens[anchors]), places, unit).mean() for unit in np.eye(len(places))])
        return (shares / np.bincount(tied))[tied]

    # The mean tokens are estimates too. Each problem is charged with its pull on them, so the interval allows for that.
    level, pull = np.nanmean(scores.accuracy[:, curve], axis=0), np.zeros(len(scores.tokens))
    for index in (*anchors, *curve):
        step = _NUDGE * max(means[index], 1) * (np.arange(len(means)) == index)
        slope = (weights(means + step) - weights(np.maximum(means - step, 0))) @ level / (2 * step[index])
        pull += slope * (scores.tokens[:, index] - means[index])
    used = (shares := weights(means)) > 0
    read = Scores(*(each[:, curve][:, used] @ shares[used] for each in scores))
    own = Scores(*(each[:, anchors].mean(axis=1) for each in scores))
    return own, read._replace(least=read.least + pull, most=read.most + pull)
