"""The table of built-in kinds of problem, and the grader that goes by it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING

from thinklab.budgets.checks import nonempty_text, real_number
from thinklab.budgets.formats import RESPONSE_TAGS, Cleaner, format_of
from thinklab.errors import InputError, ThinklabError
from thinklab.grading.base import TIMED_OUT, Grade, Grader, Kind, NotGraded, Response, Undecided
from thinklab.grading.choice import CHOICE
from thinklab.grading.exact import EXACT
from thinklab.grading.identity import built_in_values, short_digest
from thinklab.grading.json_values import JSON
from thinklab.grading.math import algebra
from thinklab.grading.math.kind import MATH
from thinklab.grading.notation import fold_characters

if TYPE_CHECKING:
    from thinklab.datasets.problems import Problem

NO_GOLD = (
    "Problems of the kind 'open', which golds of prose or code also get, have no gold to compare with. Give "
    "grader='agreement', a tl.Judge or a function, or load them as another kind, such as kind='exact'."
)


def _refuse(response: Response, answer: str) -> Grade:
    raise InputError(NO_GOLD, field="grader")


OPEN = Kind("{question}", _refuse, verbatim=True, needs_gold=False)
KINDS: dict[str, Kind] = {
    "math": MATH._replace(opening="The answer is \\boxed{"),
    "choice": CHOICE._replace(any_gold="A", opening="Answer:"),
    "exact": EXACT._replace(opening="Answer:"),
    "json": JSON._replace(opening="```json\n"),
    "open": OPEN,
}
_WRAPPED = format_of("<think>", "</think>", RESPONSE_TAGS)
_EXCERPT = 120
_LONGEST_SECONDS = 1_000_000
OTHER_GOLDS = "other_golds"  # the field of `problem.data` that lists further accepted answers
AUTO = "auto"  # the name of the grader that goes by each problem's own kind


class ByKind(Grader):
    """Grades every problem as `kind`, or by default as its own."""

    reads_data = False

    def __init__(self, kind: str | None = None, seconds: float | None = None, concurrency: int | None = None) -> None:
        self._kind, self.name = kind, kind or AUTO
        self._seconds, self.concurrency = seconds, concurrency or algebra.PROCESSES

    def grade(self, problem: Problem, response: Response) -> Grade | Undecided:
        if not self._can_grade(problem):
            raise NotGraded("had no gold", "its problem has no gold. Give grader='agreement', a tl.Judge or a function")
        others = problem.data.get(OTHER_GOLDS)
        golds = [problem.answer, *map(str, others if isinstance(others, list) else [])]
        return _any_right([self.grade_as(self._kind or problem.kind, gold, response) for gold in golds])

    def check(self, problems: Iterable[Problem]) -> None:
        if lacking := [problem for problem in problems if not self._can_grade(problem)]:
            raise InputError(f"Problem {lacking[0].id!r} cannot be graded. {NO_GOLD}", field="grader")

    def _can_grade(self, problem: Problem) -> bool:
        return KINDS[self._kind or problem.kind].needs_gold and bool(problem.answer.strip())

    def grade_as(self, kind: str, gold: str, response: Response) -> Grade | Undecided:
        outcome = grade_quickly(response.text, gold, kind, response.truncated)
        if isinstance(outcome, Grade):
            return outcome
        return outcome._replace(settle=algebra.limited(self._seconds, pooled=True)(outcome.settle))

    def values(self) -> dict[str, str]:
        return built_in_values()

    def close(self) -> None:
        algebra.close()


def _any_right(outcomes: list[Grade | Undecided]) -> Grade | Undecided:
    def settle() -> Grade:
        grades = [each if isinstance(each, Grade) else each.settle() for each in outcomes]
        return next((each for each in grades if each.correct), grades[0])

    return settle() if all(isinstance(each, Grade) for each in outcomes) else Undecided(outcomes[0].predicted, settle)


def check_kind(kind: str) -> None:
    if not isinstance(kind, str) or kind not in KINDS:
        raise InputError(f"Unknown kind {kind!r}: choose one of {', '.join(KINDS)}.", field="kind")


def check_timeout(name: str, seconds: float | None) -> None:
    if seconds is not None and not 0 < real_number(name, seconds) <= _LONGEST_SECONDS:
        raise InputError(f"{name} must be above 0 and at most {_LONGEST_SECONDS:,} seconds, not {seconds}", name)


def grade(
    reply: str,
    answer: str,
    kind: str = "math",
    truncated: bool = False,
    *,
    think_end: str = "</think>",
    timeout: float | None = None,
) -> Grade:
    r"""Grades one response as a sweep does. Where a sweep would leave it ungraded, this raises `ThinklabError`.

    Args:
        reply: The model's response. If it still holds the thinking, only what follows the closing marker is graded.
        answer: The gold answer.
        kind: "math", "choice", "exact" or "json".
        truncated: Whether the response was cut short. It then counts only if it states a complete answer.
        think_end: The model's closing marker. A sweep takes it from the model.
        timeout: The seconds of processor time that a comparison by computer algebra may take. The default is 5.

    Example:
        assert tl.grade(r"That makes \boxed{0.75}.", "3/4").correct
    """
    check_kind(kind)
    check_timeout("timeout", timeout)
    if not isinstance(reply, str):
        raise InputError(f"The reply must be text, not {type(reply).__name__}.", field="reply")
    if isinstance(answer, Real) and answer == answer:
        answer = str(answer)
    if not isinstance(answer, str) or not answer.strip():
        raise InputError(f"The gold answer must be text that is not empty, not {answer!r}.", field="answer")
    response, _, still_thinking = format_of(None, nonempty_text("think_end", think_end)).after_thinking(reply)
    return settled(grade_quickly("" if still_thinking else response, answer, kind, truncated), timeout)


def grade_quickly(response: str, answer: str, kind: str, truncated: bool) -> Grade | Undecided:
    """All of the grading that needs no computer algebra."""
    text = response.replace("\r\n", "\n")
    if text.lstrip().startswith(RESPONSE_TAGS[0]):  # `grade` and the runs of earlier releases know no format's wrapper
        text = Cleaner(_WRAPPED).response(text, last=True)
    return KINDS[kind].grade(Response(text if KINDS[kind].verbatim else fold_characters(text), truncated), answer)


def answer_in(problem: Problem, response: Response) -> str | None:
    """What was answered, which majority votes need and a bare verdict does not say."""
    if not KINDS[problem.kind].needs_gold:
        return excerpt(response.text)
    with suppress(InputError):  # a gold that only the user's own grader understands
        return grade_quickly(response.text, problem.answer, problem.kind, response.truncated).predicted
    return None


def excerpt(text: str) -> str:
    """A whole response as its own answer. A long one keeps its start, and a digest that tells it from others."""
    line = " ".join(text.split())
    return line if len(line) <= _EXCERPT else f"{line[:_EXCERPT]}… #{short_digest(line)[:6]}"


def settled(outcome: Grade | Undecided, seconds: float | None = None) -> Grade:
    if isinstance(outcome, Grade):
        return outcome
    try:
        with algebra.limited(seconds):
            return outcome.settle()
    except NotGraded as failure:
        remedy = "Give a larger timeout=" if failure.cause == TIMED_OUT else "Free some memory, and try again"
        raise ThinklabError(f"The response has no verdict, because {failure}. {remedy}.") from None
