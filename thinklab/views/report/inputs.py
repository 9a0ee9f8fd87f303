"""What a report is made from: its options, and the runs or the study with their scores and their advice."""

import copy
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from thinklab.analysis.cells import By
from thinklab.analysis.decisions.advice import MixRecommendation, Recommendation
from thinklab.analysis.decisions.recommend import recommend, usual_tolerance
from thinklab.analysis.price import Price
from thinklab.analysis.scores import Scores
from thinklab.analysis.study import StudyRuns, run_name, summarize_study
from thinklab.analysis.summary import summary_table
from thinklab.core.cell import CELL, SETTING
from thinklab.errors import InputError
from thinklab.runs.reader import RunFolder
from thinklab.views.columns import charted_columns, checked_columns, data_columns
from thinklab.views.markup import given_names, numbered, one_line, plain_names

_OWNER = re.compile(r"^[\w.-]+/")  # of a model on the Hub
_PATH = re.compile(r"(?:~?/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|file:)(?:[^/\\<>]*[/\\])*([^/\\<>]+)[/\\]*")


class ReportOptions(NamedTuple):
    tolerance: float | None = None
    price: Price | None = None
    title: str | None = None
    server: str | None = None
    by: By = None
    columns: By = None


class ReportedRun:
    """A run under the name that the report gives it, with nothing in its settings that points to a machine."""

    def __init__(self, name: str, run: RunFolder, options: ReportOptions, columns: Sequence[str] = ()) -> None:
        self.name, self.options = name, options
        self.run = copy.copy(run)
        self.run.settings = _without_paths(run.settings)
        self.scores = Scores.of(self.run)
        self.split = self.scores.split(options.by)
        self._asked_columns = columns

    @cached_property
    def charted_columns(self) -> list[str]:
        return charted_columns(self.run) if self.options.by is None else []

    @property
    def shown_columns(self) -> list[str]:
        """Those of the dataset's or the log's columns that the report may show."""
        shown = {*self.split.by, *self.charted_columns, *self._asked_columns}
        return [name for name in data_columns(self.run) if name in shown]

    @cached_property
    def summary(self) -> pd.DataFrame:
        return summary_table(self.scores)

    @cached_property
    def best(self) -> Recommendation | None:
        """The one cell for all problems. None if the run has no samples."""
        return self._recommend(by=None)

    @cached_property
    def advice(self) -> Recommendation | MixRecommendation | None:
        """With `by` it is always the mix. Taking the better of that and `best` would add up their error rates."""
        return self.best if self.options.by is None else self._recommend(self.options.by)

    def _recommend(self, by: By) -> Any:
        if not self.scores.cells:
            return None
        options = self.options
        return recommend(self.scores, options.tolerance, by=by, price=options.price, server=options.server)

    def marks(self, scores: Scores) -> pd.DataFrame:
        """For each row of the summary of `self.scores` or `self.split`: `recommended`, `certified` and any `cost`."""
        advice, price = self.advice, self.options.price
        recommended = pd.Series(advice.marks(scores) if advice else [], dtype=bool)
        marks = pd.DataFrame({"recommended": recommended, "certified": recommended & bool(advice and advice.certified)})
        return marks.assign(cost=scores.mean(price.of_rows(scores))) if price else marks


class Report:
    """One run, several to compare, or a study."""

    def __init__(self, runs: Any, options: ReportOptions, *, for_readers: bool = True) -> None:
        keys = list(runs.runs) if isinstance(runs, StudyRuns) else []
        named = _named({run_name(key): runs.runs[key] for key in keys} if keys else runs, for_readers)
        self.tolerance = usual_tolerance(named.values()) if options.tolerance is None else options.tolerance
        self.options = options = options._replace(tolerance=self.tolerance)
        columns = checked_columns(options.columns, list(named.values()))
        self.several = len(named) > 1
        self.runs: list[ReportedRun] = []
        for name, run in named.items():
            try:
                self.runs.append(ReportedRun(name, run, options, columns))
            except InputError as error:
                raise InputError(f"{name}: {error}" if self.several else str(error), error.field) from None
        self.by_key = dict(zip(keys, self.runs, strict=False))  # a study's runs, by model and dataset
        self.study = StudyRuns({key: run.scores for key, run in self.by_key.items()}) if keys else None

    @property
    def title(self) -> str:
        models = {model for model, _ in self.by_key} or {run.scores.settings.model.name for run in self.runs}
        subject = _OWNER.sub("", str(models.pop())) if len(models) == 1 else f"these {len(models)} models"
        return self.options.title or f"How long should {'the demo model' if subject == 'demo' else subject} think?"

    def prefix(self, run: ReportedRun) -> str:
        """What begins a heading that is about one of the runs."""
        return f"{run.name}: " if self.several else ""

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Of the study."""
        assert self.study
        return summarize_study(self.study, self.options.by, warn=False)

    @cached_property
    def marks(self) -> pd.DataFrame:
        """`ReportedRun.marks` for each row of the summary. An average has a cost, but is never recommended."""
        summary, parts = self.summary, []
        for (model, dataset), run in self.by_key.items():
            rows = summary.index[(summary["model"] == model) & (summary["dataset"] == dataset)]
            parts.append(run.marks(run.split).set_axis(rows))
        marks = pd.concat(parts).reindex(summary.index)
        marks[["recommended", "certified"]] = marks[["recommended", "certified"]].eq(True)
        if "cost" in marks:
            same_cell = [summary[name].map(str) for name in ("model", *summary.attrs["by"][2:], *CELL, SETTING)]
            marks["cost"] = marks["cost"].fillna(marks["cost"].groupby(same_cell, dropna=False).transform("mean"))
        return marks


def _named(runs: Any, for_readers: bool) -> dict[str, RunFolder]:
    """From a run, a list or a dict. A name that is taken gets a number. A program gets each folder's own name."""
    pairs = given_names(runs)
    if not pairs:
        raise InputError("There is no run to report on. Pass a run, or a list of runs.", "runs")
    for _, run in pairs:
        if not isinstance(run, RunFolder):
            kind = type(run).__name__
            raise InputError(f"A report is of runs, not of a {kind}. tl.load_run(path) opens one.", "runs")
    own = plain_names([(run.name, run.recorded) for _, run in pairs]) if for_readers else [run.name for _, run in pairs]
    names = numbered(one_line(name if given is None else given) for name, (given, _) in zip(own, pairs, strict=True))
    return {name: run for name, (_, run) in zip(names, pairs, strict=True)}


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops servers' addresses, and keeps only the last part of each path."""

    def shorten(value: Any) -> Any:
        if isinstance(value, dict):
            # A thinking marker, such as "/think", may look like a path.
            return {k: v if k.startswith("think_") else shorten(v) for k, v in value.items() if k != "address"}
        if isinstance(value, list):
            return [shorten(item) for item in value]
        if isinstance(value, str) and (path := _PATH.fullmatch(value)):
            return path[1]
        return value

    parts = [part for part in ("model", "dataset", "traces", "judge") if part in settings]
    return settings | {part: shorten(settings[part]) for part in parts}
