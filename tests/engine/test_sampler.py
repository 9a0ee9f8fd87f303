import numpy as np
import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from thinklab.engine.sampler import philox, sample


def draw(logits, temperature, top_k, top_p, seeds, positions, min_p=0):
    seeds, positions = np.broadcast_arrays(np.asarray(seeds, np.uint64), positions)
    rows = np.broadcast_to(logits, (len(seeds), logits.shape[-1])).astype(np.float32)
    settings = np.float32(temperature), np.int32(top_k), np.float32(top_p), np.float32(min_p)
    return sample(rows, *(np.broadcast_to(value, len(seeds)) for value in settings), seeds, positions)


def test_philox_gives_the_published_first_word_for_zeros():
    zero = np.zeros(1, np.uint64)
    assert philox((zero, zero), zero)[0] == 0x6627E8D5


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.6, 7, 1, 0), (1.4, 0, 0.8, 0), (0.8, 9, 0.9, 0), (0.7, 0, 1, 0.2), (1.3, 15, 0.8, 0.35)],
)
def test_support_and_frequencies_are_those_of_transformers(temperature, top_k, top_p, min_p, varying):
    logits = np.random.default_rng(0).standard_normal(23)
    scores = TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits)[None])
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    expected = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores)).softmax(-1)[0].numpy()
    count = np.arange(20_000)
    tokens = draw(logits, temperature, top_k, top_p, *((count, 5) if varying == "seed" else (5, count)), min_p)
    seen = np.bincount(tokens, minlength=len(logits))
    np.testing.assert_array_equal(seen > 0, expected > 0)
    assert stats.chisquare(seen[seen > 0], expected[seen > 0] * len(count)).pvalue > 1e-3


def test_a_draw_does_not_depend_on_the_batch():
    rng = np.random.default_rng(1)
    logits = rng.standard_normal((17, 97))
    rows = [rng.choice(values, 17) for values in ([0, 0.7, 2], [0, 1, 5, 200], [1, 0.5], range(99), range(99))]
    alone = [draw(logits[[i]], *(values[[i]] for values in rows))[0] for i in range(17)]
    assert draw(logits, *rows).tolist() == alone


def test_ties_at_a_threshold_are_all_kept():
    logits = np.array([0, 3, 3, 3, 1.0])
    for top_k, top_p in [(2, 1), (0, 0.1)]:
        assert set(draw(logits, 1, top_k, top_p, np.arange(200), 0)) == {1, 2, 3}


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(temperature):
    logits = np.array([[0, np.nan, 5], [np.inf, 0, 0], [-np.inf] * 3, [-np.inf, 0, -np.inf]])
    assert draw(logits, temperature, 0, 1, np.arange(4), 0).tolist() == [-1, -1, -1, 1]
