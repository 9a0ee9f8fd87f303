"""Inspect's logs: the samples of a JSON log, or of the zip archive that is an `.eval` file."""

import copy
import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from thinklab.datasets.files.reading import MAX_BYTES
from thinklab.datasets.tables import SourceRow
from thinklab.errors import InputError
from thinklab.logs.formats.base import Format, Row, scores, with_golds
from thinklab.logs.formats.servers import outputs_of
from thinklab.logs.outputs import FAILED, Output

_ZSTANDARD = 93
_HEADERS = {"header.json", "_journal/start.json"}  # a log that is still being written has only the second
_READ = ("id", "epoch", "input", "target", "choices", "messages", "output", "scores", "metadata", "error")


def read_archive(path: Path) -> list[SourceRow] | None:
    """The samples in the order in which Inspect lists them, or None if the file is no `.eval` log."""
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist()}  # of a retried sample, the last
            if _HEADERS.isdisjoint(members):
                return None
            names = [name for name in members if re.fullmatch(r"samples/.+\.json", name)]
            samples = [_resolved(json.loads(_unpack(archive, members[name]))) for name in names]
        samples.sort(key=lambda sample: (sample["epoch"], str(sample["id"]).zfill(20 * isinstance(sample["id"], int))))
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, KeyError, NotImplementedError) as error:
        raise InputError(f"{path.name} is a damaged Inspect log ({error}). Copy or download it again") from None
    return [(f"sample {sample['id']}, epoch {sample['epoch']}", sample) for sample in samples]


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.file_size > MAX_BYTES:
        raise ValueError(f"{member.filename} holds more than {MAX_BYTES // 2**20} MiB")
    if member.compress_type != _ZSTANDARD:
        return archive.read(member)
    import pyarrow as pa

    # zipfile knows this method only from Python 3.14, so it is asked for the bytes as they are stored.
    stored: Any = copy.copy(member)
    stored.compress_type, stored.file_size, stored.CRC = zipfile.ZIP_STORED, member.compress_size, None
    data: bytes = pa.CompressedInputStream(pa.BufferReader(archive.read(stored)), "zstd").read(member.file_size)
    if zlib.crc32(data) != member.CRC:
        raise ValueError(f"{member.filename} has a wrong checksum")
    return data


def _resolved(sample: dict[str, Any]) -> dict[str, Any]:
    """The parts that we read, which leaves out the bulky events, with the texts that were set aside put back."""
    attachments = sample.get("attachments") or {}

    def resolve(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: resolve(each) for name, each in value.items()}
        if isinstance(value, list):
            return list(map(resolve, value))
        is_reference = isinstance(value, str) and value.startswith("attachment://")
        return attachments.get(value.removeprefix("attachment://"), value) if is_reference else value

    return {name: resolve(sample[name]) for name in _READ if name in sample}


def _recognises(row: dict[str, Any]) -> bool:
    return row.keys() >= {"id", "epoch", "input", "target"} and isinstance(row.get("output"), dict)


def _read(row: dict[str, Any]) -> Row:
    sample = _resolved(row)
    given = sample["input"]
    roles = {"id": sample["id"], "question": given if isinstance(given, str) else None, "model": None}
    roles["prompt"] = sample.get("messages") or given
    fields = (sample.get("metadata") or {}) | {"epoch": sample["epoch"]}
    fields |= scores({name: score.get("value") for name, score in (sample.get("scores") or {}).items()})
    fields |= {"choices": sample["choices"]} if sample.get("choices") else {}
    outputs = [Output("", finish=FAILED)] if sample.get("error") else outputs_of(sample["output"])
    return with_golds(Row(fields, roles, outputs), sample["target"])


INSPECT = Format("Inspect", _recognises, _read)
