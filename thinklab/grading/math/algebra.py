"""Compare expressions in a child process. A thread cannot be stopped inside SymPy's big integers; a process can.

It is a plain subprocess, because pools built on `multiprocessing` cannot start inside another pool's worker.
"""

import atexit
import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from thinklab.errors import ThinklabError

SECONDS = 5.0
PROCESSES = 2
_START_SECONDS = 120.0
_INSTALL = "Install it with: pip install 'math-verify[antlr4_13_2]>=0.9,<0.10'"


class _Process:
    """One child, started by the thread that reads its replies: Linux ends the child when that thread ends."""

    def __init__(self) -> None:
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._child: subprocess.Popen[str] | None = None
        self._stopped = False
        threading.Thread(target=self._serve, name="thinklab-algebra", daemon=True).start()

    def _serve(self) -> None:
        # -P keeps this folder's modules from shadowing others; a new session keeps Ctrl-C for the parent.
        command = [sys.executable, "-P", str(Path(__file__).with_name("algebra_worker.py"))]
        try:
            with subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(str(entry) for entry in sys.path if entry)},
            ) as self._child:
                assert self._child.stdout is not None
                if self._stopped:
                    self._child.kill()
                for line in self._child.stdout:
                    self._replies.put(line.strip())
        except OSError as error:
            self._replies.put(str(error))
        finally:
            self._replies.put("")

    def _reply(self, seconds: float) -> str | None:
        """Return the child's next line: empty if it has died, and None if it is too slow."""
        try:
            return self._replies.get(timeout=seconds)
        except queue.Empty:
            return None

    def wait_until_ready(self) -> None:
        if (reply := self._reply(_START_SECONDS)) != "ready":
            raise ThinklabError(f"math-verify did not start ({reply or 'no reply from its process'}). {_INSTALL}")

    def ask(self, predicted: str, gold: str, seconds: float) -> str | None:
        assert self._child is not None
        with contextlib.suppress(OSError, ValueError):  # it died, and the reply below says so
            print(json.dumps([predicted, gold, seconds]), file=self._child.stdin, flush=True)
        return self._reply(seconds)

    def stop(self) -> None:
        self._stopped = True
        if self._child is not None:
            self._child.kill()
            self._child.wait()


_idle: list[_Process] = []
_slots = threading.BoundedSemaphore(PROCESSES)
_pooled: ContextVar[float | None] = ContextVar("seconds", default=None)


@contextlib.contextmanager
def pooled(seconds: float | None) -> Iterator[None]:
    """For a thread of a pool, which has its own time limit, and itself limits how many comparisons run at once."""
    token = _pooled.set(seconds or SECONDS)
    try:
        yield
    finally:
        _pooled.reset(token)


def time_limit() -> float:
    return _pooled.get() or SECONDS


@lru_cache(maxsize=4096)
def equivalent(predicted: str, gold: str) -> bool | None:
    """Whether two LaTeX expressions are one answer; None if that was not decided within the time limit."""
    if find_spec("math_verify") is None:
        raise ThinklabError(
            f"Comparing {predicted[:80]!r} with {gold[:80]!r} needs math-verify, which is missing. {_INSTALL}"
        )
    with contextlib.nullcontext() if _pooled.get() else _slots:
        reply = _ask(_take_idle(), predicted, gold)
        if reply == "":  # the child had died, perhaps while idle, which says nothing about the answer
            reply = _ask(None, predicted, gold)
    return {"true": True, "false": False}.get(reply or "")


def _ask(process: _Process | None, predicted: str, gold: str) -> str | None:
    reply = None
    try:
        if process is None:
            process = _Process()
            process.wait_until_ready()
        reply = process.ask(predicted, gold, time_limit())
    finally:
        if process and reply:
            _idle.append(process)
        elif process:
            process.stop()
    return reply


def _take_idle() -> _Process | None:
    with contextlib.suppress(IndexError):
        return _idle.pop()
    return None


@atexit.register
def stop_idle() -> None:
    """End the children that have nothing to do. The next comparison starts another."""
    while process := _take_idle():
        process.stop()


def _forget_children() -> None:
    global _slots
    _idle.clear()
    _slots = threading.BoundedSemaphore(PROCESSES)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_children)
