"""The trace explorer: a widget that follows any sample of a run across the budgets."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import ipywidgets as widgets
import numpy as np

from thinklab.analysis.cells import Cell, budget_label, budget_size
from thinklab.analysis.problems import turned_wrong
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import counted
from thinklab.errors import InputError, ThinklabError
from thinklab.grading.metrics import ACCURACY
from thinklab.runs.results import Results
from thinklab.views import markup
from thinklab.views.traces import SIGNS, cell_of, chip_label, read_problem, read_trace, verdict_of

FILTERS = {
    "all": "Every sample",
    "wrong": "Not {right} in this cell",
    "turned wrong": "{wrong} here, though {right} at a smaller thinking budget",
    "leaked": "Went on thinking in the response",
    "derailed": "Derailed by the forced close",
    "looped": "Ended in a loop",
    "cut": "Stopped by the thinking budget or an early exit",
    "no answer": "The response has no answer",
    "ungraded": "The grader failed, or has yet to run",
}
PAGE = 200  # Samples sent to the browser at a time.


class Explorer(widgets.VBox):
    """Its controls are `rule`, `thinking`, `response`, `setting`, `only`, `search` and `samples`: set their `value`.

    A slider's values are numbers, with infinity for unlimited. A value of `samples` is a position in `run.samples`.
    """

    def __init__(self, run: Results, only: str = "all", search: str = "") -> None:
        if not isinstance(only, str) or only not in FILTERS:
            raise InputError(f"only is one of {', '.join(map(repr, FILTERS))}, not {only!r}.", "only")
        super().__init__()
        source = RunView(run)
        self._run, self._grid = run, source.grid()
        self._caveats = source.caveats(self._grid)
        self._cells = {(cell.rule, cell.setting, *cell.size): index for index, cell in enumerate(self._grid.cells)}
        self._matches = np.zeros(0, int)
        self._page, self._trunk, self._listing = 0, None, False
        self.status, self.trace = widgets.HTML(), widgets.HTML()
        start = self._grid.baseline
        if start is None:
            self.status.value = self._status(None, 0)
            self.children = [self.status]
            return

        labels = [(markup.one_line(label, 80), label) for label in self._grid.mechanisms]
        self.rule = widgets.Dropdown(options=labels, value=start.rule, description="Rule", disabled=len(labels) == 1)
        self.thinking, self.response = self._slider("Thinking", start, 0), self._slider("Response", start, 1)
        self.setting = widgets.Dropdown(description="Setting")
        self.rule.observe(lambda _: self._offer_settings(), "value")
        self._offer_settings()
        metric = source.metric
        filters = [name for name in FILTERS if name != "ungraded" or source.ungraded or name == only]
        self.only = widgets.ToggleButtons(
            options=filters
            if metric is ACCURACY
            else [({"wrong": metric.wrong, "turned wrong": metric.turned}.get(name, name), name) for name in filters],
            tooltips=[metric.worded(FILTERS[name]).capitalize() for name in filters],
            value=only,
            style={"button_width": "auto"},
        )
        self.search = widgets.Text(str(search), placeholder="Find an id or a question", continuous_update=False)
        self.samples = widgets.Select(rows=6, layout={"width": "auto"})
        self.earlier = widgets.Button(description="Previous page")
        self.later = widgets.Button(description="Next page")
        self._pager = widgets.HBox([self.earlier, self.later])
        if only != "all" and not len(self._matching(self._cell_rows())):
            self._go_to_most()

        for control in (self.rule, self.thinking, self.response, self.setting, self.only, self.search):
            control.observe(lambda _: self._refresh(), "value")
        self.samples.observe(lambda _: None if self._listing else self._show(), "value")
        self.earlier.on_click(lambda _: self._list(self._page - 1))
        self.later.on_click(lambda _: self._list(self._page + 1))
        rows = [self.thinking, self.response, self.rule, self.setting], [self.only, self.search]
        bars = [widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]
        self.children = [*bars, self.status, self.samples, self._pager, self.trace]
        self._refresh()

    def __repr__(self) -> str:
        return f"<Explorer of {self._run.name!r}>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With the first trace as plain HTML, for a reader of the notebook who has no kernel."""
        return super()._repr_mimebundle_(**options) | {"text/html": self.status.value + self.trace.value}

    def _slider(self, name: str, start: Cell, part: int) -> widgets.SelectionSlider:
        grid = self._grid
        cells = [cell for cell in grid.cells if part or self._budgeted(cell.rule)] or grid.cells
        sizes = sorted({cell.size[part] for cell in cells})
        return widgets.SelectionSlider(
            options=[(budget_label(size), size) for size in sizes],
            value=min(start.size[part], sizes[-1]),
            description=name,
            disabled=len(sizes) == 1,
            layout={"width": "340px"},
        )

    def _budgeted(self, label: str) -> bool:
        return self._grid.mechanisms[label].budgeted

    def _offer_settings(self) -> None:
        """Those of the rule, starting at the highest."""
        own = dict.fromkeys(cell.setting for cell in self._grid.cells if cell.rule == self.rule.value)
        self.setting.options = [(markup.one_line(setting, 80), setting) for setting in own if setting]
        self.setting.value = list(own)[-1]
        self.setting.layout.display = None if self.setting.options else "none"

    def _cell_index(self) -> int | None:
        thinking = self.thinking.value if self._budgeted(self.rule.value) else budget_size(None)
        return self._cells.get((self.rule.value, self.setting.value, thinking, self.response.value))

    def _cell_rows(self) -> np.ndarray:
        return np.flatnonzero(self._grid.group == self._cell_index())

    @cached_property
    def _turned_wrong(self) -> np.ndarray:
        return turned_wrong(self._run.samples, rules=self._run.rules).to_numpy()

    def _matching(self, rows: np.ndarray) -> np.ndarray:
        samples, grid = self._run.samples, self._grid
        masks = {
            "wrong": lambda: grid.graded & ~samples["correct"].to_numpy(bool),
            "turned wrong": lambda: self._turned_wrong,
            "leaked": lambda: samples["leaked"].to_numpy(bool),
            "derailed": lambda: samples["derailed"].to_numpy(bool),
            "looped": lambda: samples["looped"].to_numpy(bool),
            "cut": lambda: grid.cut,
            "no answer": lambda: samples["predicted"].isna().to_numpy() & grid.graded,
            "ungraded": lambda: ~grid.graded,
        }
        if self.only.value != "all":
            rows = rows[masks[self.only.value]()[rows]]
        if sought := self.search.value.strip().casefold():
            problems = [self._run.problems[name] for name in grid.problem_ids]
            found = [problem.id.casefold() == sought for problem in problems]
            if not any(found):
                texts = ([problem.id, *(turn["content"] for turn in problem.messages)] for problem in problems)
                found = [sought in "\n".join(own).casefold() for own in texts]
            rows = rows[np.array(found)[grid.problem[rows]]]
        return rows

    def _fullest_cell(self) -> tuple[Cell, int]:
        """The cell with the most matches, the largest among equals, and their number."""
        grid = self._grid
        counts = np.bincount(grid.group[self._matching(np.arange(len(grid.group)))], minlength=len(grid.cells))
        fullest = [cell for cell, count in zip(grid.cells, counts, strict=True) if count == counts.max()]
        return max(fullest, key=lambda cell: (grid.thinks(cell.rule), cell.size)), int(counts.max())

    def _go_to_most(self) -> None:
        cell, count = self._fullest_cell()
        if count:
            self.rule.value, self.response.value = cell.rule, cell.size[1]
            self.setting.value = cell.setting
            if self._budgeted(cell.rule):
                self.thinking.value = cell.size[0]

    def _refresh(self) -> None:
        self.thinking.disabled = not self._budgeted(self.rule.value) or len(self.thinking.options) == 1
        self._matches = self._matching(self._cell_rows())
        same = np.flatnonzero(self._grid.trunk[self._matches] == self._trunk)
        self._list(int(same[0]) // PAGE if len(same) else 0)

    def _list(self, page: int) -> None:
        """List a page of the matches, keeping to the sample last shown if it is there."""
        last = max(len(self._matches) - 1, 0) // PAGE
        self._page = page = min(max(page, 0), last)
        positions = self._matches[page * PAGE : (page + 1) * PAGE].tolist()
        rows = self._run.samples.iloc[positions].itertuples()
        kept = (position for position in positions if self._grid.trunk[position] == self._trunk)
        self._listing = True
        try:
            self.samples.options = [(self._label(row), at) for row, at in zip(rows, positions, strict=True)]
            self.samples.value = next(kept, positions[0] if positions else None)
        finally:
            self._listing = False
        self.earlier.disabled, self.later.disabled = page == 0, page == last
        self._pager.layout.display = None if last else "none"
        self.status.value = self._status(self._cell_index(), last)
        self._show()

    def _label(self, row: Any) -> str:
        name = markup.one_line(row.problem_id, 40)
        question = markup.one_line(self._run.problems[row.problem_id].question[:400], 120)
        return f"{SIGNS[verdict_of(row)]}  {name} · sample {row.sample} · {question}"

    def _status(self, index: int | None, last_page: int) -> str:
        grid = self._grid
        if index is None:
            lines = ["The run has no samples in this cell." if grid.cells else "No samples yet."]
        else:
            rows = self._cell_rows()
            right = self._run.samples["correct"].to_numpy(bool)[rows].sum()
            graded = int(grid.graded[rows].sum())
            ungraded = f", and {len(rows) - graded:,} ungraded" * (graded < len(rows))
            listed = f"Listed: {len(self._matches):,}"
            lines = [
                f"At {grid.describe(grid.cells[index])}: {right:,} of {counted(graded, 'sample')} "
                f"{grid.metric.right}{ungraded}.",
                f"{listed}, page {self._page + 1:,} of {last_page + 1:,}." if last_page else f"{listed}.",
            ]
            if not len(self._matches):
                cell, count = self._fullest_cell()
                lines[-1] = "None matches, in any cell."
                if count:
                    lines[-1] = f"None matches here; the most ({count:,}) are at {grid.describe(cell)}."
        return str(markup.render("explorer_status.html", lines=lines, caveats=self._caveats))

    def _show(self) -> None:
        grid, samples, position = self._grid, self._run.samples, self.samples.value
        if position is None:
            self.trace.value = ""
            return
        self._trunk, here = grid.trunk[position], cell_of(grid, position)
        chips = []
        related = np.flatnonzero(grid.trunk == self._trunk).tolist()
        for at, other in zip(related, samples.iloc[related].itertuples(), strict=True):
            cell = cell_of(grid, at)
            beside = here.setting is None or cell.thinking_budget == here.thinking_budget
            if beside and (cell.rule, cell.response_budget) == (here.rule, here.response_budget):
                chips.append((chip_label(grid, cell), verdict_of(other), at == position))
        [row] = samples.iloc[[position]].itertuples()
        try:
            trace = read_trace(self._run, grid, position, row, probed=True)
            asked = read_problem(self._run, row.problem_id, int(row.sample), here)
        except ThinklabError as error:  # Jupyter would send it to a log, and leave the last trace standing.
            self.trace.value = str(markup.render("explorer_status.html", lines=[], caveats=[str(error)]))
            return
        values = {"asked": asked, "metric": grid.metric, "chips": chips, "signs": SIGNS}
        values["line"] = "thinking budget" if here.setting is None else "setting"
        css = markup.stylesheet("trace.css")
        self.trace.value = str(markup.render("explorer_trace.html", trace=trace, css=css, **values))
