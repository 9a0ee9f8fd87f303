"""What a sweep tells the user while it runs: its progress, and faults that should not wait for its end."""

import time
import warnings
from collections.abc import Iterable, Iterator

from thinklab.budgets.formats import format_opening
from thinklab.chat.model import UNOPENED
from thinklab.errors import InputError, ThinklabWarning
from thinklab.runs.bar import Bar
from thinklab.runs.derailment import CLOSES_TO_READ, FEWEST, FEWEST_EARLY, Derailments, own_closes
from thinklab.runs.manifest import Manifest
from thinklab.runs.off import OffOutputs
from thinklab.runs.record import Record
from thinklab.runs.store import Store
from thinklab.sweeps.forecast import Forecast
from thinklab.sweeps.sources.base import Job, Progress

_UNOPENED_TO_TELL = 10  # outputs without a thinking block; from here on it is said at once, not hours later


class Watch:
    """`left` of the `total` samples of `problems` problems are still to be generated, in up to `longest` tokens."""

    def __init__(
        self, manifest: Manifest, store: Store, problems: int, left: int, total: int, longest: int, *, bar: bool
    ) -> None:
        self._manifest, self._store = manifest, store
        self._problems, self._before, self._total = problems, total - left, total
        self._finished = self._unopened = 0
        self._derailments, self._off = Derailments(), OffOutputs()
        self._warned: set[str] = set()
        self._stopped = False
        self._forecast, self._start = Forecast(left, longest), time.monotonic()
        self._bar = Bar(problems, "problems", shown=bar, done=self._done, remark=self._outlook)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._stopped = error is not None
        self._bar.__exit__()
        if error is None:
            if 0 < self._unopened < _UNOPENED_TO_TELL:
                self._warn_of_unopened()
            self._warn_of_derailments(FEWEST)

    def taking(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """The same jobs. It notes when each is taken."""
        for job in jobs:
            longest = max((len(branch.tokens) for branch in job.record.branches), default=0)
            self._forecast.begin(job.record.key, min(longest, job.record.generated_tokens))  # a logged trunk took none
            yield job

    def refuse_unread_thinking(self, records: list[Record]) -> None:
        """A model may think only under some prompts, so that nothing showed its markers when it was loaded."""
        if self._manifest.settings.model.think_end is not None:
            return
        replies = (row.outcome.reply for record in records for row in record.rows.values())
        if seen := next(filter(None, map(format_opening, replies)), None):
            raise InputError(
                f"outputs begin with {seen.start!r}, but no thinking format was found for this model, so their "
                f"thinking would be counted and graded as the response. Give think_start={seen.start!r} and "
                f"think_end={seen.end!r} where you load the model, and another out=",
                "think_start",
            )

    def see(self, update: Progress) -> None:
        self._finished += len(update.records)
        finished = (record.key for record in update.records)
        self._forecast.advance(time.monotonic() - self._start, update.steps, update.generated_tokens, finished)
        self._unopened += update.unopened
        if self._unopened - update.unopened < _UNOPENED_TO_TELL <= self._unopened:
            self._warn_of_unopened()
        for record in update.records:
            self._derailments.add(record, self._manifest.settings.model.think_end)
            self._off.add(record)
        if update.records:
            self._warn_of_derailments(FEWEST_EARLY)
        self._bar.count(self._done)

    def _outlook(self) -> str:
        rate = self._forecast.tokens_per_second
        speed = f"{rate:,.{int(rate < 10)}f} tokens/s, " if rate else ""
        if self._stopped:
            return f"{speed}stopped"
        if self._before + self._finished == self._total:
            return f"{speed}none left"
        return f"{speed}{self._forecast.time_left() or 'time left not known yet'}"

    @property
    def _done(self) -> int:
        return (self._before + self._finished) * self._problems // self._total

    def _warn_of_unopened(self) -> None:
        warnings.warn(UNOPENED.format(share=f"{self._unopened:,} of {self._finished:,}"), ThinklabWarning, stacklevel=6)

    def _warn_of_derailments(self, fewest: int) -> None:
        """Once for each rule."""
        found, settings = self._derailments, self._manifest.settings
        for label in found.flagged(fewest):
            if label not in self._warned:
                self._warned.add(label)
                if not found.closes:  # where a run is extended, the trunks are among what is stored
                    stored = map(self._store.record, list(self._store.parts)[:CLOSES_TO_READ])
                    found.closes += own_closes(stored, settings.model.think_end)
                warnings.warn(found.caveat(label, self._manifest.rules, settings), ThinklabWarning, stacklevel=6)
        for label, caveat in self._off.caveats(fewest).items():
            if label not in self._warned:
                self._warned.add(label)
                warnings.warn(caveat, ThinklabWarning, stacklevel=6)
