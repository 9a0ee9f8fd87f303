"""Charts of one run or several. Matplotlib loads when the first is drawn."""

from __future__ import annotations

from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KINDS = ("tokens", "budget", "difference", "heatmap", "lengths", "spread", "outcomes", "problems", "votes")
OVERLAID = KINDS[:3]  # These take several runs.


def plot(runs: Any, kind: str = "tokens", *, ax: Axes | None = None, title: str | None = None, **options: Any) -> Axes:
    """Draw a chart on `ax`, or on a new pyplot figure, and return the axes.

    `runs` is a run, a table of samples, a list of either, or a dict of them by the name to show. `title=""` leaves out
    the titles, as for a paper; caveats always show. docs/statistics.md lists each kind's options.
    """
    from thinklab.views.charts import drawing

    return drawing.plot(runs, kind, ax, title, options)


def save_chart(
    runs: Any,
    path: str | Path | IO[bytes],
    kind: str = "tokens",
    *,
    format: str | None = None,
    dpi: float = 200,
    title: str | None = None,
    **options: Any,
) -> None:
    """Write a chart to a file or a binary stream, without a display or pyplot.

    The format (png, svg, pdf...) is the path's suffix unless given. The same run gives the same bytes.
    """
    from thinklab.views.charts import drawing

    drawing.save(runs, path, kind, format, dpi, title, options)
