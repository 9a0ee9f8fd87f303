"""Cuts a step's attention into blocks. This runs on the host, outside the graph."""

from bisect import bisect_left

import numpy as np

from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE, Step
from thinklab.ops.kernels import ceil_div

_PREFILL_QUERIES = 64  # of one block, as in the kernel
_BLOCKS_AT_ONCE = 3  # on one multiprocessor, as the decode kernel's registers allow
_FEWEST_PAGES = 4  # of a split: one for each warp
DECODE_FIELDS = 4


def prefill_capacity(rows: int, tokens: int, config: ModelConfig) -> int:
    return rows + tokens * (config.heads // config.kv_heads) // _PREFILL_QUERIES


def decode_capacity(rows: int, config: ModelConfig, multiprocessors: int) -> int:
    """Splits that fill whole waves of blocks on the card: about two for each row or more, to even out their lengths."""
    wave = _BLOCKS_AT_ONCE * multiprocessors
    return ceil_div(2 * rows * config.kv_heads, wave) * wave // config.kv_heads


def plan_prefill(step: Step, config: ModelConfig) -> np.ndarray:
    """(request, first query) of each block, those with the most keys first."""
    queries = step.seq_lens_encoder * (config.heads // config.kv_heads)
    rows, tiles = _number(-(-queries // _PREFILL_QUERIES))
    first_query = tiles * _PREFILL_QUERIES
    order = np.argsort(-(step.starts[rows] + first_query * config.kv_heads // config.heads), kind="stable")
    return np.stack([rows, first_query], axis=1)[order]


def plan_decode(step: Step, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The kernel's `Work` for each block, and each request's first place among the partial results and its splits.

    All splits of a step have one size: the smallest that makes no more than `capacity` of them.
    """
    pages = np.where(step.prefill, 0, -(-(step.starts + step.lengths) // PAGE))
    sizes = range(_FEWEST_PAGES, max(int(pages.max()), _FEWEST_PAGES) + 1)
    size = sizes[bisect_left(sizes, True, key=lambda size: (-(-pages // size)).sum() <= capacity)]
    splits = -(-pages // size)
    rows, split = _number(splits)
    first = split * size
    end = np.where(split == splits[rows] - 1, np.iinfo(np.int32).max, first + size)
    work = np.stack([rows, first, end, np.where(splits[rows] > 1, np.arange(len(rows)), -1)], axis=1)
    # Requests may share no more than a system prompt, so a later page settles which of them are really akin.
    middle = np.minimum(first + 7, pages[rows] - 1)
    order = np.lexsort((step.page_table[rows, middle], step.page_table[rows, first]))
    return work[order], np.stack([np.cumsum(splits) - splits, splits], axis=1)


def _number(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index as often as its count, and beside it 0, 1, 2..."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
