"""The folder of a call that names none: the stored run that it continues, or else a new one."""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path

from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Dataset
from thinklab.errors import InputError
from thinklab.runs.manifest import Manifest
from thinklab.runs.problems import digest
from thinklab.runs.settings import ModelSettings, Settings
from thinklab.sweeps.identity import identity_digest, other_settings
from thinklab.sweeps.plan import Plan

RESULTS = Path("results")


def default_folder(settings: Settings, data: Dataset, plan: Plan, chat: Chat) -> Path:
    """Stored runs are told by what they hold, so a new grader or more problems never start another."""
    model = settings.model
    name = re.sub(r"[^\w.]+", "-", f"{model.name}-{data.name}").strip("-.")[:80]
    # A name ends in four digits for the settings and four for the problems. The former tell a run that does not open.
    own = [identity_digest(settings), model.address, model.injected_ids, plan.now and settings.date]
    stem = f"{name}-{digest(own)[:4]}"
    found = {folder: _read(folder, data) for folder in sorted(RESULTS.glob(f"{name}-{'[0-9a-f]' * 8}"))}
    runs = {
        folder: stored
        for folder, stored in found.items()
        if stored
        and not other_settings(stored.settings, settings, plan)
        and _has_sequence(stored.settings.model, model, chat)
        and stored.settings.model.address in (model.address, None)
        and _is_same_dataset(stored, data)
    }

    def likeness(folder: Path) -> tuple[int, ...]:
        stored, problems = runs[folder].settings, runs[folder].problems
        return (
            stored.model.address == model.address,
            stored.model.injected_ids == model.injected_ids,
            stored.grader.partition("#")[0] == settings.grader.partition("#")[0],  # earlier releases had a run for each
            folder.name.startswith(stem),
            sum(problem.id in problems for problem in data),
            -len(problems),
        )

    if runs:
        folder = max(runs, key=likeness)
        if runs[folder].settings.model.address != model.address:
            raise InputError(
                f"{folder} holds a run with these settings, but does not record that it was made on {model.address}. "
                f"If it was, give out={str(folder)!r} to continue it. If not, give another out=",
                "out",
            )
        return folder
    for folder, stored in found.items():
        if not stored and folder.name.startswith(stem) and any(folder.glob("*/*.parquet")):
            return folder  # it is refused with the cause, rather than generated again
    names = (RESULTS / f"{stem}{digest([settings.dataset.hash, attempt])[:4]}" for attempt in count())
    taken = {folder for folder, stored in found.items() if stored and stored.orders}  # as by a run that has moved
    return next(folder for folder in names if folder not in taken)


def _read(folder: Path, data: Dataset) -> Manifest | None:
    for supplied in (data, None):  # the call's problems mend a damaged file, but not another run's edited one
        with suppress(InputError):
            return Manifest.read(folder, supplied)
    return None


def _has_sequence(stored: ModelSettings, model: ModelSettings, chat: Chat) -> bool:
    """A run that was given no sequence is still a plain call's, which is then refused, and not generated again."""
    if not chat.markers or stored.injected_ids == model.injected_ids or model.context is None:
        return True
    had_none = stored.own_padding or (not stored.sequence_given and stored.injected_ids == list(chat.markers.end.ids))
    return bool(had_none) and not model.sequence_given


def _is_same_dataset(stored: Manifest, data: Dataset) -> bool:
    """One is a part of the other, as with another `limit`. Two files may share a name, and number their rows alike."""
    shared = [problem for problem in data if problem.id in stored.problems]
    if len(shared) < min(len(data), len(stored.problems)):
        return False
    return 2 * sum(stored.problems[problem.id].messages == problem.messages for problem in shared) > len(shared)
