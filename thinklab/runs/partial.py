"""Which rows of an unfinished run may go into an estimate.

Short outputs finish first, so the finished rows flatter small budgets. The problems are begun in a random order, and
in each cell only the unbroken stretch from the start of that order counts: nothing in it was picked by how it ended.

A sweep with `until` takes the start of the same order. Its cells rest on that alone, and their other rows wait too.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from thinklab.runs.index import ShardIndex
from thinklab.runs.manifest import Order, Rounds, Size

COLUMN = "partial_run"  # of a partial run's samples, with one of these values
WAITING, UNSHUFFLED, COUNTED = STANDINGS = "waiting", "counted without interval", "counted"
ALPHA_COLUMN = "look_alpha"  # of a sweep with `until`: the chance of a false certificate that one look may take


class RunProgress(NamedTuple):
    wanted: np.ndarray  # for each row of the index, whether an order asks for it
    standing: np.ndarray | None  # and its place in STANDINGS. None where all rows count, and none is lacking
    partial: bool
    rounds: list[Rounds]  # of the orders that the figures rest on


def rows_of(index: ShardIndex, order: Order) -> np.ndarray:
    """A mask of the stored rows that `order` asks for."""
    samples = pd.Index(index.samples["problem_id"].to_pylist()).isin(order.problem_ids)
    samples &= index.samples["sample"].to_numpy() < order.grid.samples
    record, cell = index.rows["record"].to_numpy(), index.rows["cell"].to_numpy()
    rows = samples[record] & _cells_of(index, order)[cell]
    if order.rounds:
        places = np.column_stack([_ranks(index, order.submission), index.samples["sample"].to_numpy()])
        rows &= (places[record] < _sizes(index, order)[cell]).all(axis=1)
    return rows


def progress_of(index: ShardIndex, orders: Sequence[Order], sample_counts: Mapping[str, int]) -> RunProgress:
    rows = [rows_of(index, order) for order in orders]
    finished = [order for order, own in zip(orders, rows, strict=True) if _is_finished(order, own, sample_counts)]
    deciding = _deciding(orders, finished)
    wanted, counted = np.zeros((2, len(index.rows)), bool)
    for order, own in zip(orders, rows, strict=True):
        wanted |= own
        counted |= own & (order in deciding)
    rounds = [order.rounds for order in deciding if order.rounds]
    if not orders or any(order not in finished for order in deciding):
        return RunProgress(wanted, _standings(index, deciding, sample_counts), True, rounds)
    standing = np.where(counted, STANDINGS.index(COUNTED), STANDINGS.index(WAITING))
    return RunProgress(wanted, None if (wanted == counted).all() else standing, False, rounds)


def unbiased_rows(index: ShardIndex, orders: Sequence[Order], sample_counts: Mapping[str, int]) -> np.ndarray:
    """A mask of the rows that were not picked by how they ended."""
    return np.any([_unbroken_prefix(index, order, sample_counts)[0] for order in orders], axis=0)


def samples_asked(order: Order, sample_counts: Mapping[str, int]) -> dict[str, int]:
    """How many samples `order` asks for of each problem. A log may have fewer than the grid."""
    most = order.grid.samples
    return {problem_id: min(sample_counts.get(problem_id, most), most) for problem_id in order.problem_ids}


def _is_finished(order: Order, rows: np.ndarray, sample_counts: Mapping[str, int]) -> bool:
    asked = samples_asked(order, sample_counts)
    counts = np.array([asked[problem_id] for problem_id in (order.submission if order.rounds else asked)])
    total = sum(np.minimum(counts[:problems], most).sum() for problems, most in map(order.size, order.grid.cells))
    return rows.sum() == total and (order.rounds is None or order.rounds.stopped)


def _deciding(orders: Sequence[Order], finished: list[Order]) -> list[Order]:
    """The orders that the figures rest on. Rounds give way to a whole sweep of their rows, or once they are given up.

    While they are the latest, they take the place of earlier orders for their cells, such as a pilot's.
    """
    kept = [order for order in orders if not (order.rounds and any(each.stands_for(order) for each in finished))]
    replaced = set(kept[-1].grid.cells) if kept and kept[-1].rounds else set()
    earlier = [order for order in kept[:-1] if not order.rounds or order in finished]
    return [order for order in earlier if not set(order.grid.cells) <= replaced] + kept[-1:]


def _standings(index: ShardIndex, orders: Sequence[Order], sample_counts: Mapping[str, int]) -> np.ndarray:
    cell, cell_count = index.rows["cell"].to_numpy(), len(index.cells)
    unbiased = np.zeros(len(cell), bool)  # rows that were not picked by how they ended
    representative = np.zeros(len(cell), bool)  # those that also stand for all the problems of their cell
    finished_cells = np.ones(cell_count, bool)
    for order in orders:
        in_prefix, finished = _unbroken_prefix(index, order, sample_counts)
        finished_cells &= finished | ~_cells_of(index, order)
        # A file may be sorted by difficulty, so neither its first problems nor an earlier call's stand for the rest.
        stands_for_cell = finished | (order.shuffle is not None)
        for other in orders:
            if not set(other.problem_ids) <= set(order.problem_ids):
                stands_for_cell &= ~_cells_of(index, other)
        unbiased |= in_prefix
        representative |= in_prefix & stands_for_cell[cell]
    representative |= unbiased & finished_cells[cell]

    # Where intervals would cost a cell over half of its rows, it keeps the rows and has no intervals.
    kept, available = (np.bincount(cell[rows], minlength=cell_count) for rows in (representative, unbiased))
    too_few = (2 * kept < available)[cell]
    standing = np.full(len(cell), STANDINGS.index(WAITING))
    standing[too_few & unbiased] = STANDINGS.index(UNSHUFFLED)
    standing[~too_few & representative] = STANDINGS.index(COUNTED)
    return standing


def _unbroken_prefix(
    index: ShardIndex, order: Order, sample_counts: Mapping[str, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the rows that come before their cell's first unfinished problem, and of the finished cells."""
    rows, submission, asked = rows_of(index, order), order.submission, samples_asked(order, sample_counts)
    cell = index.rows["cell"].to_numpy()[rows]
    rank = _ranks(index, submission)[index.rows["record"][rows]]
    shape = len(index.cells), len(submission)
    stored = np.bincount(cell * shape[1] + rank, minlength=shape[0] * shape[1]).reshape(shape)
    problems, samples = _sizes(index, order).T
    whole = stored == np.minimum([asked[problem_id] for problem_id in submission], samples[:, None])
    prefix = np.cumprod(whole, axis=1).sum(axis=1)
    in_prefix = np.zeros(len(rows), bool)
    in_prefix[rows] = rank < prefix[cell]
    return in_prefix, prefix == problems


def _ranks(index: ShardIndex, submission: list[str]) -> np.ndarray:
    return pd.Index(submission).get_indexer(index.samples["problem_id"].to_pylist())


def _sizes(index: ShardIndex, order: Order) -> np.ndarray:
    """A row for each of the index's cells."""
    return np.array([order.size(cell) for cell in index.cells], int).reshape(-1, len(Size._fields))


def _cells_of(index: ShardIndex, order: Order) -> np.ndarray:
    """A mask of the index's cells that `order` asks for."""
    cells = set(order.grid.cells)
    return np.array([cell in cells for cell in index.cells], bool)
