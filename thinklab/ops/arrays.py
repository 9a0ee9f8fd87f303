"""Checks the operators' arguments. A RawKernel checks nothing, so every mistake has to be caught here."""

import operator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from thinklab.errors import InputError

Array: TypeAlias = Any  # a NumPy or CuPy array; CuPy is optional, so it cannot be named


class ArrayTypeError(InputError, TypeError):
    """An argument of the wrong type or dtype."""


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_paddle(value: Any) -> bool:
    return _library(value) == "paddle"


def on_gpu(array: Array) -> bool:
    return not isinstance(array, np.ndarray)


def to_host(array: Array) -> np.ndarray:
    return array.get() if on_gpu(array) else array


def view_paddle(tensor: Any) -> Array:
    """A NumPy or CuPy array over the memory of a Paddle tensor."""
    import ml_dtypes
    import paddle

    tensor = tensor.detach()
    if tensor.dtype == paddle.bfloat16:  # NumPy's DLPack has no bfloat16
        return view_paddle(tensor.view(paddle.int16)).view(ml_dtypes.bfloat16)
    if tensor.place.is_gpu_place():
        import cupy

        return cupy.from_dlpack(tensor)
    array = np.from_dlpack(tensor) if tensor.size else tensor.numpy()
    if not array.flags.writeable:
        raise InputError(f"Paddle {paddle.__version__} shares a CPU tensor read-only: use Paddle 3.3, or NumPy arrays")
    return array


def checked(name: str, value: Any, *dtypes: str, written: bool = False) -> Array:
    """`value` as a contiguous NumPy or CuPy array of one of `dtypes`, never copied."""
    if is_paddle(value):
        value = view_paddle(value)
    if not isinstance(value, np.ndarray) and _library(value) != "cupy":
        raise ArrayTypeError(f"{name} must be a NumPy or CuPy array or a Paddle tensor, not {type(value).__name__}")
    if value.dtype.name not in dtypes or not value.dtype.isnative:
        raise ArrayTypeError(f"{name} must have dtype {' or '.join(dtypes)}, not {value.dtype}")
    if not value.flags.c_contiguous:
        raise InputError(f"{name} must be contiguous")
    if written and not on_gpu(value) and not value.flags.writeable:
        raise InputError(f"{name} is updated in place, but it is read-only")
    return value


def vector(name: str, value: Any, dtype: str, length: int | None = None, *, written: bool = False) -> Array:
    """A flat view of an array shaped `[length]` or `[length, 1]`."""
    array = checked(name, value, dtype, written=written)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)) or length not in (None, array.shape[0]):
        size = "n" if length is None else length
        raise InputError(f"{name} must have shape [{size}] or [{size}, 1], not {list(array.shape)}")
    return array.reshape(-1)


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArrayTypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def one_device(**arrays: Array) -> AbstractContextManager[Any]:
    """Checks that the arrays lie on one device, and returns a context that makes it the current one."""
    places = {name: f"GPU {array.device.id}" if on_gpu(array) else "the CPU" for name, array in arrays.items()}
    first = next(iter(places))
    for name, place in places.items():
        if place != places[first]:
            raise InputError(
                f"all arrays must be on one device, but {first} is on {places[first]} and {name} on {place}"
            )
    return arrays[first].device if on_gpu(arrays[first]) else nullcontext()
