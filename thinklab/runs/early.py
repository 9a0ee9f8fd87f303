"""Makes a part of the rows that end before their sample does, so that they count while its trunk still runs."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from itertools import zip_longest

from thinklab.chat.vocabulary import Vocabulary
from thinklab.runs.record import Branch, Key, Record, add_stretch


class EarlyParts:
    """A source knows nothing of these parts, so what they hold is taken out of all that it hands over later.

    Without a vocabulary there are none, and rows stay in their stretches.
    """

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary
        self._seen: dict[Key, Record] = {}  # the sum of each sample's stretches
        self._stored: dict[Key, Record] = {}  # the same, as it was at the sample's last part

    def split(self, stretches: Sequence[Record]) -> tuple[list[Record], list[Record]]:
        """A part for each stretch that has new rows, and the stretches that come after the parts."""
        if self._vocabulary is None:
            return [], list(stretches)
        parts, rest = [], list[Record]()
        for stretch in stretches:
            key = stretch.key
            if key in self._seen:
                add_stretch(self._seen[key], stretch)
            else:
                self._seen[key] = _copied(stretch)
            new = _without(stretch, self._stored.get(key))
            if new.rows:
                so_far = _copied(self._seen[key])
                parts.append(_copied(_without(so_far, self._stored.get(key))).for_storing(self._vocabulary))
                self._stored[key] = so_far
                rest = [other for other in rest if other.key != key]
            else:
                rest.append(new)
        return parts, rest

    def last_part(self, finished: Record) -> Record:
        self._seen.pop(finished.key, None)
        return _without(finished, self._stored.pop(finished.key, None))


def _copied(record: Record) -> Record:
    branches = [Branch._make(map(copy, branch)) for branch in record.branches]
    return replace(record, branches=branches, rows=dict(record.rows), probes=dict(record.probes))


def _without(record: Record, stored: Record | None) -> Record:
    if stored is None:
        return record
    branches = []
    for branch, old in zip_longest(record.branches, stored.branches):
        count = max(old.length - branch.start, 0) if old else 0
        tokens, pieces, scores = branch.tokens[count:], branch.pieces[count:], branch.scores and branch.scores[count:]
        branches.append(branch._replace(tokens=tokens, pieces=pieces, start=branch.start + count, scores=scores))
    return replace(
        record,
        branches=branches,
        rows={cell: row for cell, row in record.rows.items() if cell not in stored.rows},
        probes={key: probe for key, probe in record.probes.items() if key not in stored.probes},
        generated_tokens=record.generated_tokens - stored.generated_tokens,
    )
