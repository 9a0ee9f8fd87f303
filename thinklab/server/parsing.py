"""From a request's body to the sequences that answer it."""

import difflib
import json
import secrets
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from thinklab.chat.markers import PromptState
from thinklab.core.checks import token_ids
from thinklab.core.fields import Json
from thinklab.core.sampling import checked_seed
from thinklab.engine.model import Model
from thinklab.engine.probing import sequence_of
from thinklab.engine.sequence import Sequence
from thinklab.errors import InputError
from thinklab.models.prompts import Chat
from thinklab.notes import Note, collected, warn
from thinklab.rules.policy import LogitBias
from thinklab.rules.request import BUDGET_FIELDS, FIELDS, Request
from thinklab.server.text import StopToken

MAX_CHOICES = 256
MAX_STOPS = 32  # these two bound the search that every step of the shared batch waits for
MAX_STOP_LENGTH = 256
MAX_OPTION_LENGTH = 2**17  # characters of JSON, in a field that is no part of the prompt
_MOST_KEYS = 64
_ONLY_DRAWN = "thinklab keeps the log-probability of the drawn token alone, and of no alternative"
_UNION_TYPES = ("str", "bool", "constrained-int")
AnyFields = TypeVar("AnyFields", bound=BaseModel)

# Fields of OpenAI, FastDeploy and vLLM for what thinklab cannot do. They may be null, empty, false or 0.
_UNSUPPORTED = """
    add_special_tokens audio bad_words bad_words_token_ids chat_template collect_metrics completion_token_ids
    continue_final_message disable_chat_template disaggregate_info echo functions guided_choice guided_grammar
    guided_json guided_regex ignore_eos include_draft_logprobs include_stop_str_in_output metadata min_tokens
    mm_hashes prediction prompt_cache_key prompt_token_ids safety_identifier store structural_tag suffix
    temp_scaled_logprobs top_logprobs top_p_normalized_logprobs trace_context
""".split()  # noqa: SIM905
# These may be null, or one of the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "include_logprobs_decode_token": (True, False),
    "max_streaming_response_tokens": (),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "separate_reasoning": (True,),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
    "web_search_options": (),
} | dict.fromkeys(_UNSUPPORTED, (False, "", [], {}))


def _empty(value: Any) -> None:
    if value:
        raise PydanticCustomError("unsupported", "This is not supported: leave it out")


_Empty = Annotated[None, BeforeValidator(_empty)]
_TokenId = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,9})$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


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
    tool_calls: Annotated[list[Json], Field(fail_fast=True)] | Literal[""] | None = None
    # A client that sends an answer back as an earlier turn sends these too, empty.
    annotations: _Empty = None
    refusal: _Empty = None
    audio: _Empty = None
    function_call: _Empty = None
    # FastDeploy's record of an answer, which is no part of a prompt.
    prompt_token_ids: Any = None
    completion_token_ids: Any = None

    def for_template(self) -> Json:
        message = self.model_dump(
            include={"role", "content", "name", "reasoning_content", "tool_call_id"}, exclude_none=True
        )
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        if self.role == "assistant":
            message.setdefault("content", "")
        return message | {"role": "system" if self.role == "developer" else self.role}


class _StreamOptions(_Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(_Fields):
    logit_bias: Annotated[dict[_TokenId, _Bias] | None, BeforeValidator(lambda value: value or None)] = None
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

    @property
    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]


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


def checked(kind: type[AnyFields], body: Json) -> AnyFields:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        # A union has an error for each of its types, which is named in the place. The deepest place says most.
        faults = [
            ([str(part) for part in detail["loc"] if "[" not in str(part) and part not in _UNION_TYPES], detail["msg"])
            for detail in error.errors()
        ]
        place = max((place for place, _ in faults), key=len)
        causes = ", or: ".join(message for at, message in faults if at == place)
        raise InputError(f"{'.'.join(place)}: {causes}", next(iter(place), None)) from None


@dataclass(frozen=True)
class ParsedRequest:
    """A checked request. Choice i of prompt p is sequence `p * n + i`."""

    body: Body
    request: Request
    prompts: list[list[int]]
    sequences: list[Sequence]
    warnings: list[str]

    @property
    def is_chat(self) -> bool:
        return isinstance(self.body, ChatBody)


def parse_body(model: Model, given: Json, kind: type[ChatBody | CompletionBody]) -> ParsedRequest:
    chat = model.chat
    _check_sizes(chat, given)
    body, fields = _split(kind, given)
    n, prefix = body.n or 1, given.get("prefix_tokens") or 0
    if n * len(body.prompts) > MAX_CHOICES:
        raise InputError(f"the prompts, with n={n}, are more than {MAX_CHOICES} choices: split the request", "prompt")
    if body.stream_options and body.stream_options.model_fields_set and not body.stream:
        raise InputError("stream_options applies only to a stream: set stream to true, or drop it", "stream_options")
    seed = None if body.seed is None else checked_seed(body.seed)

    with collected() as notes:
        request = model.request(fields | {"logprobs": _wants_logprobs(body.logprobs)})
        stop_tokens = _checked_stops(chat, request.stop, body.stop_token_ids)
        try:
            prompts = body.prompts if kind is ChatBody else [_raw_ids(chat, prompt) for prompt in body.prompts]
            inputs = [model.ask(prompt, request, 0) for prompt in prompts]
        except InputError as error:
            raise InputError(str(error), error.field or ("messages" if kind is ChatBody else "prompt")) from None
        has_budget = request.thinking is not None or any(fields.get(name) not in (None, {}) for name in BUDGET_FIELDS)
        sequences = []
        for _, prompt, worded, _ in inputs:
            if prefix > len(prompt.ids):
                raise InputError(f"prefix_tokens={prefix} is more than the prompt's {len(prompt.ids)}", "prefix_tokens")
            if kind is CompletionBody and not has_budget:  # after a closed block, nothing is looked for or forced
                prompt = replace(prompt, state=PromptState(closed=True))
            policy = chat.policy(prompt, worded)
            policy = replace(policy, stop=policy.stop + stop_tokens)
            if body.logit_bias:
                policy = replace(policy, bias=_logit_bias(chat, body.logit_bias, request))
            for i in range(n):
                choice_seed = secrets.randbits(31) if seed is None else (seed + i) % 2**64
                sequences.append(sequence_of(chat, prompt, worded, policy, choice_seed, prefix))
    ids = [model_input.prompt.ids for model_input in inputs]
    return ParsedRequest(body, inputs[0].request, ids, sequences, list(dict.fromkeys(notes)))


def encode(chat: Chat, text: str, field: str = "prompt") -> list[int]:
    try:
        return chat.vocabulary.encode(text)
    except InputError as error:
        raise InputError(f"{field}: {error}", field) from None


def _check_sizes(chat: Chat, given: Json) -> None:
    """Refuses at a glance what would take seconds to check, or to tokenise."""
    if isinstance(messages := given.get("messages"), list) and len(messages) >= chat.context:
        raise InputError(f"{len(messages):,} messages leave no room in a context of {chat.context:,}", "messages")
    for name, value in given.items():
        is_option = name not in ("messages", "prompt", "chat_template_kwargs", "tools")
        if is_option and len(json.dumps([name, value])) > MAX_OPTION_LENGTH:
            raise InputError(f"{name} is longer than {MAX_OPTION_LENGTH:,} characters", name)


def _split(kind: type[ChatBody | CompletionBody], given: Json) -> tuple[ChatBody | CompletionBody, Json]:
    """The route's own fields, and those of `model.generate`. Neutral ones are checked and dropped."""
    typed, rest = {}, {}
    for name, value in given.items():
        if name in kind.model_fields:
            typed[name] = value
        elif name not in _NEUTRAL:
            # Only a misspelling is refused here, since the rest may be in any server's spelling.
            if name not in FIELDS and (close := difflib.get_close_matches(name, kind.model_fields, 1, 0.75)):
                raise InputError(f"unknown field {name!r} in the request: did you mean {close[0]!r}?", name)
            rest[name] = value
        elif value is not None and value not in _NEUTRAL[name]:
            raise InputError(f"{name}={value!r} is not supported: leave it out", name)
    return checked(kind, typed), rest


def _wants_logprobs(given: int | None) -> bool:
    """Many clients of /v1/completions send 1 where they want only the drawn token's."""
    if given is None or isinstance(given, bool):
        return bool(given)
    if given > 1:
        raise InputError(f"logprobs={given} is not supported, since {_ONLY_DRAWN}: send 0", "logprobs")
    if given:
        warn(Note("no_alternatives", f"logprobs=1 also asks for the likeliest token, but {_ONLY_DRAWN}"))
    return True


def _raw_ids(chat: Chat, prompt: str | list[Any]) -> list[Any]:
    if isinstance(prompt, str):
        chat.check_length(prompt, "prompt")
        prompt = encode(chat, prompt)
    # The first id makes it a prompt of ids. The others are checked once their number is known to fit.
    token_ids("prompt", prompt[:1], chat.vocabulary_size)
    return prompt


def _logit_bias(chat: Chat, given: dict[str, float], request: Request) -> LogitBias:
    """As in OpenAI's API, it holds for the response too."""
    if request.rule.biases_logits:
        raise InputError("logit_bias and the rule's biases are two mechanisms: give only one", "logit_bias")
    tokens = token_ids("logit_bias", list(map(int, given)), chat.vocabulary_size)
    return LogitBias(tuple(zip(tokens, given.values(), strict=True)), thinking_only=False)


def _checked_stops(chat: Chat, texts: tuple[str, ...], ids: list[int] | None) -> tuple[StopToken, ...]:
    """Checks both kinds of stop, and returns the ids as markers."""
    if len(texts) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in texts):
        raise InputError(f"stop takes at most {MAX_STOPS} texts of {MAX_STOP_LENGTH} characters", "stop")
    for text in texts:
        encode(chat, text, "stop")
    distinct = set(token_ids("stop_token_ids", ids, chat.vocabulary_size) if ids else ())
    if len(distinct) > MAX_STOPS:
        raise InputError(f"stop_token_ids takes at most {MAX_STOPS} ids", "stop_token_ids")
    return tuple(StopToken(token, chat.vocabulary) for token in distinct)
