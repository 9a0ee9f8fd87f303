"""`compare`: two runs, cell by cell, on the problems that they share."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.intervals import ALPHA
from thinklab.analysis.paired import Matching, Paired
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import counted, prefixed, shortened
from thinklab.core.kinds import OTHER_GOLDS
from thinklab.errors import InputError
from thinklab.grading.metrics import MIXED_METRICS
from thinklab.grading.pool import GraderChoice, GradingPool
from thinklab.notes import Note, warn
from thinklab.sweeps.regrade import regrade

LENGTHS = ("thinking_tokens", "total_tokens")  # that are compared
_HASH = re.compile("[0-9a-f]{16,}")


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
    comparison = Comparison(a, b, grader=grader)
    for note in [*comparison.settings_notes, *comparison.caveats]:
        warn(note)
    return comparison.table()


class Comparison:
    """Two runs, checked and paired. `paired` has a group for each common cell, and `groups` says which of a's it is."""

    def __init__(self, a: Any, b: Any, names: tuple[str, str] = ("a", "b"), grader: GraderChoice = None) -> None:
        self._names = names
        self.matching = matching = _checked_matching(Scores.of(a).split(None), Scores.of(b).split(None))
        self.settings = _differing_settings(matching)
        if matching.a.metric.needs_references:
            self.matching = matching = Matching(matching.a, _against_references(matching, grader))
        elif grader is not None:
            raise InputError("grader is for runs of agreement. Use run.regrade to grade other runs again.", "grader")
        self.a, self.b = matching.a, matching.b

        cells = [pair for pair in sorted(matching.cells) if matching.units([pair]).size]
        if not cells:
            raise InputError(
                "The runs have no cell in common on their common problems. Add the same budgets to both "
                "(thinking=[None], say), or draw one over the other in a chart."
            )
        self.groups = np.array([group_a for group_a, _ in cells])
        units = matching.units(cells)
        self.problems_lacking = np.bincount(self.a.unit_group)[self.groups] - np.bincount(units[2])  # in b
        waiting = np.isnan(self.a.unit_scores.least[units[0]] + self.b.unit_scores.least[units[1]])
        units = units[:, ~waiting]
        self.paired, self._sides = matching.paired(cells, units), ((self.a, units[0]), (self.b, units[1]))
        self._common_problems = len(np.unique(self.a.unit_problem[units[0]]))
        self.other_golds = _count_other_golds(matching)

    def both(self, row_values: Callable[[Scores], np.ndarray]) -> np.ndarray:
        """a's and b's mean, for each entry of `paired`, of a value that each of their rows has."""
        return np.array([scores.per_unit(row_values(scores))[units] for scores, units in self._sides])

    def lengths(self, name: str) -> Paired:
        """`paired`, with the tokens of this column."""
        return replace(self.paired, tokens=self.both(lambda scores: scores.lengths(name)))

    def table(self) -> pd.DataFrame:
        metric, difference = self.a.metric.name, self.paired.difference
        lengths = {name: self.lengths(name) for name in LENGTHS}
        columns = {"problems": difference.count}
        columns[f"{metric}_a"], columns[f"{metric}_b"] = self.paired.accuracies
        columns["difference"] = difference.mean
        columns["difference_low"], columns["difference_high"] = difference.bounds(ALPHA / 2)
        columns["total_tokens_a"], columns["total_tokens_b"] = self.paired.mean_tokens
        for side, (scores, units) in zip("ab", self._sides, strict=True):
            ungraded = np.bincount(scores.unit, ~scores.graded)[units]
            columns[f"ungraded_{side}"] = np.bincount(self.paired.group, ungraded, len(self.groups)).astype(int)
        columns["thinking_tokens_a"], columns["thinking_tokens_b"] = lengths["thinking_tokens"].mean_tokens
        for name, paired in lengths.items():
            columns[f"{name}_difference"] = columns[f"{name}_b"] - columns[f"{name}_a"]
            columns[f"{name}_difference_low"], columns[f"{name}_difference_high"] = paired.token_bounds(ALPHA / 2)
        table = self.a.keys.iloc[self.groups].reset_index(drop=True).assign(**columns)
        table.attrs = {"runs": (self.a.name, self.b.name), "settings": self.settings, "caveats": self.caveats}
        return self.a.labelled(table, self.groups)

    @property
    def settings_notes(self) -> list[Note]:
        if not self.settings:
            return []
        a, b = self._names
        listed = (
            f"{name} has changed"
            if _HASH.fullmatch(str(x)) or _HASH.fullmatch(str(y))
            else f"{name} is {shortened(repr(x), 40)} in {a} and {shortened(repr(y), 40)} in {b}"
            for name, (x, y) in self.settings.items()
        )
        return [Note("settings_differ", f"The runs' settings differ: {'; '.join(listed)}.")]

    @property
    def caveats(self) -> list[Note]:
        a, b = self._names
        of_a, of_b = self.a.caveats, self.b.caveats
        notes = [prefixed("Both runs" if note in of_b else f"Run {a}", note) for note in of_a]
        notes += [prefixed(f"Run {b}", note) for note in of_b if note not in of_a]
        if self.other_golds:
            problems = counted(self.other_golds, "common problem")
            notes.append(Note("golds_differ", f"The gold answer differs between the runs in {problems}."))
        if self.a.metric.needs_references:
            notes.append(Note("one_reference", f"Both runs' answers are compared with the references of run {a}."))
        common, in_a, in_b = self._common_problems, len(self.a.problem_ids), len(self.b.problem_ids)
        if common < max(in_a, in_b):
            text = f"Paired on {common:,} common problems, of {in_a:,} in {a} and {in_b:,} in {b}."
            notes.append(Note("problems_differ", text))
        return notes


def _checked_matching(a: Scores, b: Scores) -> Matching:
    if not a.cells or not b.cells:
        raise InputError("One of the runs has no finished samples yet. Run its sweep again to continue it.")
    if a.metric != b.metric:
        raise InputError(MIXED_METRICS)
    if (a.questions is None) != (b.questions is None):
        raise InputError("One table lacks the column question_hash, by which problems are paired. Keep it.")
    matching = Matching(a, b)
    if (matching.problem_in_a < 0).all():
        raise InputError("The runs have no problem in common, so they cannot be paired. Sweep both on the same data.")
    return matching


def _against_references(matching: Matching, grader: GraderChoice) -> Scores:
    """b, graded against a's references. Each run would agree with its own, however much the answers had changed."""
    a, b = matching.a, matching.b
    if a.run is None or b.run is None:
        raise InputError("Agreement is compared with the first run's references, which a table lacks. Pass the runs.")
    common = matching.problem_in_a >= 0
    id_in_a = dict(zip(b.problem_ids[common], a.problem_ids[matching.problem_in_a[common]], strict=True))
    of_a, of_b = a.run.references.responses, b.run.references.responses
    references = dict(of_b)
    for (problem_id, sample), response in of_b.items():
        if problem_id in id_in_a:  # a may have fewer samples, and then its first stands in
            key = id_in_a[problem_id]
            references[problem_id, sample] = of_a.get((key, sample)) or of_a.get((key, 0), response)
    if references == of_b:
        return b
    pool = GradingPool(grader or a.metric.name)
    if pool.name != a.settings.grader:
        raise InputError(
            f"The second run's answers must be graded against the first run's references, by the first run's grader "
            f"({a.settings.grader}). Pass that as grader=.",
            "grader",
        )
    return Scores.of(regrade(b.run, pool, references=references))


def _count_other_golds(matching: Matching) -> int:
    """How many common problems the runs grade against different answers."""
    a, b = matching.a, matching.b
    if a.run is None or b.run is None or a.metric.needs_references:
        return 0

    def golds(scores: Scores) -> list[tuple[str, Any]]:
        problems = (scores.problems[key] for key in scores.problem_ids)
        return [(problem.answer, problem.data.get(OTHER_GOLDS)) for problem in problems]

    of_a = golds(a)
    return sum(of_a[index] != gold for index, gold in zip(matching.problem_in_a, golds(b), strict=True) if index >= 0)


def _differing_settings(matching: Matching) -> dict[str, tuple[Any, Any]]:
    """By dotted name, the values in a and in b. The rules come first, and values that are only hashes last."""
    a, b = matching.a, matching.b
    settings: dict[str, tuple[Any, Any]] = {}
    for label_b, label_a in matching.label_in_a.items():
        settings["rule"] = (label_a, label_b)
    for label, text in a.injected.items():
        if b.injected.get(label, text) != text:
            settings[f"inject.{label}"] = (text, b.injected[label])
    settings |= a.settings.differences(b.settings)
    return dict(sorted(settings.items(), key=lambda item: _HASH.fullmatch(str(item[1][0])) is not None))
