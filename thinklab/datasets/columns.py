"""The rows of a source as one flat table."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from thinklab.datasets.problems import FIELDS, Scalar
from thinklab.datasets.tables import Column, SourceRow, candidates, is_blank, key
from thinklab.datasets.values import as_data, as_metadata, as_text
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.kinds import KINDS

T = TypeVar("T")
_ALSO_TOPICS = {"math", "json", "open"}
SOLUTIONS = ("solution", "solutions", "cotcontent", "equationsolution", "explanation", "answerindex")


class NoGolds(InputError):
    """No column has one of the usual names of the answers."""


def _plain(value: Any) -> Any:
    """Return Python's own type for a NumPy value or a tuple."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, tuple) else value


def _flatten(row: Mapping[Any, Any], is_whole: Callable[[str, dict[str, Any]], bool]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if not isinstance(value, dict) or is_whole(str(name), value):
            flat[str(name).strip()] = _plain(value)
            continue
        for inner, each in value.items():
            flat[str(inner) if name == "metadata" and inner not in row else f"{name}.{inner}"] = _plain(each)
    return flat


class Table:
    """Flat rows, with errors that name the source and the row. An object is split into columns unless it `is_whole`."""

    def __init__(
        self,
        rows: Sequence[tuple[str, Any]],
        name: str,
        is_whole: Callable[[str, dict[str, Any]], bool] = lambda *_: False,
    ) -> None:
        self.name = name
        self.rows: list[SourceRow] = []
        self._nested: list[Mapping[Any, Any]] = []
        spellings: dict[str, str] = {}
        for place, row in rows:
            if not isinstance(row, Mapping):
                raise InputError(
                    f"{name}, {place}: expected a question and an answer under their names, not {row!r:.60}."
                )
            flat = _flatten(row, is_whole)
            if not all(map(is_blank, flat.values())):
                # Rows joined from several files may spell a column differently.
                usual = {each: spellings.setdefault(key(each), each) for each in flat}
                self._nested.append(row)
                self.rows.append((place, {each if usual[each] in flat else usual[each]: flat[each] for each in flat}))
        if not self.rows:
            raise InputError(f"{name} holds no problems: it needs at least one row with a question and an answer.")
        self.names = list(dict.fromkeys(column for _, row in self.rows for column in row))

    def find(self, role: str, given: Column | None, among: list[str]) -> str:
        """Return the one column that holds a role."""
        found = candidates(role, among if given is None else self.names, given)
        filled = [each for each in among if any(not is_blank(row.get(each)) for _, row in self.rows)]
        if given is None:
            found = candidates(role, filled) or found
        if not found:
            wanted = f"no {role} column was recognised" if given is None else f"there is no column {given!r}"
            columns = ", ".join(repr(each[:40]) for each in self.names[:30])
            raise (NoGolds if role == "answer" and given is None else InputError)(
                f"{self.name}: {wanted} among {columns}. Name it with {role}=..., "
                "or pass header=False if a table's first row is a problem."
                + " If there are no golds, give kind='open'."
                * (role == "answer"),
                field=role,
            )
        for other in found[1:]:
            for place, row in self.rows:
                if str(row.get(other)) != str(row.get(found[0])):
                    raise InputError(
                        f"{self.name}, {place}: the {role} is ambiguous, since the columns {found[0]!r} and {other!r} "
                        f"differ. Choose one, as in {role}={found[0]!r}.",
                        field=role,
                    )
        return found[0]

    def drop_total(self, question: str) -> None:
        """Leave out the line of sums under a spreadsheet's table."""
        place, row = self.rows[-1]
        label = row.get(question) or next((value for value in row.values() if not is_blank(value)), "")
        if len(self.rows) > 1 and isinstance(label, str) and key(label) in ("total", "totals", "grandtotal", "合计"):
            warnings.warn(f"{self.name}, {place}: left out the row {label!r}.", ThinklabWarning, stacklevel=2)
            del self.rows[-1], self._nested[-1]

    def values(self, column: str) -> list[Any]:
        return [row.get(column) for _, row in self.rows]

    def each(self, subject: str, read: Callable[..., T], *lists: Sequence[Any]) -> list[T]:
        """Calls `read` with each row, and with the row's item of each list."""
        values = []
        for (place, row), *items in zip(self.rows, *lists, strict=True):
            try:
                values.append(read(row, *items))
            except ValueError as error:
                raise InputError(f"{self.name}, {place}: {subject} {error}.") from None
        return values

    @staticmethod
    def subject(column: str, role: str) -> str:
        return f"the {role}" if key(column) == role else f"the {role} (column {column!r})"

    def texts(self, column: str, role: str) -> list[str]:
        return self.each(self.subject(column, role), lambda row: as_text(row.get(column)))

    def ids(self, column: str | None) -> list[str]:
        if column is None:
            return [f"p{at}" for at in range(len(self.rows))]
        places: dict[str, str] = {}
        for (place, _), text in zip(self.rows, self.texts(column, "id"), strict=True):
            if (text := text.strip()) in places:
                raise InputError(
                    f"{self.name}, {place}: the id {text!r} is repeated from {places[text]}. "
                    "Give each problem its own id, or name another column with id=...",
                    field="id",
                )
            places[text] = place
        return list(places)

    def kind_column(self) -> str | None:
        """Return the column that names each row's grader. One that holds topics instead is metadata."""
        for column in (each for each in self.names if key(each) == "kind"):
            values = [
                (place, str(row[column]).strip().lower()) for place, row in self.rows if not is_blank(row.get(column))
            ]
            if all(value in KINDS for _, value in values):
                return column
            if any(value in KINDS.keys() - _ALSO_TOPICS for _, value in values):
                place, value = next(each for each in values if each[1] not in KINDS)
                raise InputError(f"{self.name}, {place}: unknown kind {value!r}. Choose one of {', '.join(KINDS)}.")
        return None

    @staticmethod
    def stated_kind(row: dict[str, Any], column: str | None) -> str:
        return str(row.get(column) or "").strip().lower() if column else ""

    def data(self, used: Collection[str | None]) -> list[dict[str, Any]]:
        """Each row's fields as its source has them, without the columns that are `used`."""
        keys = {key(name) for name in used if name}
        return [
            {str(name).strip(): as_data(value) for name, value in row.items() if key(str(name)) not in keys}
            for row in self._nested
        ]

    def metadata(self, used: set[str | None], kept: Mapping[str, str] | None) -> list[dict[str, Scalar]]:
        if kept is None:
            spare = [each for each in self.names if each not in used and key(each) not in SOLUTIONS]
            kept = {each: f"source_{each}" if each in FIELDS else each for each in spare}
        columns = {new: as_metadata([row.get(old) for _, row in self.rows]) for old, new in kept.items()}
        present = {name: values for name, values in columns.items() if values}
        return [{name: values[at] for name, values in present.items()} for at in range(len(self.rows))]
