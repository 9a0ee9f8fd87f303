"""The two styles of chart, as defaults for `rcParams`: whatever the user has set there wins."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from cycler import cycler
from matplotlib.colors import to_hex, to_rgb
from matplotlib.font_manager import FontProperties
from matplotlib.style import context as style_context

from thinklab.errors import InputError

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
INK, MUTED, FAINT, WARNING = "#222222", "#666666", "#E8E8E8", "#9C4400"
NOTEBOOK, PAPER = "notebook", "paper"

_SIZES = ("axes.titlesize", "axes.labelsize", "xtick.labelsize", "ytick.labelsize", "legend.fontsize")
_COLOURS = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), MUTED),
    "grid.color": FAINT,
}
_SHARED = _COLOURS | {
    **dict.fromkeys(("axes.linewidth", "grid.linewidth", "xtick.major.width", "ytick.major.width"), 0.7),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
    "axes.prop_cycle": cycler(color=[BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK]),
    "axes.titlelocation": "left",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "legend.handlelength": 2.4,  # which shows a line's dashes
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.3,
    "image.cmap": "YlGnBu",
}
_STYLES: dict[str, dict[Any, Any]] = {
    NOTEBOOK: {
        **dict(zip(_SIZES, (11.5, 9.5, 8.5, 8.5, 8.5), strict=True)),
        **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 3),
        "axes.titleweight": "bold",
        "lines.linewidth": 1.7,
        "lines.markersize": 5.5,
    },
    PAPER: {
        **dict(zip(_SIZES, (8, 8, 7, 7, 7), strict=True)),
        **dict.fromkeys(("xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"), 2),
        "axes.labelpad": 2.5,
        "legend.handlelength": 2.0,
        "legend.handletextpad": 0.4,
        "legend.columnspacing": 0.9,
        "legend.labelspacing": 0.3,
        "lines.linewidth": 1.2,
        "lines.markersize": 4.0,
    },
}
# A change to one of the first keys is a choice of all the others too: black ticks need a light background, say.
_FOLLOWERS = [
    (("font.size",), _SIZES),
    (("text.color", "axes.facecolor", "axes.edgecolor"), tuple(_COLOURS)),
    (("xtick.color", "ytick.color"), ("xtick.labelcolor", "ytick.labelcolor")),
    (("axes.grid",), ("axes.grid.axis",)),
]


def check_style(style: Any) -> None:
    if style not in (None, *_STYLES):
        raise InputError(f"style is {NOTEBOOK!r} or {PAPER!r}, not {style!r}.", "style")


def is_set(key: Any) -> bool:
    """Whether the user has changed this key of rcParams."""
    return bool(mpl.rcParams[key] != mpl.rcParamsDefault[key])


@contextmanager
def themed(style: str) -> Iterator[None]:
    theirs = {key for leaders, keys in _FOLLOWERS if any(map(is_set, leaders)) for key in keys}
    ours: Any = {k: value for k, value in (_SHARED | _STYLES[style]).items() if k not in theirs and not is_set(k)}
    # Labels hold users' text and bare percent signs, which TeX cannot be given.
    ours["text.usetex"] = False
    with mpl.rc_context(ours):
        yield


def plain() -> AbstractContextManager[None]:
    """For reports, whose pages are white whatever the user's style. Fonts stay, as the text may need them."""
    fonts = {key: rc(key) for key in ("font.family", "font.serif", "font.sans-serif", "font.monospace")}
    return style_context(["default", fonts])


def rc(key: Any) -> Any:
    return mpl.rcParams[key]


def font_size(key: str) -> float:
    """In points, also where rcParams say "large"."""
    return FontProperties(size=rc(key)).get_size_in_points()


def note_size() -> float:
    return max(0.88 * font_size("legend.fontsize"), min(font_size("legend.fontsize"), 6.5))


def thick(points: float) -> float:
    """A line's width in the notebook style, scaled to the present one."""
    return points * rc("lines.linewidth") / _STYLES[NOTEBOOK]["lines.linewidth"]


def marker(points: float) -> float:
    """The same for a marker's size."""
    return points * rc("lines.markersize") / _STYLES[NOTEBOOK]["lines.markersize"]


def ink() -> str:
    return to_hex(rc("text.color"))


def ground() -> str:
    return "#ffffff" if rc("axes.facecolor") == "none" else to_hex(rc("axes.facecolor"))


def faded(colour: Any, strength: float) -> str:
    return to_hex(tuple(np.average([to_rgb(colour), to_rgb(ground())], axis=0, weights=[strength, 1 - strength])))


def muted() -> str:
    return faded(ink(), 0.69)


def warning() -> str:
    return WARNING if is_light(ground()) else ORANGE


def is_light(colour: Any) -> bool:
    return bool(np.dot(to_rgb(colour), [0.299, 0.587, 0.114]) > 0.55)


def palette() -> list[Any]:
    return [ink() if colour == INK else colour for colour in rc("axes.prop_cycle").by_key().get("color", [ink()])]


def colours(count: int, ordered: bool = False) -> list[Any]:
    """Colours for `count` series: from dark to light where they are too many for the palette, sooner if `ordered`."""
    if count <= (min(4, len(palette())) if ordered else len(palette())):
        return palette()[:count]
    return [tuple(colour) for colour in mpl.colormaps["viridis"](np.linspace(0.1, 0.8, count))]


def pair() -> list[Any]:
    """The colours of right and wrong."""
    return colours(2)
