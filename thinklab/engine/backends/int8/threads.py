"""One set of threads for the products and the kernels. Two pools that spin would fight over the cores."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

_WORTH_A_THREAD = 1 << 17  # values; on fewer, a kernel is done before another thread has woken


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count, "thinklab-int8")

    def each(self, work: Callable[[Any], object], items: Sequence[Any]) -> None:
        """Calls `work` on every item. A thread takes the next one when it is free, so a busy core holds none back."""
        waiting = iter(items)

        def drain() -> None:
            for item in waiting:
                work(item)

        helpers = [self._pool.submit(drain) for _ in range(min(self.count, len(items)) - 1)]
        try:
            drain()
        finally:
            deque(waiting, 0)  # after an error or Ctrl-C, the helpers take no more
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()

    def over_rows(self, work: Callable[[slice], object], array: Any) -> None:
        """Calls `work` on slices that cover the rows of `array`."""
        parts = max(min(self.count, array.size // _WORTH_A_THREAD), 1)
        self.each(work, [slice(len(array) * i // parts, len(array) * (i + 1) // parts) for i in range(parts)])
