"""Which cells a table of samples has, in what order, and what their rules are.

A run knows its rules, and its table carries them in `attrs`. A table from a CSV file has only their labels, so there
the rows must tell what each rule did.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from thinklab.core.cell import CELL, SETTING, Cell
from thinklab.errors import InputError
from thinklab.rules.base import CellName, Rule, as_rule, rule_spelled, rule_titles
from thinklab.rules.early_exit import EarlyExit
from thinklab.rules.effort import Effort
from thinklab.rules.prompted import Prompted
from thinklab.rules.settings import ranked, setting_text
from thinklab.runs.table import COLUMNS, LABEL, PROMPT_TOKENS, SCORE, TEXT, CellTable, free_name

BUDGETS = CELL[1:]
TOKENS = ["thinking_tokens", "response_tokens", "total_tokens"]
_LARGEST_OVERRUN = 16  # tokens by which the thinking can exceed a budget that is enforced

By = str | Sequence[str] | None
Groups = Sequence[int] | np.ndarray
Rules = Mapping[str, Any] | None  # by label: a Rule, or its JSON


class Cells:
    """The groups of a table's rows. A group is a cell, or one category of a cell if the table is split `by` columns.

    Groups are sorted by category, rule (as they first appear), setting and budgets, with unlimited last.
    """

    def __init__(self, samples: pd.DataFrame, by: By, rules: Rules) -> None:
        self.by = _split_columns(samples, by)
        rule_codes, labels = pd.factorize(samples["rule"], use_na_sentinel=False)
        known = _known_rules(map(str, labels), {**samples.attrs.get("rules", {}), **(rules or {})})
        settings = _rule_settings(samples, known)
        if settings is not None or (SETTING in self.by and samples[SETTING].isna().all()):
            self.by = [name for name in self.by if name != SETTING]

        sort_keys = [*(_ordered_codes(samples[name]) for name in self.by), rule_codes]
        self._setting_ranks: dict[tuple[str, str | None], int] = {}
        if settings is not None:
            row_ranks, self._setting_ranks = _rank_settings(samples, settings, known)
            sort_keys.append(row_ranks)
        sort_keys += [_ordered_codes(samples[name]) for name in BUDGETS]
        self.group = np.zeros(len(samples), np.int64)  # of each row
        for codes in sort_keys:
            self.group = pd.factorize(self.group * (codes.max(initial=0) + 1) + codes, sort=True)[0]

        first_rows = first_rows_of(self.group)
        cell_keys = {"rule": pd.array(samples["rule"].array[first_rows], "string")}
        cell_keys |= {name: pd.array(samples[name].array[first_rows], "Int64") for name in BUDGETS}
        if settings is not None:
            cell_keys[SETTING] = settings.array[first_rows]
        categories = {name: samples[name].iloc[first_rows].reset_index(drop=True) for name in self.by}
        self.keys = pd.DataFrame(categories | cell_keys)  # a row for each group
        self.cells = cells_of(pd.DataFrame(cell_keys))

        self.labels = list(dict.fromkeys(cell.rule for cell in self.cells))
        self._rules = {label: known.get(label) or self._stand_in_rule(label, samples) for label in self.labels}
        self.thinking_labels = [label for label in self.labels if self.rule(label).thinks]
        self.off_labels = [label for label in self.labels if not self.rule(label).thinks]

    def rule(self, label: str) -> Rule:
        """For a bare table, this may be a stand-in that the rows suggest."""
        return self._rules[label]

    @cached_property
    def titles(self) -> dict[str, str]:
        """By label, each rule's name in words."""
        return rule_titles(self._rules.values())

    def setting_rank(self, cell: Cell) -> int:
        """1 is the least effort, and 0 is no setting."""
        return self._setting_ranks.get((cell.rule, cell.setting), 0)

    def rows_where(self, groups: Sequence[bool] | np.ndarray) -> np.ndarray:
        """From a mask of groups to a mask of rows."""
        return np.asarray(groups, bool)[self.group]

    @cached_property
    def baseline(self) -> Cell | None:
        """The unlimited cell, or else the highest level, or else the largest cell. Thinking off is the last resort.

        It does not depend on the results, since picking it by them would invalidate the tests against it.
        """

        def rank(cell: Cell) -> tuple[Any, ...]:
            rule = self.rule(cell.rule)
            return rule.thinks, cell.size, rule.baseline_rank, self.setting_rank(cell)

        return max(self.cells, key=rank, default=None)

    @cached_property
    def is_baseline(self) -> np.ndarray:
        """For each group."""
        return np.array([cell == self.baseline for cell in self.cells], bool)

    @cached_property
    def is_unlimited(self) -> np.ndarray:
        """For each group, whether it thinks with no budget and no setting."""
        thinks = np.array([cell.rule in self.thinking_labels for cell in self.cells], bool)
        return thinks & np.array([cell.thinking_budget is None and cell.setting is None for cell in self.cells], bool)

    def describe(self, cell: Cell) -> str:
        """A cell in brief, without what the whole run has in common: "thinking 128, rule vllm"."""
        return self._name(cell).short

    def in_words(self, cell: Cell) -> str:
        """A cell with its units, to follow "with": "thinking limited to 128 tokens"."""
        return self._name(cell).sentence

    def label(self, cell: Cell) -> str:
        """The value of the `cell` column, which is the same in every table."""
        return self.rule(cell.rule).describe(cell).label

    def _name(self, cell: Cell) -> CellName:
        has_responses = any(other.response_budget is not None for other in self.cells)
        return self.rule(cell.rule).describe(cell, name_rule=len(self.thinking_labels) > 1, name_response=has_responses)

    def labelled(self, table: pd.DataFrame, groups: Groups) -> pd.DataFrame:
        """For a table with a row for each of these groups: adds the `cell` column, and displays "unlimited"."""
        labels = pd.array([self.label(self.cells[group]) for group in groups], TEXT)
        return CellTable.of(table.assign(**{free_name(LABEL, table): labels}), self.off_labels)

    def _stand_in_rule(self, label: str, samples: pd.DataFrame) -> Rule:
        """A rule that could have produced its rows. It ranks and names the cells, and never deploys them."""
        cells = [cell for cell in self.cells if cell.rule == label]
        rows = self.rows_where([cell.rule == label for cell in self.cells])

        def numbers(name: str) -> np.ndarray:
            return samples[name].to_numpy(float, na_value=np.nan)[rows]

        ends = samples["thinking_end"][rows]
        settings = list(dict.fromkeys(cell.setting for cell in cells if cell.setting))
        if settings and "probe_tokens" in samples and (numbers("probe_tokens") > 0).any():
            return EarlyExit("function", settings, label=label)
        if all(cell.thinking_budget is None for cell in cells):
            if settings:
                return Effort(settings, label=label)
            return Rule("off" if ends.isin(["off"]).all() else "operator", label=label)
        overran = (numbers("thinking_tokens") > numbers("thinking_budget") + _LARGEST_OVERRUN).any()
        if overran and not ends.isin(["budget"]).any():
            return Prompted(template_argument="budget", label=label)
        return Rule("operator", label=label)


def common_titles(runs: Iterable[Cells]) -> dict[str, str]:
    """The `titles` of the rules of several runs."""
    return rule_titles({label: run.rule(label) for run in runs for label in run.labels}.values())


def cells_of(table: pd.DataFrame) -> list[Cell]:
    """The cell of each row of a table."""

    def values(name: str, convert: Callable[[Any], Any]) -> list[Any]:
        return [None if pd.isna(value) else convert(value) for value in table[name]]

    has_settings = SETTING in table and SETTING not in table.attrs.get("by", ())
    settings = values(SETTING, setting_text) if has_settings else [None] * len(table)
    return list(map(Cell, map(str, table["rule"]), *(values(name, int) for name in BUDGETS), settings))


def first_rows_of(codes: np.ndarray) -> np.ndarray:
    """Where each of the codes 0, 1, 2 and so on first appears."""
    first = np.full(codes.max(initial=-1) + 1, len(codes))
    np.minimum.at(first, codes, np.arange(len(codes)))
    return first


def category_codes(categories: pd.DataFrame) -> np.ndarray:
    """A code for each row's values, numbered as they first appear. A table without columns has one category."""
    if categories.columns.empty:
        return np.zeros(len(categories), int)
    return categories.astype(str).groupby(list(categories), dropna=False, sort=False).ngroup().to_numpy()


def budget_size(budget: Any) -> float:
    """A budget from a table as a sort key, in which unlimited comes last."""
    return math.inf if pd.isna(budget) else float(budget)


def budget_label(budget: Any) -> str:
    return "unlimited" if budget_size(budget) == math.inf else f"{int(budget):,}"


def step_label(cell: Cell) -> str:
    """What tells a cell from the others on its rule's curve: its setting, its thinking budget, or both."""
    if cell.setting is None:
        return budget_label(cell.thinking_budget)
    return cell.setting if cell.thinking_budget is None else f"{cell.setting}, {budget_label(cell.thinking_budget)}"


def _split_columns(samples: pd.DataFrame, by: By) -> list[str]:
    """The columns that `by` names, without those of the cell: every table is split by cell already."""
    if by is None:
        return []
    names: list[Any] = list(by) if isinstance(by, list | tuple) else [by]
    for name in names:
        if not isinstance(name, str) or name not in samples:
            choices = [str(column) for column in samples if column not in (*COLUMNS, LABEL, PROMPT_TOKENS)]
            listed = ", ".join([*choices, "problem_id"])
            raise InputError(f"by={name!r} is not a column of the samples. Try {listed}.", "by")
    if SCORE in names and (own := [name for name in (f"problem_{SCORE}", f"logged_{SCORE}") if name in samples]):
        raise InputError(
            f"{SCORE!r} is the grader's score. For your own column of that name, give by={own[0]!r}.", "by"
        )
    return [name for name in dict.fromkeys(names) if name not in CELL]


def _ordered_codes(column: pd.Series) -> np.ndarray:
    """Codes in the order of the values, with missing values last."""
    try:
        codes, values = pd.factorize(column, sort=True)
    except TypeError:  # Metadata may hold lists, or values that do not compare.
        codes, values = pd.factorize(column.map(str, na_action="ignore"), sort=True)
    return np.where(codes < 0, len(values), codes)


def _known_rules(labels: Iterable[str], stored: Mapping[str, Any]) -> dict[str, Rule]:
    """The rules that are stored, or that their labels spell out."""
    rules = {label: as_rule(stored[label]) if stored.get(label) else rule_spelled(label) for label in labels}
    return {label: rule for label, rule in rules.items() if rule is not None}


def _rule_settings(samples: pd.DataFrame, known: Mapping[str, Rule]) -> pd.Series | None:
    """Each row's setting as text. None if there are none, or if `setting` is one of the dataset's own columns."""
    if SETTING not in samples or samples[SETTING].isna().all():
        return None
    rows = samples.loc[samples[SETTING].notna(), ["rule", "problem_id", SETTING]]
    labels = [str(label) for label in rows["rule"].unique()]
    if any(label in known and not any(known[label].settings) for label in labels):
        return None
    codes, values = pd.factorize(samples[SETTING])
    # A rule's settings are each tried on every problem, whereas a dataset's column has one value per problem.
    if not known.keys() >= set(labels) and len(values) > 1 and rows.groupby("problem_id")[SETTING].nunique().max() == 1:
        return None
    return pd.Series(pd.array([*map(setting_text, values), None], TEXT).take(codes))


def _rank_settings(
    samples: pd.DataFrame, settings: pd.Series, known: Mapping[str, Rule]
) -> tuple[np.ndarray, dict[tuple[str, str | None], int]]:
    """The rank of each row's setting among those of its rule (0 if it has none), and the same by label and setting."""
    row_ranks = np.zeros(len(settings), np.int64)
    ranks: dict[tuple[str, str | None], int] = {}
    for name, rows in settings.groupby(samples["rule"].to_numpy(), sort=False):
        label = str(name)
        listed = known[label].settings if label in known else []
        ordered = ranked(dict.fromkeys([*filter(None, listed), *rows.dropna().unique()]))
        ranks |= {(label, setting): rank for rank, setting in enumerate(ordered, 1)}
        row_ranks[rows.index] = pd.Index(ordered).get_indexer(rows) + 1
    return row_ranks, ranks
