"""`sweep`, `import_traces` and `load_run`: from a user's arguments to a run."""

import dataclasses
import inspect
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, Literal

from thinklab.budgets.checks import known_fields, optional_count, whole_number
from thinklab.budgets.request import DEFAULT_MAX_TOKENS, Sampling, parse_request
from thinklab.budgets.rules import Rule
from thinklab.chat.continuation import Continuer
from thinklab.chat.model import LanguageModel
from thinklab.datasets.columns import NoGolds
from thinklab.datasets.loading import load_dataset
from thinklab.datasets.problems import Dataset, check_prompt
from thinklab.datasets.shots import take_shots
from thinklab.engine.loading import load_model
from thinklab.engine.model import Model
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.base import Grader
from thinklab.grading.kinds import AUTO, KINDS, check_kind
from thinklab.grading.metrics import AGREEMENT, Metric
from thinklab.grading.pool import GraderChoice, GradingPool
from thinklab.logs import entries, fitting, grouping, importing
from thinklab.logs.trunks import Logs
from thinklab.run import Run
from thinklab.runs.cells import Grid
from thinklab.runs.manifest import is_run_folder
from thinklab.sweeps.estimate import Estimate
from thinklab.sweeps.execute import Sweep
from thinklab.sweeps.plan import Plan, default_thinking, doublings
from thinklab.sweeps.sources.base import Source
from thinklab.sweeps.sources.direct import Direct
from thinklab.sweeps.sources.forks import Forks
from thinklab.sweeps.sources.ray.fleet import Fleet
from thinklab.sweeps.sources.replay import Replay
from thinklab.sweeps.stops import stop_files
from thinklab.sweeps.wording import warn_of_wording

Budgets = Iterable[int | None] | int | None
Folder = str | os.PathLike[str]


def sweep(
    model: LanguageModel | Folder | Mapping[str, Any],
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
            the trunks, and `samples`, `system` and `prompt` default to the log's.
        thinking: The thinking budgets, where None is unlimited. The default is 0, powers of two and unlimited.
        response: The response budgets, where None is unlimited, as by default.
        rules: The rules to compare: names, `Rule`, `Effort` or `Prompted`. The default is "operator", or a server's
            own rule.
        samples: How many samples to draw of each problem. The default is 1.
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
        grader: "math", "choice", "exact", "json", "agreement", a `Judge`, or a function `(reply, answer)`, which gets
            the `problem` too if it names one. On the command line, give it as `module:function`. By default each
            problem's kind decides.
        grader_timeout: The seconds that grading one response may take. The default is 10 for a function, and 5 of
            processor time for a comparison by computer algebra. A response that takes longer is left ungraded.
        grader_concurrency: How many responses may be graded at once. By default a function's calls never overlap, and
            2 comparisons do.
        workers: Generate on this many Ray workers, each with a copy of the model, and with a GPU if there are any.
        direct: Generate each cell as a request of its own, in place of forking one trunk. It is much slower, and is
            there to check the forks.
        progress: Show a progress bar.
        dry_run: Generate nothing, and give upper bounds on the tokens and the memory.

    Example:
        run = tl.sweep(model, data, thinking=[0, 32, None], response=[16, None], samples=2)
        print(run.summary())
    """
    budgets = None if _is_auto(thinking) else thinking, response
    grid = Grid.checked("operator" if rules is None else rules, *budgets, 1 if samples is None else samples)
    seed, workers = whole_number("seed", seed, -(2**63)), optional_count("workers", workers, 1)
    if not isinstance(direct, bool):
        raise InputError(f"direct must be True or False, not {direct!r}", "direct")
    if system is not None and not isinstance(system, str):
        raise InputError(f"system must be a text, not {system!r}", "system")
    if prompt is not None:
        check_prompt(prompt)
    now = None if template_date is None else _midnight(template_date)
    imported = data if isinstance(data, Run) else Run(data) if is_run_folder(data) else None
    if imported:
        if shots is not None:
            raise InputError("shots= cannot apply to logged traces, whose prompts are already given", "shots")
        if logprobs:
            raise InputError("logprobs=True cannot apply to logged traces, whose tokens are already drawn", "logprobs")
        data = fitting.logged_problems(imported)
        grid = dataclasses.replace(grid, samples=fitting.logged_samples(imported, samples))
        system = imported.recorded.system if system is None else system
        grader = _grader_of(imported) if grader is None else grader
    grading = GradingPool(grader, grader_timeout, grader_concurrency)
    data = data if isinstance(data, Dataset) else _loaded(data, grading.grader)
    grading.grader.check(data)  # a slip should not have to wait for a model to load
    prompt = prompt or data.prompt or ("{question}" if grading.grader.free_form and _has_wordy_golds(data) else None)
    turns, data = take_shots(shots, data, prompt)
    _warn_of_replaced_system(system, data)

    with grading as pool, _opened(model, workers, direct) as source:
        fields: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "max_tokens": max_tokens}
        fields |= {"min_p": min_p, "presence_penalty": presence_penalty, "repetition_penalty": repetition_penalty}
        fields |= {"logprobs": logprobs, "chat_template_kwargs": chat_template_kwargs}
        request = parse_request(fields, source.chat.sampling)
        if not request.rule.thinks:
            message = "a sweep turns thinking off with rules=['off'], not with enable_thinking"
            raise InputError(message, "enable_thinking")
        if rules is None:
            grid = dataclasses.replace(grid, rules=(Rule(source.default_rule),))
        if imported and not source.shares_trunks:
            raise InputError("direct=True, or a server that offers chat alone, cannot continue logged traces", "data")
        logs = fitting.fit_logs(imported, data, source.chat, source.name, request, pool.name) if imported else None
        max_tokens = request.max_tokens or DEFAULT_MAX_TOKENS
        room = min(max_tokens, source.chat.context)
        if _is_auto(thinking) and grid.budgeted:
            thinking = [0, *doublings(min(logs.longest, room), 8), None] if logs else default_thinking(room)
            thinking = [budget for budget in thinking if budget is None or budget >= source.least_budget]
            grid = Grid.checked(grid.rules, thinking, grid.response, grid.samples)
        plan = Plan(grid, request.sampling, seed, max_tokens, system, prompt, request.template_arguments, shots=turns)
        kind = pool.name if pool.name in KINDS else None
        plan = dataclasses.replace(plan, now=now, logprobs=request.logprobs, answer_kind=kind)
        _warn_of_waste(plan, room, logs, pool.grader.metric)
        warn_of_wording(plan, data)

        checked = Sweep(source, data, plan, pool, _folder(out), logs)
        if dry_run:
            return checked.estimate()
        order = checked.run(progress=progress)
    return Run(checked.folder, order)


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
    asked = Grid.checked(
        "truncate", None if _is_auto(thinking) else thinking, None if _is_auto(response) else response, 1
    )
    max_tokens = optional_count("max_tokens", max_tokens, 1)
    if kind is not None:
        check_kind(kind)
    if data is not None and answer is not None:
        raise InputError("give the golds with data= or with answer=, not both", "answer")
    with GradingPool(grader, grader_timeout, grader_concurrency) as pool:
        name, rows = entries.read_entries(path, entries.Columns(question, answer, id, output, reasoning), encoding)
        rows = grouping.usable(rows, model)
        problems = None if data is None else load_dataset(data, kind=kind)
        chat = importing.open_tokenizer(tokenizer, revision, think_start, think_end)
        grouped = grouping.group(rows, chat, problems, kind)
        logs = importing.make_logs(name, grouped, chat, max_tokens, pool.name)
        thinking = [0, *doublings(logs.longest, 8)] if _is_auto(thinking) else asked.thinking
        response = doublings(logs.longest_reply, 3) if _is_auto(response) else asked.response
        grid = Grid.checked("truncate", {*thinking, None}, {*response, None}, max(logs.counts.values()))
        plan = Plan(grid, Sampling(), 0, logs.longest, logs.system, logs.data.prompt)
        checked = Sweep(Replay(logs), logs.data, plan, pool, _folder(out), logs)
        order = checked.run(progress=progress)
    return Run(checked.folder, order)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run folder, with all that any call has stored in it. A partial one opens too, with a warning.

    Args:
        path: The run folder.

    Example:
        tl.load_run(run.path).summary()
    """
    run = Run(path)
    if not run.complete:
        state = "is partial" if run.partial else f"has ungraded rows ({run.ungraded:,})"
        advice = "the call that started it completes it"
        if run.partial and (stops := stop_files(run.path)):
            advice = f"a sweep was stopped for the reason in {stops[0].name}, and the same call is refused"
        warnings.warn(f"the run in {path} {state}: {advice}", ThinklabWarning, stacklevel=2)
    return run


def _is_auto(budgets: Any) -> bool:
    return isinstance(budgets, str) and budgets == "auto"


def _midnight(day: date | str) -> datetime:
    try:
        return datetime.combine(datetime.fromisoformat(str(day)), time())
    except ValueError:
        raise InputError(f"template_date must be a date such as '2026-12-24', not {day!r}", "template_date") from None


def _folder(out: Folder | None) -> Path | None:
    return None if out is None else Path(out).expanduser()


def _grader_of(imported: Run) -> str | None:
    name = imported.recorded.grader
    if name not in (AUTO, AGREEMENT.name, *KINDS):
        raise InputError(f"the traces were graded by {name}: give that function, or a kind, as grader=", "grader")
    return None if name == AUTO else name


def _opened(model: Any, workers: int | None, direct: bool) -> AbstractContextManager[Source]:
    is_url = isinstance(model, str) and model.startswith(("http://", "https://"))
    if isinstance(model, str | os.PathLike) and not is_url:
        model = {"source": model}
    if isinstance(model, Mapping):
        model = {"source": None, **known_fields("model", model, inspect.signature(load_model).parameters)}
    elif not is_url and not isinstance(model, LanguageModel):
        message = f"model must come from load_model or connect, or be a model's name, not {model!r:.40}"
        if hasattr(model, "named_modules"):
            message = "a transformers model needs its tokenizer: give tl.load_model(model, tokenizer=tokenizer)"
        raise InputError(message, "model")
    if workers is not None:
        if not isinstance(model, Model | Mapping):
            raise InputError("workers= is for local models: a server takes concurrency= in connect", "workers")
        return Fleet(model, workers, Direct if direct else Forks)
    if is_url:
        from thinklab.remote.connection import connect

        model = connect(model)
    model = load_model(**model) if isinstance(model, Mapping) else model
    return nullcontext(Forks(model) if isinstance(model, Continuer) and not direct else Direct(model))


def _loaded(source: Any, grader: Grader) -> Dataset:
    """A source without golds is open, if the grader can do without them."""
    try:
        return load_dataset(source)
    except NoGolds:
        if not (grader.free_form or grader.metric.needs_references):
            raise
    return load_dataset(source, kind="open")


def _has_wordy_golds(data: Dataset) -> bool:
    """Whether these are taken for maths only because no kind was given, and so are not to be told to box a sentence."""
    return all(p.kind == "math" for p in data) and 2 * sum(not re.search(r"[\d\\]", p.answer) for p in data) > len(data)


def _warn_of_replaced_system(system: str | None, data: Dataset) -> None:
    first_turns = (problem.messages[0] for problem in data) if system is not None else ()
    if count := sum(turn["role"] == "system" and turn["content"] != system for turn in first_turns):
        warnings.warn(f"system= replaces the own system turn of {count:,} problems", ThinklabWarning, stacklevel=3)


def _warn_of_waste(plan: Plan, room: int, logs: Logs | None, metric: Metric) -> None:
    held = {variant.thinking for variant in plan.grid.variants if not variant.rule.mechanism.rewords}
    if beyond := sorted(budget for budget in held if budget is not None and budget > room):
        message = (
            f"the thinking budgets {beyond} are above the {room:,} tokens that an output may have, and are clipped"
        )
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    if logs and (longer := sum(len(trunk.tokens) > room for trunk in logs)):
        message = f"{longer:,} logged traces are longer than the {room:,} tokens that an output may have, and are cut"
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    greedy = not logs and (plan.sampling.temperature == 0 or plan.sampling.top_k == 1)
    if greedy and metric.needs_references:
        message = (
            "sampling is greedy, so each reference is the same as the sample's own unlimited output, and the baseline "
            "agrees with it always: set a temperature, unless you deploy with greedy sampling"
        )
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    elif greedy and plan.grid.samples > 1:
        message = f"sampling is greedy, so all {plan.grid.samples} samples are the same: set a temperature"
        warnings.warn(message, ThinklabWarning, stacklevel=3)
