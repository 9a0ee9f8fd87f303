"""One run at a glance: what a report says of it, and what a notebook shows."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.cells import By, SampleGrid
from thinklab.analysis.mix import MixRecommendation, recommend_mix
from thinklab.analysis.price import Price
from thinklab.analysis.recommendation import Recommendation, recommend_from
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import counted, summarize_grid
from thinklab.runs.results import Results
from thinklab.views import markup
from thinklab.views.columns import charted_columns, data_columns
from thinklab.views.tables import Table, summary_table

TOLERANCE = 0.02
EMPTY = "No samples yet"
_NOTEBOOK_CELLS = 24
_PATH = re.compile(r"(?:~?/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|file:)(?:[^/\\<>]*[/\\])*([^/\\<>]+)[/\\]*")


class Overview:
    def __init__(
        self,
        run: Results,
        name: str,
        tolerance: float = TOLERANCE,
        price: Price | None = None,
        server: str | None = None,
        by: By = None,
        columns: Sequence[str] = (),
    ) -> None:
        self.name, self.tolerance, self.price, self.server = name, tolerance, price, server
        self.run = copy.copy(run)
        self.run.settings = _without_paths(run.settings)
        self.source = RunView(self.run)
        self.grid = self.source.grid()
        self.by, self.split = by, self.source.grid(by)
        self.charted = charted_columns(run) if by is None else []
        shown = {*self.split.by, *self.charted, *columns}
        self.shown_columns = [name for name in data_columns(run) if name in shown]
        self.caveats = self.source.caveats(self.grid)
        self.model, self.dataset = self.source.settings.model.name, self.source.settings.dataset.name

    @cached_property
    def summary(self) -> pd.DataFrame:
        return summarize_grid(self.grid)

    @cached_property
    def best(self) -> Recommendation | None:
        if not self.grid.cells:
            return None
        return recommend_from(self.source, self.grid, self.tolerance, price=self.price, server=self.server)

    @cached_property
    def split_summary(self) -> pd.DataFrame:
        return self.summary if self.by is None else summarize_grid(self.split)

    @cached_property
    def advice(self) -> Recommendation | MixRecommendation | None:
        """With `by` it is always the mix. Taking the better of that and `best` would add up their error rates."""
        if self.by is None or not self.grid.cells:
            return self.best
        return recommend_mix(self.source, self.by, self.tolerance, price=self.price, server=self.server)

    def marks(self, *, split: bool) -> pd.DataFrame:
        """For each row of the summary, or of the split one: `recommended`, `certified` and, with a price, `cost`."""
        grid, advice = self.split if split else self.grid, self.advice
        chosen = pd.Series(self._chosen(grid), dtype=bool)
        marks = pd.DataFrame({"recommended": chosen, "certified": chosen & bool(advice and advice.certified)})
        return marks.assign(cost=grid.mean(self.price.of_rows(grid))) if self.price else marks

    def _chosen(self, grid: SampleGrid) -> list[bool]:
        if not isinstance(advice := self.advice, MixRecommendation):
            return [advice is not None and cell == advice.cell for cell in grid.cells]
        if not grid.by:
            return [set(advice.cells.values()) == {cell} for cell in grid.cells]

        def categories(table: pd.DataFrame) -> list[tuple[str, ...]]:
            return [tuple(map(str, row)) for row in table.iloc[:, : len(grid.by)].itertuples(index=False)]

        cells = dict(zip(categories(advice.table), advice.cells.values(), strict=True))
        return [cells.get(key) == cell for key, cell in zip(categories(grid.keys), grid.cells, strict=True)]

    @property
    def marking(self) -> dict[str, Any]:
        """The options with which a chart marks the same recommendation. It cannot mark a mix."""
        if self.by is not None:
            return {"tolerance": None}
        return {"tolerance": self.tolerance, "server": self.server, "price": self.price}

    def table(self, *, brief: bool = False, split: bool = False) -> Table:
        summary = self.split_summary if split else self.summary
        return summary_table(summary, self.marks(split=split), self.price, brief=brief)

    @property
    def headline(self) -> str:
        return self.best.headline if self.best else EMPTY

    @property
    def finding(self) -> str:
        return self.best.findings[0] if self.best else "Run the same sweep again to continue it."

    @property
    def facts(self) -> list[str]:
        grid, asked = self.grid, len(self.run.problems)
        met = len(np.unique(grid.problem[grid.counted]))
        facts = [f"Model {self.model}", f"dataset {self.dataset}"]
        facts.append(counted(asked, "problem") if met == asked else f"{met:,} of {counted(asked, 'problem')}")
        if grid.cells:
            least, most = int(grid.unit_samples.min()), int(grid.unit_samples.max())
            facts.append(f"{'' if least == most else f'{least:,} to '}{counted(most, 'sample')} each")
            facts.append(counted(len(grid.cells), "cell"))
            facts += [f"rule {label}" for label in grid.mechanisms if len(grid.mechanisms) == 1]
        return facts


def run_html(run: Results) -> str:
    """For a notebook. Of a large grid it shows the cells on the Pareto front, the baseline and the recommendation."""
    overview = Overview(run, run.name)
    summary, best = summarize_grid(overview.grid, votes=False), overview.best
    if best and len(summary) > _NOTEBOOK_CELLS:
        front = summary.index[summary["pareto"]]
        kept = [
            *front[:: -(-len(front) // _NOTEBOOK_CELLS)],
            *map(overview.grid.cells.index, (best.cell, best.baseline)),
        ]
        summary = summary[summary.index.isin(kept)]
    table = summary_table(summary, overview.marks(split=False).loc[summary.index], brief=True)
    return str(markup.render("run.html", overview=overview, table=table))


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A server's address is nobody else's business, and of a path that names a model only the last part is."""

    def short(value: Any) -> Any:
        if isinstance(value, dict):
            kept = {key: item for key, item in value.items() if key != "address"}
            return {key: item if key.startswith("think_") else short(item) for key, item in kept.items()}
        if isinstance(value, list):
            return [short(item) for item in value]
        return match[1] if isinstance(value, str) and (match := _PATH.fullmatch(value)) else value

    return settings | {
        part: short(settings[part]) for part in ("model", "dataset", "traces", "judge") if part in settings
    }
