"""What one sample of one problem produced, and its form in a Parquet shard.

A record may be all of a sample, or a part: only what one call added to the parts before it.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thinklab.budgets.completion import Completion, Outcome
from thinklab.budgets.early_exit import Probe
from thinklab.budgets.formats import Cleaner, Format
from thinklab.budgets.rules import Rule
from thinklab.budgets.scores import Score, write_scores
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.grading.base import Grade
from thinklab.grading.probes import Question
from thinklab.runs.cells import CELL, SETTING, Cell
from thinklab.runs.settings import ModelSettings

TRUNK, OFF_TRUNK = -1, -2  # in place of a parent: the trunk, and the one whose prompt turns thinking off
NO_SEED = -1  # of a logged output
FIRST_ANSWER = "answer_first_at"

_BRANCH = pa.struct(
    [
        ("parent", pa.int32()),
        ("at", pa.int32()),
        ("forced", pa.int32()),
        ("tokens", pa.list_(pa.int32())),
        ("pieces", pa.list_(pa.binary())),
        ("start", pa.int32()),
        ("scores", pa.list_(pa.list_(pa.float32()))),
    ]
)
_ROW = pa.struct(
    [
        ("rule", pa.string()),
        ("thinking_budget", pa.int64()),
        ("response_budget", pa.int64()),
        ("thinking_tokens", pa.int64()),
        ("response_tokens", pa.int64()),
        ("total_tokens", pa.int64()),
        ("thinking_end", pa.string()),
        ("finish_reason", pa.string()),
        ("reply", pa.large_string()),
        ("predicted", pa.string()),
        ("correct", pa.bool_()),
        ("leaked", pa.bool_()),
        ("reopened", pa.bool_()),
        ("branch", pa.int32()),
        ("close_at", pa.int32()),
        ("reply_at", pa.int32()),
        ("injected", pa.list_(pa.list_(pa.int32()))),
        ("eos_id", pa.int32()),
        ("own_reply", pa.large_string()),
        (SETTING, pa.string()),
        ("looped", pa.bool_()),
        ("probe_tokens", pa.int64()),
        ("prompt_tokens", pa.int64()),
    ]
)
_PROBE = pa.struct(
    [
        ("opening", pa.string()),
        ("limit", pa.int32()),
        ("kind", pa.string()),
        ("position", pa.int32()),
        ("answer", pa.string()),
        ("confidence", pa.float64()),
        ("tokens", pa.int32()),
        ("text", pa.string()),
    ]
)
_VERDICT = pa.struct([_ROW.field(name) for name in (*CELL, SETTING, "predicted", "correct")])
SCHEMA = pa.schema(
    [
        ("problem_id", pa.string()),
        ("sample", pa.int64()),
        ("seed", pa.int64()),
        ("generated_tokens", pa.int64()),
        ("branches", pa.list_(_BRANCH)),
        ("cells", pa.list_(_ROW)),
        ("logged", pa.string()),
        ("verdicts", pa.list_(_VERDICT)),
        ("follows", pa.int64()),
        ("graded_by", pa.string()),
        ("probes", pa.list_(_PROBE)),
    ]
)


def trunk_of(rule: Rule, thinking: int | None = None) -> int:
    """Cells with the same prompt share a trunk. A reworded prompt's is numbered by its hash, so any call finds it."""
    if wording := rule.wording(thinking):
        digest = hashlib.sha256(json.dumps(list(vars(wording).values())).encode()).digest()
        return OFF_TRUNK - 1 - int.from_bytes(digest[:8], "big") % (2**31 - 2)
    return TRUNK if rule.thinks else OFF_TRUNK


def graded_text(model: ModelSettings, output: Any) -> str | None:
    """What a grader reads of an output (an outcome, or a row like one), or None where it can hold no answer."""
    if output.reopened or not output.graded_reply.strip():
        return None
    response, format_ = output.graded_reply, model.format
    if format_.wrapper[0] and response.startswith(format_.wrapper[0]):  # earlier releases stored it with its wrapper
        response = Cleaner(format_).response(response, last=True)
    return format_.lead + response


class Branch(NamedTuple):
    """A trunk or a fork. Its `tokens` follow the first `at` of its parent's path, and `forced` of them are forced."""

    parent: int
    at: int
    forced: int
    tokens: list[int]
    pieces: list[bytes]  # each token's bytes, so that reading a run needs no tokenizer
    start: int = 0  # in a part: how many of the branch's tokens lie in earlier parts, and so are not in `tokens`
    scores: list[Score] | None = None  # of `tokens`, in a run with log-probabilities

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


class Earlier(NamedTuple):
    """What a sweep must know of a sample's stored parts to add another. Arrays cost nothing until they are sliced."""

    tokens: Sequence[np.ndarray] = ()  # of each branch
    cells: frozenset[Cell] = frozenset()
    probes: Mapping[tuple[Question, int], Probe] = {}


@dataclass
class Record:
    problem_id: str
    sample: int
    seed: int
    branches: list[Branch] = field(default_factory=list)
    rows: dict[Cell, Row] = field(default_factory=dict)
    generated_tokens: int = 0
    logged: dict[str, Any] | None = None  # where the trunk is a logged output, which never grows: its own columns
    verdicts: dict[Cell, Grade] = field(default_factory=dict)  # on rows of earlier parts
    earlier: Earlier = field(default_factory=Earlier, compare=False, repr=False)
    probes: dict[tuple[Question, int], Probe] = field(default_factory=dict)  # of the trunk, by question and position

    @property
    def key(self) -> tuple[str, int]:
        return self.problem_id, self.sample

    def lacks(self, cell: Cell) -> bool:
        return cell not in self.rows and cell not in self.earlier.cells

    def probe(self, question: Question, position: int) -> Probe | None:
        return self.probes.get((question, position)) or self.earlier.probes.get((question, position))

    def absorb(self, part: "Record") -> None:
        """Takes in the part that follows this one."""
        for index, branch in enumerate(part.branches):
            if index < len(self.branches):
                own = self.branches[index]
                del own.tokens[branch.start - own.start :], own.pieces[branch.start - own.start :]
                own.tokens.extend(branch.tokens)
                own.pieces.extend(branch.pieces)
                if own.scores is not None:
                    write_scores(own.scores, branch.start - own.start, branch.scores or ())
            else:
                self.branches.append(branch)
        self.rows |= part.rows
        self.probes |= part.probes
        self.generated_tokens += part.generated_tokens
        for cell, grade in part.verdicts.items():
            self.judge(cell, grade)

    def judge(self, cell: Cell, grade: Grade) -> None:
        if row := self.rows.get(cell):
            row.correct, row.predicted = grade.correct, grade.predicted
        else:
            self.verdicts[cell] = grade

    def tokens(self, index: int, start: int, end: int) -> list[int]:
        """A slice of the path to the end of a branch, also where it lies in earlier parts."""
        branch = self.branches[index]
        found = self.tokens(branch.parent, start, min(end, branch.at)) if start < branch.at else []
        start, end = max(start - branch.at, 0), max(end - branch.at, 0)
        if start < branch.start:
            found += self.earlier.tokens[index][start:end].tolist()
        return found + branch.tokens[max(start - branch.start, 0) : max(end - branch.start, 0)]

    def spelled(self, vocabulary: Vocabulary) -> "Record":
        """This record, ready to store: with the bytes of its tokens, and without what it needed only to grow."""
        for branch in self.branches:
            branch.pieces.extend(vocabulary.pieces(branch.tokens[len(branch.pieces) :]))
        self.earlier = Earlier()
        return self

    def path(self, index: int) -> tuple[list[int], list[bytes]]:
        """The tokens and bytes from the prompt's end to the end of a branch, in a whole record."""
        branch = self.branches[index]
        tokens, pieces = self.path(branch.parent) if branch.parent >= 0 else ([], [])
        return tokens[: branch.at] + branch.tokens, pieces[: branch.at] + branch.pieces

    def scores(self, index: int) -> list[Score] | None:
        """The scores along the same path, if the run has them."""
        branch = self.branches[index]
        before = self.scores(branch.parent) if branch.parent >= 0 else []
        return None if before is None or branch.scores is None else before[: branch.at] + branch.scores

    def completion(self, cell: Cell, format_: Format) -> Completion:
        row = self.rows[cell]
        tokens, pieces = self.path(row.branch)
        del tokens[row.outcome.total_tokens :]
        if row.outcome.eos_id is not None:
            tokens[-1] = row.outcome.eos_id
        return Completion.build(row.outcome, tokens, pieces, format_, self.scores(row.branch))

    def to_arrow(self) -> dict[str, Any]:
        cells = [cell._asdict() | vars(row) | row.outcome._asdict() for cell, row in self.rows.items()]
        branches = [branch._asdict() for branch in self.branches]
        logged = None if self.logged is None else json.dumps(self.logged)
        verdicts = [cell._asdict() | vars(grade) for cell, grade in self.verdicts.items()]
        probes = [question._asdict() | vars(probe) for (question, _), probe in self.probes.items()]
        return vars(self) | {
            "branches": branches,
            "cells": cells,
            "logged": logged,
            "verdicts": verdicts,
            "probes": probes,
        }

    @classmethod
    def from_arrow(cls, stored: dict[str, Any], grader_id: str | None = None) -> "Record":
        """The verdicts of any other grader than `grader_id` are left out."""
        rows, stands = {}, stored.get("graded_by") == grader_id
        for cell in stored["cells"]:
            cell["injected"] = tuple(map(tuple, cell["injected"]))
            outcome = Outcome(**{name: cell[name] for name in Outcome._fields if name in cell})
            key = _stored_cell(cell)
            rows[key] = Row(cell["branch"], outcome, *((cell["predicted"], cell["correct"]) if stands else ()))
        verdicts = {
            _stored_cell(each): Grade(each["correct"], each["predicted"])
            for each in stored.get("verdicts", ())
            if stands
        }
        branches = [Branch(**branch) for branch in stored["branches"]]
        sample = stored["problem_id"], stored["sample"], stored["seed"]
        logged, probes = json.loads(stored["logged"] or "null"), stored_probes(stored.get("probes"))
        return cls(*sample, branches, rows, stored["generated_tokens"], logged, verdicts, probes=probes)


def stored_probes(stored: list[dict[str, Any]] | None) -> dict[tuple[Question, int], Probe]:
    found = {}
    for each in stored or ():
        question = Question(*map(each.pop, Question._fields))
        found[question, each["position"]] = Probe(**each)
    return found


def _stored_cell(stored: dict[str, Any]) -> Cell:
    return Cell(stored["rule"], stored["thinking_budget"], stored["response_budget"], stored.get(SETTING))
