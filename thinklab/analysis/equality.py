"""Which of a problem's answers are the same to its grader, and so vote together."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from functools import cache

import numpy as np
import pandas as pd

from thinklab.analysis.cells import SampleGrid
from thinklab.errors import ThinklabError
from thinklab.grading.base import Grade, NotGraded, Response
from thinklab.grading.kinds import AUTO, KINDS, ByKind


def answer_codes(grid: SampleGrid, voters: np.ndarray | int) -> np.ndarray | None:
    """For each row, a code that is equal within a unit where the answers are, and -1 where it has no answer.

    None where that cannot be told. A function or a judge gives only verdicts, so it has no equality.
    `voters` is the fewest samples of each unit that will vote together.
    """
    if grid.grader and grid.grader != AUTO and grid.grader not in KINDS:
        return None
    label, texts = pd.factorize(grid.samples["predicted"])
    right = grid.numbers("correct") == 1
    rows = pd.DataFrame({"unit": grid.unit, "label": label})
    codes = np.where(right, len(texts), label)  # right answers all equal the gold
    # Algebra is slow, so wrong answers are compared only where they could tie with the right ones.
    wrong = ~right & (label >= 0)
    rights, wrongs = (np.bincount(grid.unit, each) for each in (right, wrong))
    wrong &= ((rights > 0) & (wrongs >= rights - (grid.unit_samples - voters)))[grid.unit]
    with closing(ByKind()) as grader:
        passes_for = cache(lambda one, other: _same_value(grader, str(texts[one]), str(texts[other])))
        try:
            # A table does not name its grader. Right answers that differ, as programs do, show that it was not ours.
            for _, first, others in () if grid.grader else _several(rows[right]):
                if not all(
                    min(first, each) >= 0 and (passes_for(first, each) or passes_for(each, first)) for each in others
                ):
                    return None
            merged = {}
            for unit, first, others in _several(rows[wrong]):
                kind = grid.kinds.get(grid.problem_ids[grid.unit_problem[unit]], "math")
                if (grid.grader if grid.grader in KINDS else kind) != "math":  # the others spell an answer one way
                    continue
                distinct = [first]
                for own in others:
                    twins = (each for each in distinct if passes_for(own, each) and passes_for(each, own))
                    merged[unit, own] = next(twins, own)
                    if merged[unit, own] == own:
                        distinct.append(own)
        except (NotGraded, ThinklabError):  # computer algebra is missing, or could not decide
            return None
    codes[wrong] = [
        merged.get(key, key[1]) for key in zip(grid.unit[wrong].tolist(), label[wrong].tolist(), strict=True)
    ]
    return codes


def _several(rows: pd.DataFrame) -> Iterator[tuple[int, int, list[int]]]:
    """Each unit that has several labels, with the first and the others."""
    rows = rows.drop_duplicates()
    labels: dict[int, list[int]] = {}
    for unit, label in rows[rows.duplicated("unit", keep=False)].itertuples(index=False):
        labels.setdefault(unit, []).append(label)
    return ((unit, first, others) for unit, (first, *others) in labels.items())


def _same_value(grader: ByKind, answer: str, gold: str) -> bool:
    outcome = grader.grade_as("math", gold, Response(f"\\boxed{{{answer}}}", truncated=False))
    return (outcome if isinstance(outcome, Grade) else outcome.settle()).correct
