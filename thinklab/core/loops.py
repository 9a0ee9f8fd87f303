"""Tells whether a model was repeating itself when its thinking or its response ended."""

import re
import zlib
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np

REPEATS = 3
SHORTEST = 48  # tokens that the repeats must cover, since a row of zeros or a rule of dashes is no loop
WINDOW = 6144  # tokens that are looked at
# A list of cases counts upwards too, so a loop that counts needs more repeats. The length is in bytes, a number as one.
COUNTS, SHORTEST_COUNT = 10, 160
_NUMBER = re.compile(rb"\d+\.?\d*")
Spell = Callable[[Sequence[int]], list[bytes]]  # gives each token's bytes
_WORD = re.compile(r"[A-Za-z]+|\S")


def has_loop(tokens: Sequence[int] | np.ndarray, close_at: int, reply_at: int, spell: Spell | None = None) -> bool:
    """Whether the thinking or the response ends in a loop. `tokens` are an output's, without its EOS."""
    return ends_in_loop(tokens[:close_at], spell) or ends_in_loop(tokens[reply_at:], spell)


def ends_in_loop(tokens: Any, spell: Spell | None = None) -> bool:
    """Whether the tokens end in one stretch, again and again. The last repeat may be cut anywhere.

    With `spell`, the repeats may also differ in numbers that count upwards.
    """
    if len(tokens) < SHORTEST:
        return False
    ids = np.asarray(tokens[-WINDOW:], np.int32)
    if _period(ids.tobytes(), ids.itemsize, REPEATS, SHORTEST):
        return True
    return spell is not None and _counts_upwards(b"".join(spell(tokens[-WINDOW:])))


def text_ends_in_loop(text: str) -> bool:
    """For a service that shows no tokens. Words and other characters stand in for them; the last may be cut."""
    words = [zlib.crc32(word.encode(errors="replace")) >> 1 for word in _WORD.findall(text)[-WINDOW:-1]]
    return ends_in_loop(words) or _counts_upwards(text[-4 * WINDOW :].encode(errors="replace"))


def _counts_upwards(text: bytes) -> bool:
    """Whether the text repeats but for its numbers, of which one rises each time and none falls."""
    shape = _NUMBER.sub(b"0", text)
    period = _period(shape, 1, COUNTS, SHORTEST_COUNT)
    if not period or not (each := shape[-period:].count(b"0")):
        return False
    repeats = max(COUNTS, SHORTEST_COUNT // period)
    numbers = [
        Decimal(digits.decode()) for digits in _NUMBER.findall(text)[-repeats * each : -1]
    ]  # the last may be cut
    columns = [list(pairwise(numbers[first::each])) for first in range(each)]
    rises = any(all(a < b for a, b in column) for column in columns)
    return rises and all(a <= b for column in columns for a, b in column)


def _period(data: bytes, size: int, repeats: int, shortest: int) -> int | None:
    """The bytes of the shortest stretch that `data` ends in so many times, over at least `shortest` items of `size`."""
    if len(data) < size * shortest:
        return None
    # In any loop, this much of the end also stands one period earlier.
    end, at = data[-size * (shortest - shortest // repeats) :], len(data) - size
    while (earlier := data.rfind(end, max(len(data) - len(data) // repeats - len(end), 0), at)) >= 0:
        period = len(data) - len(end) - earlier
        if data.endswith(data[-max(repeats * period, size * shortest) : -period]):
            return period
        at = earlier + len(end) - size
    return None
