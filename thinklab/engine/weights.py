"""The weights in the layout that the decoder uses, and how they are put together from a checkpoint's tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from thinklab.engine.config import DeltaNet, Mixture, ModelConfig, Tensors
from thinklab.engine.fp8 import is_fp8, joined, unpacked
from thinklab.engine.mxfp4 import Mxfp4


class Linear(NamedTuple):
    weight: Any  # [out, in]
    bias: Any = None


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear


class Experts(NamedTuple):
    """The experts' matrices stand one below the other, those of the shared experts last."""

    router: Any  # [routed, hidden], and perhaps one more row, whose sigmoid weighs the shared experts
    router_bias: Any  # float32, or None
    gate_up: Any  # [experts * 2 * intermediate, hidden]
    down: Any  # [experts * hidden, intermediate]
    logit_bias: Any = None  # of the router's logits, where `router_bias` changes only its choice
    gate_up_bias: Any = None
    down_bias: Any = None


class DeltaRule(NamedTuple):
    """The small weights of a DeltaNet layer, in float32."""

    taps: Any  # [kernel, convolved width], the oldest token's first
    rate: Any  # a head's state decays by exp(-rate * softplus(its input + offset))
    offset: Any
    norm: Any


@dataclass(frozen=True)
class Layer:
    attention_norm: Any
    qkv: Linear  # in a DeltaNet layer: its `input_width` outputs, and then the gate of its own output
    out: Linear
    mlp_norm: Any
    mlp: Mlp | None
    experts: Experts | None  # in place of `mlp`
    q_norm: Any = None
    k_norm: Any = None
    gate: Linear | None = None
    sinks: Any = None
    delta_rule: DeltaRule | None = None  # in place of attention
    strengths: Linear | None = None  # the rows for strength and decay, where `qkv` is in FP8 and they are not


@dataclass(frozen=True)
class Weights:
    embedding: Any
    layers: list[Layer]
    final_norm: Any
    head: Linear


def load_weights(
    config: ModelConfig,
    tensors: Tensors,
    upload: Callable[[Any], Any],
    upload_embedding: Callable[[Any], Any] | None = None,
    upload_float32: Callable[[Any], Any] | None = None,
) -> Weights:
    """Fuses Q, K and V, and gate and up, and hands each tensor to the back end's `upload`.

    `upload_embedding` is for a back end whose matrices cannot be looked up by row. `upload_float32` takes the few
    weights that must not be rounded.
    """
    exact = upload_float32 or upload
    hidden, size = config.hidden, config.head_dim
    q_width, kv_width = config.heads * size, config.kv_heads * size

    def read(name: str, *shape: int) -> Any:
        tensor = tensors.read(name, *shape)
        if config.interleaved_rope and ("q_proj" in name or "k_proj" in name):
            # Putting each head's even features first turns RoPE over neighbours into RoPE over halves.
            tensor = tensor.reshape(shape[0] // size, size // 2, 2, -1).swapaxes(1, 2).reshape(tensor.shape)
        return tensor

    def linear(prefix: str, widths: dict[str, int], inputs: int, has_bias: bool) -> Linear:
        def fused(kind: str, *rest: int) -> Any:
            parts = [read(f"{prefix}.{name}_proj.{kind}", width, *rest) for name, width in widths.items()]
            return upload(joined(parts))

        return Linear(fused("weight", inputs), fused("bias") if has_bias else None)

    def norm(name: str, width: int) -> Any:
        return upload(read(f"{name}.weight", width))

    def mlp(at: str) -> Mlp:
        inner = config.intermediate
        return Mlp(
            linear(at, {"gate": inner, "up": inner}, hidden, config.mlp_bias),
            linear(at, {"down": hidden}, inner, config.mlp_bias),
        )

    def experts(at: str, mixture: Mixture) -> Experts:
        router, bias, *others = _read_experts(tensors, at, config, mixture)
        bias = None if bias is None else exact(bias)
        return Experts(upload(router), bias, *(None if each is None else upload(each) for each in others))

    def attention(at: str) -> dict[str, Any]:
        return {
            "qkv": linear(at, {"q": q_width, "k": kv_width, "v": kv_width}, hidden, config.qkv_bias),
            "q_norm": norm(f"{at}.q_norm", size) if config.qk_norm else None,
            "k_norm": norm(f"{at}.k_norm", size) if config.qk_norm else None,
            "out": linear(at, {"o": hidden}, q_width, config.out_bias),
            "gate": linear(at, {"gate": q_width}, hidden, config.qkv_bias) if config.attention_gate else None,
            "sinks": exact(read(f"{at}.sinks", config.heads)) if config.sinks else None,
        }

    def delta_net(at: str, net: DeltaNet) -> dict[str, Any]:
        widths = {"qkv": net.convolved_width, "b": net.value_heads, "a": net.value_heads, "z": net.value_width}
        qkv, b, a, z = (read(f"{at}.in_proj_{name}.weight", width, hidden) for name, width in widths.items())
        apart = is_fp8(qkv) and not is_fp8(b)
        inputs = Linear(upload(joined([qkv, z] if apart else [qkv, b, a, z])))
        small = (
            read(f"{at}.conv1d.weight", net.convolved_width, 1, net.kernel)[:, 0].T,
            np.exp(read(f"{at}.A_log", net.value_heads).astype(np.float32)),
            read(f"{at}.dt_bias", net.value_heads),
            read(f"{at}.norm.weight", net.value_dim),
        )
        out = linear(at, {"out": hidden}, net.value_width, False)
        strengths = Linear(upload(joined([b, a]))) if apart else None
        return {"qkv": inputs, "out": out, "delta_rule": DeltaRule(*map(exact, small)), "strengths": strengths}

    def layer(index: int) -> Layer:
        at, mixture, net = f"model.layers.{index}", config.mixture, config.delta_net
        sparse = mixture and index in mixture.layers
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm", hidden),
            **delta_net(f"{at}.linear_attn", net) if net and index in net.layers else attention(f"{at}.self_attn"),
            mlp_norm=norm(f"{at}.post_attention_layernorm", hidden),
            mlp=None if sparse else mlp(f"{at}.mlp"),
            experts=experts(f"{at}.mlp", mixture) if mixture and sparse else None,
        )

    inputs, outputs, size_of_table = "model.embed_tokens.weight", "lm_head.weight", (config.vocabulary_size, hidden)
    table = unpacked(read(outputs if config.tied and inputs not in tensors else inputs, *size_of_table))
    embedding, head = (upload_embedding or upload)(table), None
    if not config.tied or outputs in tensors:
        stored = unpacked(read(outputs, *size_of_table))
        # Some fine-tunes untie the head and forget the config; transformers goes by the tensors too.
        if not config.tied or not np.array_equal(stored.view(np.uint8), table.view(np.uint8)):
            head = upload(stored)
    if head is None:
        head = upload(table) if upload_embedding else embedding
    layers = [layer(index) for index in range(config.layers)]
    return Weights(embedding, layers, norm("model.norm", hidden), Linear(head))


def _read_experts(tensors: Tensors, at: str, config: ModelConfig, mixture: Mixture) -> Experts:
    read, hidden, routed = tensors.read, config.hidden, mixture.routed
    gate_up, down = (_read_packed if config.mxfp4_experts else _read_matrices)(tensors, at, hidden, mixture)
    bias = None
    if mixture.biased:
        published, renamed = (f"{owner}.moe_statics.e_score_correction_bias" for owner in (at, f"{at}.gate"))
        bias = read(renamed if renamed in tensors else published, 1, routed)[0]
    router = [read(f"{at}.gate.weight", routed, hidden)]
    if config.shared_expert_gate:
        router.append(read(f"{at}.shared_expert_gate.weight", 1, hidden))
    experts = Experts(joined(router), bias, gate_up, down)
    if config.expert_biases:
        experts = experts._replace(
            logit_bias=read(f"{at}.gate.bias", routed),
            gate_up_bias=read(f"{at}.experts.gate_up_proj_bias", routed, 2 * mixture.intermediate).ravel(),
            down_bias=read(f"{at}.experts.down_proj_bias", routed, hidden).ravel(),
        )
    return experts


def _read_matrices(tensors: Tensors, at: str, hidden: int, mixture: Mixture) -> tuple[Any, Any]:
    """A checkpoint has three tensors for each expert, or two for all of them."""
    read, routed, inner, shared = tensors.read, mixture.routed, mixture.intermediate, mixture.shared
    if f"{at}.experts.gate_up_proj" in tensors:
        gate_up = [read(f"{at}.experts.gate_up_proj", routed, 2 * inner, hidden).reshape(routed * 2 * inner, -1)]
        down = [read(f"{at}.experts.down_proj", routed, hidden, inner).reshape(routed * hidden, -1)]
    else:
        names = [f"{at}.experts.{expert}" for expert in range(routed)]
        gate_up = [read(f"{name}.{part}_proj.weight", inner, hidden) for name in names for part in ("gate", "up")]
        down = [read(f"{name}.down_proj.weight", hidden, inner) for name in names]
    if shared:  # stored as one wide MLP, which is the sum of its narrow slices
        gate, up = (read(f"{at}.shared_experts.{part}_proj.weight", shared * inner, hidden) for part in ("gate", "up"))
        wide = read(f"{at}.shared_experts.down_proj.weight", hidden, shared * inner)
        for first in range(0, shared * inner, inner):
            gate_up += gate[first : first + inner], up[first : first + inner]
        down += np.split(wide, shared, axis=1)
    return joined(gate_up), joined(down)


def _read_packed(tensors: Tensors, at: str, hidden: int, mixture: Mixture) -> tuple[Any, Any]:
    routed, inner = mixture.routed, mixture.intermediate
    return (
        Mxfp4.read(tensors, f"{at}.experts.gate_up_proj", routed, 2 * inner, hidden),
        Mxfp4.read(tensors, f"{at}.experts.down_proj", routed, hidden, inner),
    )
