"""Matrices in FP8, for a back end that keeps them so.

Such a matrix is an array of bytes, in which each 64 codes of a row are followed by their scale in bfloat16. So its rows
can be reordered and joined like those of any other matrix.
"""

from typing import Any

import numpy as np

from thinklab.engine.config import ModelConfig

GROUP = 64
GROUP_BYTES = GROUP + 2


def can_stay(config: ModelConfig) -> bool:
    """Whether the checkpoint's blocks and widths suit this form and the kernels."""
    if not config.fp8_block or config.clamp:
        return False
    inner = config.mixture.intermediate if config.mixture else 0
    return not any(size % GROUP for size in (config.fp8_block[1], config.hidden, config.intermediate, inner))


def is_fp8(matrix: Any) -> bool:
    return bool(matrix.dtype == np.uint8)


def grouped(codes: np.ndarray, scales: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """`scales` has one value for each block of `rows` x `columns` codes."""
    *outer, height, width = codes.shape
    count = width // GROUP
    groups = np.empty((*outer, height, count, GROUP_BYTES), np.uint8)
    groups[..., :GROUP] = codes.view(np.uint8).reshape(*outer, height, count, GROUP)
    each = scales.astype("bfloat16").repeat(rows, -2)[..., :height, :].repeat(columns // GROUP, -1)[..., :count]
    groups[..., GROUP:] = each.copy()[..., None].view(np.uint8)
    return groups.reshape(*outer, height, -1)


def values(codes: np.ndarray) -> np.ndarray:
    """Looking each byte up is several times faster than converting it."""
    return np.arange(256, dtype=np.uint8).view("float8_e4m3fn").astype(np.float32)[codes.view(np.uint8)]


def unpacked(matrix: Any) -> Any:
    """Any matrix as plain numbers."""
    if not is_fp8(matrix):
        return matrix
    groups = matrix.reshape(len(matrix), -1, GROUP_BYTES)
    scales = groups[..., GROUP:].copy().view("bfloat16").astype(np.float32)
    return (values(groups[..., :GROUP]) * scales).reshape(len(matrix), -1)


def joined(parts: list[Any]) -> Any:
    """One below the other. They stay in FP8 only if the quantiser converted them all."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts if all(map(is_fp8, parts)) else list(map(unpacked, parts)))
