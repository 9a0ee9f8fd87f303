"""Makes `run.samples`, `run.cost` and `run.traces()` from the rows of a folder's shards."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype

from thinklab.core.cell import CELL, SETTING, Cell
from thinklab.core.completion import FORCED, thinking_text
from thinklab.core.problem import Problem
from thinklab.core.thinking_format import Format
from thinklab.errors import InputError
from thinklab.grading.metrics import METRICS, REFERENCE
from thinklab.rules.base import Rule
from thinklab.runs import migrations, partial
from thinklab.runs.index import ShardIndex, reference_of
from thinklab.runs.manifest import Manifest, question_hash
from thinklab.runs.record import FIRST_ANSWER, NO_SEED, TRUNK, trunk_of
from thinklab.runs.settings import RunSettings
from thinklab.runs.table import COLUMNS, LABEL, OUTCOMES, PROMPT_TOKENS, TEXT, CellTable, free_name

PLACES = ["branch", "close_at", "reply_at", "total_tokens", "eos_id"]  # where a row's output lies among the tokens
SAMPLE_FIELDS = [*OUTCOMES, *PLACES, "own_reply", "pushed", PROMPT_TOKENS]  # what the index must have read


def samples_table(
    index: ShardIndex,
    progress: partial.RunProgress,
    manifest: Manifest,
    problems: Mapping[str, Problem],
    rules: Mapping[str, Rule],
) -> tuple[pd.DataFrame, pd.Series]:
    """The table of the wanted rows, and the `own_reply` of those that have one.

    The rows are sorted by cell, problem and sample, so that the order in which they finished does not show.
    """
    problem_of_sample = pd.Index(list(problems)).get_indexer(index.samples["problem_id"].to_pylist())
    order = _sorted_rows(index, np.flatnonzero(progress.wanted), problem_of_sample, rules)
    rows = index.rows.assign(looped=migrations.loops_of(index.rows, index.paths))
    rows = rows.take(order).reset_index(drop=True).astype({"leaked": bool, "reopened": bool})
    record, cell = rows["record"].to_numpy(), rows["cell"].to_numpy()
    problem = problem_of_sample[record]

    rows["problem_id"] = pd.array(list(problems), TEXT).take(problem)
    rows["sample"] = index.samples["sample"].to_numpy()[record]
    rows["seed"] = index.samples["seed"].to_numpy()[record]
    strayed = rows["leaked"] | rows["reopened"] | rows["own_reply"].notna()
    rows["derailed"] = (rows["thinking_end"].isin(FORCED) | rows["pushed"].astype(bool)) & strayed
    rows["question_hash"] = np.array([question_hash(each.asked) for each in problems.values()], np.int64)[problem]
    samples = rows[COLUMNS].copy(deep=False)

    metadata = pd.DataFrame([each.metadata for each in problems.values()])
    if SETTING in metadata and not any(any(rule.settings) for rule in rules.values()):
        del samples[SETTING]  # no rule needs the name, so the dataset's column keeps it
    if progress.standing is not None:
        samples[partial.COLUMN] = pd.array(partial.STANDINGS, TEXT).take(progress.standing[order])
    if progress.rounds:
        samples[partial.ALPHA_COLUMN] = min(rounds.alpha for rounds in progress.rounds)
    logged = index.samples["logged"]
    if logged.null_count < len(logged):
        samples["seed"] = samples["seed"].astype("Int64").mask(samples["seed"] == NO_SEED)
        columns = pd.DataFrame([json.loads(text) for text in logged.to_pylist()]).astype({FIRST_ANSWER: "Int64"})
        _add_columns(samples, columns, record, "logged")
    _add_columns(samples, metadata, problem, "problem")

    prompt_tokens = rows[PROMPT_TOKENS].to_numpy(float, na_value=np.nan, copy=True)  # as a service counted them
    labels, trunks = np.empty(len(index.cells), object), np.zeros(len(index.cells), np.int64)
    for code in np.flatnonzero(np.bincount(cell)):
        each = index.cells[code]
        labels[code] = rules[each.rule].describe(each).label
        trunks[code] = trunk_of(rules[each.rule].with_setting(each.setting), each.thinking_budget)
    for trunk, lengths in manifest.prompt_tokens.items():
        on_trunk = (trunks == trunk)[cell]
        prompt_tokens[on_trunk] = np.array([lengths.get(key, np.nan) for key in problems])[problem[on_trunk]]
    samples[free_name(PROMPT_TOKENS, samples)] = pd.array(prompt_tokens, "Int64")
    samples[free_name(LABEL, samples)] = pd.array(labels, TEXT).take(cell)

    table = CellTable.of(with_grader(samples, manifest.settings), off_labels(rules))
    table.attrs["rules"] = {label: rule.to_json() for label, rule in rules.items()}
    return table, rows["own_reply"].dropna()


def with_grader(samples: pd.DataFrame, settings: RunSettings) -> pd.DataFrame:
    """`samples` with what a bare table needs to know of its verdicts: their grader, and any references."""
    samples.attrs["grader"] = settings.grader  # votes go by its idea of equal answers
    if METRICS[settings.metric].needs_references:
        return samples.assign(**{REFERENCE: reference_of(samples["sample"])})
    return samples.drop(columns=REFERENCE) if REFERENCE in samples else samples


def off_labels(rules: Mapping[str, Rule]) -> list[str]:
    return [label for label, rule in rules.items() if not rule.thinks]


def _sorted_rows(
    index: ShardIndex, rows: np.ndarray, problem_of_sample: np.ndarray, rules: Mapping[str, Rule]
) -> np.ndarray:
    variants = [(label, setting) for label, rule in rules.items() for setting in rule.settings]
    places = {variant: place for place, variant in enumerate(variants)}

    def key(cell: Cell) -> tuple[float, ...]:
        return places.get((cell.rule, cell.setting), -1), *cell.size

    rank_of = {cell: rank for rank, cell in enumerate(sorted(index.cells, key=key))}
    ranks = np.array([rank_of[cell] for cell in index.cells], np.int64)
    record, cell = index.rows["record"].to_numpy()[rows], index.rows["cell"].to_numpy()[rows]
    return rows[np.lexsort((index.samples["sample"].to_numpy()[record], problem_of_sample[record], ranks[cell]))]


def _add_columns(samples: pd.DataFrame, table: pd.DataFrame, rows: np.ndarray, prefix: str) -> None:
    for name in table.columns:
        taken = name in samples or name in (partial.COLUMN, partial.ALPHA_COLUMN, REFERENCE)
        samples[f"{prefix}_{name}" if taken else name] = table[name].array.take(rows)


class Cost(NamedTuple):
    generated_tokens: int  # what was generated
    per_cell_tokens: int  # what a run for each cell would have generated


def cost_of(index: ShardIndex, wanted: np.ndarray) -> Cost:
    """Of the `wanted` rows alone: forks and stretches of trunk that only other cells use are not counted."""
    record, branch, lengths, probed = (
        index.rows[name].to_numpy() for name in ("record", "branch", "total_tokens", "probe_tokens")
    )
    has_wanted = np.bincount(record[wanted], minlength=len(index.keys)) > 0
    has_others = np.bincount(record[~wanted], minlength=len(index.keys)) > 0
    generated = int(index.generated[has_wanted & ~has_others].sum())

    # Of a sample that other cells share, only as much counts as the wanted rows reach.
    shared = wanted & has_others[record]
    reach: dict[int, dict[int, int]] = {}  # by sample and branch
    for number, fork, length in np.stack([record, branch, lengths])[:, shared].T.tolist():
        ends = reach.setdefault(number, {})
        ends[fork] = max(ends.get(fork, 0), length)
    most_probed = np.zeros(len(index.keys), np.int64)
    np.maximum.at(most_probed, record[shared], probed[shared])
    logged = index.samples["logged"].is_valid().to_numpy()
    for number, ends in reach.items():
        needed = _tokens_to_reach(index.forks(index.keys[number]), ends, logged[number]) + int(most_probed[number])
        generated += min(needed, int(index.generated[number]))
    return Cost(generated, int(lengths[wanted].sum() + probed[wanted].sum()))


def _tokens_to_reach(forks: Iterable[tuple[int, int, int]], ends: dict[int, int], logged: bool) -> int:
    needed = 0
    for branch, (parent, at, forced) in reversed(list(enumerate(forks))):  # a fork comes after its parent
        if branch in ends and not (logged and parent == TRUNK):
            needed += max(ends[branch] - at - forced, 0)
            ends[parent] = max(ends.get(parent, 0), at + 1)  # the token at the cut shows that the model went on
    return needed


def traces_table(
    rows: pd.DataFrame, index: ShardIndex, problems: Mapping[str, Problem], rules: Mapping[str, Rule], format_: Format
) -> pd.DataFrame:
    keys = ["problem_id", "sample", *CELL]
    if any(any(rule.settings) for rule in rules.values()):
        keys.append(SETTING)
    if not isinstance(rows, pd.DataFrame) or not set(keys) <= set(rows):
        raise InputError(f"rows must be some rows of run.samples, with the columns {', '.join(keys)}.", "rows")
    table = rows.reset_index(drop=True)
    stored = _stored_rows(table[keys], index, problems)

    codes, problem_ids = table["problem_id"].factorize()
    chosen = [problems[problem_id] for problem_id in problem_ids]
    texts = {
        "question": _text_column([problem.question for problem in chosen]).take(codes),
        "answer": _text_column([problem.answer for problem in chosen]).take(codes),
    }
    if any(problem.is_conversation for problem in problems.values()):
        messages = [json.dumps(problem.messages, ensure_ascii=False) for problem in chosen]
        texts["messages"] = _text_column(messages).take(codes)
    texts["thinking"] = _thinking(stored, index, format_)

    for name in table:  # Arrow wants one type for a column, which a dataset's own need not have
        if table[name].dtype == object and infer_dtype(table[name]) != "boolean":
            table[name] = _text_column(table[name].where(table[name].notna(), None).tolist())
    table = table.rename(columns={name: f"problem_{name}" for name in texts})
    place = list(table).index("reply") if "reply" in table else len(table.columns)
    for name, column in reversed(texts.items()):
        table.insert(place, name, column)
    return CellTable.of(table, off_labels(rules))


def _stored_rows(keys: pd.DataFrame, index: ShardIndex, problems: Mapping[str, Problem]) -> pd.DataFrame:
    """The index's row for each row of `keys`."""
    slots = zip(index.rows["record"].tolist(), index.rows["cell"].tolist(), strict=True)
    place_of = {slot: place for place, slot in enumerate(slots)}
    code_of = {cell: code for code, cell in enumerate(index.cells)}
    keys = keys.astype(object)
    places = []
    for problem_id, sample, *values in keys.where(keys.notna(), None).itertuples(index=False, name=None):
        cell = Cell(*values)
        place = place_of.get((index.numbers.get((problem_id, sample)), code_of.get(cell)))
        if place is None or problem_id not in problems:
            raise InputError(f"The run has no {cell} for sample {sample} of problem {problem_id!r}.", "rows")
        places.append(place)
    return index.rows.take(places)


def _thinking(rows: pd.DataFrame, index: ShardIndex, format_: Format) -> Any:
    """Each row's thinking. Samples are read in their stored order, and cells that were not cut share one text."""
    end = rows["total_tokens"] - rows["eos_id"].notna()
    spans = rows[["record", "branch"]].assign(
        close_at=np.minimum(rows["close_at"], end), reply_at=np.minimum(rows["reply_at"], end)
    )
    groups = spans.groupby(list(spans))
    texts, current, paths = [], None, []
    for number, branch, close_at, reply_at in groups.size().index:
        if number != current:
            current, paths = number, [_joined(pieces) for pieces in index.paths(number, "pieces")]
        data, offsets = paths[branch]
        texts.append(thinking_text(data, int(offsets[close_at]), int(offsets[reply_at]), format_))
    index.clear_cache()
    return pd.array(texts, TEXT).take(groups.ngroup().to_numpy())


def _joined(pieces: pa.BinaryArray) -> tuple[bytes, np.ndarray]:
    """The bytes, and each token's offset in them. Arrow already holds both, so no Python object is made for a token."""
    _, offset_buffer, data_buffer = pieces.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(pieces) + 1, 4 * pieces.offset)
    return data_buffer.to_pybytes()[offsets[0] : offsets[-1]], offsets - offsets[0]


def _text_column(values: list[Any]) -> Any:
    """JSON can carry half of a surrogate pair, which Arrow refuses."""
    return pd.array([None if value is None else str(value).encode(errors="replace").decode() for value in values], TEXT)
