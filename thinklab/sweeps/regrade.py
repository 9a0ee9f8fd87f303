"""Grades a stored run again, with no model."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import pandas as pd

from thinklab.core.responses import FAILED
from thinklab.errors import InputError
from thinklab.grading.base import NO_ANSWER, Grade, Response
from thinklab.grading.pool import GradingPool
from thinklab.notes import Note, warn
from thinklab.runs.index import reference_of
from thinklab.runs.manifest import Manifest
from thinklab.runs.reader import RunFolder
from thinklab.runs.record import Key, response_to_grade
from thinklab.runs.samples import with_grader
from thinklab.runs.settings import RunSettings
from thinklab.runs.table import TEXT
from thinklab.runs.writer import lock_folder, stored_manifest
from thinklab.sweeps.pipeline import Pipeline
from thinklab.sweeps.signals import ending_as_signalled

AnyRun = TypeVar("AnyRun", bound=RunFolder)


def regrade(
    run: AnyRun,
    pool: GradingPool,
    out: str | os.PathLike[str] | None = None,
    *,
    references: Mapping[Key, Response] | None = None,
) -> AnyRun:
    """A copy of `run` with new grades: in memory, or stored in the new folder `out`.

    In memory, agreement may be measured against other `references` than the run's own.
    """
    with pool:
        pool.grader.check(run.problems.values())
        settings = run.recorded.graded_by(pool)
        if not pool.grader.metric.needs_references:
            references = None
        else:
            references = run.references.responses if references is None else references
            _check_references(run, references)
        if out is None:
            return _regraded_copy(run, pool, settings, references)
        _store(run, pool, settings, Path(out).expanduser())
    return type(run)(out)


def _keys(run: RunFolder) -> list[Key]:
    return list(run.samples[["problem_id", "sample"]].drop_duplicates().itertuples(index=False, name=None))


def _check_references(run: RunFolder, references: Mapping[Key, Response]) -> None:
    keys = _keys(run)
    lacking = [problem_id for problem_id, sample in keys if (problem_id, reference_of(sample)) not in references]
    if not lacking:
        return
    cause = f"agreement needs two unlimited samples of a problem, and {lacking[0]!r} has fewer"
    if len(lacking) == len(keys):
        raise InputError(f"{cause}. Sweep with samples=2, and with None among both kinds of budget", "grader")
    warn(Note("references_missing", f"{cause}, so {len(lacking):,} samples are left ungraded"))


def _regraded_copy(
    run: AnyRun, pool: GradingPool, settings: RunSettings, references: Mapping[Key, Response] | None
) -> AnyRun:
    """Rows that a grader cannot tell apart are graded once."""
    columns = ["problem_id", "reply", "finish_reason", "reopened"]
    if references is not None:
        columns.append("sample")
    rows = run.samples.assign(reply=run.graded_replies())[columns]
    distinct = rows.drop_duplicates()

    futures, grades = {}, list[Grade | None]()
    for place, row in enumerate(distinct.itertuples()):
        response = response_to_grade(settings.model.format, row.reply, row.finish_reason, row.reopened)
        grades.append(None if row.finish_reason == FAILED else NO_ANSWER)
        if (response.text or pool.grader.reads_empty) and row.finish_reason != FAILED:
            reference = references.get((row.problem_id, reference_of(row.sample))) if references else None
            futures[place] = pool.submit(run.problems[row.problem_id], response, reference)
    for place, future in futures.items():
        grades[place] = future.result()

    distinct = distinct.assign(
        predicted=pd.array([grade.predicted if grade else None for grade in grades], TEXT),
        correct=pd.array([grade is not None and grade.correct for grade in grades], bool),
        score=pd.array([grade.score if grade else 0.0 for grade in grades], float),
        graded=pd.array([grade is not None for grade in grades], bool),
    )
    verdicts = rows.merge(distinct, how="left", on=columns).set_axis(run.samples.index)
    regraded = copy.copy(run)
    regraded.settings = settings.json
    regraded.notes = [note for note in run.notes if note.code == "stopped_early"]  # the rest were on the old verdicts
    samples = run.samples.assign(**{name: verdicts[name] for name in ("predicted", "correct", "score", "graded")})
    regraded.samples = with_grader(samples, settings)
    return regraded


def _store(run: RunFolder, pool: GradingPool, settings: RunSettings, folder: Path) -> None:
    manifest = Manifest(
        settings, run.problems, run.orders, run.sample_counts, run.manifest.prompt_tokens, pool.identity
    )
    stored_manifest(folder)  # refuses a folder of other things, before the lock is put into it
    with ending_as_signalled(), lock_folder(folder):
        if stored := stored_manifest(folder):
            if folder.samefile(run.path) or not _is_earlier_attempt(stored, manifest):
                raise InputError(f"{folder} already holds a run: regrade into a new folder", "out")
            manifest.grading = stored.grading
        pipeline = Pipeline(folder, manifest, pool)
        keys = _keys(run)
        if pipeline.references:  # they may include samples that are in no row of the table
            keys += [key for key in run.references.responses if key[0] in run.problems]
        with pipeline.running():
            pipeline.grade_stored(progress=False)
            for key in dict.fromkeys(keys):
                if key not in pipeline.writer.index.parts:
                    record = copy.deepcopy(run.record(*key))
                    for row in record.rows.values():
                        row.correct = row.predicted = None
                    pipeline.add([record])


def _is_earlier_attempt(stored: Manifest, new: Manifest) -> bool:
    """Whether a folder holds the beginning of this very regrading."""
    if stored.settings.json != new.settings.json or stored.edited or len(stored.orders) != len(new.orders):
        return False
    if not all(old.covers(order) and order.covers(old) for old, order in zip(stored.orders, new.orders, strict=True)):
        return False
    return stored.grading is not None and new.grading is not None and not stored.grading.differences(new.grading)
