"""What CuPy does not offer: cuBLAS inside a graph capture, overlapping launches, and Hopper's own instructions."""

import ctypes
import hashlib
import os
import struct
import sys
import weakref
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from thinklab.errors import BackendError
from thinklab.ops.kernels import compiler_options, kernel_source

# The GPU waits while the host launches a step that has no graph yet. Its layers repeat a few launches on other arrays.
REMEMBERED_LAUNCHES = 256

_FLOAT32, _BFLOAT16, _COMPUTE_32F, _DEFAULT_ALGORITHM = 0, 14, 68, -1
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_MAP_BFLOAT16, _MAP_SWIZZLE_128, _MAP_FETCH_256 = 9, 3, 3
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


@cache
def _driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def is_hopper() -> bool:
    return bool(cupy.cuda.Device().compute_capability == "90")


def _packed(value: Any) -> bytes:
    if isinstance(value, int):
        return struct.pack("i", value)
    if isinstance(value, float):
        return struct.pack("f", value)
    if isinstance(value, tuple):
        return b"".join(map(_packed, value)) + bytes(4)  # a struct may end in padding
    return value if isinstance(value, bytes) else struct.pack("Q", 0 if value is None else value.data.ptr)


class Launcher:
    """Launches RawKernels on `stream`, each free to start before the last has ended (see `await_inputs`)."""

    def __init__(self, stream: Any) -> None:
        self.hopper, self.multiprocessors = is_hopper(), cupy.cuda.Device().attributes["MultiProcessorCount"]
        overlaps = int(cupy.cuda.Device().compute_capability) >= 90
        self._prepared = lru_cache(REMEMBERED_LAUNCHES)(partial(_prepare, stream.ptr, overlaps))

    def __call__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        threads: int,
        *arguments: Any,
        shared_bytes: int = 0,
        cluster: tuple[int, int] = (1, 1),
    ) -> None:
        """An argument is an array, None (a null pointer), an int or a float (32 bits each), or a struct.

        A struct is given as bytes, or as a tuple of the others with its pointers first.
        """
        values = (ctypes.c_char_p * len(arguments))(*map(_packed, arguments))
        status = _driver().cuLaunchKernelEx(*self._prepared(kernel, grid, threads, shared_bytes, cluster), values, None)
        if status:
            _check(status, f"launching the kernel {kernel.name}")


def _prepare(
    stream: int, overlaps: bool, kernel: Any, grid: tuple[int, ...], threads: int, shared: int, cluster: tuple[int, int]
) -> tuple[Any, ctypes.c_void_p]:
    """The first two arguments of `cuLaunchKernelEx`."""
    if shared and kernel.max_dynamic_shared_size_bytes < shared:
        kernel.max_dynamic_shared_size_bytes = shared
    attributes = (_Attribute * 2)(
        _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)), _Attribute(_CLUSTER_DIMENSION, (*cluster, 1))
    )
    launch = _Launch((*grid, 1, 1)[:3], (threads, 1, 1), shared, stream, attributes, overlaps + (cluster != (1, 1)))
    return ctypes.byref(launch), ctypes.c_void_p(kernel.kernel.ptr)


def tensor_map(address: int, rows: int, columns: int, box_rows: int, box_columns: int) -> bytes:
    """Describes a bfloat16 matrix to Hopper's copy engine, which moves it in boxes (see `kernels/stages.cuh`)."""
    room = ctypes.create_string_buffer(128 + 64)
    aligned = -(-ctypes.addressof(room) // 64) * 64
    sizes, strides = (ctypes.c_uint64 * 2)(columns, rows), (ctypes.c_uint64 * 1)(2 * columns)
    box, steps = (ctypes.c_uint32 * 2)(box_columns, box_rows), (ctypes.c_uint32 * 2)(1, 1)
    matrix = _MAP_BFLOAT16, 2, ctypes.c_void_p(address), sizes, strides
    layout = box, steps, 0, _MAP_SWIZZLE_128, _MAP_FETCH_256, 0
    _check(_driver().cuTensorMapEncodeTiled(ctypes.c_void_p(aligned), *matrix, *layout), "describing a matrix")
    return ctypes.string_at(aligned, 128)


@cache
def hopper_kernel(operation: str, **constants: int) -> Any:
    """Like `load_kernel`, but for the target sm_90a, which CuPy cannot be asked for. It is kept in CuPy's cache."""
    nvrtc, source = cupy.cuda.nvrtc, kernel_source(f"{operation}.cu")
    options = (*compiler_options(constants), "-ftz=true", "-default-device", "-arch=sm_90a")
    key = hashlib.sha256(repr((source, options, nvrtc.getVersion())).encode()).hexdigest()
    path = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser() / f"thinklab-{key}.cubin"
    if not path.exists():
        program = nvrtc.createProgram(source, f"{operation}.cu", [], [])
        nvrtc.compileProgram(program, options)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(8).hex()}")  # another process may be compiling it too
        draft.write_bytes(nvrtc.getCUBIN(program))
        draft.replace(path)
        nvrtc.destroyProgram(program)
    return cupy.RawModule(path=str(path)).get_function(operation)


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
