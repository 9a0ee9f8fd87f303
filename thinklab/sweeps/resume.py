"""Which run a call belongs to, the refusal to mix in rows that were made otherwise, and what the run records of it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from thinklab.core.problem import Problem
from thinklab.data.dataset import Dataset
from thinklab.errors import InputError
from thinklab.grading.identity import BUILT_IN, Identity, short_digest, values_of
from thinklab.grading.pool import GradingPool
from thinklab.models.prompts import Chat
from thinklab.notes import Note, exact_json, warn
from thinklab.remote.servers.base import shell_word
from thinklab.rules.base import Rule
from thinklab.rules.grid import Grid
from thinklab.runs import migrations
from thinklab.runs.manifest import Manifest, Order, describe_problems, problem_text
from thinklab.runs.settings import ModelSettings, RunSettings, digest
from thinklab.runs.writer import stored_manifest

RESULTS = Path("results")
_ON_TRANSFORMERS = "To continue it, load the model with backend='transformers' (--backend transformers)"


def default_folder(settings: RunSettings, data: Dataset, chat: Chat | None, *, is_dated: bool) -> Path:
    """Stored runs are told by what they hold, so a new grader or more problems never start another.

    A name ends in four digits for the settings and four for the problems.
    """
    model = settings.model
    name = re.sub(r"[^\w.]+", "-", f"{model.name}-{data.name}").strip("-.")[:80]
    date = settings.date if is_dated else None
    stem = f"{name}-{digest([settings.identity, model.address, model.injected_ids, date])[:4]}"
    folders = {folder: _read(folder, data) for folder in sorted(RESULTS.glob(f"{name}-{'[0-9a-f]' * 8}"))}
    matching = {
        folder: stored
        for folder, stored in folders.items()
        if stored
        and not _other_settings(stored.settings, settings, is_dated=is_dated)
        and _has_sequence(stored.settings.model, model, chat)
        and stored.settings.model.address in (model.address, None)
        and _is_same_dataset(stored, data)
    }

    def likeness(folder: Path) -> tuple[int, ...]:
        stored, problems = matching[folder].settings, matching[folder].problems
        return (
            stored.model.address == model.address,
            stored.model.injected_ids == model.injected_ids,
            stored.grader.partition("#")[0] == settings.grader.partition("#")[0],  # the name, without the code's digest
            folder.name.startswith(stem),
            sum(problem.id in problems for problem in data),
            -len(problems),
        )

    if matching:
        folder = max(matching, key=likeness)
        migrations.refuse_unknown_server(folder, matching[folder].settings, model.address)
        return folder
    for folder, stored in folders.items():
        if not stored and folder.name.startswith(stem) and any(folder.glob("*/*.parquet")):
            return folder  # it does not open, so the call is refused with the cause, rather than generated again
    for folder, stored in folders.items():
        if stored and _began_on_transformers(stored.settings.model, model) and _is_same_dataset(stored, data):
            text = f"this starts a new run, as {folder} began on another back end."
            warn(Note("other_backend", f"{text} {_ON_TRANSFORMERS}"))
    taken = {folder for folder, stored in folders.items() if stored and stored.orders}
    names = (RESULTS / f"{stem}{digest([settings.dataset.hash, attempt])[:4]}" for attempt in count())
    return next(folder for folder in names if folder not in taken)


def manifest_to_continue(
    folder: Path, settings: RunSettings, data: Dataset, grid: Grid, chat: Chat | None, *, is_dated: bool
) -> Manifest:
    """The stored manifest, if a call with these `settings` belongs to its run, or a new one if there is no run."""
    stored = stored_manifest(folder, data)
    if stored and stored.settings.model.by_usage and not any(folder.glob("*/*.parquet")):
        stored = None  # a service refused its first request, so there is nothing that other settings could mix with
    if stored is None:
        return Manifest(_with_functions(settings, grid.rules))

    run = migrations.continue_settings(folder, stored, settings, grid.rules, chat)
    differences = [*_other_settings(run, settings, is_dated=is_dated), *_other_contents(stored, settings, data, grid)]
    if differences:
        raise _mixing_error(folder, differences)
    if settings.answer_kind and not run.answer_kind:  # the first call with an early exit decides it
        run = run.updated(answer_kind=settings.answer_kind)
    stored.settings = _with_functions(run, grid.rules)
    return stored


def add_prompts(
    folder: Path, manifest: Manifest, call: RunSettings, lengths: Mapping[int, dict[str, int]], max_tokens: int
) -> None:
    """Records the prompts' `lengths`, by trunk and problem. Refuses them if outputs would be cut sooner than before."""
    run, longest = manifest.settings, max((max(by_problem.values()) for by_problem in lengths.values()), default=0)
    there, here, needed = run.model.context, call.model.context, longest + max_tokens
    if there and here and there < min(here, needed):
        text = f"the run began with a context of {there:,} tokens, and keeps it although {here:,} would fit now"
        warn(Note("context_kept", text))
    # A run that recorded the server's listed context had its rows cut at the real limit all the same.
    allowance = 0 if run.model.unlisted_context else call.model.unlisted_context
    if (here or 0) + allowance < min(there or 0, needed):
        name = "context length (max_model_len, or what the KV cache holds: see kv_cache_tokens)"
        raise _mixing_error(folder, [_difference(name, there, here)])

    manifest.settings = run.updated(longest_prompt=max(run.longest_prompt, longest))
    if not (call.traces.imported or call.model.by_usage):  # we never see the real prompts of those
        for trunk, by_problem in lengths.items():
            manifest.prompt_tokens[trunk] = by_problem | manifest.prompt_tokens.get(trunk, {})


def add_sequences(folder: Path, manifest: Manifest, grid: Grid, injected: Mapping[str, str], chat: Chat) -> None:
    """Records what each rule injects. Refuses to let one label stand for two sequences."""
    for rule in grid.rules:
        run = manifest.settings
        there, here = run.injected_text(rule), injected.get(rule.label)
        if here is None or here == there:
            continue
        if there and rule.label in manifest.rules:
            remedy = "Give the rule another label=, which reuses the stored trunks"
            sequence = chat.vocabulary.decode(run.model.injected_ids)
            if chat.markers and chat.vocabulary.decode(chat.markers.inject) != sequence and sequence.startswith(there):
                remedy = (
                    f"To continue the run, load or connect the model with think_truncate_prompt={exact_json(sequence)} "
                    f"(--think-truncate-prompt {shell_word(sequence)}). To measure the new injected sequence, give "
                    "another out="
                )
            fault = f"{folder} holds a run whose rule {rule.label!r} injected {there!r}, and this call would inject"
            raise InputError(f"{fault} {here!r}. {remedy}", "think_truncate_prompt")
        manifest.settings = run.updated(injected={**run.injected, rule.label: here})


def add_call(manifest: Manifest, call: RunSettings, order: Order, data: Dataset, pool: GradingPool) -> None:
    """Records the call's order, problems, grader and server."""
    grading = _grading(manifest, pool) if manifest.orders else pool.identity
    manifest.grading = _with_changed_data(grading, manifest.problems, data) if pool.grader.reads_data else grading
    manifest.add(order, data)
    run, address = manifest.settings.graded_by(pool), call.model.address
    if address not in (None, run.model.address):  # only a call that names the folder gets here
        if run.model.address:
            text = f"the run's server has moved from {run.model.address} to {address}."
            warn(Note("server_moved", f"{text} Since out= names the run, it goes on there"))
        run = run.with_model(address=address)
    manifest.settings = run.updated(
        dataset=describe_problems(data.name, manifest.problems.values()),
        samples=max(call.json["samples"], *(each.grid.samples for each in manifest.orders)),
    )


def with_backend(run: RunSettings, call: RunSettings) -> RunSettings:
    """Paddle and NumPy compute the same, so either may add rows to the other's run, which then names both."""
    used = dict.fromkeys(f"{run.model.backend}+{call.model.backend}".split("+"))
    if used.keys() != {"paddle", "numpy"}:
        return run
    return run.with_model(backend="+".join(used)).updated(versions={**call.versions, **run.versions})


# Whether a call belongs to a run


def _read(folder: Path, data: Dataset) -> Manifest | None:
    for supplied in (data, None):  # the call's problems mend a damaged file, but not another run's edited one
        with suppress(InputError):
            return Manifest.read(folder, supplied)
    return None


def _has_sequence(stored: ModelSettings, model: ModelSettings, chat: Chat | None) -> bool:
    """Each `think_truncate_prompt` has a run of its own, and all calls that give none share one.

    If their default sequences differ, the call is then refused, and not generated again.
    """
    if not chat or not chat.markers or stored.injected_ids == model.injected_ids or model.context is None:
        return True
    is_bare = stored.injected_ids == list(chat.markers.end.ids)
    stored_default = bool(stored.own_padding) or (is_bare and not stored.sequence_given)
    return stored_default and not model.sequence_given


def _began_on_transformers(there: ModelSettings, here: ModelSettings) -> bool:
    """Our own generator hashes the same weights differently, so it never continues such a run."""
    return there.backend == "transformers" != here.backend and here.address is None and here.fingerprint is not None


def _is_same_dataset(stored: Manifest, data: Dataset) -> bool:
    """One is a part of the other, as with another `limit`. Two files may share a name, and number their rows alike."""
    shared = [problem for problem in data if problem.id in stored.problems]
    if len(shared) < min(len(data), len(stored.problems)):
        return False
    return 2 * sum(stored.problems[problem.id].asked == problem.asked for problem in shared) > len(shared)


def _other_settings(run: RunSettings, call: RunSettings, *, is_dated: bool) -> list[str]:
    """A line for each setting that decides the rows and is not the run's. A call without a date takes the run's."""
    there, here = run.deciding(), call.deciding()
    lines = [_difference(name, there[name], here[name]) for name in there if there[name] != here[name]]
    for name in sorted({*run.task, *call.task}):
        if run.task.get(name) != call.task.get(name):
            lines.append(_difference(f"the Inspect task's {name}", run.task.get(name), call.task.get(name)))
    if is_dated and run.date != call.date:
        lines.append(f"template_date: {run.date} there, {call.date} here")
    return lines


def _other_contents(stored: Manifest, call: RunSettings, data: Dataset, grid: Grid) -> Iterator[str]:
    """The differences that no single setting shows."""
    there, here = stored.settings.model, call.model
    if _began_on_transformers(there, here):
        yield f"back end: the run began on transformers. {_ON_TRANSFORMERS}"
    if any(rule.probing for rule in grid.rules) and there.format.padding != here.format.padding:
        name = "white space that probes put around the closing marker"
        yield _difference(name, there.own_padding or None, here.own_padding or None)
    if there.adapter_fingerprint != here.adapter_fingerprint:
        yield _other_adapter(there, here)
    rules = stored.rules
    for rule in grid.rules:
        if rule.label in rules and rules[rule.label].joined(rule) is None:
            yield f"the rule labelled {rule.label!r}: {rules[rule.label]} there, {rule} here"
    shared = [(stored.problems[problem.id], problem) for problem in data if problem.id in stored.problems]
    if changed := [(old, new) for old, new in shared if problem_text(old) != problem_text(new)]:
        old, new = changed[0]
        parts = ("question", "answer", "kind", "messages", "tools", "request")
        part = next(name for name in parts if getattr(old, name) != getattr(new, name))
        yield f"problem text: {len(changed):,} in the dataset changed, first the {part} of {new.id!r}"


def _other_adapter(there: ModelSettings, here: ModelSettings) -> str:
    old, new = (repr(model.adapter) if model.adapter else "none" for model in (there, here))
    line = f"adapter: {old} there, {'other weights or settings' if old == new else new} here"
    if not there.adapter and there.name == here.name:
        line += ". The run measured the bare base: adapter='none' (--adapter none) goes on with it"
    return line


def _difference(name: str, there: Any, here: Any) -> str:
    def shown(value: Any) -> str:
        text = "not set" if value is None else repr(value)
        return text if len(text) <= 100 else f"{text[:60]}…{text[-39:]}"

    return f"{name}: {shown(there)} there, {shown(here)} here"


def _mixing_error(folder: Path, differences: list[str]) -> InputError:
    listed = "".join(f"\n  - {difference}" for difference in differences)
    return InputError(
        f"{folder} holds a run with other settings, so this call would mix results. "
        f"Give another out=, or use the run's settings:{listed}",
        "out",
    )


# Graders and the functions of rules, which a run cannot store


def _grading(manifest: Manifest, pool: GradingPool) -> Identity:
    """The grader's identity to go on with. A new one voids the stored verdicts, so that all rows are graded again."""
    stored, given = manifest.grading, pool.identity
    if manifest.settings.grader != pool.name:
        why = f"they were graded by {manifest.settings.grader}, and this call has {pool.name}"
    elif stored and not stored.differences(given):
        return stored
    elif set(given.values) <= {BUILT_IN}:  # only thinklab's own grading has changed, which needs no word
        return given
    elif stored:
        why = f"{', '.join(stored.differences(given)[:3])} changed"
    else:
        why = "the run does not record the values that it read"
    warn(Note("new_grader", f"the grader is new ({why}), so the stored rows are graded again"))
    return given


def _with_changed_data(grading: Identity, stored: Mapping[str, Problem], data: Dataset) -> Identity:
    """A new id where the stored verdicts may rest on fields that have changed, such as a problem's tests."""

    def fields(problem: Problem) -> str:
        content = problem.to_json()
        return digest([content.get("data") or {}, content.get("metadata") or {}])

    changed = [problem for problem in data if problem.id in stored and fields(stored[problem.id]) != fields(problem)]
    if not changed:
        return grading
    text = f"the data of {len(changed):,} problems changed (first {changed[0].id!r}), so all rows are graded again"
    warn(Note("data_changed", text))
    return grading._replace(id=short_digest(grading.id + "".join(map(fields, changed))))


def _with_functions(settings: RunSettings, rules: Iterable[Rule]) -> RunSettings:
    """With what each rule's function reads. Refuses one that differs from the function that its label had before."""
    signals = dict(settings.signals)
    for label, identity in _function_identities(rules).items():
        stored = Identity.of(signals.setdefault(label, identity._asdict()))
        if changed := stored.differences(identity):
            what = "its code" if "grader" in changed else changed[0]
            raise InputError(
                f"the run's rows may be of another function under the label {label!r} ({what} is not known to be the "
                "same). Give this one a new label=. It reuses the stored trunks and probes",
                "rules",
            )
    return settings.updated(signals=signals) if signals else settings


def without_function_state(settings: RunSettings, rules: Iterable[Rule]) -> RunSettings:
    """What a function changed while it ran, such as a counter, does not make it another function."""
    signals = dict(settings.signals)
    for label, identity in _function_identities(rules).items():
        stored = Identity.of(signals[label])
        signals[label] = stored.without(stored.differences(identity))._asdict()
    return settings.updated(signals=signals) if signals else settings


def _function_identities(rules: Iterable[Rule]) -> dict[str, Identity]:
    identities = {}
    for rule in rules:
        if rule.probing and rule.probing.function is not None:
            values = {name: value for name, value in values_of(rule.probing.function).items() if name != BUILT_IN}
            identities[rule.label] = Identity.new(rule.label, values)
    return identities
