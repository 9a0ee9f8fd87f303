"""The KV cache on the GPU. It takes memory as pages come into use, so that a small job leaves the card to others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import ml_dtypes
import numpy as np

from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE
from thinklab.errors import BackendError

_FIRST_BYTES = 1 << 28
_GROWTH = 4


def tokens_in(memory: int, config: ModelConfig) -> int:
    """The largest cache that `memory` bytes allow. While it grows, one layer exists twice."""
    layers = len(config.paged_layers)
    return memory * layers // (layers + 1) // (2 * config.kv_values_per_token + 4)


class KvCache:
    """`layers[i]` is shaped `[pages, KV heads, 2, PAGE, head_dim]`. `in_row` of common.cuh orders a row.

    `tokens`, shaped `[pages, PAGE]`, has the token at each of these places, to draft from. `addresses` has
    those of the layers, for a kernel that visits them all.
    """

    def __init__(self, config: ModelConfig, most_pages: int) -> None:
        self._config, self._most_pages = config, most_pages
        self._page_bytes = 2 * PAGE * config.kv_values_per_token
        self._pages = 0
        self.layers: dict[int, Any] = dict.fromkeys(config.paged_layers)
        self.tokens: Any = None
        self.addresses: Any = None

    @property
    def nbytes(self) -> int:
        return self._pages * self._page_bytes

    def reserve(self, pages: int) -> bool:
        """Makes room for `pages`, a layer at a time. Returns whether the arrays moved."""
        if pages <= self._pages:
            return False
        config = self._config
        pages = min(max(pages, self._pages * _GROWTH, _FIRST_BYTES // self._page_bytes), self._most_pages)
        shape = pages, config.kv_heads, 2, PAGE, config.head_dim
        with growing("the KV cache", pages * self._page_bytes):
            self.tokens = grown(self.tokens, (pages, PAGE), np.int32)
            for index in self.layers:
                self.layers[index] = grown(self.layers[index], shape, ml_dtypes.bfloat16)
            self.addresses = cupy.asarray([layer.data.ptr for layer in self.layers.values()], np.uint64, blocking=True)
        self._pages = pages
        return True


@contextmanager
def growing(what: str, nbytes: int) -> Iterator[None]:
    try:
        yield
    except (cupy.cuda.runtime.CUDARuntimeError, MemoryError) as error:
        raise BackendError(
            f"{what} could not grow to {nbytes / 1e9:.1f} GB, because something else has taken GPU memory since this "
            f"work began ({error}). Free it, or lower gpu_memory_fraction."
        ) from None


def grown(old: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    new = cupy.empty(shape, dtype)
    if old is not None:
        new.data.copy_from_device_async(old.data, old.nbytes, cupy.cuda.get_current_stream())
        cupy.cuda.get_current_stream().synchronize()
    return new
