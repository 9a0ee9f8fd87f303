"""The recommendation of a cell for each category of problem. `mix_search` finds the cells."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.cells import By, category_codes, first_rows_of
from thinklab.analysis.decisions.advice import (
    Category,
    MixRecommendation,
    Recommendation,
    category_keys,
    cost_lines,
)
from thinklab.analysis.decisions.deployment import Deployment
from thinklab.analysis.decisions.mix_search import MixSearch
from thinklab.analysis.decisions.selection import Candidates
from thinklab.analysis.decisions.wording import certainty_note, cut_short_notes, proposal_fields, unfinished_note
from thinklab.analysis.price import Price
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import counted, in_points
from thinklab.errors import InputError
from thinklab.notes import Note
from thinklab.runs.record import FIRST_ANSWER
from thinklab.runs.table import OUTCOMES, SCORE

_MOST_LISTED = 12  # categories


def recommend_mix(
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
        evidence.append(unfinished_note(single.tolerance))
    elif cells == [single.baseline]:
        text = f"With {counted(search.problems, 'problem')}, no saving is shown to stay within a tolerance of "
        evidence += [Note("not_certified", f"{text}{in_points(single.tolerance)}.")]
    else:
        loss = f"{scores.metric.name} over all problems together"
        evidence.append(certainty_note(certified, loss, single.tolerance, search.problems))
    if not certified and not scores.unfinished:
        evidence.append(Note("mix_needs_more", "A mix needs about twice as many problems as one budget."))
        evidence += cut_short_notes(scores)
    evidence += cost_lines(price, blend.get("cost"), blend.get("baseline_cost"))
    if saved["tokens"]:
        change = f"{abs(saved['tokens']):,.0f} tokens a request {'more' if saved['tokens'] > 0 else 'less'}"
        evidence.append(f"The best single choice for all problems, {single.in_words}, takes {change}.")
    choice = scores.in_words(cells[0])
    if len(cells) > 1:
        choice = f"a budget for each {' and '.join(values)}"
        evidence[1:1] = _category_lines(scores, list(categories.values()))

    wording = proposal_fields(candidates, cells, choice, blend, deployment, server)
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
