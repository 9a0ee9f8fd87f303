"""Keeps Ctrl-C out of the moments in which a sweep saves."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_GRACE_SECONDS = 10.0  # for an interrupt to unwind as far as the save; one that something swallowed can be repeated


class Interrupts:
    """Within its `with` block, Ctrl-C waits for the end of `held`, and a second one adds nothing to the first."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._held = self._waiting = False
        self._raised_at = -_GRACE_SECONDS

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._held = True
        try:
            yield
        finally:
            self._held = False
        if self._waiting:
            self._waiting = False
            self._on_signal(signal.SIGINT, None)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() - self._raised_at < _GRACE_SECONDS:
            return
        if self._held:
            self._waiting = True
            return
        before, self._raised_at = self._raised_at, time.monotonic()
        self._handler(number, frame)
        self._raised_at = before  # a program's own handler may not raise
