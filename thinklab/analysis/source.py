"""One view of whatever figures are drawn from: a run, or a bare table of samples."""

from __future__ import annotations

from typing import Any

import pandas as pd

from thinklab.analysis.cells import By, Grid
from thinklab.errors import InputError

PARTIAL = "Partial run: the figures cover only the samples finished so far."


class Source:
    def __init__(self, run: Any) -> None:
        table = isinstance(run, pd.DataFrame)
        if not table and not isinstance(getattr(run, "samples", None), pd.DataFrame):
            raise InputError(
                f"Expected a run or its table of samples, not a {type(run).__name__}. tl.load_run(path) opens a run."
            )
        self.samples: pd.DataFrame = run if table else run.samples
        self.name: str = "samples" if table else run.name
        self.settings: dict[str, Any] = {} if table else run.settings
        self.rules: dict[str, Any] = {} if table else run.rules
        self.problems: dict[str, Any] = {} if table else run.problems
        self.complete: bool = table or run.complete

    def grid(self, by: By = None) -> Grid:
        return Grid(self.samples, by, self.rules)

    def caveats(self, grid: Grid | None = None) -> list[str]:
        """What must be said wherever the figures are shown: the note, a partial run and, given the grid, max_tokens."""
        said = [self.settings.get("note"), None if self.complete else PARTIAL, grid and grid.max_tokens_caveat()]
        return [str(caveat) for caveat in said if caveat]
