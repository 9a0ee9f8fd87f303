"""Which cell to recommend, and what may be said of it."""

from __future__ import annotations

from typing import NamedTuple

from thinklab.analysis.cells import SampleGrid
from thinklab.analysis.selection import LEAST_SAVING, NEXT_TO_NOTHING, Selection
from thinklab.analysis.source import FEW_PROBLEMS, RunView
from thinklab.analysis.summary import counted, in_percentage_points, in_points


class Choice(NamedTuple):
    place: int  # among the grid's cells
    evidence: tuple[str, ...]
    certified: bool = False
    least_tolerance: float | None = None
    problems_needed: int | None = None
    notes: tuple[str, ...] = ()


def choose(source: RunView, grid: SampleGrid, selection: Selection, tolerance: float) -> Choice:
    assert grid.baseline is not None
    baseline, counts = grid.cells.index(grid.baseline), selection.differences.count
    estimated = selection.estimated(tolerance)
    if source.unfinished:
        likely = selection.cheapest((index for index in estimated if counts[index] >= FEW_PROBLEMS), tolerance)
        until = " and ".join(["the run is finished"] * source.partial + ["every row is graded"] * bool(source.ungraded))
        return Choice(baseline if likely is None else likely, (f"Nothing is certified until {until}.",))
    likely = selection.cheapest(estimated, tolerance)
    if (safe := selection.cheapest(selection.certified(tolerance), tolerance)) is not None:
        return _certified(grid, selection, safe, likely, tolerance)
    if likely is not None:
        return _estimate(grid, selection, likely, tolerance)
    return _baseline(grid, selection, baseline, tolerance)


def _certified(grid: SampleGrid, selection: Selection, safe: int, likely: int | None, tolerance: float) -> Choice:
    problems = counted(int(selection.differences.count[safe]), "problem")
    said = (
        f"This is certified: with 95% confidence, the true loss of {grid.metric.name} is no more than "
        f"{in_percentage_points(tolerance)}, on the evidence of {problems}."
    )
    notes = []
    deeper = likely is not None and selection.cheaper[likely, safe]
    if likely is not None and deeper and (needed := selection.problems_needed(likely, tolerance)):
        notes.append(
            f"A deeper cut ({grid.describe(grid.cells[likely])}) also appears to be within the tolerance. Showing "
            f"that would take about {needed:,} problems."
        )
    return Choice(safe, (said,), True, selection.least_tolerance(safe), None, tuple(notes))


def _estimate(grid: SampleGrid, selection: Selection, likely: int, tolerance: float) -> Choice:
    least, needed = selection.least_tolerance(likely), selection.problems_needed(likely, tolerance)
    problems, allowed = counted(int(selection.differences.count[likely]), "problem"), in_points(tolerance)
    cut = cut_short_note(grid)
    said = [
        f"With {problems} we cannot rule out that it loses everything."
        if least is None
        else f"With {problems} we can only show that the loss is under {in_percentage_points(least)}.",
        *cut,
    ]
    if needed:
        said.append(f"Showing {allowed} would take about {needed:,} problems.")
    elif not cut:
        said.append(f"Its measured loss is so close to {allowed} that even a million problems could not settle it.")
    return Choice(likely, tuple(said), False, least, needed)


def cut_short_note(grid: SampleGrid) -> list[str]:
    """What follows a bound on the loss, if the baseline's cut rows widened it."""
    if not (rows := int((grid.doubtful & grid.in_baseline).sum())):
        return []
    return [
        f"That counts as right {counted(rows, 'output')} of the baseline that max_tokens or the server cut short. "
        "Sweep with a larger max_tokens to settle those."
    ]


def _baseline(grid: SampleGrid, selection: Selection, baseline: int, tolerance: float) -> Choice:
    allowed, seen = in_points(tolerance), selection.differences
    if selection.baseline_accuracy[baseline] <= min(tolerance, NEXT_TO_NOTHING):
        said = (
            f"That leaves no more than the tolerance ({allowed}) to lose, so the run cannot tell what a budget costs. "
            f"Read a few outputs with run.explore(), and {grid.metric.to_check}."
        )
        return Choice(baseline, (said,))
    if not selection.chains and len(grid.cells) > 1:
        return Choice(baseline, ("There is no other cell to choose from.",))
    if not selection.savers:
        said = (
            f"No cell that could be deployed saves {LEAST_SAVING:.0%} of the tokens. Sweep smaller budgets to look "
            "for a saving."
        )
        return Choice(baseline, (said,))
    lines = [
        f"Every cheaper choice that could be deployed appears to lose more than {in_percentage_points(tolerance)}."
    ]
    if any(-seen.mean[index] <= tolerance for index in selection.savers):
        lines = [f"A cheaper cell stayed within {allowed} here, but larger budgets lost more, so that may be luck."]
    least, needed = selection.least_tolerance(None), None
    if least is not None and (nearest := selection.cheapest(selection.certified(least), 0.0)) is not None:
        lines.append(
            "To have a cheaper choice certified (shown with 95% confidence), you would have to accept a loss of up "
            f"to {in_points(least)}."
        )
        lines += (cut := cut_short_note(grid))
        most_loss, least_loss = (-float(end[nearest]) for end in seen.interval(-1, 1))
        if least_loss > 0:
            lines.append(
                f"The closest one ({grid.describe(grid.cells[nearest])}) loses {100 * least_loss:.3g} to "
                f"{100 * most_loss:.3g} points, by its 95% interval."
            )
        elif not cut and (needed := selection.problems_needed(nearest, tolerance, lossless=True)):
            lines.append(
                "The apparent loss may be chance. If the closest cell really loses nothing, showing that would take "
                f"about {needed:,} problems."
            )
    return Choice(baseline, tuple(lines), False, least, needed)
