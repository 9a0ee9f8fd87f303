"""The fields of a request, as nested objects or under dotted names."""

from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]


def nested(values: Mapping[str, Any]) -> Json:
    """`{"a.b": 1}` as `{"a": {"b": 1}}`."""
    result: Json = {}
    for name, value in values.items():
        *parents, last = name.split(".")
        inner = result
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = value
    return result


def dotted(values: Mapping[str, Any]) -> Json:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: Json = {}
    for name, value in values.items():
        inner = dotted(value) if isinstance(value, Mapping) else {}
        flat |= {f"{name}.{key}": each for key, each in inner.items()} or {name: value}
    return flat


def without(request: Mapping[str, Any], fields: Mapping[str, Any]) -> Json | None:
    """What is left of a request that has these very fields. None for any other."""
    has = all(name in request and request[name] == value for name, value in fields.items())
    return {name: value for name, value in request.items() if name not in fields} if has else None
