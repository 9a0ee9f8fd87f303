"""Puts FP8 and MXFP4 matrices into the layout of `kernels/packed.cuh`. This works on NumPy's arrays as on CuPy's."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from thinklab.engine import fp8
from thinklab.engine.config import ModelConfig
from thinklab.ops.kernels import ceil_div

_SHRUNK = 32  # the exponent of the kernel's constant
_SPARE_UNITS = 96  # the last tile of a product may reach past the last row


class Packing(IntEnum):
    NONE = 0
    FP8 = 1
    MXFP4 = 2

    @property
    def unit_bytes(self) -> int:
        """Of 16 rows of 64 weights."""
        return (2048, 1024 + 32, 512 + 32)[self]

    @property
    def slices(self) -> int:
        """The units of one row in a stage of the linear kernel. 192 inputs divide gpt-oss's widths."""
        return self + 1

    @property
    def weight_bytes(self) -> float:
        return self.unit_bytes / 1024


class Packed(NamedTuple):
    units: Any
    shape: tuple[int, int]
    packing: Packing


def packings(config: ModelConfig) -> tuple[Packing, Packing]:
    """Of the layers' dense matrices, and of their experts."""
    dense = Packing.FP8 if fp8.can_stay(config) else Packing.NONE
    return dense, Packing.MXFP4 if config.mxfp4_experts else dense


def weight_bytes(config: ModelConfig) -> int:
    (dense, sparse), experts = packings(config), config.expert_parameters
    decoder = dense.weight_bytes * (config.decoder_parameters - experts) + sparse.weight_bytes * experts
    return int(decoder) + 2 * (config.parameters - config.decoder_parameters)


# Below, a row is (unit, lower, lane row), and an input is (slice, sixteen, eight, lane column, odd).
def pack_fp8(matrix: Any) -> Packed:
    rows, slices = len(matrix), matrix.shape[1] // fp8.GROUP_BYTES
    groups = _padded(matrix, 16, 1).reshape(-1, 2, 8, slices, fp8.GROUP_BYTES)
    codes = groups[..., : fp8.GROUP].reshape(-1, 2, 8, slices, 2, 2, 2, 4, 2)  # a lane loads two sixteens at a time
    scales = groups[..., fp8.GROUP :].transpose(3, 0, 2, 1, 4).copy().view(np.uint16) + np.uint16(120 - _SHRUNK << 7)
    units = _units(codes.transpose(3, 0, 4, 2, 7, 5, 6, 8, 1), scales.view(np.uint8), Packing.FP8)
    return Packed(units, (rows, slices * fp8.GROUP), Packing.FP8)


def pack_mxfp4(codes: Any, exponents: Any) -> Packed:
    """Takes the fields of `Mxfp4`."""
    rows, blocks = exponents.shape
    slices = ceil_div(blocks, 2)
    pairs = _padded(codes.reshape(rows, -1), 16, 32).reshape(-1, 2, 8, slices, 4, 2, 4)
    halves = np.stack([_interleaved(pairs & 15), _interleaved(pairs >> 4)], axis=-1).view(np.uint8)
    scales = np.minimum(_padded(exponents, 16, 2), 129 + _SHRUNK) + np.uint8(126 - _SHRUNK)
    scales = scales.reshape(-1, 2, 8, slices, 2).transpose(3, 0, 2, 1, 4)
    units = _units(halves.transpose(2, 0, 1, 4, 3, 5), scales, Packing.MXFP4)
    return Packed(units, (rows, blocks * 32), Packing.MXFP4)


def _interleaved(codes: Any) -> Any:
    """Puts the four codes that differ in (eight, lower) into 16 bits."""
    *shifted, last = (codes[:, lower, ..., eight, :].astype(np.uint16) for eight in (0, 1) for lower in (0, 1))
    half = (last & 12) << 11 | (last & 3) << 10
    for place, code in enumerate(shifted):
        half |= ((code & 8) << 12 | (code & 7) << 6) >> 3 * place
    return half


def _padded(matrix: Any, rows: int, columns: int) -> Any:
    padding = (0, -len(matrix) % rows), (0, -matrix.shape[1] % columns)
    return np.pad(matrix, padding) if np.any(padding) else matrix


def _units(codes: Any, scales: Any, packing: Packing) -> Any:
    count, rows = scales.shape[:2]
    units = np.concatenate([codes.reshape(count, rows, -1), scales.reshape(count, rows, -1)], axis=2)
    steps = _padded(units.reshape(count, -1), packing.slices, 1).reshape(-1, packing.slices, rows, packing.unit_bytes)
    units = steps.swapaxes(1, 2).reshape(-1, packing.unit_bytes)
    return np.concatenate([units, np.zeros_like(units, shape=(_SPARE_UNITS, packing.unit_bytes))])
