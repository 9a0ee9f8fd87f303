"""The folder of a call that names none: the stored run that it continues, or else a new one."""

import glob
import re
from collections.abc import Iterator
from contextlib import suppress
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
    model, name = settings.model, f"{settings.model.name}-{data.name}"
    name = re.sub(r"[^\w.]+", "-", name).strip("-.")[:80]
    runs = {
        folder: stored
        for folder, stored in _stored_runs(name, data)
        if not other_settings(stored.settings, settings, plan)
        and _has_sequence(stored.settings.model, model, chat)
        and stored.settings.model.address in (model.address, None)
        and _is_same_dataset(stored, data)
    }
    if not runs:
        own = [identity_digest(settings), settings.dataset.hash, model.address, model.injected_ids, settings.date]
        return RESULTS / f"{name}-{digest(own)[:8]}"

    def likeness(folder: Path) -> tuple[bool, bool, bool, int]:
        stored = runs[folder].settings
        shared = sum(problem.id in runs[folder].problems for problem in data)
        same_sequence = stored.model.injected_ids == model.injected_ids
        return stored.model.address == model.address, same_sequence, stored.grader == settings.grader, shared

    folder = max(runs, key=likeness)
    if runs[folder].settings.model.address != model.address:
        raise InputError(
            f"{folder} holds a run with these settings, but does not record that it was made on {model.address}. "
            f"If it was, give out={str(folder)!r} to continue it. If not, give another out=",
            "out",
        )
    return folder


def _stored_runs(name: str, data: Dataset) -> Iterator[tuple[Path, Manifest]]:
    for folder in sorted(RESULTS.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 8}")):
        with suppress(InputError):  # if a damaged one is this call's, it has the name that the call makes
            yield folder, Manifest.read(folder, data)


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
