"""Outputs that end in a loop: how they are recognised, stored and shown."""

import gzip
import itertools
import json

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import thinklab as tl
from tests.engine.scripted import saying
from tests.shared_data import shared
from tests.sweeps.helpers import completions, problems
from thinklab.analysis.text import format_summary
from thinklab.core.loops import ends_in_loop, text_ends_in_loop
from thinklab.runs import shards

pytestmark = pytest.mark.filterwarnings("ignore:.*max_tokens")
AGAIN = " Wait, Ann has 12 apples."


@settings(max_examples=300, derandomize=True, deadline=None)
@given(*[st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=30)] * 2, st.integers(0, 100))
def test_the_search_agrees_with_trying_every_period(start, stretch, length):
    tokens = start + (stretch * 100)[:length]

    def repeats(period):
        tail = tokens[-max(3 * period, 48) :]
        return len(tail) >= 48 and tail[period:] == tail[:-period]

    assert ends_in_loop(tokens) == any(map(repeats, range(1, len(tokens) // 3 + 1)))


def test_a_loop_needs_three_repeats_and_must_last_to_the_end():
    paragraph = list(range(2000))
    assert ends_in_loop(paragraph * 3 + paragraph[:77])
    assert not ends_in_loop((paragraph * 3)[:-1])
    assert not ends_in_loop([*paragraph * 4, 5])
    assert text_ends_in_loop("让我再想想。" * 20 + "让我")
    assert text_ends_in_loop(AGAIN * 20 + " Wai")


def test_a_loop_may_count_upwards_but_a_short_list_or_a_search_is_none():
    def tried(numbers):
        return "".join(f"\nLet me try {number}: it is not 17." for number in numbers)

    assert text_ends_in_loop(tried(range(95, 105)))
    assert text_ends_in_loop(tried(range(200)) + "\nLet me try 2")
    assert text_ends_in_loop("".join(f"第{number}步" for number in range(50)))
    assert text_ends_in_loop(tried(number / 10 for number in range(25)) + "\nLet me try 2.")
    paragraph = " ".join(map("".join, itertools.product("abcdefg", repeat=3)))
    assert text_ends_in_loop(tried(f"{number}, {paragraph}" for number in range(11)))
    assert not text_ends_in_loop(tried(range(9)))
    assert not text_ends_in_loop(tried(number * 7 % 101 for number in range(90)))
    assert not text_ends_in_loop(tried(range(200)) + " So it is 5.")


def test_only_the_two_loops_among_real_traces_are_found():
    lines = [line for path in shared("traces").glob("*.gz") for line in gzip.decompress(path.read_bytes()).splitlines()]
    outputs = [json.loads(line)["output"] for line in lines]
    looping = [output for output in outputs if text_ends_in_loop(output)]
    assert len(outputs) > 300
    assert [output.count(output[-80:]) > 10 for output in looping] == [True, True]


@pytest.fixture(scope="module", params=["thinking", "response"])
def run(request, tmp_path_factory):
    def script(turn):
        if "</think>" in turn:
            return " 1" * (request.param == "response" or turn.endswith(">"))
        return AGAIN[len(turn.removeprefix("<think>")) % len(AGAIN) :] if turn else "<think>"

    model, out = saying(script), tmp_path_factory.mktemp("run")
    options = {"response": [8, None], "max_tokens": 300, "out": out, "progress": False}
    tl.sweep(model, problems(2), thinking=[8], **options)
    tl.sweep(model, problems(2), thinking=[150, None], **options)
    assert model.generate("Q", max_tokens=300)[0].looped
    return request.param, tl.load_run(out)


def test_a_cell_has_looped_if_its_own_thinking_or_response_did(run):
    where, run = run
    assert run.summary().looped.tolist() == [0, where == "response", 1, 1, 1, 1]
    assert [output.looped for output in completions(run)] == run.samples.looped.tolist()[::2] * 2
    assert "loop%" in format_summary(run.summary())
    assert "loop%" not in format_summary(run.summary().head(1))


def test_shards_without_the_column_give_the_same(run, tmp_path):
    _, run = run
    (tmp_path / "shards").mkdir()
    for name in ("run.json", "problems.jsonl"):
        (tmp_path / name).write_bytes((run.path / name).read_bytes())
    for path in shards.list_shards(run.path / "shards"):
        records = pq.read_table(path).to_pylist()
        for record in records:
            record["cells"] = [cell | {"looped": None} for cell in record["cells"]]
        shards.write_shard(tmp_path / "shards", shards.shard_number(path), records)
    older = tl.load_run(tmp_path)
    assert older.samples.looped.tolist() == run.samples.looped.tolist()
    assert completions(older) == completions(run)


def test_the_report_and_the_explorer_find_them(run, tmp_path):
    _, run = run
    page = run.report(tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Looped", "is-looped", "it ended in a loop"))
    pytest.importorskip("ipywidgets")
    assert run.explore(only="looped").only.value == "looped"
