"""What the reader of a tool's log makes of one row."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from thinklab.datasets.tables import is_blank
from thinklab.grading.kinds import OTHER_GOLDS
from thinklab.logs.outputs import Output


class Row(NamedTuple):
    """Each role that the format does not settle, such as the question, is looked for by name among `fields`."""

    fields: dict[str, Any]  # those that serve no role become the problem's data, or columns of the samples
    roles: Mapping[str, Any] = {}  # "question", "prompt", "answer", "id" or "model". None is "the log has none"
    outputs: list[Output] | None = None
    max_tokens: int | None = None


class Format(NamedTuple):
    name: str
    recognises: Callable[[dict[str, Any]], bool]
    read: Callable[[dict[str, Any]], Row]


def with_golds(row: Row, target: Any) -> Row:
    """Tools list the letters of an answer that has several, and also texts of which any one is right."""
    golds = [gold for gold in (target if isinstance(target, list) else [target]) if not is_blank(gold)]
    if len(golds) > 1 and all(re.fullmatch(r" ?[A-J]", str(gold)) for gold in golds):
        golds = [",".join(golds)]
    fields = row.fields | ({OTHER_GOLDS: golds[1:]} if golds[1:] else {})
    return row._replace(fields=fields, roles={**row.roles, "answer": golds[0] if golds else None})


def scores(values: Any) -> dict[str, Any]:
    """A tool's own scores, under names that nothing else has."""
    return {f"score_{name}": value for name, value in values.items()} if isinstance(values, dict) else {}
