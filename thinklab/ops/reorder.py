"""The reorder operator: the NumPy reference, the CuPy launch, and the checks in front of both."""

from typing import Any

import numpy as np

from thinklab.errors import InputError
from thinklab.ops.arrays import Array, checked, integer, is_paddle, on_gpu, one_device, to_host, vector
from thinklab.ops.kernels import ceil_div, load_kernel

_THREADS, _STRETCH = 256, 1024  # as in the kernel


def mixed_reorder_hidden_states(
    hidden_states: Any,
    seq_lens_encoder: Any,
    seq_lens_decoder: Any,
    seq_lens_this_time: Any,
    prefill_num_tokens: int,
    reverse: bool = False,
) -> Any:
    """Returns a new array with the rows of all prefill requests first, and those of all decode requests after.

    Args:
        hidden_states: `[tokens, hidden]`, in float32, float16 or bfloat16.
        seq_lens_encoder: Above 0 for each prefill request, int32.
        seq_lens_decoder: Above 0 for each decode request, int32.
        seq_lens_this_time: How many rows each request has, int32.
        prefill_num_tokens: How many rows the prefill requests have in all.
        reverse: Undo the reordering.

    Example:
        states, lengths = np.float32([[0], [1], [2]]), (np.int32([0, 2]), np.int32([9, 0]), np.int32([1, 2]))
        assert tl.ops.mixed_reorder_hidden_states(states, *lengths, 2).tolist() == [[1], [2], [0]]
    """
    states = checked("hidden_states", hidden_states, "float32", "float16", "bfloat16")
    if states.ndim != 2:
        raise InputError(f"hidden_states must have shape [tokens, hidden], not {list(states.shape)}")
    encoder = vector("seq_lens_encoder", seq_lens_encoder, "int32")
    decoder = vector("seq_lens_decoder", seq_lens_decoder, "int32", len(encoder))
    this_time = vector("seq_lens_this_time", seq_lens_this_time, "int32", len(encoder))
    prefill_rows = integer("prefill_num_tokens", prefill_num_tokens)
    lengths = {"seq_lens_encoder": encoder, "seq_lens_decoder": decoder, "seq_lens_this_time": this_time}
    with one_device(hidden_states=states, **lengths):
        _check_lengths({name: to_host(array) for name, array in lengths.items()}, len(states), prefill_rows)
        result = _empty_like(hidden_states if is_paddle(hidden_states) else states)
        out = checked("result", result, states.dtype.name)
        reorder_prechecked(states, out, encoder, this_time, prefill_rows, bool(reverse))
    return result


def reorder_prechecked(
    states: Array, out: Array, encoder: Array, this_time: Array, prefill_rows: int, reverse: bool
) -> None:
    """The operator on arguments known to be right, written into `out`. It does not synchronise."""
    if not on_gpu(states):
        order = grouped_order(encoder, this_time)
        if reverse:
            out[order] = states
        else:
            np.take(states, order, axis=0, out=out)
    elif states.size:
        row_bytes = states.shape[1] * states.itemsize
        unit = next(size for size in (16, 4, 2) if (row_bytes | states.data.ptr | out.data.ptr) % size == 0)
        units = states.nbytes // unit
        counts = np.int32(len(encoder)), np.int32(prefill_rows), np.int32(reverse)
        arguments = (states, out, encoder, this_time, *counts, np.int64(units), np.uint32(row_bytes // unit))
        kernel = load_kernel("mixed_reorder_hidden_states", f"mixed_reorder_hidden_states_{unit}")
        kernel((ceil_div(units, _STRETCH),), (_THREADS,), arguments)


def grouped_order(encoder: np.ndarray, this_time: np.ndarray) -> np.ndarray:
    """For each row of the forward result, the row of the input that it holds."""
    return np.argsort(np.repeat(encoder <= 0, this_time), kind="stable")


def _check_lengths(lengths: dict[str, np.ndarray], rows: int, prefill_rows: int) -> None:
    for name, values in lengths.items():
        if (values < 0).any():
            raise InputError(f"{name}[{np.argmax(values < 0)}] is negative")
    encoder, decoder, this_time = lengths.values()
    if (idle := (encoder == 0) & (decoder == 0) & (this_time > 0)).any():
        raise InputError(f"slot {np.argmax(idle)} is neither prefill nor decode, but seq_lens_this_time gives it rows")
    if (total := this_time.sum(dtype=np.int64)) != rows:
        raise InputError(f"seq_lens_this_time adds up to {total}, but hidden_states has {rows} rows")
    if (total := this_time[encoder > 0].sum(dtype=np.int64)) != prefill_rows:
        raise InputError(f"prefill_num_tokens is {prefill_rows}, but the prefill requests own {total} rows")


def _empty_like(states: Any) -> Any:
    # Paddle's clone keeps the tensor's place, and NumPy hands empty_like of a CuPy array to CuPy.
    return states.detach().clone() if is_paddle(states) else np.empty_like(states)
