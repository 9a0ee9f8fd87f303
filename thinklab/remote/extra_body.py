"""The fields that a user adds to every generating request. Only requests carry a credential among them."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from thinklab.budgets.fields import Json, dotted
from thinklab.budgets.services import SWITCHES, is_budget, is_level
from thinklab.datasets.credentials import without_credentials
from thinklab.errors import InputError

HIDDEN = "***"

# Patterns for the fields that are refused, each with what to do instead.
_NEVER = {
    "model": "give it to connect as model=",
    "messages|prompt|input_ids": "the problems, prompt= and system= make the prompt",
    "max_(completion_|new_|output_)?tokens|n_predict|num_predict": "give it to the sweep as max_tokens=",
    "(sampling_)?seed": "give it to the sweep as seed=",
    "n|best_of": "give it to the sweep as samples=",
    "logprobs": "give it to the sweep as logprobs=True",
    "stop|stop_token_ids|ignore_eos|stream|echo|raw": "the outputs could not be measured, so leave it out",
}
_NOT_WITH_TOKENIZER = {
    "temperature|top_[kp]|min_p|(presence|repetition|repeat)_penalty": "give it to the sweep",
    r"chat_template_kwargs\..*": "give chat_template_kwargs= to the sweep",
    "chat_template": "give it to connect as chat_template=",
    "response_max_tokens": "give it to the sweep as response=",
    "rule": "give it to the sweep as rules=",
}
# These act on a whole chat request, and would be dropped, or begin anew in each fork.
_NOT_WITH_FORKS = r"tools|documents|min_tokens|grammar|((response_)?format|json_schema|guided_|structured_outputs).*"
_OF_THINKING = re.compile(r"think|reason|\beffort", re.IGNORECASE)
_OPTIONS = r"((options|sampling_params)\.)?"  # where Ollama and SGLang take them


class ExtraBody:
    def __init__(self, fields: Any = None) -> None:
        wanted = "extra_body must be a dict of plain JSON values, such as {'provider': {'sort': 'price'}}"
        if not isinstance(fields, Mapping | None):
            raise InputError(wanted, "extra_body")
        try:
            self.fields: Json = json.loads(json.dumps(dict(fields or {}), allow_nan=False))
        except (TypeError, ValueError, RecursionError):
            raise InputError(wanted, "extra_body") from None
        self.secrets = list(Counter(_leaves(self.fields)) - Counter(_leaves(without_credentials(self.fields))))
        self.flat = dotted(self.fields)
        # Those that may decide the thinking, which a field such as log_level does not.
        self.thinking = {name: value for name, value in self.flat.items() if _OF_THINKING.search(name)}
        for name in self.fields:
            if "." in name:
                raise InputError(f"extra_body is sent as it is, so write {name} as nested dicts", "extra_body")
        for pattern, cure in _NEVER.items():
            self.refuse(pattern, cure)

    def refuse(self, pattern: str, cure: str) -> None:
        for name in self.flat:
            if re.fullmatch(f"{_OPTIONS}({pattern})", name):
                raise refusal(name, cure)

    def check_with_tokenizer(self) -> None:
        """There thinklab writes the prompt and the sampling itself, and must know all that decides the thinking."""
        for pattern, cure in _NOT_WITH_TOKENIZER.items():
            self.refuse(pattern, cure)
        for name in self.thinking:
            if is_budget(name) or is_level(name) or name in SWITCHES:
                raise refusal(name, "the sweep sets the thinking, with thinking= and rules=")

    def check_with_forks(self) -> None:
        self.refuse(_NOT_WITH_FORKS, "it needs whole chat requests, so connect with chat_only=True")

    def added_to(self, body: Json) -> Json:
        """Raises where the two differ in a field. Only a thinking switch gives way, to a request that is off."""
        return _merged(body, self.fields, "")

    def left_out_of(self, request: Json) -> Json:
        """A recommended request without these fields, which are added again when it is sent."""
        return _without(request, self.fields)

    def shown(self, redact: Callable[[str], str]) -> Json:
        """`redact` hides the connection's other secrets too, which a text here may quote."""

        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: hidden(inner) for name, inner in value.items()}
            if isinstance(value, list):
                return list(map(hidden, value))
            return HIDDEN if any(text in self.secrets or redact(text) != text for text in _leaves(value)) else value

        return hidden(self.fields)


def refusal(name: str, cure: str) -> InputError:
    return InputError(f"extra_body cannot set {name}: {cure}", "extra_body")


def _merged(body: Json, extra: Json, parent: str) -> Json:
    merged = dict(body)
    for name, value in extra.items():
        if name not in body:
            merged[name] = value
        elif isinstance(value, dict) and isinstance(body[name], dict):
            merged[name] = _merged(body[name], value, f"{parent}{name}.")
        elif body[name] != value and (parent + name, body[name]) not in SWITCHES.items():
            raise refusal(parent + name, f"the request itself has {json.dumps(body[name]):.60} there, so leave it out")
    return merged


def _without(request: Json, extra: Json) -> Json:
    rest = {}
    for name, value in request.items():
        if name not in extra:
            rest[name] = value
        elif isinstance(value, dict) and isinstance(extra[name], dict):
            if inner := _without(value, extra[name]):
                rest[name] = inner
        elif value != extra[name] and HIDDEN not in str(value):
            rest[name] = value
    return rest


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    elif not isinstance(value, bool | None):
        yield str(value)
