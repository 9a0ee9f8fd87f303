"""Text as small pieces that keep each formula whole, and the HTML of such pieces."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from markupsafe import Markup, escape

from thinklab.budgets.completion import Span
from thinklab.views.formulas import Formula, bare_formula, find_stretches
from thinklab.views.markup import visible
from thinklab.views.mathml import typeset

REMARKS = ("cut", "gap", "probe")  # kinds whose text is ours
_WORDS = re.compile(r"[^\n]{0,40}\n|[^\n]{1,40}(?: |\Z)|[^\n]{1,40}")  # a few, and never past the end of a line
_ROOM = 1_500_000  # characters of MathML for one sample


class Piece(NamedTuple):
    kind: str
    text: str
    holds: Formula | Literal["code"] | None = None


def pieces_of(spans: Iterable[Span]) -> list[Piece]:
    """Two texts that begin alike begin with the same pieces."""
    pieces: list[Piece] = []
    kind, text = "", ""
    probes: list[tuple[int, str]] = []
    for span in (*spans, Span("", "")):
        if span.kind == "probe":
            probes.append((len(text), span.text))
        elif span.kind == kind and kind not in REMARKS:
            text += span.text
        else:
            pieces += [Piece(kind, text)] if kind in REMARKS else _split(kind, text, tuple(probes))
            pieces += [Piece("probe", label) for _, label in probes if kind in REMARKS]
            # The response is a block of its own, so it needs no leading line breaks.
            kind, text, probes = span.kind, span.text.lstrip("\n") if span.kind == "reply" else span.text, []
    return pieces


@functools.lru_cache(maxsize=16)  # the cells of a sample often have the same thinking
def _split(kind: str, text: str, probes: tuple[tuple[int, str], ...]) -> list[Piece]:
    """A formula with a probe inside stays as its source, so that the probe keeps its exact place."""
    pieces: list[Piece] = []
    waiting, start = list(reversed(probes)), 0
    for _, part, holds in _parts(kind, text):
        while waiting and waiting[-1][0] < start + len(part):
            at, label = waiting.pop()
            holds = None if at > start and holds != "code" else holds
            pieces += Piece(kind, part[: at - start], holds), Piece("probe", label)
            part, start = part[at - start :], at
        pieces.append(Piece(kind, part, holds))
        start += len(part)
    return [piece for piece in pieces if piece.text] + [Piece("probe", label) for _, label in reversed(waiting)]


def _parts(kind: str, text: str) -> Iterator[Piece]:
    at = 0
    for start, end, holds in find_stretches(text):
        if holds == "code" or typeset(holds):
            yield from (Piece(kind, words) for words in _WORDS.findall(text, at, start))
            whole = _WORDS.findall(text, start, end) if holds == "code" else [text[start:end]]
            yield from (Piece(kind, words, holds) for words in whole)
            at = end
    yield from (Piece(kind, words) for words in _WORDS.findall(text, at))


class Typesetter:
    """Writes the HTML of one sample. It stops typesetting once the sample's formulas have taken `room` characters."""

    def __init__(self, room: int = _ROOM) -> None:
        self._room = self._folded_room = room  # apart, so that what is folded never crowds out what is in view
        self.found = False  # whether anything was typeset

    def spans(self, pieces: Sequence[Piece], folded: bool = False) -> Markup:
        parts = []
        for kind, alike in groupby(pieces, lambda piece: piece.kind):
            for own in ([piece] for piece in alike) if kind in REMARKS else [list(alike)]:
                parts.append(f'<span class="{kind}">{self._inside(own, folded)}</span>')
        return Markup("".join(parts))

    def text(self, text: str) -> Markup:
        return Markup(self._inside(pieces_of([Span("text", text)]), folded=False))

    def answer(self, answer: str) -> Markup:
        formula = None if any(s.end - s.start == len(answer) for s in find_stretches(answer)) else bare_formula(answer)
        if formula is None or not typeset(formula):
            return self.text(answer)
        return Markup(self._inside([Piece("text", answer, formula)], folded=False))

    def _inside(self, pieces: list[Piece], folded: bool) -> str:
        parts = []
        for holds, alike in groupby(pieces, lambda piece: piece.holds):
            if isinstance(holds, Formula):
                parts += [self._formula(holds, piece.text, folded) for piece in alike]
            else:
                text = escape(visible("".join(piece.text for piece in alike)))
                parts.append(f"<code>{text}</code>" if holds else str(text))
        return "".join(parts)

    def _formula(self, formula: Formula, source: str, folded: bool) -> str:
        mathml = typeset(formula)
        if mathml is None or len(mathml) > (self._folded_room if folded else self._room):
            return str(escape(visible(source)))
        if folded:
            self._folded_room -= len(mathml)
        else:
            self._room -= len(mathml)
        self.found = True
        # The style sheet reveals it. Where that is removed, as in an untrusted notebook, the source stands alone.
        classes = "typeset display" if formula.display else "typeset"
        return f'<span class="{classes}" hidden="hidden">{mathml}</span><samp>{escape(source)}</samp>'
