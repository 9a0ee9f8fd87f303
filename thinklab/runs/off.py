"""Notices a model that thinks although its prompt has turned the thinking off."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

from thinklab.runs.derailment import FEWEST, Tally
from thinklab.runs.record import Record


class OffOutputs:
    """Each rule's outputs with the thinking off, and those of them that hold a thinking marker all the same.

    A sample counts once for each rule, so that a response budget which ends before the marker hides nothing.
    """

    def __init__(self) -> None:
        self._outputs, self._marked = Counter[str](), Counter[str]()

    @classmethod
    def of_samples(cls, samples: pd.DataFrame) -> "OffOutputs":
        found = cls()
        if {"thinking_end", "leaked", "reopened"} <= set(samples):
            keys = [name for name in ("rule", "problem_id", "sample", "question_hash") if name in samples]
            rows = samples.loc[samples["thinking_end"] == "off", [*keys, "leaked", "reopened"]]
            marked = rows.groupby(keys, sort=False, dropna=False, observed=True).any().any(axis=1)
            found._count(zip(marked.index.get_level_values("rule"), marked, strict=True))
        return found

    def add(self, record: Record) -> None:
        marked: dict[str, bool] = {}
        for cell, row in record.rows.items():
            if row.outcome.thinking_end == "off":
                marked[cell.rule] = marked.get(cell.rule, False) or row.outcome.leaked or row.outcome.reopened
        self._count(marked.items())

    def caveats(self, fewest: int = FEWEST) -> dict[str, str]:
        """By rule, where they are many."""
        return {
            label: (
                f"Under the rule {label}, the thinking was turned off, but {marked:,} of {outputs:,} outputs "
                f"({marked / outputs:.0%}) hold a thinking marker. The model may have thought all the same, so those "
                "cells do not show how it does without thinking."
            )
            for label, outputs in self._outputs.items()
            if Tally(outputs, marked := self._marked[label]).many(fewest)
        }

    def _count(self, outputs: Iterable[tuple[str, bool]]) -> None:
        for label, marked in outputs:
            self._outputs[label] += 1
            self._marked[label] += marked
