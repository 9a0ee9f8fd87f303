"""The decoder of every model family, written once over the operations that a back end supplies."""

from typing import Any, Protocol

from thinklab.engine.checkpoint import Layer, Linear, Weights


class Operations(Protocol):
    """One step's operations. An object of this kind knows the step's tokens, positions and pages."""

    mixed: bool  # the step holds both prefill and decode rows

    def embed(self, table: Any) -> Any: ...

    def reorder(self, x: Any, reverse: bool) -> Any: ...

    def norm_linear(self, x: Any, norm: Any, linear: Linear) -> Any:
        """`linear(rms_norm(x))`."""

    def norm_swiglu(self, x: Any, norm: Any, gate_up: Linear) -> Any:
        """`silu(gate) * up` of `gate_up(rms_norm(x))`."""

    def add_linear(self, x: Any, h: Any, linear: Linear) -> Any:
        """`x + linear(h)`."""

    def rope_and_cache(self, qkv: Any, layer: Layer, index: int) -> Any:
        """Normalises and rotates Q and K, writes K and V to the layer's pages, and returns Q."""

    def attention(self, q: Any, index: int) -> Any: ...

    def logits(self, x: Any, norm: Any, head: Linear) -> Any:
        """`head(rms_norm(x))` of the rows after which a token is drawn."""


def forward(ops: Operations, weights: Weights) -> Any:
    x = ops.embed(weights.embedding)
    if ops.mixed:
        x = ops.reorder(x, reverse=False)
    for index, layer in enumerate(weights.layers):
        q = ops.rope_and_cache(ops.norm_linear(x, layer.attention_norm, layer.qkv), layer, index)
        x = ops.add_linear(x, ops.attention(q, index), layer.out)
        x = ops.add_linear(x, ops.norm_swiglu(x, layer.mlp_norm, layer.gate_up), layer.down)
    if ops.mixed:
        x = ops.reorder(x, reverse=True)
    return ops.logits(x, weights.final_norm, weights.head)
