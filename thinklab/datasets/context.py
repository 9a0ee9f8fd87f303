"""The columns that belong with a question: its passage, its system prompt and its earlier turns."""

import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from thinklab.datasets.columns import SOLUTIONS, Table
from thinklab.datasets.conversations import Message, is_conversation, read_conversation, read_messages
from thinklab.datasets.credentials import without_credentials
from thinklab.datasets.tables import Column, candidates, is_blank, key
from thinklab.datasets.values import MAX_METADATA_CHARACTERS, as_text
from thinklab.errors import InputError, ThinklabWarning

_PASSAGES = re.compile(
    r"instructions?|(?:problem|question)?(?:body|context)|contexts|(?:reading)?passages?|paragraphs?|story|article"
    r"|documents?|background|scenario|narrative|premises?|stimulus|材料|文章|背景"
)
_SYSTEM = ("system", "systemprompt", "systemmessage", "systeminstruction")
_HISTORY = ("history", "chathistory", "conversationhistory")
_FOR_GRADERS = re.compile(r".*(?:solution|rationale|explanation|reasoning|rubric)s?|tests?|test(?:list|cases|code)")
# Eight words, a shorter sentence, or as much in a script without spaces.
_WORDY = re.compile(r"(?:\S+\s+){7}\S|(?:\S+\s+){3,}\S*[.!?]\Z|.*[\u3040-\u9fff].{10}.*[。！？]", re.DOTALL)


def _has_sentences(table: Table, column: str) -> bool:
    """A column called "context" or "system" may as well hold a category, such as "billing"."""
    texts = (_text_of(row.get(column)) for _, row in table.rows)
    return any(len(text.split()) > 2 or re.search(r"\w[.!?:]$|[^\x00-\u024f]{6}", text) for text in texts)


def _text_of(value: Any) -> str:
    """All the text in a value, such as a list of paragraphs with their titles."""
    if isinstance(value, list | dict):
        return "\n\n".join(filter(None, map(_text_of, value.values() if isinstance(value, dict) else value)))
    return value.strip() if isinstance(value, str) else ""


def passage_columns(table: Table, spare: Sequence[str], given: Sequence[Column] | None) -> list[str]:
    if given is not None:
        return [table.find("context", column, table.names) for column in given]
    found = [name for name in spare if _PASSAGES.fullmatch(key(name)) and _has_sentences(table, name)]
    for name in found:
        if empty := [place for place, row in table.rows if is_blank(row.get(name))]:
            message = (
                f"{table.name}: {name!r} is empty in {len(empty):,} of {len(table.rows):,} rows, first at {empty[0]}, "
                f"so those questions stand alone. If that is meant, give context={found!r}."
            )
            warnings.warn(message, ThinklabWarning, stacklevel=2)
    return sorted(found, key=lambda name: not key(name).startswith("instruction"))


def reading_text(table: Table, spare: Sequence[str], question: str) -> list[str]:
    """The column "text" of multiple-choice rows, as in LogiQA 2.0. One that holds the question may hold its answer."""
    return [
        name
        for name in spare
        if key(name) == "text"
        and _has_sentences(table, name)
        and not any(_text_of(row.get(question)) in _text_of(row.get(name)) for _, row in table.rows)
    ]


def with_passages(question: str, row: dict[str, Any], columns: Sequence[str]) -> str:
    """Return the question after those of its passages that it does not hold already."""
    values = [row.get(column) for column in columns]
    texts = [_text_of(value) or as_text(value) for value in values if not is_blank(value) and value != []]
    folded = " ".join(question.split())
    return "\n\n".join([*(text for text in texts if " ".join(text.split()) not in folded), question]).strip("\n")


def turn_columns(table: Table, spare: Sequence[str]) -> list[str]:
    """The column of the system prompts, and then that of the earlier turns."""
    system = [name for name in spare if key(name) in _SYSTEM and (key(name) != "system" or _has_sentences(table, name))]
    history = [
        name
        for name in spare
        if key(name) in _HISTORY and any(_is_pairs(value) or is_conversation(value) for value in table.values(name))
    ]
    return [*system[:1], *history[:1]]


def with_turns(messages: list[Message], row: dict[str, Any], columns: Sequence[str]) -> list[Message]:
    """Return the messages after the turns that the row has in other columns."""
    for column in reversed(columns):
        if is_blank(value := row.get(column)) or value in ([], "[]"):
            continue
        if key(column) in _SYSTEM:
            system = {"role": "system", "content": _text_of(value) or as_text(value)}
            if messages[0]["role"] == "system" and messages[0]["content"].strip() != system["content"]:
                raise ValueError(f"has a system turn, and another in the column {column!r}. Remove one")
            messages = messages if messages[0]["role"] == "system" else [system, *messages]
        else:
            messages = [*read_messages(_of_pairs(value) if _is_pairs(value) else value), *messages]
    return messages


def _is_pairs(value: Any) -> bool:
    return isinstance(value, list) and value != [] and all(isinstance(each, list) and len(each) == 2 for each in value)


def _of_pairs(pairs: Any) -> list[Message]:
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _repeats(conversation: Any, asked: str) -> bool:
    with suppress(ValueError):
        return all(turn["content"] in asked for turn in read_conversation(conversation).messages)
    return is_blank(conversation)


def refuse_unused_text(table: Table, spare: Collection[str], passages: Sequence[str], asked: Sequence[str]) -> None:
    """A question may be unanswerable without a text that stands beside it, and no figure would show that."""
    unused = []
    for name in spare:
        last = name.rpartition(".")[2]
        if key(last) in SOLUTIONS or _FOR_GRADERS.fullmatch(key(last)) or candidates("answer", [last]):
            continue
        if not {str, list} & set(map(type, table.values(name))):
            continue
        if any(map(is_conversation, table.values(name))):
            texts = [
                str(value) for value, own in zip(table.values(name), asked, strict=True) if not _repeats(value, own)
            ]
        else:
            texts = [
                text
                for value, own in zip(table.values(name), asked, strict=True)
                if (text := _text_of(value)) not in own
            ]
        texts = [text for text in texts if without_credentials({name: text})]
        wordy = 2 * sum(bool(_WORDY.match(text[:MAX_METADATA_CHARACTERS])) for text in set(texts)) > len(asked)
        if wordy or any(len(text) > MAX_METADATA_CHARACTERS for text in texts):
            unused.append(name)
    if unused:
        raise InputError(
            f"{table.name}: the long text in {', '.join(map(repr, unused))} would be left out of the prompts. If the "
            f"questions need it, load them with context={[*passages, *unused]!r}. If not, give "
            f"context={list(passages)!r} (--context {','.join(passages)!r}), which keeps it in problem.data.",
            "context",
        )
