"""Biases, then the repetition and presence penalties, in NumPy. `kernels/penalize.cu` gives the same logits on a GPU.

All depend only on the tokens so far, so a fork is penalised as a direct request is.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinklab.core.sampling import Sampling
from thinklab.rules.policy import LogitBias, ramp_share

BIAS_ENTRY = np.dtype([("token", np.int32), ("value", np.float32)])


class Distinct:
    """The distinct tokens of a list from `start` on, kept up as the list grows."""

    def __init__(self, start: int) -> None:
        self._start = self._read = start
        self._first_at: dict[int, int] = {}
        self._tokens = array("i")

    def of(self, tokens: list[int]) -> "array[int]":
        for at in range(self._read, len(tokens)):
            if self._first_at.setdefault(tokens[at], at) == at:
                self._tokens.append(tokens[at])
        self._read = max(len(tokens), self._start)
        return self._tokens

    def take_back(self, length: int) -> None:
        """Forgets all but the list's first `length` tokens."""
        while self._tokens and self._first_at[self._tokens[-1]] >= length:
            del self._first_at[self._tokens.pop()]
        self._read = max(min(self._read, length), self._start)


class Seen:
    """The tokens that one request's penalties fall on. Its output begins at `output_start`.

    It also holds the request's bias, whose `start` counts from the token `bias_from`, until that ends.
    """

    def __init__(
        self, sampling: Sampling, output_start: int, bias: LogitBias | None = None, bias_from: int = 0
    ) -> None:
        self.sampling, self.bias, self._bias_from = sampling, bias, bias_from
        self._entries = np.array(list(bias.values) if bias else [], BIAS_ENTRY).tobytes()
        self._lists = (
            Distinct(0) if sampling.repetition_penalty != 1 else None,
            Distinct(output_start) if sampling.presence_penalty else None,
        )
        self.penalized = any(self._lists)

    def lists(self, tokens: list[int]) -> list[bytes]:
        return [each.of(tokens).tobytes() if each else b"" for each in self._lists]

    def biases(self, tokens: list[int]) -> tuple[bytes, int, int]:
        """Its entries, the tokens since the bias began (negative before that), and the length of its ramp."""
        if self.bias is None:
            return b"", 0, 0
        return self._entries, len(tokens) - self._bias_from - self.bias.start, self.bias.ramp

    def take_back(self, length: int) -> None:
        for each in filter(None, self._lists):
            each.take_back(length)


class Penalties(NamedTuple):
    """Of a batch. Row r's repetition penalty falls on list 2r, and its presence penalty on list 2r + 1."""

    repetition: np.ndarray
    presence: np.ndarray
    starts: np.ndarray  # of each list in `tokens`, and the end of the last
    tokens: np.ndarray
    bias_rows: np.ndarray  # [rows, 4]: where its entries begin and end, and then as in `Seen.biases`
    bias_entries: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[tuple[Seen, list[int]]]) -> "Penalties | None":
        """From each row's `Seen` and its tokens so far. None if no row has a penalty or a bias."""
        if not any(seen.penalized or seen.bias for seen, _ in rows):
            return None
        lists = [each for seen, tokens in rows for each in seen.lists(tokens)]
        entries, elapsed, ramps = zip(*(seen.biases(tokens) for seen, tokens in rows), strict=True)
        bounds = np.cumsum([0, *map(len, entries)]) // BIAS_ENTRY.itemsize
        return cls(
            np.array([seen.sampling.repetition_penalty for seen, _ in rows], np.float32),
            np.array([seen.sampling.presence_penalty for seen, _ in rows], np.float32),
            np.cumsum([0, *(len(each) // 4 for each in lists)], dtype=np.int32),
            np.frombuffer(b"".join(lists), np.int32),
            np.stack([bounds[:-1], bounds[1:], elapsed, ramps], axis=1).astype(np.int32),
            np.frombuffer(b"".join(entries), BIAS_ENTRY),
        )

    def biases(self, rows: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For draws of these rows, so many tokens ahead: the draw, the token and the size of each bias that applies."""
        first, end, elapsed, ramp = self.bias_rows[rows].T
        elapsed = elapsed + places
        counts = np.where(elapsed < 0, 0, end - first)
        draws = np.repeat(np.arange(len(rows)), counts)
        entries = self.bias_entries[(first - np.cumsum(counts) + counts)[draws] + np.arange(len(draws))]
        return draws, entries["token"].astype(np.int64), entries["value"] * ramp_share(elapsed, ramp)[draws]


def draw_places(drafts: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row of each draw in a step, and its place there: the number of drafts before it."""
    return np.nonzero(np.insert(drafts >= 0, 0, True, axis=1))


def penalize(logits: np.ndarray, penalties: Penalties, drafts: np.ndarray) -> np.ndarray:
    """New logits for each draw. The drafts before it count as output too."""
    logits = logits.astype(np.float32)
    rows, places = draw_places(drafts)
    draws, tokens, biases = penalties.biases(rows, places)
    logits[draws, tokens] += biases
    lists = np.split(penalties.tokens, penalties.starts[1:-1])
    for scores, row, place in zip(logits, rows, places, strict=True):
        repeated, present = (np.append(each, drafts[row, :place]) for each in lists[2 * row : 2 * row + 2])
        before, factor = scores[repeated], penalties.repetition[row]
        scores[repeated] = np.where(before > 0, before / factor, before * factor)
        scores[present] -= penalties.presence[row]  # an index that is listed twice still takes it once
    return logits
