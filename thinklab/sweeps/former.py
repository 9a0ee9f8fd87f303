"""Sweeps a dataset or a model as thinklab 0.1.0 read it, where a call or a run folder of that release needs it."""

import dataclasses
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from thinklab.chat.former import corrections, former_chat
from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Dataset, Problem
from thinklab.errors import InputError, ThinklabWarning
from thinklab.runs.manifest import MANIFEST
from thinklab.runs.problems import problem_text
from thinklab.runs.settings import Settings
from thinklab.runs.writer import stored_manifest
from thinklab.sweeps.identity import FORMAT_READING
from thinklab.sweeps.plan import Plan


def with_former_kinds(data: Dataset) -> Dataset:
    """For a call that names no grader. Golds of prose or code are then graded as in 0.1.0, so that it still works."""
    former = {p.id: p.formerly for p in data if p.kind == "open" and p.formerly and p.formerly[2] != "open"}
    if not former:
        return data
    message = (
        f"the golds of {data.name} are prose or code, which a response will hardly equal. With no grader= they are "
        "graded as maths. Give grader='agreement', a tl.Judge or a function, or load them with kind='exact'"
    )
    warnings.warn(message, ThinklabWarning, stacklevel=4)
    problems = (
        dataclasses.replace(p, answer=former[p.id][1], kind=former[p.id][2]) if p.id in former else p for p in data
    )
    return Dataset(problems, data.name, data.prompt)


def as_first_read(folder: Path, data: Dataset) -> Dataset:
    """`data` as 0.1.0 read its source, if the run in `folder` was made of that. Its new problems are read alike."""
    if not any(problem.formerly for problem in data):
        return data
    former = Dataset(map(Problem.as_formerly_read, data), data.name, data.prompt)
    for candidate in (data, former):
        with suppress(InputError):  # a damaged file is restored only from the problems that it held
            stored = stored_manifest(folder, candidate)
            own = stored.problems if stored else {}
            if all(problem_text(own.get(problem.id, problem)) == problem_text(problem) for problem in candidate):
                break
    else:
        return data
    if candidate is former:
        message = (
            f"{folder} was made when thinklab read {data.name} otherwise: without a passage or a system turn, say, "
            "or as another kind. The run goes on with that reading. Give another out= to sweep the problems as they "
            "load now"
        )
        warnings.warn(message, ThinklabWarning, stacklevel=4)
    return candidate


def has_former_format(
    folder_of: Callable[[Settings], Path], settings: Settings, chat: Chat, data: Dataset, plan: Plan
) -> bool:
    """Whether this call resumes a run whose rows rest on a thinking format that has since been corrected."""
    former = settings.updated(model=settings.json["model"] | former_chat(chat).describe())
    if settings.model.by_usage or not os.path.exists((folder := folder_of(former)) / MANIFEST):
        return False
    stored = None
    for candidate in (data, Dataset(map(Problem.as_formerly_read, data), data.name, data.prompt)):
        with suppress(InputError):
            stored = stored or stored_manifest(folder, candidate)
    if not stored or FORMAT_READING in stored.settings.json or stored.settings.model.markers != former.model.markers:
        return False
    has_off = not all(rule.thinks for rule in stored.rules.values())
    if found := corrections(chat, plan.messages(data[0]), plan.template_arguments, has_off=has_off):
        message = (
            f"{folder} was made when thinklab read this model's thinking format wrongly: {'; '.join(found)}. The run "
            "goes on with that reading, so that its rows belong together. Give another out= to get the right figures"
        )
        warnings.warn(message, ThinklabWarning, stacklevel=4)
    return bool(found)
