import ml_dtypes
import numpy as np
import pytest

from tests.ops.libraries import LIBRARIES, convert, to_numpy
from thinklab.errors import InputError
from thinklab.ops import mixed_reorder_hidden_states


def random_lengths(rng, batch):
    kind = rng.choice(["prefill", "decode", "idle"], batch)
    this_time = np.where(kind == "idle", 0, rng.choice([1, 1, 2, 5, 37], batch))
    # A later chunk of a prefill has cached tokens too.
    decoder = np.where(kind == "decode", 9, np.where(kind == "prefill", rng.integers(0, 2, batch), 0))
    return [values.astype(np.int32) for values in (np.where(kind == "prefill", this_time, 0), decoder, this_time)]


def by_hand(states, encoder, this_time):
    parts = np.split(states, np.cumsum(this_time)[:-1])
    prefill = [part for part, length in zip(parts, encoder, strict=True) if length]
    return np.concatenate(prefill + [part for part, length in zip(parts, encoder, strict=True) if not length])


def bits(array):
    return to_numpy(array).view(np.uint16)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("batch", "width"), [(3, 8), (17, 1), (17, 97), (40, 130), (1100, 6), (9, 9000)])
def test_prefill_rows_go_first_and_come_back(library, dtype, batch, width):
    rng = np.random.default_rng([batch, width])
    lengths = encoder, _, this_time = random_lengths(rng, batch)
    states = rng.standard_normal((this_time.sum(), width)).astype(dtype)
    given, arguments = convert(states, library), [convert(values, library) for values in lengths]

    grouped = mixed_reorder_hidden_states(given, *arguments, int(encoder.sum()), False)
    restored = mixed_reorder_hidden_states(grouped, *arguments, int(encoder.sum()), True)

    assert (type(grouped), grouped.dtype) == (type(given), given.dtype)
    np.testing.assert_array_equal(bits(grouped), bits(by_hand(states, encoder, this_time)))
    np.testing.assert_array_equal(bits(restored), bits(states))
    np.testing.assert_array_equal(bits(given), bits(states))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_one_token_prefill_is_prefill_and_a_decode_moves_all_its_tokens(library):
    lengths = [convert(np.array(v, np.int32)[:, None], library) for v in ([0, 0, 1], [7, 0, 0], [3, 0, 1])]
    result = mixed_reorder_hidden_states(convert(np.arange(4, dtype=np.float32)[:, None], library), *lengths, 1, False)
    assert to_numpy(result).ravel().tolist() == [3, 0, 1, 2]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_batch_of_idle_slots_gives_no_rows(library):
    idle = convert(np.zeros(3, np.int32), library)
    result = mixed_reorder_hidden_states(convert(np.zeros((0, 8), np.float32), library), idle, idle, idle, 0, False)
    assert tuple(result.shape) == (0, 8)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_states": np.zeros((4, 8))}, "dtype float32 or float16 or bfloat16"),
        ({"hidden_states": np.zeros(4, np.float32)}, r"\[tokens, hidden\]"),
        ({"hidden_states": np.zeros((5, 8), np.float32)}, "adds up to 4, but hidden_states has 5"),
        ({"seq_lens_encoder": np.array([0, 3])}, "seq_lens_encoder must have dtype int32"),
        ({"seq_lens_decoder": np.array([5], np.int32)}, "seq_lens_decoder must have shape"),
        ({"seq_lens_decoder": np.array([0, 0], np.int32)}, "slot 0 is neither"),
        ({"seq_lens_this_time": np.array([-1, 5], np.int32)}, "negative"),
        ({"prefill_num_tokens": 2}, "prefill requests own 3"),
    ],
)
def test_bad_arguments_raise(library, change, message):
    good = {
        "hidden_states": np.zeros((4, 8), np.float32),
        "seq_lens_encoder": np.array([0, 3], np.int32),
        "seq_lens_decoder": np.array([5, 0], np.int32),
        "seq_lens_this_time": np.array([1, 3], np.int32),
        "prefill_num_tokens": 3,
    }
    arguments = {k: convert(v, library) if isinstance(v, np.ndarray) else v for k, v in (good | change).items()}
    with pytest.raises(InputError, match=message):
        mixed_reorder_hidden_states(**arguments, reverse=False)


@pytest.mark.gpu
def test_a_view_that_starts_off_the_alignment():
    import cupy

    states = cupy.arange(33, dtype=np.float16)[1:].reshape(4, 8)
    lengths = [cupy.asarray(v, np.int32) for v in ([0, 3], [5, 0], [1, 3])]
    assert mixed_reorder_hidden_states(states, *lengths, 3, False)[:, 0].tolist() == [9, 17, 25, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [8192, 8191])
def test_more_than_two_to_the_31_elements(width):
    import cupy

    rows, decode = 2**18 + 100, 3
    if cupy.cuda.Device().mem_info[0] < 20e9:
        pytest.skip("needs 20 GB of free GPU memory")
    states = cupy.empty((rows, width), np.uint16)
    cupy.add(cupy.arange(rows).astype(np.uint16)[:, None] * 7, cupy.arange(width, dtype=np.uint16), out=states)
    assert states.size > 2**31
    lengths = [cupy.asarray(v, np.int32) for v in ([0, rows - decode], [5, 0], [decode, rows - decode])]
    grouped = mixed_reorder_hidden_states(states.view(np.float16), *lengths, rows - decode, False).view(np.uint16)
    assert (grouped[:-decode] == states[decode:]).all()
    assert (grouped[-decode:] == states[:decode]).all()
    grouped = mixed_reorder_hidden_states(grouped.view(np.float16), *lengths, rows - decode, True).view(np.uint16)
    assert (grouped == states).all()
    del states, grouped
    cupy.get_default_memory_pool().free_all_blocks()
