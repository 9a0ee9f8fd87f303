"""The kinds of chart, and their options."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.axes import Axes

from thinklab.analysis.recommendation import check_tolerance
from thinklab.errors import InputError, ThinklabWarning
from thinklab.views.charts import OVERLAID, confidence, curves, distributions, maps, style, theme, votes
from thinklab.views.charts.subject import Drawn, NoFigures, Subject, listed

CHARTS: dict[str, Callable[..., Drawn]] = {
    chart.__name__: chart
    for chart in (
        *(curves.tokens, curves.budget, curves.difference, maps.heatmap),
        *(distributions.lengths, distributions.spread, distributions.outcomes, maps.problems, votes.votes),
        confidence.confidence,
    )
}


def check_options(kind: str, options: dict[str, Any], others: Sequence[str]) -> None:
    """`others` are the options that the caller has taken out."""
    if not isinstance(kind, str) or kind not in CHARTS:
        raise InputError(f"There is no chart of kind {kind!r}. The kinds are {listed(CHARTS)}.")
    known = list(inspect.signature(CHARTS[kind]).parameters)[2:]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"The {kind!r} chart has no option {listed(unknown)}. It takes {listed([*known, *others])}.")
    if options.get("xscale") not in (None, "log", "linear"):
        raise InputError(f"xscale is 'log' or 'linear', not {options['xscale']!r}.")
    if options.get("tolerance") is not None:
        check_tolerance(options["tolerance"])
    if options.get("by") or options.get("tolerance", True) is None:
        marking = ["server", "price", *["tolerance"] * (kind != "difference")]  # which draws the tolerance as a line
        if unused := [name for name in marking if options.get(name) is not None]:
            when = "with by=" if options.get("by") else "without a tolerance"
            message = f"No recommendation is marked {when}, so the chart does not use {listed(unused)}."
            warnings.warn(message, ThinklabWarning, stacklevel=5)


def draw_chart(ax: Axes, subjects: list[Subject], kind: str, options: dict[str, Any]) -> Drawn:
    """Without its titles, legend and notes."""
    started = [subject for subject in subjects if subject.started]
    try:
        if not started:
            raise NoFigures
        return CHARTS[kind](ax, started if kind in OVERLAID else started[0], **options)
    except NoFigures:
        style.frame(ax, "", "", grid=False)
        ax.set(xticks=[], yticks=[])
        said = "No figures yet" if any(subject.grid.cells for subject in subjects) else "No samples yet"
        said = "No such cells" if started and not any(subject.source.unfinished for subject in subjects) else said
        look = {"ha": "center", "va": "center", "color": theme.muted(), "fontsize": theme.font_size("axes.labelsize")}
        ax.text(0.5, 0.5, said, look, transform=ax.transAxes)
        return Drawn()
