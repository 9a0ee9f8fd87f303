"""Sets titles, legend, notes and caption around one chart, or around a study's panels. Lengths are in points."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import ScaledTranslation

from thinklab.analysis.cells import By
from thinklab.analysis.study import AVERAGE, StudyRuns, macro_average
from thinklab.errors import InputError
from thinklab.notes import Note, warn
from thinklab.views.charts.chart import Chart, PlottedRun, as_list, attributed, listed, tidy
from thinklab.views.charts.kinds import OVERLAID, ChartOptions, StudyOptions, draw_kind
from thinklab.views.charts.style import (
    NOTEBOOK,
    PAPER,
    caveat_colour,
    font_size,
    muted,
    note_size,
    rc,
    set_by_user,
    styled,
)
from thinklab.views.charts.text import HINTING, add_legend, keep_literal, label_points, width_of, wrapped, wrapped_title
from thinklab.views.markup import given_names, names_by_text, numbered, plain_names, sentences

_MARGINS = np.array([4.5, 3.8])  # what ticks and axis labels take from a panel's width and height, in font sizes
_NARROWEST_PANEL = 13.5  # of a study, in font sizes
_SMALL_PANEL = 110  # Axes that are narrower or lower have no room for large type, or for a legend of their own.
_PAD = 3
_SHORT_LABELS = {
    "Tokens used (mean)": "Mean tokens",
    "Thinking budget (tokens)": "Budget",
    "Difference (points)": "Points",
}


# One chart


def fill_figure(figure: Figure, runs: Any, kind: str, options: dict[str, Any]) -> Axes:
    """Draws on an empty figure. Unless it was given a height, that grows to hold the text around the axes."""
    general, options = ChartOptions.split(kind, options)
    grows = general.height is None and not set_by_user("figure.figsize")
    with styled(general.style):
        usual_width, height = rc("figure.figsize")
        width = general.width or usual_width
        if grows:
            height = max(height * min(width / usual_width, 1.4), 1.7)
        figure.set_size_inches(width, general.height or height)
        figure.set_layout_engine("constrained")
        plotted, wants_notes = _plotted(runs, kind, options, general), general.style != PAPER
        return _draw(figure.add_subplot(), plotted, kind, options, general, grows=grows, wants_notes=wants_notes)


def draw_on_axes(ax: Axes, runs: Any, kind: str, options: dict[str, Any]) -> Axes:
    """Draws on the user's axes. An earlier chart there is drawn again with these runs, under one legend."""
    if not isinstance(ax, Axes):
        raise InputError(f"ax is one matplotlib Axes, not a {type(ax).__name__}. From a grid, pass axes[0].", "ax")
    wants_notes = options.get("style") != PAPER
    if _is_constrained(ax) and _room(ax).min() < _SMALL_PANEL:
        options = {"legend": "figure", "style": PAPER} | options
    general, options = ChartOptions.split(kind, options)
    if general.width or general.height:
        raise InputError("width= and height= are for a new figure. With ax=, size the figure that holds it.", "ax")
    plotted = _plotted(runs, kind, options, general)
    earlier_runs, earlier_request, drawn = getattr(ax, "_thinklab_chart", ([], None, ()))
    if artists := set(ax.get_children()).intersection(drawn):  # none, if the axes were cleared since
        if kind not in OVERLAID or (kind, options) != earlier_request:
            message = f"These axes hold a chart, and only one of {listed(OVERLAID)} with the same options can join it."
            raise InputError(f"{message} Pass new axes, or call ax.clear().", "ax")
        for artist in artists:
            artist.remove()
        ax.set_xscale("linear")
        ax.relim()
        ax.autoscale()
        plotted = earlier_runs + plotted
    with styled(general.style):
        return _draw(ax, plotted, kind, options, general, grows=False, wants_notes=wants_notes)


def _plotted(runs: Any, kind: str, options: dict[str, Any], general: ChartOptions) -> list[PlottedRun]:
    pairs = given_names(runs)
    plotted = [PlottedRun.of(run, options.get("by"), name) for name, run in pairs]
    own_names = plain_names([(run.name, run.scores.settings) for run in plotted])
    for run, name, (given, _) in zip(plotted, own_names, pairs, strict=True):
        run.name = name if given is None else given
    if not plotted:
        raise InputError("There is no run to plot. Pass a run, or a list of runs.", "runs")
    if len(plotted) > 1 and kind not in OVERLAID:
        raise InputError(f"The {kind!r} chart shows one run. Several can share one of {listed(OVERLAID)}.", "runs")
    if general.label is not None:
        if kind not in OVERLAID or len(as_list(general.label)) != len(plotted):
            raise InputError(f"label= takes a text for each run, in a chart of {listed(OVERLAID)}.", "label")
        for run, label in zip(plotted, as_list(general.label), strict=True):
            run.name, run.labelled = str(label), True
    plotted = _named_apart(plotted)
    general.assign_colours(plotted)
    return plotted


def _named_apart(runs: list[PlottedRun]) -> list[PlottedRun]:
    return [replace(run, name=name) for run, name in zip(runs, numbered(run.name for run in runs), strict=True)]


def _draw(
    ax: Axes,
    runs: list[PlottedRun],
    kind: str,
    options: dict[str, Any],
    general: ChartOptions,
    *,
    grows: bool,
    wants_notes: bool,
) -> Axes:
    figure, users_artists, runs = _root(ax), set(ax.get_children()), _named_apart(runs)
    chart = Chart(ax, runs, *_room(ax))
    chart.states_advice = general.advice
    draw_kind(chart, kind, options)
    _name_axes(chart)
    _lay_out(figure)
    chart.width = _size(ax)[0]

    heading, caveats = _heading(runs), _caveats(runs)
    extent = "; ".join(dict.fromkeys(run.extent for run in chart.runs))
    description = f"{chart.description}, for {heading}" if heading else chart.description
    method = [*_shown(chart.selection), *chart.method]
    caption = [f"{description} ({extent})" if extent else description, *chart.findings, *method, *caveats]
    ax.caption = sentences(caption)  # type: ignore[attr-defined]

    notes = []
    if general.style == NOTEBOOK:
        notes = _notes(chart.findings, [extent, *method], caveats, chart.width)
    if not grows and 1.2 * note_size() * sum(text.count("\n") + 1 for text, _ in notes) > 0.3 * chart.height:
        notes = []
    if caveats and wants_notes and not notes:
        text = f"These axes have no room for the run's caveats, which are in ax.caption: {sentences(caveats)}"
        warn(Note("hidden_caveats", text, "Enlarge the figure, or pass style='paper' and print the caption."))
    title = heading if notes and general.title is None else general.title
    if title:
        keep_literal(ax.set_title(wrapped_title(str(title), chart.width)))
    above = _write_legend(chart, general.legend)
    for index, (text, colour) in enumerate(notes):
        place: dict[str, Any] = {"xycoords": ("axes fraction", above), "textcoords": "offset points", "va": "top"}
        place |= {"xytext": (0, -3 if index else -7), "annotation_clip": False}
        above = ax.annotate(text, (0, 0), size=note_size(), color=colour, **place)
        keep_literal(above)

    whole = ax.get_tightbbox(for_layout_only=True)
    around = _points(figure, whole.height if whole else 0) - _size(ax)[1]
    if grows:
        figure.set_figheight(round((chart.height + around) / 72 + 2 * rc("figure.constrained_layout.h_pad"), 3))
    else:
        _lay_out(figure)
        chart.height = min(chart.height, _size(ax)[1])
    _name_axes(chart)
    label_points(ax, chart.point_labels, chart.width, chart.height)
    ours = set(ax.get_children()) - users_artists
    for artist in ours:
        keep_literal(artist)
    ax._thinklab_chart = runs, (kind, options), ours  # type: ignore[attr-defined]
    return ax


def _write_legend(chart: Chart, where: bool | str) -> Artist:
    """Returns what now lies lowest under the axes."""
    ax, figure = chart.ax, _root(chart.ax)
    if not chart.legend or not where:
        return ax.xaxis.label
    if where is True:
        labels, size = ax.xaxis.get_tightbbox(), font_size("legend.fontsize")
        depth = _points(figure, ax.bbox.y0 - labels.y0 if labels else 0) + 0.7 * size
        under = ax.transAxes + ScaledTranslation(0, -depth / 72, figure.dpi_scale_trans)
        place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": under}
        return add_legend(ax, chart.legend, chart.width / HINTING, **place)
    if where == "figure":  # One legend at the figure's foot holds the entries of all panels so far.
        for earlier in [legend for legend in ax.figure.legends if legend.get_gid() == "thinklab"]:
            earlier.remove()
        ax._thinklab_legend = chart.legend  # type: ignore[attr-defined]
        panels = [panel for panel in [*ax.figure.axes, ax] if panel.has_data()]  # An inset is not among them.
        entries = [entry for panel in panels for entry in getattr(panel, "_thinklab_legend", [])]
        width = _points(figure, ax.figure.bbox.width) - _PAD
        add_legend(ax.figure, entries, width, loc="outside lower center", borderaxespad=0.3).set_gid("thinklab")
    else:
        add_legend(ax, chart.legend, chart.width, loc=where, ncols=1, borderpad=0.3, borderaxespad=0.3)
    return ax.xaxis.label


def _room(ax: Axes) -> np.ndarray:
    """About the size that the axes will have, once a layout has given them their share of the figure."""
    spec, size = ax.get_subplotspec(), font_size("axes.labelsize")
    if spec is None or not _is_constrained(ax):
        return _size(ax)
    spec = spec.get_topmost_subplotspec()
    grid = spec.get_gridspec()
    widths, heights = np.array(grid.get_width_ratios()), np.array(grid.get_height_ratios())
    shares = widths[spec.colspan].sum() / widths.sum(), heights[spec.rowspan].sum() / heights.sum()
    return np.maximum(_points(_root(ax), ax.figure.bbox.size) * shares - _MARGINS * size, size)


def _heading(runs: list[PlottedRun]) -> str:
    """The model and the dataset, as far as the runs have them in common."""
    models = {run.scores.settings.model.name for run in runs}
    datasets = {run.scores.settings.dataset.name for run in runs}
    model = models.pop() if len(models) == 1 else f"{len(models)} models"
    dataset = datasets.pop() if len(datasets) == 1 else f"{len(datasets)} datasets"
    if model == dataset == "demo":
        return "demo model on demo data"
    return " on ".join(str(name) for name in (model, dataset) if name)


def _caveats(runs: list[PlottedRun]) -> list[str]:
    """Each once, without its remedy, and with whose it is unless it is everyone's."""
    owners = names_by_text((run.name, caveat.text) for run in runs for caveat in run.scores.caveats)
    return [text if len(names) == len(runs) else f"{', '.join(names)}: {text}" for text, names in owners.items()]


# A study


def fill_study_figure(figure: Figure, study: StudyRuns, kind: str, options: dict[str, Any]) -> list[Note]:
    """Draws on an empty figure, and gives it a `caption`. Returns the warnings that only the caption shows."""
    if kind not in OVERLAID:
        message = f"A study's figure is of kind {listed(OVERLAID)}, not {kind!r}. study.runs has each run."
        raise InputError(message, "kind")
    general, options = StudyOptions.split(kind, {"tolerance": None} | options)
    runs, gaps = _study_runs(study, options.get("by"), general.average)
    general.assign_colours(runs)
    panels = list(study.datasets)
    if any(run.is_average and run.cells["difference" if kind == "difference" else "accuracy"].count() for run in runs):
        panels.append(AVERAGE)

    with styled(general.style):
        width, size = 72 * general.width, font_size("axes.labelsize")
        rows = math.ceil(len(panels) / (general.columns or max(int(width / _NARROWEST_PANEL / size), 1)))
        columns = min(general.columns or math.ceil(len(panels) / rows), len(panels))
        room = max(width / columns - 3.8 * size, size), min(max(0.62 * width / columns, 8 * size), 19 * size)
        grid = figure.add_gridspec(rows, columns)
        charts = [
            Chart(figure.add_subplot(grid[index]), runs, *room, panel, general.advice)
            for index, panel in enumerate(panels)
        ]
        for chart in charts:
            draw_kind(chart, kind, options)
        _label_panels(charts, columns, general.sharey)

        findings = list(dict.fromkeys(finding for chart in charts for finding in chart.findings))
        method, caveats = _study_method(charts), [note.text for note in (*study.caveats(), *gaps)]
        notes = _notes(findings, method, caveats, width - 2 * _PAD) if general.style == NOTEBOOK else []
        _arrange(figure, charts, rows, columns, general, notes)
        for chart in charts:
            label_points(chart.ax, chart.point_labels, *_size(chart.ax))
        keep_literal(figure)

    description = next((chart.description for chart in charts if chart.ax.has_data()), charts[0].description)
    caption = [f"{description}, for {', '.join(study.models)}", *findings, *method, *caveats]
    figure.caption = sentences(caption)  # type: ignore[attr-defined]
    return [] if notes else [*study.warnings(), *gaps]


def _study_runs(study: StudyRuns, by: By, average: bool) -> tuple[list[PlottedRun], list[Note]]:
    """With notes on what keeps the panels from being compared."""
    plotted, gaps = [], [*study.lacking(), *study.overlaps] if average else []
    for model in study.models:
        runs = [PlottedRun.of(scores, by, model, dataset) for dataset, scores in study.scores_of(model).items()]
        plotted += runs
        if average and 1 < len(runs) == len(study.datasets):
            summary, notes = macro_average(study, model, by or None)
            scores, is_ragged = runs[0].scores, any(run.is_ragged for run in runs)
            plotted.append(PlottedRun(model, scores, tidy(summary, scores), is_ragged, AVERAGE, is_average=True))
            gaps += notes
    return plotted, [*gaps, *study.unequal_problems()]


def _label_panels(charts: list[Chart], columns: int, sharey: bool) -> None:
    """An axis keeps its label only where the panel beside or beneath it does not say the same."""
    xlabels, ylabels = [chart.xlabel for chart in charts], [chart.ylabel for chart in charts]
    limits = [end for chart in charts if chart.ax.has_data() for end in chart.ax.get_ylim()]
    size = min(font_size("axes.titlesize"), 1.1 * font_size("axes.labelsize"))
    for index, chart in enumerate(charts):
        if index + columns < len(charts) and xlabels[index + columns] == xlabels[index]:
            chart.xlabel = ""
        if index % columns > 0 and ylabels[index - 1] == ylabels[index]:
            chart.ylabel = ""
        if sharey and chart.ax.has_data():
            chart.ax.set_ylim(min(limits), max(limits))
            chart.ax.tick_params(labelleft=bool(chart.ylabel))
        _name_axes(chart)
        title = wrapped_title("Average" if chart.panel == AVERAGE else chart.panel, chart.width)
        chart.ax.set_title(title, size=size, pad=size / 2)


def _arrange(
    figure: Figure, charts: list[Chart], rows: int, columns: int, general: StudyOptions, notes: list[tuple[str, str]]
) -> None:
    """Stacks the notes, the legend, the panels and the title from the bottom up, and sizes the figure."""
    width, size, inches, foot = 72 * general.width, font_size("axes.labelsize"), figure.dpi_scale_trans, 0.0
    for text, colour in reversed(notes):
        look: dict[str, Any] = {"size": note_size(), "color": colour, "va": "bottom", "transform": inches}
        note = figure.text(_PAD / 72, (foot + _PAD) / 72, text, **look)
        keep_literal(note)
        foot += _points(figure, note.get_window_extent().height) + _PAD
    entries = [entry for chart in charts for entry in chart.legend]
    if entries and general.legend:
        place: dict[str, Any] = {"bbox_to_anchor": (general.width / 2, (foot + size) / 72), "bbox_transform": inches}
        legend = add_legend(figure, entries, width - 2 * _PAD, loc="lower center", **place)
        foot += _points(figure, legend.get_window_extent().height) + size + _PAD

    title_lines: float = rows * max(chart.ax.get_title(rc("axes.titlelocation")).count("\n") for chart in charts)
    if general.title:
        title = wrapped_title(str(general.title), width - 2 * _PAD)
        figure.suptitle(title, size=font_size("axes.titlesize"), weight=rc("axes.titleweight"))
        title_lines += title.count("\n") + 1.3
    around = foot + 1.2 * font_size("axes.titlesize") * title_lines
    height = 72 * general.height if general.height else rows * (charts[0].height + 3.4 * size) + 1.6 * size + around
    if (height - around) / rows < 6 * size or width / columns < 7 * size:
        message = f"{rows} × {columns} panels do not fit in {general.width:g} × {height / 72:.3g} inches."
        raise InputError(f"{message} Give the figure more room, or leave out height= and columns=.", "width")
    figure.set_size_inches(general.width, height / 72)
    figure.set_layout_engine("constrained", rect=(0, foot / height, 1, 1 - foot / height))
    keep_literal(figure)
    _lay_out(figure)


def _study_method(charts: list[Chart]) -> list[str]:
    """The sentences of all panels, each once."""
    method = []
    for chart in charts:
        if extents := {run: run.extent for run in chart.runs if run.panel == chart.panel and not run.is_average}:
            method.append(f"{chart.panel} has {attributed(extents)}")
    if charts[-1].panel == AVERAGE:
        method.append("In the average each dataset counts equally")
    method += _shown([text for chart in charts for text in chart.selection])
    return list(dict.fromkeys([*method, *(sentence for chart in charts for sentence in chart.method)]))


# For both


def _shown(selection: list[str]) -> list[str]:
    return [f"Shown: {', '.join(dict.fromkeys(selection))}"] if selection else []


def _notes(findings: list[str], method: list[str], caveats: list[str], width: float) -> list[tuple[str, str]]:
    """The paragraphs under a chart, each with its colour."""
    notes = [(finding, rc("text.color")) for finding in findings]
    notes.append((sentences(method), muted()))
    notes += [(caveat, caveat_colour()) for caveat in caveats]
    return [(wrapped(text, width, note_size()), colour) for text, colour in notes if text]


def _name_axes(chart: Chart) -> None:
    """A label may reach a little beyond its axis before it wraps."""
    size = font_size("axes.labelsize")
    for axis, label, length in (
        (chart.ax.xaxis, chart.xlabel, chart.width),
        (chart.ax.yaxis, chart.ylabel, chart.height),
    ):
        if length + size < width_of(label, size):
            label = _SHORT_LABELS.get(label, label)
        axis.label.set_text(wrapped(label, max(length + 2 * size, 8 * size), size))
        keep_literal(axis)


def _lay_out(figure: Figure) -> None:
    """Gives the axes of a constrained figure their size now, and not only when it is drawn."""
    if isinstance(engine := figure.get_layout_engine(), ConstrainedLayoutEngine):
        engine.execute(figure)


def _is_constrained(ax: Axes) -> bool:
    return isinstance(_root(ax).get_layout_engine(), ConstrainedLayoutEngine)


def _root(ax: Axes) -> Figure:
    """The whole figure, also for axes in a subfigure."""
    return ax.figure.canvas.figure


def _size(ax: Axes) -> np.ndarray:
    return _points(_root(ax), ax.bbox.size)


def _points(figure: Figure, pixels: Any) -> Any:
    return pixels * 72 / figure.dpi
