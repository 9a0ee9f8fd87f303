"""`sweep`, `import_traces` and `load_run`: from a user's arguments to a run."""

import dataclasses
import inspect
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

from thinklab.budgets.checks import known_fields, optional_count, whole_number
from thinklab.budgets.request import DEFAULT_MAX_TOKENS, Sampling, parse_request
from thinklab.budgets.rules import Rule
from thinklab.chat.continuation import Continuer
from thinklab.datasets.loading import load_dataset
from thinklab.datasets.problems import KINDS, Dataset, check_kind, check_prompt
from thinklab.engine.loading import load_model
from thinklab.engine.model import Model
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.pool import Grader, GradingPool
from thinklab.logs import entries, fitting, grouping, importing
from thinklab.logs.trunks import Logs
from thinklab.run import Run
from thinklab.runs.manifest import is_run_folder
from thinklab.sweeps.estimate import Estimate
from thinklab.sweeps.execute import Producer, Sweep
from thinklab.sweeps.plan import Grid, Plan, default_thinking, doublings
from thinklab.sweeps.sources import direct, forks
from thinklab.sweeps.sources.ray.fleet import Fleet

Budgets = Iterable[int | None] | int | None
Folder = str | os.PathLike[str]


def sweep(
    model: Continuer | Folder | Mapping[str, Any],
    data: Any,
    *,
    thinking: Budgets | Literal["auto"] = "auto",
    response: Budgets = None,
    rules: Iterable[str | Rule] | str | Rule | None = None,
    samples: int | None = None,
    seed: int = 0,
    out: Folder | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    max_tokens: int | None = None,
    system: str | None = None,
    prompt: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    grader: Grader = None,
    workers: int | None = None,
    progress: bool = True,
    dry_run: bool = False,
) -> Run | Estimate:
    """Measures accuracy in every cell of rules x thinking budgets x response budgets, where None is unlimited.

    `model` and `data` are loaded objects, or what `load_model` and `load_dataset` take; `model` may also be a dict of
    `load_model`'s arguments. `rules` defaults to `operator`, or to the rule of a server that offers chat alone.
    Sampling defaults to the model's own, `samples` to 1, `max_tokens` to 32,768 or the
    context left, and `prompt` (in which only `{question}` is replaced) to the dataset's. `grader` is a kind or a
    function `(reply, answer)`; by default each problem's kind decides.

    Where `data` is a run from `import_traces`, or its folder, the logged outputs are the trunks and only forks are
    generated. `samples`, `system` and `prompt` then default to the log's.

    `workers` generates on that many Ray workers, each with its own copy of the model and its own GPU if there are any.

    The run is saved in `out` as it goes; by default that is a folder under `results/` named after the settings. The
    same call resumes it, and one with more budgets, rules, samples or problems generates only what is new.
    `dry_run=True` generates nothing, and returns bounds on the tokens and memory.
    """
    budgets = None if _is_auto(thinking) else thinking, response
    grid = Grid.checked("operator" if rules is None else rules, *budgets, 1 if samples is None else samples)
    seed, workers = whole_number("seed", seed, -(2**63)), optional_count("workers", workers, 1)
    if system is not None and not isinstance(system, str):
        raise InputError(f"system must be a text, not {system!r}", "system")
    if prompt is not None:
        check_prompt(prompt)
    imported = data if isinstance(data, Run) else Run(data) if is_run_folder(data) else None
    if imported:
        data = fitting.logged_problems(imported)
        grid = dataclasses.replace(grid, samples=fitting.logged_samples(imported, samples))
        system = imported.settings["system"] if system is None else system
        grader = _grader_of(imported) if grader is None else grader
    data = data if isinstance(data, Dataset) else load_dataset(data)

    with GradingPool(grader) as pool, _opened(model, workers) as source:
        fields = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "max_tokens": max_tokens}
        request = parse_request(fields | {"chat_template_kwargs": chat_template_kwargs}, source.chat.sampling)
        if request.rule.kind == "off":
            message = "a sweep turns thinking off with rules=['off'], not with enable_thinking"
            raise InputError(message, "enable_thinking")
        chat_only = getattr(source, "chat_only", False)
        if rules is None:
            grid = dataclasses.replace(grid, rules=(Rule(getattr(source, "default_rule", "operator")),))
        if imported and chat_only:
            raise InputError("a server that offers chat alone cannot continue logged traces", "data")
        logs = fitting.fit_logs(imported, data, source, request, pool.name) if imported else None
        max_tokens = request.max_tokens or DEFAULT_MAX_TOKENS
        room = min(max_tokens, source.chat.context)
        if _is_auto(thinking) and any(rule.kind != "off" for rule in grid.rules):
            thinking = [0, *doublings(min(logs.longest, room), 8), None] if logs else default_thinking(room)
            grid = Grid.checked(grid.rules, thinking, grid.response, grid.samples)
        plan = Plan(grid, request.sampling, seed, max_tokens, system, prompt or data.prompt, request.template_arguments)
        _warn_of_waste(plan, room, logs)

        producer: Producer = source.generate if isinstance(source, Fleet) else forks.generate
        if chat_only:
            direct.check(source, plan)
            producer = direct.generate
        checked = Sweep(source, data, plan, pool, _folder(out), logs)
        if dry_run:
            return checked.estimate()
        order = checked.run(progress=progress, producer=producer)
    return Run(checked.folder, order)


def import_traces(
    path: Any,
    *,
    tokenizer: Continuer | Folder,
    thinking: Budgets | Literal["auto"] = "auto",
    response: Budgets | Literal["auto"] = "auto",
    out: Folder | None = None,
    model: str | None = None,
    data: Any = None,
    kind: str | None = None,
    grader: Grader = None,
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
    """Makes a run of outputs that were generated elsewhere, with no model: a file, several, or their rows.

    The cells are the `truncate` rule's, over `thinking` and `response` budgets that by default suit the logged
    lengths. The unlimited cell is always there, and is the output as logged. `tokenizer` is "demo", a folder, a hub id
    (at `revision`) or a loaded model. `model` picks one model's outputs from a log that has several. `data` gives the
    problems where the log lacks golds or questions. `max_tokens` is the limit that the outputs were generated under,
    for a log that does not say which were cut. `question`, `answer`, `id`, `output` and `reasoning` name columns.
    """
    asked = Grid.checked(
        "truncate", None if _is_auto(thinking) else thinking, None if _is_auto(response) else response, 1
    )
    max_tokens = optional_count("max_tokens", max_tokens, 1)
    if kind is not None:
        check_kind(kind)
    if data is not None and answer is not None:
        raise InputError("give the golds with data= or with answer=, not both", "answer")
    with GradingPool(grader) as pool:
        name, rows = entries.read_entries(path, entries.Columns(question, answer, id, output, reasoning), encoding)
        rows = grouping.usable(rows, model)
        problems = None if data is None else load_dataset(data, kind=kind)
        chat = importing.open_tokenizer(tokenizer, revision, think_start, think_end)
        grouped = grouping.group(rows, chat, problems, kind)
        logs = importing.make_logs(name, grouped, chat, max_tokens, pool.name)
        thinking = [0, *doublings(logs.longest, 8)] if _is_auto(thinking) else asked.thinking
        response = doublings(logs.longest_reply, 3) if _is_auto(response) else asked.response
        grid = Grid.checked("truncate", {*thinking, None}, {*response, None}, max(logs.counts.values()))
        plan = Plan(grid, Sampling(), 0, logs.longest, grouped.system, grouped.prompt)
        checked = Sweep(importing.LoggedModel.of(logs), logs.data, plan, pool, _folder(out), logs)
        order = checked.run(progress=progress, producer=logs.replay)
    return Run(checked.folder, order)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run folder, with all that any call has stored in it. A partial one opens too, with a warning."""
    run = Run(path)
    if not run.complete:
        message = f"the run in {path} is partial: the call that started it completes it"
        warnings.warn(message, ThinklabWarning, stacklevel=2)
    return run


def _is_auto(budgets: Any) -> bool:
    return isinstance(budgets, str) and budgets == "auto"


def _folder(out: Folder | None) -> Path | None:
    return None if out is None else Path(out).expanduser()


def _grader_of(imported: Run) -> str | None:
    name: str = imported.settings["grader"]
    if name not in ("auto", *KINDS):
        raise InputError(f"the traces were graded by {name}: give that function, or a kind, as grader=", "grader")
    return name if name in KINDS else None


def _opened(model: Any, workers: int | None) -> AbstractContextManager[Continuer]:
    is_url = isinstance(model, str) and model.startswith(("http://", "https://"))
    if isinstance(model, str | os.PathLike) and not is_url:
        model = {"source": model}
    if isinstance(model, Mapping):
        model = {"source": None, **known_fields("model", model, inspect.signature(load_model).parameters)}
    elif not is_url and not isinstance(model, Continuer):
        raise InputError(f"model must come from load_model or connect, or be a model's name, not {model!r}", "model")
    if workers is not None:
        if not isinstance(model, Model | Mapping):
            raise InputError("workers= is for local models: a server takes concurrency= in connect", "workers")
        return Fleet(model, workers)
    if is_url:
        from thinklab.remote.connection import connect

        return nullcontext(connect(model))
    return nullcontext(load_model(**model) if isinstance(model, Mapping) else model)


def _warn_of_waste(plan: Plan, room: int, logs: Logs | None) -> None:
    if beyond := [budget for budget in plan.grid.thinking if budget is not None and budget > room]:
        message = (
            f"the thinking budgets {beyond} are above the {room:,} tokens that an output may have, and are clipped"
        )
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    if logs and (longer := sum(len(trunk.tokens) > room for trunk in logs)):
        message = f"{longer:,} logged traces are longer than the {room:,} tokens that an output may have, and are cut"
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    if not logs and plan.grid.samples > 1 and (plan.sampling.temperature == 0 or plan.sampling.top_k == 1):
        message = f"sampling is greedy, so all {plan.grid.samples} samples are the same: set a temperature"
        warnings.warn(message, ThinklabWarning, stacklevel=3)
