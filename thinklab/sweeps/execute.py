"""Carries out a plan: checks it, finds what the folder lacks, generates, grades and saves."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from tqdm.auto import tqdm

from thinklab.budgets.request import ALREADY_CLOSED
from thinklab.budgets.rules import as_started
from thinklab.chat.model import UNOPENED
from thinklab.datasets.problems import Dataset
from thinklab.errors import InputError, ThinklabError, ThinklabWarning
from thinklab.grading.pool import GradingPool
from thinklab.logs.trunks import Logs
from thinklab.runs.derailment import FEWEST, FEWEST_EARLY, Derailments
from thinklab.runs.manifest import Manifest, Order, describe_problems
from thinklab.runs.record import Record, trunk_of
from thinklab.runs.scoring import Scorer
from thinklab.runs.shards import Key
from thinklab.runs.writer import Stored, Writer, index_shards, lock_folder, stored_manifest
from thinklab.sweeps.estimate import Estimate, estimate
from thinklab.sweeps.identity import describe_run, identity_digest, refuse_mixing, resumed
from thinklab.sweeps.plan import Plan
from thinklab.sweeps.sources.base import Job, Source

_BAR = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} problems{postfix} [{elapsed}, {remaining} left]"
_UNOPENED_TO_TELL = 10  # outputs without a thinking block; from here on it is said at once, not hours later
_GRADING_BACKLOG = 4096  # samples; past this a slow grader holds generation back rather than filling the memory


class Sweep:
    """A plan that has passed every check which needs no generation. With `logs`, those are its samples' trunks."""

    def __init__(
        self, source: Source, data: Dataset, plan: Plan, pool: GradingPool, out: Path | None, logs: Logs | None = None
    ) -> None:
        self._source, self._data, self._plan, self._pool, self._logs = source, data, plan, pool, logs
        source.check(plan)
        self._logged, most = logs.counts if logs else {}, plan.grid.samples
        self._samples = {problem.id: min(self._logged.get(problem.id, most), most) for problem in data}
        self._total = sum(self._samples.values())
        self._longest_prompt = self._check_prompts()
        self._settings = describe_run(source, data, plan, pool.name)
        if logs:
            self._settings = logs.amend(self._settings)
        name = re.sub(r"[^\w.]+", "-", f"{source.name}-{data.name}").strip("-.")[:80]
        self.folder = out or Path("results") / f"{name}-{identity_digest(self._settings)[:8]}"

    def estimate(self) -> Estimate:
        self._manifest(stored_manifest(self.folder))
        missing = self._missing(index_shards(self.folder)[0])
        left = [(problem, len(missing[problem.id])) for problem in self._data if missing[problem.id]]
        return estimate(self._source, self._plan, left, self._total - sum(count for _, count in left), bool(self._logs))

    def run(self, *, progress: bool) -> Order:
        """However it ends, all samples that were finished are saved."""
        with lock_folder(self.folder) as stored:
            manifest = self._manifest(stored)
            order = manifest.add(self._plan.grid, self._data)
            manifest.sample_counts |= self._logged
            injected = {**manifest.settings.injected, **self._unspelled_sequences()}
            manifest.settings = manifest.settings.updated(
                dataset=describe_problems(self._data.name, manifest.problems.values()),
                samples=max(order.grid.samples for order in manifest.orders),
                longest_prompt=max(manifest.settings.longest_prompt, self._longest_prompt),
                **({"injected": injected} if injected else {}),
            )
            writer = Writer(self.folder, manifest)
            scorer = Scorer(self._pool, self._settings.model, manifest.problems)
            try:
                self._fill(writer, scorer, _Watch(manifest), progress)
            except BaseException as error:
                with suppress(ThinklabError):  # the first failure is the one to report
                    writer.add(scorer.take(2))
                    writer.save()
                error.add_note(f"What was finished is saved in {self.folder}; the same call goes on from there.")
                raise
            writer.finish()
        return order

    def _fill(self, writer: Writer, scorer: Scorer, watch: "_Watch", progress: bool) -> None:
        missing = self._missing(writer.index)
        left, problems = sum(map(len, missing.values())), len(self._data)
        if not left:
            return
        done, tokens, unopened = self._total - left, 0, 0
        bar = tqdm(
            total=problems,
            initial=done * problems // self._total,
            bar_format=_BAR,
            disable=not progress,
            miniters=0,
            smoothing=0,
        )
        with bar, closing(self._source.produce(self._plan, self._jobs(writer, missing))) as updates:
            for update in updates:
                writer.add(update.unfinished)
                for record in update.records:
                    scorer.add(record)
                watch.see(update.records)
                writer.add(scorer.take(5 if len(scorer) > _GRADING_BACKLOG else 0))
                scorer.raise_failure()
                done, tokens = done + len(update.records), tokens + update.generated_tokens
                if unopened < _UNOPENED_TO_TELL <= unopened + update.unopened:
                    _warn_of_unopened(unopened + update.unopened, done - (self._total - left))
                unopened += update.unopened
                if progress:
                    rate = tokens / max(bar.format_dict["elapsed"], 1e-3)
                    bar.set_postfix_str(f"{rate:,.0f} tokens/s" if tokens else "", refresh=False)
                    bar.update(done * problems // self._total - bar.n)
        while scorer:
            writer.add(scorer.take(1))
            scorer.raise_failure()
        if 0 < unopened < _UNOPENED_TO_TELL:
            _warn_of_unopened(unopened, left)
        watch.warn(FEWEST)

    def _jobs(self, writer: Writer, missing: Mapping[str, list[int]]) -> Iterator[Job]:
        for problem in self._data:
            for sample in missing[problem.id]:
                record, seed = writer.stored((problem.id, sample)), self._plan.sample_seed(problem.id, sample)
                if record is None and self._logs:
                    record = self._logs.record(problem, sample, seed)
                yield Job(problem, record or Record(problem.id, sample, seed))

    def _missing(self, index: Mapping[Key, Stored]) -> dict[str, list[int]]:
        """Each problem's samples that lack a cell."""
        cells = frozenset(self._plan.grid.cells)
        whole = {key for key, where in index.items() if where.cells >= cells}
        return {key: [n for n in range(count) if (key, n) not in whole] for key, count in self._samples.items()}

    def _manifest(self, stored: Manifest | None) -> Manifest:
        if stored is not None:
            refuse_mixing(self.folder, stored, self._settings, self._data, self._plan, self._longest_prompt)
        manifest = stored or Manifest(self._settings)
        self._plan = resumed(self._plan, manifest.settings, self._source.chat.context, self._longest_prompt)
        return manifest

    def _check_prompts(self) -> int:
        """Raises what would otherwise surface hours into the run. Returns the length of the longest prompt."""
        chat, plan, longest = self._source.chat, self._plan, 0
        for rule in {trunk_of(rule): rule for rule in plan.grid.rules}.values():
            for problem in self._data:
                try:
                    longest = max(longest, len(chat.prompt(plan.messages(problem), plan.request(rule)).ids))
                except InputError as error:
                    raise InputError(f"problem {problem.id!r}: {error}", error.field) from None
        for rule in plan.grid.rules:
            request = plan.request(rule, plan.grid.thinking_budgets(rule)[0])
            prompt = chat.prompt(plan.messages(self._data[0]), request)
            if prompt.state.closed and request.thinking is not None:
                raise InputError(ALREADY_CLOSED, "thinking")
            chat.policy(prompt, request)
        return longest

    def _unspelled_sequences(self) -> dict[str, str]:
        """The text of each injected sequence that its rule does not spell out, for readers with no tokenizer."""
        chat, plan, texts = self._source.chat, self._plan, {}
        for rule in plan.grid.rules:
            request = plan.request(as_started(rule, chat.markers) if self._settings.model.by_chat else rule)
            text = chat.vocabulary.decode(
                chat.policy(chat.prompt(plan.messages(self._data[0]), request), request).inject
            )
            if text and text != self._settings.injected_text(rule):
                texts[rule.label] = text
        return texts


class _Watch:
    """Warns once of each rule under which many forced closes derail, as soon as that is clear."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._derailments = Derailments()
        self._warned: set[str] = set()

    def see(self, records: list[Record]) -> None:
        for record in records:
            self._derailments.add(record, self._manifest.settings.model.think_end)
        if records:
            self.warn(FEWEST_EARLY)

    def warn(self, fewest: int) -> None:
        for label in self._derailments.flagged(fewest):
            if label not in self._warned:
                self._warned.add(label)
                message = self._derailments.caveat(label, self._manifest.rules, self._manifest.settings)
                warnings.warn(message, ThinklabWarning, stacklevel=5)


def _warn_of_unopened(count: int, of: int) -> None:
    warnings.warn(UNOPENED.format(share=f"{count:,} of {of:,}"), ThinklabWarning, stacklevel=5)
