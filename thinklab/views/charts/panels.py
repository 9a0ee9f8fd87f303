"""A study's figure: a panel for each dataset and one for the average, with one legend and one caption."""

from __future__ import annotations

import math
import re
import warnings
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from thinklab.analysis.study import AVERAGE, StudyRuns
from thinklab.errors import InputError, ThinklabWarning
from thinklab.views.charts import OVERLAID, style, theme, words
from thinklab.views.charts.kinds import check_options, draw_chart
from thinklab.views.charts.subject import Average, Drawn, Subject, listed, paint

WIDTH = 6.75  # Inches: the text of a two-column page.
_NARROWEST = 13.5  # A panel's width, in sizes of the axis labels' font.
_PAD = 3  # Points.


@dataclass(frozen=True)
class Panels:
    """What `Study.plot` was asked for."""

    width: float = WIDTH
    height: float | None = None
    columns: int | None = None
    average: bool = True
    sharey: bool = False
    style: str | None = None
    title: str | None = None
    legend: bool = True
    color: Any = None

    def __post_init__(self) -> None:
        theme.check_style(self.style)
        style.check_inches(width=self.width, height=self.height)
        if self.columns is not None and not (isinstance(self.columns, Integral) and self.columns >= 1):
            raise InputError(f"columns is the number of panels in a row, 1 or more, not {self.columns!r}.", "columns")
        for name in ("average", "sharey", "legend"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"In a study's figure {name} is True or False, not {getattr(self, name)!r}.", name)


def fill(figure: Figure, study: StudyRuns, kind: str, asked: Panels, options: dict[str, Any], warn: bool) -> None:
    if kind not in OVERLAID:
        raise InputError(f"A study's figure is of kind {listed(OVERLAID)}, not {kind!r}. study.runs has each run.")
    options = {"tolerance": None} | options
    check_options(kind, options, list(Panels.__dataclass_fields__))
    panels = _subjects(study, asked)
    averages = [subject for subject in panels.get(AVERAGE, []) if isinstance(subject, Average)]
    plotted = "difference" if kind == "difference" else "accuracy"
    if not sum(subject.summary_by(options.get("by"))[plotted].count() for subject in averages):
        panels.pop(AVERAGE, None)
    gaps = [*study.lacking(), *(note for each in averages for note in each.notes), *study.overlaps] * asked.average
    gaps += study.unequal_problems()
    paper, width = asked.style != theme.NOTEBOOK, 72 * asked.width
    with theme.themed(theme.PAPER if paper else theme.NOTEBOOK):
        size = theme.font_size("axes.labelsize")
        rows = math.ceil(len(panels) / (asked.columns or max(int(width / _NARROWEST / size), 1)))
        columns = min(asked.columns or math.ceil(len(panels) / rows), len(panels))
        height = rows * (min(max(0.62 * width / columns, 8 * size), 19 * size) + 3.4 * size) + 1.6 * size
        figure.set_size_inches(asked.width, asked.height or height / 72)
        figure.set_layout_engine("constrained", h_pad=_PAD / 72, w_pad=_PAD / 72)
        grid = figure.add_gridspec(rows, columns)
        axes = [figure.add_subplot(grid[divmod(index, columns)]) for index in range(len(panels))]
        drawn, headings, panel_size = [], [], min(theme.font_size("axes.titlesize"), 1.1 * size)
        for ax, (name, subjects) in zip(axes, panels.items(), strict=True):
            drawn.append(draw_chart(ax, subjects, kind, options))
            heading = "Average" if name == AVERAGE else name
            headings.append(style.fold_title(heading, width / columns - 4.5 * size, panel_size))
            ax.set_title(headings[-1], fontsize=panel_size, pad=size / 2)
        folds = [max(each.count("\n") for each in headings[at : at + columns]) for at in range(0, len(axes), columns)]
        folded = 1.2 * panel_size * sum(folds)
        _label_outer_axes(axes, columns, asked.sharey)

        entries = words.distinct(entry for each in drawn for entry in each.entries) if asked.legend else []
        notes = [] if paper else words.notes_of(*_said(panels, drawn), [*study.caveats(), *gaps])
        # A legend that fits takes the place of a missing panel.
        gap = (-len(panels) % columns) * width / columns - 2 * size
        in_gap = gap > 0 and words.keeps_names_whole(entries, gap)
        in_gap = in_gap and words.legend_height(entries, gap) < 72 * figure.get_figheight() / rows - size
        foot = words.notes_height(notes, width - 2 * _PAD)
        legend = 0 if in_gap else words.legend_height(entries, width - 2 * _PAD)
        title = style.fold_title(str(asked.title or ""), width - 2 * _PAD)
        head = words.text_height(title, theme.font_size("axes.titlesize"))
        whole = 72 * asked.height if asked.height else height + folded + head + legend + foot
        if (whole - folded - head - legend - foot) / rows < 6 * size or width / columns < 7 * size:
            raise InputError(
                f"{rows} × {columns} panels do not fit in {asked.width:g} × {whole / 72:.3g} inches. Give the figure "
                "more room, or leave out height= and columns=."
            )
        figure.set_figheight(whole / 72)
        below = (legend + foot) / whole
        figure.set_layout_engine("constrained", h_pad=_PAD / 72, w_pad=_PAD / 72, rect=(0, below, 1, 1 - below))
        if title:
            figure.suptitle(title, fontsize=theme.font_size("axes.titlesize"), fontweight=theme.rc("axes.titleweight"))
        if entries and in_gap:
            middle = ((len(panels) % columns / columns + 1) / 2, below + (1 - below - head / whole) / rows / 2)
            words.make_legend(figure, entries, gap, loc="center", bbox_to_anchor=middle)
        elif entries:
            words.make_legend(
                figure, entries, width - 2 * _PAD, loc="upper center", bbox_to_anchor=(0.5, below - _PAD / whole)
            )
        for index, (note, colour) in enumerate(notes):
            top = (words.notes_height(notes[index:], width - 2 * _PAD) - 4) / whole
            note = style.fold(note, width - 2 * _PAD, theme.note_size())
            figure.text(_PAD / width, top, note, va="top", fontsize=theme.note_size(), color=colour)
        style.keep_as_text(figure)
        style.lay_out(figure)
        for ax, each in zip(axes, drawn, strict=True):
            each.finish()
            style.keep_as_text(ax)
    findings, method = _said(panels, drawn)
    what = next((each.what for each in drawn if each.what), "No figures yet")
    models = " and ".join(filter(None, [", ".join(study.models[:-1]), study.models[-1]]))
    caption = words.caption_of(f"{what}, for {models}", *findings, method, *study.caveats(), *gaps)
    figure.caption = caption  # type: ignore[attr-defined]
    for caveat in [*study.warnings(), *gaps] if paper and warn else ():
        warnings.warn(caveat, ThinklabWarning, stacklevel=4)


def _subjects(study: StudyRuns, asked: Panels) -> dict[str, list[Subject]]:
    """By panel."""
    panels: dict[str, list[Subject]] = {dataset: [] for dataset in study.datasets}
    everyone: list[Subject] = []
    for model in study.models:
        own = {dataset: Subject(source, model) for dataset, source in study.sources_of(model).items()}
        if asked.average and 1 < len(own) == len(study.datasets):
            own[AVERAGE] = Average(study, model)
        for name, subject in own.items():
            subject.panel = name
            panels.setdefault(name, []).append(subject)
        everyone += own.values()
    paint(everyone, asked.color)
    started = [subject for subject in everyone if subject.started]
    for subject in everyone:
        subject.peers = started
    return panels


def _label_outer_axes(axes: list[Axes], columns: int, sharey: bool) -> None:
    """A label stays only where the panel beside or beneath it does not say the same."""
    labels = [(ax.get_xlabel(), ax.get_ylabel()) for ax in axes]
    limits = [end for ax in axes if ax.has_data() for end in ax.get_ylim()]
    for index, (ax, (x, y)) in enumerate(zip(axes, labels, strict=True)):
        if index + columns < len(axes) and labels[index + columns][0] == x:
            ax.set_xlabel("")
        if beside := index % columns and labels[index - 1][1] == y:
            ax.set_ylabel("")
        if sharey and ax.has_data():
            ax.set_ylim(min(limits), max(limits))
            ax.tick_params(labelleft=not beside)


def _said(panels: dict[str, list[Subject]], drawn: list[Drawn]) -> tuple[list[str], str]:
    """The findings and the method of all panels."""
    extents = {
        name: " or ".join(dict.fromkeys(subject.extent for subject in subjects if subject.started))
        for name, subjects in panels.items()
        if name != AVERAGE
    }
    if len(extents) > 1 == len(set(extents.values())):
        extents = {"Each dataset": extents.popitem()[1]}
    method = ["; ".join(f"{name} has {extent or 'no figures yet'}" for name, extent in extents.items()) + "."]
    method += ["In the average each dataset counts equally."] * (AVERAGE in panels)
    if shown := dict.fromkeys(text for each in drawn for text in each.shown):
        method.append(f"Shown: {', '.join(shown)}.")
    method += [sentence for each in drawn for sentence in re.split(r"(?<=\.) (?=[A-Z])", each.method.strip())]
    findings = list(dict.fromkeys(finding for each in drawn for finding in each.findings))
    return findings, " ".join(filter(None, dict.fromkeys(method)))
