"""Attention straight over bfloat16 pages, with no gathered copy of them.

A word of the cache holds the two features that RoPE turns together: i and i + head_dim / 2. A page's keys are stored
as `[pair, token]` and its values as `[token, pair]`, so that one vector holds a run of keys or of one value's pairs.
Four query heads that share a KV head are served by each load.
"""

from typing import Any

import numba
import numpy as np

from thinklab.engine.backends.int8.rows import rms_norm
from thinklab.engine.backends.int8.simd import (
    LANES,
    add,
    broadcast,
    exp,
    kernel,
    largest,
    load,
    load_pairs,
    multiply_add,
    prefetch,
    store,
    zeros,
)
from thinklab.engine.step import PAGE

assert PAGE % LANES == 0
_TILE = 4  # query heads at a time


def empty_cache(pages: int, kv_heads: int, head_dim: int) -> tuple[np.ndarray, np.ndarray]:
    """One layer's keys and values. They take memory only as pages come into use."""
    pairs = head_dim // 2
    keys = np.zeros((pages, kv_heads, pairs, PAGE), np.uint32)
    return keys, np.zeros((pages, kv_heads, PAGE, pairs + -pairs % LANES), np.uint32)


@numba.njit(inline="always")
def _bfloat16(x: Any) -> Any:
    bits = np.float32(x).view(np.uint32)
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to the nearest, and ties to even


@kernel
def rope_and_cache(
    qkv: Any, cos: Any, sin: Any, pages: Any, positions: Any, q_gain: Any, k_gain: Any, eps: float, cache: Any
) -> None:
    """`qkv` is `[tokens, heads, head_dim]`, and its queries are rotated in place. An empty gain means no norm."""
    keys, values = cache
    kv_heads, pairs = keys.shape[1], keys.shape[2]
    heads = qkv.shape[1] - 2 * kv_heads
    for token in range(len(qkv)):
        c, s = cos[token], sin[token]
        for head in range(heads + kv_heads):
            x = qkv[token, head]
            if len(q_gain):
                rms_norm(x, q_gain if head < heads else k_gain, eps, x)
            low, high = x[:pairs], x[pairs:]
            for i in range(pairs):
                low[i], high[i] = low[i] * c[i] - high[i] * s[i], high[i] * c[i] + low[i] * s[i]
        page, slot = pages[token], positions[token] % PAGE
        for head in range(kv_heads):
            k, v = qkv[token, heads + head], qkv[token, heads + kv_heads + head]
            for i in range(pairs):
                keys[page, head, i, slot] = _bfloat16(k[i]) | _bfloat16(k[pairs + i]) << 16
                values[page, head, slot, i] = _bfloat16(v[i]) | _bfloat16(v[pairs + i]) << 16


@kernel
def _score(q: Any, keys: Any, slabs: Any, scores: Any) -> None:
    """`scores[head, token]` for whole pages. A slab is one KV head's part of a page."""
    pairs, size, room = keys.shape[2], q.shape[1], scores.shape[1]
    for token in range(0, len(slabs) * PAGE, LANES):
        page, slot = divmod(token, PAGE)
        here, ahead = slabs[page] * pairs * PAGE + slot, slabs[min(page + 1, len(slabs) - 1)] * pairs * PAGE
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zeros()
        for i in range(pairs):
            prefetch(keys, ahead + slot * pairs + i * LANES)  # the processor cannot guess where the next page lies
            low, high = load_pairs(keys, here + i * PAGE)
            a0 = multiply_add(broadcast(q, i), low, a0)
            a1 = multiply_add(broadcast(q, size + i), low, a1)
            a2 = multiply_add(broadcast(q, 2 * size + i), low, a2)
            a3 = multiply_add(broadcast(q, 3 * size + i), low, a3)
            b0 = multiply_add(broadcast(q, pairs + i), high, b0)
            b1 = multiply_add(broadcast(q, size + pairs + i), high, b1)
            b2 = multiply_add(broadcast(q, 2 * size + pairs + i), high, b2)
            b3 = multiply_add(broadcast(q, 3 * size + pairs + i), high, b3)
        store(scores, token, add(a0, b0))
        store(scores, room + token, add(a1, b1))
        store(scores, 2 * room + token, add(a2, b2))
        store(scores, 3 * room + token, add(a3, b3))


@kernel
def _exponentiate(scores: Any, length: int, lanes: Any) -> Any:
    """Softmax's numerators for the first `length` scores of whole pages. Returns their sum."""
    scores[length:] = -np.inf
    top = load(scores, 0)
    for start in range(LANES, len(scores), LANES):
        top = largest(load(scores, start), top)
    store(lanes, 0, top)
    peak = lanes[:LANES].max()
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - peak)
    for slot in range(0, PAGE, LANES):  # in the same order for any width of the vectors
        total = zeros()
        for start in range(slot, len(scores), PAGE):
            total = add(load(scores, start), total)
        store(lanes, slot, total)
    return lanes.sum()


@kernel
def _weigh(weights: Any, values: Any, slabs: Any, length: int, sums: Any) -> None:
    """`sums[head, half, pair]` of the first `length` tokens' values."""
    width, room = values.shape[3], weights.shape[1]
    sums[:] = 0
    for page in range(len(slabs)):
        here, ahead = slabs[page] * PAGE * width, slabs[min(page + 1, len(slabs) - 1)] * PAGE * width
        for at in range(0, width, LANES):
            a0, b0 = load(sums, at), load(sums, width + at)
            a1, b1 = load(sums, 2 * width + at), load(sums, 3 * width + at)
            a2, b2 = load(sums, 4 * width + at), load(sums, 5 * width + at)
            a3, b3 = load(sums, 6 * width + at), load(sums, 7 * width + at)
            for slot in range(min(PAGE, length - page * PAGE)):
                prefetch(values, ahead + at * PAGE + slot * LANES)
                low, high = load_pairs(values, here + slot * width + at)
                token = page * PAGE + slot
                w0, w1 = broadcast(weights, token), broadcast(weights, room + token)
                w2, w3 = broadcast(weights, 2 * room + token), broadcast(weights, 3 * room + token)
                a0, b0 = multiply_add(w0, low, a0), multiply_add(w0, high, b0)
                a1, b1 = multiply_add(w1, low, a1), multiply_add(w1, high, b1)
                a2, b2 = multiply_add(w2, low, a2), multiply_add(w2, high, b2)
                a3, b3 = multiply_add(w3, low, a3), multiply_add(w3, high, b3)
            for part, vector in enumerate((a0, b0, a1, b1, a2, b2, a3, b3)):
                store(sums, part * width + at, vector)


@kernel
def attend(tokens: Any, kv_head: int, qkv: Any, cache: Any, table: Any, rows: Any, positions: Any, out: Any) -> None:
    """`out[token, head]` for these tokens, and for the query heads of one KV head."""
    keys, values = cache
    kv_heads, pairs, size = keys.shape[1], keys.shape[2], out.shape[2]
    group = out.shape[1] // kv_heads
    q, sums = np.zeros((_TILE, size), np.float32), np.empty((_TILE, 2, values.shape[3]), np.float32)
    scores, lanes = np.empty((_TILE, table.shape[1] * PAGE), np.float32), np.empty(PAGE, np.float32)
    totals, scale = np.empty(_TILE, np.float32), np.float32(size**-0.5)
    for token in tokens:
        length = positions[token] + 1
        slabs = table[rows[token], : (length + PAGE - 1) // PAGE].astype(np.intp) * kv_heads + kv_head
        for first in range(kv_head * group, (kv_head + 1) * group, _TILE):
            count = min(_TILE, (kv_head + 1) * group - first)
            q[count:] = 0
            for head in range(count):
                for i in range(size):
                    q[head, i] = qkv[token, first + head, i] * scale
            _score(q, keys, slabs, scores)
            for head in range(count):
                totals[head] = _exponentiate(scores[head, : len(slabs) * PAGE], length, lanes)
            _weigh(scores, values, slabs, length, sums)
            for head in range(count):
                for half in range(2):
                    for i in range(pairs):
                        out[token, first + head, half * pairs + i] = sums[head, half, i] / totals[head]
