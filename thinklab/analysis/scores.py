"""`Scores`: a run's samples, indexed by problem and by cell. Every estimate, decision and chart starts here.

Its arrays come in three lengths:

- One entry for each **row** of the table of samples.
- One for each **group**: a cell, or one category of a cell if the scores are split `by` a column.
- One for each **unit**: one problem in one group. Samples of a problem tend to be right or wrong together, so every
  estimate first averages a unit's rows, and each problem then counts once.
"""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.cells import TOKENS, By, Cells, Groups, Rules, first_rows_of
from thinklab.analysis.diagnostics import FEW_PROBLEMS, Diagnostics, graded_rows, row_scores, rows_with_standing
from thinklab.analysis.intervals import ALPHA, MeanScore, Moments, ScoreRange, group_mean
from thinklab.analysis.text import counted
from thinklab.core.cell import CELL, Cell
from thinklab.core.problem import Problem
from thinklab.core.responses import FAILED
from thinklab.errors import InputError
from thinklab.notes import Note
from thinklab.rules.base import Rule
from thinklab.runs import partial
from thinklab.runs.manifest import question_hash
from thinklab.runs.reader import RunFolder
from thinklab.runs.table import PROMPT_TOKENS, free_name

FEW_CUT_SHORT = 0.02  # the share of a cell's rows that may run into max_tokens without a caveat
_NEAR_HIDDEN_BUDGET = 0.95  # such a budget varies a little with the prompt and the tokenizer
_REQUIRED = [*CELL, "problem_id", "sample", *TOKENS, "thinking_end", "finish_reason", "predicted", "correct"]


class Scores(Cells):
    """Make one with `Scores.of`. Means leave out the rows that wait in a partial run, and scores also ungraded ones."""

    def __init__(
        self, samples: pd.DataFrame, run: RunFolder | None, diagnostics: Diagnostics, by: By, rules: Rules
    ) -> None:
        self.samples, self.run, self.diagnostics, self._given_rules = samples, run, diagnostics, rules
        self.name: str = run.name if run else "samples"
        self.rules: dict[str, Rule] = run.rules if run else {}  # a bare table has only the stand-ins of `rule`
        super().__init__(samples, by, rules or self.rules)
        self.problems: dict[str, Problem] = run.problems if run else {}
        self.settings, self.metric = diagnostics.settings, diagnostics.metric
        self.partial, self.ungraded = diagnostics.partial, diagnostics.ungraded
        self.unfinished = self.partial or self.ungraded > 0
        self.groups_in_whole = np.arange(len(self.cells))  # see `subset`

        self.problem, self.problem_ids, self._hashes = _index_problems(samples)
        width = max(len(self.problem_ids), 1)
        self.unit, units = pd.factorize(self.group * width + self.problem, sort=True)
        self.unit_group, self.unit_problem = np.divmod(units, width)
        self.unit_samples = np.bincount(self.unit, minlength=len(units))
        self.graded, self.counted = graded_rows(samples), ~rows_with_standing(samples, partial.WAITING)
        if self._hashes is None and pd.Index(self.group * len(samples) + self.trunk).has_duplicates:
            raise InputError(
                "Some rows have the same cell, problem_id and sample. If the table pools different datasets, keep the "
                "column question_hash, or give their problems different ids."
            )

    @classmethod
    def of(cls, run: Any, by: By = None, rules: Rules = None) -> Scores:
        """From a run, a table of samples or a `Scores`. `rules` is for a table that no longer carries them."""
        if isinstance(run, Scores):
            return run if by is None else run.split(by)
        samples, run = (run, None) if isinstance(run, pd.DataFrame) else (getattr(run, "samples", None), run)
        if not isinstance(samples, pd.DataFrame):
            raise InputError(
                f"Expected a run or its table of samples, not a {type(run).__name__}. tl.load_run(path) opens a run."
            )
        if missing := [name for name in _REQUIRED if name not in samples]:
            raise InputError(f"The table of samples lacks {', '.join(missing)}. Pass run.samples, or some of its rows.")
        return cls(samples, run, Diagnostics(samples, run), by, rules)

    def split(self, by: By) -> Scores:
        """The same rows, with a group for each cell and category. None undoes a split."""
        if by is None and not self.by:
            return self
        return Scores(self.samples, self.run, self.diagnostics, by, self._given_rules)

    def subset(self, rows: np.ndarray) -> Scores:
        """The scores of some rows. Its `groups_in_whole` says which of this one's groups it has."""
        if rows.all():
            same = copy.copy(self)  # It keeps all that is already worked out.
            same.groups_in_whole = np.arange(len(self.cells))
            return same
        part = Scores(self.samples[rows], self.run, self.diagnostics, self.by, self._given_rules)
        part.groups_in_whole = self.group[rows][first_rows_of(part.group)]
        return part

    @cached_property
    def comparable(self) -> Scores:
        """Only the `shared` problems. Points on different problems would rank the cells by how easy those are."""
        return self.subset(self.shared)

    # The run

    @property
    def injected(self) -> dict[str, str]:
        """By rule, the text injected at the budget, where that is known. A server that holds it does not say."""
        if self.settings.model.by_chat:
            return dict(self.settings.injected)
        texts = {label: self.settings.injected_text(rule) for label, rule in self.rules.items()}
        return {label: text for label, text in texts.items() if text}

    @cached_property
    def all_questions(self) -> dict[str, int]:
        """By id, the hash of each of the run's questions, also of those that have no row yet."""
        return {key: question_hash(problem.asked) for key, problem in self.problems.items()}

    @cached_property
    def questions(self) -> list[int] | None:
        """The hash of the question of each of `problem_ids`. None for a table that lacks some."""
        if self.problems:
            return [self.all_questions[key] for key in self.problem_ids]
        return None if self._hashes is None or np.isnan(self._hashes).any() else self._hashes.tolist()

    @property
    def caveats(self) -> list[Note]:
        """All that must be said wherever the figures are shown."""
        return [*self.diagnostics.remarks, *self.warnings]

    @property
    def warnings(self) -> list[Note]:
        """The caveats that cast doubt on the figures. Functions that return a bare table give them as warnings."""
        notes = list(self.diagnostics.faults)
        if self.baseline and self.awaits_baseline:
            text = f"The longest cells have no rows yet, so {self.describe(self.baseline)} stands in as the baseline."
            notes.append(Note("baseline_awaited", text))
        if self.baseline and (share := self.hit_max_tokens[self.in_baseline].mean()) > FEW_CUT_SHORT:
            text = (
                f"{share:.1%} of the baseline's rows ({self.describe(self.baseline)}) ran into max_tokens, which "
                "limits every figure here. A certificate must also hold with those rows counted as right."
            )
            notes.append(Note("baseline_hit_max_tokens", text))
        return notes

    @cached_property
    def alpha(self) -> float:
        """The chance of error that a decision may take. A sweep with `until` has shared it out among its looks."""
        return float(np.fmin.reduce(self.column(partial.ALPHA_COLUMN), initial=ALPHA))

    @cached_property
    def awaits_baseline(self) -> bool:
        """Whether a partial run has no row yet of its real baseline, so that a smaller cell stands in its place."""
        if not (self.partial and self.baseline and isinstance(self.run, RunFolder)):
            return False

        def room(cell: Cell) -> tuple[Any, ...]:
            return self.rules[cell.rule].thinks, cell.size, self.rules[cell.rule].baseline_rank

        lacking = {cell for order in self.run.orders for cell in order.grid.cells} - set(self.cells)
        return any(room(cell) >= room(self.baseline) for cell in lacking)

    @property
    def is_greedy(self) -> bool:
        """Whether another sample would be the same."""
        return self.settings.sampling.get("temperature") == 0 or self.settings.sampling.get("top_k") == 1

    @property
    def extent(self) -> str:
        """How much the figures rest on, as in "200 problems × 4 samples"."""

        def span(counts: np.ndarray, noun: str) -> str:
            least, most = int(counts.min()), int(counts.max())
            return counted(most, noun) if least == most else f"{least:,} to {counted(most, noun)}"

        samples = np.bincount(self.unit[self.scored], minlength=len(self.unit_group))
        problems = np.bincount(self.unit_group[samples > 0])
        return f"{span(problems[problems > 0], 'problem')} × {span(samples[samples > 0], 'sample')}"

    # A value for each row

    def column(self, name: str) -> np.ndarray:
        """As floats, with NaN where a value or the whole column is missing. A failed request has no lengths."""
        if name not in self.samples:
            return np.full(len(self.samples), np.nan)
        values = self.samples[name].to_numpy(dtype=float, na_value=np.nan)
        return np.where(self.failed, np.nan, values) if name in TOKENS else values

    def equals(self, name: str, value: str) -> np.ndarray:
        return (self.samples[name] == value).to_numpy(dtype=bool, na_value=False)

    def lengths(self, name: str) -> np.ndarray:
        """One of the columns of tokens as a summary counts it, with the probes in the total."""
        return self.tokens if name == "total_tokens" else self.column(name)

    @cached_property
    def score(self) -> np.ndarray:
        """From 0 (wrong) to 1 (right), and NaN for a row without a verdict. Every accuracy is a mean of this."""
        score = row_scores(self.samples)
        if self.graded.all():
            return score
        # Empty responses are marked wrong without the grader. If a group has no other verdicts, because its grader
        # was down, those must not make its accuracy 0.
        answered = self.graded & (self.samples["predicted"].notna().to_numpy() | (score > 0))
        has_verdicts = (self.count(answered) > 0) | (self.count(~self.graded) == 0)
        return np.where(self.graded & self.rows_where(has_verdicts), score, np.nan)

    @cached_property
    def score_range(self) -> ScoreRange:
        if not np.isnan(self.score).any():
            return ScoreRange.exact(self.score)
        return ScoreRange(self.score, np.nan_to_num(self.score, nan=0.0), np.nan_to_num(self.score, nan=1.0))

    @cached_property
    def hopeful_score(self) -> np.ndarray:
        """The score if every output that was `cut_short` would have been right with more room."""
        return np.where(self.cut_short, 1.0, self.score)

    @cached_property
    def scored(self) -> np.ndarray:
        """The rows that an accuracy rests on."""
        return self.counted & ~np.isnan(self.score)

    @cached_property
    def probe_tokens(self) -> np.ndarray:
        return np.nan_to_num(self.column("probe_tokens"))

    @cached_property
    def tokens(self) -> np.ndarray:
        """All the tokens generated for each row, including those of an early exit's probes."""
        return self.column("total_tokens") + self.probe_tokens

    @cached_property
    def prompt_tokens(self) -> np.ndarray:
        """The run's own count, or else that in a log's or a dataset's column. NaN where there is none."""
        counts = np.full(len(self.samples), np.nan)
        for name in (free_name(PROMPT_TOKENS, self.samples), PROMPT_TOKENS):
            if name in self.samples and np.isnan(counts).all():
                counts = pd.to_numeric(self.samples[name], errors="coerce").to_numpy(float, na_value=np.nan)
        return counts

    @cached_property
    def failed(self) -> np.ndarray:
        """The rows for which a service gave no output."""
        return self.equals("finish_reason", FAILED)

    @cached_property
    def truncated(self) -> np.ndarray:
        """The rows that a truncating rule ended. Their finish reason is the same as that of running into max_tokens."""
        rows = self.rows_where([self.rule(cell.rule).truncates for cell in self.cells])
        if not rows.any():
            return rows
        past_budget = self.column("total_tokens") - self.column("thinking_budget")
        reached = (past_budget == 0) | ((past_budget > 0) & self.equals("thinking_end", "unfinished"))
        return rows & reached & self.equals("finish_reason", "length")

    @cached_property
    def cut(self) -> np.ndarray:
        """The rows whose thinking budget ran out."""
        return self.equals("thinking_end", "budget") | self.truncated

    @cached_property
    def hit_max_tokens(self) -> np.ndarray:
        return self.equals("finish_reason", "length") & ~self.truncated

    @cached_property
    def cut_short(self) -> np.ndarray:
        """The rows that ended at a limit which is no part of their cell: max_tokens, or a server's hidden budget."""
        if self.diagnostics.hidden_budget is None:
            return self.hit_max_tokens
        pile, _ = self.diagnostics.hidden_budget
        near = self.column("thinking_tokens") >= _NEAR_HIDDEN_BUDGET * pile.tokens
        return self.hit_max_tokens | (near & self.equals("thinking_end", "natural"))

    @cached_property
    def lost_to_cut(self) -> np.ndarray:
        """The rows that were `cut_short` and not graded right."""
        return self.counted & (self.hopeful_score > self.score)

    @cached_property
    def in_baseline(self) -> np.ndarray:
        return self.rows_where(self.is_baseline)

    @cached_property
    def shared(self) -> np.ndarray:
        """The rows of the problems that every cell has. All rows if those problems are few.

        All rows too of a run that is partial or went in rounds, since each of its cells has a random sample.
        """
        cell_of_group, cells = pd.factorize(pd.Series(self.cells, dtype=object))
        present = np.zeros((len(cells), len(self.problem_ids)), bool)
        present[cell_of_group[self.unit_group], self.unit_problem] = True
        common = present.sum(axis=0) == len(cells)
        if self.partial or self.alpha < ALPHA or common.sum() < min(FEW_PROBLEMS, len(common) / 2):
            return np.ones(len(self.samples), bool)
        return common[self.problem]

    @cached_property
    def trunk(self) -> np.ndarray:
        """A code that is equal among the rows of one problem and sample."""
        sample, names = pd.factorize(self.samples["sample"], use_na_sentinel=False)
        return pd.factorize(self.problem * len(names) + sample)[0]

    def at_baseline(self, values: np.ndarray) -> np.ndarray:
        """For each row, the value of the baseline's row of the same problem and sample. NaN if there is none."""
        rows = np.flatnonzero(self.in_baseline & self.counted)
        return group_mean(values[rows], self.trunk[rows], self.trunk.max(initial=-1) + 1)[self.trunk]

    # From rows to units and groups

    def per_unit(self, values: np.ndarray) -> np.ndarray:
        """Each unit's mean of a value per row."""
        values = values.astype(float, copy=False) if self.counted.all() else np.where(self.counted, values, np.nan)
        return group_mean(values, self.unit, len(self.unit_group))

    def by_problem(self, unit_values: np.ndarray, groups: Groups) -> np.ndarray:
        """A matrix with a column for each of these groups, and a row for each problem that any has. NaN in the gaps."""
        starts, ends = (np.searchsorted(self.unit_group, groups, side) for side in ("left", "right"))
        units = np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)])
        problems, row = np.unique(self.unit_problem[units], return_inverse=True)
        table = np.full((len(problems), len(groups)), np.nan)
        table[row, np.repeat(np.arange(len(groups)), ends - starts)] = unit_values[units]
        return table

    def leads(self, unit_values: np.ndarray, groups: Groups) -> np.ndarray:
        """At [i, j], the mean of `groups[i]` minus that of `groups[j]`, on the problems that both have."""
        table = self.by_problem(unit_values, groups)
        known = (~np.isnan(table)).astype(float)
        sums = np.nan_to_num(table).T @ known
        with np.errstate(invalid="ignore"):
            return (sums - sums.T) / (known.T @ known)

    def count(self, rows: np.ndarray) -> np.ndarray:
        """How many of these rows each group has."""
        return np.bincount(self.group[rows], minlength=len(self.cells))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Each group's mean of a value per row, in which each problem counts once."""
        return group_mean(self.per_unit(values), self.unit_group, len(self.cells))

    def p95(self, values: np.ndarray) -> np.ndarray:
        """Each group's 95th percentile over its rows."""
        percentiles = pd.Series(values[self.counted]).groupby(self.group[self.counted]).quantile(0.95)
        return percentiles.reindex(self.keys.index).to_numpy()

    def moments(self, unit_values: np.ndarray) -> Moments:
        return Moments.of(unit_values, self.unit_group, len(self.cells))

    @cached_property
    def same_as_baseline(self) -> np.ndarray:
        """The baseline's groups, and other rules' unlimited cells if they have the very same outputs.

        A budget that no output reached is not the same, since it may be reached on other problems.
        """
        untouched = self.is_unlimited & np.array([not self.rule(cell.rule).always_acts for cell in self.cells], bool)
        if self.baseline is None or not untouched[self.is_baseline].all():
            return self.is_baseline
        alike = untouched & np.array([cell.size == self.baseline.size for cell in self.cells])
        if (alike == self.is_baseline).all():
            return self.is_baseline
        differs = [np.abs(values - self.at_baseline(values)) > 0 for values in (self.tokens, self.score)]
        return self.is_baseline | (alike & (self.count(np.any(differs, axis=0)) == 0))

    @cached_property
    def is_random(self) -> np.ndarray:
        """For each group, whether its problems are a random sample. The first problems of a file are not."""
        return self.count(rows_with_standing(self.samples, partial.UNSHUFFLED)) == 0

    @cached_property
    def unit_scores(self) -> ScoreRange:
        return self.score_range.map(self.per_unit)

    @cached_property
    def unit_tokens(self) -> np.ndarray:
        return self.per_unit(self.tokens)

    @cached_property
    def accuracy(self) -> MeanScore:
        return MeanScore.of(self.unit_scores, self.unit_group, self.is_random, worst=0.0)

    @cached_property
    def difference(self) -> MeanScore:
        """Each group's accuracy minus the baseline's, on the samples that both have."""
        differences = (self.score_range - self.score_range.map(self.at_baseline)).map(self.per_unit)
        is_random = self.is_random & self.is_random[self.is_baseline].all()
        return MeanScore.of(differences, self.unit_group, is_random, worst=-1.0)


def _index_problems(samples: pd.DataFrame) -> tuple[np.ndarray, pd.Index, np.ndarray | None]:
    """Each row's problem, and each problem's id and question hash. Pooled benchmarks may share ids, but not both."""
    problem, ids = pd.factorize(samples["problem_id"], use_na_sentinel=False)
    if "question_hash" not in samples:
        return problem, ids, None
    question, hashes = pd.factorize(samples["question_hash"].to_numpy(float, na_value=np.nan), use_na_sentinel=False)
    problem, pairs = pd.factorize(problem * len(hashes) + question)
    id_codes, hash_codes = np.divmod(pairs, max(len(hashes), 1))
    return problem, ids.take(id_codes), hashes[hash_codes]
