"""Launches `kernels/linear.cu`: how a matrix product is cut into blocks, and what those are told."""

from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import cupy

from thinklab.engine.backends.cuda.driver import Launcher, hopper_kernel, tensor_map
from thinklab.engine.checkpoint import Linear
from thinklab.engine.config import ModelConfig
from thinklab.ops.kernels import ceil_div, load_kernel

MOST_TOKENS = 128  # of a block
_DEPTH, _MOST_STAGES, _MOST_SPLITS = 64, 16, 8  # as in the kernel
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
    rows: int
    splits: int
    ring_bytes: int
    early: int = 1
    ahead: int = 0
    once: int = 1


TUNED: dict[Any, Tiling] = {}
SEEN: dict[Any, Tiling] = {}


def is_hopper() -> bool:
    return bool(cupy.cuda.Device().compute_capability == "90")


def tile_tokens(tokens: int) -> int:
    return min(max(1 << (tokens - 1).bit_length(), 8), MOST_TOKENS)


class Products:
    def __init__(self, config: ModelConfig, launch: Launcher) -> None:
        self.hopper = is_hopper()
        self._launch, self._eps = launch, float(config.norm_eps)
        self._heads = {"HEAD_DIM": config.head_dim, "HEADS": config.heads, "KV_HEADS": config.kv_heads}
        self._multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]
        self._map = cache(tensor_map)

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
        weight, width = linear.weight, grouping.tile_tokens if grouping else tile_tokens(tokens)
        matrix_rows, inputs = weight.shape[0] // (grouping.experts if grouping else 1), weight.shape[1]
        tiling = self._tiling(matrix_rows, inputs, output, grouping)
        key = matrix_rows, inputs, int(output), bool(grouping)
        SEEN[key] = tiling = TUNED.get(key, tiling)
        rows, splits = tiling.rows, tiling.splits
        stage_bytes = 2 * _DEPTH * (rows + width)
        stages = min(tiling.ring_bytes // stage_bytes, ceil_div(inputs, _DEPTH * splits), _MOST_STAGES)
        constants = {"OUTPUT": int(output), "ROWS": rows, "TOKENS": width, "EXPERTS": bool(grouping)}
        constants |= self._heads if output == Output.ROPE_AND_CACHE else {}
        self._launch(
            (hopper_kernel if self.hopper else load_kernel)("linear", **constants),
            (splits, ceil_div(matrix_rows, rows), grouping.tiles if grouping else ceil_div(tokens, width)),
            2 * rows + 32,
            self._boxes(weight, rows // 2),
            self._boxes(x, width),
            *(weight, x, squares, linear.bias, arguments, grouping.routing if grouping else _NO_ROUTING),
            *(tokens, inputs, matrix_rows // (2 if output == Output.SWIGLU else 1), stages, self._eps),
            *(tiling.early, tiling.ahead, int(tiling.once and tokens <= width)),
            shared_bytes=1024 + max(stages * stage_bytes, 4 * width * (rows + 4)),
            cluster=splits,
        )

    def _boxes(self, matrix: Any, rows: int) -> bytes:
        return self._map(matrix.data.ptr, *matrix.shape, rows, _DEPTH) if self.hopper else bytes(128)

    def _tiling(self, matrix_rows: int, inputs: int, output: Output, grouping: Grouping | None) -> Tiling:
        """The splits decide the order of the sums, so they must not depend on the batch."""
        rows = 128 if output == Output.ROPE_AND_CACHE or matrix_rows > 4096 else 64
        splits = self._multiprocessors // ceil_div(matrix_rows, rows) if self.hopper and not grouping else 1
        return Tiling(rows, max(min(splits, _MOST_SPLITS, inputs // (2 * _DEPTH)), 1), 96 << 10)
