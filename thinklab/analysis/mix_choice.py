"""Which mix of cells to recommend, and what may be said of it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from thinklab.analysis.cells import SampleGrid
from thinklab.analysis.choice import cut_short_note
from thinklab.analysis.intervals import ALPHA
from thinklab.analysis.mix_search import MixSearch, Outcome
from thinklab.analysis.recommendation import Recommendation
from thinklab.analysis.selection import LEAST_SAVING, NEXT_TO_NOTHING, Selection
from thinklab.analysis.source import FEW_PROBLEMS, RunView
from thinklab.analysis.summary import counted, in_percent, in_percentage_points, in_points

MIX_ALPHA = ALPHA / 2  # The other half is for one cell for all, which is tested on every problem.
FOR_THE_MIX = (
    "The figures are for all problems together, in this run's proportions. One category alone may lose more. Give a "
    "category that the run lacks the baseline."
)


class MixChoice(NamedTuple):
    mix: np.ndarray
    certified: bool
    evidence: tuple[str, ...]
    notes: tuple[str, ...] = ()


def choose_mix(
    source: RunView,
    grid: SampleGrid,
    search: MixSearch,
    selection: Selection,
    order: list[np.ndarray],
    single: Recommendation,
) -> MixChoice:
    """`selection` tests single cells with the error rate that the mixes leave."""
    tolerance, problems = single.tolerance, counted(search.problems, "problem")

    def everywhere(index: int) -> np.ndarray:
        return np.full(search.categories, index)

    def worth(outcomes: list[Outcome], rival: int | None) -> Outcome | None:
        """The cheapest of these that is ever right, if it is clearly cheaper than one cell for all."""
        least = (0.0 if rival is None else selection.gain[rival]) + LEAST_SAVING * search.baseline_expense
        telling = [each for each in outcomes if each.gain >= least and single.baseline_accuracy - each.loss > 1e-12]
        return max(telling, key=lambda each: each.gain, default=None)

    little_to_lose = single.baseline_accuracy <= min(tolerance, NEXT_TO_NOTHING)
    steps = [] if little_to_lose or search.problems < FEW_PROBLEMS * bool(source.unfinished) else order
    plausible = list(takewhile(lambda each: _looks_safe(each, tolerance), map(search.outcome, steps)))
    place = grid.cells.index(single.cell)
    if not source.unfinished:
        passed = list(takewhile(lambda each: each.bound(MIX_ALPHA) <= tolerance, map(search.outcome, steps)))
        safe = selection.cheapest(selection.certified(tolerance), tolerance)
        said = (
            f"This is certified: with 95% confidence, the true loss of {grid.metric.name} over all problems together "
            f"is no more than {in_percentage_points(tolerance)}, on the evidence of {problems}."
        )
        if best := worth(passed, safe):
            return MixChoice(best.mix, True, (said,), (FOR_THE_MIX, *_deeper(search, plausible, best.gain)))
        if safe is not None:
            return MixChoice(everywhere(safe), True, (said,), (*_deeper(search, plausible, selection.gain[safe]),))
    if best := worth(plausible, place):
        shortfall = *_shortfall(plausible, best, problems, tolerance), *cut_short_note(grid)
        return MixChoice(best.mix, False, single.evidence if source.unfinished else shortfall, (FOR_THE_MIX,))
    if single.certified:
        said = (
            "Searching the mixes as well leaves too little evidence to certify this. A search for one budget alone, "
            "without by=, does certify it."
        )
        return MixChoice(everywhere(place), False, (said,))
    return MixChoice(everywhere(place), False, single.evidence)


def _looks_safe(outcome: Outcome, tolerance: float) -> bool:
    return bool(outcome.tested.count[0] and max(outcome.loss, outcome.tested.mean[0]) <= tolerance + 1e-12)


def _deeper(search: MixSearch, plausible: list[Outcome], gain: float) -> Iterator[str]:
    more = (max((each.gain for each in plausible), default=0.0) - gain) / (search.baseline_expense - gain)
    if more >= 5 * LEAST_SAVING:
        yield (
            f"A mix that costs {in_percent(more)} less also appears to be within the tolerance, but showing that "
            "would take more problems."
        )


def _shortfall(plausible: list[Outcome], best: Outcome, problems: str, tolerance: float) -> tuple[str, ...]:
    bound = np.ceil(1000 * max(each.bound(MIX_ALPHA) for each in plausible if each.gain <= best.gain)) / 1000
    return (
        f"With {problems} we can only show that the loss is under {in_percentage_points(bound)}, "
        f"not {in_points(tolerance)}. A third of them chose the budgets and the rest tested them, so a mix needs about "
        "twice as many problems as one budget.",
    )
