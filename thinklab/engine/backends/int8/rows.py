"""Kernels that work along one row of activations or weights."""

from typing import Any

import numba
import numpy as np

from thinklab.engine.backends.int8.simd import exp, kernel

ROTATED = 64  # features that are mixed with each other; rows are padded to a multiple of it
ZERO = 128  # the byte that stands for 0


@numba.njit(fastmath={"reassoc"}, cache=True)  # the order of the sum depends on the length alone
def dot(a: Any, b: Any) -> Any:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@kernel
def rms_norm(x: Any, gain: Any, eps: float, out: Any) -> None:
    scale = np.float32(1 / np.sqrt(dot(x, x) / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * gain[i]


@kernel
def _hadamard(row: Any) -> None:
    """Mixes each 64 features, without normalising. They lie a 64th of the row apart, so that the loops are long."""
    span = len(row)
    while span > len(row) // ROTATED:
        quarter = span // 4
        for start in range(0, len(row), span):
            a, b = row[start : start + quarter], row[start + quarter : start + 2 * quarter]
            c, d = row[start + 2 * quarter : start + 3 * quarter], row[start + 3 * quarter : start + span]
            for i in range(quarter):
                p, q, r, s = a[i] + b[i], a[i] - b[i], c[i] + d[i], c[i] - d[i]
                a[i], b[i], c[i], d[i] = p + r, q + s, p - r, q - s
        span = quarter


@kernel
def quantise(x: Any, gain: Any, eps: float, codes: Any, scales: Any) -> None:
    """Each row of `x` as bytes and a scale, after an RMS norm unless `gain` is empty.

    A few features of a trained model are far larger than the rest, and would leave those no bits. A Hadamard rotation
    spreads them out, and changes no product, since weights and activations get the same one.
    """
    row, width = np.empty(codes.shape[1], np.float32), x.shape[1]
    bits = row.view(np.int32)
    for index in range(len(x)):
        source, target = x[index], codes[index]
        if len(gain):
            rms_norm(source, gain, eps, row)
        else:
            for i in range(width):
                row[i] = source[i]
        row[width:] = 0
        _hadamard(row)
        top = np.int32(0)
        for i in range(len(row)):  # as integers, a NaN is the largest, and so reaches the logits through the scale
            top = max(top, np.int32(bits[i] & 0x7FFFFFFF))
        peak = max(np.int32(top).view(np.float32), np.float32(1e-30))
        scales[index] = peak / np.float32(127 * np.sqrt(ROTATED))
        factor = np.float32(127) / peak
        for i in range(len(row)):
            target[i] = np.uint8(np.int32(row[i] * factor + np.float32(ZERO + 0.5)))


@kernel
def add_scaled(sums: Any, row_scales: Any, column_scales: Any, out: Any, first: int, replace: bool) -> None:
    """Turns integer products into floats, and adds them to the columns of `out` from `first` on, or replaces those."""
    for index in range(len(sums)):
        source, target, scale = sums[index], out[index, first : first + sums.shape[1]], row_scales[index]
        for i in range(len(source)):
            target[i] = np.float32(source[i]) * scale * column_scales[i] + (np.float32(0) if replace else target[i])


@kernel
def swiglu(gate_up: Any, out: Any) -> None:
    width = out.shape[1]
    for index in range(len(out)):
        gate, up, target = gate_up[index, :width], gate_up[index, width:], out[index]
        for i in range(width):
            target[i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]


@kernel
def gate(x: Any, gates: Any) -> None:
    for index in range(len(x)):
        for i in range(x.shape[1]):
            x[index, i] /= np.float32(1) + exp(-gates[index, i])


@kernel
def transposed(codes: Any) -> Any:
    """`codes.T` in signed bytes, a strip at a time. NumPy takes several times as long over it."""
    out = np.empty(codes.T.shape, np.uint8)
    for first in range(0, len(codes), 8):
        strip = codes[first : first + 8]
        for column in range(len(out)):
            target = out[column, first : first + 8]
            for i in range(len(strip)):
                target[i] = strip[i, column] - ZERO
    return out
