"""What the share of passing responses is called, since agreement must never be taken for accuracy."""

from collections.abc import Container
from typing import NamedTuple

REFERENCE = "reference_sample"  # the column of `run.samples` that only a run of agreement has
MIXED_METRICS = "These runs measure different things, since only some were graded by agreement. Regrade them alike."


class Metric(NamedTuple):
    name: str  # also its column in a summary
    short: str
    right: str
    wrong: str
    turned: str
    to_check: str  # where the baseline scores next to nothing
    caveat: str | None = None
    needs_references: bool = False

    @property
    def scores(self) -> str:
        return f"has an {self.name} of" if self.needs_references else "scores"

    @property
    def title(self) -> str:
        return self.name.capitalize()

    def worded(self, text: str) -> str:
        """A text of thinklab's own, in which {right}, {wrong} and the like stand for this metric's words."""
        return text.format(**self._asdict())


ACCURACY = Metric(
    "accuracy", "acc", "right", "wrong", "turned wrong", "check the grader, the gold answers, the prompt and max_tokens"
)
AGREEMENT = Metric(
    "agreement",
    "agreement",
    "agreeing",
    "differing",
    "stopped agreeing",
    "check max_tokens. Free prose seldom agrees word for word, so compare it with tl.Agreement(judge)",
    "Agreement is with another, unlimited sample, whose answer may itself be wrong",
    needs_references=True,
)
METRICS = {metric.name: metric for metric in (ACCURACY, AGREEMENT)}


def metric_among(columns: Container[str]) -> Metric:
    """The metric of a summary, whose column bears its name."""
    return ACCURACY if ACCURACY.name in columns or AGREEMENT.name not in columns else AGREEMENT
