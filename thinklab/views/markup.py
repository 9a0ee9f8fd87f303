"""Names and text that are safe to show, and HTML from the templates, in which every value is escaped."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple, Self

import jinja2
from markupsafe import Markup

from thinklab.analysis.text import prose_and_commands
from thinklab.runs.settings import RunSettings

# Controls other than tab and line ends, halves of surrogate pairs, and the marks that reverse the text after them.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_DIGEST = re.compile(r"-[0-9a-f]{8}$")  # which ends the name of a folder that a sweep chose itself


class Paragraph(NamedTuple):
    """Running text, and after it any commands to copy, which keep their spaces."""

    text: str
    commands: tuple[str, ...] = ()

    @classmethod
    def of(cls, text: str) -> Self:
        """From a plain text or a `Note`."""
        return cls(*prose_and_commands(text))


def visible(text: str) -> str:
    """With each character that would hide, or act on its neighbours, spelled out as in Python."""
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int | None = None) -> str:
    text = " ".join(visible(text).split())
    return text if limit is None or len(text) <= limit else text[: limit - 1].rstrip() + "…"


def sentences(texts: Iterable[str]) -> str:
    """One paragraph, in which each text ends as a sentence."""
    lines = filter(None, map(one_line, texts))
    return " ".join(line if line.endswith((".", "?", "!", ":", "。")) else f"{line}." for line in lines)


def given_names(runs: Any) -> list[tuple[str | None, Any]]:
    """From a run, a list or a dict: each run, after its name if it was given one."""
    if isinstance(runs, Mapping):
        return [(str(name), run) for name, run in runs.items()]
    return [(None, run) for run in (runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs])]


def plain_names(runs: Sequence[tuple[str, RunSettings]]) -> list[str]:
    """From each run's name and settings. A name with a digest gives way to the model, and to what tells it apart."""

    def facts(settings: RunSettings) -> list[str]:
        values = {"on": settings.dataset.name, "in": settings.model.backend, "seed": settings.seed, **settings.sampling}
        return [f"{name} {value}" for name, value in values.items() if value is not None]

    def plain(settings: RunSettings) -> str:
        model = settings.model.name
        rivals = [facts(other) for _, other in runs if other.model.name == model]
        own = [fact for fact in facts(settings) if not all(fact in rival for rival in rivals)]
        return ", ".join([re.split(r"[/\\]", model.rstrip("/\\"))[-1], *own])

    return [plain(settings) if _DIGEST.search(name) and settings.model.name else name for name, settings in runs]


def numbered(names: Iterable[str]) -> list[str]:
    """A name that is taken gets a number, as in "run (2)"."""
    distinct: list[str] = []
    for name in names:
        candidate, count = name, 1
        while candidate in distinct:
            count += 1
            candidate = f"{name} ({count})"
        distinct.append(candidate)
    return distinct


def names_by_text(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """From pairs of a name and its text, each text once, with the names that have it."""
    names: dict[str, list[str]] = {}
    for name, text in pairs:
        names.setdefault(text, []).append(name)
    return names


def render(template: str, **values: Any) -> Markup:
    return Markup(_environment().get_template(template).render(values))


def template_text(name: str) -> Markup:
    """A file that is no Jinja template, such as a style sheet."""
    return Markup((resources.files(__package__) / "templates" / name).read_text("utf-8"))


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
