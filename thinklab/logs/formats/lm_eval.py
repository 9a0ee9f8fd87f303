"""The rows that lm-eval writes with `--log_samples`."""

from typing import Any

from thinklab.datasets.tables import SourceRow
from thinklab.logs.formats.base import Format, Row
from thinklab.logs.formats.servers import outputs_of

_OWN_KEYS = ("doc", "resps", "target", "arguments", "filtered_resps", "filter", "metrics")
_HASHES = ("doc_hash", "prompt_hash", "target_hash")
_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


def _recognises(row: dict[str, Any]) -> bool:
    return "resps" in row and isinstance(row.get("doc"), dict)


def without_repeats(rows: list[SourceRow]) -> list[SourceRow]:
    """lm-eval writes each row again for each of a task's filters."""
    return [
        (place, row) for place, row in rows if not _recognises(row) or row.get("filter") == rows[0][1].get("filter")
    ]


def _read(row: dict[str, Any]) -> Row:
    arguments = row.get("arguments") or [[]]  # lists in older versions, and mappings now
    first = next(iter(arguments.values() if isinstance(arguments, dict) else arguments))
    given: list[Any] = [first[name] for name in sorted(first)] if isinstance(first, dict) else list(first)
    prompt, options = next(iter(given), None), given[1] if given[1:] else {}
    if isinstance(options, str):
        raise ValueError("holds likelihoods, not generated text. Run a task whose output_type is generate_until")
    limit = next((options[name] for name in _LIMITS if options and isinstance(options.get(name), int)), None)
    own = {name: value for name, value in row.items() if name not in (*_OWN_KEYS, *_HASHES)}
    fields = own | {name: value for name, value in row["doc"].items() if name not in own}
    return Row(fields, {"prompt": prompt, "answer": row.get("target"), "model": None}, outputs_of(row["resps"]), limit)


LM_EVAL = Format("lm-eval", _recognises, _read)
