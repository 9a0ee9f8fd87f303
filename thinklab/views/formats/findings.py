"""What a report opens with: a verdict between runs or rules, each run's advice, and the terms that those use."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from thinklab.analysis import advice
from thinklab.analysis.mix import MixRecommendation
from thinklab.analysis.recommendation import Recommendation
from thinklab.analysis.summary import in_percent
from thinklab.analysis.verdicts import Verdict
from thinklab.budgets.rules import Rule
from thinklab.budgets.servers import UNKNOWN_SERVER, server_for
from thinklab.runs.notes import exact_json
from thinklab.views.markup import clipped
from thinklab.views.overview import Overview

# A term, the words that call for it, and its meaning.
_TERMS = [
    ("Token", "token", "a word or a piece of one. Cost and waiting time grow with the tokens that a model generates"),
    ("Thinking", "thinking", "what the model writes before its response. A thinking budget limits it, in tokens"),
    ("Cut", r"\bcut\b", "a budget that stops the model before it has finished"),
    ("Rule", r"\brule", "a way to make the model think less, such as one server's way of enforcing a budget"),
    (
        "Early exit",
        r"\bexit\b",
        "a rule that asks for the answer now and then (a probe), and stops once it has settled",
    ),
    ("Cell", "", "one choice that was measured: a rule with its budgets or its setting"),
    ("Baseline", "baseline", "the cell with the most room to think, against which the others are measured"),
    ("Point", r"\bpoints?\b", "a percentage point. A fall from 86% to 84% is 2 points"),
    (
        "Certified",
        "certified|recommended",
        "shown, at 95% confidence, to lose at most {tolerance} against the baseline",
    ),
    ("95% confidence", "", "a claim or an interval (CI) made this way is wrong for at most 1 set of problems in 20"),
]


class Tile(NamedTuple):
    figure: str
    name: str
    remark: str


class Finding(NamedTuple):
    """`lead` is the plain sentence to read first. `notes` and `requests` are for whoever deploys it."""

    headline: str
    lead: str = ""
    lines: Sequence[str] = ()
    caveats: Sequence[str] = ()
    facts: str = ""
    name: str = ""
    sure: bool = False
    tiles: Sequence[Tile] = ()
    notes: Sequence[str] = ()
    requests: Mapping[str, str] = {}

    @classmethod
    def of_verdict(cls, verdict: Verdict) -> Finding:
        return cls(verdict.headline, lines=verdict.lines, sure=verdict.decided)

    @classmethod
    def of_run(cls, overview: Overview, name: str = "") -> Finding:
        about = cls(overview.headline, caveats=overview.caveats, facts=" · ".join(overview.facts), name=name)
        if (best := overview.advice) is None:
            return about._replace(lines=[overview.finding])
        lines = [line for line in best.findings if line not in (best.finding, advice.TERMS, *best.notes)]
        headline = best.headline
        if isinstance(best, MixRecommendation) and best.single_is_better and not best.pending:
            # Its own headline names a cell that is not in the requests.
            headline = f"A budget for each {' and '.join(best.by)} does not pay here: one for all saves more"
        return about._replace(
            headline=headline,
            lead=best.finding if best.problems else "",
            lines=lines if best.problems else best.findings,
            sure=best.certified,
            tiles=_tiles(best, overview.grid.metric.name),
            notes=() if best.pending or not best.problems else best.notes,
            requests={heading: exact_json(request, indent=2) for heading, request in best.labelled_requests.items()},
        )


def terms_of(findings: Iterable[Finding], tolerance: str, runs: Sequence[Overview]) -> dict[str, str]:
    """Only those that the findings use, or that every report does. Several rules are each explained."""
    rules = {label: rule for overview in runs for label, rule in overview.run.rules.items()}
    texts = (text for each in findings for text in (each.headline, each.lead, each.facts, *each.lines, *each.caveats))
    said = " ".join([*texts, "rule" * (len(rules) > 1)])
    terms = {term: meaning.format(tolerance=tolerance) for term, cue, meaning in _TERMS if re.search(cue, said, re.I)}
    for label, rule in rules.items():
        if len(rules) > 1:
            terms[f"Rule {label}"] = _what_it_does(rule)
        if injected := _injected(label, runs):
            terms[f"Rule {label} injects"] = injected
    return terms


def _injected(label: str, runs: Sequence[Overview]) -> str:
    """One label may stand for the bare marker in one run, and for the model's own closing in another."""
    owners: dict[str | None, list[str]] = {}
    for overview in runs:
        if label in overview.run.rules:
            owners.setdefault(overview.source.injected.get(label), []).append(overview.name)
    return "; ".join(
        clipped(exact_json(text), 200) + (f" in {', '.join(names)}" if len(owners) > 1 else "")
        for text, names in owners.items()
        if text
    )


def _what_it_does(rule: Rule) -> str:
    mechanism = rule.mechanism
    if not mechanism.thinks:
        return "the prompt turns the thinking off"
    if rule.early_exit:
        return "an early exit, which stops the thinking once the answer has settled"
    if mechanism.rewords:
        return f"the prompt asks for {'a budget' if mechanism.budgeted else 'a level of effort'}, and nothing is cut"
    if mechanism.cuts_output:
        return "the whole output ends at the budget, even if it has no answer yet"
    said = "at the budget the thinking is closed, and the model goes on to its response"
    if rule.wait_count:
        return f"{said}. If the model stops thinking sooner, it is told to think on"
    server = server_for(rule.kind)
    return said if server is UNKNOWN_SERVER or rule.inject or rule.stop_sentence else f"{said}, as in {server.title}"


def _tiles(best: Recommendation | MixRecommendation, metric: str) -> list[Tile]:
    if best.pending or not best.problems:
        return []
    if best.tokens_saved <= 0:
        return [
            Tile(f"{best.accuracy:.1%}", metric, "at the baseline" * (not best.tokens_saved)),
            Tile(f"{best.tokens:,.0f}", "tokens a request", "on average"),
        ]
    share = best.tokens_saved / best.baseline_tokens
    return [
        Tile(in_percent(share), "fewer tokens", "certified" if best.certified else "not certified"),
        Tile(f"{best.accuracy:.1%}", metric, f"baseline {best.baseline_accuracy:.1%}"),
        Tile(f"{best.tokens:,.0f}", "tokens a request", f"baseline {best.baseline_tokens:,.0f}"),
    ]
