"""An early exit's probes, placed along an output."""

from __future__ import annotations

import math
from itertools import groupby

from thinklab.budgets.completion import Span, to_text
from thinklab.budgets.early_exit import Probe
from thinklab.grading.probes import Question
from thinklab.runs.cells import Cell
from thinklab.runs.record import Record
from thinklab.runs.results import Results
from thinklab.views.markup import one_line

_TRUNK = -1  # the parent of the trunk that is probed


def probes_along(run: Results, record: Record, cell: Cell) -> list[Probe]:
    """Those within the cell's thinking: an early exit's own, or for another rule those of the run's first."""
    rule = run.rules[cell.rule].early_exit or next((r.early_exit for r in run.rules.values() if r.early_exit), None)
    row = record.rows[cell]
    branch, shared = record.branches[row.branch], row.outcome.thinking_tokens
    while branch.parent >= 0:
        branch, shared = record.branches[branch.parent], min(shared, branch.at)
    if rule is None or branch.parent != _TRUNK:
        return []
    settings = run.recorded
    question = Question.of(rule, settings.model.format, settings.probed_kind or run.problems[record.key[0]].kind)
    if run.rules[cell.rule].early_exit and cell.thinking_budget is not None:
        shared = min(shared, cell.thinking_budget - 1)  # it takes no probe at its budget
    return list(filter(None, (record.probe(question, at) for at in range(rule.every, shared + 1, rule.every))))


def _answer(probe: Probe) -> str:
    return "no answer" if probe.answer is None else one_line(probe.answer, 40)


def probe_label(probe: Probe) -> str:
    # Rounded down, so that a probe never seems to reach a threshold that it missed.
    sure = "" if math.isnan(probe.confidence) else f" ({math.floor(1000 * probe.confidence) / 10:g}%)"
    return _answer(probe) + sure * (probe.answer is not None)


def probe_line(probes: list[Probe]) -> list[str]:
    """The answers in order, each once for as long as it stands."""
    labels = []
    for _, alike in groupby(probes, lambda probe: probe.answer):
        first, *rest = alike
        places = f"{first.position:,}" + (f"–{rest[-1].position:,}" if rest else "")
        labels.append(f"{places}: {_answer(first)}")
    return labels


def with_probes(spans: list[Span], probes: list[Probe], pieces: list[bytes]) -> list[Span]:
    """The spans of a whole output, whose tokens have these `pieces`, with one of the kind `probe` for each probe."""
    waiting = [(len(to_text(b"".join(pieces[: probe.position]))), probe) for probe in reversed(probes)]
    marked: list[Span] = []
    start = 0
    for kind, text in spans:
        while waiting and waiting[-1][0] <= start + len(text):
            at, probe = waiting.pop()
            marked += Span(kind, text[: at - start]), Span("probe", f"{probe.position:,}: {probe_label(probe)}")
            text, start = text[at - start :], at
        marked.append(Span(kind, text))
        start += len(text)
    return [span for span in marked if span.text]
