"""Made-up steps for the tests of the cuda back end's parts."""

import dataclasses

import numpy as np

from thinklab.engine.step import PAGE, Step
from thinklab.ops.limit import LimitRows

ATTENTION_BATCHES = {
    "prefill": [(0, 97, 1), (0, 1, 1), (48, 17, 1), (130, 200, 1)],
    "decode": [(0, 1, 0), (15, 1, 0), (16, 1, 0), (96, 1, 0), (2500, 1, 0)],
    "speculative": [(14, 5, 0), (63, 3, 0), (700, 1, 0), (127, 5, 0)],
    "mixed": [(300, 1, 0), (0, 33, 1), (31, 4, 0), (64, 1, 1), (1008, 19, 1)],
    "many drafts": [(1500, 16, 0), (20, 1, 0), (511, 9, 0), (1020, 5, 0), (3000, 2, 0)],
    "alone": [(9000, 1, 0)],
    "one long among short ones": [(3000, 1, 0), *[(40, 1, 0)] * 20],
    "many": [(length * 7, 1, 0) for length in range(67)],
    "forks": [(1100, 1, 0), (500, 1, 0), *[(fork + 9, 1 + fork % 3, 0, fork) for fork in range(50, 1100, 97)]],
}


def make_step(rng, requests):
    """`requests` are (cached tokens, new tokens, is prefill), and perhaps the tokens that are the first request's too.

    Their pages are scattered.
    """
    starts, lengths, prefill, shared = np.array([(*request, 0)[:4] for request in requests], np.int32).T
    rows, width = len(requests), int(np.where(prefill, 1, lengths).max())
    pages = -(-(starts + lengths).max() // PAGE)
    zeros = np.zeros(rows, np.int32)
    drafts = np.where(np.arange(width - 1) < np.where(prefill, 0, lengths - 1)[:, None], 0, -1)
    table = rng.permutation(rows * pages).reshape(rows, pages).astype(np.int32)
    table = np.where(np.arange(pages) < shared[:, None] // PAGE, table[0], table)
    limits = LimitRows(zeros, zeros, zeros, zeros, zeros)
    tokens, sampling = rng.integers(0, 53, lengths.sum()), (*[zeros] * 4, None, zeros)
    return Step(tokens, lengths, starts, prefill != 0, table, [[]] * rows, drafts, *sampling, limits, zeros, 1)


def undrafted(step):
    """A step of decode rows as the GPU gets it: without the drafts, and with room for them."""
    own = step.tokens[np.cumsum(step.lengths) - step.lengths]
    changes = {"lengths": np.ones_like(step.lengths), "drafts": step.drafts[:, :0], "remaining": step.lengths}
    return dataclasses.replace(step, tokens=own, **changes)
