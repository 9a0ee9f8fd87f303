"""evalscope's `predictions`, which say why each output ended, and its `reviews`, which have the golds."""

import json
from typing import Any

from thinklab.datasets.tables import SourceRow
from thinklab.logs.asked import role_of
from thinklab.logs.formats.base import Format, Row, scores, with_golds
from thinklab.logs.formats.servers import outputs_of

Log = tuple[str, list[SourceRow]]


def _is_prediction(row: dict[str, Any]) -> bool:
    return row.keys() >= {"index", "model_output", "messages"} and isinstance(row["model_output"], dict | None)


def _is_review(row: dict[str, Any]) -> bool:
    return "index" in row and isinstance(row.get("sample_score"), dict)


def joined(logs: list[Log]) -> list[Log]:
    """Where both files are given, each review joins its prediction, and is no further sample."""

    def identity(row: dict[str, Any]) -> str:
        return json.dumps([row["index"], row.get("messages")], sort_keys=True, default=str)

    predicted = {identity(row) for _, rows in logs for _, row in rows if _is_prediction(row)}
    reviews = {identity(row): row for _, rows in logs for _, row in rows if predicted and _is_review(row)}

    def join(rows: list[SourceRow]) -> list[SourceRow]:
        return [
            (place, reviews.get(identity(row), {}) | row if _is_prediction(row) else row)
            for place, row in rows
            if _is_prediction(row) or not (_is_review(row) and identity(row) in predicted)
        ]

    return [(name, kept) for name, rows in logs if (kept := join(rows))] if reviews else logs


def _read(row: dict[str, Any]) -> Row:
    review, messages = row.get("sample_score") or {}, row.get("messages") or []
    score = review.get("score") or {}
    answered = messages and role_of(messages[-1]) == "assistant"
    outputs = outputs_of(row.get("model_output") or (messages[-1] if answered else score.get("prediction")))
    roles = {"question": None, "prompt": messages or row.get("input"), "id": review.get("group_id", row["index"])}
    fields = (row.get("metadata") or review.get("sample_metadata") or {}) | scores(score.get("value"))
    # The prompt lists the options already, and a benchmark's metadata may have them in another order.
    fields = {name: value for name, value in fields.items() if name not in ("choices", "options")}
    found = Row(fields, roles | {"model": row.get("model")}, outputs)
    return with_golds(found, row["target"]) if "target" in row else found


EVALSCOPE = Format("evalscope", lambda row: _is_prediction(row) or _is_review(row), _read)
