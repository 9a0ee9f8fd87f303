"""What a report says, whatever its format."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from thinklab.analysis.cells import By
from thinklab.analysis.comparison import compare
from thinklab.analysis.price import GivenPrice, checked_price
from thinklab.analysis.recommendation import check_tolerance
from thinklab.analysis.summary import counted, in_points
from thinklab.analysis.verdicts import between_rules, between_runs
from thinklab.errors import InputError, ThinklabWarning
from thinklab.runs.notes import exact_json
from thinklab.runs.results import Results
from thinklab.views.charts import save_chart
from thinklab.views.columns import MOST_BY_VALUES, checked_columns
from thinklab.views.conversations import has_turns, shown_turns
from thinklab.views.exact import Exact
from thinklab.views.formats.findings import Finding, terms_of
from thinklab.views.markup import clipped, one_line
from thinklab.views.overview import Overview
from thinklab.views.tables import NOTHING, Table, comparison_table, parts_of

_LEADING = ["model", "dataset", "sampling"]
_HUB_OWNER = re.compile(r"^[\w.-]+/(?=[\w.-]+$)")
_MOST_TURNS, _LONGEST_TURN = 8, 4000
_MOST_CHANGES = 3  # of the settings, and of the runs, that a verdict lists
_MOST_CURVES = 40


class Chart(NamedTuple):
    name: str  # Fit for a file.
    heading: str
    runs: Any
    kind: str
    options: dict[str, Any]
    panels: bool = False  # It is a whole figure, with a caption of its own.

    def image(self, format: str, **options: Any) -> tuple[bytes, str]:
        """With the caption that must stand beside it, if any."""
        buffer, dpi = io.BytesIO(), 220 if self.panels else 150
        caption = save_chart(self.runs, buffer, self.kind, format=format, dpi=dpi, title="", **self.options | options)
        return buffer.getvalue(), caption * self.panels


class Section(NamedTuple):
    """A table, or only the notes that say why there is none."""

    heading: str
    table: Table | None
    notes: list[str]
    runs: tuple[Overview, ...] = ()


class Setting(NamedTuple):
    name: str
    values: list[Exact]  # Each different one, labelled with whose it is unless it is everyone's.


class Report:
    def __init__(
        self,
        runs: Any,
        tolerance: float,
        price: GivenPrice,
        title: str | None,
        server: str | None = None,
        by: By = None,
        columns: By = None,
    ) -> None:
        check_tolerance(tolerance)
        if title is not None and not isinstance(title, str):
            raise InputError(f"title is a text, not {title!r}.", "title")
        self.tolerance, self.price, self.given_title = tolerance, checked_price(price), title
        self.by = None if by in ([], ()) else by
        named, self.runs = _named(runs), []
        asked = checked_columns(columns, list(named.values()))
        for name, run in named.items():
            try:
                self.runs.append(Overview(run, name, tolerance, self.price, server, self.by, asked))
            except InputError as error:
                raise InputError(f"{name}: " * (len(named) > 1) + str(error), error.field) from None
        self.several = len(self.runs) > 1
        models = {overview.model for overview in self.runs}
        subject = _HUB_OWNER.sub("", models.pop()) if len(models) == 1 else f"these {len(models)} models"
        self.title = title or f"How long should {'the demo model' if subject == 'demo' else subject} think?"

    @cached_property
    def verdicts(self) -> list[Finding]:
        """Which run is better, and which of each run's rules."""
        found = []
        if self.several:
            of_runs = between_runs({each.name: {"": each.source} for each in self.runs})
            changes = (changed for _, changed in self._comparisons if changed)
            found.append(Finding.of_verdict(of_runs)._replace(facts=" ".join(islice(changes, _MOST_CHANGES))))
        for overview in self.runs:
            if verdict := between_rules({"": overview.source}):
                whose = f"{overview.name}: " * self.several
                found.append(Finding.of_verdict(verdict._replace(headline=whose + verdict.headline)))
        return found

    @cached_property
    def _comparisons(self) -> list[tuple[Section, str]]:
        return [_paired(self.runs[0], other) for other in self.runs[1:]]

    @cached_property
    def opening(self) -> list[Finding]:
        """The advice that follows the verdicts."""
        return [Finding.of_run(overview, overview.name * self.several) for overview in self.runs]

    @property
    def details(self) -> list[Finding]:
        """The advice that waits until after the tables."""
        return []

    @property
    def caveats(self) -> list[str]:
        return list(dict.fromkeys(caveat for overview in self.runs for caveat in overview.caveats))

    @property
    def terms(self) -> dict[str, str]:
        return terms_of([*self.verdicts, *self.opening, *self.details], in_points(self.tolerance), self.runs)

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
            sections.append(Section(heading, table, [] if table else [f"{overview.headline}."], (overview,)))
            if table and overview.split.by:
                heading = f"{heading + ', by' if heading else 'By'} {' and '.join(overview.split.by)}"
                sections.append(Section(heading, overview.table(brief=brief, split=True), [], (overview,)))
        return [*sections, *(section for section, _ in self._comparisons)]

    def conversations(self) -> dict[str, list[Exact]]:
        """By heading, for the formats that hold no traces: each run's first conversation, as the model was given it."""
        shown: dict[str, list[Exact]] = {}
        for overview in self.runs:
            settings = overview.source.settings
            problems = [problem for problem in overview.run.problems.values() if has_turns(problem, settings)]
            turns = [_turn(*each) for each in shown_turns(problems[0], settings, _MOST_TURNS)] if problems else None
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
            owners: dict[str, list[str]] = {}
            for overview, value in zip(self.runs, values, strict=True):
                owners.setdefault(value, []).append(overview.name)
            shown = [Exact.of("" if same else ", ".join(whose), value) for value, whose in owners.items()]
            groups[heading].append(Setting(name.removeprefix("versions."), shown))
        return {heading: settings for heading, settings in groups.items() if settings}


def _turn(role: str, text: str) -> Exact:
    """A system prompt is there to be copied, so it is never shortened."""
    if role == "system" or len(text) <= _LONGEST_TURN:
        return Exact.of(role, text)
    return Exact.of(f"{role} (the first {_LONGEST_TURN:,} of {len(text):,} characters)", text[:_LONGEST_TURN])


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
    if overview.split.by and len(parts_of(overview.split_summary)) <= MOST_BY_VALUES:
        yield "by", f"{grid.metric.title} by {' and '.join(overview.split.by)}", "budget", at | {"by": overview.by}
    if brief:
        return
    yield "lengths", grid.metric.worded("Lengths of {right} and {wrong} outputs"), "lengths", {}
    if not budgets:
        return
    for number, name in enumerate(overview.charted, 1):
        yield f"by{number}", f"{grid.metric.title} by {name}", "budget", at | {"by": name}
    yield "problems", "The thinking that each problem needs", "problems", at
    if grid.unit_samples.min() > 2 and overview.summary["majority_vote"].notna().any():  # two gain nothing
        yield "votes", "Think longer, or sample more?", "votes", at


def _paired(first: Overview, second: Overview) -> tuple[Section, str]:
    """With a sentence on how their settings differ, if they do."""
    heading = f"{second.name} against {first.name}"
    try:
        with warnings.catch_warnings(action="ignore", category=ThinklabWarning):  # The report itself says it all.
            comparison = compare(first.run, second.run)
    except InputError as error:
        return Section(heading, None, [str(error)], (first, second)), ""
    notes = [f"Paired on {counted(int(comparison['problems'].max()), 'common problem')}."]
    if differing := comparison.attrs["settings"]:
        notes.append(f"Their settings differ: {', '.join(differing)}.")
    notes.append("Each interval stands alone, so among many rows one may exclude zero by chance.")
    table = comparison_table(comparison, first.summary.attrs["off"], first.name, second.name)
    changes = [
        f"{name} {clipped(exact_json(new), 40)} instead of {clipped(exact_json(old), 40)}"
        for name, (old, new) in differing.items()
    ]
    if rest := changes[_MOST_CHANGES:]:
        changes[_MOST_CHANGES:] = [f"and {counted(len(rest), 'other change')}"]
    changed = f"Compared with {first.name}, run {second.name} has {', '.join(changes)}." * bool(changes)
    if first.grid.metric.needs_references:
        notes.append(f"The answers of both runs are compared with the references of {first.name}.")
        row = comparison.loc[comparison["total_tokens_a"].fillna(0).idxmax()]
        if row["problems"]:
            changed = (
                f"Against the references of {first.name}, the agreement of {second.name} is {row['agreement_b']:.1%} "
                f"and that of {first.name} {row['agreement_a']:.1%} ({row['cell']}). {changed}"
            ).strip()
    return Section(heading, table, notes, (first, second)), changed


def _recorded(overview: Overview) -> dict[str, Any]:
    run = overview.run
    rules = {label: {k: v for k, v in rule.to_json().items() if k != "label"} for label, rule in run.rules.items()}
    return {
        **{part: run.settings.get(part) for part in _LEADING},
        **{name: value for name, value in run.settings.items() if name != "note"},
        "rules": "\n".join(
            label if fields == {"kind": label} else f"{label} = {exact_json(fields)}" for label, fields in rules.items()
        ),
        "injected": overview.source.injected,
        "tokens generated": f"{run.cost.generated_tokens:,}",
        "tokens of a run per cell": f"{run.cost.per_cell_tokens:,}",
    }


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value if isinstance(value, str) else exact_json(value)
