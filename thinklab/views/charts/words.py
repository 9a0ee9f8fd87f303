"""The words around a chart: its titles, its legend, and the notes that a paper takes as a caption."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.transforms import ScaledTranslation

from thinklab.errors import InputError, ThinklabWarning
from thinklab.runs.notes import text_and_commands, without_remedy
from thinklab.views.charts import style, theme

Entries = Sequence[tuple[Any, str]]  # A legend's handles and labels.
Notes = list[tuple[str, str]]  # Texts and their colours.
FIGURE = "figure"
_SHARED_LEGEND = "thinklab-legend"


@dataclass(frozen=True)
class Words:
    title: str
    subtitle: str
    entries: Entries
    notes: Notes

    def height(self, width: float) -> float:
        """In points, around axes of this width."""
        height = text_height(style.fold_title(self.title, width), theme.font_size("axes.titlesize"))
        height += text_height(style.fold(self.subtitle, width, _small()), _small())
        return height + legend_height(self.entries, width) + notes_height(self.notes, width)

    def write(self, ax: Axes, legend: Any) -> None:
        """Titles go above the axes, and by default the legend and the notes below, where they hide no data."""
        width, size = style.room(ax)[0], theme.font_size("axes.titlesize")
        pad = 0.75 * size - 2
        if self.subtitle:
            subtitle = style.fold(self.subtitle, width, _small())
            _annotate(ax, subtitle, (0, 1), "axes fraction", 7, va="bottom", fontsize=_small(), color=theme.muted())
            pad = text_height(subtitle, _small()) + 9
        if self.title:
            style.keep_as_text(ax.set_title(style.fold_title(self.title, width), pad=pad))
        above: Artist = ax.xaxis.label
        if self.entries and legend is True:
            above = _legend_below(ax, self.entries, width)
        elif self.entries and legend != FIGURE:
            make_legend(ax, self.entries, width, loc=legend, ncols=1, borderpad=0.3, borderaxespad=0.3)
        for number, (note, colour) in enumerate(self.notes):
            look = {"va": "top", "fontsize": theme.note_size(), "color": colour}
            note = style.fold(note, width, theme.note_size())
            above = _annotate(ax, note, (0, 0), ("axes fraction", above), -3 if number else -7, **look)

    def without_notes(self) -> Words:
        return replace(self, subtitle="", notes=[])


def check_legend(legend: Any) -> None:
    places = [place for place in Legend.codes if isinstance(legend, str)]
    if not (legend is None or isinstance(legend, bool) or legend in (FIGURE, *places)):
        raise InputError(
            f"legend is True, False, {FIGURE!r} or a place such as 'lower right', not {legend!r}.", "legend"
        )


def notes_of(findings: Iterable[str], method: str, caveats: Iterable[str]) -> Notes:
    notes = [(finding, theme.ink()) for finding in findings]
    notes += [(method.strip(), theme.muted())] if method.strip() else []
    for text, commands in map(text_and_commands, caveats):
        notes += [(line, theme.warning()) for line in (text, *commands)]
    return notes


def caption_of(*sentences: str) -> str:
    """One paragraph of plain text."""
    texts = (" ".join(without_remedy(sentence).split()) for sentence in sentences)
    return " ".join(text if text.endswith((".", "?", "!", "。")) else f"{text.rstrip(':')}." for text in texts if text)


def warn_of_unwritten(caveats: Sequence[str]) -> None:
    if caveats:
        message = (
            "These axes have no room for the run's caveats, which are in ax.caption. Enlarge the figure, or pass "
            f"style='paper' and print that caption with it. {caption_of(*caveats)}"
        )
        warnings.warn(message, ThinklabWarning, stacklevel=5)


def distinct(entries: Iterable[tuple[Any, str]]) -> list[tuple[Any, str]]:
    """Several panels' entries, each once. A label that stands for two colours is listed with both."""
    found: dict[tuple[str, str], tuple[Any, str]] = {}
    for handle, label in entries:
        colour = handle.get_color() if isinstance(handle, Line2D) else handle.get_facecolor()
        found.setdefault((label, to_hex(colour)), (handle, label))
    return list(found.values())


def share_legend(ax: Any, entries: Entries) -> None:
    """Add these axes' entries to one legend at the foot of their figure."""
    figure, ax.shared_legend_entries = ax.figure, entries
    for earlier in [legend for legend in figure.legends if legend.get_gid() == _SHARED_LEGEND]:
        earlier.remove()
    if every := distinct(
        e for each in figure.axes if each.has_data() for e in getattr(each, "shared_legend_entries", ())
    ):
        width = figure.bbox.width * 72 / figure.dpi - 8
        make_legend(figure, every, width, loc="outside lower center", borderaxespad=0.3).set_gid(_SHARED_LEGEND)
        if legend_height(every, width) > 0.4 * figure.bbox.height * 72 / figure.dpi:
            message = "The legend leaves the axes little room. Make the figure taller, or show fewer curves."
            warnings.warn(message, ThinklabWarning, stacklevel=6)


def make_legend(owner: Any, entries: Entries, width: float, **place: Any) -> Legend:
    """On axes or a figure, in as few rows as fit a width in points."""
    labels, columns = _arranged(entries, width)
    look = {"ncols": columns, "borderpad": 0, "borderaxespad": 0}
    # The labels are set afterwards, since a legend drops those that begin with an underscore.
    legend = owner.legend([handle for handle, _ in entries], ["-"] * len(entries), **look | place)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    style.keep_as_text(legend)
    return legend


def legend_height(entries: Entries, width: float) -> float:
    if not entries:
        return 0.0
    labels, columns = _arranged(entries, width)
    lines = np.array([1.1 + theme.rc("legend.labelspacing") + 1.2 * label.count("\n") for label in labels])
    return 6 + _small() * max(column.sum() for column in np.array_split(lines, columns))


def keeps_names_whole(entries: Entries, width: float) -> bool:
    """Whether a legend of this width breaks its labels only at spaces."""
    names = (name for _, label in entries for name in label.split())
    return all(_handle_width() + style.points_wide(name, _small()) <= width for name in names)


def _handle_width() -> float:
    return _small() * (theme.rc("legend.handlelength") + theme.rc("legend.handletextpad"))


def notes_height(notes: Notes, width: float) -> float:
    size = theme.note_size()
    return sum(text_height(style.fold(note, width, size), size) + 3 for note, _ in notes) + 4 * bool(notes)


def _small() -> float:
    return theme.font_size("legend.fontsize")


def text_height(text: str, size: float) -> float:
    return style.LINE * size * len(text.splitlines())


def _arranged(entries: Entries, width: float) -> tuple[list[str], int]:
    """The folded labels, and the number of columns."""
    size = _small()
    handle, gap = _handle_width(), size * theme.rc("legend.columnspacing")
    labels = [style.fold(label, width - handle, size) for _, label in entries]
    widths = np.array([max(style.points_wide(line, size) for line in label.split("\n")) for label in labels])
    for rows in range(1, len(labels)):
        columns = -(-len(labels) // rows)
        if sum(handle + column.max() + gap for column in np.array_split(widths, columns)) <= width + gap:
            return labels, columns
    return labels, 1


def _legend_below(ax: Axes, entries: Entries, width: float) -> Legend:
    """Under narrow axes it ends at their right edge, and so can use the margin of the y axis too."""
    labels = ax.xaxis.get_tightbbox()
    depth = (ax.bbox.y0 - labels.y0) * 72 / ax.figure.dpi if labels else 0
    narrow = width < 14 * _small()
    under = ax.transAxes + ScaledTranslation(0, -(depth + 0.7 * _small()) / 72, ax.figure.dpi_scale_trans)
    place = {"loc": "upper right" if narrow else "upper left", "bbox_to_anchor": (narrow, 0), "bbox_transform": under}
    return make_legend(ax, entries, width + 4 * _small() * narrow, **place)


def _annotate(ax: Axes, text: str, xy: tuple[float, float], coords: Any, rise: float, **look: Any) -> Text:
    return ax.annotate(
        text, xy, xycoords=coords, xytext=(0, rise), textcoords="offset points", annotation_clip=False, **look
    )
