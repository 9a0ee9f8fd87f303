"""Grade one reply, in bounded time and from any thread."""

import re
import warnings
from dataclasses import dataclass
from numbers import Real

from thinklab.datasets.problems import check_kind
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.choice import find_choice, read_letters
from thinklab.grading.exact import find_exact_answer, normalise
from thinklab.grading.math import algebra
from thinklab.grading.math.answers import find_math_answer
from thinklab.grading.math.comparison import compare, gold_of, read_answer
from thinklab.grading.notation import fold_characters
from thinklab.grading.statements import MAX_ANSWER_CHARACTERS


@dataclass(frozen=True)
class Grade:
    """Whether a reply is right, and the answer read from it: None when it holds no answer."""

    correct: bool
    predicted: str | None


@dataclass(frozen=True)
class Undecided:
    """An answer whose grade needs computer algebra, which may take seconds."""

    predicted: str
    expressions: tuple[str, str]

    def settle(self) -> Grade | None:
        """Return the grade, or None if the comparison ran out of time."""
        verdict = algebra.equivalent(*self.expressions)
        return None if verdict is None else Grade(verdict, self.predicted)


NO_ANSWER = Grade(False, None)


def grade(reply: str, answer: str, kind: str = "math", truncated: bool = False) -> Grade:
    """Grade a reply against the gold `answer`.

    `kind` is "math", "choice" or "exact". A reply that a budget `truncated` counts only if it holds a whole, explicit
    answer. A comparison that runs out of time counts as wrong, with a warning.
    """
    outcome = grade_quickly(reply, answer, kind, truncated)
    if isinstance(outcome, Grade):
        return outcome
    if (settled := outcome.settle()) is None:
        message = f"Comparing {outcome.predicted[:80]!r} with the gold took over {algebra.SECONDS:g} s: counted wrong."
        warnings.warn(message, ThinklabWarning, stacklevel=2)
    return settled or Grade(False, outcome.predicted)


def grade_quickly(reply: str, answer: str, kind: str, truncated: bool) -> Grade | Undecided:
    """Do all of the grading that needs no computer algebra."""
    check_kind(kind)
    if not isinstance(reply, str):
        raise InputError(f"The reply must be text, not {type(reply).__name__}.", field="reply")
    if isinstance(answer, Real) and answer == answer:
        answer = str(answer)
    if not isinstance(answer, str) or not answer.strip():
        raise InputError(f"The gold answer must be text that is not empty, not {answer!r}.", field="answer")
    reply = reply.rpartition("</think>")[2]
    reply = "" if "<think>" in reply else fold_characters(reply.replace("\r\n", "\n"))
    if kind == "math":
        return _grade_math(reply, answer, truncated)
    if kind == "choice":
        gold = choice_gold(answer)
        if gold is None:
            raise InputError(
                f"The gold of a choice problem is a letter, not {answer[:80]!r}. Use kind='math' or kind='exact'.",
                field="answer",
            )
        letters = find_choice(reply, truncated)
        return Grade(letters == gold, letters)
    gold = normalise(answer)
    found = find_exact_answer(reply, truncated, gold)
    if found is None or not (text := normalise(found)):
        return NO_ANSWER
    return Grade(text == gold, answer.strip() if text == gold else text[:MAX_ANSWER_CHARACTERS])


def choice_gold(answer: str) -> str | None:
    """Return the letter, or letters, that the gold of a choice problem consists of, if it does."""
    text = fold_characters(answer).strip()
    words = re.findall(r"\w+", re.sub(r"\\[a-z]+|\band\b", "", text))
    only_letters = all(re.fullmatch(r"[A-Za-z]|[A-J]+", word) for word in words)
    return read_letters(text) if only_letters else None


def _grade_math(reply: str, answer: str, truncated: bool) -> Grade | Undecided:
    gold = read_answer(gold_of(answer) or answer)
    wordy = gold.is_words or (gold.quantity is None and not re.search(r"[\d\\]", gold.plain))
    found = find_math_answer(reply, truncated, words=wordy, several=gold.is_list)
    if gold.letter and (letters := find_choice(reply, truncated)):
        found = letters
    if found is None or not (predicted := read_answer(found)).plain:
        return NO_ANSWER
    verdict = compare(predicted, gold)
    label = predicted.label[:MAX_ANSWER_CHARACTERS]
    return Grade(verdict, label) if isinstance(verdict, bool) else Undecided(label, verdict)
