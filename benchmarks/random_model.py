"""Models of real shapes with random weights, made on the GPU: one set of tensors serves thinklab and transformers."""

import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import cupy
import ml_dtypes
import torch
import transformers

from thinklab.chat.files import ModelFiles
from thinklab.engine import fp8, mxfp4
from thinklab.engine.backends.cuda.backend import CudaBackend
from thinklab.engine.config import ModelConfig
from thinklab.engine.config_file import parse_config
from thinklab.engine.loading import start_engine
from thinklab.engine.model import Model
from thinklab.engine.options import EngineOptions
from thinklab.models.loading import load_chat
from thinklab.models.prompts import Chat
from thinklab.shipped import DEMO_MODEL

_DEMO_ENDS = slice(699, 704)  # the padding, EOS and the markers
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
SHAPES = {
    "Qwen3-0.6B": _QWEN3 | dict(zip(_SIZES, (1024, 3072, 28, 16, True), strict=True)),
    "Qwen3-8B": _QWEN3 | dict(zip(_SIZES, (4096, 12288, 36, 32, False), strict=True)),
    "R1-Distill-1.5B": _QWEN3
    | dict(zip(_SIZES, (1536, 8960, 28, 12, False), strict=True))
    | {"model_type": "qwen2", "num_key_value_heads": 2},
}
OTHER_SHAPES = {
    "Qwen3-4B": _QWEN3 | dict(zip(_SIZES, (2560, 9728, 36, 32, True), strict=True)),
    "R1-Distill-7B": _QWEN3
    | dict(zip(_SIZES, (3584, 18944, 28, 28, False), strict=True))
    | {"model_type": "qwen2", "num_key_value_heads": 4, "vocab_size": 152064},
    "SmolLM3-3B": _QWEN3
    | dict(zip(_SIZES, (2048, 11008, 36, 16, True), strict=True))
    | {"model_type": "llama", "num_key_value_heads": 4, "vocab_size": 128256},
}
MIXTURES = {
    "ERNIE-4.5-21B-A3B": {"model_type": "ernie4_5_moe", "vocab_size": 103424, "num_key_value_heads": 4}
    | dict(zip(_SIZES, (2560, 12288, 28, 20, True), strict=True)),
    "Qwen3-30B-A3B": _QWEN3
    | dict(zip(_SIZES, (2048, 6144, 48, 32, False), strict=True))
    | {"model_type": "qwen3_moe", "num_key_value_heads": 4, "norm_topk_prob": True},
}
SHORTENED = {"Qwen3-30B-A3B, 16 layers": MIXTURES["Qwen3-30B-A3B"] | {"num_hidden_layers": 16}}  # so that two fit
_QWEN3_5 = {"vocab_size": 248320, "head_dim": 256, "num_key_value_heads": 2, "max_position_embeddings": 262144}
ARCHITECTURES = {
    "Qwen3.5-0.8B": _QWEN3_5
    | dict(zip(_SIZES, (1024, 3584, 24, 8, True), strict=True))
    | {"model_type": "qwen3_5_text", "linear_num_value_heads": 16},
    "Qwen3.5-35B-A3B": _QWEN3_5
    | dict(zip(_SIZES, (2048, 512, 40, 16, False), strict=True))
    | {"model_type": "qwen3_5_moe_text"},
    "Qwen3-8B-FP8": SHAPES["Qwen3-8B"]
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    "gpt-oss-20b": dict(zip(_SIZES, (2880, 2880, 24, 64, False), strict=True))
    | {"model_type": "gpt_oss", "vocab_size": 201088, "num_local_experts": 32}
    | {"quantization_config": {"quant_method": "mxfp4"}},
}
OTHER_ARCHITECTURES = {  # nothing was tuned to this
    "Qwen3.5-27B-FP8": ARCHITECTURES["Qwen3-8B-FP8"]
    | _QWEN3_5
    | dict(zip(_SIZES, (5120, 17408, 64, 24, False), strict=True))
    | {"model_type": "qwen3_5_text", "num_key_value_heads": 4, "linear_num_value_heads": 48}
}
_ALL_SHAPES = SHAPES | OTHER_SHAPES | MIXTURES | SHORTENED | ARCHITECTURES | OTHER_ARCHITECTURES


def _tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    generator = torch.Generator("cuda").manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        values[_DEMO_ENDS] = 0  # so that no request ends early, which would change the batch
    return 1 + 0.1 * values if "norm" in name else 0.02 * values


def _bytes(*parts: torch.Tensor) -> Any:
    joined = torch.cat([part.view(torch.uint8) for part in parts], -1)
    torch.cuda.synchronize()
    array = cupy.from_dlpack(joined).copy()
    cupy.cuda.get_current_stream().synchronize()
    return array


class _RandomTensors:
    def __init__(self, config: ModelConfig) -> None:
        self._fp8 = fp8.can_stay(config)

    def __contains__(self, name: str) -> bool:
        return name != "lm_head.weight"  # only a tied model asks

    def read(self, name: str, *shape: int) -> Any:
        if name.endswith(mxfp4.SUFFIXES):
            least, most = (0, 256) if name.endswith("_blocks") else (119, 122)
            return _bytes(torch.randint(least, most, shape, dtype=torch.uint8, device="cuda"))
        tensor = _tensor(name, shape)
        if name.endswith(("correction_bias", "conv1d.weight", "A_log", "dt_bias", "attn.norm.weight", "sinks")):
            return tensor.float().cpu().numpy()
        if self._fp8 and name.endswith(("_proj.weight", "_qkv.weight", "_z.weight")):
            codes = (tensor * 2048).to(torch.float8_e4m3fn).unflatten(1, (-1, fp8.GROUP))
            scales = torch.full((*codes.shape[:2], 1), 1 / 2048, dtype=torch.bfloat16, device="cuda")
            return _bytes(codes, scales).reshape(shape[0], -1)
        return _bytes(tensor).view(ml_dtypes.bfloat16)


def config_of(name: str) -> ModelConfig:
    return parse_config(_ALL_SHAPES[name], name)


def _padded_chat(name: str) -> Chat:
    """The demo's template and tokenizer, padded with made-up words so that every output has text to grade."""
    config = config_of(name)
    tokenizer = json.loads((DEMO_MODEL / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    words |= {f"Ġq{token:x}": token for token in range(len(words), config.vocabulary_size)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "config.json").write_text(json.dumps(_ALL_SHAPES[name]))
        for file in ("tokenizer_config.json", "generation_config.json"):
            (folder / file).write_bytes((DEMO_MODEL / file).read_bytes())
        return load_chat(ModelFiles(folder), config.context)


def ours(name: str, chat: Chat | None = None, **options: Any) -> Model:
    """Without drafts unless they are asked for, since random weights may fall into loops."""
    config, chat, options = config_of(name), chat or _padded_chat(name), {"speculative_tokens": 0} | options
    torch.cuda.empty_cache()
    chat, engine = start_engine(
        CudaBackend, config, _RandomTensors(config), chat, EngineOptions(config.context, **options)
    )
    torch.cuda.empty_cache()
    return Model(
        name, chat, engine, {"family": config.family, "parameters": config.parameters, "fingerprint": "random"}
    )


def theirs(name: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Never quantised."""
    plain = {key: value for key, value in _ALL_SHAPES[name].items() if key != "quantization_config"}
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which triples the time of decoding
    with torch.device("cuda"), torch.no_grad():
        config = transformers.AutoConfig.for_model(**plain)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for parameter_name, parameter in model.named_parameters():
            parameter.copy_(_tensor(parameter_name, tuple(parameter.shape)))
    return model.eval()
