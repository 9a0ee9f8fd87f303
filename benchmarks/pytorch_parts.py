"""A decode step made of the best parts that PyTorch offers, as a baseline for the cuda back end.

The products are cuBLAS's, what lies between them is compiled, attention is flash's or cuDNN's, whichever is faster,
and the whole step is one CUDA graph. It has a contiguous cache, and neither schedules nor samples, which favours it.
"""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from thinklab.engine.config import ModelConfig

_compiled = torch.compile(dynamic=True)


def _normal(*shape: int) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=0.02)


@_compiled
def _residual_and_norm(stream: Tensor, branch: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    total = stream + branch
    return total, functional.rms_norm(total, gain.shape, gain)


@_compiled
def _rotated(heads: Tensor, gain: Tensor, turn: Tensor) -> Tensor:
    (a, b), (cos, sin) = functional.rms_norm(heads, gain.shape, gain).chunk(2, -1), turn.chunk(2)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


@_compiled
def _gated(both: Tensor) -> Tensor:
    half = both.shape[-1] // 2
    return functional.silu(both[:, :half]) * both[:, half:]


@dataclass
class _Layer:
    qkv: Tensor
    out: Tensor
    gate_up: Tensor
    down: Tensor
    cache: Tensor  # [keys or values, batch, position, KV head, feature]


class _Decoder:
    def __init__(self, config: ModelConfig, batch: int, context: int) -> None:
        hidden, size = config.hidden, config.head_dim
        self._config, self._first = config, _normal(batch, hidden)
        self._gain, self._head_gain, self._turn = 1 + _normal(hidden), 1 + _normal(size), _normal(size)
        self._head = _normal(config.vocabulary_size, hidden)
        self._layers = [
            _Layer(
                _normal(config.qkv_width, hidden),
                _normal(hidden, config.heads * size),
                _normal(2 * config.intermediate, hidden),
                _normal(hidden, config.intermediate),
                _normal(2, batch, context, config.kv_heads, size),
            )
            for _ in range(config.layers)
        ]

    def step(self) -> Tensor:
        stream, branch = self._first, self._first.clone()
        for layer in self._layers:
            stream, x = _residual_and_norm(stream, branch, self._gain)
            stream, x = _residual_and_norm(stream, self._attend(x, layer) @ layer.out.T, self._gain)
            branch = _gated(x @ layer.gate_up.T) @ layer.down.T
        return (_residual_and_norm(stream, branch, self._gain)[1] @ self._head.T).argmax(-1)

    def _attend(self, x: Tensor, layer: _Layer) -> Tensor:
        queries, kv_heads = self._config.heads, self._config.kv_heads
        heads = (x @ layer.qkv.T).unflatten(1, (-1, self._config.head_dim))
        q = _rotated(heads[:, : queries + kv_heads], self._head_gain, self._turn)[:, :queries, None]
        layer.cache[:, :, -1] = heads[:, queries:].unflatten(1, (2, kv_heads)).movedim(1, 0)  # one copy for both
        return functional.scaled_dot_product_attention(q, *layer.cache.transpose(2, 3), enable_gqa=True).flatten(1)


def _replay_milliseconds(decoder: _Decoder, attention: SDPBackend) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), sdpa_kernel(attention):
        decoder.step()  # compiles
        with torch.cuda.graph(graph):
            decoder.step()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(31)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def step_milliseconds(config: ModelConfig, batch: int, context: int) -> float:
    decoder = _Decoder(config, batch, context)
    kinds = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
    milliseconds = min(_replay_milliseconds(decoder, kind) for kind in kinds)
    del decoder
    torch.cuda.empty_cache()
    return milliseconds
