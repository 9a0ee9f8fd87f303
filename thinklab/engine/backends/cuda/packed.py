"""Puts FP8 and MXFP4 matrices into the layout of `kernels/packed.cuh`. This works on NumPy's arrays as on CuPy's."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from thinklab.engine import fp8
from thinklab.engine.config import ModelConfig
from thinklab.ops.kernels import ceil_div

_SHRUNK = 32  # the exponent of the kernel's constant
_SPARE_UNITS = 32  # the last tile of a product may reach past the last row


class Packing(IntEnum):
    NONE = 0
    FP8 = 1
    MXFP4 = 2

    @property
    def unit_bytes(self) -> int:
        """Of 16 rows of 64 weights."""
        return (2048, 1024 + 32, 512 + 32)[self]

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


# Below, a row is (unit, lower, lane row), and an input is (step, sixteen, eight, lane column, odd).
def pack_fp8(matrix: Any) -> Packed:
    rows, steps = len(matrix), matrix.shape[1] // fp8.GROUP_BYTES
    groups = _padded(matrix, 16, 1).reshape(-1, 2, 8, steps, fp8.GROUP_BYTES)
    codes = groups[..., : fp8.GROUP].reshape(-1, 2, 8, steps, 2, 2, 2, 4, 2)  # a lane loads two sixteens at a time
    scales = groups[..., fp8.GROUP :].transpose(3, 0, 2, 1, 4).copy().view(np.uint16) + np.uint16(120 - _SHRUNK << 7)
    units = _units(codes.transpose(3, 0, 4, 2, 7, 5, 6, 8, 1), scales.view(np.uint8))
    return Packed(units, (rows, steps * fp8.GROUP), Packing.FP8)


def pack_mxfp4(codes: Any, exponents: Any) -> Packed:
    """Takes the fields of `Mxfp4`."""
    rows, blocks = exponents.shape
    steps = ceil_div(blocks, 2)
    pairs = _padded(codes.reshape(rows, -1), 16, 32).reshape(-1, 2, 8, steps, 4, 2, 4)
    upper, lower = pairs[:, 0], pairs[:, 1]  # a byte now has two neighbouring inputs, and will have two rows
    both = np.stack([upper & 15 | lower << 4, upper >> 4 | lower & 240], axis=-1)
    scales = np.minimum(_padded(exponents, 16, 2), 129 + _SHRUNK) + np.uint8(126 - _SHRUNK)
    units = _units(both.transpose(2, 0, 1, 5, 3, 6, 4), scales.reshape(-1, 2, 8, steps, 2).transpose(3, 0, 2, 4, 1))
    return Packed(units, (rows, blocks * 32), Packing.MXFP4)


def _padded(matrix: Any, rows: int, columns: int) -> Any:
    padding = (0, -len(matrix) % rows), (0, -matrix.shape[1] % columns)
    return np.pad(matrix, padding) if np.any(padding) else matrix


def _units(codes: Any, scales: Any) -> Any:
    scales = scales.reshape(-1, 32)
    units = np.concatenate([codes.reshape(len(scales), -1), scales], axis=1)
    return np.concatenate([units, np.zeros_like(units, shape=(_SPARE_UNITS, units.shape[1]))])
