"""The central promise: a cell holds the very tokens of a direct request with its rule, budgets and seed."""

import functools
import itertools
import math

import pandas as pd
import pytest

import thinklab as tl
from tests.engine.scripted import OPENING, erratic, scripted
from tests.sweeps.helpers import problems
from thinklab.rules.base import rule_names
from thinklab.rules.request import parse_request

pytestmark = pytest.mark.filterwarnings("ignore::thinklab.errors.ThinklabWarning")


def repeats_a_token(probes, _setting):
    return len(set(probes[-1].token_ids[-2:])) == 1


RULES = [
    *rule_names(),
    tl.Rule("operator", "So:"),
    tl.Rule("processor", "时间到了"),
    tl.Rule("processor", line_break=True, count_prompt=True),
    tl.Rule("llamacpp", "Time is up."),
    tl.Rule("wait", waits=1, wait_text="Hmm, but"),
]
ENDINGS = [
    tl.Rule("operator", grace=4),
    tl.Hint(" So,", at=0.5),
    tl.Bias({"has": -math.inf, "1": 1}),
    tl.Bias({"2": 4, "<": 3, "=": 3}, start=0.3, ramp=True),
    tl.EarlyExit(repeats_a_token, every=2, probe_tokens=0),
]
MARKERS = {
    "the model opens": {},
    "the template opens": {"chat_template": OPENING},
    "a longer injection": {"think_truncate_prompt": "\nEnough.</think>\n\n"},
    "markers of several tokens": {"think_start": "<r>", "think_end": "</r>"},
    "a text marker": {"think_end": "\n\nSo it is"},
    "a text marker of one token": {"think_end": "="},
}
FIELDS = [
    "thinking_tokens",
    "response_tokens",
    "total_tokens",
    "thinking_end",
    "finish_reason",
    "reply",
    "leaked",
    "reopened",
    "derailed",
]


def remembering(chat):
    """`erratic`, but quicker where the requests of many cells pass through the same tokens."""
    scores = erratic(chat)
    remembered = functools.cache(lambda history: scores(list(history)))
    return lambda history: remembered(tuple(history))


def by_generate(model, requests):
    return [model.generate(questions, seed=seeds, **fields) for questions, seeds, fields in requests]


def in_one_batch(model, requests):
    """As a server runs them: all rules and budgets side by side."""
    groups = [
        [
            model.sequence(question, parse_request(fields, model.chat.sampling), seed)
            for question, seed in zip(questions, seeds, strict=True)
        ]
        for questions, seeds, fields in requests
    ]
    with model.exclusive() as engine:
        for sequence in itertools.chain(*groups):
            engine.add(sequence)
        while engine.busy:
            engine.step()
    return [[sequence.trace.completion() for sequence in group] for group in groups]


def assert_cells_equal_requests(run, model, generate, **fields):
    cells, requests = [], []
    for (label, *budgets), rows in run.samples.groupby(["rule", "thinking_budget", "response_budget"], dropna=False):
        thinking, response = (None if pd.isna(budget) else int(budget) for budget in budgets)
        cell = {"rule": run.rules[label], "reasoning_max_tokens": thinking, "response_max_tokens": response}
        requests.append(([run.problems[key].question for key in rows.problem_id], rows.seed, cell | fields))
        cells += [((row.problem_id, row.sample), (thinking, response, label), row) for row in rows.itertuples()]
    outputs = itertools.chain(*generate(model, requests))
    for (sample, cell, row), output in sorted(zip(cells, outputs, strict=True), key=lambda pair: pair[0][0]):
        assert run.completion(*sample, *cell) == output, cell
        assert [getattr(row, name) for name in FIELDS] == [getattr(output, name) for name in FIELDS]


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize(
    ("sweeping", "direct"),
    [
        ({"burst": 5}, {"engine": {"speculative_tokens": 3}}),
        ({"engine": {"kv_cache_tokens": 160, "max_batched_tokens": 20}}, {"burst": 4}),
    ],
    ids=["bursts against speculation", "preemption against bursts"],
)
def test_every_rule_on_an_erratic_model(markers, sweeping, direct, tmp_path):
    data, fields = problems(5), {"max_tokens": 26, "temperature": 0.7 * ("burst" in direct)}
    model = scripted(remembering, context=160, **MARKERS[markers], **sweeping)
    run = tl.sweep(
        model, data, thinking=[0, 3, 9, None], response=[2, None], rules=RULES, out=tmp_path, progress=False, **fields
    )
    assert {"natural", "budget", "unfinished", "off"} <= set(run.samples.thinking_end)
    assert set(run.samples.finish_reason) == {"stop", "response_budget", "length"}
    assert_cells_equal_requests(
        run, scripted(remembering, context=160, **MARKERS[markers], **direct), in_one_batch, **fields
    )


@pytest.mark.parametrize("markers", list(MARKERS)[2:])
def test_the_softer_endings_on_an_erratic_model(markers, tmp_path):
    fields, small = {"max_tokens": 22, "temperature": 0.7}, {"kv_cache_tokens": 160, "speculative_tokens": 2}
    model = scripted(remembering, context=160, **MARKERS[markers], engine=small)
    grid = {"thinking": [0, 3, 9, None], "response": [2], "rules": ENDINGS}
    run = tl.sweep(model, problems(4), **grid, out=tmp_path, progress=False, **fields)
    assert_cells_equal_requests(run, scripted(remembering, **MARKERS[markers], burst=4), in_one_batch, **fields)


@pytest.mark.parametrize("markers", MARKERS)
def test_every_budget_up_to_max_tokens(markers, tmp_path):
    """So also a budget equal to the trunk's length, an EOS in the thinking, and max_tokens in each phase."""
    data, fields = problems(24), {"max_tokens": 14, "temperature": 1.3}
    model = scripted(remembering, burst=3, **MARKERS[markers])
    run = tl.sweep(model, data, thinking=range(15), response=[1, 4], out=tmp_path, progress=False, **fields)
    rows = run.samples
    assert ((rows.thinking_end == "natural") & (rows.thinking_tokens <= rows.thinking_budget)).any()
    assert "eos" in set(rows.thinking_end)
    assert {"unfinished", "budget"} <= set(rows[rows.finish_reason == "length"].thinking_end)
    assert (rows.thinking_tokens <= rows.thinking_budget).all()
    assert (rows.response_tokens <= rows.response_budget + 2 * (rows.thinking_end == "natural")).all()
    assert_cells_equal_requests(run, model, in_one_batch, **fields)


@pytest.mark.parametrize("temperature", [0, 0.9])
def test_the_demo_model_at_another_batch_size(temperature, demo, demo_data, tmp_path):
    data, fields = demo_data[:3], {"temperature": temperature, "max_tokens": 110}
    length = demo.generate(data[0].question, temperature=0)[0].thinking_tokens
    grid = {"thinking": [0, 20, length - 1, length, None], "response": [6, None], "samples": 1 + bool(temperature)}
    run = tl.sweep(demo, data, **grid, out=tmp_path, progress=False, **fields)
    if not temperature:
        ends = [run.completion(data[0].id, thinking=budget).thinking_end for budget in (length - 1, length)]
        assert ends == ["budget", "natural"]
    assert run.cost.per_cell_tokens > 3 * run.cost.generated_tokens
    other = tl.load_model(
        "demo", backend="paddle", device="cpu", max_num_seqs=4, max_batched_tokens=30, speculative_tokens=4
    )
    assert_cells_equal_requests(run, other, by_generate, **fields)
    assert 0.1 < other.acceptance_rate < 1


def test_rules_share_one_trunk_and_only_what_is_needed_is_generated(tmp_path):
    model = scripted(remembering)
    run = tl.sweep(
        model,
        problems(6),
        thinking=[2, 5],
        response=[1, 3],
        rules=["operator", "sglang", "vllm"],
        out=tmp_path,
        progress=False,
    )
    for problem in run.problems:
        trunk, *forks = run.record(problem).branches
        assert trunk.parent < 0
        assert all(fork.parent == 0 for fork in forks)
        assert len({(fork.at, *fork.tokens[: fork.forced]) for fork in forks}) == len(forks)
        assert all(len(fork.tokens) - fork.forced <= 3 + 1 for fork in forks)
    assert run.cost.generated_tokens == model.engine.counts.generated_tokens
    assert model.engine.scheduler.reused_tokens > 0
