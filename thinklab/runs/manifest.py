"""`run.json`: what a run folder holds, and with which settings it was made."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from thinklab.budgets.checks import whole_number
from thinklab.budgets.request import Sampling
from thinklab.budgets.rules import Rule, joined_rules
from thinklab.chat.opening import Opening
from thinklab.datasets.conversations import read_messages
from thinklab.datasets.problems import Problem
from thinklab.errors import InputError
from thinklab.grading.identity import Identity
from thinklab.grading.metrics import METRICS
from thinklab.runs.cells import Grid
from thinklab.runs.problems import PROBLEMS, OwnProblems, digest, read_problems, reading_file
from thinklab.runs.settings import Settings
from thinklab.runs.shards import why_not, write_atomically

FORMAT_VERSION = 2
MANIFEST = "run.json"


class Order(NamedTuple):
    """What one call asked for. A folder is complete when it holds the rows of all its orders."""

    grid: Grid
    problem_ids: list[str]
    shuffle: int | None = None  # the seed of the order of submission; format version 1 took the problems as they came

    def covers(self, other: "Order") -> bool:
        return (
            self.grid.samples >= other.grid.samples
            and set(self.grid.cells) >= set(other.grid.cells)
            and set(self.problem_ids) >= set(other.problem_ids)
        )

    @property
    def submission(self) -> list[str]:
        """The problems in the order in which they are begun. More problems leave the order of these as it is."""
        if self.shuffle is None:
            return self.problem_ids
        return sorted(self.problem_ids, key=lambda problem_id: digest([self.shuffle, problem_id]))


@dataclass
class Manifest:
    settings: Settings
    problems: dict[str, Problem] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    sample_counts: dict[str, int] = field(default_factory=dict)  # how many samples a log has of each problem
    grading: Identity | None = None  # format version 1 has only the grader's name
    edited: bool = False  # `problems.jsonl` does not hold the problems that the run was made with
    prompt_tokens: dict[int, dict[str, int]] = field(default_factory=dict)  # by trunk and problem

    @property
    def rules(self) -> dict[str, Rule]:
        return joined_rules(rule for order in self.orders for rule in order.grid.rules)

    @property
    def grader_id(self) -> str | None:
        """Only the verdicts that carry it count."""
        return self.grading.id if self.grading else None

    def add(self, grid: Grid, problems: Iterable[Problem], shuffle: int = 0) -> Order:
        """Smaller orders stay until this one is `done`, since they tell which rows were finished before it."""
        asked = {problem.id: problem for problem in problems}
        self.problems |= asked
        order = Order(grid, list(asked), shuffle)
        if not any(earlier.shuffle is not None and earlier.covers(order) for earlier in self.orders):
            self.orders = [*self.orders, order]
        return order

    def done(self, order: Order) -> None:
        self.orders = [
            each for each in self.orders if not order.covers(each) or (each.shuffle is not None and each.covers(order))
        ]

    def write(self, folder: Path) -> None:
        """Problems are only ever appended, so a kill between the files leaves a folder that opens."""
        if not (folder / MANIFEST).exists():
            Manifest(self.settings).write_json(folder)  # from here on the folder is known to be ours
        if self.edited and os.path.lexists(path := folder / PROBLEMS):
            path.replace(path.with_suffix(".edited"))
        lines = (json.dumps(problem.to_json()) + "\n" for problem in self.problems.values())
        write_atomically(folder / PROBLEMS, "".join(lines).encode())
        self.write_json(folder)

    def write_json(self, folder: Path) -> None:
        line_of = {problem_id: line for line, problem_id in enumerate(self.problems)}
        orders = [
            {
                "rules": [rule.to_json() for rule in grid.rules],
                "thinking": grid.thinking,
                "response": grid.response,
                "samples": grid.samples,
                "problem_lines": _ranges(sorted(map(line_of.__getitem__, problem_ids))),
                "shuffle": shuffle,
            }
            for grid, problem_ids, shuffle in self.orders
        ]
        content = {"format_version": FORMAT_VERSION, **self.settings.json, "orders": orders}
        if any(len(order.problem_ids) < len(line_of) for order in self.orders):  # only then does their order matter
            content["problem_ids"] = list(line_of)
        if self.sample_counts:
            content["sample_counts"] = self.sample_counts
        if self.prompt_tokens:
            content["prompt_tokens"] = {trunk: list(map(own.get, line_of)) for trunk, own in self.prompt_tokens.items()}
        if self.grading:
            content["grading"] = self.grading._asdict()
        write_atomically(folder / MANIFEST, json.dumps(content, indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path, supplied: Sequence[Problem] | None = None) -> "Manifest":
        """With the problems that a sweep has `supplied`, it insists on the run's own, and may find them among those."""
        if not os.path.lexists(folder / MANIFEST):
            try:
                os.listdir(folder)
                state = f"it has no {MANIFEST}"
            except OSError as error:
                missing = isinstance(error, FileNotFoundError) and not os.path.lexists(folder)
                state = "there is no such folder" if missing else why_not(folder, error)
            raise InputError(f"{folder} is not a thinklab run: {state}")
        with reading_file(folder / MANIFEST) as path:
            content = json.loads(path.read_bytes())
            version = whole_number("format_version", content.pop("format_version"), 1)
        if version > FORMAT_VERSION:
            raise InputError(
                f"{folder} has run format version {version}, newer than the {FORMAT_VERSION} that this thinklab "
                "reads: upgrade thinklab"
            )
        with reading_file(path):
            stored, grading = content.pop("orders"), content.pop("grading", None)
            ids, lengths = content.pop("problem_ids", None), content.pop("prompt_tokens", {})
            lines = None if ids is None else {problem_id: line for line, problem_id in enumerate(ids)}
            some = any(order["problem_lines"] != [[0, content["dataset"]["problems"]]] for order in stored)
            counts = {key: whole_number("a count", n, 1) for key, n in content.pop("sample_counts", {}).items()}
            manifest = cls(Settings.of(content), sample_counts=counts, grading=grading and Identity.of(grading))
            _check_settings(manifest.settings)
            known, total = content["dataset"]["hash"], whole_number("problems", content["dataset"]["problems"], 0)
        own = OwnProblems(known, total, lines, some)
        problems, manifest.edited = read_problems(folder, own, supplied) if stored else ([], False)
        manifest.problems = {problem.id: problem for problem in problems}
        with reading_file(path):
            manifest.orders = [_order(order, problems) for order in stored]
            manifest.prompt_tokens = {int(trunk): _by_problem(own, problems) for trunk, own in lengths.items()}
        return manifest


def _by_problem(lengths: list[int | None], problems: list[Problem]) -> dict[str, int]:
    known = ((problem, length) for problem, length in zip(problems, lengths, strict=False) if length is not None)
    return {problem.id: whole_number("prompt_tokens", length, 0) for problem, length in known}


def _check_settings(settings: Settings) -> None:
    """Raises here, where the file can be named, what would otherwise fail when a value is used."""
    _check_types(settings)
    if not all(isinstance(name, str) for name in settings.unapplied_sampling):
        raise TypeError("unapplied_sampling must list names")
    for token in settings.model.injected_ids:
        whole_number("injected_ids", token, 0, 2**31)
    if not all(isinstance(text, str) for text in (*settings.model.format.padding, *settings.injected.values())):
        raise TypeError("own_padding and injected must hold texts")
    if settings.metric not in METRICS:
        raise ValueError(f"the metric {settings.metric!r:.60} is not known")
    if settings.shots:
        read_messages(settings.shots)
    Sampling().override(**settings.sampling)
    if settings.opening:
        _check_types(opening := Opening(**settings.opening))
        whole_number("marker_tokens", max(opening.marker_tokens), 0)
    if settings.template_date:
        datetime.fromisoformat(settings.template_date)


def _check_types(settings: Any) -> None:
    for name, hint in get_type_hints(type(settings)).items():
        value, options = getattr(settings, name), get_args(hint) if isinstance(hint, UnionType) else [hint]
        if not isinstance(value, tuple(get_origin(option) or option for option in options)):
            raise TypeError(f"{name} cannot be {value!r:.60}")
        if dataclasses.is_dataclass(value):
            _check_types(value)


def _order(stored: Mapping[str, Any], problems: list[Problem]) -> Order:
    grid = Grid.checked(*(stored[name] for name in ("rules", "thinking", "response", "samples")))
    lines = [line for first, end in stored["problem_lines"] for line in range(first, min(end, len(problems) + 1))]
    if not lines or min(lines) < 0 or max(lines) >= len(problems):
        raise ValueError(f"problem_lines must lie among the {len(problems):,} lines of {PROBLEMS}")
    return Order(grid, [problems[line].id for line in lines], stored.get("shuffle"))


def is_run_folder(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(os.path.join(os.path.expanduser(path), MANIFEST))


def _ranges(lines: list[int]) -> list[tuple[int, int]]:
    runs = ([line for _, line in run] for _, run in groupby(enumerate(lines), key=lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1] + 1) for run in runs]
