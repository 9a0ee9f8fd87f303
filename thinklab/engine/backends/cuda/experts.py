"""A layer of experts as launches. The routing stays on the device, so a graph can hold it."""

from typing import Any

import cupy
import ml_dtypes
import numpy as np

from thinklab.engine.backends.cuda.driver import Launcher
from thinklab.engine.backends.cuda.packed import Packed
from thinklab.engine.backends.cuda.products import Grouping, Output, Products
from thinklab.engine.config import Mixture, ModelConfig
from thinklab.engine.weights import Experts, Linear
from thinklab.ops.kernels import ceil_div, load_kernel

_ROUTING_WARPS = 4


class ExpertLayers:
    """The buffers that all such layers share. `kernels/routing.cuh` explains slots, pairs and tiles."""

    def __init__(
        self, config: ModelConfig, mixture: Mixture, tokens: int, launch: Launcher, products: Products
    ) -> None:
        self._hidden, self._mixture, self._launch, self._products = config.hidden, mixture, launch, products
        self._sizes = {"ROUTED": mixture.routed, "CHOSEN": mixture.chosen, "SHARED_GATE": config.shared_expert_gate}
        pairs = tokens * mixture.slots
        self.counts = cupy.zeros((config.layers, mixture.experts + 1), np.int32)
        self._pairs = cupy.zeros((mixture.experts, tokens), np.int32)
        self._tiles = cupy.zeros((self._most_tiles(tokens, products.tile_tokens(1)), 2), np.int32)
        self._logits = cupy.empty((tokens, mixture.routed + config.shared_expert_gate), np.float32)
        self._weights = cupy.empty(pairs, np.float32)
        self._gated = cupy.empty((pairs, mixture.intermediate), ml_dtypes.bfloat16)
        self._results = cupy.empty((pairs, config.hidden), ml_dtypes.bfloat16)

    def add(
        self, x: Any, gained: tuple[Any, Any], experts: Experts, index: int, token_rows: Any, tokens: int, gain: Any
    ) -> None:
        """Adds the experts' results for `gained` to `x`, and begins the next norm there unless `gain` is None."""
        mixture, products, launch = self._mixture, self._products, self._launch
        # Twice an expert's usual share, so that few experts are read for a second tile.
        usual = max(min(tokens, 16), 2 * tokens * mixture.chosen // mixture.routed)
        width = products.tile_tokens(usual, isinstance(experts.gate_up, Packed))
        routing = self.counts[index], self._pairs, self._tiles, mixture.experts, self._pairs.shape[1], mixture.slots
        grouping = Grouping(routing, mixture.experts, width, self._most_tiles(tokens, width))

        products(*gained, Linear(experts.router, experts.logit_bias), tokens, Output.FLOAT32, (self._logits,))
        launch(
            load_kernel("route", **self._sizes),
            (ceil_div(tokens, _ROUTING_WARPS),),
            32 * _ROUTING_WARPS,
            *(self._logits, experts.router_bias, token_rows, self._weights, routing, tokens, width),
            -1.0 if mixture.least_sum is None else float(mixture.least_sum),
        )
        gate_up, down = Linear(experts.gate_up, experts.gate_up_bias), Linear(experts.down, experts.down_bias)
        products(*gained, gate_up, tokens, Output.SWIGLU, (self._gated,), grouping)
        products(self._gated, None, down, tokens, Output.BFLOAT16, (self._results,), grouping)
        launch(
            load_kernel("add_experts", SLOTS=mixture.slots),
            (tokens, ceil_div(self._hidden, 4 * 128)),
            128,
            *(x, self._results, self._weights, token_rows, gain, gained, self._hidden),
        )

    def _most_tiles(self, tokens: int, width: int) -> int:
        """Each expert in use has a tile, and each further tile follows a full one."""
        mixture = self._mixture
        pairs = tokens * mixture.chosen
        used = min(pairs, mixture.routed)
        routed = used + ((pairs - used) // width if tokens > width else 0)
        return routed + mixture.shared * ceil_div(tokens, width)
