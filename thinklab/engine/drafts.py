"""Speculation by prompt lookup: guess that the latest n-gram goes on as it did the last time."""

import numpy as np

_NGRAM_SIZES = (4, 3, 2)


class Drafter:
    """The n-grams of one request's tokens."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def propose(self, tokens: list[int], count: int) -> list[int]:
        """Up to `count` guesses. A wrong guess only costs time, so an entry that a rule has outdated does no harm."""
        for end in range(self._indexed, len(tokens)):
            for size in _NGRAM_SIZES:
                if end >= size:
                    self._follows[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in _NGRAM_SIZES:
            if at := self._follows.get(tuple(tokens[-size:])):
                return tokens[at : at + count]
        return []


def accepted(sampled: np.ndarray, drafts: np.ndarray, eos: np.ndarray) -> np.ndarray:
    """How many of each row's sampled tokens stand: one, and one more for each leading draft that was drawn too.

    Draws depend only on the seed and the position, so these are the very tokens of plain decoding.
    """
    goes_on = (sampled[:, :-1] == drafts) & (drafts >= 0) & ~np.isin(drafts, eos)
    return (1 + np.cumprod(goes_on, axis=1).sum(axis=1)).astype(np.int32)
