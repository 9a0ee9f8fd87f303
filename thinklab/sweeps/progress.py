"""Progress: a bar in a terminal or a notebook, and a line now and then in a log file."""

import math
import sys
import time
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from tqdm import tqdm

from thinklab.runs.manifest import Pace
from thinklab.sweeps.sources.base import Job, SourceUpdate

_FORMAT = "{percentage:3.0f}%|{bar}| {desc}"
_REDRAW_SECONDS = 0.25
_FEWEST_SECONDS, _MOST_SECONDS = 30.0, 900.0  # between a log's lines
_TRANSIENT_SECONDS = 2.0  # before a transient bar appears
_FEWEST_FINISHED = 3
_WIDE_SPREAD = 0.25  # of the finished lengths, as a share of their mean. From here on, expect a long tail.

Draw = Callable[[float, str], None]  # shows the share that is done, and a text


def in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


class Bar:
    """Counts `unit` up to `total`. `remark` is called only for what is shown. A `transient` bar leaves no line.

    It goes to standard error, unless it is given a way to `draw` itself.
    """

    def __init__(
        self,
        total: int,
        unit: str,
        *,
        shown: bool,
        done: int = 0,
        remark: Callable[[], str] = str,
        transient: bool = False,
        draw: Draw | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._total, self._unit, self._done, self._remark = total, unit, done, remark
        self._shown, self._transient, self._clock, self._start = shown, transient, clock, clock()
        self._bar, self._draw, self._due = None, draw, _FEWEST_SECONDS
        if draw:
            self._due = 0.0
            self.count(done)
        elif shown and (sys.stderr.isatty() or in_notebook()):  # a notebook redraws a line as a terminal does
            options = {"bar_format": _FORMAT, "leave": not transient, "delay": _TRANSIENT_SECONDS if transient else 0}
            self._bar, self._due = tqdm(desc=self._text(), total=total, initial=done, miniters=0, **options), 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def count(self, done: int) -> None:
        self._done = done
        if self._shown and (elapsed := self._clock() - self._start) >= self._due:
            between_lines = min(max(elapsed / 5, _FEWEST_SECONDS), _MOST_SECONDS)
            self._due = elapsed + (between_lines if self._bar is None and not self._draw else _REDRAW_SECONDS)
            self._show()

    def close(self) -> None:
        if self._shown and not self._transient:
            self._show()
        if self._bar is not None:
            self._bar.close()

    def _show(self) -> None:
        if self._draw:
            self._draw(self._done / self._total, self._text())
        elif self._bar is None:
            print(self._text(), file=sys.stderr, flush=True)
        else:
            self._bar.set_description_str(self._text(), refresh=False)
            self._bar.update(self._done - self._bar.n)

    def _text(self) -> str:
        elapsed = tqdm.format_interval(self._clock() - self._start)
        return ", ".join(filter(None, [f"{self._done:,}/{self._total:,} {self._unit} in {elapsed}", self._remark()]))


class SweepProgress:
    """A sweep's bar, with its speed and its time left. It counts samples, and shows them as a share of `problems`.

    The samples of the `forecast` are to be generated, and `stored` ones are whole already.
    """

    def __init__(
        self, problems: int, unit: str, stored: int, forecast: "Forecast", *, shown: bool, draw: Draw | None
    ) -> None:
        self._problems, self._finished, self._total = problems, stored, stored + forecast.samples
        self._stopped = False
        self._forecast, self._start = forecast, time.monotonic()
        self._bar = Bar(problems, unit, shown=shown, done=self._problems_done, remark=self._outlook, draw=draw)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._stopped = error is not None
        self._bar.close()

    def watching(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """The same jobs. The forecast learns when each is taken."""
        for job in jobs:
            longest = max((len(branch.tokens) for branch in job.record.branches), default=0)
            self._forecast.begin(job.record.key, min(longest, job.record.generated_tokens))  # a logged trunk took none
            yield job

    def advance(self, update: SourceUpdate) -> None:
        self._finished += len(update.records)
        keys = [record.key for record in update.records]
        self._forecast.advance(time.monotonic() - self._start, update.steps, update.generated_tokens, keys)
        self._bar.count(self._problems_done)

    @property
    def _problems_done(self) -> int:
        return self._finished * self._problems // self._total

    def _outlook(self) -> str:
        if self._stopped:
            outlook = "stopped"
        elif self._finished == self._total:
            outlook = "none left"
        else:
            outlook = str(self._forecast.time_left() or "time left not known yet")
        rate = self._forecast.tokens_per_second
        if not rate:
            return outlook
        return f"{rate:,.{1 if rate < 10 else 0}f} tokens/s, {outlook}"


class _Guess(NamedTuple):
    growth: float  # how many times its age a sample still has to go, where lengths have a long tail
    fixed: float  # the share of a step's time that a nearly empty batch still takes
    slowdown: float  # of the machine


_GUESSES = _Guess(0.7, 0.2, 0.85), _Guess(1.7, 0.3, 1.0), _Guess(4.0, 0.9, 1.25)


class TimeLeft(NamedTuple):
    """In seconds. The truth should lie between `low` and `high` about four times in five."""

    low: float
    likely: float
    high: float

    def __str__(self) -> str:
        return f"{self.in_words} left"

    @property
    def in_words(self) -> str:
        (low, low_unit), (high, unit) = _rounded(self.low), _rounded(self.high)
        if self.high < 1.4 * self.low or self.high <= 10 or (low, low_unit) == (high, unit):
            return "about {:g} {}".format(*_rounded(self.likely))
        return f"{low:g}{'' if low_unit == unit else f' {low_unit}'} to {high:g} {unit}"


class Expected(NamedTuple):
    """What some work will take, by the stored rows of so many `problems`, and by an earlier call on this machine."""

    tokens: np.ndarray  # low, likely and high
    problems: int
    pace: Pace | None

    def time_left(self, generated: float = 0.0) -> TimeLeft | None:
        if not (pace := self.pace):
            return None if self.tokens.any() else TimeLeft(0, 0, 0)
        scale = self.tokens / pace.tokens
        tail = pace.tail * np.minimum(scale, scale ** np.array([0.1, 0.25, 0.5]))  # more samples have a longer longest
        seconds = (self.tokens - generated).clip(0) * pace.per_token + tail
        return TimeLeft(*(seconds * [0.75, 1, 1.4]).tolist())


class _Work(NamedTuple):
    seconds: float = 0.0
    steps: float = 0.0
    tokens: float = 0.0
    load: float = 0.0  # the samples under way, summed over the steps
    context: float = 0.0  # the same of their ages


class Forecast:
    """The time left for `samples` samples of up to `longest` steps each. Times are seconds since the start.

    Counting finished samples misleads: a batch finishes nothing for a long time, then its short samples all at once,
    and its last long ones run almost alone. So this estimates the steps that are left from the lengths so far.

    In a step, every output under way gains a token. A server does not show its steps, so there a second stands for one.
    What is `expected` of them stands until this call has seen as much as that rests on.
    """

    def __init__(self, samples: int, longest: float = math.inf, expected: Expected | None = None) -> None:
        self.samples, self._waiting, self._longest, self._expected = samples, samples, longest, expected
        self._births: dict[Hashable, float] = {}  # the step at which each open sample was of age 0
        self._lengths = array("d")  # of the finished ones
        self._total = _Work()
        self._history = [self._total]
        self._answered = False  # set only for a server

    def begin(self, key: Hashable, head_start: int = 0) -> None:
        """`head_start` is the number of steps that an interrupted call has already taken for this sample."""
        self._births[key] = self._total.steps - head_start
        self._waiting -= 1

    def advance(self, seconds: float, steps: float | None, tokens: int, finished: Iterable[Hashable]) -> None:
        """`steps` and `tokens` are those since the last call."""
        was, finished = self._total, list(finished)
        if steps is None and self._answered:
            steps = seconds - was.seconds
        elif steps is None:  # a server may be warming up until its first answer, so ages count from then
            steps, self._longest, self._answered = 0.0, math.inf, bool(finished)
            self._births = dict.fromkeys(self._births, 0.0)
        load, ages = len(self._births), len(self._births) * (was.steps + steps / 2) - sum(self._births.values())
        gained = steps, tokens, steps * load, steps * ages
        self._total = _Work(seconds, *(before + more for before, more in zip(was[1:], gained, strict=True)))
        if self._total.steps > 1.02 * self._history[-1].steps:
            self._history.append(self._total)
        for key in finished:
            birth = self._births.pop(key)
            # A server's first samples seem too short, so they count only if no others are to come.
            if not (self._answered and birth == 0 and self._waiting):
                self._lengths.append(self._total.steps - birth)

    @property
    def tokens_per_second(self) -> float:
        """Of late, or of all the time once the sweep is over."""
        span = self._recent() if self._births or self._waiting else self._total
        return span.tokens / max(span.seconds, 1e-3)

    def time_left(self) -> TimeLeft | None:
        """None while there is too little to go by."""
        recent, expected, generated = self._recent(), self._expected, self._total.tokens
        is_early = len(self._lengths) < _FEWEST_FINISHED or not recent.load or not any(self._lengths)
        known = expected.problems if expected else 0  # of an interrupted run, only one or two may count
        has_seen_less = known >= _FEWEST_FINISHED and len(self._lengths) < max(known, len(self._births))
        if expected and (is_early or has_seen_less) and generated < expected.tokens[0]:
            own = Pace("", generated, recent.seconds / recent.tokens, 0.0) if recent.tokens else None
            return expected._replace(pace=expected.pace or own).time_left(generated)
        return None if is_early else TimeLeft(*(self._seconds(guess, recent) for guess in _GUESSES))

    def pace(self, machine: str, rows: int | None) -> Pace | None:
        """Of the work so far. `rows` is the size of a full batch, where that is known."""
        total, history = self._total, [*self._history, self._total]
        if not total.tokens:
            return None
        if rows and total.steps and not self._answered:
            # A step takes a fixed time, which a full batch shares, and more for each output and for its length.
            spans = np.diff([work for work in history if work.tokens > 0.1 * total.tokens] + [total], axis=0)
            seconds, steps, tokens, _, context = (spans / np.sqrt(spans[:, :1] + 1e-9)).T
            fit = np.linalg.lstsq(np.column_stack([steps, tokens, context]), seconds)[0]
            fixed = np.clip(fit[0], 0, total.seconds / total.steps)
            per_token = (total.seconds - fixed * total.steps) / total.tokens + fixed / rows
        else:
            busy = next(work for work in history if work.tokens >= 0.7 * total.tokens)
            per_token = busy.seconds / busy.tokens
        return Pace(machine, total.tokens, float(per_token), float(max(total.seconds - per_token * total.tokens, 0)))

    def _seconds(self, guess: _Guess, recent: _Work) -> float:
        finished, ages = np.array(self._lengths), self._total.steps - np.array(list(self._births.values()))
        # Short samples finish first, so the mean of the finished ones alone is far too low.
        growth = guess.growth
        if len(finished) > len(ages):  # enough have finished to show that lengths are even
            growth *= min(finished.std() / finished.mean() / _WIDE_SPREAD, 1)
        ends = np.maximum((1 + growth) * ages, finished.mean())
        ends = np.minimum(ends, np.maximum(self._longest, 1.02 * ages))
        load = (ends - ages).sum() + self._waiting * np.append(finished, ends).mean()
        full_steps = load * recent.steps / recent.load  # if the batch stayed as full as of late
        steps = max(full_steps, (ends - ages).max(initial=0))
        return float(full_steps + guess.fixed * (steps - full_steps)) * guess.slowdown * recent.seconds / recent.steps

    def _recent(self) -> _Work:
        """The last quarter of the steps, which leaves out a slow start however long that took."""
        earlier = [work for work in self._history if work.steps <= 0.75 * self._total.steps][-1]
        return _Work(*(now - then for now, then in zip(self._total, earlier, strict=True)))


def _rounded(seconds: float) -> tuple[float, str]:
    """No more exactly than a forecast deserves."""
    if seconds < 57.5:
        return max(5 * round(seconds / 5), 5), "s"
    if (minutes := seconds / 60) < 92.5:
        return round(minutes) if minutes < 20 else 5 * round(minutes / 5), "min"
    hours = minutes / 60
    return (round(2 * hours) / 2 if hours < 10 else round(hours), "h") if hours < 72 else (round(hours / 24), "days")
