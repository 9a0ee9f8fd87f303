"""One transformers model: how to call it, and how its rows can be batched."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from thinklab.engine.backends.transformers import caches
from thinklab.engine.backends.transformers.caches import Rows, RowSize
from thinklab.errors import BackendError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_FAILURES = (RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError)
_TRIAL_TOKENS, _TRIAL_PADDING = 12, 21
_MOST_ROUNDING = 0.25  # a relative error of the logits that no number format explains


class Network:
    """Architectures differ in what they allow, so a short trial finds that out by comparing logits.

    Attributes:
        caches: It has a cache that works. Otherwise each step reads all the tokens again.
        chunks: A prefill may go in several pieces.
        joins: Rows of any length can be copied, and joined into one batch.
        pads: Prompts of several lengths can share a prefill, with padding before the shorter ones.
        selects: Rows can at least be dropped from a batch.
        size: The memory of a row's cache.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = model.device
        self._parameters = inspect.signature(type(model).forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), "")
        config = model.config.get_text_config(decoder=True)
        # Fine-tunes leave this on for the routers' loss, which fails on the padding mask of a batch with a cache.
        self._fixed = {"output_router_logits": False} if getattr(config, "output_router_logits", False) else {}
        rope = getattr(config, "rope_parameters", None) or {}
        # LongRoPE turns all positions by other angles once the longest row of the batch is past this length.
        self.switch: int | None = (
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
        )
        self.caches, self.chunks, self.joins, self.pads, self.selects = True, False, False, False, True
        self.size = RowSize(0, {None: 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize})
        with self.evaluating(), torch.no_grad():
            self._try_out(config)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts back all that it changes, since the model may be one that its owner goes on to train."""
        training = [module for module in self.model.modules() if module.training]
        cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        try:
            for module in training:
                module.training = False
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which triples a step's time
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(cudnn)
            for module in training:
                module.training = True

    def forward(self, tokens: Any, cache: Any = None, lengths: Any = 0, width: int = 0) -> tuple[torch.Tensor, Any]:
        """The logits after each row of `tokens`, and the cache that holds them too.

        `cache` has `width` columns, of which each row fills the last `lengths`. It cannot be used again.
        Without a cache, a negative length counts the padding that the row of `tokens` begins with.
        """
        ids = torch.as_tensor(np.asarray(tokens), device=self.device)
        held = torch.as_tensor(np.full(len(ids), lengths), device=self.device)[:, None]
        columns = torch.arange(width + ids.shape[1], device=self.device)
        maskable = cache is None or self.size.per_token  # a purely recurrent cache has no columns
        padded = maskable and np.min(lengths) < width
        optional = {
            "attention_mask": (columns >= width - held).long() if padded else None,
            "position_ids": (held + columns[: ids.shape[1]]).clamp(min=0),
            "cache_position": columns[width:],
            "logits_to_keep": 1,
            self._cache_name: cache,
        }
        given = {name: value for name, value in optional.items() if name in self._parameters}
        output = self.model(input_ids=ids, use_cache=True, return_dict=True, **given, **self._fixed)
        cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        return output.logits[:, -1], cache if self.caches else None

    def batch(self, parts: Sequence[Rows], width: int) -> Any:
        """The cache of these rows. Unless the model `joins`, they must be of one cache, which is changed in place."""
        if self.joins:
            return caches.join(parts, width)
        [(cache, indices, _)] = parts
        if self.selects and cache is not None:
            cache.reorder_cache(torch.tensor(indices, device=self.device))
        return cache

    def _try_out(self, config: Any) -> None:
        texts = np.random.default_rng(0).integers(min(config.vocab_size, 600), size=(4, _TRIAL_TOKENS))
        last, order = _TRIAL_TOKENS - 1, [2, 0, 3]
        try:
            whole, cache = self.forward(texts)
        except _FAILURES as error:
            raise BackendError(f"{type(self.model).__name__} fails on a few tokens of text: {error}") from error
        if not whole.isfinite().all(dim=1).any():
            raise BackendError("the model's logits are NaN or infinite: its weights are damaged or overflow")

        def continued(start: int) -> torch.Tensor:
            return self.forward(texts[:, start:], self.forward(texts[:, :start])[1], start, start)[0]

        def regrouped(padding: int) -> torch.Tensor:
            cache = self.batch([Rows(self.forward(texts[:, :last])[1], order)], last + padding)
            return self.forward(texts[order, last:], cache, last, last + padding)[0]

        def padded() -> torch.Tensor:
            ids = np.pad(texts[:, :last], ((0, 0), (_TRIAL_PADDING, 0)), "edge")
            cache = self.batch([Rows(self.forward(ids, None, -_TRIAL_PADDING)[1], order)], last)
            return self.forward(texts[order, last:], cache, last, last)[0]

        rounding = 1.0 if cache is None else _error(lambda: continued(last), whole)
        if rounding > _MOST_ROUNDING:
            self.caches = False
            return
        tolerance = min(max(4 * rounding, 8 * torch.finfo(self.model.dtype).eps, 1e-4), _MOST_ROUNDING)
        self.chunks = _error(lambda: continued(_TRIAL_TOKENS - 3), whole) < tolerance
        # Temperature tuning counts the padding too, but only past thousands of columns, where no trial would show it.
        if caches.is_known(cache) and not getattr(config, "attn_temperature_tuning", False):
            self.size, self.joins = caches.row_size(cache), True
            self.joins = _error(lambda: regrouped(_TRIAL_PADDING), whole[order]) < tolerance
        self.pads = self.joins and self.switch is None and _error(padded, whole[order]) < tolerance
        self.selects = self.joins or _error(lambda: regrouped(0), whole[order]) < tolerance


def _error(attempt: Callable[[], torch.Tensor], expected: torch.Tensor) -> float:
    """Of the best row. A fault spoils all rows, while rounding may send just one of them to another expert."""
    try:
        errors = (attempt().float() - expected.float()).std(dim=1) / expected.float().std(dim=1).clamp(min=1e-9)
    except _FAILURES:
        return 1.0
    return float(errors.nan_to_num(1).min())
