"""Which rows of an unfinished run may go into an estimate.

Short outputs finish first, so the finished rows flatter small budgets. The problems are begun in a random order, and
in each cell only the unbroken stretch from the start of that order counts: nothing in it was picked by how it ended.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from thinklab.runs.manifest import Order
from thinklab.runs.store import Store

COLUMN = "partial_run"  # of a partial run's samples, with one of these values
WAITING, UNSHUFFLED, COUNTED = STANDINGS = "waiting", "counted without interval", "counted"


class Progress(NamedTuple):
    wanted: np.ndarray  # for each row of the store, whether an order asks for it
    standing: np.ndarray | None  # its place in STANDINGS; None where every order has all its rows


def rows_of(store: Store, order: Order) -> np.ndarray:
    """A mask of the stored rows that `order` asks for."""
    samples = store.samples
    in_order = pd.Index(samples["problem_id"].to_pylist()).isin(order.problem_ids)
    in_order &= samples["sample"].to_numpy() < order.grid.samples
    return in_order[store.rows["record"].to_numpy()] & np.isin(store.rows["cell"], _codes(store, order))


def progress_of(store: Store, orders: Sequence[Order], sample_counts: Mapping[str, int]) -> Progress:
    cell, size = store.rows["cell"].to_numpy(), len(store.cells)
    asked = [(order, rows_of(store, order), _samples(order, sample_counts)) for order in orders]
    wanted = np.logical_or.reduce([np.zeros(len(cell), bool), *(rows for _, rows, _ in asked)])
    if orders and all(rows.sum() == len(order.grid.cells) * sum(samples.values()) for order, rows, samples in asked):
        return Progress(wanted, None)

    # `unbroken` rows were not picked by how they ended. `sound` ones also stand for all the problems of their cell.
    unbroken, sound, finished = np.zeros(len(cell), bool), np.zeros(len(cell), bool), np.ones(size, bool)
    has = np.array([np.isin(np.arange(size), _codes(store, order)) for order in orders], bool).reshape(
        len(orders), size
    )
    problems = [set(order.problem_ids) for order in orders]
    for (order, rows, samples), own, its_cells in zip(asked, problems, has, strict=True):
        submission = order.submission
        rank = pd.Index(submission).get_indexer(store.samples["problem_id"].to_pylist())[store.rows["record"][rows]]
        counts = np.bincount(cell[rows] * len(own) + rank, minlength=size * len(own)).reshape(size, len(own))
        prefix = np.cumprod(counts == [samples[key] for key in submission], axis=1).sum(axis=1)
        finished &= ~its_cells | (prefix == len(own))
        # A file may be sorted by difficulty, so neither its first problems nor an earlier call's stand for the rest.
        stands = ~has[[not other <= own for other in problems]].any(axis=0)
        stands &= (order.shuffle is not None) | (prefix == len(own))
        unbroken[rows] |= rank < prefix[cell[rows]]
        sound[rows] |= (rank < prefix[cell[rows]]) & stands[cell[rows]]
    sound |= unbroken & finished[cell]
    too_few = 2 * np.bincount(cell[sound], minlength=size) < np.bincount(cell[unbroken], minlength=size)
    standing = np.where(too_few[cell], unbroken * STANDINGS.index(UNSHUFFLED), sound * STANDINGS.index(COUNTED))
    return Progress(wanted, standing)


def _samples(order: Order, sample_counts: Mapping[str, int]) -> dict[str, int]:
    return {key: min(sample_counts.get(key, order.grid.samples), order.grid.samples) for key in order.problem_ids}


def _codes(store: Store, order: Order) -> list[int]:
    cells = set(order.grid.cells)
    return [code for code, cell in enumerate(store.cells) if cell in cells]
