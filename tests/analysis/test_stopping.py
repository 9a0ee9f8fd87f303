"""The looks of `until` on simulated rows, and the advice to draw more samples. benchmarks/ has the long simulation."""

import numpy as np
import pytest

from tests.analysis.rounds import outcomes
from tests.analysis.simulation import Scenario, chain
from tests.analysis.synthetic import as_run, cell_rows, codes, table
from thinklab.analysis import recommend
from thinklab.analysis.decisions.check import check
from thinklab.analysis.decisions.selection import Candidates, Selection
from thinklab.analysis.scores import Scores
from thinklab.rules.grid import Grid
from thinklab.runs.manifest import Order
from thinklab.sweeps.rounds import Schedule


def test_a_clear_answer_among_5000_problems_takes_under_a_third_of_the_tokens():
    found = outcomes(Scenario(chain([0, 0, 0.1, 0.3]), 5000, 1), runs=4, seed=0)
    assert (found["best"], found["wrong"]) == (1, 0)
    assert found["tokens"] < 1 / 3


@pytest.mark.parametrize(("problems", "samples"), [(1, 1), (29, 3), (300, 1), (350, 8), (5000, 5), (100_000, 1)])
def test_the_rounds_grow_to_the_whole_call_and_spend_no_more_than_the_error_rate(problems, samples):
    grid = Grid.checked("operator", [0, None], None, samples)
    schedule, sizes = Schedule(Order(grid, list(map(str, range(problems))), 0), 0.02), []
    while not schedule.rounds.stopped:
        sizes.append(schedule.order.size())
        schedule.advance(grid.cells)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == (problems, samples)
    assert all(size.samples == 1 for size in sizes if size.problems < problems)
    assert 0 < schedule.rounds.spent < 0.05


def noisy(rng, samples, *, clustered=False):
    """A cut that loses nothing, on 300 problems. Its verdicts differ from the baseline's in a tenth of the rows."""
    flips = rng.random((2, 300, 1 if clustered else samples)) < 0.05
    right = np.broadcast_to(~flips, (2, 300, samples)).copy()
    right[1] = np.roll(right[0], 150, axis=0)  # the same accuracy exactly
    return right


def samples_needed(right, **settings):
    scores = Scores.of(as_run(table(cell_rows(right[0]), cell_rows(right[1], 100)), **settings))
    runs = (as_run(cell_rows(each), **settings) for each in right)
    return Selection(Candidates(scores, None, None)).samples_needed(0, 0.02), check(*runs)


@pytest.mark.parametrize("now", [1, 2])
def test_the_samples_that_are_advised_would_do(now):
    rng = np.random.default_rng(0)
    needed, verdict = samples_needed(noisy(rng, now))
    assert needed == verdict.samples_needed
    assert "samples_needed" in codes(verdict.evidence)
    assert ("second sample" in verdict.evidence[-1]) == (now == 1)
    draws = [rng.random((2, 300, needed)) > 0.05 for _ in range(20)]
    assert sum(recommend(table(cell_rows(a), cell_rows(b, 100))).certified for a, b in draws) >= 14
    assert needed <= 12


def test_samples_are_not_advised_where_they_would_agree():
    rng = np.random.default_rng(0)
    greedy = samples_needed(noisy(rng, 1), sampling={"temperature": 0})
    for needed, verdict in (samples_needed(noisy(rng, 2, clustered=True)), greedy):
        assert needed is verdict.samples_needed is None
        assert verdict.problems_needed
