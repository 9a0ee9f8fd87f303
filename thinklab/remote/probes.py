"""Short greedy chat requests that show where a server cuts the thinking, and what it injects there."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from thinklab.budgets.dialect import BudgetFields
from thinklab.budgets.fields import Json, nested
from thinklab.budgets.markers import PromptState
from thinklab.budgets.request import Request, Sampling
from thinklab.chat.prompts import Chat, Prompt
from thinklab.errors import InputError
from thinklab.remote.chat_route import ChatAnswer, ChatRoute, Output
from thinklab.remote.client import Call, Client, Rejected
from thinklab.remote.observed import TEXT_SLACK, cure, read_thinking

# Any model thinks about these for a while, the demo model too.
QUESTIONS = (
    "Noor buys 36 hats at $87 each, 47 plums at $58 each and 13 coins at $57 each. How many dollars does Noor pay?",
    "Ida has 34 eggs. Ida wins 56. Ida buys 8. Ida loses 9. Ida gives away 44. Ida buys 47. Ida sells 4. Ida gives "
    "away 58. Ida drops 22. Ida buys 36. How many eggs does Ida have now?",
)
ROOM = 96  # tokens after the budget, for an overshoot and a stop sentence
MARGIN = 10  # a probe tells nothing unless the model would have thought this much longer
_SHORT_BUDGETS = (3, 7)

Asker = Callable[[str, int], Call]  # of a question and a budget


class Probe(NamedTuple):
    """One output, taken apart."""

    prompt: Prompt
    budget: int
    thinking: list[int]  # all before the close
    closed: bool
    reply: list[int]  # all after it, without EOS
    exact: bool
    obstacle: str = ""  # why it tells nothing


Pairs = list[tuple[Probe, Probe]]  # each with the output that its question has without a budget


class Prober:
    def __init__(self, client: Client, route: ChatRoute) -> None:
        self._client, self._route, self._chat = client, route, route.chat

    def by_chat(self, names: Sequence[str] = (), others: Json | None = None) -> Asker:
        """Sends the budget in the fields `names`."""

        def call(question: str, budget: int) -> Call:
            room = min(budget + ROOM, self._chat.context - len(self._chat.prompt(question, Request()).ids))
            fields = {"max_tokens": room, **(others or {}), **dict.fromkeys(names, budget)}
            return self._route.call([{"role": "user", "content": question}], nested(fields), Sampling(), 0)

        return call

    def probes(self, ask: Asker, budgets: Sequence[int], questions: Sequence[str] = QUESTIONS) -> list[Probe]:
        asked = [(question, budget) for question in questions for budget in budgets]
        answers = self._client.fetch_all(ask(*one)._replace(optional=True) for one in asked)
        return [self._probe(*one, answer) for one, answer in zip(asked, answers, strict=True)]

    def _probe(self, question: str, budget: int, answer: ChatAnswer | Output | Rejected) -> Probe:
        prompt = self._chat.prompt(question, Request())
        if isinstance(answer, Rejected):
            return Probe(prompt, budget, [], False, [], False, f"refused with HTTP {answer.status}: {answer.reason}")
        tokens, exact, hidden = answer if isinstance(answer, Output) else self._route.output(answer, prompt.state)
        trace = read_thinking(self._chat.policy(prompt, Request()), tokens)
        close, obstacle = trace.close, "the server hides the thinking" if hidden else ""
        if trace.unopened or (close and close.kind == "off"):
            return Probe(prompt, budget, [], False, tokens, exact, obstacle or "the model did not think")
        if close is None or close.kind != "natural":
            return Probe(prompt, budget, tokens, False, [], exact, obstacle)
        if not prompt.state.opened and trace.opener is None and close.at > 1:  # the server's template opens the block
            prompt, exact = replace(prompt, state=PromptState(opened=True)), False
        reply = tokens[close.end : len(tokens) - (tokens[-1] in self._chat.eos)]
        return Probe(prompt, budget, tokens[: close.at], True, reply, exact, obstacle)

    def after_marker(self, fields: BudgetFields) -> list[int] | None:
        """What is injected after the marker, if a response budget shows it: all but the tokens that this allows."""
        if not fields.response:
            return None
        ask = self.by_chat([fields.response], dict.fromkeys(fields.thinking, _SHORT_BUDGETS[-1]))
        one, two = self.probes(ask, (1, 2), QUESTIONS[:1])
        return one.reply[:-1] if one.exact and one.reply and two.reply[:-1] == one.reply else None


def long_enough(probes: list[Probe], free: list[Probe]) -> Pairs:
    """The probes whose question the model would have thought about for longer."""
    unbudgeted = {tuple(probe.prompt.ids): probe for probe in free}
    pairs = [(probe, unbudgeted[tuple(probe.prompt.ids)]) for probe in probes]
    return [(p, own) for p, own in pairs if len(own.thinking) >= p.budget + MARGIN and not own.obstacle]


def was_cut(probe: Probe, own: Probe) -> bool:
    """Whether it closed, and not just where the model closes by itself."""
    return probe.closed and not (own.closed and abs(len(probe.thinking) - len(own.thinking)) <= TEXT_SLACK)


def stop_sentence(cut: Pairs) -> list[int]:
    """What all cut probes end in and the model did not write. It is injected, and no overshoot."""
    if len(cut) < 2:
        return []
    foreign = max(len(p.thinking) - len(common_start(p.thinking, own.thinking)) for p, own in cut)
    return common_start(*(p.thinking[::-1] for p, _ in cut))[:foreign][::-1]


def common_start(*lists: list[int]) -> list[int]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))]


def as_served(client: Client, route: ChatRoute) -> tuple[Chat, str | None]:
    """The chat with the sequence that the server injects under its own rule, and why it cannot hold that, if so."""
    chat, markers, title = route.chat, route.chat.markers, route.dialect.title
    if markers is None or not route.dialect.budgets or chat.context < 2 * ROOM:
        return chat, None
    prober, fields = Prober(client, route), route.dialect.budgets[0]
    free = prober.probes(prober.by_chat(), _SHORT_BUDGETS[-1:])
    probes = prober.probes(prober.by_chat(fields.thinking), _SHORT_BUDGETS)
    telling = [(p, own) for p, own in long_enough(probes, free) if not p.obstacle]
    cut = [(p, own) for p, own in telling if was_cut(p, own)]
    if telling and not cut:
        return chat, f"{title} ignores {fields.thinking[0]}.{cure(route, fields)}"
    if len(cut) < 2:
        return chat, None

    sentence, decode = stop_sentence(cut), chat.vocabulary.decode
    found = markers.end.find(list(markers.inject)) or (len(markers.inject),) * 2
    before, after = markers.inject[: found[0]], markers.inject[found[1] :]
    if not all(p.exact for p, _ in cut) and decode(sentence).strip() == decode(before).strip():
        sentence = list(before)  # a parser may have stripped the white space
    seen_after = prober.after_marker(fields)
    inject = (*sentence, *markers.end.ids, *(after if seen_after is None else seen_after))
    if decode(inject) == decode(markers.inject):
        inject = markers.inject
    elif chat.sequence_given:
        raise InputError(
            f"{title} injects {decode(inject)!r} at the budget, and not {decode(markers.inject)!r}: leave out "
            f"think_truncate_prompt.{cure(route, fields)}",
            "think_truncate_prompt",
        )
    chat = replace(chat, markers=replace(markers, inject=inject))
    if sentence and fields.needs_parser and not route.splits:
        fault = f"{title} has no reasoning parser, so it misses the model's own close, and injects inside the response."
        return chat, fault + cure(replace(route, chat=chat), fields)
    return chat, None
