"""What a sweep adds so that every sample has a reference to agree with."""

import dataclasses
import warnings
from collections.abc import Mapping

from thinklab.budgets.rules import Rule
from thinklab.datasets.problems import Dataset
from thinklab.errors import InputError, ThinklabWarning
from thinklab.runs.cells import Cell, Grid
from thinklab.runs.references import References, leaves_trunk_alone, reference_of
from thinklab.sweeps.plan import Plan


def references_to_add(
    plan: Plan, default_rule: str, samples: Mapping[str, int], stored: References
) -> tuple[Plan, dict[str, list[int]]]:
    """A plan of one unlimited cell, and each problem's samples that need it, since `plan` will not give them one.

    No order asks for these rows, so they are in no figure. A later call with more samples finds their trunks.
    """
    rule = next(filter(leaves_trunk_alone, plan.grid.rules), Rule(default_rule))
    planned = Cell(rule.label, None, None) in plan.grid.cells
    lacking = {
        problem_id: [
            sample
            for sample in sorted(set(map(reference_of, range(count))))
            if (problem_id, sample) not in stored.responses and not (planned and sample < count)
        ]
        for problem_id, count in samples.items()
    }
    return dataclasses.replace(plan, grid=Grid((rule,), (None,), (None,), max(plan.grid.samples, 2))), lacking


def with_second_samples(data: Dataset, logged: Mapping[str, int]) -> Dataset:
    """The problems that can have a reference. A log has only the samples that it has."""
    kept = [problem for problem in data if logged.get(problem.id, 2) > 1]
    if not kept:
        raise InputError("agreement needs two samples of a problem, and the log has only one of each", "grader")
    if len(kept) < len(data):
        message = (
            f"left out {len(data) - len(kept):,} of {len(data):,} problems, since agreement needs two samples of each"
        )
        warnings.warn(message, ThinklabWarning, stacklevel=4)
    return Dataset(kept, data.name, data.prompt)
