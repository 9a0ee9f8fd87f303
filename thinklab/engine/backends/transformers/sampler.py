"""`engine/sampler.py` and `engine/penalties.py` in PyTorch, so that the logits stay on their device."""

from collections.abc import Sequence

import numpy as np
import torch

from thinklab.core.sampling import Sampling
from thinklab.engine.penalties import Penalties

_NOISE_SPAN = 26.0  # a token that lies further below the best one cannot win
_LOW = 0xFFFFFFFF
_MOST_CANDIDATES = 2**24  # at once, which bounds the memory


def penalize(logits: torch.Tensor, penalties: Penalties) -> None:
    """In place, on float32 logits."""
    parts = *penalties.biases(np.arange(len(logits)), np.zeros(len(logits), int)), *penalties[:4]
    rows, biased, biases, repetition, presence, starts, tokens = (torch.tensor(a, device=logits.device) for a in parts)
    logits[rows, biased] += biases
    lists = torch.repeat_interleave(starts.diff(), output_size=len(tokens))
    of_output = lists % 2 == 1
    rows, repeated = lists[~of_output] // 2, tokens[~of_output]
    before = logits[rows, repeated]
    logits[rows, repeated] = torch.where(before > 0, before / repetition[rows], before * repetition[rows])
    rows = lists[of_output] // 2
    logits[rows, tokens[of_output]] -= presence[rows]


def sample(logits: torch.Tensor, settings: Sequence[Sampling], seeds: list[int], positions: list[int]) -> list[int]:
    """A token for each row of float32 logits, or -1 where they are not finite."""
    best, tokens = logits.max(dim=1)
    if any(each.temperature for each in settings):
        top_k = [each.top_k if each.top_k < logits.shape[1] else 0 for each in settings]
        whole = np.array([top_k, positions, np.array(seeds, np.uint64).view(np.int64)], np.int64).T
        real = np.array([(each.temperature, each.top_p, each.min_p) for each in settings], np.float32)
        counters, filters = (torch.as_tensor(part, device=logits.device) for part in (whole, real))
        floor = best - _NOISE_SPAN * filters[:, 0]
        if max(top_k):
            kth = logits.topk(max(top_k)).values.gather(1, (counters[:, :1] - 1).clamp(min=0))[:, 0]
            floor = torch.where(counters[:, 0] > 0, floor.maximum(kth), floor)
        width = max(int((logits >= floor[:, None]).sum(dim=1).max()), 1)
        rows = max(_MOST_CANDIDATES // width, 1)
        blocks = zip(*(part.split(rows) for part in (logits, floor, filters, counters)), strict=True)
        tokens = torch.where(filters[:, 0] > 0, torch.cat([_draw(*block, width=width) for block in blocks]), tokens)
    return torch.where(best.isfinite(), tokens, -1).tolist()


def score(logprobs: torch.Tensor, tokens: list[int]) -> list[list[float]]:
    """The log-probability of each row's token, and the row's entropy."""
    drawn = logprobs[range(len(tokens)), tokens]
    return torch.stack([drawn, torch.special.entr(logprobs.exp()).sum(dim=1)], dim=1).tolist()


def _draw(
    logits: torch.Tensor, floor: torch.Tensor, filters: torch.Tensor, counters: torch.Tensor, *, width: int
) -> torch.Tensor:
    temperature, top_p, min_p = filters.double().split(1, dim=1)
    values, tokens = logits.topk(width)
    scores = (values.double() - values[:, :1]) / temperature
    kept = values >= floor[:, None]
    weights = scores.exp() * kept
    mass = weights.cumsum(dim=1)
    last = (mass - weights < top_p * mass[:, -1:]).sum(dim=1, keepdim=True) - 1
    kept &= ((values >= values.gather(1, last.clamp(min=0))) | (top_p >= 1)) & (weights >= min_p)
    width = max(int(kept.sum(dim=1).max()), 1)
    tokens, scores = tokens[:, :width], scores[:, :width].masked_fill(~kept[:, :width], -torch.inf)
    uniform = ((_philox(tokens, counters[:, 1:2], counters[:, 2:]).double() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return tokens.gather(1, (scores - (-(-uniform).log1p()).log()).argmax(dim=1, keepdim=True))[:, 0]


def _philox(a: torch.Tensor, b: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """PyTorch has no unsigned arithmetic. Signed products have the same bits, but their shifts need a mask."""
    rounds = torch.arange(10, device=a.device)[:, None, None]
    c = d = torch.zeros_like(b)
    for key_low, key_high in zip(key + rounds * 0x9E3779B9, (key >> 32) + rounds * 0xBB67AE85, strict=True):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = ((second >> 32) ^ b ^ key_low) & _LOW, second, ((first >> 32) ^ d ^ key_high) & _LOW, first
    return a
