"""The limit operators: the NumPy reference, the CuPy launch, and the checks in front of both."""

from typing import Any, NamedTuple

import numpy as np

from thinklab.errors import InputError
from thinklab.ops.arrays import Array, checked, integer, on_gpu, one_device, to_host, vector
from thinklab.ops.kernels import ceil_div, load_kernel

_THREADS = 128


class LimitRows(NamedTuple):
    """The per-row arguments of both operators, flat."""

    max_think_lens: Array
    max_reply_lens: Array
    step_idx: Array
    limit_status: Array
    stop_flags: Array


class LimitTokens(NamedTuple):
    """The arguments that hold for the whole batch."""

    eos_token_ids: Array
    inject_token_ids: Array
    think_end_id: int
    decode_role: bool


def limit_thinking_content_length(
    next_tokens: Any,
    max_think_lens: Any,
    max_reply_lens: Any,
    step_idx: Any,
    limit_status: Any,
    stop_flags: Any,
    eos_token_ids: Any,
    inject_token_ids: Any,
    think_end_id: int,
    splitwise_role_is_decode: bool = False,
) -> None:
    """Holds each row's newest token to its thinking and response limits, in place.

    Args:
        next_tokens: Each row's newest token, int64. It is replaced where a limit forces another.
        max_think_lens: Each row's thinking limit, int32. A negative limit is no limit.
        max_reply_lens: Each row's response limit, int32. It grows by 2 when the model closes its thinking itself.
        step_idx: The number of tokens generated before this one, int64.
        limit_status: Each row's status, int32, which starts at 0 and is updated.
        stop_flags: True for rows to leave alone.
        eos_token_ids: The EOS ids, int64. The first is forced at the response limit.
        inject_token_ids: The sequence to inject at the thinking limit, int64.
        think_end_id: The id of the closing marker.
        splitwise_role_is_decode: Whether another node has already generated each row's first token.

    Example:
        tokens, step, status = np.array([5]), np.array([8]), np.zeros(1, np.int32)
        limits, ids = (np.int32([8]), np.int32([-1])), (np.array([False]), np.array([701]), np.array([703]), 703)
        tl.ops.limit_thinking_content_length(tokens, *limits, step, status, *ids)
        assert tokens[0] == 703
    """
    tokens = vector("next_tokens", next_tokens, "int64", written=True)
    rows = _checked_rows(len(tokens), max_think_lens, max_reply_lens, step_idx, limit_status, stop_flags)
    ids = _checked_tokens(eos_token_ids, inject_token_ids, think_end_id, splitwise_role_is_decode)
    with _device(rows, ids, next_tokens=tokens):
        limit_prechecked(tokens, rows, ids)


def speculate_limit_thinking_content_length(
    next_tokens: Any,
    max_think_lens: Any,
    max_reply_lens: Any,
    step_idx: Any,
    limit_status: Any,
    accept_num: Any,
    stop_flags: Any,
    eos_token_ids: Any,
    inject_token_ids: Any,
    think_end_id: int,
    splitwise_role_is_decode: bool = False,
) -> None:
    """The limit operator over the accepted tokens of a speculative step, in place.

    A forced token ends its row: `accept_num` shrinks to include it, and `step_idx` drops by the number discarded.

    Args:
        next_tokens: The tokens, int64, as `[batch, tokens_per_step]`.
        max_think_lens: Each row's thinking limit, int32. A negative limit is no limit.
        max_reply_lens: Each row's response limit, int32. It grows by 2 when the model closes its thinking itself.
        step_idx: The step of each row's last accepted token, int64.
        limit_status: Each row's status, int32, which starts at 0 and is updated.
        accept_num: How many tokens of each row were accepted, int32.
        stop_flags: True for rows to leave alone.
        eos_token_ids: The EOS ids, int64. The first is forced at the response limit.
        inject_token_ids: The sequence to inject at the thinking limit, int64.
        think_end_id: The id of the closing marker.
        splitwise_role_is_decode: Whether another node has already generated each row's first token.

    Example:
        tokens, step, status = np.array([[5, 6]]), np.array([8]), np.zeros(1, np.int32)
        limits, ids = (np.int32([8]), np.int32([-1])), (np.array([False]), np.array([701]), np.array([703]), 703)
        tl.ops.speculate_limit_thinking_content_length(tokens, *limits, step, status, np.int32([2]), *ids)
        assert tokens.tolist() == [[5, 703]]
    """
    tokens = checked("next_tokens", next_tokens, "int64", written=True)
    if tokens.ndim != 2:
        raise InputError(f"next_tokens must have shape [batch, tokens_per_step], not {list(tokens.shape)}")
    batch, width = tokens.shape
    checked("step_idx", step_idx, "int64", written=True)
    rows = _checked_rows(batch, max_think_lens, max_reply_lens, step_idx, limit_status, stop_flags)
    accepted = vector("accept_num", accept_num, "int32", batch, written=True)
    ids = _checked_tokens(eos_token_ids, inject_token_ids, think_end_id, splitwise_role_is_decode)
    with _device(rows, ids, next_tokens=tokens, accept_num=accepted):
        # Reading lengths back is a synchronisation, which a graph capture forbids; the kernel clamps them anyway.
        if not _capturing(accepted) and (to_host(accepted) > width).any():
            raise InputError(f"accept_num holds {int(accepted.max())}, but a row of next_tokens has {width} tokens")
        speculate_limit_prechecked(tokens, accepted, rows, ids)


def limit_prechecked(tokens: Array, rows: LimitRows, ids: LimitTokens) -> None:
    """The plain operator on arguments known to be right. It does not synchronise."""
    if not on_gpu(tokens):
        _limit_reference(tokens, rows.step_idx, _live(rows), rows, ids)
    elif batch := len(tokens):
        kernel = load_kernel("limit_thinking_content_length")
        kernel((ceil_div(batch, _THREADS),), (_THREADS,), (tokens, *rows, *_kernel_arguments(ids), np.int32(batch)))


def speculate_limit_prechecked(tokens: Array, accept_num: Array, rows: LimitRows, ids: LimitTokens) -> None:
    """The speculative operator on arguments known to be right. It does not synchronise."""
    batch, width = tokens.shape
    if not on_gpu(tokens):
        _speculate_reference(tokens, accept_num, rows, ids)
    elif batch and width:
        per_row = (*rows[:-1], accept_num, rows.stop_flags)
        arguments = (tokens, *per_row, *_kernel_arguments(ids), np.int32(batch), np.int32(width))
        load_kernel("speculate_limit_thinking_content_length")((ceil_div(batch, _THREADS),), (_THREADS,), arguments)


def _live(rows: LimitRows) -> np.ndarray:
    return ~rows.stop_flags & ((rows.max_think_lens >= 0) | (rows.max_reply_lens >= 0))


def _limit_reference(
    tokens: np.ndarray, step: np.ndarray, live: np.ndarray, rows: LimitRows, ids: LimitTokens
) -> np.ndarray:
    """Advances the `live` rows over one token each, and returns the rows whose token was forced."""
    think_limit, reply_limit = rows.max_think_lens, rows.max_reply_lens
    closed = len(ids.inject_token_ids) + 1
    before = np.maximum(rows.limit_status, 0)
    status = before.copy()

    natural = live & (status == 0) & (tokens == ids.think_end_id)
    status[natural] = closed
    reply_limit[natural & (reply_limit >= 0)] += 2

    limited = live & (think_limit >= 0)
    eos = (tokens[:, None] == ids.eos_token_ids).any(axis=1) & (closed > 1)
    triggered = limited & (status == 0) & ((step == think_limit) | (think_limit == 0) | eos)
    status[triggered] = 1 + (ids.decode_role & (think_limit[triggered] == 0))

    injecting = limited & (status >= 1) & (status < closed)
    tokens[injecting] = ids.inject_token_ids[status[injecting] - 1]
    status[injecting] += 1

    replying = live & (reply_limit >= 0) & ((status > closed) | (before == closed))
    counted = np.maximum(status - closed - 1, 0) + 1
    spent = replying & (counted > reply_limit)
    tokens[spent] = ids.eos_token_ids[0]
    status[replying] = closed + 1 + np.minimum(counted, reply_limit)[replying]

    rows.limit_status[live] = status[live]
    return injecting | spent


def _speculate_reference(tokens: np.ndarray, accept_num: np.ndarray, rows: LimitRows, ids: LimitTokens) -> None:
    first_step = rows.step_idx - accept_num + 1
    live = _live(rows)
    for j in range(tokens.shape[1]):
        forced = _limit_reference(tokens[:, j], first_step + j, live & (j < accept_num), rows, ids)
        accept_num[forced] = j + 1
        rows.step_idx[forced] = first_step[forced] + j


def _kernel_arguments(ids: LimitTokens) -> tuple[Any, ...]:
    eos, inject = ids.eos_token_ids, ids.inject_token_ids
    return eos, inject, np.int64(ids.think_end_id), np.int32(ids.decode_role), np.int32(len(eos)), np.int32(len(inject))


def _checked_rows(batch: int, think: Any, reply: Any, step: Any, status: Any, stop: Any) -> LimitRows:
    return LimitRows(
        vector("max_think_lens", think, "int32", batch),
        vector("max_reply_lens", reply, "int32", batch, written=True),
        vector("step_idx", step, "int64", batch),
        vector("limit_status", status, "int32", batch, written=True),
        vector("stop_flags", stop, "bool", batch),
    )


def _checked_tokens(eos: Any, inject: Any, think_end_id: Any, decode_role: Any) -> LimitTokens:
    eos = vector("eos_token_ids", eos, "int64")
    if len(eos) == 0:
        raise InputError("eos_token_ids must hold at least one id, to end a response at its limit")
    inject = vector("inject_token_ids", inject, "int64")
    return LimitTokens(eos, inject, integer("think_end_id", think_end_id), bool(decode_role))


def _device(rows: LimitRows, ids: LimitTokens, **others: Array) -> Any:
    return one_device(
        **others, **rows._asdict(), eos_token_ids=ids.eos_token_ids, inject_token_ids=ids.inject_token_ids
    )


def _capturing(array: Array) -> bool:
    if not on_gpu(array):
        return False
    import cupy

    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())
