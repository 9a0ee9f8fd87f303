"""Two things that the PDF report needs and Matplotlib lacks. Both write to the page's stream of PDF operators."""

from __future__ import annotations

from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.text import Text


class Copyable(Artist):
    """Lines of text, placed in points, that a PDF viewer copies as `text` (the PDF standard's ActualText)."""

    zorder = Text.zorder  # so that it is written in its place among the page's texts

    def __init__(self, text: str, lines: list[Text]) -> None:
        super().__init__()
        self._text, self._lines = text, lines

    def get_children(self) -> list[Artist]:
        return list(self._lines)

    def draw(self, renderer: Any) -> None:
        spelled = self._text.encode("utf-16-be", "replace").hex()
        renderer.file.write(f"/Span <</ActualText <FEFF{spelled}>>> BDC\n".encode())
        for line in self._lines:
            line.set_figure(self.figure)
            line.draw(renderer)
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
        # Matplotlib tracks the colours and clips that are set, so they must be at their defaults around the shift.
        renderer.check_gc(renderer.new_gc())
        renderer.file.write("1 0 0 1 {:.2f} {:.2f} cm\n".format(*self._corner).encode())
        self._inset.draw(renderer)
        renderer.check_gc(renderer.new_gc())
        renderer.file.write("1 0 0 1 -{:.2f} -{:.2f} cm\n".format(*self._corner).encode())
