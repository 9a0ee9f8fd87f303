"""The counter-based sampler, in NumPy. `kernels/sample.cu` draws the same tokens on a GPU.

A token is the arg max of its scaled logit plus Gumbel noise. The noise is a function of (seed, position, token id), so
a draw depends on neither the batch nor on what was drawn before.
"""

import numpy as np

# The noise spans less than this, so a token that lies further below the best one cannot win.
_NOISE_SPAN = 26.0
_LOWEST_GAP = -200.0  # in place of minus infinity, whose product with its weight of 0 would be NaN
_LOW = np.uint64(0xFFFFFFFF)


def philox(counter: tuple[np.ndarray, np.ndarray], key: np.ndarray) -> np.ndarray:
    """The first word of Philox4x32-10 (Salmon et al., 2011) for the counter (a, b, 0, 0) and a 64-bit key."""
    a, b = (word.astype(np.uint64) for word in counter)
    c = d = np.zeros_like(a)
    key_low, key_high = key & _LOW, key >> 32
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> 32) ^ b ^ key_low, second & _LOW, (first >> 32) ^ d ^ key_high, first & _LOW
        key_low, key_high = (key_low + 0x9E3779B9) & _LOW, (key_high + 0xBB67AE85) & _LOW
    return a


def gumbel(tokens: np.ndarray, positions: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    # Small uniforms give the large noise. They are exact in floating point, so rare tokens keep their chance.
    uniform = np.minimum((philox((tokens, positions), seeds) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform))


def sample(
    logits: np.ndarray,
    temperature: np.ndarray,
    top_k: np.ndarray,
    top_p: np.ndarray,
    min_p: np.ndarray,
    seeds: np.ndarray,
    positions: np.ndarray,
) -> np.ndarray:
    """A token for each row of `logits`, or -1 where they are not finite. The filters apply in order, and keep ties."""
    tokens = logits.argmax(axis=1)
    best = logits[np.arange(len(logits)), tokens]  # arg max finds a NaN first
    drawn = np.isfinite(best) & (temperature > 0)
    for k in np.unique(top_k[drawn]):
        rows = np.flatnonzero(drawn & (top_k == k))
        row, token, score = _candidates(logits[rows], best[rows], temperature[rows], int(k), top_p[rows])
        kept = np.exp(score) >= min_p[rows][row]
        row, token = row[kept], token[kept]
        score = score[kept] + gumbel(token, positions[rows][row], seeds[rows][row])
        winners = np.flatnonzero(score == np.maximum.reduceat(score, _run_starts(row))[row])
        tokens[rows[row[winners]]] = token[winners]
    return np.where(np.isfinite(best), tokens, -1)


def score(logits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """`[rows, 2]`: the log-probability of each row's token, and the row's entropy."""
    with np.errstate(invalid="ignore"):  # `sample` has flagged a row that is not finite
        gaps = logits - logits.max(axis=1, keepdims=True)
        weights = np.exp(gaps)
        total = weights.sum(axis=1)
        spread = -(weights * np.maximum(gaps, _LOWEST_GAP)).sum(axis=1) / total
    return np.stack([gaps[np.arange(len(tokens)), tokens] - np.log(total), np.log(total) + spread], axis=1)


def _candidates(
    logits: np.ndarray, best: np.ndarray, temperature: np.ndarray, k: int, top_p: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, id and scaled logit of each token that the filters keep, row after row."""
    floor = best - _NOISE_SPAN * temperature
    if 0 < k < logits.shape[1]:
        floor = np.maximum(floor, np.partition(logits, -k, axis=1)[:, -k])
    row, token = np.divmod(np.flatnonzero(logits >= floor[:, None]), logits.shape[1])  # far faster than np.nonzero
    score = (logits[row, token].astype(np.float64) - best[row]) / temperature[row]
    if (top_p >= 1).all():
        return row, token, score

    order = np.lexsort((-score, row))
    token, score = token[order], score[order]
    weight, firsts = np.exp(score), _run_starts(row)
    before = np.cumsum(weight) - weight
    ties = _run_starts(row, score)
    likelier = np.repeat(before[ties], np.diff(ties, append=len(row))) - before[firsts][row]
    kept = (likelier < (top_p * np.add.reduceat(weight, firsts))[row]) | (top_p >= 1)[row]
    return row[kept], token[kept], score[kept]


def _run_starts(*columns: np.ndarray) -> np.ndarray:
    """The places at which any column changes its value."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.flatnonzero(np.concatenate([[True], changes]))
