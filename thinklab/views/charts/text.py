"""Text on a chart: wrapped to a width and kept literal, in legends, notes and labels. Lengths are in points."""

from __future__ import annotations

import functools
import math
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.path import Path as Polyline
from matplotlib.patheffects import withStroke
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from thinklab.analysis.text import printable, text_width
from thinklab.views.charts.style import background, font_size, marker_size, note_size, rc

LegendEntry = tuple[Any, str]  # a handle and its label

# In font sizes. These are for Matplotlib's default font, which is wider than most others.
_WIDTHS = dict.fromkeys(string.ascii_uppercase, 0.71) | dict.fromkeys("mwMW%=+<>×∞", 0.91)
_WIDTHS |= dict.fromkeys("iljI.,:;' ", 0.31) | dict.fromkeys("ftr()[]-/", 0.39)
HINTING = 1.05  # On a screen, letters are widened to whole pixels.
# Where a line may break, from best to worst: at spaces and between Chinese characters, inside a name, anywhere.
_BREAKS = (r" ?(?:[!-\u2e7f]+|\S)[，。、；：）]*", r"[^/_-]*[/_-]+|.+", r" ?.")
_CJK_FONT = re.compile(
    r"Noto ?(Sans|Serif) ?(CJK|SC|TC)|Source ?Han ?Sans|WenQuanYi|wqy|PingFang|Hiragino Sans GB|Heiti|YaHei|msyh"
    r"|SimHei|SimSun|Droid ?Sans ?Fallback|Arial Unicode|AR PL",
    re.IGNORECASE,
)
_SIDES = np.array([(0, 1), (0, -1), (-0.8, 0.8), (0.8, -0.8), (0.8, 0.8), (-0.8, -0.8), (1, 0), (-1, 0)])


class PointLabel(NamedTuple):
    text: str
    xy: tuple[float, float]
    colour: Any


def width_of(text: str, size: float) -> float:
    """An estimate for one line, which needs no renderer."""
    if "monospace" in rc("font.family"):
        return 0.61 * size * text_width(text)
    return size * sum(_WIDTHS.get(letter) or (1.02 if text_width(letter) == 2 else 0.63) for letter in text)


def wrapped(text: str, width: float, size: float) -> str:
    def fits(line: str) -> bool:
        return HINTING * width_of(line.lstrip(), size) <= width

    pieces = [" ".join(printable(text).split())]
    for pattern in _BREAKS:
        pieces = [part for piece in pieces for part in ([piece] if fits(piece) else re.findall(pattern, piece))]
    lines = [""]
    for piece in pieces:
        if lines[-1] and not fits(lines[-1] + piece):
            lines.append(piece.lstrip())
        else:
            lines[-1] += piece
    return "\n".join(lines)


def wrapped_title(text: str, width: float) -> str:
    boldness = 1.0 if rc("axes.titleweight") == "normal" else 1.13
    return wrapped(text, width, boldness * font_size("axes.titlesize"))


def keep_literal(artist: Artist) -> None:
    """Turns off mathtext and TeX in an artist's texts, and adds an installed CJK font where one is needed."""
    for text in artist.findobj(Text):
        text.set_parse_math(False)
        text.set_usetex(False)
        if text_width(text.get_text()) > len(text.get_text()) and cjk_family():
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), str(cjk_family())])))


@functools.cache
def cjk_family() -> str | None:
    manager = font_manager.fontManager
    if not any(_CJK_FONT.search(font.name) for font in manager.ttflist):
        # Matplotlib's cached list misses fonts that were installed after its first use.
        for path in font_manager.findSystemFonts():
            if _CJK_FONT.search(Path(path).name):
                manager.addfont(path)
    names = {font.name for font in manager.ttflist if _CJK_FONT.search(font.name)}
    return min(names, key=lambda name: ("Serif" in name, "SC" not in name, "Mono" in name, name), default=None)


def pdf_font_type(figure: Artist) -> int:
    """TrueType (42), since publishers refuse Type 3. Few CJK fonts are TrueType, and would be embedded wrongly."""
    families = {name for text in figure.findobj(Text) for name in text.get_fontfamily()}
    return 3 if any(map(_CJK_FONT.search, families)) else 42


def add_legend(owner: Any, entries: Sequence[LegendEntry], width: float, **options: Any) -> Legend:
    """Gives axes or a figure a legend, in as few rows as fit the width. Entries that are alike come once."""
    distinct: dict[tuple[str, str], LegendEntry] = {}
    for mark, label in entries:
        colour = mark.get_color() if isinstance(mark, Line2D) else mark.get_facecolor()
        distinct.setdefault((label, to_hex(colour)), (mark, label))
    entries = list(distinct.values())
    size = font_size("legend.fontsize")
    handle, gap = size * (rc("legend.handlelength") + rc("legend.handletextpad")), size * rc("legend.columnspacing")
    # One long name must not put a long list into one column.
    halved = len(entries) > 6 and width > 36 * size and "ncols" not in options
    labels = [wrapped(label, ((width - gap) / 2 if halved else width) - handle, size) for _, label in entries]
    widths = np.array([handle + max(width_of(line, size) for line in label.split("\n")) for label in labels])
    for rows in range(1, len(labels) + 1):
        columns = math.ceil(len(labels) / rows)
        if sum(column.max() + gap for column in np.array_split(widths, columns)) <= width + gap:
            break
    options = {"ncols": columns, "borderpad": 0, "borderaxespad": 0} | options
    # The labels are set afterwards, since a legend drops those that begin with an underscore.
    legend = owner.legend([handle for handle, _ in entries], ["-"] * len(entries), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    keep_literal(legend)
    return legend


def label_points(ax: Axes, labels: Sequence[PointLabel], width: float, height: float) -> None:
    """Writes each label on the clearest side of its point, in axes of this size. One with no room is left out."""
    size = note_size()

    def in_points(xy: Any, transform: Any = ax.transData) -> np.ndarray:
        return (transform - ax.transAxes).transform(xy) * (width, height)

    ax.get_xlim(), ax.get_ylim()  # settles the automatic limits
    strokes, taken = [], []
    for line in ax.lines:
        points = in_points(line.get_xydata(), line.get_transform())
        if line.get_linestyle() != "None":
            strokes.append(Polyline(points))
        if line.get_marker() != "None":
            taken += [Bbox([point, point]).padded(0.4 * line.get_markersize()) for point in points]

    labelled: list[tuple[np.ndarray, Any]] = []
    for text, xy, colour in labels:
        point, half = in_points(xy), np.array([width_of(text, size) / 2 + 1, 0.6 * size])
        if any(colour == other and np.hypot(*(point - place)) < 0.7 * size for place, other in labelled):
            continue  # The budgets of a plateau lie on one spot.
        centres = [point + side * (half + marker_size(gap)) for gap in (0.7, 1.5) for side in _SIDES]
        centres = list(np.clip(centres, half, (width, height) - half))
        boxes = [Bbox([centre - half, centre + half]) for centre in centres]
        boxes = [box for box in boxes if not box.count_overlaps(taken)]
        if not boxes:
            continue
        box = min(boxes, key=lambda box: sum(stroke.intersects_bbox(box, filled=False) for stroke in strokes))
        taken.append(box)
        labelled.append((point, colour))
        look: dict[str, Any] = {"size": size, "color": colour, "ha": "center", "va": "center_baseline", "zorder": 7}
        look |= {"path_effects": [withStroke(linewidth=2, foreground=background())], "in_layout": False}
        ax.annotate(text, xy, tuple(box.min + half - point), textcoords="offset points", **look)
