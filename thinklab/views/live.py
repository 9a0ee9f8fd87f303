"""What a notebook shows while a sweep runs: its bar, and under it the accuracy against the tokens so far.

It is plain HTML that is replaced in place, so a saved notebook holds its last state and no widget has to load. The
chart is a small SVG from a template, since Matplotlib would take a tenth of a second for each drawing.
"""

import base64
import math
import re
import time
import uuid
from collections.abc import Iterable
from itertools import cycle
from typing import NamedTuple, Self

import numpy as np

from thinklab.analysis.cells import step_label
from thinklab.analysis.intervals import MeanScore, ScoreRange, group_mean
from thinklab.analysis.text import counted
from thinklab.core.cell import Cell
from thinklab.core.responses import FAILED
from thinklab.rules.base import rule_titles
from thinklab.runs.index import ShardIndex
from thinklab.runs.reader import stop_note
from thinklab.runs.record import Record
from thinklab.sweeps.prepare import Sweep
from thinklab.views.markup import render

_SHARE = 0.015  # of the time, which drawing may take
_FEWEST_SECONDS = 0.5  # between drawings
_FEWEST_PROBLEMS = 10  # of a point. With fewer, it is there mostly because its first outputs were short
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#888888")
_LABEL_GAP = 0.14  # of the axis. A phone shows every second label


class Point(NamedTuple):
    cell: Cell
    problems: int
    tokens: float
    accuracy: float
    low: float
    high: float


class Tally:
    """Each row's tokens and score, by cell, sample and the order in which the problems are begun."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, whole = sweep, sweep.whole
        self._cells = {cell: place for place, cell in enumerate(whole.grid.cells)}
        self._ranks = {problem_id: rank for rank, problem_id in enumerate(whole.submission)}
        shape = len(self._cells), whole.grid.samples, len(self._ranks)
        self._tokens, self._scores = np.full((2, *shape), np.nan, np.float32)
        counts = [sweep.manifest.sample_counts.get(problem_id, shape[1]) for problem_id in self._ranks]
        self._exists = np.arange(shape[1])[:, None] < counts  # a log may have fewer samples of a problem

        index = ShardIndex(sweep.folder, sweep.manifest, ["total_tokens", "probe_tokens"])
        rows = index.rows
        places = np.array([(sample, self._ranks.get(problem_id, -1)) for problem_id, sample in index.keys], int)
        sample, rank = places.reshape(-1, 2)[rows["record"]].T
        cell = np.array([self._cells.get(cell, -1) for cell in index.cells], int)[rows["cell"]]
        asked = (cell >= 0) & (rank >= 0) & (sample < shape[1])
        where = cell[asked], sample[asked], rank[asked]
        self._tokens[where] = (rows["total_tokens"] + rows["probe_tokens"])[asked]
        self._scores[where] = rows["score"].where(rows["graded"])[asked]

    def add(self, parts: Iterable[Record]) -> None:
        for part in parts:
            if part.problem_id not in self._ranks or part.sample >= len(self._exists):
                continue
            tokens, scores = (
                table[:, part.sample, self._ranks[part.problem_id]] for table in (self._tokens, self._scores)
            )
            for cell, row in part.rows.items():
                if cell in self._cells and row.outcome.finish_reason != FAILED:
                    tokens[self._cells[cell]] = row.outcome.total_tokens + row.outcome.probe_tokens
                    scores[self._cells[cell]] = np.nan if row.correct is None else row.correct + row.partial_credit
            for cell in part.verdicts.keys() & self._cells:
                scores[self._cells[cell]] = part.verdicts[cell].score

    def points(self) -> list[Point]:
        """Short outputs finish first, so a row counts only once its cell has all that were begun before it."""
        cells, samples, problems = self._tokens.shape
        size = np.array([self._sweep.order.size(cell) for cell in self._cells])[:, :, None, None]
        counts = np.logical_and.accumulate(~np.isnan(self._tokens) | ~self._exists, axis=2) & self._exists
        counts &= (np.arange(problems) < size[:, 0]) & (np.arange(samples)[:, None] < size[:, 1])
        cell, _, rank = np.nonzero(counts)
        units, unit = np.unique(cell * problems + rank, return_inverse=True)
        score, group = self._scores[counts].astype(float), units // problems
        scores = ScoreRange(score, np.nan_to_num(score, nan=0.0), np.nan_to_num(score, nan=1.0))
        per_problem = scores.map(lambda values: group_mean(values, unit, len(units)))
        accuracy = MeanScore.of(per_problem, group, np.ones(cells, bool), worst=0.0)
        tokens = group_mean(group_mean(self._tokens[counts], unit, len(units)), group, cells)
        points = map(Point, self._cells, accuracy.count, tokens, accuracy.mean, *accuracy.bounds())
        return [point for point in points if point.problems]


class LiveChart:
    """Shows the sweep within its `with` block, and leaves the last state."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._tally = sweep, Tally(sweep)
        self.add = self._tally.add
        self._id, self._drawings, self._due = uuid.uuid4().hex, 0, 0.0
        self._share, self._text = 1.0, "Nothing was left to generate"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._sweep.schedule and not error:
            self._text = stop_note(self._sweep.order)
        if self._drawings or not error:
            self._publish(kernel=None)

    def draw(self, share: float, text: str) -> None:
        self._share, self._text, start = share, text, time.monotonic()
        if start >= self._due:
            self._publish(_kernel_id())
            cost = time.monotonic() - start if self._drawings > 1 else 0  # the first also loads the templates
            self._due = start + max(cost / _SHARE, _FEWEST_SECONDS)

    def _publish(self, kernel: str | None) -> None:
        from IPython.display import display

        state = {"id": self._id, "number": self._drawings, "kernel": kernel, "share": self._share, "text": self._text}
        bundle = {"text/html": str(render("live.html", **state, **self._chart())), "text/plain": str(self._text)}
        display(bundle, raw=True, display_id=self._id, update=self._drawings > 0)
        self._drawings += 1

    def _chart(self) -> dict[str, object]:
        """A curve for each rule, at the largest response budget. With one thinking budget, it runs over the others."""
        grid, metric = self._sweep.whole.grid, self._sweep.pool.grader.metric.title
        by_response = len(grid.variants) == len(grid.rules) < len(grid.cells)
        points = [
            each for each in self._tally.points() if by_response or each.cell.response_budget == grid.response[-1]
        ]
        points = [
            each for each in points if each.problems >= min(_FEWEST_PROBLEMS, len(self._sweep.order.problem_ids) / 2)
        ]
        if not points:
            return {"image": None}
        step = _round_step(max(point.tokens for point in points) / 4)
        end = max(step, *(point.tokens for point in points))
        curves, titles = [], rule_titles(grid.rules)
        for rule, colour in zip(grid.rules, cycle(_COLOURS)):
            own = [point for point in points if point.cell.rule == rule.label]
            curves += [(titles[rule.label], colour, sorted(own, key=lambda point: point.tokens))] if own else []
        labels, last = [], math.inf
        for point in reversed(max((own for *_, own in curves), key=len)):
            if last - point.tokens > _LABEL_GAP * end and self._sweep.manifest.rules[point.cell.rule].thinks:
                cell, last = point.cell, point.tokens
                labels.append(
                    (point, step_label(cell._replace(thinking_budget=cell.response_budget) if by_response else cell))
                )
        svg = render("live.svg", curves=curves, labels=labels, end=end, ticks=np.arange(0, end, step), metric=metric)
        fewest, most = min(point.problems for point in points), max(point.problems for point in points)
        return {
            "image": base64.b64encode(svg.encode()).decode(),
            "curves": curves,
            "metric": metric,
            "problems": (f"{fewest:,} to " if fewest < most else "") + counted(most, "problem"),
            "response": None if by_response or len(grid.response) == 1 else grid.response[-1] or "unlimited",
        }


def _round_step(least: float) -> float:
    power = 10 ** math.floor(math.log10(max(least, 1)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)


def _kernel_id() -> str | None:
    """The name by which a Jupyter server knows this kernel."""
    from IPython import get_ipython

    file = get_ipython().config.get("IPKernelApp", {}).get("connection_file", "")
    match = re.search(r"kernel-([0-9a-f-]{36})\.json$", file)
    return match[1] if match else None
