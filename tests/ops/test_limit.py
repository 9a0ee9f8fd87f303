import gzip
import json

import numpy as np
import pytest

from tests.ops.libraries import LIBRARIES, convert, to_numpy
from tests.shared_data import shared
from thinklab import ops
from thinklab.errors import InputError

DTYPES = {
    **dict.fromkeys(["next_tokens", "step_idx", "eos_token_ids", "inject_token_ids"], np.int64),
    **dict.fromkeys(["max_think_lens", "max_reply_lens", "limit_status", "accept_num"], np.int32),
    "stop_flags": np.bool_,
}
END, EOS = 9, 2


def arrays(library, **values):
    return {k: convert(np.array(v, DTYPES[k]), library) if k in DTYPES else v for k, v in values.items()}


def call(arguments):
    speculative = "accept_num" in arguments
    (ops.speculate_limit_thinking_content_length if speculative else ops.limit_thinking_content_length)(**arguments)


def run_row(library, tokens, think, reply, inject=(END,), decode_role=False, first_step=0):
    state = arrays(library, max_think_lens=[think], max_reply_lens=[reply], limit_status=[0], stop_flags=[False])
    state |= arrays(library, eos_token_ids=[EOS, 3], inject_token_ids=inject)
    emitted = []
    for step, token in enumerate(tokens, first_step):
        now = arrays(library, next_tokens=[token], step_idx=[step])
        call(state | now | {"think_end_id": END, "splitwise_role_is_decode": decode_role})
        emitted.append(to_numpy(now["next_tokens"]).item())
    return emitted


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("file", ["limit", "speculate"])
def test_matches_the_vectors_recorded_from_fastdeploy(library, file):
    cases = [json.loads(line) for line in gzip.decompress(shared(f"vectors/{file}.jsonl.gz").read_bytes()).splitlines()]
    assert len(cases) > 100
    for case in cases:
        steps = case.pop("steps")
        state = arrays(library, **case, limit_status=[0] * len(case["max_think_lens"]))
        for step in steps:
            after = step.pop("after")
            state |= arrays(library, **step)
            call(state)
            assert {name: to_numpy(state[name]).tolist() for name in after} == after


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("tokens", "options", "expected"),
    [
        ([5] * 6, {"think": 2, "reply": 2}, [5, 5, END, 5, 5, EOS]),
        ([5] * 4, {"think": 0, "reply": 1, "inject": (7, END)}, [7, END, 5, EOS]),
        ([5, END, 5, 5, 5, 5], {"think": 1, "reply": 1}, [5, END, 5, 5, 5, EOS]),
        ([5, 3, 5], {"think": 8, "reply": -1}, [5, END, 5]),
        ([5, 3], {"think": -1, "reply": 1}, [5, 3]),
        ([5] * 4, {"think": 1, "reply": 1, "inject": ()}, [5, 5, 5, EOS]),
        ([5] * 3, {"think": 0, "reply": 1, "inject": (7, END), "decode_role": True, "first_step": 1}, [END, 5, EOS]),
    ],
    ids=["budget", "zero", "natural gains two", "eos closes", "no thinking limit", "no injection", "decode role"],
)
def test_each_step_of_the_specification(library, tokens, options, expected):
    assert run_row(library, tokens, **options) == expected


def random_state(rng, batch, width=None):
    state = {
        "next_tokens": rng.integers(0, 12, (batch, width) if width else batch),
        "max_think_lens": rng.integers(-2, 6, batch),
        "max_reply_lens": rng.integers(-2, 5, batch),
        "step_idx": rng.integers(0, 8, batch),
        "limit_status": rng.integers(-3, 9, batch) * rng.integers(0, 2, batch),
        "stop_flags": rng.random(batch) < 0.1,
        "eos_token_ids": [EOS, 3, 4][: rng.integers(1, 4)],
        "inject_token_ids": [7, 8, 6, END][rng.integers(0, 5) :],
        "think_end_id": END,
        "splitwise_role_is_decode": bool(rng.integers(2)),
    }
    return state | ({"accept_num": rng.integers(0, width + 1, batch)} if width else {})


@pytest.mark.gpu
@pytest.mark.parametrize("width", [None, 1, 5])
def test_kernel_agrees_with_the_reference_on_random_states(width):
    rng = np.random.default_rng(0)
    for batch in [0, 1, 17, 129, 1025] * 8:
        state = random_state(rng, batch, width)
        host, device = arrays("numpy", **state), arrays("cupy", **state)
        call(host)
        call(device)
        for name in state.keys() & DTYPES.keys():
            np.testing.assert_array_equal(device[name].get(), host[name], err_msg=name)


def test_a_speculative_row_is_the_plain_operator_token_by_token():
    rng = np.random.default_rng(1)
    for _ in range(300):
        state = random_state(rng, 1, 4)
        whole = arrays("numpy", **state)
        call(whole)
        accepted, kept = int(state.pop("accept_num")[0]), int(whole["accept_num"][0])
        plain = arrays("numpy", **state)
        for j in range(kept):
            plain |= arrays(
                "numpy", next_tokens=state["next_tokens"][:, j], step_idx=state["step_idx"] - accepted + 1 + j
            )
            call(plain)
            assert plain["next_tokens"][0] == whole["next_tokens"][0, j]
        assert whole["step_idx"][0] == state["step_idx"][0] - (accepted - kept)
        assert (plain["limit_status"], plain["max_reply_lens"]) == (whole["limit_status"], whole["max_reply_lens"])


@pytest.mark.parametrize("library", LIBRARIES)
def test_columns_are_updated_in_place(library):
    state = random_state(np.random.default_rng(2), 40)
    flat = arrays("numpy", **state)
    columns = arrays(library, **{k: np.array(v)[:, None] if k in DTYPES else v for k, v in state.items()})
    call(flat)
    call(columns)
    assert (flat["next_tokens"] != state["next_tokens"]).any()
    for name in ("next_tokens", "limit_status", "max_reply_lens"):
        np.testing.assert_array_equal(to_numpy(columns[name])[:, 0], flat[name])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("width", "name", "value", "message"),
    [
        (None, "next_tokens", np.zeros(4, np.int32), "next_tokens must have dtype int64"),
        (None, "limit_status", np.zeros(3, np.int32), r"limit_status must have shape \[4\]"),
        (None, "step_idx", np.zeros((4, 2), np.int64), "step_idx must have shape"),
        (None, "stop_flags", np.zeros(4, np.uint8), "stop_flags must have dtype bool"),
        (None, "eos_token_ids", np.zeros(0, np.int64), "at least one id"),
        (None, "max_think_lens", [1, 2, 3, 4], "not list"),
        (None, "think_end_id", 1.5, "must be an integer"),
        (3, "accept_num", np.array([1, 4, 0, 0], np.int32), "accept_num holds 4"),
        (3, "next_tokens", np.zeros(4, np.int64), "tokens_per_step"),
    ],
)
def test_bad_arguments_raise_and_change_nothing(library, width, name, value, message):
    state = random_state(np.random.default_rng(3), 4, width)
    arguments = arrays(library, **state) | {name: convert(value, library) if isinstance(value, np.ndarray) else value}
    with pytest.raises(InputError, match=message):
        call(arguments)
    np.testing.assert_array_equal(to_numpy(arguments["max_reply_lens"]), state["max_reply_lens"])


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_strided_array_is_refused(library):
    arguments = arrays(library, **random_state(np.random.default_rng(4), 4))
    with pytest.raises(InputError, match="contiguous"):
        call(arguments | {"next_tokens": convert(np.zeros(8, np.int64), library)[::2]})


@pytest.mark.gpu
def test_arrays_on_two_devices_are_refused():
    arguments = arrays("cupy", **random_state(np.random.default_rng(4), 4))
    with pytest.raises(InputError, match="step_idx on the CPU"):
        call(arguments | {"step_idx": np.zeros(4, np.int64)})
