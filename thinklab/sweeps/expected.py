"""The tokens and the time that some work will probably take, from the rows that its folder holds."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from thinklab.core.cell import Cell
from thinklab.rules.base import Rule
from thinklab.runs.index import ShardIndex
from thinklab.runs.partial import unbiased_rows
from thinklab.runs.record import TRUNK, trunk_of
from thinklab.sweeps.prepare import Sweep, Work
from thinklab.sweeps.progress import Expected

LENGTH_FIELDS = ["branch", "thinking_tokens", "response_tokens", "total_tokens", "probe_tokens"]  # for the index
_MOST_SAMPLES, _DRAWS = 1000, 200
_BELOW, _ABOVE = 1.5, 2.8  # standard errors of the logarithm. A long tail that no row has met yet lies above


class _Parts(NamedTuple):
    """The tokens of a cell's output."""

    on_trunk: np.ndarray
    own: np.ndarray  # after it has left the trunk
    probes: np.ndarray


def expected(sweep: Sweep, work: Work, index: ShardIndex) -> Expected | None:
    """None while some cell has no stored rows that tell how long it is."""
    manifest, wanted = sweep.manifest, work.plan.grid.cells
    pace = manifest.pace if manifest.pace and manifest.pace.machine == sweep.machine else None
    if not work.left:
        return Expected(np.zeros(3), 0, pace)
    rules = manifest.rules | {rule.label: rule for rule in work.plan.grid.rules}
    rows = index.rows[unbiased_rows(index, manifest.orders, manifest.sample_counts)]
    if rows.empty:
        return None
    rows = _with_forks(rows[rows["record"] % (1 + len(index.keys) // _MOST_SAMPLES) == 0], index, wanted)
    by_cell = {index.cells[code]: own for code, own in rows.groupby("cell")}

    # Each cell's means: first as measured, and then in draws of a Bayesian bootstrap over the problems.
    weights = np.random.default_rng(0).exponential(size=(_DRAWS, rows["problem"].nunique()))
    weights[0], means, problems = 1, {}, weights.shape[1]
    for cell in dict.fromkeys([*wanted, *by_cell]):
        donors = [other for other in by_cell if _tells_of(other, cell, rules)]
        if not donors:
            return None
        donor = min(donors, key=lambda other: (other != cell, other.size, other.rule != cell.rule))
        own = weights[:, by_cell[donor]["problem"]]
        means[cell] = _Parts(*np.array(_parts(by_cell[donor], cell, rules[cell.rule])) @ own.T / own.sum(axis=1))
        problems = min(problems, by_cell[donor]["problem"].nunique()) if cell in wanted else problems

    def cost(cells: Iterable[Cell]) -> np.ndarray:
        """Of one sample. Forks share their trunk and its probes, and a smaller response budget is a prefix."""
        longest: dict[object, np.ndarray] = {}
        for cell in filter(means.__contains__, cells):
            trunk, parts = _trunk(cell, rules), means[cell]
            keys = [trunk, cell._replace(response_budget=None), "probes"]
            for key, tokens in zip(keys, parts, strict=True):
                if not (sweep.logs and key == TRUNK):
                    key = key if sweep.source.shares_trunks else (key, cell)
                    longest[key] = np.maximum(longest.get(key, 0), tokens)
        return sum(longest.values(), np.zeros(_DRAWS))

    total = np.zeros(_DRAWS)
    for (stored, left_out), count in work.kinds(index).items():
        total += count * (cost(stored | (set(wanted) - left_out)) - cost(stored))
    # The rows to come scatter too, and very few problems show little of the scatter.
    error = np.sqrt((total.std() / max(total[0], 1)) ** 2 * (1 + problems / work.left) + 1 / problems**2)
    return Expected(total[0] * np.exp(error * np.array([-_BELOW, 0, _ABOVE])), problems, pace)


def _with_forks(rows: pd.DataFrame, index: ShardIndex, wanted: list[Cell]) -> pd.DataFrame:
    """Adds where each output `leaves` its trunk, its `forced` tokens, and how many of the `wanted` share its fork."""
    forks = {record: index.forks(index.keys[record]) for record in rows["record"].unique()}
    places = []
    for record, branch, leaves in rows[["record", "branch", "total_tokens"]].itertuples(index=False):
        forced = 0
        while (fork := forks[record][branch])[0] >= 0:
            branch, leaves, forced = fork[0], min(leaves, fork[1]), forced + fork[2]
        places.append((leaves, forced))
    variants = [repr(cell._replace(response_budget=None)) if cell in wanted else None for cell in index.cells]
    variant = pd.Series(np.array(variants, object)[rows["cell"]], rows.index)
    return rows.join(pd.DataFrame(places, rows.index, ["leaves", "forced"], int)).assign(
        sharing=variant.groupby([rows["record"], rows["branch"]]).transform("nunique").clip(lower=1),
        problem=pd.factorize(np.array([index.keys[record][0] for record in rows["record"]], object))[0],
    )


def _parts(rows: pd.DataFrame, cell: Cell, rule: Rule) -> _Parts:
    """Of these outputs, if they were cut down to the cell's budgets. A cut is taken to leave a response as long."""
    thinking, response = cell.size
    spared = (rows["response_tokens"] - response).clip(lower=0)
    on_trunk = rows["leaves"] - spared * (rows["leaves"] == rows["total_tokens"])
    own = (rows["total_tokens"] - rows["leaves"] - rows["forced"] - spared).clip(lower=0) / rows["sharing"]
    if not (rule.prompt_only or rows["thinking_budget"].isin([thinking]).all()):
        is_cut = rows["thinking_tokens"] > thinking
        on_trunk, own = on_trunk.mask(is_cut, thinking), own.mask(is_cut, rows["response_tokens"] - spared + 1)
    return _Parts(on_trunk.to_numpy(float), own.to_numpy(float) * (not rule.truncates), rows["probe_tokens"].to_numpy())


def _tells_of(stored: Cell, cell: Cell, rules: Mapping[str, Rule]) -> bool:
    """Whether the outputs of a `stored` cell go the way of the other's, and at least as far."""
    acts = rules[stored.rule].always_acts or rules[cell.rule].always_acts
    is_alike = (stored.rule, stored.setting) == (cell.rule, cell.setting) or not acts
    if rules[stored.rule].truncates and stored.thinking_budget is not None:  # its outputs have no response
        is_alike = stored.rule == cell.rule
    goes_as_far = all(there >= here for there, here in zip(stored.size, cell.size, strict=True))
    return is_alike and goes_as_far and _trunk(stored, rules) == _trunk(cell, rules)


def _trunk(cell: Cell, rules: Mapping[str, Rule]) -> int:
    return trunk_of(rules[cell.rule].with_setting(cell.setting), cell.thinking_budget)
