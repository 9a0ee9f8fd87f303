"""Hashes of all that decides a model's logits, so that a run never mixes two models. No path gets in."""

import json
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import xxhash

from thinklab.chat.files import ModelFiles
from thinklab.engine.origin import ADAPTER_CONFIG, weight_files

_INCIDENTAL = {
    *("_name_or_path", "transformers_version", "use_cache"),
    *("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping"),
}
_ADAPTER_STATE = ("scaling", "active_adapter", "disable_adapters", "merged_adapters")  # of peft's layers


def of_checkpoint(files: ModelFiles, with_code: bool) -> str:
    code = sorted(files.folder.glob("*.py")) if with_code else []
    return _digest([_settings(files.json("config.json"))], _contents([*weight_files(files), *code]))


def of_adapter(files: ModelFiles) -> str:
    return _digest([_settings(files.json(ADAPTER_CONFIG))], _contents(weight_files(files, "adapter_model")))


def of_object(model: Any) -> str:
    return _digest([_settings(model.config.to_dict())], _state(model))


def _digest(*groups: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for group in groups:
        for part in group:
            digest.update(part)
    return digest.hexdigest()


def _settings(config: dict[str, Any]) -> bytes:
    def plain(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {str(name): plain(each, name) for name, each in value.items() if name not in _INCIDENTAL}
        return sorted(value) if key == "target_modules" and isinstance(value, list) else value  # it was a set

    return json.dumps(plain(config), sort_keys=True, default=str).encode()


def _contents(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**24):
                yield block


def _state(model: Any) -> Iterator[Any]:
    for name, module in model.named_modules():
        yield repr(
            [name, *(getattr(module, each, None) for each in _ADAPTER_STATE if hasattr(module, "base_layer"))]
        ).encode()
        with _fetched(module):
            own: dict[str, Any] = {}
            module._save_to_state_dict(own, "", False)  # with a quantised layer's scales, and without its children
            for tensor in filter(torch.is_tensor, own.values()):
                yield from _bytes(tensor)


def _fetched(module: Any) -> Any:
    """A `device_map` may have left the module's weights on the disk."""
    if not any(parameter.is_meta for parameter in module.parameters(recurse=False)):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module, "cpu")


def _bytes(tensor: Any) -> Iterator[Any]:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised tensor that is made of others
        for name in tensor.__tensor_flatten__()[0]:
            yield from _bytes(getattr(tensor, name))
    else:
        yield tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
