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
    cells, samples = set(order.grid.cells), store.samples
    in_order = pd.Index(samples["problem_id"].to_pylist()).isin(order.problem_ids)
    in_order &= samples["sample"].to_numpy() < order.grid.samples
    in_grid = np.array([cell in cells for cell in store.cells], bool)
    return in_order[store.rows["record"].to_numpy()] & in_grid[store.rows["cell"].to_numpy()]


def progress_of(store: Store, orders: Sequence[Order], sample_counts: Mapping[str, int]) -> Progress:
    standing, wanted, complete = np.zeros(len(store.rows), np.int8), np.zeros(len(store.rows), bool), bool(orders)
    for order in orders:
        rows, most = rows_of(store, order), order.grid.samples
        wanted |= rows
        samples = {key: min(sample_counts.get(key, most), most) for key in order.problem_ids}
        if rows.sum() == len(order.grid.cells) * sum(samples.values()):
            standing[rows] = STANDINGS.index(COUNTED)
            continue
        complete, submission = False, order.submission
        rank = pd.Index(submission).get_indexer(store.samples["problem_id"].to_pylist())[store.rows["record"][rows]]
        cell, shape = store.rows["cell"].to_numpy()[rows], (len(store.cells), len(submission))
        finished = np.bincount(cell * shape[1] + rank, minlength=shape[0] * shape[1]).reshape(shape)
        prefix = np.cumprod(finished == [samples[key] for key in submission], axis=1).sum(axis=1)[cell]
        if order.shuffle is not None:
            kind = COUNTED
        else:  # a file may be sorted by difficulty, so its first problems do not stand for the rest
            resumed = any(other.shuffle is not None and other.covers(order) for other in orders)
            kind = WAITING if resumed else UNSHUFFLED
        found = np.where(prefix == shape[1], STANDINGS.index(COUNTED), (rank < prefix) * STANDINGS.index(kind))
        standing[rows] = np.maximum(standing[rows], found)
    return Progress(wanted, None if complete else standing)
