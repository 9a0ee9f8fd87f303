"""Call a user's grading function under a time limit.

It runs on a thread, not in a process, so that closures, notebook functions and open clients all work.
"""

import contextlib
import ctypes
import hashlib
import inspect
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from thinklab.errors import InputError
from thinklab.grading.kinds import Grade

GraderFunction = Callable[..., bool | Grade]
# Takes the result and, if the call failed, the cause and its details.
Report = Callable[[bool | Grade, tuple[str, str] | None], None]

_PATIENCE_SECONDS = 0.25  # calls overlap only once one has taken this long
_MAX_OVERLAP = 8
_MAX_TIMEOUTS_IN_A_ROW = 16


class _Call(threading.Thread):
    def __init__(self, function: Callable[[], Any], report: Report, seconds: float) -> None:
        super().__init__(name="thinklab-grader", daemon=True)
        self._function, self._report = function, report
        self._unreported = threading.Lock()
        self.deadline = time.monotonic() + seconds

    def run(self) -> None:
        try:
            result = self._function()
            if isinstance(result, Grade):
                outcome: tuple[bool | Grade, tuple[str, str] | None] = result, None
            elif not isinstance(result, str) and result in (True, False):
                outcome = bool(result), None
            else:
                outcome = False, ("returned no verdict", f"it returned {result!r:.80}, not True, False or a Grade")
        except BaseException as error:
            outcome = False, ("raised", f"it raised {error!r:.300}")
        if self._unreported.acquire(blocking=False):
            self._report(*outcome)

    def abandon(self) -> bool:
        """Interrupt the call at its next line of Python, unless it has just finished."""
        if not self._unreported.acquire(blocking=False):
            return False
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(SystemExit))
        return True

    def time_out(self, seconds: float) -> bool:
        if abandoned := self.abandon():
            self._report(False, ("timed out", f"it timed out after {seconds:g} s"))
        return abandoned


class UserGrader:
    """Runs `function(reply, answer)`, with `truncated=` too if it has that parameter."""

    def __init__(self, function: GraderFunction, seconds: float) -> None:
        if not seconds > 0:
            raise InputError(f"The grader's timeout must be above 0 seconds, not {seconds!r}.", field="grader")
        self._function, self._seconds = function, seconds
        self.takes_truncated = _takes_truncated(function)
        self.name = _name(function)
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Report] | None] = queue.SimpleQueue()
        self._first = threading.Lock()
        self._closed = False

    def submit(self, reply: str, answer: str, truncated: bool, report: Report) -> None:
        """Queue a call. `report` is called once, from another thread."""
        options = {"truncated": truncated} if self.takes_truncated else {}
        self._calls.put((partial(self._function, reply, answer, **options), report))
        if self._first.acquire(blocking=False):
            threading.Thread(target=self._supervise, name="thinklab-grading", daemon=True).start()

    def close(self) -> None:
        """Drop the calls that remain, without waiting."""
        self._closed = True
        self._calls.put(None)

    def _supervise(self) -> None:
        running: list[_Call] = []
        timeouts = 0
        while not self._closed:
            for call in list(running):
                if not call.is_alive():
                    timeouts = 0
                    running.remove(call)
                elif time.monotonic() > call.deadline:
                    timeouts += call.time_out(self._seconds)
                    running.remove(call)
            if len(running) >= _MAX_OVERLAP:
                running[0].join(0.05)
                continue
            with contextlib.suppress(queue.Empty):
                if (task := self._calls.get(timeout=0.05 if running else None)) is None:
                    break
                if timeouts >= _MAX_TIMEOUTS_IN_A_ROW:
                    task[1](False, (f"not tried after {_MAX_TIMEOUTS_IN_A_ROW} timeouts in a row", "it timed out"))
                    continue
                running.append(call := _Call(*task, self._seconds))
                call.start()
                call.join(min(_PATIENCE_SECONDS, self._seconds))
        for call in running:
            call.abandon()


def _takes_truncated(function: GraderFunction) -> bool:
    if inspect.iscoroutinefunction(function):
        raise InputError("The grader must be a plain function, not an async one.", field="grader")
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in
        return False
    options = {"truncated": False} if "truncated" in signature.parameters else {}
    try:
        signature.bind("reply", "answer", **options)
    except TypeError:
        raise InputError(f"The grader must take (reply, answer), not {signature}.", field="grader") from None
    return bool(options)


def _name(function: Any) -> str:
    """Return the function's name and a digest of its code, so that a run can tell an edited grader from its own."""
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"{name}#{hashlib.sha256(_describe(code).encode()).hexdigest()[:8]}" if code else name


def _describe(value: Any) -> str:
    """Describe code without its file, line numbers, addresses or hash order."""
    if isinstance(value, CodeType):
        return ascii((value.co_code, value.co_names, [_describe(each) for each in value.co_consts]))
    return ascii(sorted(map(ascii, value)) if isinstance(value, frozenset) else value)
