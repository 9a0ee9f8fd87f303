"""Whether a new run is worse than a base run, as good, or too small to tell."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis import advice
from thinklab.analysis.cells import TEXT, SampleGrid
from thinklab.analysis.comparison import Pairs
from thinklab.analysis.intervals import ALPHA, Moments
from thinklab.analysis.price import is_number
from thinklab.analysis.selection import POWER_Z, PROBLEM_COUNTS
from thinklab.analysis.summary import counted, in_percentage_points
from thinklab.budgets.settings import setting_text
from thinklab.errors import InputError
from thinklab.grading.kinds import AUTO
from thinklab.grading.pool import GraderChoice

PASS, REGRESSION, INCONCLUSIVE = "pass", "regression", "inconclusive"
EXIT_CODES = {PASS: 0, REGRESSION: 3, INCONCLUSIVE: 4}  # 1 and 2 are errors, as for every command
_HEADLINES = {
    PASS: "Pass: with 95% confidence, the new run is within the limits",
    REGRESSION: "Regression: with 95% confidence, the new run is beyond a limit",
    INCONCLUSIVE: "Too little data: the new run is shown neither to be within the limits nor beyond them",
}
_WORDS = {PASS: "Within the limit", REGRESSION: "Beyond the limit", INCONCLUSIVE: "Undecided"}
_SHOWN = 4  # tests of each verdict that get a sentence. Every regression does.
_HALVINGS = 20
_LOSS, _THINKING, _TOTAL = "loss", "thinking_increase", "total_increase"

Budgets = Iterable[int | None] | int | None


@dataclass(frozen=True, repr=False)
class Check(advice.Advice):
    """The outcome of `tl.check`. It is true only if the new run passed.

    Attributes:
        verdict: "pass", "regression", or "inconclusive" where neither is shown.
        exit_code: That of `thinklab check`: 0, 3 or 4 in the same order.
        table: A row for each cell and measure: the two runs' figures, the `change` for the worse, its bounds
            `at_least` and `at_most`, the `limit` and a `verdict`.
        problems_needed: About how many problems would show that the undecided losses are within the limit.
        caveats: What must be said beside these figures.
    """

    verdict: str
    table: pd.DataFrame
    problems_needed: int | None
    headline: str
    findings: tuple[str, ...]
    caveats: tuple[str, ...]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def __bool__(self) -> bool:
        return self.verdict == PASS


def check(
    base: Any,
    new: Any,
    *,
    max_loss: float = 0.02,
    max_thinking_increase: float | None = None,
    max_total_increase: float | None = None,
    rule: str | None = None,
    thinking: Budgets = None,
    response: Budgets = None,
    setting: str | None = None,
    grader: GraderChoice = None,
) -> Check:
    """Checks a new run against a base run. To pass, it needs the base run's cells, problems, golds and grader.

    In runs of agreement, the new run's answers are compared with the base run's references.

    Args:
        base: The run to compare with, or its table of samples.
        new: The run to check.
        max_loss: The accuracy that the new run may lose. The default, 0.02, is two points.
        max_thinking_increase: How much the mean thinking may grow, with any probes: 0.1 is 10%. By default it is not
            checked.
        max_total_increase: The same for all generated tokens.
        rule: Check only this rule's cells, by its label in the base run.
        thinking: Check only these thinking budgets, among which None is unlimited. Fewer cells need fewer problems.
        response: The same for response budgets.
        setting: Check only this setting, such as a level of effort.
        grader: For runs of agreement by a function or a judge: the `tl.Agreement` that graded the base run.

    Example:
        tl.check(run, run, max_loss=0.05, max_thinking_increase=0.1).verdict
    """
    if not (is_number(max_loss) and 0 <= max_loss < 1):
        raise InputError(
            f"max_loss is an accuracy from 0 to below 1 (0.02 is two points), not {max_loss!r}.", "max_loss"
        )
    given = {_THINKING: max_thinking_increase, _TOTAL: max_total_increase}
    increases = {name: limit for name, limit in given.items() if limit is not None}
    for name, limit in increases.items():
        if not (is_number(limit) and 0 <= limit < math.inf):
            raise InputError(f"max_{name} is a share, 0 or more (0.1 is 10%), not {limit!r}.", f"max_{name}")
    pairs = Pairs(base, new, ("the base run", "the new run"), grader)
    asked = _chosen(pairs, rule, thinking, response, setting)
    groups = np.flatnonzero(asked & pairs.shared)

    # To pass, all tests must, so each has the whole 5%. Any one can find a regression, so for that they share it.
    alarm = ALPHA / (len(groups) * (1 + len(increases)))
    parts = [_loss(pairs, max_loss, alarm), *(_increase(pairs, *each, alarm) for each in increases.items())]
    table = pd.concat([part.iloc[groups] for part in parts]).sort_index(kind="stable")
    obstacles = list(_obstacles(pairs, asked))
    within = (table["at_most"] <= table["limit"] + 1e-12) & (not any(source.partial for source in pairs.sources))
    beyond = table["at_least"] > table["limit"] + 1e-12
    comparable = (table["measure"] != _LOSS) | (not pairs.other_golds)
    verdicts = np.select([beyond & comparable, within & comparable], [REGRESSION, PASS], INCONCLUSIVE)
    table["verdict"] = pd.array(verdicts, TEXT)
    verdict = REGRESSION if REGRESSION in verdicts else INCONCLUSIVE if obstacles or INCONCLUSIVE in verdicts else PASS

    undecided = table.index[(table["verdict"] == INCONCLUSIVE) & (table["measure"] == _LOSS)].to_numpy()
    needed = None
    if verdict == INCONCLUSIVE and len(undecided) and not any(source.unfinished for source in pairs.sources):
        needed = _problems_needed(pairs.moments("uncut", "accuracy"), undecided, max_loss)
    findings = [*obstacles, *_findings(pairs, table)]
    if verdict == INCONCLUSIVE and not obstacles:
        findings += _remedies(pairs, table, undecided, needed)
    table = pairs.grid.labelled(pd.concat([pairs.grid.keys.loc[table.index], table], axis=1), table.index)
    caveats = [*filter(None, [pairs.settings_caveat]), *pairs.caveats]
    unlike = verdict == INCONCLUSIVE and obstacles
    headline = "No pass: the runs do not measure the same" if unlike else _HEADLINES[verdict]
    return Check(verdict, table.reset_index(drop=True), needed, headline, tuple(findings), tuple(caveats))


def _obstacles(pairs: Pairs, asked: np.ndarray) -> Iterator[str]:
    """What rules out a pass, whatever the figures say."""
    grid, (base, new) = pairs.grid, pairs.sources
    if len(cells := np.flatnonzero(asked & ~pairs.shared)):
        yield (
            f"Not checked: {counted(len(cells), 'cell')} of the base run that the new run lacks, such as "
            f"{grid.label(grid.cells[cells[0]])}. Add them, or choose with rule, thinking, response or setting."
        )
    if problems := int(pairs.lacking[asked & pairs.shared].max()):
        yield f"The new run lacks {counted(problems, 'problem')} of the base run. Sweep it on the same data."
    if pairs.other_golds:
        yield "The runs have different gold answers. Sweep both on the same data."
    if base.edited or new.edited:
        yield "A run's problems were edited after it was graded. Restore them, or regrade it."
    if base.run and new.run:
        kinds = {problem.kind for problem in base.run.problems.values()}
        graders = [kinds if each.settings.grader == AUTO else {each.settings.grader} for each in (base, new)]
        if graders[0] != graders[1]:
            yield "The runs have different graders. Regrade one with the other's."
    else:  # a table has no golds
        changed = _share_right(grid, grid.problem) - _share_right(new.grid(), pairs.counterpart[new.grid().problem])
        if (changed.abs() == 1).any():
            yield "One answer is right in one run and wrong in the other. Grade both with the same golds and grader."


def _share_right(grid: SampleGrid, problem: np.ndarray) -> pd.Series:
    """By problem and answer."""
    return pd.Series(grid.correct()).groupby([problem, grid.samples["predicted"].astype("string").array]).mean()


def _chosen(pairs: Pairs, rule: str | None, thinking: Budgets, response: Budgets, setting: str | None) -> np.ndarray:
    grid = pairs.grid
    chosen = np.array([thinking is None or grid.thinks(cell.rule) for cell in grid.cells])
    fields = {"rule": rule, "thinking_budget": thinking, "response_budget": response}
    fields["setting"] = None if setting is None else setting_text(setting)
    asked = {
        field: list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        for field, given in fields.items()
        if given is not None
    }
    for field, values in asked.items():
        chosen &= [getattr(cell, field) in values for cell in grid.cells]
    left = [cell for cell, checked in zip(grid.cells, chosen & pairs.shared, strict=True) if checked]
    found = (value in [getattr(cell, field) for cell in left] for field, values in asked.items() for value in values)
    if not (left and all(found)):
        labels = "; ".join(grid.label(grid.cells[group]) for group in np.flatnonzero(pairs.shared))
        raise InputError(f"The runs do not share all the cells that were asked for. They share: {labels}.")
    return chosen


def _loss(pairs: Pairs, limit: float, alarm: float) -> pd.DataFrame:
    figures = pairs.mean("accuracy_a"), pairs.mean("accuracy_b"), 0.0 - pairs.differences.mean
    bounds = 0.0 - pairs.accuracy_bounds(alarm)[1], 0.0 - pairs.accuracy_bounds(ALPHA, "uncut")[0]
    return _rows(_LOSS, pairs.differences.count, *figures, *bounds, limit)


def _increase(pairs: Pairs, name: str, limit: float, alarm: float) -> pd.DataFrame:
    """The test is of new - (1 + limit) x base, which needs no ratio of noisy means."""
    column = "before_response" if name == _THINKING else "total_tokens"
    base, new = pairs.mean(f"{column}_a"), pairs.mean(f"{column}_b")

    def bound(end: int, alpha: float) -> np.ndarray:
        """The increase at which that end's test turns. The first try is the limit, so the verdict is the test's own."""
        low, high = np.zeros(len(base)), np.ones(len(base))  # a factor of f is at f / (f + 1 + limit)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            excess = pairs.token_bounds(column, alpha, (1 + limit) * middle / (1 - middle))[end]
            low, high = np.where(excess > 1e-9, (middle, high), (low, middle))
        turn = high if end else low
        return np.where(np.isnan(excess), np.nan, (1 + limit) * turn / (1 - turn) - 1)

    with np.errstate(divide="ignore", invalid="ignore"):
        changes = [new / base - 1, bound(0, alarm), bound(1, ALPHA)]
    changes = [np.where((base == 0) & (new == 0) & np.isfinite(changes[2]), 0.0, each) for each in changes]
    return _rows(name, pairs.counts, base, new, *changes, limit)


def _rows(*values: Any) -> pd.DataFrame:
    names = "measure", "problems", "base", "new", "change", "at_least", "at_most", "limit"
    return pd.DataFrame(dict(zip(names, values, strict=True)))


def _problems_needed(seen: Moments, groups: np.ndarray, limit: float) -> int | None:
    """For a pass in about 80% of runs, if the losses are as measured. A gain is not counted on."""

    def passes(count: int) -> bool:
        unlucky = np.maximum(np.minimum(seen.mean, 0) - POWER_Z * np.sqrt(seen.second / count), -1)
        future = Moments(np.full(len(unlucky), count), unlucky, seen.second, seen.third)
        return bool((-future.lower(-1, ALPHA)[groups] <= limit).all())

    counts = [count for count in PROBLEM_COUNTS if count > seen.count[groups].max()]
    found = bisect.bisect_left(counts, True, key=passes)
    return counts[found] if found < len(counts) else None


def _findings(pairs: Pairs, table: pd.DataFrame) -> Iterator[str]:
    grid = pairs.grid
    worst_first = table.iloc[np.argsort((table["limit"] - table["change"]).to_numpy(), kind="stable")]
    for kind in (REGRESSION, INCONCLUSIVE, PASS):
        own = worst_first[worst_first["verdict"] == kind]
        shown = own if kind == REGRESSION else own.head(_SHOWN)
        for group, row in shown.iterrows():
            yield f"{_WORDS[kind]} ({grid.label(grid.cells[group])}): {_measured(row, grid.metric.name)}"
        if more := len(own) - len(shown):
            yield f"{_WORDS[kind]} too: {counted(more, 'other test')}."


def _remedies(pairs: Pairs, table: pd.DataFrame, undecided: np.ndarray, needed: int | None) -> Iterator[str]:
    """For a check that is inconclusive."""
    if cut := bool((pairs.mean("uncut_a") > pairs.mean("most_a") + 1e-12)[undecided].any()):
        yield (
            "A pass must also hold if the base run is right where max_tokens or the server cut it short. Sweep with "
            "a larger max_tokens to settle those outputs."
        )
    if any(source.unfinished for source in pairs.sources):
        yield "A run is unfinished. The same sweep continues it."
    elif needed:
        yield f"Showing that the loss is within the limit would take about {needed:,} problems."
    elif (table["change"] > table["limit"]).any():
        yield "A measured change is beyond its limit, but that may be chance. More problems or samples would tell."
    elif not cut:
        yield "More problems or samples would tell."


def _measured(row: Any, metric: str) -> str:
    if not row["problems"]:
        return "there are no figures yet."
    if row["measure"] == _LOSS:
        said = f"{metric} went from {row['base']:.1%} to {row['new']:.1%}"
        bounds = f"loss is between {100 * row['at_least']:z.1f} and {100 * row['at_most']:z.1f} points"
        limit = in_percentage_points(row["limit"])
    else:
        what = "thinking" if row["measure"] == _THINKING else "the whole output"
        said = f"{what} went from {row['base']:,.0f} to {row['new']:,.0f} tokens on average"
        bounds, limit = (
            f"increase is between {row['at_least']:z.1%} and {row['at_most']:z.1%}",
            f"{100 * row['limit']:g}%",
        )
    known = f"The {bounds}, and the" if np.isfinite(row["at_least"] + row["at_most"]) else "The"
    return f"{said} on {counted(row['problems'], 'problem')}. {known} limit is {limit}."
