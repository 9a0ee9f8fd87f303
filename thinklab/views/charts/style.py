"""What every chart's axes share: their frame, their sizes, and text that stays text."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator, FuncFormatter, MaxNLocator

from thinklab.analysis.summary import printable, text_width
from thinklab.errors import InputError
from thinklab.views.charts import theme
from thinklab.views.charts.theme import rc

INK, MUTED, BLUE, WARNING = theme.INK, theme.MUTED, theme.BLUE, theme.WARNING  # For pages that no theme applies to.
MARKERS = ["o", "s", "^", "D", "v", ">", "<", "P", "X"]
LINE = 1.45  # The height of a line, in font sizes.
_GENERIC = ("serif", "sans-serif", "monospace")
CJK_FONT = re.compile(
    r"(Noto ?Sans ?(CJK|SC|TC)|Source ?Han ?Sans|WenQuanYi|wqy|PingFang|Hiragino Sans GB|Heiti|YaHei|msyh|SimHei"
    r"|Droid ?Sans ?Fallback|Arial Unicode|Noto ?Serif ?(CJK|SC|TC)|SimSun|AR PL)",
    re.IGNORECASE,
)


def line_look(crowded: bool) -> dict[str, Any]:
    """Markers lose their rims in a crowd, where the rims would break up the line."""
    size, rim = (3.2, 0.0) if crowded else (5.5, 0.6)
    look = {"markersize": theme.marker(size), "markeredgewidth": theme.marker(rim), "markeredgecolor": theme.ground()}
    return {"linewidth": rc("lines.linewidth"), **look}


def percent(value: float, _position: float | None = None) -> str:
    return f"{round(100 * value, 6):zg}".replace("-", "−")


def frame(ax: Axes, xlabel: str, ylabel: str, *, grid: bool = True, shares: bool = False) -> None:
    """Give axes the present rcParams, whenever they were made. With `shares`, y holds fractions, read as percentages.

    A label may offer shorter wordings after a "|". It gets the first that fits, or else the last, folded.
    """
    for side, spine in ax.spines.items():
        spine.set(visible=rc(f"axes.spines.{side}"), color=rc("axes.edgecolor"), linewidth=rc("axes.linewidth"))
    _ticks(ax)
    size = theme.font_size("axes.labelsize")
    for axis, label, length in zip((ax.xaxis, ax.yaxis), (xlabel, ylabel), room(ax), strict=True):
        wordings = label.split("|")
        length = max([length + 2 * size, *(points_wide(word, size) for word in wordings[-1].split())])
        text = next((each for each in wordings if points_wide(each, size) <= length), fold(wordings[-1], length, size))
        axis.set_label_text(text, fontsize=size, color=rc("axes.labelcolor"), fontweight=rc("axes.labelweight"))
        axis.labelpad = rc("axes.labelpad")
    ax.set_axisbelow(True)
    ax.grid(False)
    if grid and rc("axes.grid"):
        ax.grid(True, axis=rc("axes.grid.axis"), color=rc("grid.color"), linewidth=rc("grid.linewidth"))
    if shares:
        ax.yaxis.set_major_formatter(FuncFormatter(percent))
    if shares and isinstance(ax.yaxis.get_major_locator(), AutoLocator):  # which gives low axes too few ticks
        ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))


def _ticks(ax: Axes) -> None:
    for name, axis in (("xtick", ax.xaxis), ("ytick", ax.yaxis)):
        colour, labels = rc(f"{name}.color"), rc(f"{name}.labelcolor")
        sizes = {"width": rc(f"{name}.major.width"), "length": rc(f"{name}.major.size"), "pad": rc(f"{name}.major.pad")}
        text = {
            "labelcolor": colour if labels == "inherit" else labels,
            "labelsize": theme.font_size(f"{name}.labelsize"),
        }
        axis.set_tick_params(color=colour, **sizes, **text)


def fit_shares(ax: Axes) -> None:
    """Limit y to the data, with room for labels, and to about 0 to 100%."""
    low, high = ax.dataLim.intervaly
    span = max(high - low, 0.05)
    ax.set_ylim(max(low - 0.09 * span, -0.06), min(high + 0.08 * span, 1.06))


def colour_bar(ax: Axes, image: Any, label: str) -> None:
    size, height = theme.font_size("axes.labelsize"), room(ax)[1]
    bar = ax.figure.colorbar(image, ax=ax, fraction=0.04, pad=0.03, aspect=28, format=FuncFormatter(percent))
    bar.set_label(fold(label, height + 2 * size, size), fontsize=size, color=rc("axes.labelcolor"))
    _ticks(bar.ax)
    bar.ax.spines[:].set_visible(False)


def check_inches(**sizes: Any) -> None:
    for name, size in sizes.items():
        if size is not None and (isinstance(size, bool) or not isinstance(size, Real) or not 1 <= float(size) <= 100):
            raise InputError(f"{name} is in inches, from 1 to 100, such as 3.3 for a column. It is not {size!r}.", name)


def size_in_points(ax: Axes) -> tuple[float, float]:
    scale = 72 / ax.figure.dpi
    return ax.bbox.width * scale, ax.bbox.height * scale


def cell_size(ax: Axes) -> tuple[float, float]:
    """The points that axes and all their words can have in their figure's grid. Axes outside a grid have no limit."""
    if (spec := ax.get_subplotspec()) is None:
        return math.inf, math.inf
    spec = spec.get_topmost_subplotspec()
    grid, scale = spec.get_gridspec(), 72 / ax.figure.dpi
    across, down = (
        np.take(ratios, span).sum() / np.asarray(ratios).sum()
        for ratios, span in ((grid.get_width_ratios(), spec.colspan), (grid.get_height_ratios(), spec.rowspan))
    )
    return ax.figure.bbox.width * scale * across, ax.figure.bbox.height * scale * down


def room(ax: Axes) -> tuple[float, float]:
    """About the axes' size in points, once a layout has made room for their labels."""
    (width, height), cell, size = size_in_points(ax), cell_size(ax), theme.font_size("axes.labelsize")
    return max(min(width, cell[0] - 4 * size), size), max(min(height, cell[1] - 3.5 * size), size)


def is_constrained(ax: Axes) -> bool:
    return isinstance(ax.figure.canvas.figure.get_layout_engine(), ConstrainedLayoutEngine)


def is_squeezed(ax: Axes) -> bool:
    """Whether words below these axes take room from them, or from others, and do not just hang off the page."""
    spec = ax.get_subplotspec()
    return spec is not None and (ax.figure.canvas.figure.get_layout_engine() is not None or not spec.is_last_row())


def lay_out(figure: Any) -> None:
    """Give the axes of a constrained figure their size, which decides what words fit."""
    if isinstance(engine := figure.canvas.figure.get_layout_engine(), ConstrainedLayoutEngine):
        engine.execute(figure.canvas.figure)


def points_wide(text: str, size: float, weight: Any = "normal") -> float:
    """How wide a line is, without drawing it: in the user's font, or in the PDF report's if that is wider."""
    families = [name for each in rc("font.family") for name in (rc(f"font.{each}") if each in _GENERIC else [each])]
    return 1.03 * size * _wide(text, tuple(families), weight)  # 3% for hinting


@functools.lru_cache(4096)
def _wide(text: str, families: tuple[str, ...], weight: Any) -> float:
    fonts = {_font_file(families, weight), _font_file(("DejaVu Sans",), weight)}
    return max(sum(_advance(font, character) for character in text) for font in fonts)


@functools.cache
def _font_file(families: tuple[str, ...], weight: Any) -> str:
    return font_manager.findfont(font_manager.FontProperties(family=list(families), weight=weight))


@functools.cache
def _advance(font_file: str, character: str) -> float:
    """In font sizes."""
    font = font_manager.get_font(font_file)
    if not font.get_char_index(ord(character)):  # Another font will draw it.
        return 0.6 * text_width(character)
    font.set_size(100, 72)
    return font.load_char(ord(character)).linearHoriAdvance / 65536 / 100


def fold(text: str, points: float, size: float, weight: Any = "normal") -> str:
    """Text broken into lines of a width: at spaces, else after the separators in a name, else anywhere."""

    def fits(line: str) -> bool:
        return points_wide(line.lstrip(), size, weight) <= points

    if fits(text := " ".join(printable(text).split())):
        return text
    pieces = re.findall(r" ?(?:[!-\u2e7f]+|\S)", text)
    for finer in (r"[^/_-]*[/_-]+|.+", r" ?."):
        pieces = [part for piece in pieces for part in ([piece] if fits(piece) else re.findall(finer, piece))]
    lines = [""]
    for piece in pieces:
        if lines[-1] and not fits(lines[-1] + piece):
            lines.append(piece.lstrip())
        else:
            lines[-1] += piece
    return "\n".join(lines)


def fold_title(text: str, points: float, size: float | None = None) -> str:
    return fold(text, points, size or theme.font_size("axes.titlesize"), rc("axes.titleweight"))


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
    families = {name for figure in figures for text in figure.findobj(Text) for name in text.get_fontfamily()}
    return 3 if any(map(CJK_FONT.search, families)) else 42
