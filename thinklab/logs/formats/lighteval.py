"""The details that lighteval writes with `--save-details`. They do not say why an output ended."""

from itertools import zip_longest
from typing import Any

from thinklab.logs.formats.base import Format, Row, scores, with_golds
from thinklab.logs.outputs import Output

_NO_TEXT = "holds likelihoods, not generated text. Run a task with a generative metric"


def _listed(value: Any) -> list[Any]:
    """A value, a list of them or a list of lists, as one list."""
    return [each for part in value for each in _listed(part)] if isinstance(value, list) else [value]


def _recognises(row: dict[str, Any]) -> bool:
    return isinstance(row.get("doc"), dict) and isinstance(row.get("model_response"), dict)


def _read(row: dict[str, Any]) -> Row:
    doc, response = row["doc"], row["model_response"]
    texts = response.get("text") or []  # `text_post_processed` has lost the thinking
    if not texts and response.get("logprobs"):
        raise ValueError(_NO_TEXT)
    pairs = zip_longest(texts or [""], response.get("reasonings") or [])
    outputs = [Output(text or "", thinking or None) for text, thinking in pairs]
    roles = {"question": doc["query"], "prompt": response.get("input"), "id": doc.get("id"), "model": None}
    fields = (doc.get("specific") or {}) | {"task": doc.get("task_name")} | scores(row.get("metric"))
    places = [at for at in _listed(doc.get("gold_index")) if at is not None and doc.get("choices")]
    return with_golds(Row(fields, roles, outputs), _listed([doc["choices"][at] for at in places]))


def _recognises_flat(row: dict[str, Any]) -> bool:
    return row.keys() >= {"example", "full_prompt", "predictions", "gold"}


def _read_flat(row: dict[str, Any]) -> Row:
    """Earlier versions, such as 0.8, have a column for each field."""
    texts = _listed(row["predictions"])
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(_NO_TEXT)
    roles = {"question": row["example"], "prompt": row["full_prompt"], "id": None, "model": None}
    fields = (row.get("specifics") or {}) | scores(row.get("metrics"))
    return with_golds(Row(fields, roles, [Output(text) for text in texts or [""]]), _listed(row["gold"]))


LIGHTEVAL = Format("lighteval", _recognises, _read)
FLAT_LIGHTEVAL = Format("lighteval", _recognises_flat, _read_flat)
