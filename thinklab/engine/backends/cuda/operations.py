"""The decoder's operations as launches over fixed buffers. Nothing here allocates or waits, so it can be captured."""

from typing import Any

import cupy
import ml_dtypes
import numpy as np

from thinklab.engine.backends.cuda.cache import KvCache
from thinklab.engine.backends.cuda.driver import Cublas, Launcher
from thinklab.engine.backends.cuda.inputs import Shape, StepBuffers
from thinklab.engine.checkpoint import Layer, Linear
from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE
from thinklab.ops.kernels import ceil_div, load_kernel
from thinklab.ops.reorder import reorder_prechecked

_THIN_TOKENS = 8  # up to here our fused kernel beats cuBLAS and the launches around it
_MERGING_WARPS = 1024  # a step with fewer queries shares the splits of each among several warps
_STORE_BFLOAT16, _STORE_FLOAT32, _ADD_FLOAT32 = range(3)


class Workspace:
    """What outlasts a step: the activations' buffers, and the means to launch."""

    def __init__(self, config: ModelConfig, buffers: StepBuffers, width: int, stream: Any) -> None:
        def activations(features: int, dtype: Any = ml_dtypes.bfloat16) -> Any:
            # Padding rows are computed on but never written by attention, so they start as zeros.
            return cupy.zeros((buffers.tokens, features * np.dtype(dtype).itemsize), np.uint8).view(dtype)

        self.launch, self.cublas = Launcher(stream), Cublas(stream)
        self.residual, self.grouped = activations(config.hidden, np.float32), activations(config.hidden, np.float32)
        self.normed, self.qkv = activations(config.hidden), activations(config.qkv_width)
        self.attended = activations(config.heads * config.head_dim)
        self.gate_up, self.gated = activations(2 * config.intermediate), activations(config.intermediate)
        self.logits = cupy.empty((buffers.rows * width, config.vocabulary_size), np.float32)
        self.frequencies = cupy.asarray(config.rope_frequencies, np.float32)
        self.no_frequencies = cupy.zeros_like(self.frequencies)  # a layer without RoPE turns by an angle of 0
        slots = buffers.decode_work * config.kv_heads * _query_tiles(config, width)
        self.partials = cupy.empty((slots, 16, config.head_dim + 8), np.float32)


class CudaOperations:
    def __init__(self, config: ModelConfig, space: Workspace, inputs: Any, cache: KvCache, shape: Shape) -> None:
        self.mixed = shape.mixed
        self._config, self._space, self._inputs, self._cache, self._shape = config, space, inputs, cache, shape
        self._launch = space.launch
        self._heads = {"HEAD_DIM": config.head_dim, "HEADS": config.heads, "KV_HEADS": config.kv_heads}

    def embed(self, table: Any) -> Any:
        x = self._space.residual
        self._launch(
            load_kernel("embed"), (self._shape.tokens,), 256, self._inputs.tokens, table, x, self._config.hidden
        )
        return x

    def reorder(self, x: Any, reverse: bool) -> Any:
        shape, inputs = self._shape, self._inputs
        out = self._space.residual if reverse else self._space.grouped
        lengths = inputs.seq_lens_encoder[: shape.rows], inputs.seq_lens_this_time[: shape.rows]
        reorder_prechecked(x[: shape.tokens], out, *lengths, shape.prefill_tokens, reverse)
        return out

    def norm_linear(self, x: Any, norm: Any, linear: Linear) -> Any:
        return self._linear(x, linear, self._space.qkv, self._shape.tokens, norm=norm)

    def norm_swiglu(self, x: Any, norm: Any, gate_up: Linear) -> Any:
        space, tokens = self._space, self._shape.tokens
        if _is_thin(tokens, gate_up):
            return self._thin_linear(x, gate_up, space.gated, tokens, norm, None, _STORE_BFLOAT16, gated=True)
        self._linear(x, gate_up, space.gate_up, tokens, norm=norm)
        units = self._config.intermediate // 8
        self._launch(load_kernel("swiglu"), (tokens, ceil_div(units, 128)), 128, space.gate_up, space.gated, units)
        return space.gated

    def add_linear(self, x: Any, h: Any, linear: Linear) -> Any:
        return self._linear(h, linear, x, self._shape.tokens, add=True)

    def rope_and_cache(self, qkv: Any, layer: Layer, index: int) -> Any:
        config, inputs, tokens = self._config, self._inputs, self._shape.tokens
        # A warp for each head is the shortest wait; with many tokens, small blocks keep more loads in flight.
        warps = min(config.heads + 2 * config.kv_heads, 32 if tokens <= 256 else 8)
        frequencies, scale = self._space.frequencies, config.rope_scale
        if index in config.layers_without_rope:
            frequencies, scale = self._space.no_frequencies, 1.0
        self._launch(
            load_kernel("rope_and_cache", **self._heads),
            (tokens,),
            32 * warps,
            *(qkv, self._cache.layers[index], layer.q_norm, layer.k_norm, frequencies),
            *(inputs.token_rows, inputs.positions, inputs.pages, inputs.rows),
            *(float(scale), float(config.norm_eps)),
        )
        return qkv

    def attention(self, q: Any, index: int) -> Any:
        config, space, inputs, shape = self._config, self._space, self._inputs, self._shape
        common = q, self._cache.layers[index], space.attended, inputs.rows, inputs.pages
        tile_bytes = 2 * 2 * PAGE * (config.head_dim + 8)
        if shape.prefill_work:
            tiles = 4 if config.head_dim > 128 else 8
            kernel, grid = load_kernel("prefill_attention", **self._heads), (shape.prefill_work, config.kv_heads)
            self._launch(kernel, grid, 128, *common, inputs.prefill_work, shared_bytes=tiles * tile_bytes)
        if shape.decode_work:
            self._launch(
                load_kernel("decode_attention", **self._heads),
                (config.kv_heads, shape.decode_work, _query_tiles(config, shape.width)),
                128,
                *(*common, inputs.decode_work, space.partials),
                shared_bytes=4 * tile_bytes,
            )
            queries = shape.width * config.heads
            sharing = next((count for count in (8, 4, 2) if count * queries * shape.rows <= _MERGING_WARPS), 1)
            self._launch(
                load_kernel("merge_attention", **self._heads),
                (shape.rows, ceil_div(queries * sharing, 8)),
                256,
                *(space.partials, space.attended, inputs.rows, inputs.decode_splits),
                *(shape.decode_work, shape.width, sharing),
            )
        return space.attended

    def logits(self, x: Any, norm: Any, head: Linear) -> Any:
        count = self._shape.rows * self._shape.width
        return self._linear(x, head, self._space.logits, count, norm=norm, rows=self._inputs.logit_rows)

    def _linear(
        self, x: Any, linear: Linear, out: Any, tokens: int, *, norm: Any = None, rows: Any = None, add: bool = False
    ) -> Any:
        space, config, float32 = self._space, self._config, out.itemsize == 4
        if _is_thin(tokens, linear):
            output = _ADD_FLOAT32 if add else _STORE_FLOAT32 if float32 else _STORE_BFLOAT16
            return self._thin_linear(x, linear, out, tokens, norm, rows, output)
        if norm is not None:
            arguments = x, rows, norm, space.normed, config.hidden, float(config.norm_eps)
            self._launch(load_kernel("rms_norm"), (tokens,), 256, *arguments)
            x = space.normed
        space.cublas.linear(x, linear.weight, out, tokens, add=add)
        if linear.bias is not None:
            width = len(linear.bias)
            self._launch(load_kernel("add_bias"), (tokens, ceil_div(width, 256)), 256, out, linear.bias, width, float32)
        return out

    def _thin_linear(
        self, x: Any, linear: Linear, out: Any, tokens: int, norm: Any, rows: Any, output: int, *, gated: bool = False
    ) -> Any:
        outputs, inputs = out.shape[1], linear.weight.shape[1]
        kernel = load_kernel("thin_linear", NORM=norm is not None, GATED=gated, OUTPUT=output)
        sizes = tokens, inputs, outputs, float(self._config.norm_eps)
        self._launch(kernel, (ceil_div(outputs, 8),), 256, x, rows, norm, linear.weight, linear.bias, out, *sizes)
        return out


def _is_thin(tokens: int, linear: Linear) -> bool:
    return tokens <= _THIN_TOKENS and linear.weight.shape[1] % 32 == 0


def _query_tiles(config: ModelConfig, width: int) -> int:
    return ceil_div(width * config.heads // config.kv_heads, 16)
