"""A real `thinklab serve`, whose tokens over HTTP are the local ones."""

import pandas as pd
import pytest

import thinklab as tl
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
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:]]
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
