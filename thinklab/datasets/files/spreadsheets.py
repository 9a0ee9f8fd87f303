"""Read xlsx workbooks, taking each cell as the sheet shows it."""

import datetime
import io
import re
import warnings
from typing import Any

from thinklab.datasets.tables import Cells, Layout, SourceRow, check_row_count, find_header, is_blank, rows_of_grid
from thinklab.datasets.values import Spoiled, Written
from thinklab.errors import InputError


def read_workbook(data: bytes, name: str, layout: Layout, sheet: str | None) -> list[SourceRow]:
    """Return the rows of the sheet named, or else of the only visible sheet that holds problems."""
    import openpyxl  # slow, and seldom needed

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it would lose on saving
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            chosen = [
                each for each in book.worksheets if each.title == sheet or (not sheet and each.sheet_state == "visible")
            ]
            grids = {each.title: _grid(each, name) for each in chosen}
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{name} is not a readable xlsx workbook ({error}). Save it again, or as CSV.") from error
    if not grids:
        raise InputError(f"{name} has no sheet {sheet!r}. Its sheets: {', '.join(book.sheetnames)}.", field="sheet")
    titles = [title for title, grid in grids.items() if find_header(grid, layout) is not None]
    titles = titles or [title for title, grid in grids.items() if grid]
    if len(titles) > 1:
        raise InputError(
            f"{name} has several sheets that may hold the problems: {', '.join(titles)}. "
            f"Choose one, as in sheet={titles[0]!r}.",
            field="sheet",
        )
    return rows_of_grid(grids[titles[0]], name, layout) if titles else []


def _grid(sheet: Any, name: str) -> list[Cells]:
    sheet.reset_dimensions()  # some writers state a wrong size, which would drop rows
    grid: list[Cells] = []
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(cell) for cell in row]
        if not all(map(is_blank, cells)):
            check_row_count(len(grid), name)
            grid.append((f"row {number}", cells))
    return grid


def _shown(cell: Any) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return Spoiled(value, f"is the spreadsheet error {value}. Repair the cell")
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return Spoiled(
            str(value).removesuffix(" 00:00:00"),
            f"is stored as the date or time {value}, as happens to 1/2 or 3:4. "
            "Format the column as text and type it again",
        )
    if isinstance(value, int | float):
        if cell.number_format.endswith("%"):
            return f"{value * 100:.15g}%"
        if re.fullmatch("00+", cell.number_format) and value == int(value):
            return str(int(value)).zfill(len(cell.number_format))
        if isinstance(value, float):
            return Written(f"{value:.15g}")  # a spreadsheet's precision, which hides 0.1 + 0.2's last digit
    return value
