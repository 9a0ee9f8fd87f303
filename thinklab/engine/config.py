"""A model's architecture, read from `config.json` in its older or its current spelling."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from thinklab.budgets.checks import whole_number
from thinklab.errors import InputError

SERVE_IT = "Serve it with FastDeploy, vLLM, SGLang or llama.cpp, and sweep it through tl.connect(url)."


class Unsupported(InputError):
    """A sound checkpoint that our decoder cannot run, though transformers may."""


class Mixture(NamedTuple):
    """A mixture of experts: in these layers a router sends each token through a few of many small MLPs."""

    layers: tuple[int, ...]
    routed: int  # experts among which the router chooses
    chosen: int  # for each token
    intermediate: int  # of one expert
    least_sum: float | None  # the chosen experts' weights are divided by their sum, or by this; None leaves them
    shared: int = 0  # further experts, through which every token goes
    biased: bool = False  # the router has a bias, which changes its choice but not the weights

    @property
    def experts(self) -> int:
        return self.routed + self.shared

    @property
    def slots(self) -> int:
        return self.chosen + self.shared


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
    mixture: Mixture | None = None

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
    def decoder_parameters(self) -> int:
        """Of all layers' matrices."""
        rows = self.layers * (self.qkv_width + self.heads * self.head_dim + 3 * self.intermediate)
        if mixture := self.mixture:
            sparse = mixture.routed + 3 * mixture.experts * mixture.intermediate
            rows += len(mixture.layers) * (sparse - 3 * self.intermediate)
        return rows * self.hidden

    @property
    def parameters(self) -> int:
        return self.decoder_parameters + (2 - self.tied) * self.vocabulary_size * self.hidden

    @property
    def int8_weight_bytes(self) -> int:
        """A byte for each weight of the layers and the head, and two for the embedding, which is not quantised."""
        return self.decoder_parameters + 3 * self.vocabulary_size * self.hidden

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


def _has_window(values: dict[str, Any]) -> bool:
    return bool(values.get("sliding_window"))


class Family(NamedTuple):
    """How a family of models differs from a plain decoder. The functions get `config.json` with its defaults."""

    title: str
    defaults: dict[str, Any]  # what transformers assumes where config.json is silent
    features: Callable[[dict[str, Any]], dict[str, Any]]  # the fields of `ModelConfig` that it sets, such as qk_norm
    slides: Callable[[dict[str, Any]], bool] = _has_window  # such a model is refused, unless layer_types says otherwise


def parse_config(raw: dict[str, Any], name: str) -> ModelConfig:
    """Refuses whatever the decoder would otherwise get wrong in silence."""
    from thinklab.engine.models import FAMILIES  # each of them imports this module

    if (family := FAMILIES.get(str(raw.get("model_type")))) is None:
        *others, last = (family.title for family in FAMILIES.values())
        raise Unsupported(
            f"{name} has the architecture {raw.get('model_type')!r}, and thinklab's own generator runs only "
            f"{', '.join(others)} and {last} models"
        )
    if quantised := raw.get("quantization_config") or raw.get("quantization"):
        method = quantised.get("quant_method", "unknown method") if isinstance(quantised, dict) else quantised
        raise Unsupported(
            f"{name} is quantised ({method}), and thinklab's own generator reads only unquantised weights"
        )
    # A null means "the default", except that a null window means "no window".
    values = family.defaults | {
        key: value for key, value in raw.items() if value is not None or key == "sliding_window"
    }
    try:
        return _build(family, values)
    except KeyError as error:
        raise InputError(f"config.json of {name} lacks {error}") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"config.json of {name} holds a value that cannot be right: {error}") from None
    except NotImplementedError as error:
        raise Unsupported(f"{name} uses {error}, which thinklab's own generator does not have") from None


def _build(family: Family, values: dict[str, Any]) -> ModelConfig:
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"):
        whole_number(key, values[key], 1)
    for key in values.keys() & {"num_key_value_heads", "head_dim", "max_position_embeddings"}:
        whole_number(key, values[key], 1)
    layers, heads = values["num_hidden_layers"], values["num_attention_heads"]
    if (activation := values.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise NotImplementedError(f"the activation {activation!r}")
    if not all(name.endswith("ForCausalLM") for name in values.get("architectures", [])):
        raise NotImplementedError(f"the head of {values['architectures'][0]}")
    if set(values.get("layer_types", ["sliding_attention"] * family.slides(values))) - {"full_attention"}:
        raise NotImplementedError("sliding-window attention")

    head_dim = values.get("head_dim") or values["hidden_size"] // heads
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    rope = {key: value for key, value in rope.items() if value is not None}
    if rope.get("partial_rotary_factor", values.get("partial_rotary_factor", 1)) != 1:
        raise NotImplementedError("partial rotary embeddings")
    theta = rope.get("rope_theta", values.get("rope_theta", 10000.0))
    frequencies, scale, context = _rope(rope, theta, head_dim, values["max_position_embeddings"])
    plain: dict[str, Any] = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias", "qk_norm", "interleaved_rope"), False)
    return ModelConfig(
        family=values["model_type"],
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
        rope_frequencies=tuple(frequencies.astype(np.float32).tolist()),
        rope_scale=scale,
        **plain | family.features(values),
    )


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
