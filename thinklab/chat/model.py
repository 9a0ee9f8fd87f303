"""What every model can do, local or behind a server: answer requests that have budgets."""

import copy
import numbers
import secrets
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self

from thinklab.budgets.completion import Completion
from thinklab.budgets.request import Request, checked_seed, parse_request
from thinklab.budgets.rules import Rule
from thinklab.budgets.trace import Trace
from thinklab.chat.dials import worded
from thinklab.chat.prompts import Chat, Prompt
from thinklab.errors import InputError, ThinklabWarning

BY_CHAT = "chat, one for each cell"  # how a description says that the server held the budgets
UNOPENED = (
    "this model does not think here: in {share} outputs, neither the chat template nor the model opened a thinking "
    "block. Rules that count from the first token, such as operator, still cut such an output at the thinking budget, "
    "as their servers would. Otherwise it counts as an ordinary response."
)


class Ask(NamedTuple):
    """One request, whole."""

    given: Any  # a text, messages or token ids
    prompt: Prompt  # the same in tokens
    request: Request
    seed: int


class Answered(NamedTuple):
    key: Any
    trace: Trace
    generated_tokens: int


class Requests(Protocol):
    """Requests under way."""

    @property
    def has_room(self) -> bool:
        """Whether more work would raise the throughput."""

    def submit(self, key: Hashable, ask: Ask) -> None: ...

    def poll(self) -> list[Answered]:
        """Works or waits for a moment, and returns the requests that ended."""


class LanguageModel(ABC):
    name: str
    chat: Chat
    default_rule = "operator"
    is_remote = False
    chat_only = False  # it takes messages, and holds their budgets itself
    least_budget = 0  # the smallest thinking budget that it takes

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain JSON for the run's record. Results are mixed only if `fingerprint` and `dtype` agree."""

    @abstractmethod
    def requests(self) -> AbstractContextManager[Requests]: ...

    def cell_requests(self) -> AbstractContextManager[Requests]:
        """For a sweep. It goes on past an output that failed, and stops where the server does not keep a rule."""
        return self.requests()

    def check_rule(self, rule: Rule) -> None:  # noqa: B027
        """Refuses a rule that this model cannot be held to."""

    def check_request(self, request: Request) -> None:
        """Refuses a budget, level or sampling that this model cannot be held to."""
        self.check_rule(request.rule)
        exits = request.rule.early_exit
        if exits:
            exits.check_request()
        if (request.logprobs or (exits and exits.needs_logprobs)) and not self.gives_logprobs():
            use = "logprobs=True" if request.logprobs else "the confidence signal"
            message = f"{use} needs log-probabilities, which this server does not give{self._why_no_logprobs()}"
            raise InputError(message, "logprobs")

    def gives_logprobs(self) -> bool:
        return False

    def _why_no_logprobs(self) -> str:
        return ""

    def with_chat(self, chat: Chat) -> Self:
        # The same weights or server under another reading of the thinking format. This object stays as it is.
        other = copy.copy(self)
        other.chat = chat
        return other

    def ask(self, given: Any, request: Request, seed: Any) -> Ask:
        if request.wording:
            given, request = worded(self.chat, given, request, by_chat=self.chat_only)
        return Ask(given, self.chat.prompt(given, request), request, seed_or_random(seed))

    def answers(self, next_ask: Callable[[], tuple[Hashable, Ask] | None]) -> Generator[list[Answered], None, None]:
        """Takes requests as it has room, and yields those that ended after each moment of work, until none is left."""
        with self.requests() as requests:
            under_way = 0
            while True:
                while (requests.has_room or not under_way) and (asked := next_ask()):
                    requests.submit(*asked)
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
                `top_p`. The last three default to the model's own. A request from `run.recommend()` works too,
                whichever server it is spelled for.

        Example:
            [output] = model.generate([data[0].question], reasoning_max_tokens=32, response_max_tokens=16, seed=1)
            print(output.thinking, output.reply)
        """
        request = parse_request(fields, self.chat.sampling, self.default_rule)
        self.check_request(request)
        prompts = _as_batch(prompts)
        seeds = list(seed) if isinstance(seed, Iterable) and not isinstance(seed, str) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise InputError(f"seed lists {len(seeds)} seeds for {len(prompts)} prompts", "seed")
        asks = [self.ask(given, request, seed) for given, seed in zip(prompts, seeds, strict=True)]
        for message in dict.fromkeys(message for ask in asks for message in ask.prompt.warnings):
            warnings.warn(message, ThinklabWarning, stacklevel=2)
        traces: dict[int, Trace] = {}
        with self.requests() as requests:
            for place, ask in enumerate(asks):
                requests.submit(place, ask)
            while len(traces) < len(asks):
                traces.update((answer.key, answer.trace) for answer in requests.poll())
        unopened = sum(trace.unopened for trace in traces.values())
        if unopened and (request.thinking is not None or request.response is not None):
            warnings.warn(UNOPENED.format(share=f"{unopened} of {len(asks)}"), ThinklabWarning, stacklevel=2)
        return [traces[place].completion() for place in range(len(asks))]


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
