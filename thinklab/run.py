"""`Run`: a stored sweep, with its tables, charts and reports at hand.

The views are imported when they are first used, so that opening a run does not wait for Matplotlib or ipywidgets.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import pandas as pd

from thinklab.analysis.cells import By
from thinklab.analysis.decisions.advice import MixRecommendation, Recommendation
from thinklab.analysis.decisions.best import BestCell, best_cell
from thinklab.analysis.decisions.recommend import recommend
from thinklab.analysis.efficiency import TokenRange, efficiency
from thinklab.analysis.per_problem import problem_table
from thinklab.analysis.price import GivenPrice
from thinklab.analysis.summary import pareto_front, summarize
from thinklab.analysis.votes import sample_more
from thinklab.errors import InputError, ThinklabError
from thinklab.grading.pool import GraderChoice, GradingPool
from thinklab.runs.reader import RunFolder
from thinklab.sweeps.regrade import regrade

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from thinklab.views.explorer.widget import Explorer


class Run(RunFolder):
    """A stored sweep. `tl.sweep`, `tl.import_traces` and `tl.load_run` return these.

    Attributes:
        samples: A table with a row for each cell, problem and sample.
        problems: The problems, by id.
        rules: The rules, by label.
        settings: All that the run records of its model, data and sampling, as plain JSON.
        cost: The tokens that were generated, and those that a separate run for each cell would have taken. Both
            are of the cells in `samples` alone.
        complete: Whether every row that was asked for is generated and graded.
        partial: Whether some rows have yet to be generated.
        ungraded: How many rows have no verdict, because the grader failed or has yet to run.
        path: The run folder.
        until: The tolerance that a sweep with `until` stopped for, or None.
    """

    def summary(self, by: By = None, k: int | None = None) -> pd.DataFrame:
        """A table with a row for each cell: its accuracy with a 95% interval, its tokens, and how its outputs ended.

        Args:
            by: A column, or a list of columns, to split each cell by, such as "level".
            k: How many samples pass@k and the majority vote use. The default is all that every problem has.

        Example:
            run.summary()[["thinking_budget", "accuracy", "total_tokens"]]
        """
        return summarize(self, by=by, k=k)

    def pareto(self, by: By = None) -> pd.DataFrame:
        """The rows of the summary that no other beats in accuracy without costing more, cheapest first.

        Two cells are compared on the problems that they share.

        Args:
            by: A column, or a list of columns, to split each cell by, such as "level".

        Example:
            run.pareto()
        """
        return pareto_front(self.summary(by))

    def per_problem(self, *, per_sample: bool = False) -> pd.DataFrame:
        """For each problem, the budget from which it stays right, and whether more thinking turned it wrong.

        Args:
            per_sample: Give a row for each sample, in place of each problem.

        Example:
            run.per_problem().query("turned_wrong")
        """
        return problem_table(self, per_sample=per_sample)

    def sample_more(self, k: int | Iterable[int] | None = None, *, by: By = None) -> pd.DataFrame:
        """Compares several short samples, by majority vote and pass@k, with one longer sample of the same cost.

        Args:
            k: The numbers of samples to try. The default is 1, 2, 4 and so on, up to all.
            by: A column, or a list of columns, to split each cell by, such as "level".

        Example:
            run.sample_more()
        """
        return sample_more(self, k, by=by)

    @overload
    def recommend(
        self,
        tolerance: float | None = ...,
        *,
        by: None = ...,
        price: GivenPrice = ...,
        rule: str | None = ...,
        server: str | None = ...,
    ) -> Recommendation: ...
    @overload
    def recommend(
        self,
        tolerance: float | None = ...,
        *,
        by: str | Sequence[str],
        price: GivenPrice = ...,
        rule: str | None = ...,
        server: str | None = ...,
    ) -> MixRecommendation: ...
    def recommend(
        self,
        tolerance: float | None = None,
        *,
        by: By = None,
        price: GivenPrice = None,
        rule: str | None = None,
        server: str | None = None,
    ) -> Recommendation | MixRecommendation:
        """The cheapest cell that, at 95% confidence, loses no more than `tolerance` against the baseline.

        Args:
            tolerance: The accuracy that the recommended cell may lose. The default is the sweep's `until`, or else
                0.02, which is two points.
            by: A column of the dataset, or a list of them. Each of its categories then gets a cell of its own, and
                the tolerance holds for all problems together. The result is a `MixRecommendation`.
            price: The cost of a million generated tokens in US dollars, or a dict of "input", "output" and "currency".
            rule: Choose among this rule's cells only, which needs fewer problems.
            server: The server to deploy on: any that `tl.connect` knows, such as "vllm". The default is the one that
                the run was swept through, or else the one whose rule the cell has. `offers` has the others.

        Example:
            print(run.recommend(tolerance=0.05).request)
        """
        return recommend(self, tolerance, by=by, price=price, rule=rule, server=server)

    def best(
        self,
        *,
        mean_tokens: float | None = None,
        p95_tokens: float | None = None,
        p95_seconds: float | None = None,
        tokens_per_second: float | None = None,
        price: GivenPrice = None,
        rule: str | None = None,
        server: str | None = None,
    ) -> BestCell:
        """The most accurate cell that stays within all the given limits, and its request.

        Args:
            mean_tokens: The most tokens that a request may take on average.
            p95_tokens: The tokens that 95% of requests must stay within.
            p95_seconds: The time that 95% of requests must stay within. It needs `tokens_per_second`.
            tokens_per_second: How fast your server generates for one request.
            price: The cost of a million generated tokens in US dollars, or a dict of "input", "output" and "currency".
            rule: Choose among this rule's cells only.
            server: The server to deploy on, as in `run.recommend`.

        Example:
            print(run.best(p95_seconds=2, tokens_per_second=50).request)
        """
        return best_cell(
            self,
            mean_tokens=mean_tokens,
            p95_tokens=p95_tokens,
            p95_seconds=p95_seconds,
            tokens_per_second=tokens_per_second,
            price=price,
            rule=rule,
            server=server,
        )

    def efficiency(self, tokens: TokenRange = None, *, share: float = 0.95, by: By = None) -> pd.DataFrame:
        """A row for each curve of accuracy against tokens: its `area`, and the `tokens_needed` to get near the top.

        Both have 95% intervals. The area is divided by its range, so it is the mean accuracy over that range.

        Args:
            tokens: The range of mean tokens that the area covers: (from, to), or just its end. The default is from 0
                to the baseline's mean. Give the same range to runs whose areas you compare.
            share: The share of the baseline's accuracy that `tokens_needed` must reach.
            by: A column, or a list of columns, to split the problems by, such as "level".

        Example:
            run.efficiency((0, 100))
        """
        return efficiency(self, tokens, share=share, by=by)

    def plot(self, kind: str = "tokens", *, ax: Axes | None = None, **options: Any) -> Axes:
        """Draws a chart, and returns its axes.

        Args:
            kind: "tokens" (accuracy against tokens used), "budget", "difference", "heatmap", "lengths", "spread",
                "outcomes", "problems", "votes" or "confidence".
            ax: The Matplotlib axes to draw on. The default is a new figure.
            options: The options of that kind of chart, which the manual's page on charts lists.

        Example:
            run.plot("budget")
        """
        from thinklab.views.charts import plot

        return plot(self, kind, ax=ax, **options)

    def explore(self, only: str = "all", search: str = "", *, columns: By = None) -> Explorer:
        """A Jupyter widget that shows any sample's output at each budget.

        Args:
            only: The filter to start with: "all", "wrong", "turned wrong", "leaked", "derailed", "looped",
                "cut", "no answer" or "ungraded".
            search: Start with the samples whose id, question or output holds this text.
            columns: The dataset's or the log's columns to show beside each problem. By default there are none.

        Example:
            run.explore(only="wrong")
        """
        if find_spec("ipywidgets") is None:
            raise ThinklabError("The explorer needs ipywidgets: pip install ipywidgets")
        from thinklab.views.explorer.widget import Explorer

        return Explorer(self, only, search, columns)

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        tolerance: float | None = None,
        price: GivenPrice = None,
        title: str | None = None,
        table: str = "summary",
        server: str | None = None,
        by: By = None,
        columns: By = None,
        traces: bool = True,
    ) -> Path:
        """Writes a report, and returns its path.

        Args:
            path: The file to write. Its suffix picks the format: .html, .md, .pdf, .tex, .csv or .parquet.
            tolerance: The accuracy that the recommended cell may lose. The default is the sweep's `until`, or else
                0.02, which is two points.
            price: The cost of a million generated tokens in US dollars, or a dict of "input", "output" and "currency".
            title: The report's title.
            table: What a .csv or .parquet file holds: "summary", as by default, or "samples".
            server: The server that the request is for. By default there is one for each that can deploy it.
            by: A column of the dataset, or a list of them. Each category then gets its own figures and request.
            columns: More of the dataset's or the log's columns to show, beside the traces or in the table of samples.
            traces: False leaves the sample outputs out of an HTML report, and with them all of the problems' text.

        Example:
            run.report("summary.csv")
        """
        from thinklab.views.report import write_report

        return write_report(
            self,
            path,
            tolerance=tolerance,
            price=price,
            title=title,
            table=table,
            server=server,
            by=by,
            columns=columns,
            traces=traces,
        )

    def regrade(
        self,
        grader: GraderChoice = None,
        *,
        out: str | os.PathLike[str] | None = None,
        grader_timeout: float | None = None,
        grader_concurrency: int | None = None,
    ) -> Run:
        """Grades the responses again, with no model, and returns a new run. This run stays as it is.

        Args:
            grader: A grader, as in `tl.sweep`. "agreement" needs two unlimited samples of a problem.
            out: A new folder to store the new run in. By default it lives in memory. Repeating the call with
                that folder grades what is still ungraded there.
            grader_timeout: The seconds that grading one response may take, as in `tl.sweep`.
            grader_concurrency: How many responses may be graded at once, as in `tl.sweep`.

        Example:
            lenient = run.regrade(lambda reply, answer: answer in reply)
        """
        if grader is None and self.recorded.grader.startswith("inspect:"):
            remedy = "Load the task again, and give its scorer: run.regrade(tl.load_dataset(task).grader)"
            raise InputError(f"A run stores no code, so it lacks its Inspect task's scorer. {remedy}.", "grader")
        return regrade(self, GradingPool(grader, grader_timeout, grader_concurrency), out)

    def __repr__(self) -> str:
        facts = [f"{len(self.problems):,} problems", f"{len(self.samples):,} rows"]
        if self.partial:
            facts.append("partial")
        if self.ungraded:
            facts.append(f"{self.ungraded:,} ungraded")
        return f"<Run {self.name!r}: {self.recorded.model.name} on {self.recorded.dataset.name}, {', '.join(facts)}>"

    def _repr_html_(self) -> str:
        from thinklab.views.display import run_html

        return run_html(self)
