"""The errors and the warning that thinklab raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial


class ThinklabError(Exception):
    """A failure whose message names its cause. The command line and a notebook show it without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return _in_brief(self)


class InputError(ThinklabError, ValueError):
    """A bad argument, file or request. `field` names the request field at fault, if there is one."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class BackendError(ThinklabError, RuntimeError):
    """The hardware, library or server that should generate tokens cannot."""


class CellFault(BackendError):
    """The outputs so far show that a cell would not be what its name says."""


class ThinklabWarning(UserWarning):
    """The work goes on, but not quite as it was asked for."""


@contextmanager
def brief_interrupts() -> Iterator[None]:
    """A notebook shows an interrupt of this block without a traceback, too."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        vars(interrupt)["_render_traceback_"] = partial(_in_brief, interrupt)
        raise


def _in_brief(error: BaseException) -> list[str]:
    """The lines that IPython shows in place of a traceback. `%debug` still has the frames."""
    return [": ".join(filter(None, [type(error).__name__, str(error)])), *getattr(error, "__notes__", ())]
