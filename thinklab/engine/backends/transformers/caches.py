"""Takes rows out of transformers' caches and joins them into new ones, so that a batch can change between steps.

A row's keys and values end at the last column, with masked padding before them. Its recurrent state has no columns, so
it is copied as it is, and padding never enters it.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

# By exact name: a subclass may hold further state, which would be left behind.
_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_STATES = ("conv_states", "recurrent_states")


class Rows(NamedTuple):
    """Some rows of a cache. Where that is None, they have no tokens yet."""

    cache: Any
    indices: list[int]
    spent: bool = False  # nothing else needs the cache, so each of its layers is freed once it has been read


class RowSize(NamedTuple):
    """The memory that one row takes."""

    fixed: int
    per_token: dict[int | None, int]  # by the most tokens that the layers keep

    def at(self, width: int) -> int:
        return self.fixed + sum(size * min(width, most or width) for most, size in self.per_token.items())


def is_known(cache: Any) -> bool:
    return type(cache) is DynamicCache and all(type(layer).__name__ in _KNOWN_LAYERS for layer in cache.layers)


def row_size(cache: Any) -> RowSize:
    fixed, per_token = 0, dict[int | None, int]()
    for layer in cache.layers:
        if _has_keys(layer):
            size = layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes
            per_token[_window(layer)] = per_token.get(_window(layer), 0) + size
        fixed += sum(getattr(layer, name)[slot][0].nbytes for name, slot in _filled_states(layer))
    return RowSize(fixed, per_token)


def join(parts: Sequence[Rows], width: int) -> Any:
    """A new cache of these rows, in order. None of them may hold more than `width` tokens."""
    filled = [part for part in parts if part.cache is not None]
    if not filled:
        return None
    joined = copy.copy(filled[0].cache)
    joined.layers = []
    indices = [torch.tensor(part.indices) for part in parts]
    for place in range(len(filled[0].cache.layers)):
        layers = [None if part.cache is None else part.cache.layers[place] for part in parts]
        joined.layers.append(_join_layers(layers, indices, width))
        for part in filled:
            if part.spent:
                part.cache.layers[place] = None
    return joined


def _join_layers(layers: list[Any], indices: list[torch.Tensor], width: int) -> Any:
    new = copy.copy(next(layer for layer in layers if layer is not None))
    vars(new).update({name: dict(value) for name, value in vars(new).items() if isinstance(value, dict)})
    if _has_keys(new):
        columns = min(width, _window(new) or width)
        for name in ("keys", "values"):
            setattr(new, name, _stack([layer and getattr(layer, name) for layer in layers], indices, columns))
        if new.is_sliding:
            new.cumulative_length = width
    for name, slot in _filled_states(new):
        getattr(new, name)[slot] = _stack([layer and getattr(layer, name)[slot] for layer in layers], indices)
    if hasattr(new, "cumulative_length_linear"):  # only in newer releases, which add to it in place
        new.cumulative_length_linear = torch.full_like(new.cumulative_length_linear, width)
    return new


def _stack(tensors: list[Any], indices: list[torch.Tensor], columns: int | None = None) -> torch.Tensor:
    """In few operations, since a GPU waits for each to be launched, and nearly every step has a join."""
    like, pieces = next(tensor for tensor in tensors if tensor is not None), []
    for part, tensor in enumerate(tensors):
        if tensor is None:
            shape = like.shape[1:] if columns is None else (like.shape[1], columns, like.shape[3])
            pieces.append(like.new_zeros((len(indices[part]), *shape)))
            continue
        if indices[part].device != tensor.device:
            indices[part] = indices[part].to(tensor.device)  # for the next layers too
        piece = tensor.index_select(0, indices[part])
        if columns is not None and columns != piece.shape[2]:
            piece = torch.nn.functional.pad(piece, (0, 0, columns - piece.shape[2], 0))  # or cuts, if that is negative
        pieces.append(piece)
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def _has_keys(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and layer.keys is not None


def _window(layer: Any) -> int | None:
    return layer.sliding_window - 1 if layer.is_sliding else None


def _filled_states(layer: Any) -> list[tuple[str, int]]:
    names = _STATES if isinstance(layer, LinearAttentionLayer) else ()
    return [(name, slot) for name in names for slot, state in getattr(layer, name).items() if state is not None]
