"""Goes on with a run that thinklab 0.1.0 imported from a log that is now read otherwise.

That version merged conversations that end alike, and missed some finish reasons. Its reading is not made again: the
trunks are taken from the folder, once it is clear that they are the log's.
"""

import warnings
from array import array
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from thinklab.datasets.problems import Dataset, Problem
from thinklab.errors import ThinklabWarning
from thinklab.logs.fitting import AS_LOGGED
from thinklab.logs.joining import Joiner
from thinklab.logs.outputs import Output
from thinklab.logs.trunks import INSIDE, NO_THINKING, Logs, Trunk
from thinklab.runs.manifest import Manifest, is_run_folder
from thinklab.runs.record import Record
from thinklab.runs.store import Store

READING = {"reading": 2}  # recorded with an import, to tell it from those of 0.1.0


def as_first_imported(folder: Path | None, logs: Logs) -> Logs:
    """`logs` as the run in `folder` has them, if 0.1.0 imported the same outputs there."""
    if folder is None or not is_run_folder(folder):
        return logs
    manifest = Manifest.read(folder)
    stored = manifest.settings.json.get("traces") or {}
    if not stored.get("imported") or READING.keys() <= stored.keys() or manifest.edited:
        return logs
    if stored["hash"] == logs.digest or _texts(logs.data) != _texts(manifest.problems.values()):
        return logs
    store, joiner = Store(folder, manifest), Joiner(logs.chat)
    keys = {name: [(name, n) for n in range(count)] for name, count in manifest.sample_counts.items()}
    if not all(key in store.parts for own in keys.values() for key in own):
        return logs

    def text(trunk: Trunk) -> str:
        return logs.chat.vocabulary.decode([token for token in trunk.tokens if token not in logs.chat.eos])

    def trunk_of(record: Record) -> Trunk:
        unmarked = NO_THINKING if record.rows[AS_LOGGED].outcome.thinking_end == "off" else INSIDE
        trunk = Trunk(array("i", record.branches[0].tokens), unmarked, record.logged or {})
        return trunk._replace(start=joiner.start(Output(text(trunk))) or unmarked)

    trunks = {name: [trunk_of(store.record(key)) for key in own] for name, own in keys.items()}
    data = Dataset(manifest.problems.values(), logs.data.name, manifest.settings.prompt)
    first = replace(logs, data=data, trunks=trunks, system=manifest.settings.system)
    held = set(map(text, first))
    # 0.1.0 put a reference solution before some outputs.
    same = (own in held or any(each.endswith(own) for each in held) for own in map(text, logs))
    if sum(logs.counts.values()) > stored["outputs"] or not all(same):
        return logs
    message = (
        f"{folder} was made when thinklab read {logs.data.name} otherwise, and goes on with that reading. "
        "Give another out= to import the log as it is read now"
    )
    warnings.warn(message, ThinklabWarning, stacklevel=3)
    return first


def _texts(data: Iterable[Problem]) -> set[tuple[str, str]]:
    return {(problem.question, problem.answer) for problem in map(Problem.as_formerly_read, data)}
