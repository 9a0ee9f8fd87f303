"""The most accurate cell within a limit on tokens or on time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from thinklab.analysis import advice
from thinklab.analysis.candidates import Candidates, cell_notes
from thinklab.analysis.cells import Cell, SampleGrid
from thinklab.analysis.intervals import ALPHA, Moments, open_interval
from thinklab.analysis.price import GivenPrice, checked_price, expense, is_number
from thinklab.analysis.ranking import leads_among
from thinklab.analysis.source import FEW_PROBLEMS, RunView
from thinklab.analysis.summary import counted
from thinklab.errors import InputError

TAIL = 0.05  # of the requests, which may exceed a limit on the 95th percentile


@dataclass(frozen=True, repr=False)
class BestCell(advice.Advice):
    """The most accurate cell within the limits. Accuracies are fractions, and tokens are for one request.

    Attributes:
        cell: The cell. Its `rule`, `thinking_budget`, `response_budget` and `setting` are attributes too.
        request: The request fields that deploy it. `prompt`, `system`, `inject` and `server` are as in a
            `Recommendation`.
        accuracy: Its accuracy, or its agreement if that is the `metric`.
        ci_low: The lower end of a 95% interval that allows for its being picked as the best of several.
        ci_high: The upper end.
        tokens: Its mean tokens, with those of any probes.
        p95_tokens: The 95th percentile of its tokens, as in the summary.
        p95_seconds: The time that those take, if a speed was given.
        limits_hold: Whether the limits are shown, at 95% confidence, to hold on other problems of the same sort too.
        cost: What one request costs, if a price was given.
        caveats: What must be said beside these figures.
    """

    cell: Cell
    request: dict[str, Any] | None
    prompt: str | None
    system: str | None
    inject: str | None
    server: str | None
    metric: str
    accuracy: float
    ci_low: float
    ci_high: float
    tokens: float
    p95_tokens: float
    p95_seconds: float | None
    limits_hold: bool
    cost: float | None
    problems: int
    headline: str
    findings: tuple[str, ...]
    caveats: tuple[str, ...]

    @property
    def rule(self) -> str:
        return self.cell.rule

    @property
    def thinking_budget(self) -> int | None:
        return self.cell.thinking_budget

    @property
    def response_budget(self) -> int | None:
        return self.cell.response_budget

    @property
    def setting(self) -> str | None:
        return self.cell.setting


class _Limits(NamedTuple):
    mean_tokens: float | None
    p95_tokens: float | None
    p95_seconds: float | None
    tokens_per_second: float | None

    def check(self) -> None:
        for name, value in self._asdict().items():
            if value is not None and not (is_number(value) and 0 < value < math.inf):
                raise InputError(f"{name} must be a number above 0, not {value!r}.", name)
        if self.p95_seconds and not self.tokens_per_second:
            raise InputError("p95_seconds needs tokens_per_second, the speed of one request.", "tokens_per_second")
        if not any(self[:3]):
            raise InputError("Give a limit: mean_tokens, p95_tokens, or p95_seconds with tokens_per_second.")

    @property
    def mean(self) -> float:
        return self.mean_tokens or math.inf

    @property
    def tail(self) -> float:
        timed = self.p95_seconds and self.tokens_per_second and self.p95_seconds * self.tokens_per_second
        return min(self.p95_tokens or math.inf, timed or math.inf)

    def in_words(self) -> Iterator[str]:
        if self.mean_tokens:
            yield f"{self.mean_tokens:,.12g} tokens a request on average"
        if self.p95_tokens:
            yield f"{self.p95_tokens:,.12g} tokens for 95% of requests"
        if self.p95_seconds:
            yield f"{self.p95_seconds:,g} seconds for 95% of requests at {self.tokens_per_second:,g} tokens a second"


def best_cell(
    run: Any,
    *,
    mean_tokens: float | None = None,
    p95_tokens: float | None = None,
    p95_seconds: float | None = None,
    tokens_per_second: float | None = None,
    price: GivenPrice = None,
    rule: str | None = None,
    server: str | None = None,
) -> BestCell:
    """`run.best()` for a run or a table of samples. A table gives no request.

    Args:
        run: A run, or its table of samples.
        mean_tokens: As in `run.best`.
        p95_tokens: As in `run.best`.
        p95_seconds: As in `run.best`.
        tokens_per_second: As in `run.best`.
        price: As in `run.best`.
        rule: As in `run.best`.
        server: As in `run.best`.

    Example:
        thinklab.analysis.best_cell(run.samples, mean_tokens=100)
    """
    limits, prices = _Limits(mean_tokens, p95_tokens, p95_seconds, tokens_per_second), checked_price(price)
    limits.check()
    source = RunView(run)
    grid = source.grid()
    candidates, seen = Candidates(source, grid, rule, server), grid.moments(grid.per_unit(grid.correct()))
    places, notes = _comparable(grid, candidates, seen)
    means = grid.mean(grid.cost)
    tails = pd.Series(grid.cost[grid.counted]).groupby(grid.group[grid.counted]).quantile(1 - TAIL)
    within = " and ".join(limits.in_words())
    if not (fitting := [i for i in places if means[i] <= limits.mean + 1e-9 and tails[i] <= limits.tail + 1e-9]):
        nearest = min(places, key=lambda i: max(means[i] / limits.mean, tails[i] / limits.tail))
        raise InputError(
            f"No cell stays within {within}. The nearest ({grid.describe(grid.cells[nearest])}) takes "
            f"{means[nearest]:,.1f} tokens on average, and {tails[nearest]:,.1f} at the 95th percentile. Sweep smaller "
            "budgets, or raise the limit."
        )

    gain, extra = (leads_among(grid, values, fitting) for values in (grid.correct(), expense(grid, prices)))
    defeats = dict(zip(fitting, ((gain > 0) | ((gain == 0) & (extra < 0))).sum(axis=0), strict=True))
    index = max(fitting, key=lambda i: (-defeats[i], seen.count[i], grid.cells[i].size))
    cell, deployment, problems = grid.cells[index], candidates.deployment, int(seen.count[index])
    alpha = ALPHA / len(places)  # any of them might have been picked
    least, most = (grid.moments(grid.per_unit(grid.correct(guess))) for guess in (0, 1))
    ends = least.lower(0, alpha / 2)[index], most.upper(1, alpha / 2)[index]
    low, high = (math.nan if grid.unshuffled[index] else float(end) for end in ends)
    doubts = ["The run is partial, so these figures may still change."] if source.partial else []
    doubts = doubts or list(_doubts(grid, index, limits, alpha, capped=source.settings.max_tokens is not None))
    seconds = tails[index] / tokens_per_second if tokens_per_second else None
    cost = float(grid.mean(prices.of_rows(grid))[index]) if prices else None

    chosen, interval = advice.in_words(grid, cell), f" (95% interval: {low:.1%} to {high:.1%})" * (not math.isnan(low))
    findings = [
        advice.measured(chosen, grid.metric.name, means[index], seen.mean[index])
        + f" on {counted(problems, 'problem')}{interval}.",
        f"The 95th percentile of its requests is {tails[index]:,.0f} tokens"
        + ("." if seconds is None else f", or {seconds:,.1f} seconds. Queueing and reading the prompt come on top."),
        *(doubts or ["With 95% confidence, it stays within the limit on other problems of the same sort too."]),
        *_cut_rivals(grid, index, fitting),
        *_against_baseline(grid, index, seen, means),
        *advice.costing(prices, cost),
        advice.TERMS,
        *notes,
        *cell_notes(grid, index),
        *deployment.notes(cell),
    ]
    return BestCell(
        cell=cell,
        **deployment.to_send(cell),
        server=deployment.server_name(cell),
        metric=grid.metric.name,
        accuracy=float(seen.mean[index]),
        ci_low=low,
        ci_high=high,
        tokens=float(means[index]),
        p95_tokens=float(tails[index]),
        p95_seconds=None if seconds is None else float(seconds),
        limits_hold=not doubts,
        cost=cost,
        problems=problems,
        headline=f"Best{' so far' * bool(source.unfinished)} within {within}: {chosen}",
        findings=tuple(findings),
        caveats=tuple(source.caveats(grid)),
    )


def _comparable(grid: SampleGrid, candidates: Candidates, seen: Moments) -> tuple[list[int], list[str]]:
    """The cells to choose from, and notes on the others. One with few problems could win by luck alone."""
    notes = list(candidates.left_out())
    if not candidates.places:
        raise InputError(" ".join(["No request can express any of these cells.", *notes]))
    most = seen.count[candidates.places].max()
    if not most:
        raise InputError("This run has no figures yet. Run the same sweep again to continue it.")
    places = [index for index in candidates.places if seen.count[index] >= min(most / 2, FEW_PROBLEMS)]
    if few := len(candidates.places) - len(places):
        notes.append(f"The choice leaves out {counted(few, 'cell')} with too few problems to rank.")
    return places, notes


def _doubts(grid: SampleGrid, index: int, limits: _Limits, alpha: float, *, capped: bool) -> Iterator[str]:
    """What speaks against the limits holding beyond these problems. All must hold, so they need not share `alpha`.

    Unless the request is `capped` by the run's max_tokens, an output that ran into that may be of any length.
    """
    endless = grid.hit_max_tokens & (not capped)
    if limits.mean < math.inf and (rows := grid.count(endless)[index]):
        yield f"The average may exceed the limit, since max_tokens cut {counted(rows, 'output')} short."
    elif limits.mean < math.inf:
        most = open_interval(grid.per_unit(grid.cost), grid.unit_group, len(grid.keys), alpha)[1][index]
        if not most <= limits.mean:
            by = "" if math.isnan(most) else f": it could be up to {most:,.0f} tokens"
            yield f"On other problems of the same sort the average may exceed the limit{by}."
    if limits.tail < math.inf:
        most = grid.moments(grid.per_unit(endless | (grid.cost > limits.tail))).upper(1, alpha)[index]
        if most > TAIL:
            yield f"On other problems of the same sort, up to {most:.1%} of requests may exceed the limit, not 5%."


def _cut_rivals(grid: SampleGrid, index: int, fitting: list[int]) -> Iterator[str]:
    at_best = grid.mean(np.where(grid.cut_short, 1.0, grid.correct()))
    rivals = [i for i in fitting if i != index and grid.count(grid.doubtful)[i]]
    if rivals and at_best[rival := max(rivals, key=at_best.__getitem__)] > grid.mean(grid.correct())[index]:
        yield (
            f"This is for the run's max_tokens. With a larger one, {advice.in_words(grid, grid.cells[rival])} could "
            f"do better, since {grid.mean(grid.cut_short)[rival]:.1%} of its outputs were cut short."
        )


def _against_baseline(grid: SampleGrid, index: int, seen: Moments, means: np.ndarray) -> Iterator[str]:
    assert grid.baseline is not None
    if (baseline := grid.cells.index(grid.baseline)) != index and seen.count[baseline]:
        named = f"{advice.in_words(grid, grid.baseline)} (the baseline)"
        yield advice.measured(named, grid.metric.name, means[baseline], seen.mean[baseline]) + "."
