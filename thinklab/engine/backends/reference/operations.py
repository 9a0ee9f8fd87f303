"""The decoder's operations in plain float32, on the arrays of any library."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from thinklab import ops
from thinklab.engine.backends.host_states import spans
from thinklab.engine.backends.reference import stateful
from thinklab.engine.backends.reference.arrays import Arrays
from thinklab.engine.config import Mixture, ModelConfig
from thinklab.engine.mxfp4 import Mxfp4
from thinklab.engine.step import PAGE, Step
from thinklab.engine.weights import Experts, Layer, Linear
from thinklab.ops.kernels import ceil_div

# Keys gathered at once. Rows of about one length go together, so little is padding and all stays in the CPU's cache.
_GROUP_VALUES = 1 << 19


class _Group(NamedTuple):
    """Rows that have equally many queries, attended in one batched product."""

    rows: int
    queries: Any  # which (token, head) pairs, ordered [row, KV head, token, head of the group]
    pages: Any  # which (page, KV head) pairs, ordered [row, KV head, page]
    mask: Any


class _Queries(NamedTuple):
    q: Any
    k: Any
    v: Any
    sinks: np.ndarray | None


class ReferenceOperations:
    """`cache` holds each layer's keys and values, both `[pages * kv_heads, PAGE, head_dim]`, or its `LayerStates`."""

    def __init__(self, config: ModelConfig, cache: dict[int, Any], step: Step, arrays: Arrays) -> None:
        self.mixed = step.mixed
        self._config, self._cache, self._step, self._arrays = config, cache, step, arrays
        self._tensor = arrays.from_numpy
        first_token, rows, positions = step.grouped()
        self._spans = sorted(spans(step, first_token), key=lambda span: span.tokens.start)

        angles = positions.astype(np.float32)[:, None, None] * np.array(config.rope_frequencies, np.float32)
        cos, sin = np.cos(angles) * config.rope_scale, np.sin(angles) * config.rope_scale
        self._cos, self._sin = (
            self._tensor(np.concatenate([cos, cos], -1)),
            self._tensor(np.concatenate([-sin, sin], -1)),
        )

        pages = step.page_table[rows, positions // PAGE].astype(np.int64)
        heads = pages[:, None] * config.kv_heads + np.arange(config.kv_heads)
        self._cache_rows = self._tensor((heads * PAGE + positions[:, None] % PAGE).ravel())

        groups = [self._group(rows, first_token[rows]) for rows in self._similar_rows()]
        self._ungroup = self._tensor(np.argsort(np.concatenate([group.queries for group in groups])))
        self._groups = [_Group(group.rows, *map(self._tensor, group[1:])) for group in groups]

    def embed(self, table: Any) -> Any:
        return self._arrays.gather(table, self._tensor(self._step.tokens))

    def reorder(self, x: Any, reverse: bool) -> Any:
        step, encoder = self._step, self._step.seq_lens_encoder
        lengths = encoder, step.starts, step.lengths
        states = self._arrays.to_numpy(x)
        return self._tensor(ops.mixed_reorder_hidden_states(states, *lengths, int(encoder.sum()), reverse))

    def norm_linear(self, x: Any, norm: Any, linear: Linear) -> Any:
        return self._linear(self._rms_norm(x, norm), linear)

    def norm_swiglu(self, x: Any, norm: Any, gate_up: Linear) -> Any:
        return self._swiglu(self.norm_linear(x, norm, gate_up))

    def add_linear(self, x: Any, h: Any, linear: Linear, next_norm: Any) -> Any:
        return x + self._linear(h, linear)

    def add_experts(self, x: Any, norm: Any, experts: Experts, index: int, next_norm: Any) -> Any:
        assert self._config.mixture
        hidden, inner, normed = self._config.hidden, self._config.mixture.intermediate, self._rms_norm(x, norm)
        chosen, weights = self._route(normed, experts, self._config.mixture)
        results = []
        for expert in np.unique(chosen).tolist():
            tokens = self._arrays.gather(normed, self._tensor(np.nonzero(chosen == expert)[0]))
            gate_up = self._expert(experts.gate_up, experts.gate_up_bias, expert, 2 * inner)
            down = self._expert(experts.down, experts.down_bias, expert, hidden)
            results.append(self._linear(self._swiglu(self._linear(tokens, gate_up)), down))
        by_token = self._tensor(np.argsort(np.argsort(chosen, axis=None, kind="stable")))
        each = self._arrays.gather(self._arrays.concat(results), by_token).reshape([*chosen.shape, hidden])
        return x + (each * self._tensor(weights[..., None])).sum(axis=1)

    def queries(self, x: Any, layer: Layer, index: int) -> Any:
        config, size = self._config, self._config.head_dim
        qkv = self.norm_linear(x, layer.attention_norm, layer.qkv)
        heads = qkv.reshape([qkv.shape[0], -1, size])
        q, k, v = self._arrays.split(heads, [config.heads, config.kv_heads, config.kv_heads], axis=1)
        if config.qk_norm:
            q, k = self._rms_norm(q, layer.q_norm), self._rms_norm(k, layer.k_norm)
        if index not in config.layers_without_rope:
            q, k = self._rotate(q), self._rotate(k)
        if index not in config.stateful_layers:
            for cache, new in zip(self._cache[index], (k, v), strict=True):
                self._arrays.scatter(cache.reshape([-1, size]), self._cache_rows, new.reshape([-1, size]))
        return _Queries(q, k, v, layer.sinks)

    def attention(self, q: _Queries, index: int) -> Any:
        if index in self._config.stateful_layers:
            return self._in_window(q, self._cache[index])
        return self._over_pages(q, self._cache[index])

    def gate(self, h: Any, x: Any, norm: Any, gate: Linear) -> Any:
        return h * self._arrays.sigmoid(self.norm_linear(x, norm, gate))

    def delta_rule(self, x: Any, layer: Layer, index: int) -> Any:
        net, weights, arrays = self._config.delta_net, layer.delta_rule, self._arrays
        assert net
        assert weights
        both = self.norm_linear(x, layer.attention_norm, layer.qkv)
        inputs, gate = arrays.split(both, [net.input_width, net.value_width], axis=1)
        inputs, states = arrays.to_numpy(inputs), self._cache[index]
        heads = [stateful.delta_rule(net, weights, states, span, inputs[span.tokens]) for span in self._spans]
        normed = self._rms_norm(self._tensor(np.concatenate(heads)), self._tensor(weights.norm))
        return normed.reshape(gate.shape) * arrays.silu(gate)

    def logits(self, x: Any, norm: Any, head: Linear) -> Any:
        return self.norm_linear(self._arrays.gather(x, self._tensor(self._step.logit_rows().ravel())), norm, head)

    def _in_window(self, queries: _Queries, states: Any) -> Any:
        arrays = self._arrays
        q, kv = arrays.to_numpy(queries.q), arrays.to_numpy(arrays.concat([queries.k, queries.v], axis=1))
        rows = [stateful.window_attention(states, s, q[s.tokens], kv[s.tokens], queries.sinks) for s in self._spans]
        return self._tensor(np.concatenate(rows))

    def _over_pages(self, queries: _Queries, pages: tuple[Any, Any]) -> Any:
        arrays, tokens, size = self._arrays, queries.q.shape[0], self._config.head_dim
        q = queries.q.reshape([-1, size]) * size**-0.5
        sinks = None if queries.sinks is None else self._tensor(np.tile(queries.sinks, tokens))
        results = []
        for group in self._groups:
            shape = [group.rows, self._config.kv_heads, -1, size]
            k, v = (arrays.gather(cache, group.pages).reshape(shape) for cache in pages)
            scores = arrays.matmul_transposed(arrays.gather(q, group.queries).reshape(shape), k) + group.mask
            if sinks is None:
                weights = arrays.softmax(scores)
            else:
                sunk = arrays.gather(sinks, group.queries).reshape([*scores.shape[:-1], 1])
                weights = arrays.softmax(arrays.concat([scores, sunk], axis=-1))[..., :-1]
            results.append((weights @ v).reshape([-1, size]))
        return arrays.gather(arrays.concat(results), self._ungroup).reshape([tokens, -1])

    def _route(self, x: Any, experts: Experts, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
        """Each token's experts, the shared ones too, and their weights."""
        arrays = self._arrays
        logits = self._linear(x, Linear(experts.router, experts.logit_bias))
        chances = arrays.to_numpy(arrays.softmax(logits[:, : mixture.routed]))
        scores = chances if experts.router_bias is None else chances + experts.router_bias
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : mixture.chosen]
        weights = np.take_along_axis(chances, chosen, axis=1)
        if mixture.least_sum is not None:
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), mixture.least_sum)
        shared = np.tile(np.arange(mixture.routed, mixture.experts), (len(chosen), 1))
        shared_weights = np.ones_like(shared, np.float32)
        if self._config.shared_expert_gate:
            shared_weights *= arrays.to_numpy(arrays.sigmoid(logits[:, mixture.routed :]))
        return np.hstack([chosen, shared]), np.hstack([weights, shared_weights])

    def _expert(self, matrices: Any, biases: Any, expert: int, height: int) -> Linear:
        rows = slice(height * expert, height * (expert + 1))
        weight = self._tensor(matrices.unpack(rows)) if isinstance(matrices, Mxfp4) else matrices[rows]
        return Linear(weight, None if biases is None else biases[rows])

    def _linear(self, x: Any, linear: Linear) -> Any:
        product = self._arrays.matmul_transposed(x, linear.weight)
        return product if linear.bias is None else product + linear.bias

    def _swiglu(self, gate_up: Any) -> Any:
        gate, up = self._halves(gate_up)
        if (clamp := self._config.clamp) is None:
            return self._arrays.silu(gate) * up
        gate, up = gate.clip(None, clamp.limit), up.clip(-clamp.limit, clamp.limit)
        return gate * self._arrays.sigmoid(clamp.slope * gate) * (up + 1)

    def _halves(self, x: Any) -> Sequence[Any]:
        return self._arrays.split(x, [x.shape[-1] // 2] * 2, axis=-1)

    def _rms_norm(self, x: Any, weight: Any) -> Any:
        return x * self._arrays.inverse_rms(x, self._config.norm_eps) * weight

    def _rotate(self, x: Any) -> Any:
        low, high = self._halves(x)
        return x * self._cos + self._arrays.concat([high, low], axis=-1) * self._sin

    def _similar_rows(self) -> Iterator[np.ndarray]:
        step = self._step
        ends = step.starts + step.lengths
        for length in np.unique(step.lengths):
            rows = np.flatnonzero(step.lengths == length)
            rows = rows[np.argsort(-ends[rows], kind="stable")]
            while len(rows):
                count = max(_GROUP_VALUES // (int(ends[rows[0]]) * self._config.kv_heads * self._config.head_dim), 1)
                yield rows[:count]
                rows = rows[count:]

    def _group(self, rows: np.ndarray, first_token: np.ndarray) -> _Group:
        config, step = self._config, self._step
        offsets = np.arange(step.lengths[rows[0]])
        heads = np.arange(config.heads).reshape(config.kv_heads, 1, -1)
        queries = (first_token[:, None] + offsets)[:, None, :, None] * config.heads + heads
        positions = np.repeat(step.starts[rows, None] + offsets, config.heads // config.kv_heads, axis=1)
        width = ceil_div(int(positions.max()) + 1, PAGE)
        pages = step.page_table[rows, None, :width] * config.kv_heads + np.arange(config.kv_heads)[:, None]
        mask = np.where(np.arange(width * PAGE) > positions[:, None, :, None], np.float32(-np.inf), np.float32(0))
        return _Group(len(rows), queries.ravel(), pages.ravel(), mask)
