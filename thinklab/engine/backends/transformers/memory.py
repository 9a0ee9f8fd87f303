"""The device that PyTorch runs on, and its memory."""

import gc
import re
from typing import Any

import torch

from thinklab.engine.backends import host
from thinklab.engine.options import EngineOptions, gpu_index
from thinklab.errors import BackendError

_CACHE_SHARE = 0.4  # of what the weights leave. Snapshots may take half as much again, and a pass needs the rest
# Only CUDA's allocator has a class of error for it.
_SHORTAGE = re.compile(r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED", re.IGNORECASE)


class Shortage:
    """Swallows an error that says that memory ran out, and notes that it did."""

    happened = False

    def __enter__(self) -> "Shortage":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        said = isinstance(error, RuntimeError) and bool(_SHORTAGE.search(str(error)))
        self.happened = said or isinstance(error, MemoryError | torch.OutOfMemoryError)
        return self.happened


def release() -> None:
    """PyTorch keeps what it has freed, where neither another back end nor a worker could use it."""
    gc.collect()
    torch.cuda.empty_cache()


def choose_device(asked: str | None) -> Any:
    gpus = torch.cuda.device_count() if asked != "cpu" and torch.cuda.is_available() else 0
    if asked == "cpu" or (asked is None and not gpus):
        return torch.device("cpu")
    if gpu_index(asked) >= gpus:
        raise BackendError(f"device={asked!r} needs that GPU and a PyTorch built for it; PyTorch finds {gpus} GPUs")
    return torch.device("cuda", gpu_index(asked))


def device_name(device: Any) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def available_bytes(device: Any, options: EngineOptions) -> int:
    if device.type != "cuda":
        options.refuse_gpu_options()
        return host.available_bytes()
    (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    return min(free + torch.cuda.memory_reserved(device), int(total * (options.gpu_memory_fraction or 0.9))) - used


def cache_budget(device: Any, options: EngineOptions) -> int:
    """The bytes that the batch's cache may take. On the CPU, running out would end the process without an error."""
    return max(int(available_bytes(device, options) * _CACHE_SHARE), 0)
