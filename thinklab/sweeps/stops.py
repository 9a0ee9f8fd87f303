"""Remembers that a server's outputs stopped a call, so that repeating the call buys no more of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from thinklab.budgets.services import CellFault
from thinklab.runs.manifest import Manifest
from thinklab.runs.problems import digest
from thinklab.sweeps.identity import identity_digest
from thinklab.sweeps.plan import Plan


def stop_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("stopped-*.txt"))


@contextmanager
def remembering_stops(folder: Path, manifest: Manifest, plan: Plan) -> Iterator[None]:
    """The reason also becomes a note, since the rows so far stay in the run."""
    call = digest([identity_digest(manifest.settings), sorted(map(repr, plan.grid.cells))])
    path = folder / f"stopped-{call[:8]}.txt"
    if path.exists():
        raise CellFault(
            f"this call was stopped before: {path.read_text(encoding='utf-8')}. To go on all the same, delete {path}"
        )
    try:
        yield
    except CellFault as fault:
        path.write_text(str(fault), encoding="utf-8")
        manifest.settings = manifest.settings.observing({path.stem: f"A sweep was stopped: {fault}"})
        manifest.write_json(folder)
        raise
