"""`recommend`: the cheapest cell that is safe to deploy or, with `by`, such a cell for each category of problem."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
import pandas as pd

from thinklab.analysis.cells import By, category_codes, first_rows_of
from thinklab.analysis.decisions.advice import (
    Category,
    MixRecommendation,
    Recommendation,
    category_keys,
    cost_lines,
    measured,
)
from thinklab.analysis.decisions.deployment import Deployment
from thinklab.analysis.decisions.mix_search import MixSearch
from thinklab.analysis.decisions.offers import offer_fields
from thinklab.analysis.decisions.selection import (
    LEAST_SAVING,
    Candidates,
    Selection,
    more_samples_note,
    nothing_to_lose,
)
from thinklab.analysis.diagnostics import FEW_PROBLEMS
from thinklab.analysis.price import GivenPrice, Price, checked_price, is_number
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import counted, in_percent, in_points
from thinklab.core.cell import Cell
from thinklab.errors import InputError
from thinklab.notes import Note
from thinklab.runs.record import FIRST_ANSWER
from thinklab.runs.table import OUTCOMES, SCORE

_MOST_LISTED = 12  # categories
_FOR_ALL_TOGETHER = Note(
    "mix_guarantee",
    "The figures are for all problems together, in this run's proportions. One category alone may lose more.",
    "Use the baseline for any category that the run lacks.",
)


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
    return single if by is None else _mix(candidates, by, single, prices, server)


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


def _wording(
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


def _certainty(certified: bool, loss: str, tolerance: float, problems: int) -> Note:
    claim = f"that the true loss of {loss} is within a tolerance of {in_points(tolerance)}"
    if certified:
        return Note("certified", f"This is certified: {counted(problems, 'problem')} show, at 95% confidence, {claim}.")
    return Note("not_certified", f"This is not certified: {counted(problems, 'problem')} cannot show {claim}.")


def _unfinished(tolerance: float) -> Note:
    text = f"The tolerance is a loss of {in_points(tolerance)}."
    return Note("unfinished", f"{text} Nothing is certified until the run is finished and every row is graded.")


def _cut_short_notes(scores: Scores) -> list[Note]:
    """A note if the baseline's cut outputs stand in the way of a certificate."""
    rows = int((scores.lost_to_cut & scores.in_baseline).sum())
    if not rows:
        return []
    text = f"The test counts as right {counted(rows, 'output')} of the baseline that max_tokens or the server cut."
    return [Note("baseline_cut_short", text, "Sweep with a larger max_tokens to settle those.")]


# One cell for all problems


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
        evidence = [_unfinished(tolerance)]
    elif certified is not None:
        least, evidence = selection.least_tolerance(group), [_certainty(True, scores.metric.name, tolerance, problems)]
        if likely is not None and selection.cheaper[likely, group]:
            text = f"A deeper cut looks safe too, but is not certified: {scores.in_words(scores.cells[likely])}."
            evidence.append(Note("deeper_cut", text))
    elif likely is not None:
        least, hoped_for = selection.least_tolerance(group), group
        evidence = [_certainty(False, scores.metric.name, tolerance, problems)]
    else:
        evidence, least, hoped_for = _why_no_cut(candidates, selection, tolerance)
    if certified is None and least is not None:
        text = f"The smallest tolerance that would certify {'a cut' if likely is None else 'it'} is {in_points(least)}."
        evidence += [Note("certifiable_tolerance", text), *_cut_short_notes(scores)]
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
        **_wording(candidates, [cell], scores.in_words(cell), figures, candidates.deployment, server),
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
    if closest is None or _cut_short_notes(scores) or selection.differences.interval(-1, 1)[1][closest] < 0:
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


# A cell for each category


def _mix(
    candidates: Candidates, by: By, single: Recommendation, price: Price | None, server: str | None
) -> MixRecommendation:
    scores = candidates.scores
    values, category_of_trunk = _categories(scores, by)
    search = MixSearch(candidates, category_of_trunk, single, price)
    servable = _servable_sets(candidates)
    order, chosen_set = search.order([groups for _, groups in servable])
    mix, certified = search.choose(order)
    cells = list(dict.fromkeys(scores.cells[group] for group in mix))
    deployment = servable[chosen_set][0] if len(cells) > 1 else candidates.deployment

    figures = search.figures(mix, price)
    blend: dict[str, Any] = {"certified": certified, "problems": search.problems, **_blend(figures)}
    of_single = search.figures(search.everywhere(scores.cells.index(single.cell)), price)
    saved = (of_single - figures).mul(figures["share"], axis=0).sum()
    categories = {}
    for key, group, row in zip(category_keys(values), mix, figures.to_dict("records"), strict=True):
        cell, parts = scores.cells[group], key if len(values.columns) > 1 else [key]
        name = ", ".join(f"{column} = {part}" for column, part in zip(values, parts, strict=True))
        categories[key] = Category(name, cell, **deployment.to_send(cell, measured=search.problems > 0), **row)

    evidence: list[str] = []
    if scores.unfinished:
        evidence.append(_unfinished(single.tolerance))
    elif cells == [single.baseline]:
        text = f"With {counted(search.problems, 'problem')}, no saving is shown to stay within a tolerance of "
        evidence += [Note("not_certified", f"{text}{in_points(single.tolerance)}.")]
    else:
        loss = f"{scores.metric.name} over all problems together"
        evidence.append(_certainty(certified, loss, single.tolerance, search.problems))
    if not certified and not scores.unfinished:
        evidence.append(Note("mix_needs_more", "A mix needs about twice as many problems as one budget."))
        evidence += _cut_short_notes(scores)
    evidence += cost_lines(price, blend.get("cost"), blend.get("baseline_cost"))
    if saved["tokens"]:
        change = f"{abs(saved['tokens']):,.0f} tokens a request {'more' if saved['tokens'] > 0 else 'less'}"
        evidence.append(f"The best single choice for all problems, {single.in_words}, takes {change}.")
    choice = scores.in_words(cells[0])
    if len(cells) > 1:
        choice = f"a budget for each {' and '.join(values)}"
        evidence[1:1] = _category_lines(scores, list(categories.values()))

    wording = _wording(candidates, cells, choice, blend, deployment, server)
    # One cell can do better, since its search has all the problems and all the error rate to itself.
    single_is_better = bool(saved["cost" if price else "tokens"] < 0) and (single.certified or not certified)
    if single_is_better and not wording["pending"]:
        wording["headline"] = f"A budget for each {' and '.join(values)} does not pay here: one for all saves more"
        wording["lead"] = wording["finding"]
    return MixRecommendation(
        **blend,
        **wording,
        evidence=tuple(evidence),
        loss=blend["baseline_accuracy"] - blend["accuracy"],
        tolerance=single.tolerance,
        by=tuple(values),
        categories=categories,
        table=_table(scores, values, mix, figures),
        server=deployment.server_name(cells[0]),
        single=single,
        single_is_better=single_is_better,
        tokens_saved_over_single=float(saved["tokens"]),
        cost_saved_over_single=float(saved["cost"]) if price else None,
    )


def _category_lines(scores: Scores, categories: list[Category]) -> Iterator[str]:
    for category in categories[:_MOST_LISTED]:
        yield f"For {category.name} ({counted(category.problems, 'problem')}): {scores.in_words(category.cell)}."
    if len(categories) > _MOST_LISTED:
        yield f"The other {len(categories) - _MOST_LISTED:,} are in the table of categories."


def _categories(scores: Scores, by: By) -> tuple[pd.DataFrame, np.ndarray]:
    """A row of values for each category, and each trunk's category."""
    split = scores.split(by)
    if not split.by or set(split.by) != ({by} if isinstance(by, str) else set(by or ())):
        raise InputError("by= names a column of the dataset, such as 'level', and not a part of the cell.", "by")
    of_groups = category_codes(split.keys[split.by])
    of_rows, of_trunks = of_groups[split.group], np.zeros(scores.trunk.max() + 1, int)
    of_trunks[scores.trunk] = of_rows
    known_later = {*OUTCOMES, SCORE, FIRST_ANSWER, "sample", "seed"}
    if known_later & set(split.by) or (of_trunks[scores.trunk] != of_rows).any():
        raise InputError(
            f"by={' and '.join(map(repr, split.by))} depends on the cell, the sample or the output, and a request "
            "must be chosen before those are known. Give a column of the dataset.",
            "by",
        )
    values = pd.DataFrame(split.keys[split.by]).iloc[first_rows_of(of_groups)]
    return values.reset_index(drop=True), of_trunks


def _servable_sets(candidates: Candidates) -> list[tuple[Deployment, list[int]]]:
    """The sets of cells that one running server can give. Most servers fix the injected sequence when they start."""
    scores, cells = candidates.scores, candidates.scores.cells
    names = (candidates.deployment.server_name(cells[group]) for group in (*candidates.groups, candidates.baseline))
    servers = list(dict.fromkeys(filter(None, names)))
    options = [(candidates.deployment, candidates.groups)]
    if len(servers) > 1:
        options = [
            (deployment, [group for group in candidates.groups if deployment.can_express(cells[group])])
            for deployment in (Deployment(scores, server) for server in servers)
            if deployment.can_express(cells[candidates.baseline])
        ]
    servable = []
    for deployment, groups in options:
        needs = {group: deployment.startup_sequence(cells[group]) for group in groups}
        for sequence in dict.fromkeys(filter(None, needs.values())) or [None]:
            servable.append((deployment, [group for group in groups if needs[group] in (None, sequence)]))
    return servable or [(candidates.deployment, [])]


def _blend(figures: pd.DataFrame) -> dict[str, float]:
    """The figures of all problems together."""
    measured = figures[figures["problems"] > 0]
    sums = measured.drop(columns=["problems", "share"]).mul(measured["share"], axis=0).sum(skipna=False, min_count=1)
    # Rounded, so that 45 of 48 is not shown as 93.7% here and as 93.8% in the summary.
    return {str(name): float(f"{total:.14g}") for name, total in sums.items()}


def _table(scores: Scores, values: pd.DataFrame, mix: np.ndarray, figures: pd.DataFrame) -> pd.DataFrame:
    metric = scores.metric.name
    figures = figures.rename(columns={"accuracy": metric, "baseline_accuracy": f"baseline_{metric}"})
    values = values.rename(columns={name: f"by_{name}" for name in figures})
    return scores.labelled(pd.concat([values, scores.keys.iloc[mix].reset_index(drop=True), figures], axis=1), mix)
