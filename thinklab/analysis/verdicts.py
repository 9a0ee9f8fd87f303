"""Which of several runs, models or rules is better, by how much and how surely, in plain words."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from thinklab.analysis.advice import in_words
from thinklab.analysis.cells import Cell
from thinklab.analysis.duels import Duel, Paired, RulePair, Scores, pair_rules, pair_runs
from thinklab.analysis.intervals import ALPHA
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import counted
from thinklab.grading.metrics import Metric

Datasets = Mapping[str, RunView]  # one contestant's runs, by dataset

_LEAST_SAVING = 0.02  # a smaller difference in tokens decides nothing
_MOST_LINES = 6  # of a kind
_MAIN_SHARES = 2  # of a pair's error rate. Its tokens get one share, and all its further comparisons another.
_EQUAL_TOKENS = "at equal tokens"


class Verdict(NamedTuple):
    headline: str
    lines: list[str]
    decided: bool = False


class _Match(NamedTuple):
    """A duel of `b` against `a`. `where` is a phrase such as "with unlimited thinking"."""

    a: str
    b: str
    duel: Duel
    where: str
    extent: str = ""
    others: tuple[tuple[str, Duel], ...] = ()  # further comparisons, each with its `where`
    datasets: tuple[str, ...] = ()  # those that the duel rests on

    @property
    def shares(self) -> int:
        return _MAIN_SHARES + (self.where != _EQUAL_TOKENS) + bool(self.others)

    def won_by_b(self) -> _Match:
        """With the one that is ahead as b: in accuracy, or if that is equal in tokens."""
        if (self.duel.difference, -np.diff(self.duel.tokens)[0]) >= (0, 0):
            return self
        others = tuple((where, duel.reversed()) for where, duel in self.others)
        return self._replace(a=self.b, b=self.a, duel=self.duel.reversed(), others=others)


def between_runs(contestants: Mapping[str, Datasets], *, independent: bool = True, noun: str = "runs") -> Verdict:
    """Contestants meet only on a dataset that both have, and those datasets count equally."""
    matches = [_of_runs(*pair, independent) for pair in itertools.combinations(contestants.items(), 2)]
    met = {name for match in matches if match for name in (match.a, match.b)}
    sources = [source for name, own in contestants.items() if name in met for source in own.values()]
    if not met:
        why = "They have no graded problem in common, or measure different things, so they cannot be paired."
        return Verdict(f"These {noun} cannot be ranked", [why])
    played = list(filter(None, matches))
    verdict = _verdict(list(contestants), played, sources, noun)
    return verdict._replace(headline=verdict.headline + _scope(contestants, played))


def _scope(contestants: Mapping[str, Datasets], matches: list[_Match]) -> str:
    """The end of a headline, unless it rests on every dataset for everyone."""
    every = list(dict.fromkeys(dataset for own in contestants.values() for dataset in own))
    short: dict[tuple[str, ...], list[str]] = {}
    for name in contestants:
        used = {dataset for match in matches if name in (match.a, match.b) for dataset in match.datasets}
        if 0 < len(used) < len(every):
            short.setdefault(tuple(dataset for dataset in every if dataset in used), []).append(name)
    parts = []
    for datasets, names in short.items():
        who = "" if len(names) == len(contestants) else f"{' and '.join(names)} "
        parts.append(f"{who}compared on {' and '.join(datasets)} only")
    return f" ({'; '.join(parts)})" if parts else ""


def between_rules(datasets: Datasets, *, independent: bool = True) -> Verdict | None:
    """None unless there are two rules that think. Thinking turned off is a single cell, and no rival."""
    grids = [source.grid() for source in datasets.values()]
    rules = [rule for rule in grids[0].thinking_rules if all(rule in grid.mechanisms for grid in grids)]
    if len(rules) < 2:
        return None
    scores, matches = list(map(Scores.of, grids)), []
    for a, b in itertools.combinations(rules, 2):
        pairs = [pair for grid, own in zip(grids, scores, strict=True) if (pair := pair_rules(grid, own, a, b))]
        if len(pairs) == len(grids):
            where, extent = _where_rules_meet(pairs, next(iter(datasets.values())))
            duel = Duel(tuple(pair.paired for pair in pairs), independent)
            matches.append(_Match(f"rule {a}", f"rule {b}", duel, where, extent))
    if not matches:
        return None
    verdict = _verdict([f"rule {rule}" for rule in rules], matches, list(datasets.values()), "rules")
    if any(match.where == _EQUAL_TOKENS for match in matches):
        verdict.lines.append(
            "“At equal tokens” means that the rules are compared where their outputs are equally long on average, to "
            "within a tenth, and between two measured budgets if need be. The figures are the mean of all such "
            "comparisons."
        )
    return verdict._replace(headline=_capital(verdict.headline), lines=list(map(_capital, verdict.lines)))


def _where_rules_meet(pairs: list[RulePair], source: RunView) -> tuple[str, str]:
    if all(pair.span for pair in pairs):
        ends = [end for pair in pairs for end in pair.span or ()]
        low, high = f"{min(ends):,.0f}", f"{max(ends):,.0f}"
        return _EQUAL_TOKENS, f" ({low if low == high else f'{low} to {high}'} a request)"
    nearest = " and ".join(map(source.grid().describe, pairs[0].cells))
    return "where their tokens come closest", f" ({nearest})" * (len(pairs) == 1)


def _of_runs(first: tuple[str, Datasets], second: tuple[str, Datasets], independent: bool) -> _Match | None:
    (a, ours), (b, theirs) = first, second
    found = {name: pairs for name in ours if name in theirs and (pairs := pair_runs(ours[name], theirs[name]))}
    if not found:
        return None

    def words(name: str, cells: tuple[Cell, Cell]) -> str:
        own, other = in_words(ours[name].grid(), cells[0]), in_words(theirs[name].grid(), cells[1])
        same = own == other or cells[0][1:] == cells[1][1:]
        return f"with {min(own, other, key=len)}" if same else f"with {own} for {a} and {other} for {b}"

    def duel(parts: Sequence[Paired]) -> Duel:
        return Duel(tuple(parts), independent)

    mains = {name: next(iter(pairs)) for name, pairs in found.items()}
    wheres = {words(name, cells) for name, cells in mains.items()}
    where = wheres.pop() if len(wheres) == 1 else "with the most thinking that both were given"
    lead, *rest = found
    shared = [cells for cells in found[lead] if cells != mains[lead] and all(cells in found[name] for name in rest)]
    others = [(words(lead, cells), duel([pairs[cells] for pairs in found.values()])) for cells in shared]
    extent = ""
    if rest:
        others = [(f"on {name}", duel([found[name][cells]])) for name, cells in mains.items()] + others
        extent = f", on average over {', '.join(found)}"
    elif len(ours) + len(theirs) > 2:
        extent = f", on {lead} alone"
    main = duel([found[name][cells] for name, cells in mains.items()])
    return _Match(a, b, main, where, extent, tuple(others), tuple(found))


def _verdict(names: list[str], matches: list[_Match], sources: list[RunView], noun: str) -> Verdict:
    """Each pair gets an equal share of the error rate, which also covers picking the leader among them."""
    judge = _Judge(sources[0].metric, ALPHA / len(matches))
    matches = [match.won_by_b() for match in matches]
    leader = max(names, key=lambda name: sum(1 + judge.is_ahead(m) / len(names) for m in matches if m.b == name))
    matches.sort(key=lambda match: (leader != match.b, not judge.is_ahead(match)))
    if len(names) == 2:
        headline, decided = judge.of_two(matches[0])
        main, further = list(judge.in_full(matches[0])), list(judge.elsewhere(matches[0]))
        lines = further + main if decided and not judge.is_ahead(matches[0]) else main + further
    else:
        headline, decided = judge.of_many(leader, len(names), noun, matches)
        lines = [judge.in_brief(match) for match in matches[:_MOST_LINES]]
        if rest := matches[_MOST_LINES:]:
            clear = sum(judge.is_ahead(match) for match in rest)
            lines.append(f"Of the other {counted(len(rest), 'pair')}, {clear} show a clear difference.")
        lines += itertools.islice((line for m in matches for line in judge.elsewhere(m, only_news=True)), _MOST_LINES)
        if unpaired := len(names) * (len(names) - 1) // 2 - len(matches):
            lines.append(f"Left out: {counted(unpaired, 'pair')} with no graded problem in common.")
    if sum(match.shares for match in matches) > _MAIN_SHARES and not np.isnan(judge.interval(matches[0])[0]):
        lines.append("The 95% confidence is for all these comparisons at once, which makes each range wider.")
    if any((grid.doubtful & grid.in_baseline).any() for grid in (source.grid() for source in sources)):
        lines.append("The ranges allow that a baseline's outputs are right where max_tokens or the server cut them.")
    if sources[0].metric.needs_references:
        lines.append("Agreement is with a run's own unlimited answers, so more of it does not mean more right answers.")
    if any(source.unfinished for source in sources):
        return Verdict(f"Unfinished, so provisional: {headline}", lines)
    return Verdict(headline, lines, decided)


class _Judge(NamedTuple):
    """All that it says of one pair is true, but for a chance of `alpha`."""

    metric: Metric
    alpha: float

    @property
    def higher(self) -> str:
        return "has higher agreement" if self.metric.needs_references else "is more accurate"

    def interval(self, match: _Match) -> tuple[float, float]:
        return match.duel.interval(self.alpha * _MAIN_SHARES / match.shares)

    def token_interval(self, match: _Match) -> tuple[float, float]:
        return match.duel.token_interval(self.alpha / match.shares)

    def is_ahead(self, match: _Match) -> bool:
        return self.interval(match)[0] > 0

    def saving(self, match: _Match) -> tuple[str, str, float] | None:
        """Who clearly uses fewer tokens than whom, and by what share."""
        if match.where == _EQUAL_TOKENS:
            return None
        (low, high), tokens = self.token_interval(match), match.duel.tokens
        if not (low > 0 or high < 0):
            return None
        share = 1 - tokens.min() / tokens.max()
        return (*((match.b, match.a) if high < 0 else (match.a, match.b)), share) if share >= _LEAST_SAVING else None

    def of_two(self, match: _Match) -> tuple[str, bool]:
        a, b, duel, where, *_ = match
        saving, news = self.saving(match), self.clear_elsewhere(match)
        if self.is_ahead(match):
            said = f"{b} {self.higher} than {a} by {_points(duel.difference)} {where}"
            if saving:
                said += f", and uses {saving[2]:.0%} fewer tokens" if saving[0] == b else ""
                said += f", but {a} uses {saving[2]:.0%} fewer tokens" if saving[0] == a else ""
            if any(winner == a for winner, *_ in news):
                said += f"; {a} is ahead {next(at for winner, at, *_ in news if winner == a)}"
            return said, True
        if news:
            winner, at, gain, _ = news[0]
            mixed = len({each[0] for each in news}) > 1
            said = f"{winner} {self.higher} than {a if winner == b else b} by {_points(gain)} {at}"
            where = f"on average over the datasets {where}" if len(duel.parts) > 1 else where
            if mixed:
                return f"{said}; elsewhere it is behind", False
            fewer = f", but {saving[0]} uses {saving[2]:.0%} fewer tokens" if saving else ""
            return f"{said}; {where} there is no clear difference{fewer}", True
        if saving:
            said = f"{saving[0]} uses {saving[2]:.0%} fewer tokens than {saving[1]} {where}"
            return f"{said}, with no clear difference in {self.metric.name}", False
        return f"These problems cannot tell whether {b} or {a} is better", False

    def of_many(self, leader: str, count: int, noun: str, matches: list[_Match]) -> tuple[str, bool]:
        clear = [match for match in matches if self.is_ahead(match)]
        beaten = [match for match in clear if match.b == leader]
        where = f" {matches[0].where}" if len({match.where for match in matches}) == 1 else ""
        if len(beaten) == count - 1:
            least = _points(min(match.duel.difference for match in beaten))
            said = f"{leader} {self.higher} than each of the other {count - 1} {noun}{where}"
            return f"{said}, and leads the next by {least}", True
        if clear:
            a, b, duel, at, *_ = clear[0]
            gap = _points(duel.difference)
            return (
                f"No clear winner among the {count} {noun}, but {b} {self.higher} than {a} by {gap} {at}",
                False,
            )
        return (
            f"These problems cannot tell which of the {count} {noun} has the highest {self.metric.name}{where}",
            False,
        )

    def in_full(self, match: _Match) -> Iterator[str]:
        a, b, duel, where, extent, *_ = match
        (low, high), (ours, theirs), tokens = self.interval(match), duel.accuracies, duel.tokens
        problems = counted(duel.problems, "problem")
        said = f"{where[0].upper()}{where[1:]}{extent}, {b} {self.metric.scores} {theirs:.1%} and {a} {ours:.1%}"
        yield f"{said}, on the same {problems}."
        if np.isnan(low):
            yield "These problems are no random sample yet, so there is no saying how sure that is."
        elif low > 0:
            yield f"At 95% confidence, the true lead of {b} is between {100 * low:.1f} and {_points(high)}."
        else:
            chance = "The gap may be chance. " * bool(duel.difference)
            yield f"{chance}At 95% confidence, {b} is anywhere from {_points(-low)} behind to {100 * high:.1f} ahead."
        if where != _EQUAL_TOKENS:
            fewest, most = self.token_interval(match)
            sure = f" (the true difference is {_signed(fewest, 0)} to {_signed(most, 0)})" if fewest < most else ""
            yield f"A request takes {tokens[1]:,.0f} tokens on average for {b} and {tokens[0]:,.0f} for {a}{sure}."

    def in_brief(self, match: _Match) -> str:
        a, b, duel, where, extent, *_ = match
        low, high = self.interval(match)
        gap = (
            f"{'is' if low > 0 else 'looks'} {_points(duel.difference)} ahead of"
            if duel.difference
            else "is level with"
        )
        sure = (
            "no range yet" if np.isnan(low) else f"the true gap is {_signed(100 * low)} to {_signed(100 * high)} points"
        )
        said = f"{b} {gap} {a} {where}{extent}: {sure}{', so it may be chance' * bool(low <= 0 < duel.difference)}."
        saving = self.saving(match)
        return said + (f" {saving[0]} uses {saving[2]:.0%} fewer tokens." if saving else "")

    def elsewhere(self, match: _Match, *, only_news: bool = False) -> Iterator[str]:
        """The comparisons beside the main one."""
        news, count = self.clear_elsewhere(match), len(match.others)
        for winner in dict.fromkeys(each[0] for each in news):
            own = [
                f"{at} (by {100 * gain:.1f} points here, and at least {100 * least:.1f} at 95% confidence)"
                for who, at, gain, least in news
                if who == winner
            ]
            more = f", and in {len(own) - 3} more" * (len(own) > 3)
            loser = match.a if winner == match.b else match.b
            yield f"{winner} is clearly ahead of {loser} {', and '.join(own[:3])}{more}."
        if count and not news and not only_news:
            places = "other budgets, rules or datasets" if len(match.duel.parts) > 1 else "other budgets or rules"
            yield (
                f"None of {count} further comparisons, with {places}, shows a clear difference."
                if count > 1
                else f"There is no clear difference {match.others[0][0]}."
            )

    def clear_elsewhere(self, match: _Match) -> list[tuple[str, str, float, float]]:
        """The winner, where, the gap and its lower limit; the surest first. They share one error rate."""
        found = []
        for where, duel in match.others:
            low, high = duel.interval(self.alpha / match.shares / len(match.others))
            if low > 0 or high < 0:
                found.append((match.b if low > 0 else match.a, where, abs(duel.difference), max(low, -high)))
        return sorted(found, key=lambda each: -each[3])


def _points(share: float) -> str:
    return f"{100 * share:.1f} percentage points"


def _signed(number: float, digits: int = 1) -> str:
    return f"{number:+z,.{digits}f}".replace("-", "−")


def _capital(text: str) -> str:
    """A user's name keeps its case, so only our own word is changed."""
    return ("Rule" + text[4:] if text.startswith("rule ") else text).replace(". rule ", ". Rule ")
