"""The trace explorer: a widget that follows any sample of a run across the budgets."""

from __future__ import annotations

import unicodedata
import uuid
from functools import cached_property
from typing import Any

import ipywidgets as widgets
import numpy as np
from IPython.display import display
from markupsafe import Markup

from thinklab.analysis.cells import By, Cell, budget_label, budget_size
from thinklab.analysis.problems import turned_wrong
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import counted
from thinklab.errors import InputError, ThinklabError
from thinklab.grading.metrics import ACCURACY
from thinklab.runs.results import Results
from thinklab.views import folding, markup
from thinklab.views.columns import checked_columns
from thinklab.views.passages import Typesetter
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
_SAVED = 20_000  # Characters of each fold that a notebook's file keeps.
_QUOTES = str.maketrans("‘’“”", "''\"\"")


class Explorer(widgets.VBox):
    """Its controls are `rule`, `thinking`, `response`, `setting`, `only`, `search`, `samples` and `source`.

    Set a control's `value`. A slider's values are numbers, with infinity for unlimited. A value of `samples` is a
    position in `run.samples`, or None while the sample that is followed does not pass the filter.
    """

    def __init__(self, run: Results, only: str = "all", search: str = "", columns: By = None) -> None:
        if not isinstance(only, str) or only not in FILTERS:
            raise InputError(f"only is one of {', '.join(map(repr, FILTERS))}, not {only!r}.", "only")
        super().__init__()
        self._columns = checked_columns(columns, [run])
        source = RunView(run)
        self._run, self._grid = run, source.grid()
        self._caveats = source.caveats(self._grid)
        self._cells = {(cell.rule, cell.setting, *cell.size): index for index, cell in enumerate(self._grid.cells)}
        self._matches = np.zeros(0, int)
        self._page, self._trunk, self._listing = 0, None, False
        self._shown: int | None = None  # a position in the samples
        self._following = False
        self._name = f"thinklab-{uuid.uuid4().hex}"
        self.add_class("thinklab-explorer")
        self.status, self.trace = widgets.HTML().add_class("thinklab-status"), widgets.HTML()
        start = self._grid.baseline
        if start is None:
            self.status.value = self._status(None, 0)
            self.children = [self.status, self._style()]
            return

        labels = [(markup.one_line(label, 80), label) for label in self._grid.mechanisms]
        self.rule = widgets.Dropdown(options=labels, value=start.rule, description="Rule", disabled=len(labels) == 1)
        self.thinking, self.response = self._slider("Thinking", start, 0), self._slider("Response", start, 1)
        self.setting = widgets.Dropdown(description="Setting")
        for menu in (self.rule, self.setting):
            menu.layout.width, menu.style.description_width = "auto", "4em"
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
        self.samples = widgets.Select(rows=5, layout={"width": "auto"})
        self.source = widgets.Checkbox(description="LaTeX source", indent=False, layout={"width": "auto"})
        self.earlier = widgets.Button(description="Previous page")
        self.later = widgets.Button(description="Next page")
        pager = widgets.HBox([self.earlier, self.later])
        # The same in every cell, or the sliders would move under the pointer.
        pager.layout.display = None if np.bincount(self._grid.group).max() > PAGE else "none"
        if only != "all" and not len(self._matching(self._cell_rows())):
            self._go_to_most()

        for control in (self.rule, self.thinking, self.response, self.setting):
            control.observe(lambda _: self._refresh(follow=self._following), "value")
        for control in (self.only, self.search):
            control.observe(lambda _: self._refresh(), "value")
        self.samples.observe(lambda _: None if self._listing else self._show(self.samples.value), "value")
        self.source.observe(lambda _: self._draw(), "value")
        self.earlier.on_click(lambda _: self._list(self._page - 1))
        self.later.on_click(lambda _: self._list(self._page + 1))
        rows = [self.only, self.search], [self.rule, self.setting, self.source], [self.thinking, self.response]
        filters, menus, sliders = (widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows)
        sliders.add_class("thinklab-sliders")
        self.children = [filters, self.samples, pager, menus, sliders, self.status, self.trace, self._style()]
        self._refresh()

    def __repr__(self) -> str:
        return f"<Explorer of {self._run.name!r}>"

    def _ipython_display_(self) -> None:
        """The widget, and then a copy of the trace for when the kernel is gone.

        They are two outputs, because within one JupyterLab prefers even a dead widget to HTML. Each hides the other.
        """
        display(super()._repr_mimebundle_(), raw=True)
        display({"text/html": self._saved()}, raw=True)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return super()._repr_mimebundle_(**options) | {"text/html": self._saved()}

    def _saved(self) -> str:
        trace = self._trace_html(saved=True)
        return str(markup.render("explorer_saved.html", name=self._name, status=Markup(self.status.value), trace=trace))

    def _style(self) -> widgets.HTML:
        css = markup.stylesheet("explorer.css")
        return widgets.HTML(f"<style>{css}.{self._name} {{ display: none; }}</style>", layout={"display": "none"})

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

    @cached_property
    def _texts(self) -> list[tuple[str, str]]:
        """Each problem's id, and all of it that a search looks through."""
        problems = (self._run.problems[name] for name in self._grid.problem_ids)
        texts = ([problem.id, *(turn["content"] for turn in problem.messages)] for problem in problems)
        return [(_searchable(own[0]), "\n".join(map(_searchable, own))) for own in texts]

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
        if sought := _searchable(self.search.value):
            found = [name == sought for name, _ in self._texts]
            if not any(found):
                found = [sought in text for _, text in self._texts]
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

    def _refresh(self, *, follow: bool = False) -> None:
        """If `follow`, the sample that was shown stays, whether or not it matches in the new cell."""
        self.thinking.disabled = not self._budgeted(self.rule.value) or len(self.thinking.options) == 1
        self._matches = self._matching(self._cell_rows())
        same = np.flatnonzero(self._grid.trunk[self._matches] == self._trunk)
        self._list(int(same[0]) // PAGE if len(same) else 0, follow=follow)

    def _list(self, page: int, *, follow: bool = False) -> None:
        """List a page of the matches, keeping to the sample last shown if it is there."""
        last = max(len(self._matches) - 1, 0) // PAGE
        self._page = page = min(max(page, 0), last)
        positions = self._matches[page * PAGE : (page + 1) * PAGE].tolist()
        rows = self._run.samples.iloc[positions].itertuples()
        kept = (position for position in positions if self._grid.trunk[position] == self._trunk)
        chosen = next(kept, positions[0] if positions and not follow else None)
        self._listing = True
        try:
            self.samples.options = [(self._label(row), at) for row, at in zip(rows, positions, strict=True)]
            self.samples.value = chosen
        finally:
            self._listing = False
        self.earlier.disabled, self.later.disabled = page == 0, page == last
        self.status.value = self._status(self._cell_index(), last)
        if follow and chosen is None:
            cell = self._cell_rows()
            self._shown = next(iter(cell[self._grid.trunk[cell] == self._trunk].tolist()), None)
            self._draw()
        else:
            self._show(chosen)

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

    def _show(self, position: int | None) -> None:
        self._shown, self._following = position, position is not None
        if position is not None:
            self._trunk = self._grid.trunk[position]
        self._draw()

    def _draw(self) -> None:
        self.trace.value = str(self._trace_html())

    def _trace_html(self, *, saved: bool = False) -> Markup:
        grid, samples, position = self._grid, self._run.samples, self._shown
        if position is None:
            missing = ["The sample that you were following has no output in this cell."]
            return markup.render("explorer_status.html", lines=missing, caveats=[]) if self._following else Markup()
        here = cell_of(grid, position)
        chips = []
        related = np.flatnonzero(grid.trunk == self._trunk).tolist()
        for at, other in zip(related, samples.iloc[related].itertuples(), strict=True):
            cell = cell_of(grid, at)
            beside = here.setting is None or cell.thinking_budget == here.thinking_budget
            if beside and (cell.rule, cell.response_budget) == (here.rule, here.response_budget):
                chips.append((cell.setting or chip_label(grid, cell), verdict_of(other), at == position))
        [row] = samples.iloc[[position]].itertuples()
        try:
            trace = read_trace(self._run, grid, position, row, probed=True)
            asked = read_problem(self._run, position, self._columns, here)
        except ThinklabError as error:  # Jupyter would send it to a log, and leave the last trace standing.
            return markup.render("explorer_status.html", lines=[], caveats=[str(error)])
        return markup.render(
            "explorer_trace.html",
            css=markup.stylesheet("trace.css"),
            asked=asked,
            trace=trace,
            output=folding.fold_output(trace.spans),
            metric=grid.metric,
            chips=chips,
            signs=SIGNS,
            line="thinking budget" if here.setting is None else "setting",
            listed=self.samples.value is not None,
            saved=saved,
            limit=_SAVED if saved else None,
            folding=folding,
            typesetter=Typesetter(room=0) if self.source.value and not saved else Typesetter(),
        )


def _searchable(text: str) -> str:
    """Without the differences that a reader cannot see or would not type: spacing, case and the shape of quotes."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_QUOTES).split())
