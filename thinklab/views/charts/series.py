"""Which curves a chart has, and how they are told apart: by colour for one difference, and by dashes for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib.lines import Line2D

from thinklab.analysis.cells import budget_label
from thinklab.errors import InputError
from thinklab.grading.metrics import MIXED_METRICS
from thinklab.views.charts.chart import (
    DEFAULT,
    Chart,
    NothingToShow,
    PlottedRun,
    as_list,
    attributed,
    listed,
    one_budget,
)
from thinklab.views.charts.style import DASHES, MARKERS, line_width, marker_size, markers, muted, palette

MAX_BANDS = 5
FEW_RULES = 2  # With more, their curves lie too close for a band each.
_MAX_DASHED_RESPONSES = 4
_MAX_CURVES = 40


@dataclass(eq=False)
class Curve:
    """The cells of one run, `by` value and rule that differ in one budget, or in their setting."""

    run: PlottedRun
    rule: str
    names: dict[str, str]  # its "run", "part", "rule" and "response"; empty where that goes without saying
    rows: pd.DataFrame
    capped: pd.DataFrame  # settings under a smaller thinking budget than that of `rows`
    has_settings: bool
    is_reference: bool  # No thinking is drawn as a level line to compare with.
    look: dict[str, Any] = field(default_factory=dict)  # options for `ax.plot`

    def name(self, aspects: Sequence[str] = ("run", "part", "rule")) -> str:
        return ", ".join(filter(None, (self.names[aspect] for aspect in aspects)))


class Series:
    """The curves of a chart. In a study, every choice is made for all panels at once, so that they share a legend.

    Attributes:
        along: The budget that varies along a curve, "thinking" or "response".
        cells: The chosen cells of each of this panel's runs.
        curves, references: This panel's curves, and its levels of no thinking.
        all_curves: Both of those, in every panel.
        rules: The labels of the curves' rules, if nothing else tells the curves apart by colour.
    """

    def __init__(self, chart: Chart, rule: str | Sequence[str] | None, response: Any) -> None:
        self._chart, self._titles, runs = chart, chart.titles, chart.runs
        if len({run.scores.metric for run in runs}) > 1:
            raise InputError(MIXED_METRICS, "runs")
        rules = self._chosen_rules(rule)
        cells = {run: run.cells[run.cells["rule"].isin(rules)] for run in runs}
        every = pd.concat(cells.values())
        if every.empty:
            raise NothingToShow
        thinking = every[every["thinks"]]
        self._several_runs, self._several_rules = len({run.name for run in runs}) > 1, thinking["rule"].nunique() > 1

        # Response budgets take the colours of a lone curve, or else dashes, if those are free and enough.
        self._colour_is_run = any(len(run.colours) == 1 for run in runs)
        differences = (self._several_runs or self._colour_is_run) + self._several_rules
        has_room = differences == 0 or (differences == 1 and every["response"].nunique() <= _MAX_DASHED_RESPONSES)
        steps = thinking.drop_duplicates(["thinking", "setting"], keep="last")
        self.along = "thinking"
        if response is DEFAULT and len(steps) <= 1 < every["response"].nunique():
            self.along = "response"
            scores = next(run.scores for run in runs if set(steps["rule"]) <= set(run.scores.labels))
            chart.selection += [scores.rule(cell.rule).describe(cell).short for cell in steps["cell"]]
        elif response is not DEFAULT:
            cells = self._at_one_response(cells, one_budget(every, "response", response))
        elif every["response"].nunique() > 1 and (chart.panel or chart.scores.by or not has_room):
            cells = self._at_one_response(cells, None)
        else:
            cells = {run: rows.assign(line=rows["response"].where(rows["thinks"])) for run, rows in cells.items()}

        self.all_curves = [curve for run, rows in cells.items() for curve in self._split(run, rows)]
        self.cells = {run: rows for run, rows in cells.items() if run.panel == chart.panel}
        self.curves = [curve for curve in self.all_curves if curve.run in self.cells and not curve.is_reference]
        self.references = [curve for curve in self.all_curves if curve.run in self.cells and curve.is_reference]
        if not self.curves and not self.references:
            raise NothingToShow
        if len(self.curves) > _MAX_CURVES:
            message = f"That makes {len(self.curves):,} curves, and a chart has room for {_MAX_CURVES}."
            raise InputError(f"{message} Choose fewer with by=, rule= or response=.", "by")
        self._assign_looks()

    @property
    def top_curves(self) -> list[Curve]:
        """Of the curves that differ only in their response budget, the one with the largest."""
        return list({curve.name(): curve for curve in self.curves}.values())

    @property
    def leading(self) -> Curve | None:
        """Of many rules, the curve whose band stands for all."""
        return self.main if len(self.rules) > FEW_RULES else None

    @property
    def main(self) -> Curve | None:
        """That of the baseline's rule, or else the first."""
        if not self.curves:
            return None
        baseline = self.curves[0].run.scores.baseline
        return max(self.top_curves, key=lambda curve: baseline is not None and curve.rule == baseline.rule)

    def _chosen_rules(self, rule: str | Sequence[str] | None) -> list[str]:
        known = list(dict.fromkeys(label for run in self._chart.runs for label in run.scores.labels))
        rules = known if rule is None else as_list(rule)
        if not rules or any(label not in known for label in rules):
            raise InputError(f"rule={rule!r} is not among the rules here: {listed(known)}.", "rule")
        if len(rules) == 1 < len(known):
            self._chart.selection.append(self._titles[rules[0]])
        return rules

    def _at_one_response(
        self, cells: dict[PlottedRun, pd.DataFrame], size: float | None
    ) -> dict[PlottedRun, pd.DataFrame]:
        """By default each run's largest. In a study, the largest in all of a model's panels, like its average."""
        available = {run: set(rows["response"]) for run, rows in cells.items() if len(rows)}
        chosen = {}
        for run, sizes in available.items():
            common = sizes.intersection(*(available[other] for other in available if other.name == run.name))
            chosen[run] = max(common or sizes) if size is None else size
        labels = {run: budget_label(budget) for run, budget in chosen.items()}
        self._chart.selection.append(f"response {attributed(labels)}")
        return {run: rows[rows["response"] == chosen.get(run)] for run, rows in cells.items()}

    def _split(self, run: PlottedRun, cells: pd.DataFrame) -> list[Curve]:
        """Where the cells have a `line`, each response budget in it is a curve of its own."""
        lines = cells["line"].fillna(-1) if "line" in cells else -1
        curves = []
        for (part, rule, response), rows in cells.assign(line=lines).groupby(["part", "rule", "line"], sort=False):
            is_reference = self.along == "thinking" and not rows["thinks"].iloc[0]
            one_setting_at_many_budgets = rows["setting"].nunique() == 1 < rows["thinking"].nunique()
            has_settings = self.along == "thinking" and all(rows["setting"]) and not one_setting_at_many_budgets
            capped = (rows["thinking"] < rows["thinking"].max()) & has_settings
            names = {
                "run": run.name if self._several_runs or run.labelled else "",
                "part": part,
                "rule": self._titles[rule]
                if (self._several_rules or self.along == "response") and not is_reference
                else "",
                "response": f"response {budget_label(response)}" if response >= 0 else "",
            }
            curves.append(Curve(run, rule, names, rows[~capped], rows[capped], has_settings, is_reference))
        return curves

    def _assign_looks(self) -> None:
        """The first aspect in which the curves differ has the colours, and the others together have the dashes."""
        lines = [curve for curve in self.all_curves if not curve.is_reference]
        lines.sort(key=lambda curve: -curve.rows["response"].iloc[0])  # The largest is the first, and so is solid.
        # A run that has only the rule "off" needs a colour and a name too.
        named = {"run": self.all_curves, "part": self.all_curves, "rule": lines, "response": lines}
        aspects = [aspect for aspect in ("part", "run", "rule", "response") if len(_names(named[aspect], [aspect])) > 1]
        hue = "run" if self._colour_is_run or not aspects else aspects[0]
        dash = [aspect for aspect in aspects if aspect != hue]
        hue_names = [hue] if "run" in aspects or hue == "run" else ["run", hue]  # A lone run's label is shown too.
        hues, dashes = _names(named[hue], hue_names), _names(lines, dash)
        colours = self._colours(hues, ordered=hue == "response")
        # A run keeps its marker whichever it has of the two, so that runs stay apart in grey.
        marker_follows_dash = "run" in dash or len(hues) == 1 or len(dashes) > len(DASHES)
        crowded = len(self.curves) > 8
        self.rules = list(dict.fromkeys(curve.rule for curve in lines)) if hue == "rule" else []

        def look(colour: Any, marker: int | None, dash_index: int) -> dict[str, Any]:
            options = markers(crowded or any(len(curve.rows) > 12 for curve in lines))
            if self.rules and marker is not None and not marker_follows_dash:
                # Rules share their trunks, and so often a point. Hollow markers of falling size nest there.
                size = marker_size(0.85 + min(0.3, 0.9 / len(hues)) * (len(hues) - 1 - marker))
                options = {"markersize": size, "markerfacecolor": "none", "markeredgewidth": line_width(0.6)}
            return options | {
                "color": colour,
                "marker": "" if marker is None else MARKERS[marker % len(MARKERS)],
                "linestyle": DASHES[dash_index % len(DASHES)],
                "linewidth": line_width((0.75 if dash_index else 1) * (0.6 if len(self.rules) > FEW_RULES else 1)),
            }

        for curve in self.all_curves:
            if curve.is_reference and (hue not in ("run", "part") or len(hues) == 1):
                curve.look = {"color": muted(), "marker": "D"}
                continue
            relatives = [curve.name(dash)] if not curve.is_reference else _names(_family(curve, lines), dash)
            hue_index, dash_index = hues.index(curve.name(hue_names)), dashes.index(relatives[0]) if relatives else 0
            curve.look = look(colours[hue_index], dash_index if marker_follows_dash else hue_index, dash_index)
            curve.look["label"] = curve.name(hue_names) if hue == "response" else curve.name()

        keys = [(look(colours[i], None if marker_follows_dash else i, 0), name) for i, name in enumerate(hues)]
        grey = colours[0] if len(hues) == 1 else muted()
        keys += [(look(grey, i if marker_follows_dash else None, i), name) for i, name in enumerate(dashes)]
        self._chart.legend += [(Line2D([], [], **options), name) for options, name in keys if name]

    def _colours(self, hues: list[str], *, ordered: bool) -> list[Any]:
        if self._colour_is_run:
            given = {curve.names["run"]: curve.run.colours[0] for curve in self.all_curves if curve.run.colours}
            spare = iter([colour for colour in palette(len(hues)) if colour not in given.values()])
            return [given[name] if name in given else next(spare) for name in hues]
        colours = self._chart.runs[0].colours
        if colours and len(colours) < len(hues):
            raise InputError(f"color= has {len(colours)} colours, and the chart needs {len(hues)}.", "color")
        return list(colours or palette(len(hues), ordered))


def _names(curves: list[Curve], aspects: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(curve.name(aspects) for curve in curves))


def _family(reference: Curve, lines: list[Curve]) -> list[Curve]:
    """The curves of the same run and `by` value."""
    return [curve for curve in lines if curve.name(("run", "part")) == reference.name(("run", "part"))]
