"""The fields of an HTTP request that `parse_request` does not know: OpenAI's, FastDeploy's and vLLM's."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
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
    "bad_words": ([],),
    "bad_words_token_ids": ([],),
    "best_of": (1,),
    "chat_template": ("",),
    "collect_metrics": (False,),
    "completion_token_ids": ([],),
    "continue_final_message": (False,),
    "disable_chat_template": (False,),
    "disaggregate_info": ({},),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": ([],),
    "guided_grammar": ("",),
    "guided_json": ("", {}),
    "guided_regex": ("",),
    "ignore_eos": (False,),
    "include_draft_logprobs": (False,),
    "include_logprobs_decode_token": (True, False),
    "include_stop_str_in_output": (False,),
    "logit_bias": ({},),
    "max_streaming_response_tokens": (),
    "metadata": ({},),
    "min_tokens": (0,),
    "mm_hashes": ([],),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "prediction": (),
    "prompt_cache_key": (),
    "prompt_logprobs": (),
    "prompt_token_ids": ([],),
    "response_format": ({"type": "text"},),
    "safety_identifier": (),
    "separate_reasoning": (True,),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "structural_tag": ("",),
    "suffix": ("", {}),
    "temp_scaled_logprobs": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "top_p_normalized_logprobs": (False,),
    "trace_context": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_MOST_KEYS = 64
ONLY_DRAWN = "thinklab keeps the log-probability of the drawn token alone, and of no alternative"
_UNION_TYPES = ("str", "bool", "constrained-int")


def _empty(value: Any) -> None:
    if value:
        raise PydanticCustomError("unsupported", "This is not supported: leave it out")


_Empty = Annotated[None, BeforeValidator(_empty)]


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _few_keys(cls, value: Any) -> Any:
        """Each unknown key would get an error of its own, and so would each bad item of a list without `fail_fast`."""
        if isinstance(value, dict) and len(value) > _MOST_KEYS:
            raise PydanticCustomError("too_long", "There are far more fields than are known here")
        return value


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


class Message(_Fields):
    role: str
    content: Annotated[list[_TextPart], Field(fail_fast=True)] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    # A client that sends an answer back as an earlier turn sends these too, empty.
    annotations: _Empty = None
    tool_calls: _Empty = None
    refusal: _Empty = None
    audio: _Empty = None
    function_call: _Empty = None
    # FastDeploy's record of an answer, which is no part of a prompt.
    prompt_token_ids: Any = None
    completion_token_ids: Any = None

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
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(_Fields):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    request_id: str | None = None
    return_token_ids: bool | None = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    logprobs: bool | None = None


class CompletionBody(Body):
    prompt: str | list[Any]  # a text, token ids, or a list of either
    prefix_tokens: Annotated[int, Field(ge=0)] | None = None  # the prompt's last tokens that are penalised as output
    logprobs: Annotated[int, Field(ge=0)] | bool | None = None  # how many alternatives; 0 asks for the drawn token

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
            ([str(part) for part in each["loc"] if "[" not in str(part) and part not in _UNION_TYPES], each["msg"])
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
    # To Python 0 equals False, but echo=0 is no boolean, and top_logprobs=False no number.
    same = (value == neutral and isinstance(value, bool) == isinstance(neutral, bool) for neutral in NEUTRAL[name])
    if value is not None and not any(same):
        why = f", since {ONLY_DRAWN}" if name == "top_logprobs" else ""
        raise InputError(f"{name}={value!r} is not supported{why}: leave it out", name)
