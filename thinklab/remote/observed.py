"""Reads outputs whose budget the server held: where the thinking closed, and whether the budget closed it."""

import warnings
from collections import Counter
from dataclasses import replace

from thinklab.budgets.dialect import BudgetFields
from thinklab.budgets.markers import PromptState
from thinklab.budgets.mechanisms import MECHANISMS
from thinklab.budgets.policy import Policy
from thinklab.budgets.request import Request
from thinklab.budgets.startup import Setup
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


def fork_of(policy: Policy, thinking: list[int]) -> Fork | None:
    """Where the rule cuts a thinking that starts so and never closes, and what it injects."""
    if policy.keep is None:
        return None
    endless = thinking + [policy.vocabulary.encode("a")[-1]] * (policy.keep + _LONGEST_STEP)
    return Trace(replace(policy, max_tokens=len(endless) + 1)).think(endless)


def cure(route: ChatRoute, fields: BudgetFields | None, inject: tuple[int, ...] = ()) -> str:
    """A sentence on how to start the server for a budget, with `inject` or else the chat's sequence."""
    if fields is None or (markers := route.chat.markers) is None:
        return ""
    marker, sequence = markers.end.text, route.chat.vocabulary.decode(inject or markers.inject)
    if MECHANISMS[fields.rule].marker_last:
        sequence = sequence.partition(marker)[0] + marker
    lines = fields.startup(Setup(route.model, markers.start.text if markers.start else None, marker, sequence))
    return f" Start it with: {' and '.join(lines)}" if lines else ""


class Observer:
    """Makes traces of chat answers, and stops where the server does not keep its budget."""

    def __init__(self, route: ChatRoute, closes: CloseWatch | None = None) -> None:
        self._route = route
        self._warned: set[str] = set()
        self._kept: Counter[str] = Counter()  # by rule: the outputs that kept it, less those that did not
        self.seeds, self.levels, self.closes, self.gaps = SeedWatch(), LevelWatch(), closes or CloseWatch(), GapWatch()

    def conclude(self) -> None:
        for watch in (self.seeds, self.levels, self.closes, self.gaps):
            watch.conclude()

    def trace(self, ask: Ask, answer: ChatAnswer) -> Trace:
        chat, (_, prompt, request, seed) = self._route.chat, ask
        if request.rule.thinks and prompt.state.closed and answer.reasoning.strip():  # the server's template differs
            prompt = replace(prompt, state=PromptState())
        policy = chat.policy(prompt, request)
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
        self._note_budget(trace, policy, request, tokens, 0 if exact else TEXT_SLACK)
        if trace.close and not trace.finish:
            trace.reply(tokens[len(trace.tokens) :])
            limit, close = trace.reply_limit, trace.close
            # An EOS right after the last token that the budget allows is as good as certain to be a forced one.
            if limit is not None and close.kind != "off" and len(trace.tokens) > close.end + limit:
                trace.finish = "response_budget"
        return trace

    def _note_budget(self, trace: Trace, policy: Policy, request: Request, tokens: list[int], slack: int) -> None:
        close = trace.close
        at = close.at if close else len(trace.tokens)
        if not policy.thinks or (fork := fork_of(policy, tokens[:at])) is None or at < fork.at - slack:
            return
        assert policy.markers is not None
        marker = policy.markers.end.find(list(fork.forced)) or (0, len(fork.forced))
        sentence, after = list(fork.forced[: marker[0]]), list(fork.forced[marker[1] :])
        has_sentence = tokens[at - len(sentence) : at] == sentence and at - len(sentence) >= fork.at - slack
        at -= len(sentence) * has_sentence
        late = at - fork.at
        if late > _LONGEST_STEP + len(sentence) * (not has_sentence):
            self._broken(request, policy, f"it let the model think for {at:,} tokens where the rule keeps {fork.at:,}")
        elif close is None or close.kind != "natural":  # max_tokens or an EOS came first
            return
        elif has_sentence or slack:
            self._kept[request.rule.label] += 1
            if has_sentence and late > slack:
                self._warn(request, f"it let the model think for {at:,} tokens where the rule keeps {fork.at:,}")
            end = close.end + len(after) * (tokens[close.end : close.end + len(after)] == after)
            trace.tokens[:], trace.close = tokens[:end], Close("budget", at, end)
            trace.forks.append(Fork(at, tuple(tokens[at:end])))
        elif late or not policy.close_wins_tie:
            self._broken(request, policy, "it closed the thinking without the stop sentence")

    def _broken(self, request: Request, policy: Policy, what: str) -> None:
        """An odd output is what the server gives for that request. If most are so, the rule is not being measured."""
        label = request.rule.label
        self._kept[label] -= 1
        if self._kept[label] < 0:
            advice = cure(self._route, self._route.dialect.fields_for(request.rule.kind), policy.inject)
            raise BackendError(
                f"the server does not keep the {label} rule: {what}. `thinklab audit` says more.{advice}"
            )
        self._warn(request, what)

    def _warn(self, request: Request, what: str) -> None:
        if request.rule.label not in self._warned:
            self._warned.add(request.rule.label)
            message = (
                f"the server does not always keep the {request.rule.label} rule: {what}. The rows show what it gives "
                "for these requests. `thinklab audit` says more."
            )
            warnings.warn(message, ThinklabWarning, stacklevel=3)
