"""The cells of a tidy table of samples: their order, their baseline, and the rows of each problem in each."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.intervals import Moments, group_mean
from thinklab.budgets.mechanisms import ASKED, EXITING, LEVELLED, MECHANISMS, Mechanism
from thinklab.budgets.rules import Rule, as_rule, rule_spelled
from thinklab.budgets.services import FAILED
from thinklab.budgets.settings import ranked, setting_text
from thinklab.errors import InputError
from thinklab.grading.metrics import ACCURACY, AGREEMENT, MIXED_METRICS, REFERENCE, Metric
from thinklab.runs import partial
from thinklab.runs.cells import CELL, SETTING, Cell
from thinklab.runs.results import COLUMNS
from thinklab.runs.table import LABEL, PROMPT_TOKENS, CellTable, cell_label, own_name
from thinklab.runs.table import TEXT as TEXT

BUDGETS = CELL[1:]
TOKENS = ["thinking_tokens", "response_tokens", "total_tokens"]
REQUIRED = [*CELL, "problem_id", "sample", *TOKENS, "thinking_end", "finish_reason", "predicted", "correct"]
MAX_TOKENS_SHARE = 0.02
_NEAR_PILE = 0.95  # of a hidden budget, which varies a little with the prompt and the tokenizer
_PAST_ANY_CUT = 16  # tokens beyond a thinking budget, which no rule that holds one allows

By = str | Sequence[str] | None
Groups = Sequence[int] | np.ndarray
Rules = Mapping[str, Any] | None  # label -> Rule


def budget_size(budget: Any) -> float:
    return math.inf if pd.isna(budget) else float(budget)


def budget_label(budget: Any) -> str:
    return "unlimited" if budget_size(budget) == math.inf else f"{int(budget):,}"


def step_label(cell: Cell) -> str:
    """What tells a cell from the others on its rule's curve: its setting, its thinking budget, or both."""
    if cell.setting is None:
        return budget_label(cell.thinking_budget)
    return cell.setting if cell.thinking_budget is None else f"{cell.setting}, {budget_label(cell.thinking_budget)}"


def cells_of(table: pd.DataFrame) -> list[Cell]:
    """The cell of each row of a table."""

    def known(name: str, kind: Callable[[Any], Any]) -> list[Any]:
        return [None if pd.isna(value) else kind(value) for value in table[name]]

    own = SETTING in table and SETTING not in table.attrs.get("by", ())
    settings = known(SETTING, setting_text) if own else [None] * len(table)
    return list(map(Cell, map(str, table["rule"]), *(known(name, int) for name in BUDGETS), settings))


def graded_rows(samples: pd.DataFrame) -> np.ndarray:
    """A table from before the column `graded` has no ungraded rows."""
    return samples["graded"].to_numpy(bool, na_value=True) if "graded" in samples else np.ones(len(samples), bool)


def stand_as(samples: pd.DataFrame, *standings: str) -> np.ndarray:
    """The rows of a partial run that have one of these standings."""
    known = partial.COLUMN in samples
    return samples[partial.COLUMN].isin(standings).to_numpy(bool) if known else np.zeros(len(samples), bool)


class SampleGrid:
    """A table of samples, indexed once for every estimate.

    Rows fall into groups (a cell, split by the `by` columns), listed in `keys`. A unit is one problem in one group:
    estimates average over a unit's samples first, so that each problem counts once.

    Every mean leaves out the rows of a partial run that are not `counted`, and `correct` also the ungraded ones.

    A table from a file has no `grader`. Only a run knows its problems' `kinds`, and any budget that its server hid.
    """

    def __init__(
        self,
        samples: pd.DataFrame,
        by: By = None,
        rules: Rules = None,
        *,
        kinds: Mapping[str, str] | None = None,
        hidden_budget: int | None = None,
    ) -> None:
        self.by = _checked(samples, by)
        self.grader: str = samples.attrs.get("grader", "")
        self.kinds, self._hidden_budget = kinds or {}, hidden_budget
        self.samples, self._rules, self.metric = samples, rules, metric_of(samples)
        settings = self._settings()
        if settings is not None or (SETTING in self.by and samples[SETTING].isna().all()):
            self.by = [name for name in self.by if name != SETTING]
        order = [_ordered_codes(samples[name], sort=name != "rule") for name in (*self.by, *CELL)]
        self._setting_ranks: dict[tuple[str, str | None], int] = {}
        if settings is not None:
            order.insert(-len(BUDGETS), self._ranks(settings))
        group = np.zeros(len(samples), np.int64)
        for codes, count in order:
            group = pd.factorize(group * count + codes, sort=True)[0]
        self.group = group
        first = np.unique(group, return_index=True)[1]
        keys = samples[[*self.by, *CELL]].iloc[first].reset_index(drop=True)
        self.keys = keys.astype({"rule": "string", **dict.fromkeys(BUDGETS, "Int64")})
        if settings is not None:
            self.keys[SETTING] = settings.iloc[first].array
        self.cells = cells_of(self.keys.drop(columns=self.by))
        self.problem, self.problem_ids = pd.factorize(samples["problem_id"], use_na_sentinel=False)
        self.question_hashes: np.ndarray | None = None
        if "question_hash" in samples:  # two benchmarks may share their ids
            codes, hashes = pd.factorize(self.numbers("question_hash"), use_na_sentinel=False)
            self.problem, pairs = pd.factorize(self.problem * len(hashes) + codes)
            ids, codes = np.divmod(pairs, max(len(hashes), 1))
            self.problem_ids, self.question_hashes = self.problem_ids.take(ids), hashes[codes]
        self.graded, self.counted = graded_rows(samples), ~stand_as(samples, partial.WAITING)
        width = max(len(self.problem_ids), 1)
        self.unit, units = pd.factorize(group * width + self.problem, sort=True)
        self.unit_group, self.unit_problem = np.divmod(units, width)
        self.unit_samples = np.bincount(self.unit, minlength=len(units))
        if self.question_hashes is None and pd.Index(group * len(samples) + self.trunk).has_duplicates:
            raise InputError(
                "Some rows have the same cell, problem_id and sample. If the table pools different datasets, keep the "
                "column question_hash, or give their problems different ids."
            )
        labels = dict.fromkeys(cell.rule for cell in self.cells)
        self.mechanisms = {label: self._mechanism(label) for label in labels}

    def _rule(self, label: str) -> Rule | None:
        """A run gives its rules, and its table carries them. One from a CSV file has only their labels."""
        given = (self._rules or {}).get(label) or self.samples.attrs.get("rules", {}).get(label)
        return as_rule(given) if given else rule_spelled(label)

    def _settings(self) -> pd.Series | None:
        """The rules' settings as texts, if there are any. A dataset's own column of that name holds none."""
        if SETTING not in self.samples or not (filled := self.samples[SETTING].notna()).any():
            return None
        rows = self.samples[["rule", "problem_id", SETTING]][filled]
        rules = [self._rule(str(label)) for label in rows["rule"].unique()]
        if any(rule and not any(rule.settings) for rule in rules):
            return None
        codes, values = pd.factorize(self.samples[SETTING])
        if not all(rules) and len(values) > 1 and (rows.groupby("problem_id")[SETTING].nunique() == 1).all():
            return None
        return pd.Series(pd.array([*map(setting_text, values), None], TEXT).take(codes))

    def _ranks(self, settings: pd.Series) -> tuple[np.ndarray, int]:
        """Each row's setting as its place among its rule's, and how many places there are."""
        ranks, labels = np.zeros(len(settings), np.int64), self.samples["rule"].to_numpy()
        for label, rows in settings.groupby(labels, sort=False):
            rule, seen = self._rule(str(label)), rows.dropna().unique()
            listed = ranked(dict.fromkeys([*filter(None, rule.settings if rule else ()), *seen]))
            self._setting_ranks |= {(str(label), setting): rank for rank, setting in enumerate(listed, 1)}
            ranks[rows.index] = pd.Index(listed).get_indexer(rows) + 1
        return ranks, int(ranks.max()) + 1

    def _mechanism(self, label: str) -> Mechanism:
        """Where the rule is not known, its rows tell what it did."""
        if rule := self._rule(label):
            return rule.mechanism
        rows = self.rows_where([cell.rule == label for cell in self.cells])
        cells = [cell for cell in self.cells if cell.rule == label]
        if any(cell.setting for cell in cells) and self.probe_tokens[rows].any():
            return EXITING
        if all(cell.thinking_budget is None for cell in cells):
            if any(cell.setting for cell in cells):
                return LEVELLED
            return MECHANISMS["off" if self.equals("thinking_end", "off")[rows].all() else "operator"]
        overran = (self.numbers("thinking_tokens") > self.numbers("thinking_budget") + _PAST_ANY_CUT)[rows].any()
        return ASKED if overran and not self.equals("thinking_end", "budget")[rows].any() else MECHANISMS["operator"]

    def exits(self, label: str) -> bool:
        return self.mechanisms[label] is EXITING

    def setting_rank(self, cell: Cell) -> int:
        return self._setting_ranks.get((cell.rule, cell.setting), 0)

    def has_ordered_settings(self, label: str) -> bool:
        """Whether a higher setting never thinks less. Of a user's function or of levels, that is not known."""
        rule = self._rule(label)
        return bool(rule and rule.early_exit and rule.early_exit.is_built_in)

    def thinks(self, label: str) -> bool:
        return self.mechanisms[label].thinks

    @property
    def thinking_rules(self) -> list[str]:
        return list(filter(self.thinks, self.mechanisms))

    def numbers(self, column: str) -> np.ndarray:
        values = self.samples[column].to_numpy(dtype=float, na_value=np.nan)
        return np.where(self.failed, np.nan, values) if column in TOKENS else values

    @cached_property
    def failed(self) -> np.ndarray:
        """The rows for which a service gave no output. They are ungraded, and have no length."""
        return self.equals("finish_reason", FAILED)

    @cached_property
    def probe_tokens(self) -> np.ndarray:
        known = "probe_tokens" in self.samples  # a table from an earlier release lacks it
        return np.nan_to_num(self.numbers("probe_tokens")) if known else np.zeros(len(self.samples))

    @cached_property
    def cost(self) -> np.ndarray:
        """All tokens that were decoded for each row, with those of its probes."""
        return self.numbers("total_tokens") + self.probe_tokens

    @cached_property
    def prompt_tokens(self) -> np.ndarray:
        """The run's own count, or else that in a log's or a dataset's column. NaN where there is none."""
        counts = np.full(len(self.samples), np.nan)
        for name in dict.fromkeys([own_name(PROMPT_TOKENS, self.samples), PROMPT_TOKENS]):
            if name in self.samples and np.isnan(counts).all():
                counts = pd.to_numeric(self.samples[name], errors="coerce").to_numpy(float, na_value=np.nan)
        return counts

    def equals(self, column: str, value: str) -> np.ndarray:
        return (self.samples[column] == value).to_numpy(dtype=bool, na_value=False)

    def per_unit(self, values: np.ndarray) -> np.ndarray:
        return group_mean(self._if_counted(values), self.unit, len(self.unit_group))

    def _if_counted(self, values: np.ndarray) -> np.ndarray:
        return values.astype(float, copy=False) if self.counted.all() else np.where(self.counted, values, np.nan)

    def correct(self, ungraded: float = np.nan) -> np.ndarray:
        """1 for a right row and 0 for a wrong one."""
        return np.where(self.judged, self.numbers("correct"), ungraded)

    @cached_property
    def judged(self) -> np.ndarray:
        """The graded rows, unless they are just the empty responses, which a grader that is down never sees."""
        if self.graded.all():
            return self.graded
        answered = self.graded & (self.samples["predicted"].notna().to_numpy() | (self.numbers("correct") == 1))
        return self.graded & ((self.count(answered) > 0) | (self.count(~self.graded) == 0))[self.group]

    @property
    def unit_ungraded(self) -> np.ndarray:
        return np.bincount(self.unit[~self.graded], minlength=len(self.unit_group))

    def count(self, rows: np.ndarray) -> np.ndarray:
        """How many of these rows each group has."""
        return np.bincount(self.group[rows], minlength=len(self.keys))

    @cached_property
    def scored(self) -> np.ndarray:
        """The rows that an accuracy rests on."""
        return self.counted & self.judged

    @cached_property
    def scored_part(self) -> tuple[SampleGrid, np.ndarray]:
        return self.part(self.scored)

    def part(self, rows: np.ndarray) -> tuple[SampleGrid, np.ndarray]:
        """A grid of some rows, and for each of its groups the number that it has here."""
        if rows.all():
            return self, np.arange(len(self.keys))
        part = SampleGrid(self.samples[rows], self.by, self._rules, kinds=self.kinds, hidden_budget=self._hidden_budget)
        return part, self.group[rows][np.unique(part.group, return_index=True)[1]]

    @cached_property
    def unshuffled(self) -> np.ndarray:
        """The groups that rest on the first problems of a file, which are no random sample and give no interval."""
        return self.count(stand_as(self.samples, partial.UNSHUFFLED)) > 0

    def interval(self, score: Callable[[float], np.ndarray], worst: float, seen: Moments) -> np.ndarray:
        """The two ends for each group. A grader need not fail at random, so each end assumes the worst of such rows.

        `score` gives each row's score, from the verdict to assume for its ungraded rows; `seen` has those of the rest.
        """
        low, high = (seen, seen) if self.graded.all() else (self.moments(self.per_unit(score(n))) for n in (0, 1))
        ends = low.interval(worst, 1)[0], high.interval(worst, 1)[1]
        return np.where(self.unshuffled | (seen.count == 0), np.nan, ends)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Each group's mean of a value per row."""
        return group_mean(self.per_unit(values), self.unit_group, len(self.keys))

    def moments(self, unit_scores: np.ndarray) -> Moments:
        return Moments.of(unit_scores, self.unit_group, len(self.keys))

    def by_problem(self, unit_values: np.ndarray, groups: Groups) -> np.ndarray:
        """A column for each of these groups, and a row for each problem that any has. Missing where one lacks it."""
        starts, ends = (np.searchsorted(self.unit_group, groups, side) for side in ("left", "right"))
        units = np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)])
        problems, row = np.unique(self.unit_problem[units], return_inverse=True)
        table = np.full((len(problems), len(groups)), np.nan)
        table[row, np.repeat(np.arange(len(groups)), ends - starts)] = unit_values[units]
        return table

    def rows_where(self, chosen: Sequence[bool]) -> np.ndarray:
        """A mask of the rows in the chosen groups."""
        return np.array(chosen, bool)[self.group]

    @cached_property
    def baseline(self) -> Cell | None:
        """The unlimited cell, or else the highest level, or else the largest cell. `off` is the last resort.

        The results have no say in it, since a baseline that was picked by them would void the tests against it.
        """

        def rank(cell: Cell) -> tuple:
            return self.thinks(cell.rule), cell.size, self.mechanisms[cell.rule].baseline_rank, self.setting_rank(cell)

        return max(self.cells, key=rank, default=None)

    @cached_property
    def in_baseline(self) -> np.ndarray:
        return self.rows_where([cell == self.baseline for cell in self.cells])

    @cached_property
    def as_baseline(self) -> np.ndarray:
        """The groups of the baseline, and those that are its very outputs under the label of another rule.

        A rule that has no thinking budget to hold does nothing. A budget that was never reached is not the same,
        since it may be reached on other problems.
        """

        def idle(cell: Cell) -> bool:
            mechanism = self.mechanisms[cell.rule]
            return mechanism.thinks and not mechanism.default_waits and cell.thinking_budget is cell.setting is None

        baseline = self.baseline
        own = np.array([cell == baseline for cell in self.cells], bool)
        alike = [baseline and idle(baseline) and idle(cell) and cell.size == baseline.size for cell in self.cells]
        if sum(map(bool, alike)) == own.sum():
            return own
        differs = [np.abs(values - self.at_baseline(values)) > 0 for values in (self.cost, self.correct())]
        return own | (np.array(alike, bool) & (self.count(np.any(differs, axis=0)) == 0))

    @cached_property
    def trunk(self) -> np.ndarray:
        """A code per row, equal among the rows of one problem and sample."""
        sample, names = pd.factorize(self.samples["sample"], use_na_sentinel=False)
        return pd.factorize(self.problem * len(names) + sample)[0]

    def at_baseline(self, values: np.ndarray) -> np.ndarray:
        """For each row, the value of the baseline's row of the same problem and sample, if it has one."""
        rows = self.in_baseline & self.counted
        return group_mean(values[rows], self.trunk[rows], self.trunk.max(initial=-1) + 1)[self.trunk]

    def differences(self, *, cautious: bool = False) -> Moments:
        """Each group's paired differences in accuracy from the baseline. If `cautious`, its cut rows count as right."""
        correct = self.correct()
        baseline = np.where(self.cut_short, 1.0, correct) if cautious else correct
        return self.moments(self.per_unit(correct - self.at_baseline(baseline)))

    @cached_property
    def truncated(self) -> np.ndarray:
        """Rows that the `truncate` rule cut. They end as a row that ran into max_tokens does."""
        rows = self.rows_where([self.mechanisms[cell.rule].cuts_output for cell in self.cells])
        past_budget = self.numbers("total_tokens") - self.numbers("thinking_budget")
        reached = (past_budget == 0) | ((past_budget > 0) & self.equals("thinking_end", "unfinished"))
        return rows & reached & self.equals("finish_reason", "length")

    @cached_property
    def cut(self) -> np.ndarray:
        return self.equals("thinking_end", "budget") | self.truncated

    @cached_property
    def hit_max_tokens(self) -> np.ndarray:
        return self.equals("finish_reason", "length") & ~self.truncated

    @cached_property
    def cut_short(self) -> np.ndarray:
        """The rows that ended at a limit which is no part of their cell, and so might be right with more room."""
        near = self.numbers("thinking_tokens") >= _NEAR_PILE * (self._hidden_budget or math.inf)
        return self.hit_max_tokens | (near & self.equals("thinking_end", "natural"))

    @cached_property
    def doubtful(self) -> np.ndarray:
        """Those of them that were graded wrong."""
        return self.cut_short & self.counted & (self.correct() == 0)

    def describe(self, cell: Cell) -> str:
        """A cell in words, leaving out what the whole run has in common."""
        mechanism = self.mechanisms[cell.rule]
        parts = [] if cell.setting is None else [f"{cell.rule} {cell.setting}"]
        if mechanism.budgeted and (cell.setting is None or cell.thinking_budget is not None):
            stated = mechanism.rewords and cell.thinking_budget is not None
            parts.append(f"{'stated budget' if stated else 'thinking'} {budget_label(cell.thinking_budget)}")
        parts += [] if mechanism.thinks else ["no thinking"]
        if any(other.response_budget is not None for other in self.cells):
            parts.append(f"response {budget_label(cell.response_budget)}")
        if mechanism.thinks and cell.setting is None and len(self.thinking_rules) > 1:
            parts.append(f"rule {cell.rule}")
        return ", ".join(parts)

    def label(self, cell: Cell) -> str:
        return cell_label(cell, budgeted=self.mechanisms[cell.rule].budgeted)

    def shown(self, table: pd.DataFrame, spanning: Sequence[str] = ()) -> pd.DataFrame:
        """A table of this grid's figures, as a user gets it. A row of a `spanning` rule has all thinking budgets."""
        return CellTable.of(table, [label for label in self.mechanisms if not self.thinks(label)], spanning)

    def labelled(self, table: pd.DataFrame, groups: Groups) -> pd.DataFrame:
        """The same with the `cell` column, for a table with a row for each of these groups."""
        labels = pd.array([self.label(self.cells[group]) for group in groups], TEXT)
        return self.shown(table.assign(**{own_name(LABEL, table): labels}))

    def caveats(self) -> list[str]:
        share = self.hit_max_tokens[self.in_baseline].mean() if self.baseline else 0.0
        if self.baseline is None or share <= MAX_TOKENS_SHARE:
            return []
        return [
            f"{share:.1%} of the baseline's rows ({self.describe(self.baseline)}) ran into max_tokens, which "
            "limits every figure here. A certificate must also hold with those rows counted as right."
        ]


def metric_of(samples: pd.DataFrame) -> Metric:
    paired = samples[REFERENCE].notna() if REFERENCE in samples else None
    if paired is not None and paired.any() and not paired.all():
        raise InputError(MIXED_METRICS)
    return AGREEMENT if paired is not None and paired.all() else ACCURACY


def _checked(samples: pd.DataFrame, by: By) -> list[str]:
    if not isinstance(samples, pd.DataFrame):
        raise InputError(f"Expected a table of samples, such as run.samples, not a {type(samples).__name__}.")
    if missing := [name for name in REQUIRED if name not in samples]:
        raise InputError(f"The table of samples lacks {', '.join(missing)}. Pass run.samples, or some of its rows.")
    names: list[Any] = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    for name in names:
        if not isinstance(name, str) or name not in samples:
            choices = [str(column) for column in samples if column not in (*COLUMNS, LABEL, PROMPT_TOKENS)]
            raise InputError(f"by={name!r} is not a column of the samples. Try {', '.join([*choices, 'problem_id'])}.")
    # Every table is split by cell already.
    return [name for name in dict.fromkeys(names) if name not in CELL]


def _ordered_codes(column: pd.Series, sort: bool) -> tuple[np.ndarray, int]:
    """Codes in the order of the values (or of first appearance), with missing values last."""
    try:
        codes, values = pd.factorize(column, sort=sort)
    except TypeError:  # Metadata may hold lists, or values that do not compare.
        codes, values = pd.factorize(column.map(str, na_action="ignore"), sort=sort)
    return np.where(codes < 0, len(values), codes), len(values) + 1
