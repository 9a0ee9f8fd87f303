"""The int8 back end: its kernels against plain NumPy, its logits against transformers, and its batch invariance."""

import json
import os
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from safetensors.numpy import load_file, save_file

import thinklab as tl
from tests.engine import reference as ref
from tests.sweeps.test_cells_equal_requests import assert_cells_equal_requests, by_generate
from thinklab.engine import loading
from thinklab.errors import BackendError, InputError, ThinklabWarning
from thinklab.rules.request import Request
from thinklab.shipped import DEMO_MODEL

attention, products, rows, threads = (
    pytest.importorskip(f"thinklab.engine.backends.int8.{name}")
    for name in ("attention", "products", "rows", "threads")
)
TEXTS = ref.random_texts([2, 17, 97, 150, 33])
ODD_WIDTHS = {
    "model_type": "qwen3",
    "hidden_size": 50,
    "intermediate_size": 67,
    "head_dim": 10,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
}


@pytest.fixture(scope="module")
def int8_demo():
    return tl.load_model("demo", backend="int8")


def product(x, weights, count=3):
    workers = threads.Threads(count)
    out = np.full((len(x), len(weights)), np.nan, np.float32)
    return products.Matrix(weights, workers).multiply(products.quantise(x, workers), out)


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 1, 1), (5, 67, 50), (33, 1300, 700), (300, 70, 1027)])
def test_a_product_is_close_to_float32s(tokens, outputs, inputs):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((tokens, inputs), np.float32), rng.standard_normal((outputs, inputs), np.float32)
    x *= np.logspace(-6, 6, tokens, dtype=np.float32)[:, None]  # each token has a scale of its own
    assert ref.relative_errors(product(x, weights), x @ weights.T).max() < 0.02


def test_an_outlier_feature_leaves_the_others_their_bits():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((8, 1024), np.float32), rng.standard_normal((256, 1024), np.float32)
    x[:, 77], weights[:, 77] = 100, 0
    assert ref.relative_errors(product(x, weights), x @ weights.T).max() < 0.05  # 0.23 without the rotation


@pytest.mark.parametrize(("tokens", "count", "without_vnni"), [(1, 1, True), (9, 3, False), (37, 3, True)])
def test_the_integer_sums_are_exact_on_any_processor_and_threads(tokens, count, without_vnni, monkeypatch):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((tokens, 64 * 70), np.float32), rng.standard_normal((300, 64 * 70), np.float32)
    x[0], weights[:2] = np.arange(x.shape[1]) < 70, 0
    weights[:2, :70] = [[1], [-1]]  # the rotation turns these into nothing but the largest codes
    if without_vnni:
        monkeypatch.setattr(products, "products_saturate", lambda: True)
    (a, a_scales), (b, b_scales) = (products.quantise(each, threads.Threads(1)) for each in (x, weights))
    sums = (a - 128.0) @ (b - 128.0).T
    assert sums[0, 0] == -sums[0, 1] == x.shape[1] * 127**2
    np.testing.assert_array_equal(product(x, weights, count), sums.astype(np.float32) * a_scales[:, None] * b_scales)


def test_swiglu_from_the_smallest_to_the_largest_gates():
    gate = np.concatenate([np.linspace(-20, 20, 1001), [-1e4, -90, 90, 1e4]]).astype(np.float32)
    out = np.empty((1, len(gate)), np.float32)
    rows.swiglu(np.concatenate([gate, np.full_like(gate, 3)])[None], out)
    np.testing.assert_allclose(out[0], 3 * gate * scipy.special.expit(gate), rtol=2e-6, atol=1e-30)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(16, 4, 128), (3, 3, 2), (7, 1, 80), (12, 2, 34)])
def test_attention_over_scattered_pages_that_hold_old_nans(heads, kv_heads, size):
    rng, length = np.random.default_rng(0), 53
    qkv = rng.standard_normal((length, heads + 2 * kv_heads, size), np.float32) * 2
    cache, table = attention.empty_cache(9, kv_heads, size), np.array([[7, 2, 8, 0]], np.int32)
    for part in cache:
        part.fill(0xFFFFFFFF)
    positions, out = np.arange(length), np.empty((length, heads, size), np.float32)
    unturned = np.ones((length, size // 2), np.float32), np.zeros((length, size // 2), np.float32)
    no_norm = products.NO_GAIN, products.NO_GAIN, 0.0
    attention.rope_and_cache(qkv, *unturned, table[0, positions // 16], positions, *no_norm, cache)
    for head in range(kv_heads):
        attention.attend(positions, head, qkv, cache, table, np.zeros_like(positions), positions, out)

    stored = qkv[:, heads:].astype(ml_dtypes.bfloat16).astype(float)
    k, v = (np.repeat(part, heads // kv_heads, axis=1) for part in np.split(stored, 2, axis=1))
    scores = np.einsum("qhd,khd->hqk", qkv[:, :heads], k) / size**0.5 + np.triu(np.full((length, length), -np.inf), 1)
    np.testing.assert_allclose(out, np.einsum("hqk,khd->qhd", scipy.special.softmax(scores, -1), v), atol=2e-5)


@pytest.mark.parametrize("name", [*ref.ARCHITECTURES, "odd widths"])
def test_logits_of_each_architecture(name, tmp_path):
    folder = ref.write_checkpoint(tmp_path, ref.SMALL | ref.ARCHITECTURES.get(name, ODD_WIDTHS))
    model = tl.load_model(folder, backend="int8", max_batched_tokens=61)
    assert ref.relative_errors(*ref.paired_logits(model, ref.load_reference(folder), TEXTS, 3)).mean() < 0.04


class FloatMatrix:
    def __init__(self, weights, _):
        self.weights = weights.astype(np.float32)

    def multiply(self, x, out, add=False):
        out[:] = x @ self.weights.T + (out if add else 0)


def unrounded(x, _, gain=products.NO_GAIN, eps=0):
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * gain if len(gain) else x


@pytest.mark.parametrize("name", ref.DELTA_NETS)
def test_delta_nets(name, tmp_path, monkeypatch):
    """Random ones magnify any rounding, so the kernels are also checked between products that round nothing."""
    folder = ref.write_checkpoint(tmp_path, ref.SMALL | ref.DELTA_NETS[name])
    reference = ref.load_reference(folder)

    def errors():
        model = tl.load_model(folder, backend="int8", max_batched_tokens=61)
        return ref.relative_errors(*ref.paired_logits(model, reference, TEXTS, 20))

    rounded = errors().mean()
    monkeypatch.setattr("thinklab.engine.backends.int8.backend.Matrix", FloatMatrix)
    monkeypatch.setattr("thinklab.engine.backends.int8.operations.quantise", unrounded)
    assert errors().max() < 0.005
    exact = ref.reference_logits(reference, TEXTS[3])
    assert rounded < 3 * ref.relative_errors(ref.reference_logits(reference.bfloat16(), TEXTS[3]), exact).mean()


@pytest.mark.parametrize("raw", [ref.ARCHITECTURES["qwen3"], ref.DELTA_NETS["qwen3.5"]], ids=["qwen3", "qwen3.5"])
def test_logits_are_the_same_bits_in_any_batch_chunking_and_number_of_threads(raw, tmp_path, monkeypatch):
    folder = ref.write_checkpoint(tmp_path, ref.SMALL | raw | {"intermediate_size": 4100})
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    together = ref.logits_along(tl.load_model(folder, backend="int8"), TEXTS, [len(text) - 1 for text in TEXTS])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    model = tl.load_model(folder, backend="int8", max_num_seqs=1, max_batched_tokens=7)
    for prefilled, decoded in zip(together, ref.logits_along(model, TEXTS, [1, 1, 20, 100, 9]), strict=True):
        np.testing.assert_array_equal(prefilled, decoded[-2:])


def test_a_trained_model_makes_float32s_clear_choices(smollm2):
    model = tl.load_model(smollm2, backend="int8")
    prompts = [model.chat.prompt(text, Request()).ids for text in ("Why is the sky blue?", "Add 17 and 26, in steps.")]
    outputs = model.generate(prompts, max_tokens=40, temperature=0)
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
    ours, expected = ref.paired_logits(model, ref.load_reference(smollm2), texts, 30)
    clear = np.diff(np.sort(expected)[:, -2:]).ravel() >= 1
    assert clear.sum() > 20
    np.testing.assert_array_equal(ours.argmax(1)[clear], expected.argmax(1)[clear])


@pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
def test_cells_equal_direct_requests_and_the_run_is_kept_apart_from_float32(int8_demo, demo, demo_data, tmp_path):
    fields = {"temperature": 0.9, "max_tokens": 110}
    rules = ["operator", tl.Rule("operator", inject="\n</think>\n\n"), "off"]
    options = {"thinking": [0, 20, None], "response": [6, None], "rules": rules, "out": tmp_path, "progress": False}
    run = tl.sweep(int8_demo, demo_data[:6], **options, **fields)
    other = tl.load_model("demo", backend="int8", max_batched_tokens=30, speculative_tokens=4, kv_cache_tokens=400)
    assert_cells_equal_requests(run, other, by_generate, **fields)
    assert other.engine.scheduler.preemptions > 0
    assert [tl.load_run(tmp_path).settings["model"][name] for name in ("backend", "dtype")] == ["int8", "int8"]
    with pytest.raises(InputError, match="number format of the back end: 'int8' there, 'float32' here"):
        tl.sweep(demo, demo_data[:6], **options, **fields)


def test_by_default_it_drafts_only_where_that_pays_and_keeps_its_tokens(int8_demo, monkeypatch):
    from thinklab.engine.backends.int8 import backend

    def generate(count):
        before = int8_demo.engine.counts.drafted_tokens
        outputs = int8_demo.generate(
            ["Ann has 3 cats and buys 4. How many now?"] * count, seed=range(count), max_tokens=60
        )
        return outputs, int8_demo.engine.counts.drafted_tokens - before

    plain, drafted = generate(2)
    assert drafted == 0  # this model is so small that looking for a draft costs more than a step
    monkeypatch.setattr(backend, "_DRAFT_AND_DRAW", 0)
    outputs, drafted = generate(2)
    assert (outputs, drafted > 0) == (plain, True)


@pytest.mark.parametrize("tensor", ["model.norm.weight", "model.layers.0.self_attn.k_proj.weight"])
def test_a_nan_weight_is_an_error(tensor, tmp_path):
    folder = shutil.copytree(DEMO_MODEL, tmp_path / "model", copy_function=shutil.copyfile)
    tensors = {name: values.copy() for name, values in load_file(folder / "model.safetensors").items()}
    tensors[tensor].flat[3] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(BackendError, match="NaN"):
        tl.load_model(folder, backend="int8").generate("Hi", max_tokens=3)


def test_deterministic_is_recorded_and_paddle_refuses_it(demo_data, tmp_path):
    sweep = {"thinking": [4], "response": [2], "out": tmp_path, "progress": False}
    run = tl.sweep(tl.load_model("demo", backend="int8", deterministic=True), demo_data[:2], **sweep)
    assert tl.load_run(run.path).settings["model"]["deterministic"] is True
    with pytest.raises(InputError, match="deterministic: True there, not set here"):
        tl.sweep(tl.load_model("demo", backend="int8"), demo_data[:2], **sweep)
    with pytest.raises(BackendError, match="deterministic=True needs backend='cuda'"):
        tl.load_model("demo", device="cpu", deterministic=True)
    with pytest.raises(InputError, match="True or False"):
        tl.load_model("demo", backend="int8", deterministic="no")


def test_a_mixture_of_experts_is_refused(tmp_path):
    with pytest.raises(BackendError, match="does not run mixtures of experts"):
        tl.load_model(ref.write_checkpoint(tmp_path, ref.SMALL | ref.MIXTURES["qwen3 moe"]), backend="int8")


def test_auto_never_quantises_but_says_when_int8_would_help(monkeypatch):
    monkeypatch.setattr(loading, "_INT8_HELPS_FROM", 1000)
    with pytest.warns(ThinklabWarning, match="backend='int8'.*faster"):
        assert tl.load_model("demo", device="cpu").describe()["dtype"] == "float32"


def test_a_model_too_large_for_float32_is_told_of_int8(tmp_path):
    folder = shutil.copytree(DEMO_MODEL, tmp_path / "model", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text()) | {"intermediate_size": 10**10}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(BackendError, match=r"weights need .* backend='int8'"):
        tl.load_model(folder, device="cpu")
    with pytest.raises(BackendError, match="weights need"):
        tl.load_model(folder, backend="int8")


@pytest.mark.parametrize(
    ("option", "message"), [({"device": "gpu"}, "on the CPU"), ({"gpu_memory_fraction": 1}, "CPU")]
)
def test_gpu_options_are_refused(option, message):
    with pytest.raises(InputError, match=message):
        tl.load_model("demo", backend="int8", **option)


def test_a_missing_package_is_named_with_its_extra(monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda name: None if name == "numba" else name)
    with pytest.raises(BackendError, match=r"without numba.*pip install numba onnx onnxruntime"):
        tl.load_model("demo", backend="int8")


def test_onnx_runtime_keeps_no_telemetry_and_neither_paddle_nor_torch_is_imported(tmp_path):
    script = (
        "import os, sys, thinklab as tl\n"
        "tl.load_model('demo', backend='int8').generate('Hi', max_tokens=2)\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], sorted({'paddle', 'torch'} & set(sys.modules)))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "1 []\n"
    assert not list(tmp_path.rglob("*onnxruntime*"))
