"""Cuts a step's attention into blocks. This runs on the host, outside the graph."""

import numpy as np

from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE, Step
from thinklab.ops.kernels import ceil_div

_PREFILL_QUERIES = 64  # of one block, as in the kernel
_DECODE_BLOCKS = 2048  # enough for the last wave of blocks to matter little
_FEWEST_BLOCKS = 64  # with more, a small step loses more in merging than it gains
_MOST_SPLITS = 32
DECODE_FIELDS = 8  # six numbers, padded for alignment


def prefill_capacity(rows: int, tokens: int, config: ModelConfig) -> int:
    return rows + tokens * (config.heads // config.kv_heads) // _PREFILL_QUERIES


def decode_capacity(rows: int, config: ModelConfig) -> int:
    return min(rows * _MOST_SPLITS, rows + ceil_div(_DECODE_BLOCKS, config.kv_heads))


def plan_prefill(step: Step, config: ModelConfig) -> np.ndarray:
    """(request, first query) of each block, those with the most keys first."""
    queries = step.seq_lens_encoder * (config.heads // config.kv_heads)
    rows, tiles = _number(-(-queries // _PREFILL_QUERIES))
    first_query = tiles * _PREFILL_QUERIES
    order = np.argsort(-(step.starts[rows] + first_query * config.kv_heads // config.heads), kind="stable")
    return np.stack([rows, first_query], axis=1)[order]


def plan_decode(step: Step, config: ModelConfig) -> np.ndarray:
    """The kernel's `Work` for each block. All splits of a step are about equally long."""
    pages = np.where(step.prefill, 0, -(-(step.starts + step.lengths) // PAGE))
    total = int(pages.sum()) * config.kv_heads
    size = max(4, min(ceil_div(total, _FEWEST_BLOCKS), 32), ceil_div(total, _DECODE_BLOCKS))  # pages in a split
    splits = np.where(step.prefill, 0, ((pages + size // 2) // size).clip(1, _MOST_SPLITS))
    rows, split = _number(splits)
    sizes = np.maximum(size, pages // _MOST_SPLITS)[rows]
    first = split * sizes
    end = np.where(split == splits[rows] - 1, np.iinfo(np.int32).max, first + sizes)
    work = np.zeros((len(rows), DECODE_FIELDS), np.int32)
    work[:, :6] = np.stack([rows, split, splits[rows], first, end, np.arange(len(rows)) - split], axis=1)
    # Requests may share no more than a system prompt, so a later page settles which of them are really akin.
    middle = np.minimum(first + 7, pages[rows] - 1)
    return work[np.lexsort((step.page_table[rows, middle], step.page_table[rows, first]))]


def _number(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index as often as its count, and beside it 0, 1, 2..."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
