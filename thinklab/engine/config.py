"""A model's architecture, read from `config.json` in its older or its current spelling."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from thinklab.budgets.checks import whole_number
from thinklab.errors import InputError

_SERVE_IT = "Serve it with FastDeploy, vLLM, SGLang or llama.cpp, and sweep it through tl.connect(url)."

# What transformers assumes for each family where config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "ernie4_5": {
        "max_position_embeddings": 131072,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
    },
    "smollm3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2000000.0,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
    },
}


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocabulary_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    context: int
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    interleaved_rope: bool
    rope_frequencies: tuple[float, ...]
    rope_scale: float  # multiplies cos and sin
    # Every field from here on needs a default, which leaves it out of `architecture`.
    layers_without_rope: tuple[int, ...] = ()

    @property
    def architecture(self) -> str:
        """The text that a model's fingerprint hashes. Stored runs resume only as long as it stays the same."""
        plain = replace(self, context=0)
        given = (f"{f.name}={value!r}" for f in fields(self) if (value := getattr(plain, f.name)) != f.default)
        return f"ModelConfig({', '.join(given)})"

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_parameters(self) -> int:
        return self.hidden * (self.qkv_width + self.heads * self.head_dim + 3 * self.intermediate)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + (2 - self.tied) * self.vocabulary_size * self.hidden

    @property
    def int8_weight_bytes(self) -> int:
        """A byte for each weight of the layers and the head, and two for the embedding, which is not quantised."""
        return self.layers * self.layer_parameters + 3 * self.vocabulary_size * self.hidden

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


def parse_config(raw: dict[str, Any], name: str) -> ModelConfig:
    """Refuses whatever the decoder would otherwise get wrong in silence."""
    family = raw.get("model_type")
    if family not in _DEFAULTS:
        raise InputError(
            f"{name} has the architecture {family!r}; the generator runs dense Llama, Qwen2, Qwen3, SmolLM3 and "
            f"ERNIE 4.5 models. {_SERVE_IT}"
        )
    if quantised := raw.get("quantization_config") or raw.get("quantization"):
        method = quantised.get("quant_method", "unknown method") if isinstance(quantised, dict) else quantised
        raise InputError(f"{name} is quantised ({method}). Load its unquantised checkpoint instead. Or: {_SERVE_IT}")
    values = _DEFAULTS[family] | {key: value for key, value in raw.items() if value is not None}
    try:
        return _build(family, values)
    except KeyError as error:
        raise InputError(f"config.json of {name} lacks {error}") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"config.json of {name} holds a value that cannot be right: {error}") from None
    except NotImplementedError as error:
        raise InputError(f"{name} uses {error}, which the generator does not have. {_SERVE_IT}") from None


def _build(family: str, values: dict[str, Any]) -> ModelConfig:
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"):
        whole_number(key, values[key], 1)
    for key in values.keys() & {"num_key_value_heads", "head_dim", "max_position_embeddings"}:
        whole_number(key, values[key], 1)
    layers, heads = values["num_hidden_layers"], values["num_attention_heads"]
    if (activation := values.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise NotImplementedError(f"the activation {activation!r}")
    if not all(name.endswith("ForCausalLM") for name in values.get("architectures", [])):
        raise NotImplementedError(f"the head of {values['architectures'][0]}")
    without_rope = _layers_without_rope(values) if family == "smollm3" else ()
    if family == "smollm3":
        slides = values.get("use_sliding_window") and values.get("sliding_window") and without_rope
    else:
        slides = values.get("use_sliding_window") and values.get("max_window_layers", 28) < layers
    if set(values.get("layer_types", ["sliding_attention"] if slides else [])) - {"full_attention"}:
        raise NotImplementedError("sliding-window attention")

    head_dim = values.get("head_dim") or values["hidden_size"] // heads
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    rope = {key: value for key, value in rope.items() if value is not None}
    if rope.get("partial_rotary_factor", values.get("partial_rotary_factor", 1)) != 1:
        raise NotImplementedError("partial rotary embeddings")
    theta = rope.get("rope_theta", values.get("rope_theta", 10000.0))
    frequencies, scale, context = _rope(rope, theta, head_dim, values["max_position_embeddings"])
    every_bias = family == "ernie4_5" and values.get("use_bias", False)
    attention_bias = every_bias or (family in ("llama", "qwen3", "smollm3") and values.get("attention_bias", False))
    return ModelConfig(
        family=family,
        vocabulary_size=values["vocab_size"],
        hidden=values["hidden_size"],
        intermediate=values["intermediate_size"],
        layers=layers,
        heads=heads,
        kv_heads=values.get("num_key_value_heads", heads),
        head_dim=head_dim,
        norm_eps=values.get("rms_norm_eps", 1e-6),
        context=context,
        tied=bool(values.get("tie_word_embeddings", False)),
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=every_bias or (family in ("llama", "smollm3") and values.get("mlp_bias", False)),
        qk_norm=family == "qwen3",
        interleaved_rope=family == "ernie4_5",
        rope_frequencies=tuple(frequencies.astype(np.float32).tolist()),
        rope_scale=scale,
        layers_without_rope=without_rope,
    )


def _layers_without_rope(values: dict[str, Any]) -> tuple[int, ...]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does use RoPE."""
    layers = values["num_hidden_layers"]
    if (flags := values.get("no_rope_layers")) is None:
        interval = whole_number("no_rope_layer_interval", values["no_rope_layer_interval"], 1)
        return tuple(range(interval - 1, layers, interval))
    if len(flags) < layers or not set(flags) <= {0, 1}:
        raise ValueError(f"no_rope_layers must list a 0 or a 1 for each of the {layers} layers")
    return tuple(index for index in range(layers) if not flags[index])


def _rope(rope: dict[str, Any], theta: float, head_dim: int, context: int) -> tuple[np.ndarray, float, int]:
    """The frequency of each pair, the scale of cos and sin, and the context that results.

    Every kind of scaling divides some share of each frequency by `factor`, the slow ones most.
    """
    kind = rope.get("rope_type", rope.get("type", "default"))
    pairs = np.arange(head_dim // 2)
    plain = theta ** (-2.0 * pairs / head_dim)
    if kind == "default":
        return plain, 1.0, context
    trained = rope.get("original_max_position_embeddings", context)
    factor, scale = rope.get("factor", context / trained), 1.0
    if kind == "linear":
        slowed = np.ones_like(plain)
    elif kind == "llama3":
        turns, low, high = trained * plain / math.tau, rope["low_freq_factor"], rope["high_freq_factor"]
        slowed = (high - turns) / (high - low)
    elif kind == "yarn":
        # The pairs that turn beta_fast and beta_slow times over the trained context bound the ramp.
        first, last = (
            head_dim / 2 * math.log(trained / (turns * math.tau), theta)
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        slowed = (pairs - first) / ((last - first) or 0.001)
        growth = 0.1 * math.log(max(factor, 1))
        both = rope.get("mscale") and rope.get("mscale_all_dim")
        scale = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]) if both else 1 + growth
        scale = rope.get("attention_factor", scale)
        context = max(context, int(trained * factor))  # Qwen's instructions leave max_position_embeddings as it was
    else:
        raise NotImplementedError(f"RoPE scaling of the kind {kind!r}")
    slowed = slowed.clip(0, 1)
    return plain * (1 - slowed + slowed / factor), scale, context
