"""Grades a stored run again, with no model."""

import copy
import os
import warnings
from pathlib import Path
from typing import TypeVar

import pandas as pd

from thinklab.budgets.services import FAILED
from thinklab.datasets.credentials import without_credentials
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.base import NO_ANSWER
from thinklab.grading.pool import GradingPool
from thinklab.runs.manifest import Manifest
from thinklab.runs.pipeline import Pipeline
from thinklab.runs.results import Results, with_reference_column
from thinklab.runs.scoring import submit_reply
from thinklab.runs.settings import Settings
from thinklab.runs.shards import Key
from thinklab.runs.writer import lock_folder

AnyResults = TypeVar("AnyResults", bound=Results)
_GRADED_BY = ["problem_id", "graded_reply", "finish_reason", "reopened"]


def regrade(run: AnyResults, grading: GradingPool, out: str | os.PathLike[str] | None) -> AnyResults:
    """A copy of `run` with new grades: in memory, or stored in the new folder `out`."""
    with grading as pool:
        pool.grader.check(run.problems.values())
        settings, paired = run.recorded.graded_by(pool), pool.grader.metric.needs_references
        if paired:
            _check_references(run)
        if out is not None:
            _store(run, pool, settings, Path(out).expanduser())
            return type(run)(out)
        rows = run.samples.assign(graded_reply=run.graded_replies())[[*_GRADED_BY, *["sample"] * paired]]
        outputs = rows.drop_duplicates()
        futures = [
            submit_reply(
                pool,
                settings.model,
                run.problems[output.problem_id],
                output,
                run.references.of(output.problem_id, output.sample) if paired else None,
            )
            for output in outputs.itertuples()
        ]
        grades = [future.result() if future else NO_ANSWER for future in futures]
    grades = [None if end == FAILED else grade for grade, end in zip(grades, outputs["finish_reason"], strict=True)]
    outputs = outputs.assign(
        predicted=pd.array([grade.predicted if grade else None for grade in grades], run.samples["predicted"].dtype),
        correct=pd.array([grade is not None and grade.correct for grade in grades], bool),
        graded=pd.array([grade is not None for grade in grades], bool),
    )
    graded = rows.merge(outputs, how="left", on=list(rows)).set_axis(run.samples.index)
    regraded = copy.copy(run)
    regraded.settings, regraded.corrected, regraded.edited = settings.json, 0, False
    samples = run.samples.assign(**{name: graded[name] for name in ("predicted", "correct", "graded")})
    regraded.samples = with_reference_column(samples, settings)
    return regraded


def _keys(run: Results) -> list[Key]:
    return list(run.samples[["problem_id", "sample"]].drop_duplicates().itertuples(index=False, name=None))


def _check_references(run: Results) -> None:
    if lacking := [key for key in _keys(run) if run.references.of(*key) is None]:
        cause = f"agreement needs two unlimited samples of a problem, and {lacking[0][0]!r} has fewer"
        if len(lacking) == len(_keys(run)):
            raise InputError(f"{cause}. Sweep with samples=2, and with None among both kinds of budget", "grader")
        warnings.warn(f"{cause}, so {len(lacking):,} samples are left ungraded", ThinklabWarning, stacklevel=4)


def _store(run: Results, pool: GradingPool, settings: Settings, folder: Path) -> None:
    manifest = Manifest(settings, run.problems, run.orders, run.sample_counts, pool.identity)
    manifest.prompt_tokens = run.prompt_lengths
    with lock_folder(folder) as stored:
        if stored and (folder.samefile(run.path) or not _is_begun(stored, manifest)):
            raise InputError(f"{folder} already holds a run: regrade into a new folder", "out")
        manifest.grading = stored.grading if stored else pool.identity
        pipeline = Pipeline(folder, manifest, pool)
        with pipeline.running():
            pipeline.grade_stored(progress=False)
            served = [key for key in run.references.responses if key[0] in run.problems] if pipeline.references else []
            for key in dict.fromkeys([*_keys(run), *served]):
                if key not in pipeline.writer.store.parts:
                    record = copy.deepcopy(run.record(*key))
                    record.logged = record.logged and without_credentials(record.logged)  # earlier releases kept them
                    for row in record.rows.values():
                        row.correct = row.predicted = None
                    pipeline.add([record])


def _is_begun(stored: Manifest, asked: Manifest) -> bool:
    """Whether a folder holds an earlier try at this very regrading."""
    same_run = stored.settings.json == asked.settings.json and not stored.edited
    same_orders = len(stored.orders) == len(asked.orders) and all(
        old.covers(new) and new.covers(old) for old, new in zip(stored.orders, asked.orders, strict=True)
    )
    return bool(
        same_run and same_orders and stored.grading and asked.grading and not stored.grading.differences(asked.grading)
    )
