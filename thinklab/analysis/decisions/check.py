"""`check`: whether a new run is worse than a base run, as good, or too small to tell.

There is a test for each cell and limit. The run passes only if every test does, so each may use the whole 5%. Any one
test can find a regression, so for that they split the 5%.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.comparison import Comparison
from thinklab.analysis.decisions.advice import Advice
from thinklab.analysis.decisions.recommend import check_tolerance
from thinklab.analysis.decisions.selection import more_samples_note
from thinklab.analysis.intervals import Moments, problems_needed, sample_noise, samples_needed
from thinklab.analysis.paired import Paired
from thinklab.analysis.price import is_number
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import counted, in_points
from thinklab.errors import InputError
from thinklab.grading.kinds import AUTO
from thinklab.grading.pool import GraderChoice
from thinklab.notes import Note
from thinklab.rules.settings import setting_text
from thinklab.runs.table import TEXT

PASS, REGRESSION, INCONCLUSIVE = "pass", "regression", "inconclusive"
EXIT_CODES = {PASS: 0, REGRESSION: 3, INCONCLUSIVE: 4}  # 1 and 2 are errors, as for every command
_HEADLINES = {
    PASS: "Pass: with 95% confidence, the new run is within the limits",
    REGRESSION: "Regression: with 95% confidence, the new run is beyond a limit",
    INCONCLUSIVE: "Too little data: the new run may or may not be within the limits",
}
_WORDS = {PASS: "Within the limit", REGRESSION: "Beyond the limit", INCONCLUSIVE: "Undecided"}
_MOST_SENTENCES = 4  # except that every regression is listed
_BISECTIONS = 20
_LOSS, _THINKING, _TOTAL = "loss", "thinking_increase", "total_increase"  # the column `measure`

Budgets = Iterable[int | None] | int | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Check(Advice):
    """The outcome of `tl.check`. It is true only if the new run passed.

    Attributes:
        verdict: "pass", "regression", or "inconclusive" where neither is shown.
        exit_code: That of `thinklab check`: 0, 3 or 4 in the same order.
        table: A row for each cell and measure: the two runs' figures, the `change` for the worse, its bounds
            `at_least` and `at_most`, the `limit` and a `verdict`.
        problems_needed: About how many problems would show that the undecided losses are within the limit.
        samples_needed: About how many samples of each of the same problems would do instead. With one sample so far,
            that is the best case.
        caveats: What must be said beside these figures.
    """

    verdict: str
    table: pd.DataFrame
    problems_needed: int | None
    samples_needed: int | None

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
    check_tolerance(max_loss, "max_loss")
    given = {_THINKING: max_thinking_increase, _TOTAL: max_total_increase}
    increases = {measure: limit for measure, limit in given.items() if limit is not None}
    for measure, limit in increases.items():
        if not (is_number(limit) and 0 <= limit < math.inf):
            raise InputError(f"max_{measure} is a share, 0 or more (0.1 is 10%), not {limit!r}.", f"max_{measure}")
    comparison = Comparison(base, new, ("base", "new"), grader)
    scores = comparison.a
    asked = _asked_cells(comparison, rule, thinking, response, setting)
    checked = asked[comparison.groups]  # among the common cells

    alpha = min(scores.alpha, comparison.b.alpha)
    alarm_alpha = alpha / (checked.sum() * (1 + len(increases)))
    cautious = _allowing_for_cuts(comparison)
    tests = [_loss_tests(comparison.paired, cautious, max_loss, alpha, alarm_alpha)]
    for measure, limit in increases.items():
        tests.append(_increase_tests(comparison, measure, limit, alpha, alarm_alpha))
    table = pd.concat([rows[checked] for rows in tests]).sort_index(kind="stable")
    table["verdict"] = _verdicts(table, comparison)
    undecided_losses = table.index[(table["verdict"] == INCONCLUSIVE) & (table["measure"] == _LOSS)].to_numpy()
    table.index = comparison.groups[table.index]

    obstacles, verdicts = list(_obstacles(comparison, asked)), set(table["verdict"])
    verdict = INCONCLUSIVE if obstacles or INCONCLUSIVE in verdicts else PASS
    if REGRESSION in verdicts:
        verdict = REGRESSION
    headline, evidence = _HEADLINES[verdict], [*obstacles, *_findings(scores, table)]
    needed = samples = None
    if verdict == INCONCLUSIVE:
        if len(undecided_losses) and not (scores.unfinished or comparison.b.unfinished):
            needed, samples = _data_needed(comparison, cautious, undecided_losses, max_loss, alpha)
        if obstacles:
            headline = "No pass: the runs do not measure the same"
        else:
            evidence.append(_remedy(comparison, needed))
            if samples:
                evidence.append(more_samples_note(scores, samples))

    table = scores.labelled(pd.concat([scores.keys.loc[table.index], table], axis=1), table.index)
    return Check(
        verdict=verdict,
        table=table.reset_index(drop=True),
        problems_needed=needed,
        samples_needed=samples,
        headline=headline,
        evidence=tuple(evidence),
        caveats=(*comparison.settings_notes, *comparison.caveats),
    )


def _asked_cells(
    comparison: Comparison, rule: str | None, thinking: Budgets, response: Budgets, setting: str | None
) -> np.ndarray:
    """A mask of the base run's cells. Each value that was asked for must be in a cell that both runs have."""
    scores = comparison.a
    given = {
        "rule": rule,
        "thinking_budget": thinking,
        "response_budget": response,
        "setting": None if setting is None else setting_text(setting),
    }
    wanted = {
        field: list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        for field, value in given.items()
        if value is not None
    }
    # Thinking off has no budget, and so is not among the unlimited cells.
    asked = np.array([thinking is None or scores.rule(cell.rule).thinks for cell in scores.cells])
    for field, values in wanted.items():
        asked &= [getattr(cell, field) in values for cell in scores.cells]
    cells = [scores.cells[group] for group in comparison.groups if asked[group]]
    present = {field: [getattr(cell, field) for cell in cells] for field in wanted}
    if not cells or any(value not in present[field] for field, values in wanted.items() for value in values):
        labels = "; ".join(scores.label(scores.cells[group]) for group in comparison.groups)
        raise InputError(f"The runs do not share all the cells that were asked for. They share: {labels}.")
    return asked


def _allowing_for_cuts(comparison: Comparison) -> Paired:
    """The comparison in which the base run, at its most, is right where it was cut short.

    An output that is cut in both runs counts as a tie, unless over half of a cell's are: then little was measured.
    """
    paired = comparison.paired
    lost_a, lost_b = comparison.both(lambda scores: np.where(scores.lost_to_cut, 1 - scores.score, 0))
    tied = np.minimum(lost_a, lost_b)
    cut_in_both = comparison.both(lambda scores: scores.lost_to_cut).min(axis=0)
    tied[paired.mean(cut_in_both)[paired.group] > 0.5] = 0.0
    return replace(paired, a=replace(paired.a, most=paired.a.most + lost_a - tied))


def _loss_tests(paired: Paired, cautious: Paired, limit: float, alpha: float, alarm_alpha: float) -> pd.DataFrame:
    base, new = paired.accuracies
    columns = {
        "measure": _LOSS,
        "problems": paired.difference.count,
        "base": base,
        "new": new,
        "change": 0.0 - paired.difference.mean,
        "at_least": 0.0 - paired.difference.bounds(alarm_alpha)[1],
        "at_most": 0.0 - cautious.difference.bounds(alpha)[0],
        "limit": limit,
    }
    return pd.DataFrame(columns)


def _increase_tests(
    comparison: Comparison, measure: str, limit: float, alpha: float, alarm_alpha: float
) -> pd.DataFrame:
    """The test is of each problem's new - (1 + limit) x base, which avoids a ratio of two noisy means."""
    paired = comparison.paired
    if measure == _THINKING:
        thinking = comparison.both(lambda scores: scores.column("thinking_tokens") + scores.probe_tokens)
        paired = replace(paired, tokens=thinking)
    base, new = paired.mean_tokens

    def bound(end: int, alpha: float) -> np.ndarray:
        """The limit at which the test by this end of the interval would change its answer."""

        # Maps 0..1 to all factors, and 1/2 to the limit itself. So the first bisection is the test, and the bound
        # never contradicts it.
        def factor(point: np.ndarray) -> np.ndarray:
            return (1 + limit) * point / (1 - point)

        low, high = np.zeros(len(base)), np.ones(len(base))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            excess = paired.token_bounds(alpha, factor(middle))[end]
            low, high = np.where(excess > 1e-9, (middle, high), (low, middle))
        return np.where(np.isnan(excess), np.nan, factor(high if end else low) - 1)

    with np.errstate(divide="ignore", invalid="ignore"):
        changes = {"change": new / base - 1, "at_least": bound(0, alarm_alpha), "at_most": bound(1, alpha)}
    no_tokens = (base == 0) & (new == 0) & np.isfinite(changes["at_most"])
    columns = {
        "measure": measure,
        "problems": np.bincount(paired.group, minlength=len(base)),
        "base": base,
        "new": new,
        **{name: np.where(no_tokens, 0.0, values) for name, values in changes.items()},
        "limit": limit,
    }
    return pd.DataFrame(columns)


def _verdicts(table: pd.DataFrame, comparison: Comparison) -> Any:
    is_partial = comparison.a.partial or comparison.b.partial
    within = (table["at_most"] <= table["limit"] + 1e-12) & (not is_partial)
    beyond = table["at_least"] > table["limit"] + 1e-12
    comparable = (table["measure"] != _LOSS) | (not comparison.other_golds)
    return pd.array(np.select([beyond & comparable, within & comparable], [REGRESSION, PASS], INCONCLUSIVE), TEXT)


def _data_needed(
    comparison: Comparison, cautious: Paired, cells: np.ndarray, limit: float, alpha: float
) -> tuple[int | None, int | None]:
    """The problems, or else the samples of each, for all these cells to pass, if their true losses are as measured."""
    differences = cautious.difference.least.take(cells)
    true_mean = np.minimum(differences.mean, 0)  # An apparent gain is not counted on.

    def passes(future: Moments) -> bool:
        return bool((-future.lower(-1, alpha) <= limit).all())

    problems = problems_needed(differences, true_mean, passes, more_than=differences.count.max())
    a, b = comparison.a, comparison.b
    if a.is_greedy and b.is_greedy:
        return problems, None

    def changes_in(sample: int) -> np.ndarray:
        """Samples are paired, since two runs with one seed share much of their noise."""
        base, new = comparison.both(lambda run: np.where(run.column("sample") == sample, run.score, np.nan))
        return new - base

    now, entries = int(min(a.unit_samples.max(), b.unit_samples.max())), len(cautious.group)
    noise = sample_noise(np.ravel([*map(changes_in, range(now))]), np.tile(np.arange(entries), now), entries)
    return problems, samples_needed(differences, cautious.mean(noise)[cells], true_mean, passes, now=now)


def _obstacles(comparison: Comparison, asked: np.ndarray) -> Iterator[Note]:
    """What rules out a pass, whatever the figures say."""
    base, new = comparison.a, comparison.b
    if len(lacking := np.setdiff1d(np.flatnonzero(asked), comparison.groups)):
        yield Note(
            "cells_lacking",
            f"Not checked: {counted(len(lacking), 'cell')} of the base run that the new run lacks, such as "
            f"{base.describe(base.cells[lacking[0]])}.",
            "Add them, or choose with rule, thinking, response or setting.",
        )
    if problems := int(comparison.problems_lacking[asked[comparison.groups]].max()):
        text = f"The new run lacks {counted(problems, 'problem')} of the base run."
        yield Note("problems_lacking", text, "Sweep it on the same data.")
    if comparison.other_golds:
        yield Note("golds_differ", "The runs have different gold answers.", "Sweep both on the same data.")
    if any(scores.run and scores.run.edited for scores in (base, new)):
        yield Note(
            "problems_edited", "A run's problems were edited after it was graded.", "Restore them, or regrade it."
        )
    if base.run is None or new.run is None:  # A table has no golds, but it can still contradict the other.
        in_base = _score_by_answer(base, base.problem)
        in_new = _score_by_answer(new, comparison.matching.problem_in_a[new.problem])
        if ((in_base - in_new).abs() == 1).any():
            text = "One answer is right in one run and wrong in the other."
            yield Note("verdicts_differ", text, "Grade both with the same golds and grader.")
    else:
        kinds = {problem.kind for problem in base.problems.values()}
        of_base, of_new = (kinds if run.settings.grader == AUTO else {run.settings.grader} for run in (base, new))
        if of_base != of_new:
            yield Note("graders_differ", "The runs have different graders.", "Regrade one with the other's.")


def _score_by_answer(scores: Scores, problem: np.ndarray) -> pd.Series:
    return pd.Series(scores.score).groupby([problem, scores.samples["predicted"].astype("string").array]).mean()


def _findings(scores: Scores, table: pd.DataFrame) -> Iterator[str]:
    """Sentences on the tests that did not pass, or on all if they did: regressions, losses, and the worst first."""
    if (table["verdict"] != PASS).any():
        table = table[table["verdict"] != PASS]
    is_regression = (table["verdict"] == REGRESSION).to_numpy(bool)
    worst_first = table.iloc[np.lexsort((table["limit"] - table["change"], table["measure"] != _LOSS, ~is_regression))]
    shown = worst_first.head(max(_MOST_SENTENCES, is_regression.sum()))
    for group, test in shown.iterrows():
        cell = scores.describe(scores.cells[group])
        yield f"{_WORDS[test['verdict']]} ({cell}): {_in_words(test, scores.metric.name)}"
    if others := len(table) - len(shown):
        yield f"This list leaves out {counted(others, 'more test')}."


def _in_words(test: pd.Series, metric: str) -> str:
    if not test["problems"]:
        return "there are no figures yet."
    if test["measure"] == _LOSS:
        change = f"{metric} went from {test['base']:.1%} to {test['new']:.1%}"
        bounds = f"loss is between {100 * test['at_least']:z.1f} and {100 * test['at_most']:z.1f} points"
        limit = in_points(test["limit"])
    else:
        part = "thinking" if test["measure"] == _THINKING else "the whole output"
        change = f"{part} went from {test['base']:,.0f} to {test['new']:,.0f} tokens on average"
        bounds = f"increase is between {test['at_least']:z.1%} and {test['at_most']:z.1%}"
        limit = f"{100 * test['limit']:g}%"
    change += f" on {counted(test['problems'], 'problem')}."
    if np.isfinite(test["at_least"] + test["at_most"]):
        return f"{change} The {bounds}, and the limit is {limit}."
    return f"{change} The limit is {limit}."


def _remedy(comparison: Comparison, needed: int | None) -> Note:
    """What would settle a check that has too little data."""
    if comparison.a.unfinished or comparison.b.unfinished:
        return Note("unfinished", "A run is unfinished.", "The same sweep continues it.")
    if needed:
        return Note("problems_needed", f"Showing that the loss is within the limit takes about {needed:,} problems.")
    if comparison.a.lost_to_cut.any():
        text = "A pass must also hold if the base run is right where max_tokens or the server cut it short."
        return Note("baseline_cut_short", text, "Sweep more problems, or with a larger max_tokens.")
    return Note("too_little_data", "More problems or samples would tell.")
