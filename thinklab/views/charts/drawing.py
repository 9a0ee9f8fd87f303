"""From a request for a chart to finished axes, or a file."""

from __future__ import annotations

import inspect
import io
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from thinklab.errors import InputError
from thinklab.runs.notes import text_and_commands
from thinklab.views.charts import OVERLAID, confidence, curves, distributions, maps, style, votes
from thinklab.views.charts.subject import Drawn, NoFigures, Subject, listed, subjects_of, tell_apart

CHARTS: dict[str, Callable[..., Drawn]] = {
    chart.__name__: chart
    for chart in (
        *(curves.tokens, curves.budget, curves.difference, maps.heatmap),
        *(distributions.lengths, distributions.spread, distributions.outcomes, maps.problems, votes.votes),
        confidence.confidence,
    )
}
UNDATED: dict[str, dict[str, None]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


class _Chart(NamedTuple):
    kind: str
    options: dict[str, Any]
    subjects: list[Subject]
    artists: weakref.WeakSet


_ON_AXES: weakref.WeakKeyDictionary[Axes, _Chart] = weakref.WeakKeyDictionary()


def plot(runs: Any, kind: str, ax: Axes | None, title: str | None, options: dict[str, Any]) -> Axes:
    subjects = _checked(runs, kind, options)
    if ax is not None:
        if not isinstance(ax, Axes):
            raise InputError(f"ax is one matplotlib Axes, not a {type(ax).__name__}. From a grid, pass axes[0].")
        _draw(ax, _take_over(ax, kind, options) + subjects, kind, title, options)
        return ax
    import matplotlib.pyplot as plt

    figure = plt.figure(figsize=style.SIZE)
    try:
        return _fill(figure, subjects, kind, title, options)
    except BaseException:
        plt.close(figure)
        raise


def save(
    runs: Any,
    target: str | Path | IO[bytes],
    kind: str,
    format: str | None,
    dpi: float,
    title: str | None,
    options: dict[str, Any],
) -> None:
    path = Path(target).expanduser() if isinstance(target, str | os.PathLike) else None
    format = (format or (path.suffix[1:] if path else "png")).lower()
    if format not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"Cannot write a chart as {format!r}. End the file's name in .png, .svg or .pdf.")
    figure = Figure(figsize=style.SIZE)
    _fill(figure, _checked(runs, kind, options), kind, title, options)
    buffer = io.BytesIO()  # Drawn whole first, so that a failure leaves an older file as it was.
    extra: dict[str, Any] = {"metadata": UNDATED[format]} if format in UNDATED else {}
    fonttype = style.font_type([figure])
    with mpl.rc_context({"pdf.fonttype": fonttype, "ps.fonttype": fonttype, "svg.hashsalt": kind}):
        figure.savefig(buffer, format=format, dpi=dpi, facecolor="white", **extra)
    if path is None:
        target.write(buffer.getvalue())  # type: ignore[union-attr]
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(buffer.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write the chart to {path}: {error.strerror}. Choose another path.") from error


def _checked(runs: Any, kind: str, options: dict[str, Any]) -> list[Subject]:
    if not isinstance(kind, str) or kind not in CHARTS:
        raise InputError(f"There is no chart of kind {kind!r}. The kinds are {listed(CHARTS)}.")
    known = list(inspect.signature(CHARTS[kind]).parameters)[2:]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"The {kind!r} chart has no option {listed(unknown)}. It takes {listed([*known, 'title'])}.")
    if options.get("xscale") not in (None, "log", "linear"):
        raise InputError(f"xscale is 'log' or 'linear', not {options['xscale']!r}.")
    subjects = subjects_of(runs)
    if len(subjects) > 1 and kind not in OVERLAID:
        raise InputError(f"The {kind!r} chart shows one run. Draw one for each, or overlay them in {listed(OVERLAID)}.")
    return subjects


def _take_over(ax: Axes, kind: str, options: dict[str, Any]) -> list[Subject]:
    """Remove an earlier chart, and return its runs, so that all can be drawn with one legend and one caption."""
    earlier = _ON_AXES.get(ax)
    ours = [artist for artist in ax.get_children() if earlier and artist in earlier.artists]
    if earlier is None or not ours:
        return []
    if kind not in OVERLAID or (kind, options) != (earlier.kind, earlier.options):
        raise InputError(
            f"These axes hold a {earlier.kind!r} chart. Another run can join a chart of {listed(OVERLAID)} with the "
            "same kind and options; for anything else, pass new axes or call ax.clear()."
        )
    for artist in ours:
        artist.remove()
    ax.set_xscale("linear")
    ax.relim()
    ax.autoscale()
    return earlier.subjects


def _fill(figure: Figure, subjects: list[Subject], kind: str, title: str | None, options: dict[str, Any]) -> Axes:
    """Draw on a figure of our own, which grows so that the words take nothing from the axes."""
    ax = figure.add_subplot()
    figure.set_layout_engine("constrained", h_pad=0.07, w_pad=0.07)
    figure.draw_without_rendering()  # Lays out the axes, whose size decides what labels fit.
    figure.set_figheight(_draw(ax, subjects, kind, title, options))
    return ax


def _draw(ax: Axes, subjects: list[Subject], kind: str, title: str | None, options: dict[str, Any]) -> float:
    """Draw the chart and its words, and return the height in inches that a figure of them needs."""
    tell_apart(subjects)
    before = set(ax.get_children())
    started = [subject for subject in subjects if subject.grid.scored.any()]
    try:
        if not started:
            raise NoFigures
        drawn = CHARTS[kind](ax, started if kind in OVERLAID else started[0], **options)
    except NoFigures:
        drawn = Drawn()
        style.frame(ax, "", "", grid=False)
        ax.set(xticks=[], yticks=[])
        said = "No figures yet" if any(subject.grid.cells for subject in subjects) else "No samples yet"
        ax.text(0.5, 0.5, said, transform=ax.transAxes, ha="center", va="center", color=style.MUTED)

    said_by: dict[str, list[str]] = {}
    for subject in subjects:
        for caveat in subject.source.caveats(subject.grid):
            said_by.setdefault(caveat, []).append(subject.name)
    # Which cells are shown is said in the subtitle, or here if there is none.
    method = " ".join([*([f"Shown: {', '.join(drawn.shown)}."] if title == "" and drawn.shown else []), drawn.method])
    notes = [(finding, style.INK) for finding in drawn.findings]
    notes += [(method.strip(), style.MUTED)] if method.strip() else []
    for caveat, names in said_by.items():
        text, commands = text_and_commands(caveat if len(names) == len(subjects) else f"{', '.join(names)}: {caveat}")
        notes += [(line, style.WARNING) for line in (text, *commands)]

    extents = dict.fromkeys(subject.extent for subject in started)
    subtitle = "" if title == "" else " · ".join([*(["; ".join(extents)] if extents else []), *drawn.shown])
    height = style.caption(ax, _heading(subjects) if title is None else str(title), subtitle, drawn.entries, notes)
    ours = [artist for artist in ax.get_children() if artist not in before]
    for artist in (*ours, ax.yaxis):
        style.keep_as_text(artist)
    _ON_AXES[ax] = _Chart(kind, options, subjects, weakref.WeakSet(ours))
    return style.SIZE[1] * drawn.height + height


def _heading(subjects: list[Subject]) -> str:
    headings = {subject.heading for subject in subjects}
    if len(headings) == 1:
        return headings.pop()
    datasets = {subject.source.settings.dataset.name or None for subject in subjects}
    dataset = datasets.pop() if len(datasets) == 1 else None
    return f"{len(subjects)} runs" + (f" on {dataset}" if dataset else "")
