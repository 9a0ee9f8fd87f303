"""The decoder's operations as launches over fixed buffers. Nothing here allocates or waits, so it can be captured.

On Hopper a small step is a chain of `linear` kernels, which have the norms, RoPE and SwiGLU fused in. Other steps go to
cuBLAS, unless they must give the same bits as a small one would.
"""

from typing import Any

import cupy
import ml_dtypes
import numpy as np

from thinklab.engine.backends.cuda import attention_plan
from thinklab.engine.backends.cuda.cache import KvCache
from thinklab.engine.backends.cuda.driver import Launcher
from thinklab.engine.backends.cuda.experts import ExpertLayers
from thinklab.engine.backends.cuda.inputs import Shape, StepBuffers
from thinklab.engine.backends.cuda.packed import packings
from thinklab.engine.backends.cuda.products import Output, Products, head_constants
from thinklab.engine.backends.cuda.stateful import StatefulLayers
from thinklab.engine.backends.cuda.unfused import UnfusedProducts
from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE
from thinklab.engine.weights import Experts, Layer, Linear
from thinklab.ops.kernels import ceil_div, load_kernel
from thinklab.ops.reorder import reorder_prechecked

_FUSED_TOKENS, _FUSED_LOGITS = 128, 64  # cuBLAS is faster for more
_FUSED_PRODUCTS = 2.6e9  # and from 65 tokens on, for more than this: the tokens times the weights of one MLP matrix
_FUSED_FP8_TOKENS = 384  # on any card, since cuBLAS needs such a matrix unpacked first
_MERGING_WARPS = 1024  # a step with fewer queries shares the splits of each among several warps


class Workspace:
    """What outlasts a step: the activations' buffers, and the means to launch."""

    def __init__(self, config: ModelConfig, buffers: StepBuffers, stream: Any) -> None:
        def activations(features: int, dtype: Any = ml_dtypes.bfloat16) -> Any:
            # Padding rows are computed on but never written by attention, so they start as zeros.
            return cupy.zeros((buffers.tokens, features * np.dtype(dtype).itemsize), np.uint8).view(dtype)

        self.deterministic = buffers.deterministic
        self.launch = Launcher(stream)
        self.residual, self.grouped = activations(config.hidden, np.float32), activations(config.hidden, np.float32)
        self.normed, self.qkv = activations(config.hidden), activations(config.qkv_width)
        self.squares = activations(4 * ceil_div(config.hidden, 256), np.float32)
        self.attended = activations(config.heads * config.head_dim)
        widest = max(config.qkv_width, 2 * config.intermediate)
        if config.attention_gate:
            self.gates = activations(config.heads * config.head_dim)
        if net := config.delta_net:
            self.delta_inputs, self.strengths = (
                activations(net.input_width + net.value_width),
                activations(2 * net.value_heads),
            )
            self.delta_results, widest = activations(net.value_width), max(widest, self.delta_inputs.shape[1])
        self.gated = activations(config.intermediate)
        self.products = Products(config, self.launch, self.deterministic)
        self.unfused = UnfusedProducts(
            config, self.launch, stream, self.normed, activations(2 * config.intermediate), widest
        )
        self.logits = cupy.empty((buffers.draws, config.vocabulary_size), np.float32)
        self.frequencies = cupy.asarray(config.rope_frequencies, np.float32)
        self.no_frequencies = cupy.zeros_like(self.frequencies)  # a layer without RoPE turns by an angle of 0
        self.partials = cupy.empty((buffers.slots, config.heads, config.head_dim + 8), np.float32)
        if config.mixture:
            self.experts = ExpertLayers(config, config.mixture, buffers.tokens, self.launch, self.products)


class CudaOperations:
    def __init__(
        self, config: ModelConfig, space: Workspace, inputs: Any, cache: KvCache, states: StatefulLayers, shape: Shape
    ) -> None:
        self.mixed = shape.mixed
        self._config, self._space, self._inputs, self._cache, self._shape = config, space, inputs, cache, shape
        self._launch, self._products, self._states = space.launch, space.products, states
        self._heads = head_constants(config)
        most = _FUSED_TOKENS if config.mixture else max(_FUSED_PRODUCTS / config.hidden / config.intermediate, 64)
        self._fused = space.deterministic or (space.launch.hopper and shape.tokens <= min(most, _FUSED_TOKENS))
        self._fused |= bool(packings(config)[0]) and shape.tokens <= _FUSED_FP8_TOKENS
        self._gained = space.normed, space.squares
        self._begun: Any = None  # the norm of the residual stream whose first half `_gained` holds

    def embed(self, table: Any) -> Any:
        x, config, inputs = self._space.residual, self._config, self._inputs
        counts = self._space.experts.counts if config.mixture else None
        arguments = inputs.tokens, table, x, config.hidden, counts, 0 if counts is None else counts.size
        grouped = inputs.grouped_tokens if self.mixed else inputs.tokens
        noting = self._cache.tokens, grouped, inputs.token_rows, inputs.positions, inputs.pages, inputs.rows
        self._launch(load_kernel("embed"), (self._shape.tokens, 2), 256, *arguments, *noting)
        return x

    def reorder(self, x: Any, reverse: bool) -> Any:
        shape, inputs = self._shape, self._inputs
        out = self._space.residual if reverse else self._space.grouped
        lengths = inputs.seq_lens_encoder[: shape.rows], inputs.seq_lens_this_time[: shape.rows]
        reorder_prechecked(x[: shape.tokens], out, *lengths, shape.prefill_tokens, reverse)
        return out

    def queries(self, x: Any, layer: Layer, index: int) -> Any:
        if self._fused and 128 % self._config.head_dim == 0:
            gained, arguments = self._begin_norm(x, layer.attention_norm), self._rope_arguments(layer, index)
            self._products(*gained, layer.qkv, self._shape.tokens, Output.ROPE_AND_CACHE, arguments)
        else:
            self.norm_linear(x, layer.attention_norm, Linear(layer.qkv.weight), self._space.qkv)
            self._rope_and_cache(layer, index)
        return self._space.qkv, layer.sinks

    def norm_linear(self, x: Any, norm: Any, linear: Linear, out: Any) -> Any:
        tokens = self._shape.tokens
        if self._fused:
            self._products(*self._begin_norm(x, norm), linear, tokens, Output.BFLOAT16, (out,))
        else:
            self._space.unfused.linear(x, linear, out, tokens, norm=norm)
        return out

    def norm_swiglu(self, x: Any, norm: Any, gate_up: Linear) -> Any:
        space, tokens = self._space, self._shape.tokens
        if self._fused:
            self._products(*self._begin_norm(x, norm), gate_up, tokens, Output.SWIGLU, (space.gated,))
        else:
            space.unfused.swiglu(x, norm, gate_up, space.gated, tokens)
        return space.gated

    def add_linear(self, x: Any, h: Any, linear: Linear, next_norm: Any) -> Any:
        self._begun = next_norm if self._fused else None
        if self._fused:
            self._products(h, None, linear, self._shape.tokens, Output.RESIDUAL, (x, next_norm, *self._gained))
        else:
            self._space.unfused.linear(h, linear, x, self._shape.tokens, add=True)
        return x

    def add_experts(self, x: Any, norm: Any, experts: Experts, index: int, next_norm: Any) -> Any:
        gained = self._begin_norm(x, norm)
        self._begun = next_norm if self._fused else None
        self._space.experts.add(x, gained, experts, index, self._inputs.token_rows, self._shape.tokens, self._begun)
        return x

    def gate(self, h: Any, x: Any, norm: Any, gate: Linear) -> Any:
        gates, count = self.norm_linear(x, norm, gate, self._space.gates), self._shape.tokens * h.shape[1] // 4
        self._launch(load_kernel("gate"), (ceil_div(count, 256),), 256, h, gates, count)
        return h

    def delta_rule(self, x: Any, layer: Layer, index: int) -> Any:
        space, norm, rule = self._space, layer.attention_norm, layer.delta_rule
        assert rule
        strengths = self.norm_linear(x, norm, layer.strengths, space.strengths) if layer.strengths else None
        inputs = self.norm_linear(x, norm, layer.qkv, space.delta_inputs)
        self._states.delta_rule(inputs, strengths, rule, index, space.delta_results, self._shape)
        return space.delta_results

    def attention(self, q: Any, index: int) -> Any:
        config, space, inputs, shape = self._config, self._space, self._inputs, self._shape
        qkv, sinks = q
        if index in config.stateful_layers:
            self._states.window_attention(qkv, sinks, index, space.attended, shape)
            return space.attended
        common = qkv, self._cache.layers[index], space.attended, inputs.rows, inputs.pages, sinks
        if shape.prefill_work:
            tiles = 4 if config.head_dim > 128 else 8
            kernel, grid = load_kernel("prefill_attention", **self._heads), (shape.prefill_work, config.kv_heads)
            self._launch(
                kernel, grid, 128, *common, inputs.prefill_work, shared_bytes=tiles * 4 * PAGE * config.head_dim
            )
        if shape.decode_work:
            chunk = attention_plan.CHUNK_PAGES * space.deterministic
            warps = attention_plan.block_warps(shape.tiles)
            self._launch(
                load_kernel("decode_attention", **self._heads, CHUNK=chunk, TILES=shape.tiles),
                (shape.decode_work * config.kv_heads,),
                32 * warps,
                *(*common, inputs.decode_work, inputs.members, inputs.positions, inputs.skips, space.partials),
                shared_bytes=warps * attention_plan.TILE * space.partials.strides[1],  # over what pages take
            )
        if shape.merged_tokens:
            queries = shape.merged_tokens * config.heads
            sharing = next((count for count in (8, 4, 2) if count * queries <= _MERGING_WARPS), 1)
            sharing = 1 if space.deterministic else sharing
            self._launch(
                load_kernel("merge_attention", **self._heads),
                (shape.merged_tokens, ceil_div(config.heads * sharing, 8)),
                256,
                *(space.partials, space.attended, inputs.members, sharing),
            )
        return space.attended

    def logits(self, x: Any, norm: Any, head: Linear) -> Any:
        out, count = self._space.logits, self._shape.draws
        rows = None if self._shape.width > 1 else self._inputs.logit_rows
        if self._space.deterministic or (self._fused and count <= _FUSED_LOGITS):
            self._launch_begin_norm(x, rows, norm, count)
            self._products(*self._gained, head, count, Output.FLOAT32, (out,))
        else:
            self._space.unfused.linear(x, head, out, count, norm=norm, rows=rows)
        return out

    def _rope_and_cache(self, layer: Layer, index: int) -> None:
        config, tokens = self._config, self._shape.tokens
        # A warp for each head is the shortest wait; with many tokens, small blocks keep more loads in flight.
        warps = min(config.heads + 2 * config.kv_heads, 32 if tokens <= 256 else 8)
        kernel = load_kernel("rope_and_cache", **self._heads)
        self._launch(kernel, (tokens,), 32 * warps, *self._rope_arguments(layer, index), layer.qkv.bias)

    def _rope_arguments(self, layer: Layer, index: int) -> tuple[Any, ...]:
        config, space, inputs = self._config, self._space, self._inputs
        frequencies, scale = space.frequencies, config.rope_scale
        if index in config.layers_without_rope:
            frequencies, scale = space.no_frequencies, 1.0
        return (
            *(space.qkv, self._cache.layers.get(index), layer.q_norm, layer.k_norm, frequencies),
            *(inputs.token_rows, inputs.positions, inputs.skips, inputs.pages, inputs.rows),
            *(float(scale), float(config.norm_eps)),
        )

    def _begin_norm(self, x: Any, norm: Any) -> tuple[Any, Any]:
        if self._begun is not norm:
            self._launch_begin_norm(x, None, norm, self._shape.tokens)
            self._begun = norm if self._fused else None
        return self._gained

    def _launch_begin_norm(self, x: Any, rows: Any, norm: Any, tokens: int) -> None:
        hidden, self._begun = self._config.hidden, None
        grid = tokens, ceil_div(hidden, 4 * 128)
        self._launch(load_kernel("begin_norm"), grid, 128, x, rows, norm, self._gained, hidden)
