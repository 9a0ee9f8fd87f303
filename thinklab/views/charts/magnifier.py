"""An inset that magnifies the part of a chart where the points of different curves run together."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.path import Path as Polyline
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from thinklab.views.charts.axis import percent
from thinklab.views.charts.chart import Chart
from thinklab.views.charts.style import marker_size, muted, note_size, restyle

# Lengths are shares of the axes' width and height.
_SIZES = (0.62, 0.5, 0.4)  # of the inset, which takes the largest that covers no curve
_LEAST_ZOOM = 1.8
_FEWEST_CROWDED = 5
_NARROWEST = 170  # points; in smaller axes an inset could not be read


def magnify_crowd(chart: Chart) -> None:
    """Adds nothing if the points are apart, or if the curves leave no room."""
    ax = chart.ax
    lines = [line for line in ax.lines if line.get_marker() not in ("", "None")]
    ax.get_xlim(), ax.get_ylim()  # settles the automatic limits
    to_axes = ax.transData - ax.transAxes
    paths = [to_axes.transform(line.get_xydata()) for line in lines]
    curves = [path for path, line in zip(paths, lines, strict=True) if line.get_linestyle() != "None"]
    crowded = _crowded(curves, np.array([chart.width, chart.height]))
    if chart.width < _NARROWEST or len(crowded) < _FEWEST_CROWDED:
        return
    for size in _SIZES:
        window = _fullest_window(crowded, size / _LEAST_ZOOM)
        places = (Bbox.from_bounds(x, y, size, size) for x, y in _corners(size))
        for place in places:
            with_ticks = Bbox.from_extents(place.x0 - 0.07, place.y0 - 0.07, place.x1, place.y1)
            is_free = not any(Polyline(path).intersects_bbox(with_ticks, filled=False) for path in curves)
            if is_free and not with_ticks.overlaps(window) and not with_ticks.count_contains(np.concatenate(paths)):
                _draw(ax, lines, place, window.transformed(to_axes.inverted()))
                chart.method.append("The inset magnifies the framed part.")
                return


def _crowded(curves: list[np.ndarray], size: np.ndarray) -> np.ndarray:
    """The points that another curve's marker touches. Equal points are left out, since no zoom parts them."""
    points, owner = np.concatenate(curves), np.repeat(np.arange(len(curves)), list(map(len, curves)))
    distance = np.linalg.norm((points[:, None] - points) * size, axis=-1)
    return points[((distance > 0.01) & (distance < marker_size(1.5)) & (owner[:, None] != owner)).any(axis=1)]


def _fullest_window(points: np.ndarray, side: float) -> Bbox:
    """Around as many of the points as fit in a square."""
    offsets = points[:, None] - points
    in_x, in_y = (((offsets[..., axis] >= 0) & (offsets[..., axis] <= 0.85 * side)).astype(int) for axis in (0, 1))
    left, bottom = np.unravel_index((in_x.T @ in_y).argmax(), in_x.shape)
    inside = points[(in_x[:, left] & in_y[:, bottom]).astype(bool)]
    return Bbox([inside.min(axis=0), inside.max(axis=0)]).padded(0.075 * side)


def _corners(size: float) -> list[tuple[float, float]]:
    """From the lower right, which rising curves leave empty."""
    return list(itertools.product(np.linspace(0.98 - size, 0.1, 5), np.linspace(0.1, 0.98 - size, 5)))


def _draw(ax: Axes, lines: list[Line2D], place: Bbox, window: Bbox) -> None:
    inset = ax.inset_axes(place.bounds, xlim=window.intervalx, ylim=window.intervaly, zorder=8)
    restyle(inset)
    for line in lines:
        copy = Line2D(*line.get_data(), zorder=line.get_zorder())
        copy.update_from(line)
        copy.set(transform=inset.transData, clip_on=True, clip_box=None, clip_path=inset.patch)
        copy.set_markersize(1.2 * line.get_markersize())
        inset.add_line(copy)
    inset.spines[:].set(visible=True, color=muted())
    inset.tick_params(labelsize=note_size(), length=2, pad=1.5)
    inset.xaxis.set(major_locator=MaxNLocator(4, steps=[1, 2, 5, 10]), major_formatter="{x:,.10g}")
    inset.yaxis.set(major_locator=MaxNLocator(4, steps=[1, 2, 5, 10]), major_formatter=percent)
    frame = window.corners()[[0, 1, 3, 2]]
    ax.fill(*frame.T, fill=False, edgecolor=muted(), linewidth=inset.spines["left"].get_linewidth(), zorder=7)
