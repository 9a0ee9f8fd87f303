"""How sure a model was of a token: its log-probability, and the entropy of the distribution that it came from.

Both are in nats, and of the model's own distribution, before any penalty, temperature or filter.
"""

import math
from collections.abc import Iterable, Sequence

Score = Sequence[float]  # the log-probability and the entropy
UNSCORED: Score = (math.nan, math.nan)  # of a token that was forced


def write_scores(scores: list[Score], start: int, new: Iterable[Score]) -> None:
    """Makes `new` the scores from token `start` on. Any that are missing before it are of forced tokens."""
    scores[start:] = [*[UNSCORED] * (start - len(scores)), *new]
