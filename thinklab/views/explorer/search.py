"""Finds a text in a run's problems, and in all that its model wrote."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np

from thinklab.analysis.scores import Scores
from thinklab.core.completion import Span
from thinklab.core.tools import tool_names
from thinklab.runs.reader import RunFolder
from thinklab.views.explorer.passages import BADGES

_CONTEXT = 60  # characters on each side of a match
_QUOTES = {"‘": "'", "’": "'", "“": '"', "”": '"'}


class Search:
    def __init__(self, run: RunFolder, scores: Scores) -> None:
        self._run, self._scores = run, scores
        self.rows = lru_cache(32)(self._rows)  # A slider asks again at every step.

    def _rows(self, text: str) -> np.ndarray:
        """A mask over the samples. A problem's whole id finds that problem alone."""
        sought, scores = searchable(text), self._scores
        if not sought:
            return np.ones(len(scores.samples), bool)
        if any(by_id := [texts[0] == sought for texts in self._problems]):
            return np.array(by_id)[scores.problem]
        found = np.array([any(sought in text for text in texts) for texts in self._problems])[scores.problem]
        others = scores.samples[["problem_id", "sample"]].reset_index(drop=True)[~found]
        for (problem_id, sample), rows in others.groupby(["problem_id", "sample"], sort=False).groups.items():
            found[rows] = self._outputs_with(sought, problem_id, int(sample), scores.group[rows])
        return found

    def _outputs_with(self, sought: str, problem_id: str, sample: int, groups: np.ndarray) -> list[bool]:
        record = self._run.record(problem_id, sample)

        @lru_cache(None)  # Cells that were not cut have the same output.
        def holds(branch: int, length: int) -> bool:
            return sought in searchable(b"".join(record.path(branch)[1][:length]).decode(errors="replace"))

        rows = [record.rows[self._scores.cells[group]] for group in groups]
        return [holds(row.branch, row.outcome.total_tokens - (row.outcome.eos_id is not None)) for row in rows]

    @cached_property
    def _problems(self) -> list[list[str]]:
        """Each problem's id, and then its turns and the names of its tools."""
        problems = (self._scores.problems[problem_id] for problem_id in self._scores.problem_ids)
        return [
            list(map(searchable, [p.id, *(turn["content"] for turn in p.messages), *tool_names(p.tools)]))
            for p in problems
        ]


def searchable(text: str) -> str:
    """Without the differences that a reader cannot see or would not type: spacing, case and the shape of quotes."""
    return _even(text).casefold()


def first_match(spans: Iterable[Span], text: str) -> tuple[str, str, str] | None:
    """The match in an output, with the words before and after it. It may lie deep in a fold."""
    output = _even("".join(span.text for span in spans if span.kind not in BADGES))
    match = re.search(re.escape(_even(text)), output, re.IGNORECASE)
    if not match or not match[0]:
        return None
    return output[: match.start()][-_CONTEXT:], match[0], output[match.end() :][:_CONTEXT]


def _even(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    for curly, straight in _QUOTES.items():  # `translate` is many times slower
        text = text.replace(curly, straight)
    return " ".join(text.split())
