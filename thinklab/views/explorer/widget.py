"""The trace explorer: a Jupyter widget that follows any sample of a run across the budgets."""

import uuid
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import ipywidgets as widgets
import numpy as np
from IPython.display import display
from markupsafe import Markup

from thinklab.analysis.cells import By, budget_label, budget_size
from thinklab.analysis.per_problem import turned_wrong
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import counted
from thinklab.core.cell import Cell
from thinklab.errors import InputError, ThinklabError
from thinklab.grading.metrics import ACCURACY
from thinklab.runs.reader import RunFolder
from thinklab.views.columns import checked_columns
from thinklab.views.explorer import passages
from thinklab.views.explorer.search import Search, first_match
from thinklab.views.explorer.trace import SIGNS, cell_at, chip_label, read_output, read_problem, verdict_of
from thinklab.views.markup import Paragraph, one_line, render, template_text

PAGE = 200  # samples sent to the browser at a time
_SAVED_FOLD = 20_000  # characters of each fold that a notebook's file keeps


class Filter(NamedTuple):
    tooltip: str  # {right} and {wrong} stand for the metric's own words
    rows: Callable[[Scores], np.ndarray]  # a mask over the samples


def _flagged(column: str) -> Callable[[Scores], np.ndarray]:
    return lambda scores: scores.samples[column].to_numpy(bool)


FILTERS = {
    "all": Filter("Every sample", lambda scores: np.ones(len(scores.samples), bool)),
    "wrong": Filter("Not {right} in this cell", lambda scores: scores.graded & ~_flagged("correct")(scores)),
    "turned wrong": Filter(
        "{wrong} here, though {right} at a smaller thinking budget", lambda scores: turned_wrong(scores).to_numpy()
    ),
    "leaked": Filter("Went on thinking in the response", _flagged("leaked")),
    "derailed": Filter("Derailed by the forced close", _flagged("derailed")),
    "looped": Filter("Ended in a loop", _flagged("looped")),
    "cut": Filter("Stopped by the thinking budget or an early exit", lambda scores: scores.cut),
    "no answer": Filter(
        "The response has no answer", lambda scores: scores.graded & scores.samples["predicted"].isna().to_numpy()
    ),
    "ungraded": Filter("The grader failed, or has yet to run", lambda scores: ~scores.graded),
}


class Explorer(widgets.VBox):
    """Its controls are `rule`, `thinking`, `response`, `setting`, `only`, `search`, `samples` and `source`.

    Set a control's `value`. A slider's values are numbers, with infinity for unlimited. A value of `samples` is a
    position in `run.samples`, or None while the sample that is followed does not pass the filter.
    """

    def __init__(self, run: RunFolder, only: str = "all", search: str = "", columns: By = None) -> None:
        if not isinstance(only, str) or only not in FILTERS:
            raise InputError(f"only is one of {', '.join(map(repr, FILTERS))}, not {only!r}.", "only")
        super().__init__()
        self._run, self._columns = run, checked_columns(columns, [run])
        self._scores = scores = Scores.of(run)
        self._passing = cache(lambda name: FILTERS[name].rows(scores))  # A slider asks again at every step.
        self._search = Search(run, scores)
        self._groups = {(cell.rule, cell.setting, *cell.size): group for group, cell in enumerate(scores.cells)}
        self._css_class = f"thinklab-{uuid.uuid4().hex}"

        self._page = 0
        self._position: int | None = None  # the row that is shown
        self._trunk: int | None = None  # the sample that was last shown, in whichever cell
        self._following = False  # whether a change of cell keeps to that sample
        self._listing = False  # whether the list is being refilled, which is no choice of the user's

        self.add_class("thinklab-explorer")
        self.status, self.trace = widgets.HTML().add_class("thinklab-status"), widgets.HTML()
        setup = {"css": template_text("explorer.css"), "script": str(template_text("explorer.js"))}
        style = widgets.HTML(
            str(render("explorer_setup.html", name=self._css_class, **setup)), layout={"display": "none"}
        )
        if scores.baseline is None:
            self.status.value = _message("No samples yet.", scores.caveats)
            self.children = [self.status, style]
            return

        self._make_cell_controls(scores.baseline)
        self._make_list_controls(only, search)
        if (only != "all" or search) and not len(self._matches()):
            self._go_to_fullest_cell()
        self._observe_controls()
        self.children = [*self._control_rows(), self.status, self.trace, style]
        self._refresh()

    def __repr__(self) -> str:
        return f"<Explorer of {self._run.name!r}>"

    def _ipython_display_(self) -> None:
        """The widget, and then a copy of the trace for when the kernel is gone.

        They are two outputs, because within one JupyterLab prefers even a dead widget to HTML. Each hides the other.
        """
        display(super()._repr_mimebundle_(), raw=True)
        display({"text/html": self._saved_html()}, raw=True)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return super()._repr_mimebundle_(**options) | {"text/html": self._saved_html()}

    # The controls

    def _make_cell_controls(self, start: Cell) -> None:
        scores = self._scores
        rules = [(one_line(title, 80), label) for label, title in scores.titles.items()]
        self.rule = widgets.Dropdown(options=rules, value=start.rule, description="Rule", disabled=len(rules) == 1)
        self.setting = widgets.Dropdown(description="Setting")
        for menu in (self.rule, self.setting):
            menu.layout.width, menu.style.description_width = "auto", "4em"
        self.rule.observe(lambda _: self._offer_settings(), "value")
        self._offer_settings()
        budgeted = [cell for cell in scores.cells if scores.rule(cell.rule).budgeted] or scores.cells
        self.thinking = _slider("Thinking", {cell.size[0] for cell in budgeted}, start.size[0])
        self.response = _slider("Response", {cell.size[1] for cell in scores.cells}, start.size[1])

    def _make_list_controls(self, only: str, search: str) -> None:
        metric = self._scores.metric
        names = [name for name in FILTERS if name != "ungraded" or self._scores.ungraded or name == only]
        labels = {} if metric is ACCURACY else {"wrong": metric.wrong, "turned wrong": metric.turned}
        self.only = widgets.ToggleButtons(
            options=[(labels.get(name, name), name) for name in names] if labels else names,
            tooltips=[metric.worded(FILTERS[name].tooltip).capitalize() for name in names],
            value=only,
            style={"button_width": "auto"},
        )
        self.search = widgets.Text(
            str(search), placeholder="Search ids, questions and outputs", continuous_update=False
        )
        self.samples = widgets.Select(rows=5, layout={"width": "auto"})
        self.source = widgets.Checkbox(description="LaTeX source", indent=False, layout={"width": "auto"})
        self.earlier = widgets.Button(description="Previous page")
        self.later = widgets.Button(description="Next page")

    def _observe_controls(self) -> None:
        for control in (self.rule, self.thinking, self.response, self.setting):
            control.observe(lambda _: self._refresh(follow=self._following), "value")
        for control in (self.only, self.search):
            control.observe(lambda _: self._refresh(), "value")
        self.samples.observe(lambda _: None if self._listing else self._select(self.samples.value), "value")
        self.source.observe(lambda _: self._draw(), "value")
        self.earlier.on_click(lambda _: self._list(self._matches(), self._page - 1))
        self.later.on_click(lambda _: self._list(self._matches(), self._page + 1))

    def _control_rows(self) -> list[widgets.Widget]:
        def row(*controls: widgets.Widget) -> widgets.HBox:
            return widgets.HBox(controls, layout={"flex_flow": "row wrap"})

        pager = widgets.HBox([self.earlier, self.later])
        # Decided once for all cells, or the sliders would move under the pointer.
        pager.layout.display = None if np.bincount(self._scores.group).max() > PAGE else "none"
        sliders = row(self.thinking, self.response).add_class("thinklab-sliders")
        return [row(self.only, self.search), self.samples, pager, row(self.rule, self.setting, self.source), sliders]

    def _offer_settings(self) -> None:
        """Fills the menu with the rule's settings, and picks the highest."""
        settings = list(dict.fromkeys(cell.setting for cell in self._scores.cells if cell.rule == self.rule.value))
        self.setting.options = [(one_line(setting, 80), setting) for setting in settings if setting]
        self.setting.value = settings[-1]
        self.setting.layout.display = None if self.setting.options else "none"

    # What the controls select

    def _takes_budgets(self) -> bool:
        return self._scores.rule(self.rule.value).budgeted

    def _group(self) -> int | None:
        """The selected cell's index, or None if the run lacks that cell."""
        thinking = self.thinking.value if self._takes_budgets() else budget_size(None)
        return self._groups.get((self.rule.value, self.setting.value, thinking, self.response.value))

    def _matching(self) -> np.ndarray:
        """A mask of the rows that pass the filter and the search."""
        return self._passing(self.only.value) & self._search.rows(self.search.value)

    def _matches(self) -> np.ndarray:
        """The positions of those rows in the selected cell."""
        return np.flatnonzero((self._scores.group == self._group()) & self._matching())

    def _go_to_fullest_cell(self) -> None:
        """The one with the most matches, and the largest among equals."""
        scores = self._scores
        counts = scores.count(self._matching())
        fullest = [scores.cells[group] for group in np.flatnonzero(counts == counts.max())]
        cell = max(fullest, key=lambda cell: (scores.rule(cell.rule).thinks, cell.size))
        self.rule.value, self.setting.value, self.response.value = cell.rule, cell.setting, cell.size[1]
        if self._takes_budgets():
            self.thinking.value = cell.size[0]

    # The list of samples

    def _refresh(self, *, follow: bool = False) -> None:
        """If `follow`, the sample that was shown stays, whether or not it matches in the new cell."""
        self.thinking.disabled = not self._takes_budgets() or len(self.thinking.options) == 1
        try:
            matches = self._matches()
        except ThinklabError as error:  # The search reads the run's files.
            self.status.value = _message("", [str(error)])
            return
        same_sample = np.flatnonzero(self._scores.trunk[matches] == self._trunk)
        self._list(matches, int(same_sample[0]) // PAGE if len(same_sample) else 0, follow=follow)

    def _list(self, matches: np.ndarray, page: int, *, follow: bool = False) -> None:
        """Lists a page of the matches, and selects the sample last shown if it is there."""
        last_page = max(len(matches) - 1, 0) // PAGE
        self._page = min(max(page, 0), last_page)
        positions = matches[self._page * PAGE :][:PAGE].tolist()
        selected = next((position for position in positions if self._scores.trunk[position] == self._trunk), None)
        if selected is None and positions and not follow:
            selected = positions[0]

        labels = map(self._label, self._run.samples.iloc[positions].itertuples())
        self._listing = True
        try:
            self.samples.options = list(zip(labels, positions, strict=True))
            self.samples.value = selected
        finally:
            self._listing = False
        self.earlier.disabled, self.later.disabled = self._page == 0, self._page == last_page
        self.status.value = _message(self._status(len(matches), last_page), self._scores.caveats)

        if follow and selected is None:
            unlisted = np.flatnonzero((self._scores.group == self._group()) & (self._scores.trunk == self._trunk))
            self._position = int(unlisted[0]) if len(unlisted) else None
            self._draw()
        else:
            self._select(selected)

    def _label(self, row: Any) -> str:
        question = one_line(self._run.problems[row.problem_id].question[:400], 120)
        return f"{SIGNS[verdict_of(row)]}  {one_line(row.problem_id, 40)} · sample {row.sample} · {question}"

    def _status(self, listed: int, last_page: int) -> str:
        scores, group = self._scores, self._group()
        if group is None:
            return "The run has no samples in this cell."
        rows = scores.group == group
        right, graded = scores.samples["correct"].to_numpy(bool)[rows].sum(), int(scores.graded[rows].sum())
        tally = f"At {scores.describe(scores.cells[group])}: {right:,} of {counted(graded, 'sample')} "
        tally += scores.metric.right
        if graded < rows.sum():
            tally += f", and {rows.sum() - graded:,} ungraded"
        page = f", page {self._page + 1:,} of {last_page + 1:,}" if last_page else ""
        elsewhere = " Other cells have matches." if self.search.value and not listed and self._matching().any() else ""
        return f"{tally}. Listed: {listed:,}{page}.{elsewhere}"

    # The trace

    def _select(self, position: int | None) -> None:
        self._position, self._following = position, position is not None
        if position is not None:
            self._trunk = self._scores.trunk[position]
        self._draw()

    def _draw(self) -> None:
        self.trace.value = self._trace_html()

    def _saved_html(self) -> str:
        status, trace = Markup(self.status.value), Markup(self._trace_html(saved=True))
        return str(render("explorer_saved.html", name=self._css_class, status=status, trace=trace))

    def _trace_html(self, *, saved: bool = False) -> str:
        scores, position = self._scores, self._position
        if position is None:
            return _message("The sample that you were following has no output in this cell.") if self._following else ""
        cell = cell_at(scores, position)
        [row] = self._run.samples.iloc[[position]].itertuples()
        try:
            trace = read_output(self._run, scores, position, row, probed=True)
            problem = read_problem(self._run, position, self._columns, cell)
        except ThinklabError as error:  # Jupyter would send it to a log, and leave the last trace standing.
            return _message("", [str(error)])
        html = render(
            "explorer_trace.html",
            css=template_text("trace.css"),
            shown=problem,
            trace=trace,
            metric=scores.metric,
            trunk=self._trunk,
            found=first_match(trace.spans, self.search.value),
            chips=self._chips(cell),
            signs=SIGNS,
            line="thinking budget" if cell.setting is None else "setting",
            listed=self.samples.value is not None,
            saved=saved,
            limit=_SAVED_FOLD if saved else None,
            passages=passages,
            as_source=self.source.value and not saved,
        )
        return str(html)

    def _chips(self, shown: Cell) -> list[tuple[str, str, bool]]:
        """The sample's verdict at each setting, or else at each thinking budget: (label, verdict, is it `shown`)."""
        positions = np.flatnonzero(self._scores.trunk == self._trunk).tolist()
        chips = []
        for position, row in zip(positions, self._run.samples.iloc[positions].itertuples(), strict=True):
            cell = cell_at(self._scores, position)
            same_line = (cell.rule, cell.response_budget) == (shown.rule, shown.response_budget)
            if same_line and (shown.setting is None or cell.thinking_budget == shown.thinking_budget):
                chips.append((cell.setting or chip_label(self._scores, cell), verdict_of(row), cell == shown))
        return chips


def _slider(name: str, sizes: set[float], start: float) -> widgets.SelectionSlider:
    return widgets.SelectionSlider(
        options=[(budget_label(size), size) for size in sorted(sizes)],
        value=min(start, max(sizes)),
        description=name,
        disabled=len(sizes) == 1,
        layout={"width": "340px"},
    )


def _message(text: str, caveats: Sequence[str] = ()) -> str:
    return str(render("explorer_status.html", text=text, caveats=map(Paragraph.of, caveats)))
