"""`Run`: a stored sweep, with its tables, charts and reports at hand."""

from __future__ import annotations

import os
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from thinklab.analysis.cells import By
from thinklab.analysis.problems import problem_table
from thinklab.analysis.recommendation import Recommendation, recommend
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import pareto_front, summarize_source
from thinklab.analysis.votes import sample_more
from thinklab.errors import ThinklabError
from thinklab.grading.pool import Grader
from thinklab.runs.regrade import regrade
from thinklab.runs.results import Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from thinklab.views.explorer import Explorer


class Run(Results):
    """`samples` has a row for each cell, problem and sample; `complete` is False for a partial run."""

    def summary(self, by: By = None, k: int | None = None) -> pd.DataFrame:
        """A row per cell (and value of `by`): accuracy with its 95% interval, tokens, and how the outputs ended."""
        source = RunView(self)
        return summarize_source(source, source.grid(by), k)

    def pareto(self, by: By = None) -> pd.DataFrame:
        """The cells that no other beats in accuracy without costing more, cheapest first."""
        return pareto_front(self.summary(by))

    def per_problem(self, *, per_sample: bool = False) -> pd.DataFrame:
        """For each problem, the budget from which it stays right, and whether more thinking turned it wrong."""
        return problem_table(self.samples, per_sample=per_sample, rules=self.rules)

    def sample_more(self, k: int | Iterable[int] | None = None, *, by: By = None) -> pd.DataFrame:
        """pass@k and majority vote, beside one longer sample of the same cost."""
        return sample_more(self.samples, k, by=by, rules=self.rules)

    def recommend(
        self, tolerance: float = 0.02, *, price: float | None = None, rule: str | None = None
    ) -> Recommendation:
        """The cheapest cell that loses at most `tolerance`, at 95% confidence. `price` is per million tokens."""
        return recommend(self, tolerance, price=price, rule=rule)

    def plot(self, kind: str = "tokens", *, ax: Axes | None = None, **options: Any) -> Axes:
        """A chart, by default of accuracy against the tokens used."""
        from thinklab.views.charts import plot

        return plot(self, kind, ax=ax, **options)

    def explore(self, only: str = "all", search: str = "") -> Explorer:
        """A Jupyter widget that follows any sample across the budgets.

        It starts with the filter `only` (wrong, turned wrong, leaked, derailed, cut or no answer), and with the
        problems whose id or question holds `search`.
        """
        if find_spec("ipywidgets") is None:
            raise ThinklabError("The explorer needs ipywidgets: pip install 'thinklab[notebooks]'.")
        from thinklab.views.explorer import Explorer

        return Explorer(self, only, search)

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        tolerance: float = 0.02,
        price: float | None = None,
        title: str | None = None,
        table: str = "summary",
    ) -> Path:
        """Write a report as .html, .md, .pdf or .tex, or the `table` "summary" or "samples" as .csv or .parquet."""
        from thinklab.views.report import write_report

        return write_report(self, path, tolerance=tolerance, price=price, title=title, table=table)

    def regrade(self, grader: Grader = None, *, out: str | os.PathLike[str] | None = None) -> Run:
        """This run graded by a kind, by a function `(reply, answer)`, or again by each problem's kind.

        The run itself stays as it is. The new one lives in memory, unless `out` names a new folder for it.
        """
        return regrade(self, grader, out)

    def __repr__(self) -> str:
        state = "" if self.complete else ", partial"
        names = f"{self.settings['model']['name']} on {self.settings['dataset']['name']}"
        return f"<Run {self.name!r}: {names}, {len(self.problems):,} problems, {len(self.samples):,} rows{state}>"

    def _repr_html_(self) -> str:
        from thinklab.views.overview import run_html

        return run_html(self)
