"""Which of several runs, models or rules is better, by how much and how surely, in plain words.

One error rate of 5% covers all that a verdict says. The pairs of contestants split it evenly. Within a pair, the main
difference in accuracy gets two shares, the difference in tokens one, and all further comparisons together one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from thinklab.analysis.cells import common_titles
from thinklab.analysis.intervals import ALPHA
from thinklab.analysis.paired import MacroAverage, pair_rules, pair_runs
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import capitalised, counted
from thinklab.core.cell import Cell
from thinklab.grading.metrics import Metric

Datasets = Mapping[str, Scores]  # one contestant's runs, by dataset

_LEAST_SAVING = 0.02  # a smaller difference in tokens is not mentioned
_MOST_PAIRS = 6  # that are described
_MAIN_SHARES = 2


class Verdict(NamedTuple):
    headline: str
    lines: list[str]
    decided: bool = False


class _Lead(NamedTuple):
    """A clear difference in accuracy."""

    winner: str
    loser: str
    size: float
    where: str

    def claim(self, metric: Metric) -> str:
        return f"{self.winner} {_is_better(metric)} than {self.loser} by {_points(self.size)} {self.where}"


@dataclass(frozen=True)
class _Matchup:
    """The comparisons of b with a. All that they show is true, but for a chance of `alpha`."""

    a: str
    b: str
    main: MacroAverage
    where: str  # such as "with unlimited thinking"
    further: tuple[tuple[str, MacroAverage], ...] = ()  # each with its `where`
    datasets: tuple[str, ...] = ()
    compares_tokens: bool = True
    alpha: float = ALPHA

    def with_leader_as_b(self) -> _Matchup:
        """The leader is the more accurate one, or of equals the cheaper."""
        tokens_a, tokens_b = self.main.tokens
        if (self.main.difference, tokens_a - tokens_b) >= (0, 0):
            return self
        further = tuple((where, other.reversed()) for where, other in self.further)
        return replace(self, a=self.b, b=self.a, main=self.main.reversed(), further=further)

    @property
    def share(self) -> float:
        """Of the error rate."""
        return self.alpha / (_MAIN_SHARES + int(self.compares_tokens) + int(bool(self.further)))

    @cached_property
    def interval(self) -> tuple[float, float]:
        return self.main.interval(_MAIN_SHARES * self.share)

    @property
    def lead(self) -> _Lead | None:
        return _Lead(self.b, self.a, self.main.difference, self.where) if self.interval[0] > 0 else None

    @cached_property
    def further_leads(self) -> list[_Lead]:
        """The surest first."""
        at_least = {}
        for where, other in self.further:
            low, high = other.interval(self.share / len(self.further))
            if low > 0:
                at_least[_Lead(self.b, self.a, other.difference, where)] = low
            elif high < 0:
                at_least[_Lead(self.a, self.b, -other.difference, where)] = -high
        return sorted(at_least, key=lambda lead: -at_least[lead])

    @cached_property
    def saving(self) -> str:
        """Who clearly uses fewer tokens, in words. Empty if neither does."""
        if not self.compares_tokens:
            return ""
        low, high = self.main.token_interval(self.share)
        if not (low > 0 or high < 0):
            return ""
        saved = 1 - self.main.tokens.min() / self.main.tokens.max()
        return f"{self.b if high < 0 else self.a} uses {saved:.0%} fewer tokens" if saved >= _LEAST_SAVING else ""


def between_runs(contestants: Mapping[str, Datasets], *, independent: bool = True, noun: str = "runs") -> Verdict:
    """Two contestants are compared on the datasets that both have, and those count equally."""
    pairs = itertools.combinations(contestants, 2)
    matchups = [matchup for a, b in pairs if (matchup := _match_runs(a, b, contestants, independent))]
    if not matchups:
        why = "They have no graded problem in common, or measure different things, so they cannot be paired."
        return Verdict(f"These {noun} cannot be ranked", [why])
    compared = {name for matchup in matchups for name in (matchup.a, matchup.b)}
    runs = [scores for name in contestants if name in compared for scores in contestants[name].values()]
    verdict = _verdict(list(contestants), matchups, runs, noun)
    return verdict._replace(headline=verdict.headline + _scope(contestants, matchups))


def between_rules(datasets: Datasets, *, independent: bool = True) -> Verdict | None:
    """None unless two rules think. Thinking turned off is a single cell, and has no curve to compare."""
    runs = list(datasets.values())
    labels = [label for label in runs[0].thinking_labels if all(label in scores.labels for scores in runs)]
    titles, matchups = common_titles(runs), []
    for a, b in itertools.combinations(labels, 2):
        pairs = [pair for scores in runs if (pair := pair_rules(scores, a, b))]
        if len(pairs) == len(runs):
            main = MacroAverage(tuple(paired for paired, _ in pairs), independent)
            overlap = all(ranges_meet for _, ranges_meet in pairs)
            where = "at equal tokens" if overlap else "where their tokens come closest"
            matchups.append(_Matchup(titles[a], titles[b], main, where, compares_tokens=not overlap))
    if not matchups:
        return None
    verdict = _verdict([titles[label] for label in labels], matchups, runs, "rules")
    return verdict._replace(headline=capitalised(verdict.headline))


def _match_runs(a: str, b: str, contestants: Mapping[str, Datasets], independent: bool) -> _Matchup | None:
    runs_a, runs_b = contestants[a], contestants[b]
    paired = {name: pair_runs(runs_a[name], runs_b[name]) for name in runs_a if name in runs_b}
    paired = {name: comparisons for name, comparisons in paired.items() if comparisons}
    if not paired:
        return None

    def where(dataset: str, cells: tuple[Cell, Cell]) -> str:
        of_a, of_b = runs_a[dataset].in_words(cells[0]), runs_b[dataset].in_words(cells[1])
        if of_a == of_b or cells[0][1:] == cells[1][1:]:
            return f"with {min(of_a, of_b, key=len)}"
        return f"with {of_a} for {a} and {of_b} for {b}"

    main_cells = {name: next(iter(comparisons)) for name, comparisons in paired.items()}
    main = {name: paired[name][cells] for name, cells in main_cells.items()}
    wheres = {where(name, cells) for name, cells in main_cells.items()}
    main_where = wheres.pop() if len(wheres) == 1 else "with the most thinking that both were given"

    first = next(iter(paired))
    further = [(f"on {name}", MacroAverage((main[name],))) for name in paired if len(paired) > 1]
    for cells in list(paired[first])[1:]:
        if all(cells in comparisons for comparisons in paired.values()):
            datasets = tuple(comparisons[cells] for comparisons in paired.values())
            further.append((where(first, cells), MacroAverage(datasets, independent)))
    return _Matchup(a, b, MacroAverage(tuple(main.values()), independent), main_where, tuple(further), tuple(paired))


def _scope(contestants: Mapping[str, Datasets], matchups: list[_Matchup]) -> str:
    """The end of a headline, unless that rests on every dataset for every contestant."""
    every = list(dict.fromkeys(dataset for runs in contestants.values() for dataset in runs))
    limited_to: dict[tuple[str, ...], list[str]] = {}
    for name in contestants:
        used = {dataset for matchup in matchups if name in (matchup.a, matchup.b) for dataset in matchup.datasets}
        if 0 < len(used) < len(every):
            limited_to.setdefault(tuple(dataset for dataset in every if dataset in used), []).append(name)
    parts = []
    for datasets, names in limited_to.items():
        who = "" if len(names) == len(contestants) else f"{' and '.join(names)} "
        parts.append(f"{who}compared on {' and '.join(datasets)} only")
    return f" ({'; '.join(parts)})" if parts else ""


def _verdict(names: list[str], matchups: list[_Matchup], runs: list[Scores], noun: str) -> Verdict:
    metric = runs[0].metric
    matchups = [replace(matchup, alpha=ALPHA / len(matchups)).with_leader_as_b() for matchup in matchups]

    def wins(name: str) -> tuple[int, int]:
        led = [matchup for matchup in matchups if matchup.b == name]
        return len(led), sum(matchup.lead is not None for matchup in led)

    leader = max(names, key=wins)
    matchups.sort(key=lambda matchup: (matchup.b != leader, matchup.lead is None))
    if len(names) == 2:
        headline, decided = _headline_of_two(matchups[0], metric)
    else:
        headline, decided = _headline_of_many(matchups, leader, len(names), noun, metric)

    lines = [line for matchup in matchups[:_MOST_PAIRS] for line in _lines(matchup, metric)]
    if others := math.comb(len(names), 2) - len(matchups[:_MOST_PAIRS]):
        lines.append(f"This list leaves out {counted(others, 'pair')}.")
    if metric.needs_references:
        lines.append("Agreement is with a run's own unlimited answers, so more of it does not mean more right answers.")
    if any(scores.unfinished for scores in runs):
        return Verdict(f"Unfinished, so provisional: {headline}", lines)
    return Verdict(headline, lines, decided)


def _headline_of_two(matchup: _Matchup, metric: Metric) -> tuple[str, bool]:
    """Also whether it names a winner."""
    leads, saving = matchup.further_leads, f", and {matchup.saving}" if matchup.saving else ""
    if matchup.lead:
        exception = next((f"; {lead.winner} is ahead {lead.where}" for lead in leads if lead.winner == matchup.a), "")
        return matchup.lead.claim(metric) + saving + exception, True
    if len({lead.winner for lead in leads}) > 1:
        return f"{leads[0].claim(metric)}; elsewhere it is behind", False
    if leads:
        average = " on average" if len(matchup.datasets) > 1 else ""
        return f"{leads[0].claim(metric)}; {matchup.where} there is no clear difference{average}{saving}", True
    if saving:
        return f"{matchup.saving} {matchup.where}, with no clear difference in {metric.name}", False
    return f"These problems cannot tell whether {matchup.b} or {matchup.a} is better", False


def _headline_of_many(matchups: list[_Matchup], leader: str, count: int, noun: str, metric: Metric) -> tuple[str, bool]:
    leads = [matchup.lead for matchup in matchups if matchup.lead]
    sizes = [lead.size for lead in leads if lead.winner == leader]
    where = f" {matchups[0].where}" if len({matchup.where for matchup in matchups}) == 1 else ""
    if len(sizes) == count - 1:
        claim = f"{leader} {_is_better(metric)} than each of the other {count - 1} {noun}{where}"
        return f"{claim}, and leads the next by {_points(min(sizes))}", True
    if leads:
        return f"No clear winner among the {count} {noun}, but {leads[0].claim(metric)}", False
    return f"These problems cannot tell which of the {count} {noun} has the highest {metric.name}{where}", False


def _lines(matchup: _Matchup, metric: Metric) -> Iterator[str]:
    a, b, main, (low, high) = matchup.a, matchup.b, matchup.main, matchup.interval
    (accuracy_a, accuracy_b), (tokens_a, tokens_b) = main.accuracies, main.tokens
    average = f" (the average of {', '.join(matchup.datasets)})" if len(matchup.datasets) > 1 else ""
    if math.isnan(low):
        certainty = "They are no random sample yet, so there is no interval"
    elif low > 0:
        certainty = f"At 95% confidence, the true lead is between {100 * low:.1f} and {_points(high)}"
    else:
        ends = f"{_points(-low)} behind to {100 * high:.1f} ahead"
        certainty = f"That may be chance: at 95% confidence, {b} is anywhere from {ends}"
    yield (
        f"{capitalised(matchup.where)}{average}, {b} {metric.scores} {accuracy_b:.1%} in {tokens_b:,.0f} tokens a "
        f"request and {a} {accuracy_a:.1%} in {tokens_a:,.0f}, on the same {counted(main.problems, 'problem')}. "
        f"{certainty}."
    )
    if matchup.saving:
        yield f"{capitalised(matchup.where)}, {matchup.saving}."
    for winner, loser in ((b, a), (a, b)):
        places = [f"{lead.where} (by {_points(lead.size)})" for lead in matchup.further_leads if lead.winner == winner]
        if places:
            yield f"Also, {winner} is clearly ahead of {loser} {', and '.join(places[:3])}."


def _is_better(metric: Metric) -> str:
    return "has higher agreement" if metric.needs_references else "is more accurate"


def _points(share: float) -> str:
    return f"{100 * share:.1f} percentage points"
