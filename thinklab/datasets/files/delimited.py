"""Read CSV and TSV, whatever the separator."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from thinklab.datasets.tables import Cells, Layout, SourceRow, check_row_count, find_header, rows_of_grid
from thinklab.errors import InputError

_SEPARATORS = "\t;,|"  # on a tie the earlier wins, since questions hold the later ones more often
_NO_SEPARATOR = "\x1f"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_SAMPLE_CHARACTERS = 2**20
_SAMPLE_ROWS = 200


class _QuoteError(InputError):
    """Quotes that break the rules of CSV."""


def read_delimited(text: str, name: str, layout: Layout) -> list[SourceRow]:
    """Return the rows of a table of text. Every cell stays text."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if declared := _DECLARED.match(text):
        separator, text = declared[1], text[declared.end() - 1 :]
    else:
        separator = max(_SEPARATORS, key=lambda each: _fit(text[:_SAMPLE_CHARACTERS], each, layout))
        if not layout.needs_answers and _is_one_column(text[:_SAMPLE_CHARACTERS], separator, layout):
            separator = _NO_SEPARATOR
    try:
        grid = _whole_grid(text, separator, name)
    except _QuoteError:
        if separator in ("\t", _NO_SEPARATOR):  # TSV is often written with no quoting at all
            grid = _whole_grid(text, separator, name, quoted=False)
        else:
            grid = _whole_grid(re.sub(rf'" +(?=[{re.escape(separator)}\n]|\Z)', '"', text), separator, name)
    return rows_of_grid(grid, name, layout)


def _whole_grid(text: str, separator: str, name: str, quoted: bool = True) -> list[Cells]:
    if '"' not in text and "\n\n" not in text:  # each line is a row, so there is no need to parse them
        check_row_count(text.count("\n") - 1, name)
    grid: list[Cells] = []
    for row in _grid(text, separator, name, quoted=quoted, strict=True):
        check_row_count(len(grid), name)
        grid.append(row)
    return grid


def _grid(text: str, separator: str, name: str, *, quoted: bool, strict: bool) -> Iterator[Cells]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, quotechar='"' if quoted else None, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield f"line {line}", stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(
            f"{name}, line {line}: a quote is not closed, or text follows it ({error}). "
            "Quote the whole value and double each quote inside it."
        ) from None


def _is_one_column(sample: str, separator: str, layout: Layout) -> bool:
    """Whether each line is a question, and any separator in it is its own punctuation."""
    grid = list(islice(_grid(sample, separator, "", quoted=True, strict=False), _SAMPLE_ROWS))
    if (header := find_header(grid, layout)) is not None:
        return len(grid[header][1]) == 1
    if layout.header or layout.question is not None or separator == "\t":
        return False
    return len({len(cells) for _, cells in grid}) > 1 or f"{separator} " in re.sub(r'"[^"]*"', "", sample)


def _fit(sample: str, separator: str, layout: Layout) -> tuple[bool, float]:
    """Rate a separator: whether it reveals a header, and the share of rows that it splits alike."""
    grid = list(islice(_grid(sample, separator, "", quoted=True, strict=False), _SAMPLE_ROWS))
    widths = Counter(len(cells) for _, cells in grid if len(cells) > 1)
    share = max(widths.values(), default=0) / max(len(grid), 1)
    # A tab is no part of ordinary text, so a few ragged rows do not count against it.
    return find_header(grid, layout) is not None, share + (separator == "\t" and share >= 0.5)
