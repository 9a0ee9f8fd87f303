"""The sampler in PyTorch draws the tokens of the one in NumPy."""

import numpy as np
import pytest
import torch

from thinklab.core.sampling import Sampling
from thinklab.engine import penalties, sampler
from thinklab.engine.backends.transformers import sampler as ours
from thinklab.rules.policy import LogitBias

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def test_every_filter_in_one_batch(device, monkeypatch):
    monkeypatch.setattr(ours, "_MOST_CANDIDATES", 100_000)
    rng, rows = np.random.default_rng(0), 600
    logits = torch.tensor(rng.normal(0, 3, (rows, 1500))).bfloat16().float().numpy()  # which has many ties
    logits[0, 7], logits[1, 7], logits[2], logits[3:50, ::2] = np.nan, np.inf, -np.inf, -np.inf
    choices = [0, 0.3, 1, 4], [0, 1, 20, 2**31 - 1], [1, 0.95, 0.3, 1e-9], [0, 0.05, 1]
    settings = [Sampling(*(options[rng.integers(len(options))] for options in choices)) for _ in range(rows)]
    seeds, positions = rng.integers(0, 2**64, rows, np.uint64), rng.integers(0, 2**20, rows)
    kinds = {"temperature": "f4", "top_k": "i4", "top_p": "f4", "min_p": "f4"}
    columns = (np.array([getattr(each, name) for each in settings], kind) for name, kind in kinds.items())
    expected = sampler.sample(logits, *columns, seeds, positions)
    drawn = ours.sample(torch.tensor(logits, device=device), settings, seeds.tolist(), positions.tolist())
    assert drawn == expected.tolist()
    assert drawn[:3] == [-1] * 3
    assert (expected != logits.argmax(axis=1)).sum() > 50


def test_penalties(device):
    rng = np.random.default_rng(0)
    settings = [Sampling(presence_penalty=p, repetition_penalty=r) for p in (0, 1.5, -1) for r in (1, 1.3, 0.5)]
    biases = [None, LogitBias(((3, -np.inf), (7, 2.0))), LogitBias(((7, 9.0),), 20, 40), LogitBias(((7, 9.0),), 31)]
    seen = [penalties.Seen(each, 9, biases[row % 4]) for row, each in enumerate(settings)]
    given = penalties.Penalties.of([(each, rng.integers(0, 40, 30).tolist()) for each in seen])
    logits = rng.normal(0, 3, (len(settings), 50)).astype(np.float32)
    found = torch.tensor(logits, device=device)
    ours.penalize(found, given)
    np.testing.assert_allclose(found.cpu(), penalties.penalize(logits, given, np.zeros((9, 0), int)), atol=1e-6)
