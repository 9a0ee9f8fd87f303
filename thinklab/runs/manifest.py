"""`run.json` and `problems.jsonl`: a run's settings, its problems, and what each call asked for."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from thinklab.core.cell import Cell
from thinklab.core.checks import boolean, real_number, whole_number
from thinklab.core.problem import Problem
from thinklab.errors import InputError
from thinklab.grading.identity import Identity
from thinklab.rules.base import Rule, joined_rules
from thinklab.rules.grid import Grid
from thinklab.runs.settings import RunSettings, digest
from thinklab.runs.shards import explain_os_error, write_atomically

FORMAT_VERSION = 3
MANIFEST, PROBLEMS = "run.json", "problems.jsonl"
_NOT_SETTINGS = ("format_version", "orders", "problem_ids", "sample_counts", "prompt_tokens", "grading", "pace")


class Size(NamedTuple):
    """The first problems of an order's `submission`, and the first samples of each."""

    problems: int
    samples: int


class Rounds(NamedTuple):
    """How far a call with `until` has come. Its order has only the problems and samples of its rounds so far."""

    until: float
    call: str  # a digest of all that it asked for
    problems: int  # that it may draw on
    alpha: float  # the chance of a false certificate that each look may take
    spent: float = 0.0  # what its looks have taken
    stopped: bool = False
    settled: Mapping[Cell, Size] = {}  # the cells that are no longer generated, and how far they came


class Pace(NamedTuple):
    """How fast a call generated."""

    machine: str  # a digest
    tokens: float
    per_token: float  # seconds, with a full batch
    tail: float  # the seconds on top of that, for a batch that was not full and for its last long outputs


class Order(NamedTuple):
    """What one call asked for. A run is partial until it holds the rows of all its orders."""

    grid: Grid
    problem_ids: list[str]
    shuffle: int | None = None  # the seed of the order in which the problems are begun. None is the dataset's order
    rounds: Rounds | None = None

    def size(self, cell: Cell | None = None) -> Size:
        """How much it asks for: at most, or of one of its cells."""
        if cell and self.rounds and cell in self.rounds.settled:
            return self.rounds.settled[cell]
        return Size(len(self.problem_ids), self.grid.samples)

    @property
    def submission(self) -> list[str]:
        """The problems in the order in which they are begun. More problems leave the order of these as it is."""
        if self.shuffle is None:
            return self.problem_ids
        return sorted(self.problem_ids, key=lambda problem_id: digest([self.shuffle, problem_id]))

    def covers(self, other: "Order") -> bool:
        """Whether it asks for every row that `other` asks for."""
        return (
            self.grid.samples >= other.grid.samples
            and set(self.grid.cells) >= set(other.grid.cells)
            and set(self.problem_ids) >= set(other.problem_ids)
        )

    def stands_for(self, other: "Order") -> bool:
        """Whether `other` need not be stored. Only a shuffled order gives a partial run its intervals."""
        return self.shuffle is not None and self.rounds is None and self.covers(other)


@dataclass
class Manifest:
    """All of a run folder but its shards."""

    settings: RunSettings
    problems: dict[str, Problem] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    sample_counts: dict[str, int] = field(default_factory=dict)  # how many samples a log has of each problem
    prompt_tokens: dict[int, dict[str, int]] = field(default_factory=dict)  # by trunk and problem
    grading: Identity | None = None
    pace: Pace | None = None
    edited: bool = False  # `problems.jsonl` does not hold the problems that the run was made with

    @property
    def rules(self) -> dict[str, Rule]:
        return joined_rules(rule for order in self.orders for rule in order.grid.rules)

    @property
    def grader_id(self) -> str | None:
        """Only the verdicts that carry it count."""
        return self.grading.id if self.grading else None

    def add(self, order: Order, problems: Iterable[Problem] = ()) -> None:
        """Adds a call, or its next round in place of the last.

        Smaller orders stay until it is finished, since they tell which rows were finished before it.
        """
        self.problems |= {problem.id: problem for problem in problems}
        if rounds := order.rounds:
            self.orders = [other for other in self.orders if not other.rounds or other.rounds.call != rounds.call]
        if rounds or not any(earlier.stands_for(order) for earlier in self.orders):
            self.orders = [*self.orders, order]

    def drop_covered(self, order: Order) -> None:
        """Forgets the smaller orders that a finished one includes."""
        self.orders = [other for other in self.orders if other.stands_for(order) or not order.covers(other)]

    def write(self, folder: Path) -> None:
        """Writes both files. Problems are only ever appended, so a kill between the two leaves a folder that opens."""
        if not (folder / MANIFEST).exists():
            Manifest(self.settings).write_json(folder)  # from here on the folder is known to be ours
        path = folder / PROBLEMS
        if self.edited and os.path.lexists(path):
            path.replace(path.with_suffix(".edited"))
        lines = (json.dumps(problem.to_json()) + "\n" for problem in self.problems.values())
        write_atomically(path, "".join(lines).encode())
        self.write_json(folder)

    def write_json(self, folder: Path) -> None:
        line_of = {problem_id: line for line, problem_id in enumerate(self.problems)}
        content = {"format_version": FORMAT_VERSION, **self.settings.json}
        content["orders"] = [_order_to_json(order, line_of) for order in self.orders]
        if any(len(order.problem_ids) < len(line_of) for order in self.orders):  # only then do the lines matter
            content["problem_ids"] = list(line_of)
        if self.sample_counts:
            content["sample_counts"] = self.sample_counts
        if self.prompt_tokens:
            content["prompt_tokens"] = {
                trunk: [lengths.get(problem_id) for problem_id in line_of]
                for trunk, lengths in self.prompt_tokens.items()
            }
        if self.grading:
            content["grading"] = self.grading._asdict()
        if self.pace:
            content["pace"] = self.pace._asdict()
        write_atomically(folder / MANIFEST, json.dumps(content, indent=2).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path, supplied: Sequence[Problem] | None = None) -> "Manifest":
        """A reader takes edited problems as they are. A sweep needs the originals, and must have `supplied` them."""
        content = _read_json(folder)
        with _reading(folder / MANIFEST):
            manifest = cls(RunSettings.of({key: value for key, value in content.items() if key not in _NOT_SETTINGS}))
            manifest.settings.check()
            if content.get("grading"):
                manifest.grading = Identity.of(content["grading"])
            if pace := content.get("pace"):
                manifest.pace = Pace(pace["machine"], *(real_number(name, pace[name]) for name in Pace._fields[1:]))
            for problem_id, count in content.get("sample_counts", {}).items():
                manifest.sample_counts[problem_id] = whole_number("a count", count, 1)
            orders = list(content["orders"])

        problems: list[Problem] = []
        if orders:
            problems, manifest.edited = _read_problems(folder, content, supplied)
        manifest.problems = {problem.id: problem for problem in problems}
        with _reading(folder / MANIFEST):
            manifest.orders = [_order_from_json(order, problems) for order in orders]
            for trunk, lengths in content.get("prompt_tokens", {}).items():
                manifest.prompt_tokens[int(trunk)] = {
                    problem.id: whole_number("prompt_tokens", length, 0)
                    for problem, length in zip(problems, lengths, strict=False)
                    if length is not None
                }
        return manifest


def describe_problems(name: str, problems: Iterable[Problem]) -> dict[str, Any]:
    """A run's `dataset` setting."""
    texts = sorted(map(problem_text, problems))
    return {"name": name, "hash": digest(texts), "problems": len(texts)}


def problem_text(problem: Problem) -> tuple[str, ...]:
    """What makes a problem the same one."""
    return problem.id, problem.asked, problem.answer, problem.kind


def question_hash(question: str) -> int:
    """Tells apart problems that share an id. It has 48 bits, so that floats and spreadsheets keep it whole."""
    return int(digest(question)[:12], 16)


def is_run_folder(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(os.path.join(os.path.expanduser(path), MANIFEST))


def manifest_bytes(folder: Path) -> bytes | None:
    """The file as it is now. None if it cannot be read."""
    try:
        return (folder / MANIFEST).read_bytes()
    except OSError:
        return None


def _read_json(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not os.path.lexists(path):
        raise InputError(f"{folder} is not a thinklab run: {_why_no_manifest(folder)}")
    with _reading(path):
        content = json.loads(path.read_bytes())
        version = whole_number("format_version", content["format_version"], 1)
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has run format version {version}, newer than the {FORMAT_VERSION} that this thinklab reads: "
            "upgrade thinklab"
        )
    return content


def _why_no_manifest(folder: Path) -> str:
    try:
        os.listdir(folder)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.path.lexists(folder):
            return "there is no such folder"
        return explain_os_error(folder, error)
    return f"it has no {MANIFEST}"


def _order_to_json(order: Order, line_of: Mapping[str, int]) -> dict[str, Any]:
    ranges: list[list[int]] = []  # half-open
    for line in sorted(line_of[problem_id] for problem_id in order.problem_ids):
        if ranges and ranges[-1][1] == line:
            ranges[-1][1] += 1
        else:
            ranges.append([line, line + 1])
    stored = {
        "rules": [rule.to_json() for rule in order.grid.rules],
        "thinking": order.grid.thinking,
        "response": order.grid.response,
        "samples": order.grid.samples,
        "problem_lines": ranges,
        "shuffle": order.shuffle,
    }
    if order.rounds:
        return stored | {"rounds": order.rounds._asdict() | {"settled": list(order.rounds.settled.items())}}
    return stored


def _order_from_json(stored: Mapping[str, Any], problems: list[Problem]) -> Order:
    grid = Grid.checked(stored["rules"], stored["thinking"], stored["response"], stored["samples"])
    ranges = stored["problem_lines"]
    if not ranges or not all(0 <= first < end <= len(problems) for first, end in ranges):
        raise ValueError(f"problem_lines must lie among the {len(problems):,} lines of {PROBLEMS}")
    problem_ids = [problem.id for first, end in ranges for problem in problems[first:end]]
    return Order(grid, problem_ids, stored.get("shuffle"), stored.get("rounds") and _rounds_from_json(stored["rounds"]))


def _rounds_from_json(stored: Mapping[str, Any]) -> Rounds:
    until, alpha, spent = (real_number(name, stored[name]) for name in ("until", "alpha", "spent"))
    problems, stopped = whole_number("problems", stored["problems"], 1), boolean("stopped", stored["stopped"])
    settled = {Cell(*cell): Size(*(whole_number("a size", n, 1) for n in size)) for cell, size in stored["settled"]}
    return Rounds(until, stored["call"], problems, alpha, spent, stopped, settled)


def _read_problems(
    folder: Path, content: Mapping[str, Any], supplied: Sequence[Problem] | None
) -> tuple[list[Problem], bool]:
    """The problems of the run with this `run.json`, and whether their file was edited or damaged."""
    path = folder / PROBLEMS
    with _reading(folder / MANIFEST):
        # A kill between the two files can leave more lines than `total`.
        total, expected = whole_number("problems", content["dataset"]["problems"], 0), content["dataset"]["hash"]
        line_of = {problem_id: line for line, problem_id in enumerate(content.get("problem_ids") or ())}
        # An order names its problems by their lines, so a restored file must have each in its place.
        can_restore = line_of or all(order["problem_lines"] == [[0, total]] for order in content["orders"])

    def line(problem: Problem) -> int:
        return line_of.get(problem.id, len(line_of))

    try:
        stored = sorted(_parse_problems(path, total), key=line)
        edited = describe_problems("", stored[:total])["hash"] != expected
        if not edited or supplied is None:
            return stored, edited
        fault = f"{path} was edited after the run was made"
    except InputError as error:
        fault = str(error)
    restored = sorted(supplied or (), key=line)[:total]
    if can_restore and describe_problems("", restored)["hash"] == expected:
        return restored, True
    raise InputError(f"{fault}. Restore it, or repeat the sweep with the {total:,} problems that the run was made with")


def _parse_problems(path: Path, total: int) -> list[Problem]:
    problems = []
    with _reading(path, remedy=""):
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                if line.strip():
                    problems.append(Problem(**json.loads(line)))
            except (ValueError, TypeError) as error:
                raise ValueError(f"line {number}: {error}") from None
        if len({problem.id for problem in problems}) < max(total, len(problems)):
            raise ValueError(f"it should hold {total:,} different problems")
    return problems


@contextmanager
def _reading(path: Path, remedy: str = ": restore it") -> Iterator[None]:
    """Turns whatever goes wrong while a JSON file is read and interpreted into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {explain_os_error(path, error)}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{path} is damaged, or is not thinklab's ({cause}){remedy}") from None
