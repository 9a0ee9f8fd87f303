"""What a report opens with: a verdict between runs or rules, each run's advice, and the terms that those use."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from thinklab.analysis import advice
from thinklab.analysis.mix import MixRecommendation
from thinklab.analysis.recommendation import Recommendation
from thinklab.analysis.verdicts import Verdict
from thinklab.views.exact import exact_json
from thinklab.views.overview import Overview

# A term, the words that call for it, and its meaning.
_TERMS = [
    ("Token", "token", "a word or a piece of one. Cost and waiting time grow with the tokens that a model generates"),
    ("Thinking", "thinking", "what the model writes before its response. A thinking budget limits it, in tokens"),
    ("Rule", r"\brule", "a way to end the thinking early, such as one server's way of enforcing a budget"),
    (
        "Early exit",
        "early exit",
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
            return about._replace(lines=overview.findings)
        lines = [line for line in best.findings if line not in (best.finding, advice.TERMS, *best.notes)]
        lines += [f"{overview.mix.headline}."] if overview.mix and overview.mix is not best else []
        if isinstance(best, MixRecommendation):
            requests = best.labelled_requests
        else:
            requests = {} if best.pending or best.request is None else {"Request fields": best.request}
        return about._replace(
            headline=best.headline,
            lead=best.finding if best.problems else "",
            lines=lines if best.problems else best.findings,
            sure=best.certified,
            tiles=_tiles(best, overview.grid.metric.name),
            notes=() if best.pending or not best.problems else best.notes,
            requests={heading: exact_json(request, indent=2) for heading, request in requests.items()},
        )


def terms_of(findings: Iterable[Finding], tolerance: str) -> dict[str, str]:
    """Only those that the findings use, or that every report does."""
    said = " ".join(text for each in findings for text in (each.headline, each.lead, each.facts, *each.lines))
    return {term: meaning.format(tolerance=tolerance) for term, cue, meaning in _TERMS if re.search(cue, said, re.I)}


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
        Tile(f"{share:.{int(share < 0.1)}%}", "fewer tokens", "certified" if best.certified else "not certified"),
        Tile(f"{best.accuracy:.1%}", metric, f"baseline {best.baseline_accuracy:.1%}"),
        Tile(f"{best.tokens:,.0f}", "tokens a request", f"baseline {best.baseline_tokens:,.0f}"),
    ]
