"""Grade replies beside generation."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from thinklab.tasks.grading import Grade, grade

Grader = str | Callable[[str, str], bool | Grade] | None


class GradingPool:
    """Grades in the background: by each problem's kind, by a named kind, or by the user's function."""

    def __init__(self, grader: Grader = None) -> None:
        self._grader = grader
        self.name = "auto" if grader is None else grader if isinstance(grader, str) else grader.__name__
        self._threads = ThreadPoolExecutor(1)

    def __enter__(self) -> "GradingPool":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._threads.shutdown(wait=error is None, cancel_futures=error is not None)

    def submit(self, reply: str, answer: str, kind: str = "math", truncated: bool = False) -> Future[Grade]:
        """Return the future grade at once."""
        return self._threads.submit(self._grade, reply, answer, kind, truncated)

    def _grade(self, reply: str, answer: str, kind: str, truncated: bool) -> Grade:
        if not callable(self._grader):
            return grade(reply, answer, self._grader or kind, truncated)
        result = self._grader(reply, answer)
        return result if isinstance(result, Grade) else Grade(bool(result), reply.strip() or None)
