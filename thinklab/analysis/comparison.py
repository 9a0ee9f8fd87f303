"""Two runs, paired on the problems that they share."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.cells import SampleGrid
from thinklab.analysis.intervals import ALPHA, Moments, group_mean, open_interval
from thinklab.analysis.references import against_references
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import counted, figure, printable
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.kinds import OTHER_GOLDS
from thinklab.grading.metrics import MIXED_METRICS, metric_among
from thinklab.grading.pool import GraderChoice
from thinklab.runs.table import LABEL

# These describe a run without shaping its samples.
INCIDENTAL = (
    "note",
    "hardware",
    "versions",
    "dataset.hash",
    "dataset.problems",
    "longest_prompt",
    "injected",  # compared rule by rule
    "answer_kind",  # it follows from the grader
    "opening",  # it follows from the chat template
    "model.injected_ids",  # the injected text is compared instead
    "model.sequence_given",
    "model.own_padding",
    "model.workers",
    "model.kv_cache_tokens",
    "model.memory_bytes",
)
# Settings that differ are listed in this order: first what a reader can act on, and last what only a hash tells.
_FIRST = (
    "rule",
    "inject",
    "sampling",
    "max_tokens",
    "model.name",
    "prompt",
    "system",
    "shots",
    "chat_template_kwargs",
    "grader",
)
_HASH = re.compile("[0-9a-f]{16,}")
_TOKENS = ("thinking_tokens", "total_tokens")


def compare(a: Any, b: Any, *, grader: GraderChoice = None) -> pd.DataFrame:
    """Compares two runs on the problems that they share, with a row for each cell that both have.

    `difference` is b's accuracy minus a's, and `thinking_tokens_difference` and `total_tokens_difference` are the same
    for their mean lengths. Each has a paired 95% interval. Two runs of one rule each are paired by budget, whatever the
    rules. Settings that differ and the runs' caveats are warnings, and are in `attrs["settings"]` and
    `attrs["caveats"]`. In runs of agreement, b's answers are compared with a's references.

    Args:
        a: A run, or its table of samples.
        b: The other.
        grader: For runs of agreement by a function or a judge: the `tl.Agreement` that graded a.

    Example:
        tl.compare(run, run.regrade(lambda reply, answer: answer in reply))
    """
    pairs = Pairs(a, b, grader=grader)
    for caveat in filter(None, [pairs.settings_caveat, "\n".join(pairs.caveats)]):
        warnings.warn(caveat, ThinklabWarning, stacklevel=2)
    return pairs.table()


class Pairs:
    """Each problem's means in each cell that both runs have. Figures are by the cells of `grid`, which is a's."""

    def __init__(self, a: Any, b: Any, names: tuple[str, str] = ("a", "b"), grader: GraderChoice = None) -> None:
        first, second = RunView(a), RunView(b)
        grid_a, grid_b = first.grid(), second.grid()
        if not grid_a.cells or not grid_b.cells:
            raise InputError("One of the runs has no finished samples yet. Run its sweep again to continue it.")
        if grid_a.metric != grid_b.metric:
            raise InputError(MIXED_METRICS)
        questions = question_hashes(first, grid_a), question_hashes(second, grid_b)
        if (questions[0] is None) != (questions[1] is None):
            raise InputError("One table lacks the column question_hash, by which problems are paired. Keep it.")
        counterpart = match_problems(first, second, grid_a, grid_b, *questions)
        if (counterpart < 0).all():
            raise InputError(
                "The runs have no problem in common, so they cannot be paired. Sweep both on the same data."
            )
        settings = _differing_settings(first, second)
        if grid_a.metric.needs_references:
            paired = counterpart >= 0
            ids = dict(zip(grid_b.problem_ids[paired], grid_a.problem_ids[counterpart[paired]], strict=True))
            second = against_references(first, second, ids, grader)
            grid_b = second.grid()
        elif grader is not None:
            raise InputError("grader is for runs of agreement. Use run.regrade to grade other runs again.", "grader")
        self.sources, self.counterpart = (first, second), counterpart
        renamed = match_rules(grid_a, grid_b)
        for label_b, label_a in renamed.items():
            settings["rule"] = (label_a, label_b)
        groups = {cell: index for index, cell in enumerate(grid_a.cells)}
        group_in_a = np.array([groups.get(c._replace(rule=renamed.get(c.rule, c.rule)), -1) for c in grid_b.cells])

        pairs = _units(grid_a, grid_a.unit_group, grid_a.unit_problem).merge(
            _units(grid_b, group_in_a[grid_b.unit_group], counterpart[grid_b.unit_problem]),
            on=["group", "problem"],
            suffixes=("_a", "_b"),
        )
        if pairs.empty:
            raise InputError(
                "The runs have no cell in common on their common problems. Add the same budgets to both "
                "(thinking=[None], say), or draw one over the other in a chart."
            )
        self.grid, self._names, self._size = grid_a, names, len(grid_a.cells)
        self.settings = dict(sorted(settings.items(), key=_importance))
        in_both = np.bincount(pairs["group"], minlength=self._size)
        self.shared = in_both > 0
        self.lacking = np.bincount(grid_a.unit_group) - in_both  # problems of a, in each cell
        pairs = pairs.dropna(subset=["least_a", "least_b"])  # those that wait outside a partial run
        for name in ("accuracy", "before_response", *_TOKENS):
            both = [f"{name}_a", f"{name}_b"]
            pairs.loc[pairs[both].isna().any(axis=1), both] = np.nan
        self._pairs, self._group = pairs, pairs["group"].to_numpy()
        # Where a was cut short, it might be right. Rows that are cut in both runs tie, unless most of a cell's are.
        tied = np.minimum(pairs["cut_a"], pairs["cut_b"]).to_numpy()
        tied = np.where(group_mean(tied, self._group, self._size)[self._group] > 0.5, 0.0, tied)
        pairs["uncut_a"] = pairs["most_a"] + pairs["cut_a"] - tied
        self.counts = np.bincount(self._group, minlength=self._size)
        self.differences = self.moments("accuracy", "accuracy")
        self._unshuffled = self.mean("unshuffled_a") + self.mean("unshuffled_b") > 0

        titles = [f"Run {name}" if len(name) == 1 else name.capitalize() for name in names]
        said = first.caveats(grid_a), second.caveats(grid_b)
        self.caveats = [f"{'Both runs' if caveat in said[1] else titles[0]}: {caveat}" for caveat in said[0]]
        self.caveats += [f"{titles[1]}: {caveat}" for caveat in said[1] if caveat not in said[0]]
        self.other_golds = _other_golds(first, second, counterpart)
        if changed := self.other_golds:
            self.caveats.append(f"The gold answer differs between the runs in {counted(changed, 'common problem')}.")
        if grid_a.metric.needs_references:
            self.caveats.append(f"The answers of both runs are compared with the references of {names[0]}.")
        if not all(questions):
            self.caveats.append("The tables have no column question_hash, so problems are paired by their ids.")
        common, sizes = pairs["problem"].nunique(), (len(grid_a.problem_ids), len(grid_b.problem_ids))
        if common < max(sizes):
            self.caveats.append(
                f"Paired on {common:,} common problems, of {sizes[0]:,} in {names[0]} and {sizes[1]:,} in {names[1]}."
            )

    @property
    def settings_caveat(self) -> str | None:
        a, b = self._names
        listed = (f"{name} is {_brief(x)} in {a} and {_brief(y)} in {b}" for name, (x, y) in self.settings.items())
        return f"The runs' settings differ: {'; '.join(listed)}." if self.settings else None

    def mean(self, column: str) -> np.ndarray:
        return group_mean(self._pairs[column].to_numpy(), self._group, self._size)

    def accuracy_bounds(self, alpha: float, best_of_a: str = "most") -> np.ndarray:
        """Of b minus a, each one-sided at `alpha`, and each at the worst of any ungraded rows."""
        ends = self.moments(best_of_a, "least").lower(-1, alpha), self.moments("least", "most").upper(1, alpha)
        return np.where(self._unshuffled | (self.differences.count == 0), np.nan, ends)

    def token_bounds(self, column: str, alpha: float, factor: float | np.ndarray = 1.0) -> np.ndarray:
        """The same of b minus `factor` times a. Each cell may have a factor of its own."""
        a, b = (self._pairs[f"{column}_{run}"].to_numpy() for run in "ab")
        scores = b - np.broadcast_to(factor, self._size)[self._group] * a
        return np.where(self._unshuffled, np.nan, open_interval(scores, self._group, self._size, alpha))

    def table(self) -> pd.DataFrame:
        grid = self.grid
        columns = {"problems": self.differences.count}
        columns |= {f"{grid.metric.name}_{run}": self.mean(f"accuracy_{run}") for run in "ab"}
        columns["difference"] = self.differences.mean
        columns["difference_low"], columns["difference_high"] = self.accuracy_bounds(ALPHA / 2)
        columns |= {f"total_tokens_{run}": self.mean(f"total_tokens_{run}") for run in "ab"}
        for name in ("ungraded_a", "ungraded_b"):
            columns[name] = np.bincount(self._group, self._pairs[name], self._size).astype(int)
        columns |= {f"thinking_tokens_{run}": self.mean(f"thinking_tokens_{run}") for run in "ab"}
        for name in _TOKENS:
            head = f"{name}_difference"
            columns[head] = columns[f"{name}_b"] - columns[f"{name}_a"]
            columns[f"{head}_low"], columns[f"{head}_high"] = self.token_bounds(name, ALPHA / 2)
        table = grid.keys.assign(**columns)[self.shared].reset_index(drop=True)
        names = tuple(source.name for source in self.sources)
        table.attrs = {"runs": names, "settings": self.settings, "caveats": self.caveats}
        return grid.labelled(table, np.flatnonzero(self.shared))

    def moments(self, of_a: str, of_b: str) -> Moments:
        return Moments.of((self._pairs[f"{of_b}_b"] - self._pairs[f"{of_a}_a"]).to_numpy(), self._group, self._size)


def format_comparison(table: pd.DataFrame) -> str:
    """A comparison as text for a terminal: a block for each cell."""
    metric = metric_among([name.removesuffix("_a") for name in table]).name
    measures = [(f"{metric}, %", metric, "difference", 100, ",.1f")]
    measures += [(name.replace("_", " "), name, f"{name}_difference", 1, ",.0f") for name in _TOKENS]
    lines = [f"{'':18}{'a':>9}{'b':>9}{'b - a':>9}  95% interval"]
    for row in table.to_dict("records"):
        lines += ["", f"{printable(row[LABEL])} ({counted(row['problems'], 'problem')})"]
        for title, name, change, scale, spec in measures:
            a, b = (figure(scale * row[f"{name}_{run}"], spec) for run in "ab")
            mean, low, high = (figure(scale * row[change + end], f"+z{spec}") for end in ("", "_low", "_high"))
            lines.append(f"  {title:16}{a:>9}{b:>9}{mean:>9}" + f"  {low} to {high}" * (low != "-"))
    return "\n".join(lines)


def _units(grid: SampleGrid, group: np.ndarray, problem: np.ndarray) -> pd.DataFrame:
    """`least` and `most` are the accuracy if all ungraded rows are wrong, and if they are all right."""
    scores = {"accuracy": grid.correct(), "least": grid.correct(0), "most": grid.correct(1)}
    scores["cut"] = grid.doubtful
    thinking = grid.numbers("thinking_tokens")
    scores |= {"total_tokens": grid.cost, "thinking_tokens": thinking, "before_response": thinking + grid.probe_tokens}
    means = {name: grid.per_unit(each) for name, each in scores.items()}
    flags = {"ungraded": grid.unit_ungraded, "unshuffled": grid.unshuffled[grid.unit_group].astype(float)}
    return pd.DataFrame({"group": group, "problem": problem, **means, **flags})


def match_problems(
    a: RunView, b: RunView, grid_a: SampleGrid, grid_b: SampleGrid, first: list[Any] | None, second: list[Any] | None
) -> np.ndarray:
    """For each problem of b, its index in a, or -1. Ids are often row numbers, so the question decides."""
    if first is None or second is None:
        if grid_a.problem_ids.has_duplicates or grid_b.problem_ids.has_duplicates:
            raise InputError("Some problems share an id, and some rows have no question_hash to tell them apart.")
        return grid_a.problem_ids.get_indexer(grid_b.problem_ids)
    every = [list(map(source.question_hash, source.problems)) for source in (a, b)]
    repeated = {question for own in (first, second, *every) for question, count in Counter(own).items() if count > 1}

    def identities(questions: list[Any], grid: SampleGrid) -> list[tuple[Any, str | None]]:
        return [(q, name if q in repeated else None) for q, name in zip(questions, grid.problem_ids, strict=True)]

    indices = {identity: index for index, identity in enumerate(identities(first, grid_a))}
    return np.array([indices.get(identity, -1) for identity in identities(second, grid_b)])


def _other_golds(a: RunView, b: RunView, counterpart: np.ndarray) -> int:
    """How many common problems the runs grade against different answers."""
    if not (a.run and b.run) or a.metric.needs_references:
        return 0
    problems = ([source.problems[key] for key in source.grid().problem_ids] for source in (a, b))
    first, second = ([(each.answer, each.data.get(OTHER_GOLDS)) for each in own] for own in problems)
    return sum(first[index] != gold for index, gold in zip(counterpart, second, strict=True) if index >= 0)


def question_hashes(source: RunView, grid: SampleGrid) -> list[Any] | None:
    """The hash of each problem's question, if that is known."""
    if source.problems:
        return list(map(source.question_hash, grid.problem_ids))
    return (
        None if grid.question_hashes is None or np.isnan(grid.question_hashes).any() else grid.question_hashes.tolist()
    )


def match_rules(a: SampleGrid, b: SampleGrid) -> dict[str, str]:
    """b's label to a's, where each has one rule with levels, or one with thinking budgets, and they differ."""
    renamed = {}
    for budgeted in (False, True):
        mine, theirs = ([r for r in grid.thinking_rules if grid.mechanisms[r].budgeted == budgeted] for grid in (a, b))
        if len(mine) == len(theirs) == 1 and mine != theirs:
            renamed[theirs[0]] = mine[0]
    return renamed


def _differing_settings(a: RunView, b: RunView) -> dict[str, tuple[Any, Any]]:
    def shaping(source: RunView) -> dict[str, Any]:
        injected = {label: text for label, text in source.injected.items() if label in a.injected.keys() & b.injected}
        return source.settings.json | {"template_date": source.settings.date, "inject": injected}

    return _differing(shaping(a), shaping(b)) if a.settings.json and b.settings.json else {}


def _differing(a: dict[str, Any], b: dict[str, Any], prefix: str = "") -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {}
    for key in dict.fromkeys([*a, *b]):
        name, x, y = f"{prefix}{key}", a.get(key), b.get(key)
        if name in INCIDENTAL or x == y:
            continue
        found |= _differing(x, y, f"{name}.") if isinstance(x, dict) and isinstance(y, dict) else {name: (x, y)}
    return found


def _importance(setting: tuple[str, tuple[Any, Any]]) -> int:
    name, values = setting
    if any(map(_is_hash, values)):
        return len(_FIRST) + 1
    return next((place for place, first in enumerate(_FIRST) if f"{name}.".startswith(f"{first}.")), len(_FIRST))


def _is_hash(value: Any) -> bool:
    return isinstance(value, str) and _HASH.fullmatch(value) is not None


def _brief(value: Any) -> str:
    text = repr(f"{value[:8]}..." if _is_hash(value) else value)
    return text if len(text) <= 60 else text[:57] + "..."
