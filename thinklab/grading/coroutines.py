"""Runs the coroutines of async graders."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def start(awaitable: Awaitable[Any]) -> Future[Any]:
    """All share one loop for the life of the process, since an async client is bound to the loop of its first use."""
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="thinklab-async-graders", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(_awaited(awaitable), _loop)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop
        raise RuntimeError(repr(error)) from error
