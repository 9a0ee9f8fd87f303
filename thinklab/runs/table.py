"""Tables of cells: their `cell` label, and a display that says what a missing budget means."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from thinklab.runs.cells import Cell

LABEL, PROMPT_TOKENS = "cell", "prompt_tokens"
TEXT = pd.StringDtype("pyarrow", na_value=np.nan)
UNLIMITED, OFF, ALL = "unlimited", "off", "all"
# Budgets that are missing also where they do not apply, and the column that says where they do.
_CONDITIONAL = {"stays_right_from": "stays_right", "turned_wrong_at": "turned_wrong"}


def own_name(name: str, taken: Any) -> str:
    """A dataset's or a log's column keeps its name, and the run's own gives way."""
    return f"run_{name}" if name in taken else name


def cell_label(cell: Cell, *, budgeted: bool) -> str:
    """It depends on nothing else in the run, so that it is the same in every table."""
    parts = [cell.rule if cell.setting is None else f"{cell.rule} {cell.setting}"]
    if cell.thinking_budget is not None or (budgeted and cell.setting is None):
        parts.append(f"thinking {UNLIMITED if cell.thinking_budget is None else cell.thinking_budget}")
    if cell.response_budget is not None:
        parts.append(f"response {cell.response_budget}")
    return ", ".join(parts)


class _AnyFrame(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """`assert_frame_equal(plain, table)` demands that the first be of the second's class."""
        return isinstance(instance, pd.DataFrame)


class CellTable(pd.DataFrame, metaclass=_AnyFrame):
    """A DataFrame that shows "unlimited" and "off" for missing budgets. Its values are left as they are."""

    _metadata = ["_words_by_rule", "_dropped"]  # noqa: RUF012
    _words_by_rule: Mapping[str, str] = {OFF: OFF}  # for the rules whose missing thinking budget is not unlimited
    _dropped: tuple[pd.Index, dict[str, pd.Series]] | None = None  # what a choice of columns left out

    @classmethod
    def of(cls, frame: pd.DataFrame, off_rules: Sequence[str], spanning: Sequence[str] = ()) -> "CellTable":
        table = cls(frame)
        table.attrs, table._words_by_rule = frame.attrs, dict.fromkeys(off_rules, OFF) | dict.fromkeys(spanning, ALL)
        return table

    @property
    def _constructor(self) -> type["CellTable"]:
        return CellTable

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain DataFrame, which opens without thinklab."""
        return pd.DataFrame, (), self._plain().__getstate__()

    def to_hdf(self, *arguments: Any, **options: Any) -> None:
        """Its writer takes no subclass."""
        self._plain().to_hdf(*arguments, **options)

    def __getitem__(self, key: Any) -> Any:
        chosen = super().__getitem__(key)
        if isinstance(key, list) and type(chosen) is CellTable and chosen.index.is_(self.index):
            found = {name: self._known(name) for name in ("rule", *_CONDITIONAL.values())}
            chosen._dropped = chosen.index, {name: column for name, column in found.items() if column is not None}
        return chosen

    def __repr__(self) -> str:
        return repr(self._shown())

    def _repr_html_(self) -> str | None:
        return self._shown()._repr_html_()

    def to_string(self, *arguments: Any, **options: Any) -> Any:
        """A user's own formatters get the values as they are."""
        own = len(arguments) > 1 or {"formatters", "na_rep"} & options.keys()
        return (self._plain() if own else self._shown()).to_string(*arguments, **options)

    def _plain(self) -> pd.DataFrame:
        plain = pd.DataFrame(self).copy(deep=False)
        plain.attrs = self.attrs
        return plain

    def _known(self, name: str) -> pd.Series | None:
        """A column, also if it has become a level of the index or was left out a moment ago."""
        if list(self.columns).count(name) == 1:
            return super().__getitem__(name)
        if self.index.names.count(name) == 1:
            return self.index.get_level_values(name).to_series()
        index, columns = self._dropped or (None, {})
        return columns.get(name) if self.index.is_(index) else None

    def _shown(self) -> pd.DataFrame:
        shown = self._plain()
        for place, name in enumerate(self.columns):
            if (words := self._words(name, of_rows=True)) is not None and shown.iloc[:, place].hasnans:
                shown.isetitem(place, _filled(shown.iloc[:, place], words))
        shown.index, shown.columns = self._axis(self.index, of_rows=True), self._axis(self.columns, of_rows=False)
        return shown

    def _axis(self, axis: pd.Index, *, of_rows: bool) -> pd.Index:
        words = [self._words(name, of_rows=of_rows) for name in axis.names]
        if all(each is None for each in words):
            return axis
        levels = [
            level if own is None else pd.Index(_filled(level, own), object, name=level.name)
            for level, own in zip(map(axis.get_level_values, range(axis.nlevels)), words, strict=True)
        ]
        return pd.MultiIndex.from_arrays(levels) if axis.nlevels > 1 else levels[0]

    def _words(self, name: Any, *, of_rows: bool) -> Any:
        """What a missing value stands for: one word, or one for each row. None for any other column."""
        if name == "thinking_budget":
            rules = self._known("rule") if of_rows else None
            if rules is None:
                return "/".join(dict.fromkeys([UNLIMITED, *self._words_by_rule.values()]))
            return rules.astype(object).map(self._words_by_rule).to_numpy(object, na_value=UNLIMITED)
        if name in _CONDITIONAL and of_rows and (applies := self._known(_CONDITIONAL[name])) is not None:
            return np.where(applies.isin([True]), UNLIMITED, "never")
        return {"response_budget": UNLIMITED, PROMPT_TOKENS: "unknown"}.get(name)


def _filled(values: pd.Series | pd.Index, words: Any) -> np.ndarray:
    return np.where(values.isna(), np.asarray(words, object), values.to_numpy(object))
