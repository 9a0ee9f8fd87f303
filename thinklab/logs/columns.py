"""Tells which of a log's columns hold the question, the gold, the output and so on."""

from collections.abc import Collection
from typing import Any, NamedTuple

from thinklab.datasets.tables import SourceRow, candidates, is_blank, key
from thinklab.errors import InputError
from thinklab.logs.formats.chat import holds_choices

# Tiers of usual names, as in datasets.tables. In a log, "answer" beside "gold" is the model's, and "prompt" beside
# "question" is the question with its instructions.
_NAMES = {
    "output": (
        "output outputs modeloutput modeloutputs response responses modelresponse completion completions resps",
        "generation generations generatedtext trace choices content message reply",
        "prediction messages text conversation conversations",
    ),
    "reasoning": ("reasoningcontent reasoning", "thinking thinkingcontent thought thoughts"),
    "answer": (
        "gold goldanswer groundtruth correctanswer expectedanswer referenceanswer target gt",
        "answer expected reference answerkey finalanswer",
        "label solution",
    ),
    "question": ("question problem", "questiontext problemtext query 问题 题目"),
    "prompt": ("prompt input messages request instruction conversation conversations",),
    "id": ("problemid questionid docid customid", "id uniqueid uid qid taskid"),
    "finish": ("finishreason finishreasons", "stopreason donereason"),
    "model": ("model modelname modelid",),
}
_CONVERSATIONS = ("messages", "conversation", "conversations")  # one column may hold both the prompt and the output
_NESTS = ("doc", "metadata")


class Columns(NamedTuple):
    """The columns that the caller named. A dot reaches into a nested object."""

    question: str | None = None
    answer: str | None = None
    id: str | None = None
    output: str | None = None
    reasoning: str | None = None


def flatten(row: dict[str, Any]) -> dict[str, Any]:
    """The row, with the fields of the problem that it carries brought to the top."""
    flat = dict(row)
    for nest in _NESTS:
        if isinstance(flat.get(nest), dict):
            flat |= {name: value for name, value in flat[nest].items() if name not in flat}
    return flat


def value_at(row: Any, column: str | None) -> Any:
    if column is None or not isinstance(row, dict):
        return None
    outer, dot, inner = column.partition(".")
    return row[column] if column in row else value_at(row.get(outer), inner) if dot else None


def find_columns(
    file: str, rows: list[SourceRow], originals: list[dict[str, Any]], given: Columns, settled: Collection[str]
) -> dict[str, list[str]]:
    """Each role's columns: one, or its several spellings where files were joined.

    `rows` are flat. A role that the log's format has `settled` is left out, unless the caller named a column for it.
    """
    filled = list(dict.fromkeys(name for _, row in rows for name, value in row.items() if not is_blank(value)))
    known = list(dict.fromkeys(name for _, row in rows for name in row))
    listed = ", ".join(repr(name[:40]) for name in known[:30])
    found: dict[str, list[str]] = {}
    for role, column in given._asdict().items():
        if column is not None:
            nested = any(value_at(row, column) is not None for row in originals)
            found[role] = [column] if nested else candidates(role, known, column)
            if not found[role] and any(value_at(row, column) is not None for _, row in rows):
                found[role] = [column]
            if not found[role]:
                raise InputError(f"{file}: there is no column {column!r} among {listed}", role)
    options = [] if any(holds_choices(row.get("choices")) for _, row in rows) else ["choices"]
    # "thinking": true and "reasoning": {"effort": "low"} are settings of the request, and the "reasoning" among a
    # problem's own fields is its reference solution.
    no_thinking = [name for name in known if not any(_is_prose(row.get(name)) for _, row in rows)]
    no_thinking += [] if any("reasoning" in row for row in originals) else ["reasoning"]
    for role in (role for role in _NAMES if role not in found and role not in settled):
        taken = [name for names in found.values() for name in names if key(name) not in _CONVERSATIONS] + options
        taken += no_thinking if role == "reasoning" else []
        tiers = (
            [name for name in among if key(name) in tier.split() and name not in taken]
            for among in ((filled, known) if role == "output" else (filled,))
            for tier in _NAMES[role]
        )
        found[role] = next(filter(None, tiers), [])
        if role in Columns._fields and role != "id":
            _refuse_ambiguity(file, rows, role, found[role])
    if found.get("output") == []:
        raise InputError(f"{file}: no column of outputs was recognised among {listed}. Name it with output=", "output")
    return found


def _is_prose(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_prose, value))
    return isinstance(value, str) and not (value.isascii() and value.isalnum()) and not is_blank(value)


def _refuse_ambiguity(file: str, rows: list[SourceRow], role: str, names: list[str]) -> None:
    for place, row in rows if len(names) > 1 else ():
        if len({str(row[name]) for name in names if not is_blank(row.get(name))}) > 1:
            raise InputError(
                f"{file}, {place}: the {role} is ambiguous, since the columns {names[0]!r} and {names[1]!r} differ. "
                f"Choose one, as in {role}={names[0]!r}",
                role,
            )
