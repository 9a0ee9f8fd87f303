"""Grade one reply."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Grade:
    """Whether a reply is right, and the answer read from it: None when it holds no answer."""

    correct: bool
    predicted: str | None


def grade(reply: str, answer: str, kind: str = "math", truncated: bool = False) -> Grade:
    """Grade a reply against a gold answer."""
    found = re.findall(r"\\boxed\{([^{}]+)\}", reply) or re.findall(r"answer is:? \$?(-?\d+)\$?\.(?!\d)", reply)
    if not found and not truncated:
        found = re.findall(r"-?\d+", reply)
    return Grade(found[-1] == answer, found[-1]) if found else Grade(False, None)
