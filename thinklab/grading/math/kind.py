"""Maths problems: find the answer, compare it with the gold, and leave the hard comparisons to computer algebra."""

import re
from functools import partial

from thinklab.grading.base import NO_ANSWER, Grade, Kind, NotGraded, Response, Undecided
from thinklab.grading.choice import find_choice
from thinklab.grading.math import algebra
from thinklab.grading.math.answers import find_math_answer
from thinklab.grading.math.comparison import compare, gold_of, read_answer
from thinklab.grading.statements import MAX_ANSWER_CHARACTERS


def _grade(response: Response, answer: str) -> Grade | Undecided:
    gold = read_answer(gold_of(answer) or answer)
    wordy = gold.is_words or (gold.quantity is None and not re.search(r"[\d\\]", gold.plain))
    found = find_math_answer(*response, words=wordy, several=gold.is_list)
    if gold.letter and (letters := find_choice(*response)):
        found = letters
    if found is None or not (predicted := read_answer(found)).plain:
        return NO_ANSWER
    verdict, label = compare(predicted, gold), predicted.label[:MAX_ANSWER_CHARACTERS]
    return Grade(verdict, label) if isinstance(verdict, bool) else Undecided(label, partial(_settle, label, verdict))


def _settle(predicted: str, expressions: tuple[str, str]) -> Grade:
    if (verdict := algebra.equivalent(*expressions)) is None:
        raise NotGraded("timed out", f"comparing {predicted[:80]!r} took over {algebra.time_limit():g} s", predicted)
    return Grade(verdict, predicted)


def _read_gold(answer: str) -> str:
    if not (gold := gold_of(answer)):
        raise ValueError("is missing: nothing follows ####")
    return gold


MATH = Kind("{question}\nPlease reason step by step, and put your final answer within \\boxed{}.", _grade, _read_gold)
