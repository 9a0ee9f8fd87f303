"""`sweep` and `load_run`: from a user's arguments to a run."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from thinklab.budgets.checks import whole_number
from thinklab.budgets.request import DEFAULT_MAX_TOKENS, parse_request
from thinklab.budgets.rules import Rule
from thinklab.engine.continuation import Continuer
from thinklab.errors import InputError, ThinklabWarning
from thinklab.run import Run
from thinklab.sweeps import per_cell, runner
from thinklab.sweeps.estimate import Estimate
from thinklab.sweeps.execute import Sweep
from thinklab.sweeps.plan import Grid, Plan, default_thinking
from thinklab.tasks.grading_pool import Grader, GradingPool
from thinklab.tasks.loading import load_dataset
from thinklab.tasks.problems import Dataset, check_prompt

Budgets = Iterable[int | None] | int | None


def sweep(
    model: Continuer | str | os.PathLike[str],
    data: Any,
    *,
    thinking: Budgets | Literal["auto"] = "auto",
    response: Budgets = None,
    rules: Iterable[str | Rule] | str | Rule = "operator",
    samples: int = 1,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    max_tokens: int | None = None,
    system: str | None = None,
    prompt: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    grader: Grader = None,
    progress: bool = True,
    dry_run: bool = False,
) -> Run | Estimate:
    """Measures accuracy in every cell of rules x thinking budgets x response budgets, where None is unlimited.

    `model` and `data` are loaded objects, or what `load_model` and `load_dataset` take. Sampling defaults to the
    model's own, `max_tokens` to 32,768 or the context left, and `prompt` (in which only `{question}` is replaced) to
    the dataset's. `grader` is a kind or a function `(reply, answer)`; by default each problem's kind decides.

    The run is saved in `out` as it goes; by default that is a folder under `results/` named after the settings. The
    same call resumes it, and one with more budgets, rules, samples or problems generates only what is new.
    `dry_run=True` generates nothing, and returns bounds on the tokens and memory.
    """
    automatic = isinstance(thinking, str) and thinking == "auto"
    grid = Grid.checked(rules, None if automatic else thinking, response, samples)
    seed = whole_number("seed", seed, -(2**63))
    if system is not None and not isinstance(system, str):
        raise InputError(f"system must be a text, not {system!r}", "system")
    if prompt is not None:
        check_prompt(prompt)
    data = data if isinstance(data, Dataset) else load_dataset(data)
    model = _as_model(model)

    fields = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "max_tokens": max_tokens}
    request = parse_request(fields | {"chat_template_kwargs": chat_template_kwargs}, model.chat.sampling)
    if request.rule.kind == "off":
        raise InputError("a sweep turns thinking off with rules=['off'], not with enable_thinking", "enable_thinking")
    max_tokens = request.max_tokens or DEFAULT_MAX_TOKENS
    room = min(max_tokens, model.chat.context)
    if automatic and any(rule.kind != "off" for rule in grid.rules):
        grid = Grid.checked(grid.rules, default_thinking(room), grid.response, grid.samples)
    plan = Plan(grid, request.sampling, seed, max_tokens, system, prompt or data.prompt, request.template_arguments)
    _warn_of_waste(plan, room)

    chat_only = getattr(model, "chat_only", False)
    if chat_only:
        per_cell.check(model, plan)

    with GradingPool(grader) as pool:
        checked = Sweep(model, data, plan, pool, None if out is None else Path(out).expanduser())
        if dry_run:
            return checked.estimate()
        order = checked.run(progress=progress, producer=per_cell.generate if chat_only else runner.generate)
    return Run(checked.folder, order)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a run folder, with all that any call has stored in it. A partial one opens too, with a warning."""
    run = Run(path)
    if not run.complete:
        message = f"the run in {path} is partial: the call that started it completes it"
        warnings.warn(message, ThinklabWarning, stacklevel=2)
    return run


def _as_model(model: Any) -> Continuer:
    if isinstance(model, str) and model.startswith(("http://", "https://")):
        from thinklab.remote.connection import connect

        return connect(model)
    if isinstance(model, str | os.PathLike):
        from thinklab.engine.loading import load_model

        return load_model(model)
    if not isinstance(model, Continuer):
        raise InputError(f"model must come from load_model or connect, or be a model's name, not {model!r}", "model")
    return model


def _warn_of_waste(plan: Plan, room: int) -> None:
    if beyond := [budget for budget in plan.grid.thinking if budget is not None and budget > room]:
        message = (
            f"the thinking budgets {beyond} are above the {room:,} tokens that an output may have, and are clipped"
        )
        warnings.warn(message, ThinklabWarning, stacklevel=3)
    if plan.grid.samples > 1 and (plan.sampling.temperature == 0 or plan.sampling.top_k == 1):
        message = f"sampling is greedy, so all {plan.grid.samples} samples are the same: set a temperature"
        warnings.warn(message, ThinklabWarning, stacklevel=3)
