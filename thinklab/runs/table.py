"""The columns of a run's tables, and `CellTable`, whose display says what a missing budget means."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype

from thinklab.core.cell import CELL, SETTING

LABEL, PROMPT_TOKENS, SCORE = "cell", "prompt_tokens", "score"
OUTCOMES = [  # the columns that are known only once an output is there
    "thinking_tokens",
    "response_tokens",
    "total_tokens",
    "thinking_end",
    "finish_reason",
    "reply",
    "predicted",
    "correct",
    "leaked",
    "reopened",
    "derailed",
    "graded",
    "looped",
    "probe_tokens",
]
# What `run.samples` begins with. A new column goes last, so that the others keep their places.
COLUMNS = [*CELL, "problem_id", "sample", "seed", *OUTCOMES, "question_hash", SETTING, SCORE]

TEXT = pd.StringDtype("pyarrow", na_value=np.nan)  # pandas 3's `str`, whose comparisons give plain booleans
UNLIMITED, OFF, ALL, MISSING = "unlimited", "off", "all", "–"
# Budgets that are also missing where they do not apply, each with the column that says where they do.
_CONDITIONAL = {"stays_right_from": "stays_right", "turned_wrong_at": "turned_wrong"}
# Estimates, and last the ends of their intervals. Other intervals are NAME_low and NAME_high.
_INTERVALS = [("accuracy", "agreement", "ci_low", "ci_high"), ("change", "at_least", "at_most")]


def free_name(name: str, taken: Container[Any]) -> str:
    """The name for a column of ours, which gives way to a dataset's or a log's column of the same name."""
    return f"run_{name}" if name in taken else name


class _AnyFrame(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """`assert_frame_equal(plain, table)` demands that the first be an instance of the second's class."""
        return isinstance(instance, pd.DataFrame)


class CellTable(pd.DataFrame, metaclass=_AnyFrame):
    """A DataFrame that shows "unlimited" and "off" for missing budgets, and a dash for any other missing value.

    An interval's ends are shown with the decimals of their estimate. The values are left as they are.
    """

    _metadata = ["_words_by_rule"]  # noqa: RUF012
    _words_by_rule: Mapping[str, str] = {OFF: OFF}  # for the rules whose missing thinking budget is not unlimited

    @classmethod
    def of(cls, frame: pd.DataFrame, off_rules: Sequence[str], spanning: Sequence[str] = ()) -> "CellTable":
        """The rows of the `spanning` rules stand for all their thinking budgets."""
        table = cls(frame)
        table.attrs = frame.attrs
        table._words_by_rule = dict.fromkeys(off_rules, OFF) | dict.fromkeys(spanning, ALL)
        return table

    @property
    def _constructor(self) -> type["CellTable"]:
        return CellTable

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain DataFrame, which opens without thinklab."""
        plain = self._plain()
        if "caveats" in plain.attrs:  # they are `Note`s
            plain.attrs = plain.attrs | {"caveats": [str(note) for note in plain.attrs["caveats"]]}
        return pd.DataFrame, (), plain.__getstate__()

    def to_hdf(self, *arguments: Any, **options: Any) -> None:
        self._plain().to_hdf(*arguments, **options)  # its writer takes no subclass

    def __repr__(self) -> str:
        return repr(self._shown())

    def _repr_html_(self) -> str | None:
        return self._shown()._repr_html_()

    def to_string(self, *arguments: Any, **options: Any) -> Any:
        has_formatting = len(arguments) > 1 or options.keys() & {"formatters", "na_rep", "float_format"}
        return (self._plain() if has_formatting else self._shown()).to_string(*arguments, **options)

    def _plain(self) -> pd.DataFrame:
        plain = pd.DataFrame(self).copy(deep=False)
        plain.attrs = self.attrs
        return plain

    def _shown(self) -> pd.DataFrame:
        shown, has_intervals = self._plain(), any(map(self._interval_of, self.columns))
        for place, name in enumerate(self.columns):
            values, words = shown.iloc[:, place], self._words(name, by_row=True)
            has_gaps = values.hasnans
            if is_float_dtype(values) and (has_gaps or has_intervals) and not pd.get_option("display.float_format"):
                decimals = _decimals(pd.concat([values, *self._interval_of(name)]))
                values = values.map(f"{{:z.{decimals}f}}".format, na_action="ignore")
            shown.isetitem(place, _filled(values, MISSING if words is None else words) if has_gaps else values)
        shown.index = self._shown_axis(self.index, by_row=True)
        shown.columns = self._shown_axis(self.columns, by_row=False)
        return shown

    def _interval_of(self, name: Any) -> list[pd.Series]:
        """The columns of the estimate and the interval that this column belongs to, if the table has the interval."""
        stem = str(name).removesuffix("_low").removesuffix("_high")
        family = next((names for names in _INTERVALS if name in names), (stem, f"{stem}_low", f"{stem}_high"))
        columns = [self._column(member) for member in family]
        has_ends = columns[-1] is not None and columns[-2] is not None
        return [column for column in columns if has_ends and column is not None and is_float_dtype(column)]

    def _shown_axis(self, axis: pd.Index, *, by_row: bool) -> pd.Index:
        levels = [axis.get_level_values(level) for level in range(axis.nlevels)]
        for place, level in enumerate(levels):
            words = self._words(level.name, by_row=by_row)
            if words is not None or level.hasnans:
                levels[place] = pd.Index(_filled(level, MISSING if words is None else words), object, name=level.name)
        return pd.MultiIndex.from_arrays(levels) if axis.nlevels > 1 else levels[0]

    def _words(self, name: Any, *, by_row: bool) -> Any:
        """What a missing value stands for in this column: one text, or one for each row. None for other columns."""
        if name == "thinking_budget":
            rules = self._column("rule") if by_row else None
            if rules is None:
                return "/".join(dict.fromkeys([UNLIMITED, *self._words_by_rule.values()]))
            return rules.astype(object).map(self._words_by_rule).to_numpy(object, na_value=UNLIMITED)
        if name in _CONDITIONAL:
            applies = self._column(_CONDITIONAL[name]) if by_row else None
            return f"{UNLIMITED}/never" if applies is None else np.where(applies.isin([True]), UNLIMITED, "never")
        return {"response_budget": UNLIMITED, PROMPT_TOKENS: "unknown"}.get(name)

    def _column(self, name: str) -> pd.Series | None:
        """A column, also if it has become a level of the index."""
        if list(self.columns).count(name) == 1:
            return self[name]
        if self.index.names.count(name) == 1:
            return self.index.get_level_values(name).to_series()
        return None


def _decimals(values: pd.Series) -> int:
    """Enough for four digits of the largest value, or a tenth of a point of a share. Fewer if the rest are zeros."""
    numbers = values.to_numpy(float, na_value=np.nan)
    numbers = numbers[np.isfinite(numbers)]
    largest = np.abs(numbers).max(initial=0)
    most = 3 if not largest or 0.01 <= largest <= 1 else max(3 - math.floor(math.log10(largest)), 0)
    return next(count for count in range(most + 1) if (numbers.round(count) == numbers.round(most)).all())


def _filled(values: pd.Series | pd.Index, words: Any) -> np.ndarray:
    return np.where(values.isna(), np.asarray(words, object), values.to_numpy(object))
