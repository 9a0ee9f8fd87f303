"""What the report of a study says: one verdict, one figure and one table, and then each run's advice."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.study import AVERAGE, StudyRuns, run_name, summarize_study
from thinklab.analysis.summary import counted, in_points
from thinklab.analysis.verdicts import Verdict, between_rules, between_runs
from thinklab.runs.cells import CELL, SETTING
from thinklab.runs.notes import without_remedy
from thinklab.views.columns import MOST_BY_VALUES
from thinklab.views.formats.content import Chart, Report, Section
from thinklab.views.formats.findings import Finding
from thinklab.views.study import study_table
from thinklab.views.tables import STAR, Table, cost_column, difference_columns, parts_of

WIDTH = 6.75  # inches, which fill a page of one column or of two
_LIKELY = "†"


class StudyReport(Report):
    def __init__(self, study: StudyRuns, *options: Any) -> None:
        super().__init__({run_name(key): run for key, run in study.runs.items()}, *options)
        self.overviews = dict(zip(study.runs, self.runs, strict=True))
        self.study = copy.copy(study)
        self.study.sources = {key: overview.source for key, overview in self.overviews.items()}  # without paths
        if len(study.models) > 1 and not self.given_title:
            self.title = f"How long should these {len(study.models)} models think?"

    @cached_property
    def summary(self) -> pd.DataFrame:
        return summarize_study(self.study, self.by, warn=False)

    @cached_property
    def marks(self) -> pd.DataFrame:
        """`Overview.marks` for each row of the summary. An average has a cost, and no recommendation."""
        summary = self.summary
        own = [
            overview.marks(split=True).set_axis(summary.index[(summary[["model", "dataset"]] == list(key)).all(axis=1)])
            for key, overview in self.overviews.items()
        ]
        marks = pd.concat(own).reindex(summary.index)
        marks[["recommended", "certified"]] = marks[["recommended", "certified"]].eq(True)
        if "cost" in marks:
            keys = [summary[name].map(str) for name in ("model", *summary.attrs["by"][2:], *CELL, SETTING)]
            marks["cost"] = marks["cost"].fillna(marks["cost"].groupby(keys, dropna=False).transform("mean"))
        return marks

    @property
    def facts(self) -> str:
        return f"{', '.join(self.study.models)} on {', '.join(self.study.datasets)}"

    @property
    def caveats(self) -> list[str]:
        return self.summary.attrs["caveats"]

    @cached_property
    def verdicts(self) -> list[Finding]:
        study, independent = self.study, not self.study.overlaps
        sources = {model: study.sources_of(model) for model in study.models}
        found = [between_runs(sources, independent=independent, noun="models")] if len(sources) > 1 else []
        for model, own in sources.items():
            if verdict := between_rules(own, independent=independent):
                averaged = [f"These figures are averages over {', '.join(own)}."] * (len(own) > 1)
                headline = f"{model}: {verdict.headline}" if len(sources) > 1 else verdict.headline
                if len(own) < len(study.datasets):
                    headline += f" (compared on {' and '.join(own)} only)"
                found.append(Verdict(headline, [*verdict.lines, *averaged], verdict.decided))
        first, *others = map(Finding.of_verdict, found or [self._savings()])
        return [first._replace(facts=self.facts, caveats=list(map(without_remedy, self.caveats))), *others]

    @property
    def opening(self) -> list[Finding]:
        return []

    @cached_property
    def details(self) -> list[Finding]:
        return [Finding.of_run(overview, overview.name) for overview in self.runs]

    def charts(self) -> list[Chart]:
        if not any(overview.grid.scored.any() for overview in self.runs):
            return []
        options: dict[str, Any] = {"width": WIDTH}
        if self.by and len(parts_of(self.summary, skip=2)) <= MOST_BY_VALUES:
            options["by"] = self.by
        return [Chart("study", f"{self.study.metric.title} against tokens used", self.study, "tokens", options, True)]

    def sections(self, *, brief: bool = False) -> list[Section]:
        if self.summary.empty:
            return [Section("", None, ["No samples yet."])]
        marks = self.marks
        signs = np.select([marks["certified"], marks["recommended"] & ~self.summary["baseline"]], [STAR, _LIKELY], "")
        summary = self.summary.assign(**{"#mark": signs, "#cost": marks.get("cost", np.nan)})
        more = difference_columns("that of the same model") if summary["difference"].notna().any() else []
        more += [cost_column(self.price)] if self.price else []
        whole, groups = study_table(self.study, summary, more=more), {}
        for part, rows in parts_of(summary, skip=2).items():
            for model, own in study_table(self.study, rows, more=more, like=summary).groups.items():
                groups[model, part] = own
        order = sorted(groups, key=lambda key: self.study.models.index(key[0]))
        table = Table(whole.columns, {", ".join(filter(None, key)): groups[key] for key in order})
        said = [f"{self.study.metric.title} in percent."]
        averaged = len(self.study.datasets) > 1 and AVERAGE in set(summary["dataset"])
        said += ["The columns after the average are averages too."] * averaged
        said += [f"{STAR} is certified to lose at most {in_points(self.tolerance)} on that dataset."] * (STAR in signs)
        said += [f"{_LIKELY} is the best estimate for that dataset, and is not certified."] * (_LIKELY in signs)
        return [Section("", table, [" ".join(said)])]

    def _savings(self) -> Verdict:
        """For one model under one rule, which has no rival."""
        bests = {dataset: overview.advice for (_, dataset), overview in self.overviews.items()}
        shares = [best.tokens_saved / best.baseline_tokens for best in bests.values() if best and best.certified]
        lines = [
            f"{name}: {best.finding} {' '.join(best.evidence)}"
            for name, best in bests.items()
            if best and best.problems
        ]
        datasets, loss = counted(len(bests), "dataset"), in_points(self.tolerance)
        if not shares:
            return Verdict(
                f"No saving is shown to lose at most {loss} of {self.study.metric.name}, on {datasets}", lines
            )
        saved = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
        return Verdict(
            f"On {len(shares)} of {datasets}, less thinking saves {saved} of the tokens and loses at most {loss}",
            lines,
            True,
        )
