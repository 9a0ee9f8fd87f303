"""The one record that every source of problems yields, and the prompt that a problem becomes."""

from __future__ import annotations

import html
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

from thinklab.datasets.conversations import Message, read_conversation, with_question
from thinklab.datasets.credentials import without_credentials
from thinklab.errors import InputError
from thinklab.grading.kinds import KINDS, check_kind

if TYPE_CHECKING:
    import pandas as pd

Scalar = str | int | float | bool | None

FIELDS = ("id", "question", "answer", "kind")
_PLAIN = frozenset((str, int, float, bool, type(None)))
_PREVIEW_ROWS = 5
_PREVIEW_CHARACTERS = 200


class _OwnMessages(list[Message]):
    """Messages that a problem has checked. They follow a new question, so that `dataclasses.replace` can give one."""


@dataclass(frozen=True)
class Problem:
    """A question or a conversation, and its gold answer if it has one.

    Args:
        id: Names the problem within its dataset.
        question: The question. That of a multiple-choice problem includes the options. That of a conversation is its
            last user turn, and may be left out.
        answer: The gold answer, as text. That of a multiple-choice problem is the letter. An open problem needs none.
        kind: How it is graded: "math", "choice", "exact", "json" or "open".
        metadata: Short values by name. They become columns of `run.samples`.
        messages: The whole conversation that the model is to answer, as dicts with a `role` and a `content`. By
            default it is the question as one user turn.
        data: The row's other fields, whole, for a grader to read. They must be JSON values.

    Example:
        tl.Problem("p1", "What is 6 x 7?", "42", metadata={"level": 1})
    """

    id: str
    question: str = ""
    answer: str = ""
    kind: str = "math"
    metadata: dict[str, Scalar] = field(default_factory=dict, hash=False)
    messages: list[Message] = field(default_factory=list, hash=False, repr=False, kw_only=True)
    data: dict[str, Any] = field(default_factory=dict, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", _OwnMessages(self._checked_messages()))
        check_kind(self.kind)
        for name in FIELDS:
            value = getattr(self, name)
            if not isinstance(value, str) or not (
                value.strip() or (name == "answer" and not KINDS[self.kind].needs_gold)
            ):
                raise InputError(f"Problem {self.id!r}: {name} must be text that is not empty, not {value!r}.")
        if type(self.data) is not dict or not all(type(k) is str and type(v) in _PLAIN for k, v in self.data.items()):
            try:  # so that a grader sees the same values in a sweep as in a run that was opened later
                object.__setattr__(self, "data", json.loads(json.dumps({**self.data})))
            except (TypeError, ValueError) as error:
                raise InputError(f"Problem {self.id!r}: data must be a dict of JSON values ({error}).") from None
        for key, value in self.metadata.items():
            if not isinstance(key, str) or key in FIELDS or not isinstance(value, Scalar):
                raise InputError(
                    f"Problem {self.id!r}: metadata {key!r} must be text, a number, a boolean or None, "
                    f"under a name other than {', '.join(FIELDS)}."
                )

    def _checked_messages(self) -> list[Message]:
        if isinstance(self.messages, _OwnMessages):
            return with_question(self.messages, self.question)
        if not len(self.messages):
            return [{"role": "user", "content": self.question}]
        try:
            conversation = read_conversation(self.messages)
        except ValueError as error:
            raise InputError(f"Problem {self.id!r}: the conversation {error}.", field="messages") from None
        if conversation.reply is not None or self.question not in ("", conversation.question):
            message = "messages must not end with the assistant's turn, and their last user turn is the question"
            raise InputError(f"Problem {self.id!r}: {message}.", field="messages")
        object.__setattr__(self, "question", conversation.question)
        return conversation.messages

    @property
    def is_conversation(self) -> bool:
        """Whether the model is given more than the question."""
        return len(self.messages) > 1

    @property
    def asked(self) -> str:
        """All that is asked, as one text. Two conversations that end alike differ in it."""
        return json.dumps(self.messages, sort_keys=True) if self.is_conversation else self.question

    def to_json(self) -> dict[str, Any]:
        """The arguments that make this problem again, without credentials, and without those that say nothing."""
        more = {"messages": self.messages if self.is_conversation else None, "data": without_credentials(self.data)}
        plain = {name: getattr(self, name) for name in FIELDS} | {"metadata": without_credentials(self.metadata)}
        return plain | {name: value for name, value in more.items() if value}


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

        If any problem is a conversation, a last column holds the `messages`.

        Example:
            data.to_frame()
        """
        import pandas as pd

        frame = pd.DataFrame([{name: getattr(p, name) for name in FIELDS} | p.metadata for p in self])
        return (
            frame.assign(messages=[list(p.messages) for p in self]) if any(p.is_conversation for p in self) else frame
        )

    def _contents(self) -> str:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(p.kind for p in self).items())
        return f"{kinds} problem{'s' if len(self) > 1 else ''}"

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}: {self._contents()}>"

    def _repr_html_(self) -> str:
        shown = self._problems[:_PREVIEW_ROWS]
        extra = list(dict.fromkeys(key for problem in shown for key in problem.metadata))
        columns: dict[str, list[Scalar]] = {"id": [p.id for p in shown], "question": [p.question for p in shown]}
        if any(p.is_conversation for p in shown):
            columns["turns"] = [len(p.messages) for p in shown]
        if any(p.answer for p in shown):
            columns["answer"] = [p.answer for p in shown]
        rows = [_html_row("th", [*columns, *extra])]
        rows += [
            _html_row("td", [*own, *map(p.metadata.get, extra)])
            for p, *own in zip(shown, *columns.values(), strict=True)
        ]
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
