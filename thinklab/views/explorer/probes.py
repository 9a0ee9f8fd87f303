"""An early exit's probes, placed along an output."""

import math
from itertools import groupby

from thinklab.core.cell import Cell
from thinklab.core.completion import Span, to_text
from thinklab.grading.probes import Question
from thinklab.rules.policy import Probe
from thinklab.runs.reader import RunFolder
from thinklab.runs.record import TRUNK, Record
from thinklab.views.markup import one_line


def probes_along(run: RunFolder, record: Record, cell: Cell) -> list[Probe]:
    """The probes within a cell's thinking: those of its rule, or else of the run's first rule that takes any."""
    rule = run.rules[cell.rule]
    probing = next((each.probing for each in (rule, *run.rules.values()) if each.takes_probes), None)

    # Only the trunk is probed, so find how many tokens of the cell's thinking lie on it.
    row = record.rows[cell]
    branch, on_trunk = record.branches[row.branch], row.outcome.thinking_tokens
    while branch.parent >= 0:
        branch, on_trunk = record.branches[branch.parent], min(on_trunk, branch.at)
    if probing is None or branch.parent != TRUNK:
        return []
    if rule.probing and cell.thinking_budget is not None:
        on_trunk = min(on_trunk, cell.thinking_budget - 1)  # An early exit takes no probe at its budget.

    kind = run.recorded.probed_kind or run.problems[record.key[0]].kind
    question = Question.of(probing, run.recorded.model.format, kind)
    probes = (record.probe(question, position) for position in range(probing.every, on_trunk + 1, probing.every))
    return [probe for probe in probes if probe]


def probe_answers(probes: list[Probe]) -> list[str]:
    """Each answer once for as long as it stands, as in "32–96: 18"."""
    labels = []
    for _, group in groupby(probes, lambda probe: probe.answer):
        first, *rest = group
        positions = f"{first.position:,}–{rest[-1].position:,}" if rest else f"{first.position:,}"
        labels.append(f"{positions}: {_answer(first)}")
    return labels


def with_probes(spans: list[Span], probes: list[Probe], token_bytes: list[bytes]) -> list[Span]:
    """The spans of a whole output, with one of the kind "probe" at each probe's position."""
    waiting = [(len(to_text(b"".join(token_bytes[: probe.position]))), probe) for probe in reversed(probes)]
    marked: list[Span] = []
    start = 0
    for kind, text in spans:
        while waiting and waiting[-1][0] <= start + len(text):
            offset, probe = waiting.pop()
            marked += [Span(kind, text[: offset - start]), Span("probe", _badge(probe))]
            text, start = text[offset - start :], offset
        marked.append(Span(kind, text))
        start += len(text)
    return [span for span in marked if span.text]


def _answer(probe: Probe) -> str:
    return "no answer" if probe.answer is None else one_line(probe.answer, 40)


def _badge(probe: Probe) -> str:
    label = f"{probe.position:,}: {_answer(probe)}"
    if probe.answer is None or math.isnan(probe.confidence):
        return label
    # Rounded down, so that a probe never seems to reach a threshold that it missed.
    return f"{label} ({math.floor(1000 * probe.confidence) / 10:g}%)"
