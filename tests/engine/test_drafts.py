"""The drafter, and how much room each back end gives it. This needs no GPU."""

import dataclasses
import gzip
import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from tests.engine.reference import SMALL
from tests.engine.scripted import saying
from tests.engine.steps import make_step
from tests.shared_data import shared
from thinklab.engine.backends.cuda.draft_plan import DraftPlanner, Room
from thinklab.engine.config_file import parse_config
from thinklab.engine.drafts import propose, with_drafts

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
QWEN3_4B |= {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
PHRASE = list(range(100, 120))


def decoding(texts, context=None, shared_tokens=0):
    step = make_step(np.random.default_rng(0), [((context or len(text)) - 1, 1, 0, shared_tokens) for text in texts])
    tokens = np.array([text[-1] for text in texts])
    return dataclasses.replace(step, tokens=tokens, texts=texts, remaining=step.remaining + 99)


def guesses(text, count=1):
    return [draft.token for draft in propose(text, count)]


def test_the_longest_match_wins_then_the_commonest_then_the_latest():
    assert guesses([1, 2, 3, 40, 9, 3, 50, 8, 3, 50, 1, 2, 3]) == [40]
    assert guesses([3, 50, 9, 3, 50, 8, 6, 3, 40, 7, 5, 4, 3]) == [50]
    assert guesses([3, 50, 9, 3, 40, 7, 3]) == [40]
    assert guesses([1, 2, 3], 7) == guesses([1], 7) == []


def test_a_match_goes_on_past_a_token_that_differs():
    assert guesses([*PHRASE, *PHRASE[:9], 7], 2) == [110, 111]
    assert guesses([*PHRASE, 110, 50, *PHRASE[:9], 7, 110]) == [111]


def test_a_loop_is_drafted_past_the_end_of_the_text():
    tokens, chances, parents = zip(*propose([1, 2, 3] * 9, 7), strict=True)
    assert tokens == (1, 2, 3, 1, 2, 3, 1)
    assert parents == tuple(range(7))
    assert 1 > chances[0] > chances[-1] > 0.35


def test_with_branches_the_likeliest_come_first_each_behind_its_parent():
    text = [1, 2, 40, 41, 9, 1, 2, 50, 51, 8, 1, 2]
    tokens, chances, parents = zip(*propose(text, 4, branching=True), strict=True)
    assert (tokens, parents) == ((50, 40, 51, 41), (0, 0, 1, 2))
    assert list(chances) == sorted(chances, reverse=True)
    assert guesses(text, 4) == [50, 51, 8, 1]


def test_on_real_reasoning_drafts_beat_the_commonest_word_and_their_chances_are_about_right():
    lines = gzip.decompress(shared("traces/math500_r1_qwq.jsonl.gz").read_bytes()).splitlines()
    numbers, right, chances, usual = {}, [], [], []
    for line in lines[::9]:
        text = [numbers.setdefault(word, len(numbers)) for word in json.loads(line)["output"].split()[:1500]]
        for end in range(100, len(text), 7):
            if text[end - 1] in text[: end - 1]:
                (draft,) = propose(text[:end], 1)
                followers = Counter(b for a, b in pairwise(text[:end]) if a == text[end - 1])
                usual.append(followers.most_common(1)[0][0] == text[end])
                right.append(draft.token == text[end])
                chances.append(draft.chance)
    right, chances = np.array(right), np.array(chances)
    assert right.mean() > 1.2 * np.mean(usual)
    for band in (chances < 0.35, chances > 0.6):
        assert right[band].mean() == pytest.approx(chances[band].mean(), abs=0.1)


def test_a_step_takes_its_likeliest_drafts_as_far_as_they_fit_and_pay():
    step = decoding([PHRASE + PHRASE[:9], [7, 8, 9], [5, 6, 5]])
    assert with_drafts(step, 2, 99).tokens.tolist() == [108, 109, 110, 9, 5, 6, 5]
    assert with_drafts(step, 2, 5).tokens.tolist() == [108, 109, 110, 9, 5]
    assert with_drafts(step, 2, 99, np.full(3, 0.01)).lengths.tolist() == [3, 1, 3]
    assert with_drafts(step, 2, 99, np.full(3, 0.3)).lengths.tolist() == [3, 1, 1]
    assert with_drafts(step, 2, 99, np.full(3, 3.0)).lengths.tolist() == [1, 1, 1]
    assert with_drafts(dataclasses.replace(step, remaining=np.array([2, 9, 1])), 2, 99).lengths.tolist() == [2, 1, 1]


def test_drafts_run_inside_bursts_and_preempt_nobody():
    def run(**engine):
        model = saying("<think>" + "1234567" * 20, burst=4, engine=engine)
        outputs = model.generate([[*model.chat.vocabulary.encode("<|im_start|>assistant\n")]] * 2, max_tokens=120)
        return outputs, model.engine

    outputs, plain = run(kv_cache_tokens=400)
    drafted, engine = run(kv_cache_tokens=400, speculative_tokens=7)
    assert drafted == outputs
    assert engine.counts.steps < plain.counts.steps / 3
    assert engine.preemptions == 0


FRESH = list(range(512))
USUAL, RARE = FRESH[:410] + FRESH[:102], FRESH[:500] + FRESH[:12]


def room_for(texts, context, shared_tokens=0, *, raw=QWEN3_4B, always=False, width=8, deterministic=False, **changes):
    """By default, the whole context was generated, and the end is not near."""
    step = decoding(texts, context, shared_tokens)
    limits = step.limits._replace(step_idx=np.full(len(texts), changes.get("generated", context)))
    step = dataclasses.replace(step, limits=limits, remaining=np.full(len(texts), changes.get("remaining", 256)))
    return DraftPlanner(parse_config(SMALL | raw, "test"), width, 512, deterministic, always).choose(step, len(texts))


def test_the_gpu_drafts_where_that_pays():
    assert room_for([USUAL], 8000)[:2] == (8, 8)
    assert room_for([USUAL] * 16, 8000).tiles == 2
    assert room_for([FRESH], 8000) is None
    assert room_for([USUAL], 8000, width=1) is None
    assert room_for([RARE] * 256, 100) is None  # the products are the limit
    assert room_for([RARE] * 256, 4000).tokens > 256  # the cache is
    small = QWEN3_4B | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    assert room_for([USUAL] * 64, 8000, raw=small)
    forks = room_for([USUAL] * 64, 8000, 7990, raw=small)
    assert forks is None  # with drafts they would read their trunk more often


def test_the_gpu_counts_what_drafts_cost_with_fixed_sums_and_with_experts():
    assert room_for([USUAL] * 128, 800)
    assert room_for([USUAL] * 128, 800, deterministic=True) is None  # a second tile of tokens reads all weights again
    assert room_for([USUAL] * 16, 8000, deterministic=True).tiles == 1
    experts = QWEN3_4B | {"model_type": "qwen3_moe"}
    assert room_for([USUAL] * 2, 800, raw=experts) is None  # each draft calls for more experts
    assert room_for([USUAL] * 64, 400, raw=experts) is None  # so few rows still leave many unread
    assert room_for([USUAL] * 200, 3000, raw=experts)  # nearly all are read anyway


def test_the_gpu_drafts_none_where_a_slow_request_or_a_new_graph_could_undo_the_gain():
    assert room_for([USUAL] * 128, 800, generated=20) is None
    assert room_for([USUAL], 800, generated=20)
    assert room_for([USUAL], 800, remaining=4) is None


def test_the_gpu_drafts_for_young_requests_that_will_not_end_together():
    assert room_for([USUAL] * 128, 800, generated=60) is None
    assert room_for([USUAL] * 128, 800, generated=[20, 100] * 64)
    assert room_for([USUAL] * 128, 800, generated=[1, 13] * 64) is None


def test_the_gpu_drafts_as_told_where_it_is_told():
    assert room_for([[1]] * 4, 100, always=True, width=5) == Room(5, 20, 1)
    assert room_for([[1]] * 256, 100, always=True, width=16) == Room(16, 512, 2)
    assert room_for([[1]] * 4, 100, always=True, width=1) is None
