"""One view of whatever figures are drawn from: a run, or a bare table of samples."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import pandas as pd

from thinklab.analysis.cells import By, SampleGrid
from thinklab.errors import InputError
from thinklab.runs.derailment import Derailments
from thinklab.runs.settings import Settings

PARTIAL = "Partial run: the figures cover only the samples finished so far."
CORRECTED = (
    "The stored verdict of {rows} is corrected: the model had made up a turn for the user, and an answer in such a "
    "turn does not count."
)


class RunView:
    def __init__(self, run: Any) -> None:
        table = isinstance(run, pd.DataFrame)
        if not table and not isinstance(getattr(run, "samples", None), pd.DataFrame):
            raise InputError(
                f"Expected a run or its table of samples, not a {type(run).__name__}. tl.load_run(path) opens a run."
            )
        self.samples: pd.DataFrame = run if table else run.samples
        self.name: str = "samples" if table else run.name
        self.settings = Settings.of({} if table else run.settings)
        self.rules: dict[str, Any] = {} if table else run.rules
        self.problems: dict[str, Any] = {} if table else run.problems
        self.complete: bool = table or run.complete
        self._closes: dict[str, int] = getattr(run, "own_closes", {}) if not table else {}
        self._corrected: int = getattr(run, "corrected", 0) if not table else 0

    def grid(self, by: By = None) -> SampleGrid:
        return SampleGrid(self.samples, by, self.rules)

    def caveats(self, grid: SampleGrid | None = None) -> list[str]:
        """What must be said wherever the figures are shown. Only with the grid does that include max_tokens."""
        said = [self.settings.note, None if self.complete else PARTIAL, *self.derailments]
        if self._corrected:
            said.append(CORRECTED.format(rows=f"{self._corrected:,} row{'s' * (self._corrected > 1)}"))
        return [str(caveat) for caveat in (*said, grid and grid.max_tokens_caveat()) if caveat]

    @cached_property
    def derailments(self) -> list[str]:
        """A caveat for each rule under which many forced closes derail."""
        found = Derailments.of_samples(self.samples, self._closes)
        return [found.caveat(label, self.rules, self.settings) for label in found.flagged()]
