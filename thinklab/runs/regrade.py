"""Grades a stored run again, with no model."""

import copy
import os
from pathlib import Path
from typing import TypeVar

import pandas as pd

from thinklab.errors import InputError
from thinklab.grading.base import NO_ANSWER
from thinklab.grading.pool import GradingPool
from thinklab.runs.manifest import Manifest
from thinklab.runs.results import Results
from thinklab.runs.scoring import Scorer, submit_reply
from thinklab.runs.settings import Settings
from thinklab.runs.writer import Writer, lock_folder

AnyResults = TypeVar("AnyResults", bound=Results)
_GRADED_BY = ["problem_id", "graded_reply", "finish_reason", "reopened"]


def regrade(run: AnyResults, grading: GradingPool, out: str | os.PathLike[str] | None) -> AnyResults:
    """A copy of `run` with new grades: in memory, or stored in the new folder `out`."""
    with grading as pool:
        settings = run.recorded.updated(grader=pool.name)
        if out is not None:
            _store(run, pool, settings, Path(out).expanduser())
            return type(run)(out)
        rows = run.samples.assign(graded_reply=run.graded_replies())[_GRADED_BY]
        outputs = rows.drop_duplicates()
        futures = [
            submit_reply(pool, settings.model, run.problems[output.problem_id], output)
            for output in outputs.itertuples()
        ]
        grades = [future.result() if future else NO_ANSWER for future in futures]
    outputs = outputs.assign(
        predicted=pd.array([grade.predicted if grade else None for grade in grades], run.samples["predicted"].dtype),
        correct=pd.array([grade is not None and grade.correct for grade in grades], bool),
        graded=pd.array([grade is not None for grade in grades], bool),
    )
    graded = rows.merge(outputs, how="left", on=_GRADED_BY).set_axis(run.samples.index)
    regraded = copy.copy(run)
    regraded.settings, regraded.corrected, regraded.edited = settings.json, 0, False
    regraded.samples = run.samples.assign(**{name: graded[name] for name in ("predicted", "correct", "graded")})
    return regraded


def _store(run: Results, pool: GradingPool, settings: Settings, folder: Path) -> None:
    with lock_folder(folder) as stored:
        if stored:
            raise InputError(f"{folder} already holds a run: regrade into a new folder", "out")
        manifest = Manifest(settings, run.problems, run.orders, run.sample_counts, pool.identity)
        writer = Writer(folder, manifest)
        scorer = Scorer(pool, settings.model, run.problems)
        try:
            for problem_id, sample in run.samples[["problem_id", "sample"]].drop_duplicates().itertuples(index=False):
                record = copy.deepcopy(run.record(problem_id, sample))
                for row in record.rows.values():
                    row.correct = row.predicted = None
                scorer.add(record)
                writer.add(scorer.take())
            while scorer:
                scorer.wait(1)
                writer.add(scorer.take())
                scorer.raise_failure()
        finally:
            writer.add(scorer.take(everything=True))
            manifest.grading = pool.identity.without(pool.changed_values())
            writer.finish()
