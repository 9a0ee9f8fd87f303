"""From a request's body to the sequences that answer it."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from thinklab.budgets.checks import token_ids
from thinklab.budgets.markers import PromptState
from thinklab.budgets.notices import collected
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import Request, checked_seed, parse_request
from thinklab.chat.dials import worded
from thinklab.chat.prompts import Chat, Prompt
from thinklab.engine.probing import sequence_of
from thinklab.engine.sequence import Sequence
from thinklab.errors import InputError
from thinklab.server.fields import MAX_CHOICES, ONLY_DRAWN, ChatBody, CompletionBody, split
from thinklab.server.text import StopToken

MAX_STOPS = 32  # these two bound the search that every step of the shared batch waits for
MAX_STOP_LENGTH = 256
MAX_OPTION_LENGTH = 2**17  # characters of JSON, in a field that is no part of the prompt

_BUDGET_FIELDS = (
    "reasoning_max_tokens",
    "response_max_tokens",
    "rule",
    "logits_processors_args",
    "enable_thinking",
    "chat_template_kwargs",
)


@dataclass(frozen=True)
class ParsedRequest:
    """A checked request. Choice i of prompt p is sequence `p * n + i`."""

    is_chat: bool
    prompts: list[list[int]]
    sequences: list[Sequence]
    has_budget: bool
    streams: bool
    streams_usage: bool
    counts_in_chunks: bool
    returns_ids: bool
    returns_logprobs: bool
    user: str | None
    request_id: str | None
    warnings: list[str]

    def prompt_of(self, choice: int) -> list[int]:
        return self.prompts[choice * len(self.prompts) // len(self.sequences)]


def parse_body(chat: Chat, body: dict[str, Any], *, is_chat: bool) -> ParsedRequest:
    own: ChatBody | CompletionBody
    _check_sizes(chat, body)
    if is_chat:
        own, fields = split(ChatBody, body)
        source, given, prefix = "messages", [[message.for_template() for message in own.messages]], 0
    else:
        own, fields = split(CompletionBody, body)
        source, given, prefix = "prompt", own.prompts, own.prefix_tokens or 0
    n = own.n or 1
    if n * len(given) > MAX_CHOICES:
        message = f"{len(given)} prompts with n={n} are more than {MAX_CHOICES} choices: split the request"
        raise InputError(message, "prompt")
    for text in given:
        if isinstance(text, str):
            chat.check_length(text, "prompt")
    options = own.stream_options
    if options and options.model_fields_set and not own.stream:
        raise InputError("stream_options applies only to a stream: set stream to true, or drop it", "stream_options")

    with collected() as notes:
        request = _parse(fields | {"logprobs": _wants_logprobs(own.logprobs, notes)}, chat)
        try:
            asked = [worded(chat, one if is_chat else _raw_ids(chat, one), request) for one in given]
            prompts, request = [chat.prompt(*one) for one in asked], request.worded()
        except InputError as error:
            raise InputError(str(error), error.field or source) from None
        budgeted = request.thinking is not None or any(fields.get(name) not in (None, {}) for name in _BUDGET_FIELDS)
        if not is_chat and not budgeted:  # to a policy, a closed block means that nothing is looked for or forced
            prompts = [replace(prompt, state=PromptState(closed=True)) for prompt in prompts]
        stop_tokens = _stop_tokens(chat, own.stop_token_ids)
        policies = [_policy(chat, prompt, request, stop_tokens) for prompt in prompts]
    seed = None if own.seed is None else checked_seed(own.seed)

    sequences = []
    for prompt, policy in zip(prompts, policies, strict=True):
        if prefix > len(prompt.ids):
            raise InputError(f"prefix_tokens={prefix} is more than the prompt's {len(prompt.ids)}", "prefix_tokens")
        notes += [*prompt.warnings, *_limits_not_met(chat, prompt, request)]
        for i in range(n):
            own_seed = secrets.randbits(31) if seed is None else (seed + i) % 2**64
            sequences.append(sequence_of(chat, prompt, request, policy, own_seed, prefix))
    return ParsedRequest(
        is_chat=is_chat,
        prompts=[prompt.ids for prompt in prompts],
        sequences=sequences,
        has_budget=request.thinking is not None or request.response is not None,
        streams=bool(own.stream),
        streams_usage=bool(options and options.include_usage),
        counts_in_chunks=bool(options and options.continuous_usage_stats),
        returns_ids=bool(own.return_token_ids),
        returns_logprobs=request.logprobs,
        user=own.user or None,
        request_id=own.request_id or None,
        warnings=list(dict.fromkeys(notes)),
    )


def encode(chat: Chat, text: str, field: str = "prompt") -> list[int]:
    try:
        return chat.vocabulary.encode(text)
    except InputError as error:
        raise InputError(f"{field}: {error}", field) from None


def _check_sizes(chat: Chat, body: dict[str, Any]) -> None:
    """Refuses at a glance what would take seconds to check, or to tokenise."""
    if isinstance(messages := body.get("messages"), list) and len(messages) >= chat.context:
        raise InputError(
            f"{len(messages):,} messages leave no room in the model's context of {chat.context:,}", "messages"
        )
    for name, value in body.items():
        if (
            name not in ("messages", "prompt", "chat_template_kwargs")
            and len(json.dumps([name, value])) > MAX_OPTION_LENGTH
        ):
            raise InputError(f"{name} is longer than {MAX_OPTION_LENGTH:,} characters", name)


def _wants_logprobs(given: int | None, notes: list[str]) -> bool:
    """Many clients of /v1/completions send 1 where they want only the drawn token's."""
    if given is None or isinstance(given, bool):
        return bool(given)
    if given > 1:
        raise InputError(f"logprobs={given} is not supported, since {ONLY_DRAWN}: send 0", "logprobs")
    if given:
        notes.append(f"logprobs=1 also asks for the likeliest token, but {ONLY_DRAWN}")
    return True


def _raw_ids(chat: Chat, prompt: str | list[Any]) -> list[Any]:
    if isinstance(prompt, str):
        prompt = encode(chat, prompt)
    # The first id makes it a prompt of ids. The others are checked once their number is known to fit.
    token_ids("prompt", prompt[:1], chat.vocabulary_size)
    return prompt


def _parse(fields: dict[str, Any], chat: Chat) -> Request:
    request = parse_request(fields, chat.sampling)
    if len(request.stop) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in request.stop):
        raise InputError(f"stop takes at most {MAX_STOPS} texts of {MAX_STOP_LENGTH} characters", "stop")
    for text in request.stop:
        encode(chat, text, "stop")
    return request


def _stop_tokens(chat: Chat, ids: list[int] | None) -> tuple[StopToken, ...]:
    if not ids:
        return ()
    distinct = set(token_ids("stop_token_ids", ids, chat.vocabulary_size))
    if len(distinct) > MAX_STOPS:
        raise InputError(f"stop_token_ids takes at most {MAX_STOPS} ids", "stop_token_ids")
    return tuple(StopToken(token, chat.vocabulary) for token in distinct)


def _policy(chat: Chat, prompt: Prompt, request: Request, stop_tokens: tuple[StopToken, ...]) -> Policy:
    policy = chat.policy(prompt, request)
    return replace(policy, stop=policy.stop + stop_tokens)


def _limits_not_met(chat: Chat, prompt: Prompt, request: Request) -> Iterator[str]:
    room = chat.context - len(prompt.ids)
    if request.max_tokens is not None and request.max_tokens > room:
        yield f"max_tokens={request.max_tokens} is clipped to the {room} tokens that the prompt leaves of the context"
