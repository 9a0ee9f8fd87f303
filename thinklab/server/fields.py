"""The fields of an HTTP request that `parse_request` does not know: OpenAI's and vLLM's."""

import difflib
from collections.abc import Iterable
from typing import Any

from thinklab.budgets.checks import known_fields
from thinklab.budgets.request import FIELDS
from thinklab.chat.template import Messages
from thinklab.errors import InputError

# What thinklab cannot do, with the values that ask for nothing. So does null.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "audio": (),
    "best_of": (1,),
    "continue_final_message": (False,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "metadata": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "prediction": (),
    "presence_penalty": (0,),
    "prompt_cache_key": (),
    "reasoning_effort": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "safety_identifier": (),
    "service_tier": ("auto", "default"),
    "skip_special_tokens": (False,),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_ADVICE = {"reasoning_effort": "give the budget in tokens, as reasoning_max_tokens"}
# A client that sends an answer back as an earlier turn sends these too, empty.
_EMPTY_IN_A_MESSAGE = ("annotations", "audio", "function_call", "refusal", "tool_calls")
_TEXT_IN_A_MESSAGE = ("name", "reasoning_content", "tool_call_id")


def generation_fields(body: dict[str, Any], own: Iterable[str]) -> dict[str, Any]:
    """What is left for `parse_request`, once the endpoint's `own` fields and the neutral ones are taken out."""
    own, rest = list(own), {}
    for name, value in body.items():
        if name in NEUTRAL:
            check_neutral(name, value)
        elif name not in own:
            if name not in FIELDS and difflib.get_close_matches(name, own, cutoff=0.75):
                known_fields("the request", {name: value}, [*own, *FIELDS])
            rest[name] = value
    return rest


def check_neutral(name: str, value: Any) -> None:
    # To Python 0 equals False, but logprobs=0 asks for something.
    same = (value == neutral and isinstance(value, bool) == isinstance(neutral, bool) for neutral in NEUTRAL[name])
    if value is not None and not any(same):
        raise InputError(f"{name}={value!r} is not supported: {_ADVICE.get(name, 'leave it out')}", name)


def flag(name: str, value: Any) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}", name)
    return bool(value)


def wants_usage(options: Any, *, streams: bool) -> bool:
    """Reads `stream_options`."""
    if options is None:
        return False
    options = known_fields("stream_options", options, ("include_usage", "include_obfuscation"))
    if flag("include_obfuscation", options.get("include_obfuscation")):
        raise InputError("include_obfuscation is not supported: leave it out", "include_obfuscation")
    if not streams:
        raise InputError("stream_options applies only to a stream: set stream to true, or drop it", "stream_options")
    return flag("include_usage", options.get("include_usage"))


def chat_messages(messages: Any) -> Messages:
    """OpenAI's messages as a chat template takes them."""
    if not isinstance(messages, list) or not messages:
        raise InputError(f"messages must be a list of one message or more, not {messages!r}", "messages")
    try:
        return [_message(f"messages[{number}]", message) for number, message in enumerate(messages)]
    except InputError as error:
        raise InputError(str(error), "messages") from None


def _message(where: str, given: Any) -> dict[str, Any]:
    given = known_fields(where, given, ("role", "content", *_TEXT_IN_A_MESSAGE, *_EMPTY_IN_A_MESSAGE))
    for name in _EMPTY_IN_A_MESSAGE:
        if given.pop(name, None):
            raise InputError(f"{where}.{name} is not supported: leave it out")
    message = {name: value for name, value in given.items() if value is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    if isinstance(parts := message.get("content"), list):
        message["content"] = "\n".join(_text_part(f"{where}.content[{i}]", part) for i, part in enumerate(parts))
    for name in ("role", "content", *message):
        if not isinstance(message.get(name), str):
            raise InputError(f"{where}.{name} must be text, not {message.get(name)!r}")
    return message


def _text_part(where: str, part: Any) -> str:
    if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise InputError(f'{where} must be {{"type": "text", "text": "..."}}: the model reads only text')
    return known_fields(where, part, ("type", "text"))["text"]


def prompt_batch(prompt: Any) -> list[Any]:
    """The prompts of a completion request, each a text or a list that should hold token ids."""
    if isinstance(prompt, list) and prompt and all(isinstance(item, str | list) for item in prompt):
        return prompt
    if isinstance(prompt, str | list):
        return [prompt]
    raise InputError(f"prompt must be a text, a list of token ids, or a list of either, not {prompt!r}", "prompt")
