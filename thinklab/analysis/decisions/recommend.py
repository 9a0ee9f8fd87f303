"""`recommend`: the cheapest cell that is safe to deploy or, with `by`, such a cell for each category of problem."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np

from thinklab.analysis.cells import By
from thinklab.analysis.decisions.advice import MixRecommendation, Recommendation, cost_lines
from thinklab.analysis.decisions.mix import recommend_mix
from thinklab.analysis.decisions.selection import (
    LEAST_SAVING,
    Candidates,
    Selection,
    more_samples_note,
    nothing_to_lose,
)
from thinklab.analysis.decisions.wording import certainty_note, cut_short_notes, proposal_fields, unfinished_note
from thinklab.analysis.diagnostics import FEW_PROBLEMS
from thinklab.analysis.price import GivenPrice, Price, checked_price, is_number
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import in_percent, in_points
from thinklab.errors import InputError
from thinklab.notes import Note


@overload
def recommend(
    run: Any,
    tolerance: float | None = ...,
    *,
    by: None = ...,
    price: GivenPrice | Price = ...,
    rule: str | None = ...,
    server: str | None = ...,
) -> Recommendation: ...
@overload
def recommend(
    run: Any,
    tolerance: float | None = ...,
    *,
    by: str | Sequence[str],
    price: GivenPrice | Price = ...,
    rule: str | None = ...,
    server: str | None = ...,
) -> MixRecommendation: ...
def recommend(
    run: Any,
    tolerance: float | None = None,
    *,
    by: By = None,
    price: GivenPrice | Price = None,
    rule: str | None = None,
    server: str | None = None,
) -> Recommendation | MixRecommendation:
    """`run.recommend()` for a run or a table of samples. A table gives no request.

    Args:
        run: A run, or its table of samples.
        tolerance: As in `run.recommend`.
        by: As in `run.recommend`.
        price: As in `run.recommend`.
        rule: As in `run.recommend`.
        server: As in `run.recommend`.

    Example:
        thinklab.analysis.recommend(run.samples, tolerance=0.05)
    """
    scores = Scores.of(run).split(None)
    tolerance = usual_tolerance([scores.run]) if tolerance is None else tolerance
    check_tolerance(tolerance)
    prices, candidates = checked_price(price), Candidates(scores, rule, server)
    single = _one_cell(candidates, tolerance, prices, server)
    return single if by is None else recommend_mix(candidates, by, single, prices, server)


def usual_tolerance(runs: Iterable[Any]) -> float:
    """The `until` that these runs were all swept for, or else two points."""
    given = {getattr(run, "until", None) for run in runs}
    until = given.pop() if len(given) == 1 else None
    return 0.02 if until is None else until


def check_tolerance(tolerance: float, name: str = "tolerance") -> None:
    if not (is_number(tolerance) and 0 <= tolerance < 1):
        raise InputError(
            f"{name} is the accuracy that may be lost, from 0 to below 1 (0.02 is two points), not {tolerance!r}.", name
        )


def _one_cell(candidates: Candidates, tolerance: float, price: Price | None, server: str | None) -> Recommendation:
    """The cheapest cell that is certified, or else the cheapest that looks safe, or else the baseline."""
    scores, selection = candidates.scores, Selection(candidates, price)
    looks_safe = selection.estimated(tolerance)
    if scores.unfinished:
        looks_safe = {group for group in looks_safe if selection.differences.count[group] >= FEW_PROBLEMS}
    likely = selection.cheapest(looks_safe, tolerance)
    certified = None if scores.unfinished else selection.cheapest(selection.certified(tolerance), tolerance)
    group = next(group for group in (certified, likely, candidates.baseline) if group is not None)
    cell, problems = scores.cells[group], int(selection.differences.count[group])

    least = hoped_for = None  # the cell that more data might certify
    if scores.unfinished:
        evidence = [unfinished_note(tolerance)]
    elif certified is not None:
        least = selection.least_tolerance(group)
        evidence = [certainty_note(True, scores.metric.name, tolerance, problems)]
        if likely is not None and selection.cheaper[likely, group]:
            text = f"A deeper cut looks safe too, but is not certified: {scores.in_words(scores.cells[likely])}."
            evidence.append(Note("deeper_cut", text))
    elif likely is not None:
        least, hoped_for = selection.least_tolerance(group), group
        evidence = [certainty_note(False, scores.metric.name, tolerance, problems)]
    else:
        evidence, least, hoped_for = _why_no_cut(candidates, selection, tolerance)
    if certified is None and least is not None:
        text = f"The smallest tolerance that would certify {'a cut' if likely is None else 'it'} is {in_points(least)}."
        evidence += [Note("certifiable_tolerance", text), *cut_short_notes(scores)]
    needed = samples = None
    if hoped_for is not None:
        needed = selection.problems_needed(hoped_for, tolerance, lossless=likely is None)
        samples = selection.samples_needed(hoped_for, tolerance, lossless=likely is None)
    if needed:
        text = f"Certifying {in_points(tolerance)} would take about {needed:,} problems"
        evidence.append(Note("problems_needed", f"{text}, if the loss is chance." if likely is None else f"{text}."))
    if samples:
        evidence.append(more_samples_note(scores, samples))

    def paired_means(values: np.ndarray) -> tuple[float, float]:
        """The cell's and the baseline's, on the samples that both have, so that the figures agree with the test."""
        at_baseline = scores.at_baseline(values)
        paired = np.where(np.isnan(at_baseline), np.nan, values)
        return float(scores.mean(paired)[group]), float(scores.mean(at_baseline)[group])

    (tokens, baseline_tokens), prompts = paired_means(scores.tokens), paired_means(scores.prompt_tokens)
    figures: dict[str, Any] = {
        "certified": certified is not None,
        "problems": problems,
        "accuracy": paired_means(scores.score)[0],
        "baseline_accuracy": float(selection.baseline_accuracy[group]),
        "tokens": tokens,
        "baseline_tokens": baseline_tokens,
        "cost": price.of(tokens, prompts[0]) if price else None,
        "baseline_cost": price.of(baseline_tokens, prompts[1]) if price else None,
    }
    return Recommendation(
        **candidates.cell_fields(group, measured=problems > 0),
        **figures,
        **proposal_fields(candidates, [cell], scores.in_words(cell), figures, candidates.deployment, server),
        evidence=(*evidence, *cost_lines(price, figures["cost"], figures["baseline_cost"])),
        loss=0.0 - float(selection.differences.mean[group]),
        prompt_tokens=None if math.isnan(prompts[0]) else prompts[0],
        baseline=scores.cells[candidates.baseline],
        tolerance=float(tolerance),
        certifiable_tolerance=least,
        problems_needed=needed,
        samples_needed=samples,
        in_words=scores.in_words(cell),
    )


def _why_no_cut(
    candidates: Candidates, selection: Selection, tolerance: float
) -> tuple[list[Note], float | None, int | None]:
    """The reasons, the least tolerance that certifies any cut, and that cut if its loss may be chance."""
    scores, allowed = candidates.scores, in_points(tolerance)
    if nothing_to_lose(selection.baseline_accuracy[candidates.baseline], tolerance):
        text = f"That is no more than a tolerance of {allowed}, so the run cannot tell what a budget costs."
        remedy = f"Read a few outputs with run.explore(), and {scores.metric.to_check}."
        return [Note("nothing_to_lose", text, remedy)], None, None
    if (safest := selection.safest()) is None:
        text = f"No cell that could be deployed saves {LEAST_SAVING:.0%} of the tokens."
        return [Note("no_saving", text, "Sweep smaller budgets to look for a saving.")], None, None

    text = f"Every cheaper choice loses more than a tolerance of {allowed}, as measured or by the trend."
    reasons = [Note("every_cut_loses", text), _safest_cut(scores, selection, safest)]
    least = selection.least_tolerance(None)
    closest = None if least is None else selection.cheapest(selection.certified(least), 0.0)
    if closest is None or cut_short_notes(scores) or selection.differences.interval(-1, 1)[1][closest] < 0:
        return reasons, least, None
    return reasons, least, closest


def _safest_cut(scores: Scores, selection: Selection, group: int) -> Note:
    """What the baseline is kept against, and how sure its loss is."""
    at_baseline = scores.at_baseline(scores.tokens)
    saving = scores.mean(at_baseline - scores.tokens)[group] / scores.mean(at_baseline)[group]
    loss, most, least = (-100 * each[group] for each in (scores.difference.mean, *scores.difference.bounds()))
    text = f"The safest is {scores.in_words(scores.cells[group])}. It saves {in_percent(saving)} of the tokens"
    interval = f" (95% interval {least:z.1f} to {most:z.1f})" if math.isfinite(least + most) else ""
    return Note("safest_cut", f"{text}, and loses {loss:z.1f} points{interval}.")
