"""`audit`: does a server keep its own budget? Greedy probes are counted here, against the same prompt without one."""

import warnings
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

from thinklab.budgets.dialect import PENALTIES, BudgetFields
from thinklab.budgets.markers import no_markers_error
from thinklab.budgets.request import Request, Sampling
from thinklab.budgets.rules import Rule
from thinklab.budgets.servers import UNKNOWN_SERVER
from thinklab.budgets.services import BUDGET_RULE, HOSTED, far_past
from thinklab.budgets.trace import NATURAL_CLOSE_GRACE
from thinklab.chat.prompts import Chat
from thinklab.errors import InputError, ThinklabWarning
from thinklab.remote.chat_route import Output
from thinklab.remote.client import Call
from thinklab.remote.connection import Connection, connect
from thinklab.remote.findings import Audit, Finding
from thinklab.remote.observed import cure, fork_of
from thinklab.remote.probes import (
    MARGIN,
    QUESTIONS,
    ROOM,
    Asker,
    Pairs,
    Probe,
    Prober,
    common_start,
    long_enough,
    stop_sentence,
    was_cut,
)
from thinklab.remote.routes import Route
from thinklab.remote.session import checked_ids

BUDGETS = (0, 7, 18, 33)  # no speculative step of one length fits them all
_RESPONSE_BUDGETS = (2, 5)
_EASY = ("Ann has 58 cups. Ann drops 35. How many cups does Ann have now?",)  # a model soon closes by itself
_LONGEST_THINKING = 2048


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
        self._server, self._chat, self._prober = server, server.chat, Prober(server.client, server.chat_route)

    def findings(self) -> Iterator[Finding]:
        dialect, route, prober = self._server.dialect, self._server.route, self._prober
        if not (budgets := dialect.budgets):
            yield Finding("a thinking budget", "not offered", detail=f"{dialect.title} has no field for one")
            return
        free = prober.probes(prober.by_chat(), (BUDGETS[-1] + 2 * MARGIN,))
        for fields in budgets:
            for name in fields.thinking:
                yield self._finding(name, fields, prober.by_chat([name]), free)
        if route and route.budget:
            name = f"{budgets[0].thinking[-1]} ({route.path})"
            yield self._finding(name, budgets[0], partial(self._by_completion, route), free)
        if both := next((fields for fields in budgets if fields.response), None):
            yield self._response_finding(both)
        if dialect.lifts_budget and (default := dialect.default_budget):
            detail = (
                f"without {default.field}, the server closes this model's thinking at {default.share:.0%} of "
                "max_tokens. thinklab's requests set it to max_tokens"
            )
            yield Finding("no budget", "has a default", detail=detail)

    def _finding(self, field: str, fields: BudgetFields, ask: Asker, free: list[Probe]) -> Finding:
        finding, sentence = _judge(self._chat, field, fields.rule, self._prober.probes(ask, BUDGETS), free)
        if finding.verdict == "ignored" or finding.detail.startswith("refused"):
            return self._with_cure(finding, fields, [])
        if finding.verdict == "inconclusive":
            return finding
        misses = self._misses_close(ask)
        if misses:
            detail = "it misses the model's own close, and closes the thinking again at the budget"
            finding = finding._replace(verdict="injects in the response", rules=(), detail=detail)
            return self._with_cure(finding, fields, sentence)
        if misses is None and sentence:  # the bare marker cannot be missed
            detail = f"{finding.detail}; no probe closed by itself, to show whether the server notices that"
            return finding._replace(verdict="inconclusive", detail=detail)
        return finding

    @cached_property
    def _natural(self) -> Probe:
        return self._prober.probes(self._prober.by_chat(), (_LONGEST_THINKING,), _EASY)[0]

    def _misses_close(self, ask: Asker) -> bool | None:
        """Whether a budget that runs out just after the model's own close still acts. None if that cannot be told."""
        own, markers = self._natural, self._chat.markers
        assert markers is not None
        if not own.closed or len(own.reply) < 4:
            return None
        [probe] = self._prober.probes(ask, (len(own.thinking) + len(markers.end.ids) + 1,), _EASY)
        if not probe.closed or len(probe.thinking) > len(own.thinking) + 1:
            return None
        return bool(markers.end.find(probe.reply)) and not markers.end.find(own.reply)

    def _with_cure(self, finding: Finding, fields: BudgetFields, sentence: list[int]) -> Finding:
        """Adds how to start the server, with the sentence that it injects now."""
        assert self._chat.markers is not None
        inject = (*sentence, *self._chat.markers.end.ids) if sentence else ()
        advice = cure(self._server.chat_route, fields, inject).strip()
        if fields.markers:
            advice = f"The model's markers must be {' and '.join(fields.markers)}. {advice}".strip()
        return finding._replace(detail=". ".join(filter(None, (finding.detail.rstrip("."), advice))))

    def _by_completion(self, route: Route, question: str, budget: int) -> Call:
        chat, prompt, markers = self._chat, self._chat.prompt(question, Request()), self._chat.markers
        assert markers is not None
        assert route.budget is not None
        start, inside = markers.start.text if markers.start else "", prompt.ids[len(prompt.ids) - prompt.state.inside :]
        body = route.body(prompt.ids, budget + ROOM, self._server.dialect.sampling(Sampling(), 0), None)
        body |= route.budget(budget, markers, start + chat.vocabulary.decode(inside) if prompt.state.opened else "")
        body["model"] = self._server.served.id
        return Call(route.path, body, lambda answer: Output(checked_ids(route.read(answer).tokens, chat), exact=True))

    def _response_finding(self, fields: BudgetFields) -> Finding:
        """The thinking is cut short too, since a model may otherwise take thousands of tokens to reach its reply."""
        field, short = str(fields.response), dict.fromkeys(fields.thinking, BUDGETS[1])
        prober = self._prober
        free = prober.probes(prober.by_chat((), short), (BUDGETS[-1],))
        probes = prober.probes(prober.by_chat([field], short), _RESPONSE_BUDGETS)
        natural = {tuple(p.prompt.ids): len(p.reply) for p in free if p.closed}
        injected = len(self._injected_after(fields))
        telling = [p for p in probes if p.closed and natural.get(tuple(p.prompt.ids), 0) > p.budget + injected + 4]
        if not telling:
            return Finding(
                field, "inconclusive", detail=probes[0].obstacle or "no probe reached a long enough response"
            )
        seen = tuple((p.budget, len(p.reply) - injected) for p in telling)
        if any(len(p.reply) >= natural[tuple(p.prompt.ids)] for p in telling):
            return Finding(field, "ignored", probes=seen)
        # The limit operator allows two more tokens after a close of the model's own.
        own_close = (len(p.thinking) > BUDGETS[1] + MARGIN for p in telling)
        overs = [kept - budget - NATURAL_CLOSE_GRACE * own for (budget, kept), own in zip(seen, own_close, strict=True)]
        if max(overs) > 0:
            return Finding(field, f"overshoots by {max(overs)}", overshoot=max(overs), probes=seen)
        return Finding(field, "enforced", rules=() if any(overs) else (fields.rule,), probes=seen)

    def _injected_after(self, fields: BudgetFields) -> list[int]:
        """The white space that is injected after the marker. Anything else there looks like an overshoot."""
        after = self._prober.after_marker(fields) or []
        return [] if self._chat.vocabulary.decode(after).strip() else after


def _judge(chat: Chat, field: str, rule: str, probes: list[Probe], free: list[Probe]) -> tuple[Finding, list[int]]:
    """With what the server injects before the marker."""
    pairs = long_enough(probes, free)
    telling = [(p, own) for p, own in pairs if p.budget and not p.obstacle]
    cut = [(p, own) for p, own in telling if was_cut(p, own)]
    sentence = stop_sentence(cut)
    zero = _budget_zero(chat, [(p, own) for p, own in pairs if p.budget == 0], len(sentence))
    if not telling:
        obstacles = (p.obstacle for p in (*free, *(p for p in probes if p.budget)) if p.obstacle)
        detail = next(obstacles, "the model thinks too briefly to be cut")
        return Finding(field, "inconclusive", zero, detail=detail), sentence
    if len(cut) < len(telling):
        seen = tuple((p.budget, len(p.thinking)) for p, _ in telling)
        detail = f"the thinking ran on in {len(telling) - len(cut)} of {len(telling)} probes" if cut else ""
        return Finding(field, "ignored", zero, detail=detail, probes=seen), sentence

    # Where the model would have begun the sentence itself, it is unclear whose those tokens are.
    kept = [
        p._replace(thinking=p.thinking[: len(p.thinking) - len(sentence)])
        for p, own in cut
        if not sentence or len(common_start(p.thinking, own.thinking)) <= len(p.thinking) - len(sentence)
    ]
    overs = {kind: [_over(chat, kind, probe) for probe in kept] for kind in UNKNOWN_SERVER.rules}
    exact = all(probe.exact for probe in kept)
    rules = tuple(kind for kind in UNKNOWN_SERVER.rules if exact and not any(overs[kind]))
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
    elif most < -MARGIN:
        verdict = "inconclusive"
        details.append("the thinking ended well before the budget")
    elif least < 0 and exact:
        details.append(f"it closes up to {-least} before the {rule} rule does")
    overshoot = most if verdict.startswith("overshoots") else 0
    seen = tuple((p.budget, len(p.thinking)) for p in kept)
    return Finding(field, verdict, zero, rules, "; ".join(details), overshoot, seen), sentence


def _over(chat: Chat, kind: str, probe: Probe) -> int:
    """The tokens kept beyond those that a rule keeps."""
    fork = fork_of(chat.policy(probe.prompt, Request(Rule(kind), probe.budget)), probe.thinking)
    return len(probe.thinking) - (fork.at if fork else probe.budget)


def _budget_zero(chat: Chat, pairs: Pairs, sentence: int) -> str:
    if not pairs:
        return "inconclusive"
    probe, own = max(pairs, key=lambda pair: len(pair[0].thinking))
    if probe.obstacle:
        return "is refused" if probe.obstacle.startswith("refused") else "gives only a response"
    if not was_cut(probe, own):
        return "sets no limit"
    thought = _over(chat, "processor", probe) - sentence
    return "closes at once" if thought <= 0 else f"thinks for {thought} token{'s' * (thought > 1)}"
