"""The look that every chart shares. It is set on the artists, never in rcParams."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter
from matplotlib.transforms import ScaledTranslation

from thinklab.analysis.summary import printable, text_width

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
INK, MUTED, FAINT, WARNING = "#222222", "#666666", "#E8E8E8", "#9C4400"
PALETTE = [BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK]
MARKERS = ["o", "s", "^", "D", "v", "P", "X", "<", ">"]
SIZE = (6.4, 3.9)  # Inches, before the legend and the notes.
TITLE, LABEL, SMALL, NOTE = 11.5, 9.5, 8.5, 7.5  # Points.
LINE = 1.45  # The height of a line, in font sizes.
CJK_FONT = re.compile(
    r"(Noto ?Sans ?(CJK|SC|TC)|RunView ?Han ?Sans|WenQuanYi|wqy|PingFang|Hiragino Sans GB|Heiti|YaHei|msyh|SimHei"
    r"|Droid ?Sans ?Fallback|Arial Unicode|Noto ?Serif ?(CJK|SC|TC)|SimSun|AR PL)",
    re.IGNORECASE,
)

Entries = Sequence[tuple[Any, str]]  # A legend's handles and labels.


def colours(count: int, ordered: bool = False) -> list[Any]:
    """Colours for `count` series: from dark to light where they are too many for the palette, sooner if `ordered`."""
    if count <= (4 if ordered else len(PALETTE)):
        return PALETTE[:count]
    return [tuple(colour) for colour in mpl.colormaps["viridis"](np.linspace(0.1, 0.8, count))]


def line_look(crowded: bool) -> dict[str, Any]:
    """Markers lose their white rims in a crowd, where the rims would break up the line."""
    rim = {"markersize": 3.2, "markeredgewidth": 0} if crowded else {"markersize": 5.5, "markeredgewidth": 0.6}
    return {"linewidth": 1.7, "markeredgecolor": "white", **rim}


def percent(value: float, _position: float | None = None) -> str:
    return f"{round(100 * value, 6):zg}".replace("-", "−")


def frame(ax: Axes, xlabel: str, ylabel: str, *, grid: bool = True, shares: bool = False) -> None:
    """Quiet axes. With `shares`, the y values are fractions and read as percentages."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set(color=MUTED, linewidth=0.7)
    ax.tick_params(colors=MUTED, labelcolor=INK, labelsize=SMALL, width=0.7, length=3)
    ax.set_xlabel(xlabel, fontsize=LABEL, color=INK)
    ax.set_ylabel(ylabel, fontsize=LABEL, color=INK)
    ax.set_axisbelow(True)
    ax.grid(False)
    if grid:
        ax.grid(True, axis="y", color=FAINT, linewidth=0.7)
    if shares:
        ax.yaxis.set_major_formatter(FuncFormatter(percent))


def fit_shares(ax: Axes) -> None:
    """Limit y to the data, with room for labels, and to about 0 to 100%."""
    low, high = ax.dataLim.intervaly
    span = max(high - low, 0.05)
    ax.set_ylim(max(low - 0.09 * span, -0.06), min(high + 0.08 * span, 1.06))


def colour_bar(ax: Axes, image: Any, label: str) -> None:
    bar = ax.figure.colorbar(image, ax=ax, fraction=0.04, pad=0.03, aspect=28, format=FuncFormatter(percent))
    bar.set_label(label, fontsize=LABEL, color=INK)
    bar.ax.tick_params(colors=MUTED, labelcolor=INK, labelsize=SMALL, width=0.7, length=3)
    bar.ax.spines[:].set_visible(False)


def size_in_points(ax: Axes) -> tuple[float, float]:
    scale = 72 / ax.figure.dpi
    return ax.bbox.width * scale, ax.bbox.height * scale


def points_wide(text: str, size: float) -> float:
    """About how wide a text is, without drawing it."""
    return 0.56 * size * text_width(text)


def fold(text: str, points: float, size: float) -> str:
    """Text broken into lines of a width, at spaces where it has them."""
    lines = [""]
    for word in re.findall(r" ?(?:[!-\u2e7f]{1,30}|\S)", " ".join(printable(text).split())):
        if lines[-1] and points_wide(lines[-1] + word, size) > points:
            lines.append(word.lstrip())
        else:
            lines[-1] += word
    return "\n".join(lines)


def caption(ax: Axes, title: str, subtitle: str, entries: Entries, notes: Sequence[tuple[str, str]]) -> float:
    """Put the titles above the axes, and the legend and the (text, colour) notes below, where they hide no data.

    Returns the inches of height that this takes.
    """
    width = size_in_points(ax)[0]
    height = 0.0
    if subtitle:
        subtitle = fold(subtitle, width, SMALL)
        _annotate(ax, subtitle, (0, 1), "axes fraction", 7, va="bottom", fontsize=SMALL, color=MUTED)
        height += LINE * SMALL * (subtitle.count("\n") + 1)
    if title:
        title = fold(title, width, TITLE * 1.15)
        keep_as_text(ax.set_title(title, loc="left", fontsize=TITLE, fontweight="bold", color=INK, pad=height + 9))
        height += LINE * TITLE * (title.count("\n") + 1)
    above: Artist = ax.xaxis.label
    if entries:
        labels = [fold(label, width - 30, SMALL) for _, label in entries]
        columns = _legend_columns(labels, width)
        above = legend = ax.legend(
            [handle for handle, _ in entries],
            ["-"] * len(entries),  # Set below, since a legend drops labels that begin with an underscore.
            loc="upper left",
            bbox_to_anchor=(0, 0),
            bbox_transform=ax.transAxes + ScaledTranslation(0, -38 / 72, ax.figure.dpi_scale_trans),
            ncols=columns,
            frameon=False,
            fontsize=SMALL,
            labelcolor=INK,
            borderpad=0,
            borderaxespad=0,
            columnspacing=1.5,
            handletextpad=0.6,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
        height += 6 + 1.6 * SMALL * (-(-len(labels) // columns) + sum(label.count("\n") for label in labels))
    for number, (note, colour) in enumerate(notes):
        note = fold(note, width, NOTE)
        gap = -3 if number else -7
        above = _annotate(ax, note, (0, 0), ("axes fraction", above), gap, va="top", fontsize=NOTE, color=colour)
        height += LINE * NOTE * (note.count("\n") + 1) - gap
    return height / 72


def _legend_columns(labels: list[str], width: float) -> int:
    widths = np.array([max(points_wide(line, SMALL) for line in label.split("\n")) + 4 * SMALL for label in labels])
    for rows in range(1, len(labels)):
        columns = -(-len(labels) // rows)
        if sum(column.max() for column in np.array_split(widths, columns)) <= width + 2 * SMALL:
            return columns
    return 1


def _annotate(ax: Axes, text: str, xy: tuple[float, float], coords: Any, rise: float, **style: Any) -> Text:
    return ax.annotate(
        text, xy, xycoords=coords, xytext=(0, rise), textcoords="offset points", annotation_clip=False, **style
    )


def keep_as_text(artist: Artist) -> None:
    """Turn off mathtext and TeX in every label, and fall back on a CJK font where one is needed and installed."""
    for text in artist.findobj(Text):
        text.set_parse_math(False)
        text.set_usetex(False)
        if text_width(text.get_text()) > len(text.get_text()) and (family := cjk_family()):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), family])))


@functools.cache
def cjk_family() -> str | None:
    manager = font_manager.fontManager
    if not any(CJK_FONT.search(font.name) for font in manager.ttflist):
        # Matplotlib's cached list misses fonts that were installed after its first use.
        for path in font_manager.findSystemFonts():
            if CJK_FONT.search(Path(path).name):
                manager.addfont(path)
    names = {font.name for font in manager.ttflist if CJK_FONT.search(font.name)}
    return min(names, key=lambda name: ("Serif" in name, "SC" not in name, "Mono" in name, name), default=None)


def font_type(figures: Iterable[Figure]) -> int:
    """42, since publishers refuse Type 3. But Matplotlib takes a Type 42 font for TrueType, as few CJK fonts are."""
    return 3 if any(text.get_fontfamily()[1:] for figure in figures for text in figure.findobj(Text)) else 42
