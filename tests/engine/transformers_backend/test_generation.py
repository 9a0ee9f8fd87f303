"""Cells equal transformers' own generation, whatever the batch does around them."""

import copy
import json

import pytest
import torch
import transformers

import thinklab as tl
from tests.engine.transformers_backend import small
from tests.engine.transformers_backend.small import assert_cells_equal_transformers, load, problems
from tests.shared_data import shared
from tests.sweeps.helpers import completions
from tests.sweeps.test_cells_equal_requests import RULES, assert_cells_equal_requests, in_one_batch
from thinklab.engine.backends.transformers import caches
from thinklab.errors import BackendError, ThinklabWarning

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")
QUESTIONS = [problem.question for problem in problems(8)]
FIELDS = {"max_tokens": 16, "temperature": 1, "seed": range(8)}
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


@pytest.fixture
def passes():
    """Lists the shape of the tokens of each pass through a model. `refuse` may raise after the pass has begun."""

    def watch(model, refuse=lambda rows, tokens: None):
        shapes, network = [], model.engine.network.model
        embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
        head.register_forward_pre_hook(lambda _, inputs: refuse(*shapes[-1]))
        return shapes

    return watch


@on_each_device
@pytest.mark.parametrize("name", small.ARCHITECTURES)
def test_cells_equal_transformers(name, device, checkpoint, tmp_path):
    folder, reference = checkpoint(name)
    model = load(folder, device=device, max_batched_tokens=20)  # so that a long prompt goes in pieces
    assert (model.describe()["device"] == "CPU") == (device == "cpu")
    assert_cells_equal_transformers(model, copy.deepcopy(reference).to(model.engine.network.device), tmp_path)
    assert model.engine.network.joins
    assert model.engine.network.chunks
    assert model.engine.reused_tokens > 0


@on_each_device
@pytest.mark.parametrize("name", small.ARCHITECTURES)
def test_rounding_in_bfloat16_is_not_taken_for_a_wrong_cache(name, device, checkpoint):
    network = load(checkpoint(name)[0], device=device, dtype="bfloat16").engine.network
    assert (network.caches, network.chunks, network.joins) == (True, True, True)


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss", "nemotron-h"])
def test_the_weights_are_such_that_a_wrong_cache_shows(name, checkpoint, monkeypatch):
    model, stack = load(checkpoint(name)[0]), caches._stack
    right = model.generate(QUESTIONS[:3], **FIELDS | {"seed": 0})

    def forgetful(tensors, indices, columns=None):
        lost = columns == small.WINDOW - 1 if name == "gpt-oss" else columns is None and tensors[0].ndim == 4
        return stack(tensors, indices, columns) * (not lost)

    monkeypatch.setattr(caches, "_stack", forgetful)
    assert all(a != b for a, b in zip(right, model.generate(QUESTIONS[:3], **FIELDS | {"seed": 0}), strict=True))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("Qwen3.5-0.8B", "qwen3.5"),
        ("Qwen3.5-35B-A3B", "qwen3.5 moe"),
        ("gpt-oss-20b", "gpt-oss"),
        ("Gemma-4-E2B", "gemma 4"),
        ("gemma-4-26B-A4B", "gemma 4"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron-h"),
    ],
)
def test_a_published_config_at_a_small_size(file, name, tmp_path):
    raw, sizes = json.loads(shared(f"configs/{file}.json").read_text()), small.ARCHITECTURES[name]
    raw = raw | {key: (raw.get(key) or {}) | size if isinstance(size, dict) else size for key, size in sizes.items()}
    raw = {key: value for key, value in raw.items() if key != "quantization_config"} | {"eos_token_id": small.EOS}
    if raw.get("text_config", {}).get("enable_moe_block"):
        raw["text_config"] |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    reference = small.write(tmp_path / "model", raw)
    (tmp_path / "model" / "config.json").write_text(json.dumps(raw))
    model = tl.load_model(tmp_path / "model", device="cpu")
    assert_cells_equal_transformers(model, reference, tmp_path / "run", count=2, thinking=[9, 14])


def test_long_rope_switches_for_each_row_at_its_own_length(checkpoint, tmp_path):
    folder, reference = checkpoint("long rope")
    model = load(folder, max_batched_tokens=16)
    lengths = [len(small.prompt_of(model, question)) for question in QUESTIONS[:4]]
    assert lengths[2] + 9 < 40 < lengths[2] + 22  # in a fork, and in a trunk
    assert lengths[3] > 40
    assert_cells_equal_transformers(model, reference, tmp_path, count=4, use_cache=False)


@pytest.mark.parametrize("markers", [{}, {"think_start": "<r>", "think_end": "</r>"}], ids=["one token", "several"])
def test_every_rule_with_penalties_equals_direct_requests_and_the_reference_back_end(markers, demo_data, tmp_path):
    fields = {"max_tokens": 40, "presence_penalty": 0.7, "repetition_penalty": 1.1, "min_p": 0.02}
    grid = {"thinking": [0, 5, 24], "response": [3], "rules": RULES, "progress": False, **fields}
    data, model = tl.Dataset(demo_data[:2], prompt="{question}"), load("demo", max_num_seqs=24, **markers)
    run = tl.sweep(model, data, out=tmp_path / "ours", **grid)
    assert_cells_equal_requests(run, model, in_one_batch, **fields)
    paddle = tl.sweep(load("demo", backend="paddle", **markers), data, out=tmp_path / "paddle", **grid)
    assert completions(run) == completions(paddle)


def test_a_token_that_a_rule_takes_back_leaves_the_cache(demo, demo_data):
    """`wait` replaces a closing marker, of which the cache already holds all tokens but the last."""
    question = demo_data[0].question
    end = demo.chat.vocabulary.decode(demo.generate(question, temperature=0)[0].token_ids[6:9])
    fields = {"rule": "wait", "reasoning_max_tokens": 20, "max_tokens": 24, "temperature": 0}
    [output] = load("demo", think_end=end).generate(question, **fields)
    assert "Wait" in output.thinking
    assert [output] == load("demo", backend="paddle", think_end=end).generate(question, **fields)


def test_direct_and_resumed_sweeps_have_the_rows_of_a_whole_one(checkpoint, passes, tmp_path):
    folder, grid = checkpoint("qwen3.5")[0], {"thinking": [0, 5, 12], "max_tokens": 20, "temperature": 1}
    model = load(folder, max_num_seqs=4)

    def sweep(model, out, **options):
        return completions(tl.sweep(model, problems(4), out=tmp_path / out, progress=False, **grid, **options))

    whole, needed = sweep(model, "whole"), model.engine.counts.generated_tokens
    assert sweep(load(folder), "direct", direct=True) == whole

    def interrupt(*_):
        if len(shapes) == 30:
            raise KeyboardInterrupt

    shapes = passes(model, interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep(model, "resumed")
    assert sweep(model, "resumed") == whole
    assert model.engine.counts.generated_tokens == 2 * needed


def test_forks_start_from_their_trunk_and_share_its_batch(checkpoint, passes, tmp_path):
    model = load(checkpoint("qwen3.5")[0])
    shapes, data = passes(model), problems(3)
    tl.sweep(model, data, thinking=[4, 12, 20], response=[12], temperature=1, out=tmp_path, progress=False)
    prefilled = sum(rows * tokens for rows, tokens in shapes if tokens > 1)
    assert prefilled <= len(data) * max(len(small.prompt_of(model, problem.question)) - 1 for problem in data)
    assert all(tokens == 1 for _, tokens in shapes[len(data) :])
    assert len(shapes) < 45
    assert max(rows for rows, _ in shapes) > 3


def test_finished_rows_leave_and_waiting_ones_take_their_places(checkpoint, passes):
    model = load(checkpoint("gpt-oss")[0], max_num_seqs=3)
    shapes = passes(model)
    lengths = [20, 2, 5, 3, 4]
    outputs = in_one_batch(
        model, [([QUESTIONS[i]], [i], {"max_tokens": n, "temperature": 1}) for i, n in enumerate(lengths)]
    )
    assert [len(output.token_ids) for [output] in outputs] == lengths
    assert [rows for rows, tokens in shapes if tokens == 1] == [3] * 5 + [2] * 4 + [1] * 11


@pytest.mark.parametrize("name", small.ARCHITECTURES)
def test_requests_that_share_a_prefill_get_what_they_get_alone(name, checkpoint, passes):
    folder, reference = checkpoint(name)
    model = load(folder)
    shapes, prompts = passes(model), [[5 + i // 2] * (i // 2) + [9] for i in range(24)]
    outputs = model.generate(prompts, max_tokens=3, temperature=1, seed=range(24))
    assert model.engine.network.pads == (name != "nemotron-h")  # whose biases let padding into its state
    # The first 14 share the empty prefix of the shortest.
    assert [shape for shape in shapes if shape[1] > 1] == [(5, 11 if model.engine.network.pads else 7)]
    for seed in (0, 5, 14, 17, 23):
        assert list(outputs[seed].token_ids) == small.generated(reference, prompts[seed], 3, seed=seed)


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss", "gemma 4", "mamba"])
@on_each_device
def test_padding_longer_than_a_window_and_a_prompt_changes_no_token(name, device, checkpoint, passes):
    folder, reference = checkpoint(name)
    model, prompts = load(folder, device=device), [[9, 8], [7, 6, 5], list(range(10))]
    shapes = passes(model)
    outputs = model.generate(prompts, max_tokens=9, temperature=1, seed=range(3))
    assert shapes[0] == (3, 9)
    for seed, prompt in enumerate(prompts):
        assert list(outputs[seed].token_ids) == small.generated(reference, prompt, 9, seed=seed)


def test_the_batch_is_halved_until_it_fits(checkpoint, passes):
    model = load(checkpoint("qwen3.5")[0])
    expected = model.generate(QUESTIONS, **FIELDS)

    def run_out(rows, tokens):
        if (rows > 2 and model.engine.counts.steps > start + 5) or rows * tokens > 32:
            raise torch.OutOfMemoryError("CUDA out of memory")

    start, shapes = model.engine.counts.steps, passes(model, run_out)
    with pytest.warns(ThinklabWarning, match="halved to 2"):
        assert model.generate(QUESTIONS, **FIELDS) == expected
    assert shapes[-1][0] <= 2


def test_too_little_memory_for_one_request_is_an_error_that_spoils_no_later_one(checkpoint, passes):
    model, full = load(checkpoint("gpt-oss")[0]), [True]

    def run_out(*_):
        if full:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes")

    expected = model.generate(QUESTIONS, **FIELDS)
    passes(model, run_out)
    with pytest.raises(BackendError, match="ran out of memory on a single request"):
        model.generate(QUESTIONS, **FIELDS)
    full.clear()
    assert model.generate(QUESTIONS, **FIELDS) == expected


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_of_memory(checkpoint):
    model = load(checkpoint("qwen3.5")[0], device="gpu", max_batched_tokens=2**20)
    prompts, fields = [[i % 700, i // 700, *range(300)] for i in range(1000)], {"max_tokens": 4, "temperature": 0}
    expected = model.generate(prompts, **fields)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.warns(ThinklabWarning, match="halved"):
            outputs = model.generate(prompts, **fields)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert sum(a == b for a, b in zip(outputs, expected, strict=True)) >= 995  # rounding may decide a near tie


def test_a_batch_that_outgrows_its_cache_sends_rows_back(checkpoint, passes):
    folder, fields = checkpoint("nemotron-h")[0], {"max_tokens": 40, "temperature": 1, "seed": range(4)}
    model, prompts = load(folder, kv_cache_tokens=100), [[7, 8, 9]] * 4
    assert model.chat.context == 100
    assert model.generate(prompts, **fields) == load(folder).generate(prompts, **fields)
    assert model.engine.preemptions > 0


@pytest.mark.parametrize(("reorders", "effect"), [(True, "wait for the batch before"), (False, "one at a time")])
def test_a_cache_of_an_unknown_kind_is_slower_but_right(reorders, effect, checkpoint, monkeypatch, tmp_path):
    folder, reference = checkpoint("qwen3.5")
    monkeypatch.setattr(caches, "_KNOWN_LAYERS", set())
    if not reorders:
        monkeypatch.delattr(transformers.Cache, "reorder_cache")
    with pytest.warns(ThinklabWarning, match=effect):
        model = load(folder)
    assert_cells_equal_transformers(model, reference, tmp_path, thinking=[0, 9])


def test_a_model_that_ignores_the_padding_mask_is_never_padded(checkpoint, tmp_path):
    folder, reference = checkpoint("llama")
    careless = copy.deepcopy(reference)
    careless.register_forward_pre_hook(lambda _, a, given: (a, given | {"attention_mask": None}), with_kwargs=True)
    with pytest.warns(ThinklabWarning, match="cannot join"):
        model = tl.load_model(careless, tokenizer=folder)
    assert_cells_equal_transformers(model, reference, tmp_path)


def test_a_model_without_attention(checkpoint, tmp_path):
    folder, reference = checkpoint("mamba")
    model = load(folder)
    assert_cells_equal_transformers(model, reference, tmp_path, thinking=[9])
    assert model.engine.network.joins


def test_a_model_that_forgets_its_cache_reads_all_tokens_again(checkpoint, tmp_path):
    folder, reference = checkpoint("llama")
    forgetful, kept = copy.deepcopy(reference), ("input_ids", "use_cache")
    forgetful.register_forward_pre_hook(lambda _, a, given: (a, {key: given[key] for key in kept}), with_kwargs=True)
    with pytest.warns(ThinklabWarning, match="no cache"):
        model = tl.load_model(forgetful, tokenizer=folder)
    assert_cells_equal_transformers(model, reference, tmp_path, thinking=[9])


def test_the_server_streams_what_generate_gives(checkpoint):
    openai = pytest.importorskip("openai")
    from thinklab.server import running

    model, messages = load(checkpoint("gemma 4")[0]), [{"role": "user", "content": QUESTIONS[1]}]
    fields, budget = {"max_tokens": 16, "temperature": 1, "seed": 4}, {"reasoning_max_tokens": 5}
    [expected] = model.generate([messages], **fields, **budget)
    assert not expected.leaked
    with running(model) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        fields |= {"model": model.name, "messages": messages, "extra_body": budget}
        whole = client.chat.completions.create(**fields).choices[0].message.content
        pieces = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(**fields, stream=True)]
    assert len(pieces) > 3
    assert whole == "".join(filter(None, pieces)) == expected.reply
