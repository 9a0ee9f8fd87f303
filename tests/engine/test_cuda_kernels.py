"""Each of the decoder's kernels against plain NumPy, on awkward sizes."""

import dataclasses
from itertools import product
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from tests.engine.steps import ATTENTION_BATCHES, make_step, undrafted
from thinklab.core.sampling import Sampling
from thinklab.engine import drafts, sampler
from thinklab.engine.config import Mixture
from thinklab.engine.config_file import parse_config
from thinklab.engine.penalties import Penalties, Seen, draw_places, penalize
from thinklab.engine.step import PAGE
from thinklab.engine.weights import Experts, Linear

pytestmark = pytest.mark.gpu
BF16 = ml_dtypes.bfloat16


def gpu(array):
    import cupy

    return None if array is None else cupy.asarray(np.ascontiguousarray(array).view(np.uint8)).view(array.dtype)


def host(array):
    return array.view(np.uint8).get().view(array.dtype).astype(np.float64)


def normal(rng, *shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(BF16)


def assert_close(found, expected, tolerance=1e-2):
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert (errors < tolerance).all(), errors.max()  # a NaN fails too


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight.astype(float)


def skips_of(parents):
    """For each place of a row, its own token's first, the bits of `kernels/branches.cuh`."""
    lineages = [{0}]
    for place, parent in enumerate(parents, 1):
        lineages.append(lineages[parent] | {place})
    skips = [sum(1 << place - other for other in set(range(place)) - line) for place, line in enumerate(lineages)]
    return np.array(skips, np.uint32)


def random_skips(rng, rows, width):
    return np.array([skips_of(rng.integers(0, np.arange(1, width)).tolist()) for _ in range(rows)])


def prepare(
    step, heads=4, kv_heads=2, head_dim=64, hidden=96, intermediate=160, deterministic=False, mixture=None, tiles=1
):
    import cupy

    from thinklab.engine.backends.cuda.cache import KvCache
    from thinklab.engine.backends.cuda.draft_plan import Room
    from thinklab.engine.backends.cuda.drafting import place_drafts
    from thinklab.engine.backends.cuda.inputs import StepBuffers
    from thinklab.engine.backends.cuda.operations import CudaOperations, Workspace

    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "head_dim": head_dim, "vocab_size": 53}
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": 1}
    config = parse_config({"model_type": "qwen3", **sizes, **counts}, "test")
    config = dataclasses.replace(config, rope_scale=1.25, mixture=mixture)
    stream = cupy.cuda.get_current_stream()
    context = step.page_table.shape[1] * PAGE
    width, tokens = 1 if step.prefill.any() else int(step.lengths.max()), len(step.tokens) + 32
    buffers = StepBuffers(config, len(step.lengths), tokens, width, context, deterministic)
    space, cache = Workspace(config, buffers, stream), KvCache(config, step.page_table.size)
    cache.reserve(step.page_table.size)
    skips = random_skips(np.random.default_rng(0), len(step.lengths), width)
    if width == 1:
        shape = buffers.upload(step, stream)
    else:  # the GPU lays the drafts out itself
        shape = buffers.upload(undrafted(step), stream, Room(width, buffers.draws, tiles))
        fill(buffers.device.chances, (step.drafts >= 0).ravel() / np.float32(2))
        fill(buffers.device.draft_skips, skips[:, 1:].ravel())
        place_drafts(space.launch, buffers.device, shape)
    operations = CudaOperations(config, space, buffers.device, cache, None, shape)
    stream.synchronize()  # the copy reads pinned memory, which is given away with `buffers`
    made = {"ops": operations, "space": space, "cache": cache.layers[0], "config": config}
    return SimpleNamespace(**made, on=buffers.device, shape=shape, cached_tokens=cache.tokens, kv=cache, skips=skips)


def permuted(cache):
    """From plain pages to those on the GPU, or back."""
    token, feature = np.indices(cache.shape[-2:])
    return cache[..., token, feature ^ token % 8 * np.gcd(cache.shape[-1] // 8, 8) // 8 * 8]


def fill(target, values):
    target[: len(values)].view(np.uint8)[...] = gpu(values).view(np.uint8)


@pytest.mark.parametrize(
    ("batch", "tiles", "deterministic"),
    [
        *product(ATTENTION_BATCHES, [1], [False, True]),
        *product(["speculative", "many drafts", "forks"], [2, 3], [False]),
    ],
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(16, 8, 128), (14, 2, 64), (3, 3, 80), (2, 1, 256), (5, 1, 96)]
)
def test_attention(batch, tiles, heads, kv_heads, head_dim, deterministic):
    rng = np.random.default_rng(0)
    step = make_step(rng, ATTENTION_BATCHES[batch])
    made = prepare(step, heads, kv_heads, head_dim, deterministic=deterministic, tiles=tiles if head_dim <= 128 else 1)
    cache = np.full(made.cache.shape, np.nan, BF16)  # what lies past a request's end must never be used
    qkv, expected = normal(rng, len(step.tokens), made.config.qkv_width, scale=2), []
    sinks = rng.uniform(0, 9, heads).astype(np.float32) if head_dim < 96 else None
    for table, end in zip(step.page_table, step.starts + step.lengths, strict=True):
        places = np.arange(end)
        cache[table[places // PAGE], :, :, places % PAGE] = normal(rng, end, kv_heads, 2, head_dim)
    for row in np.argsort(step.grouped().first_token):
        start, length, first = step.starts[row], step.lengths[row], step.grouped().first_token[row]
        places = np.arange(start + length)
        kv = cache[step.page_table[row, places // PAGE], :, :, places % PAGE]
        k, v = np.repeat(kv.astype(float), heads // kv_heads, axis=1).transpose(2, 1, 0, 3)
        q = qkv[first : first + length, : heads * head_dim].astype(float).reshape(length, heads, -1).swapaxes(0, 1)
        weights = np.exp(q @ k.swapaxes(1, 2) / head_dim**0.5) * (places <= start + np.arange(length)[:, None])
        for place, skips in enumerate(made.skips[row, :length].tolist()):
            weights[:, place, [start + place - back for back in range(place) if skips >> back & 1]] = 0
        sunk = 0 if sinks is None else np.exp(sinks)[:, None, None]
        expected.append((weights / (weights.sum(-1, keepdims=True) + sunk) @ v).swapaxes(0, 1))
    fill(made.cache, permuted(cache))
    fill(made.space.qkv, qkv)
    for _ in range(2):  # the second launch finds the partial results that the first one left
        made.space.attended.view(np.uint8).fill(255)
        found = host(made.ops.attention((made.space.qkv, gpu(sinks)), 0))[: len(qkv)]
        assert_close(found.reshape(-1, heads, head_dim), np.concatenate(expected))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("last", "deterministic"), [(290, False), (290, True), (2, False)])
@pytest.mark.parametrize(("normed", "biased"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(32, 8, 128), (3, 3, 80), (2, 1, 256), (5, 1, 16)])
def test_queries_rope_and_cache(normed, biased, heads, kv_heads, head_dim, last, deterministic):
    rng = np.random.default_rng(0)
    step = make_step(rng, [(300, 1, 0), (0, 33, 1), (31, 4, 0), (2001, last, 1)])
    made = prepare(step, heads, kv_heads, head_dim, hidden=256, deterministic=deterministic)
    # Each token's row picks one column of the matrix, which is then its exact product.
    picks, weight = rng.integers(0, 256, len(step.tokens)), normal(rng, made.config.qkv_width, 256)
    qkv, x = weight.T[picks], np.eye(256, dtype=np.float32)[picks] * 256
    bias = normal(rng, made.config.qkv_width) if biased else None
    qkv = qkv.astype(float) + (bias.astype(float) if biased else 0)
    scale = np.full(256, 256**-0.5, BF16)
    norms = [normal(rng, head_dim) if normed else None for _ in "qk"]
    fill(made.space.residual, x)
    made.cache.view(np.uint8).fill(0)
    layer = SimpleNamespace(attention_norm=gpu(scale), qkv=Linear(gpu(weight), gpu(bias)))
    layer.q_norm, layer.k_norm, layer.sinks = *map(gpu, norms), None
    skips = rng.integers(0, 2**15, len(step.tokens), np.uint32) * (step.grouped().positions > 15)
    fill(made.on.skips, skips)
    found = host(made.ops.queries(made.space.residual, layer, 0)[0])

    _, rows, positions = step.grouped()
    q, k, v = np.split(qkv.astype(float).reshape(len(qkv), -1, head_dim), [heads, heads + kv_heads], axis=1)
    along_branch = positions - np.bitwise_count(skips)
    turn = 1.25 * np.exp(1j * along_branch[:, None, None] * np.array(made.config.rope_frequencies))

    def rotate(x, norm):
        low, high = np.split(x if norm is None else rms_norm(x, norm), 2, axis=-1)
        turned = (low + 1j * high) * turn
        return np.concatenate([turned.real, turned.imag], axis=-1)

    cache = permuted(host(made.cache))
    written = cache[step.page_table[rows, positions // PAGE], :, :, positions % PAGE]
    assert_close(found[: len(q), : heads * head_dim].reshape(q.shape), rotate(q, norms[0]))
    assert_close(written[:, :, 0], rotate(k, norms[1]))
    np.testing.assert_allclose(written[:, :, 1], v, rtol=biased * 2**-8, atol=biased * 1e-4)  # the sum is rounded
    assert np.count_nonzero(cache) == np.count_nonzero(written)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("tokens", [1, 3, 8, 9, 31, 40, 64, 70, 97, 128, 180, 300])
@pytest.mark.parametrize(("hidden", "intermediate"), [(96, 160), (72, 104), (1056, 3104), (520, 10_504)])
def test_embedding_norms_and_linear_layers(biased, tokens, hidden, intermediate, deterministic):
    rng = np.random.default_rng(0)
    step = make_step(rng, [(0, tokens, 1)])
    made = prepare(step, hidden=hidden, intermediate=intermediate, deterministic=deterministic)
    table, norm = normal(rng, 53, hidden, scale=3), normal(rng, hidden)

    def linear(outputs, inputs):
        weight, bias = normal(rng, outputs, inputs, scale=inputs**-0.5), normal(rng, outputs) if biased else None
        return Linear(
            gpu(weight), gpu(bias)
        ), lambda x: x @ weight.astype(float).T + (bias.astype(float) if biased else 0)

    sizes = (made.config.qkv_width, hidden), (2 * intermediate, hidden), (hidden, intermediate), (53, hidden)
    (qkv, by_qkv), (gate_up, by_gate_up), (down, by_down), (head, by_head) = (linear(*size) for size in sizes)
    on_gpu = SimpleNamespace(table=gpu(table), norm=gpu(norm))
    x, expected = made.ops.embed(on_gpu.table), table[step.tokens].astype(float)
    np.testing.assert_array_equal(host(x)[:tokens], expected)
    assert_close(
        host(made.ops.norm_linear(x, on_gpu.norm, qkv, made.space.qkv))[:tokens], by_qkv(rms_norm(expected, norm))
    )
    assert_close(host(made.ops.logits(x, on_gpu.norm, head))[:1], by_head(rms_norm(expected[-1:], norm)))
    gate, up = np.split(by_gate_up(rms_norm(expected, norm)), 2, axis=1)
    gated = made.ops.norm_swiglu(x, on_gpu.norm, gate_up)
    assert_close(host(gated)[:tokens], gate / (1 + np.exp(-gate)) * up)
    expected += by_down(host(gated)[:tokens])
    next_norm = normal(rng, hidden)
    begun = gpu(next_norm)
    assert_close(host(made.ops.add_linear(x, gated, down, begun))[:tokens], expected, 1e-5)
    assert_close(
        host(made.ops.norm_linear(x, begun, qkv, made.space.qkv))[:tokens], by_qkv(rms_norm(expected, next_norm))
    )


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("tokens", [1, 7, 33, 300])
@pytest.mark.parametrize(
    ("hidden", "mixture"),
    [
        (72, Mixture((0,), 5, 2, 40, None)),
        (136, Mixture((0,), 9, 8, 1400, 0.0)),
        (1056, Mixture((0,), 67, 6, 200, 1e-12, shared=2, biased=True)),
    ],
)
def test_experts(tokens, hidden, mixture):
    rng, inner = np.random.default_rng(0), mixture.intermediate
    step = make_step(rng, [(5, 1, 0)] * tokens if tokens < 100 else [(0, tokens, 1)])  # decode steps are padded
    made = prepare(step, hidden=hidden, mixture=mixture)
    table, norm, next_norm = normal(rng, 53, hidden), normal(rng, hidden), normal(rng, hidden)
    router, head = normal(rng, mixture.routed, hidden, scale=hidden**-0.5), normal(rng, made.config.qkv_width, hidden)
    bias = rng.random(mixture.routed, np.float32) / 20 if mixture.biased else None
    gate_up = normal(rng, mixture.experts, 2 * inner, hidden, scale=hidden**-0.5)
    down = normal(rng, mixture.experts, hidden, inner, scale=inner**-0.5)
    experts = Experts(gpu(router), gpu(bias), gpu(gate_up.reshape(-1, hidden)), gpu(down.reshape(-1, inner)))

    start = table[step.tokens].astype(float)
    normed = rms_norm(start, norm)
    # The choice among near ties must not depend on rounding, so the router's input is rounded as on the GPU.
    rounded = (start * norm.astype(float)).astype(BF16).astype(float) / np.sqrt((start**2).mean(1, keepdims=True))
    chances = np.exp(rounded @ router.astype(float).T)
    chances /= chances.sum(1, keepdims=True)
    chosen = np.argsort(-chances - (0 if bias is None else bias))[:, : mixture.chosen]
    weights = np.ones((tokens, mixture.experts))
    weights[:, : mixture.routed] = chances * (chosen[..., None] == np.arange(mixture.routed)).any(1)
    if mixture.least_sum is not None:
        weights[:, : mixture.routed] /= weights[:, : mixture.routed].sum(1, keepdims=True)
    gate, up = np.split(normed @ gate_up.astype(float).swapaxes(1, 2), 2, axis=-1)
    expected = (weights.T[..., None] * (gate / (1 + np.exp(-gate)) * up @ down.astype(float).swapaxes(1, 2))).sum(0)

    table, norm, begun, projection = gpu(table), gpu(norm), gpu(next_norm), Linear(gpu(head))
    for _ in range(2):  # the second step finds the lists that the first one left
        x = made.ops.add_experts(made.ops.embed(table), norm, experts, 0, begun)
        assert_close(host(x)[:tokens] - start, expected)
        found = host(made.ops.norm_linear(x, begun, projection, made.space.qkv))[:tokens]
        assert_close(found, rms_norm(start + expected, next_norm) @ head.astype(float).T)


def sample_on_gpu(logits, *settings):
    import cupy

    from thinklab.engine.backends.cuda.driver import Launcher
    from thinklab.engine.backends.cuda.sampling import sample

    rows, launch = len(logits), Launcher(cupy.cuda.get_current_stream())
    inputs = [gpu(values) for values in (logits, *settings, np.zeros(rows, bool))]
    drawn = []
    for at_once in (rows, 8, 24, 50):  # fewer rows get more blocks each
        sampled, emitted = cupy.full(rows, -7), cupy.full(rows, -7)
        for first in range(0, rows, at_once):
            part, *others = (array[first : first + at_once] for array in (*inputs, sampled, emitted))
            sample(launch, part, len(part), 1, *others, None, None)
        drawn.append(sampled.get())
        np.testing.assert_array_equal(drawn[-1], drawn[0])
    return drawn[0]


@pytest.mark.parametrize("vocabulary", [7, 709, 20_011, 66_001])
@pytest.mark.parametrize("shape", ["peaked", "flat", "tied"])
def test_sampler_draws_the_tokens_of_the_reference(vocabulary, shape):
    rng = np.random.default_rng(vocabulary)
    settings = [
        (t, k, p, m) for t in (0, 0.6, 1.3) for k in (0, 1, 20, 600) for p in (1, 0.95, 0.3) for m in (0, 0, 0.3, 1)
    ]
    logits = rng.standard_normal((len(settings), vocabulary), np.float32) * (0.3 if shape == "flat" else 4)
    logits = np.round(logits / 8) if shape == "tied" else logits
    logits[:, 3] = -np.inf
    temperature, top_k, top_p, min_p = np.array(settings, np.float32).T
    seeds, positions = rng.integers(0, 2**64, len(settings), np.uint64), rng.integers(0, 2**20, len(settings), np.int32)
    arguments = logits, temperature, top_k.astype(np.int32), top_p, min_p, seeds, positions
    np.testing.assert_array_equal(sample_on_gpu(*arguments), sampler.sample(*arguments))


@pytest.mark.parametrize("top_p", [0.02, 0.5, 0.95])
def test_top_p_alone_on_a_flat_row_of_a_real_size(top_p):
    """The first draws fall outside the nucleus in most rows at the smaller values, and in a few at the largest."""
    rng, rows = np.random.default_rng(0), 64
    logits = rng.standard_normal((rows, 128_256), np.float32) * 0.6
    logits[::2] = np.round(logits[::2], 1)  # ties at the nucleus's edge
    settings = np.full(rows, 0.6, np.float32), np.zeros(rows, np.int32), np.full(rows, top_p, np.float32)
    arguments = (
        logits,
        *settings,
        np.zeros(rows, np.float32),
        rng.integers(0, 2**64, rows, np.uint64),
        np.arange(rows, dtype=np.int32),
    )
    np.testing.assert_array_equal(sample_on_gpu(*arguments), sampler.sample(*arguments))


@pytest.mark.parametrize("vocabulary", [7, 709, 66_001])
@pytest.mark.parametrize(("width", "penalized"), [(1, False), (1, True), (3, False)])
def test_scores_are_of_the_logits_before_any_penalty_and_the_same_in_any_batch(vocabulary, width, penalized):
    import cupy
    from scipy import special

    from thinklab.engine.backends.cuda.driver import Launcher
    from thinklab.engine.backends.cuda.sampling import Scoring, sample

    rng, rows, launch = np.random.default_rng(vocabulary), 24, Launcher(cupy.cuda.get_current_stream())
    own = (rng.standard_normal((rows * width, vocabulary)) * rng.choice([0.3, 4, 30], (rows * width, 1))).astype("f")
    own[:, 3] = -np.inf
    logits = own - np.float32(penalized * 1.5) * (rng.random(own.shape) < 0.5)
    settings = rng.choice([0, 0.6], rows).astype("f"), rng.choice([0, 20], rows).astype("i"), np.full(rows, 0.9, "f")
    settings += np.zeros(rows, "f"), np.arange(rows, dtype=np.uint64), np.zeros(rows, "i"), np.zeros(rows, bool)
    counts, found = rng.integers(0, 3, rows, np.int32), []
    on_gpu, arrays = gpu(logits), [gpu(values) for values in settings]
    own_on_gpu, counts_on_gpu = gpu(own) if penalized else on_gpu, gpu(counts)
    for at_once in (rows, 4):
        sampled, emitted, history = cupy.full(len(own), -7), cupy.full(len(own), -7), cupy.zeros((rows, 5, 2), "f")
        for first in range(0, rows, at_once):
            part, places = slice(first, first + at_once), slice(first * width, (first + at_once) * width)
            scoring = Scoring(own_on_gpu[places], counts_on_gpu[part], history[part], 5)
            arguments = *(array[part] for array in arrays), sampled[places], emitted[places]
            sample(launch, on_gpu[places], at_once * width, width, *arguments, None, None, scoring=scoring)
        found.append(history.get()[np.arange(rows)[:, None], counts[:, None] + np.arange(width)].reshape(-1, 2))
    logprobs = special.log_softmax(own.astype(float), axis=1)
    expected = logprobs[np.arange(len(own)), sampled.get()], special.entr(np.exp(logprobs)).sum(axis=1)
    np.testing.assert_allclose(found[0], np.stack(expected, axis=1), atol=2e-5, rtol=1e-5)
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize(("width", "burst"), [(1, 0), (1, 1), (1, 31), (5, 0), (8, 248)])
def test_penalties_give_the_bits_of_the_reference(width, burst):
    import cupy

    from thinklab.engine.backends.cuda.driver import Launcher
    from thinklab.engine.backends.cuda.sampling import Penalizer

    rng, vocabulary = np.random.default_rng(0), 1003
    samplings = [Sampling(presence_penalty=p, repetition_penalty=r) for p in (0, 1.5, -1) for r in (1, 1.1, 0.7)] * 3
    texts = [rng.integers(0, vocabulary, length).tolist() for length in np.repeat([3, 40, 2000], 9)]
    rows = len(texts)
    since = np.array([rng.choice([*text[:4], text[-1], 7, 8, 9], 256) for text in texts])  # old and new ones, repeated
    drafted = np.where(np.arange(width - 1) < rng.integers(0, width, (rows, 1)), since[:, 257 - width :] + 1, -1)
    owners, before = draw_places(drafted)
    logits = rng.standard_normal((len(owners) + 1, vocabulary + 1), np.float32)  # the last is padding

    penalizer, found, stopped = Penalizer(rows), gpu(logits), np.arange(rows) == 13
    penalizer.upload(Penalties.of([(Seen(each, 3), text) for each, text in zip(samplings, texts, strict=True)]))
    history = np.stack([0 * since, since], axis=2).astype(np.int32)
    places = np.append(owners * width + before, -1).astype(np.int32)
    state = stopped, np.full(rows, burst, np.int32), history, np.append(drafted, 0), places
    skips = random_skips(rng, rows, width)[owners, before]
    state += (np.append(skips, np.uint32(0)),)
    penalizer(Launcher(cupy.cuda.get_current_stream()), found, len(logits), width, *map(gpu, state), history=256)
    outputs = [text + more[:burst].tolist() for text, more in zip(texts, since, strict=True)]
    for draw in np.flatnonzero(~stopped[owners]):
        row, place = owners[draw], before[draw]
        branch = [int(drafted[row, at]) for at in range(place) if not skips[draw] >> (place - 1 - at) & 1]
        penalties = Penalties.of([(Seen(samplings[row], 3), outputs[row] + branch)])
        if penalties:
            logits[draw] = penalize(logits[draw : draw + 1], penalties, drafted[:1, :0])
    np.testing.assert_array_equal(found.get(), logits)


@pytest.mark.parametrize("width", [2, 8, 16])
@pytest.mark.parametrize("branching", [False, True])
def test_drafts_are_those_of_the_reference(width, branching):
    from thinklab.engine.backends.cuda.drafting import draft

    rng = np.random.default_rng(width)
    texts = [[5], [5, 5], [1, 2], [7] * 9000, [1, 2, 3] * 7, rng.permutation(150_000)[:300].tolist()]
    for length in (17, 300, 1500, 8191, 8192, 8193, 20_000):
        for words in (rng.integers(0, 3, 9), rng.integers(0, 150_000, 500), 2048 * rng.integers(0, 70, 30)):
            phrases = [rng.choice(words, size) for size in rng.integers(1, 20, 60)]
            texts.append(np.concatenate([phrases[i] for i in rng.integers(0, 60, length)])[:length].tolist())
    step = make_step(rng, [(len(text) - 1, width, 0) for text in texts])
    made, remaining = prepare(step), rng.choice([1, 2, 5, 99, 99, 99], len(texts)).astype(np.int32)
    cached = np.full(made.cached_tokens.shape, 7, np.int32)
    for table, text in zip(step.page_table, texts, strict=True):
        places = np.arange(len(text) - 1)
        cached[table[places // PAGE], places % PAGE] = text[:-1]
    made.on.rows[: len(texts), 3] = gpu(step.starts + 1)
    fill(made.on.tokens, np.array([text[-1] for text in texts]))
    fill(made.on.remaining, remaining)
    draft(made.space.launch, made.on, gpu(cached), made.shape, branching=branching)
    arrays = made.on.drafts, made.on.chances, made.on.draft_skips
    found, chances, skips = (array.get()[: len(texts) * (width - 1)].reshape(len(texts), -1) for array in arrays)
    for row, text in enumerate(texts):
        expected = drafts.propose(text, min(width, remaining[row]) - 1, branching=branching)
        count = len(expected)
        assert found[row, :count].tolist() == [draft.token for draft in expected]
        assert skips[row, :count].tolist() == skips_of([draft.parent for draft in expected])[1:].tolist()
        sure = np.pad([draft.chance for draft in expected], (0, width - 1 - count))
        np.testing.assert_allclose(chances[row], sure, rtol=1e-5)
    assert skips[chances > 0].any() == (branching and width > 2)
    assert np.count_nonzero(chances[:, -1]) >= 3


@pytest.mark.parametrize(("rows", "capacity"), [(1, 4), (5, 8), (20, 64), (256, 256), (250, 512), (30, 256)])
def test_a_pass_gets_the_likeliest_drafts_that_it_has_room_for(rows, capacity):
    from thinklab.engine.backends.cuda.drafting import place_drafts

    rng, width = np.random.default_rng(rows), 8
    made = prepare(make_step(rng, [(40 + row, width, 0) for row in range(rows)]))
    on, live = made.on, np.arange(rows) != 3
    chances = np.sort(rng.integers(-99, 500, (rows, width - 1)).clip(0) / np.float32(512))[:, ::-1].astype(np.float32)
    tokens = rng.integers(0, 150_000, (rows, width))
    for target, values in [
        (on.chances, chances),
        (on.drafts, tokens[:, 1:]),
        (on.tokens, tokens[:, 0]),
        (on.stop_flags, ~live),
    ]:
        fill(target, values.ravel())
    place_drafts(made.space.launch, on, made.shape._replace(tokens=capacity))

    ranked = np.sort(np.append(chances[live], np.zeros(capacity + 1)))[::-1]
    lengths = live * (1 + (chances > ranked[capacity - live.sum()]).sum(axis=1))
    owners, before = np.nonzero(np.arange(width) < lengths[:, None])
    padding = [-1] * (capacity - len(owners))
    assert on.token_rows.get()[:capacity].tolist() == [*owners, *padding]
    assert on.places.get()[:capacity].tolist() == [*owners * width + before, *padding]
    np.testing.assert_array_equal(on.tokens.get()[: len(owners)], tokens[owners, before])
    np.testing.assert_array_equal(on.positions.get()[: len(owners)], 40 + owners + before)
    np.testing.assert_array_equal(on.rows.get()[:rows, 2], lengths)


@pytest.mark.parametrize("head_dim", [16, 80, 128])
def test_the_accepted_branch_moves_to_the_front_with_its_keys_and_scores(head_dim):
    from thinklab.engine.backends.cuda.drafting import accept_drafts

    rng, rows, width, eos = np.random.default_rng(head_dim), 30, 16, 1009
    step = make_step(rng, [(3 * row, width, 0) for row in range(rows)])
    made = prepare(step, head_dim=head_dim)
    cache, tokens = normal(rng, *made.cache.shape), rng.integers(0, 999, made.cached_tokens.shape, np.int32)
    sampled, scores = rng.integers(0, 999, (rows, width)), rng.random(made.on.score_history.shape, np.float32)
    branches = []
    for row, last in enumerate(rng.integers(0, width, rows).tolist()):
        branch = [place for place in range(last + 1) if not made.skips[row, last] >> (last - place) & 1]
        sampled[row, branch[:-1]] = 1000 + np.array(branch[1:])
        branches.append(branch[: branch.index(eos - 1000)] if eos - 1000 in branch else branch)
    for target, values in [
        (made.cache, permuted(cache)),
        (made.cached_tokens, tokens),
        (made.on.score_history, scores),
    ]:
        fill(target, values)
    fill(made.on.drafts, np.tile(1000 + np.arange(1, width), rows))
    fill(made.on.sampled, sampled.ravel())
    accept_drafts(made.space.launch, made.on, made.kv, gpu(np.array([eos])), made.shape)

    for row, branch in enumerate(branches):
        count, table = len(branch), step.page_table[row]
        sampled[row, :count], scores[row, :count] = sampled[row, branch], scores[row, branch]
        source, target = step.starts[row] + branch, step.starts[row] + np.arange(count)
        cache[table[target // PAGE], :, :, target % PAGE] = cache[table[source // PAGE], :, :, source % PAGE]
        tokens[table[target // PAGE], target % PAGE] = tokens[table[source // PAGE], source % PAGE]
    assert made.on.accept_num.get()[:rows].tolist() == list(map(len, branches))
    np.testing.assert_array_equal(made.on.sampled.get()[: sampled.size], sampled.ravel())
    np.testing.assert_array_equal(made.on.score_history.get(), scores)
    np.testing.assert_array_equal(made.cached_tokens.get(), tokens)
    np.testing.assert_array_equal(permuted(host(made.cache)), cache.astype(float))


def test_sampler_reports_logits_that_are_not_finite():
    logits = np.zeros((4, 70_000), np.float32)
    logits[0, 1500], logits[1, 2], logits[2], logits[3, 11] = np.nan, np.inf, -np.inf, 99
    ones = np.ones(4, np.float32)
    drawn = sample_on_gpu(
        logits, ones, np.full(4, 5, np.int32), ones, 0 * ones, np.zeros(4, np.uint64), np.zeros(4, np.int32)
    )
    assert drawn.tolist() == [-1, -1, -1, 11]
