"""A model's architecture, and how a family of models describes its own. `config_file.py` reads one."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol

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


class DeltaNet(NamedTuple):
    """Gated DeltaNet: in place of attention, these layers update a matrix for each value head with every token."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # tokens in the convolution that makes a token's query, key and value

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolved_width(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def input_width(self) -> int:
        """Of what a token gives to the state: the convolution's inputs, then each head's strength, then its decay."""
        return self.convolved_width + 2 * self.value_heads


class Window(NamedTuple):
    """In these layers a token attends to the last `size` tokens, itself included."""

    layers: tuple[int, ...]
    size: int


class Clamp(NamedTuple):
    """The experts' activation is `gate * sigmoid(slope * gate) * (up + 1)`, with both held within `limit`."""

    slope: float
    limit: float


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
    delta_net: DeltaNet | None = None
    window: Window | None = None
    rotated: int | None = None  # the features of a head that RoPE turns, if not all
    attention_gate: bool = False  # a sigmoid of the layer's input scales attention's output
    sinks: bool = False  # each head has one more score in its softmax, which weighs no value
    shared_expert_gate: bool = False
    expert_biases: bool = False  # in the router and in each expert's matrices
    clamp: Clamp | None = None
    mxfp4_experts: bool = False
    fp8_block: tuple[int, int] | None = None  # the weights that share a scale in an FP8 checkpoint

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
        gate = self.heads * self.head_dim if self.attention_gate else 0
        rows += self.layers * gate
        if net := self.delta_net:
            attention = self.qkv_width + self.heads * self.head_dim + gate
            rows += len(net.layers) * (net.input_width + 2 * net.value_width - attention)
        if mixture := self.mixture:
            sparse = mixture.routed + int(self.shared_expert_gate) + 3 * mixture.experts * mixture.intermediate
            rows += len(mixture.layers) * (sparse - 3 * self.intermediate)
        return rows * self.hidden

    @property
    def expert_parameters(self) -> int:
        mixture = self.mixture
        return len(mixture.layers) * mixture.experts * 3 * mixture.intermediate * self.hidden if mixture else 0

    @property
    def parameters(self) -> int:
        return self.decoder_parameters + (2 - self.tied) * self.vocabulary_size * self.hidden

    @property
    def int8_weight_bytes(self) -> int:
        """A byte for each weight of the layers and the head, and two for the embedding, which is not quantised."""
        return self.decoder_parameters + 3 * self.vocabulary_size * self.hidden

    @property
    def float32_weight_bytes(self) -> int:
        """MXFP4 stays packed, in 17 bytes for 32 weights."""
        packed = self.expert_parameters if self.mxfp4_experts else 0
        return 4 * (self.parameters - packed) + packed * 17 // 32

    @property
    def stateful_layers(self) -> tuple[int, ...]:
        """Those that keep a state of fixed size for each request, and no pages."""
        return tuple(index for kind in (self.delta_net, self.window) if kind for index in kind.layers)

    @property
    def paged_layers(self) -> list[int]:
        return sorted(set(range(self.layers)) - set(self.stateful_layers))

    @property
    def kv_values_per_token(self) -> int:
        return 2 * (self.layers - len(self.stateful_layers)) * self.kv_heads * self.head_dim


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Any: ...


def _has_window(values: dict[str, Any]) -> bool:
    return bool(values.get("sliding_window"))


class Family(NamedTuple):
    """How a family of models differs from a plain decoder. The functions get `config.json` with its defaults."""

    title: str
    defaults: dict[str, Any]  # what transformers assumes where config.json is silent
    features: Callable[[dict[str, Any]], dict[str, Any]]  # the fields of `ModelConfig` that it sets, such as qk_norm
    slides: Callable[[dict[str, Any]], bool] = _has_window  # such a model is refused, unless layer_types says otherwise
    # Presents its checkpoint under the names and layouts that `load_weights` reads.
    layout: Callable[[Tensors, ModelConfig], Tensors] = lambda tensors, _: tensors
