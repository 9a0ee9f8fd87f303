"""DeltaNet and windowed layers on the GPU: their states' memory, and their launches. See `kernels/states.cuh`."""

from typing import Any

import numpy as np

from thinklab.engine.backends.cuda.cache import growing, grown
from thinklab.engine.backends.cuda.driver import Launcher
from thinklab.engine.backends.cuda.inputs import Shape
from thinklab.engine.backends.cuda.products import head_constants
from thinklab.engine.config import ModelConfig
from thinklab.engine.step import PAGE, StateUse, state_count
from thinklab.engine.weights import DeltaRule
from thinklab.ops.kernels import load_kernel

_RECENT, _HEAD = 2 * PAGE, 128  # as in the kernels, which check the sizes below
_FIRST_ROWS, _GROWTH = 4, 4


def state_bytes(config: ModelConfig, rows: int) -> int:
    """The most that a batch of `rows` takes."""
    sizes = (_sizes(config, index) for index in config.stateful_layers)
    return sum(state_count(rows) * size["STATE_BYTES"] + rows * size["RING_BYTES"] for size in sizes)


def _sizes(config: ModelConfig, index: int) -> dict[str, int]:
    if (net := config.delta_net) and index in net.layers:
        inputs, update = 2 * 3 * _HEAD, 4 * (2 * _HEAD + 4)
        state = net.value_heads * (4 * _HEAD * _HEAD + (net.kernel - 1) * inputs)
        return {"STATE_BYTES": state, "RING_BYTES": net.value_heads * _RECENT * (update + inputs)}
    assert config.window
    token = 2 * 2 * config.kv_heads * config.head_dim
    return {"STATE_BYTES": config.window.size * token, "RING_BYTES": _RECENT * token}


class StatefulLayers:
    """Like the KV cache, the states take memory as they come into use."""

    def __init__(self, config: ModelConfig, most_rows: int, launch: Launcher, on: Any) -> None:
        self._config, self._most_rows, self._launch, self._on = config, most_rows, launch, on
        self._sizes = {index: _sizes(config, index) for index in config.stateful_layers}
        self._arrays: dict[int, tuple[Any, Any]] = dict.fromkeys(self._sizes, (None, None))
        self._spans = on.state_uses, on.states_at, on.rows, on.sample_positions
        self._rows = self.nbytes = 0

    def reserve(self, uses: list[StateUse]) -> bool:
        """Returns whether the arrays moved."""
        slot, state = max(use.slot for use in uses), max(max(use.target, use.spare) for use in uses)
        if slot < self._rows and state < state_count(self._rows):
            return False
        rows = max(self._rows * _GROWTH, _FIRST_ROWS, slot + 1)
        while state >= state_count(rows):
            rows *= 2
        rows = min(rows, self._most_rows)
        with growing("the layers' states", nbytes := state_bytes(self._config, rows)):
            for index, size in self._sizes.items():
                states, rings = self._arrays[index]
                self._arrays[index] = (
                    grown(states, (state_count(rows), size["STATE_BYTES"]), np.uint8),
                    grown(rings, (rows, size["RING_BYTES"]), np.uint8),
                )
        self._rows, self.nbytes = rows, nbytes
        return True

    def delta_rule(self, inputs: Any, strengths: Any, weights: DeltaRule, index: int, out: Any, shape: Shape) -> None:
        """Both are results of the layer's products. `strengths` is None if `inputs` has them."""
        net = self._config.delta_net
        assert net
        width = net.value_width + (net.input_width if strengths is None else net.convolved_width)
        row = inputs.ravel()
        sizes = {name.upper(): value for name, value in net._asdict().items() if name != "layers"}
        sizes |= {"WIDTH": width, "STRENGTHS_WIDTH": width if strengths is None else 2 * net.value_heads}
        self._launch(
            load_kernel("delta_rule", **sizes, **self._sizes[index]),
            (net.value_heads, shape.rows),
            256,
            (inputs, row[width - net.value_width :], row[net.convolved_width :] if strengths is None else strengths),
            (weights.taps, weights.rate, weights.offset, weights.norm),
            *(self._spans, *self._arrays[index], out, float(self._config.norm_eps), 2 * self._launch.multiprocessors),
        )

    def window_attention(self, qkv: Any, sinks: Any, index: int, out: Any, shape: Shape) -> None:
        config, window = self._config, (qkv, *self._arrays[index])
        assert config.window
        sizes = head_constants(config) | {"WINDOW": config.window.size, **self._sizes[index]}
        arguments = window, self._spans, self._on.token_rows, sinks, out
        self._launch(load_kernel("window_attention", **sizes), (shape.tokens, config.kv_heads), 128, *arguments)
        self._launch(load_kernel("keep_window", **sizes), (shape.rows, _RECENT), 128, window, self._spans)
