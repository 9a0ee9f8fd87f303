"""Rows as a source gives them, and how to tell which columns matter."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from thinklab.errors import InputError

MAX_ROWS = 1_000_000
HEADER_ROWS = 50  # how far down a header may lie

Column = str | int
SourceRow = tuple[str, dict[str, Any]]  # where it stands, such as "line 7", and its values
Cells = tuple[str, list[Any]]

# Names within a tier are equally likely. A later tier counts only where no earlier one is present.
USUAL_NAMES = {
    "question": (
        "question problem prompt input",
        "questions problems questiontext problemtext problemstatement query instruction 问题 题目 frage pregunta",
        "q task text messages",
        "conversation conversations dialogue chat message usermessage body",
    ),
    "answer": (
        "answer gold target finalanswer goldanswer correctanswer groundtruth expectedanswer referenceanswer answerkey",
        "answers targets expected expectedoutput reference ideal answernumber answerindex answeridx correctoption"
        " goldlabel rewardmodelgroundtruth gt 答案 antwort respuesta réponse",
        "label",
        "solution",
        "output response result completion a",
    ),
    "id": ("id", "problemid", "questionid", "uniqueid", "uid", "qid", "taskid", "recordid", "编号"),
    "options": ("options choices choicestext 选项",),
}


@dataclass(frozen=True)
class Layout:
    """What the caller said about a source. Columns are names, or positions counted from 0."""

    question: Column | None = None
    answer: Column | None = None
    id: Column | None = None
    header: bool | None = None
    needs_answers: bool = True
    context: tuple[Column, ...] | None = (
        None  # to put before the question. None takes the usual ones, and warns of others
    )


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """Return a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_blank(value: Any) -> bool:
    """Whether a cell is empty. The words None and NaN are not."""
    return (
        value is None or (isinstance(value, str) and not value.strip()) or (isinstance(value, float) and value != value)
    )


def candidates(role: str, names: Iterable[str], given: Column | None = None) -> list[str]:
    """Return the columns that may hold a role: those of the name given, or else of the first tier of usual names."""
    names = list(names)
    if isinstance(given, int):
        return [str(given)] if str(given) in names else names[given : given + 1]
    if given is not None:
        return [given] if given in names else [name for name in names if key(given) and key(name) == key(given)]
    tiers = ([name for name in names if key(name.partition("#")[0]) in tier.split()] for tier in USUAL_NAMES[role])
    return next(filter(None, tiers), [])


def check_row_count(count: int, name: str) -> None:
    """Refuse a source with too many rows."""
    if count > MAX_ROWS:
        raise InputError(f"{name} has more than {MAX_ROWS:,} rows, which is the limit. Load a part of it.")


def find_header(grid: Sequence[Cells], layout: Layout) -> int | None:
    """Return the index of the first row that names a question column, and an answer column if that is needed."""
    if layout.header is False:
        return None
    given = [None if isinstance(column, int) else column for column in (layout.question, layout.answer)]
    without_answers = []
    for index, (_, cells) in enumerate(grid[:HEADER_ROWS]):
        names = [cell for cell in cells if isinstance(cell, str) and len(cell) < 200]
        question, answer = candidates("question", names, given[0]), candidates("answer", names, given[1])
        if question and answer and question != answer:
            return index
        if question and not layout.needs_answers:
            without_answers.append(index)
    # A lone "Questions" may be the title of a wider table.
    return min(without_answers, key=lambda index: len(_filled(grid[index][1])) == 1, default=None)


def rows_of_grid(grid: list[Cells], name: str, layout: Layout) -> list[SourceRow]:
    """Give names to the cells of a table whose empty rows are gone, passing over any titles above its header."""
    if not grid:
        return []
    columns = layout.question, layout.answer
    if not layout.header and not any(isinstance(column, str) for column in columns) and (rows := _lettered_rows(grid)):
        return rows if columns == (None, None) else _rows_without_header(grid, name, layout)
    index = find_header(grid, layout)
    if index is None:
        first = next((at for at, (_, cells) in enumerate(grid[:HEADER_ROWS]) if len(_filled(cells)) > 1), 0)
        if not (_looks_like_header(grid[first:]) if layout.header is None else layout.header):
            return _rows_without_header(grid, name, layout)
        index = first
    header = grid[index][1]
    width = max(_filled(header)) + 1
    names: list[str] = []
    for at, cell in enumerate(header):
        label = f"column {at}" if is_blank(cell) else str(cell).strip()
        names.append(f"{label}#{at}" if label in names else label)
    rows = []
    for place, cells in grid[index + 1 :]:
        # In a sheet, a cell beyond the header is a note. In text it means that the row's values have shifted.
        if place.startswith("line") and len(cells) > len(header) and _filled(cells[width:]):
            raise InputError(
                f"{name}, {place}: {len(cells)} fields under a header of {len(header)}. "
                "Put quotes around a value that contains the separator."
            )
        if cells != header and not _is_comment(cells):  # joined files repeat their header
            rows.append((place, dict(zip(names, cells, strict=False))))
    if rows:  # so that a column is known even if every row stops short of it
        rows[0] = rows[0][0], dict.fromkeys(names) | rows[0][1]
    return rows


def _filled(cells: list[Any]) -> list[int]:
    return [at for at, cell in enumerate(cells) if not is_blank(cell)]


def _is_comment(cells: list[Any]) -> bool:
    return _filled(cells) == [0] and str(cells[0]).startswith("# ")


def _looks_like_header(grid: list[Cells]) -> bool:
    """Whether the first row holds names, though not a usual pair of them."""
    cells = [str(grid[0][1][at]).strip() for at in _filled(grid[0][1])]
    if any(len(key(cell)) > 1 and candidates(role, [cell]) for role in ("question", "id") for cell in cells):
        return True
    return all(re.fullmatch(r"[^\W\d][\w.-]*(?: [\w().#-]+){0,2}|#", cell) for cell in cells)


def _without_titles(grid: list[Cells]) -> list[Cells]:
    grid = [row for row in grid if not _is_comment(row[1])]
    # Lone cells at the top are a title if an empty row follows them. Otherwise they may be questions with no answer.
    first = next((at for at, (_, cells) in enumerate(grid[:HEADER_ROWS]) if len(_filled(cells)) > 1), 0)
    if first and int(grid[first][0].split()[1]) - int(grid[first - 1][0].split()[1]) > 1:
        titles = [str(cells[_filled(cells)[0]]) for _, cells in grid[:first]]
        grid = grid if any(re.search(r"[?？\n]", title) for title in titles) else grid[first:]
    return grid


def _lettered_rows(grid: list[Cells]) -> list[SourceRow]:
    """The rows of a table like MMLU's, which has no header: perhaps an id, a question, its options and a letter."""
    grid = _without_titles(grid)
    used = _filled(grid[0][1]) if grid else []
    has_ids = len(used) > 4 and all(
        len(cells) > used[2] and _has_id_first([str(cells[at]) for at in used[:3]]) for _, cells in grid
    )
    letters = list(ascii_uppercase[: max(len(used) - 2 - has_ids, 0)])
    names = [*["id"] * has_ids, "question", *letters, "answer"]
    fit = (_filled(cells) == used and str(cells[used[-1]]).strip().upper() in letters for _, cells in grid)
    if len(letters) < 2 or len(names) != len(used) or not all(fit):
        return []
    return [(place, {name: cells[at] for name, at in zip(names, used, strict=True)}) for place, cells in grid]


def _rows_without_header(grid: list[Cells], name: str, layout: Layout) -> list[SourceRow]:
    grid = _without_titles(grid)
    used = sorted({at for _, cells in grid for at in _filled(cells)})
    names = {at: str(at) for at in used}
    if layout.question is None and layout.answer is None:
        roles = ["question", "answer"] if layout.needs_answers or len(used) > 1 else ["question"]
        if len(used) == 3 and all(_has_id_first([str(cells[at]) for at in _filled(cells)]) for _, cells in grid):
            roles.insert(0, "id")
        if len(used) != len(roles):
            place, cells = next((row for row in grid if len(_filled(row[1])) > 2), grid[0] if grid else ("line 1", []))
            raise InputError(
                f"{name}, {place}: there is no header, and {len(_filled(cells))} column(s) where a question and an "
                "answer are expected. Add a header row, quote values that contain the separator, or give the "
                "positions, as in question=0, answer=1."
            )
        names = dict(zip(used, roles, strict=True))
        pairs = [[str(cells[at]) for at in used[-2:]] for _, cells in grid if len(cells) > used[-1]]
        if len(used) > 1 and all(
            re.fullmatch(r"[-\d.,/ ]+", question) and len(answer) > len(question) + 8 for question, answer in pairs
        ):
            raise InputError(
                f"{name}, {grid[0][0]}: there is no header, and the answers seem to come first. "
                "Give the positions, as in question=1, answer=0."
            )
    return [
        (place, {label: cells[at] if at < len(cells) else None for at, label in names.items()}) for place, cells in grid
    ]


def _has_id_first(cells: list[str]) -> bool:
    """Tell "q7,What is 2+2?,4" from a question that an unquoted comma has split."""
    return len(cells) == 3 and bool(re.fullmatch(r"[\w./-]*\d[\w./-]*", cells[0])) and len(cells[1]) > len(cells[0])
