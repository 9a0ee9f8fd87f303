"""Launches `kernels/linear.cu`: how a matrix product is cut into blocks, and what those are told."""

from enum import IntEnum
from functools import cache, lru_cache
from typing import Any, NamedTuple

from thinklab.engine.backends.cuda.driver import REMEMBERED_LAUNCHES, Launcher, hopper_kernel, tensor_map
from thinklab.engine.backends.cuda.packed import Packed, Packing
from thinklab.engine.config import ModelConfig
from thinklab.engine.weights import Linear
from thinklab.ops.kernels import ceil_div, load_kernel

_MOST_TOKENS = 128  # of a block
_MOST_PACKED_TOKENS = 80, 96  # what leaves any card two stages; and on Hopper, the registers to unpack
_DEPTH, _MOST_STAGES = 64, 16  # as in the kernel
_RING_BYTES = 96 << 10, 108 << 10  # what any card allows a block; and on Hopper, what lets two blocks fit
_NARROW_RING_BYTES = 72 << 10  # lets three fit, which unpack more at once
_SPLITS = 1, 2, 3, 4, 6, 8  # a cluster has at most 8 blocks
_USUAL_MULTIPROCESSORS = 132  # to have the same sums on every Hopper card
_FEWEST_STEPS = 4  # of a split
_SMALL_MATRIX = 15_000_000  # weights: the wait for such a product is longer than their reading
_NO_ROUTING = None, None, None, 0, 0, 0


class Output(IntEnum):
    """As in `kernels/linear_outputs.cuh`."""

    BFLOAT16 = 0
    FLOAT32 = 1
    SWIGLU = 2
    RESIDUAL = 3
    ROPE_AND_CACHE = 4


class Grouping(NamedTuple):
    """Tokens sorted by expert."""

    routing: tuple[Any, ...]  # the kernel's `Routing`
    experts: int
    tile_tokens: int
    tiles: int  # at most


class Tiling(NamedTuple):
    """The kernel's constants of these names."""

    rows: int
    tokens: int
    splits: int
    sharing: int


class _Plan(NamedTuple):
    """The part of a launch that does not depend on where the arrays are."""

    tiling: Tiling
    kernel: Any
    grid: tuple[int, int, int]
    shared_bytes: int
    numbers: tuple[float, ...]  # the kernel's last arguments


def head_constants(config: ModelConfig) -> dict[str, int]:
    return {"HEAD_DIM": config.head_dim, "HEADS": config.heads, "KV_HEADS": config.kv_heads}


class Products:
    def __init__(self, config: ModelConfig, launch: Launcher, deterministic: bool) -> None:
        self._hopper = launch.hopper
        self._launch, self._eps, self._deterministic = launch, float(config.norm_eps), deterministic
        self._heads = head_constants(config)
        self._map, self._clamp = cache(tensor_map), tuple(map(float, config.clamp or (0, 0)))
        self._plan = lru_cache(REMEMBERED_LAUNCHES)(self._make_plan)
        # A large kernel that starts too early crowds onto the multiprocessors that are free just then.
        self._all_small = not config.mixture and 2 * config.intermediate * config.hidden < _SMALL_MATRIX

    def __call__(
        self,
        x: Any,
        squares: Any,
        linear: Linear,
        tokens: int,
        output: Output,
        arguments: tuple[Any, ...],
        grouping: Grouping | None = None,
    ) -> None:
        """`squares`, unless None, ends the norm of `x`. `arguments` are those of the kernel's `Output`."""
        weight = linear.weight
        data, packing = (weight.units, weight.packing) if isinstance(weight, Packed) else (weight, Packing.NONE)
        plan = self._plan(weight.shape, packing, tokens, output, grouping and grouping._replace(routing=()))
        rows, width, splits, sharing = plan.tiling
        arguments += self._clamp if output == Output.SWIGLU else ()
        self._launch(
            *(plan.kernel, plan.grid, 2 * rows + 32),
            bytes(128) if packing else self._boxes(weight, rows // 2),
            self._boxes(x, width // sharing),
            *(data, x, squares, linear.bias, arguments, grouping.routing if grouping else _NO_ROUTING, *plan.numbers),
            shared_bytes=plan.shared_bytes,
            cluster=(splits, sharing),
        )

    def _make_plan(
        self, shape: tuple[int, int], packing: Packing, tokens: int, output: Output, grouping: Grouping | None
    ) -> _Plan:
        matrix_rows, inputs = shape[0] // (grouping.experts if grouping else 1), shape[1]
        tile_tokens = self.tile_tokens(tokens, bool(packing))
        widest = grouping.tile_tokens if grouping else tile_tokens
        tiling = rows, width, splits, sharing = self._tiling(matrix_rows, inputs, tokens, widest, output, grouping)
        depth = packing.slices * _DEPTH
        stage_bytes = ceil_div(rows // 16 * packing.slices * packing.unit_bytes, 1024) * 1024 + 2 * depth * width
        ring_bytes = _NARROW_RING_BYTES if packing == Packing.MXFP4 and width <= 16 else _RING_BYTES[self._hopper]
        stages = min(ring_bytes // stage_bytes, ceil_div(inputs, depth * splits), _MOST_STAGES)
        constants = {name.upper(): value for name, value in tiling._asdict().items()}
        constants |= {"OUTPUT": int(output), "EXPERTS": bool(grouping), "PACKING": int(packing)}
        # With few tokens, unpacking is the limit, and warps that need not wait for each other do it faster.
        constants["BY_WARPS"] = bool(packing) and width <= 16 and not self._deterministic
        constants |= self._heads if output == Output.ROPE_AND_CACHE else {}
        token_tiles = grouping.tiles if grouping else ceil_div(tokens, width)
        early = self._all_small or output in (Output.SWIGLU, Output.FLOAT32) or bool(grouping)
        outputs = matrix_rows // (2 if output == Output.SWIGLU else 1)
        return _Plan(
            tiling,
            (hopper_kernel if self._hopper else load_kernel)("linear", **constants),
            (splits, ceil_div(matrix_rows, rows * sharing) * sharing, token_tiles),
            1024 + max(stages * stage_bytes, 4 * width * (rows + 4)),
            (tokens, inputs, outputs, stages, self._eps, early, tokens <= tile_tokens),
        )

    def tile_tokens(self, tokens: int, packed: bool = False) -> int:
        """The narrowest tile that takes `tokens` in as few tiles as the widest does."""
        most = _MOST_PACKED_TOKENS[self._hopper] if packed else _MOST_TOKENS
        return 8 if tokens <= 8 else 16 * ceil_div(tokens, 16 * ceil_div(tokens, most))

    def _boxes(self, matrix: Any, rows: int) -> bytes:
        return self._map(matrix.data.ptr, *matrix.shape, rows, _DEPTH) if self._hopper else bytes(128)

    def _tiling(
        self, matrix_rows: int, inputs: int, tokens: int, width: int, output: Output, grouping: Grouping | None
    ) -> Tiling:
        """These rules come close to the best found, one matrix at a time, for six models' shapes on an H200."""
        processors = _USUAL_MULTIPROCESSORS if self._deterministic else self._launch.multiprocessors
        all_rows = matrix_rows * (grouping.tiles if grouping else 1)
        rows = 128 if output == Output.ROPE_AND_CACHE or all_rows >= 128 * processors else 64
        if not self._hopper:
            return Tiling(rows, width, 1, 1)
        if output != Output.ROPE_AND_CACHE and width <= 32 and 0.8 < ceil_div(all_rows, 192) / processors <= 1:
            rows = 192  # one block for each multiprocessor
        if grouping:
            return Tiling(rows, width, 1, 1)
        if 64 < tokens <= _MOST_TOKENS and matrix_rows * inputs < _SMALL_MATRIX and not self._deterministic:
            width = self.tile_tokens(ceil_div(tokens, 2))  # two tiles of tokens need fewer splits
        # The splits decide the order of the sums, so for the same bits in any batch they must not depend on it.
        tiles = ceil_div(all_rows, min(rows, 128)) * (1 if self._deterministic else ceil_div(tokens, width))
        most = min(3 * processors // 2 // tiles, inputs // (_FEWEST_STEPS * _DEPTH))
        splits = max(count for count in _SPLITS if count <= max(most, 1))
        shares = width >= 32 and 2 * splits <= _SPLITS[-1] and inputs >= 2 * _FEWEST_STEPS * _DEPTH * splits
        return Tiling(rows, width, splits, 1 + shares)
