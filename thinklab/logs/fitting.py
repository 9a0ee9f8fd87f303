"""Fits the outputs of an imported run to a model, so that its forks can branch from them."""

import warnings

from thinklab.budgets.markers import no_markers_error
from thinklab.budgets.request import Request
from thinklab.chat.prompts import Chat
from thinklab.datasets.problems import Dataset
from thinklab.datasets.tables import key
from thinklab.errors import InputError, ThinklabWarning
from thinklab.logs.problems import NO_QUESTION
from thinklab.logs.trunks import BEFORE, INSIDE, NO_THINKING, Logs, Trunk, as_mention, encode_output
from thinklab.runs.cells import Cell
from thinklab.runs.record import Record
from thinklab.runs.results import Results
from thinklab.runs.settings import ModelSettings

AS_LOGGED = Cell("truncate", None, None)


def logged_problems(run: Results) -> Dataset:
    """The problems of a run that can supply trunks."""
    traces = run.recorded.traces
    if not traces.imported:
        raise InputError(
            f"the run {run.name!r} did not come from import_traces, so it cannot be the data of a sweep. "
            "To add budgets to a sweep, repeat its call with them",
            "data",
        )
    if run.partial:
        raise InputError(f"the run {run.name!r} is partial: repeat the import_traces call to complete it", "data")
    if len(traces.models) > 1:
        raise InputError(
            f"the run {run.name!r} pools the traces of {len(traces.models)} models, and forks come from one. "
            f"Import with model= set to one of: {', '.join(traces.models)}",
            "data",
        )
    if not traces.whole_prompts:
        raise InputError(
            f"some prompts of {run.name!r} differ between a problem's samples or were not kept whole, so forks would "
            "continue another prompt than the log's. Sweep its problems afresh: data=tl.Dataset(run.problems.values())",
            "data",
        )
    if any(problem.question == NO_QUESTION for problem in run.problems.values()):
        raise InputError("forks need the questions, which the log lacks: import it with question= or data=", "data")
    return Dataset(run.problems.values(), traces.name, run.recorded.prompt)


def logged_samples(run: Results, samples: int | None) -> int:
    most = max(run.sample_counts.values())
    if samples is not None and samples > most:
        raise InputError(f"samples={samples} is more than the log has of any problem ({most}): leave it out", "samples")
    return samples or most


def fit_logs(run: Results, data: Dataset, chat: Chat, model: str, request: Request, grader: str) -> Logs:
    traces, logged_model = run.recorded.traces, run.recorded.model
    if chat.markers is None:
        raise no_markers_error("a budget on logged traces")
    logged, ours = (key(name.rpartition("/")[2]) for name in ((traces.models or [""])[0], model))
    if logged not in ours and ours not in logged:
        message = f"the traces are those of {traces.models[0]}, but the forks will be those of {model}"
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    prompt = chat.prompt("?", request)
    opener, closer = chat.markers.start.text if chat.markers.start else "", chat.markers.end.text
    inside, after = chat.markers.format.padding
    after_break = chat.vocabulary.decode(prompt.ids[-1:]).endswith("\n")

    def fit(record: Record) -> Trunk:
        outcome = record.rows[AS_LOGGED].outcome
        pieces = record.branches[0].pieces[: outcome.total_tokens - (outcome.eos_id is not None)]
        text = b"".join(pieces).decode(errors="replace")
        thinking = b"".join(pieces[: outcome.close_at]).decode(errors="ignore")
        if logged_model.closing_marker in thinking:  # it only speaks of the marker there
            text = as_mention(thinking, logged_model.closing_marker) + text[len(thinking) :]
        straight = outcome.close_at == 0 and logged_model.format.header_end and closer == logged_model.closing_marker
        text, opened = _with_markers(text, logged_model, opener, closer)
        start = INSIDE if prompt.state.opened else BEFORE
        if outcome.thinking_end == "off":
            text, start = (closer + after + text, start) if prompt.state.opened else (text, NO_THINKING)
        elif opened and prompt.state.opened:
            text = text.partition(opener)[2] if opener else text
            text = text.removeprefix("\n") if after_break else text
        elif not opened and not prompt.state.opened and not straight:
            text = opener + inside * (not text.startswith("\n")) + text
        tokens = encode_output(chat, text)
        if outcome.eos_id is not None:
            tokens.append(chat.eos[0])
        return Trunk(tokens, start, record.logged or {})

    trunks = {p.id: [fit(run.record(p.id, sample)) for sample in range(run.sample_counts[p.id])] for p in data}
    if max(max(trunk.tokens, default=0) for each in trunks.values() for trunk in each) >= chat.vocabulary_size:
        raise InputError(f"the tokenizer of {model} gives these traces an id that the model lacks")
    return Logs(chat, data, trunks, {"name": traces.name, "models": traces.models}, grader)


def _with_markers(text: str, logged: ModelSettings, opener: str, closer: str) -> tuple[str, bool]:
    """The text with the model's markers in place of the log's, and whether it opens its block itself."""
    start, own = logged.think_start, logged.format
    opened = start is not None and bool(own.opening.search(own.closing.split(text, maxsplit=1)[0]))
    if (start, own.end) == (opener, closer):
        return text, opened
    return own.closing.sub(lambda _: closer, own.opening.sub(lambda _: opener, text) if start else text), opened
