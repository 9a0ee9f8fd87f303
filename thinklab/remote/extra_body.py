"""The fields that a user adds to every generating request. Only requests carry a credential among them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from thinklab.budgets.fields import Json
from thinklab.errors import InputError

HIDDEN = "***"
_CREDENTIAL_NAME = re.compile(
    r"(key|secret|password|passwd|credential|authorization|auth|signature|cookie|header|jwt)s?$|connection.?string"
    r"|(^|api|access|auth|bearer|session|refresh|id|hf|security)[-_]?token$",
    re.IGNORECASE,
)
_CREDENTIAL_TEXT = re.compile(r"^(Bearer|Basic) \S+$|^(sk-|hf_)[\w-]{8,}$|://\S*[@?]")


class ExtraBody:
    def __init__(self, fields: Any = None) -> None:
        wanted = "extra_body must be a dict of plain JSON values, such as {'provider': {'sort': 'price'}}"
        if not isinstance(fields, Mapping | None):
            raise InputError(wanted, "extra_body")
        try:
            self.fields: Json = json.loads(json.dumps(dict(fields or {}), allow_nan=False))
        except (TypeError, ValueError, RecursionError):
            raise InputError(wanted, "extra_body") from None
        self.secrets = list(_secrets(self.fields))

    def added_to(self, body: Json) -> Json:
        """Raises where one of the two would have to give way."""
        return _merged(body, self.fields, "")

    def shown(self, other_secrets: list[str]) -> Json:
        return _hidden(self.fields, [*self.secrets, *other_secrets])


def _merged(body: Json, extra: Json, parent: str) -> Json:
    merged = dict(body)
    for name, value in extra.items():
        if isinstance(value, dict) and isinstance(body.get(name), dict):
            value = _merged(body[name], value, f"{parent}{name}.")
        elif body.get(name, value) != value:
            raise InputError(
                f"extra_body sets {parent}{name}, and so does the request itself, to {json.dumps(body[name]):.60}: "
                "leave it out of extra_body",
                "extra_body",
            )
        merged[name] = value
    return merged


def _secrets(value: Any, named: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _secrets(inner, named or _CREDENTIAL_NAME.search(name) is not None)
    elif isinstance(value, list):
        for inner in value:
            yield from _secrets(inner, named)
    elif isinstance(value, str) and value and (named or _CREDENTIAL_TEXT.search(value)):
        yield value


def _hidden(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: _hidden(inner, secrets) for name, inner in value.items()}
    if isinstance(value, list):
        return [_hidden(inner, secrets) for inner in value]
    return HIDDEN if isinstance(value, str) and value in secrets else value
