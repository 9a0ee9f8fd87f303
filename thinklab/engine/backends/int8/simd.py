"""Vectors of floats for Numba kernels. LLVM maps them to whatever registers the processor has.

Attention keeps eight sums in registers while it streams the cache, which no automatic vectoriser does for it.
Arrays are addressed by their flat index, and nothing is checked.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
# Eight sums of 16 would take all of AVX2's registers, and spilling them halves the speed.
LANES = 16 if "+avx512f" in _FEATURES else 8
_INT = ir.IntType(32)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)

# Kernels release the GIL, since Python threads share them out. With NumPy's error model, division needs no branch.
kernel = numba.njit(nogil=True, cache=True, error_model="numpy")


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"thinklab.float32x{LANES}")


_VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """The address of `array[index]`, which are an intrinsic's first two arguments."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.Constant(_WORDS, [0] * LANES))


@intrinsic
def zeros(_: Any) -> Any:
    return _VECTOR(), lambda *_: ir.Constant(_FLOATS, [0.0] * LANES)


@intrinsic
def load(_: Any, floats: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, _FLOATS), align=4)

    return _VECTOR(floats, types.intp), emit


@intrinsic
def store(_: Any, floats: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, _FLOATS), align=4)

    return types.void(floats, types.intp, _VECTOR), emit


@intrinsic
def broadcast(_: Any, floats: Any, index: Any) -> Any:
    """One float in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _spread(builder, builder.load(_address(context, builder, signature, arguments, ir.FloatType())))

    return _VECTOR(floats, types.intp), emit


@intrinsic
def load_pairs(_: Any, words: Any, index: Any) -> Any:
    """The low and the high bfloat16 of each word. A bfloat16 is the upper half of a float32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        packed = builder.load(_address(context, builder, signature, arguments, _WORDS), align=4)
        low = builder.shl(packed, ir.Constant(_WORDS, [16] * LANES))
        high = builder.and_(packed, ir.Constant(_WORDS, [-(1 << 16)] * LANES))
        return context.make_tuple(builder, signature.return_type, [builder.bitcast(x, _FLOATS) for x in (low, high)])

    return types.UniTuple(_VECTOR, 2)(words, types.intp), emit


@intrinsic
def add_bytes(_: Any, integers: Any, index: Any, signed_bytes: Any, first: Any, factor: Any) -> Any:
    """Adds a vector of bytes, times `factor`, to one of 32-bit integers in memory."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[2])(context, builder, arguments[2]).data
        source = builder.bitcast(builder.gep(data, [arguments[3]]), ir.VectorType(ir.IntType(8), LANES).as_pointer())
        products = builder.mul(builder.sext(builder.load(source, align=1), _WORDS), _spread(builder, arguments[4]))
        target = _address(context, builder, signature, arguments, _WORDS)
        builder.store(builder.add(builder.load(target, align=4), products), target, align=4)

    return types.void(integers, types.intp, signed_bytes, types.intp, types.int32), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        for_reading, keep_close, data = _INT(0), _INT(3), _INT(1)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, for_reading, keep_close, data])

    return types.void(array, types.intp), emit


@intrinsic
def add(_: Any, a: Any, b: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda _, builder, __, arguments: builder.fadd(*arguments)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32"), arguments
        )

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def largest(_: Any, vector: Any, other: Any) -> Any:
    """The larger value in each lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return _VECTOR(_VECTOR, _VECTOR), emit


@numba.njit(inline="always")
def exp(x: Any) -> Any:
    """e^x in float32, to a few units in the last place. Unlike a call of libm, it lets a loop be vectorised."""
    f = np.float32
    x = min(max(x, f(-87)), f(87))
    power = np.floor(x * f(1.442695041) + f(0.5))
    r = x - power * f(0.693359375) + power * f(2.12194440e-4)  # ln 2 in two parts, of which the first is exact
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * (f(1 / 24) + r * (f(1 / 120) + r * f(1 / 720))))))
    return series * np.int32((np.int32(power) + 127) << 23).view(np.float32)
