"""The HTML report: one file with no script, whose policy lets it fetch nothing."""

from __future__ import annotations

import base64
import hashlib
from itertools import islice

from markupsafe import Markup

from thinklab.views import markup
from thinklab.views.formats.content import Chart, Report
from thinklab.views.formats.examples import TAGS, example_html, examples, stylesheet
from thinklab.views.overview import Overview

_EXAMPLES, _EXAMPLES_EACH = 18, 6  # Of a single run, and of each of several.
_PHONE_INCHES = 3.0
_EXAMPLE_BYTES = 3_000_000  # For all runs together. The example that passes a run's share is its last.


def render(report: Report) -> bytes:
    css = markup.stylesheet("report.css") + stylesheet()
    tags: set[str] = set()
    metric = report.runs[0].grid.metric
    traces = [(overview, _examples(report, overview, tags)) for overview in report.runs]
    return markup.render(
        "report.html",
        report=report,
        css=css,
        css_hash=_base64(hashlib.sha256(css.encode()).digest()),
        charts=list(map(_figure, report.charts())),
        traces=[(overview, shown) for overview, shown in traces if shown],
        tags={tag: metric.worded(words) for tag, words in TAGS.items() if tag in tags},
        metric=metric,
    ).encode()


def _examples(report: Report, overview: Overview, tags: set[str]) -> list[Markup]:
    """Adds the tags that it meets to `tags`."""
    shown: list[Markup] = []
    room = _EXAMPLE_BYTES / len(report.runs)
    for example in islice(examples(overview), _EXAMPLES_EACH if report.several else _EXAMPLES):
        key = f"t{report.runs.index(overview)}-{len(shown)}"
        shown.append(example_html(example, key, overview.grid.metric, opened=key == "t0-0"))
        tags.update(example.tags)
        room -= len(shown[-1].encode())
        if room <= 0:
            break
    return shown


def _figure(chart: Chart) -> tuple[Chart, Markup, str, Markup | None]:
    """A chart's image and caption. Panels are drawn again for a phone, where they stand one below another."""
    image, caption = chart.image("svg")
    return (
        chart,
        _base64(image),
        caption,
        _base64(chart.image("svg", width=_PHONE_INCHES, columns=1)[0]) if chart.panels else None,
    )


def _base64(data: bytes) -> Markup:
    return Markup(base64.b64encode(data).decode())
