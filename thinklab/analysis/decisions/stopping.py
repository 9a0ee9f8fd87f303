"""The look that a sweep with `until` takes after each round."""

from typing import Any

from thinklab.analysis.decisions.selection import Candidates, Selection
from thinklab.analysis.scores import Scores
from thinklab.core.cell import Cell
from thinklab.sweeps.rounds import Schedule


def cells_to_go_on(run: Any, schedule: Schedule) -> list[Cell]:
    """The baseline, and the cells that are neither certified nor ruled out. None at all once the answer is clear.

    It reads nothing but the rows. So a settled cell stays so, unless new verdicts have changed its case.
    """
    scores, tolerance = Scores.of(run), schedule.rounds.until
    candidates = Candidates(scores, None, None)
    if set(candidates.groups) <= {candidates.baseline}:  # such as the user's own early exit, which no request carries
        candidates.groups = list(range(len(scores.cells)))
    selection = Selection(candidates)
    undecided = selection.certifiable(tolerance, schedule.sizes[-1])
    if schedule.may_certify:
        certified = selection.certified(tolerance)
        undecided -= certified
        likely = selection.cheapest(certified | (undecided & selection.estimated(tolerance)), tolerance)
        if likely in certified or selection.cheapest(certified | undecided, tolerance) is None:
            return []
    return [scores.cells[group] for group in (candidates.baseline, *undecided)] if undecided else []
