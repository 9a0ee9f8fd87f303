"""What a report says, whatever its format."""

from __future__ import annotations

import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from thinklab.analysis.comparison import compare
from thinklab.analysis.recommendation import check_tolerance
from thinklab.analysis.summary import counted
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.metrics import REFERENCE
from thinklab.runs.results import COLUMNS, Results
from thinklab.views.charts import save_chart
from thinklab.views.conversations import Turn, has_turns, shown_turns
from thinklab.views.markup import clipped, one_line
from thinklab.views.overview import Overview
from thinklab.views.tables import NOTHING, Table, comparison_table

_LEADING = ["model", "dataset", "sampling"]
_HUB_OWNER = re.compile(r"^[\w.-]+/(?=[\w.-]+$)")
_LONGEST_SETTING = 2000
_MOST_TURNS, _LONGEST_TURN = 8, 400
_MOST_CURVES, _MOST_BY_VALUES, _MOST_BY_CHARTS = 40, 10, 2


class Chart(NamedTuple):
    name: str  # Fit for a file.
    heading: str
    runs: Any
    kind: str
    options: dict[str, Any]

    def image(self, format: str, dpi: float = 150) -> bytes:
        buffer = io.BytesIO()
        save_chart(self.runs, buffer, self.kind, format=format, dpi=dpi, title="", **self.options)
        return buffer.getvalue()


class Section(NamedTuple):
    """A table, or only the notes that say why there is none."""

    heading: str
    table: Table | None
    notes: list[str]


class Setting(NamedTuple):
    name: str
    values: list[str]  # One if all runs agree, else one for each.


class Report:
    def __init__(
        self, runs: Any, tolerance: float, price: float | None, title: str | None, server: str | None = None
    ) -> None:
        check_tolerance(tolerance)
        if price is not None and (
            isinstance(price, bool) or not pd.api.types.is_number(price) or not 0 <= price < 1e300
        ):
            raise InputError(f"price is the cost of a million generated tokens, 0 or more, not {price!r}.", "price")
        if title is not None and not isinstance(title, str):
            raise InputError(f"title is a text, not {title!r}.", "title")
        self.tolerance, self.price, self.given_title = tolerance, price, title
        self.runs = [Overview(run, name, tolerance, price, server) for name, run in _named(runs).items()]
        self.several = len(self.runs) > 1
        models = {overview.model for overview in self.runs}
        subject = _HUB_OWNER.sub("", models.pop()) if len(models) == 1 else f"these {len(models)} models"
        self.title = title or f"How long should {'the demo model' if subject == 'demo' else subject} think?"

    def charts(self) -> list[Chart]:
        """The main chart first. A chart that would say nothing of these runs is left out."""
        started = [overview for overview in self.runs if overview.grid.scored.any()]
        charts = []
        if started:
            runs = {overview.name: overview.source for overview in started}
            alike = len({overview.grid.metric for overview in started}) == 1
            if alike and sum(len(overview.grid.mechanisms) for overview in started) <= _MOST_CURVES:
                data = {overview.source.settings.dataset.hash for overview in started}
                whose = "On problems that differ between runs: " if len(data) > 1 else ""
                paired = any(len(overview.grid.cells) > 1 for overview in started)
                charts += _curves(runs, "", whose, paired, started[0])
        overlaid = bool(charts)
        for number, overview in enumerate(self.runs, 1):
            prefix, whose = (f"run{number}-", f"{overview.name}: ") if self.several else ("", "")
            if overview.grid.scored.any() and not overlaid and len(overview.grid.mechanisms) <= _MOST_CURVES:
                charts += _curves(overview.source, prefix, whose, False, overview)
            for name, heading, kind, options in _own_charts(overview, brief=self.several):
                charts.append(Chart(prefix + name, whose + heading, overview.source, kind, options))
        return charts

    def sections(self, *, brief: bool = False) -> list[Section]:
        """Each run's summary, then each later run paired with the first."""
        sections = []
        for overview in self.runs:
            heading = overview.name if self.several else ""
            table = overview.table(brief=brief) if overview.grid.cells else None
            sections.append(Section(heading, table, [] if table else [f"{overview.headline}."]))
        return [*sections, *(_paired(self.runs[0], other) for other in self.runs[1:])]

    def conversations(self) -> dict[str, list[Turn]]:
        """By heading, for the formats that hold no traces: each run's first conversation, as the model was given it."""
        shown: dict[str, list[Turn]] = {}
        for overview in self.runs:
            settings = overview.source.settings
            problems = [problem for problem in overview.run.problems.values() if has_turns(problem, settings)]
            turns = shown_turns(problems[0], settings, _MOST_TURNS, _LONGEST_TURN) if problems else None
            if turns and turns not in shown.values():
                whose = f"{overview.name}: " * self.several
                shown[f"{whose}Conversation {one_line(problems[0].id, 60)}, the first of {len(problems):,}"] = turns
        return shown

    def settings(self) -> dict[str, list[Setting]]:
        """By heading. Where there are several runs, what differs comes first."""
        named = {} if self.several else {"run": self.runs[0].name}
        flat = [dict(_flattened(named | _recorded(overview))) for overview in self.runs]
        groups: dict[str, list[Setting]] = {"Settings that differ": [], "Settings": [], "Versions and hardware": []}
        for name in dict.fromkeys(name for settings in flat for name in settings):
            values = [settings.get(name, NOTHING) for settings in flat]
            same = len(set(values)) == 1
            machine = name.startswith(("versions.", "hardware."))
            heading = "Versions and hardware" if machine else "Settings" if same else "Settings that differ"
            shown = [clipped(value, _LONGEST_SETTING) for value in values[: 1 if same else None]]
            groups[heading].append(Setting(name.removeprefix("versions."), shown))
        return {heading: settings for heading, settings in groups.items() if settings}

    def attributed(self, setting: Setting) -> list[str]:
        """A setting's values, with whose each is if they differ."""
        if len(setting.values) == 1:
            return setting.values
        names: dict[str, list[str]] = {}
        for overview, value in zip(self.runs, setting.values, strict=True):
            names.setdefault(value, []).append(overview.name)
        return [f"{', '.join(whose)}: {value}" for value, whose in names.items()]


def _named(runs: Any) -> dict[str, Results]:
    listed = isinstance(runs, Sequence) and not isinstance(runs, str)
    pairs = list(runs.items()) if isinstance(runs, Mapping) else [(None, run) for run in (runs if listed else [runs])]
    if not pairs:
        raise InputError("There is no run to report on. Pass a run, or a list of runs.", "runs")
    named: dict[str, Results] = {}
    for given, run in pairs:
        if not isinstance(run, Results):
            raise InputError(
                f"A report is of runs, not of a {type(run).__name__}. tl.load_run(path) opens one.", "runs"
            )
        name = stem = one_line(run.name if given is None else str(given))
        count = 1
        while name in named:
            count += 1
            name = f"{stem} ({count})"
        named[name] = run
    return named


def _curves(runs: Any, prefix: str, whose: str, paired: bool, first: Overview) -> list[Chart]:
    headings = {"tokens": f"{first.grid.metric.title} against tokens used", "difference": "What each budget loses"}
    kinds = list(headings)[: 2 if paired else 1]
    return [Chart(prefix + kind, whose + headings[kind], runs, kind, first.marking) for kind in kinds]


def _own_charts(overview: Overview, brief: bool) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """The name, heading, kind and options of each chart that shows one run, at the rule of its recommendation."""
    grid, best = overview.grid, overview.best
    if best is None or not grid.scored.any():
        return
    rule = best.rule if grid.thinks(best.rule) else best.baseline.rule
    cells, at = [cell for cell in grid.cells if cell.rule == rule], {"rule": rule}
    budgets = len({(cell.thinking_budget, cell.setting) for cell in cells}) > 1
    if budgets and len({cell.response_budget for cell in cells}) > 1:
        yield "heatmap", "Thinking against response budget", "heatmap", at | overview.marking
    yield "outcomes", "How the outputs ended", "outcomes", at
    if brief:
        return
    yield "lengths", grid.metric.worded("Lengths of {right} and {wrong} outputs"), "lengths", {}
    if not budgets:
        return
    for number, name in enumerate(_by_columns(overview.run)[:_MOST_BY_CHARTS], 1):
        yield f"by{number}", f"{grid.metric.title} by {name}", "budget", at | {"by": name}
    yield "problems", "The thinking that each problem needs", "problems", at
    if grid.unit_samples.min() > 2 and not grid.metric.needs_references:  # A vote of two gains nothing.
        yield "votes", "Think longer, or sample more?", "votes", at


def _by_columns(run: Results) -> list[str]:
    """The metadata that splits the problems into a few groups of some size."""
    metadata = pd.DataFrame([problem.metadata for problem in run.problems.values()])
    most = min(_MOST_BY_VALUES, len(metadata) // 5)
    names = [name for name in metadata if 2 <= metadata[name].nunique(dropna=False) <= most]
    return [
        f"problem_{name}" if name in (*COLUMNS, REFERENCE) and f"problem_{name}" in run.samples else name
        for name in names
    ]


def _paired(first: Overview, second: Overview) -> Section:
    heading = f"{second.name} against {first.name}"
    try:
        with warnings.catch_warnings(action="ignore", category=ThinklabWarning):  # The report itself says it all.
            comparison = compare(first.run, second.run)
    except InputError as error:
        return Section(heading, None, [str(error)])
    notes = [f"Paired on {counted(int(comparison['problems'].max()), 'common problem')}."]
    if differing := comparison.attrs["settings"]:
        notes.append(f"Their settings differ: {', '.join(differing)}.")
    return Section(heading, comparison_table(comparison, first.summary.attrs["off"], first.name, second.name), notes)


def _recorded(overview: Overview) -> dict[str, Any]:
    run = overview.run
    rules = {label: {k: v for k, v in rule.to_json().items() if k != "label"} for label, rule in run.rules.items()}
    return {
        **{part: run.settings.get(part) for part in _LEADING},
        **{name: value for name, value in run.settings.items() if name != "note"},
        "rules": "\n".join(
            label if fields == {"kind": label} else f"{label} = {json.dumps(fields, ensure_ascii=False)}"
            for label, fields in rules.items()
        ),
        "tokens generated": f"{run.cost.generated_tokens:,}",
        "tokens of a run per cell": f"{run.cost.per_cell_tokens:,}",
    }


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
