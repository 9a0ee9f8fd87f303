"""The tokens that some of a run's rows took."""

from typing import NamedTuple

import numpy as np

from thinklab.runs.record import TRUNK
from thinklab.runs.store import Store


class Cost(NamedTuple):
    generated_tokens: int  # what was generated
    per_cell_tokens: int  # what a run for each cell would have generated


def cost_of(store: Store, wanted: np.ndarray) -> Cost:
    """Of the `wanted` rows alone: forks and stretches of trunk that only other cells use are not counted."""
    record, lengths = store.rows["record"].to_numpy(), store.rows["total_tokens"].to_numpy()
    has_wanted, has_others = (np.bincount(record[rows], minlength=len(store.parts)) > 0 for rows in (wanted, ~wanted))
    generated = int(store.generated[has_wanted & ~has_others].sum())
    ends: dict[int, dict[int, int]] = {}  # by sample and branch, how far the wanted rows reach
    rows = wanted & has_others[record]
    for number, branch, length in np.stack([record, store.rows["branch"], lengths])[:, rows].T.tolist():
        reached = ends.setdefault(number, {})
        reached[branch] = max(reached.get(branch, 0), length)
    probed = store.rows["probe_tokens"].to_numpy(np.int64, na_value=0)
    most_probed = np.zeros(len(store.parts), np.int64)
    np.maximum.at(most_probed, record[rows], probed[rows])
    keys, logged = list(store.parts), store.samples["logged"].is_valid().to_numpy()
    for number, reached in ends.items():
        needed = _needed(store.forks(keys[number]), reached, logged[number]) + int(most_probed[number])
        generated += min(needed, int(store.generated[number]))
    return Cost(generated, int(lengths[wanted].sum() + probed[wanted].sum()))


def _needed(forks: list[tuple[int, int, int]], ends: dict[int, int], logged: bool) -> int:
    needed = 0
    for index, (parent, at, forced) in reversed(list(enumerate(forks))):  # a fork comes after its parent
        if index in ends and not (logged and parent == TRUNK):
            needed += max(ends[index] - at - forced, 0)
            ends[parent] = max(ends.get(parent, 0), at + 1)  # the token at the cut shows that the model went on
    return needed
