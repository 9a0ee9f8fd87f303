"""Qwen3.5, whose architecture 3.6 and 3.8 share: three DeltaNet layers before each layer of gated attention."""

from typing import Any

import numpy as np

from thinklab.core.checks import whole_number
from thinklab.engine.config import DeltaNet, Family, ModelConfig, Tensors
from thinklab.engine.families import qwen3

_SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_DEFAULTS = _SIZES | {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
}


def _features(values: dict[str, Any]) -> dict[str, Any]:
    count, interval = values["num_hidden_layers"], values["full_attention_interval"]
    if kinds := values.get("layer_types"):
        layers = tuple(index for index, kind in enumerate(kinds[:count]) if kind == "linear_attention")
    else:
        layers = tuple(index for index in range(count) if (index + 1) % interval)
    net = DeltaNet(layers, *(whole_number(key, values[key], 1) for key in _SIZES))
    if net.value_heads % net.key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    return qwen3.FAMILY.features(values) | {"delta_net": net if layers else None, "attention_gate": True}


class _Layout:
    """It leaves the vision tower and the head for drafts unread."""

    def __init__(self, tensors: Tensors, config: ModelConfig) -> None:
        self._tensors, self._size = tensors, config.head_dim
        self._prefix = "model.language_model." if "model.language_model.norm.weight" in tensors else "model."
        # RoPE turns only a head's first features. Ours pairs each with the one half a head on, so they move there.
        features, rotated = np.arange(config.head_dim), config.rotated or config.head_dim
        turned, others = np.split(features[:rotated], 2), np.split(features[rotated:], 2)
        self._order = np.concatenate([turned[0], others[0], turned[1], others[1]])
        # Ours also scales all pairs, so the norms undo that for those which stand still.
        self._unscale = np.where(self._order < rotated, 1, 1 / config.rope_scale).astype(np.float32)

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._tensors

    def read(self, name: str, *shape: int) -> Any:
        name, (module, _) = self._stored(name), name.split(".")[-2:]
        if ".self_attn." in name and module in ("q_proj", "gate_proj"):  # a head's gate is stored after its query
            both = self._tensors.read(name.replace("gate_proj", "q_proj"), 2 * shape[0], *shape[1:])
            rows = np.arange(len(both)).reshape(-1, 2, self._size)
            return both[(rows[:, 0, self._order] if module == "q_proj" else rows[:, 1]).ravel()]
        tensor = self._tensors.read(name, *shape)
        if module == "k_proj":
            return tensor[np.arange(len(tensor)).reshape(-1, self._size)[:, self._order].ravel()]
        if module.endswith("norm") and ".linear_attn." not in name:
            tensor = 1 + tensor.astype(np.float32)
        return tensor[self._order] * self._unscale if module in ("q_norm", "k_norm") else tensor

    def _stored(self, name: str) -> str:
        return name.replace("model.", self._prefix, 1).replace(".shared_experts.", ".shared_expert.")


FAMILY = Family("Qwen3.5", _DEFAULTS, _features, slides=lambda _: False, layout=_Layout)
