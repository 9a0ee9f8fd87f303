"""`ChatByUsage`: chat requests without a tokenizer, as to a hosted service. The lengths come from `usage`."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from thinklab.core.cell_request import CellRequest
from thinklab.core.fields import Json
from thinklab.core.responses import FAILED, FILTERED
from thinklab.core.sampling import Sampling, Score
from thinklab.errors import BackendError, CellFault, InputError
from thinklab.models.base import ModelInput
from thinklab.remote.capabilities import LogprobSupport
from thinklab.remote.chat_model import AnswerReader, ChatModel
from thinklab.remote.diagnostics import SHORTEST_REPEAT
from thinklab.remote.http import Client
from thinklab.remote.responses import Lengths, MarkerPairs, UsageAnswer, UsageOutput
from thinklab.remote.servers.base import Server
from thinklab.remote.servers.calls import (
    Call,
    Rejected,
    ServedModel,
)
from thinklab.remote.servers.hosted import BUDGET_RULE, CLAUDE_LEVEL, SWITCHES, is_level
from thinklab.remote.servers.spellings import respell_for
from thinklab.rules.base import Rule
from thinklab.rules.request import DEFAULT_MAX_TOKENS, Request

_EVIDENCE = 3  # outputs
_PATIENCE = 8  # outputs without thinking, since a model may choose to answer an easy problem at once
_MARKUP = 8  # tokens that an output may spend on markers, before it has any text
_NEED_NOT_THINK = ("none", "minimal", "low", "disabled", False)  # levels
_TOLD_TO_THINK, _UNLIMITED, _OFF = "with a budget or a level", "without a budget", "off"
_TURN_ON = (
    "If the model thinks only when told to, give connect its switch, as in extra_body={'thinking': {'type': "
    "'enabled'}} or {'enable_thinking': True}"
)


def far_past(budget: int) -> float:
    """More thinking than this means that a budget was not kept. Several services take theirs as a target."""
    return 1.25 * budget + 8


@dataclass(frozen=True)
class GivenSampling(Sampling):
    """Knows which options the user gave. The others are left to the service, which may refuse to be told them."""

    temperature: float = 1.0
    given: frozenset[str] = frozenset()

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if name in self.given}

    def override(self, temperature: Any = None, top_k: Any = None, top_p: Any = None, **extras: Any) -> Self:
        options = {"temperature": 0 if top_p == 0 else temperature, "top_k": top_k, "top_p": top_p or None, **extras}
        given = self.given | {name for name, value in options.items() if value is not None}
        return replace(super().override(temperature, top_k, top_p, **extras), given=given)


class ChatByUsage(ChatModel):
    # Only a paid request could test them. A sweep stops at the first answer that lacks them.
    _logprob_support = LogprobSupport()

    def __init__(
        self, client: Client, served: ServedModel, dialect: Server, markers: MarkerPairs, count: Callable[[str], int]
    ) -> None:
        """`count` estimates a text's tokens, to split the total where the service does not."""
        super().__init__(client, served, dialect, None)
        self._markers, self._count = markers, count
        self.budget_field: str | None = None
        if fields := dialect.fields_for(BUDGET_RULE):
            self.budget_field = fields.thinking[0]
            self.least_budget = max(fields.least, 1)  # each service reads 0 in its own way
            client.endpoint.extra_body.check_budget_field(self.budget_field)

    @property
    def sampling(self) -> Sampling:
        return GivenSampling()

    def _output_limit(self, request: Request) -> int:
        """The most tokens that a request's output can have."""
        limits = [request.max_tokens or DEFAULT_MAX_TOKENS, request.context or self.dialect.context]
        if request.rule.truncates:
            limits.append(request.thinking)
        if not request.rule.thinks:
            limits.append(request.response)
        return min(limit for limit in limits if limit is not None)

    def has_room_for(self, model_input: ModelInput) -> bool:
        return self._output_limit(model_input.request) > 0

    def cell_of(self, model_input: ModelInput) -> CellRequest:
        return self._cell(model_input.request, self._output_limit(model_input.request), "")

    def cell_call(self, server: Server, cell: CellRequest, model_input: ModelInput) -> Call:
        messages, _, request, seed = model_input
        body = {"model": self.served.id, "messages": messages, **server.request_for(cell)}
        body |= {**server.sampler.neutral, **server.sampler.spelled(request.sampling.to_json()), "seed": seed % 2**31}
        if request.logprobs:
            body |= server.chat_logprob_fields
        return server.chat_call(body, partial(UsageAnswer.of, markers=self._markers))

    def answer_reader(self) -> AnswerReader:
        return _UsageReader(self.dialect, self._count, self._output_limit)

    def _as_generate_fields(self, request: Json) -> Json:
        return respell_for(self.dialect, super()._as_generate_fields(request))

    # Refusals

    def check_rule(self, rule: Rule) -> None:
        super().check_rule(rule)
        is_own_budget = rule.kind == BUDGET_RULE and not (rule.inject or rule.stop_sentence) and rule.grace is None
        if rule.thinks and not (is_own_budget or rule.truncates or rule.prompt_only):
            budget_rule = f"{BUDGET_RULE} (its own budget), " if self.budget_field else ""
            raise InputError(
                f"the rule {rule.label} needs the model's tokens, and {self.dialect.title} gives only text. "
                f"Choose from {budget_rule}truncate, off, tl.Effort and tl.Prompted{self.dialect.other_rules_hint}",
                "rule",
            )

    def check_request(self, request: Request) -> None:
        super().check_request(request)
        server, extra_body = self.dialect, self.client.endpoint.extra_body
        if request.stop:
            raise InputError(f"{server.title} would apply stop to the thinking too, so it is not sent", "stop")
        if request.response is not None and request.rule.thinks:
            raise InputError(
                f"{server.title} has no response budget, and without token ids a response cannot be cut afterwards: "
                "leave it out, or limit the whole output with max_tokens",
                "response_max_tokens",
            )
        if request.rule.injects and request.thinking is not None and not self.budget_field:
            raise InputError(self._why_no_budget(), "reasoning_max_tokens")
        model_input = self.ask([{"role": "user", "content": "?"}], request, 0)
        if self.has_room_for(model_input):
            cell = replace(self.cell_of(model_input), thinking=request.thinking)
            extra_body.check_beside(cell, self.budget_field)
            extra_body.added_to(self.cell_call(server, cell, model_input).body or {})
            server.check_cell(cell, request.sampling, logprobs=request.logprobs)

    def _why_no_budget(self) -> str:
        if not self.dialect.may_charge:
            return f"{self.dialect.title} has no thinking budget{self.dialect.other_rules_hint}"
        return (
            "thinklab does not know where this server takes a thinking budget. Name the field, as in connect(url, "
            "budget_field='reasoning.max_tokens'), or sweep its levels with rules=[tl.Effort(['low', 'high'])]. If it "
            "is a server of your own, give connect the model's tokenizer= instead"
        )

    def advice_on(self, refusal: Rejected, server: Server, model_input: ModelInput) -> list[str]:
        request, cell, reason = model_input.request, self.cell_of(model_input), refusal.reason
        if options := [option for option in request.sampling.to_json() if option in reason]:
            return [f"To use the service's default, leave out {' and '.join(options)} (a Judge needs it as None)"]
        asked = f"It was asked for {json.dumps(server.request_for(cell))}"
        if "adaptive" in reason and cell.thinking is not None:  # Claude, from Opus 4.7 on
            return [f"This model takes no budget, so sweep rules=[tl.Effort(['low', 'high'], {CLAUDE_LEVEL!r})]"]
        if request.logprobs and "logprob" in reason:
            return ["Leave out logprobs=True"]
        if self.has_answered:  # such as a filter, which refuses one problem
            return [asked, f"The last message began {str(model_input.given[-1]['content'])[:80]!r}"]
        return [asked]

    # Descriptions

    def describe(self) -> dict[str, Any]:
        identity = [self.served.id, self.server, self.dialect.origin]
        return super().describe() | {
            "fingerprint": hashlib.sha256(json.dumps(identity).encode()).hexdigest(),
            "by_usage": True,
            **({"budget_field": self.budget_field} if self.budget_field else {}),
            "context": self.dialect.context,
        }

    def _caveats(self) -> list[str]:
        caveats = [f"Each cell was a chat request of its own. Lengths are those that {self.dialect.title} reported"]
        if self.budget_field:
            caveats.append(f"The {BUDGET_RULE} rule stands for its own budget, {self.budget_field}")
        return [*caveats, "Seeds may not reproduce a row"]


class _UsageReader(AnswerReader):
    """It stops a sweep whose cells are not what their names say. Its warnings also go into the run's note."""

    def __init__(self, server: Server, count: Callable[[str], int], output_limit: Callable[[Request], int]) -> None:
        super().__init__()
        self._server, self._count, self._output_limit = server, count, output_limit
        self._fields = server.budgets[0] if server.budgets else None
        self._facts: dict[str, str] = {}
        self._tally: Counter[tuple[Hashable, bool]] = Counter()  # outputs, by their kind and by what they showed
        self._fault: str | None = None
        self._has_scored_thinking = False

    def output(self, model_input: ModelInput, answer: UsageAnswer, facts: dict[str, str]) -> tuple[UsageOutput, int]:
        request, title, limit = model_input.request, self._server.title, self._output_limit(model_input.request)
        fields = self._fields if request.rule.injects else None
        budget = request.thinking if fields else None
        lengths = answer.lengths(self._count, surely_thinks=bool(fields and fields.always and budget != 0))
        if answer.filtered:
            self._warn("filtered", f"A content filter of {title} stopped some outputs, which are graded as they came")
        else:
            self._check_output(request, limit, answer, lengths)
            self._count_output(request, budget, lengths.thinking)
        if not request.rule.thinks:
            lengths = Lengths(0, lengths.thinking + lengths.response)
        if lengths.estimated:
            note = f"Totals are exact, but {title} does not count the thinking apart, so its share is estimated"
            self._facts["estimated"] = note
        for code, sentence in facts.items():
            if sentence:
                self._warn(code, sentence)
        total = lengths.thinking + lengths.response
        if len(answer.thinking) > SHORTEST_REPEAT:  # else the counts and a short response may well agree by chance
            self._observe_repeats(model_input, (answer.thinking, answer.reply), total, whole=answer.stopped)

        if answer.filtered:
            finish_reason = FILTERED
        elif answer.stopped:
            finish_reason = "stop"
        else:
            finish_reason = "response_budget" if request.response == limit else "length"
        scores = self._scores(answer, lengths) if request.logprobs else None
        thinking_end = _thinking_end(request, budget, answer, lengths)
        own_reply = self._unparsed(answer.reply) if request.offered_tools and not answer.has_calls else None
        return UsageOutput(answer, lengths, thinking_end, finish_reason, scores, facts | self._facts, own_reply), total

    def empty_output(self, model_input: ModelInput, finish_reason: str) -> UsageOutput:
        scores: list[Score] | None = [] if model_input.request.logprobs else None
        if finish_reason == FAILED:
            return UsageOutput(UsageAnswer(), Lengths(0, 0), "off", FAILED, scores)
        return UsageOutput(UsageAnswer(prompt_tokens=0), Lengths(0, 0), "unfinished", finish_reason, scores)

    def fault(self, *, final: bool) -> CellFault | None:
        """A fault for lack of thinking is cleared by one later output that thinks."""
        tally, fault = self._tally, self._fault
        if not tally[_UNLIMITED, True]:
            if tally[_TOLD_TO_THINK, True] and tally[_UNLIMITED, False] >= _EVIDENCE:
                fault = (
                    "without a budget this model does not think, so the unlimited cell is no baseline. Give a large "
                    f"budget in place of None. {_TURN_ON}"
                )
            if not tally[_TOLD_TO_THINK, True] and tally[_TOLD_TO_THINK, False] >= (_EVIDENCE if final else _PATIENCE):
                fault = (
                    f"none of {tally[_TOLD_TO_THINK, False]:,} outputs with a budget or a level has any thinking, so "
                    f"there is nothing to compare. {_TURN_ON}. Claude takes its level in {CLAUDE_LEVEL}"
                )
        return CellFault(fault) if fault else None

    def _check_output(self, request: Request, limit: int, answer: UsageAnswer, lengths: Lengths) -> None:
        """Raises for an output that is itself not what its cell stands for, so that it is never stored."""
        if answer.billed_tokens > far_past(limit):
            billed = f"With max_tokens={limit:,}, {self._server.title} billed {answer.billed_tokens:,} tokens"
            if request.rule.truncates and request.thinking is not None:
                raise CellFault(f"{billed}, so that limit does not cut the thinking. Leave out the truncate rule")
            self._warn("past limit", f"{billed}, so that limit seems to leave out the thinking")
        if not request.rule.thinks and (answer.thinking or answer.reasoning_tokens):
            raise CellFault(self._not_off(f"it thought for {lengths.thinking:,} tokens"))

    def _count_output(self, request: Request, budget: int | None, thinking: int) -> None:
        if not request.rule.thinks and self._is_mostly_wrong(_OFF, thinking > 0):
            self._fault = self._not_off("far more tokens are billed than shown")
        if self._fields and budget is not None and thinking >= budget / 2:
            field, is_past = self._fields.thinking[0], thinking > far_past(budget)
            seen = f"with {budget:,}, {self._server.title} let the model think for {thinking:,} tokens"
            if self._is_mostly_wrong(budget, is_past):
                self._fault = (
                    f"the budget in {field} is not kept: {seen}. It may ignore that field for this model, or have a "
                    "minimum. Give larger budgets in thinking=, or sweep levels with rules=[tl.Effort(['low', 'high'])]"
                )
            if is_past:
                self._warn("past budget", f"The budget in {field} was not kept for some outputs: {seen}")
        if budget or _asks_for_thinking(request) or (request.level and thinking):
            self._tally[_TOLD_TO_THINK, thinking > 0] += 1
        elif self._fields and request.rule.injects and budget is None:
            self._tally[_UNLIMITED, thinking > 0] += 1

    def _is_mostly_wrong(self, kind: Hashable, is_wrong: bool) -> bool:
        """Counts an output, and tests its kind. Tested so often, a bare majority of wrong ones would come by chance."""
        self._tally[kind, is_wrong] += 1
        return is_wrong and self._tally[kind, True] >= _EVIDENCE * (self._tally[kind, False] + 1)

    def _not_off(self, evidence: str) -> str:
        return (
            f"{json.dumps(self._server.switch_off())} does not turn off this model's thinking on {self._server.title}: "
            f"{evidence}. Leave out the off rule, or give connect the model's own switch, which that rule then turns "
            "off, as in extra_body={'thinking': {'type': 'enabled'}}"
        )

    def _scores(self, answer: UsageAnswer, lengths: Lengths) -> list[Score]:
        """Once the service has shown that it gives them, an answer without any is kept, since it is paid for."""
        title, scores = self._server.title, answer.scores(lengths)
        self._has_scored_thinking |= bool(scores and lengths.thinking)
        if scores is None and (answer.thinking or answer.reply or answer.billed_tokens > _MARKUP):
            if not self._has_scored_thinking:
                what = "of the response alone, and none of the thinking" if answer.entries else "of no token"
                raise BackendError(f"{title} gave the log-probabilities {what}: leave out logprobs=True")
            self._warn("unscored", f"For some outputs {title} gave no usable log-probabilities, and theirs are NaN")
        return scores or []

    def _warn(self, fact: str, sentence: str) -> None:
        self._facts.setdefault(fact, sentence)
        self.warn_once(fact.replace(" ", "_"), sentence)  # runs store the names of some facts with a space


def _asks_for_thinking(request: Request) -> bool:
    levels = (level for name, level in request.level.items() if is_level(name) or name in SWITCHES)
    return any(level not in _NEED_NOT_THINK for level in levels)


def _thinking_end(request: Request, budget: int | None, answer: UsageAnswer, lengths: Lengths) -> str:
    """No service says that its budget closed the thinking, so a length just at the budget is taken to mean that."""
    if request.rule.thinks and not answer.stopped and not lengths.response:
        return "unfinished"
    if budget is not None:
        slack = 2 + budget * (0.1 if lengths.estimated else 0.01)
        if budget - slack <= lengths.thinking <= budget + slack + 6:
            return "budget"
    return "natural" if lengths.thinking else "off"
