"""Reads safetensors weights into the layout that the decoder uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from thinklab.chat.files import ModelFiles
from thinklab.engine.config import ModelConfig
from thinklab.errors import InputError


class Linear(NamedTuple):
    weight: Any  # [out, in]
    bias: Any = None


@dataclass(frozen=True)
class Layer:
    attention_norm: Any
    qkv: Linear
    q_norm: Any
    k_norm: Any
    out: Linear
    mlp_norm: Any
    gate_up: Linear
    down: Linear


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
) -> Weights:
    """Fuses Q, K and V, and gate and up, and hands each tensor to the back end's `upload`.

    `upload_embedding` is for a back end whose matrices cannot be looked up by row.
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

    def layer(at: str) -> Layer:
        attention, mlp, inner = f"{at}.self_attn", f"{at}.mlp", config.intermediate
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm", hidden),
            qkv=linear(attention, {"q": q_width, "k": kv_width, "v": kv_width}, hidden, config.qkv_bias),
            q_norm=norm(f"{attention}.q_norm", size) if config.qk_norm else None,
            k_norm=norm(f"{attention}.k_norm", size) if config.qk_norm else None,
            out=linear(attention, {"o": hidden}, q_width, config.out_bias),
            mlp_norm=norm(f"{at}.post_attention_layernorm", hidden),
            gate_up=linear(mlp, {"gate": inner, "up": inner}, hidden, config.mlp_bias),
            down=linear(mlp, {"down": hidden}, inner, config.mlp_bias),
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
    layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
    return Weights(embedding, layers, norm("model.norm", hidden), Linear(head))
