"""One output, marked up for reading: the thinking, the cut, what was injected, and the reply."""

from __future__ import annotations

from typing import Any, NamedTuple

import pandas as pd

from thinklab.analysis.cells import Cell, SampleGrid, budget_label, step_label
from thinklab.analysis.summary import counted
from thinklab.budgets.completion import Completion, Span
from thinklab.budgets.services import FAILED, FILTERED
from thinklab.datasets.problems import Problem
from thinklab.errors import ThinklabError
from thinklab.grading.metrics import METRICS
from thinklab.runs.references import reference_of
from thinklab.runs.results import Results
from thinklab.runs.shards import DamagedShard, UnreadableShard
from thinklab.views.conversations import Turn, shown_turns
from thinklab.views.probes import probe_line, probes_along, with_probes

SIGNS = {"right": "✓", "wrong": "✗", "no answer": "∅", "ungraded": "?"}


class ShownOutput(NamedTuple):
    """`spans` have a completion's kinds, and also `leak`, and our own remarks `cut` and `probe`."""

    verdict: str
    predicted: str | None
    facts: list[str]
    spans: list[Span]
    probes: list[str]  # their answers in order


class ShownProblem(NamedTuple):
    problem: Problem
    sample: int
    turns: list[Turn]  # none for a plain question
    reference: str | None  # what the sample is to agree with, in a run of agreement
    reference_sample: int
    columns: dict[str, Any]  # of the dataset or the log


def read_problem(run: Results, position: int, columns: list[str], cell: Cell | None = None) -> ShownProblem:
    """That of a row of the samples, with the ordinary prompt or with that of `cell`."""
    problem_id, sample = run.samples["problem_id"].iloc[position], int(run.samples["sample"].iloc[position])
    values = {name: run.samples[name].iloc[position] for name in columns}
    problem, settings, reference = run.problems[problem_id], run.recorded, None
    own = run.rules[cell.rule].at(cell.setting).wording(cell.thinking_budget).texts if cell else {}
    if METRICS[settings.metric].needs_references:
        found = run.references.of(problem_id, sample)
        reference = "(not generated yet)" if found is None else "(cut short)" if found.truncated else found.text.strip()
    return ShownProblem(
        problem,
        sample,
        shown_turns(problem, settings.updated(**own), always=bool(own)),
        reference,
        reference_of(sample),
        {name: value for name, value in values.items() if pd.isna(value) is not True},
    )


def verdict_of(row: Any) -> str:
    if not row.graded:
        return "ungraded"
    return "right" if row.correct else "no answer" if pd.isna(row.predicted) else "wrong"


def cell_of(grid: SampleGrid, position: int) -> Cell:
    return grid.cells[grid.group[position]]


def chip_label(grid: SampleGrid, cell: Cell) -> str:
    if cell.setting is not None and cell.thinking_budget is not None:
        return f"{cell.setting}, thinking {budget_label(cell.thinking_budget)}"
    return step_label(cell) if grid.thinks(cell.rule) else "off"


def read_trace(run: Results, grid: SampleGrid, position: int, row: Any, *, probed: bool = False) -> ShownOutput:
    """The trace of `row`, which lies at `position` in the samples. If `probed`, with the probes along it."""
    cell = cell_of(grid, position)
    try:
        completion = run.completion(row.problem_id, int(row.sample), *cell[1:3], cell.rule, cell.setting)
    except (DamagedShard, UnreadableShard):
        raise ThinklabError(f"The folder of the run {run.name!r} has moved or lost files. Open it again.") from None
    spans = _with_leak(completion)
    record = run.record(row.problem_id, int(row.sample))
    if probes := probes_along(run, record, cell) if probed else []:
        spans = with_probes(spans, probes, record.path(record.rows[cell].branch)[1])
    if completion.thinking_end == "budget":
        cut = f"cut at thinking budget {budget_label(cell.thinking_budget)}"
        if grid.exits(cell.rule) and completion.thinking_tokens < cell.size[0]:
            cut = f"early exit at {counted(completion.thinking_tokens, 'token')}"
        spans.insert(_cut_place(spans), Span("cut", cut))
    if grid.truncated[position]:
        spans.append(Span("cut", f"cut at {counted(completion.total_tokens, 'token')}"))
    elif completion.finish_reason == "response_budget":
        spans.append(Span("cut", f"cut at response budget {budget_label(cell.response_budget)}"))
    elif completion.finish_reason == "length":
        spans.append(Span("cut", "ran into max_tokens"))
    elif completion.finish_reason == FILTERED:
        spans.append(Span("cut", "stopped by a content filter"))
    elif completion.finish_reason == FAILED:
        spans.append(Span("cut", "the service gave no output"))
    facts = [f"{completion.thinking_tokens:,} thinking + {completion.response_tokens:,} response tokens"]
    facts += [counted(completion.probe_tokens, "probe token")] * bool(completion.probe_tokens)
    remarks = {
        "the thinking ended by itself": completion.thinking_end == "natural",
        "the model stopped inside its thinking": completion.thinking_end == "eos",
        "the thinking never closed": completion.thinking_end == "unfinished",
        "the forced close derailed it": completion.derailed,
        "it ended in a loop": completion.looped,
        "it went on thinking in the response": completion.leaked,
        "it opened a second thinking block": completion.reopened,
    }
    facts += [remark for remark, holds in remarks.items() if holds]
    if cell.thinking_budget is not None and completion.thinking_tokens > cell.thinking_budget:
        facts += ["it thought past the stated budget"] * grid.mechanisms[cell.rule].rewords
    return ShownOutput(
        verdict_of(row), None if pd.isna(row.predicted) else row.predicted, facts, spans, probe_line(probes)
    )


def _with_leak(completion: Completion) -> list[Span]:
    """Only what follows the last closing marker is graded."""
    spans = list(completion.spans)
    if completion.leaked and spans and spans[-1].kind == "reply" and completion.reply in spans[-1].text:
        text = spans[-1].text
        at = text.rindex(completion.reply)
        closing = text[at + len(completion.reply) :]  # of a wrapper
        spans[-1:] = [
            Span("leak", text[:at]),
            Span("reply", completion.reply),
            *[Span("marker", closing)] * bool(closing),
        ]
    return spans


def _cut_place(spans: list[Span]) -> int:
    """Before the last injection, since `wait` makes earlier ones. A chat server does not say what it injected."""
    kinds = [span.kind for span in spans]
    if "injected" in kinds:
        return len(kinds) - 1 - kinds[::-1].index("injected")
    return max((index + 1 for index, kind in enumerate(kinds) if kind == "thinking"), default=0)
