"""The two things that CuPy does not offer: cuBLAS inside a graph capture, and overlapping launches."""

import ctypes
import sys
import weakref
from typing import Any

import cupy
import numpy as np

from thinklab.errors import BackendError

_FLOAT32, _BFLOAT16, _COMPUTE_32F, _DEFAULT_ALGORITHM = 0, 14, 68, -1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


def _check(status: int, what: str) -> None:
    if status:
        raise BackendError(f"{what} failed with status {status}")


def _pointer(array: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if array is None else array.data.ptr)


class Launcher:
    """Launches RawKernels on `stream`, each free to start before the last has ended (see `await_inputs`)."""

    def __init__(self, stream: Any) -> None:
        self._launch = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuLaunchKernelEx
        self._overlap = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
        overlaps = int(cupy.cuda.Device().compute_capability) >= 90
        self._config = _Launch(stream=stream.ptr, attributes=ctypes.pointer(self._overlap), attribute_count=overlaps)

    def __call__(
        self, kernel: Any, grid: tuple[int, ...], threads: int, *arguments: Any, shared_bytes: int = 0
    ) -> None:
        """An argument is an array, None (a null pointer), an int (32 bits) or a float (32 bits)."""
        if shared_bytes and kernel.max_dynamic_shared_size_bytes < shared_bytes:
            kernel.max_dynamic_shared_size_bytes = shared_bytes
        values = [
            ctypes.c_int(value)
            if isinstance(value, int)
            else ctypes.c_float(value)
            if isinstance(value, float)
            else _pointer(value)
            for value in arguments
        ]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        config = self._config
        config.grid, config.block, config.shared_bytes = (*grid, 1, 1)[:3], (threads, 1, 1), shared_bytes
        status = self._launch(ctypes.byref(config), ctypes.c_void_p(kernel.kernel.ptr), addresses, None)
        _check(status, f"launching the kernel {kernel.name}")


class Cublas:
    """A cuBLAS handle of our own on `stream`, since CuPy refuses every cuBLAS call during a capture."""

    def __init__(self, stream: Any) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # comes with CuPy

        try:
            library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (RuntimeError, OSError) as error:
            raise BackendError(f"cuBLAS was not found: install thinklab's cuda12 or cuda13 extra ({error})") from None
        self._gemm = library.cublasGemmEx
        self._handle = ctypes.c_void_p()
        _check(library.cublasCreate_v2(ctypes.byref(self._handle)), "starting cuBLAS")
        weakref.finalize(self, library.cublasDestroy_v2, self._handle).atexit = False
        self._workspace = cupy.empty(_WORKSPACE_BYTES, np.uint8)
        _check(library.cublasSetStream_v2(self._handle, ctypes.c_void_p(stream.ptr)), "cublasSetStream")
        size = ctypes.c_size_t(_WORKSPACE_BYTES)
        _check(library.cublasSetWorkspace_v2(self._handle, _pointer(self._workspace), size), "cublasSetWorkspace")

    def linear(self, x: Any, weight: Any, out: Any, tokens: int, *, add: bool = False) -> None:
        """`out = x @ weight.T`, or `out +=`, over the first `tokens` rows. `out` is bfloat16 or float32."""
        outputs, inputs = weight.shape
        alpha, beta = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(add))
        factors = _pointer(weight), _BFLOAT16, inputs, _pointer(x), _BFLOAT16, inputs
        result = _pointer(out), _FLOAT32 if out.itemsize == 4 else _BFLOAT16, outputs
        # cuBLAS is column-major, so this asks for the transpose: weight @ x.T.
        shape = 1, 0, outputs, tokens, inputs
        status = self._gemm(self._handle, *shape, alpha, *factors, beta, *result, _COMPUTE_32F, _DEFAULT_ALGORITHM)
        _check(status, "a cuBLAS matrix product")
