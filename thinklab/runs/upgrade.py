"""Reads shards that lack `own_reply`, whose rows were graded with no regard to turns that the model made up."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from thinklab.budgets.completion import split_reply
from thinklab.budgets.turns import Turns
from thinklab.datasets.problems import Problem
from thinklab.errors import ThinklabError
from thinklab.grading.base import NO_ANSWER
from thinklab.grading.kinds import AUTO, KINDS, grade_quickly, settled
from thinklab.runs import shards
from thinklab.runs.manifest import Manifest
from thinklab.runs.record import Record, Row, graded_text
from thinklab.runs.settings import Settings

# A run folder holds no chat template, so these stand in for it: how the open models' templates begin a turn.
_HEADERS = [
    ("<|im_start|>assistant", "<|im_start|>"),
    ("<|start_header_id|>assistant", "<|start_header_id|>"),
    ("<｜Assistant｜>", "<｜User｜>"),
    ("<|assistant|>", "<|user|>"),
    ("<|im_assistant|>", "<|im_user|>"),
    ("<|begin_assistant|>", "<|begin_user|>"),
    ("<start_of_turn>model", "<start_of_turn>"),
    ("<|turn>model", "<|turn>"),
    ("<|start|>assistant", "<|start|>"),
    ("<seed:bos>assistant", "<seed:bos>"),
    ("<SPECIAL_11>Assistant", "<SPECIAL_11>"),
    ("]~b]ai", "]~b]"),
    ("[/INST]", "[INST]"),
]
KNOWN_TURNS = Turns(*zip(*_HEADERS, strict=True))
_ANY_HEADER = "|".join(re.escape(header) for pair in _HEADERS for header in pair)


def is_current(shard: pq.ParquetFile) -> bool:
    return shard.schema_arrow.field("cells").type.value_type.get_field_index("own_reply") >= 0


def read_record(shard: pq.ParquetFile, place: int, manifest: Manifest) -> Record:
    """A record as today's code would have stored it."""
    group, offset = shards.group_of(shard.metadata, place)
    record = Record.from_arrow(shard.read_row_group(group).slice(offset, 1).to_pylist()[0], manifest.grader_id)
    if not is_current(shard) and record.problem_id in manifest.problems:
        for row in record.rows.values():
            _upgrade(row, record, manifest.problems[record.problem_id], manifest.settings)
    return record


def places_to_upgrade(shard: pq.ParquetFile, table: pa.Table) -> list[int]:
    """The records of a shard that may hold a made-up turn. `table` has their replies; their tokens are slow to read."""
    if is_current(shard):
        return []
    rows = table["cells"].combine_chunks().flatten()
    # The reply of a row that leaked lacks what came before its last marker.
    suspect = pc.or_(rows.field("leaked"), pc.match_substring_regex(rows.field("reply"), _ANY_HEADER))
    if not pc.any(suspect).as_py():
        return []
    branches = shard.read(["branches.list.element.pieces"], use_threads=False)["branches"].combine_chunks()
    texts = pc.binary_join(branches.flatten().field("pieces"), pa.scalar(b""))
    found = pc.match_substring_regex(texts, _ANY_HEADER)
    return np.unique(pc.list_parent_indices(branches).filter(found)).tolist()


def _upgrade(row: Row, record: Record, problem: Problem, settings: Settings) -> None:
    outcome, model = row.outcome, settings.model
    if not (outcome.leaked or KNOWN_TURNS.pattern.search(outcome.reply)):
        return
    pieces = record.path(row.branch)[1][outcome.close_at : outcome.total_tokens - (outcome.eos_id is not None)]
    own_reply = split_reply(pieces, outcome.reply_at - outcome.close_at, model.format, (), KNOWN_TURNS).own_reply
    row.outcome = outcome._replace(own_reply=own_reply)
    if own_reply in (None, outcome.reply) or row.correct is None:
        return
    text, grader = graded_text(model, row.outcome), settings.grader
    if text is None:
        verdict = NO_ANSWER
    elif grader in (AUTO, *KINDS):
        kind = problem.kind if grader == AUTO else grader
        try:
            verdict = settled(grade_quickly(text, problem.answer, kind, outcome.finish_reason != "stop"))
        except ThinklabError:  # the run must still open, so the row is left ungraded
            row.correct = row.predicted = None
            return
    else:  # the user's own function is not in the folder; `regrade` takes it
        return
    row.correct, row.predicted = verdict.correct, verdict.predicted
