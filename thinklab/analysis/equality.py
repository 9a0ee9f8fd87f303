"""Which of a problem's answers are the same to its grader, and so vote together."""

from __future__ import annotations

import math
import re
from functools import lru_cache

import numpy as np
import pandas as pd

from thinklab.analysis.cells import SampleGrid
from thinklab.errors import ThinklabError
from thinklab.grading.base import TIMED_OUT, NotGraded
from thinklab.grading.kinds import AUTO, KINDS
from thinklab.grading.math import algebra
from thinklab.grading.math.comparison import compare, read_answer
from thinklab.grading.math.quantities import read_quantity

_ENTRIES = re.compile(r"[)\]]? ?(?:\\(?:begin|end)\{\w+\}|\\\\|\\cup|[&,]) ?[(\[]?")
_SYMBOL = re.compile(r"\\sqrt\{(\d{1,9})\}|\\[a-z]+|[a-zA-Z]{3,}|(?<![/^])i$|[a-df-hj-zA-DF-HJ-Z]")
_ARITHMETIC = re.compile(r"(?:\\frac|\\cdot|[-+*/^(){}\d. ])+")


def answer_codes(grid: SampleGrid, voters: np.ndarray | int) -> np.ndarray | None:
    """For each row, a code that is equal within a unit where the answers are, and -1 where it has no answer.

    None for a function or a judge, which gives only verdicts. `voters` is the fewest samples that will vote together.
    """
    if grid.grader not in ("", AUTO, *KINDS):
        return None
    label, texts = pd.factorize(grid.samples["predicted"])
    right = grid.numbers("correct") == 1
    rows = pd.DataFrame({"unit": grid.unit, "label": label})
    # Wrong answers matter only where they could tie with the right ones. Kinds other than maths have one spelling.
    kinds = [grid.grader if grid.grader in KINDS else grid.kinds.get(key, "math") for key in grid.problem_ids]
    wrong = ~right & (label >= 0) & (np.array(kinds) == "math")[grid.problem]
    rights, wrongs = (np.bincount(grid.unit, each) for each in (right, wrong))
    wrong &= ((rights > 0) & (wrongs >= rights - (grid.unit_samples - voters)))[grid.unit]
    codes = np.where(right, len(texts), label)  # right answers all equal the gold

    def passes(one: int, other: int) -> bool:
        return one == other or (min(one, other) >= 0 and _passes_for(str(texts[one]), str(texts[other])))

    try:
        # Where the grader is not known, right answers that differ, as programs do, show that it was not ours.
        for first, *others in [] if grid.grader else _several(rows[right]).values():
            if not all(passes(first, each) or passes(each, first) for each in others):
                return None
        twins = {
            (unit, own): next(each for each in labels if passes(own, each) and passes(each, own))
            for unit, labels in _several(rows[wrong]).items()
            for own in labels
        }
    except (NotGraded, ThinklabError):  # computer algebra does not run here
        return None
    finally:
        algebra.close()
    codes[wrong] = [twins.get(key, key[1]) for key in rows[wrong].itertuples(index=False, name=None)]
    return codes


def _several(rows: pd.DataFrame) -> dict[int, list[int]]:
    """The labels of each unit that has several."""
    rows = rows.drop_duplicates()
    labels: dict[int, list[int]] = {}
    for unit, label in rows[rows.duplicated("unit", keep=False)].itertuples(index=False):
        labels.setdefault(unit, []).append(label)
    return labels


@lru_cache(maxsize=2**16)
def _passes_for(answer: str, gold: str) -> bool:
    return compare(read_answer(answer), read_answer(gold), _equivalent)


def _equivalent(one: str, other: str) -> bool:
    """Algebra is slow, so most pairs are told apart by their values first."""
    ours, theirs = _values(one), _values(other)
    if len(ours) == len(theirs) and not np.allclose(ours, theirs, rtol=1e-3, atol=1e-9):
        return False
    try:
        return algebra.equivalent(one, other)
    except NotGraded as failure:
        if failure.cause == TIMED_OUT:  # one monstrous answer must not cost the whole run its votes
            return False
        raise


def _values(expression: str) -> list[float]:
    """Of a formula or a tuple's entries, sorted, with a number for each letter. Empty where that is not simple."""

    def number(symbol: re.Match[str]) -> str:
        if symbol[1]:
            return f"({math.sqrt(int(symbol[1]))})"
        known = {r"\pi": math.pi, r"\infty": 1e9}.get(symbol[0])
        if known or len(symbol[0]) == 1:
            return f"({known or math.log(ord(symbol[0].lower()) - 94)})"
        return symbol[0]

    text = re.sub(r"^[(\[](.*,.*)[)\]]$", r"\1", expression)
    entries = [_SYMBOL.sub(number, entry) for entry in _ENTRIES.split(text) if entry.strip()]
    try:
        found = [read_quantity(entry) if _ARITHMETIC.fullmatch(entry) else None for entry in entries]
        return sorted(float(each.value) for each in found if each) if all(found) else []
    except ArithmeticError:
        return []
