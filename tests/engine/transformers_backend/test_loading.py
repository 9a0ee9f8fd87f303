"""Which back end takes what, adapters, model objects, and what is refused."""

import copy
import importlib.util
import io
import json
import re
import shlex
import shutil
import sys
import tomllib
import warnings
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import thinklab as tl
from tests.engine.transformers_backend import small
from tests.engine.transformers_backend.small import assert_cells_equal_transformers, edit, load, problems
from tests.sweeps.helpers import completions
from thinklab import cli
from thinklab.engine import loading
from thinklab.errors import BackendError, InputError, ThinklabWarning

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
PROJECT = Path(__file__).parents[3] / "pyproject.toml"
FIELDS = {"max_tokens": 12, "temperature": 1, "seed": 0}
GRID = {"thinking": [0, 4], "max_tokens": 10, "temperature": 1, "progress": False}


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama")[0], tmp_path / "base")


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


@pytest.mark.parametrize(
    ("name", "reason"), [("qwen3.5", "architecture 'qwen3_5'"), ("sliding qwen3", "sliding-window attention")]
)
def test_auto_takes_transformers_and_says_why(name, reason, checkpoint):
    folder, reference = checkpoint(name)
    with pytest.warns(ThinklabWarning, match=f"{reason}.*transformers back end"):
        model = tl.load_model(folder, device="cpu")
    assert tuple(output(model)) == expected(model, reference)
    assert "transformers (float32 on CPU)" in repr(model)
    with pytest.raises(InputError, match=f"{reason}.*backend='transformers'"):
        load(folder, backend="paddle")
    with warnings.catch_warnings():
        warnings.simplefilter("error", ThinklabWarning)
        load(folder)


def test_without_pytorch_the_extra_is_named(checkpoint, monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda name: None if name == "torch" else importlib.util.find_spec(name))
    with pytest.raises(BackendError, match=r"'gpt_oss'.*transformers extra") as caught:
        tl.load_model(checkpoint("gpt-oss")[0])
    extra = tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"]["transformers"]
    command = re.search(r"\(pip install (.*)\)", str(caught.value))[1]
    assert {each.split(">")[0] for each in shlex.split(command)} == {each.split(">")[0] for each in extra}


def test_a_gpu_that_pytorch_cannot_use_is_not_passed_over_in_silence(checkpoint, monkeypatch):
    monkeypatch.setattr(loading, "gpu_present", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(ThinklabWarning, match="PyTorch finds no GPU") as caught:
        load(checkpoint("llama")[0], device=None)
    assert caught[-1].filename == small.__file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deterministic": True}, "does not have deterministic"),
        ({"speculative_tokens": 2}, "does not have speculative_tokens"),
        ({"gpu_memory_fraction": 0.5}, "no meaning on the CPU"),
        ({"device": "gpu:99"}, "PyTorch finds"),
        ({"max_model_len": 513}, "at most 512"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"dtype": "float16", "backend": "paddle"}, "backend='transformers'"),
        ({"trust_remote_code": "no"}, "True or False"),
        ({"trust_remote_code": True, "backend": "paddle"}, "backend='transformers'"),
        ({"adapter": "demo"}, "not a PEFT adapter"),
        ({"adapter": True}, "adapter must be"),
        ({"tokenizer": 7}, "tokenizer must be"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message, checkpoint):
    with pytest.raises(tl.ThinklabError, match=message):
        load(checkpoint("llama")[0], **options)


def drop_tensor(path, part):
    save_file({name: tensor for name, tensor in load_file(path).items() if part not in name}, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: drop_tensor(f / "model.safetensors", "1.mlp.up"), "lacks 1 tensors, such as .*up_proj"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "base cannot be loaded"),
        (lambda f: (f / "model.safetensors").unlink(), "lacks the weights file"),
        (lambda f: edit(f / "config.json", model_type="acme"), "neither thinklab nor transformers"),
        (lambda f: edit(f / "config.json", model_type="t5"), "not a causal language model"),
        (lambda f: edit(f / "config.json", architectures=["LlamaForSequenceClassification"]), "not a causal"),
        (lambda f: edit(f / "config.json", quantization_config={"quant_method": "awq"}), "cannot be loaded.*(?i:awq)"),
        (lambda f: edit(f / "config.json", quantization_config={"quant_method": "acme"}), "quantised.*acme"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_named(damage, message, folder):
    damage(folder)
    with pytest.raises(tl.ThinklabError, match=message):
        load(folder)


def test_weights_in_pytorchs_format_and_another_dtype(folder, checkpoint):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.warns(ThinklabWarning, match="PyTorch's format.*transformers back end"):
        model = load(folder, backend="auto")
    assert tuple(output(model)) == expected(model, checkpoint("llama")[1])
    assert load(folder, backend="auto", dtype="bfloat16").describe()["dtype"] == "bfloat16"


def in_fp8(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}
    scales = torch.rand(weight.shape[0] // 16, weight.shape[1] // 16) / 100 + 0.01
    scaled = weight / scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    return {name: scaled.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def in_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    shape = len(weight), weight.shape[2], weight.shape[1] // 32
    blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(122, 125, shape)
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}


@pytest.mark.parametrize(
    ("raw", "quantise", "settings"),
    [
        (small.OTHERS["llama"], in_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
        (small.ARCHITECTURES["gpt-oss"] | {"hidden_size": 64}, in_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_a_quantised_checkpoint(raw, quantise, settings, tmp_path):
    small.write(folder := tmp_path / "model", raw)
    tensors = [quantise(*item) for item in load_file(folder / "model.safetensors").items()]
    save_file({name: tensor for parts in tensors for name, tensor in parts.items()}, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config=settings)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    assert_cells_equal_transformers(load(folder, backend="auto"), reference, tmp_path / "run", count=2, thinking=[9])


def test_a_checkpoint_with_only_a_sentencepiece_model(folder, monkeypatch):
    sentencepiece, trained = pytest.importorskip("sentencepiece"), io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "user_defined_symbols": ["<think>", "</think>"]}
    lines = iter(PROJECT.read_text().splitlines())
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=trained, vocab_size=704, **options)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    text, reference = "Think of 12 é", sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    assert list(load(folder).chat.vocabulary.encode(text)) == reference.encode(text)

    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", Mock(side_effect=ValueError("get tiktoken")))
    with pytest.raises(InputError, match=r"pip install sentencepiece protobuf$"):
        load(folder)
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["acme.AcmeTokenizer", None]})
    with pytest.raises(InputError, match=r"Python code.*trust_remote_code=True"):
        load(folder)


CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({ran!r}).touch()

class AcmeConfig(LlamaConfig):
    model_type = "acme"

class AcmeForCausalLM(LlamaForCausalLM):
    config_class = AcmeConfig
"""


def test_a_checkpoints_code_runs_only_if_it_is_trusted(folder, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "acme.py").write_text(CODE.format(ran=str(ran := tmp_path / "ran")))
    edit(
        folder / "config.json",
        auto_map={"AutoConfig": "acme.AcmeConfig", "AutoModelForCausalLM": "acme.AcmeForCausalLM"},
    )
    load(folder)  # transformers has this architecture itself
    edit(folder / "config.json", model_type="acme")
    with pytest.raises(InputError, match="trust_remote_code=True"):
        tl.load_model(folder)
    assert not ran.exists()
    model = tl.load_model(folder, device="cpu", trust_remote_code=True)
    assert ran.exists()
    assert tuple(output(model)) == expected(model, checkpoint("llama")[1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_an_adapter_gives_pefts_tokens(device, folder, tmp_path):
    tuned = save_lora(folder, tmp_path / "lora")
    with pytest.warns(ThinklabWarning, match="has an adapter.*transformers back end"):
        model = tl.load_model(folder, adapter=tmp_path / "lora", device=device)
    run = assert_cells_equal_transformers(model, tuned, tmp_path / "run", count=2)
    assert output(model) != output(load(folder))
    assert (model.name, run.settings["model"]["adapter"]) == ("base+lora", "lora")
    assert str(tmp_path) not in (tmp_path / "run" / "run.json").read_text()
    with pytest.raises(InputError, match=r"has an adapter.*backend='transformers'"):
        load(folder, adapter=tmp_path / "lora", backend="paddle")


@pytest.mark.parametrize(("auto", "safe"), [("CausalLM", True), ("ImageTextToText", True), ("ImageTextToText", False)])
def test_an_adapter_of_a_multimodal_model_or_of_its_text_side(auto, safe, checkpoint, tmp_path):
    folder = checkpoint("qwen3.5")[0]
    tuned = with_lora(getattr(transformers, f"AutoModelFor{auto}").from_pretrained(folder))
    tuned.save_pretrained(tmp_path, safe_serialization=safe)
    model = load(tmp_path)
    assert tuple(output(model)) == expected(model, tuned) != tuple(output(load(folder)))


def test_an_adapter_alone_and_beside_its_base(folder, tmp_path):
    bare = output(load(folder))
    save_lora(folder, tmp_path / "lora")
    named = load(folder, adapter=tmp_path / "lora")
    alone = tl.load_model(tmp_path / "lora", device="cpu")
    shutil.copytree(tmp_path / "lora", folder, dirs_exist_ok=True)
    with pytest.warns(ThinklabWarning, match="holds an adapter beside its base, so it is applied"):
        beside = tl.load_model(folder, device="cpu")
    assert output(named) == output(alone) == output(beside) != bare
    assert fingerprint(named) == fingerprint(alone) == fingerprint(beside)
    for backend in ("paddle", "transformers"):
        assert output(load(folder, adapter="none", backend=backend)) == bare
    with pytest.raises(InputError, match=r"has an adapter.*adapter='none'"):
        load(folder, backend="paddle")
    shutil.rmtree(folder)
    with pytest.raises(InputError, match=r"whose base cannot be loaded.*load_model\(base, adapter="):
        load(tmp_path / "lora")


def test_a_run_of_the_bare_base_says_how_it_goes_on(folder, tmp_path):
    """Earlier releases made such runs from a folder that held an adapter."""
    tl.sweep(load(folder, backend="paddle"), problems(1), out=tmp_path / "run", **GRID)
    save_lora(folder, folder)
    with pytest.raises(InputError, match=r"adapter: none there, 'base' here.*bare base.*adapter='none'"):
        tl.sweep(load(folder, backend="auto"), problems(1), out=tmp_path / "run", **GRID)
    bare = load(folder, backend="auto", adapter="none")
    tl.sweep(bare, problems(1), out=tmp_path / "run", **GRID)
    assert bare.engine.counts.steps == 0


@pytest.mark.parametrize("lost", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_of_an_adapter_beside_its_base_is_named_and_left_out(lost, folder):
    bare = fingerprint(load(folder))
    save_lora(folder, folder)
    (folder / lost).unlink()
    with pytest.warns(ThinklabWarning, match=f"part of an adapter, but no {lost}"):
        assert fingerprint(load(folder)) == bare


def test_an_adapter_from_the_hub(folder, tmp_path, monkeypatch):
    tuned = save_lora(folder, tmp_path / "lora")
    edit(tmp_path / "lora" / "adapter_config.json", base_model_name_or_path="someone/base")

    def download(repository, *, revision, allow_patterns):
        snapshot = tmp_path / repository / ("c0ffee" + "0" * 34)
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in (file for each in allow_patterns for file in (tmp_path / snapshot.parent.name).glob(each)):
            shutil.copyfile(file, snapshot / file.name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = load("someone/lora")
    assert (model.name, tuple(output(model))) == ("someone/base+someone/lora", expected(model, tuned))


def test_the_adapter_is_part_of_a_runs_identity(folder, tmp_path):
    for seed, name in enumerate(("first", "second")):
        save_lora(folder, tmp_path / name, seed)
    edit(shutil.copytree(tmp_path / "first", tmp_path / "stronger") / "adapter_config.json", lora_alpha=24)
    tl.sweep(load(folder, adapter=tmp_path / "first"), problems(1), out=tmp_path / "run", **GRID)
    for adapter in (None, tmp_path / "second", tmp_path / "stronger"):
        with pytest.raises(InputError, match=r"(?s)model weights.*adapter: 'first' there"):
            tl.sweep(load(folder, adapter=adapter), problems(1), out=tmp_path / "run", **GRID)
    moved = load(folder, adapter=shutil.move(tmp_path / "first", tmp_path / "moved"))
    tl.sweep(moved, problems(1), out=tmp_path / "run", **GRID)
    assert moved.engine.counts.steps == 0


def test_an_adapter_brings_its_new_tokens_and_its_template(folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<reason>", "</reason>"])
    tokenizer.chat_template = "{{ messages[0].content }}{% if add_generation_prompt %}<reason>{% endif %}"
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned = with_lora(base)
    tuned.save_pretrained(tmp_path / "lora")
    tokenizer.save_pretrained(tmp_path / "lora")
    model = load(tmp_path / "lora", think_start="<reason>", think_end="</reason>")
    assert small.prompt_of(model, "Hi")[-1] == 704
    assert tuple(output(model)) == expected(model, tuned)


@pytest.mark.parametrize(
    ("options", "saving"),
    [({"trainable_token_indices": [704, 705]}, {}), ({}, {"safe_serialization": False})],
    ids=["trainable tokens", "PyTorch's format"],
)
def test_other_ways_to_store_new_tokens(options, saving, tmp_path):
    small.write(tmp_path / "base", small.OTHERS["llama"] | {"tie_word_embeddings": True})
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(706, mean_resizing=False)
    (tuned := with_lora(base, **options)).save_pretrained(tmp_path / "lora", **saving)
    [found] = load(tmp_path / "lora").generate([[9, 705]], **FIELDS)
    assert list(found.token_ids) == small.generated(tuned, [9, 705], 12, seed=0)


def test_an_adapter_in_a_subfolder_is_named(folder, tmp_path):
    """peft puts an adapter that has a name there, and a trainer its checkpoints."""
    bare = fingerprint(load(folder))
    save_lora(folder, folder / "maths")
    with pytest.warns(ThinklabWarning, match="adapter in its subfolder maths, which is left out"):
        assert fingerprint(load(folder)) == bare
    shutil.move(folder / "maths", tmp_path / "trained" / "checkpoint-5")
    with pytest.raises(InputError, match="subfolder checkpoint-5, and no model of its own"):
        load(tmp_path / "trained")


def test_a_fine_tune_stops_at_the_eos_of_its_tokenizer(folder, tmp_path):
    """As Qwen3.5 does, the config names only the EOS of the pretraining, and saving writes that into a further file."""
    edit(folder / "config.json", eos_token_id=699)
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder)
    tuned = save_lora(folder, tmp_path / "lora")
    tuned.generation_config = transformers.GenerationConfig(eos_token_id=699)
    template = {"chat_template": "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"}
    for model in (load(folder, **template), load(tmp_path / "lora", **template)):
        assert model.chat.eos == (699, small.EOS)
    assert tl.load_model(tuned, tokenizer=folder, **template).chat.eos == (699, small.EOS)


def test_a_config_that_asks_for_the_routers_loss_still_batches(checkpoint, tmp_path):
    folder, reference = checkpoint("gpt-oss")
    edit(shutil.copytree(folder, tmp_path / "tuned") / "config.json", output_router_logits=True)
    model = load(tmp_path / "tuned")
    assert model.engine.network.joins
    assert tuple(output(model)) == expected(model, reference)


def test_a_model_object_that_was_converted_since_is_refused(checkpoint):
    folder, reference = checkpoint("llama")
    model = tl.load_model(given := copy.deepcopy(reference), tokenizer=folder)
    given.bfloat16()
    with pytest.raises(InputError, match=r"was in torch.float32 on cpu, and is now in torch.bfloat16.*load_model"):
        output(model)


def rename_tensors(path):
    save_file({name.replace("layers", "blocks"): tensor for name, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rename_tensors, "does not fit base"),
        (lambda path: drop_tensor(path, "1.mlp"), "does not fit base"),
        (lambda path: path.write_bytes(b"cut"), "cut off"),
        (lambda path: path.unlink(), "lacks the weights file"),
        (lambda path: edit(path.with_name("adapter_config.json"), r=2), "size mismatch"),
        (lambda path: peft.PrefixTuningConfig(num_virtual_tokens=2).save_pretrained(path.parent), "PREFIX_TUNING"),
    ],
)
def test_an_adapter_that_would_apply_only_in_part_is_refused(damage, message, folder, tmp_path):
    save_lora(folder, tmp_path / "lora")
    damage(tmp_path / "lora" / "adapter_model.safetensors")
    with pytest.raises(InputError, match=message):
        load(folder, adapter=tmp_path / "lora")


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


def test_the_command_line_on_a_ray_worker_with_an_adapter(checkpoint, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    folder = checkpoint("qwen3.5")[0]
    save_lora(folder, tmp_path / "lora")
    other = shutil.copytree(folder, tmp_path / "other")
    (other / "chat_template.jinja").write_text("Now: " + (folder / "chat_template.jinja").read_text())
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "What is 1 + 1?", "answer": "2"}))
    monkeypatch.chdir(tmp_path)
    flags = "--adapter lora --device cpu --data data.jsonl --thinking 0,4 --max-tokens 10 --temperature 1 --out run"
    assert cli.main(["sweep", "--model", str(folder), *flags.split(), "--tokenizer", "other", "--workers", "1"]) == 0
    here = tl.sweep(load(folder, adapter="lora", tokenizer=other), "data.jsonl", out="here", **GRID)
    assert tl.load_run("run").settings["model"]["template"] == here.settings["model"]["template"]
    assert completions(tl.load_run("run")) == completions(here)
