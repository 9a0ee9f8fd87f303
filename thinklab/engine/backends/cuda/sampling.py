"""Launches `kernels/penalize.cu` and `kernels/sample.cu`."""

from typing import Any, NamedTuple

import cupy
import numpy as np

from thinklab.engine.backends.cuda.driver import Launcher
from thinklab.engine.penalties import Penalties
from thinklab.ops.kernels import load_kernel

_THREADS = 1024
_FEWEST_LOGITS = 8 * _THREADS  # of a block: for fewer, meeting the others costs more than it saves


class Penalizer:
    """Holds a step's penalties on the GPU. Its memory grows with them, so a model that uses none takes little."""

    def __init__(self, rows: int) -> None:
        words = rows, rows, 2 * rows + 1, 0, 4 * rows, 0  # of each array of `Penalties`
        self._arrays = [cupy.zeros(size, np.int32) for size in words]
        self._copy = cupy.zeros(0, np.float32)

    def reserve_copy(self, size: int) -> bool:
        """Makes room for `copied`. Returns whether the memory has moved."""
        if moved := size > len(self._copy):
            self._copy = cupy.empty(size, np.float32)
        return moved

    def copied(self, logits: Any) -> Any:
        """The logits as they are before the penalties, which a token's score is taken from."""
        self._copy.data.copy_from_device_async(logits.data, logits.nbytes)
        return self._copy

    def upload(self, penalties: Penalties) -> bool:
        """Returns whether the memory has moved, which outdates the graphs."""
        moved = False
        for index, array in enumerate(penalties):
            words = np.frombuffer(array.tobytes(), np.int32)
            if len(words) > len(self._arrays[index]):
                self._arrays[index], moved = cupy.empty(max(4 * len(words), 1 << 20), np.int32), True
            if len(words):
                self._arrays[index][: len(words)].set(words)
        return moved

    def __call__(self, launch: Launcher, logits: Any, draws: int, width: int, *arrays: Any, history: int) -> None:
        """`arrays` are the kernel's arguments between the penalties and the sizes."""
        arguments = logits, *self._arrays, *arrays, logits.shape[1], width, history
        launch(load_kernel("penalize"), (draws,), 256, *arguments)


class Scoring(NamedTuple):
    """The kernel's struct of that name."""

    logits: Any = None
    counts: Any = None
    history: Any = None
    length: int = 0


def sample(launch: Launcher, logits: Any, draws: int, width: int, *arrays: Any, scoring: Scoring | None = None) -> None:
    """`arrays` are the kernel's arguments between the logits and the scoring."""
    vocabulary = logits.shape[1]
    # A cluster lies within one group of multiprocessors, so those larger than a pair cannot fill the card.
    room = max(launch.multiprocessors * 7 // 8 // draws, min(launch.multiprocessors // draws, 2))
    room = min(room, vocabulary // _FEWEST_LOGITS) if launch.hopper else 1
    blocks = next((count for count in (8, 6, 4, 3, 2) if count <= room), 1)
    arguments = logits, *arrays, scoring or Scoring(), vocabulary, width
    launch(load_kernel("sample"), (blocks, draws), _THREADS, *arguments, cluster=(blocks, 1))
