"""All that opens or continues a folder of format 1 or 2. Opening one changes no file.

| An older folder                                     | What happens                                     |
| --------------------------------------------------- | ------------------------------------------------ |
| lacks columns in its shards                         | `with_current_columns` adds them                 |
| was graded with no regard to made-up chat turns     | `read_part` and `read_columns` correct the rows  |
| does not say which outputs looped                   | `upgrade_record` and `loops_of` work it out      |
| knows its injected sequence only as token ids       | `_with_injected` spells it out                   |
| names its server's API only in its note             | `_with_observed` records that as a fact          |
| lacks settings, or read the model's switch wrongly  | `continue_settings` adds them, or refuses        |
| does not say which grader gave its verdicts         | `has_unstamped_verdicts`                         |
| does not say which server it was made on            | `refuse_unknown_server`                          |
"""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from thinklab.core.completion import split_reply, to_text
from thinklab.core.credentials import without_credentials
from thinklab.core.loops import SHORTEST, has_loop
from thinklab.core.problem import Problem
from thinklab.core.thinking_format import Format, Turns
from thinklab.errors import InputError, ThinklabError
from thinklab.grading.base import NO_ANSWER
from thinklab.grading.kinds import AUTO, KINDS, grade_quickly, settled
from thinklab.models.opening import Opening
from thinklab.models.prompts import Chat
from thinklab.notes import Note
from thinklab.rules.base import Rule
from thinklab.runs.manifest import Manifest
from thinklab.runs.record import Record, Row, response_to_grade
from thinklab.runs.settings import RunSettings
from thinklab.runs.shards import SCHEMA, decode_part, encode_part, group_of

# Every new run stores this. A run without it knew no switch for the thinking but `enable_thinking`.
CURRENT_READING = {"format_reading": 2}

# The columns and fields that were added after the first release, with the value that they have in older shards.
_ADDED = dict.fromkeys(
    ["follows", "graded_by", "verdicts", "probes", "scores", "own_reply", "setting", "looped", "prompt_tokens"]
) | {"start": 0, "bias": 0, "pushed": False, "probe_tokens": 0, "partial_credit": 0.0}

_BASIC_API = (
    "this server takes no top_k, so none is applied",
    "Ollama takes top_k, min_p and repeat_penalty from its Modelfile",
)

# A run folder holds no chat template, so these stand in for it: how open models begin the assistant's turn and others.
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


# Shards


def with_current_columns(table: pa.Table, schema: pa.Schema = SCHEMA) -> pa.Table:
    """`table` with exactly the columns and fields of `schema`. A `KeyError` shows that it is no shard."""
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    return pa.table(_with_fields(columns, schema, len(table)), schema=schema)


def _with_fields(arrays: dict[str, pa.Array], fields: Iterable[pa.Field], length: int) -> list[pa.Array]:
    return [
        _with_type(arrays[field.name], field.type)
        if field.name in arrays
        else pa.repeat(pa.scalar(_ADDED[field.name], field.type), length)
        for field in fields
    ]


def _with_type(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    if array.type == wanted:
        return array
    if pa.types.is_list(wanted) and pa.types.is_list(array.type):
        return pa.ListArray.from_arrays(array.offsets, _with_type(array.values, wanted.value_type))
    if pa.types.is_struct(wanted) and pa.types.is_struct(array.type):
        children = {field.name: array.field(field.name) for field in array.type}
        return pa.StructArray.from_arrays(_with_fields(children, wanted, len(array)), fields=list(wanted))
    return array.cast(wanted)


def read_part(shard: pq.ParquetFile, row: int, manifest: Manifest) -> Record:
    """One row of a shard, as it would be stored today."""
    group, offset = group_of(shard.metadata, row)
    [stored] = with_current_columns(shard.read_row_group(group)).slice(offset, 1).to_pylist()
    part = decode_part(stored, manifest.grader_id)
    if _ignores_turns(shard) and part.problem_id in manifest.problems:
        for cell_row in part.rows.values():
            _discount_turns(cell_row, part, manifest.problems[part.problem_id], manifest.settings)
    return part


def read_columns(shard: pq.ParquetFile, paths: list[str], schema: pa.Schema, manifest: Manifest) -> pa.Table:
    """Some columns of a shard, as they would be stored today. `corrected` counts a part's verdicts that changed."""
    table = with_current_columns(shard.read(paths, use_threads=False), schema)
    suspects = _parts_with_turns(shard, table) if _ignores_turns(shard) else []
    if not suspects:
        return table
    parts, corrected = table.to_pylist(), np.zeros(len(table), np.int64)
    for row in suspects:
        stored = parts[row]
        parts[row] = encode_part(read_part(shard, row, manifest), stored["follows"], stored["graded_by"])
        cells = zip(stored["cells"], parts[row]["cells"], strict=True)
        corrected[row] = sum(new["correct"] not in (None, old["correct"]) for old, new in cells)
    return pa.Table.from_pylist(parts, schema).append_column("corrected", [corrected])


def notes_on(parts: pa.Table, counted: np.ndarray) -> list[Note]:
    """What must be said of the `counted` ones among these results of `read_columns`."""
    rows = pc.sum(parts["corrected"].take(counted)).as_py() if "corrected" in parts.column_names else 0
    if not rows:
        return []
    text = (
        f"The stored verdict of {rows:,} {'row' if rows == 1 else 'rows'} is corrected: the model had made up a turn "
        "for the user, and an answer in such a turn does not count."
    )
    return [Note("verdicts_corrected", text)]


def _ignores_turns(shard: pq.ParquetFile) -> bool:
    return shard.schema_arrow.field("cells").type.value_type.get_field_index("own_reply") < 0


def _parts_with_turns(shard: pq.ParquetFile, table: pa.Table) -> list[int]:
    """The rows of a shard that may hold a made-up turn. Tokens are slow to read, so the replies are tried first."""
    cells = table["cells"].combine_chunks().flatten()
    if cells.type.get_field_index("reply") < 0:  # the reader wants neither replies nor their verdicts
        return []
    # The reply of a row that leaked lacks what came before its last marker.
    suspect = pc.or_(cells.field("leaked"), pc.match_substring_regex(cells.field("reply"), _ANY_HEADER))
    if not pc.any(suspect).as_py():
        return []
    branches = shard.read(["branches.list.element.pieces"], use_threads=False)["branches"].combine_chunks()
    texts = pc.binary_join(branches.flatten().field("pieces"), pa.scalar(b""))
    return np.unique(pc.list_parent_indices(branches).filter(pc.match_substring_regex(texts, _ANY_HEADER))).tolist()


def _discount_turns(row: Row, record: Record, problem: Problem, settings: RunSettings) -> None:
    """Gives a row its `own_reply`, and grades that in place of the whole reply."""
    outcome, format_ = row.outcome, settings.model.format
    if not (outcome.leaked or KNOWN_TURNS.pattern.search(outcome.reply)):
        return
    pieces = record.path(row.branch)[1][outcome.close_at : outcome.total_tokens - (outcome.eos_id is not None)]
    own_reply = split_reply(pieces, outcome.reply_at - outcome.close_at, format_, (), KNOWN_TURNS).own_reply
    row.outcome = outcome._replace(own_reply=own_reply)
    if own_reply is None or own_reply == outcome.reply or row.correct is None:
        return
    text, truncated = response_to_grade(format_, own_reply, outcome.finish_reason, outcome.reopened)
    if not text:
        row.correct, row.predicted = NO_ANSWER.correct, NO_ANSWER.predicted
    elif settings.grader in (AUTO, *KINDS):  # a user's function is not in the folder, so its verdict stays
        kind = problem.kind if settings.grader == AUTO else settings.grader
        try:
            grade = settled(grade_quickly(text, problem.answer, kind, truncated, problem.question))
            row.correct, row.predicted = grade.correct, grade.predicted
        except ThinklabError:  # the run must still open, so the row is left ungraded
            row.correct = row.predicted = None


def upgrade_record(record: Record) -> Record:
    """Completes a whole sample."""
    if record.logged:
        record.logged = without_credentials(record.logged)
    for row in record.rows.values():
        outcome = row.outcome
        if outcome.looped is None:
            tokens = record.path(row.branch)[0][: outcome.total_tokens - (outcome.eos_id is not None)]
            row.outcome = outcome._replace(looped=has_loop(tokens, outcome.close_at, outcome.reply_at))
    return record


def loops_of(rows: pd.DataFrame, paths_of: Callable[[int, str], Sequence[pa.Array]]) -> np.ndarray:
    """The `looped` column of an index's rows, with no gaps. `paths_of` is that index's `paths`."""
    looped = rows["looped"].to_numpy(bool, na_value=False)
    unknown = rows[rows["looped"].isna() & (rows["total_tokens"] >= SHORTEST)]
    ends = unknown["total_tokens"] - unknown["eos_id"].notna()
    places = unknown[["branch", "close_at", "reply_at"]].assign(end=ends).to_numpy()
    for sample, positions in unknown.groupby("record").indices.items():
        paths = [path.to_numpy() for path in paths_of(sample, "tokens")]
        looped[unknown.index[positions]] = [
            has_loop(paths[branch][:end], close_at, reply_at)
            for branch, close_at, reply_at, end in places[positions].tolist()
        ]
    return looped


# Settings


def settings_to_read(
    settings: RunSettings, rules: Iterable[Rule], cut_under: Callable[[list[str]], Iterable[Record]]
) -> RunSettings:
    """For a reader, who has no tokenizer. `cut_under` gives some samples that the rules with these labels have cut."""
    ids = settings.model.injected_ids

    def spell(labels: list[str]) -> str | None:
        if settings.opening and not settings.opening["sequence"] and len(ids) == 1:
            return settings.model.think_end  # known without reading a fork
        for record in cut_under(labels):
            for fork in record.branches:
                if fork.tokens[: fork.forced] == ids:
                    return to_text(b"".join(fork.pieces[: fork.forced]))
        return settings.opening.get("sequence") if len(ids) > 1 else None

    return _with_observed(_with_injected(settings, rules, spell))


def _with_observed(settings: RunSettings) -> RunSettings:
    """An older run says only in its note that its server refused the extra sampling fields."""
    if "basic_api" in settings.observed or not any(sentence in (settings.note or "") for sentence in _BASIC_API):
        return settings
    return settings.updated(observed=[*settings.observed, "basic_api"])


def _with_injected(
    settings: RunSettings, rules: Iterable[Rule], spell: Callable[[list[str]], str | None]
) -> RunSettings:
    """An older run has only the ids of its `think_truncate_prompt`. `spell` gives what some rules injected, as text."""
    labels = [rule.label for rule in rules if rule.injects_models_sequence and rule.label not in settings.injected]
    text = spell(labels) if labels and settings.model.injected_ids else None
    if not text or text == settings.model.think_end:
        return settings
    return settings.updated(injected=dict.fromkeys(labels, text) | dict(settings.injected))


def continue_settings(
    folder: Path, stored: Manifest, call: RunSettings, rules: Iterable[Rule], chat: Chat | None
) -> RunSettings:
    """A stored run's settings, with those that it lacks taken from the `call` that continues it, with these `rules`."""
    settings = _with_observed(stored.settings)
    if chat is not None:
        sequence = chat.vocabulary.decode(settings.model.injected_ids)
        settings = _with_injected(settings, [*stored.rules.values(), *rules], lambda _: sequence)
    lacking = [name for name in ("opening", "unapplied_sampling") if name not in settings.json]
    if not CURRENT_READING.keys() <= settings.json.keys():
        if chat is not None and _switches_otherwise(stored, call, chat):
            raise InputError(
                f"{folder} was made before thinklab knew how this model turns its thinking on and off. It still opens, "
                "but new rows would not belong with its own. Give another out=",
                "out",
            )
        lacking += ["opening", *CURRENT_READING]
    return settings.updated(**{name: call.json[name] for name in lacking})


def _switches_otherwise(stored: Manifest, call: RunSettings, chat: Chat) -> bool:
    """Whether today's prompts would differ from those that were made with `enable_thinking` alone."""
    if chat.markers is None:
        return False
    if chat.switch.cue:
        return True
    opening = Opening(**call.opening)
    other_block = opening.off_suffix and chat.markers.format.padding != Format.padding
    has_off = not all(rule.thinks for rule in stored.rules.values())
    return has_off and bool(opening.off_arguments or opening.off_word or other_block)


def refuse_unknown_server(folder: Path, stored: RunSettings, address: str | None) -> None:
    """For a call without `out=`, which must neither take another server's run nor pay for its own again."""
    if stored.model.address is None and address is not None:
        raise InputError(
            f"{folder} holds a run with these settings, but does not record that it was made on {address}. "
            f"If it was, give out={str(folder)!r} to continue it. If not, give another out=",
            "out",
        )


def has_unstamped_verdicts(stored: Manifest, grader: str) -> bool:
    """Format 1 names its grader but not the values that it read, so a sweep grades all its rows again.

    A call that fails to do so, and adds no row, puts `grading` back to None: the old verdicts are better than none.
    """
    return bool(stored.orders) and stored.grading is None and stored.settings.grader == grader
