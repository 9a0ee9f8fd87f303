"""Drafts from a request's own text, in NumPy. `kernels/draft.cu` makes the same ones on a GPU.

Each earlier place where the text ended as it does now votes for the token that came next. A longer match and a nearer
place count for more. The winner is the draft, and its voters go on to choose the next. Nothing is kept between steps,
so a fork, a probe or a preempted request needs no care.
"""

import dataclasses

import numpy as np

from thinklab.engine.step import Step

USUAL_DRAFTS = 7  # the most for a request in one step, unless the user says otherwise. Fifteen gain 2% more
LEAST_CHANCE = 1 / 16
_FULL_BATCH = 2  # where the rows' own tokens have this price, too few drafts are sure enough to pay for the search

# As in the kernel. The votes and the chance were fitted to traces of R1 and QwQ.
WINDOW = 8192  # the latest tokens, in which a match is looked for
_LONGEST_MATCH, _NEAR, _BINS, _DOUBT = 15, 64, 2048, 2.25


def propose(tokens: list[int], count: int) -> tuple[list[int], list[float]]:
    """Up to `count` drafts, and for each the chance that it and all before it are right."""
    length = min(len(tokens), WINDOW)
    text = np.array(tokens[-length:] + [0] * count)
    voters = np.flatnonzero(text[: length - 1] == text[length - 1])
    back = np.arange(min(_LONGEST_MATCH, length))
    same = (voters[:, None] >= back) & (text[voters[:, None] - back] == text[length - 1 - back])
    matches, chances = same.cumprod(axis=1).sum(axis=1), [1.0]
    for depth in range(1, count + 1 if len(voters) else 0):
        weights = matches**4 * ((WINDOW + _NEAR) // (length - 1 - voters + _NEAR))
        choices = text[voters + depth]
        votes = np.bincount(choices % _BINS, weights)[choices % _BINS]
        best = np.lexsort((voters, matches, votes))[-1]
        chance = chances[-1] * votes[best] / (weights.sum() + _DOUBT * weights[best] / matches[best])
        if chance < LEAST_CHANCE:
            break
        chances.append(chance)
        text[length - 1 + depth] = choices[best]
        agreed = choices == choices[best]
        voters, matches = voters[agreed], np.minimum(matches[agreed] + 1, _LONGEST_MATCH)
    return text[length : length + len(chances) - 1].tolist(), chances[1:]


def with_drafts(step: Step, most: int, room: int, prices: np.ndarray | None = None) -> Step:
    """The step with its likeliest drafts: up to `most` for a row, and `room` tokens in all.

    `prices` say what one more token of each row costs, as a share of what any step costs. With them, it takes as many
    drafts as give the most tokens a second.
    """
    decoding = np.flatnonzero(~step.prefill)
    if not most or len(step.tokens) >= room or (prices is not None and prices[decoding].sum() > _FULL_BATCH):
        return step
    drafts, chances = np.full((len(step.lengths), most), -1), np.zeros((len(step.lengths), most))
    for row in decoding:
        guesses, sure = propose(step.texts[row], min(most, max(step.remaining[row] - 1, 0)))
        drafts[row, : len(sure)], chances[row, : len(sure)] = guesses, sure
    order = np.argsort(-chances, axis=None, kind="stable")
    count = min(np.count_nonzero(chances), room - len(step.tokens))
    if count and prices is not None:
        gains = np.cumsum([len(decoding), *chances.flat[order[:count]]])
        costs = np.cumsum([1 + prices[decoding].sum(), *prices[order[:count] // most]])
        count = int(np.argmax(gains / costs))
    drafts.flat[order[count:]] = -1
    counts = (drafts >= 0).sum(axis=1, dtype=np.int32)
    tokens = np.insert(step.tokens, np.repeat(np.cumsum(step.lengths), counts), drafts[drafts >= 0])
    return dataclasses.replace(step, tokens=tokens, lengths=step.lengths + counts, drafts=drafts[:, : counts.max()])


def accepted(sampled: np.ndarray, drafts: np.ndarray, eos: np.ndarray) -> np.ndarray:
    """How many of each row's sampled tokens stand: one, and one more for each leading draft that was drawn too.

    Draws depend only on the seed and the position, so these are the very tokens of plain decoding.
    """
    goes_on = (sampled[:, :-1] == drafts) & (drafts >= 0) & ~np.isin(drafts, eos)
    return (1 + np.cumprod(goes_on, axis=1).sum(axis=1)).astype(np.int32)
