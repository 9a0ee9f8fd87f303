"""Models that are already in memory."""

import copy
from unittest.mock import Mock

import pytest
import torch
import transformers

import thinklab as tl
from tests.engine.transformers_backend.loaded import (
    GRID,
    fingerprint,
    output,
    with_lora,
)
from tests.engine.transformers_backend.small import assert_cells_equal_transformers, problems
from thinklab.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")


def test_a_model_object_that_was_converted_since_is_refused(checkpoint):
    folder, reference = checkpoint("llama")
    model = tl.load_model(given := copy.deepcopy(reference), tokenizer=folder)
    given.bfloat16()
    with pytest.raises(InputError, match=r"was in torch.float32 on cpu, and is now in torch.bfloat16.*load_model"):
        output(model)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma 4"])
def test_a_model_object_in_training_is_left_as_it_was(name, checkpoint, tmp_path):
    folder, reference = checkpoint(name)
    given = with_lora(reference, lora_dropout=0.5, target_modules=r".*language_model.*(q|up)_proj")
    evaluated = copy.deepcopy(given)
    given.train().get_input_embeddings().eval()

    def state():
        weights = [(each.requires_grad, each.double().sum().item()) for each in given.parameters()]
        return [each.training for each in given.modules()], weights, given.config.to_dict(), torch.get_rng_state().sum()

    before = state()
    model = tl.load_model(given, tokenizer=transformers.AutoTokenizer.from_pretrained(folder))
    assert_cells_equal_transformers(model, evaluated, tmp_path, count=2, thinking=[9])
    model.close()
    assert state() == before
    ids = torch.tensor([[5, 6, 7]])
    given(input_ids=ids, labels=ids).loss.backward()


def test_a_model_objects_identity_follows_its_weights_and_its_adapter(checkpoint, tmp_path):
    folder, reference = checkpoint("llama")
    given = with_lora(reference)
    model = tl.load_model(given, tokenizer=folder)
    seen = [fingerprint(model), fingerprint(tl.load_model(with_lora(reference, lora_alpha=1), tokenizer=folder))]
    assert fingerprint(tl.load_model(with_lora(reference), tokenizer=folder)) == seen[0]
    with given.disable_adapter():
        seen.append(fingerprint(model))
    assert len(set(seen)) == 3
    tl.sweep(model, problems(1), out=tmp_path, **GRID)
    given.get_output_embeddings().weight.data[3, 3] += 1e-3
    with pytest.raises(InputError, match="model weights"):
        tl.sweep(model, problems(1), out=tmp_path, **GRID)


def test_a_model_objects_weights_are_not_hashed_for_each_request(checkpoint, tmp_path, monkeypatch):
    folder, reference = checkpoint("llama")
    monkeypatch.setattr("thinklab.engine.backends.transformers.fingerprint.of_object", hashed := Mock(return_value="0"))
    rules = [tl.Prompted("{question} in {budget}")]
    tl.sweep(tl.load_model(reference, tokenizer=folder), problems(3), rules=rules, direct=True, out=tmp_path, **GRID)
    assert hashed.call_count == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None}, "needs its tokenizer"),
        ({"backend": "paddle"}, "runs on the transformers back end"),
        *(({name: "cpu"}, f"{name}= does not apply") for name in ("device", "adapter", "revision")),
    ],
)
def test_what_cannot_apply_to_a_model_object_is_refused(options, message, checkpoint):
    folder, reference = checkpoint("llama")
    with pytest.raises(InputError, match=message):
        tl.load_model(reference, **{"tokenizer": folder} | options)


def test_an_object_without_a_head_and_an_object_on_workers_are_refused(checkpoint, tmp_path):
    folder, reference = checkpoint("llama")
    with pytest.raises(InputError, match="not a causal language model"):
        tl.load_model(reference.model, tokenizer=folder)
    with pytest.raises(InputError, match=r"load_model\(model, tokenizer="):
        tl.sweep(reference, problems(1), out=tmp_path, **GRID)
    with pytest.raises(InputError, match="save_pretrained"):
        tl.sweep(tl.load_model(reference, tokenizer=folder), problems(1), workers=1, out=tmp_path, **GRID)
