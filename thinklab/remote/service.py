"""A chat service that is used without a tokenizer. Each cell is one request, and its lengths come from `usage`."""

import hashlib
import json
import re
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from thinklab.budgets.completion import Completion
from thinklab.budgets.dialect import Server
from thinklab.budgets.dials import Effort
from thinklab.budgets.fields import Json, dotted, nested, without
from thinklab.budgets.request import Request, Sampling
from thinklab.budgets.rules import Rule
from thinklab.budgets.services import BUDGET_RULE, HOSTED, NEW_LIMIT, NO_SEED, STREAM, demanding, is_level
from thinklab.chat.model import BY_CHAT, Answered, Ask
from thinklab.chat.template import checked_messages
from thinklab.errors import InputError, ThinklabWarning
from thinklab.remote.base import Connection
from thinklab.remote.chat_apis import CHAT_APIS
from thinklab.remote.chat_route import cell_fields
from thinklab.remote.client import Client, Pool, Rejected
from thinklab.remote.counted import CountWatch
from thinklab.remote.discovery import ServedModel
from thinklab.remote.tokenless import TokenlessChat
from thinklab.remote.usage import Pair, Said, read_said

_NOTHING = Said("", "", stopped=False, filtered=False, leaked=False, total=0, counted_thinking=0, prompt_tokens=0)
# The word in a refusal that tells what the service wants instead.
_DEMANDS = {NEW_LIMIT: r"max_completion_tokens", STREAM: r"(?<!up)(?<!down)stream", NO_SEED: r"\bseed\b"}
_BILLED_AGAIN = (
    "requests were sent again ({:,} in all) after a timeout, a lost connection or an unusable answer, and the service "
    "may bill each try. To stop at the first failure instead, connect with retries=0"
)
_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


class ServiceConnection(Connection):
    """Nothing is sent until there is a cell to generate, so what the service demands is learnt from its refusals."""

    chat_only = True

    def __init__(
        self,
        client: Client,
        served: ServedModel,
        dialect: Server,
        context: int,
        markers: Sequence[Pair],
        count: Callable[[str], int],
    ) -> None:
        super().__init__(client, served, dialect, TokenlessChat.of(context))
        self.markers, self.count = markers, count
        self.budget = dialect.fields_for(BUDGET_RULE)
        self.budget_field = self.budget and self.budget.thinking[0]
        self.least_budget = max(self.budget.least, 1) if self.budget else 0  # each service reads 0 in its own way
        self.is_paid = dialect.name == HOSTED
        # A paid sweep does not fall back on plain cuts, which would buy outputs without an answer.
        self.default_rule = BUDGET_RULE if self.is_paid else dialect.default_rule
        self.demands: set[str] = set()
        self.accepted: set[str] | None = None  # those under which it last answered, if it has

    def describe(self) -> dict[str, Any]:
        """Two services may give one name to different weights, so the host counts."""
        host = self.client.endpoint.remote_host if self.is_paid else self.served.facts.get("digest")
        return {
            "name": self.name,
            "backend": self.server,
            "requests": BY_CHAT,
            "seeds_reproduce": False,
            "fingerprint": hashlib.sha256(json.dumps([self.served.id, self.server, host]).encode()).hexdigest(),
            "dtype": "unknown",
            "by_usage": True,
            **self.client.endpoint.describe(),
            **({"budget_field": self.budget_field} if self.budget_field else {}),
            "note": ". ".join(filter(None, self._caveats())),
        }

    def _caveats(self) -> Iterator[str]:
        yield f"Each cell was a chat request of its own. Lengths are those that {self.dialect.title} reported"
        if self.budget_field:
            yield f"The {BUDGET_RULE} rule stands for its own budget, {self.budget_field}"
        yield "Seeds may not reproduce a row"
        yield self.dialect.caveat

    def _facts(self) -> dict[str, str]:
        shown = {name: text for name, text in super()._facts().items() if name in ("server", "requests")}
        return shown | {"lengths": "from usage, with no tokenizer", "budget field": self.budget_field or "none"}

    def generate(self, prompts: Any, *, seed: Any = None, **fields: Any) -> list[Completion]:
        """As for any model. The service's own budget field works too, so that a recommended request does."""
        if (off := without(fields, self.dialect.off_fields)) is not None:
            fields = off | {"enable_thinking": False}
        elif self.budget:
            fields = self.budget.in_our_names(fields)
        for name, level in dotted(fields).items():
            if "." in name and is_level(name) and "rule" not in fields and not name.startswith("chat_template_kwargs"):
                rest = {other: value for other, value in dotted(fields).items() if other != name}
                fields = nested(rest) | {"rule": Effort(level, name)}
        return super().generate(prompts, seed=seed, **fields)

    def check_rule(self, rule: Rule) -> None:
        super().check_rule(rule)
        own_budget = rule.kind == BUDGET_RULE and not (rule.inject or rule.stop_sentence)
        if rule.mechanism.injects and not own_budget:
            raise InputError(
                f"the rule {rule.label} needs the model's tokens, and {self.dialect.title} gives only text. "
                f"Choose from {f'{BUDGET_RULE} (its own budget), ' * bool(self.budget)}truncate, off, tl.Effort and "
                f"tl.Prompted{self.dialect.for_other_rules}",
                "rule",
            )

    def check_request(self, request: Request) -> None:
        super().check_request(request)
        title, budget, rule = self.dialect.title, self.budget, request.rule
        if request.stop:
            raise InputError(f"{title} would apply stop to the thinking too, so it is not sent", "stop")
        if request.response is not None and rule.thinks:
            raise InputError(
                f"{title} has no response budget, and without token ids a response cannot be cut afterwards: leave "
                "it out, or limit the whole output with max_tokens",
                "response_max_tokens",
            )
        if rule.mechanism.injects and request.thinking is not None and budget is None:
            raise InputError(self._no_budget(), "reasoning_max_tokens")
        sent, room = dotted(self.body([], request, 0)), self.room(request)
        if budget and room and sent.get(budget.thinking[0], budget.least) < budget.least:
            raise InputError(
                f"{self.budget_field} must be at least {budget.least:,} and below max_tokens ({room:,}), so {title} "
                f"has no budget of {sent[budget.thinking[0]]:,}. For no thinking, use the rule 'off'",
                "reasoning_max_tokens",
            )
        for name in (*request.sampling.to_json(), *request.wording.level, *sent.keys() & {self.budget_field}):
            self._check_taken(name)

    def gives_logprobs(self) -> bool:
        """True, since only a paid request could tell. A sweep stops at the first answer that lacks them."""
        return True

    def _check_logprobs(self, sampling: Sampling) -> None:
        self._check_taken("logprobs")

    def _check_taken(self, name: str) -> None:
        ignored = f"{self.dialect.title} ignores {name} for {self.name}"
        if name in self.dialect.ignores:
            raise InputError(f"{ignored}: leave it out", name)
        listed = self.served.facts.get("supported_parameters")  # OpenRouter drops the others in silence
        if listed and {name.partition(".")[0], name.removesuffix("_effort")}.isdisjoint(listed):
            cure = "leave it out, or connect with server='hosted' to send it all the same"
            raise InputError(f"{ignored}, going by its list of models: {cure}", name)

    def _no_budget(self) -> str:
        if not self.is_paid:
            return f"{self.dialect.title} has no thinking budget{self.dialect.for_other_rules}"
        return (
            "thinklab does not know where this server takes a thinking budget. Name the field, as in connect(url, "
            "budget_field='reasoning.max_tokens'), or sweep its levels with rules=[tl.Effort(['low', 'high'])]. If it "
            "is a server of your own, give connect the model's tokenizer= instead"
        )

    def room(self, request: Request) -> int:
        return self.chat.policy(self.chat.prompt("", request), request).max_tokens

    def body(self, messages: Any, request: Request, seed: int) -> Json:
        dialect = demanding(self.dialect, self.demands)
        fields = cell_fields(dialect, request, self.room(request), "")
        fields = dialect.limited(dialect.lifted(fields) if request.rule.thinks else fields)
        fields |= {**dialect.neutral, **dialect.asked(request.sampling.to_json())}
        fields |= dialect.chat_logprob_fields if request.logprobs else {}
        fields |= {} if NO_SEED in self.demands else {"seed": seed % 2**31}
        return {
            "model": self.served.id,
            "messages": messages,
            **fields,
            **(_STREAMING if STREAM in self.demands else {}),
        }

    @contextmanager
    def requests(self) -> Iterator["_Requests"]:
        with Pool(self.client) as pool:
            try:
                yield (requests := _Requests(pool, self))
            finally:
                # A refusal may have named a field for another reason.
                self.demands = set(self.accepted or ())
                if pool.billed_again:
                    warnings.warn(_BILLED_AGAIN.format(pool.billed_again), ThinklabWarning, stacklevel=3)
        requests.watch.conclude()


class _Requests:
    """Until one has been answered they go one at a time, so that a setting that is refused is refused just once."""

    def __init__(self, pool: Pool, service: ServiceConnection) -> None:
        self._pool, self._service = pool, service
        self.watch = CountWatch(service.dialect, service.count)
        self._waiting: deque[tuple[Hashable, Ask]] = deque()
        self._ended: list[Answered] = []
        self._failure: Exception | None = None

    @property
    def has_room(self) -> bool:
        return self._pool.has_room and not (self._waiting or self._ended or self._failure)

    def submit(self, key: Hashable, ask: Ask) -> None:
        if self._service.room(ask.request):
            self._waiting.append((key, ask))
            self._send()
        else:
            self._end(key, ask, _NOTHING)

    def poll(self) -> list[Answered]:
        """After a failure nothing more is sent, but the requests under way are awaited, since they are paid for."""
        for (key, ask, body), answer in () if self._ended or not self._pool.pending else self._pool.poll():
            try:
                if isinstance(answer, Rejected):
                    self._adapt(answer, ask, body)
                    self._waiting.appendleft((key, ask))
                elif isinstance(answer, Exception):
                    raise answer
                else:
                    self._service.accepted = set(self._service.demands)
                    self._end(key, ask, answer)
            except Exception as failure:
                self._failure = self._failure or failure
        self._send()
        ended, self._ended = self._ended, []
        if self._failure and not ended and not self._pool.pending:
            raise self._failure
        return ended

    def _send(self) -> None:
        service, pool = self._service, self._pool
        while self._waiting and not self._failure and pool.has_room:
            if service.accepted is None and pool.pending:
                return
            key, ask = self._waiting.popleft()
            body = self._body(ask)
            call = CHAT_APIS[service.dialect.chat_api](body, partial(read_said, markers=service.markers))
            pool.submit((key, ask, body), call._replace(optional=True, billed=service.is_paid))

    def _body(self, ask: Ask) -> Json:
        return self._service.body(checked_messages(ask.given), ask.request, ask.seed)

    def _end(self, key: Hashable, ask: Ask, said: Said) -> None:
        trace = self.watch.trace(ask, self._service.chat.policy(ask.prompt, ask.request), said, self._service.demands)
        self._ended.append(Answered(key, trace, len(trace.tokens)))

    def _adapt(self, refusal: Rejected, ask: Ask, sent: Json) -> None:
        """Raises unless the request can be put in another way that asks for the same."""
        if refusal.status in (400, 422):
            self._service.demands |= {name for name, word in _DEMANDS.items() if re.search(word, refusal.reason)}
        if self._body(ask) != sent:
            return
        request, advice = ask.request, ""
        if named := [name for name in request.sampling.to_json() if name in refusal.reason]:
            advice = (
                f". To use the service's own {' and '.join(named)}, leave out {named[0]} (a Judge needs it as None)"
            )
        elif request.logprobs and "logprob" in refusal.reason:
            advice = ". Leave out logprobs=True"
        elif re.search("max_(completion_|output_)?tokens", refusal.reason) and request.max_tokens:
            advice = f". The request had a limit of {self._service.room(request):,} tokens, which max_tokens= sets"
        elif self._service.accepted is not None:  # such as a filter, which refuses one problem
            advice = f". The last message began {str(sent['messages'][-1]['content'])[:80]!r}"
        cell = cell_fields(self._service.dialect, request, self._service.room(request), "")
        del cell["max_tokens"]
        asked = f". It was asked for {json.dumps(cell)}" if cell and not named else ""
        raise Rejected(f"{str(refusal).rstrip('.')}{asked}{advice}", refusal.status, refusal.reason)
