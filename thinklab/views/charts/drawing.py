"""From a request for a chart to finished axes, or a file."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from thinklab.analysis.study import StudyRuns
from thinklab.errors import InputError
from thinklab.runs.notes import without_remedy
from thinklab.views.charts import OVERLAID, panels, style, theme, words
from thinklab.views.charts.kinds import check_options, draw_chart
from thinklab.views.charts.subject import Drawn, Subject, listed, paint, relabel, subjects_of, tell_apart

UNDATED: dict[str, dict[str, None]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_SIZES = {theme.NOTEBOOK: (6.4, 3.9), theme.PAPER: (3.3, 2.1)}  # Inches, before the legend and the notes.
_SMALL = (190, 145)  # Points. A place in a figure that is narrower or lower than this has no room for notes.
_TINY = 130  # Nor, below this, for a legend of its own.


@dataclass(frozen=True)
class Dress:
    """The options that every kind of chart takes."""

    title: str | None = None
    style: str | None = None
    legend: bool | str | None = None
    width: float | None = None
    height: float | None = None

    def __post_init__(self) -> None:
        theme.check_style(self.style)
        words.check_legend(self.legend)
        style.check_inches(width=self.width, height=self.height)


class _Chart(NamedTuple):
    kind: str
    options: dict[str, Any]
    subjects: list[Subject]
    artists: weakref.WeakSet


_ON_AXES: weakref.WeakKeyDictionary[Axes, _Chart] = weakref.WeakKeyDictionary()


def plot(runs: Any, kind: str, ax: Axes | None, options: dict[str, Any]) -> Axes:
    if isinstance(runs, StudyRuns):
        raise InputError("A study has a figure of several panels: call study.plot().", "runs")
    subjects, dress, options = _checked(runs, kind, options)
    if ax is None:
        with _new_figure() as figure:
            return _fill(figure, subjects, kind, dress, options)
    if not isinstance(ax, Axes):
        raise InputError(f"ax is one matplotlib Axes, not a {type(ax).__name__}. From a grid, pass axes[0].")
    if dress.width or dress.height:
        raise InputError("width= and height= are for a new figure. With ax=, size the figure that holds it.")
    subjects = _take_over(ax, kind, options) + subjects
    cell = style.cell_size(ax)
    if dress.legend is None and min(cell) < _TINY and style.is_constrained(ax):
        dress = replace(dress, legend=words.FIGURE)
    small = dress.style is None and (cell[0] < _SMALL[0] or cell[1] < _SMALL[1])
    with theme.themed(theme.PAPER if small else dress.style or theme.NOTEBOOK):
        _draw(ax, subjects, kind, replace(dress, style=theme.PAPER) if small else dress, options, cell[1])
    if small:
        words.warn_of_unwritten(_caveats(subjects))
    return ax


def plot_study(study: StudyRuns, kind: str, options: dict[str, Any]) -> Figure:
    asked, options = _split(panels.Panels, options)
    with _new_figure() as figure:
        panels.fill(figure, study, kind, asked, options, warn=True)
    return figure


def save(
    runs: Any, target: str | Path | IO[bytes], kind: str, format: str | None, dpi: float, options: dict[str, Any]
) -> str:
    path = Path(target).expanduser() if isinstance(target, str | os.PathLike) else None
    format = (format or (path.suffix[1:] if path else "png")).lower()
    if format not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"Cannot write a chart as {format!r}. End the file's name in .png, .svg or .pdf.")
    figure = Figure()
    captioned: Any = figure
    if isinstance(runs, StudyRuns):
        panels.fill(figure, runs, kind, *_split(panels.Panels, options), warn=False)
    else:
        subjects, dress, options = _checked(runs, kind, options)
        captioned = _fill(figure, subjects, kind, dress, options)
    buffer = io.BytesIO()  # Drawn whole first, so that a failure leaves an older file as it was.
    extra: dict[str, Any] = {"metadata": UNDATED[format]} if format in UNDATED else {}
    fonttype = style.font_type([figure])
    with mpl.rc_context({"pdf.fonttype": fonttype, "ps.fonttype": fonttype, "svg.hashsalt": kind}):
        figure.savefig(buffer, format=format, dpi=dpi, **extra)
    if path is None:
        target.write(buffer.getvalue())  # type: ignore[union-attr]
        return captioned.caption
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(buffer.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write the chart to {path}: {error.strerror}. Choose another path.") from error
    return captioned.caption


@contextmanager
def _new_figure() -> Iterator[Figure]:
    import matplotlib.pyplot as plt

    figure = plt.figure()
    try:
        yield figure
    except BaseException:
        plt.close(figure)
        raise


def _split(cls: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A dataclass of the options that it has fields for, and the other options."""
    names = {each.name for each in fields(cls)}
    own = {name: value for name, value in options.items() if name in names and value is not None}
    return cls(**own), {name: value for name, value in options.items() if name not in names}


def _checked(runs: Any, kind: str, options: dict[str, Any]) -> tuple[list[Subject], Dress, dict[str, Any]]:
    dress, options = _split(Dress, options)
    color, label = options.pop("color", None), options.pop("label", None)
    check_options(kind, options, [*(each.name for each in fields(Dress)), "color", "label"])
    subjects = subjects_of(runs)
    if len(subjects) > 1 and kind not in OVERLAID:
        raise InputError(f"The {kind!r} chart shows one run. Draw one for each, or overlay them in {listed(OVERLAID)}.")
    if label is not None and kind not in OVERLAID:
        raise InputError(f"label= names a run's curves, and the {kind!r} chart has none. Use title=.", "label")
    relabel(subjects, label)
    tell_apart(subjects)
    paint(subjects, color)
    return subjects, dress, options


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


def _fill(figure: Figure, subjects: list[Subject], kind: str, dress: Dress, options: dict[str, Any]) -> Axes:
    """Draw on a figure of our own, which grows so that the words take nothing from the axes."""
    name = dress.style or theme.NOTEBOOK
    theirs = theme.is_set("figure.figsize")
    usual = theme.rc("figure.figsize") if theirs else _SIZES[name]
    width = dress.width or usual[0]
    height = dress.height or (usual[1] if theirs else max(usual[1] * min(width / usual[0], 1.4), 1.7))
    figure.set_size_inches(width, height)
    with theme.themed(name):
        ax = figure.add_subplot()
        pad = 0.07 if name == theme.NOTEBOOK else 0.04
        figure.set_layout_engine("constrained", h_pad=pad, w_pad=pad)
        ax.set_position((0.12, 0.14, 0.86, 0.84))  # About where the layout will put them.
        ax.set_in_layout(True)
        drawn, around = _draw(ax, subjects, kind, dress, options, 72 * (dress.height or float("inf")))
    if not dress.height:
        usual_axes = max(height * drawn.height, min(height, 1.9))  # which the y label needs
        around += drawn.depth
        figure.set_figheight(max(height, around + min(0.6 * height, 1.5)) if theirs else usual_axes + around)
    return ax


def _draw(
    ax: Axes, subjects: list[Subject], kind: str, dress: Dress, options: dict[str, Any], room: float
) -> tuple[Drawn, float]:
    """Draw the chart and its words in a place `room` points high. Also returns the inches that the words take."""
    tell_apart(subjects)
    before = set(ax.get_children())
    drawn = draw_chart(ax, subjects, kind, options)
    style.keep_as_text(ax.yaxis)
    style.lay_out(ax.figure)
    drawn.finish()
    caveats, heading = _caveats(subjects), _heading(subjects)
    extent = "; ".join(dict.fromkeys(subject.extent for subject in subjects if subject.started))
    shown = f"Shown: {', '.join(drawn.shown)}." if drawn.shown else ""
    legend = True if dress.legend is None else dress.legend
    entries = drawn.entries if legend else []
    if dress.style == theme.PAPER:
        said = words.Words(str(dress.title or ""), "", entries, [])
    elif dress.title == "":  # Which cells are shown is said in the subtitle, or in the notes if there is none.
        brief = map(without_remedy, caveats)  # the page around it has the room for advice
        said = words.Words("", "", entries, words.notes_of(drawn.findings, f"{shown} {drawn.method.strip()}", brief))
    else:
        title, subtitle = heading if dress.title is None else str(dress.title), filter(None, [extent, *drawn.shown])
        said = words.Words(title, " · ".join(subtitle), entries, words.notes_of(drawn.findings, drawn.method, caveats))
    around = replace(said, entries=entries if legend is True else []).height(style.room(ax)[0])
    if said.notes and dress.style is None and style.is_squeezed(ax) and around + 45 > min(0.75 * room, room - 60):
        said = said.without_notes()
        words.warn_of_unwritten(caveats)
    said.write(ax, legend)
    if legend == words.FIGURE:
        words.share_legend(ax, entries)
        around += words.legend_height(entries, style.room(ax)[0])

    ours = [artist for artist in ax.get_children() if artist not in before]
    for artist in (*ours, ax.xaxis.label, ax.yaxis):
        style.keep_as_text(artist)
    _ON_AXES[ax] = _Chart(kind, options, subjects, weakref.WeakSet(ours))
    what = (drawn.what or "No figures yet") + f", for {heading}" * bool(heading) + f" ({extent})" * bool(extent)
    ax.caption = words.caption_of(what, shown, *drawn.findings, drawn.method, *caveats)  # type: ignore[attr-defined]
    return drawn, around / 72


def _caveats(subjects: list[Subject]) -> list[str]:
    said_by: dict[str, list[str]] = {}
    for subject in subjects:
        for caveat in subject.source.caveats(subject.grid):
            said_by.setdefault(caveat, []).append(subject.name)
    return [text if len(names) == len(subjects) else f"{', '.join(names)}: {text}" for text, names in said_by.items()]


def _heading(subjects: list[Subject]) -> str:
    headings = {subject.heading for subject in subjects}
    if len(headings) == 1:
        return headings.pop()
    datasets = {subject.source.settings.dataset.name or None for subject in subjects}
    dataset = datasets.pop() if len(datasets) == 1 else None
    return f"{len(subjects)} runs" + (f" on {dataset}" if dataset else "")
