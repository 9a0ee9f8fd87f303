"""Imports Paddle, and undoes what that import does to the process."""

import logging
import os
import signal
import threading
import warnings
from typing import Any


def _import_paddle() -> Any:
    root = logging.getLogger()
    level, handlers, threads = root.level, root.handlers[:], os.environ.get("OMP_NUM_THREADS")
    on_terminate = signal.getsignal(signal.SIGTERM)
    os.environ["OMP_NUM_THREADS"] = "1"  # it complains of any other value; the back end sets its threads itself
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about ccache, which only its extension builder uses
            import paddle
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers
        if threads is None:
            del os.environ["OMP_NUM_THREADS"]
        else:
            os.environ["OMP_NUM_THREADS"] = threads
    paddle.disable_signal_handler()  # it would answer a plain SIGTERM with a C++ traceback
    if callable(on_terminate) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)
    return paddle


paddle = _import_paddle()
