"""`audit`: does a server keep its own budget? Greedy probes are counted here, against the same prompt without one."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from thinklab.budgets.dialect import PENALTIES, BudgetFields
from thinklab.budgets.fields import Json, nested
from thinklab.budgets.markers import PromptState, no_markers_error
from thinklab.budgets.request import Request, Sampling
from thinklab.budgets.rules import Rule
from thinklab.budgets.servers import UNKNOWN_SERVER
from thinklab.budgets.services import BUDGET_RULE, HOSTED, far_past
from thinklab.budgets.trace import NATURAL_CLOSE_GRACE
from thinklab.chat.prompts import Chat, Prompt
from thinklab.errors import InputError, ThinklabWarning
from thinklab.remote.chat_route import ChatAnswer, Output
from thinklab.remote.client import Call, Rejected
from thinklab.remote.connection import Connection, connect
from thinklab.remote.findings import Audit, Finding
from thinklab.remote.observed import TEXT_SLACK, cut_of, read_thinking
from thinklab.remote.routes import Route
from thinklab.remote.session import checked_ids

# Any model thinks about these for a while, the demo model too.
QUESTIONS = (
    "Noor buys 36 hats at $87 each, 47 plums at $58 each and 13 coins at $57 each. How many dollars does Noor pay?",
    "Ida has 34 eggs. Ida wins 56. Ida buys 8. Ida loses 9. Ida gives away 44. Ida buys 47. Ida sells 4. Ida gives "
    "away 58. Ida drops 22. Ida buys 36. How many eggs does Ida have now?",
)
BUDGETS = (0, 7, 18, 33)  # no speculative step of one length fits them all
_RESPONSE_BUDGETS = (2, 5)
_ROOM = 96  # tokens after the budget, for an overshoot and a stop sentence
_MARGIN = 10  # a probe tells nothing unless the model would have thought this much longer
_ENGINE_RULES = UNKNOWN_SERVER.rules


class _Probe(NamedTuple):
    """One output, taken apart."""

    prompt: Prompt
    budget: int
    thinking: list[int]  # all before the close
    closed: bool
    reply: int  # tokens after it, without EOS
    exact: bool
    obstacle: str = ""  # why it tells nothing


def audit(server: Connection | str, *, sampling: bool = False, **options: Any) -> Audit:
    """Checks whether a server keeps the budgets that it is sent, and which rule it counts by.

    A hosted service gets four paid requests.

    Args:
        server: A connection from `tl.connect`, or a server's URL.
        sampling: Also check that the server applies `min_p`, `presence_penalty` and `repetition_penalty`.
        options: With a URL, the options of `tl.connect`.

    Example:
        with thinklab.server.running(model) as url:
            print(tl.audit(url)["reasoning_max_tokens"].verdict)
    """
    if isinstance(server, str):
        server = connect(server, **options)
    elif not isinstance(server, Connection):
        raise InputError(f"server must come from connect, or be a URL, not {type(server).__name__}", "server")
    elif options:
        raise InputError(f"{next(iter(options))} is an option of connect, and this server is connected already")
    if sampling and server.server == HOSTED:
        raise InputError("the sampling is checked by greedy outputs, which hosted services do not repeat", "sampling")
    subject = f"{server.name} on {server.dialect.title} at {server.url}"
    if server.describe().get("by_usage"):
        findings = [_by_usage(server)]
    elif server.chat.markers is None:
        raise no_markers_error("a thinking budget")
    else:
        findings = list(_Auditor(server).findings())
    findings += map(server.sampling_finding, ("min_p", *PENALTIES) if sampling else ())
    return Audit(subject, tuple(findings))


def _by_usage(server: Connection) -> Finding:
    """Four requests: each question with a small budget, and with a large one."""
    if not (fields := server.dialect.fields_for(BUDGET_RULE)):
        return Finding(
            "a thinking budget", "not offered", detail=f"no field for one is known for {server.dialect.title}"
        )
    field, budget = fields.thinking[0], max(fields.least, BUDGETS[-1])
    room = 4 * budget + 1024
    with warnings.catch_warnings(action="ignore", category=ThinklabWarning):  # the verdict says the same
        cut, free = (
            [output.thinking_tokens for output in server.generate(QUESTIONS, reasoning_max_tokens=n, max_tokens=room)]
            for n in (budget, room // 2)
        )
    seen = tuple((budget, thought) for thought in cut)
    if max(cut) > far_past(budget):
        return Finding(field, "ignored", detail="the service may also have a larger minimum", probes=seen)
    if max(free) <= far_past(budget):
        return Finding(field, "inconclusive", detail="the model thinks too briefly to be cut", probes=seen)
    over = max(max(cut) - budget, 0)
    return Finding(field, f"overshoots by {over}" if over else "enforced", overshoot=over, probes=seen)


class _Auditor:
    def __init__(self, server: Connection) -> None:
        self._server, self._chat, self._route = server, server.chat, server.chat_route
        self._prompts = [self._chat.prompt(question, Request()) for question in QUESTIONS]

    def findings(self) -> Iterator[Finding]:
        dialect, route = self._server.dialect, self._server.route
        if not (budgets := dialect.budgets):
            yield Finding("a thinking budget", "not offered", detail=f"{dialect.title} has no field for one")
            return
        free = self._probes(self._by_chat(None), (BUDGETS[-1] + 2 * _MARGIN,))
        for fields in budgets:
            for name in fields.thinking:
                finding = _judge(self._chat, name, fields.rule, self._probes(self._by_chat(name), BUDGETS), free)
                yield self._with_cure(finding, fields)
        if route and route.budget:
            probes = self._probes(lambda question, budget: self._by_completion(route, question, budget), BUDGETS)
            yield _judge(self._chat, f"{budgets[0].thinking[-1]} ({route.path})", budgets[0].rule, probes, free)
        if both := next((fields for fields in budgets if fields.response), None):
            yield self._response_finding(both)
        if dialect.lifts_budget and (default := dialect.default_budget):
            detail = (
                f"without {default.field}, the server closes this model's thinking at {default.share:.0%} of "
                "max_tokens. thinklab's requests set it to max_tokens"
            )
            yield Finding("no budget", "has a default", detail=detail)

    def _with_cure(self, finding: Finding, fields: BudgetFields) -> Finding:
        """Adds what the server needs, for a field that it ignored or refused."""
        if not fields.flags or not (finding.verdict == "ignored" or finding.detail.startswith("refused")):
            return finding
        cure = f"the server must be started with {fields.flags}"
        cure += f", and the model's markers must be {' and '.join(fields.markers)}" if fields.markers else ""
        return finding._replace(detail="; ".join(filter(None, (finding.detail, cure))))

    def _by_chat(self, field: str | None, others: Json | None = None) -> Callable[[int, int], Call]:
        def call(question: int, budget: int) -> Call:
            room = min(budget + _ROOM, self._route.chat.context - len(self._prompts[question].ids))
            messages = [{"role": "user", "content": QUESTIONS[question]}]
            fields = {"max_tokens": room, **(others or {}), **({field: budget} if field else {})}
            return self._route.call(messages, nested(fields), Sampling(), 0)

        return call

    def _by_completion(self, route: Route, question: int, budget: int) -> Call:
        chat, prompt, markers = self._chat, self._prompts[question], self._chat.markers
        assert markers is not None
        assert route.budget is not None
        start, inside = markers.start.text if markers.start else "", prompt.ids[len(prompt.ids) - prompt.state.inside :]
        body = route.body(prompt.ids, budget + _ROOM, self._server.dialect.sampling(Sampling(), 0), None)
        body |= route.budget(budget, markers, start + chat.vocabulary.decode(inside) if prompt.state.opened else "")
        body["model"] = self._server.served.id
        return Call(route.path, body, lambda answer: Output(checked_ids(route.read(answer).tokens, chat), exact=True))

    def _probes(self, call: Callable[[int, int], Call], budgets: tuple[int, ...]) -> list[_Probe]:
        asked = [(question, budget) for question in range(len(QUESTIONS)) for budget in budgets]
        answers = self._server.client.fetch_all(call(*one)._replace(optional=True) for one in asked)
        return [
            self._probe(self._prompts[q], budget, answer) for (q, budget), answer in zip(asked, answers, strict=True)
        ]

    def _probe(self, prompt: Prompt, budget: int, answer: ChatAnswer | Output | Rejected) -> _Probe:
        if isinstance(answer, Rejected):
            return _Probe(prompt, budget, [], False, 0, False, f"refused with HTTP {answer.status}: {answer.reason}")
        tokens, exact, hidden = answer if isinstance(answer, Output) else self._route.output(answer, prompt.state)
        trace = read_thinking(self._chat.policy(prompt, Request()), tokens)
        close, obstacle = trace.close, "the server hides the thinking" if hidden else ""
        if trace.unopened or (close and close.kind == "off"):
            return _Probe(prompt, budget, [], False, len(tokens), exact, obstacle or "the model did not think")
        if close is None or close.kind != "natural":
            return _Probe(prompt, budget, tokens, False, 0, exact, obstacle)
        if not prompt.state.opened and trace.opener is None and close.at > 1:  # the server's template opens the block
            prompt, exact = replace(prompt, state=PromptState(opened=True)), False
        reply = len(tokens) - close.end - (tokens[-1] in self._chat.eos)
        return _Probe(prompt, budget, tokens[: close.at], True, reply, exact, obstacle)

    def _response_finding(self, fields: BudgetFields) -> Finding:
        """The thinking is cut short too, since a model may otherwise take thousands of tokens to reach its reply."""
        field, short = str(fields.response), dict.fromkeys(fields.thinking, BUDGETS[1])
        free = self._probes(self._by_chat(None, short), (BUDGETS[-1],))
        probes = self._probes(self._by_chat(field, short), _RESPONSE_BUDGETS)
        natural = {tuple(p.prompt.ids): p.reply for p in free if p.closed}
        telling = [p for p in probes if p.closed and natural.get(tuple(p.prompt.ids), 0) > p.budget + 4]
        if not telling:
            return Finding(
                field, "inconclusive", detail=probes[0].obstacle or "no probe reached a long enough response"
            )
        seen = tuple((p.budget, p.reply) for p in telling)
        if any(p.reply >= natural[tuple(p.prompt.ids)] for p in telling):
            return Finding(field, "ignored", probes=seen)
        # The limit operator allows two more tokens after a close of the model's own.
        own_close = (len(p.thinking) > BUDGETS[1] + _MARGIN for p in telling)
        overs = [p.reply - p.budget - NATURAL_CLOSE_GRACE * own for p, own in zip(telling, own_close, strict=True)]
        if max(overs) > 0:
            return Finding(field, f"overshoots by {max(overs)}", overshoot=max(overs), probes=seen)
        return Finding(field, "enforced", rules=() if any(overs) else (fields.rule,), probes=seen)


def _judge(chat: Chat, field: str, rule: str, probes: list[_Probe], free: list[_Probe]) -> Finding:
    unbudgeted = {tuple(probe.prompt.ids): probe for probe in free}
    pairs = [(probe, unbudgeted[tuple(probe.prompt.ids)]) for probe in probes]
    long_enough = [(p, own) for p, own in pairs if len(own.thinking) >= p.budget + _MARGIN and not own.obstacle]
    telling = [(p, own) for p, own in long_enough if p.budget and not p.obstacle]
    cut = [(p, own) for p, own in telling if _was_cut(p, own)]
    sentence = _stop_sentence(cut)
    zero = _budget_zero(chat, [(p, own) for p, own in long_enough if p.budget == 0], len(sentence))
    if not telling:
        obstacles = (p.obstacle for p in (*free, *(p for p in probes if p.budget)) if p.obstacle)
        return Finding(field, "inconclusive", zero, detail=next(obstacles, "the model thinks too briefly to be cut"))
    kept = [p._replace(thinking=p.thinking[: len(p.thinking) - len(sentence)]) for p, _ in cut]
    if len(cut) < len(telling):
        seen = tuple((p.budget, len(p.thinking)) for p, _ in telling)
        detail = f"the thinking ran on in {len(telling) - len(cut)} of {len(telling)} probes" if cut else ""
        return Finding(field, "ignored", zero, detail=detail, probes=seen)

    overs = {kind: [_over(chat, kind, probe) for probe in kept] for kind in _ENGINE_RULES}
    exact = all(probe.exact for probe in kept)
    rules = tuple(kind for kind in _ENGINE_RULES if exact and not any(overs[kind]))
    least, most = min(overs[rule]), max(overs[rule])
    details = [f"it injects {chat.vocabulary.decode(sentence)!r} before the close"] if sentence else []
    verdict = "enforced"
    if not exact:
        details.append("the server gives no token ids and its text leaves some out, so a count may be a little low")
    if rules and rule not in rules:
        details.append(f"it does not count as the {rule} rule does")
    elif most > 0:
        verdict = f"overshoots by {most}"
        details += [f"the overshoot varies from {max(least, 0)} to {most} tokens"] if least != most else []
    elif most < -_MARGIN:
        verdict = "inconclusive"
        details.append("the thinking ended well before the budget")
    elif least < 0 and exact:
        details.append(f"it closes up to {-least} before the {rule} rule does")
    overshoot = most if verdict.startswith("overshoots") else 0
    seen = tuple((p.budget, len(p.thinking)) for p in kept)
    return Finding(field, verdict, zero, rules, "; ".join(details), overshoot, seen)


def _was_cut(probe: _Probe, own: _Probe) -> bool:
    """Whether it closed, and not just where the model closes by itself."""
    return probe.closed and not (own.closed and abs(len(probe.thinking) - len(own.thinking)) <= TEXT_SLACK)


def _over(chat: Chat, kind: str, probe: _Probe) -> int:
    """The tokens kept beyond those that a rule keeps."""
    cut = cut_of(chat.policy(probe.prompt, Request(Rule(kind), probe.budget)), probe.thinking)
    return len(probe.thinking) - (probe.budget if cut is None else cut)


def _stop_sentence(cut: list[tuple[_Probe, _Probe]]) -> list[int]:
    """What all cut probes end in and the model did not write. It is injected, and no overshoot."""
    if len(cut) < 2:
        return []
    foreign = max(len(p.thinking) - len(_common_start(p.thinking, own.thinking)) for p, own in cut)
    return _common_start(*(p.thinking[::-1] for p, _ in cut))[:foreign][::-1]


def _common_start(*lists: list[int]) -> list[int]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))]


def _budget_zero(chat: Chat, pairs: list[tuple[_Probe, _Probe]], sentence: int) -> str:
    if not pairs:
        return "inconclusive"
    probe, own = max(pairs, key=lambda pair: len(pair[0].thinking))
    if probe.obstacle:
        return "is refused" if probe.obstacle.startswith("refused") else "gives only a response"
    if not _was_cut(probe, own):
        return "sets no limit"
    thought = _over(chat, "processor", probe) - sentence
    return "closes at once" if thought <= 0 else f"thinks for {thought} token{'s' * (thought > 1)}"
