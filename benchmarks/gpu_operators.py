"""The operators' part of gpu.py. Each is checked against its NumPy reference, then timed inside a graph."""

import statistics
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from thinklab.engine import sampler
from thinklab.engine.backends.cuda.driver import Launcher
from thinklab.engine.backends.cuda.sampling import sample
from thinklab.ops.limit import LimitRows, LimitTokens, limit_prechecked, speculate_limit_prechecked
from thinklab.ops.reorder import grouped_order, reorder_prechecked

# Prefill requests, their length, decode requests, hidden size.
REORDER_SHAPES = [(2, 4096, 254, 4096), (16, 2048, 240, 4096), (64, 512, 448, 8192), (8, 16, 1016, 4096)]
_COPY = cupy.RawKernel(
    """extern "C" __global__ void copy(const uint4* source, uint4* target, long long units) {
      const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
      if (i < units) target[i] = source[i];
    }""",
    "copy",
)


def microseconds(launch: Callable[[], Any], launches: int = 20) -> float:
    """The median time of a launch, from replays of a graph. A capture fails if anything in it synchronises."""
    launch()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(launches):
            launch()
        graph = stream.end_capture()
        graph.launch(stream)
        events = [stream.record()]
        for _ in range(15):
            graph.launch(stream)
            events.append(stream.record())
        stream.synchronize()
    return 1000 * statistics.median(map(cupy.cuda.get_elapsed_time, events, events[1:])) / launches


def copy_microseconds(source: Any, target: Any) -> float:
    """The faster of the driver's copy and a plain kernel: inside a graph the driver is slow at some sizes."""
    units = source.nbytes // 16

    def by_driver() -> None:
        target.data.copy_from_device_async(source.data, source.nbytes, cupy.cuda.get_current_stream())

    def by_kernel() -> None:
        _COPY((-(-units // 256),), (256,), (source, target, np.int64(units)))

    return min(microseconds(by_driver), microseconds(by_kernel))


def copy_bandwidth() -> float:
    """Bytes read plus written in a second, in a copy of 1 GiB."""
    source = cupy.random.default_rng(0).random(2**28, np.float32)
    return 2e6 * source.nbytes / copy_microseconds(source, cupy.empty_like(source))


def time_reorder(prefills: int, length: int, decodes: int, hidden: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    encoder = rng.permutation([length] * prefills + [0] * decodes).astype(np.int32)
    this_time = np.maximum(encoder, 1)
    states = cupy.random.default_rng(0).integers(0, 2**16, (int(this_time.sum()), hidden), np.uint32).astype(np.uint16)
    out, lengths = cupy.zeros_like(states), (cupy.asarray(encoder), cupy.asarray(this_time))
    ours = microseconds(lambda: reorder_prechecked(states, out, *lengths, prefills * length, False))
    if not (out == states[cupy.asarray(grouped_order(encoder, this_time))]).all():
        raise SystemExit("the reorder kernel disagrees with its reference")
    copy = copy_microseconds(states, out)
    return {
        "batch": f"{prefills} x {length} + {decodes}",
        "hidden": hidden,
        "megabytes": 2 * states.nbytes / 1e6,
        "microseconds": ours,
        "copy_microseconds": copy,
        "copy_fraction": copy / ours,
    }


def time_limit(width: int, batch: int = 1024) -> dict[str, Any]:
    """`width` 1 is the plain operator. The limits are far off, so that every launch does every row's full work."""

    def launcher(library: Any) -> tuple[Callable[[], None], list[Any]]:
        rng = np.random.default_rng(0)
        tokens = library.asarray(rng.integers(3, 40, (batch, width)))
        far, accepted = library.full(batch, 10**6, np.int32), library.full(batch, width, np.int32)
        status = library.asarray(rng.integers(0, 3, batch, np.int32))
        rows = LimitRows(far, far.copy(), library.full(batch, 50), status, library.zeros(batch, bool))
        ids = LimitTokens(library.asarray([1, 2]), library.asarray([9]), 9, False)
        if width == 1:
            return lambda: limit_prechecked(tokens.reshape(-1), rows, ids), [tokens, *rows]
        return lambda: speculate_limit_prechecked(tokens, accepted, rows, ids), [tokens, accepted, *rows]

    (on_host, expected), (on_gpu, found) = launcher(np), launcher(cupy)
    on_host()
    on_gpu()
    if not all((ours.get() == reference).all() for ours, reference in zip(found, expected, strict=True)):
        raise SystemExit("a limit kernel disagrees with its reference")
    return {
        "operator": "plain" if width == 1 else "speculative",
        "batch": batch,
        "microseconds": microseconds(on_gpu, 100),
    }


def time_top_p(batch: int = 32, vocabulary: int = 151_936) -> dict[str, float]:
    """What top-p without top-k adds to a step, on logits as flat as random weights give: its worst case."""
    logits = np.random.default_rng(0).standard_normal((batch, vocabulary), np.float32) * 0.6

    def time_with(top_k: int) -> float:
        settings = np.full(batch, 0.6, np.float32), np.full(batch, top_k, np.int32), np.full(batch, 0.95, np.float32)
        inputs = (
            logits,
            *settings,
            np.zeros(batch, np.float32),
            np.arange(batch, dtype=np.uint64),
            np.zeros(batch, np.int32),
        )
        stopped, sampled, emitted = cupy.zeros(batch, bool), cupy.zeros(batch, np.int64), cupy.zeros(batch, np.int64)
        on_gpu, *arguments = *map(cupy.asarray, inputs), stopped, sampled, emitted, None
        elapsed = microseconds(lambda: sample(Launcher(cupy.cuda.get_current_stream()), on_gpu, batch, 1, *arguments))
        np.testing.assert_array_equal(sampled.get(), sampler.sample(*inputs))
        return elapsed

    return {"batch": batch, "added_ms": (time_with(0) - time_with(20)) / 1000}
