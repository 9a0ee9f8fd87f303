"""Qwen3.5, gpt-oss and packed weights on the cuda back end, against float32 transformers."""

import copy

import numpy as np
import pytest
import torch
import transformers

import thinklab as tl
from tests.engine import reference as ref
from tests.engine.checkpoints import ALL, quantise_to_fp8, rewrite, with_outliers
from tests.engine.test_states import FIELDS, assert_all_given_back, endless, watch
from tests.engine.transformers_backend import small
from tests.sweeps.test_cells_equal_requests import assert_cells_equal_requests, by_generate
from thinklab.engine.step import PAGE

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")]
TEXTS = ref.random_texts([2, 17, 97, 300, 33, 48, 49, 50, 140, 41])
FP8_WIDTHS = {"hidden_size": 192, "intermediate_size": 320, "initializer_range": 0.05}
FP8_WIDTHS |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
FULL_SIZE = {"initializer_range": 0.02, "max_position_embeddings": 2048}
_QWEN3_5 = FULL_SIZE | {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
REAL_WIDTHS = {
    "Qwen3.5-0.8B": _QWEN3_5
    | {"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}
    | {"linear_num_value_heads": 16, "num_hidden_layers": 24, "layer_types": None},
    "Qwen3.5-35B-A3B": _QWEN3_5 | {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_attention_heads": 16},
    "gpt-oss-20b": FULL_SIZE
    | {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 8}
    | {"num_attention_heads": 64, "num_key_value_heads": 8},
}


def load(folder, **options):
    return tl.load_model(folder, **{"kv_cache_tokens": 16384, "max_num_seqs": 16, "speculative_tokens": 0} | options)


def assert_logits_match(folder, reference, texts=TEXTS, steps=(61, 600)):
    """Random DeltaNet layers and near ties between experts magnify rounding. So the yardstick is what bfloat16 costs
    transformers itself. The tests of single kernels are the exact ones."""
    for module in reference.modules():
        if hasattr(module, "limit"):  # transformers 5.17 ignores the config's
            module.limit = getattr(reference.config, "swiglu_limit", module.limit)
    rounded = copy.deepcopy(reference)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16()
    theirs = np.concatenate([ref.reference_logits(rounded, text)[-37:] for text in texts])
    for tokens in steps:
        model = load(folder, max_batched_tokens=tokens)
        assert model.backend == "cuda"
        ours, exact = ref.paired_logits(model, reference, texts, 36)
        errors, usual = (np.quantile(ref.relative_errors(each, exact), [0.5, 0.9]) for each in (ours, theirs))
        print(f"{tokens} tokens a step: median and 90% relative errors {errors}; bfloat16 transformers {usual}")
        assert (errors < usual * [1.1, 1.5]).all()
    return model


def in_mxfp4(folder):
    """Returns the model that transformers unpacks."""

    def packed(name, tensor):
        parts = small.in_mxfp4(name, tensor.float())
        smaller = 3 if tensor.shape[-1] > 1000 else 0
        return {key: part - smaller if key.endswith("_scales") else part for key, part in parts.items()}

    rewrite(folder, packed)
    small.edit(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    settings = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "device_map": "cuda"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings).float()


@pytest.mark.parametrize("name", ALL)
def test_logits(name, tmp_path):
    assert_logits_match(ref.write_checkpoint(tmp_path, ref.SMALL | ALL[name]), ref.load_reference(tmp_path))


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss"])
def test_a_long_context_with_outlier_channels(name, tmp_path):
    rewrite(ref.write_checkpoint(tmp_path, ref.SMALL | ALL[name] | {"max_position_embeddings": 2048}), with_outliers)
    assert_logits_match(tmp_path, ref.load_reference(tmp_path), ref.random_texts([1501, 64]), [333])


@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_logits_at_real_widths(name, tmp_path):
    folder = ref.write_checkpoint(tmp_path, ref.SMALL | REAL_WIDTHS[name])
    reference = in_mxfp4(folder) if name == "gpt-oss-20b" else ref.load_reference(folder)
    assert_logits_match(folder, reference, [*TEXTS, *ref.random_texts([1100])], [700])


@pytest.mark.usefixtures("kernels")
def test_mxfp4_experts(tmp_path):
    assert_logits_match(ref.write_checkpoint(tmp_path, ref.SMALL | ALL["gpt-oss"]), in_mxfp4(tmp_path))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("name", "block"),
    [("ernie with biases", [28, 64]), ("qwen3.5", [128, 128]), ("qwen3.5 moe", [16, 64]), ("qwen3.5", [28, 40])],
)
def test_fp8(name, block, tmp_path):
    raw = ref.SMALL | (ALL | ref.ARCHITECTURES)[name] | FP8_WIDTHS
    model = assert_logits_match(tmp_path, quantise_to_fp8(ref.write_checkpoint(tmp_path, raw), block))
    assert hasattr(model.engine.backend._weights.layers[0].qkv.weight, "units") == (block[1] % 64 == 0)


@pytest.fixture(scope="module", params=["qwen3.5", "gpt-oss"])
def looping(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    small.write(folder, small.ARCHITECTURES[request.param])
    rewrite(folder, endless)
    return folder


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 moe", "gpt-oss", "gpt-oss with options"])
@pytest.mark.parametrize("packed", [False, True])
def test_logits_are_the_same_bits_in_any_batch_and_chunking(name, packed, tmp_path):
    folder = ref.write_checkpoint(tmp_path, ref.SMALL | ALL[name] | (FP8_WIDTHS if packed else {}))
    if packed:
        in_mxfp4(folder) if "gpt-oss" in name else quantise_to_fp8(folder, [128, 128])
    texts = TEXTS[2:]
    starts, whole = [len(text) - 20 for text in texts], list(map(len, texts))
    decoded = ref.logits_along(load(folder, deterministic=True), texts, starts)
    alone = ref.logits_along(load(folder, deterministic=True, max_num_seqs=1, max_batched_tokens=27), texts, starts)
    np.testing.assert_array_equal(decoded, alone)
    np.testing.assert_array_equal(
        np.array(decoded)[:, -1:], ref.logits_along(load(folder, deterministic=True), texts, whole)
    )


def test_bursts_drafts_and_preemption_follow_from_the_logits(looping):
    prompts, fields = ref.random_texts([5, 31, 32, 70, 33]), {"temperature": 0, "max_tokens": 300, "rule": "truncate"}
    model = load(looping, deterministic=True)
    expected = model.generate(prompts, **fields)
    whole = [prompt + output.token_ids[:-1] for prompt, output in zip(prompts, expected, strict=True)]
    stepped = ref.logits_along(load(looping, deterministic=True), whole, list(map(len, prompts)))
    assert [logits.argmax(axis=1).tolist() for logits in stepped] == [output.token_ids for output in expected]
    for options in ({}, {"kv_cache_tokens": 640, "max_batched_tokens": 45}):
        model = load(looping, deterministic=True, speculative_tokens=15, **options)
        assert model.generate(prompts, **fields) == expected
        assert model.engine.counts.accepted_drafts
        assert bool(model.engine.preemptions) == bool(options)
        assert_all_given_back(model)


@pytest.mark.parametrize("drafts", [0, 7])
def test_forks_and_probes_start_from_their_trunks_state_and_equal_direct_requests(looping, drafts, tmp_path):
    model = load(looping, deterministic=True, max_num_seqs=3, speculative_tokens=drafts)
    reads = watch(model)
    rules = ["operator", tl.Rule("operator", inject="So.</think>"), "qwen", tl.EarlyExit("agreement", 9, every=23)]
    data = tl.Dataset([tl.Problem(f"p{i}", "7 and " * i, "1") for i in (1, 4, 5)], name="sums", prompt="{question}")
    grid = {"thinking": [0, 50, 57, 90], "response": [18], "out": tmp_path, "progress": False}
    run = tl.sweep(model, data, rules=rules[:2], **grid, **FIELDS)
    assert len(reads) >= 3 * 3 * 2
    assert max(reads) <= 2 * PAGE
    run = tl.sweep(model, data, rules=rules, **grid, **FIELDS)
    assert_all_given_back(model)
    assert_cells_equal_requests(run, load(looping, deterministic=True, speculative_tokens=3), by_generate, **FIELDS)


def test_little_memory_beside_the_weights_gives_smaller_steps_or_a_refusal(looping):
    import cupy

    total = cupy.cuda.Device().mem_info[1]
    model = tl.load_model(looping, gpu_memory_fraction=(900 << 20) / total)
    assert 1 <= model.engine.rows <= 16
    assert len(model.generate("Hi", max_tokens=40)[0].token_ids) == 40
    with pytest.raises(tl.ThinklabError, match="weights need"):
        tl.load_model(looping, gpu_memory_fraction=(600 << 20) / total)
