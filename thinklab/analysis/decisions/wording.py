"""What a recommendation says, whether it is of one cell or of a mix."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from thinklab.analysis.decisions.advice import measured
from thinklab.analysis.decisions.deployment import Deployment
from thinklab.analysis.decisions.offers import offer_fields
from thinklab.analysis.decisions.selection import Candidates
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import counted, in_percent, in_points
from thinklab.core.cell import Cell
from thinklab.notes import Note

_FOR_ALL_TOGETHER = Note(
    "mix_guarantee",
    "The figures are for all problems together, in this run's proportions. One category alone may lose more.",
    "Use the baseline for any category that the run lacks.",
)


def proposal_fields(
    candidates: Candidates,
    cells: Sequence[Cell],
    choice: str,
    figures: Mapping[str, Any],
    deployment: Deployment,
    server: str | None,
) -> dict[str, Any]:
    """The fields of a `Proposal` that say what it advises. `choice` is its `cells` in words."""
    scores, baseline = candidates.scores, candidates.scores.cells[candidates.baseline]
    pending, baseline_in_words = scores.unfinished and cells == [baseline], scores.in_words(baseline)
    tokens, accuracy, problems = figures["tokens"], figures["accuracy"], counted(figures["problems"], "problem")
    if cells == [baseline]:
        headline = "No recommendation yet" if pending else f"No cut to recommend: keep {choice}"
        finding = f"{measured(scores, f'{choice} (the baseline)', tokens, accuracy)} on {problems}."
        lead = f"{measured(scores, '', tokens, accuracy)} on {problems}."
    else:
        headline = f"{'Recommended' if figures['certified'] else 'Best estimate'}: {choice}"
        paired = "" if figures["problems"] == scores.accuracy.count[candidates.baseline] else " on the same problems"
        measure = "mean score" if scores.diagnostics.has_partial_credit else scores.metric.name
        lead = _saving_and_loss(figures, measure, baseline_in_words + paired)
        finding = measured(scores, choice, tokens, accuracy, figures["baseline_tokens"])
        finding += f", against {figures['baseline_accuracy']:.1%} with {baseline_in_words} (the baseline)."

    general_notes = candidates.notes_on_the_rest()
    if len(cells) > 1:
        general_notes.append(_FOR_ALL_TOGETHER)
    if baseline.size != (math.inf, math.inf) or baseline.setting is not None:
        text = f"The run has no cell of plain, unlimited thinking, so the baseline is {baseline_in_words}."
        if scores.rule(baseline.rule).probing:
            text += " The baseline is itself an early exit, so the loss against full thinking is not known."
        elif baseline.setting is not None:
            text += " Levels with unusual names count as listed from the least effort to the most."
        general_notes.append(Note("limited_baseline", text))
    notes = [note for cell in cells for note in deployment.notes(cell)]
    return ({} if pending else offer_fields(scores, cells, deployment, server)) | {
        "pending": pending,
        "headline": headline,
        "finding": finding if figures["problems"] else "There are no figures yet.",
        "lead": ("" if pending else lead) if figures["problems"] else "",
        "notes": () if pending else tuple(dict.fromkeys([*general_notes, *notes])),
        "caveats": tuple(scores.caveats),
        "metric": scores.metric.name,
    }


def _saving_and_loss(figures: Mapping[str, Any], metric: str, baseline: str) -> str:
    tokens, most = figures["tokens"], figures["baseline_tokens"]
    saving = f"It saves {in_percent(1 - tokens / most if most else 0)} of the tokens"
    own, full = 100 * figures["accuracy"], 100 * figures["baseline_accuracy"]
    size = f"{full - own:.1f}" if full - own >= 0.05 else "under 0.1"
    loss = f"loses {size} points of {metric}" if own < full - 1e-9 else f"shows no loss of {metric}"
    return (
        f"{saving} ({tokens:,.0f} a request instead of {most:,.0f}), and {loss} ({own:.1f}% against {full:.1f}% with "
        f"{baseline})."
    )


def certainty_note(certified: bool, loss: str, tolerance: float, problems: int) -> Note:
    claim = f"that the true loss of {loss} is within a tolerance of {in_points(tolerance)}"
    if certified:
        return Note("certified", f"This is certified: {counted(problems, 'problem')} show, at 95% confidence, {claim}.")
    return Note("not_certified", f"This is not certified: {counted(problems, 'problem')} cannot show {claim}.")


def unfinished_note(tolerance: float) -> Note:
    text = f"The tolerance is a loss of {in_points(tolerance)}."
    return Note("unfinished", f"{text} Nothing is certified until the run is finished and every row is graded.")


def cut_short_notes(scores: Scores) -> list[Note]:
    """A note if the baseline's cut outputs stand in the way of a certificate."""
    rows = int((scores.lost_to_cut & scores.in_baseline).sum())
    if not rows:
        return []
    text = f"The test counts as right {counted(rows, 'output')} of the baseline that max_tokens or the server cut."
    return [Note("baseline_cut_short", text, "Sweep with a larger max_tokens to settle those.")]
