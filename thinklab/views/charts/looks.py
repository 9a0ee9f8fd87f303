"""How curves are told apart: by colour, and by dashes for a second difference. The legend lists each once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from matplotlib.lines import Line2D

from thinklab.analysis.cells import budget_label
from thinklab.errors import InputError
from thinklab.views.charts import style, theme
from thinklab.views.charts.series import Curve, Series

DASHES: list[Any] = [
    "-",
    (0, (3.2, 1.4)),
    (0, (1, 1.3)),
    (0, (4.5, 1.2, 1, 1.2)),
    (0, (2, 2.6)),
    (0, (3, 1, 1, 1, 1, 1)),
]
MOST_BANDS, MOST_CROSSED_BANDS, MOST_SERIES = 6, 4, 40
Key = Callable[[Curve], str]


def joined(*names: str) -> str:
    return ", ".join(filter(None, names))


class Looks:
    """Gives each curve its `look`, which is the same in every panel of a study."""

    def __init__(self, series: Series) -> None:
        lines = [curve for curve in series.everywhere if not curve.is_level]
        families = {curve.family for curve in lines}
        # A run that has only the `off` rule needs a colour and a name too.
        curves = lines + [c for c in series.everywhere if c.is_level and any(c.family) and c.family not in families]
        self._several_rules = len({curve.rule for curve in lines}) > 1
        names, self._runs = _distinct(self._name, curves), _distinct(lambda curve: curve.run, curves)
        if len(names) > MOST_SERIES:
            raise InputError(
                f"That makes {len(names):,} curves, and a chart has room for {MOST_SERIES}. Choose a by= column with "
                'fewer values, or use kind="problems".'
            )
        responses = sorted({curve.response or math.inf for curve in lines}, reverse=True)
        hue, dash = self._keys(series, curves, len(names), len(responses))
        by_response, self.crossed = hue is _response, dash not in (_response, _nothing)
        ranked = [f"response {budget_label(size)}" for size in responses]
        hues = ranked if by_response else _distinct(hue, curves)
        dashes = (ranked if dash is _response else _distinct(dash, curves)) or [""]
        colours = _colours(series, curves, hue, hues)
        # A run keeps its marker, so that runs stay apart in grey too.
        mark_dash = self.crossed and (not series.colour_is_run or len(hues) == 1 or len(dashes) > len(DASHES))

        panels = len({curve.subject.panel for curve in series.everywhere})
        self.many = len(lines) / panels > MOST_BANDS
        self.banded = by_response or len(names) <= (MOST_CROSSED_BANDS if self.crossed else MOST_BANDS)
        base = style.line_look(crowded=len(lines) / panels > 8 and not self.crossed)
        for curve in curves:
            colour, rank = hues.index(hue(curve)), dashes.index(dash(curve)) if dash(curve) in dashes else 0
            curve.look = style.line_look(crowded=True) if len(curve.rows) > 12 else dict(base)
            curve.look |= {"color": colours[colour], "marker": _marker(rank if mark_dash else colour)}
            curve.look |= {"label": hue(curve) if by_response else self._name(curve)}
            if rank:
                curve.look["linestyle"] = DASHES[rank % len(DASHES)]
            if rank and not self.crossed:
                curve.look |= {"linewidth": theme.thick(1.1), "markersize": theme.marker(3.2)}
            curve.banded = self.banded and (not self.many or (curve.response or math.inf) == responses[0])
        for level in (curve for curve in series.everywhere if curve.is_level):
            own = next((curve.look for curve in curves if curve.family == level.family), None)
            shared = own if own and (any(level.family) or series.colour_is_run) else {"color": theme.muted()}
            level.look = {"color": shared["color"], "marker": shared["marker"] if mark_dash and own is shared else "D"}
        self.levels_as_points = self.crossed and bool(series.by)

        self.entries: list[tuple[Any, str]] = [
            (Line2D([], [], color=colours[index], marker="" if mark_dash else _marker(index), **base), name)
            for index, name in enumerate(hues)
            if name
        ]
        for rank, name in enumerate(dashes if len(dashes) > 1 else []):
            look: dict[str, Any] = {
                "linestyle": DASHES[rank % len(DASHES)],
                "marker": _marker(rank) if mark_dash else "",
            }
            look = base | look | ({"linewidth": theme.thick(1.1)} if rank and not self.crossed else {})
            self.entries.append((Line2D([], [], color=colours[0] if len(hues) == 1 else theme.muted(), **look), name))

    def _rule(self, curve: Curve) -> str:
        return curve.rule if self._several_rules and not curve.is_level else ""

    def _name(self, curve: Curve) -> str:
        return joined(curve.run, curve.part, self._rule(curve))

    def _keys(self, series: Series, curves: list[Curve], names: int, responses: int) -> tuple[Key, Key]:
        """What colour tells, and what dashes tell."""
        hue: Key = self._name
        dash: Key = _nothing
        if series.colour_is_run:
            hue, dash = (lambda curve: curve.run), (lambda curve: joined(curve.part, self._rule(curve)))
        elif series.by and len(self._runs) > 1:
            hue, dash = (lambda curve: curve.part), (lambda curve: joined(curve.run, self._rule(curve)))
        elif names == 1 < responses:
            return _response, _nothing
        if len(_distinct(dash, curves)) > 1:
            return hue, dash
        return hue if series.colour_is_run else self._name, _response if responses > 1 else _nothing


def _nothing(_curve: Curve) -> str:
    return ""


def _response(curve: Curve) -> str:
    return f"response {budget_label(curve.response)}"


def _distinct(key: Key, curves: list[Curve]) -> list[str]:
    return list(dict.fromkeys(map(key, curves)))


def _marker(index: int) -> str:
    return style.MARKERS[index % len(style.MARKERS)]


def _colours(series: Series, curves: list[Curve], hue: Key, hues: list[str]) -> list[Any]:
    if series.colour_is_run:
        given = {hue(curve): curve.subject.colours[0] for curve in curves if curve.subject.colours}
        spare = iter([colour for colour in theme.colours(len(hues)) if colour not in given.values()])
        return [given[name] if name in given else next(spare) for name in hues]
    for colours in {curve.subject.colours for curve in curves} - {()}:
        if len(colours) < len(hues):
            raise InputError(f"color= has {len(colours)} colours, and the chart needs {len(hues)}.", "color")
        return list(colours)
    return theme.colours(len(hues), ordered=hue is _response)
