"""`load_model`: from a name to a model on a back end."""

import dataclasses
import hashlib
import os
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from thinklab.budgets.checks import optional_count, real_number, whole_number
from thinklab.chat.files import ModelFiles
from thinklab.chat.observing import observed_chat
from thinklab.chat.prompts import Chat, load_chat
from thinklab.engine.backends.cuda.probe import cuda_obstacle, gpu_present
from thinklab.engine.checkpoint import Checkpoint, Tensors
from thinklab.engine.config import ModelConfig, parse_config
from thinklab.engine.engine import Engine
from thinklab.engine.model import Model
from thinklab.engine.options import EngineOptions
from thinklab.engine.step import PAGE, LimitIds
from thinklab.errors import BackendError, InputError, ThinklabWarning

_CONTEXT_STEP = 4096
_INT8_PACKAGES = ("numba", "onnx", "onnxruntime")
_INT8_HELPS_FROM = 300_000_000  # parameters
_INT8_INSTALL = f"thinklab's int8 extra (pip install {' '.join(_INT8_PACKAGES)})"


def load_model(
    source: str | os.PathLike[str],
    *,
    backend: str = "auto",
    device: str | None = None,
    revision: str | None = None,
    chat_template: str | None = None,
    think_start: str | None = None,
    think_end: str | None = None,
    think_truncate_prompt: str | None = None,
    think_truncate_prompt_ids: Sequence[int] | None = None,
    speculative_tokens: int = 0,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    max_batched_tokens: int | None = None,
    kv_cache_tokens: int | None = None,
    gpu_memory_fraction: float | None = None,
    deterministic: bool = False,
) -> Model:
    """Loads a model to run on this machine.

    Args:
        source: "demo", or the folder or hub id of a Hugging Face checkpoint with safetensors weights.
        backend: "cuda" (bfloat16, on our kernels), "paddle" (the float32 reference), "int8" (the fast CPU path, with
            8-bit weights) or "auto", which takes one of the first two.
        device: "cpu", "gpu" or "gpu:N".
        revision: A branch, tag or commit on the hub.
        chat_template: Jinja source to use in place of the model's chat template.
        think_start: The marker that opens the thinking. By default it is found from the tokenizer and the template.
        think_end: The marker that closes the thinking. By default it is found in the same way.
        think_truncate_prompt: The text that is injected at the budget. The default is the closing marker.
        think_truncate_prompt_ids: The same as token ids.
        speculative_tokens: How many tokens to draft in each step, by n-gram lookup. The output stays the same.
        max_model_len: The context, if it should be less than the model's.
        max_num_seqs: The most requests in a batch.
        max_batched_tokens: The most tokens in a step.
        kv_cache_tokens: The size of the KV cache, in tokens.
        gpu_memory_fraction: The largest share of the GPU's memory to take. The default is 0.9.
        deterministic: Give a request the same tokens in any batch, so that a repeated or resumed sweep has the same
            rows. It makes the cuda back end a little slower. The int8 back end always does so, and paddle cannot.

    Example:
        model = tl.load_model("demo", max_num_seqs=64)
    """
    arguments = {name: value for name, value in locals().items() if name != "source"}
    if gpu_memory_fraction is not None and not 0 < real_number("gpu_memory_fraction", gpu_memory_fraction) <= 1:
        raise InputError(f"gpu_memory_fraction must be above 0 and at most 1, not {gpu_memory_fraction}")
    if not isinstance(deterministic, bool):
        raise InputError(f"deterministic must be True or False, not {deterministic!r}")
    _check_backend(backend, device)
    files = ModelFiles(source, revision)
    config = parse_config(files.json("config.json", required=True), files.name)
    if max_model_len is not None:
        whole_number("max_model_len", max_model_len, 2, config.context)
    options = EngineOptions(
        context=max_model_len or config.context,
        device=device,
        max_num_seqs=optional_count("max_num_seqs", max_num_seqs, 1),
        max_batched_tokens=optional_count("max_batched_tokens", max_batched_tokens, 1),
        kv_cache_tokens=optional_count("kv_cache_tokens", kv_cache_tokens, PAGE),
        gpu_memory_fraction=gpu_memory_fraction,
        speculative_tokens=whole_number("speculative_tokens", speculative_tokens, 0, 15),
        deterministic=deterministic,
    )
    chat = load_chat(
        files,
        options.context,
        chat_template=chat_template,
        think_start=think_start,
        think_end=think_end,
        think_truncate_prompt=think_truncate_prompt,
        think_truncate_prompt_ids=think_truncate_prompt_ids,
    )
    backend_class = choose_backend(backend, device, config)
    backend_class.check_fit(config, options)
    checkpoint = Checkpoint(files)
    chat, engine = start_engine(backend_class, config, checkpoint, chat, options)
    if (
        backend == "auto"
        and engine.backend.device == "CPU"
        and config.parameters >= _INT8_HELPS_FROM
        and not config.mixture
    ):
        _suggest_int8(files.name, config)
    cache_tokens = engine.backend.capacity.pages * PAGE
    record = {
        "family": config.family,
        "parameters": config.parameters,
        "kv_cache_tokens": cache_tokens,
        "memory_bytes": backend_class.memory_bytes(config, cache_tokens),
        "revision": files.revision,
        "fingerprint": hashlib.sha256((checkpoint.fingerprint + config.architecture).encode()).hexdigest(),
        "note": "Demo model on synthetic problems" if files.is_demo else None,
        **({"deterministic": True} if deterministic else {}),
    }
    model = Model(files.name, chat, engine, record)
    model.chat = observed_chat(model)
    model.recipe = {"source": source if files.is_demo or files.revision else str(files.folder.resolve()), **arguments}
    return model


def start_engine(
    backend_class: Any, config: ModelConfig, tensors: Tensors, chat: Chat, options: EngineOptions
) -> tuple[Chat, Engine]:
    """An engine over these weights, and `chat` with the context that its KV cache can hold."""
    markers = chat.markers
    think_end = markers.end.id if markers and markers.end.id is not None else -1
    backend = backend_class(config, tensors, LimitIds(chat.eos, markers.inject if markers else (), think_end), options)
    if (room := backend.capacity.pages * PAGE) < chat.context:
        if options.kv_cache_tokens is None and room > _CONTEXT_STEP:
            room -= room % _CONTEXT_STEP  # free memory varies a little, and a run's context should not
        warnings.warn(
            f"the context is cut from {chat.context:,} to {room:,} tokens, so that it fits the KV cache",
            ThinklabWarning,
            stacklevel=3,
        )
        chat = dataclasses.replace(chat, context=room)
    return chat, Engine(backend, chat.context, options.speculative_tokens)


def choose_backend(backend: str, device: str | None, config: ModelConfig) -> Any:
    """The back end's class. Each is imported only here, so that none needs another's library."""
    if backend == "int8":
        try:
            from thinklab.engine.backends.int8.backend import Int8Backend
        except (ImportError, RuntimeError) as error:
            advice = (
                "set NUMBA_CACHE_DIR to a writable folder" if "cache" in str(error) else f"reinstall {_INT8_INSTALL}"
            )
            raise BackendError(f"the int8 back end cannot start ({error}): {advice}") from error
        return Int8Backend
    if backend != "paddle" and device != "cpu":
        obstacle = cuda_obstacle(device, config)
        if obstacle is None:
            from thinklab.engine.backends.cuda.backend import CudaBackend

            return CudaBackend
        if backend == "cuda":
            raise BackendError(f"the cuda back end cannot run: {obstacle}")
        if gpu_present():
            where = "" if device else " on the CPU"
            message = f"falling back to the much slower paddle back end{where}, because {obstacle}"
            warnings.warn(message, ThinklabWarning, stacklevel=3)
    from thinklab.engine.backends.paddle.backend import PaddleBackend

    return PaddleBackend


def _suggest_int8(name: str, config: ModelConfig) -> None:
    message = (
        f"{name} runs in float32 on the CPU, where its weights take {4 * config.parameters / 1e9:.1f} GB. With "
        f"backend='int8' (--backend int8) they take {config.int8_weight_bytes / 1e9:.1f} GB and it runs several times "
        f"faster, but its outputs differ a little. That needs {_INT8_INSTALL}. backend='paddle' silences this."
    )
    warnings.warn(message, ThinklabWarning, stacklevel=3)


def _check_backend(backend: str, device: str | None) -> None:
    if backend not in ("auto", "paddle", "cuda", "int8"):
        raise InputError(f"backend must be 'auto', 'paddle', 'cuda' or 'int8', not {backend!r}")
    kind, colon, index = str(device).partition(":")
    if device not in (None, "cpu") and (kind not in ("gpu", "cuda") or (colon and not index.isdecimal())):
        raise InputError(f"device must be 'cpu', 'gpu' or 'gpu:N', not {device!r}")
    if backend == "int8" and device not in (None, "cpu"):
        raise InputError(f"the int8 back end runs on the CPU, not on device={device!r}: use backend='cuda'")
    if backend == "int8" and (missing := [name for name in _INT8_PACKAGES if find_spec(name) is None]):
        raise BackendError(f"the int8 back end cannot run without {' and '.join(missing)}: install {_INT8_INSTALL}")
    if backend == "cuda" and device == "cpu":
        raise InputError("the cuda back end cannot run on device='cpu': use backend='paddle'")
    if backend == "cuda" and (obstacle := cuda_obstacle(device)):
        raise BackendError(f"the cuda back end cannot run: {obstacle}")
