"""The kinds of chart, and their options. A kind is a function that draws on a `Chart`, with options as keywords."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from numbers import Real
from typing import Any, Self

from matplotlib.colors import is_color_like, to_hex
from matplotlib.legend import Legend

from thinklab.analysis.decisions.recommend import check_tolerance, usual_tolerance
from thinklab.core.checks import boolean, optional_count
from thinklab.errors import InputError
from thinklab.views.charts.chart import Chart, NothingToShow, PlottedRun, listed
from thinklab.views.charts.columns import heatmap, outcomes, problems, spread
from thinklab.views.charts.curves import against_budget, tokens
from thinklab.views.charts.samples import confidence, lengths
from thinklab.views.charts.style import NOTEBOOK, PAPER, font_size, muted, restyle
from thinklab.views.charts.votes import votes

CHART_KINDS: dict[str, Callable[..., None]] = {
    "tokens": tokens,
    "budget": partial(against_budget, "accuracy"),
    "difference": partial(against_budget, "difference"),
    "heatmap": heatmap,
    "lengths": lengths,
    "spread": spread,
    "outcomes": outcomes,
    "problems": problems,
    "votes": votes,
    "confidence": confidence,
}
OVERLAID = ("tokens", "budget", "difference")  # These can show several runs, and so be a study's figure.


@dataclass(frozen=True)
class FigureOptions:
    """The options that every kind of chart takes."""

    title: str | None = None
    style: str = NOTEBOOK
    legend: bool | str = True
    color: Any = None
    width: float | None = None
    height: float | None = None
    advice: bool = True

    def __post_init__(self) -> None:
        boolean("advice", self.advice)
        if self.style not in (NOTEBOOK, PAPER):
            raise InputError(f"style is {NOTEBOOK!r} or {PAPER!r}, not {self.style!r}.", "style")
        if self.legend not in (True, False, "figure", *Legend.codes):
            message = f"legend is True, False, 'figure' or a place such as 'lower right', not {self.legend!r}."
            raise InputError(message, "legend")
        for name, size in (("width", self.width), ("height", self.height)):
            if size is not None and not (isinstance(size, Real) and 1 <= size <= 100):
                raise InputError(f"{name} is in inches, from 1 to 100, such as 3.3 for a column, not {size!r}.", name)

    @classmethod
    def split(cls, kind: str, options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """These options, and those of the kind of chart. Any other is refused."""
        if not isinstance(kind, str) or kind not in CHART_KINDS:
            raise InputError(f"There is no chart of kind {kind!r}. The kinds are {listed(CHART_KINDS)}.", "kind")
        general = [field.name for field in fields(cls)]
        known = [*list(inspect.signature(CHART_KINDS[kind]).parameters)[1:], *general]
        if unknown := [name for name in options if name not in known]:
            message = f"The {kind!r} chart has no option {listed(unknown)}. It takes {listed(known)}."
            raise InputError(message, unknown[0])
        if options.get("xscale") not in (None, "log", "linear"):
            raise InputError(f"xscale is 'log' or 'linear', not {options['xscale']!r}.", "xscale")
        if options.get("tolerance") is not None:
            check_tolerance(options["tolerance"])
        given = {name: options[name] for name in general if options.get(name) is not None}
        return cls(**given), {name: value for name, value in options.items() if name not in general}

    def assign_colours(self, runs: list[PlottedRun]) -> None:
        """`color` is a colour, a list with one for each run (or each curve of a lone run), or a dict by name."""
        if self.color is None:
            return
        names = list(dict.fromkeys(run.name for run in runs))
        if isinstance(self.color, Mapping):
            owners, given = list(self.color), list(self.color.values())
        elif isinstance(self.color, str | Real) or is_color_like(self.color):
            owners, given = names, [self.color]
        else:
            owners, given = names, list(self.color)
        if len(given) < len(owners) or not set(owners) <= set(names) or not all(map(is_color_like, given)):
            message = f"color takes a Matplotlib colour for each of {listed(names)}, in a list or by name."
            raise InputError(f"{message} It is {self.color!r}.", "color")
        colours = tuple(to_hex(colour, keep_alpha=True) for colour in given)
        by_name = {name: (colour,) for name, colour in zip(owners, colours, strict=False)}
        for run in runs:
            run.colours = colours if len(names) == 1 else by_name.get(run.name, ())


@dataclass(frozen=True)
class ChartOptions(FigureOptions):
    label: Any = None


@dataclass(frozen=True)
class StudyOptions(FigureOptions):
    style: str = PAPER
    width: float = 6.75  # the text of a two-column page
    columns: int | None = None
    average: bool = True
    sharey: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        optional_count("columns", self.columns, 1)
        for name in ("average", "sharey", "legend"):
            boolean(name, getattr(self, name))


def draw_kind(chart: Chart, kind: str, options: dict[str, Any]) -> None:
    """Draws the data, or says in the middle of the axes that there is none."""
    ax = chart.ax
    restyle(ax)
    chart.runs = [run for run in chart.runs if run.scores.scored.any()]
    if "tolerance" in inspect.signature(CHART_KINDS[kind]).parameters:
        options = {"tolerance": usual_tolerance(run.scores.run for run in chart.runs)} | options
    try:
        if not chart.runs:
            raise NothingToShow
        CHART_KINDS[kind](chart, **options)
    except NothingToShow:
        look = {"ha": "center", "va": "center", "color": muted(), "size": font_size("axes.labelsize")}
        ax.text(0.5, 0.5, "No figures yet", look, transform=ax.transAxes)
        ax.set(xticks=[], yticks=[])
