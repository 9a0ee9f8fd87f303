"""The host's cut of attention into blocks, checked by following it as the kernels do. This needs no GPU."""

import dataclasses
from collections import defaultdict

import numpy as np
import pytest

from tests.engine.reference import SMALL
from tests.engine.steps import ATTENTION_BATCHES, make_step, undrafted
from thinklab.engine.backends.cuda.attention_plan import CHUNK_PAGES, AttentionPlanner
from thinklab.engine.config_file import parse_config
from thinklab.engine.step import PAGE


def planner_for(heads, kv_heads, deterministic, tiles):
    raw = SMALL | {"model_type": "qwen3", "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return AttentionPlanner(parse_config(raw, "test"), 132, deterministic, tiles)


def check(step, heads, kv_heads, deterministic, width=1, tiles=1):
    """Each query reads each of its pages once, and its splits fill their slots in order."""
    planner, group = planner_for(heads, kv_heads, deterministic, tiles), heads // kv_heads
    first_token, rows, positions = step.grouped()
    plan, read = planner.plan(step, first_token, width), defaultdict(dict)
    rows, positions = np.repeat(rows, width), np.repeat(positions, width)  # a token here is a place for one
    for row, first in plan.prefill_work.tolist():
        for query in range(first, min(first + 64, step.lengths[row] * group)):
            read[first_token[row] + query // group, query % group][0] = step.page_table[row].tolist()
    for table, request, first, end, first_query, queries, split, settled in plan.decode_work.tolist():
        assert 0 < queries <= 16 * tiles
        assert not deterministic or (first % CHUNK_PAGES == 0 and (split == 0 or end - first <= CHUNK_PAGES))
        for query in range(first_query, first_query + queries):
            token, _, splits, _ = plan.members[query // group]
            row = rows[token]
            assert request == row or (request == -1 and end * PAGE <= step.starts[row])
            assert request == -1 or settled * PAGE <= step.starts[row] * (not step.prefill[row])
            assert split < splits
            assert split not in read[token, query % group]
            read[token, query % group][split] = step.page_table.ravel()[table + first : table + end].tolist()

    assert len(read) == len(rows) * group
    splits_of = {token: splits for token, _, splits, _ in plan.members.tolist()}
    for (token, _), splits in read.items():
        needed = (positions[token] + min(step.burst * width, max(step.remaining[rows[token]], 1)) - 1) // PAGE + 1
        pages = [page for split in range(splits_of.get(token, 1)) for page in splits[split]]
        assert pages[:needed] == step.page_table[rows[token], :needed].tolist()
    slots = [slot for _, first, splits, _ in plan.members if splits > 1 for slot in range(first, first + splits)]
    assert slots == list(range(len(slots)))
    assert len(slots) <= planner.most_slots(int(step.lengths[~step.prefill].sum()) * width)
    most_prefill, most_decode = planner_for(heads, kv_heads, deterministic, 1).most_work(len(step.lengths), len(rows))
    assert len(plan.prefill_work) <= most_prefill
    assert len(plan.decode_work) <= planner.padded(len(plan.decode_work)) <= most_decode
    return plan


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 8), (14, 2), (3, 3), (20, 1)])
@pytest.mark.parametrize("batch", ATTENTION_BATCHES)
def test_awkward_batches(batch, heads, kv_heads, deterministic):
    check(make_step(np.random.default_rng(0), ATTENTION_BATCHES[batch]), heads, kv_heads, deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "tiles"), [(16, 8, 3, 2), (14, 2, 8, 1), (3, 3, 16, 2), (20, 1, 2, 2), (12, 2, 8, 3)]
)
@pytest.mark.parametrize("batch", ["decode", "alone", "forks"])
def test_bursts_with_drafts(batch, heads, kv_heads, width, tiles, deterministic):
    step = undrafted(make_step(np.random.default_rng(0), ATTENTION_BATCHES[batch]))
    table, remaining = np.pad(step.page_table, ((0, 0), (0, 16))), np.resize([256, 1, 40], len(step.lengths))
    check(
        dataclasses.replace(step, burst=64 if tiles == 2 else 32, remaining=remaining, page_table=table),
        heads,
        kv_heads,
        deterministic,
        width,
        tiles,
    )


def test_drafts_read_their_keys_once():
    step = undrafted(make_step(np.random.default_rng(0), [(4100, 8, 0)] * 3))
    work = check(step, 32, 8, False, 8, 2).decode_work
    assert (work[:, 3] - work[:, 2]).sum() == 3 * (4096 // PAGE + 1)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_bursts_of_many_long_forks(seed, deterministic):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 12_000, rng.integers(2, 300))
    forks = [(length, 1, 0, rng.integers(0, length) * rng.integers(2)) for length in lengths]
    step = make_step(rng, [(12_000, 1, 0), *forks])
    table = np.pad(step.page_table, ((0, 0), (0, 2)))
    check(dataclasses.replace(step, burst=32, remaining=step.remaining + 99, page_table=table), 16, 8, deterministic)


@pytest.mark.parametrize("others", [10, 45, 60, 200, 500])
def test_a_long_row_is_split_however_many_short_ones_there_are(others):
    step = make_step(np.random.default_rng(0), [(16_000, 1, 0), *[(100, 1, 0)] * others])
    work = check(step, 16, 8, False).decode_work
    assert (work[:, 3] - work[:, 2]).max() <= 48


@pytest.mark.parametrize(("kv_heads", "rows"), [(4, 200), (8, 50), (2, 203)])
def test_the_few_blocks_beyond_a_full_wave_are_short(kv_heads, rows):
    step, wave = make_step(np.random.default_rng(0), [(750, 1, 0)] * rows), 3 * 132 // kv_heads
    work = check(step, 16, kv_heads, False).decode_work
    pages = work[:, 3] - work[:, 2]
    assert pages[rows // wave * wave :].max() <= pages.max() / 4


def test_forks_read_their_trunk_once():
    step = make_step(np.random.default_rng(0), [(4100, 1, 0, 4096)] * 8)
    work = check(step, 16, 8, False).decode_work
    assert (work[:, 3] - work[:, 2]).sum() == 4096 // PAGE + 8
