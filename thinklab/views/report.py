"""Writes a report of one run or several, in the format that the path's suffix names."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from thinklab.analysis.cells import By
from thinklab.analysis.price import GivenPrice
from thinklab.analysis.study import StudyRuns
from thinklab.errors import InputError, ThinklabWarning
from thinklab.runs.manifest import is_run_folder
from thinklab.views.formats import data, latex, markdown, page, pdf
from thinklab.views.formats.content import Report
from thinklab.views.formats.study import StudyReport
from thinklab.views.overview import TOLERANCE

_DOCUMENTS: dict[str, Callable[[Report], bytes]] = {".html": page.render, ".pdf": pdf.render}
_WITH_FIGURES = {".md": markdown.render, ".tex": latex.render}
_DATA = {".csv": data.write_csv, ".parquet": data.write_parquet}
_SUFFIXES = (".html", ".md", ".pdf", ".tex", *_DATA)
_NO_GLYPH = re.compile(r"Glyph (\d+) .*missing from")
_ALIASES = {".htm": ".html", ".markdown": ".md"}


def write_report(
    runs: Any,
    path: str | os.PathLike[str],
    *,
    tolerance: float = TOLERANCE,
    price: GivenPrice = None,
    title: str | None = None,
    table: str = "summary",
    server: str | None = None,
    by: By = None,
    columns: By = None,
) -> Path:
    """Writes a report of one run, several or a study, and returns its path. Markdown gets a folder of figures.

    Args:
        runs: A run, a list of runs, a dict of them by the name to show, or a `tl.Study`.
        path: The file to write. Its suffix picks the format: .html, .md, .pdf, .tex, .csv or .parquet.
        tolerance: The accuracy that the recommended cell may lose. The default, 0.02, is two points.
        price: The cost of a million generated tokens, or a dict with the "input" and the "output" price.
        title: The report's title.
        table: What a .csv or .parquet file holds: "summary", as by default, or "samples".
        server: The server that the recommended request is for, as in `run.recommend`.
        by: A column of the dataset, or a list of them. Each category then gets its own figures and its own request.
        columns: More of the dataset's or the log's columns to show, beside the traces or in the table of samples.

    Example:
        thinklab.views.report.write_report({"first": run, "second": run}, "both.csv")
    """
    path, suffix = _checked(path)
    if table not in ("summary", "samples"):
        raise InputError(f"table is 'summary' or 'samples', not {table!r}.", "table")
    if table == "samples" and suffix not in _DATA:
        raise InputError(f"A {suffix} report cannot hold every sample. End the name in .csv or .parquet.", "table")
    kind = StudyReport if isinstance(runs, StudyRuns) else Report
    report = kind(runs, tolerance, price, title, server, by, columns)
    unused = ["title"] if title is not None and suffix == ".csv" else []
    unused += ["tolerance"] if tolerance != TOLERANCE and table == "samples" else []
    unused += ["server"] if server is not None and table == "samples" else []
    if columns and table != "samples" and suffix != ".html":
        unused.append("columns")
    if unused:
        message = f"The {table} table in a {suffix} file has no place for {' or '.join(unused)}."
        warnings.warn(message, ThinklabWarning, stacklevel=2)
    with _one_font_warning(), _staged(path) as create:
        if suffix in _DATA:
            _DATA[suffix](report, table, create(path))
        elif suffix in _WITH_FIGURES:
            with _plain_charts():
                text, figures = _WITH_FIGURES[suffix](report, _figure_folder(path, suffix))
            for name, figure in figures.items():
                create(path.parent / name).write(figure)
            create(path).write(text)
        else:
            with _plain_charts():
                create(path).write(_DOCUMENTS[suffix](report))
    return path


def _figure_folder(path: Path, suffix: str) -> str:
    """One that no other report of this format beside it has."""
    stem = path.stem if path.suffix == suffix else path.name
    if suffix == ".tex" and (readable := re.sub(r"[^A-Za-z0-9_-]", "-", stem)) != stem:  # LaTeX reads only these
        stem = f"{readable.strip('-') or 'study'}-{hashlib.sha256(os.fsencode(stem)).hexdigest()[:8]}"
    return f"{stem}_figures"


def _plain_charts() -> AbstractContextManager[None]:
    from thinklab.views.charts import theme  # Matplotlib is slow to load, and a table of data needs none.

    return theme.plain()


def _checked(path: Any) -> tuple[Path, str]:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path names the report's file, such as 'report.html', not {path!r}.", "path")
    path = Path(path).expanduser()
    suffix = _ALIASES.get(path.suffix.lower(), path.suffix.lower())
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'report.html'}.", "path")
    if suffix not in _SUFFIXES:
        raise InputError(f"Cannot tell the format of {path.name!r}. End it in one of {', '.join(_SUFFIXES)}.", "path")
    if suffix == ".parquet" and path.parent.name == "shards" and is_run_folder(path.parent.parent):
        raise InputError(f"{path.parent} holds a run's own data. Write the report elsewhere.", "path")
    return path, suffix


@contextmanager
def _one_font_warning() -> Iterator[None]:
    """In place of Matplotlib's warning for each character that no font has."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _NO_GLYPH.pattern)
        yield
    missing = set()
    for warning in caught:
        if match := _NO_GLYPH.match(str(warning.message)):
            missing.add(chr(int(match[1])))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    if missing:
        message = (
            f"No font at hand has {''.join(sorted(missing)[:8])!r}, so charts and PDF show boxes there. For Chinese, "
            "install a CJK font, such as Debian's fonts-noto-cjk."
        )
        warnings.warn(message, ThinklabWarning, stacklevel=4)


@contextmanager
def _staged(report: Path) -> Iterator[Callable[[Path], IO[bytes]]]:
    """Gives a way to create files, none of which replaces an earlier one until all are whole."""
    staged: list[tuple[IO[bytes], Path, Path]] = []

    def create(path: Path) -> IO[bytes]:
        path = path.resolve()  # A link keeps pointing at the report.
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".thinklab-{secrets.token_hex(8)}.tmp")
        staged.append((files.enter_context(temporary.open("xb")), temporary, path))
        return staged[-1][0]

    try:
        with ExitStack() as files:
            yield create
            for file, _, _ in staged:
                file.flush()
                os.fsync(file.fileno())
        for _, temporary, path in staged:
            with suppress(FileNotFoundError):
                temporary.chmod(path.stat().st_mode)
            temporary.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {report}: {error.strerror or error}. An earlier report there is intact. Fix that, or "
            "choose another path.",
            "path",
        ) from error
    finally:
        for _, temporary, _ in staged:
            temporary.unlink(missing_ok=True)
