"""`Spec`: a sweep's arguments, checked without a model, and the problems that they name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, time
from typing import Any, NamedTuple

from thinklab.core.checks import real_number, whole_number
from thinklab.core.messages import Message
from thinklab.core.sampling import Sampling
from thinklab.data.dataset import Dataset, check_prompt
from thinklab.data.load import load_dataset, take_shots
from thinklab.data.roles import NoGolds
from thinklab.errors import InputError
from thinklab.grading.base import Grader
from thinklab.notes import Note, warn
from thinklab.rules.grid import Grid
from thinklab.rules.request import DEFAULT_MAX_TOKENS, Request, parse_request
from thinklab.sweeps.logged.forking import ImportedRun
from thinklab.sweeps.logged.trunks import LoggedTrunks
from thinklab.sweeps.sources.base import Source


class GridSpec(NamedTuple):
    """The cells that a call asks for. None stands for a default that depends on the model or the log."""

    rules: Sequence[Any] | None
    thinking: Sequence[int | None] | None
    response: Sequence[int | None] | None
    samples: int | None

    @classmethod
    def checked(cls, rules: Any, thinking: Any, response: Any, samples: Any) -> "GridSpec":
        grid = Grid.checked(
            "operator" if rules is None else rules,
            None if _is_auto(thinking) else thinking,
            None if _is_auto(response) else response,
            1 if samples is None else samples,
        )
        return cls(
            None if rules is None else grid.rules,
            None if _is_auto(thinking) and grid.budgeted else grid.thinking,
            None if _is_auto(response) else grid.response,
            None if samples is None else grid.samples,
        )

    def for_sweep(self, source: Source, room: int, logs: LoggedTrunks | None) -> Grid:
        """`room` is the most tokens that an output may have."""
        thinking = self.thinking
        if thinking is None:
            budgets = _doublings(min(logs.longest, room), 8) if logs else _default_budgets(room)
            thinking = [*(budget for budget in (0, *budgets) if budget >= source.least_budget), None]
        return Grid.checked(self.rules or source.default_rule, thinking, self.response, self.samples or 1)

    def for_import(self, logs: LoggedTrunks) -> Grid:
        thinking = self.thinking or [0, *_doublings(logs.longest, 8)]
        response = self.response or _doublings(logs.longest_reply, 3)
        return Grid.checked(self.rules, {*thinking, None}, {*response, None}, max(logs.counts.values()))


class Spec(NamedTuple):
    """What a call asks for, apart from its model and its grader."""

    grid: GridSpec
    data: Dataset
    system: str | None
    prompt: str | None
    shots: Sequence[Message] = ()
    seed: int = 0
    now: datetime | None = None  # what the chat template prints
    request_fields: Mapping[str, Any] = {}  # those of `model.generate` that all cells share
    imported: ImportedRun | None = None  # its outputs are the trunks
    until: float | None = None

    def request(self, defaults: Sampling) -> Request:
        """What the requests of all cells have in common."""
        request = parse_request(self.request_fields, defaults)
        if not request.rule.thinks:
            message = "a sweep turns thinking off with rules=['off'], not with enable_thinking"
            raise InputError(message, "enable_thinking")
        return replace(request, max_tokens=request.max_tokens or DEFAULT_MAX_TOKENS, now=self.now)


def sweep_spec(
    grid: GridSpec,
    data: Any,
    grader: Grader,
    system: str | None,
    prompt: str | None,
    shots: Any,
    seed: int,
    template_date: date | str | None,
    request_fields: Mapping[str, Any],
    until: float | None,
) -> Spec:
    """Comes before the model is loaded, so that a slip in an argument or in the data does not have to wait for that."""
    seed, now = whole_number("seed", seed, -(2**63)), _midnight(template_date)
    if grid.response is None:
        raise InputError("response must list budgets, or be None for unlimited, not 'auto'", "response")
    if until is not None and not 0 < (until := real_number("until", until)) < 1:
        message = f"until is the accuracy that may be lost, above 0 and below 1 (0.02 is two points), not {until:g}"
        raise InputError(message, "until")
    if system is not None and not isinstance(system, str):
        raise InputError(f"system must be a text, not {system!r}", "system")
    if prompt is not None:
        check_prompt(prompt)

    imported = None
    if isinstance(data, ImportedRun):
        if shots is not None:
            raise InputError("shots= cannot apply to logged traces, whose prompts are already given", "shots")
        if request_fields["logprobs"]:
            raise InputError("logprobs=True cannot apply to logged traces, whose tokens are already drawn", "logprobs")
        imported, data = data, data.data
        grid = grid._replace(samples=imported.samples(grid.samples))
        system = imported.system if system is None else system
    elif not isinstance(data, Dataset):
        data = _load_dataset(data, grader)
    grader.check(data)
    grid = grid._replace(samples=grid.samples or data.epochs)
    if data.task and request_fields["max_tokens"] is None and (limit := data[0].request.get("max_tokens")):
        text = f"the task limits an output to {limit:,} tokens, and that includes the thinking."
        warn(Note("task_max_tokens", text, "Give max_tokens= for more room"))

    prompt = prompt or data.prompt
    if prompt is None and grader.free_form and data.inferred_kind == "exact":
        prompt = "{question}"  # this grader reads a whole response, so an answer in words needs no set form
    shots, data = take_shots(shots, data, prompt)
    return Spec(grid, data, system, prompt, shots, seed, now, request_fields, imported, until)


def _load_dataset(source: Any, grader: Grader) -> Dataset:
    """A source without golds is open, if the grader can do without them."""
    try:
        return load_dataset(source)
    except NoGolds:
        if not (grader.free_form or grader.metric.needs_references):
            raise
    return load_dataset(source, kind="open")


def _is_auto(budgets: Any) -> bool:
    return isinstance(budgets, str) and budgets == "auto"


def _default_budgets(room: int) -> list[int]:
    """Powers of two, up to a quarter of the room."""
    return [2**power for power in range(4, 20) if room / 128 <= 2**power <= room / 4]


def _doublings(length: int, count: int) -> list[int]:
    """Up to `count` of the largest powers of two, from 4 on, that would cut an output of this length."""
    return [2**power for power in range(2, 31) if 2**power < length][-count:]


def _midnight(day: date | str | None) -> datetime | None:
    if day is None:
        return None
    try:
        return datetime.combine(datetime.fromisoformat(str(day)), time())
    except ValueError:
        raise InputError(f"template_date must be a date such as '2026-12-24', not {day!r}", "template_date") from None
