"""How much room a burst's passes leave for drafts. This runs on the host, and the GPU then picks the drafts.

It estimates the time of a pass, with each amount of room and with none, and how many drafts would be accepted. The
choice follows from the step alone, never from a clock, so that the same call takes the same path each time.
"""

import math
from typing import NamedTuple

import numpy as np

from thinklab.engine.backends.cuda.attention_plan import MOST_TILES, TILE
from thinklab.engine.backends.cuda.packed import packings
from thinklab.engine.config import ModelConfig
from thinklab.engine.drafts import WINDOW
from thinklab.engine.step import PAGE, Step
from thinklab.ops.kernels import ceil_div

MOST_ROWS = 256  # as `place_drafts` has threads. Drafts would not pay for more
PASS_TOKENS = 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512

# Fitted to an H200, on which they give a pass's time over the plain one's to about 5%. Only their ratios matter.
_MEMORY_BYTES_PER_SECOND, _REREAD_BYTES_PER_SECOND = 4.3e12, 13e12
_FLOPS = 1.5e15  # most of the arithmetic hides behind the reading
_PRODUCT_TOKENS = 128  # our own product kernel reads the weights again for each so many
_ROUTING_EVENNESS = 0.7  # 1 if each row chose its experts at random
# These are for one layer.
_LAYER_SECONDS, _TOKEN_SECONDS, _DRAFTING_SECONDS = 20e-6, 0.135e-6, 2e-6
_TILE_SECONDS = 1.5e-6  # for each further tile in the blocks of the attention kernel
_DELTA_SECONDS, _DELTA_HEADS_AT_ONCE = 0.5e-6, 132  # DeltaNet takes a head's tokens one after the other
_CAPTURE_SECONDS = 400e-6  # of a new graph

# These, and the formulas that use them, were fitted to traces of R1 and QwQ.
_SAMPLED_ROWS, _SAMPLED_TOKENS = 4, 512
_USUAL_REPEATS = 0.2  # the share of a stretch of reasoning's 4-grams that came earlier in it
_USUAL_CONTEXT = 2000
_EVENING_TOKENS = 150  # over so many, the luck of different requests begins to even out
_STAGGER_TOKENS = 32  # requests that began together may be so far apart, since their prompts were read in turn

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
        # A token on a branch has its keys in other places than without drafts, which changes the rounding.
        # And a state takes in a row's tokens in one order.
        self.branching = not deterministic and not config.stateful_layers

    def choose(self, step: Step, padded_rows: int) -> Room | None:
        """The room that gives the most tokens a second, or None if drafts may not pay."""
        rows, remaining = len(step.lengths), int(step.remaining.max())
        if self._width == 1 or rows > MOST_ROWS or step.prefill.any() or remaining < 2:
            return None
        if self._always:
            users, tokens = self._page_users(step), min(padded_rows * self._width, self._tokens)
            rooms = [Room(self._width, tokens, tiles) for tiles in self._tile_counts()]
            return min(rooms, key=lambda room: self._pass_seconds(room, rows, users))
        predictability = _predictability(step)
        if not predictability:
            return None

        users, sure_share = self._page_users(step), _sure_share(step)
        plain = self._pass_seconds(Room(1, padded_rows, 1), rows, users)
        capture = self._config.layers * _CAPTURE_SECONDS / remaining
        best, best_gain = None, 1.0
        for room in self._rooms(padded_rows):
            cost = (self._pass_seconds(room, rows, users) + capture) / plain
            accepted = self._accepted(room, rows, predictability)
            if 1 + sure_share * accepted > cost and (1 + accepted) / cost > best_gain:
                best, best_gain = room, (1 + accepted) / cost
        return best

    def _tile_counts(self) -> range:
        """Fixed sums need the plain step's blocks, and larger heads leave too little shared memory for more tiles."""
        if self._deterministic or self._config.head_dim > 128:
            return range(1, 2)
        return range(1, min(ceil_div(self._width * self._group, TILE), MOST_TILES) + 1)

    def _rooms(self, padded_rows: int) -> list[Room]:
        """A row gets all its drafts, or as many as one block of the attention kernel can serve."""
        rooms = set()
        for tiles in self._tile_counts():
            for width in (self._width, min(max(tiles * TILE // self._group, 2), self._width)):
                most = min(padded_rows * width, self._tokens)
                rooms |= {Room(width, tokens, tiles) for tokens in PASS_TOKENS if padded_rows <= tokens <= most}
        return sorted(rooms)

    def _accepted(self, room: Room, rows: int, predictability: float) -> float:
        """How many of a row's drafts are accepted on average."""
        drafts = min(room.tokens / rows, room.width) - 1
        usual = 1.21 * drafts / (drafts + 1.2) if self.branching else 0.96 * drafts / (drafts + 0.75)
        usual *= 1 - 0.2 / min(room.width, room.tokens - rows + 1)  # a narrow row cannot take what others leave
        return min(usual * predictability, drafts)

    def _pass_seconds(self, room: Room, rows: int, users: np.ndarray) -> float:
        config, used = self._config, min(room.tokens, rows * room.width)
        layer = _LAYER_SECONDS + room.tokens * _TOKEN_SECONDS + (_DRAFTING_SECONDS if room.width > 1 else 0)
        layer += (room.tiles - 1) * _TILE_SECONDS
        products = self._product_seconds(room.tokens, rows, used)
        return config.layers * layer + products + self._attention_seconds(room, users) + self._delta_seconds(rows, used)

    def _delta_seconds(self, rows: int, used: int) -> float:
        if (net := self._config.delta_net) is None:
            return 0
        reading = rows * 4 * net.value_width * net.key_dim / _MEMORY_BYTES_PER_SECOND
        in_turn = max(used / rows, used * net.value_heads / _DELTA_HEADS_AT_ONCE)
        return len(net.layers) * (reading + in_turn * _DELTA_SECONDS)

    def _product_seconds(self, tokens: int, rows: int, used: int) -> float:
        """`used` of the tokens are no padding.

        Some experts are popular, so the rows of a batch call for fewer than by chance. Drafts may call for the others.
        """
        config, (dense, sparse) = self._config, packings(self._config)
        head, routed, passed_over = config.vocabulary_size * config.hidden, 0, 1.0
        if mixture := config.mixture:
            routed = config.expert_parameters * mixture.routed // mixture.experts
            passed_over -= mixture.chosen / mixture.routed
        always = (config.decoder_parameters - routed) * dense.weight_bytes + 2 * head
        independent_tokens = rows**_ROUTING_EVENNESS * used / rows
        read = always + routed * sparse.weight_bytes * (1 - passed_over**independent_tokens)
        multiplied = config.decoder_parameters + head - routed * passed_over
        if self._deterministic:
            read += 2 * multiplied * (ceil_div(tokens, _PRODUCT_TOKENS) - 1)
        return read / _MEMORY_BYTES_PER_SECOND + 2 * multiplied * tokens / _FLOPS

    def _attention_seconds(self, room: Room, users: np.ndarray) -> float:
        """A page comes from memory once, and from L2 for each further block that reads it.

        Drafts take places in a block, so fewer forks can read their trunk together, and a row may need several blocks.
        """
        block, queries = room.tiles * TILE, room.width * self._group
        together = 1 if self._deterministic else max(block // queries, 1)
        reads = ceil_div(queries, block) * int((-(-users // together)).sum())
        reading = len(users) / _MEMORY_BYTES_PER_SECOND + (reads - len(users)) / _REREAD_BYTES_PER_SECOND
        return reading * _PAGE_STRIDE * PAGE * 2 * self._config.kv_values_per_token

    def _page_users(self, step: Step) -> np.ndarray:
        """For a sample of the pages, how many rows read each."""
        table = step.page_table[:, _PAGE_STRIDE // 2 :: _PAGE_STRIDE]
        pages = table[np.arange(table.shape[1]) < (step.starts[:, None] // PAGE + _PAGE_STRIDE // 2) // _PAGE_STRIDE]
        return np.unique(pages, return_counts=True)[1]


def _sure_share(step: Step) -> float:
    """The share of the expected drafts that can be counted on. Drafts are used only if they pay even with so few.

    Equally long outputs, as under a budget, end only when the request with the worst drafts does. That one is further
    behind among many, and less so once the outputs have proved to be long. A fifth is left for the estimates' errors.
    """
    generated = step.limits.step_idx
    if generated.std() > max(generated.mean() / 3, _STAGGER_TOKENS):  # they come and go, as forks do
        return 0.8
    return 0.8 / (1 + math.log(len(generated)) / (1 + float(generated.mean()) / _EVENING_TOKENS))


def _predictability(step: Step) -> float:
    """1 for usual reasoning, and 0 for text that never repeats. It looks at the latest tokens of a few rows."""
    repeated = total = 0
    for text in step.texts[:: ceil_div(len(step.texts), _SAMPLED_ROWS)]:
        tail = text[-_SAMPLED_TOKENS:]
        grams = list(zip(tail, tail[1:], tail[2:], tail[3:], strict=False))
        repeated, total = repeated + len(grams) - len(set(grams)), total + len(grams)
    context = min(float(step.starts.mean()), WINDOW)
    return math.pow(repeated / max(total, 1) / _USUAL_REPEATS, 0.4) * math.pow(context / _USUAL_CONTEXT, 0.15)
