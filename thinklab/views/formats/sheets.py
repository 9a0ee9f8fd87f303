"""A4 pages that text, tables and charts flow down. Matplotlib sets them, so charts stay vectors."""

from __future__ import annotations

import io
import re
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from thinklab.analysis.summary import shortened, text_width
from thinklab.views.charts import plot, style
from thinklab.views.charts.panels import Panels, fill
from thinklab.views.exact import Exact
from thinklab.views.formats.artists import Copyable, Inset
from thinklab.views.formats.content import Chart
from thinklab.views.markup import one_line, visible
from thinklab.views.tables import STAR, Table

WIDTH, HEIGHT, MARGIN = 595, 842, 48  # Points, which at 72 dpi are also a figure's pixels.
TEXT_WIDTH = WIDTH - 2 * MARGIN
_AXES = (TEXT_WIDTH - 100, 205)
_NAME_WIDTH = 135
_MONO, _CODE, _CODE_WIDTH = "DejaVu Sans Mono", 7.5, 0.603  # The font, its size, and a character's width in sizes.
_LEADING = style.LINE * _CODE


class Sheets:
    def __init__(self) -> None:
        self._pages: list[Figure] = []
        self._insets: list[Figure] = []
        self._turn()

    def heading(self, text: str, size: float = 12) -> None:
        self._make_room(125)  # enough for the first rows of a table too
        self._y -= 10
        self.paragraph(text, size, fontweight="bold")

    def paragraph(self, text: str, size: float, **look: Any) -> None:
        room = TEXT_WIDTH / (1.15 if {"fontweight", "fontfamily"} & look.keys() else 1)
        for line in style.fold(one_line(text), room, size).split("\n"):
            self._line(size, [(MARGIN, line)], **look)
        self._y -= 0.5 * size

    def space(self, height: float) -> None:
        self._y -= height

    def exact(self, exact: Exact) -> None:
        if exact.label:
            self._keep_together(exact.text, MARGIN + 12, above=3)
            self.paragraph(f"{exact.label}:", _CODE, color=style.MUTED)
            self._y += 0.5 * _CODE
        self._code(exact.text, MARGIN + 12)
        self._y -= 6

    def setting(self, name: str, values: list[Exact]) -> None:
        x = MARGIN + _NAME_WIDTH
        self._keep_together(values[0].text, x, above=2)
        self._text(MARGIN, self._y - _LEADING, shortened(visible(name), 30), _CODE, color=style.MUTED)
        for label, text in values:
            for line in style.fold(f"{one_line(label)}:", TEXT_WIDTH - _NAME_WIDTH, _CODE).split("\n") if label else ():
                self._line(_CODE, [(x, line)], color=style.MUTED)
            indent = style.points_wide(f"{label}:", _CODE) + 8
            beside = bool(label) and indent < _NAME_WIDTH and len(_folded(text, x + indent)) == 1
            self._y += _LEADING * beside
            self._code(text, x + indent * beside)

    def table(self, table: Table) -> None:
        heads = [shortened(visible(column.head), 24) for column in table.columns]
        ems = np.minimum(table.widths, 24) * 0.6 + 1
        ems[0] += 1
        size = min(8.0, TEXT_WIDTH / ems.sum())
        rights = MARGIN + np.cumsum(ems) * TEXT_WIDTH / ems.sum()

        def head() -> None:
            self._line(size, list(zip(rights, heads, strict=True)), ha="right", color=style.MUTED)
            self._rule()

        self._make_room(7 * style.LINE * size)
        head()
        for heading, rows in table.groups.items():
            for index, (texts_of_row, starred) in enumerate(rows):
                if turned := self._make_room((5 if index == 0 else 2) * style.LINE * size):
                    head()
                if heading and (index == 0 or turned):
                    self._y -= 2
                    self._line(size, [(MARGIN, shortened(visible(heading), 100))], fontweight="bold")
                self._line(size, list(zip(rights, texts_of_row, strict=True)), ha="right", color=_ink(starred))
                if starred:
                    self._text(MARGIN - size, self._y, STAR, size, color=_ink(starred))
                self._y -= 1
        self._rule()
        self._y -= 4

    def chart(self, chart: Chart) -> None:
        """The words around a chart are measured once it is drawn, so it is drawn again if they do not fit."""
        self._make_room(_AXES[1] + 95)
        width: float = _AXES[0]
        while True:
            page = self._pages[-1]
            earlier = set(page.axes)
            ax = page.add_axes((0.2, 0.5, width / WIDTH, _AXES[1] / HEIGHT))
            plot(chart.runs, chart.kind, ax=ax, title="", **chart.options)
            ours = [axes for axes in page.axes if axes not in earlier]
            box = Bbox.union([found for axes in ours if (found := axes.get_tightbbox())])
            too_wide = box.width > TEXT_WIDTH + 10 and width == _AXES[0]
            if not too_wide and (self._y - box.height - 36 >= MARGIN or self._y == HEIGHT - MARGIN):
                break
            for axes in ours:
                page.delaxes(axes)
            if too_wide:
                width = max(width - (box.width - TEXT_WIDTH), width / 2)
            else:
                self._turn()
        self.heading(chart.heading, 11)
        shift = (MARGIN + max(TEXT_WIDTH - box.width, 0) / 2 - box.x0) / WIDTH, (self._y - 3 - box.y1) / HEIGHT
        for axes in ours:
            axes.set_position(axes.get_position(original=True).translated(*shift))
        self._y -= box.height + 8

    def panels(self, chart: Chart) -> None:
        """A study's figure lays itself out, so it is set into the page as it is."""
        asked = Panels(TEXT_WIDTH / 72)
        options = {name: value for name, value in chart.options.items() if name != "width"}
        fill(figure := Figure(), chart.runs, chart.kind, asked, options, warn=False)
        if figure.get_figheight() > (most := (HEIGHT - 2 * MARGIN - 40) / 72):
            fill(figure := Figure(), chart.runs, chart.kind, Panels(asked.width, most), options, warn=False)
        height = figure.get_figheight() * 72
        self._make_room(height + 36)
        self.heading(chart.heading, 11)
        self._y -= height
        self._pages[-1].add_artist(Inset(figure, MARGIN, self._y))
        self._insets.append(figure)
        self._y -= 4
        self.paragraph(figure.caption, 7.5, color=style.MUTED)  # type: ignore[attr-defined]

    def finish(self, title: str, footer: str) -> bytes:
        footer = style.fold(one_line(footer, 300), TEXT_WIDTH - 30, 6.5)
        buffer = io.BytesIO()
        about = {"Title": one_line(title), "Creator": "thinklab", "CreationDate": None}
        with (
            mpl.rc_context({"pdf.fonttype": style.font_type([*self._pages, *self._insets]), "savefig.bbox": None}),
            PdfPages(buffer, metadata=about) as document,
        ):
            for number, page in enumerate(self._pages, 1):
                place = f"{number} / {len(self._pages)}"
                self._text(MARGIN, MARGIN / 2.5, footer, 6.5, page, color=style.WARNING)
                self._text(WIDTH - MARGIN, MARGIN / 2.5, place, 7, page, ha="right", color=style.MUTED)
                document.savefig(page, dpi=200, facecolor="white")
        return buffer.getvalue()

    def _keep_together(self, text: str, x: float, above: int = 0) -> None:
        """Makes room for a text and for some lines above it, or for its start if no page could hold it."""
        height = (len(_folded(text, x)) + above) * _LEADING
        self._make_room(height if height < HEIGHT - 2 * MARGIN else (above + 1) * _LEADING)

    def _code(self, text: str, x: float) -> None:
        """Every space is kept. What stands on one page is copied from it as one text, without the folds."""
        self._keep_together(text, x)
        lines, typed = _folded(text, x), partial(Text, color=style.INK, fontsize=_CODE, fontfamily=_MONO)
        while lines:
            self._make_room(_LEADING)
            fit = max(int((self._y - MARGIN) / _LEADING + 1e-6), 1)
            here, lines = lines[:fit], lines[fit:]
            texts = [typed(0, -number * _LEADING, line.rstrip("\n")) for number, line in enumerate(here)]
            style.keep_as_text(self._pages[-1].add_artist(Copyable("".join(here), texts, x, self._y - _LEADING)))
            self._y -= len(here) * _LEADING

    def _turn(self) -> None:
        self._pages.append(Figure(figsize=(WIDTH / 72, HEIGHT / 72), dpi=72))
        self._pages[-1].set_layout_engine("none")  # Whatever the user's rcParams say.
        self._y: float = HEIGHT - MARGIN

    def _make_room(self, height: float) -> bool:
        """Whether it took a new page."""
        if full := self._y - height < MARGIN:
            self._turn()
        return full

    def _line(self, size: float, texts: list[tuple[float, str]], **look: Any) -> None:
        self._make_room(style.LINE * size)
        self._y -= style.LINE * size
        for x, text in texts:
            self._text(x, self._y, text, size, **look)

    def _text(self, x: float, y: float, text: str, size: float, page: Figure | None = None, **look: Any) -> None:
        look = {"color": style.INK, "fontfamily": "DejaVu Sans", **look}
        placed = Text(x / WIDTH, y / HEIGHT, text, fontsize=size, **look)
        style.keep_as_text((page or self._pages[-1]).add_artist(placed))

    def _rule(self) -> None:
        self._y -= 4
        ends = [MARGIN / WIDTH, 1 - MARGIN / WIDTH], [self._y / HEIGHT] * 2
        self._pages[-1].add_artist(Line2D(*ends, color=style.MUTED, linewidth=0.5))


def _folded(text: str, x: float) -> list[str]:
    """Lines from `x` to the margin that, joined, are the text again. Each keeps the space or line break at its end."""
    lines, columns = [""], int((WIDTH - MARGIN - x) / (_CODE_WIDTH * _CODE))
    for word in re.findall(r"[^ \n]{1,24}[ \n]?|[ \n]", text):
        if lines[-1].endswith("\n") or text_width(lines[-1] + word.rstrip("\n")) > columns:
            lines.append("")
        lines[-1] += word
    return lines


def _ink(starred: bool) -> str:
    return style.BLUE if starred else style.INK
