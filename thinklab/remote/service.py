"""A chat service that is used without a tokenizer. Each cell is one request, and its lengths come from `usage`."""

import hashlib
import json
import re
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from thinklab.budgets.completion import Completion
from thinklab.budgets.dialect import Server
from thinklab.budgets.dials import Effort
from thinklab.budgets.fields import Json, dotted, nested, without
from thinklab.budgets.request import Request, Sampling
from thinklab.budgets.rules import Rule
from thinklab.budgets.services import (
    ADAPTIVE,
    ANTHROPIC_IGNORES,
    BUDGET_RULE,
    CLAUDE_LEVEL,
    HOSTED,
    NEW_LIMIT,
    NO_SEED,
    ON_REQUEST,
    OPENROUTER_BUDGET,
    STREAM,
    SWITCHES,
    CellFault,
    demanding,
    is_budget,
    is_level,
)
from thinklab.chat.model import BY_CHAT, Answered, Ask
from thinklab.chat.template import checked_messages
from thinklab.errors import BackendError, InputError, ThinklabWarning
from thinklab.remote.abilities import Abilities
from thinklab.remote.base import Connection
from thinklab.remote.chat_apis import CHAT_APIS
from thinklab.remote.chat_route import cell_fields
from thinklab.remote.client import Call, Client, NoOutput, Pool, Rejected
from thinklab.remote.counted import CountWatch
from thinklab.remote.discovery import ServedModel, find_model
from thinklab.remote.extra_body import refusal
from thinklab.remote.requests import Losses
from thinklab.remote.tokenless import TokenlessChat
from thinklab.remote.usage import Pair, Said, read_said

_NOTHING = Said("", "", stopped=False, filtered=False, leaked=False, total=0, counted_thinking=0, prompt_tokens=0)
# The word in a refusal that tells what the service wants instead.
_DEMANDS = {
    NEW_LIMIT: r"max_completion_tokens",
    STREAM: r"(?<!up)(?<!down)stream",
    NO_SEED: r"\bseed\b",
    ADAPTIVE: r"thinking\.type\.adaptive",
}
_BILLED_AGAIN = (
    "requests were sent again ({:,} in all) after a timeout, a lost connection or an unusable answer, and the service "
    "may bill each try. To send none again, connect with retries=0"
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
        self.extra_body = client.endpoint.extra_body
        if self.budget_field in self.extra_body.flat:
            raise refusal(str(self.budget_field), "give the budgets to the sweep as thinking=")
        self.demands: set[str] = set()  # those that its refusals have shown
        self.accepted: set[str] | None = None  # those under which it last answered, if it has

    @cached_property
    def abilities(self) -> Abilities:
        """A list that cannot be read, or that lacks the model, keeps nothing from being sent."""
        card = self.served.facts
        if self.is_paid and not self.served.listed:
            # OpenRouter does not list variants such as model:nitro.
            for name in dict.fromkeys((self.served.id, self.served.id.partition(":")[0])):
                with suppress(BackendError, InputError):
                    card = card or find_model(replace(self.client, retries=0), name)[1].facts
        is_anthropic = self.client.endpoint.remote_host == "api.anthropic.com"
        return Abilities(self.served.id, card, ANTHROPIC_IGNORES if is_anthropic else self.dialect.ignores)

    def demands_of(self, request: Request) -> set[str]:
        if not self.is_paid:
            return self.demands
        extra = self.extra_body.flat
        known = extra.keys() & SWITCHES or self.abilities.demands(has_budget=self.budget is not None)
        if "thinking.type" in extra:
            adaptive = extra["thinking.type"] == ADAPTIVE
        else:
            adaptive = CLAUDE_LEVEL in request.wording.level and not self.budget
        return self.demands | known | ({ADAPTIVE} if adaptive else set())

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
        dialect = demanding(self.dialect, demands := self.demands_of(Request()))
        fields = self.extra_body.left_out_of(fields)
        if fields.get("thinking") == {"type": ADAPTIVE} and CLAUDE_LEVEL in dotted(fields):
            del fields["thinking"]
        if fields.get("reasoning") == {"enabled": True} and ON_REQUEST in demands:
            del fields["reasoning"]
        if (off := without(fields, dialect.off_fields)) is not None:
            fields = off | {"enable_thinking": False}
        elif self.budget:
            fields = self.budget.in_our_names(fields)
        for name, level in dotted(fields).items():
            is_dial = "." in name and (is_level(name) or name in SWITCHES)
            if is_dial and "rule" not in fields and not name.startswith("chat_template_kwargs"):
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
        self._check_extra_body(request)
        body = self.body([], request, 0)
        self.extra_body.added_to(self.call(body).body or {})
        sent, room = dotted(body), self.room(request)
        if budget and room and sent.get(budget.thinking[0], budget.least) < budget.least:
            raise InputError(
                f"{self.budget_field} must be at least {budget.least:,} and below max_tokens ({room:,}), so {title} "
                f"has no budget of {sent[budget.thinking[0]]:,}. For no thinking, use the rule 'off'",
                "reasoning_max_tokens",
            )
        for name in (*request.sampling.to_json(), *request.wording.level, *sent.keys() & {self.budget_field}):
            self.abilities.check_field(name)
        if self.is_paid:
            self.abilities.check_thinking(self.extra_body.flat | sent, thinks=rule.thinks)

    def _check_extra_body(self, request: Request) -> None:
        """Refuses a field that would overrule the cell under another name."""
        level, has_budget = request.wording.level, request.rule.mechanism.injects and self.budget is not None
        varies = level or (request.rule.thinks and request.thinking is not None)
        # OpenRouter takes a level or a budget, and not both.
        takes_level = any(map(is_level, level)) or (has_budget and self.budget_field == OPENROUTER_BUDGET)
        for name, value in self.extra_body.thinking.items():
            if varies and ((name, value) in SWITCHES.items() or (is_level(name) and value == "none")):
                raise refusal(name, "it turns off the thinking that is swept. For a cell without any, use the off rule")
            if is_budget(name) and has_budget:
                raise refusal(name, "give the budgets to the sweep as thinking=")
            if is_level(name) and takes_level:
                raise refusal(name, "give the levels to the sweep, as in rules=[tl.Effort(['low', 'high'])]")

    def gives_logprobs(self) -> bool:
        """True, since only a paid request could tell. A sweep stops at the first answer that lacks them."""
        return True

    def _check_logprobs(self, sampling: Sampling) -> None:
        self.abilities.check_field("logprobs")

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
        dialect = demanding(self.dialect, self.demands_of(request))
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

    def call(self, body: Json) -> Call:
        call = CHAT_APIS[self.dialect.chat_api](body, partial(read_said, markers=self.markers))
        return call._replace(optional=True, billed=self.is_paid, may_fail=True)

    @contextmanager
    def requests(self, *, for_cells: bool = False) -> Iterator["_Requests"]:
        with Pool(self.client) as pool:
            try:
                yield (requests := _Requests(pool, self, for_cells))
            finally:
                # A refusal may have named a field for another reason.
                self.demands = set(self.accepted or ())
                if pool.billed_again:
                    warnings.warn(_BILLED_AGAIN.format(pool.billed_again), ThinklabWarning, stacklevel=3)
        requests.watch.conclude()
        if for_cells and (fault := requests.watch.fault(at_end=True)):
            raise CellFault(fault)


class _Requests:
    """Until one has been answered they go one at a time, so that a setting that is refused is refused just once."""

    def __init__(self, pool: Pool, service: ServiceConnection, for_cells: bool) -> None:
        self._pool, self._service, self._for_cells = pool, service, for_cells
        self.watch = CountWatch(demanding(service.dialect, service.demands_of(Request())), service.count)
        self._losses = Losses(service.chat)
        self._waiting: deque[tuple[Hashable, Ask]] = deque()
        self._ended: list[Answered] = []
        self._failure: Exception | None = None

    @property
    def has_room(self) -> bool:
        return self._pool.has_room and not (self._waiting or self._ended or self._obstacle())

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
                elif isinstance(answer, NoOutput) and self._for_cells:
                    self._ended.append(Answered(key, self._losses.trace(ask, answer), 0))
                elif isinstance(answer, Exception):
                    raise answer
                else:
                    self._service.accepted = set(self._service.demands)
                    self._losses.in_a_row.clear()
                    self._end(key, ask, answer)
            except Exception as failure:
                self._failure = self._failure or failure
        self._send()
        ended, self._ended = self._ended, []
        if not ended and not self._pool.pending and (obstacle := self._obstacle()):
            raise obstacle
        return ended

    def _obstacle(self) -> Exception | None:
        """Outputs that do not think arrive first, so a fault counts only if it outlasts the requests under way."""
        if self._failure is None and self._for_cells and (fault := self.watch.fault()):
            return CellFault(fault)
        return self._failure

    def _send(self) -> None:
        service, pool = self._service, self._pool
        while self._waiting and not self._obstacle() and pool.has_room:
            if service.accepted is None and pool.pending:
                return
            key, ask = self._waiting.popleft()
            body = self._body(ask)
            pool.submit((key, ask, body), service.call(body))

    def _body(self, ask: Ask) -> Json:
        return self._service.body(checked_messages(ask.given), ask.request, ask.seed)

    def _end(self, key: Hashable, ask: Ask, said: Said) -> None:
        policy, demands = self._service.chat.policy(ask.prompt, ask.request), self._service.demands_of(ask.request)
        trace = self.watch.trace(ask, policy, said, demands)
        self._ended.append(Answered(key, trace, len(trace.tokens)))

    def _adapt(self, rejected: Rejected, ask: Ask, sent: Json) -> None:
        """Raises unless the request can be put in another way that asks for the same."""
        if rejected.status in (400, 422):
            self._service.demands |= {name for name, word in _DEMANDS.items() if re.search(word, rejected.reason)}
        if self._body(ask) != sent:
            return
        request, advice = ask.request, ""
        if named := [name for name in request.sampling.to_json() if name in rejected.reason]:
            advice = (
                f". To use the service's own {' and '.join(named)}, leave out {named[0]} (a Judge needs it as None)"
            )
        elif ADAPTIVE in rejected.reason and request.thinking is not None:
            advice = f". This model takes no budget, so sweep rules=[tl.Effort(['low', 'high'], {CLAUDE_LEVEL!r})]"
        elif request.logprobs and "logprob" in rejected.reason:
            advice = ". Leave out logprobs=True"
        elif re.search("max_(completion_|output_)?tokens", rejected.reason) and request.max_tokens:
            advice = f". The request had a limit of {self._service.room(request):,} tokens, which max_tokens= sets"
        elif self._service.accepted is not None:  # such as a filter, which refuses one problem
            advice = f". The last message began {str(sent['messages'][-1]['content'])[:80]!r}"
        dialect = demanding(self._service.dialect, self._service.demands_of(request))
        cell = cell_fields(dialect, request, self._service.room(request), "")
        del cell["max_tokens"]
        asked = f". It was asked for {json.dumps(cell)}" if cell and not named else ""
        raise Rejected(f"{str(rejected).rstrip('.')}{asked}{advice}", rejected.status, rejected.reason)
