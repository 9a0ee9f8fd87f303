"""The 8-bit back end: the decoder on the CPU, then the NumPy sampler and limit operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from thinklab.engine.backends import host
from thinklab.engine.backends.draw import draw_tokens
from thinklab.engine.backends.host_states import HostStates
from thinklab.engine.backends.int8.attention import empty_cache
from thinklab.engine.backends.int8.operations import Int8Operations
from thinklab.engine.backends.int8.products import Matrix, products_saturate
from thinklab.engine.backends.int8.threads import Threads
from thinklab.engine.config import ModelConfig, Tensors
from thinklab.engine.decoder import forward
from thinklab.engine.drafts import USUAL_DRAFTS, with_drafts
from thinklab.engine.options import EngineOptions, check_weights_fit
from thinklab.engine.step import LimitIds, Step, StepResult
from thinklab.engine.weights import load_weights
from thinklab.errors import BackendError

_ROWS, _TOKENS, _CACHE_TOKENS = 256, 512, 131_072
# What a token costs, counted in products with one weight. Measured at SmolLM3-3B's shape, on two cores.
_READING_TOKENS = 18  # reading the weights takes as long as multiplying so many tokens by them
_READING_TOKENS_WITHOUT_VNNI = 8
_ATTENTION_PRODUCT, _DRAFT_AND_DRAW = 10, 1.5e8


class Int8Backend:
    name = "int8"
    dtype = "int8"
    device = "CPU"

    @staticmethod
    def memory_bytes(config: ModelConfig, cache_tokens: int = 0) -> int:
        return config.int8_weight_bytes + 2 * cache_tokens * config.kv_values_per_token

    @classmethod
    def check_fit(cls, config: ModelConfig, options: EngineOptions) -> None:
        options.refuse_gpu_options()
        if config.mixture:
            raise BackendError("the int8 back end does not run mixtures of experts: use backend='cuda' or 'paddle'")
        check_weights_fit(
            cls.memory_bytes(config) + HostStates.least_memory(config), host.available_bytes(), "this machine"
        )

    def __init__(self, config: ModelConfig, tensors: Tensors, limit_ids: LimitIds, options: EngineOptions) -> None:
        self.limit_ids = limit_ids
        self._config = config
        self._always_drafts = options.speculative_tokens is not None
        self._threads = Threads(host.cpu_threads())
        self._weights = load_weights(
            config, tensors, self._upload, upload_embedding=np.asarray, upload_float32=host.float32
        )
        rows, tokens = options.batch(_ROWS, _TOKENS)
        self._states = HostStates.that_fit(config, options, rows, keeps_updates=True)
        spare = host.available_bytes() * host.CACHE_SHARE - self._states.nbytes
        self.capacity = options.capacity(
            self._states.rows,
            tokens,
            burst=1,
            wanted=max(options.context, _CACHE_TOKENS),
            affordable=int(spare) // (2 * config.kv_values_per_token),
            drafts=USUAL_DRAFTS,
            state_bytes=self._states.nbytes,
        )
        self.recover(self.capacity.pages)

    def recover(self, pages: int) -> None:
        config = self._config
        self._cache: dict[int, Any] = dict(self._states.layers)
        self._cache |= {index: empty_cache(pages, config.kv_heads, config.head_dim) for index in config.paged_layers}

    def pages_that_fit(self) -> int:
        return self.capacity.pages

    def holds_much_memory(self) -> bool:
        return False

    def logits(self, step: Step) -> np.ndarray:
        return forward(Int8Operations(self._config, self._cache, step, self._threads), self._weights)

    def start(self, step: Step) -> Callable[[], StepResult]:
        prices = None if self._always_drafts else self._prices(step.starts)
        step = with_drafts(step, self.capacity.drafts, self.capacity.tokens, prices)
        return lambda: draw_tokens(self.logits(step), step, self.limit_ids)

    def _prices(self, contexts: np.ndarray) -> np.ndarray:
        config = self._config
        attention = float(_ATTENTION_PRODUCT * 2 * len(config.paged_layers) * config.heads * config.head_dim) * contexts
        reading = _READING_TOKENS_WITHOUT_VNNI if products_saturate() else _READING_TOKENS
        return (config.parameters + attention + _DRAFT_AND_DRAW) / (reading * config.parameters)

    def _upload(self, array: np.ndarray) -> Any:
        return Matrix(array, self._threads) if array.ndim == 2 else array.astype(np.float32)
