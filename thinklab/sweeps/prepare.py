"""Makes a `Sweep`: a call that has passed every check which needs no generation. Nothing is written here."""

import dataclasses
import json
import os
import platform
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from thinklab.core.cell import Cell
from thinklab.data.dataset import Dataset
from thinklab.errors import InputError
from thinklab.grading.kinds import AUTO, KINDS
from thinklab.grading.pool import GradingPool
from thinklab.models.opening import Opening, template_digest
from thinklab.notes import Note, warn
from thinklab.rules.base import Rule
from thinklab.rules.grid import Grid
from thinklab.rules.prompted import QUESTION
from thinklab.rules.request import Request
from thinklab.runs.index import References, ShardIndex, gives_references, reference_of
from thinklab.runs.manifest import Manifest, Order, describe_problems, manifest_bytes
from thinklab.runs.migrations import CURRENT_READING, has_unstamped_verdicts
from thinklab.runs.partial import rows_of, samples_asked
from thinklab.runs.record import Key, Record
from thinklab.runs.settings import RunSettings, digest
from thinklab.sweeps import resume
from thinklab.sweeps.logged.trunks import LoggedTrunks
from thinklab.sweeps.plan import Plan, check_prompts, injected_texts
from thinklab.sweeps.requests import with_logged_settings, with_problem
from thinklab.sweeps.rounds import Schedule
from thinklab.sweeps.sources.base import Source
from thinklab.sweeps.sources.replay import Replay
from thinklab.sweeps.spec import GridSpec, Spec

_PACKAGES = ["thinklab", "numpy", "tokenizers", "paddlepaddle", "paddlepaddle-gpu", "math-verify"]
_PACKAGES += ["cupy", "cupy-cuda12x", "cupy-cuda13x", "inspect-ai", "inspect-evals"]
# What a run records of the template of a service that shows none.
_NO_TEMPLATE = digest(["", ""])
_NO_OPENING = Opening(opened=False, inside=0, marker_tokens=[0, 0], has_switch=True, off_suffix="", sequence=None)


class Work(NamedTuple):
    """Some samples to generate. A sweep may do several of these, one after another."""

    plan: Plan
    missing: dict[str, list[int]]  # by problem, the samples that lack a cell of the plan
    stored: int  # how many more samples are whole already
    left_out: Mapping[Key, frozenset[Cell]] = {}  # cells that `until` has settled before it came to the sample

    @property
    def left(self) -> int:
        return sum(map(len, self.missing.values()))

    def narrowed(self, record: Record) -> Record:
        """A source generates only what a record lacks, so the cells that are left out pass for stored ones."""
        record.earlier = record.earlier._replace(cells=record.earlier.cells.union(self.left_out.get(record.key, ())))
        return record

    def kinds(self, index: ShardIndex) -> Counter[tuple[frozenset[Cell], frozenset[Cell]]]:
        """The missing samples, counted by the cells that they have and by those that they are not to get."""
        keys = ((problem_id, sample) for problem_id, samples in self.missing.items() for sample in samples)
        return Counter((index.cells_of(key), self.left_out.get(key, frozenset())) for key in keys)


@dataclass(frozen=True)
class Sweep:
    source: Source
    pool: GradingPool
    plan: Plan
    data: Dataset
    logs: LoggedTrunks | None  # the samples' trunks, if they are given
    call: RunSettings  # as a new run would record them
    folder: Path
    manifest: Manifest  # with this call in it, ready to be written
    manifest_bytes: bytes | None  # as they were read, to notice that another sweep has written since
    has_old_verdicts: bool  # see `has_unstamped_verdicts`
    whole: Order  # all that the call may generate
    schedule: Schedule | None  # with `until`

    @property
    def order(self) -> Order:
        """What the call asks for by now."""
        return self.schedule.order if self.schedule else self.whole

    @property
    def machine(self) -> str:
        """A digest of what decides the call's speed."""
        model = self.call.model
        return digest([dict(self.call.hardware), model.backend, model.workers, model.address])[:16]

    def missing_rows(self, index: ShardIndex) -> Work:
        order = self.order
        rows = np.bincount(index.rows["record"][rows_of(index, order)], minlength=len(index.keys))
        asked, left_out = samples_asked(order, self.manifest.sample_counts), _left_out(order)
        rows += np.array([len(left_out.get(key, ())) for key in index.keys], int)
        whole = {index.keys[number] for number in np.flatnonzero(rows == len(order.grid.cells))}
        missing = {
            problem_id: [sample for sample in range(count) if (problem_id, sample) not in whole]
            for problem_id, count in asked.items()
        }
        return Work(self.plan, missing, sum(asked.values()) - sum(map(len, missing.values())), left_out)

    def missing_references(self, stored: References) -> Work:
        """The unlimited outputs that agreement needs, and that neither the folder nor the plan has.

        No order asks for these rows, so they are in no figure. A later call with more samples finds their trunks.
        """
        grid = self.plan.grid
        rule = next(filter(gives_references, grid.rules), None) or Rule(self.source.default_rule)
        unlimited = Cell(rule.label, None, None)
        is_planned = unlimited in grid.cells and self.order.size(unlimited) == self.order.size()
        missing = {}
        for problem_id, count in samples_asked(self.order, self.manifest.sample_counts).items():
            needed = {reference_of(sample) for sample in range(count)}
            if is_planned:
                needed -= set(range(count))
            missing[problem_id] = [sample for sample in sorted(needed) if (problem_id, sample) not in stored.responses]
        return Work(replace(self.plan, grid=Grid((rule,), (None,), (None,), max(grid.samples, 2))), missing, 0)


def _left_out(order: Order) -> dict[Key, frozenset[Cell]]:
    if not (order.rounds and (settled := order.rounds.settled.items())):
        return {}
    return {
        (problem_id, sample): frozenset(
            cell for cell, size in settled if rank >= size.problems or sample >= size.samples
        )
        for rank, problem_id in enumerate(order.submission)
        for sample in range(order.grid.samples)
    }


def prepare_sweep(spec: Spec, source: Source, pool: GradingPool, out: str | os.PathLike[str] | None) -> Sweep:
    spec = spec._replace(request_fields=with_logged_settings(spec.request_fields, spec.data))
    request, logs = spec.request(source.sampling), None
    room = min(filter(None, (request.max_tokens, source.context)))
    if spec.imported:
        if not source.shares_trunks or source.chat is None:
            raise InputError("direct=True, or a server that offers chat alone, cannot continue logged traces", "data")
        logs = spec.imported.trunks(source.chat, source.name, request, pool.name)
        if longer := sum(len(trunk.tokens) > room for trunk in logs):
            text = f"{longer:,} logged traces are longer than the {room:,} tokens that an output may have, and are cut"
            warn(Note("traces_cut", text))
    grid = spec.grid.for_sweep(source, room, logs)
    if spec.until and len(grid.cells) < 2:
        raise InputError("until= looks for a cheaper cell than the baseline, so give more than one budget", "until")
    is_greedy = not logs and (request.sampling.temperature == 0 or request.sampling.top_k == 1)
    if is_greedy and (grid.samples > 1 or pool.grader.metric.needs_references):
        warn(Note("greedy_samples", "sampling is greedy, so a problem's samples are the same:", "set a temperature"))
    _warn_of_dropped_wording(spec, grid)
    source.check(grid, request)
    return _prepare(spec, source, pool, grid, request, logs, out)


def prepare_import(grid: GridSpec, logs: LoggedTrunks, pool: GradingPool, out: str | os.PathLike[str] | None) -> Sweep:
    """An import is a sweep whose source only cuts the logged outputs."""
    spec = Spec(grid, logs.data, logs.system, logs.data.prompt)
    return _prepare(spec, Replay(logs), pool, grid.for_import(logs), Request(max_tokens=logs.longest), logs, out)


def _prepare(
    spec: Spec,
    source: Source,
    pool: GradingPool,
    grid: Grid,
    request: Request,
    logs: LoggedTrunks | None,
    out: str | os.PathLike[str] | None,
) -> Sweep:
    if logs and pool.grader.metric.needs_references:
        spec = spec._replace(data=_with_second_samples(spec.data, logs.counts))
    chat, data, is_dated = source.chat, spec.data, spec.now is not None
    call = _describe_call(spec, source, pool, grid, request, logs)
    if is_dated and call.model.by_chat:
        raise InputError("template_date= cannot apply, since the server itself makes the prompts", "template_date")
    if not call.traces.imported:
        _check_problems(source, grid, request, data, by_chat=call.model.by_chat)

    # Find the run that the call belongs to.
    folder = resume.default_folder(call, data, chat, is_dated=is_dated) if out is None else Path(out).expanduser()
    seen = manifest_bytes(folder)
    manifest = resume.manifest_to_continue(folder, call, data, grid, chat, is_dated=is_dated)

    # Make the plan. A run keeps the date and the context that it began with.
    run = manifest.settings
    now = datetime.fromisoformat(run.template_date) if run.template_date else None
    context = min(filter(None, (run.model.context, source.context)), default=None)
    plan = Plan(run, grid, replace(request, now=now, context=context))

    # Check its prompts and injected sequences. A service without a tokenizer shows neither.
    prompt_tokens = check_prompts(chat, plan, data, sent=not call.traces.imported) if chat else {}
    resume.add_prompts(folder, manifest, call, prompt_tokens, plan.max_tokens)
    if chat:
        resume.add_sequences(folder, manifest, grid, injected_texts(chat, plan, data[0]), chat)

    has_old_verdicts = has_unstamped_verdicts(manifest, pool.name)
    whole = Order(grid, [problem.id for problem in data], run.seed)
    schedule = Schedule(whole, spec.until, manifest.orders) if spec.until else None
    resume.add_call(manifest, call, schedule.order if schedule else whole, data, pool)
    if logs:
        manifest.sample_counts |= logs.counts
    return Sweep(source, pool, plan, data, logs, call, folder, manifest, seen, has_old_verdicts, whole, schedule)


def _check_problems(source: Source, grid: Grid, shared: Request, data: Dataset, *, by_chat: bool) -> None:
    """Refuses a problem whose own request the source would not honour."""
    checked = set()
    for problem in data:
        if problem.tools or problem.own_fields:
            try:
                source.check_fields(request := with_problem(shared, problem, by_chat=by_chat))
                if (names := tuple(request.own_fields)) not in checked:  # a service's checks go by the names
                    checked.add(names)
                    source.check(grid, request)
            except InputError as error:
                raise InputError(f"problem {problem.id!r}: {error}", error.field) from None


def _with_second_samples(data: Dataset, sample_counts: Mapping[str, int]) -> Dataset:
    """Without the problems that can have no reference to agree with, because a log has one sample of them."""
    kept = [problem for problem in data if sample_counts[problem.id] > 1]
    if not kept:
        raise InputError("agreement needs two samples of a problem, and the log has only one of each", "grader")
    if len(kept) < len(data):
        text = f"left out {len(data) - len(kept):,} of {len(data):,} problems: agreement needs two samples of each"
        warn(Note("single_samples_left_out", text))
    return data.with_problems(kept)


def _warn_of_dropped_wording(spec: Spec, grid: Grid) -> None:
    """A rule's prompt that lacks the ordinary instructions measures their loss along with its budget."""
    texts = {
        (variant.rule.label, name): text
        for variant in grid.variants
        for name, text in variant.rule.texts(variant.thinking).items()
    }
    for (label, name), text in texts.items():
        parts = sorted(part.strip() for ordinary in _ordinary_texts(spec, name) for part in ordinary.split(QUESTION))
        if lacking := next((part for part in parts if part not in text), None):
            fault = f"the {name} of the rule {label!r} replaces the ordinary one, but lacks {lacking[:200]!r}."
            warn(Note("wording_dropped", fault, "Repeat that in the rule, or its cells differ in more than the budget"))


def _ordinary_texts(spec: Spec, name: str) -> set[str]:
    """The "prompt" or "system" texts that the problems get under a rule that has none of its own."""
    if name == "prompt":
        return {spec.prompt} if spec.prompt else {KINDS[problem.kind].prompt for problem in spec.data}
    if spec.system is not None:
        return {spec.system}
    return {turn["content"] for problem in spec.data for turn in problem.messages if turn["role"] == "system"}


def _describe_call(
    spec: Spec, source: Source, pool: GradingPool, grid: Grid, request: Request, logs: LoggedTrunks | None
) -> RunSettings:
    """The settings that a new run would record. No path of this machine gets in."""
    chat, arguments, model = source.chat, request.template_arguments, source.describe()
    note, device = model.pop("note", None), model.pop("device", None)
    if chat:
        model |= chat.describe()
    prints_date = chat is not None and chat.template.prints_date
    settings = {
        "model": model | {"template": template_digest(chat, arguments) if chat else _NO_TEMPLATE},
        "dataset": describe_problems(spec.data.name, spec.data),
        **({"task": spec.data.task} if spec.data.task else {}),
        "sampling": request.sampling.to_json(),
        "seed": spec.seed,
        "samples": grid.samples,
        "max_tokens": request.max_tokens,
        "system": spec.system,
        "prompt": spec.prompt,
        **({"shots": spec.shots} if spec.shots else {}),
        **({"logprobs": True} if request.logprobs else {}),
        "chat_template_kwargs": dict(arguments),
        "template_date": (request.now or datetime.now()).date().isoformat() if prints_date else None,
        "opening": dataclasses.asdict(Opening.of(chat, spec.system, arguments) if chat else _NO_OPENING),
        **CURRENT_READING,
        "unapplied_sampling": chat.unapplied if chat else [],
        "grader": pool.name,
        **pool.grader.recorded(),
    }
    if any(rule.probing for rule in grid.rules):
        settings["answer_kind"] = pool.name if pool.name in KINDS else AUTO
    settings |= {"note": note, **describe_machine(device)}
    try:
        call = RunSettings.of(json.loads(json.dumps(settings)))
    except TypeError as error:
        raise InputError(f"chat_template_kwargs must be plain JSON values: {error}", "chat_template_kwargs") from None
    if logs and logs.imported:  # how the outputs were made is not known, and is not the tokenizer's default
        call = call.updated(sampling=None, max_tokens=None, seed=None).with_model(context=None)
    return call.updated(traces=logs.provenance).with_note(logs.note) if logs else call


def describe_machine(device: str | None) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware = {"device": device, "system": platform.system(), "machine": platform.machine(), "cpus": os.cpu_count()}
    return {"hardware": hardware, "versions": versions}
