"""The one record that every source of problems yields, and the prompt that a problem becomes."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, overload

from thinklab.errors import InputError
from thinklab.grading.kinds import KINDS, check_kind

if TYPE_CHECKING:
    import pandas as pd

Scalar = str | int | float | bool | None

FIELDS = ("id", "question", "answer", "kind")
_PREVIEW_ROWS = 5
_PREVIEW_CHARACTERS = 200


@dataclass(frozen=True)
class Problem:
    """A question and its gold answer.

    Args:
        id: Names the problem within its dataset.
        question: The question. That of a multiple-choice problem includes the options.
        answer: The gold answer, as text. That of a multiple-choice problem is the letter.
        kind: How it is graded: "math", "choice" or "exact".
        metadata: Short values by name. They become columns of `run.samples`.

    Example:
        tl.Problem("p1", "What is 6 x 7?", "42", metadata={"level": 1})
    """

    id: str
    question: str
    answer: str
    kind: str = "math"
    metadata: dict[str, Scalar] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in FIELDS:
            value = getattr(self, name)
            if not isinstance(value, str) or not value.strip():
                raise InputError(f"Problem {self.id!r}: {name} must be text that is not empty, not {value!r}.")
        check_kind(self.kind)
        for key, value in self.metadata.items():
            if not isinstance(key, str) or key in FIELDS or not isinstance(value, Scalar):
                raise InputError(
                    f"Problem {self.id!r}: metadata {key!r} must be text, a number, a boolean or None, "
                    f"under a name other than {', '.join(FIELDS)}."
                )


class Dataset(Sequence[Problem]):
    """A sequence of problems. A slice of it is a dataset too.

    Args:
        problems: The problems, each with an id of its own.
        name: The name that charts and reports show.
        prompt: A text in which `{question}` is replaced. By default each kind of problem has its own.

    Example:
        tl.Dataset([tl.Problem("p1", "What is 6 x 7?", "42")], name="mine")
    """

    def __init__(self, problems: Iterable[Problem], name: str = "problems", prompt: str | None = None) -> None:
        self._problems = tuple(problems)
        self.name = name
        self.prompt = prompt
        if prompt is not None:
            check_prompt(prompt)
        if not self._problems:
            raise InputError(f"{name} holds no problems: a dataset needs at least one.")
        places: dict[str, int] = {}
        for place, problem in enumerate(self._problems, 1):
            if not isinstance(problem, Problem):
                raise InputError(f"{name}: item {place} is a {type(problem).__name__}. Read rows with load_dataset.")
            if (first := places.setdefault(problem.id, place)) != place:
                raise InputError(
                    f"{name}: problems {first} and {place} share the id {problem.id!r}. Give each its own."
                )

    def __len__(self) -> int:
        return len(self._problems)

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._problems)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> Dataset: ...
    def __getitem__(self, index: int | slice) -> Problem | Dataset:
        if isinstance(index, slice):
            return Dataset(self._problems[index], name=self.name, prompt=self.prompt)
        return self._problems[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dataset) and (self._problems, self.prompt) == (other._problems, other.prompt)

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each problem: its id, question, answer and kind, and then its metadata.

        Example:
            data.to_frame()
        """
        import pandas as pd

        return pd.DataFrame([{name: getattr(p, name) for name in FIELDS} | p.metadata for p in self])

    def _contents(self) -> str:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(p.kind for p in self).items())
        return f"{kinds} problem{'s' if len(self) > 1 else ''}"

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}: {self._contents()}>"

    def _repr_html_(self) -> str:
        shown = self._problems[:_PREVIEW_ROWS]
        extra = list(dict.fromkeys(key for problem in shown for key in problem.metadata))
        rows = [_html_row("th", ["id", "question", "answer", *extra])]
        rows += [_html_row("td", [p.id, p.question, p.answer, *map(p.metadata.get, extra)]) for p in shown]
        more = f", the first {len(shown)} shown" if len(self) > len(shown) else ""
        # The classes keep MathJax from typesetting what lies between two prices.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self.name)}</b>: {self._contents()}{more}'
            f"</p><table>{''.join(rows)}</table></div>"
        )


def _html_row(tag: str, values: list[Scalar]) -> str:
    texts = ("" if value is None else str(value) for value in values)
    short = (text if len(text) <= _PREVIEW_CHARACTERS else text[:_PREVIEW_CHARACTERS] + "…" for text in texts)
    style = "text-align:left;vertical-align:top;white-space:pre-wrap"
    return "<tr>" + "".join(f'<{tag} style="{style}">{html.escape(text)}</{tag}>' for text in short) + "</tr>"


def check_prompt(prompt: str) -> None:
    """Refuse a prompt that would leave the question out."""
    if not isinstance(prompt, str) or "{question}" not in prompt:
        raise InputError(
            f"The prompt must be a text that contains {{question}}, where each problem goes; got {prompt!r}.",
            field="prompt",
        )


def render_prompt(problem: Problem, prompt: str | None = None) -> str:
    """Return the user's turn for a problem. Only `{question}` is replaced, so LaTeX braces need no escaping."""
    if prompt is None:
        prompt = KINDS[problem.kind].prompt
    check_prompt(prompt)
    return prompt.replace("{question}", problem.question)
