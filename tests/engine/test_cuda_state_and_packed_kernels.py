"""The kernels for states and packed weights against plain NumPy, on awkward sizes."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import special

from tests.engine.steps import make_step
from tests.engine.test_cuda_kernels import assert_close, fill, gpu, host, normal, prepare, rms_norm
from thinklab.engine import fp8
from thinklab.engine.config import DeltaNet, Window
from thinklab.engine.mxfp4 import Mxfp4
from thinklab.engine.step import PAGE, StateUse
from thinklab.engine.weights import DeltaRule, Linear

pytestmark = pytest.mark.gpu
# For each row and pass: its own tokens, its drafts, and how many of those are right.
PASSES = [
    [(1, 0, 0)] * 6,
    [(15, 0, 0), (1, 0, 0), (1, 15, 15), (1, 15, 0), (1, 15, 14), (1, 3, 1)],
    [(37, 0, 0), (150, 0, 0), (1, 15, 15), (20, 0, 0), (1, 7, 3), (1, 0, 0)],
]
LONGEST = 250


def in_passes(config, inputs, launch_layer):
    """Feeds each row's `inputs` as PASSES says, with noise for wrong drafts. Returns the right tokens' results."""
    from thinklab.engine.backends.cuda.stateful import StatefulLayers

    rng, rows = np.random.default_rng(1), len(PASSES)
    made = prepare(make_step(rng, [(0, 99, 1)] * rows))
    states, on = StatefulLayers(config, rows, made.space.launch, made.on), made.on
    # A row's state moves on in one place as far as token 64, and then in another.
    uses, found, at = (
        [StateUse(2 - row, -1, 0, 3 * row, 64, 3 * row + 1) for row in range(rows)],
        [[], [], []],
        [0] * rows,
    )
    states.reserve(uses)
    made.space.launch.multiprocessors = 2  # so that blocks fetch ahead for later ones
    for array in states._arrays[0]:
        array.fill(255)  # NaN
    for plan in zip(*PASSES, strict=True):
        own, drafts, right = np.array(plan).T
        starts, lengths = np.array(list(map(len, found))), own + drafts
        firsts, tokens = np.cumsum(lengths) - lengths, normal(rng, lengths.sum(), inputs.shape[2])
        for row, count in enumerate(own + right):
            tokens[firsts[row] :][:count] = inputs[row, starts[row] :][:count]
        geometry = np.stack([firsts, firsts, lengths, starts + lengths], axis=1)
        for target, values in [(on.state_uses, uses), (on.states_at, at), (on.rows, geometry)]:
            fill(target, np.array(values, np.int32))
        fill(on.sample_positions, (starts + own).astype(np.int32))
        fill(on.token_rows, np.repeat(np.arange(rows, dtype=np.int32), lengths))
        results = launch_layer(states, gpu(tokens), SimpleNamespace(rows=rows, tokens=len(tokens)))
        for row, count in enumerate(own + right):
            found[row] += list(results[firsts[row] :][:count])
        at = (starts + own) // PAGE * PAGE
    return list(map(np.array, found))


@pytest.mark.parametrize("sizes", [(2, 4, 128, 128, 4), (2, 6, 20, 12, 2), (2, 2, 64, 100, 5)])
def test_delta_rule(sizes):
    rng, net = np.random.default_rng(0), DeltaNet((0,), *sizes)
    config = dataclasses.replace(prepare(make_step(rng, [(0, 1, 1)])).config, delta_net=net)
    heads, width = net.value_heads, net.convolved_width
    inputs = normal(rng, len(PASSES), LONGEST, net.input_width + net.value_width)
    rates = np.geomspace(0.003, 60, heads)  # from a state that lasts to one that is gone after a token or two
    rule = DeltaRule(
        rng.normal(size=(net.kernel, width)), rates, rng.normal(size=heads), rng.normal(size=net.value_dim)
    )
    on_gpu = DeltaRule(*(gpu(each.astype(np.float32)) for each in rule))

    def launch_layer(states, tokens, shape):
        out = gpu(normal(rng, len(tokens), net.value_width))
        states.delta_rule(tokens, None, on_gpu, 0, out, shape)
        return host(out)

    for found, row in zip(in_passes(config, inputs, launch_layer), inputs.astype(float), strict=True):
        matrix, expected = np.zeros((heads, net.key_dim, net.value_dim)), []
        padded = np.pad(row[:, :width], ((net.kernel - 1, 0), (0, 0)))
        for at in range(len(found)):
            mixed = (padded[at : at + net.kernel] * rule.taps).sum(0)
            q, k, v = np.split(mixed * special.expit(mixed), np.array([1, 2]) * net.key_heads * net.key_dim)
            q, k = (each.reshape(net.key_heads, -1).repeat(heads // net.key_heads, 0) for each in (q, k))
            q, k = (each / np.sqrt((each**2).sum(1, keepdims=True) + 1e-6) for each in (q, k))
            strength, decay, gate = np.split(row[at, width:], [heads, 2 * heads])
            matrix *= np.exp(-rule.rate * np.logaddexp(decay + rule.offset, 0))[:, None, None]
            change = special.expit(strength)[:, None] * (v.reshape(heads, -1) - np.einsum("hk,hkv->hv", k, matrix))
            matrix += k[:, :, None] * change[:, None]
            result = rms_norm(np.einsum("hk,hkv->hv", q, matrix) / net.key_dim**0.5, rule.norm)
            expected.append(result * (gate * special.expit(gate)).reshape(heads, -1))
        assert_close(found.reshape(len(found), heads, -1), np.array(expected), 5e-3)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "size"), [(16, 2, 64, 128), (6, 2, 16, 21), (2, 2, 80, 5), (5, 1, 256, 70)]
)
def test_window_attention(heads, kv_heads, head_dim, size):
    rng = np.random.default_rng(0)
    config = prepare(make_step(rng, [(0, 1, 1)]), heads, kv_heads, head_dim).config
    config = dataclasses.replace(config, window=Window((0,), size))
    inputs, sinks = normal(rng, len(PASSES), LONGEST, config.qkv_width), rng.uniform(-1, 4, heads).astype(np.float32)

    def launch_layer(states, tokens, shape):
        out = gpu(normal(rng, len(tokens), heads * head_dim))
        states.window_attention(tokens, gpu(sinks), 0, out, shape)
        return host(out)

    for found, row in zip(in_passes(config, inputs, launch_layer), inputs.astype(float), strict=True):
        by_head = row[: len(found)].reshape(len(found), -1, head_dim).swapaxes(0, 1)
        q, k, v = (each.repeat(heads // len(each), 0) for each in np.split(by_head, [heads, heads + kv_heads]))
        weights = np.exp(q @ k.mT / head_dim**0.5) * (np.tri(len(found)) - np.tri(len(found), k=-size))
        expected = weights @ v / (weights.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None])
        assert_close(found.reshape(len(found), heads, -1), expected.swapaxes(0, 1))


def test_gate():
    rng = np.random.default_rng(0)
    made = prepare(make_step(rng, [(0, 7, 1)]))
    norm, weight, values = normal(rng, 96), normal(rng, 256, 96, scale=0.1), normal(rng, 7, 256)
    made.space.gates, table = gpu(np.zeros_like(values)), normal(rng, 53, 96)
    x = made.ops.embed(gpu(table))
    found = made.ops.gate(gpu(values), x, gpu(norm), Linear(gpu(weight)))
    assert_close(
        host(found), values.astype(float) * special.expit(rms_norm(host(x)[:7], norm) @ weight.astype(float).T)
    )


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("tokens", [1, 20, 64, 100])
@pytest.mark.parametrize("form", ["fp8", "mxfp4"])
def test_a_product_of_every_code_with_scales_far_apart(form, tokens):
    from thinklab.engine.backends.cuda.backend import _upload
    from thinklab.engine.backends.cuda.products import Output

    rng, rows, inputs = np.random.default_rng(0), 203, 1088 if form == "fp8" else 1056
    if form == "fp8":
        codes = rng.integers(0, 127, (rows, inputs), np.uint8) + np.uint8(128) * (rng.random((rows, inputs)) < 0.5)
        scales = 2.0 ** (rng.integers(-30, 20, (rows, 1)) + rng.random((rows, 9)))
        stored = fp8.grouped(codes, scales, 1, 128)
        weight = torch.tensor(codes).view(torch.float8_e4m3fn).double().numpy() * scales.repeat(128, 1)[:, :inputs]
    else:
        exponents = rng.integers(90, 150, (rows, 1)) + rng.integers(0, 3, (rows, inputs // 32))
        stored = Mxfp4(rng.integers(0, 256, (rows, inputs // 32, 16), np.uint8), exponents.astype(np.uint8))
        weight = stored.unpack(slice(None)).astype(float)
    made, x = prepare(make_step(rng, [(0, tokens, 1)]), hidden=inputs), normal(rng, tokens, inputs)
    fill(made.space.normed, x)
    out, size = gpu(np.zeros((tokens, rows), np.float32)), np.linalg.norm(weight, axis=1)
    packed = _upload(stored)
    made.space.products(made.space.normed, None, Linear(packed), tokens, Output.FLOAT32, (out,))
    assert_close(host(out) / size, x.astype(float) @ weight.T / size)
    made.space.unfused._unpacked = gpu(normal(rng, rows * inputs))
    np.testing.assert_allclose(host(made.space.unfused._plain(packed)), weight, rtol=2**-7)
