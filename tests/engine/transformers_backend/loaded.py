"""Adapters to load, and what a loaded model gives."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.transformers_backend import small

peft = pytest.importorskip("peft")
FIELDS = {"max_tokens": 12, "temperature": 1, "seed": 0}
GRID = {"thinking": [0, 4], "max_tokens": 10, "temperature": 1, "progress": False}


def with_lora(model, seed=0, **options):
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()


def save_lora(base, out, seed=0, **options):
    tuned = with_lora(transformers.AutoModelForCausalLM.from_pretrained(base), seed, **options)
    tuned.save_pretrained(out)
    return tuned


def output(model):
    return model.generate("Hi", **FIELDS)[0].token_ids


def expected(model, reference):
    return tuple(small.generated(reference, small.prompt_of(model, "Hi"), 12, seed=0))


def fingerprint(model):
    return model.describe()["fingerprint"]


def drop_tensor(path, part):
    save_file({name: tensor for name, tensor in load_file(path).items() if part not in name}, path)
