"""Sweeps with `until` on simulated rows whose true losses are known. For the tests and the stopping benchmark."""

import numpy as np
import pandas as pd

from tests.analysis.simulation import Scenario
from thinklab.analysis.decisions.selection import Candidates, Selection
from thinklab.analysis.decisions.stopping import cells_to_go_on
from thinklab.analysis.scores import Scores
from thinklab.core.cell import Cell
from thinklab.rules.grid import Grid
from thinklab.runs.manifest import Order
from thinklab.runs.partial import ALPHA_COLUMN
from thinklab.sweeps.rounds import Schedule

TRUNK, FORK = 1100, 100  # tokens: those of the baseline's output, and of each other cell's response


def certified(rows, tolerance):
    """The cell that `recommend` certifies, without the time that its other advice takes."""
    scores = Scores.of(rows)
    selection = Selection(Candidates(scores, None, None))
    group = selection.cheapest(selection.certified(tolerance), tolerance)
    return None if group is None else scores.cells[group]


class Simulated:
    """One call on the first `problems` of a scenario, whose cells are one rule's thinking budgets."""

    def __init__(self, scenario: Scenario, problems=None):
        self.cells = [Cell(*cell) for cell in (scenario.baseline, *scenario.losses)]
        grid = Grid.checked("operator", [cell.thinking_budget for cell in self.cells], None, scenario.samples)
        self.whole = Order(grid, [f"p{index}" for index in range(problems or scenario.problems)], 0)
        rank = pd.Index(self.whole.submission).get_indexer(scenario.blank["problem_id"])
        self.places = np.column_stack([np.where(rank < 0, scenario.problems, rank), scenario.blank["sample"]])
        self.cell = np.repeat(np.arange(len(self.cells)), scenario.problems * scenario.samples)

    def run(self, table, until, earlier=()):
        """Returns the rows that it took, and its last order."""
        schedule = Schedule(self.whole, until, earlier)
        while not schedule.rounds.stopped:
            taken = (self.places < np.array([schedule.order.size(cell) for cell in self.cells])[self.cell]).all(axis=1)
            rows = table[taken].assign(**{ALPHA_COLUMN: schedule.rounds.alpha})
            schedule.advance(cells_to_go_on(rows, schedule))
        return rows, schedule.order


def tokens(rows):
    return np.where(rows["thinking_budget"].isna(), TRUNK, FORK).sum()


def outcomes(scenario, runs, seed, until=0.02, limits=(None,)):
    """With several `limits`, a user repeats the call with more problems for as long as nothing is certified.

    `best` is how often the cheapest cell that is truly within the tolerance is certified.
    """
    rng, calls = np.random.default_rng(seed), [Simulated(scenario, limit) for limit in limits]
    losses = {Cell(*cell): loss for cell, loss in scenario.losses.items()}
    best = min((cell for cell in losses if losses[cell] <= until), key=lambda cell: cell.size, default=None)
    found = []
    for _ in range(runs):
        table, orders = scenario.draw(rng), []
        for call in calls:
            rows, order = call.run(table, until, orders)
            orders.append(order)
            if cell := certified(rows, until):
                break
        at_once = certified(table, until)
        found.append(
            {
                "wrong": cell is not None and losses[cell] > until,
                "saving": cell is not None and losses[cell] <= until,
                "best": cell is not None and cell == best,
                "best_by_full_sweep": at_once is not None and at_once == best,
                "tokens": tokens(rows) / tokens(table),
                "problems": len(order.problem_ids),
                "samples": order.grid.samples,
            }
        )
    return pd.DataFrame(found).mean().round(3).to_dict()
