"""What a report says, whatever its format: a title and sections, each a list of blocks.

All text here is plain and may hold anything. Escaping it is the writer's job.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

from thinklab.notes import exact_json
from thinklab.views.markup import Paragraph
from thinklab.views.report.inputs import ReportedRun
from thinklab.views.tables import TextTable


class Verbatim(NamedTuple):
    """A text to copy, under its label. It holds only printable characters and line breaks."""

    label: str
    text: str

    @classmethod
    def of(cls, label: str, text: str) -> Self:
        """As a JSON string if a reader could not see all of it, or could not tell where it ends."""
        if text and text == text.strip() and text.replace("\n", "").isprintable():
            return cls(label, text)
        return cls(f"{label} (as JSON)".lstrip(), exact_json(text))


@dataclass(frozen=True)
class Finding:
    """A verdict between runs or rules, or the advice for one run."""

    headline: str
    name: str = ""  # of the run, where there are several
    facts: str = ""  # what was measured: the model, the dataset and their sizes
    certain: bool = False
    lead: str = ""  # the result in one sentence
    evidence: Sequence[Paragraph] = ()
    caveats: Sequence[Paragraph] = ()


class ServerPart(NamedTuple):
    title: str
    requests: Sequence[Verbatim]  # JSON
    notes: Sequence[Paragraph] = ()


@dataclass(frozen=True)
class Requests:
    """How to deploy one run's advice: what holds everywhere, and then each server's part."""

    name: str  # of the run, where there are several
    notes: Sequence[Paragraph]
    servers: Sequence[ServerPart]


@dataclass(frozen=True)
class Figure:
    """A chart, which is drawn only when a writer asks for its image."""

    name: str  # fit for a file
    heading: str
    runs: Any
    kind: str
    options: dict[str, Any]
    panels: bool = False  # It has a panel for each dataset, and a caption in place of notes under the axes.

    def image(self, format: str, outlines: bool = True, **options: Any) -> tuple[bytes, str]:
        """The file's content, and the caption that must stand beside it, if any."""
        from thinklab.views.charts import save_chart  # Matplotlib is slow to load, and a table needs none of it.
        from thinklab.views.charts.style import default_style

        file, dpi = io.BytesIO(), 220 if self.panels else 150
        options = {"title": "", "advice": False, **self.options, **options}  # The report has said both.
        with default_style(outlines):
            caption = save_chart(self.runs, file, self.kind, format=format, dpi=dpi, **options)
        return file.getvalue(), caption if self.panels else ""


@dataclass(frozen=True)
class TableBlock:
    """A table, or only the text that says why there is none."""

    heading: str
    table: TextTable | None
    text: str = ""


@dataclass(frozen=True)
class Terms:
    meanings: Mapping[str, str]


@dataclass(frozen=True)
class SettingList:
    heading: str
    values: Mapping[str, Sequence[Verbatim]]  # A setting's values are labelled with their runs, if they differ.


Block = Finding | Requests | Figure | TableBlock | Terms | SettingList
_Kind = TypeVar("_Kind")


class Section(NamedTuple):
    id: str
    heading: str
    blocks: Sequence[Block]


class Document(NamedTuple):
    title: str
    sections: list[Section]  # The first is the answer with its chart, and needs no heading to be understood.
    caveats: list[str]  # in short, to repeat on every page
    traces: Mapping[str, ReportedRun]  # the runs to take sample outputs from, by name if there are several

    def blocks(self, kind: type[_Kind]) -> list[_Kind]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, kind)]
