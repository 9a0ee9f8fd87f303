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
from thinklab.engine.config import parse_config
from thinklab.engine.drafts import propose, with_drafts

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
QWEN3_4B |= {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
PHRASE = list(range(100, 120))


def decoding(texts, context=None, shared_tokens=0):
    step = make_step(np.random.default_rng(0), [((context or len(text)) - 1, 1, 0, shared_tokens) for text in texts])
    tokens = np.array([text[-1] for text in texts])
    return dataclasses.replace(step, tokens=tokens, texts=texts, remaining=step.remaining + 99)


def test_the_longest_match_wins_then_the_commonest_then_the_latest():
    assert propose([1, 2, 3, 40, 9, 3, 50, 8, 3, 50, 1, 2, 3], 1)[0] == [40]
    assert propose([3, 50, 9, 3, 50, 8, 3, 40, 7, 3], 1)[0] == [50]
    assert propose([3, 50, 9, 3, 40, 7, 3], 1)[0] == [40]
    assert propose([1, 2, 3], 7) == ([], [])


def test_a_loop_is_drafted_past_the_end_of_the_text():
    tokens, chances = propose([1, 2, 3] * 9, 7)
    assert tokens == [1, 2, 3, 1, 2, 3, 1]
    assert 1 > chances[0] > chances[-1] > 0.5


def test_on_real_reasoning_drafts_beat_the_commonest_word_and_their_chances_are_about_right():
    lines = gzip.decompress(shared("traces/math500_r1_qwq.jsonl.gz").read_bytes()).splitlines()
    numbers, right, chances, usual = {}, [], [], []
    for line in lines[::9]:
        text = [numbers.setdefault(word, len(numbers)) for word in json.loads(line)["output"].split()[:1500]]
        for end in range(100, len(text), 7):
            if (draft := propose(text[:end], 1))[0]:
                followers = Counter(b for a, b in pairwise(text[:end]) if a == text[end - 1])
                usual.append(followers.most_common(1)[0][0] == text[end])
                right.append(draft[0] == [text[end]])
                chances += draft[1]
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


def room_for(texts, context, shared_tokens=0, *, raw=QWEN3_4B, always=False, width=8):
    planner = DraftPlanner(parse_config(SMALL | raw, "test"), width, 512, False, always)
    return planner.choose(decoding(texts, context, shared_tokens), len(texts))


def test_the_gpu_drafts_where_that_pays():
    fresh = list(range(512))
    usual = fresh[:410] + fresh[:102]
    assert room_for([usual], 8000) == Room(8, 8, 1)
    assert room_for([usual] * 16, 8000).tiles == 2
    assert room_for([fresh], 8000) is None
    assert room_for([usual], 8000, width=1) is None
    rare = fresh[:480] + fresh[:32]
    assert room_for([rare] * 256, 100) is None  # the products are the limit
    assert room_for([rare] * 256, 4000).tokens > 256  # the cache is
    small = QWEN3_4B | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    assert room_for([usual] * 64, 8000, raw=small)
    forks = room_for([usual] * 64, 8000, 7990, raw=small)
    assert forks is None  # with drafts they would read their trunk more often


def test_the_gpu_drafts_as_told_where_it_is_told():
    assert room_for([[1]] * 4, 100, always=True, width=5) == Room(5, 20, 1)
    assert room_for([[1]] * 256, 100, always=True, width=16) == Room(16, 512, 2)
    assert room_for([[1]] * 4, 100, always=True, width=1) is None
