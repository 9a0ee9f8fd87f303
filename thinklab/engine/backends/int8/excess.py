"""Exact products on x86 processors without VNNI.

These add the products of two neighbouring weights in 16 bits, which may saturate if the weights' sum is beyond 128.
That is so in about 1% of the pairs. Their excess is taken from the first weight, and multiplied here.
"""

from typing import Any

import numpy as np

from thinklab.engine.backends.int8.rows import ZERO
from thinklab.engine.backends.int8.simd import LANES, add_bytes, kernel

_LARGEST_PAIR = (2**15 - 1) // 255
_NEAR = 64  # outputs, whose sums stay in the nearest cache


def take(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lessens the weights in place. Returns the output, the pair and the amount of each excess."""
    sums = codes[:, ::2].astype(np.int16) + codes[:, 1::2] - 2 * ZERO
    outputs, pairs = np.divmod(np.flatnonzero(np.abs(sums) > _LARGEST_PAIR), sums.shape[1])
    order = np.lexsort((pairs, outputs // _NEAR))  # additions to one output would wait for each other
    outputs, pairs = outputs[order], pairs[order]
    amounts = sums[outputs, pairs] - np.sign(sums[outputs, pairs]) * _LARGEST_PAIR
    codes[outputs, 2 * pairs] = codes[outputs, 2 * pairs] - amounts
    index = np.promote_types(np.uint16, np.min_scalar_type(max(sums.shape)))
    return outputs.astype(index), pairs.astype(index), amounts.astype(np.int8)


@kernel
def by_pair(codes: Any) -> Any:
    """The first feature of each pair, as `[tile, pair, token]`, so that a vector holds it for a tile of tokens."""
    tiles = np.zeros(((len(codes) + LANES - 1) // LANES, codes.shape[1] // 2, LANES), np.int8)
    for token in range(len(codes)):
        row, tile, lane = codes[token], tiles[token // LANES], token % LANES
        for pair in range(len(tile)):
            tile[pair, lane] = row[2 * pair] - ZERO
    return tiles


@kernel
def add(outputs: Any, pairs: Any, amounts: Any, tiles: Any, sums: Any) -> None:
    """Adds their products to `sums[token, output]`."""
    totals = np.empty((sums.shape[1], LANES), np.int32)
    for index in range(len(tiles)):
        tile, part = tiles[index], sums[index * LANES : (index + 1) * LANES]
        totals.fill(0)
        for i in range(len(outputs)):
            add_bytes(totals, outputs[i] * LANES, tile, pairs[i] * LANES, amounts[i])
        for first in range(0, len(totals), _NEAR):
            near = totals[first : first + _NEAR]
            for lane in range(len(part)):
                target = part[lane, first : first + _NEAR]
                for output in range(len(near)):
                    target[output] += near[output, lane]
