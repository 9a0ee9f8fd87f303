"""Linear layers as cuBLAS products with small kernels around them, for the steps that `products.py` does not take.

Cards other than Hopper have no clusters to spread a small matrix over, so with few tokens they use `thin_linear`.
"""

from typing import Any

import cupy
import ml_dtypes

from thinklab.engine.backends.cuda.driver import Cublas, Launcher
from thinklab.engine.backends.cuda.packed import Packed, packings
from thinklab.engine.config import ModelConfig
from thinklab.engine.weights import Linear
from thinklab.ops.kernels import ceil_div, load_kernel

_THIN_TOKENS = 8  # up to here that kernel beats cuBLAS and the launches around it
_STORE_BFLOAT16, _STORE_FLOAT32, _ADD_FLOAT32 = range(3)


class UnfusedProducts:
    def __init__(
        self, config: ModelConfig, launch: Launcher, stream: Any, normed: Any, gate_up: Any, widest: int
    ) -> None:
        """`widest` is the longer side of the largest matrix."""
        self._config, self._launch, self._cublas = config, launch, Cublas(stream)
        self._normed, self._gate_up = normed, gate_up
        self._unpacked = cupy.empty(widest * config.hidden if packings(config)[0] else 0, ml_dtypes.bfloat16)

    def linear(
        self, x: Any, linear: Linear, out: Any, tokens: int, *, norm: Any = None, rows: Any = None, add: bool = False
    ) -> None:
        """`rows` picks the rows of `x` to take, and needs a `norm`."""
        config, float32 = self._config, out.itemsize == 4
        if _is_thin(tokens, linear):
            output = _ADD_FLOAT32 if add else _STORE_FLOAT32 if float32 else _STORE_BFLOAT16
            self._thin(x, linear, out, tokens, norm, rows, output)
            return
        if norm is not None:
            arguments = x, rows, norm, self._normed, config.hidden, float(config.norm_eps)
            # One load for each thread is the shortest wait; with many tokens, small blocks keep more in flight.
            warps = min(ceil_div(config.hidden, 4 * 32), 32 if tokens <= 256 else 8)
            self._launch(load_kernel("rms_norm"), (tokens,), 32 * warps, *arguments)
            x = self._normed
        self._cublas.linear(x, self._plain(linear.weight), out, tokens, add=add)
        if linear.bias is not None:
            width = len(linear.bias)
            self._launch(load_kernel("add_bias"), (tokens, ceil_div(width, 256)), 256, out, linear.bias, width, float32)

    def swiglu(self, x: Any, norm: Any, gate_up: Linear, out: Any, tokens: int) -> None:
        if _is_thin(tokens, gate_up):
            self._thin(x, gate_up, out, tokens, norm, None, _STORE_BFLOAT16, gated=True)
            return
        self.linear(x, gate_up, self._gate_up, tokens, norm=norm)
        units = self._config.intermediate // 8
        self._launch(load_kernel("swiglu"), (tokens, ceil_div(units, 128)), 128, self._gate_up, out, units)

    def _plain(self, weight: Any) -> Any:
        if not isinstance(weight, Packed):
            return weight
        rows, inputs = weight.shape
        kernel, grid = (
            load_kernel("unpack_weights", PACKING=weight.packing),
            (ceil_div(inputs, 256), ceil_div(rows, 16)),
        )
        self._launch(kernel, grid, 128, weight.units, self._unpacked, rows, inputs)
        return self._unpacked[: rows * inputs].reshape(rows, inputs)

    def _thin(
        self, x: Any, linear: Linear, out: Any, tokens: int, norm: Any, rows: Any, output: int, *, gated: bool = False
    ) -> None:
        outputs, inputs = out.shape[1], linear.weight.shape[1]
        kernel = load_kernel("thin_linear", NORM=norm is not None, GATED=gated, OUTPUT=output)
        sizes = tokens, inputs, outputs, float(self._config.norm_eps)
        self._launch(kernel, (ceil_div(outputs, 8),), 256, x, rows, norm, linear.weight, linear.bias, out, *sizes)


def _is_thin(tokens: int, linear: Linear) -> bool:
    return tokens <= _THIN_TOKENS and linear.weight.shape[1] % 32 == 0 and not isinstance(linear.weight, Packed)
