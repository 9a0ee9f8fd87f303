"""Charts of one run or several. Matplotlib loads when the first is drawn."""

from __future__ import annotations

from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Any run has these. "confidence" needs log-probabilities or probes.
KINDS = ("tokens", "budget", "difference", "heatmap", "lengths", "spread", "outcomes", "problems", "votes")
OVERLAID = KINDS[:3]  # These take several runs.


def plot(runs: Any, kind: str = "tokens", *, ax: Axes | None = None, title: str | None = None, **options: Any) -> Axes:
    """Draws a chart of one run or several, and returns its axes.

    Args:
        runs: A run, a table of samples, a list of either, or a dict of them by the name to show.
        kind: "tokens" (accuracy against tokens used), "budget", "difference", "heatmap", "lengths", "spread",
            "outcomes", "problems", "votes" or "confidence".
        ax: The Matplotlib axes to draw on. The default is a new figure.
        title: The chart's title. "" leaves out the titles. The notes and caveats below the axes stay.
        options: `style="paper"` has small type, and no titles or notes, which `ax.caption` holds as a caption.
            `legend`, `color`, `label`, `width` and `height` set the look. The manual's page on charts lists these,
            and the options of each kind.

    Example:
        tl.plot({"first": run, "second": run}, "budget")
    """
    from thinklab.views.charts import drawing

    return drawing.plot(runs, kind, ax, options | {"title": title})


def save_chart(
    runs: Any,
    path: str | Path | IO[bytes],
    kind: str = "tokens",
    *,
    format: str | None = None,
    dpi: float = 200,
    title: str | None = None,
    **options: Any,
) -> str:
    """Writes a chart to a file, with no display, and returns its caption. The same run gives the same bytes.

    Args:
        runs: A run, a table of samples, a list of either, or a dict of them by the name to show. Or a study, with
            the options of `study.plot`.
        path: A file's name, or a binary stream.
        kind: "tokens" (accuracy against tokens used), "budget", "difference", "heatmap", "lengths", "spread",
            "outcomes", "problems", "votes" or "confidence".
        format: Such as "png", "svg" or "pdf". The default is the name's suffix.
        dpi: The resolution of a PNG.
        title: The chart's title. "" leaves out the titles. The notes and caveats below the axes stay.
        options: `style="paper"` has small type, and no titles or notes, which this call returns as a caption.
            `legend`, `color`, `label`, `width` and `height` set the look. The manual's page on charts lists these,
            and the options of each kind.

    Example:
        thinklab.views.charts.save_chart(run, "accuracy.svg")
    """
    from thinklab.views.charts import drawing

    return drawing.save(runs, path, kind, format, dpi, options | {"title": title})
