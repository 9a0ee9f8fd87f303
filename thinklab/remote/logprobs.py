"""Reads the log-probabilities in servers' answers, and puts each at its token."""

import codecs
import math
import warnings
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple

from thinklab.budgets.fields import Json
from thinklab.budgets.scores import UNSCORED, Score
from thinklab.budgets.vocabulary import Vocabulary
from thinklab.errors import ThinklabWarning
from thinklab.remote.client import Garbled


class Entry(NamedTuple):
    """A token's score, with what the server says of that token."""

    score: Score
    data: bytes = b""
    id: int | None = None


def score_of(logprob: Any, entropy: Any = None) -> Score:
    if not all(value is None or type(value) in (int, float) for value in (logprob, entropy)):
        raise Garbled("its log-probabilities are not numbers")
    return UNSCORED if logprob is None else (float(logprob), math.nan if entropy is None else float(entropy))


def entries_of(listed: Iterable[Json] | None) -> list[Entry]:
    """From the list in OpenAI's chat answers, which llama.cpp and Ollama also use on their own routes."""
    return [
        Entry(
            UNSCORED if _is_placeholder(each) else score_of(each.get("logprob"), each.get("entropy")),
            bytes(each["bytes"]) if each.get("bytes") else (each.get("token") or "").encode(errors="replace"),
            each.get("id"),
        )
        for each in listed or ()
    ]


def _is_placeholder(entry: Json) -> bool:
    """thinklab serve writes 0 for a forced token. llama.cpp, which alone gives ids, does so for a drafted one."""
    return bool(entry.get("forced")) or ("id" in entry and entry.get("logprob") == 0 and not entry.get("top_logprobs"))


def chat_entries(choice: Json) -> list[Entry]:
    """Some services list the thinking apart."""
    found = choice.get("logprobs") or {}
    return entries_of(found.get("reasoning_content")) + entries_of(found.get("content"))


def in_order(entries: Sequence[Entry], count: int, *, stopped: bool) -> list[Score] | None:
    """None unless each of `count` tokens has an entry. Servers disagree on whether the one that stops them counts."""
    if abs(len(entries) - count) > stopped:
        return None
    return [entry.score for entry in entries] + [UNSCORED] * (count - len(entries))


def by_id(entries: Sequence[Entry], tokens: Sequence[int], vocabulary: Vocabulary) -> list[Score]:
    """For llama.cpp, which has no entry for a token that ends inside a character."""
    decoder, scores, taken = codecs.getincrementaldecoder("utf-8")("ignore"), [], 0
    for at, (token, piece) in enumerate(zip(tokens, vocabulary.pieces(tokens), strict=True)):
        decoder.decode(piece)
        left_out = bool(decoder.getstate()[0]) and len(tokens) - at > len(entries) - taken
        fits = not left_out and taken < len(entries) and entries[taken].id == token
        scores.append(entries[taken].score if fits else UNSCORED)
        taken += fits
    return scores


def by_text(entries: Sequence[Entry], pieces: Sequence[bytes], texts: Iterable[str]) -> list[Score]:
    """For an output that a parser took apart into `texts`. A token gets the entry that spells the very same bytes."""
    ours, theirs = b"".join(pieces), b"".join(entry.data for entry in entries)
    known = dict(zip(spans(entry.data for entry in entries), entries, strict=True))
    scores, our_end, their_end = [UNSCORED] * len(pieces), 0, 0
    for text in filter(None, (text.strip().encode(errors="replace") for text in texts)):
        our_start, their_start = ours.find(text, our_end), theirs.find(text, their_end)
        if min(our_start, their_start) < 0:
            continue
        our_end, their_end, shift = our_start + len(text), their_start + len(text), their_start - our_start
        # Any markers and white space around the text count too, as far as both sides have them.
        first = our_start - _shared(ours[:our_start][::-1], theirs[:their_start][::-1])
        last = our_end + _shared(ours[our_end:], theirs[their_end:])
        for at, (start, end) in enumerate(spans(pieces)):
            entry = known.get((start + shift, end + shift))
            if entry and first <= start and end <= last:
                scores[at] = entry.score
    return scores


def _shared(one: bytes, other: bytes) -> int:
    """How many bytes both begin with."""
    return sum(takewhile(bool, (a == b for a, b in zip(one, other, strict=False))))


def spans(pieces: Iterable[bytes]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(map(len, pieces), initial=0)))


class GapWatch:
    """Counts the tokens of text that came without a log-probability. Markers and the EOS often do."""

    def __init__(self) -> None:
        self._tokens = self._gaps = 0

    def see(self, tokens: Sequence[int], scores: Sequence[Score], vocabulary: Vocabulary) -> None:
        self._tokens += len(tokens)
        unscored = [token for token, score in zip(tokens, scores, strict=True) if math.isnan(score[0])]
        self._gaps += sum(token not in vocabulary.added for token in unscored)

    def conclude(self) -> None:
        if self._gaps:
            message = (
                f"the server gave no log-probability for {self._gaps:,} of {self._tokens:,} tokens, such as parts of "
                "a character. Theirs are NaN, and a probe's confidence leaves them out"
            )
            warnings.warn(message, ThinklabWarning, stacklevel=2)
