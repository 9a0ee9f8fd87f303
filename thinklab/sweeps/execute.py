"""Carries out a plan: checks it, finds what the folder lacks, generates, grades and saves."""

import dataclasses
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from thinklab.budgets.request import already_closed
from thinklab.budgets.trace import Trace
from thinklab.chat.dials import check_wordings
from thinklab.chat.probing import Exiting
from thinklab.datasets.problems import Dataset, Problem
from thinklab.errors import InputError, ThinklabWarning
from thinklab.grading.identity import BUILT_IN, Identity, short_digest
from thinklab.grading.pool import GradingPool
from thinklab.logs.trunks import Logs
from thinklab.runs.cells import Variant
from thinklab.runs.growth import Growing
from thinklab.runs.manifest import Manifest, Order
from thinklab.runs.partial import rows_of
from thinklab.runs.pipeline import Pipeline
from thinklab.runs.problems import describe_problems, digest
from thinklab.runs.record import Record, trunk_of
from thinklab.runs.references import References
from thinklab.runs.store import Store
from thinklab.runs.writer import Writer, lock_folder, stored_manifest
from thinklab.sweeps import agreement
from thinklab.sweeps.estimate import Estimate, estimate, is_paid, with_requests
from thinklab.sweeps.folder import default_folder
from thinklab.sweeps.identity import (
    describe_run,
    moved,
    refuse_mixing,
    refuse_other_switch,
    resumed,
    with_backend,
    with_new_facts,
)
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sequences import injected_texts, refuse_other_sequences, with_sequences
from thinklab.sweeps.signals import with_signals, without_own_state
from thinklab.sweeps.sources.base import Job, Source
from thinklab.sweeps.stops import remembering_stops
from thinklab.sweeps.watch import Watch


class Sweep:
    """A plan that has passed every check which needs no generation. With `logs`, those are its samples' trunks."""

    def __init__(
        self, source: Source, data: Dataset, plan: Plan, pool: GradingPool, out: Path | None, logs: Logs | None = None
    ) -> None:
        self._source, self._plan, self._pool, self._logs = source, plan, pool, logs
        source.check(plan)
        self._logged, most = logs.counts if logs else {}, plan.grid.samples
        if pool.grader.metric.needs_references:
            data = agreement.with_second_samples(data, self._logged)
        self._samples = {problem.id: min(self._logged.get(problem.id, most), most) for problem in data}
        self._total = sum(self._samples.values())
        self.data, settings = data, describe_run(source, data, plan, pool)
        self._settings = logs.amend(settings) if logs else settings
        self._plan = dataclasses.replace(plan, by_chat=self._settings.model.by_chat)
        if plan.now and self._plan.by_chat:
            raise InputError("template_date= cannot apply, since the server itself makes the prompts", "template_date")
        self.folder = out or default_folder(self._settings, data, plan, source.chat)
        self._prompt_tokens = self._check_prompts()
        self._longest_prompt = max(max(lengths.values()) for lengths in self._prompt_tokens.values())
        self._sequences = injected_texts(source.chat, self._plan, data[0])

    def estimate(self) -> Estimate:
        manifest = self._manifest(stored_manifest(self.folder, self.data))
        store = Store(self.folder, manifest)
        missing = self._missing(store, Order(self._plan.grid, list(self._samples)))
        found = self._estimate(self._plan, store, missing, self._total)
        if self._pool.grader.metric.needs_references:
            plan, lacking = self._references(References.stored(self.folder, manifest))
            found = found.plus(self._estimate(plan, store, lacking, 0))
        return found

    def _estimate(self, plan: Plan, store: Store, missing: Mapping[str, list[int]], total: int) -> Estimate:
        left = [(problem, len(missing[problem.id])) for problem in self.data if missing[problem.id]]
        found = estimate(self._source, plan, left, total - sum(count for _, count in left), bool(self._logs))
        if not plan.by_chat:
            return found
        growing, keys = Growing(self.folder, store), ((name, n) for name, samples in missing.items() for n in samples)
        records = (growing.resume(store.next_part(key) if key in store.parts else Record(*key, 0)) for key in keys)
        return with_requests(found, self._source, plan, records, self._settings.model)

    def _references(self, stored: References) -> tuple[Plan, dict[str, list[int]]]:
        return agreement.references_to_add(self._plan, self._source.default_rule, self._samples, stored)

    def run(self, *, progress: bool) -> Order:
        """However it ends, all that was generated is saved."""
        if progress and is_paid(self._settings.model) and (paid := self.estimate().paid_requests):
            print(f"Paid requests to send: {paid:,}", file=sys.stderr)
        with lock_folder(self.folder, self.data) as stored:
            manifest = self._manifest(stored)
            unstamped = manifest.orders and manifest.grading is None and manifest.settings.grader == self._pool.name
            order = self._extend(manifest)
            pipeline = Pipeline(self.folder, manifest, self._pool)
            missing, graded = self._missing(pipeline.writer.store, order), False
            if any(missing.values()):
                manifest.settings = with_backend(manifest.settings, self._settings)
                manifest.write_json(self.folder)
            try:
                with remembering_stops(self.folder, manifest, self._plan), pipeline.running(self._source.salvage):
                    with pipeline.generating(progress=progress):
                        self._generate_references(pipeline, manifest, order, progress)
                        self._generate(pipeline, manifest, self._plan, order, missing, self._total, progress)
                    manifest.done(order)
                graded = not self._pool.failed
            finally:
                if manifest.settings.signals:
                    manifest.settings = without_own_state(manifest.settings, self._plan.grid.rules)
                    manifest.write_json(self.folder)
                if unstamped and not graded and not any(missing.values()):
                    # Nothing was added to a run of format version 1, so its own verdicts stand until all are new.
                    manifest.grading = None
                    manifest.write_json(self.folder)
        return order

    def _extend(self, manifest: Manifest) -> Order:
        """Adds this call to the manifest."""
        manifest.grading = _grading(manifest, self._pool) if manifest.orders else self._pool.identity
        manifest.settings = moved(manifest.settings.graded_by(self._pool), self._settings)
        if self._pool.grader.reads_data:
            manifest.grading = _with_data(manifest.grading, manifest.problems, self.data)
        order = manifest.add(self._plan.grid, self.data, self._plan.seed)
        manifest.sample_counts |= self._logged
        self._record_prompts(manifest)
        manifest.settings = with_sequences(manifest.settings, self._plan, self._sequences, self._source.chat)
        manifest.settings = manifest.settings.updated(
            dataset=describe_problems(self.data.name, manifest.problems.values()),
            samples=max(order.grid.samples for order in manifest.orders),
            longest_prompt=max(manifest.settings.longest_prompt, self._longest_prompt),
        )
        return order

    def _generate(
        self,
        pipeline: Pipeline,
        manifest: Manifest,
        plan: Plan,
        order: Order,
        missing: Mapping[str, list[int]],
        total: int,
        progress: bool,
    ) -> None:
        if left := sum(map(len, missing.values())):
            watch = Watch(
                manifest, pipeline.writer.store, len(self.data), left, total, plan.longest_output, bar=progress
            )
            jobs = watch.taking(self._jobs(pipeline.writer, order, missing))
            with watch, closing(self._source.produce(plan, jobs)) as updates:
                for update in updates:
                    watch.refuse_unread_thinking(update.records)
                    if (settings := manifest.settings.observing(update.facts)) is not manifest.settings:
                        manifest.settings = settings
                        manifest.write_json(self.folder)
                    pipeline.add(update.records, update.stretches)
                    watch.see(update)

    def _generate_references(self, pipeline: Pipeline, manifest: Manifest, order: Order, progress: bool) -> None:
        """They come first, so that a run that is stopped has verdicts on what it has finished."""
        if pipeline.references:
            plan, lacking = self._references(pipeline.references)
            if total := sum(map(len, lacking.values())):
                self._generate(pipeline, manifest, plan, order, lacking, total, progress)
                pipeline.reopen()

    def _jobs(self, writer: Writer, order: Order, missing: Mapping[str, list[int]]) -> Iterator[Job]:
        problems = {problem.id: problem for problem in self.data}
        for problem in map(problems.__getitem__, order.submission):
            for sample in missing[problem.id]:
                record = Record(problem.id, sample, self._plan.sample_seed(problem.id, sample))
                if self._logs and record.key not in writer.store.parts:
                    record = self._logs.record(problem, sample, record.seed)
                yield Job(problem, writer.resume(record))

    def _missing(self, store: Store, order: Order) -> dict[str, list[int]]:
        """Each problem's samples that lack a cell."""
        found = np.bincount(store.rows["record"][rows_of(store, order)], minlength=len(store.parts))
        cells = len(order.grid.cells)
        whole = {key for key, count in zip(store.parts, found, strict=True) if count == cells}
        return {key: [n for n in range(count) if (key, n) not in whole] for key, count in self._samples.items()}

    def _manifest(self, stored: Manifest | None) -> Manifest:
        if stored and stored.settings.model.by_usage and not any(self.folder.glob("*/*.parquet")):
            stored = None  # a service refused its first request, so there is nothing that other settings could mix with
        if stored is not None:
            refuse_other_switch(self.folder, stored, self._settings, self._source.chat)
            refuse_mixing(self.folder, stored, self._settings, self.data, self._plan, self._longest_prompt)
            refuse_other_sequences(self.folder, stored, self._plan, self._sequences, self._source.chat)
        manifest = stored or Manifest(self._settings)
        manifest.settings = with_new_facts(manifest.settings, self._settings)
        manifest.settings = with_signals(manifest.settings, self._plan.grid.rules)
        self._plan = resumed(self._plan, manifest.settings, self._source.chat.context, self._longest_prompt)
        return manifest

    def _record_prompts(self, manifest: Manifest) -> None:
        """A log's prompts are not known, and a service counts its own."""
        if self._source.generates and not manifest.settings.model.by_usage:
            redated = manifest.settings.template_date != self._settings.template_date
            for trunk, lengths in (self._measure_prompts()[0] if redated else self._prompt_tokens).items():
                manifest.prompt_tokens[trunk] = lengths | manifest.prompt_tokens.get(trunk, {})

    def _measure_prompts(self) -> tuple[dict[int, dict[str, int]], dict[str, None]]:
        """Each prompt's length, by trunk and problem, and the warnings about them."""
        chat, plan = self._source.chat, self._plan
        lengths: dict[int, dict[str, int]] = {}
        said: dict[str, None] = {}
        for trunk, variant in {trunk_of(each.rule, each.thinking): each for each in plan.grid.variants}.items():
            request = plan.request(variant.rule, variant.thinking)
            for problem in self.data:
                try:
                    prompt = chat.prompt(plan.messages(problem, variant), request)
                except InputError as error:
                    raise InputError(f"problem {problem.id!r}: {error}", error.field) from None
                lengths.setdefault(trunk, {})[problem.id] = len(prompt.ids)
                said |= dict.fromkeys(prompt.warnings)
        return lengths, said

    def _check_prompts(self) -> dict[int, dict[str, int]]:
        """Raises what would otherwise surface hours into the run. Returns the prompts' lengths."""
        chat, plan = self._source.chat, self._plan
        if self._source.generates:
            chat.check_format()
        self._check_wordings()
        lengths, said = self._measure_prompts()
        for message in said if self._source.generates else ():
            warnings.warn(message, ThinklabWarning, stacklevel=4)
        for variant in self._first_variants() if self._source.generates else ():
            request = plan.request(variant.rule, variant.thinking)
            prompt = chat.prompt(plan.messages(self.data[0], variant), request)
            if prompt.state.closed and (request.thinking is not None or request.rule.always_acts):
                raise InputError(already_closed(chat.markers), "thinking")
            Exiting.of(chat, prompt, request, Trace(chat.policy(prompt, request)))
        return lengths

    def _first_variants(self) -> Iterable[Variant]:
        """Each rule at its first setting and its smallest thinking budget."""
        return (next(v for v in self._plan.grid.variants if v.rule.label == r.label) for r in self._plan.grid.rules)

    def _check_wordings(self) -> None:
        """On one problem for each order of turns, since a template may drop a level beside a system turn, say."""
        plan = self._plan
        for rule in (rule for rule in plan.grid.rules if rule.mechanism.rewords):
            requests = [plan.unworded(v.rule, v.thinking) for v in plan.grid.variants if v.rule.label == rule.label]
            shapes = {tuple(turn["role"] for turn in problem.messages): problem for problem in self.data}
            for problem in shapes.values():
                try:
                    check_wordings(self._source.chat, plan.messages(problem), requests, by_chat=plan.by_chat)
                except InputError as error:
                    where = f", problem {problem.id!r}" * (len(shapes) > 1 or error.field == "messages")
                    raise InputError(f"rule {rule.label!r}{where}: {error}", error.field) from None


def _with_data(grading: Identity, stored: Mapping[str, Problem], data: Dataset) -> Identity:
    """A new id voids the stored verdicts, which may rest on fields that have changed, such as a problem's tests."""

    def fields(problem: Problem) -> str:
        return digest([problem.to_json().get(name) or {} for name in ("data", "metadata")])

    changed = [problem for problem in data if problem.id in stored and fields(stored[problem.id]) != fields(problem)]
    if not changed:
        return grading
    message = f"the data of {len(changed):,} problems changed (first {changed[0].id!r}), so all rows are graded again"
    warnings.warn(message, ThinklabWarning, stacklevel=5)
    return grading._replace(id=short_digest(grading.id + "".join(map(fields, changed))))


def _grading(manifest: Manifest, pool: GradingPool) -> Identity:
    """The identity to go on with. A new one voids the stored verdicts, so that all rows are graded again."""
    stored, given = manifest.grading, pool.identity
    changed = stored.differences(given) if stored else [name for name in given.values if name != BUILT_IN]
    if manifest.settings.grader != pool.name:
        why = f"they were graded by {manifest.settings.grader}, and this call has {pool.name}"
    elif stored and not changed:
        return stored
    elif changed := [name for name in changed if name != BUILT_IN or len(given.values) > 1]:
        why = f"{', '.join(changed[:3])} changed" if stored else "the run does not record the values that it read"
    else:
        return given
    warnings.warn(f"the grader is new ({why}), so the stored rows are graded again", ThinklabWarning, stacklevel=5)
    return given
