"""The states of DeltaNet and windowed layers, in the host's memory. `engine/states.py` says which a row uses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thinklab.engine.backends import host
from thinklab.engine.config import ModelConfig
from thinklab.engine.options import EngineOptions
from thinklab.engine.states import rows_that_fit
from thinklab.engine.step import PAGE, StateUse, Step, state_count

RECENT = 2 * PAGE  # a row's last page fits, with the 15 drafts that `load_model` allows
_FEWEST_ROWS, _ROWS = 4, 64  # more than that gain little on a CPU, and each takes tens of megabytes


class Span(NamedTuple):
    """A row's tokens in a step."""

    use: StateUse
    start: int
    end: int
    tokens: slice  # among those of the step


def spans(step: Step, first_token: np.ndarray) -> Iterator[Span]:
    rows = step.starts.tolist(), step.lengths.tolist(), first_token.tolist()
    for use, start, length, first in zip(step.states or (), *rows, strict=False):
        yield Span(use, start, start + length, slice(first, first + length))


class LayerStates:
    """A state has the last `kept` tokens' inputs to the layer, and in DeltaNet a matrix for each head.

    The last state, number -1, is never written. The arrays take memory only as they come into use.
    """

    def __init__(self, config: ModelConfig, index: int, rows: int, *, keeps_updates: bool) -> None:
        if (net := config.delta_net) and index in net.layers:
            self.kept, width = net.kernel - 1, net.input_width
            heads, key_dim, value_dim = net.value_heads, net.key_dim, net.value_dim
        else:
            assert config.window
            self.kept, width = config.window.size - 1, 2 * config.kv_heads * config.head_dim
            heads = key_dim = value_dim = 0
        self.matrices = np.zeros((state_count(rows) + 1, heads, key_dim, value_dim), np.float32)
        self._history = np.zeros((len(self.matrices), self.kept, width), np.float32)
        self._recent = np.zeros((rows, RECENT, width), np.float32)
        # The recent tokens' key, update and decay, for a back end that does not work them out again.
        self.updates = np.zeros((rows, heads, RECENT if keeps_updates else 0, key_dim + value_dim + 1), np.float32)
        self.nbytes = sum(array.nbytes for array in (self.matrices, self._history, self._recent, self.updates))

    def extend(self, span: Span, new: np.ndarray) -> np.ndarray:
        """Stores a row's `new` inputs. Returns all its inputs from `kept` tokens before its source on."""
        use, recent = span.use, self._recent[span.use.slot]
        inputs = np.concatenate([self._history[use.source], recent[np.arange(use.source_at, span.start) % RECENT], new])
        recent[np.arange(span.start, span.end)[-RECENT:] % RECENT] = new[-RECENT:]
        if moved := use.target_at - use.source_at:
            self._history[use.target] = inputs[moved : moved + self.kept]
        return inputs


class HostStates:
    """All such layers of a model."""

    def __init__(self, config: ModelConfig, rows: int, *, keeps_updates: bool = False) -> None:
        self.rows = rows
        self.layers = {i: LayerStates(config, i, rows, keeps_updates=keeps_updates) for i in config.stateful_layers}
        self.nbytes = sum(layer.nbytes for layer in self.layers.values())

    @classmethod
    def least_memory(cls, config: ModelConfig) -> int:
        """What must be free beside the weights for a small batch."""
        return int(2 * cls(config, _FEWEST_ROWS).nbytes / host.CACHE_SHARE)

    @classmethod
    def that_fit(cls, config: ModelConfig, options: EngineOptions, rows: int, *, keeps_updates: bool) -> "HostStates":
        """For `rows`, or for fewer unless the user chose them."""
        if config.stateful_layers:

            def needed(rows: int) -> int:
                return cls(config, rows, keeps_updates=keeps_updates).nbytes

            memory, token_bytes = int(host.available_bytes() * host.CACHE_SHARE), 2 * config.kv_values_per_token
            rows = rows_that_fit(min(rows, _ROWS), options.max_num_seqs, memory, needed, token_bytes)
        return cls(config, rows, keeps_updates=keeps_updates)
