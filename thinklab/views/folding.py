"""Which parts of a long text are in view at first. The rest is folded, so that nothing needs a scroll bar."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from thinklab.budgets.completion import Span
from thinklab.views.formulas import Formula
from thinklab.views.passages import REMARKS, Piece, pieces_of

_LINE = 56  # characters: between a phone's line and a desktop's
# Lines in view: before the thinking ends, after that, and at the end of the output. Together they fit a phone's screen.
_BEFORE, _AFTER, _END = 6, 3, 7
_QUESTION = 5, 3  # lines at its start and at its end
_WORTH_FOLDING = 3  # lines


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
    # The badge and the injected text are always in view, unless that is very long.
    opening = next((at for at in range(close, len(pieces)) if kinds[at] in ("leak", "reply")), len(pieces))
    head, middle, tail = _around(pieces[close:], _AFTER + min(_lines(pieces[close:opening]), _AFTER), _END)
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


def _around(pieces: list[Piece], first: float, last: float) -> tuple[list[Piece], list[Piece], list[Piece]]:
    head = _fitting(pieces, first)
    tail = head + _start_of_last(pieces[head:], last)
    return (pieces[:head], pieces[head:tail], pieces[tail:]) if _is_long(pieces[head:tail]) else (pieces, [], [])


def _start_of_last(pieces: list[Piece], lines: float) -> int:
    start = len(pieces) - _fitting(pieces, lines, backwards=True)
    return next((at for at in range(start, len(pieces)) if pieces[at].text != "\n"), start)  # at no blank line


def _fitting(pieces: list[Piece], lines: float, *, backwards: bool = False) -> int:
    """How many of the first pieces, or the last, fit in `lines`. It stops between two lines if that loses little."""
    used, count, whole = 0.0, 0, 0
    for piece in reversed(pieces) if backwards else pieces:
        ends_line = piece.text.endswith("\n")
        if backwards and ends_line and used > lines / 2:
            whole = count
        if used + _height(piece) > lines and used >= 1:
            return whole or count
        used, count = used + _height(piece), count + 1
        if not backwards and ends_line and used > lines / 2:
            whole = count
    return count


def _is_long(pieces: list[Piece]) -> bool:
    return _lines(pieces[:100]) > _WORTH_FOLDING or len(pieces) > 100


def _lines(pieces: list[Piece]) -> float:
    return sum(map(_height, pieces))


def _height(piece: Piece) -> float:
    """An estimate, in lines."""
    if isinstance(piece.holds, Formula):
        latex = piece.holds.latex
        tall = piece.holds.display * 0.3 + ("frac" in latex) * (0.7 if piece.holds.display else 0.2)
        tall += len(latex) > _LINE  # it may need a line of its own
        return len(latex) / _LINE / 1.5 + tall + 1.3 * latex.count("\\\\")
    # A character of Chinese is as wide as two of English, and has three bytes.
    width = (len(piece.text) + len(piece.text.encode(errors="replace"))) / 2
    return max(width / _LINE + 0.5, 0.9) if piece.text.endswith("\n") else width / _LINE
