"""The reference back end: the decoder in float32, then the NumPy sampler and limit operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from thinklab.engine.backends import host
from thinklab.engine.backends.draw import draw_tokens
from thinklab.engine.backends.reference.arrays import Arrays
from thinklab.engine.backends.reference.operations import ReferenceOperations
from thinklab.engine.checkpoint import Tensors, load_weights
from thinklab.engine.config import ModelConfig
from thinklab.engine.decoder import forward
from thinklab.engine.drafts import with_drafts
from thinklab.engine.options import EngineOptions, check_weights_fit
from thinklab.engine.step import PAGE, LimitIds, Step, StepResult
from thinklab.errors import BackendError

_ROWS, _TOKENS, _CACHE_TOKENS = 256, 1024, 65_536


class ReferenceBackend:
    name = "numpy"
    library = Arrays
    dtype = "float32"

    @staticmethod
    def memory_bytes(config: ModelConfig, cache_tokens: int = 0) -> int:
        return 4 * (config.parameters + cache_tokens * config.kv_values_per_token)

    @classmethod
    def check_fit(cls, config: ModelConfig, options: EngineOptions) -> None:
        if options.deterministic:
            raise BackendError(
                "deterministic=True needs backend='cuda' on a GPU, or backend='int8' on the CPU: float32 sums "
                "depend a little on the batch"
            )
        arrays = cls.library(options)
        where = "this machine" if arrays.device == "CPU" else "the GPU"
        int8 = "" if config.mixture else f", and backend='int8' {config.int8_weight_bytes / 1e9:.1f} GB on the CPU"
        advice = f"The cuda back end needs half of that{int8}. "
        check_weights_fit(cls.memory_bytes(config), arrays.available_bytes(), where, advice)

    def __init__(self, config: ModelConfig, tensors: Tensors, limit_ids: LimitIds, options: EngineOptions) -> None:
        self.limit_ids = limit_ids
        self._config = config
        self._arrays = self.library(options)
        self.device = self._arrays.device
        self._weights = load_weights(config, tensors, self._upload)
        spare = self._arrays.available_bytes() * host.CACHE_SHARE
        self.capacity = options.capacity(
            *options.batch(_ROWS, _TOKENS),
            burst=1,
            wanted=max(options.context, _CACHE_TOKENS),
            affordable=int(spare) // (4 * config.kv_values_per_token),
        )
        self.recover(self.capacity.pages)

    def recover(self, pages: int) -> None:
        # Attention multiplies padding by zero, so the cache must never keep a NaN.
        self._cache: list[tuple[Any, Any]] = []
        self._cache += [(self._zeros(pages), self._zeros(pages)) for _ in range(self._config.layers)]

    def pages_that_fit(self) -> int:
        return self.capacity.pages

    def holds_much_memory(self) -> bool:
        return False

    def logits(self, step: Step) -> np.ndarray:
        with self._arrays.computing():
            operations = ReferenceOperations(self._config, self._cache, step, self._arrays)
            return self._arrays.to_numpy(forward(operations, self._weights))

    def start(self, step: Step) -> Callable[[], StepResult]:
        step = with_drafts(step, self.capacity.drafts, self.capacity.tokens)
        return lambda: draw_tokens(self.logits(step), step, self.limit_ids)

    def _upload(self, array: np.ndarray) -> Any:
        return self._arrays.from_numpy(array.astype(np.float32, copy=False))

    def _zeros(self, pages: int) -> Any:
        return self._arrays.zeros((pages * self._config.kv_heads, PAGE, self._config.head_dim))
