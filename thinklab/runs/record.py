"""All that one sample of one problem produced, and its form in a Parquet shard."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from thinklab.budgets.completion import Completion, MarkerTexts, Outcome
from thinklab.budgets.rules import Rule
from thinklab.runs.cells import Cell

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
    ]
)
SCHEMA = pa.schema(
    [
        ("problem_id", pa.string()),
        ("sample", pa.int64()),
        ("seed", pa.int64()),
        ("generated_tokens", pa.int64()),
        ("branches", pa.list_(_BRANCH)),
        ("cells", pa.list_(_ROW)),
        ("logged", pa.string()),
    ]
)


def trunk_of(rule: Rule) -> int:
    """Rules with the same prompt share a trunk."""
    return TRUNK if rule.thinks else OFF_TRUNK


class Branch(NamedTuple):
    """A trunk or a fork. Its `tokens` follow the first `at` of its parent's path, and `forced` of them are forced."""

    parent: int
    at: int
    forced: int
    tokens: list[int]
    pieces: list[bytes]  # each token's bytes, so that reading a run needs no tokenizer


@dataclass
class Row:
    """One cell's output: a prefix of a branch's path, whose last token may be a forced EOS."""

    branch: int
    outcome: Outcome
    predicted: str | None = None
    correct: bool | None = None  # None until it is graded


@dataclass
class Record:
    problem_id: str
    sample: int
    seed: int
    branches: list[Branch] = field(default_factory=list)
    rows: dict[Cell, Row] = field(default_factory=dict)
    generated_tokens: int = 0
    logged: dict[str, Any] | None = None  # where the trunk is a logged output, which never grows: its own columns

    def copy(self) -> "Record":
        """One that stays as it is while this one grows."""
        branches = [branch._replace(tokens=branch.tokens[:], pieces=branch.pieces[:]) for branch in self.branches]
        return replace(self, branches=branches, rows=dict(self.rows))

    def path(self, index: int) -> tuple[list[int], list[bytes]]:
        """The tokens and bytes from the prompt's end to the end of a branch."""
        branch = self.branches[index]
        tokens, pieces = self.path(branch.parent) if branch.parent >= 0 else ([], [])
        return tokens[: branch.at] + branch.tokens, pieces[: branch.at] + branch.pieces

    def completion(self, cell: Cell, markers: MarkerTexts) -> Completion:
        row = self.rows[cell]
        tokens, pieces = self.path(row.branch)
        del tokens[row.outcome.total_tokens :]
        if row.outcome.eos_id is not None:
            tokens[-1] = row.outcome.eos_id
        return Completion.build(row.outcome, tokens, pieces, markers)

    def to_arrow(self) -> dict[str, Any]:
        cells = [
            {
                "rule": rule,
                "thinking_budget": thinking,
                "response_budget": response,
                **vars(row),
                **row.outcome._asdict(),
            }
            for (rule, thinking, response), row in self.rows.items()
        ]
        branches = [branch._asdict() for branch in self.branches]
        logged = None if self.logged is None else json.dumps(self.logged)
        return {**vars(self), "branches": branches, "cells": cells, "logged": logged}

    @classmethod
    def from_arrow(cls, stored: dict[str, Any]) -> "Record":
        rows = {}
        for cell in stored["cells"]:
            cell["injected"] = tuple(map(tuple, cell["injected"]))
            outcome = Outcome(**{name: cell[name] for name in Outcome._fields if name in cell})
            key = Cell(cell["rule"], cell["thinking_budget"], cell["response_budget"])
            rows[key] = Row(cell["branch"], outcome, cell["predicted"], cell["correct"])
        branches = [Branch(**branch) for branch in stored["branches"]]
        sample = stored["problem_id"], stored["sample"], stored["seed"]
        return cls(*sample, branches, rows, stored["generated_tokens"], json.loads(stored["logged"] or "null"))
