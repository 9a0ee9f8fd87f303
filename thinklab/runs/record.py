"""`Record`: what one sample of one problem produced, as a tree of branches and a row for each cell.

A record is either all of a sample, or a part: only what one call added to the parts before it. While a sample
grows it is saved in stretches: parts that hold only the tokens since the last stretch, without their bytes.
"""

import hashlib
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from thinklab.chat.vocabulary import Vocabulary
from thinklab.core.cell import Cell
from thinklab.core.completion import NO_ID, Completion, Outcome
from thinklab.core.fields import Json
from thinklab.core.responses import FAILED
from thinklab.core.sampling import Score, write_scores
from thinklab.core.thinking_format import Format
from thinklab.grading.base import Grade, Response
from thinklab.grading.probes import Question
from thinklab.rules.base import Rule
from thinklab.rules.policy import Probe

Key = tuple[str, int]  # of a sample: its problem's id, and its number
Probes = dict[tuple[Question, int], Probe]  # by what was asked, and at which token of the trunk

TRUNK, OFF_TRUNK = -1, -2  # in place of a parent: the ordinary trunk, and the one whose prompt turns thinking off
NO_SEED = -1  # of a logged output
FIRST_ANSWER = "answer_first_at"  # a column of logged outputs


def trunk_of(rule: Rule, thinking: int | None = None) -> int:
    """Cells with the same prompt share a trunk. A changed prompt's is numbered by its hash, so any call finds it."""
    key = rule.trunk_key(thinking)
    if key is None:
        return TRUNK if rule.thinks else OFF_TRUNK
    number = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "big")
    return OFF_TRUNK - 1 - number % (2**31 - 2)


def response_to_grade(format_: Format, reply: str, finish_reason: str, reopened: bool) -> Response:
    """What a grader reads of an output. The text is empty where the output can hold no answer."""
    text = "" if reopened or not reply.strip() else format_.lead + reply
    return Response(text, finish_reason != "stop")


class Branch(NamedTuple):
    """A trunk or a fork. Its `tokens` follow the first `at` of its parent's path, and begin with `forced` ones."""

    parent: int
    at: int
    forced: int
    tokens: list[int]
    pieces: list[bytes]  # each token's bytes, so that reading a run needs no tokenizer
    start: int = 0  # in a part: how many of the branch's tokens lie in earlier parts, and so are not in `tokens`
    scores: list[Score] | None = None  # of `tokens`, in a run with log-probabilities
    bias: int = 0  # the `LogitBias.key` of the bias under which its thinking was drawn, if any

    @property
    def length(self) -> int:
        return self.start + len(self.tokens)


@dataclass
class Row:
    """One cell's output: a prefix of a branch's path, whose last token may be a forced EOS."""

    branch: int
    outcome: Outcome
    predicted: str | None = None
    correct: bool | None = None  # None until it is graded
    partial_credit: float = 0.0


class EarlierParts(NamedTuple):
    """What a sweep must know of a sample's stored parts to add another."""

    tokens: Sequence[np.ndarray] = ()  # of each branch. Arrays, since most tokens are never looked at
    cells: frozenset[Cell] = frozenset()
    probes: Mapping[tuple[Question, int], Probe] = {}
    trunk_scores: np.ndarray | tuple[()] = ()  # of the ordinary trunk, in a run with log-probabilities


@dataclass
class Record:
    problem_id: str
    sample: int
    seed: int
    branches: list[Branch] = field(default_factory=list)
    rows: dict[Cell, Row] = field(default_factory=dict)
    generated_tokens: int = 0
    logged: dict[str, Any] | None = None  # if the trunk is a logged output, which never grows: its columns in the log
    verdicts: dict[Cell, Grade] = field(default_factory=dict)  # on rows of earlier parts
    probes: Probes = field(default_factory=dict)

    # These two exist only while a sweep runs.
    earlier: EarlierParts = field(default_factory=EarlierParts, compare=False, repr=False)
    unopened: bool = field(default=False, compare=False, repr=False)  # an output never opened a thinking block

    @property
    def key(self) -> Key:
        return self.problem_id, self.sample

    def empty_part(self) -> "Record":
        """A part of the same sample, to take verdicts on rows that are already saved."""
        return Record(self.problem_id, self.sample, self.seed)

    def lacks(self, cell: Cell) -> bool:
        return cell not in self.rows and cell not in self.earlier.cells

    def probe(self, question: Question, position: int) -> Probe | None:
        return self.probes.get((question, position)) or self.earlier.probes.get((question, position))

    def absorb(self, part: "Record") -> None:
        """Takes in the part that follows this one."""
        for branch, addition in zip(self.branches, part.branches, strict=False):
            kept = addition.start - branch.start
            branch.tokens[kept:] = addition.tokens
            branch.pieces[kept:] = addition.pieces
            if branch.scores is not None:
                write_scores(branch.scores, kept, addition.scores or ())
        self.branches += part.branches[len(self.branches) :]
        self.rows |= part.rows
        self.probes |= part.probes
        self.generated_tokens += part.generated_tokens
        for cell, grade in part.verdicts.items():
            self.set_grade(cell, grade)

    def set_grade(self, cell: Cell, grade: Grade) -> None:
        if row := self.rows.get(cell):
            row.correct, row.predicted, row.partial_credit = grade.correct, grade.predicted, grade.partial_credit
        else:
            self.verdicts[cell] = grade

    def responses(self, format_: Format) -> dict[Cell, Response]:
        """What a grader reads of each row. A row to which a service gave no output has nothing to grade."""
        responses = {}
        for cell, row in self.rows.items():
            outcome = row.outcome
            if outcome.finish_reason != FAILED:
                reply = outcome.graded_reply
                responses[cell] = response_to_grade(format_, reply, outcome.finish_reason, outcome.reopened)
        return responses

    def tokens(self, index: int, start: int, end: int) -> list[int]:
        """A slice of the path to the end of a branch, also where it lies in earlier parts."""
        branch = self.branches[index]
        tokens = self.tokens(branch.parent, start, min(end, branch.at)) if start < branch.at else []
        start, end = max(start - branch.at, 0), max(end - branch.at, 0)
        if start < branch.start:
            tokens += self.earlier.tokens[index][start:end].tolist()
        return tokens + branch.tokens[max(start - branch.start, 0) : max(end - branch.start, 0)]

    def for_storing(self, vocabulary: Vocabulary | None) -> "Record":
        """This record, ready to store: with the bytes of all its tokens, and without the earlier parts."""
        if vocabulary is not None:
            for branch in self.branches:
                branch.pieces.extend(vocabulary.pieces(branch.tokens[len(branch.pieces) :]))
        self.earlier = EarlierParts()
        return self

    def path(self, index: int) -> tuple[list[int], list[bytes]]:
        """The tokens and their bytes from the prompt's end to the end of a branch, in a whole record."""
        branch = self.branches[index]
        tokens, pieces = self.path(branch.parent) if branch.parent >= 0 else ([], [])
        return tokens[: branch.at] + branch.tokens, pieces[: branch.at] + branch.pieces

    def scores(self, index: int) -> list[Score] | None:
        """The scores along the same path, if the run has them."""
        branch = self.branches[index]
        before = self.scores(branch.parent) if branch.parent >= 0 else []
        if before is None or branch.scores is None:
            return None
        return before[: branch.at] + branch.scores

    def completion(self, cell: Cell, format_: Format, tools: Sequence[Json] = ()) -> Completion:
        row = self.rows[cell]
        tokens, pieces = self.path(row.branch)
        del tokens[row.outcome.total_tokens :]
        if row.outcome.eos_id is not None:
            tokens[-1] = row.outcome.eos_id
        return Completion.build(row.outcome, tokens, pieces, format_, self.scores(row.branch), tools)


class StretchCutter:
    """Cuts one growing record into stretches."""

    def __init__(self) -> None:
        self._lengths: list[int] = []  # of the branches, at the last cut
        self._cells: frozenset[Cell] = frozenset()
        self._probes = 0

    def cut(self, record: Record) -> Record | None:
        """What the record has gained since the last cut, if anything."""
        branches = []
        for index, branch in enumerate(record.branches):
            start = self._lengths[index] if index < len(self._lengths) else branch.start
            tokens = branch.tokens[start - branch.start :]
            pieces = branch.pieces if tokens[:1] == [NO_ID] else []  # no vocabulary can spell a service's text again
            scores = None if branch.scores is None else branch.scores[start - branch.start :]
            branches.append(branch._replace(tokens=tokens, pieces=pieces, start=start, scores=scores))
        rows = {cell: row for cell, row in record.rows.items() if cell not in self._cells}
        probes = dict(islice(record.probes.items(), self._probes, None))
        if not record.generated_tokens or not (rows or probes or any(branch.tokens for branch in branches)):
            return None
        self._lengths = [branch.length for branch in branches]
        self._cells, self._probes = frozenset(record.rows), len(record.probes)
        return Record(*record.key, record.seed, branches, rows, record.generated_tokens, record.logged, probes=probes)


def add_stretch(record: Record, stretch: Record) -> None:
    """Adds a stretch to the record that it was cut from, unless one before it was lost."""
    for index, branch in enumerate(stretch.branches):
        held = record.branches[index] if index < len(record.branches) else None
        first, end = (held.start, held.length) if held else (0, 0)
        if not first <= branch.start <= end:
            return
    # A stretch lists all branches. One that starts them anew may come from another attempt, with other forks.
    record.branches = [
        held._replace(parent=branch.parent, at=branch.at, forced=branch.forced, bias=branch.bias)
        for held, branch in zip(record.branches, stretch.branches, strict=False)
    ]
    record.absorb(replace(stretch, branches=[Branch._make(map(copy, branch)) for branch in stretch.branches]))
    record.generated_tokens = stretch.generated_tokens  # a stretch has the total so far
