"""Two things that the PDF report needs and Matplotlib lacks. Both write to the page's stream of PDF operators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib.artist import Artist
from matplotlib.backends.backend_pdf import Op
from matplotlib.figure import Figure
from matplotlib.text import Text


class Copyable(Artist):
    """Lines of text, placed in points from (x, y), that a PDF viewer copies as `text` (the standard's ActualText)."""

    zorder = Text.zorder  # so that it is written in its place among the page's texts

    def __init__(self, text: str, lines: list[Text], x: float, y: float) -> None:
        super().__init__()
        self._text, self._lines, self._corner = text, lines, (x, y)

    def get_children(self) -> list[Artist]:
        return list(self._lines)

    def draw(self, renderer: Any) -> None:
        spelled = self._text.encode("utf-16-be", "replace").hex()
        font = self._lines[0].get_fontproperties().copy()
        font.set_family(font.get_family()[0])  # Naming a fallback would embed a font with no characters, which fails.
        # Poppler takes the text's place and size from the state at its end, which must therefore be the first line's.
        with _shifted(renderer, *self._corner):
            renderer.file.write(f"/Span <</ActualText <FEFF{spelled}>>> BDC\n".encode())
            for line in self._lines:
                line.set_figure(self.figure)
                line.draw(renderer)
            chosen = renderer.file.fontName(font), font.get_size_in_points(), Op.selectfont
            renderer.file.output(Op.begin_text, *chosen, b"", Op.show, Op.end_text)
            renderer.file.write(b"EMC\n")


class Inset(Artist):
    """Another figure, with its lower left corner at a place on the page, in points."""

    def __init__(self, figure: Figure, x: float, y: float) -> None:
        super().__init__()
        self._inset, self._corner = figure, (x, y)
        figure.set_dpi(72)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")

    def draw(self, renderer: Any) -> None:
        with _shifted(renderer, *self._corner):
            self._inset.draw(renderer)


@contextmanager
def _shifted(renderer: Any, x: float, y: float) -> Iterator[None]:
    """Matplotlib tracks the colours and clips that are set, so they must be at their defaults around a shift."""
    renderer.check_gc(renderer.new_gc())
    renderer.file.write(f"1 0 0 1 {x:.2f} {y:.2f} cm\n".encode())
    yield
    renderer.check_gc(renderer.new_gc())
    renderer.file.write(f"1 0 0 1 {-x:.2f} {-y:.2f} cm\n".encode())
