"""The unlimited samples that agreement is measured against."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from thinklab.budgets.rules import Rule
from thinklab.budgets.services import FAILED
from thinklab.grading.base import Response
from thinklab.runs.cells import Cell
from thinklab.runs.manifest import Manifest
from thinklab.runs.record import graded_text
from thinklab.runs.shards import Key
from thinklab.runs.store import Store


def reference_of(sample: Any) -> Any:
    """The sample before, or the second for the first. More samples change no pairing. It takes arrays too."""
    return abs(sample - 1)


def leaves_trunk_alone(rule: Rule) -> bool:
    """Whether the rule's unlimited cell is the model's own output, for the ordinary prompt."""
    return rule.mechanism.budgeted and not rule.always_acts


class References:
    """The response of each sample that has an unlimited output. One with no answer has an empty text."""

    def __init__(self, manifest: Manifest) -> None:
        self._model = manifest.settings.model
        self._altered = {label for label, rule in manifest.rules.items() if not leaves_trunk_alone(rule)}
        self.responses: dict[Key, Response] = {}

    @classmethod
    def stored(cls, folder: Path, manifest: Manifest) -> "References":
        references, store = cls(manifest), Store(folder, manifest, OUTPUT_FIELDS)
        unlimited = [code for code, cell in enumerate(store.cells) if references._serves(cell)]
        keys = list(store.parts)
        for row in stored_outputs(store, store.rows["cell"].isin(unlimited)):
            references.note(keys[row.record], {store.cells[row.cell]: row})
        return references

    def note(self, key: Key, outputs: Mapping[Cell, Any]) -> None:
        for output in (output for cell, output in outputs.items() if self._serves(cell)):
            if output.finish_reason == FAILED:
                continue
            text = graded_text(self._model, output) or ""
            self.responses.setdefault(key, Response(text, output.finish_reason != "stop"))

    def of(self, problem_id: str, sample: int) -> Response | None:
        return self.responses.get((problem_id, reference_of(sample)))

    def _serves(self, cell: Cell) -> bool:
        return cell == Cell(cell.rule, None, None) and cell.rule not in self._altered


OUTPUT_FIELDS = ["reply", "own_reply", "finish_reason", "leaked", "reopened"]


def stored_outputs(store: Store, wanted: Any) -> Iterable[Any]:
    """Some rows of a store that has read `OUTPUT_FIELDS`, in the form that a grader's text is taken from."""
    rows = store.rows[wanted]
    graded_reply = rows["own_reply"].fillna(rows["reply"])
    return rows[["record", "cell", "finish_reason", "reopened"]].assign(graded_reply=graded_reply).itertuples()
