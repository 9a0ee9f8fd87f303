"""The most accurate cell within a limit on tokens or on time."""

import math
from dataclasses import dataclass
from typing import Any

from thinklab.analysis.decisions.advice import CellAdvice, cost_lines, measured
from thinklab.analysis.decisions.offers import offer_fields
from thinklab.analysis.decisions.selection import Candidates
from thinklab.analysis.diagnostics import FEW_PROBLEMS
from thinklab.analysis.intervals import open_interval
from thinklab.analysis.price import GivenPrice, Price, checked_price, expense, is_number
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import counted
from thinklab.errors import InputError
from thinklab.notes import Note

_TAIL = 0.05  # the share of requests that may exceed a limit on the 95th percentile
_HOLD = Note("limits_hold", "With 95% confidence, it stays within the limit on other problems of the same sort too.")
_MAY_EXCEED = Note("may_exceed", "It is not shown to stay within the limit on other problems of the same sort.")


@dataclass(frozen=True, repr=False, kw_only=True)
class BestCell(CellAdvice):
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
    prices, scores = checked_price(price), Scores.of(run).split(None)
    mean_limit, p95_limit = _token_limits(mean_tokens, p95_tokens, p95_seconds, tokens_per_second)
    named = {"a request on average": mean_limit, "for 95% of requests": p95_limit}
    limits = " and ".join(f"{limit:,.12g} tokens {name}" for name, limit in named.items() if limit < math.inf)
    candidates = Candidates(scores, rule, server)
    ranked, notes = _enough_problems(candidates)
    means, p95s = scores.mean(scores.tokens), scores.p95(scores.tokens)
    fitting = [group for group in ranked if means[group] <= mean_limit + 1e-9 and p95s[group] <= p95_limit + 1e-9]
    if not fitting:
        nearest = min(ranked, key=lambda group: max(means[group] / mean_limit, p95s[group] / p95_limit))
        raise InputError(
            f"No cell stays within {limits}. The nearest ({scores.describe(scores.cells[nearest])}) takes "
            f"{means[nearest]:,.1f} tokens on average, and {p95s[nearest]:,.1f} at the 95th percentile. Sweep smaller "
            "budgets, or raise the limit."
        )

    group = _most_accurate(scores, fitting, prices)
    accuracy, problems = float(scores.accuracy.mean[group]), int(scores.accuracy.count[group])
    alpha = scores.alpha / len(ranked)  # any of them might have been picked
    low, high = scores.accuracy.bounds(alpha / 2)[:, group]
    limits_hold = _limits_hold(scores, group, mean_limit, p95_limit, alpha)
    seconds = float(p95s[group] / tokens_per_second) if tokens_per_second else None
    cost = float(scores.mean(prices.of_rows(scores))[group]) if prices else None

    choice = scores.in_words(scores.cells[group])
    interval = "" if math.isnan(low) else f" (95% interval: {low:.1%} to {high:.1%})"
    basis = f" on {counted(problems, 'problem')}{interval}."
    time = "" if seconds is None else f", or {seconds:,.1f} seconds without queueing and reading the prompt"
    percentile = f"The 95th percentile of its requests is {p95s[group]:,.0f} tokens{time}."
    return BestCell(
        **candidates.cell_fields(group),
        **offer_fields(scores, [scores.cells[group]], candidates.deployment, server),
        metric=scores.metric.name,
        accuracy=accuracy,
        ci_low=float(low),
        ci_high=float(high),
        tokens=float(means[group]),
        p95_tokens=float(p95s[group]),
        p95_seconds=seconds,
        limits_hold=limits_hold,
        cost=cost,
        problems=problems,
        headline=f"{'Best so far' if scores.unfinished else 'Best'} within {limits}: {choice}",
        finding=measured(scores, choice, means[group], accuracy) + basis,
        lead=measured(scores, "", means[group], accuracy) + basis,
        evidence=(percentile, _HOLD if limits_hold else _MAY_EXCEED, *cost_lines(prices, cost)),
        notes=(*notes, *candidates.deployment.notes(scores.cells[group])),
        caveats=tuple(scores.caveats),
    )


def _token_limits(
    mean: float | None, p95: float | None, seconds: float | None, speed: float | None
) -> tuple[float, float]:
    """The limits on the mean and on the 95th percentile, in tokens. Each is infinite if it was not given."""
    given = {"mean_tokens": mean, "p95_tokens": p95, "p95_seconds": seconds, "tokens_per_second": speed}
    for name, value in given.items():
        if value is not None and not (is_number(value) and 0 < value < math.inf):
            raise InputError(f"{name} must be a number above 0, not {value!r}.", name)
    if seconds and not speed:
        raise InputError("p95_seconds needs tokens_per_second, the speed of one request.", "tokens_per_second")
    if not (mean or p95 or seconds):
        raise InputError("Give a limit: mean_tokens, p95_tokens, or p95_seconds with tokens_per_second.")
    return mean or math.inf, min(p95 or math.inf, seconds * speed if seconds and speed else math.inf)


def _enough_problems(candidates: Candidates) -> tuple[list[int], list[Note]]:
    """The cells to rank, and notes on the others. One with few problems could win by luck alone."""
    notes, problems = candidates.notes_on_the_rest(), candidates.scores.accuracy.count
    if not candidates.groups:
        raise InputError(" ".join(["No request can express any of these cells.", *notes]))
    most = problems[candidates.groups].max()
    if not most:
        raise InputError("This run has no figures yet. Run the same sweep again to continue it.")
    groups = [group for group in candidates.groups if problems[group] >= min(most / 2, FEW_PROBLEMS)]
    if others := len(candidates.groups) - len(groups):
        text = f"The choice leaves out {counted(others, 'cell')} with too few problems to rank."
        notes.append(Note("too_few_problems", text))
    return groups, notes


def _most_accurate(scores: Scores, groups: list[int], price: Price | None) -> int:
    """The cell that the fewest others beat, on the problems that each pair shares. At equal accuracy, cheaper wins."""
    gain = scores.leads(scores.unit_scores.value, groups).round(9)
    extra_cost = scores.leads(scores.per_unit(expense(scores, price)), groups).round(9)
    defeats = dict(zip(groups, ((gain > 0) | ((gain == 0) & (extra_cost < 0))).sum(axis=0), strict=True))
    return max(groups, key=lambda group: (-defeats[group], scores.accuracy.count[group], scores.cells[group].size))


def _limits_hold(scores: Scores, group: int, mean_limit: float, p95_limit: float, alpha: float) -> bool:
    """Whether they are shown to hold on other problems. Both must, so they need not split `alpha`."""
    # If the request has no max_tokens, an output that ran into the run's may be of any length.
    endless = scores.hit_max_tokens & (scores.settings.max_tokens is None)
    highest_mean = open_interval(scores.unit_tokens, scores.unit_group, len(scores.cells), alpha)[1][group]
    mean_holds = mean_limit == math.inf or (highest_mean <= mean_limit and not scores.count(endless)[group])
    most_beyond = scores.moments(scores.per_unit(endless | (scores.tokens > p95_limit))).upper(1, alpha)[group]
    return bool(not scores.partial and mean_holds and (p95_limit == math.inf or most_beyond <= _TAIL))
