"""8-bit matrix products by ONNX Runtime: a scale for each output of the weights, and one for each token."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from thinklab.engine.backends.int8 import excess, rows
from thinklab.engine.backends.int8.library import onnxruntime
from thinklab.engine.backends.int8.threads import Threads
from thinklab.ops.kernels import ceil_div

NO_GAIN = np.empty(0, np.float32)
# Weights in one product. With fewer the calls cost too much, and with more a thread waits long for the last one.
_FEWEST, _MOST = 1 << 18, 3 << 20
_ALIGNED = 64  # outputs


class Quantised(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray

    @classmethod
    def empty(cls, count: int, width: int) -> "Quantised":
        return cls(np.empty((count, width + -width % rows.ROTATED), np.uint8), np.empty(count, np.float32))


def quantise(x: np.ndarray, threads: Threads, gain: np.ndarray = NO_GAIN, eps: float = 0.0) -> Quantised:
    codes, scales = result = Quantised.empty(*x.shape)
    threads.over_rows(lambda part: rows.quantise(x[part], gain, eps, codes[part], scales[part]), x)
    return result


class Matrix:
    """Weights `[out, in]`, packed in blocks of outputs that the threads share out."""

    def __init__(self, weights: np.ndarray, threads: Threads) -> None:
        self._threads = threads
        blocks = min(threads.count * ceil_div(weights.size, threads.count * _MOST), ceil_div(weights.size, _FEWEST))
        size = _ALIGNED * ceil_div(len(weights), blocks * _ALIGNED)
        self._blocks: list[tuple[int, Any, np.ndarray, Any]] = []
        self._saturates = products_saturate()

        def pack(first: int) -> None:
            block = np.ascontiguousarray(weights[first : first + size], np.float32)
            codes, scales = Quantised.empty(*block.shape)
            rows.quantise(block, NO_GAIN, 0.0, codes, scales)
            taken = excess.take(codes) if self._saturates else None
            self._blocks.append((first, _session(codes), scales, taken))

        threads.each(pack, range(0, len(weights), size))

    def multiply(self, x: Quantised, out: np.ndarray, *, add: bool = False) -> np.ndarray:
        """`out = x @ weights.T` in float32, or `out +=`."""
        tiles = excess.by_pair(x.codes) if self._saturates else None

        def work(block: tuple[int, Any, np.ndarray, Any]) -> None:
            first, session, scales, taken = block
            sums = _run(session, x.codes)
            if taken:
                excess.add(*taken, tiles, sums)
            rows.add_scaled(sums, x.scales, scales, out, first, not add)

        self._threads.each(work, self._blocks)
        return out


@cache
def products_saturate() -> bool:
    """As they do on an x86 processor without VNNI."""
    largest = np.full((8, rows.ROTATED), 255, np.uint8)
    return bool((_run(_session(largest), largest) != rows.ROTATED * 127 * 127).any())


def _session(codes: np.ndarray) -> Any:
    """A product with constant weights, which ONNX Runtime packs once for its kernel."""
    make, kinds = onnx.helper, onnx.TensorProto
    # The weights come from a file of their own. Inside the graph they would be copied three times, and the holes that
    # this leaves in the heap take more memory than the model.
    weights = onnx.TensorProto(name="weights", data_type=kinds.INT8, dims=codes.T.shape, data_location=kinds.EXTERNAL)
    weights.external_data.add(key="location", value="weights")
    graph = make.make_graph(
        [make.make_node("MatMulInteger", ["x", "weights", "x_zero"], ["sums"])],
        "product",
        [make.make_tensor_value_info("x", kinds.UINT8, ["tokens", codes.shape[1]])],
        [make.make_tensor_value_info("sums", kinds.INT32, ["tokens", len(codes)])],
        [weights, make.make_tensor("x_zero", kinds.UINT8, [], [rows.ZERO])],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # each of many sessions would keep its own
    with tempfile.TemporaryDirectory() as temporary:
        graph_file = Path(temporary) / "product.onnx"
        rows.transposed(codes).tofile(graph_file.with_name("weights"))
        onnx.save(make.make_model(graph, ir_version=9, opset_imports=[make.make_opsetid("", 17)]), graph_file)
        return onnxruntime.InferenceSession(graph_file, options, providers=["CPUExecutionProvider"])


def _run(session: Any, codes: np.ndarray) -> np.ndarray:
    return session.run(["sums"], {"x": codes})[0]
