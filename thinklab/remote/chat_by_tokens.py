"""`ChatByTokens`: chat requests to a server whose tokenizer we have, so that its answers become traces."""

from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from thinklab.chat.markers import PromptState
from thinklab.core.call_formats import read_calls, with_calls
from thinklab.core.cell_request import CellRequest, Method
from thinklab.core.completion import Reply
from thinklab.core.fields import Json
from thinklab.core.responses import FILTERED
from thinklab.core.sampling import Sampling
from thinklab.errors import BackendError, InputError
from thinklab.models.base import ModelInput
from thinklab.models.opening import Opening
from thinklab.models.prompts import Chat
from thinklab.remote import capabilities
from thinklab.remote.chat_model import AnswerReader, ChatModel
from thinklab.remote.diagnostics import FreeThinking, HiddenBudget
from thinklab.remote.http import Client
from thinklab.remote.responses import LONGEST_STEP, TEXT_SLACK, TokenAnswer, fork_of
from thinklab.remote.servers.base import Server, Setup
from thinklab.remote.servers.calls import Call, Rejected, ServedModel
from thinklab.rules.base import Rule, rule_names
from thinklab.rules.policy import Policy
from thinklab.rules.request import Request
from thinklab.rules.trace import Close, Fork, Trace


class ChatByTokens(ChatModel):
    chat: Chat
    has_answered = True  # `probed` has had an answer
    parsed = False  # the server splits the thinking from the response
    _budget_fault = ""  # why it cannot hold the budget of its own rule

    @classmethod
    def probed(cls, client: Client, served: ServedModel, dialect: Server, chat: Chat) -> Self:
        """The model, asked with the fields that the server takes. Raises `Rejected` where it has no chat."""
        for candidate in filter(None, (dialect, dialect.changed(chat_fields={}), dialect.basic_api())):
            model, question = cls(client, served, candidate, chat), capabilities.EASY_QUESTION
            answer = client.fetch(model.question_call(question, {"max_tokens": 12}).optional())
            if not isinstance(answer, Rejected):
                model.parsed = bool(answer.response.reasoning)
                # Where the server's template is longer than ours, less of the context is left.
                longer = (answer.response.prompt_tokens or 0) - len(chat.prompt(question, Request()).ids)
                return model.with_chat(replace(chat, context=chat.context - max(longer, 0)))
        raise answer

    def probe_budget(self) -> None:
        """Finds out whether the server holds the budget of its own rule, and what it injects there."""
        chat, markers, server = self.chat, self.chat.markers, self.dialect
        if markers is None or not server.budgets or chat.context < 2 * capabilities.ROOM:
            return
        prober, fields = capabilities.BudgetProber(self.client, chat, self.question_call), server.budgets[0]
        unlimited = prober.run(prober.by_chat(), capabilities.SHORT_BUDGETS[-1:])
        probes = prober.run(prober.by_chat(fields.thinking), capabilities.SHORT_BUDGETS)
        telling = [probe for probe in capabilities.against_unlimited(probes, unlimited) if not probe.obstacle]
        cut = [probe for probe in telling if probe.was_cut]
        if telling and not cut:
            self._budget_fault = f"ignores {fields.thinking[0]}"
        if len(cut) < 2:
            return

        sentence, decode, expected = capabilities.stop_sentence(cut), chat.vocabulary.decode, markers.inject
        marker_start, marker_end = markers.end.find(list(expected)) or (len(expected), len(expected))
        before, after = expected[:marker_start], expected[marker_end:]
        if not all(probe.exact for probe in cut) and decode(sentence).strip() == decode(before).strip():
            sentence = list(before)  # a parser may have stripped the white space
        seen_after = prober.injected_after_marker(fields)
        inject = (*sentence, *markers.end.ids, *(after if seen_after is None else seen_after))
        if decode(inject) != decode(expected):
            if chat.sequence_given:
                raise InputError(
                    f"{server.title} injects {decode(inject)!r} at the budget, and not {decode(expected)!r}: leave "
                    f"out think_truncate_prompt. {self.startup_advice(fields.rule)}".strip(),
                    "think_truncate_prompt",
                )
            self.chat = replace(chat, markers=replace(markers, inject=inject))
        if sentence and fields.needs_parser and not self.parsed:
            self._budget_fault = "has no reasoning parser, so it misses the model's close, and injects in the response"

    def startup_advice(self, kind: str, inject: tuple[int, ...] = ()) -> str:
        """A sentence on how to start the server for a rule's budget, with `inject` or else the chat's sequence."""
        fields, markers = self.dialect.fields_for(kind), self.chat.markers
        if fields is None or markers is None:
            return ""
        marker, sequence = markers.end.text, self.chat.vocabulary.decode(inject or markers.inject)
        if (counting := Rule(kind).counting) and counting.marker_last:
            sequence = sequence.partition(marker)[0] + marker
        setup = Setup(self.served.id, markers.start.text if markers.start else None, marker, sequence)
        lines = self.dialect.startup_lines(fields, setup)
        return f"Start it with: {' and '.join(lines)}" if lines else ""

    def with_chat(self, chat: Chat) -> Self:
        other = super().with_chat(chat)
        vars(other).pop("_opening", None)
        return other

    @cached_property
    def _opening(self) -> Opening:
        return Opening.of(self.chat, None, {})

    def _caveats(self) -> list[str]:
        chat_only = (
            "Chat only: each cell was a request of its own, and the server held its thinking budget. Where the server "
            "gave no token ids, lengths are those of its text, tokenised again"
        )
        return [*super()._caveats(), chat_only]

    # Refusals

    def check_rule(self, rule: Rule) -> None:
        """Refuses a rule that no chat request to this server can ask for."""
        server, markers, fields = self.dialect, self.chat.markers, self.dialect.fields_for(rule.kind)
        if rule.method is Method.NAMED_RULE:
            needs = "an early exit's probes need" if rule.takes_probes else f"the rule {rule.label} needs"
            message = f"{needs} token ids, and {server.title} is used through chat alone here"
            raise InputError(message + server.other_rules_hint, "rule")
        if not self._can_hold(rule):
            usable = [other for other in map(Rule, rule_names()) if self._can_hold(other)]
            *others, last = (other.kind for other in sorted(usable, key=lambda other: -other.baseline_rank))
            raise InputError(
                f"{server.title} is used through chat alone here, so it holds the budget itself, and has no field for "
                f"the {rule.kind} rule: choose from {', '.join(others)} and {last}, as in rules=[{others[0]!r}]"
                f"{server.other_rules_hint}",
                "rule",
            )
        if fields and not fields.sentence and (rule.stop_sentence or rule.inject):
            what = "stop sentence" if rule.stop_sentence else "injected sequence"
            raise InputError(
                f"a chat request cannot carry the {rule.kind} rule's {what}, which is an option of the server: start "
                "the server with it, and give the whole sequence to connect as think_truncate_prompt",
                "rule",
            )
        if fields and markers:
            single_tokens = all(marker and marker.id is not None for marker in (markers.start, markers.end))
            opener = markers.start.text if markers.start else None
            server.check_markers(opener, markers.end.text, single_tokens=single_tokens)
        # A server that takes no arguments for the template has a template of its own, and `check_cell` asks about that.
        if not rule.thinks and markers and server.takes_template_arguments and not self._opening.has_switch:
            raise InputError(
                "the off rule needs token ids here: no argument of the chat template turns the thinking off, and a "
                "chat request cannot add an empty thinking block",
                "rule",
            )
        super().check_rule(rule)

    def _can_hold(self, rule: Rule) -> bool:
        return not rule.thinks or rule.truncates or rule.prompt_only or bool(self.dialect.fields_for(rule.kind))

    def check_request(self, request: Request) -> None:
        super().check_request(request)
        if self._budget_fault and request.thinking is not None and request.rule.kind == self.default_rule:
            message = f"{self.dialect.title} {self._budget_fault}. {self.startup_advice(self.default_rule)}"
            raise InputError(message.strip(), "rule")
        self.dialect.check_cell(self._cell(request, self.chat.context, ""), request.sampling, logprobs=request.logprobs)

    # Requests

    def has_room_for(self, model_input: ModelInput) -> bool:
        return self.chat.policy(model_input.prompt, model_input.request).max_tokens > 0

    def cell_of(self, model_input: ModelInput) -> CellRequest:
        chat, (_, prompt, request, _) = self.chat, model_input
        max_tokens = chat.policy(prompt, replace(request, thinking=None)).max_tokens
        cell = self._cell(request, max_tokens, chat.markers.end.text if chat.markers else "")
        if isinstance(cell.inject, tuple):
            cell = replace(cell, inject=chat.vocabulary.decode(cell.inject))
        if not cell.thinks and self.dialect.takes_template_arguments:
            cell = replace(cell, template_arguments={**cell.template_arguments, **self._opening.off_arguments})
        return replace(cell, open_prompt_tokens=prompt.state.inside, xml_tool_calls=chat.template.has_xml_tool_calls)

    def cell_call(self, server: Server, cell: CellRequest, model_input: ModelInput) -> Call:
        return self._call(model_input, server.request_for(cell))

    def question_call(self, question: str, fields: Json, **options: Any) -> Call:
        """A test request, greedy by default. `fields` are in the server's spelling, and `options` a `Request`'s."""
        messages, request = [{"role": "user", "content": question}], Request(**options)
        model_input = ModelInput(messages, self.chat.prompt(question, request), request, 0)
        return self._call(model_input, self.dialect.lifted(fields))

    def _call(self, model_input: ModelInput, fields: Json) -> Call:
        server, (messages, prompt, request, seed) = self.dialect, model_input
        body = {"model": self.served.id, "messages": messages, **fields}
        if request.logprobs:
            body |= server.chat_logprob_fields
        body |= server.sampler.all_fields(request.sampling, seed) | server.chat_fields
        return server.chat_call(body, partial(TokenAnswer.of, chat=self.chat, state=prompt.state, parsed=self.parsed))

    def _short_output(self, sampling: Sampling, scored: bool) -> capabilities.ScoredTokens:
        """It is too short to get past the thinking."""
        text, fields = capabilities.LOGPROB_TEXT, {"max_tokens": capabilities.LOGPROB_TOKENS}
        answer = self.client.fetch(self.question_call(text, fields, sampling=sampling, logprobs=scored))
        return list(zip(answer.tokens, answer.scores(self.chat), strict=True))

    def answer_reader(self) -> AnswerReader:
        return _TokenReader(self)


class _TokenReader(AnswerReader):
    """Finds where the thinking closed, and whether the budget closed it. It stops where the server ignores a rule."""

    def __init__(self, model: ChatByTokens) -> None:
        super().__init__()
        self._model, self._chat = model, model.chat
        self._closes = HiddenBudget(partial(capabilities.closes_at, model))
        self._kept: Counter[str] = Counter()  # by rule: the outputs that kept it, less those that did not

    def output(self, model_input: ModelInput, answer: TokenAnswer, facts: dict[str, str]) -> tuple[Trace, int]:
        if answer.hides_thinking:
            raise BackendError(
                "the server counts far more tokens than it shows: its thinking is hidden, so it cannot be measured "
                "with a tokenizer. Connect with budget_field= or server='hosted', which take the counts from usage"
            )
        self._observe_repeats(model_input, tuple(answer.tokens), len(answer.tokens), whole=answer.stopped)
        trace = self._trace(model_input, answer)
        trace.facts = facts
        if trace.finish == "stop" and (trace.policy.tools or answer.response.tool_calls):
            self._take_calls(trace, answer)
        if model_input.request.logprobs:
            trace.scores = answer.scores(self._chat)
        if answer.response.finish_reason == FILTERED:
            trace.finish = FILTERED
        return trace, answer.counted_tokens or len(trace.tokens)

    def empty_output(self, model_input: ModelInput, finish_reason: str) -> Trace:
        trace = Trace(self._chat.policy(model_input.prompt, model_input.request))
        trace.finish = finish_reason
        return trace

    def finish(self) -> None:
        super().finish()
        self._closes.finish()

    def _trace(self, model_input: ModelInput, answer: TokenAnswer) -> Trace:
        chat, tokens, (_, prompt, request, _) = self._chat, answer.tokens, model_input
        has_reasoning = bool((answer.response.reasoning or "").strip())
        if request.rule.thinks and prompt.state.closed and has_reasoning:  # the server's template differs from ours
            prompt = replace(prompt, state=PromptState())
        if not request.rule.thinks and chat.markers and (has_reasoning or chat.markers.end.find(tokens)):
            self._warn(request.rule, "the model thought although thinking was turned off")
        policy = chat.policy(prompt, request)
        trace = answer.thinking_trace(policy)
        if policy.thinks:
            close = trace.close
            if close and close.kind == "off":  # the model opened no block
                return trace
            if tokens and policy.keep is None and (not close or close.kind == "natural"):
                thought = close.at if close else len(tokens)
                self._closes.observe(FreeThinking(hash(tuple(prompt.ids)), thought, policy.max_tokens, bool(close)))
            self._mark_budget(trace, policy, request.rule, tokens, 0 if answer.exact else TEXT_SLACK)
        if trace.close and not trace.finish:
            trace.reply(tokens[len(trace.tokens) :])
            # An EOS right after the last token that the budget allows is as good as certain to be a forced one.
            limit = trace.reply_limit
            if limit is not None and trace.close.kind != "off" and len(trace.tokens) > trace.close.end + limit:
                trace.finish = "response_budget"
        return trace

    def _take_calls(self, trace: Trace, answer: TokenAnswer) -> None:
        """The server's calls count. Under a tool_choice, or in a format that we cannot read, the tokens show none."""
        tools, served = trace.policy.tools, list(answer.response.tool_calls)
        outcome = trace.outcome()
        if served and read_calls(outcome.graded_reply, tools).calls != served:
            trace.served_reply = Reply(with_calls(answer.response.text, served, self._chat.tool_support.format, tools))
        elif not served and (graded := self._unparsed(outcome.graded_reply)):
            trace.served_reply = Reply(outcome.reply, outcome.leaked, outcome.reopened, graded)

    def _mark_budget(self, trace: Trace, policy: Policy, rule: Rule, tokens: list[int], slack: int) -> None:
        """Changes a natural close into the budget's, if it lies where the rule cuts."""
        close = trace.close
        at = close.at if close else len(trace.tokens)
        fork = fork_of(policy, tokens[:at])
        if fork is None or at < fork.at - slack:
            return
        assert policy.markers is not None
        marker_start, marker_end = policy.markers.end.find(list(fork.forced)) or (0, len(fork.forced))
        sentence, after = list(fork.forced[:marker_start]), list(fork.forced[marker_end:])
        has_sentence = tokens[at - len(sentence) : at] == sentence and at - len(sentence) >= fork.at - slack
        if has_sentence:
            at -= len(sentence)
        late, overshoot = at - fork.at, f"it let the model think for {at:,} tokens where the rule keeps {fork.at:,}"
        if late > LONGEST_STEP + (0 if has_sentence else len(sentence)):
            self._broken(rule, policy, overshoot)
        elif close is None or close.kind != "natural":  # max_tokens or an EOS came first
            return
        elif has_sentence or slack:
            self._kept[rule.label] += 1
            if has_sentence and late > slack:
                self._warn(rule, overshoot)
            end = close.end + len(after) if tokens[close.end : close.end + len(after)] == after else close.end
            trace.tokens[:], trace.close = tokens[:end], Close("budget", at, end)
            trace.forks.append(Fork(at, tuple(tokens[at:end])))
        elif late or not policy.close_wins_tie:
            self._broken(rule, policy, "it closed the thinking without the stop sentence")

    def _broken(self, rule: Rule, policy: Policy, how: str) -> None:
        """An odd output is what the server gives for that request. If most are so, the rule is not being measured."""
        self._kept[rule.label] -= 1
        if self._kept[rule.label] < 0:
            advice = self._model.startup_advice(rule.kind, policy.inject)
            message = f"the server does not keep the {rule.label} rule: {how}. `thinklab audit` says more. {advice}"
            raise BackendError(message.strip())
        self._warn(rule, how)

    def _warn(self, rule: Rule, how: str) -> None:
        text = f"the server does not always keep the {rule.label} rule: {how}. The rows show what it gives."
        self.warn_once("rule_not_always_kept", f"{text} `thinklab audit` says more.", subject=rule.label)
