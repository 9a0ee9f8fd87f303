"""One row of a run, ready to show: its problem, and its output with the cut, the injection and the response marked."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd

from thinklab.analysis.cells import budget_label
from thinklab.analysis.scores import Scores
from thinklab.analysis.text import counted
from thinklab.core.cell import Cell
from thinklab.core.completion import Completion, Span
from thinklab.core.kinds import TOOLS
from thinklab.core.messages import Message
from thinklab.core.problem import Problem
from thinklab.core.responses import FAILED, FILTERED
from thinklab.core.tools import ToolCall
from thinklab.data.dataset import prompt_messages
from thinklab.errors import ThinklabError
from thinklab.grading.metrics import METRICS
from thinklab.grading.tools import gold_calls
from thinklab.runs.index import reference_of
from thinklab.runs.reader import RunFolder
from thinklab.runs.settings import RunSettings
from thinklab.runs.shards import DamagedShard, UnreadableShard
from thinklab.views.explorer.probes import probe_answers, probes_along, with_probes

SIGNS = {"right": "✓", "partial credit": "◐", "wrong": "✗", "no answer": "∅", "ungraded": "?"}  # by verdict
_STOPS = {  # by finish reason
    "length": "ran into max_tokens",
    FILTERED: "stopped by a content filter",
    FAILED: "the service gave no output",
}
_THINKING_ENDS = {
    "natural": "the thinking ended by itself",
    "eos": "the model stopped inside its thinking",
    "unfinished": "the thinking never closed",
}


class ShownProblem(NamedTuple):
    problem: Problem
    sample: int
    turns: list[tuple[str, str]]  # each with its role; empty for a plain question
    reference: str | None  # in a run of agreement, the response that the sample is compared with
    reference_sample: int
    columns: dict[str, Any]  # of the dataset or the log

    @property
    def expected(self) -> str:
        return shown_answer(self.problem.answer, self.problem)

    @property
    def tools(self) -> list[str]:
        return [json.dumps(tool["function"], ensure_ascii=False) for tool in self.problem.tools]


class ShownOutput(NamedTuple):
    verdict: str
    predicted: str | None
    facts: list[str]
    spans: list[Span]  # with a completion's kinds, and also "leak", "cut" and "probe"
    probes: list[str]
    calls: bool = False  # it calls tools, so its answer may be long


def shown_answer(answer: str, problem: Problem) -> str:
    """A gold or a predicted answer."""
    return _shown_calls(answer) if problem.kind == TOOLS or problem.tools else answer


def _shown_calls(text: str) -> str:
    """Calls in JSON as a programmer writes them. Any other text stays as it is."""
    with suppress(ValueError):
        return "; ".join(sorted(map(_shown_call, gold_calls(text)))) or "no call"
    return text


def _shown_call(call: ToolCall) -> str:
    arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in sorted(call.arguments.items()))
    return f"{call.name}({', '.join(arguments)})"


def sent_messages(problem: Problem, settings: RunSettings) -> list[Message]:
    return prompt_messages(problem, settings.system, settings.prompt, settings.shots)


def has_turns(problem: Problem, settings: RunSettings) -> bool:
    """Whether the model saw more than the question and a system prompt that all problems share."""
    return problem.is_conversation or bool(settings.shots)


def _shown_turns(problem: Problem, settings: RunSettings, most: int = 40) -> list[tuple[str, str]]:
    """What the model was sent. A long conversation keeps its first turn and its last ones."""
    turns = []
    for message in sent_messages(problem, settings):
        calls = [_shown_calls(json.dumps(call, ensure_ascii=False)) for call in message.get("tool_calls", ())]
        turns.append((message["role"], "\n".join(filter(None, [message["content"], *calls]))))
    if len(turns) <= most:
        return turns
    return [turns[0], ("…", f"{len(turns) - most + 1:,} turns are left out"), *turns[1 - most :]]


def read_problem(run: RunFolder, position: int, columns: Sequence[str], cell: Cell | None = None) -> ShownProblem:
    """The problem of a row of `run.samples`, with the prompt of `cell` if its rule changes the prompt."""
    problem_id, sample = run.samples["problem_id"].iloc[position], int(run.samples["sample"].iloc[position])
    problem, settings = run.problems[problem_id], run.recorded
    texts = run.rules[cell.rule].with_setting(cell.setting).texts(cell.thinking_budget) if cell else {}
    turns = _shown_turns(problem, settings.updated(**texts)) if texts or has_turns(problem, settings) else []
    values = {name: run.samples[name].iloc[position] for name in columns}
    values = {name: value for name, value in values.items() if pd.isna(value) is not True}
    return ShownProblem(problem, sample, turns, _reference(run, problem_id, sample), reference_of(sample), values)


def _reference(run: RunFolder, problem_id: str, sample: int) -> str | None:
    if not METRICS[run.recorded.metric].needs_references:
        return None
    response = run.references.of(problem_id, sample)
    if response is None:
        return "(not generated yet)"
    return "(cut short)" if response.truncated else response.text.strip()


def verdict_of(row: Any) -> str:
    if not row.graded:
        return "ungraded"
    if row.correct:
        return "right"
    if row.score > 0:
        return "partial credit"
    return "no answer" if pd.isna(row.predicted) else "wrong"


def cell_at(scores: Scores, position: int) -> Cell:
    return scores.cells[scores.group[position]]


def chip_label(scores: Scores, cell: Cell) -> str:
    """What tells a cell from the others of its rule and response budget."""
    if cell.setting is not None and cell.thinking_budget is not None:
        return f"{cell.setting}, thinking {budget_label(cell.thinking_budget)}"
    rule = scores.rule(cell.rule)
    return rule.describe(cell).tick if rule.thinks else "off"


def read_output(run: RunFolder, scores: Scores, position: int, row: Any, *, probed: bool = False) -> ShownOutput:
    """The output of `row`, which lies at `position` in the samples. If `probed`, with the probes along it."""
    cell, sample = cell_at(scores, position), int(row.sample)
    rule = run.rules[cell.rule]
    try:
        completion = run.completion(
            row.problem_id, sample, cell.thinking_budget, cell.response_budget, cell.rule, cell.setting
        )
    except (DamagedShard, UnreadableShard):
        raise ThinklabError(f"The folder of the run {run.name!r} has moved or lost files. Open it again.") from None

    spans, record = _with_leak(completion), run.record(row.problem_id, sample)
    probes = probes_along(run, record, cell) if probed else []
    if probes:
        spans = with_probes(spans, probes, record.path(record.rows[cell].branch)[1])

    budget = cell.size[0]
    if completion.thinking_end == "budget":
        if rule.probing and completion.thinking_tokens < budget:
            cut = f"early exit at {counted(completion.thinking_tokens, 'token')}"
        else:
            cut = f"cut at thinking budget {budget_label(cell.thinking_budget)}"
        spans.insert(_cut_place(spans), Span("cut", cut))
    if scores.truncated[position]:
        spans.append(Span("cut", f"cut at {counted(completion.total_tokens, 'token')}"))
    elif completion.finish_reason == "response_budget":
        spans.append(Span("cut", f"cut at response budget {budget_label(cell.response_budget)}"))
    elif completion.finish_reason in _STOPS:
        spans.append(Span("cut", _STOPS[completion.finish_reason]))

    facts = _facts(completion)
    if 0 < row.score < 1:
        facts.insert(0, f"score {row.score:.3g}")
    if rule.prompt_only and completion.thinking_tokens > budget:
        facts.append("it thought past the stated budget")
    predicted = None if pd.isna(row.predicted) else shown_answer(row.predicted, run.problems[row.problem_id])
    return ShownOutput(verdict_of(row), predicted, facts, spans, probe_answers(probes), bool(completion.tool_calls))


def _facts(completion: Completion) -> list[str]:
    facts = [f"{completion.thinking_tokens:,} thinking + {completion.response_tokens:,} response tokens"]
    if completion.probe_tokens:
        facts.append(counted(completion.probe_tokens, "probe token"))
    if completion.thinking_end in _THINKING_ENDS:
        facts.append(_THINKING_ENDS[completion.thinking_end])
    remarks = {
        "the forced close derailed it": completion.derailed,
        "it ended in a loop": completion.looped,
        "it went on thinking in the response": completion.leaked,
        "it opened a second thinking block": completion.reopened,
    }
    return facts + [remark for remark, holds in remarks.items() if holds]


def _with_leak(completion: Completion) -> list[Span]:
    """Splits a response in which the model went on thinking: only what follows its last closing marker is graded."""
    spans = list(completion.spans)
    if completion.leaked and spans and spans[-1].kind == "reply" and completion.reply in spans[-1].text:
        text = spans.pop().text
        start = text.rindex(completion.reply)
        spans += [Span("leak", text[:start]), Span("reply", completion.reply)]
        if closing := text[start + len(completion.reply) :]:  # of a wrapper, such as </answer>
            spans.append(Span("marker", closing))
    return spans


def _cut_place(spans: list[Span]) -> int:
    """Before the last injection, since `wait` makes earlier ones. With none, as from a chat server, after thinking."""
    injections = [index for index, span in enumerate(spans) if span.kind == "injected"]
    if injections:
        return injections[-1]
    return max((index + 1 for index, span in enumerate(spans) if span.kind == "thinking"), default=0)
