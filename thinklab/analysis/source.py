"""One view of whatever figures are drawn from: a run, or a bare table of samples."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from thinklab.analysis.cells import By, SampleGrid, graded_rows, metric_of, stand_as
from thinklab.analysis.pileup import pileup, pileup_caveat
from thinklab.budgets.pileup import Pile
from thinklab.datasets.problems import Problem
from thinklab.errors import InputError
from thinklab.runs import partial
from thinklab.runs.derailment import Derailments
from thinklab.runs.off import OffOutputs
from thinklab.runs.problems import question_hash
from thinklab.runs.results import EDITED, Results
from thinklab.runs.settings import Settings

FEW_PROBLEMS = 20  # below this, it shows that a partial run's figures stop short of a long output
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
        self.run: Results | None = run if isinstance(run, Results) else None
        self.name: str = "samples" if table else run.name
        self.settings = Settings.of({} if table else run.settings)
        self.rules: dict[str, Any] = {} if table else run.rules
        self.problems: dict[str, Any] = {} if table else run.problems
        self.metric = metric_of(self.samples)
        self.ungraded = int((~graded_rows(self.samples)).sum())
        if not table and partial.COLUMN not in self.samples and getattr(run, "partial", not run.complete):
            self.samples = self.samples.assign(**{partial.COLUMN: partial.UNSHUFFLED})
        self.partial = partial.COLUMN in self.samples and (not table or bool(stand_as(run, *partial.STANDINGS).any()))
        self.edited: bool = not table and getattr(run, "edited", False)
        self._closes: dict[str, int] = getattr(run, "own_closes", {}) if not table else {}
        self._corrected: int = getattr(run, "corrected", 0) if not table else 0

    @cached_property
    def conversations(self) -> dict[str, Problem]:
        """The problems that are more than a question. Any object with a `question` may stand for a plain one."""
        return {key: each for key, each in self.problems.items() if getattr(each, "is_conversation", False)}

    @property
    def injected(self) -> dict[str, str]:
        """By rule, what is injected at the budget, where that is known. A server that holds it does not say."""
        if self.settings.model.by_chat:
            return dict(self.settings.injected)
        return {label: text for label, rule in self.rules.items() if (text := self.settings.injected_text(rule))}

    def question_hash(self, problem_id: str) -> int:
        conversation = self.conversations.get(problem_id)
        return question_hash(conversation.asked if conversation else str(self.problems[problem_id].question))

    def grid(self, by: By = None) -> SampleGrid:
        return self._whole_grid if by is None else self._grid(by)

    @cached_property
    def _whole_grid(self) -> SampleGrid:
        return self._grid(None)

    def _grid(self, by: By) -> SampleGrid:
        kinds = {key: problem.kind for key, problem in self.problems.items()} if self.run else None
        hidden = self._pileup[0].tokens if self._pileup else None
        return SampleGrid(self.samples, by, self.rules, kinds=kinds, hidden_budget=hidden)

    @cached_property
    def shared(self) -> np.ndarray:
        """The rows of the problems that every cell has, or all rows if those are few or the run is partial."""
        grid = self.grid()
        common = np.bincount(grid.unit_problem) == len(grid.cells)
        if self.partial or common.sum() < min(FEW_PROBLEMS, len(common) / 2):
            return np.ones(len(self.samples), bool)
        return common[grid.problem]

    def caveats(self, grid: SampleGrid | None = None) -> list[str]:
        """What must be said wherever the figures are shown. Only with the grid is that all of it."""
        said = [self.settings.note, self.metric.caveat, *self.warnings]
        if self._corrected:
            said.append(CORRECTED.format(rows=f"{self._corrected:,} row{'s' * (self._corrected > 1)}"))
        return [str(caveat) for caveat in (*said, *(grid.caveats() if grid else ())) if caveat]

    @property
    def warnings(self) -> list[str]:
        """The caveats that a bare table of figures must not go without."""
        said = [*self.unfinished, *[EDITED] * self.edited, *self.derailments]
        if caveat := pileup_caveat(self._pileup):
            said.append(caveat)
        return said

    @cached_property
    def unfinished(self) -> list[str]:
        """What the run still lacks."""
        return [say() for say, lacks in ((self._partial, self.partial), (self._ungraded, self.ungraded)) if lacks]

    @cached_property
    def _pileup(self) -> tuple[Pile, str | None] | None:
        return pileup(self.samples, self.settings)

    def _partial(self) -> str:
        waiting = stand_as(self.samples, partial.WAITING)
        if waiting.all():
            said = "Partial run: there are no figures yet, because the first problem to be begun is not finished."
        elif stand_as(self.samples, partial.UNSHUFFLED).any():
            said = (
                "Partial run: some figures rest on the dataset's first problems, or on those of an earlier call. These "
                "are no random sample of all, so they give no intervals."
            )
        else:
            said = "Partial run: the figures rest on a random order of the problems, up to the first unfinished one."
        if 0 < self.samples["problem_id"][~waiting].nunique() < FEW_PROBLEMS:
            said += " They are so few that they still lean towards short outputs."
        if waiting.any():
            said += (
                f" Finished rows that wait outside the figures: {waiting.sum():,}. Short outputs finish first, so "
                "those would flatter small budgets."
            )
        return f"{said} The same sweep continues the run."

    def _ungraded(self) -> str:
        figures = "The figures" if self.metric.needs_references else "Accuracies"
        return (
            f"Ungraded rows: {self.ungraded:,} of {len(self.samples):,}. The grader failed on them or has yet to run, "
            f"or the service gave no output. {figures} leave them out, and intervals allow for any verdict on them. "
            "The same sweep grades them."
        )

    @cached_property
    def derailments(self) -> list[str]:
        """A caveat for each rule under which many forced closes derail, or many outputs think although that is off."""
        found = Derailments.of_samples(self.samples, self._closes)
        forced = [found.caveat(label, self.rules, self.settings) for label in found.flagged()]
        return [*forced, *OffOutputs.of_samples(self.samples).caveats().values()]
