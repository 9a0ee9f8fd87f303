"""A real `thinklab serve`, whose tokens over HTTP are the local ones."""

import math

import pandas as pd
import pytest

import thinklab as tl
from tests.remote.helpers import EXITS, assert_same_cells, cells
from thinklab.cli import main
from thinklab.server import running

RULES = ["operator", tl.Rule("processor", "So,"), "vllm", "sglang", "llamacpp", "qwen", "truncate", "wait", "off"]


@pytest.fixture(scope="module")
def url():
    with running(tl.load_model("demo", backend="paddle", device="cpu")) as url:
        yield url


@pytest.fixture(scope="module")
def problems(demo_data):
    easy = [problem for problem in demo_data if problem.metadata["level"] == 1][:2]
    return tl.load_dataset(pd.DataFrame({"question": p.question, "answer": p.answer} for p in easy))


@pytest.mark.parametrize(("rules", "response"), [(RULES, [5]), (["operator", "off"], [5, None])])
def test_a_sweep_over_http_equals_the_local_one_token_for_token(url, demo, problems, rules, response, tmp_path):
    grid = {"rules": rules, "thinking": [0, 12, 70], "response": response, "seed": 5, "progress": False}
    local, remote = (
        tl.sweep(demo, problems, out=tmp_path / "a", **grid),
        tl.sweep(url, problems, out=tmp_path / "b", **grid),
    )
    pd.testing.assert_frame_equal(remote.samples, local.samples)
    for row in local.samples.itertuples():
        cell = row.problem_id, row.sample, row.thinking_budget, row.response_budget, row.rule
        assert remote.completion(*cell).token_ids == local.completion(*cell).token_ids
    assert remote.cost == local.cost


@pytest.mark.parametrize(
    "fields",
    [
        *({"rule": rule, "reasoning_max_tokens": 12, "response_max_tokens": 6} for rule in (*RULES[:2], "truncate")),
        {"rule": "wait", "max_tokens": 70},
        {"enable_thinking": False, "response_max_tokens": 6},
        {"stop": "boxed"},
        {"response_max_tokens": 4},
    ],
    ids=lambda fields: "-".join(str(getattr(value, "kind", value)) for value in fields.values()),
)
def test_generate_equals_the_local_one(url, demo, problems, fields):
    arguments = {"prompts": [problem.question for problem in problems], "seed": [3, 2**63 + 1], **fields}
    assert tl.connect(url).generate(**arguments) == demo.generate(**arguments)


def test_a_request_for_each_cell_gives_the_local_rows(url, demo, problems, tmp_path):
    grid = {"rules": ["operator", "processor", "off"], "thinking": [0, 12], "response": [5, None], "progress": False}
    remote = tl.sweep(tl.connect(url, chat_only=True), problems, out=tmp_path / "b", **grid)
    pd.testing.assert_frame_equal(remote.samples, tl.sweep(demo, problems, out=tmp_path / "a", **grid).samples)


@pytest.mark.parametrize(
    ("markers", "budget"), [({"think_truncate_prompt": "\nSo\n</think>"}, 6), ({"think_end": "So the answer is"}, 80)]
)
def test_the_servers_own_markers_are_taken_over(problems, markers, budget):
    model = tl.load_model("demo", backend="paddle", device="cpu", **markers)
    arguments = {"prompts": problems[0].question, "seed": 1, "reasoning_max_tokens": budget, "response_max_tokens": 3}
    expected = model.generate(**arguments)
    with running(model, api_key="a-key") as url:
        assert tl.connect(url, api_key="a-key").generate(**arguments) == expected


def test_the_audit_command_finds_every_budget_enforced(url, capsys):
    assert main(["audit", url]) == 0
    _, table, notes = capsys.readouterr().out.strip().split("\n\n")
    rows = [line.split() for line in table.splitlines()[1:]]
    assert notes == r"reasoning_max_tokens: it injects '\n' before the close"
    assert [row[:2] for row in rows] == [
        ["reasoning_max_tokens", "enforced"],
        ["logits_processors_args.thinking_budget", "enforced"],
        ["response_max_tokens", "enforced"],
    ]


def test_as_a_hosted_service_its_usage_gives_the_local_counts(demo, tmp_path):
    data = tl.load_dataset("demo", limit=2)
    grid = {
        "rules": ["operator", "off"],
        "thinking": [16, None],
        "temperature": 0,
        "max_tokens": 400,
        "progress": False,
    }
    with tl.server.running(demo) as url:
        model = tl.connect(url, budget_field="reasoning_max_tokens")
        local, remote = (tl.sweep(m, data, out=tmp_path / m.backend, **grid).samples for m in (demo, model))
    columns = ["thinking_tokens", "total_tokens", "thinking_end", "reply", "correct"]
    assert remote[columns].equals(local[columns])


@pytest.mark.parametrize("direct", [False, True])
def test_logprobs_and_early_exits_over_http_are_the_local_ones(direct, url, demo, demo_data, tmp_path):
    grid = {"rules": ["operator", *EXITS], "thinking": [40, None], "response": [6], "logprobs": True, "progress": False}
    local = tl.sweep(demo, demo_data[1 : 3 - direct], out=tmp_path / "a", direct=direct, **grid)
    remote = tl.sweep(url, demo_data[1 : 3 - direct], out=tmp_path / "b", direct=direct, **grid)
    assert_same_cells(local, remote)
    assert local.samples.query("probe_tokens > 0").thinking_tokens.nunique() > 2
    for ours, theirs in zip(cells(local), cells(remote), strict=True):
        assert theirs.entropies == pytest.approx(ours.entropies, abs=1e-3, nan_ok=True)


@pytest.mark.parametrize("options", [{}, {"chat_only": True}, {"budget_field": "reasoning_max_tokens"}], ids=str)
def test_generate_has_the_local_logprobs_on_every_kind_of_connection(options, url, demo, problems):
    arguments = {"reasoning_max_tokens": 12, "max_tokens": 60, "logprobs": True, "seed": 3, "temperature": 0.9}
    [local], [remote] = (m.generate(problems[0].question, **arguments) for m in (demo, tl.connect(url, **options)))
    assert remote.logprobs == pytest.approx(local.logprobs, abs=1e-3, nan_ok=True)
    assert remote.entropies == pytest.approx(local.entropies, abs=1e-3, nan_ok=True)
    assert [at for at, value in enumerate(remote.logprobs) if math.isnan(value)] == [12, 13, 14]


def test_an_early_exit_is_refused_by_chat(url):
    with pytest.raises(tl.ThinklabError, match="probes need token ids"):
        tl.connect(url, chat_only=True).generate("Q", rule=EXITS[1])


def test_a_run_records_that_its_server_is_deterministic(url, problems, tmp_path):
    grid = {"thinking": [4], "response": [2], "progress": False}
    with running(tl.load_model("demo", backend="int8", deterministic=True)) as exact:
        assert tl.sweep(exact, problems, out=tmp_path / "a", **grid).settings["model"]["deterministic"] is True
    assert "deterministic" not in tl.connect(url).describe()
    with (
        running(tl.load_model("demo", backend="int8")) as plain,
        pytest.raises(tl.ThinklabError, match="deterministic: True there, not set here"),
    ):
        tl.sweep(plain, problems, out=tmp_path / "a", **grid)
