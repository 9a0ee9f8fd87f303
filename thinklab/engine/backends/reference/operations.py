"""The decoder's operations in plain float32, on the arrays of any library."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from thinklab import ops
from thinklab.engine.backends.reference.arrays import Arrays
from thinklab.engine.checkpoint import Experts, Layer, Linear
from thinklab.engine.config import Mixture, ModelConfig
from thinklab.engine.step import PAGE, Step
from thinklab.ops.kernels import ceil_div

# Keys gathered at once. Rows of about one length go together, so little is padding and all stays in the CPU's cache.
_GROUP_VALUES = 1 << 19


class _Group(NamedTuple):
    """Rows that have equally many queries, attended in one batched product."""

    rows: int
    queries: Any  # which (token, head) pairs, ordered [row, KV head, token, head of the group]
    pages: Any  # which (page, KV head) pairs, ordered [row, KV head, page]
    mask: Any


class ReferenceOperations:
    """`cache` holds each layer's keys and values, both shaped `[pages * kv_heads, PAGE, head_dim]`."""

    def __init__(self, config: ModelConfig, cache: list[tuple[Any, Any]], step: Step, arrays: Arrays) -> None:
        self.mixed = step.mixed
        self._config, self._cache, self._step, self._arrays = config, cache, step, arrays
        self._tensor = arrays.from_numpy
        first_token, rows, positions = step.grouped()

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
            gate_up = Linear(experts.gate_up[2 * inner * expert : 2 * inner * (expert + 1)])
            down = Linear(experts.down[hidden * expert : hidden * (expert + 1)])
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
        for cache, new in zip(self._cache[index], (k, v), strict=True):
            self._arrays.scatter(cache.reshape([-1, size]), self._cache_rows, new.reshape([-1, size]))
        return q

    def attention(self, q: Any, index: int) -> Any:
        keys, values = self._cache[index]
        arrays, tokens, size = self._arrays, q.shape[0], self._config.head_dim
        q = q.reshape([-1, size]) * size**-0.5
        results = []
        for group in self._groups:
            shape = [group.rows, self._config.kv_heads, -1, size]
            k, v = (arrays.gather(cache, group.pages).reshape(shape) for cache in (keys, values))
            scores = arrays.matmul_transposed(arrays.gather(q, group.queries).reshape(shape), k)
            results.append((arrays.softmax(scores + group.mask) @ v).reshape([-1, size]))
        return arrays.gather(arrays.concat(results), self._ungroup).reshape([tokens, -1])

    def logits(self, x: Any, norm: Any, head: Linear) -> Any:
        return self.norm_linear(self._arrays.gather(x, self._tensor(self._step.logit_rows().ravel())), norm, head)

    def _route(self, x: Any, experts: Experts, mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
        """Each token's experts, the shared ones too, and their weights."""
        chances = self._arrays.softmax(self._linear(x, Linear(experts.router)))
        scores = chances if experts.router_bias is None else chances + experts.router_bias
        chosen = np.argsort(-self._arrays.to_numpy(scores), axis=1, kind="stable")[:, : mixture.chosen]
        weights = np.take_along_axis(self._arrays.to_numpy(chances), chosen, axis=1)
        if mixture.least_sum is not None:
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), mixture.least_sum)
        shared = np.tile(np.arange(mixture.routed, mixture.experts), (len(chosen), 1))
        return np.hstack([chosen, shared]), np.hstack([weights, np.ones_like(shared, np.float32)])

    def _linear(self, x: Any, linear: Linear) -> Any:
        product = self._arrays.matmul_transposed(x, linear.weight)
        return product if linear.bias is None else product + linear.bias

    def _swiglu(self, gate_up: Any) -> Any:
        gate, up = self._halves(gate_up)
        return self._arrays.silu(gate) * up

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
