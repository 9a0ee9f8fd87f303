"""Writes a report of one run, several or a study, in the format that the path's suffix names."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from thinklab.analysis.cells import By
from thinklab.analysis.decisions.recommend import check_tolerance
from thinklab.analysis.price import GivenPrice, checked_price
from thinklab.core.checks import boolean
from thinklab.errors import InputError
from thinklab.runs.manifest import is_run_folder
from thinklab.views.report import data, html, latex, markdown, pdf
from thinklab.views.report.contents import build_document
from thinklab.views.report.inputs import Report, ReportOptions

# A writer of documents returns the content of the report's file, and of any beside it.
DOCUMENT_FORMATS = {".html": html.write, ".md": markdown.write, ".pdf": pdf.write, ".tex": latex.write}
DATA_FORMATS = {".csv": data.write_csv, ".parquet": data.write_parquet}


def write_report(
    runs: Any,
    path: str | os.PathLike[str],
    *,
    tolerance: float | None = None,
    price: GivenPrice = None,
    title: str | None = None,
    table: str = "summary",
    server: str | None = None,
    by: By = None,
    columns: By = None,
    traces: bool = True,
) -> Path:
    """Writes a report of one run, several or a study, and returns its path. Markdown gets a folder of figures.

    Args:
        runs: A run, a list of runs, a dict of them by the name to show, or a `tl.Study`.
        path: The file to write. Its suffix picks the format: .html, .md, .pdf, .tex, .csv or .parquet.
        tolerance: The accuracy that the recommended cell may lose. The default is the sweep's `until`, or else
            0.02, which is two points.
        price: The cost of a million generated tokens in US dollars, or a dict of "input", "output" and "currency".
        title: The report's title.
        table: What a .csv or .parquet file holds: "summary", as by default, or "samples".
        server: The server that the request is for. By default there is one for each that can deploy it.
        by: A column of the dataset, or a list of them. Each category then gets its own figures and its own request.
        columns: More of the dataset's or the log's columns to show, beside the traces or in the table of samples.
        traces: False leaves the sample outputs out of an HTML report, and with them all of the problems' text.

    Example:
        thinklab.views.report.write_report({"first": run, "second": run}, "both.csv")
    """
    path = _checked_path(path)
    suffix = path.suffix.lower()
    if table not in ("summary", "samples"):
        raise InputError(f"table is 'summary' or 'samples', not {table!r}.", "table")
    if table == "samples" and suffix not in DATA_FORMATS:
        suffixes = " or ".join(DATA_FORMATS)
        raise InputError(f"A {suffix} report cannot hold every sample. End the name in {suffixes}.", "table")
    if title is not None and not isinstance(title, str):
        raise InputError(f"title is a text, not {title!r}.", "title")
    if not boolean("traces", traces) and table == "samples":
        raise InputError("A table of samples holds the problems' text. Leave out traces=False, or table=.", "traces")
    if tolerance is not None:
        check_tolerance(tolerance)
    options = ReportOptions(tolerance, checked_price(price), title, server, None if by in ([], ()) else by, columns)
    report = Report(runs, options, for_readers=suffix in DOCUMENT_FORMATS)

    if suffix in DATA_FORMATS:
        with _replacing(path) as file:
            DATA_FORMATS[suffix](report, table, file)
        return path
    document = build_document(report)
    for name, content in DOCUMENT_FORMATS[suffix](document if traces else document._replace(traces={}), path).items():
        with _replacing(name) as file:
            file.write(content)
    return path


def _checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path names the report's file, such as 'report.html', not {path!r}.", "path")
    path = Path(path).expanduser()
    suffix, known = path.suffix.lower(), [*DOCUMENT_FORMATS, *DATA_FORMATS]
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'report.html'}.", "path")
    if suffix not in known:
        raise InputError(f"Cannot tell the format of {path.name!r}. End it in one of {', '.join(known)}.", "path")
    if suffix == ".parquet" and path.parent.name == "shards" and is_run_folder(path.parent.parent):
        raise InputError(f"{path.parent} holds a run's own data. Write the report elsewhere.", "path")
    return path


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file to write, which replaces an earlier one only once it is whole."""
    target = path.resolve()  # A link keeps pointing at the report.
    temporary = target.with_name(f".thinklab-{secrets.token_hex(8)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. An earlier file is intact.", "path"
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
