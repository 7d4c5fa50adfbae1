"""All that the scheduler knows about the inside of transformers' dynamic caches."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils as hf

_MOVABLE = (
    hf.DynamicLayer,
    hf.DynamicSlidingWindowLayer,
    hf.LinearAttentionLayer,
    hf.LinearAttentionAndFullAttentionLayer,
    hf.LinearAttentionAndSlidingWindowAttentionLayer,
)
_STATES = ("conv_states", "recurrent_states")
_ABOUT_STATES = (
    *("is_conv_states_initialized", "is_recurrent_states_initialized", "has_previous_state"),
    *("conv_kernel_size", "dtype", "device"),
)


def _kind(layer: Any) -> type:
    """Its class in transformers, of which ours are subclasses."""
    return next(c for c in type(layer).__mro__ if c.__module__.startswith("transformers."))


def _is_empty(layer: Any) -> bool:
    """A layer without attention, or one that reads another's keys."""
    return not isinstance(layer, hf.CacheLayerMixin | hf.LinearAttentionCacheLayerMixin)


def is_dynamic(cache: Any) -> bool:
    return type(cache) is hf.DynamicCache


def has_rows(cache: Any) -> bool:
    """Whether `move` knows all that it holds."""
    return is_dynamic(cache) and all(_kind(x) in _MOVABLE or _is_empty(x) for x in cache.layers)


def has_no_state(cache: Any) -> bool:
    return not any(isinstance(layer, hf.LinearAttentionLayer) for layer in cache.layers)


def has_only_keys(cache: Any) -> bool:
    """Whether each layer has stored its keys here, and no other state here or elsewhere."""
    layers = [layer for layer in cache.layers if not _is_empty(layer)]
    return has_no_state(cache) and all(layer.is_initialized for layer in layers)


def has_recurrent_state(cache: Any) -> bool:
    return any(
        any(getattr(x, "is_recurrent_states_initialized", {}).values()) for x in cache.layers
    )


def record(cache: Any) -> None:
    """Until `take_back`, sliding windows and convolutions keep what they would drop."""
    cache.activate_past_recording()


def take_back(cache: Any, count: int) -> None:
    cache.crop(-count)
    for layer in cache.layers:
        if hasattr(layer, "record_past"):
            layer.record_past = False


def _holds_all(layer: Any, length: int) -> bool:
    """Whether it can be cropped to any length, once it has seen `length` tokens."""
    if _kind(layer) is hf.DynamicSlidingWindowLayer:
        return bool(length < layer.sliding_window)
    return _kind(layer) is hf.DynamicLayer or _is_empty(layer)


def holds_all(cache: Any, length: int) -> bool:
    return all(_holds_all(layer, length) for layer in cache.layers)


class Checkpoint:
    """Copies of the layers that will have forgotten this point by `final_length` tokens."""

    def __init__(self, cache: Any, length: int, final_length: int) -> None:
        self.length = length
        self._layers = {
            index: copy.deepcopy(layer)
            for index, layer in enumerate(cache.layers)
            if not _holds_all(layer, final_length)
        }

    def restore(self, cache: Any, length: int) -> None:
        """`cache` has gone on to `length` tokens."""
        for index, layer in enumerate(cache.layers):
            if index in self._layers:
                cache.layers[index] = copy.deepcopy(self._layers[index])
            else:
                layer.crop(self.length - length)


class Row(NamedTuple):
    cache: Any
    at: int
    length: int  # without its padding


def move(groups: list[list[Row]], targets: list[Any]) -> None:
    """Fills each empty target with a group's rows. The sources are emptied layer by layer, so that
    little is held twice.
    """
    sources = {id(row.cache): row.cache for group in groups for row in group}
    for index in range(len(targets[0].layers)):
        layers = {key: cache.layers[index] for key, cache in sources.items()}
        held = {
            key: (layer.keys, layer.values)
            for key, layer in layers.items()
            if isinstance(layer, hf.DynamicLayer) and layer.is_initialized
        }
        for group, target in zip(groups, targets, strict=True):
            if held:
                _move_keys(group, held, target.layers[index])
            if isinstance(target.layers[index], hf.LinearAttentionLayer):
                _move_states(group, layers, target.layers[index])
        for cache in sources.values():
            cache.layers[index] = None


def _move_keys(rows: list[Row], held: dict[int, tuple[Tensor, Tensor]], target: Any) -> None:
    counts = [min(row.length, held[id(row.cache)][0].shape[2]) for row in rows]
    width, moved = max(counts), []
    for side in range(2):
        parts = [held[id(row.cache)][side][row.at] for row in rows]
        whole = parts[0].new_empty(len(rows), parts[0].shape[0], width, parts[0].shape[2])
        for place, part, count in zip(whole, parts, counts, strict=True):
            place[:, : width - count] = 0
            place[:, width - count :] = part[:, part.shape[1] - count :]
        moved.append(whole)
    target.lazy_initialization(*moved)
    target.keys, target.values = moved
    if target.is_sliding:
        target.cumulative_length = max(row.length for row in rows)


def _move_states(rows: list[Row], layers: dict[int, Any], target: Any) -> None:
    sources = [(layers[id(row.cache)], row.at) for row in rows]
    first = sources[0][0]
    for name in _ABOUT_STATES:
        setattr(target, name, copy.copy(getattr(first, name)))
    for name in _STATES:
        for key, state in getattr(first, name).items():
            if state is not None:
                parts = [getattr(layer, name)[key][at] for layer, at in sources]
                getattr(target, name)[key] = torch.stack(parts)
    if hasattr(target, "cumulative_length_linear"):
        target.cumulative_length_linear.fill_(max(row.length for row in rows))
