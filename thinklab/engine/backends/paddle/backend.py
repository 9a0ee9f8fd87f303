"""The reference back end: the decoder in Paddle, then the NumPy sampler and limit operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from thinklab.engine.backends import host
from thinklab.engine.backends.draw import draw_tokens
from thinklab.engine.backends.paddle.library import paddle
from thinklab.engine.backends.paddle.operations import PaddleOperations
from thinklab.engine.checkpoint import Tensors, load_weights
from thinklab.engine.config import ModelConfig
from thinklab.engine.decoder import forward
from thinklab.engine.options import EngineOptions, check_weights_fit, gpu_index
from thinklab.engine.step import PAGE, LimitIds, Step, StepResult
from thinklab.errors import BackendError

_ROWS, _TOKENS, _CACHE_TOKENS = 256, 1024, 65_536


class PaddleBackend:
    name = "paddle"
    dtype = "float32"

    @staticmethod
    def memory_bytes(config: ModelConfig, cache_tokens: int = 0) -> int:
        return 4 * (config.parameters + cache_tokens * config.kv_values_per_token)

    @classmethod
    def check_fit(cls, config: ModelConfig, options: EngineOptions) -> None:
        if options.deterministic:
            raise BackendError(
                "deterministic=True needs backend='cuda' on a GPU, or backend='int8' on the CPU: Paddle's float32 "
                "sums depend a little on the batch"
            )
        place = _place(options)
        where = "this machine" if isinstance(place, paddle.CPUPlace) else "the GPU"
        int8 = "" if config.mixture else f", and backend='int8' {config.int8_weight_bytes / 1e9:.1f} GB on the CPU"
        advice = f"The cuda back end needs half of that{int8}. "
        check_weights_fit(cls.memory_bytes(config), _available_bytes(place, options), where, advice)

    def __init__(self, config: ModelConfig, tensors: Tensors, limit_ids: LimitIds, options: EngineOptions) -> None:
        self.limit_ids = limit_ids
        self._config = config
        self._place = _place(options)
        on_cpu = isinstance(self._place, paddle.CPUPlace)
        self.device = "CPU" if on_cpu else paddle.device.cuda.get_device_name(self._place)
        self._weights = load_weights(config, tensors, self._upload)
        spare = _available_bytes(self._place, options) * host.CACHE_SHARE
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
        paddle.base.core.set_num_threads(host.cpu_threads())  # a setting of the calling thread, and 1 by default
        with paddle.no_grad():
            return forward(PaddleOperations(self._config, self._cache, step, self._place), self._weights).numpy()

    def start(self, step: Step) -> Callable[[], StepResult]:
        return lambda: draw_tokens(self.logits(step), step, self.limit_ids)

    def _upload(self, array: np.ndarray) -> Any:
        return paddle.to_tensor(array.astype(np.float32, copy=False), place=self._place)

    def _zeros(self, pages: int) -> Any:
        shape = pages * self._config.kv_heads, PAGE, self._config.head_dim
        zeros = np.zeros(shape, np.float32)  # on the CPU these take memory only as pages come into use
        return paddle.from_dlpack(zeros) if isinstance(self._place, paddle.CPUPlace) else self._upload(zeros)


def _place(options: EngineOptions) -> Any:
    gpus = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    if options.device == "cpu" or (options.device is None and not gpus):
        options.refuse_gpu_options()
        return paddle.CPUPlace()
    if gpu_index(options.device) >= gpus:
        raise BackendError(f"device={options.device!r} needs that GPU and paddlepaddle-gpu; Paddle finds {gpus} GPUs")
    return paddle.CUDAPlace(gpu_index(options.device))


def _available_bytes(place: Any, options: EngineOptions) -> int:
    if not isinstance(place, paddle.CPUPlace):
        total = paddle.device.cuda.get_device_properties(place).total_memory
        return int(total * (options.gpu_memory_fraction or 0.9)) - paddle.device.cuda.memory_allocated(place)
    return host.available_bytes()
