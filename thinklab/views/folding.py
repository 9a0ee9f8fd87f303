"""Which parts of a long text are in view at first. The rest is folded, so that nothing needs a scroll bar."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from thinklab.budgets.completion import Span
from thinklab.views.passages import REMARKS, Piece, pieces_of

# Bytes in view, which together fit a phone's screen. Bytes, because Chinese characters are wider than Latin ones.
_BEFORE, _AFTER, _END = 320, 170, 380  # before the thinking ends, after that, and at the end of the output
_QUESTION = 280, 170  # at its start and at its end
_WORTH_FOLDING = 170
_LINE_BREAK = 40  # counts as so many bytes


class Folded(NamedTuple):
    """A text in order. `start` and `middle` are folded, and may be empty."""

    start: list[Piece]
    head: list[Piece]
    middle: list[Piece]
    tail: list[Piece]


def fold_output(spans: Sequence[Span]) -> Folded:
    """In view are the place where the thinking ends, and the end of the output."""
    pieces = pieces_of(spans)
    kinds = [piece.kind for piece in pieces]
    close = next((at for at, kind in enumerate(kinds) if kind in ("cut", "leak", "reply")), len(pieces))
    responds = any(kind in ("leak", "reply") for kind in kinds[close:])
    start = _start_of_last(pieces[:close], _BEFORE if responds else _BEFORE + _END)
    if not _is_long(pieces[:start]):
        start = 0
    # The badge and the injected text have room of their own, so that the response's start stays in view.
    injected = takewhile(lambda piece: piece.kind not in ("leak", "reply"), pieces[close:])
    head, middle, tail = _around(pieces[close:], _AFTER + min(sum(map(_size, injected)), _AFTER), _END)
    return Folded(pieces[:start], pieces[start:close] + head, middle, tail)


def fold_text(text: str) -> Folded:
    return Folded([], *_around(pieces_of([Span("text", text)]), *_QUESTION))


def characters(pieces: Sequence[Piece]) -> int:
    return sum(len(piece.text) for piece in pieces if piece.kind not in REMARKS)


def abridged(pieces: list[Piece], limit: int) -> list[Piece]:
    """With a remark in place of the middle, if there are more than `limit` characters."""
    size = characters(pieces)
    if size <= limit:
        return pieces
    kept = len(pieces) * limit // size // 2
    left_out = characters(pieces[kept : len(pieces) - kept])
    gap = Piece("gap", f"{left_out:,} characters left out: run.explore() shows them")
    return [*pieces[:kept], gap, *pieces[len(pieces) - kept :]]


def shared_stretches(texts: dict[int, list[Piece]]) -> Iterator[tuple[list[int], list[Piece]]]:
    """Each stretch once, with the keys of the texts that begin alike up to its end. They come in reading order."""
    groups: dict[Piece, dict[int, list[Piece]]] = {}
    for key, pieces in texts.items():
        if pieces:
            groups.setdefault(pieces[0], {})[key] = pieces
    for own in groups.values():
        columns = zip(*own.values(), strict=False)
        common = sum(1 for _ in takewhile(lambda column: column.count(column[0]) == len(column), columns))
        yield list(own), next(iter(own.values()))[:common]
        yield from shared_stretches({key: pieces[common:] for key, pieces in own.items()})


def _around(pieces: list[Piece], first: int, last: int) -> tuple[list[Piece], list[Piece], list[Piece]]:
    head = _fitting(pieces, first)
    tail = _start_of_last(pieces, last)
    return (pieces[:head], pieces[head:tail], pieces[tail:]) if _is_long(pieces[head:tail]) else (pieces, [], [])


def _start_of_last(pieces: list[Piece], room: int) -> int:
    start = max(len(pieces) - _fitting(reversed(pieces), room), 0)
    return next((at for at in range(start, len(pieces)) if pieces[at].text != "\n"), start)  # at no blank line


def _fitting(pieces: Iterable[Piece], room: int) -> int:
    """How many of the pieces fit in `room`. One formula does, however long."""
    return max(len(list(takewhile(lambda used: used <= room, accumulate(map(_size, pieces))))), 1)


def _is_long(pieces: list[Piece]) -> bool:
    return any(used > _WORTH_FOLDING for used in accumulate(map(_size, pieces)))


def _size(piece: Piece) -> int:
    return len(piece.text.encode(errors="replace")) + _LINE_BREAK * piece.text.count("\n")
