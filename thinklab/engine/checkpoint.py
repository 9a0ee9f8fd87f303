"""Reads the tensors of a model's safetensors files."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from thinklab.chat.files import ModelFiles
from thinklab.engine import fp8
from thinklab.engine.config import ModelConfig, Unsupported
from thinklab.engine.mxfp4 import SUFFIXES
from thinklab.errors import InputError
from thinklab.ops.kernels import ceil_div

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E8M0": "float8_e8m0fnu"}
_FP8 = {"F8_E4M3": "float8_e4m3fn"}
_PACKED = {"U8": "uint8"}


class _Entry(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: list[int]


class Checkpoint:
    """`fingerprint` hashes the tensors that have been read, as they are stored."""

    def __init__(self, files: ModelFiles, config: ModelConfig, *, keeps_fp8: bool = False) -> None:
        """FP8 weights come scaled, as float32, or with `keeps_fp8` in the form of `fp8.py` where they can."""
        # It teaches NumPy the narrow floats' names, and is too slow to import for every user.
        import ml_dtypes  # noqa: F401

        self._name, self._fp8_block = files.name, config.fp8_block
        self._keeps_fp8 = keeps_fp8 and fp8.can_stay(config)
        # Quantisers differ in what they convert and how they store it, and transformers may know this one.
        self._unexpected = Unsupported if config.fp8_block or config.mxfp4_experts else InputError
        self._hash = xxhash.xxh3_128()
        self._entries: dict[str, _Entry] = {}
        for path in files.weight_paths():
            try:
                safe_open(path, framework="numpy")  # it checks the header, but cannot give FP8 to NumPy
            except SafetensorError as error:
                raise InputError(
                    f"{path.name} of {files.name} is cut off or damaged ({error}): fetch it again"
                ) from None
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                for name, entry in header.items():
                    offset = file.tell() + entry["data_offsets"][0]
                    self._entries[name] = _Entry(path, offset, entry["dtype"], entry["shape"])

    @property
    def fingerprint(self) -> str:
        return self._hash.hexdigest()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str, *shape: int) -> np.ndarray:
        if self._fp8_block and name in self and self._entries[name].dtype in _FP8:
            return self._read_fp8(name, shape, *self._fp8_block)
        return self._read(name, shape, _PACKED if name.endswith(SUFFIXES) else _FLOATS)

    def _read_fp8(self, name: str, shape: tuple[int, ...], rows: int, columns: int) -> np.ndarray:
        *experts, height, width = shape
        codes = self._read(name, shape, _FP8)
        scales = self._read(f"{name}_scale_inv", (*experts, ceil_div(height, rows), ceil_div(width, columns)), _FLOATS)
        if self._keeps_fp8 and width % fp8.GROUP == 0:
            return fp8.grouped(codes, scales, rows, columns)
        weights = fp8.values(codes)
        across = scales.astype(np.float32).repeat(columns, axis=-1)[..., :width]
        for band, first in enumerate(range(0, height, rows)):
            weights[..., first : first + rows, :] *= across[..., band : band + 1, :]
        return weights

    def _read(self, name: str, shape: tuple[int, ...], dtypes: dict[str, Any]) -> np.ndarray:
        if (entry := self._entries.get(name)) is None:
            raise self._unexpected(f"the checkpoint of {self._name} lacks the tensor {name}")
        if entry.dtype not in dtypes:
            raise self._unexpected(f"{self._name} is quantised ({name} is {entry.dtype}): load its unquantised form")
        if tuple(entry.shape) != shape:
            raise self._unexpected(f"{name} of {self._name} has shape {entry.shape}; config.json says {list(shape)}")
        tensor = np.fromfile(entry.path, dtypes[entry.dtype], math.prod(shape), offset=entry.offset)
        self._hash.update(tensor.view(np.uint8).data)
        return tensor.reshape(shape)
