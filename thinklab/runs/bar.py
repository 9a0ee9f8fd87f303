"""Progress on standard error: a bar in a terminal or a notebook, and a line now and then in a log file."""

import sys
import time
from collections.abc import Callable

from tqdm.auto import tqdm

_FORMAT = "{percentage:3.0f}%|{bar}| {desc}"
_REDRAW_SECONDS = 0.25
_FEWEST_SECONDS, _MOST_SECONDS = 30.0, 900.0  # between a log's lines
_BRIEF_SECONDS = 2.0  # before a passing bar appears


class Bar:
    """Counts `unit` up to `total`. `remark` is called only when something is shown. A `passing` bar leaves no trace."""

    def __init__(
        self,
        total: int,
        unit: str,
        *,
        shown: bool,
        done: int = 0,
        remark: Callable[[], str] = str,
        passing: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._total, self._unit, self._done, self._remark = total, unit, done, remark
        self._shown, self._passing, self._clock, self._start = shown, passing, clock, clock()
        # A notebook's stream is no terminal, but it redraws a line as one does.
        redraws = shown and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))
        self._due = 0.0 if redraws else _FEWEST_SECONDS
        options = {"bar_format": _FORMAT, "leave": not passing, "delay": _BRIEF_SECONDS * passing}
        self._bar = tqdm(desc=self._text(), total=total, initial=done, miniters=0, **options) if redraws else None

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and not self._passing:
            self._show()
        if self._bar is not None:
            self._bar.close()

    def count(self, done: int) -> None:
        self._done = done
        if self._shown and (elapsed := self._clock() - self._start) >= self._due:
            rare = min(max(elapsed / 5, _FEWEST_SECONDS), _MOST_SECONDS)
            self._due = elapsed + (rare if self._bar is None else _REDRAW_SECONDS)
            self._show()

    def _show(self) -> None:
        if self._bar is None:
            print(self._text(), file=sys.stderr, flush=True)
        else:
            self._bar.set_description_str(self._text(), refresh=False)
            self._bar.update(self._done - self._bar.n)

    def _text(self) -> str:
        elapsed = tqdm.format_interval(self._clock() - self._start)
        return ", ".join(filter(None, [f"{self._done:,}/{self._total:,} {self._unit} in {elapsed}", self._remark()]))
