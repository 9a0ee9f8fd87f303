"""Qwen3.5, gpt-oss and quantised checkpoints on our own generator, against float32 transformers."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import thinklab as tl
from tests.engine import reference as ref
from tests.engine.checkpoints import ALL, quantise_to_fp8, rewrite, with_outliers
from tests.engine.test_decoder import assert_logits_match
from tests.engine.transformers_backend import small
from tests.shared_data import shared
from thinklab.engine import loading
from thinklab.engine.backends import host
from thinklab.engine.config_file import parse_config
from thinklab.errors import BackendError, InputError, ThinklabWarning


@pytest.mark.parametrize("old_spelling", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_logits(name, old_spelling, tmp_path):
    raw = ref.SMALL | ALL[name]
    ref.write_checkpoint(tmp_path, raw, old_spelling=old_spelling, save_original_format=old_spelling)
    assert_logits_match(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors").items()
    small_ones = ("norm", "bias", "conv1d", "A_log", "sinks")
    assert parse_config(raw, name).parameters == sum(
        t.numel() for n, t in tensors if not any(s in n for s in small_ones)
    )


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss"])
def test_a_long_context_with_outlier_channels(name, tmp_path):
    rewrite(ref.write_checkpoint(tmp_path, ref.SMALL | ALL[name] | {"max_position_embeddings": 2048}), with_outliers)
    reference, texts = ref.load_reference(tmp_path), ref.random_texts([1501, 64])
    for backend, most in {"numpy": 1e-4, **({"int8": 0.04} if name in ref.DELTA_NETS else {})}.items():
        model = tl.load_model(tmp_path, backend=backend, max_batched_tokens=333)
        assert ref.relative_errors(*ref.paired_logits(model, reference, texts, 35)).mean() < most


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 moe", "gpt-oss"])
def test_auto_sweeps_the_published_layout_as_transformers_generates_it(name, tmp_path):
    reference = small.write(tmp_path / "model", small.ARCHITECTURES[name])
    model = tl.load_model(tmp_path / "model", device="cpu")
    assert model.backend == "paddle"
    small.assert_cells_equal_transformers(model, reference, tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "billions", "state_megabytes"),
    [("Qwen3.5-0.8B", 0.8, 18), ("Qwen3.5-35B-A3B", 34.7, 60), ("gpt-oss-20b", 20.9, 0)],
)
def test_real_configs(name, billions, state_megabytes):
    raw = json.loads(shared(f"configs/{name}.json").read_text())
    config = parse_config(raw, name)
    with torch.device("meta"):
        theirs = transformers.AutoConfig.for_model(**raw | {"quantization_config": None}).get_text_config()
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    assert round(config.parameters / 1e9, 1) == round(model.num_parameters() / 1e9, 1) == billions
    rope = type(model.model.rotary_emb)(theirs)
    np.testing.assert_allclose(np.trim_zeros(np.array(config.rope_frequencies)), rope.inv_freq, rtol=1e-5)
    assert config.rope_scale == pytest.approx(rope.attention_scaling)
    assert [kind != "full_attention" for kind in theirs.layer_types] == [
        index in config.stateful_layers for index in range(config.layers)
    ]
    if net := config.delta_net:
        assert len(net.layers) * net.value_width * net.key_dim * 4 >> 20 == state_megabytes


@pytest.mark.parametrize(
    ("name", "published"), [("ernie", True), ("qwen3.5", True), ("qwen3.5 moe", True), ("qwen3 moe", False)]
)
def test_fp8_with_blocks_that_do_not_divide_the_matrices(name, published, tmp_path):
    raw = ref.SMALL | (ALL | ref.ARCHITECTURES | ref.MIXTURES)[name]
    reference = quantise_to_fp8(ref.write_checkpoint(tmp_path, raw, save_original_format=published), [28, 40])
    texts = ref.random_texts([3, 40])
    np.testing.assert_allclose(
        *ref.paired_logits(tl.load_model(tmp_path, device="cpu"), reference, texts, 2), atol=1e-3
    )
    if name in ref.ARCHITECTURES:
        model = tl.load_model(tmp_path, backend="int8")
        assert ref.relative_errors(*ref.paired_logits(model, reference, texts, 2)).mean() < 0.04
    rewrite(tmp_path, lambda name, tensor: {} if name.endswith("_scale_inv") else {name: tensor})
    with pytest.raises(InputError, match=r"lacks the tensor .*_scale_inv"):
        tl.load_model(tmp_path, backend="numpy")


@pytest.mark.parametrize(
    ("raw", "quantise", "settings"),
    [
        (ref.ARCHITECTURES["llama"], small.in_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
        (ALL["gpt-oss"], small.in_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_quantised_weights_are_those_that_transformers_unpacks(raw, quantise, settings, tmp_path):
    rewrite(ref.write_checkpoint(tmp_path, ref.SMALL | raw), lambda name, tensor: quantise(name, tensor.float()))
    small.edit(tmp_path / "config.json", quantization_config=settings)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, device_map="cpu")
    for backend in ("paddle", "numpy"):
        model = tl.load_model(tmp_path, backend=backend, device="cpu")
        ours, expected = ref.paired_logits(model, reference.float().to(ref.device()), ref.random_texts([3, 40]), 2)
        np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3.5", {"quant_method": "awq"}),
        ("qwen3.5", {"quant_method": "compressed-tensors"}),
        ("qwen3.5", {"quant_method": "fp8"}),
        ("qwen3.5", {"quant_method": "mxfp4"}),
        ("gpt-oss", {"quant_method": "mxfp4"}),  # but unpacked, as a merged fine-tune may be
    ],
)
def test_auto_leaves_other_quantisations_to_transformers(name, settings, tmp_path, monkeypatch):
    small.edit(ref.write_checkpoint(tmp_path, ref.SMALL | ALL[name]) / "config.json", quantization_config=settings)
    monkeypatch.setattr("thinklab.engine.backends.transformers.loading.from_checkpoint", Mock(side_effect=LookupError))
    with pytest.raises(LookupError):
        tl.load_model(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("changes", "obstacle", "reason"),
    [({"linear_key_head_dim": 22}, None, "no kernels for a model with DeltaNet heads"), ({}, "no CuPy", "no CuPy")],
)
def test_what_a_gpu_cannot_run_on_cuda_goes_to_transformers(changes, obstacle, reason, tmp_path, monkeypatch):
    ref.write_checkpoint(tmp_path, ref.SMALL | ALL["qwen3.5"] | changes)
    monkeypatch.setattr(loading, "gpu_present", lambda: True)
    monkeypatch.setattr(loading, "cuda_obstacle", lambda *_: obstacle)
    with pytest.warns(ThinklabWarning) as caught:
        assert tl.load_model(tmp_path).backend == "transformers"
    assert reason in str(caught[0].message)
    with pytest.raises(tl.ThinklabError, match=reason):
        tl.load_model(tmp_path, backend="cuda")
    assert tl.load_model(tmp_path, device="cpu").backend == "paddle"


def test_a_run_that_began_on_transformers_says_how_to_continue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small.write(tmp_path / "model", small.ARCHITECTURES["qwen3.5"])
    ours, theirs = tl.load_model("model", device="cpu"), small.load("model")
    call = {"data": small.problems(1), "max_tokens": 6, "progress": False}
    begun = tl.sweep(theirs, thinking=[2], **call)
    with pytest.raises(InputError, match="load the model with backend='transformers'"):
        tl.sweep(ours, thinking=[2, 3], out=begun.path, **call)
    with pytest.warns(ThinklabWarning, match="starts a new run.*backend='transformers'"):
        assert tl.sweep(ours, thinking=[2, 3], **call).path != begun.path
    assert tl.sweep(theirs, thinking=[2, 3], **call).path == begun.path


@pytest.mark.parametrize("bytes_a_weight", [3, 4.1])  # the second leaves no room for the states
def test_weights_that_fit_only_in_16_bits_go_to_transformers(bytes_a_weight, tmp_path, monkeypatch):
    raw = ref.SMALL | ALL["qwen3.5"]
    ref.write_checkpoint(tmp_path, raw)
    monkeypatch.setattr(host, "available_bytes", lambda: bytes_a_weight * parse_config(raw, "small").parameters)
    monkeypatch.setattr("thinklab.engine.backends.transformers.memory.available_bytes", lambda *_: 10**9)
    with pytest.warns(ThinklabWarning, match=r"float32 needs .*backend='int8'.*transformers back end"):
        assert tl.load_model(tmp_path, device="cpu").backend == "transformers"


def test_states_count_in_the_memory(tmp_path, monkeypatch):
    ref.write_checkpoint(tmp_path, ref.SMALL | ALL["qwen3.5"])

    def estimate(rows):
        model = tl.load_model(tmp_path, backend="numpy", max_num_seqs=rows, kv_cache_tokens=512)
        return tl.sweep(model, small.problems(), thinking=[4], out=tmp_path / "run", dry_run=True).memory_bytes

    matrices = 3 * 6 * 20 * 12 * 4
    assert estimate(11) - estimate(1) > 10 * 3 * matrices
    monkeypatch.setattr(host, "available_bytes", lambda: 10**7)
    assert 1 < tl.load_model(tmp_path, backend="numpy").engine.rows < 64
    with pytest.raises(BackendError, match=r"memory for the states of \d+ requests, not 500: lower max_num_seqs"):
        estimate(500)
