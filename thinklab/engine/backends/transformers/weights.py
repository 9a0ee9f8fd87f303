"""Has transformers load a checkpoint, and peft its adapter. Both would only log that tensors are missing."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers import AutoHfQuantizer

from thinklab.chat.files import ModelFiles
from thinklab.engine.backends.transformers import memory
from thinklab.engine.config import SERVE_IT
from thinklab.engine.options import EngineOptions, check_weights_fit
from thinklab.engine.origin import ADAPTER_CONFIG, Origin, text_config, weight_files
from thinklab.errors import BackendError, InputError, ThinklabError

_FLOAT32_UP_TO = 4e9  # bytes of a checkpoint on the CPU, where float32 is usually faster but takes twice the memory
_OTHER_HEAD = re.compile(r"Classification|QuestionAnswering|MaskedLM|Reward")
_OTHER_SENSES = re.compile(r"vision|visual|audio|projector")
_TIED_COPY = ".lm_head.token_adapter.trainable_tokens_delta"  # peft saves it, and reads the embedding's instead


def read_config(origin: Origin, trust_remote_code: bool) -> Any:
    """Refuses what transformers cannot generate with, before its weights are downloaded."""
    raw, files = origin.config, origin.base
    if trust_remote_code:
        files.fetch(["*.py"])
    if raw.get("model_type") not in transformers.CONFIG_MAPPING and not (trust_remote_code and raw.get("auto_map")):
        advice = (
            "Its checkpoint brings code of its own: read that, and if you trust it give trust_remote_code=True "
            "(--trust-remote-code)."
            if raw.get("auto_map")
            else f"A newer transformers may have it. Or: {SERVE_IT}"
        )
        raise InputError(
            f"{files.name} has the architecture {raw.get('model_type')!r}, which neither thinklab nor transformers "
            f"{transformers.__version__} has. {advice}"
        )
    with _explained(f"config.json of {files.name}"):
        quantisation = text_config(raw).get("quantization_config") or raw.get("quantization")
        if quantisation and not AutoHfQuantizer.supports_quant_method(quantisation):  # it would be passed over
            method = quantisation.get("quant_method", "an unknown method")
            raise InputError(f"{files.name} is quantised with {method}, which transformers cannot load. {SERVE_IT}")
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    other_head = next(filter(_OTHER_HEAD.search, raw.get("architectures") or []), None)
    if other_head or config.is_encoder_decoder or not _auto_class(origin, config):
        raise InputError(f"{files.name} is not a causal language model, but a {other_head or config.model_type} model")
    return config


def load_network(
    origin: Origin, config: Any, options: EngineOptions, dtype: str | None, trust_remote_code: bool
) -> Any:
    files, device = origin.base, memory.choose_device(options.device)
    where, available = "this machine" if device.type == "cpu" else "the GPU", memory.available_bytes(device, options)
    listed = files.json("model.safetensors.index.json").get("metadata", {}).get("total_size", 0)
    check_weights_fit(int(listed * _growth(origin, dtype)), available, where)
    if not (paths := weight_files(files)):
        raise InputError(f"{files.name} lacks the weights file model.safetensors")
    size, quantised = sum(path.stat().st_size for path in paths), _is_quantised(origin)
    if dtype is None and device.type == "cpu" and size <= _FLOAT32_UP_TO and not quantised:
        dtype = "float32"
    check_weights_fit(int(size * _growth(origin, dtype)), available, where)
    with _explained(files.name), _without_adapter(files) as folder:
        model, report = _auto_class(origin, config).from_pretrained(
            folder,
            dtype=getattr(torch, dtype) if dtype else "auto",
            device_map={"": device} if quantised or device.type != "cpu" else None,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(name for name in report["missing_keys"] if not _OTHER_SENSES.search(name)):
        raise InputError(f"the checkpoint of {files.name} lacks {len(missing):,} tensors, such as {missing[0]}")
    if origin.adapter:
        _apply_adapter(model, origin, origin.adapter)
    return model.eval()


def check_adapter(origin: Origin) -> None:
    if origin.adapter is None:
        return
    if find_spec("peft") is None:
        raise BackendError("an adapter needs peft, from thinklab's transformers extra: pip install peft")
    if not weight_files(origin.adapter, "adapter_model"):
        raise InputError(f"the adapter {origin.adapter.name} lacks the weights file adapter_model.safetensors")
    import peft

    with _explained(f"{ADAPTER_CONFIG} of {origin.adapter.name}"):
        check_adapter_kind(peft.PeftConfig.from_pretrained(str(origin.adapter.folder)))


def check_adapter_kind(config: Any) -> None:
    """We call the model's own `forward`, so an adapter must live in its layers, and treat all tokens alike."""
    activated = getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or activated or config.peft_type in ("XLORA", "POLY"):
        kind = "activated LoRA" if activated else config.peft_type.value
        raise InputError(f"adapters of the kind {kind} are not supported, only those that change weights, like LoRA")


def _apply_adapter(model: Any, origin: Origin, files: ModelFiles) -> None:
    """It stays unmerged, since adding it to 16-bit or quantised weights would round much of it away."""
    import peft

    with _explained(f"the adapter {files.name} on {origin.base.name}"):
        if (size := origin.adapter_vocabulary_size()) and size != model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(size, mean_resizing=False)
        config = peft.PeftConfig.from_pretrained(str(files.folder))
        config.inference_mode = True
        report = peft.PeftModel(model, config).load_adapter(str(files.folder), "default", torch_device="cpu")
    unexpected = [name for name in report.unexpected_keys if not name.endswith(_TIED_COPY)]
    if unmatched := [*unexpected, *report.missing_keys]:
        raise InputError(
            f"the adapter {files.name} does not fit {origin.base.name}: {len(unmatched):,} tensors are in only one of "
            f"the two, such as {unmatched[0]}. Give the base model that it was trained on"
        )


def _auto_class(origin: Origin, config: Any) -> Any:
    """The text side alone, if there is one, unless an adapter, a quantiser or tied weights need the whole."""
    remote = origin.config.get("auto_map", {})
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in remote:
        whole = any(".language_model." in name for name in origin.adapter_shapes())
        ties = {getattr(each, "tie_word_embeddings", False) for each in (config, config.get_text_config())}
        if whole or not causal or ((_is_quantised(origin) or len(ties) > 1) and not origin.adapter):
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM if causal else None


def _is_quantised(origin: Origin) -> bool:
    return bool(text_config(origin.config).get("quantization_config"))


def _growth(origin: Origin, dtype: str | None) -> float:
    """The weights' size in memory over their size on disk."""
    config = text_config(origin.config)
    if dtype is None or _is_quantised(origin):
        return 1
    return (4 if dtype == "float32" else 2) / (
        4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2
    )


@contextmanager
def _without_adapter(files: ModelFiles) -> Iterator[Path]:
    """transformers would apply an adapter that lies beside the weights, unchecked, and whether it is wanted or not."""
    if not files.has(ADAPTER_CONFIG):
        yield files.folder
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in files.folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(folder, path.name).symlink_to(path.resolve())
        yield Path(folder)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except ThinklabError:
        raise
    except (ImportError, MemoryError, torch.OutOfMemoryError) as error:  # such as a quantiser's missing package
        raise BackendError(f"{what} cannot be loaded: {error}") from error
    except Exception as error:  # the libraries, and a checkpoint's own code, raise all kinds
        raise InputError(f"{what} cannot be loaded: {type(error).__name__}: {str(error)[:600]}") from error
