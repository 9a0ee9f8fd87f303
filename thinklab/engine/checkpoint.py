"""Reads safetensors weights into the layout that the decoder uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from thinklab.chat.files import ModelFiles
from thinklab.engine.config import Mixture, ModelConfig
from thinklab.errors import InputError


class Linear(NamedTuple):
    weight: Any  # [out, in]
    bias: Any = None


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear


class Experts(NamedTuple):
    """The experts' matrices stand one below the other, those of the shared experts last."""

    router: Any  # [routed, hidden]
    router_bias: Any  # float32, or None
    gate_up: Any  # [experts * 2 * intermediate, hidden]
    down: Any  # [experts * hidden, intermediate]


@dataclass(frozen=True)
class Layer:
    attention_norm: Any
    qkv: Linear
    q_norm: Any
    k_norm: Any
    out: Linear
    mlp_norm: Any
    mlp: Mlp | None
    experts: Experts | None  # in place of `mlp`


@dataclass(frozen=True)
class Weights:
    embedding: Any
    layers: list[Layer]
    final_norm: Any
    head: Linear


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Any: ...


class Checkpoint:
    """The tensors in a model's safetensors files. `fingerprint` hashes those that have been read."""

    def __init__(self, files: ModelFiles) -> None:
        # It teaches NumPy the bfloat16 that safetensors asks for by name, and is too slow to import for every user.
        import ml_dtypes  # noqa: F401

        self._name = files.name
        self._hash = xxhash.xxh3_128()
        self._files: dict[str, Any] = {}
        for path in files.weight_paths():
            try:
                file = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise InputError(
                    f"{path.name} of {files.name} is cut off or damaged ({error}): fetch it again"
                ) from None
            self._files |= dict.fromkeys(file.keys(), file)

    @property
    def fingerprint(self) -> str:
        return self._hash.hexdigest()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._files:
            raise InputError(f"the checkpoint of {self._name} lacks the tensor {name}")
        header = self._files[name].get_slice(name)
        if header.get_dtype() not in ("F32", "F16", "BF16"):
            raise InputError(f"{self._name} is quantised ({name} is {header.get_dtype()}): load its unquantised form")
        if tuple(header.get_shape()) != shape:
            raise InputError(f"{name} of {self._name} has shape {header.get_shape()}; config.json says {list(shape)}")
        tensor: np.ndarray = self._files[name].get_tensor(name)
        self._hash.update(tensor.reshape(-1).view(np.uint8).data)
        return tensor


def load_weights(
    config: ModelConfig,
    tensors: Tensors,
    upload: Callable[[Any], Any],
    upload_embedding: Callable[[Any], Any] | None = None,
    upload_float32: Callable[[Any], Any] | None = None,
) -> Weights:
    """Fuses Q, K and V, and gate and up, and hands each tensor to the back end's `upload`.

    `upload_embedding` is for a back end whose matrices cannot be looked up by row, and `upload_float32` for one whose
    `upload` rounds.
    """
    hidden, size = config.hidden, config.head_dim
    q_width, kv_width = config.heads * size, config.kv_heads * size

    def read(name: str, *shape: int) -> Any:
        tensor = tensors.read(name, *shape)
        if config.interleaved_rope and ("q_proj" in name or "k_proj" in name):
            # Putting each head's even features first turns RoPE over neighbours into RoPE over halves.
            tensor = tensor.reshape(shape[0] // size, size // 2, 2, -1).swapaxes(1, 2).reshape(shape)
        return tensor

    def linear(prefix: str, widths: dict[str, int], inputs: int, has_bias: bool) -> Linear:
        def fused(kind: str, *rest: int) -> Any:
            parts = [read(f"{prefix}.{name}_proj.{kind}", width, *rest) for name, width in widths.items()]
            return upload(np.concatenate(parts) if len(parts) > 1 else parts[0])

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
        router, bias, gate_up, down = _read_experts(tensors, at, hidden, mixture)
        bias = None if bias is None else (upload_float32 or upload)(bias)
        return Experts(upload(router), bias, upload(gate_up), upload(down))

    def layer(index: int) -> Layer:
        at, mixture = f"model.layers.{index}", config.mixture
        attention, sparse = f"{at}.self_attn", mixture and index in mixture.layers
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm", hidden),
            qkv=linear(attention, {"q": q_width, "k": kv_width, "v": kv_width}, hidden, config.qkv_bias),
            q_norm=norm(f"{attention}.q_norm", size) if config.qk_norm else None,
            k_norm=norm(f"{attention}.k_norm", size) if config.qk_norm else None,
            out=linear(attention, {"o": hidden}, q_width, config.out_bias),
            mlp_norm=norm(f"{at}.post_attention_layernorm", hidden),
            mlp=None if sparse else mlp(f"{at}.mlp"),
            experts=experts(f"{at}.mlp", mixture) if mixture and sparse else None,
        )

    inputs, outputs, size_of_table = "model.embed_tokens.weight", "lm_head.weight", (config.vocabulary_size, hidden)
    table = read(outputs if config.tied and inputs not in tensors else inputs, *size_of_table)
    embedding, head = (upload_embedding or upload)(table), None
    if not config.tied or outputs in tensors:
        stored = read(outputs, *size_of_table)
        # Some fine-tunes untie the head and forget the config; transformers goes by the tensors too.
        if not config.tied or not np.array_equal(stored.view(np.uint8), table.view(np.uint8)):
            head = upload(stored)
    if head is None:
        head = upload(table) if upload_embedding else embedding
    layers = [layer(index) for index in range(config.layers)]
    return Weights(embedding, layers, norm("model.norm", hidden), Linear(head))


def _read_experts(tensors: Tensors, at: str, hidden: int, mixture: Mixture) -> Experts:
    """Published checkpoints have three tensors for each expert. transformers can also save two for all of them."""
    read, routed, inner, shared = tensors.read, mixture.routed, mixture.intermediate, mixture.shared
    if f"{at}.experts.gate_up_proj" in tensors:
        gate_up = [read(f"{at}.experts.gate_up_proj", routed, 2 * inner, hidden).reshape(-1, hidden)]
        down = [read(f"{at}.experts.down_proj", routed, hidden, inner).reshape(-1, inner)]
    else:
        names = [f"{at}.experts.{expert}" for expert in range(routed)]
        gate_up = [read(f"{name}.{part}_proj.weight", inner, hidden) for name in names for part in ("gate", "up")]
        down = [read(f"{name}.down_proj.weight", hidden, inner) for name in names]
    if shared:  # stored as one wide MLP, which is the sum of its narrow slices
        gate, up = (read(f"{at}.shared_experts.{part}_proj.weight", shared * inner, hidden) for part in ("gate", "up"))
        wide = read(f"{at}.shared_experts.down_proj.weight", hidden, shared * inner)
        for first in range(0, shared * inner, inner):
            gate_up += gate[first : first + inner], up[first : first + inner]
            down.append(wide[:, first : first + inner])
    bias = None
    if mixture.biased:
        published, renamed = (f"{owner}.moe_statics.e_score_correction_bias" for owner in (at, f"{at}.gate"))
        bias = read(renamed if renamed in tensors else published, 1, routed)[0]
    return Experts(read(f"{at}.gate.weight", routed, hidden), bias, np.concatenate(gate_up), np.concatenate(down))
