"""Maths problems: find the answer, compare it with the gold, and leave the hard comparisons to computer algebra."""

from functools import partial

from thinklab.grading.base import NO_ANSWER, Grade, Kind, Response, Undecided
from thinklab.grading.choice import find_choice
from thinklab.grading.math import algebra
from thinklab.grading.math.answers import find_math_answer
from thinklab.grading.math.comparison import Answer, compare, gold_of, read_answer
from thinklab.grading.math.prose import only_value
from thinklab.grading.math.spelling import after_label
from thinklab.grading.math.words import named_in
from thinklab.grading.statements import MAX_ANSWER_CHARACTERS


class _NeedsAlgebra(Exception):
    """The comparison is too slow for the thread that grades."""


def _grade(response: Response, answer: str) -> Grade | Undecided:
    gold = read_answer(gold_of(answer) or answer)
    found = find_math_answer(*response, gold)
    if gold.letter and (letters := find_choice(*response)):
        found = letters
    if found is None or not (predicted := _meant(read_answer(found), gold)).plain:
        return NO_ANSWER
    label = predicted.label[:MAX_ANSWER_CHARACTERS]
    try:
        return Grade(compare(predicted, gold, _defer), label)
    except _NeedsAlgebra:
        return Undecided(label, partial(_settle, label, predicted, gold))


def _meant(predicted: Answer, gold: Answer) -> Answer:
    """The value within an answer that also holds an option's letter, or is a whole sentence."""
    if predicted.quantity or predicted.too_large or gold.letter or predicted.plain == gold.plain:
        return predicted
    if value := after_label(predicted.latex):
        return read_answer(value)
    value = named_in(predicted.plain, gold.plain) if gold.is_words else only_value(predicted.latex)
    return read_answer(value) if value else predicted


def _defer(predicted: str, gold: str) -> bool:
    raise _NeedsAlgebra


def _settle(label: str, predicted: Answer, gold: Answer) -> Grade:
    return Grade(compare(predicted, gold, algebra.equivalent), label)


def _read_gold(answer: str) -> str:
    if not (gold := gold_of(answer)):
        raise ValueError("is missing: nothing follows ####")
    return gold


MATH = Kind("{question}\nPlease reason step by step, and put your final answer within \\boxed{}.", _grade, _read_gold)
