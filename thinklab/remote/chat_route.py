"""Chat requests, in which the server holds the budget by its own fields, and their answers as tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from thinklab.budgets.dialect import Server
from thinklab.budgets.fields import Json, dotted, nested
from thinklab.budgets.markers import PromptState
from thinklab.budgets.mechanisms import MECHANISMS, Budgets
from thinklab.budgets.request import Request, Sampling
from thinklab.budgets.rules import Rule
from thinklab.budgets.scores import Score
from thinklab.budgets.startup import Setup
from thinklab.chat.opening import Opening
from thinklab.chat.prompts import Chat, Prompt
from thinklab.chat.template import Messages
from thinklab.errors import InputError
from thinklab.remote.chat_apis import CHAT_APIS, check_empty, is_filtered
from thinklab.remote.client import Call, Client, Garbled, Rejected
from thinklab.remote.logprobs import Entry, by_text, chat_entries, in_order
from thinklab.remote.routes import LOOPED, finished_by_stop, first_choice
from thinklab.remote.session import checked_ids

_PROBE = [{"role": "user", "content": "Ann has 58 cups. Ann drops 35. How many cups does Ann have now?"}]
_LOST_IN_PARSING = 16  # tokens, at most: markers and the white space around them


class ChatAnswer(NamedTuple):
    """An answer as the server gave it."""

    tokens: list[int] | None
    reasoning: str
    content: str
    stopped: bool
    usage: Json
    entries: Sequence[Entry] = ()  # its log-probabilities
    filtered: bool = False


class Output(NamedTuple):
    tokens: list[int]
    exact: bool  # False for text that was tokenised again, to another number of tokens than the server counted
    hidden: bool = False  # the server counted much more than it showed


def cell_fields(server: Server, request: Request, max_tokens: int, marker: str) -> Json:
    """A chat request's budgets, level and arguments for the template."""
    rule = request.rule
    spelled = (
        rule.mechanism.request_fields(rule, Budgets(request.thinking, response, max_tokens), marker, server)
        for response in (request.response, None)
    )
    fields = next(filter(None, spelled), {"max_tokens": 1 if request.thinking == 0 else max_tokens})
    arguments = rule.mechanism.template_arguments(request.template_arguments)
    fields = nested(
        dotted({"chat_template_kwargs": arguments} if arguments else {}) | dotted(fields) | dict(request.level)
    )
    if "chat_template_kwargs" in fields and not server.takes_template_arguments:
        raise InputError(f"{server.title} takes no arguments for the chat template", "chat_template_kwargs")
    return fields


@dataclass(frozen=True)
class ChatRoute:
    model: str
    dialect: Server
    chat: Chat
    splits: bool = False  # the server parts the thinking from the reply

    @classmethod
    def probed(cls, client: Client, model: str, dialect: Server, chat: Chat) -> "ChatRoute":
        """The route with the fields that this server takes. Raises a `Rejected` where it has no chat."""
        candidates = [dialect, replace(dialect, chat_fields={}), *filter(None, [dialect.fallback])]
        for candidate in candidates:
            call = cls(model, candidate, chat).call(_PROBE, {"max_tokens": 12}, Sampling(), 0)
            if isinstance(answer := client.fetch(call._replace(optional=True)), ChatAnswer):
                # Where the server's template is longer than ours, less of the context is left.
                extra = (answer.usage.get("prompt_tokens") or 0) - len(chat.prompt(_PROBE, Request()).ids)
                return cls(
                    model, candidate, replace(chat, context=chat.context - max(extra, 0)), bool(answer.reasoning)
                )
        assert isinstance(answer, Rejected)
        raise answer

    def check(self, rule: Rule) -> None:
        """Refuses a rule that no chat request to this server can ask for."""
        dialect = self.dialect
        if rule.early_exit:
            message = f"an early exit's probes need token ids, and {dialect.title} is used through chat alone here"
            raise InputError(message + dialect.for_other_rules, "rule")
        if not rule.mechanism.runs_on(rule, dialect):
            *others, last = (kind for kind, each in MECHANISMS.items() if each.runs_on(Rule(kind), dialect))
            raise InputError(
                f"{dialect.title} is used through chat alone here, so it holds the budget itself, and has no field for "
                f"the {rule.kind} rule: choose from {', '.join(others)} and {last}, as in rules=[{others[0]!r}]"
                f"{dialect.for_other_rules}",
                "rule",
            )
        if (rule.stop_sentence or rule.inject) and (fields := dialect.fields_for(rule.kind)) and not fields.sentence:
            what = "stop sentence" if rule.stop_sentence else "injected sequence"
            raise InputError(
                f"a chat request cannot carry the {rule.kind} rule's {what}, which is an option of the server: start "
                "the server with it, and give the whole sequence to connect as think_truncate_prompt",
                "rule",
            )
        markers, fields = self.chat.markers, dialect.fields_for(rule.kind)
        if markers and fields and fields.markers:
            ours = tuple(each.text if each and each.id is not None else None for each in (markers.start, markers.end))
            if ours != fields.markers:
                raise InputError(fields.other_markers(dialect.title), "rule")
        # A server that takes no arguments for the template has a template of its own, and is asked what that does.
        if not rule.thinks and markers and dialect.takes_template_arguments and not self._opening.has_switch:
            raise InputError(
                "the off rule needs token ids here: no argument of the chat template turns the thinking off, and a "
                "chat request cannot add an empty thinking block",
                "rule",
            )

    @cached_property
    def _opening(self) -> Opening:
        return Opening.of(self.chat, None, {})

    def budgeted(self, messages: Messages, prompt: Prompt, request: Request, seed: int) -> Call:
        """The request of one cell. A response budget that the server has no field for is held on its answer."""
        rule, room = request.rule, self.chat.policy(prompt, replace(request, thinking=None)).max_tokens
        if isinstance(rule.inject, tuple):
            request = replace(request, rule=rule.injecting(self.chat.vocabulary.decode(rule.inject)))
        if not rule.thinks and self.dialect.takes_template_arguments:
            request = replace(request, template_arguments={**request.template_arguments, **self._opening.off_arguments})
        ending = self.chat.markers.end.text if self.chat.markers else ""
        if request.thinking is not None and (own := self.dialect.fields_for(rule.kind)):
            request = replace(request, thinking=own.for_prompt(request.thinking, prompt.state.inside))
            longer = own.ending(Setup(self.model, None, ending, "", self._opening.xml_tool_calls))
            ending = longer if str(request.rule.inject).endswith(longer) else ending
        fields = cell_fields(self.dialect, request, room, ending)
        return self.call(messages, fields, request.sampling, seed, scored=request.logprobs)

    def call(
        self, messages: Messages, fields: Mapping[str, Any], sampling: Sampling, seed: int, *, scored: bool = False
    ) -> Call:
        dialect = self.dialect
        fields = {**fields, **dialect.chat_logprob_fields} if scored else fields
        body = {**dialect.lifted(dict(fields)), **dialect.sampling(sampling, seed), **dialect.chat_fields}
        return CHAT_APIS[dialect.chat_api]({"model": self.model, "messages": messages, **body}, self._read)

    def output(self, answer: ChatAnswer, state: PromptState) -> Output:
        """The server's ids where it gave them; otherwise its text, put together again and tokenised."""
        chat, count, tokens = self.chat, answer.usage.get("completion_tokens"), answer.tokens
        if tokens is None:
            tokens = list(chat.vocabulary.encode_fragment(self._text(answer, state, count)))
        ended = [*tokens, chat.eos[0]] if answer.stopped and not (tokens and tokens[-1] in chat.eos) else tokens
        if answer.tokens is not None or count in (len(ended), len(tokens)):
            return Output(ended, exact=True)
        hidden = not answer.reasoning and (count or 0) > 1.1 * len(tokens) + _LOST_IN_PARSING
        return Output(ended, exact=False, hidden=hidden)

    def scores(self, answer: ChatAnswer, tokens: list[int]) -> list[Score]:
        """One for each token of the answer's `output`."""
        if answer.tokens is not None and (scores := in_order(answer.entries, len(tokens), stopped=answer.stopped)):
            return scores[: len(tokens)]
        return by_text(answer.entries, self.chat.vocabulary.pieces(tokens), (answer.reasoning, answer.content))

    def _text(self, answer: ChatAnswer, state: PromptState, count: int | None) -> str:
        markers = self.chat.markers
        if markers is None:
            return answer.reasoning + answer.content
        start, end = markers.start.text if markers.start else "", markers.end.text
        if not answer.reasoning and (answer.content or answer.stopped or state.closed):
            raw = not self.splits or state.closed or end in answer.content or (start and start in answer.content)
            # A parser drops an empty block, but the server's count still holds it.
            if raw or (not state.opened and (count or 0) <= len(self.chat.vocabulary.encode(answer.content)) + 1):
                return answer.content.removeprefix(start) if state.opened else answer.content
        return ("" if state.opened else start) + answer.reasoning + (end + answer.content if answer.content else "")

    def _read(self, answer: Any) -> ChatAnswer:
        choice, usage = first_choice(answer), answer.get("usage") or {}
        message, filtered = choice.get("message") or {}, is_filtered(choice)
        stopped = not filtered and finished_by_stop(choice["finish_reason"])
        reasoning, content = message.get("reasoning_content") or message.get("reasoning") or "", message.get("content")
        if not isinstance(reasoning, str) or not isinstance(content, str | None):
            raise Garbled("its message is not text")
        tokens = choice.get("token_ids") or choice.get("response_token_ids") or message.get("completion_token_ids")
        entries = chat_entries(choice)
        if not tokens:
            listed = [entry.id for entry in entries]
            tokens = listed if None not in listed and len(listed) == usage.get("completion_tokens") else None
        ids = checked_ids(tokens, self.chat) if tokens else None
        if choice["finish_reason"] == LOOPED:  # repeats may merge when they are tokenised again, which hides nothing
            usage = {}
        elif not (ids or reasoning or content or filtered):
            check_empty(message, usage.get("completion_tokens"), stopped=stopped)
        return ChatAnswer(ids, reasoning, content or "", stopped, usage, entries, filtered)
