"""A real llama-server, with the demo model in F32."""

import json
import math
import shutil
import subprocess
from contextlib import contextmanager, nullcontext
from itertools import product

import httpx
import pytest
import torch

import thinklab as tl
from tests.engine.reference import load_reference, reference_logits
from tests.remote.helpers import EXITS, assert_same_cells
from tests.remote.llama import llama_server, write_gguf
from thinklab.analysis.decisions.deployment import Deployment
from thinklab.analysis.scores import Scores
from thinklab.chat.files import ModelFiles
from thinklab.core.sampling import Sampling
from thinklab.errors import InputError
from thinklab.models.base import Continuation
from thinklab.models.loading import load_chat, observed_chat
from thinklab.remote import token_model
from thinklab.remote.servers.calls import Call
from thinklab.shipped import DEMO_MODEL

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        shutil.which("llama-server") is None, reason="llama-server is not on PATH: .ci/run installs it from conda-forge"
    ),
]
BARE = tl.Rule("llamacpp", inject="</think>", label="llamacpp")  # as the server does by default


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("llama") / "demo.gguf")


@pytest.fixture(scope="module")
def url(gguf_file):
    with llama_server(gguf_file) as url:
        yield url


@pytest.fixture(scope="module")
def server(url):
    return tl.connect(url, tokenizer="demo")


def agreement(first, second):
    """The share of rows with the very same tokens."""
    cells = [(r.problem_id, r.sample, r.thinking_budget, r.response_budget, r.rule) for r in first.samples.itertuples()]
    return sum(first.completion(*cell).token_ids == second.completion(*cell).token_ids for cell in cells) / len(cells)


def test_it_is_recognised(server):
    assert (server.server, server.chat_only, server.chat.context, server.client.concurrency) == (
        "llamacpp",
        False,
        1024,
        4,
    )


def test_greedy_cells_agree_with_the_local_ones(server, demo, tmp_path):
    data = tl.load_dataset("demo", limit=8)
    grid = {"rules": ["operator", "off"], "thinking": [0, 16, 64, None], "response": [8, 40], "temperature": 0}
    local, remote = (tl.sweep(m, data, out=tmp_path / m.backend, progress=False, **grid) for m in (demo, server))
    assert agreement(local, remote) >= 0.98
    assert remote.cost.generated_tokens < remote.cost.per_cell_tokens / 2


def test_biases_give_the_local_tokens(server, demo, tmp_path):
    rules = ["operator", tl.Bias({"\n": -math.inf}), tl.Bias({"</think>": 40}, start=0.5, ramp=True)]
    data, grid = tl.load_dataset("demo", limit=2), {"rules": rules, "thinking": 32, "response": 8, "temperature": 0}
    local, remote = (tl.sweep(m, data, out=tmp_path / m.backend, progress=False, **grid) for m in (demo, server))
    assert agreement(local, remote) == 1
    assert len({tuple(remote.completion(data[0].id, 0, 32, 8, rule).token_ids) for rule in rules}) == 3


def test_its_own_budget_gives_the_tokens_of_the_llamacpp_rule(url, demo, tmp_path):
    data, model = tl.load_dataset("demo", limit=4), tl.connect(url, tokenizer="demo", chat_only=True)
    grid = {"thinking": [0, 1, 16], "temperature": 0, "progress": False}
    local = tl.sweep(demo, data, rules=BARE, out=tmp_path / "local", **grid)
    remote = tl.sweep(model, data, out=tmp_path / "remote", **grid)
    assert "injected" not in remote.settings
    assert agreement(local, remote) == 1


def test_its_own_budget_is_audited(server):
    result = tl.audit(server)
    for field in ("thinking_budget_tokens", "reasoning_budget_tokens (/completion)"):
        assert result[field][1:3] == ("enforced", "closes at once")
        assert "llamacpp" in result[field].rules
        assert "operator" not in result[field].rules


def opening_template():
    template = json.loads((DEMO_MODEL / "tokenizer_config.json").read_bytes())["chat_template"]
    return template.replace("{%- if enable_thinking", "{{- '<think>\\n' }}{%- if false and enable_thinking")


def test_the_llamacpp_rule_counts_an_open_block_of_the_prompt_as_the_server_does(gguf_file):
    template = opening_template()
    with llama_server(gguf_file, "--chat-template", template) as url:
        finding = tl.audit(url, tokenizer="demo", chat_template=template)["reasoning_budget_tokens (/completion)"]
    assert (finding.verdict, finding.rules) == ("enforced", ("vllm", "llamacpp"))


def test_a_router_that_loads_its_model_on_demand(gguf_file):
    with llama_server(gguf_file, as_router=True) as url:
        first, second = (tl.connect(url, model="demo") for _ in range(2))
        [out] = first.generate("Gia has 32 hats. How many?", reasoning_max_tokens=3, response_max_tokens=2)
    assert (out.thinking_tokens, out.response_tokens) == (4, 2)  # its own rule does not count <think>
    assert first.describe() == second.describe()


def test_the_server_samples_with_our_settings_alone(server):
    body = server.route.body([5, 6], 1, server.dialect.sampler.all_fields(Sampling(0.5, 0, 1.0), 7))
    used = server.client.fetch(Call("/completion", body))["generation_settings"]
    expected = {"temperature": 0.5, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 7}
    assert used.items() >= (expected | {"samplers": ["top_k", "temperature", "top_p"]}).items()


def test_an_output_may_hold_broken_characters(server):
    """At this temperature the tokens are nearly uniform, and a fifth of them are bytes that make no text alone."""
    with server.session() as session:
        session.submit(0, Continuation([5, 6], [], 40, Sampling(100.0), 1, False))
        while not (ended := session.poll()):
            pass
    assert "\ufffd" in server.chat.vocabulary.decode(ended[0][1])[:-1]


def test_another_tokenizer_is_refused(url, tmp_path):
    folder = shutil.copytree(DEMO_MODEL, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(
        text.replace("<think>", "@@").replace("</think>", "<think>").replace("@@", "</think>")
    )
    with pytest.raises(InputError, match="is not that of"):
        tl.connect(url, tokenizer=folder)


@pytest.mark.parametrize("rule", [tl.Rule("operator", inject="</think>"), "sglang", "off", "truncate"], ids=str)
def test_the_recommended_request_gives_the_cell_on_the_real_server(rule, server, demo, tmp_path):
    assert_deploys(rule, lambda flags: nullcontext(server.url), demo, tmp_path)


@pytest.mark.parametrize("rule", ["llamacpp", tl.Rule("llamacpp", "So, it is")], ids=str)
def test_a_sequence_needs_the_flag_that_the_notes_give(rule, gguf_file, demo, tmp_path):
    assert_deploys(rule, lambda flags: llama_server(gguf_file, *flags), demo, tmp_path)


def test_a_template_of_qwen35s_kind_is_deployed_and_measured_by_chat_even_at_budget_zero(gguf_file, demo, tmp_path):
    """Started so, this build injects what later ones do by themselves for such a template."""
    template = "{# <tool_call><function=f><parameter=p> #}" + opening_template()
    model = demo.with_chat(load_chat(ModelFiles("demo"), 1024, chat_template=template))
    model = model.with_chat(observed_chat(model))

    @contextmanager
    def started(flags):
        assert flags == ["--reasoning-budget-message", "\n"]
        with llama_server(gguf_file, "--chat-template", template, *flags) as url:
            yield url
            server = tl.connect(url, tokenizer="demo", chat_template=template, chat_only=True)
            grid = {"thinking": [0, 16], "temperature": 0, "progress": False, "out": tmp_path / "chat"}
            by_chat = tl.sweep(server, tl.load_dataset("demo", limit=2), **grid)
            assert by_chat.settings["injected"] == {"llamacpp": "\n</think>"}
            assert agreement(by_chat, tl.load_run(tmp_path / "local")) == 1

    assert_deploys("llamacpp", started, model, tmp_path / "local", budgets=[0, 16])


def shell_words(line):
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True, text=True)
    return printed.stdout.split("\0")[:-1]


def assert_deploys(rule, started, model, out, budgets=(16,)):
    data, budgets = tl.load_dataset("demo", limit=2), [None] if rule == "off" else budgets
    run = tl.sweep(model, data, rules=rule, thinking=budgets, temperature=0, out=out, progress=False)
    scores = Scores.of(run)
    cells, advice = scores.cells, Deployment(scores, "llamacpp")
    lines = (line for note in advice.notes(cells[-1]) for line in note.commands if line.startswith("--"))
    with started([word for line in lines for word in shell_words(line)]) as url:
        for problem, cell in product(data, cells):
            body = advice.request(cell) | {"logprobs": True, "top_logprobs": 1}
            body["messages"] = [{"role": "user", "content": problem.question}]
            [choice] = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=120).json()["choices"]
            expected = run.completion(problem.id, thinking=cell.thinking_budget).token_ids
            assert [entry["id"] for entry in choice["logprobs"]["content"]] == expected


def test_stretches_give_the_tokens_of_one_request(server, demo_data, monkeypatch):
    whole = server.generate(demo_data[1].question, temperature=0)
    monkeypatch.setattr(token_model, "LONGEST_STRETCH", 16)
    assert server.generate(demo_data[1].question, temperature=0) == whole
    assert whole[0].total_tokens > 5 * 16


ODD = [
    {"question": text, "answer": "1"} for text in ("hats hats plums the the", "Why is 7 a a cup?", "So so, Noor it.")
]


@pytest.mark.parametrize("penalty", [{"presence_penalty": 2.0}, {"repetition_penalty": 1.6}], ids=str)
def test_penalised_cells_equal_the_local_ones(penalty, server, demo, tmp_path):
    """The model is unsure of what to make of these questions, so a penalty changes its greedy tokens."""
    grid = {"thinking": [4, 70], "max_tokens": 100, "temperature": 0, "prompt": "{question}", "progress": False}
    grid["rules"] = "operator"
    local, remote = (tl.sweep(m, ODD, out=tmp_path / m.backend, **grid, **penalty) for m in (demo, server))
    assert agreement(local, remote) == 1 > agreement(local, tl.sweep(demo, ODD, out=tmp_path / "plain", **grid))


def test_by_chat_its_presence_penalty_is_its_own_and_equals_forks_that_cannot_be_corrected(url, tmp_path):
    grid = {"rules": "llamacpp", "thinking": [4], "max_tokens": 40, "temperature": 0, "progress": False}
    grid |= {"presence_penalty": 2.0, "repetition_penalty": 1.1, "prompt": "{question}"}
    runs = []
    for chat_only in (False, True):
        model = tl.connect(url, tokenizer="demo", chat_only=chat_only, think_truncate_prompt="</think>")
        with pytest.warns(tl.ThinklabWarning, match="presence_penalty to the tokens of the prompt too"):
            runs.append(tl.sweep(model, ODD, out=tmp_path / str(model.chat_only), **grid))
    assert agreement(*runs) == 1


def test_it_applies_min_p_and_the_penalties(server):
    assert {server.sampling_verdict(name)[0] for name in Sampling(1, 0, 1, 1, 1, 2).extras} == {"applied"}


def test_as_a_hosted_service_it_gets_its_own_names_for_the_penalty_and_for_off(url, demo, tmp_path):
    model = tl.connect(url, budget_field="thinking_budget_tokens")
    grid = {"thinking": [4], "max_tokens": 100, "temperature": 0, "prompt": "{question}", "progress": False}
    local, remote, plain = (
        tl.sweep(m, ODD, out=tmp_path / str(n), rules=[rule, "off"], repetition_penalty=penalty, **grid).samples
        for n, (m, rule, penalty) in enumerate([(demo, BARE, 3), (model, "operator", 3), (model, "operator", 1)])
    )
    assert remote.reply.tolist() == local.reply.tolist() != plain.reply.tolist()
    assert remote.total_tokens.tolist() == local.total_tokens.tolist()


@pytest.mark.filterwarnings("error::thinklab.errors.ThinklabWarning")
def test_its_logprobs_and_early_exits_are_the_local_ones(server, demo, demo_data, tmp_path):
    grid = {"rules": ["llamacpp", *EXITS], "thinking": [40, None], "response": [6], "temperature": 0, "logprobs": True}
    local, remote = (
        tl.sweep(m, demo_data[:3], out=tmp_path / m.backend, progress=False, **grid) for m in (demo, server)
    )
    assert_same_cells(local, remote, tolerance=0.01)
    assert all(map(math.isnan, remote.completion(demo_data[0].id, response=6, rule="llamacpp").entropies))


def test_its_logprobs_come_before_the_sampler_and_skip_parts_of_characters(server, demo):
    """At this temperature the tokens are nearly uniform, so a value at the wrong token would be far off."""
    prompt, sampling = [5, 6], {"temperature": 100, "top_k": 0, "top_p": 1, "presence_penalty": 1}
    [out] = server.generate([prompt], max_tokens=80, logprobs=True, seed=1, **sampling)
    logits = torch.tensor(reference_logits(load_reference(DEMO_MODEL), prompt + out.token_ids[:-1]))
    expected = logits[1:].log_softmax(1)[range(len(out.token_ids)), out.token_ids].tolist()
    known = [at for at, value in enumerate(out.logprobs) if not math.isnan(value)]
    assert [out.logprobs[at] for at in known] == pytest.approx([expected[at] for at in known], abs=0.05)
    assert len(out.token_ids) / 2 < len(known) < len(out.token_ids)


@pytest.mark.parametrize("options", [{"chat_only": True}, {"budget_field": "thinking_budget_tokens"}], ids=str)
def test_its_chat_has_the_local_logprobs(options, url, demo):
    model, arguments = tl.connect(url, tokenizer="demo", **options), {"temperature": 0, "max_tokens": 60}
    [local], [remote] = (m.generate(ODD[1]["question"], logprobs=True, **arguments) for m in (demo, model))
    assert remote.logprobs == pytest.approx(local.logprobs, abs=0.01)
    assert min(local.logprobs) < -0.1


def test_a_draft_models_zeros_are_not_taken_for_logprobs(gguf_file):
    flags = "--spec-type", "draft-simple", "-md", gguf_file, "--spec-draft-p-min", "0"
    with llama_server(gguf_file, *flags) as url, pytest.raises(InputError, match="speculative decoding"):
        tl.connect(url, tokenizer="demo").generate("Q", logprobs=True)
