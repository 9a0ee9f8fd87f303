"""Runs the coroutines of async graders."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def run(awaitable: Awaitable[Any], abandoned: Future[Any]) -> Any:
    """Returns only when the coroutine has really ended. It is cancelled once `abandoned` is done.

    All share one loop for the life of the process, since an async client is bound to the loop of its first use.
    """
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="thinklab-async-graders", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(_awaited(awaitable, abandoned), _loop).result()


async def _awaited(awaitable: Awaitable[Any], abandoned: Future[Any]) -> Any:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    abandoned.add_done_callback(lambda _: loop.call_soon_threadsafe(task.cancel))
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop
        raise RuntimeError(repr(error)) from error
