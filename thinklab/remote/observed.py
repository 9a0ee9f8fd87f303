"""Reads outputs whose budget the server held: where the thinking closed, and whether the budget closed it."""

import warnings
from dataclasses import replace

from thinklab.budgets.markers import PromptState
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import Request
from thinklab.budgets.rules import as_started
from thinklab.budgets.trace import Close, Fork, Trace
from thinklab.chat.model import Ask
from thinklab.errors import BackendError, ThinklabWarning
from thinklab.remote.chat_route import ChatAnswer, ChatRoute
from thinklab.remote.closes import CloseWatch
from thinklab.remote.logprobs import GapWatch
from thinklab.remote.repeats import LevelWatch, SeedWatch, is_random

TEXT_SLACK = 3  # tokens by which a count from text may be off
_LONGEST_STEP = 8  # a close that comes later than this after the budget is taken for the model's own


def read_thinking(policy: Policy, tokens: list[int]) -> Trace:
    """The trace of `tokens` up to their close, with nothing forced."""
    trace = Trace(replace(policy, keep=None, on_eos=(), waits=0, max_tokens=len(tokens)))
    if not trace.close and not trace.finish:
        trace.think(tokens)
    return trace


def cut_of(policy: Policy, thinking: list[int]) -> int | None:
    """How many tokens the rule keeps of a thinking that starts so and never closes."""
    if policy.keep is None:
        return None
    endless = thinking + [policy.vocabulary.encode("a")[-1]] * (policy.keep + _LONGEST_STEP)
    fork = Trace(replace(policy, max_tokens=len(endless) + 1)).think(endless)
    return fork.at if fork else None


class Observer:
    """Makes traces of chat answers, and warns once where the server does not keep its budget."""

    def __init__(self, route: ChatRoute) -> None:
        self._route = route
        self._warned: set[str] = set()
        self.seeds, self.levels, self.closes, self.gaps = SeedWatch(), LevelWatch(), CloseWatch(), GapWatch()

    def conclude(self) -> None:
        for watch in (self.seeds, self.levels, self.closes, self.gaps):
            watch.conclude()

    def trace(self, ask: Ask, answer: ChatAnswer) -> Trace:
        chat, (_, prompt, request, seed) = self._route.chat, ask
        if request.rule.thinks and prompt.state.closed and answer.reasoning.strip():  # the server's template differs
            prompt = replace(prompt, state=PromptState())
        policy = chat.policy(prompt, replace(request, rule=as_started(request.rule, chat.markers)))
        tokens, exact, hidden = self._route.output(answer, prompt.state)
        if hidden:
            raise BackendError(
                "the server counts far more tokens than it shows: its thinking is hidden, so it cannot be measured "
                "with a tokenizer. Connect with budget_field= or server='hosted', which take the counts from usage"
            )
        if not policy.max_tokens:  # no server takes max_tokens 0
            tokens = []
        if is_random(request.sampling) and (request.thinking is None or request.thinking >= SeedWatch.SHORTEST):
            key = hash((tuple(prompt.ids), request.rule, request.thinking, request.response))
            self.seeds.see(key, seed, tokens, whole=answer.stopped)
        self.levels.see_level(ask, tokens, whole=answer.stopped)
        markers, trace = policy.markers, read_thinking(policy, tokens)
        if request.logprobs:
            trace.scores = self._route.scores(answer, tokens)
            if len(answer.entries) != len(tokens) or answer.tokens is None:  # otherwise only forced tokens lack one
                self.gaps.see(tokens, trace.scores, chat.vocabulary)
        if not request.rule.thinks and markers and (answer.reasoning.strip() or markers.end.find(tokens)):
            self._warn(request, "the model thought although thinking was turned off")
        if policy.thinks and trace.close and trace.close.kind == "off":
            return trace
        if tokens and policy.thinks and policy.keep is None and (not trace.close or trace.close.kind == "natural"):
            thought = trace.close.at if trace.close else len(tokens)
            self.closes.see(prompt.ids, thought, policy.max_tokens, closed=trace.close is not None)
        self._note_budget(trace, policy, request, 0 if exact else TEXT_SLACK)
        if trace.close and not trace.finish:
            trace.reply(tokens[len(trace.tokens) :])
            limit, close = trace.reply_limit, trace.close
            # An EOS right after the last token that the budget allows is as good as certain to be a forced one.
            if limit is not None and close.kind != "off" and len(trace.tokens) > close.end + limit:
                trace.finish = "response_budget"
        return trace

    def _note_budget(self, trace: Trace, policy: Policy, request: Request, slack: int) -> None:
        close, tokens = trace.close, trace.tokens
        at = close.at if close else len(tokens)
        if not policy.thinks or (cut := cut_of(policy, tokens[:at])) is None:
            return
        assert policy.markers is not None
        marker = policy.markers.end.find(list(policy.inject))
        sentence = list(policy.inject[: marker[0] if marker else 0])
        if tokens[cut:at] == sentence[: max(at - cut, 0)] and not close:  # max_tokens ended the injection
            return
        if sentence and tokens[:at][-len(sentence) :] == sentence:
            at -= len(sentence)
        elif sentence and close and at == cut and not slack and not policy.close_wins_tie:
            fields = self._route.dialect.fields_for(request.rule.kind)
            flag = f", which it may take only as {fields.sentence_flag}" if fields and fields.sentence_flag else ""
            self._warn(request, f"it closed the thinking without the stop sentence{flag}")
        if at - cut > slack:
            self._warn(request, f"it let the model think for {at:,} tokens where the rule keeps {cut:,}")
        if close and close.kind == "natural" and -slack <= at - cut <= _LONGEST_STEP:
            trace.close = Close("budget", close.at, close.end)
            trace.forks.append(Fork(at, tuple(tokens[at : close.end])))

    def _warn(self, request: Request, what: str) -> None:
        if request.rule.label not in self._warned:
            self._warned.add(request.rule.label)
            fields = self._route.dialect.fields_for(request.rule.kind)
            cure = f" Start it with {fields.flags}." if fields and fields.flags else ""
            message = (
                f"the server does not keep the {request.rule.label} rule: {what}. The results show what it did, and "
                f"not what was asked for.{cure} `thinklab audit` says more."
            )
            warnings.warn(message, ThinklabWarning, stacklevel=3)
