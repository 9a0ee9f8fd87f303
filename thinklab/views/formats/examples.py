"""The sample traces that an HTML report carries: some of each kind, within a bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from thinklab.analysis.cells import budget_label
from thinklab.analysis.problems import turned_wrong
from thinklab.grading.metrics import Metric
from thinklab.views import folding, markup
from thinklab.views.folding import abridged, characters, fold_output, shared_stretches
from thinklab.views.overview import Overview
from thinklab.views.passages import Piece, Typesetter
from thinklab.views.traces import SIGNS, ShownOutput, ShownProblem, cell_of, chip_label, read_problem, read_trace

# A tag's style class, and its words.
TAGS = {
    "needs": "needs thinking",
    "lost": "lost by the cut",
    "turned": "{turned}",
    "leaked": "leaked",
    "derailed": "derailed",
    "looped": "looped",
    "wrong": "{wrong} at the baseline",
    "easy": "{right} at every thinking budget",
}
_MOST_CELLS = 100
_THINKING, _RESPONSES = 300_000, 150_000  # Folded characters of one sample, in all its cells together.


class Tab(NamedTuple):
    number: int
    label: str
    description: str
    trace: ShownOutput
    starred: bool
    opened: bool


class Example(NamedTuple):
    asked: ShownProblem
    tags: list[str]
    lines: dict[str, list[Tab]]  # The thinking budgets of each rule and response budget.


def examples(overview: Overview) -> Iterator[Example]:
    """One sample of each problem, the kinds taking turns. The same run gives the same ones."""
    grid, run, best = overview.grid, overview.run, overview.best
    if best is None:
        return
    shown = grid.rows_where(_shown_cells(overview))
    tags = _tags(overview, shown)
    shuffled = np.random.default_rng(0).permutation(np.unique(grid.trunk[shown]))
    turns = chain.from_iterable(zip_longest(*(shuffled[has[shuffled]] for has in tags.values())))
    problem_of = np.zeros(grid.trunk.max() + 1, int)
    problem_of[grid.trunk] = grid.problem
    seen = set()
    for trunk in chain((trunk for trunk in turns if trunk is not None), shuffled):
        if problem_of[trunk] not in seen:
            seen.add(problem_of[trunk])
            positions = np.flatnonzero(shown & (grid.trunk == trunk))
            own = [tag for tag, has in tags.items() if has[trunk]]
            yield Example(read_problem(run, positions[0], overview.shown_columns), own, _lines(overview, positions))


def example_html(example: Example, key: str, metric: Metric, *, opened: bool) -> Markup:
    """What several cells have in common is written once, and names the tabs that show it."""
    tabs = [tab for line in example.lines.values() for tab in line]
    folded = {tab.number: fold_output(tab.trace.spans) for tab in tabs}
    starts = list(shared_stretches({number: output.start for number, output in folded.items()}))
    limit = _fair_limit([pieces for _, pieces in starts], _THINKING)
    ends: dict[tuple[tuple[Piece, ...], ...], list[int]] = {}
    for number, output in folded.items():
        ends.setdefault(tuple(map(tuple, output[1:])), []).append(number)
    middle_limit = _fair_limit([folded[numbers[0]].middle for numbers in ends.values()], _RESPONSES)
    return markup.render(
        "example.html",
        example=example,
        key=key,
        metric=metric,
        opened=opened,
        tags=TAGS,
        signs=SIGNS,
        preview=markup.one_line(example.asked.problem.question[:1000], 200),
        tabs=tabs,
        hidden={number: characters(output.start) for number, output in folded.items() if output.start},
        starts=[(numbers, abridged(pieces, limit)) for numbers, pieces in starts],
        ends=[(numbers, folded[numbers[0]]) for numbers in ends.values()],
        folding=folding,
        middle_limit=middle_limit,
        typesetter=Typesetter(),
    )


def stylesheet() -> Markup:
    """With a rule for each tab, which reveals the parts that name it."""
    tabs = (f'.example:has([value="{n}"]:checked) [data-tabs~="{n}"]' for n in range(_MOST_CELLS + 2))
    return (
        markup.stylesheet("trace.css")
        + markup.stylesheet("example.css")
        + Markup(",\n".join(tabs) + " { display: revert; }\n")
    )


def _fair_limit(texts: list[list[Piece]], room: int) -> int:
    """The largest length to which the texts can be cut and still fit in `room` together."""
    sizes = sorted(map(characters, texts))
    for index, size in enumerate(sizes):
        if size > (share := room // (len(sizes) - index)):
            return share
        room -= size
    return max(sizes, default=0)


def _shown_cells(overview: Overview) -> list[bool]:
    cells, best = overview.grid.cells, overview.best
    assert best is not None
    kept = cells
    if len(kept) > _MOST_CELLS:
        kept = [cell for cell in cells if cell.response_budget in (best.response_budget, best.baseline.response_budget)]
    chosen = {*kept[:: -(-len(kept) // _MOST_CELLS)], best.cell, best.baseline}
    return [cell in chosen for cell in cells]


def _tags(overview: Overview, shown: np.ndarray) -> dict[str, np.ndarray]:
    """For each tag, a mask over the trunks."""
    grid, samples, best = overview.grid, overview.run.samples, overview.best
    assert best is not None

    def some(rows: np.ndarray) -> np.ndarray:
        return np.bincount(grid.trunk, rows & shown) > 0

    right, base = samples["correct"].to_numpy(bool), best.baseline
    wrong = grid.graded & ~right
    along = grid.rows_where([(c.rule, c.response_budget) == (base.rule, base.response_budget) for c in grid.cells])
    solved = some(right & grid.in_baseline)
    turned = some(turned_wrong(samples, rules=overview.run.rules).to_numpy())
    return {
        "needs": solved & some(wrong & along),
        "lost": solved & some(wrong & grid.rows_where([cell == best.cell for cell in grid.cells])),
        "turned": turned,
        "leaked": some(samples["leaked"].to_numpy(bool)),
        "derailed": some(samples["derailed"].to_numpy(bool)),
        "looped": some(samples["looped"].to_numpy(bool)),
        "wrong": some(wrong & grid.in_baseline),
        "easy": solved & ~turned & ~some(~right & along) & some(along & ~grid.in_baseline),
    }


def _lines(overview: Overview, positions: np.ndarray) -> dict[str, list[Tab]]:
    grid, run, best = overview.grid, overview.run, overview.best
    assert best is not None
    rows = zip(positions, run.samples.iloc[positions].itertuples(), strict=True)
    traces = {cell_of(grid, position): read_trace(run, grid, position, row) for position, row in rows}
    opened = best.cell if best.cell in traces else next(iter(traces))
    responses = any(cell.response_budget is not None for cell in grid.cells)
    lines: dict[str, list[Tab]] = {}
    for number, (cell, trace) in enumerate(traces.items()):
        parts = [cell.rule] if len(grid.mechanisms) > 1 else []
        parts += [f"response {budget_label(cell.response_budget)}"] if responses else []
        starred = best.baseline != cell == best.cell
        tab = Tab(number, chip_label(grid, cell), grid.describe(cell), trace, starred, cell == opened)
        lines.setdefault(", ".join(parts) or ("thinking budget" if cell.setting is None else "setting"), []).append(tab)
    return lines
