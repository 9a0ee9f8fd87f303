"""Finds the outputs in whatever a server returned, whether that is one of a row's fields or the row itself."""

from typing import Any

from thinklab.logs.asked import role_of
from thinklab.logs.formats import chat, ollama, responses_api
from thinklab.logs.formats.base import Format, Row
from thinklab.logs.outputs import FAILED, Output, parsed, prompt_tokens_of

_OWN_SHAPES = (ollama, responses_api)


def is_response(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    own = any(shape.is_response(value) for shape in _OWN_SHAPES)
    return own or chat.holds_choices(value.get("choices")) or is_response(value.get("body"))


def outputs_of(value: Any) -> list[Output]:
    """The outputs in a text, a message, a conversation, a whole response, or a list of any of them."""
    if isinstance(value, str) and (is_response(saved := parsed(value)) or _is_conversation(saved)):
        value = saved
    if value is None or value == [] or (isinstance(value, float) and value != value):
        return [Output("")]
    if isinstance(value, str | int | float):
        return [Output(str(value))]
    if isinstance(value, list):
        return _of_list(value)
    if not isinstance(value, dict):
        raise ValueError(f"has an output that is no text: {value!r:.60}")
    if value.get("error") or value.get("object") == "error" or value.get("status_code") not in (None, 200):
        return [Output("", finish=FAILED)]
    if shape := next((shape for shape in _OWN_SHAPES if shape.is_response(value)), None):
        found = [shape.read(value)]
    elif inner := next((name for name in chat.INNER if name in value), None):
        found = outputs_of(value[inner])
    elif value.keys() & chat.MESSAGE_KEYS:
        found = [chat.read_message(value)]
    else:
        raise ValueError(f"has an output with none of choices, message, content and text among {list(value)[:8]}")
    finish, model, prompt = chat.read_finish(value), value.get("model"), prompt_tokens_of(value)
    return [
        one._replace(finish=one.finish or finish, model=one.model or model, prompt_tokens=one.prompt_tokens or prompt)
        for one in found
    ]


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(role_of(each) == "user" for each in value)


def _of_list(values: list[Any]) -> list[Output]:
    if _is_conversation(values):
        return outputs_of(values[-1] if role_of(values[-1]) == "assistant" else None)
    if responses_api.holds_items(values):
        return [responses_api.read({"output": values})]
    if all(isinstance(each, dict) for each in values):
        if all(map(ollama.is_response, values)) and not values[0]["done"]:
            whole = ollama.read(*values)
            return [whole._replace(model=values[0].get("model"), prompt_tokens=prompt_tokens_of(values[-1]))]
        if all("type" in each and "role" not in each for each in values):
            return [chat.read_message({"content": values})]
    return [output for each in values for output in outputs_of(each)]


def _read_row(row: dict[str, Any], own: tuple[str, ...]) -> Row:
    fields = {name: value for name, value in row.items() if name not in own}
    if isinstance(fields.get("instructions"), str):
        fields["system_prompt"] = fields.pop("instructions")
    return Row(fields, outputs=outputs_of(row))


OLLAMA = Format("Ollama", ollama.is_response, lambda row: _read_row(row, ollama.OWN_KEYS))
RESPONSES_API = Format(
    "the Responses API", responses_api.is_response, lambda row: _read_row(row, responses_api.OWN_KEYS)
)
