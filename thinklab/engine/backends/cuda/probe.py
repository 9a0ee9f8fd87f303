"""Whether the cuda back end can run here. This file imports without CuPy."""

import shutil
from importlib.util import find_spec

from thinklab.engine.config import ModelConfig
from thinklab.engine.options import gpu_index


def gpu_present() -> bool:
    """Whether this machine looks meant for GPU work, so that running on its CPU would be a surprise."""
    return shutil.which("nvidia-smi") is not None or find_spec("cupy") is not None


def missing_kernels(config: ModelConfig) -> str | None:
    """What the model has that the kernels do not take."""
    mixture, net = config.mixture, config.delta_net
    widths = [config.hidden, config.intermediate, *([mixture.intermediate] if mixture else [])]
    if config.head_dim % 16 or config.head_dim > 256:
        return f"heads of size {config.head_dim}, and not a multiple of 16 up to 256"
    if any(width % 8 for width in widths):
        return f"the widths {' and '.join(map(str, widths))}, and not multiples of 8"
    if mixture and mixture.slots > 32:
        return f"{mixture.slots} experts for each token, and not at most 32"
    if config.window and config.heads > 64 * config.kv_heads:
        return "a window and more than 64 heads for each KV head"
    if net and (net.value_heads % 2 or any(size % 4 or size > 128 for size in (net.key_dim, net.value_dim))):
        return "DeltaNet heads that are odd in number, or whose size is not a multiple of 4 up to 128"
    if net and not 2 <= net.kernel <= 16:
        return f"a convolution over {net.kernel} tokens, and not 2 to 16"
    return None


def cuda_obstacle(device: str | None = None) -> str | None:
    """Why the cuda back end cannot run, or None if it can."""
    try:
        import cupy
    except Exception as error:  # conda's build raises TypeError where its environment is not activated
        state = "is not installed" if getattr(error, "name", None) == "cupy" else f"does not import ({error!s:.200})"
        return f"it needs an NVIDIA GPU and CuPy, and CuPy {state} (install thinklab's cuda12 or cuda13 extra)"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return f"CuPy finds no NVIDIA GPU ({error})"
    index = gpu_index(device)
    if index >= count:
        return f"there is no GPU {index}: CuPy finds {count}"
    if int(cupy.cuda.Device(index).compute_capability) < 80:
        return "its kernels need bfloat16 tensor cores (compute capability 8.0), which this GPU lacks"
    return None
