"""Make problems of rows, whatever source they came from."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase
from typing import Any, TypeVar

from thinklab.datasets import options as choice
from thinklab.datasets.problems import FIELDS, Problem, Scalar
from thinklab.datasets.tables import Column, Layout, SourceRow, candidates, is_blank, key
from thinklab.datasets.values import as_metadata, as_text
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.choice import choice_gold
from thinklab.grading.kinds import KINDS

T = TypeVar("T")
_SOLUTIONS = ("solution", "solutions", "cotcontent", "equationsolution", "explanation", "answerindex")


def to_problems(
    rows: Sequence[tuple[str, Any]],
    name: str,
    layout: Layout,
    *,
    kind: str | None = None,
    seed: int = 0,
    metadata: Mapping[str, str] | None = None,
) -> list[Problem]:
    """Return a problem for each row. `metadata` maps the columns to keep to their new names; None keeps all."""
    table = _Table(rows, name)
    question = table.find("question", layout.question, table.names)
    others = [each for each in table.names if each != question]
    listed, distractors = choice.option_columns(others), choice.distractor_columns(others)
    if layout.answer is not None:
        listed = [] if set(listed) & set(candidates("answer", table.names, layout.answer)) else listed
    answer = table.find("answer", layout.answer, [each for each in others if each not in listed])
    id_ = table.find("id", layout.id, table.names) if layout.id is not None or candidates("id", others) else None
    table.drop_total(question)

    questions = table.texts(question, "question")
    answers = [text.strip() for text in table.texts(answer, "answer")]
    ids = table.ids(id_)
    if listed and len(key(listed[0])) == 1 and kind != "choice" and not any(map(choice_gold, answers)):
        listed = []  # columns a and b may as well be a sum's operands
    if distractors:
        options = table.each("the row", lambda row: choice.read_options(row, [answer, *distractors]))
        for at, (problem_id, each) in enumerate(zip(ids, options, strict=True)):
            order = sorted(range(len(each)), key=lambda place: choice.rank(seed, problem_id, str(place)))
            options[at], answers[at] = [each[place] for place in order], ascii_uppercase[order.index(0)]
    else:
        options = table.each("the row", lambda row: choice.read_options(row, listed) if listed else [])
    kind_column = table.kind_column()
    stated = [str(row.get(kind_column) or "").strip().lower() if kind_column else "" for _, row in table.rows]
    kinds = [kind or own or ("choice" if each else "math") for own, each in zip(stated, options, strict=True)]

    if lettered := [at for at, each in enumerate(options) if each and kinds[at] == "choice"]:
        from_zero = key(answer) in ("answerindex", "answeridx")
        entries = [(table.rows[at][0], answers[at], options[at]) for at in lettered]
        for at, letter in zip(lettered, choice.answer_letters(entries, name, from_zero), strict=True):
            answers[at] = letter
    golds = [_gold(*each, name) for each in zip(table.rows, answers, kinds, strict=True)]
    if "math" in kinds:
        _warn_of_doubtful_numbers(table, golds)
    extra = table.metadata({question, answer, id_, kind_column, *listed, *distractors}, metadata)
    return [
        Problem(ids[at], choice.with_options(questions[at], options[at]), golds[at], kinds[at], extra[at])
        for at in range(len(ids))
    ]


def _gold(row: SourceRow, answer: str, kind: str, name: str) -> str:
    try:
        return KINDS[kind].read_gold(answer)
    except ValueError as error:
        raise InputError(f"{name}, {row[0]}: the answer {error}.") from None


def _warn_of_doubtful_numbers(table: "_Table", golds: list[str]) -> None:
    """Point out a spreadsheet's spellings that the maths grader reads another way."""
    if not re.fullmatch(r"[-\d.,()\s]+", "".join(golds)) or "".join(golds).isdigit():
        return
    doubts = {r"\([\d.]+\)|[\d.,]+-": "is not graded as a negative number. If it is one, put a minus sign before it"}
    if any(re.fullmatch(r"-?(?:[\d.\s]+,\d{1,2}|0,\d+)", gold) for gold in golds):
        doubts[r"-?[1-9]\d{0,2}[.,]\d{3}"] = (
            "is graded as in English, where 1,250 is 1250 and 1.250 is 1.25, but other answers have a decimal comma. "
            "Write decimals with a point"
        )
    for pattern, doubt in doubts.items():
        for (place, _), gold in zip(table.rows, golds, strict=True):
            if re.fullmatch(pattern, gold):
                warnings.warn(f"{table.name}, {place}: the answer {gold!r} {doubt}.", ThinklabWarning, stacklevel=2)
                break


def _plain(value: Any) -> Any:
    """Return Python's own type for a NumPy value or a tuple."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, tuple) else value


def _flatten(row: Mapping[Any, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if not isinstance(value, dict):
            flat[str(name).strip()] = _plain(value)
            continue
        for inner, each in value.items():
            flat[str(inner) if name == "metadata" and inner not in row else f"{name}.{inner}"] = _plain(each)
    return flat


class _Table:
    """Flat rows, with errors that name the source and the row."""

    def __init__(self, rows: Sequence[tuple[str, Any]], name: str) -> None:
        self.name = name
        self.rows: list[SourceRow] = []
        spellings: dict[str, str] = {}
        for place, row in rows:
            if not isinstance(row, Mapping):
                raise InputError(
                    f"{name}, {place}: expected a question and an answer under their names, not {row!r:.60}."
                )
            flat = _flatten(row)
            if not all(map(is_blank, flat.values())):
                # Rows joined from several files may spell a column differently.
                usual = {each: spellings.setdefault(key(each), each) for each in flat}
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
            raise InputError(
                f"{self.name}: {wanted} among {columns}. Name it with {role}=..., "
                "or pass header=False if a table's first row is a problem.",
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
            self.rows.pop()

    def each(self, subject: str, read: Callable[[dict[str, Any]], T]) -> list[T]:
        values = []
        for place, row in self.rows:
            try:
                values.append(read(row))
            except ValueError as error:
                raise InputError(f"{self.name}, {place}: {subject} {error}.") from None
        return values

    def texts(self, column: str, role: str) -> list[str]:
        subject = f"the {role}" if key(column) == role else f"the {role} (column {column!r})"
        return self.each(subject, lambda row: as_text(row.get(column)))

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
            if any(value in KINDS.keys() - {"math"} for _, value in values):
                place, value = next(each for each in values if each[1] not in KINDS)
                raise InputError(f"{self.name}, {place}: unknown kind {value!r}. Choose one of {', '.join(KINDS)}.")
        return None

    def metadata(self, used: set[str | None], kept: Mapping[str, str] | None) -> list[dict[str, Scalar]]:
        if kept is None:
            spare = [each for each in self.names if each not in used and key(each) not in _SOLUTIONS]
            kept = {each: f"source_{each}" if each in FIELDS else each for each in spare}
        columns = {new: as_metadata([row.get(old) for _, row in self.rows]) for old, new in kept.items()}
        present = {name: values for name, values in columns.items() if values}
        return [{name: values[at] for name, values in present.items()} for at in range(len(self.rows))]
