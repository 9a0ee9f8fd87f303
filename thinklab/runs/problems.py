"""`problems.jsonl`: the problems of a run, how they are told from others, and how a damaged file is made good."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from thinklab.datasets.problems import Problem
from thinklab.errors import InputError
from thinklab.runs.shards import why_not

PROBLEMS = "problems.jsonl"


@contextmanager
def reading_file(path: Path, where: str = "") -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise InputError(f"cannot read {path}: {why_not(path, error)}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{path} is damaged{where}, or is not thinklab's ({cause}): restore it") from None


class OwnProblems(NamedTuple):
    """What `run.json` knows of the first `total` lines of the problems' file."""

    hash: str
    total: int
    lines: dict[str, int] | None  # by id
    order_matters: bool

    def arranged(self, problems: Sequence[Problem]) -> list[Problem]:
        lines = self.lines or {}
        return sorted(problems, key=lambda problem: lines.get(problem.id, len(lines)))

    def begin(self, problems: Sequence[Problem]) -> bool:
        return describe_problems("", problems[: self.total])["hash"] == self.hash


def read_problems(folder: Path, own: OwnProblems, supplied: Sequence[Problem] | None) -> tuple[list[Problem], bool]:
    """The run's problems, and whether its file holds others."""
    total = own.total
    found: list[Problem] = []
    try:
        with reading_file(folder / PROBLEMS) as path:
            lines = path.read_bytes().splitlines()
        for number, line in enumerate(lines, 1):
            with reading_file(path, f" at line {number}"):
                found += [Problem(**json.loads(line))] if line.strip() else []
        with reading_file(path):
            if len({problem.id for problem in found}) < max(total, len(found)):
                raise ValueError(f"it should hold {total:,} different problems")
        if (intact := own.begin(found := own.arranged(found))) or supplied is None:
            return found, not intact
        fault = f"{path} was edited after the run was made"
    except InputError as error:
        fault = str(error).removesuffix(": restore it")
    by_id = {problem.id: problem for problem in supplied or ()}
    anew = list(by_id.values()) if own.lines or not own.order_matters else []
    for problems in map(own.arranged, ([by_id.get(problem.id, problem) for problem in found], anew)):
        if own.begin(problems):
            return problems[:total], True
    raise InputError(f"{fault}. Restore it, or repeat the sweep with the {total:,} problems that the run was made with")


def describe_problems(name: str, problems: Iterable[Problem]) -> dict[str, Any]:
    texts = sorted(map(problem_text, problems))
    return {"name": name, "hash": digest(texts), "problems": len(texts)}


def problem_text(problem: Problem) -> tuple[str, ...]:
    """What makes a problem the same one."""
    return problem.id, problem.asked, problem.answer, problem.kind


def question_hash(question: str) -> int:
    """Tells apart problems that share an id. It has 48 bits, so that floats and spreadsheets keep it whole."""
    return int(digest(question)[:12], 16)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
