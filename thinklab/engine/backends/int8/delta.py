"""Gated DeltaNet, a token at a time.

A head's matrix is stored only where a page begins. A token reads that, and then corrects what it read by the keys and
updates of the page's earlier tokens. So a step reads each matrix once and seldom writes it, and a token's arithmetic
depends on its position alone.
"""

from typing import Any

import numpy as np

from thinklab.engine.backends.host_states import RECENT
from thinklab.engine.backends.int8.rows import dot, rms_norm
from thinklab.engine.backends.int8.simd import exp, kernel
from thinklab.engine.step import PAGE


@kernel
def _convolve(inputs: Any, taps: Any, first: int, out: Any) -> None:
    """The features from `first` on of the last of `inputs`, after the convolution and SiLU."""
    out[:] = 0
    for tap in range(len(taps)):
        x, weight = inputs[tap, first : first + len(out)], taps[tap, first : first + len(out)]
        for i in range(len(out)):
            out[i] += x[i] * weight[i]
    for i in range(len(out)):
        out[i] /= np.float32(1) + exp(-out[i])


@kernel
def _normalise(x: Any, length: float) -> None:
    scale = np.float32(length / np.sqrt(dot(x, x) + 1e-6))
    for i in range(len(x)):
        x[i] *= scale


@kernel
def _read(matrix: Any, earlier: Any, q: Any, k: Any, by_q: Any, by_k: Any) -> None:
    """The products of q and k with the matrix as the `earlier` tokens of its page have left it."""
    size, width = matrix.shape
    by_q[:], by_k[:] = 0, 0
    for r in range(size):
        row, a, b = matrix[r], q[r], k[r]
        for i in range(width):
            by_q[i] += a * row[i]
            by_k[i] += b * row[i]
    for token in range(len(earlier)):
        key, update, decay = earlier[token, :size], earlier[token, size:-1], earlier[token, -1]
        a, b = dot(q, key), dot(k, key)
        for i in range(width):
            by_q[i] = by_q[i] * decay + a * update[i]
            by_k[i] = by_k[i] * decay + b * update[i]


@kernel
def _fold(matrix: Any, page: Any, out: Any) -> None:
    """The matrix after a whole page. `out` may be `matrix`."""
    size, width = matrix.shape
    row = np.empty(width, np.float32)
    for r in range(size):
        for i in range(width):
            row[i] = matrix[r, i]
        for token in range(PAGE):
            key, update, decay = page[token, r], page[token, size:-1], page[token, -1]
            for i in range(width):
                row[i] = row[i] * decay + key * update[i]
        for i in range(width):
            out[r, i] = row[i]


@kernel
def delta_rule(
    heads: Any, inputs: Any, gates: Any, start: int, use: Any, weights: Any, eps: float, states: Any, out: Any
) -> None:
    """`out[token, head]` for these heads of one row. `inputs` are as `LayerStates.extend` gives them."""
    slot, source, source_at, target, target_at, _ = use
    taps, rate, offset, gain = weights
    matrices, updates = states
    _, value_heads, size, width = matrices.shape
    convolved, end = taps.shape[1], start + len(out)
    keys_width = (convolved - value_heads * width) // 2
    q, scratch = np.empty(size, np.float32), np.empty((size, width), np.float32)
    by_q, by_k = np.empty(width, np.float32), np.empty(width, np.float32)
    for head in heads:
        matrix, recent = matrices[source, head], updates[slot, head]
        key_first = head * (keys_width // size) // value_heads * size
        for position in range(source_at, end):
            here = position % RECENT
            page = recent[here - here % PAGE : here + 1]
            if position >= start:
                x = inputs[position - source_at : position - source_at + len(taps)]
                k, update = recent[here, :size], recent[here, size:-1]
                _convolve(x, taps, key_first, q)
                _convolve(x, taps, keys_width + key_first, k)
                _convolve(x, taps, 2 * keys_width + head * width, update)
                _normalise(q, size**-0.5)
                _normalise(k, 1.0)
                strength = np.float32(1 / (1 + np.exp(-x[-1, convolved + head])))
                softplus = np.logaddexp(x[-1, convolved + value_heads + head] + offset[head], np.float32(0))
                recent[here, -1] = decay = np.exp(-rate[head] * softplus)
                _read(matrix, page[:-1], q, k, by_q, by_k)
                overlap = dot(q, k)
                for i in range(width):
                    update[i] = strength * (update[i] - decay * by_k[i])
                    by_q[i] = decay * by_q[i] + overlap * update[i]
                result, gate = out[position - start, head], gates[position - start, head * width :]
                rms_norm(by_q, gain, eps, result)
                for i in range(width):
                    result[i] *= gate[i] / (np.float32(1) + exp(-gate[i]))
            if len(page) == PAGE and (position + 1 == target_at or position + 1 < end):
                folded = matrices[target, head] if position + 1 == target_at else scratch
                _fold(matrix, page, folded)
                matrix = folded
