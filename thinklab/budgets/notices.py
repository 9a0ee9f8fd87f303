"""Warnings about one request. A server sends them to its client, and Python's filters are shared by all threads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from thinklab.errors import ThinklabWarning

_collected: ContextVar[list[str] | None] = ContextVar("notices", default=None)


def notify(message: str, stacklevel: int) -> None:
    if (notices := _collected.get()) is None:
        warnings.warn(message, ThinklabWarning, stacklevel=stacklevel + 1)
    else:
        notices.append(message)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Takes this thread's notices, which are then no Python warnings."""
    notices: list[str] = []
    token = _collected.set(notices)
    try:
        yield notices
    finally:
        _collected.reset(token)
