"""`LanguageModel`, which answers requests with budgets, and `Continuer`, which a sweep can also fork."""

import copy
import numbers
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from thinklab.chat.markers import PromptState
from thinklab.core.completion import Completion
from thinklab.core.model import Output, RequestOutput
from thinklab.core.sampling import Sampling, Score, checked_seed
from thinklab.errors import InputError
from thinklab.models.prompts import NAME_MARKERS, Chat, Prompt
from thinklab.models.rewording import worded
from thinklab.notes import Note, warn
from thinklab.rules.base import Rule
from thinklab.rules.policy import LogitBias
from thinklab.rules.request import Request, parse_request

BY_CHAT = "chat, one for each cell"  # how a description says that the server held the budgets
UNOPENED = (
    "this model does not think here: in {share} outputs, neither the chat template nor the model opened a thinking "
    "block. Rules that count from the first token, such as operator, still cut such an output at the thinking budget, "
    "as their servers would. Otherwise it counts as an ordinary response."
)


class ModelInput(NamedTuple):
    """All that decides one output."""

    given: Any  # a text, messages or token ids
    prompt: Prompt  # the same in tokens. It has none where the model has no `chat`
    request: Request
    seed: int


class Requests(Protocol):
    """Requests under way."""

    @property
    def has_room(self) -> bool:
        """Whether more work would raise the throughput."""

    def submit(self, key: Hashable, model_input: ModelInput, /) -> None: ...

    def poll(self) -> list[RequestOutput]:
        """Works or waits for a moment, and returns the requests that ended."""


class LanguageModel(ABC):
    """A subclass implements `describe` and `requests`. `core.model.Model` documents `request`, `ask` and `answers`."""

    name: str
    chat: Chat | None  # None for a service whose tokenizer and template are not known
    default_rule = "operator"
    is_remote = False
    chat_only = False  # it is sent messages, and the server enforces the budgets
    least_budget = 0  # the smallest thinking budget that it takes

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain JSON for the run's record. Results are mixed only if `fingerprint` and `dtype` agree."""

    @abstractmethod
    def requests(self) -> AbstractContextManager[Requests]: ...

    def cell_requests(self) -> AbstractContextManager[Requests]:
        """For a sweep. It goes on past an output that failed, and stops where the server does not keep a rule."""
        return self.requests()

    @property
    def sampling(self) -> Sampling:
        """The model's own defaults."""
        return self.chat.sampling if self.chat else Sampling()

    def check_rule(self, rule: Rule) -> None:  # noqa: B027
        """Refuses a rule that cannot be enforced on this model."""

    def check_request(self, request: Request) -> None:
        """Refuses a budget, level or sampling option that this model cannot apply."""
        self.check_rule(request.rule)
        self.check_fields(request)
        request.rule.check_request()
        probing = request.rule.probing
        if (request.logprobs or (probing and probing.needs_logprobs)) and not self.gives_logprobs():
            use = "logprobs=True" if request.logprobs else "the confidence signal"
            message = f"{use} needs log-probabilities, which this server does not give{self._why_no_logprobs()}"
            raise InputError(message, "logprobs")

    def check_fields(self, request: Request) -> None:
        """Refuses tools whose calls would not be read, and fields such as `tool_choice` that nothing would enforce."""
        if self.chat:
            self.chat.check_fields(request)

    def gives_logprobs(self) -> bool:
        return False

    def _why_no_logprobs(self) -> str:
        return ""

    def with_chat(self, chat: Chat) -> Self:
        """A copy that shares the weights or the server, but has other markers or another injected sequence."""
        other = copy.copy(self)
        other.chat = chat
        return other

    def identity(self) -> tuple[Any, ...]:
        description, chat = self.describe(), self.chat
        prompting = (chat.vocabulary.fingerprint, chat.template.source) if chat else ()
        return description["fingerprint"], description["dtype"], *prompting

    def escape(self, text: str) -> str:
        return self.chat.escape(text) if self.chat else text.encode(errors="replace").decode()

    def request(self, fields: Mapping[str, Any], example: Any = None) -> Request:
        request = parse_request(fields, self.sampling, self.default_rule)
        self.check_request(request)
        if self.chat and self.chat.doubt:
            text = f"it is unclear how this model thinks: {self.chat.doubt}. All of its output counts as the response."
            warn(Note("unclear_format", text, NAME_MARKERS))
        if example is not None and self.chat:
            self.chat.policy(self.chat.prompt(example, request), request)
        return request

    def ask(self, given: Any, request: Request, seed: Any) -> ModelInput:
        given, request = worded(self.chat, given, request, by_chat=self.chat_only)
        prompt = self.chat.prompt(given, request) if self.chat else Prompt([], PromptState())
        return ModelInput(given, prompt, request, seed_or_random(seed))

    def answers(
        self, next_input: Callable[[], tuple[Hashable, ModelInput] | None]
    ) -> Generator[list[RequestOutput], None, None]:
        with self.requests() as requests:
            under_way = 0
            while True:
                while (requests.has_room or not under_way) and (keyed_input := next_input()):
                    requests.submit(*keyed_input)
                    under_way += 1
                if not under_way:
                    return
                ended = requests.poll()
                under_way -= len(ended)
                yield ended

    def generate(self, prompts: Any, *, seed: Any = None, **fields: Any) -> list[Completion]:
        """Generates a completion for each prompt.

        Args:
            prompts: A list of prompts, or just one. Each is a text (one user turn), a list of messages or a list of
                token ids.
            seed: One number for all prompts, or a list with one for each. The default is random.
            fields: The request's fields: `max_tokens` or `max_completion_tokens`, `reasoning_max_tokens`,
                `response_max_tokens`, `rule`, `logits_processors_args`, `enable_thinking`, `chat_template_kwargs`,
                `stop`, `logprobs`, `min_p`, `presence_penalty`, `repetition_penalty`, `temperature`, `top_k` and
                `top_p`. The last three default to the model's own. `tools` are as in OpenAI's chat, and a server's
                chat route also takes `tool_choice`, `parallel_tool_calls` and `response_format`. A request from
                `run.recommend()` works too, whichever server it is spelled for.

        Example:
            [output] = model.generate([data[0].question], reasoning_max_tokens=32, response_max_tokens=16, seed=1)
            print(output.thinking, output.reply)
        """
        request, prompts = self.request(fields), _as_batch(prompts)
        seeds = list(seed) if isinstance(seed, Iterable) and not isinstance(seed, str) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise InputError(f"seed lists {len(seeds)} seeds for {len(prompts)} prompts", "seed")
        inputs = [self.ask(given, request, seed) for given, seed in zip(prompts, seeds, strict=True)]

        outputs: dict[int, Output] = {}
        with self.requests() as requests:
            for index, model_input in enumerate(inputs):
                requests.submit(index, model_input)
            while len(outputs) < len(inputs):
                outputs.update((ended.key, ended.trace) for ended in requests.poll())
        for note in unopened_notes(request, outputs.values()):
            warn(note)
        return [outputs[index].completion() for index in range(len(inputs))]


def unopened_notes(request: Request, outputs: Collection[Output]) -> list[Note]:
    """A warning, if a budget met outputs without a thinking block."""
    count = sum(output.unopened for output in outputs)
    if not count or (request.thinking is None and request.response is None):
        return []
    return [Note("unopened", UNOPENED.format(share=f"{count} of {len(outputs)}"))]


def seed_or_random(seed: Any) -> int:
    return secrets.randbits(31) if seed is None else checked_seed(seed)


def _as_batch(prompts: Any) -> list[Any]:
    """Lets one prompt stand for a batch of one."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be a list of strings or of message lists, not {prompts!r}")
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Mapping | numbers.Integral) else prompts


@dataclass(frozen=True)
class Continuation:
    """Plain sampling after `prompt` and `prefix`, until an EOS or for `max_tokens`. A trunk starts with no prefix."""

    prompt: list[int]
    prefix: list[int]
    max_tokens: int
    sampling: Sampling
    seed: int
    pause_at_close: bool  # a hint: what follows a closing marker may not be needed
    fork_points: tuple[int, ...] = ()  # a hint: forks may keep this many tokens of the output, or a few more
    scores: list[Score] | None = None  # if given, the session writes each new token's score into it
    enough: Callable[[list[int]], bool] | None = None  # a hint: it may end once this holds of its new tokens
    bias: LogitBias | None = None  # it has begun by the end of `prefix`. No token past its end may be drawn under it


class Session(Protocol):
    """Continuations under way."""

    shows_tokens: bool  # as they are made, and not only when a continuation ends

    @property
    def has_room(self) -> bool:
        """Whether more work would raise the throughput."""

    @property
    def generated_tokens(self) -> int: ...

    def submit(self, key: Hashable, continuation: Continuation) -> None: ...

    def poll(self) -> list[tuple[Any, list[int]]]:
        """Works or waits for a moment. Returns the key and the new tokens (one or more, EOS too) of all that ended."""

    def under_way(self) -> list[tuple[Any, list[int]]]:
        """The key and the tokens so far of those that have not ended. It also works after a failure."""


class Continuer(LanguageModel):
    """A model that can continue token ids, so that a sweep can fork it."""

    chat: Chat

    @abstractmethod
    def session(self) -> AbstractContextManager[Session]: ...
