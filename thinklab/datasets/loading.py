"""Turn any source of problems into a dataset."""

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

from thinklab.datasets import hub
from thinklab.datasets.conversations import is_conversation
from thinklab.datasets.files.reading import read_file, rows_of_columns
from thinklab.datasets.options import rank
from thinklab.datasets.problems import Dataset, Problem
from thinklab.datasets.records import to_problems
from thinklab.datasets.tables import MAX_ROWS, Column, Layout, candidates, check_row_count, key
from thinklab.errors import InputError
from thinklab.grading.kinds import KINDS, check_kind
from thinklab.shipped import DEMO_PROBLEMS

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(?:[ct]sv|txt|jsonl?|ndjson|parquet|xlsx?|gz)", re.IGNORECASE)
_COLUMNS = ("question", "answer", "id", "context")


def load_dataset(
    source: Any,
    *,
    limit: int | None = None,
    seed: int = 0,
    kind: str | None = None,
    question: Column | None = None,
    answer: Column | None = None,
    id: Column | None = None,
    split: str | None = None,
    config: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    context: Iterable[Column] | Column | None = None,
) -> Dataset:
    """Loads problems. An option that does not apply to the source is an error.

    Args:
        source: "demo", a benchmark's name, a hub id, a file, a DataFrame, a `datasets.Dataset` or a list of dicts.
        limit: Take a random sample of this many problems. A larger limit begins with the same ones.
        seed: The seed that picks that sample. It also shuffles GPQA's options.
        kind: How the problems are graded: "math", "choice", "exact", "json", or "open" if they need no golds. The
            default is "choice" for rows with options, "json" or "open" if the golds are objects or prose,
            and otherwise "math".
        question: The column of the questions, by name or by position from 0, if it has none of the usual names.
            It may hold lists of messages.
        answer: The column of the gold answers, by name or by position.
        id: The column of the ids, by name or by position.
        split: The split of a hub dataset. The default is "test", or the only one.
        config: The configuration of a hub dataset.
        sheet: The sheet of a workbook that has several.
        encoding: The encoding of a text file, if it is not UTF-8 and has no byte-order mark.
        header: Whether a table has a header row, where that is unclear.
        context: The columns whose text goes before the question. The default is the usual ones, such as "body" and
            "passage". Other long text is refused until this names it. An empty list joins none.

    Example:
        mine = tl.load_dataset([{"question": "What is 1/2 + 1/4?", "answer": "3/4", "level": 1}])
    """
    if limit is not None and (not isinstance(limit, Integral) or isinstance(limit, bool) or limit < 1):
        raise InputError(f"limit must be a whole number of 1 or more, or None for all; got {limit!r}.", field="limit")
    if not isinstance(seed, Integral):
        raise InputError(f"seed must be a whole number; got {seed!r}.", field="seed")
    if kind is not None:
        check_kind(kind)
    given: dict[str, Any] = {"question": question, "answer": answer, "id": id, "split": split, "config": config}
    given |= {"sheet": sheet, "encoding": encoding, "header": header}
    if context is not None:
        given["context"] = (context,) if isinstance(context, Column) else tuple(context)
    reader = _Reader({name: value for name, value in given.items() if value is not None}, kind, int(seed))
    data = reader.read(source)
    if limit is None:
        return data
    if isinstance(source, str) and source == "demo" and seed == 0:  # its file is shuffled already
        return data[:limit]
    sample = sorted(data, key=lambda problem: rank(int(seed), problem.id))[:limit]
    return Dataset(sample, name=data.name, prompt=data.prompt)


def _as_row(item: Any, layout: Layout) -> Any:
    if isinstance(item, Problem):
        row = item.to_json() | {"metadata": item.metadata}
        return item.data | {name: value for name, value in row.items() if name != "data"}
    if isinstance(item, list) and is_conversation(item):
        return {"messages": item}
    return {"question": item} if isinstance(item, str) and not layout.needs_answers else item


def _comes_from(source: Any, package: str) -> bool:
    """Check a type without importing its package."""
    return any(each.__module__.partition(".")[0] == package for each in type(source).__mro__)


@dataclasses.dataclass(frozen=True)
class _Reader:
    options: dict[str, Any]
    kind: str | None
    seed: int

    @property
    def layout(self) -> Layout:
        return Layout(
            **{name: self.options.get(name) for name in (*_COLUMNS, "header")},
            needs_answers=self.kind is None or KINDS[self.kind].needs_gold,
        )

    def read(self, source: Any) -> Dataset:
        if isinstance(source, str):
            return self._named(source)
        if isinstance(source, os.PathLike):
            return self._path(Path(source).expanduser())
        if isinstance(source, Dataset):
            return self._problems(source)
        if _comes_from(source, "datasets"):
            self._allow("a datasets.Dataset", *_COLUMNS, "split")
            name = getattr(getattr(source, "info", None), "dataset_name", None) or "dataset"
            return self._rows(hub.rows_of(hub.choose_split(source, name, self.options.get("split")), name), name)
        self._allow("data in memory", *_COLUMNS)
        if _comes_from(source, "pandas") and hasattr(source, "columns"):
            return self._frame(source)
        if isinstance(source, Mapping):
            return self._rows(rows_of_columns(dict(source), "problems"), "problems")
        if not isinstance(source, Iterable) or isinstance(source, bytes):
            raise InputError(
                f"Cannot load problems from a {type(source).__name__}. "
                "Give a benchmark's name, a hub id, a file, a DataFrame or a list of dicts."
            )
        items = list(islice(source, MAX_ROWS + 1))
        check_row_count(len(items), "The list")
        if items and all(isinstance(item, Problem) for item in items):
            return self._problems(Dataset(items))
        items = [_as_row(item, self.layout) for item in items]
        return self._rows([(f"item {number}", item) for number, item in enumerate(items, 1)], "problems")

    def _allow(self, source: str, *names: str) -> None:
        for name in self.options:
            if name not in names:
                raise InputError(f"{name}= does not apply to {source}: leave it out.", field=name)

    def _rows(self, rows: list[Any], name: str, prompt: str | None = None) -> Dataset:
        return Dataset(to_problems(rows, name, self.layout, kind=self.kind, seed=self.seed), name=name, prompt=prompt)

    def _problems(self, data: Dataset) -> Dataset:
        self._allow("problems that are already loaded")
        if self.kind is None or all(problem.kind == self.kind for problem in data):
            return data
        return Dataset([dataclasses.replace(each, kind=self.kind) for each in data], data.name, data.prompt)

    def _frame(self, frame: Any) -> Dataset:
        check_row_count(len(frame), "The DataFrame")
        index = frame.index.name
        if index is not None and index not in frame.columns:
            frame = frame.reset_index()
        names = [str(name) for name in frame.columns]
        names = [f"{name}#{at}" if name in names[:at] else name for at, name in enumerate(names)]
        cells = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
        rows = [(f"row {at}", dict(zip(names, row, strict=True))) for at, row in zip(frame.index, cells, strict=True)]
        return self._rows(rows, "DataFrame")

    def _named(self, source: str) -> Dataset:
        if source == "demo":
            self._allow("the demo")
            return self._rows(read_file(DEMO_PROBLEMS, self.layout, encoding="utf-8"), "demo", prompt="{question}")
        path = Path(os.path.expanduser(source))
        if source and source not in hub.BENCHMARKS and os.path.exists(path):
            return self._path(path)
        for name, benchmark in hub.BENCHMARKS.items():
            if source == benchmark.repository or (key(source) == key(name) and "/" not in source):
                return self._benchmark(name, benchmark)
        if _HUB_ID.fullmatch(source) and not _FILE_NAME.fullmatch(source):
            return self._repository(source, source)
        if "://" in source:
            raise InputError(f"{source} is a web address. Download the file and give its path, or give a hub id.")
        if re.search(r"[./\\]", source):
            return self._path(path)
        names = ["demo", *hub.BENCHMARKS]
        close = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(source.lower(), names, 1))
        raise InputError(
            f"Unknown dataset {source[:80]!r}.{close} "
            f"Give a file, a hub id (owner/name), or one of: {', '.join(names)}."
        )

    def _path(self, path: Path) -> Dataset:
        if os.path.isdir(path):
            return self._repository(path.resolve(), path.resolve().name)
        self._allow("a file", *_COLUMNS, "sheet", "encoding", "header")
        rows = read_file(path, self.layout, sheet=self.options.get("sheet"), encoding=self.options.get("encoding"))
        return self._rows(rows, path.name)

    def _repository(self, repository: str | Path, name: str) -> Dataset:
        self._allow(name, *_COLUMNS, "split", "config")
        data = hub.download(repository, self.options.get("config"), self.options.get("split"))
        return self._rows(hub.rows_of(hub.choose_split(data, name, None), name), self._with_part(name))

    def _benchmark(self, name: str, benchmark: hub.Benchmark) -> Dataset:
        self._allow(name, *_COLUMNS, "split", "config")
        config, split = self.options.get("config", benchmark.config), self.options.get("split", benchmark.split)
        rows = hub.rows_of(hub.download(benchmark.repository, config, split), name)
        layout = self.layout
        if layout.answer is None and benchmark.answer and rows and candidates("answer", rows[0][1], benchmark.answer):
            layout = dataclasses.replace(layout, answer=benchmark.answer)
        kind = self.kind or benchmark.kind
        problems = to_problems(rows, name, layout, kind=kind, seed=self.seed, metadata=benchmark.metadata)
        return Dataset(problems, name=self._with_part(name, benchmark.config, benchmark.split), prompt=benchmark.prompt)

    def _with_part(self, name: str, config: str | None = None, split: str | None = None) -> str:
        """Name a config or split that is not the usual one, so that runs on two of them can be told apart."""
        usual = {"config": config, "split": split}
        return ":".join(
            [name, *(self.options[part] for part in usual if self.options.get(part, usual[part]) != usual[part])]
        )
