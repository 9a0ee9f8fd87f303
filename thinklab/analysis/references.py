"""Two runs of agreement, set against one run's references.

Each run agrees with its own references however much the answers have changed between them.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping

from thinklab.analysis.source import RunView
from thinklab.errors import InputError
from thinklab.grading.pool import GraderChoice, GradingPool
from thinklab.runs.regrade import regrade


def against_references(base: RunView, new: RunView, ids_in_base: Mapping[str, str], grader: GraderChoice) -> RunView:
    """`new`, with its common problems graded against the references of `base`."""
    if base.run is None or new.run is None:
        raise InputError("Agreement is compared with the first run's references, which a table lacks. Pass the runs.")
    theirs, own = base.run.references.responses, new.run.references.responses
    responses = dict(own)
    for problem_id, sample in own:
        if (name := ids_in_base.get(problem_id)) is not None:
            # The base run may have fewer samples.
            responses[problem_id, sample] = theirs.get((name, sample)) or theirs.get((name, 0), own[problem_id, sample])
    if responses == own:
        return new
    pool = GradingPool(grader or base.metric.name)
    if pool.name != base.settings.grader:
        raise InputError(
            f"The second run's answers must be graded against the first run's references, by the first run's grader "
            f"({base.settings.grader}). Pass that as grader=.",
            "grader",
        )
    run = copy.copy(new.run)
    run.references = copy.copy(run.references)
    run.references.responses = responses
    return RunView(regrade(run, pool, None))
