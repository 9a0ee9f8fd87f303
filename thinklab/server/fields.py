"""The fields of an HTTP request that `parse_request` does not know: OpenAI's and vLLM's."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import PydanticCustomError

from thinklab.budgets.checks import suggestion
from thinklab.budgets.request import FIELDS
from thinklab.errors import InputError

MAX_CHOICES = 256
AnyFields = TypeVar("AnyFields", bound=BaseModel)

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


def _empty(value: Any) -> None:
    if value:
        raise PydanticCustomError("unsupported", "This is not supported: leave it out")


_Empty = Annotated[None, BeforeValidator(_empty)]


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


class Message(_Fields):
    role: str
    content: list[_TextPart] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    # A client that sends an answer back as an earlier turn sends these too, empty.
    annotations: _Empty = None
    tool_calls: _Empty = None
    refusal: _Empty = None
    audio: _Empty = None
    function_call: _Empty = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(
            include={"role", "content", "name", "reasoning_content", "tool_call_id"}, exclude_none=True
        )
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        if self.role == "assistant":
            message.setdefault("content", "")
        return message | {"role": "system" if self.role == "developer" else self.role}


class _StreamOptions(_Fields):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(_Fields):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    return_token_ids: bool | None = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1)]


class CompletionBody(Body):
    prompt: str | list[Any]  # a text, token ids, or a list of either

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and all(isinstance(p, str | list) for p in self.prompt)
        return list(self.prompt) if several else [self.prompt]


class TokenizeBody(_Fields):
    model: str | None = None
    prompt: str
    add_special_tokens: Literal[False] | None = None


def checked(kind: type[AnyFields], body: dict[str, Any]) -> AnyFields:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        # A union has an error for each of its types, which is named in the place. The deepest place says most.
        found = [
            ([str(part) for part in each["loc"] if not str(part).startswith("list[") and part != "str"], each["msg"])
            for each in error.errors()
        ]
        place = max((place for place, _ in found), key=len)
        causes = ", or: ".join(message for at, message in found if at == place)
        raise InputError(f"{'.'.join(place)}: {causes}", next(iter(place), None)) from None


def split(kind: type[AnyFields], body: dict[str, Any]) -> tuple[AnyFields, dict[str, Any]]:
    """The endpoint's own fields, and those for `parse_request`. Neutral ones are checked and dropped."""
    own, rest = {}, {}
    for name, value in body.items():
        if name in NEUTRAL:
            _check_neutral(name, value)
        elif name in kind.model_fields:
            own[name] = value
        else:
            if name not in FIELDS and (hint := suggestion(name, kind.model_fields)).startswith("did you mean"):
                raise InputError(f"unknown field {name!r} in the request: {hint}", name)
            rest[name] = value
    return checked(kind, own), rest


def _check_neutral(name: str, value: Any) -> None:
    # To Python 0 equals False, but logprobs=0 asks for something.
    same = (value == neutral and isinstance(value, bool) == isinstance(neutral, bool) for neutral in NEUTRAL[name])
    if value is not None and not any(same):
        raise InputError(f"{name}={value!r} is not supported: {_ADVICE.get(name, 'leave it out')}", name)
