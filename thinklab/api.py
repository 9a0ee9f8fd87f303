"""`sweep`, `import_traces` and `load_run`: from a user's arguments to a run."""

import inspect
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import date
from typing import Any, Literal

from thinklab.analysis.decisions.stopping import cells_to_go_on
from thinklab.core.checks import boolean, known_fields, optional_count
from thinklab.core.kinds import OPEN
from thinklab.data.dataset import Dataset
from thinklab.data.load import is_inspect_task, load_dataset
from thinklab.engine.loading import load_model
from thinklab.engine.model import Model
from thinklab.errors import InputError, brief_interrupts
from thinklab.grading.pool import GraderChoice, GradingPool
from thinklab.models.base import Continuer, LanguageModel
from thinklab.notes import Note, warn
from thinklab.rules.base import Rule
from thinklab.run import Run
from thinklab.runs.manifest import is_run_folder
from thinklab.sweeps.estimate import Estimate, estimate
from thinklab.sweeps.execute import execute, stop_files
from thinklab.sweeps.logged.forking import ImportedRun
from thinklab.sweeps.logged.importing import import_log
from thinklab.sweeps.prepare import Sweep, prepare_import, prepare_sweep
from thinklab.sweeps.progress import in_notebook
from thinklab.sweeps.sources.base import Source
from thinklab.sweeps.sources.direct import Direct
from thinklab.sweeps.sources.fleet import Fleet
from thinklab.sweeps.sources.forks import Forks
from thinklab.sweeps.spec import GridSpec, sweep_spec

Budgets = Iterable[int | None] | int | None
Folder = str | os.PathLike[str]


@brief_interrupts()
def sweep(
    model: LanguageModel | Folder | Mapping[str, Any],
    data: Any,
    *,
    thinking: Budgets | Literal["auto"] = "auto",
    response: Budgets = None,
    rules: Iterable[str | Rule] | str | Rule | None = None,
    samples: int | None = None,
    until: float | None = None,
    seed: int = 0,
    out: Folder | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float = 0.0,
    presence_penalty: float = 0.0,
    repetition_penalty: float = 1.0,
    logprobs: bool = False,
    max_tokens: int | None = None,
    system: str | None = None,
    prompt: str | None = None,
    shots: Any = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    template_date: date | str | None = None,
    grader: GraderChoice = None,
    grader_timeout: float | None = None,
    grader_concurrency: int | None = None,
    workers: int | None = None,
    direct: bool = False,
    progress: bool = True,
    dry_run: bool = False,
) -> Run | Estimate:
    """Measures accuracy in every cell of rules x thinking budgets x response budgets.

    The run is saved as it goes. The same call resumes it, and grades any rows that are ungraded. A call with more
    budgets, rules, samples or problems generates only what is new.

    Args:
        model: A model or a connection, a name or URL to load one from, or a dict of `load_model`'s arguments.
        data: A dataset, or anything that `load_dataset` takes. With a run from `import_traces`, its logged outputs are
            the trunks, and `samples`, `system` and `prompt` default to the log's. An Inspect task's scorer, epochs,
            sampling and `max_tokens` replace the defaults here.
        thinking: The thinking budgets, where None is unlimited. The default is 0, powers of two and unlimited.
        response: The response budgets, where None is unlimited, as by default.
        rules: The rules to compare: names, `Rule`, `Hint`, `Bias`, `EarlyExit`, `Effort` or `Prompted`. The default is
            "operator", or a server's own rule.
        samples: How many samples to draw of each problem. The default is 1.
        until: Go through the problems in rounds, and stop once it is clear which cell is the cheapest to lose at most
            this much accuracy: 0.02 is two points. Cells that are settled are no longer generated. `samples` is then
            the most to draw, and a second is drawn only if the problems run out.
        seed: The seed from which each sample's own is derived.
        out: The run folder. The default lies under `results/`, and is the same for the same model, server, data and
            settings.
        temperature: The sampling temperature, where 0 is greedy. The default is the model's own.
        top_p: Sample from the likeliest tokens that add up to this probability. The default is the model's own.
        top_k: Sample from this many of the likeliest tokens. The default is the model's own.
        min_p: Leave out each token that is less than this many times as likely as the likeliest.
        presence_penalty: Take this from the logit of each token that the output already holds.
        repetition_penalty: Divide by this the logit of each token that the prompt or the output holds. A negative
            logit is multiplied.
        logprobs: Store each token's log-probability and entropy, for `run.completion` and `run.plot("confidence")`.
        max_tokens: The limit on a whole output. The default is 32,768, or what is left of the context.
        system: A system message. It takes the place of a conversation's own.
        prompt: A text in which `{question}` is replaced. The default is the dataset's.
        shots: Few-shot examples, which go before each problem as earlier turns: (question, answer) pairs, messages, or
            anything that `load_dataset` takes. A number takes that many of the first problems, which are not swept.
        chat_template_kwargs: Arguments for the chat template.
        template_date: The day that the chat template prints, if it prints one, such as "2026-12-24". The default is
            the day on which the run began.
        grader: "math", "choice", "exact", "json", "tools", "agreement", a `Judge`, or a function `(reply, answer)`,
            which gets the `problem` too if it names one. On the command line, give it as `module:function`. By default
            each problem's kind decides. A function may give partial credit, as a score from 0 to 1.
        grader_timeout: The seconds that grading one response may take. The default is 10 for a function, and 5 of
            processor time for a comparison by computer algebra. A response that takes longer is left ungraded.
        grader_concurrency: How many responses may be graded at once. By default a function's calls never overlap, and
            2 comparisons do.
        workers: Generate on this many Ray workers, each with a copy of the model, and with a GPU if there are any.
        direct: Generate each cell as a request of its own, in place of forking one trunk. It is much slower, and is
            there to check the forks.
        progress: Show a progress bar and, in a notebook, the chart so far.
        dry_run: Generate nothing, and give upper bounds on the tokens and the memory. Once the folder holds some rows,
            it also gives `expected_tokens` and `expected_seconds`.

    Example:
        run = tl.sweep(model, data, thinking=[0, 32, None], response=[16, None], samples=2)
        print(run.summary())
    """
    request_fields = {
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "repetition_penalty": repetition_penalty,
        "logprobs": logprobs,
        "max_tokens": max_tokens,
        "chat_template_kwargs": chat_template_kwargs,
    }
    grid = GridSpec.checked(rules, thinking, response, samples)
    workers, direct = optional_count("workers", workers, 1), boolean("direct", direct)
    if isinstance(data, Run) or is_run_folder(data):
        data = ImportedRun(data if isinstance(data, Run) else Run(data))
        grader = data.grader() if grader is None else grader
    elif is_inspect_task(data):
        data = load_dataset(data)
    pool = GradingPool(_own_grader(data) if grader is None else grader, grader_timeout, grader_concurrency)
    spec = sweep_spec(grid, data, pool.grader, system, prompt, shots, seed, template_date, request_fields, until)

    with pool, _open_source(model, workers, direct) as source:
        prepared = prepare_sweep(spec, source, pool, out)
        if dry_run:
            return estimate(prepared)
        _execute(prepared, progress)
    return Run(prepared.folder, prepared.order)


@brief_interrupts()
def import_traces(
    path: Any,
    *,
    tokenizer: LanguageModel | Folder,
    thinking: Budgets | Literal["auto"] = "auto",
    response: Budgets | Literal["auto"] = "auto",
    out: Folder | None = None,
    model: str | None = None,
    data: Any = None,
    kind: str | None = None,
    grader: GraderChoice = None,
    grader_timeout: float | None = None,
    grader_concurrency: int | None = None,
    max_tokens: int | None = None,
    question: str | None = None,
    answer: str | None = None,
    id: str | None = None,
    output: str | None = None,
    reasoning: str | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    think_start: str | None = None,
    think_end: str | None = None,
    progress: bool = True,
) -> Run:
    """Makes a run of outputs that were generated elsewhere. It needs no model, so its rule is "truncate".

    Args:
        path: A log file, a list of them, or their rows.
        tokenizer: "demo", a folder, a hub id or a loaded model. No weights are needed.
        thinking: Where to cut the outputs. The default suits their lengths. Unlimited is always added.
        response: The response budgets. The default suits the logged lengths. Unlimited is always added.
        out: The run folder. The default lies under `results/`.
        model: The one model to take, where the log has several. "all" pools their outputs as samples.
        data: The problems, where the log lacks golds or questions: anything that `load_dataset` takes.
        kind: The kind of the problems: "math", "choice", "exact", "json", or "open" if they have no golds.
        grader: A grader, as in `sweep`. "agreement" needs a log with several samples of a problem.
        grader_timeout: The seconds that grading one response may take, as in `sweep`.
        grader_concurrency: How many responses may be graded at once, as in `sweep`.
        max_tokens: The limit that the outputs were generated under, for a log that does not say which were cut.
        question: The column of the questions.
        answer: The column of the gold answers.
        id: The column of the problems' ids.
        output: The column of the outputs.
        reasoning: The column of the thinking, where it is apart from the response.
        encoding: The file's encoding, if it is not UTF-8.
        revision: A branch, tag or commit of the tokenizer on the hub.
        think_start: The marker that opens the thinking in the log.
        think_end: The marker that closes it.
        progress: Show a progress bar.

    Example:
        log = [{"question": "1 + 1?", "answer": "2", "output": "<think>One and one.</think>It is 2."}]
        traces = tl.import_traces(log, tokenizer="demo")
    """
    grid = GridSpec.checked("truncate", thinking, response, None)
    if is_inspect_task(data):
        data = load_dataset(data)
    if grader is None and kind in (None, OPEN):
        grader = _own_grader(data)
    with GradingPool(grader, grader_timeout, grader_concurrency) as pool:
        logs = import_log(
            path,
            tokenizer=tokenizer,
            grader=pool.name,
            model=model,
            data=data,
            kind=kind,
            max_tokens=max_tokens,
            question=question,
            answer=answer,
            id=id,
            output=output,
            reasoning=reasoning,
            encoding=encoding,
            revision=revision,
            think_start=think_start,
            think_end=think_end,
        )
        if isinstance(data, Dataset) and data.task:
            logs.data.task = data.task
            pool.grader.check(logs.data)
        prepared = prepare_import(grid, logs, pool, out)
        _execute(prepared, progress)
    return Run(prepared.folder, prepared.order)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run folder, with all that any call has stored in it. A partial one opens too, with a warning.

    Args:
        path: The run folder.

    Example:
        tl.load_run(run.path).summary()
    """
    run = Run(path)
    remedy = "the call that started it completes it"
    if run.partial:
        if stops := stop_files(run.path):
            remedy = f"a sweep was stopped for the reason in {stops[0].name}, and the same call is refused"
        warn(Note("partial_run", f"the run in {path} is partial:", remedy))
    elif run.ungraded:
        warn(Note("ungraded_rows", f"the run in {path} has ungraded rows ({run.ungraded:,}):", remedy))
    return run


def _execute(prepared: Sweep, progress: bool) -> None:
    if not (progress and in_notebook()):
        return execute(prepared, cells_to_go_on, progress=progress)
    from thinklab.views.live import LiveChart

    with LiveChart(prepared) as view:
        return execute(prepared, cells_to_go_on, progress=True, view=view)


def _own_grader(data: Any) -> GraderChoice:
    """An Inspect task's scorer, unless its problems were given a kind to be graded by."""
    return data.grader if isinstance(data, Dataset) and all(problem.kind == OPEN for problem in data) else None


def _open_source(model: Any, workers: int | None, direct: bool) -> AbstractContextManager[Source]:
    is_url = isinstance(model, str) and model.startswith(("http://", "https://"))
    if isinstance(model, str | os.PathLike) and not is_url:
        model = {"source": model}
    if isinstance(model, Mapping):
        model = {"source": None, **known_fields("model", model, inspect.signature(load_model).parameters)}
    elif hasattr(model, "named_modules"):
        message = "a transformers model needs its tokenizer: give tl.load_model(model, tokenizer=tokenizer)"
        raise InputError(message, "model")
    elif not is_url and not isinstance(model, LanguageModel):
        raise InputError(
            f"model must come from load_model or connect, or be a model's name, not {model!r:.40}", "model"
        )

    if workers is not None:
        if not isinstance(model, Model | Mapping):
            raise InputError("workers= is for local models: a server takes concurrency= in connect", "workers")
        return Fleet(model, workers, Direct if direct else Forks)
    if is_url:
        from thinklab.remote.connect import connect  # here, so that opening a run loads no HTTP client

        model = connect(model)
    elif isinstance(model, Mapping):
        model = load_model(**model)
    return nullcontext(Forks(model) if isinstance(model, Continuer) and not direct else Direct(model))
