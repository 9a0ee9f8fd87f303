"""How much room a burst's passes leave for drafts. This runs on the host, and the GPU then picks the drafts.

The choice follows from the step alone, never from a clock, so that the same call takes the same path each time.
"""

from typing import NamedTuple

import numpy as np

from thinklab.engine.backends.cuda.attention_plan import TILE
from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE, Step
from thinklab.ops.kernels import ceil_div

MOST_ROWS = 256  # as `place_drafts` has threads. Drafts would not pay for more
PASS_TOKENS = 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512

# Fitted to an H200. Only their ratios matter.
_BYTES_PER_SECOND, _FLOPS = 4.3e12, 1.2e15  # part of the arithmetic hides behind the reading
_LAYER_SECONDS, _TOKEN_LAYER_SECONDS = 17e-6, 0.11e-6
_DRAFTING_SECONDS, _DRAFTING_LAYER_SECONDS = 30e-6, 2e-6
_REREAD_BYTES = 300e6  # of a layer's cache: up to here it is fastest to give each tile a block, and let them meet in L2
_LEAST_GAIN = 1.03  # a smaller one is within the error of these estimates

_SAMPLED_ROWS, _SAMPLED_TOKENS = 4, 512
_USUAL_REPEATS = 0.2  # the share of a stretch of reasoning's 4-grams that came earlier in it
_PAGE_STRIDE = 8  # of the pages that are looked at to see which are shared


class Room(NamedTuple):
    width: int  # the most tokens of one row in a pass: its own and its drafts
    tokens: int  # of the pass
    tiles: int  # of queries, in a block of the attention kernel


class DraftPlanner:
    def __init__(self, config: ModelConfig, width: int, tokens: int, deterministic: bool, always: bool) -> None:
        """`always` takes all the room that there is, also where that is slower."""
        self._config, self._width, self._tokens = config, width, tokens
        self._deterministic, self._always = deterministic, always
        self._group = config.heads // config.kv_heads

    def choose(self, step: Step, padded_rows: int) -> Room | None:
        """The room that gives the most tokens a second, or None if that is a pass without drafts."""
        rows = len(step.lengths)
        if self._width == 1 or rows > MOST_ROWS or step.prefill.any() or step.remaining.max() < 2:
            return None
        width, tiles = self._width_and_tiles(step)
        most = min(padded_rows * width, self._tokens)
        if self._always:
            return Room(width, most, tiles)
        if not (repeats := _repeats(step.texts)):
            return None
        users = self._page_users(step)
        plain = self._pass_seconds(padded_rows, rows) + self._attention_seconds(users, 1, 1)
        fixed = self._attention_seconds(users, width, tiles) + _DRAFTING_SECONDS
        fixed += self._config.layers * _DRAFTING_LAYER_SECONDS

        def gain(tokens: int) -> float:
            used = min(tokens, rows * width)
            return (1 + _accepted(used / rows - 1, repeats)) * plain / (fixed + self._pass_seconds(tokens, used))

        best = max(sorted({min(max(tokens, padded_rows), most) for tokens in PASS_TOKENS}), key=gain)
        return Room(width, best, tiles) if gain(best) > _LEAST_GAIN else None

    def _width_and_tiles(self, step: Step) -> tuple[int, int]:
        """Where the cache is the limit, a row gets as many tokens as one block of the attention kernel can serve."""
        config = self._config
        layer_bytes = int(step.starts.sum()) * 2 * config.kv_values_per_token // config.layers
        if layer_bytes * ceil_div(self._width * self._group, TILE) <= _REREAD_BYTES:
            return self._width, 1
        tiles = 2 if config.head_dim <= 128 else 1  # larger heads leave no registers for a second
        return self._width if self._always else min(max(tiles * TILE // self._group, 2), self._width), tiles

    def _pass_seconds(self, tokens: int, used: int) -> float:
        """Without reading the cache. `used` of the tokens are no padding."""
        config = self._config
        read = multiplied = float(config.decoder_parameters + config.vocabulary_size * config.hidden)
        if mixture := config.mixture:
            routed = len(mixture.layers) * mixture.routed * 3 * mixture.intermediate * config.hidden
            passed_over = 1 - mixture.chosen / mixture.routed
            read, multiplied = read - routed * passed_over**used, multiplied - routed * passed_over
        products = 2 * read / _BYTES_PER_SECOND + 2 * multiplied * tokens / _FLOPS
        return products + config.layers * (_LAYER_SECONDS + tokens * _TOKEN_LAYER_SECONDS)

    def _page_users(self, step: Step) -> np.ndarray:
        """For a sample of the pages, how many rows could read each together."""
        table = step.page_table[:, _PAGE_STRIDE // 2 :: _PAGE_STRIDE]
        pages = table[np.arange(table.shape[1]) < (step.starts[:, None] // PAGE + _PAGE_STRIDE // 2) // _PAGE_STRIDE]
        return np.ones_like(pages) if self._deterministic else np.unique(pages, return_counts=True)[1]

    def _attention_seconds(self, users: np.ndarray, width: int, tiles: int) -> float:
        """Drafts take places in a block, so fewer forks can read their trunk together."""
        reads = int((-(-users // max(tiles * TILE // (width * self._group), 1))).sum())
        return reads * _PAGE_STRIDE * PAGE * 2 * self._config.kv_values_per_token / _BYTES_PER_SECOND


def _repeats(texts: list[list[int]]) -> float:
    """The share of 4-grams that are repeats, in the latest tokens of a few rows."""
    repeated = total = 0
    for text in texts[:: -(-len(texts) // _SAMPLED_ROWS)]:
        tail = text[-_SAMPLED_TOKENS:]
        grams = list(zip(tail, tail[1:], tail[2:], tail[3:], strict=False))
        repeated, total = repeated + len(grams) - len(set(grams)), total + len(grams)
    return repeated / max(total, 1)


def _accepted(drafts: float, repeats: float) -> float:
    """How many of a row's `drafts` are accepted on average. Fitted to traces of R1 and QwQ."""
    return min(0.93 * drafts / (drafts + 0.8) * (repeats / _USUAL_REPEATS) ** 0.5, drafts)
