"""`run.json` and `problems.jsonl`: what a run folder holds, and with which settings it was made."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from thinklab.budgets.rules import Rule, as_rule
from thinklab.datasets.problems import Problem
from thinklab.errors import InputError
from thinklab.runs.cells import Grid
from thinklab.runs.settings import Settings
from thinklab.runs.shards import write_atomically

FORMAT_VERSION = 1
MANIFEST, PROBLEMS = "run.json", "problems.jsonl"


class Order(NamedTuple):
    """What one call asked for. A folder is complete when it holds the rows of all its orders."""

    grid: Grid
    problem_ids: list[str]

    def covers(self, other: "Order") -> bool:
        return (
            self.grid.samples >= other.grid.samples
            and set(self.grid.cells) >= set(other.grid.cells)
            and set(self.problem_ids) >= set(other.problem_ids)
        )


@dataclass
class Manifest:
    settings: Settings
    problems: dict[str, Problem] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    sample_counts: dict[str, int] = field(default_factory=dict)  # how many samples a log has of each problem

    @property
    def rules(self) -> dict[str, Rule]:
        return {rule.label: rule for order in self.orders for rule in order.grid.rules}

    def add(self, grid: Grid, problems: Iterable[Problem]) -> Order:
        asked = {problem.id: problem for problem in problems}
        self.problems |= asked
        order = Order(grid, list(asked))
        if not any(earlier.covers(order) for earlier in self.orders):
            self.orders = [*(earlier for earlier in self.orders if not order.covers(earlier)), order]
        return order

    def write(self, folder: Path) -> None:
        """Problems are only ever appended, so a kill between the files leaves a folder that opens."""
        if not (folder / MANIFEST).exists():
            Manifest(self.settings)._write_json(folder)  # from here on the folder is known to be ours
        lines = (json.dumps(dataclasses.asdict(problem)) + "\n" for problem in self.problems.values())
        write_atomically(folder / PROBLEMS, "".join(lines).encode())
        self._write_json(folder)

    def _write_json(self, folder: Path) -> None:
        line_of = {problem_id: line for line, problem_id in enumerate(self.problems)}
        orders = [
            {
                "rules": [rule.to_json() for rule in grid.rules],
                "thinking": grid.thinking,
                "response": grid.response,
                "samples": grid.samples,
                "problem_lines": _ranges(sorted(map(line_of.__getitem__, problem_ids))),
            }
            for grid, problem_ids in self.orders
        ]
        content = {"format_version": FORMAT_VERSION, **self.settings.json, "orders": orders}
        if self.sample_counts:
            content["sample_counts"] = self.sample_counts
        write_atomically(folder / MANIFEST, json.dumps(content, indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            state = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise InputError(f"{folder} is not a thinklab run: {state}")
        file = MANIFEST
        try:
            settings = json.loads((folder / file).read_bytes())
            version = settings.pop("format_version")
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has run format version {version}, newer than the {FORMAT_VERSION} that this thinklab "
                    "reads: upgrade thinklab"
                )
            stored, counts = settings.pop("orders"), dict(settings.pop("sample_counts", {}))
            grids = [
                Grid(tuple(map(as_rule, o["rules"])), tuple(o["thinking"]), tuple(o["response"]), o["samples"])
                for o in stored
            ]
            typed, file = Settings.of(settings), PROBLEMS
            lines = (folder / file).read_bytes().splitlines() if stored else []
            problems = [Problem(**json.loads(line)) for line in lines]
            ids = [[problems[i].id for first, end in o["problem_lines"] for i in range(first, end)] for o in stored]
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{folder / file} is damaged, or is not thinklab's ({error!r}): restore it, or use another folder"
            ) from None
        return cls(typed, {problem.id: problem for problem in problems}, list(map(Order, grids, ids)), counts)


def is_run_folder(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(os.path.join(os.path.expanduser(path), MANIFEST))


def _ranges(lines: list[int]) -> list[tuple[int, int]]:
    runs = ([line for _, line in run] for _, run in groupby(enumerate(lines), key=lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1] + 1) for run in runs]


def describe_problems(name: str, problems: Iterable[Problem]) -> dict[str, Any]:
    texts = sorted(map(problem_text, problems))
    return {"name": name, "hash": digest(texts), "problems": len(texts)}


def problem_text(problem: Problem) -> tuple[str, ...]:
    """What makes a problem the same one."""
    return problem.id, problem.question, problem.answer, problem.kind


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
