"""transformers in float32 as the independent reference, and checkpoints of random weights to compare on."""

import json
import shutil

import numpy as np
import torch
import transformers

from thinklab.engine.step import PAGE
from thinklab.rules.request import Request
from thinklab.shipped import DEMO_MODEL

SMALL = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 709,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "eos_token_id": 701,
    "bos_token_id": None,
    "pad_token_id": None,
}
_TRAINED = {"original_max_position_embeddings": 64}
ARCHITECTURES = {
    "llama": {"model_type": "llama"},
    "llama with biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama 3 rope": {
        "model_type": "llama",
        "head_dim": 64,
        "rope_theta": 5e4,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **_TRAINED,
        },
    },
    "linear rope": {"model_type": "llama", "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "num_key_value_heads": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 80, "hidden_size": 72, "intermediate_size": 104},
    "qwen3 yarn": {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, **_TRAINED},
    },
    "yarn with options": {
        "model_type": "qwen3",
        "head_dim": 256,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 8.0,
            "beta_fast": 4.0,
            "beta_slow": 0.5,
            "mscale": 1.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
            **_TRAINED,
        },
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5},
    "smollm3 with options": {
        "model_type": "smollm3",
        "no_rope_layers": [0, 1],
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, **_TRAINED},
    },
    "ernie": {"model_type": "ernie4_5", "head_dim": 128},
    "ernie with biases": {"model_type": "ernie4_5", "head_dim": 32, "use_bias": True, "tie_word_embeddings": False},
}
_ERNIE_MOE = {"model_type": "ernie4_5_moe", "num_hidden_layers": 3, "moe_intermediate_size": 40, "moe_num_experts": 11}
_QWEN3_MOE = {"model_type": "qwen3_moe", "moe_intermediate_size": 72, "num_experts": 37, "num_experts_per_tok": 4}
MIXTURES = {
    "ernie moe": _ERNIE_MOE | {"moe_k": 3},
    "ernie moe with options": _ERNIE_MOE
    | {"num_hidden_layers": 6, "moe_layer_interval": 2, "moe_layer_start_index": 2, "moe_layer_end_index": 4}
    | {"moe_num_shared_experts": 0, "moe_k": 2, "moe_norm_min": 0.3, "tie_word_embeddings": False},
    "qwen3 moe": _QWEN3_MOE | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3 moe with options": _QWEN3_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "attention_bias": True},
}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
_GPT_OSS = {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 7, "num_experts_per_tok": 3}
DELTA_NETS = {
    "qwen3.5": _QWEN3_5,
    "qwen3.5 with options": _QWEN3_5
    | {"layer_types": ["full_attention", "linear_attention"] * 2, "linear_conv_kernel_dim": 2, "attention_bias": True}
    | {"linear_num_value_heads": 2, "tie_word_embeddings": True}
    | {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "partial_rotary_factor": 0.375, **_TRAINED}},
}
STATEFUL_MIXTURES = {
    "qwen3.5 moe": _QWEN3_5
    | {"model_type": "qwen3_5_moe_text", "num_experts": 9, "num_experts_per_tok": 3}
    | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 48},
    "gpt-oss": _GPT_OSS | {"sliding_window": 21, "swiglu_limit": 1.0},
    "gpt-oss with options": _GPT_OSS
    | {"sliding_window": 128, "layer_types": ["full_attention", "sliding_attention"], "attention_bias": False},
}
SMOLLM3 = {  # the shape of HuggingFaceTB/SmolLM3-3B
    "model_type": "smollm3",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 65536,
    "rope_theta": 5e6,
    "no_rope_layers": [1, 1, 1, 0] * 9,
}


def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def write_checkpoint(folder, raw, *, tokenizer=DEMO_MODEL, old_spelling=False, **save_options):
    """Saves random bfloat16 weights for the config `raw`, as transformers spells it or else as it was given."""
    torch.manual_seed(0)
    with torch.device(device()), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**json.loads(json.dumps(raw)))
        )
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):  # from a state that lasts to one that fades at once
                parameter.uniform_(-4, 1)
            elif "conv1d" in name:
                parameter.normal_(std=0.5)
            elif parameter.ndim == 1 or name.endswith(
                "proj_bias"
            ):  # norms start at 1 and biases at 0, which would hide a slip in either
                parameter.add_(torch.randn_like(parameter) * (0.1 if "norm" in name else 0.3))
            elif name.endswith(("mlp.gate.weight", "correction_bias")):  # so do ERNIE's routers
                parameter.normal_(std=0.1)
    model.to(torch.bfloat16).save_pretrained(folder, **save_options)
    for file in tokenizer.iterdir():
        if file.name.startswith(("tokenizer", "vocab", "merges", "generation_config")):
            shutil.copyfile(file, folder / file.name)
    name_the_closing(folder)
    if old_spelling:
        (folder / "config.json").write_text(json.dumps(raw))
    return folder


def name_the_closing(folder):
    """Random weights never close their thinking, so the trial that looks for it would add 512 steps to each load."""
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"think_truncate_prompt": "</think>"}))


def load_reference(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device()).eval()


def reference_logits(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor([tokens], device=device())).logits[0].float().cpu().numpy()


def logits_along(model, texts, prompt_lengths):
    """Our logits after each text's prompt and after each of its later tokens, which are fed as decode steps.

    The texts share the batch, so with a small step size this covers chunked prefill and mixed steps.
    """
    found = [[] for _ in texts]
    with model.exclusive() as engine:
        number = {
            model.sequence(t[:n], Request(), 0): i for i, (t, n) in enumerate(zip(texts, prompt_lengths, strict=True))
        }
        for sequence in number:
            engine.add(sequence)
        while rows := engine.scheduler.schedule():
            step = engine.scheduler.build(rows)
            for (sequence, count, _), logits in zip(rows, engine.backend.logits(step), strict=True):
                sequence.cached += count
                if engine.backend.capacity.burst > 1 and not step.prefill.any():
                    engine.scheduler.settle(sequence, sequence.cached - sequence.cached % PAGE)
                if sequence.cached == len(sequence.tokens):
                    found[number[sequence]].append(logits)
                    sequence.tokens += texts[number[sequence]][sequence.cached :][:1]
                    sequence.decoding, sequence.remaining = True, sequence.remaining - 1
                    if sequence.cached == len(sequence.tokens):
                        engine.cancel(sequence)
    return [np.stack(logits) for logits in found]


def paired_logits(model, reference, texts, decoded):
    """Ours and the reference's, at the last `decoded` + 1 places of each text."""
    starts = [max(len(text) - decoded, 1) for text in texts]
    expected = [reference_logits(reference, text)[start - 1 :] for text, start in zip(texts, starts, strict=True)]
    return np.concatenate(logits_along(model, texts, starts)), np.concatenate(expected)


def random_texts(lengths, vocabulary=690):
    rng = np.random.default_rng(0)
    return [rng.integers(0, vocabulary, length).tolist() for length in lengths]


def relative_errors(ours, expected):
    return np.linalg.norm(ours - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
