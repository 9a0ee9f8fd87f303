"""The runs of several models on several datasets, and their tables with macro averages."""

from __future__ import annotations

import itertools
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from thinklab.analysis.average import average_interval
from thinklab.analysis.cells import TEXT, TOKENS, By, SampleGrid
from thinklab.analysis.comparison import question_hashes
from thinklab.analysis.intervals import Moments
from thinklab.analysis.ranking import categories, paired_front
from thinklab.analysis.source import RunView
from thinklab.analysis.summary import RAGGED, counted, summarize_grid
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.metrics import MIXED_METRICS
from thinklab.runs.cells import CELL, SETTING
from thinklab.runs.table import CellTable

AVERAGE = "average"
_COUNTS = ("problems", "rows", "ungraded", "waiting")
_OVERLAP = 0.02  # a few duplicates between benchmarks are usual, and move no interval


class Part(NamedTuple):
    """One run's summary, with the grid whose groups are its rows."""

    grid: SampleGrid
    table: pd.DataFrame


class StudyRuns:
    """Runs by their model and dataset."""

    def __init__(self, runs: Mapping[tuple[str, str], Any]) -> None:
        self.runs = dict(runs)
        self.sources = {key: RunView(run) for key, run in runs.items()}
        self.models = list(dict.fromkeys(model for model, _ in runs))
        self.datasets = list(dict.fromkeys(dataset for _, dataset in runs))
        metrics = {source.metric for source in self.sources.values() if len(source.samples)}
        if len(metrics) > 1:
            raise InputError(MIXED_METRICS, "runs")
        self.metric = metrics.pop() if metrics else next(iter(self.sources.values())).metric

    def sources_of(self, model: str) -> dict[str, RunView]:
        return {dataset: self.sources[model, dataset] for dataset in self.datasets if (model, dataset) in self.sources}

    @cached_property
    def _questions(self) -> dict[tuple[str, str], set[int]]:
        """Of the runs whose questions are known. A table of samples has them only as a column of hashes."""
        found = {
            key: list(map(source.question_hash, source.problems)) or question_hashes(source, source.grid())
            for key, source in self.sources.items()
        }
        return {key: set(hashes) for key, hashes in found.items() if hashes}

    @cached_property
    def overlaps(self) -> list[str]:
        """A caveat, if any two datasets have more than a few problems in common."""
        asked: dict[str, set[int]] = {}
        for (_, dataset), questions in self._questions.items():
            asked.setdefault(dataset, set()).update(questions)
        pairs = [
            f"{a} and {b} have {counted(shared, 'problem')} in common"
            for a, b in itertools.combinations(asked, 2)
            if (shared := len(asked[a] & asked[b])) > _OVERLAP * min(len(asked[a]), len(asked[b]))
        ]
        return [f"{', and '.join(pairs)}, so the average gets a wider interval."] * bool(pairs)

    def lacking(self) -> list[str]:
        """A caveat for each model that was not run on every dataset."""
        absent = {model: [each for each in self.datasets if (model, each) not in self.runs] for model in self.models}
        said = "{} has no average over all datasets, because it has no run on {}."
        return [said.format(model, ", ".join(own)) for model, own in absent.items() if own]

    def unequal_problems(self) -> list[str]:
        """A caveat for each dataset of which the models were not all given the same problems."""
        found = []
        for dataset in self.datasets:
            sets = [questions for (_, own), questions in self._questions.items() if own == dataset]
            if sets and (common := len(set.intersection(*sets))) < (every := len(set.union(*sets))):
                found.append(f"The models had different problems of {dataset}: all have {common:,} of {every:,}.")
        return found

    def caveats(self) -> list[str]:
        """What must be said of the runs wherever their figures are shown."""
        said = {key: source.caveats(source.grid()) for key, source in self.sources.items()}
        return [*self._attributed(said), *self._unequal_closings()]

    def warnings(self) -> list[str]:
        """Those that bare figures must not go without."""
        said = {key: [*each.warnings, *each.grid().caveats()] for key, each in self.sources.items()}
        return [*self._attributed(said), *self._unequal_closings()]

    def _unequal_closings(self) -> Iterator[str]:
        """Each model has a closing of its own, but under one label some runs may have the bare marker instead."""
        bare: dict[str, dict[tuple[str, str], bool]] = {}
        for key, source in self.sources.items():
            for label, text in source.injected.items():
                bare.setdefault(label, {})[key] = text == source.settings.model.closing_marker
        for label, runs in bare.items():
            if len(set(runs.values())) > 1:
                names = ", ".join(run_name(key) for key, is_bare in runs.items() if is_bare)
                yield f"The rule {label} injects the bare closing marker in {names}, and more in the other runs."

    def _attributed(self, said: Mapping[tuple[str, str], Iterable[str]]) -> list[str]:
        """The runs' caveats, each once, with whose it is unless it is everyone's."""
        owners: dict[str, list[tuple[str, str]]] = {}
        for key, caveats in said.items():
            for caveat in caveats:
                owners.setdefault(caveat, []).append(key)
        return [
            caveat if len(keys) == len(self.runs) else f"{', '.join(map(run_name, keys))}: {caveat}"
            for caveat, keys in owners.items()
        ]


def run_name(key: tuple[str, str]) -> str:
    return " on ".join(key)


def summarize_study(
    study: StudyRuns, by: By = None, k: int | None = None, *, votes: bool = True, warn: bool = True
) -> pd.DataFrame:
    """Model by model: each dataset's summary, and then their average."""
    parts = {key: _part(key, source, by, k, votes) for key, source in study.sources.items()}
    tables, gaps = [], study.lacking()
    for model in study.models:
        own = {dataset: parts[model, dataset] for dataset in study.sources_of(model)}
        tables += [_named(part.table, model, dataset) for dataset, part in own.items()]
        if len(own) == len(study.datasets):
            average, notes = _average(list(own.values()), independent=not study.overlaps)
            tables.append(_named(average, model, AVERAGE))
            gaps += [f"{model}: {note}" for note in notes]
    table = pd.concat([each for each in tables if len(each)] or tables[:1], ignore_index=True)
    gaps += [*study.overlaps, *study.unequal_problems()]
    for caveat in [*study.warnings(), *gaps] if warn else ():
        warnings.warn(caveat, ThinklabWarning, stacklevel=3)
    summaries = [part.table.attrs for part in parts.values()]
    baselines = {attrs["baseline"] for attrs in summaries}
    table.attrs = {
        "by": ["model", "dataset", *(_own_name(name) for name in summaries[0]["by"])],
        "baseline": baselines.pop() if len(baselines) == 1 else None,
        "off": list(dict.fromkeys(label for attrs in summaries for label in attrs["off"])),
        "caveats": [*study.caveats(), *gaps],
    }
    if any(RAGGED in attrs for attrs in summaries):
        table.attrs[RAGGED] = len(table)
    return CellTable.of(table, table.attrs["off"])


def macro_average(study: StudyRuns, model: str, by: By = None) -> tuple[pd.DataFrame, list[str]]:
    """One model's average rows, for a chart, and notes on what they leave out."""
    grids = [source.grid(by).part(source.shared)[0] for source in study.sources_of(model).values()]
    parts = [Part(grid, summarize_grid(grid, votes=False)) for grid in grids]
    table, notes = _average(parts, independent=not study.overlaps)
    table.attrs = dict(ChainMap(*(part.table.attrs for part in parts)))  # it is ragged if any part is
    return table, [f"{model}: {note}" for note in notes]


def _part(key: tuple[str, str], source: RunView, by: By, k: int | None, votes: bool) -> Part:
    try:
        grid = source.grid(by)
        return Part(grid, summarize_grid(grid, k, votes=votes))
    except InputError as error:
        raise InputError(f"{run_name(key)}: {error}") from error


def _own_name(column: str) -> str:
    """A dataset may have a column called "model" or "dataset" of its own."""
    return f"by_{column}" if column in ("model", "dataset") else column


def _named(table: pd.DataFrame, model: str, dataset: str) -> pd.DataFrame:
    names = pd.DataFrame({"model": model, "dataset": dataset}, table.index, dtype=TEXT)
    return pd.concat([names, table.rename(columns=_own_name)], axis=1)


def common_rows(tables: Sequence[pd.DataFrame], by: Sequence[str] = ()) -> tuple[list[np.ndarray], int]:
    """In each table, the places of the cells that have figures in all. Also the number of other cells."""
    places = []
    for table in tables:
        columns = table.reindex(columns=[*by, *CELL, SETTING]).astype(object)
        keys = columns.map(lambda value: None if pd.isna(value) is True else str(value)).fillna("")
        places.append({key: at for at, key in enumerate(keys.itertuples(index=False, name=None))})
    scored = [table["problems"].to_numpy() > 0 for table in tables]
    common = [key for key in places[0] if all(key in p and has[p[key]] for p, has in zip(places, scored, strict=True))]
    return [np.array([own[key] for key in common], int) for own in places], len(set().union(*places)) - len(common)


def mean_of(tables: Sequence[pd.DataFrame], keys: Sequence[str], counts: Iterable[str]) -> pd.DataFrame:
    """Of tables with the same rows: the mean of each figure, which is missing if any is, and the sum of the counts."""
    table = pd.DataFrame(tables[0]).reset_index(drop=True)
    for name in table.select_dtypes(float).columns.difference(keys):
        table[name] = np.mean([each[name].to_numpy() for each in tables], axis=0)
    for name in counts:
        table[name] = np.sum([each[name].to_numpy() for each in tables], axis=0)
    return table


def _average(parts: list[Part], independent: bool) -> tuple[pd.DataFrame, list[str]]:
    if len(parts) == 1:
        return parts[0].table[parts[0].table["problems"] > 0], []
    by = parts[0].table.attrs["by"]
    places, others = common_rows([part.table for part in parts], by)
    grids, rows = [part.grid for part in parts], [p.table.iloc[at] for p, at in zip(parts, places, strict=True)]
    table = mean_of(rows, by, _COUNTS)
    noun = f"cell split by {' and '.join(by)}" if by else "cell"
    if table.empty:
        return table, [f"there is no average, because no {noun} has figures on every dataset."]
    notes = [f"the average leaves out {counted(others, 'row')} for which not every dataset has figures."] * bool(others)

    for name, worst in (("ci", 0.0), ("difference", -1.0)):
        least, most = (
            [_scores(grid, guess, paired=worst < 0).take(at) for grid, at in zip(grids, places, strict=True)]
            for guess in (0, 1)
        )
        ends = np.array(average_interval(least, most, worst, independent=independent))
        ends = np.where(table["baseline"].to_numpy() & (worst < 0), 0.0, ends)
        # A dataset that gives no interval leaves the average without one.
        table[f"{name}_low"], table[f"{name}_high"] = np.where(table[f"{name}_low"].isna(), np.nan, ends)
    if len({grid.baseline for grid in grids}) > 1:
        table[["difference", "difference_low", "difference_high"]], table["baseline"] = np.nan, False
        notes.append("the average has no difference from the baseline, because the datasets' baselines differ.")
    for name in TOKENS:
        table[f"{name}_p95"] = [_mixed_p95(grids, groups, name) for groups in zip(*places, strict=True)]
    if "k" in table:
        unequal = np.ptp([each["k"].to_numpy() for each in rows], axis=0) > 0
        table.loc[unequal, ["k", "pass_at_k", "majority_vote"]] = [0, np.nan, np.nan]
    table.attrs = {"by": by}
    table["pareto"] = paired_front(list(zip(grids, places, strict=True)), categories(table[by]))
    return table, notes


def _scores(grid: SampleGrid, guess: float, paired: bool) -> Moments:
    """`guess` is the verdict to assume for ungraded rows."""
    baseline = grid.at_baseline(grid.correct(1 - guess)) if paired else 0.0
    return grid.moments(grid.per_unit(grid.correct(guess) - baseline))


def _mixed_p95(grids: Sequence[SampleGrid], groups: Sequence[int], name: str) -> float:
    """Of requests that come from each dataset equally often. The mean of percentiles would be no percentile."""
    lengths = []
    for grid, group in zip(grids, groups, strict=True):
        tokens = grid.cost if name == "total_tokens" else grid.numbers(name)
        lengths.append(tokens[(grid.group == group) & grid.counted & ~grid.failed])
    weights = np.concatenate([np.full(len(each), 1 / len(each)) for each in lengths])
    return float(np.quantile(np.concatenate(lengths), 0.95, weights=weights, method="inverted_cdf"))
