"""`load_model`: from a name to a model on a back end."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from thinklab.core.checks import optional_count, real_number, whole_number
from thinklab.engine.backends.cuda.probe import cuda_obstacle, gpu_present, missing_kernels
from thinklab.engine.backends.paddle.probe import NOT_INSTALLED, paddle_obstacle
from thinklab.engine.checkpoint import Checkpoint
from thinklab.engine.config import SERVE_IT, ModelConfig, Tensors, Unsupported
from thinklab.engine.config_file import parse_config
from thinklab.engine.engine import Engine
from thinklab.engine.families import FAMILIES
from thinklab.engine.model import Model
from thinklab.engine.options import EngineOptions
from thinklab.engine.origin import Origin, portable, weight_files
from thinklab.engine.step import PAGE, LimitIds
from thinklab.errors import BackendError, InputError
from thinklab.models.loading import observed_chat
from thinklab.models.prompts import Chat
from thinklab.notes import Note, warn

_BACKENDS = ("auto", "cuda", "paddle", "numpy", "int8", "transformers")
_CONTEXT_STEP = 4096
_DTYPES = ("float32", "bfloat16", "float16")
_FOLDERS = ("source", "adapter", "tokenizer")
_INT8_PACKAGES = ("numba", "onnx", "onnxruntime")
_INT8_HELPS_FROM = 300_000_000  # parameters
_INT8_INSTALL = f"thinklab's int8 extra (pip install {' '.join(_INT8_PACKAGES)})"
_TRANSFORMERS_INSTALL = (
    "thinklab's transformers extra (pip install torch 'transformers>=5.17' accelerate peft sentencepiece protobuf)"
)


def load_model(
    source: str | os.PathLike[str] | Any,
    *,
    backend: str = "auto",
    device: str | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    chat_template: str | None = None,
    think_start: str | None = None,
    think_end: str | None = None,
    think_truncate_prompt: str | None = None,
    think_truncate_prompt_ids: Sequence[int] | None = None,
    speculative_tokens: int | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    max_batched_tokens: int | None = None,
    kv_cache_tokens: int | None = None,
    gpu_memory_fraction: float | None = None,
    deterministic: bool = False,
) -> Model:
    """Loads a model to run on this machine.

    Args:
        source: "demo", the folder or hub id of a Hugging Face checkpoint or of a LoRA adapter, or a transformers or
            peft model that is already loaded.
        backend: "cuda" (bfloat16, on our kernels), "paddle" (the float32 reference), "numpy" (the same in NumPy, which
            runs wherever Paddle is not installed), "int8" (the fast CPU path, with 8-bit weights), "transformers" (any
            causal language model) or "auto". That takes the first of these that can run the model, but never "int8".
        device: "cpu", "gpu" or "gpu:N".
        revision: A branch, tag or commit on the hub.
        adapter: The folder or hub id of a LoRA adapter to apply. By default one that lies in the model's own folder is
            applied, and "none" leaves that out.
        tokenizer: A transformers tokenizer, or a folder or hub id, to use in place of the model's own. A model that is
            already loaded needs it.
        dtype: "float32", "bfloat16" or "float16", on the transformers back end. The default is the checkpoint's own,
            but float32 on the CPU for a checkpoint of up to 4 GB.
        trust_remote_code: Let transformers run the Python code that comes with the checkpoint.
        chat_template: Jinja source to use in place of the model's chat template.
        think_start: The marker that opens the thinking. By default it is found from the tokenizer and the template.
        think_end: The marker that closes the thinking. By default it is found in the same way.
        think_truncate_prompt: The text that is injected at the budget. The default is the model's own closing:
            the marker, with the white space that a short greedy trial shows the model to write around it.
        think_truncate_prompt_ids: The same as token ids.
        speculative_tokens: The most tokens that a request drafts from its own text in a step. By default the `cuda` and
            `int8` back ends draft where that is faster. 0 turns it off.
        max_model_len: The context, if it should be less than the model's.
        max_num_seqs: The most requests in a batch.
        max_batched_tokens: The most tokens in a step.
        kv_cache_tokens: The size of the KV cache, in tokens.
        gpu_memory_fraction: The largest share of the GPU's memory to take. The default is 0.9.
        deterministic: Give a request the same tokens in any batch, so that a repeated or resumed sweep has the same
            rows. It makes the cuda back end a little slower. The int8 back end always does so, and the others cannot.

    Example:
        model = tl.load_model("demo", max_num_seqs=64)
    """
    arguments = {name: value for name, value in locals().items() if name != "source"}
    if gpu_memory_fraction is not None and not 0 < real_number("gpu_memory_fraction", gpu_memory_fraction) <= 1:
        raise InputError(f"gpu_memory_fraction must be above 0 and at most 1, not {gpu_memory_fraction}")
    for name in ("deterministic", "trust_remote_code"):
        if not isinstance(arguments[name], bool):
            raise InputError(f"{name} must be True or False, not {arguments[name]!r}")
    if dtype not in (None, *_DTYPES):
        raise InputError(f"dtype must be one of {', '.join(map(repr, _DTYPES))}, not {dtype!r}")
    _check_backend(backend, device)
    options = EngineOptions(
        context=0,  # known once the config is read
        device=device,
        max_num_seqs=optional_count("max_num_seqs", max_num_seqs, 1),
        max_batched_tokens=optional_count("max_batched_tokens", max_batched_tokens, 1),
        kv_cache_tokens=optional_count("kv_cache_tokens", kv_cache_tokens, PAGE),
        gpu_memory_fraction=gpu_memory_fraction,
        speculative_tokens=(
            None if speculative_tokens is None else whole_number("speculative_tokens", speculative_tokens, 0, 15)
        ),
        deterministic=deterministic,
    )
    if hasattr(source, "named_modules"):
        _check_for_object(arguments)
        model = _transformers("a model object needs it", options).from_object(source, options, arguments)
        model.chat = observed_chat(model)
        return model

    origin = Origin.find(source, revision, adapter)
    model = _from_origin(origin, options, arguments)
    model.chat = observed_chat(model)
    model.recipe = portable_recipe({"source": source, **arguments})
    return model


def portable_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `load_model` that also hold in a process with another working folder."""
    return {name: portable(value) if name in _FOLDERS else value for name, value in recipe.items()}


def _from_origin(origin: Origin, options: EngineOptions, arguments: dict[str, Any]) -> Model:
    backend, reason = arguments["backend"], "it was asked for"
    if backend != "transformers":
        try:
            return _on_own_generator(origin, _own_config(origin, arguments), options, arguments)
        except Unsupported as error:
            if backend != "auto":
                raise InputError(f"{error}. Use backend='transformers'. Or: {SERVE_IT}") from None
            reason = str(error)
    model = _transformers(reason, options).from_checkpoint(origin, options, arguments)
    if backend == "auto":
        message = f"{reason}. So it runs on the slower transformers back end."
        warn(Note("transformers_fallback", message, "backend='transformers' silences this."))
    if options.device is None and model.engine.device == "CPU" and gpu_present():
        message = "PyTorch finds no GPU, so the model runs on the CPU: install a build for CUDA, or give device='cpu'"
        warn(Note("torch_without_gpu", message))
    return model


def _own_config(origin: Origin, arguments: dict[str, Any]) -> ModelConfig:
    """Raises `Unsupported` if it takes transformers to load the model as it was asked for."""
    config = parse_config(origin.config, origin.base.name)
    if origin.adapter:
        way_out = " (adapter='none' leaves it out)" if origin.adapter is origin.base else ""
        raise Unsupported(f"{origin.name} has an adapter, which thinklab's own generator cannot apply{way_out}")
    if arguments["dtype"]:
        raise Unsupported(
            f"dtype={arguments['dtype']!r} is given, and each of thinklab's own back ends has a fixed one"
        )
    if arguments["trust_remote_code"] and (origin.config.get("auto_map") or arguments["backend"] != "auto"):
        raise Unsupported("trust_remote_code=True is given, and thinklab's own generator runs no checkpoint's code")
    return config


def _transformers(reason: str, options: EngineOptions) -> Any:
    """That back end's loaders, which are imported only here, since PyTorch is an extra."""
    if options.deterministic or options.speculative_tokens:
        option = "deterministic=True" if options.deterministic else "speculative_tokens"
        raise InputError(f"the transformers back end does not have {option}, and it is used because {reason}")
    if find_spec("torch") is None:
        raise BackendError(f"the transformers back end is needed because {reason}. Install {_TRANSFORMERS_INSTALL}")
    try:
        from thinklab.engine.backends.transformers import loading
    except ImportError as error:
        message = f"the transformers back end cannot start ({error}): install {_TRANSFORMERS_INSTALL}"
        raise BackendError(message) from error
    return loading


def _check_for_object(arguments: dict[str, Any]) -> None:
    if arguments["backend"] not in ("auto", "transformers"):
        raise InputError(
            f"a model object runs on the transformers back end: for {arguments['backend']!r}, give a folder"
        )
    for name in ("adapter", "device", "dtype", "revision", "trust_remote_code"):
        if arguments[name] not in (None, False):
            raise InputError(f"{name}= does not apply to a model that is already loaded, which is used as it is", name)
    if arguments["tokenizer"] is None:
        raise InputError("a model that is already loaded needs its tokenizer too: give tokenizer=", "tokenizer")


def _on_own_generator(origin: Origin, config: ModelConfig, options: EngineOptions, arguments: dict[str, Any]) -> Model:
    files, backend, device, context = origin.base, arguments["backend"], options.device, arguments["max_model_len"]
    context = config.context if context is None else whole_number("max_model_len", context, 2, config.context)
    options = dataclasses.replace(options, context=context)
    chat = origin.load_chat(context, arguments)
    backend_class = choose_backend(backend, device, config)
    backend_class.check_fit(config, options)
    if any(path.suffix == ".bin" for path in weight_files(files)):
        raise Unsupported(
            f"{files.name} has its weights in PyTorch's format, and thinklab's own generator reads safetensors"
        )
    checkpoint = Checkpoint(files, config, keeps_fp8=backend_class.name == "cuda")
    tensors = FAMILIES[config.family].layout(checkpoint, config)
    chat, engine = start_engine(backend_class, config, tensors, chat, options)
    if (
        backend == "auto"
        and engine.backend.device == "CPU"
        and config.parameters >= _INT8_HELPS_FROM
        and not config.mixture
    ):
        _suggest_int8(files.name, config, engine.name)
    cache_tokens = engine.backend.capacity.pages * PAGE
    record = {
        "family": config.family,
        "parameters": config.parameters,
        "kv_cache_tokens": cache_tokens,
        "memory_bytes": backend_class.memory_bytes(config, cache_tokens) + engine.backend.capacity.state_bytes,
        "revision": files.revision,
        "fingerprint": hashlib.sha256((checkpoint.fingerprint + config.architecture).encode()).hexdigest(),
        "note": "Demo model on synthetic problems" if files.is_demo else None,
        **({"deterministic": True} if options.deterministic else {}),
    }
    return Model(files.name, chat, engine, record)


def start_engine(
    backend_class: Any, config: ModelConfig, tensors: Tensors, chat: Chat, options: EngineOptions
) -> tuple[Chat, Engine]:
    """An engine over these weights, and `chat` with the context that its KV cache can hold."""
    backend = backend_class(config, tensors, LimitIds.of(chat), options)
    if (room := backend.capacity.pages * PAGE) < chat.context:
        if options.kv_cache_tokens is None and room > _CONTEXT_STEP:
            room -= room % _CONTEXT_STEP  # free memory varies a little, and a run's context should not
        message = f"the context is cut from {chat.context:,} to {room:,} tokens, so that it fits the KV cache"
        warn(Note("context_cut", message))
        chat = dataclasses.replace(chat, context=room)
    return chat, Engine(backend, chat.context)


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
    obstacle = None
    if backend in ("auto", "cuda") and device != "cpu":
        obstacle = cuda_obstacle(device)
        if obstacle is None:
            if part := missing_kernels(config):
                raise Unsupported(f"the cuda back end has no kernels for a model with {part}")
            from thinklab.engine.backends.cuda.backend import CudaBackend

            return CudaBackend
        if backend == "cuda":
            raise BackendError(f"the cuda back end cannot run: {obstacle}")
        if (config.stateful_layers or config.fp8_block) and (device or gpu_present()):  # PyTorch can use the GPU
            raise Unsupported(f"the cuda back end cannot run: {obstacle}")
    reference = _reference(backend, device, obstacle)
    if obstacle and gpu_present():
        where = device or f"the {reference.library(EngineOptions(context=0)).device}"
        message = f"falling back to the much slower {reference.name} back end on {where}, because {obstacle}."
        warn(Note("cuda_fallback", message, "With PyTorch, backend='transformers' can use a GPU too"))
    return reference


def _reference(backend: str, device: str | None, why_not_cuda: str | None) -> Any:
    """The float32 back end: on Paddle where that works, and on NumPy where it does not."""
    from thinklab.engine.backends.reference.backend import ReferenceBackend

    if backend == "numpy":
        return ReferenceBackend
    if (obstacle := paddle_obstacle()) is None:
        from thinklab.engine.backends.paddle.backend import PaddleBackend

        return PaddleBackend
    if device not in (None, "cpu"):
        cuda = f"The cuda back end cannot run either: {why_not_cuda}" if why_not_cuda else "Or give backend='cuda'"
        raise BackendError(f"device={device!r} needs paddlepaddle-gpu, but {obstacle}. {cuda}")
    if backend == "paddle" or obstacle != NOT_INSTALLED:
        message = f"{obstacle}, so the same float32 operations run in NumPy, on the CPU."
        warn(Note("numpy_fallback", message, "backend='numpy' silences this"))
    return ReferenceBackend


def _suggest_int8(name: str, config: ModelConfig, backend: str) -> None:
    message = (
        f"{name} runs in float32 on the CPU, where its weights take {4 * config.parameters / 1e9:.1f} GB. With "
        f"backend='int8' (--backend int8) they take {config.int8_weight_bytes / 1e9:.1f} GB and it runs several times "
        "faster, but its outputs differ a little."
    )
    warn(Note("int8_faster", message, f"That needs {_INT8_INSTALL}. backend={backend!r} silences this."))


def _check_backend(backend: str, device: str | None) -> None:
    if backend not in _BACKENDS:
        raise InputError(f"backend must be one of {', '.join(map(repr, _BACKENDS))}, not {backend!r}")
    kind, colon, index = str(device).partition(":")
    if device not in (None, "cpu") and (kind not in ("gpu", "cuda") or (colon and not index.isdecimal())):
        raise InputError(f"device must be 'cpu', 'gpu' or 'gpu:N', not {device!r}")
    if backend in ("int8", "numpy") and device not in (None, "cpu"):
        raise InputError(f"the {backend} back end runs on the CPU, not on device={device!r}: use backend='cuda'")
    if backend == "int8" and (missing := [name for name in _INT8_PACKAGES if find_spec(name) is None]):
        raise BackendError(f"the int8 back end cannot run without {' and '.join(missing)}: install {_INT8_INSTALL}")
    if backend == "cuda" and device == "cpu":
        raise InputError("the cuda back end cannot run on device='cpu': use backend='auto'")
    if backend == "cuda" and (obstacle := cuda_obstacle(device)):
        raise BackendError(f"the cuda back end cannot run: {obstacle}")
