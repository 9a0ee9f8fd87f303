"""Launches `kernels/sample.cu`."""

from typing import Any

from thinklab.engine.backends.cuda.driver import Launcher
from thinklab.ops.kernels import load_kernel

_THREADS = 1024
_FEWEST_LOGITS = 8 * _THREADS  # of a block: for fewer, meeting the others costs more than it saves


def sample(launch: Launcher, logits: Any, rows: int, width: int, *arrays: Any) -> None:
    """`arrays` are the kernel's arguments between the logits and the sizes."""
    vocabulary = logits.shape[1]
    room = min(launch.multiprocessors // (rows * width), vocabulary // _FEWEST_LOGITS) if launch.hopper else 1
    blocks = next((count for count in (8, 4, 2) if count <= room), 1)
    launch(
        load_kernel("sample"), (blocks, rows * width), _THREADS, logits, *arrays, vocabulary, width, cluster=(blocks, 1)
    )
