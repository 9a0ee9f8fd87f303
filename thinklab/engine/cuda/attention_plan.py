"""Cuts a step's attention into blocks. This runs on the host, outside the graph."""

import numpy as np

from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE, Step
from thinklab.ops.kernels import ceil_div

_PREFILL_QUERIES = 64  # of one block, as in the kernel
_DECODE_BLOCKS = 2048  # enough for the last wave of blocks to matter little
_ONE_WAVE = 256  # about as many blocks as run at once
_MOST_SPLITS = 32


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
    """(request, split, splits, unused) of each block. All splits of a step are about equally long."""
    pages = np.where(step.prefill, 0, -(-(step.starts + step.lengths) // PAGE))
    total = int(pages.sum()) * config.kv_heads
    # A small step is bound by latency, and gives each warp a single page; a large one needs longer streams.
    size = max(4, min(ceil_div(total, _ONE_WAVE), 32), ceil_div(total, _DECODE_BLOCKS))
    splits = np.where(step.prefill, 0, ((pages + size // 2) // size).clip(1, _MOST_SPLITS))
    rows, split = _number(splits)
    return np.stack([rows, split, splits[rows], rows], axis=1)


def _number(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index as often as its count, and beside it 0, 1, 2..."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
